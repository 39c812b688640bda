"""What classification and regression share: a text or a conversation, its label, and a head on its last token."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from loratrain import InputError
from loratrain.plugins import Run, Task
from loratrain.prepare import layouts
from loratrain.prepare.examples import JOINED, Dropped, Encoder, Example, Row
from loratrain.prepare.layouts import Columns, Conversation
from loratrain.prepare.values import plain_name

if TYPE_CHECKING:
    from loratrain.prepare.dataset import Rows
    from loratrain.prepare.origin import Head

CHATS = "are conversations, of which the head reads all"
ANSWERS = tuple(name for name in layouts.RESPONSES if name not in layouts.WEAK_LABELS)


def unmarked(encoder: Encoder, content: Conversation | str) -> Example:
    """Plain text is tokenised as transformers does it, with no EOS after it."""
    if isinstance(content, Conversation):
        encoder.notes[CHATS] += 1
        tokens = encoder.conversation(content, may_be_empty=True, add_stop=False).tokens
    elif content.strip():
        ids = encoder.mark(content, [])[0]
        tokens = encoder.example(ids, np.zeros(len(ids), bool), opens=True).tokens
    else:
        raise Dropped("the text is empty")
    return for_a_head(encoder, tokens)


def for_a_head(encoder: Encoder, *sequences: np.ndarray) -> Example:
    """Each ends at its last token that is not the pad token, since that is the one that transformers reads."""
    pad, parts = encoder.tokenizer.model_config.get("pad_token_id"), []
    for tokens in sequences:
        end = 1 + np.flatnonzero(tokens != pad).max(initial=0)
        parts.append(Example(tokens[:end], np.zeros(end, bool)))
    return encoder.cut(*parts)


def kind_of(notes: Mapping[str, int]) -> str:
    return "transcripts" if JOINED in notes else "chats" if CHATS in notes else "text"


def encoder_for(run: Run) -> Encoder:
    """Of a trained head: it gives conversations the form that they had in training."""
    encoder = Encoder(run.origin.tokenizer, run.config.data)
    if run.origin.head and run.origin.head.reads == "transcripts":
        encoder.template, encoder.templates = None, {}
    return encoder


def check_kind(head: Head, notes: Mapping[str, int]) -> None:
    if head.reads and (head.reads == "text") != (kind_of(notes) == "text"):
        wanted = "plain text" if head.reads == "text" else "messages, or a prompt and a response"
        raise InputError(
            f"The head was trained on {head.reads}, and these rows read as {kind_of(notes)}. Give it rows with "
            f"{wanted}; --data.columns.input and .target name the columns."
        )


def read(row: Row, encoder: Encoder, needs_label: bool = True) -> Example:
    data = encoder.data
    if not needs_label:  # whatever label it has may be empty
        row = row | {data.columns.label or Columns(row, data).find(layouts.LABELS) or "label": "none"}
    columns = Columns(row, data)
    answers = tuple(name for name in ANSWERS if name != plain_name(data.columns.label or ""))
    layout = data.format if data.format in ("messages", "prompt_response") else "labelled"
    if data.format == "auto" and (data.columns.target or data.response_template):
        layout = "prompt_response"
    elif data.format == "auto" and not data.template:
        if isinstance(row.get(columns.chosen("input", layouts.MESSAGES) or ""), list):
            layout = "messages"
        elif not data.columns.input and columns.find(layouts.PROMPTS) and columns.find(answers):
            layout = "prompt_response"
    label = "" if layout == "labelled" else layouts.label_of(columns)
    content = encoder.read(row, layout, columns)
    if isinstance(content, layouts.Labelled):
        if content.system:
            encoder.notes["have a system prompt, which plain text goes without; --data.template adds text"] += 1
        label, content = content.label, content.text
    if not isinstance(content, Conversation | str) or not label:
        raise InputError(f"this task needs a label, and --data.format is {data.format}. Leave it out.")
    return dataclasses.replace(unmarked(encoder, content), label=label)


def label_counts(rows: Rows) -> Counter[str]:
    labels, codes = rows.source.shards.categories("label")
    return +Counter(dict(zip(labels, np.bincount(codes[rows.numbers]).tolist(), strict=False)))


@dataclass
class Scored(Task):
    needs_targets, has_classes = False, False

    def labels(self, run: Run) -> list[str]:
        """The names of a new head's outputs."""
        return ["score"]

    def head(self, run: Run) -> Head:
        from loratrain.prepare.origin import Head

        if not hasattr(self, "chosen"):
            if not run.origin.head and not run.trains:
                raise InputError(f"This model has no head to score with. Train one with --task {run.config.task}.")
            notes = run.dataset.train.source.tally.notes
            self.chosen: Head = run.origin.head or Head(self.labels(run))
            if run.trains:
                self.chosen.reads = kind_of(notes)
            check_kind(self.chosen, notes)
            if (len(self.chosen.labels) > 1) != self.has_classes:
                raise InputError(
                    f"The model's head has {len(self.chosen.labels)} output(s), which doesn't suit --task "
                    f"{run.config.task}. Use the task that made it, or start from its base."
                )
            run.result["head"] = self.chosen.settings()
        return self.chosen

    def units(self, example: Example) -> int:
        return 1
