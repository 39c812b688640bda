"""A sampled answer as rewards see it, and what counts as a reward for it."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from loratrain import InputError
from loratrain.prepare.examples import Encoder
from loratrain.prepare.messages import Message
from loratrain.prepare.values import Row


@dataclass
class Exchange:
    """All that follows a prompt: one sampled turn, or with tools several, and the results between them."""

    tokens: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)  # [tokens]; only those are trained
    entropy: float = 0.0  # summed over the sampled tokens
    text: str = ""  # of the last turn, without the token that ends it
    ended: bool = False  # with a reply, as against at a limit
    turns: list[Message] = field(default_factory=list)  # only with tools
    counts: dict[str, int] = field(default_factory=dict)  # for the metrics

    def add_sampled(self, tokens: list[int], entropy: float, encoder: Encoder) -> Self:
        self.tokens += tokens
        self.is_sampled += [True] * len(tokens)
        self.entropy += entropy
        self.ended = tokens[-1] in encoder.stop_tokens()
        self.text = encoder.tokenizer.decode(tokens[:-1] if self.ended else tokens)
        return self

    def add_context(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.is_sampled += [False] * len(tokens)


@dataclass
class Answer:
    messages: list[Message]  # the prompt
    row: Row
    tokens: list[int]
    text: str  # without the token that ends it; with tools, of the last turn
    turns: list[Message] = field(default_factory=list, kw_only=True)  # with tools: the calls, results and reply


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
