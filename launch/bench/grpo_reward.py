"""The reward of `loratrain bench grpo`, which both trainers call."""

from typing import Any


def reward(completions: list[Any], completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """The share of an answer's tokens that are no repeats.

    It differs within nearly every group. A small model's accuracy would not, and so leave little to train on.
    """
    return [len(set(tokens)) / len(tokens) for tokens in completion_ids]
