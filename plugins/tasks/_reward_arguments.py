"""What a reward function may ask for: of one answer, or as in TRL, of a list of them."""

import sys
from typing import Any

from loratrain.plugins.tasks._answers import Answer
from loratrain.prepare.dataset import Dataset
from loratrain.prepare.examples import Encoder
from loratrain.prepare.values import Row, plain_name

ROWS_FOR_COLUMNS = 1000  # of each split, from which the data's columns are learnt


def for_one_answer(answer: Answer) -> dict[str, Any]:
    arguments = columns_of(answer.row) | {
        "prompt": answer.messages[-1]["content"],
        "completion": answer.text,
        "completion_ids": answer.tokens,
        "messages": answer.messages,
        "row": answer.row,
    }
    return arguments | {"exchange": answer.turns} if answer.turns else arguments


class TrlArguments:
    """A list under each name. As in a table, a row has None in a column that only other rows have."""

    def __init__(self, required: set[str]) -> None:
        self.required = required
        self.names: set[str] = set()

    def __call__(self, answers: list[Answer], dataset: Dataset) -> dict[str, list[Any]]:
        rows = [trl_row(answer, dataset.encoder) for answer in answers]
        if not self.names:
            self.names = column_names(dataset, ROWS_FOR_COLUMNS)
        self.names.update(*rows)
        if self.required - self.names:  # perhaps a column that few rows have
            self.names |= column_names(dataset, sys.maxsize)
        return {name: [row.get(name) for row in rows] for name in sorted(self.names)}


def trl_row(answer: Answer, encoder: Encoder) -> dict[str, Any]:
    """One answer's entry in each of the lists."""
    row = columns_of(answer.row)
    if answer.turns:
        row["prompts"] = answer.messages
        row["completions"] = answer.turns
    elif isinstance(row.get("prompt"), list):  # what TRL calls conversational
        tokens = answer.tokens[:-1] if answer.tokens[-1] in encoder.stop_tokens() else answer.tokens
        content = encoder.tokenizer.backend.decode(tokens, skip_special_tokens=True)
        row["prompts"] = answer.messages
        row["completions"] = [{"role": "assistant", "content": content}]
    else:
        row["prompts"] = answer.messages[-1]["content"]
        row["completions"] = answer.text
    row["completion_ids"] = answer.tokens
    has_own_messages = "messages" in row and "prompt" in row  # then they are not the prompt, but a column like any
    if not has_own_messages:
        row["messages"] = answer.messages
    row.setdefault("row", answer.row)
    return row


def column_names(dataset: Dataset, rows_per_split: int) -> set[str]:
    names: set[str] = set()
    for split in (dataset.train, dataset.val, dataset.test):
        stride = max(1, len(split) // rows_per_split)
        for number in range(0, len(split), stride):
            kept = split[number].row or {}
            names.update(columns_of(kept.get("columns", {})))
    return names


def columns_of(row: Row) -> dict[str, Any]:
    """By their own names, and by names that a parameter can have."""
    return {plain_name(name): value for name, value in row.items()} | row
