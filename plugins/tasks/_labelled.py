"""What classification, regression and reward models share: a text or a conversation, and a head on its last token."""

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
    from loratrain.config import Data
    from loratrain.prepare.dataset import Rows
    from loratrain.prepare.origin import Head

CHATS = "are conversations, of which the head reads all"  # a note in the data's report, which also tells `kind_of`
RESPONSE_COLUMNS = tuple(name for name in layouts.RESPONSES if name not in layouts.WEAK_LABELS)


def encode_for_head(encoder: Encoder, content: Conversation | str) -> Example:
    """With no trained token. Plain text is tokenised as transformers does it, with no EOS after it."""
    if isinstance(content, Conversation):
        encoder.notes[CHATS] += 1
        tokens = encoder.conversation(content, may_be_empty=True, add_stop=False).tokens
    elif content.strip():
        ids = encoder.mark(content, [])[0]
        tokens = encoder.example(ids, np.zeros(len(ids), bool), opens=True).tokens
    else:
        raise Dropped("the text is empty")
    return example_for_head(encoder, tokens)


def example_for_head(encoder: Encoder, *sequences: np.ndarray) -> Example:
    """Each ends at its last token that is not the pad token, since that is the one that transformers reads."""
    pad_token = encoder.tokenizer.model_config.get("pad_token_id")
    parts = []
    for tokens in sequences:
        end = 1 + np.flatnonzero(tokens != pad_token).max(initial=0)
        parts.append(Example(tokens[:end], np.zeros(end, bool)))
    return encoder.cut(*parts)


def kind_of(notes: Mapping[str, int]) -> str:
    """What the rows were read as. Transcripts are conversations that had no chat template."""
    if JOINED in notes:
        return "transcripts"
    if CHATS in notes:
        return "chats"
    return "text"


def encoder_for(run: Run) -> Encoder:
    """Of a trained head: it gives conversations the form that they had in training."""
    encoder = Encoder(run.origin.tokenizer, run.config.data)
    if run.origin.head and run.origin.head.reads == "transcripts":
        encoder.template = None
        encoder.templates = {}
    return encoder


def check_kind(head: Head, notes: Mapping[str, int]) -> None:
    if head.reads and (head.reads == "text") != (kind_of(notes) == "text"):
        wanted = "plain text" if head.reads == "text" else "messages, or a prompt and a response"
        raise InputError(
            f"The head was trained on {head.reads}, and these rows read as {kind_of(notes)}. Give it rows with "
            f"{wanted}; --data.columns.input and .target name the columns."
        )


def layout_of(row: Row, columns: Columns, data: Data) -> str:
    """Whether the head reads the row's messages, its prompt and response, or a labelled text."""
    if data.format in ("messages", "prompt_response"):
        return data.format
    if data.format != "auto":
        return "labelled"
    if data.columns.target or data.response_template:
        return "prompt_response"
    if data.template:
        return "labelled"
    messages_column = columns.chosen("input", layouts.MESSAGES)
    if isinstance(row.get(messages_column or ""), list):
        return "messages"
    label_column = plain_name(data.columns.label or "")
    response_columns = tuple(name for name in RESPONSE_COLUMNS if name != label_column)
    if not data.columns.input and columns.find(layouts.PROMPTS) and columns.find(response_columns):
        return "prompt_response"
    return "labelled"


def read(row: Row, encoder: Encoder, needs_label: bool = True) -> Example:
    data = encoder.data
    if not needs_label:  # for `loratrain predict`: a stand-in, since the row's own may be missing or empty
        label_column = data.columns.label or Columns(row, data).find(layouts.LABELS) or "label"
        row = row | {label_column: "none"}
    columns = Columns(row, data)
    layout = layout_of(row, columns, data)
    label = "" if layout == "labelled" else layouts.label_of(columns)
    content = encoder.read(row, layout, columns)
    if isinstance(content, layouts.Labelled):
        if content.system:
            encoder.notes["have a system prompt, which plain text goes without; --data.template adds text"] += 1
        label = content.label
        content = content.text
    if not isinstance(content, Conversation | str) or not label:
        raise InputError(f"this task needs a label, and --data.format is {data.format}. Leave it out.")
    return dataclasses.replace(encode_for_head(encoder, content), label=label)


def label_counts(rows: Rows) -> Counter[str]:
    labels, codes = rows.source.shards.categories("label")
    counts = np.bincount(codes[rows.numbers]).tolist()  # which ends at the last label that these rows have
    return Counter({label: count for label, count in zip(labels, counts, strict=False) if count})


@dataclass
class Scored(Task):
    """A task whose model gives a head's scores for each sequence, and not log-probabilities."""

    needs_targets = False
    reads_labels = True
    has_classes = False

    def labels(self, run: Run) -> list[str]:
        """The names of a new head's outputs."""
        return ["score"]

    def head(self, run: Run) -> Head:
        if not hasattr(self, "chosen"):
            self.chosen: Head = self.choose_head(run)
            run.result["head"] = self.chosen.settings()
        return self.chosen

    def choose_head(self, run: Run) -> Head:
        """The model's own, or else a new one."""
        from loratrain.prepare.origin import Head

        if not run.origin.head and not run.trains:
            raise InputError(f"This model has no head to score with. Train one with --task {run.config.task}.")
        notes = run.dataset.train.source.tally.notes
        head = run.origin.head or Head(self.labels(run))
        if run.trains:
            head.reads = kind_of(notes)
        check_kind(head, notes)
        if (len(head.labels) > 1) != self.has_classes:
            raise InputError(
                f"The model's head has {len(head.labels)} output(s), which doesn't suit --task "
                f"{run.config.task}. Use the task that made it, or start from its base."
            )
        return head

    def units(self, example: Example) -> int:
        return 1
