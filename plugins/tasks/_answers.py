"""A sampled answer as rewards see it, and what counts as a reward for it."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loratrain import InputError
from loratrain.prepare.messages import Message
from loratrain.prepare.values import Row


@dataclass
class Answer:
    messages: list[Message]  # the prompt
    row: Row
    tokens: list[int]
    text: str  # without the token that ends it


Reward = Callable[[list[Answer]], list[float]]  # NaN for an answer that it does not judge


def as_reward(value: Any, answer: Answer, name: str, *, allow_none: bool = False, allow_nan: bool = False) -> float:
    """What the reward called `name` gave, as a finite float. None becomes NaN: the answer is not judged."""
    if value is None and allow_none:
        return math.nan
    if not isinstance(value, str):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            if math.isfinite(number) or (allow_nan and math.isnan(number)):
                return number
    raise InputError(f"{name} gave {value!r:.40} for the answer {answer.text[:80]!r}. A reward is a finite number.")
