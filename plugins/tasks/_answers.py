"""A sampled answer as rewards see it, and what counts as a reward for it."""

import contextlib
import math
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


def finite(value: Any, answer: Answer, name: str, *, allow_none: bool = False, allow_nan: bool = False) -> float:
    """NaN stands for None: the answer is not judged."""
    if value is None and allow_none:
        return math.nan
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str) and (math.isfinite(float(value)) or (allow_nan and math.isnan(float(value)))):
            return float(value)
    raise InputError(f"{name} gave {value!r:.40} for the answer {answer.text[:80]!r}. A reward is a finite number.")
