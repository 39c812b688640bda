"""Held-out rows as questions: the tokens that training has before a row's last reply, and that reply.

They come from the prepared examples and their marks, so no layout, template or flag is read a second way.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from loratrain import InputError
from loratrain.plugins.score._replies import Reply, ReplyReader
from loratrain.prepare.dataset import Rows
from loratrain.prepare.examples import Dropped, Encoder, Example
from loratrain.prepare.layouts import Columns, Labelled, Preference, interpret

NO_ANSWER = "have no answer to compare with"
PLAIN_TEXT = "are plain text, with no prompt and reply"


class Unscorable(Exception):
    """Leaves a row out. It is counted under the reason given."""


@dataclass
class Question:
    row: int  # its place in the split, from 0
    prompt: list[int]
    prompt_text: str
    expected: Reply | None
    expected_tokens: int


@dataclass
class Questions:
    """Of one split."""

    chosen: list[Question]  # in the order of the rows
    rows: int  # in the split
    left_out: Counter[str]  # by the reason, of the rows that were looked at


def choose(rows: Rows, encoder: Encoder, most: int | None, needs_answers: bool) -> Questions:
    """Where there are more than `most`, a random sample that is always the same."""
    read = ReplyReader(encoder)
    chosen: list[Question] = []
    left_out: Counter[str] = Counter()
    for number in np.random.default_rng(0).permutation(len(rows)).tolist():
        if len(chosen) == most:
            break
        try:
            prompt, reply = _prompt_and_reply(rows[number], encoder)
            if len(prompt) > encoder.positions:
                raise Unscorable(f"have a prompt past the model's {encoder.positions} positions (--model.rope-factor)")
            if not reply and needs_answers:
                raise Unscorable(NO_ANSWER)
        except Unscorable as reason:
            left_out[str(reason)] += 1
            continue
        expected = read(prompt, reply) if reply else None
        chosen.append(Question(number, prompt, encoder.tokenizer.decode(prompt), expected, len(reply)))
    return Questions(sorted(chosen, key=lambda question: question.row), len(rows), left_out)


def _prompt_and_reply(example: Example, encoder: Encoder) -> tuple[list[int], list[int]]:
    if not example.trained.any():  # a task that samples keeps only the prompt, and the row beside it
        return example.tokens.tolist(), _answer_in_columns(example, encoder)
    sequence = example.sequences()[0]  # of a pair, the chosen one
    start, end = _last_reply(sequence)
    if start <= max(1, len(encoder.tokenizer.opening)):
        raise Unscorable(PLAIN_TEXT)
    if _is_cut(sequence, end, encoder):
        raise Unscorable(f"are cut by --data.max-length {encoder.max_length} before their last reply ends")
    is_undesirable = (example.row or {}).get("is_undesirable")  # as KTO has them, and no answer to compare with
    return sequence.tokens[:start].tolist(), [] if is_undesirable else sequence.tokens[start:end].tolist()


def _last_reply(sequence: Example) -> tuple[int, int]:
    """The last stretch of trained tokens."""
    end = int(np.flatnonzero(sequence.trained).max(initial=0)) + 1
    start = int(np.flatnonzero(~sequence.trained[:end]).max(initial=0)) + 1
    return start, end


def _is_cut(sequence: Example, reply_end: int, encoder: Encoder) -> bool:
    """A row of the full length is whole only if it ends as a conversation does."""
    if len(sequence.tokens) < encoder.max_length:
        return False
    if sequence.tokens[reply_end - 1] not in encoder.stop_tokens():
        return True
    rest = encoder.tokenizer.decode(sequence.tokens[reply_end:].tolist())
    return not (encoder.template.after_turn if encoder.template else "").startswith(rest)


def _answer_in_columns(example: Example, encoder: Encoder) -> list[int]:
    """The reply that supervised training would find in the row, in the template's markup. Empty if there is none."""
    try:
        content = interpret(Columns((example.row or {}).get("columns", {}), encoder.data), encoder.data.format)
        if isinstance(content, str):
            return []
        if isinstance(content, Labelled):
            content = content.as_conversation()
        elif isinstance(content, Preference):
            content = content.chosen
        if content.messages[-1]["role"] != "assistant":
            return []
        whole = encoder.conversation(content, cut=False)
    except (InputError, Dropped):
        return []
    start, end = _last_reply(whole)
    reply: list[int] = whole.tokens[start:end].tolist()
    return reply
