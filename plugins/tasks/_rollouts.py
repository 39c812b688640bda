"""A rollout's sampled answers as training steps: packing them, and their form in a checkpoint."""

from __future__ import annotations

import dataclasses
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from loratrain.prepare.examples import Example

if TYPE_CHECKING:
    from loratrain.data import Loader, Step

PerToken = dict[str, list[np.ndarray]]  # by name, for each answer, a value for each of its tokens
LOSS_WEIGHT = "loss weight"  # among those names, unless the loss is a plain mean over the tokens


def join_groups(answers: list[Example], loader: Loader) -> list[Example]:
    """As many answers to a prompt as fit in a pass become one example, so that the prompt is computed once."""
    groups = [list(group) for _, group in itertools.groupby(answers, lambda answer: _prompt(answer).tobytes())]
    shared = [len(_prompt(group[0])) - 1 if loader.share_prefix else 0 for group in groups]  # the last is scored
    tokens = sum(len(answer.tokens) for answer in answers)
    tokens -= sum(once * (len(group) - 1) for group, once in zip(groups, shared, strict=True))
    room = min(loader.micro_tokens, tokens // loader.world_size)  # so that no rank is idle

    examples = []
    for group, once in zip(groups, shared, strict=True):
        longest = max(len(answer.tokens) for answer in group)
        together = max(1, (room - once) // (longest - once))
        for start in range(0, len(group), together):
            examples.append(Example.joined(group[start : start + together]))
    return examples


def _prompt(answer: Example) -> np.ndarray:
    return answer.tokens[: answer.trained.argmax()]


def pack(examples: list[Example], loader: Loader, temperature: float) -> Step:
    step = loader.step(examples)
    for batch in step.passes:
        batch.temperature = temperature
    return step


def attach(per_token: PerToken, examples: list[Example]) -> None:
    """Puts the values of each example's own answers into its `row`, where the loss finds them."""
    start = 0
    for example in examples:
        end = start + len(example.sequences())
        example.row = {name: np.concatenate(values[start:end]).tolist() for name, values in per_token.items()}
        start = end


def detach(examples: list[Example]) -> PerToken:
    """What `attach` put into the rows, by answer again."""
    per_token: PerToken = {}
    for example in examples:
        ends = np.cumsum([answer.trained.sum() for answer in example.sequences()])
        for name, values in (example.row or {}).items():
            per_token.setdefault(name, []).extend(np.split(np.array(values), ends[:-1]))
    return per_token


def as_json(step: Step, temperature: float) -> dict[str, Any]:
    examples = [
        [example.tokens.tolist(), example.trained.tolist(), example.starts, example.row] for example in step.examples
    ]
    return {
        "examples": examples,
        "temperature": temperature,
        "step": {"metrics": step.metrics, "position": step.position},
    }


def from_json(saved: dict[str, Any], loader: Loader) -> Step:
    examples = [
        Example(np.array(tokens, np.int32), np.array(trained, bool), starts=tuple(starts), row=row)
        for tokens, trained, starts, row in saved["examples"]
    ]
    return dataclasses.replace(pack(examples, loader, saved["temperature"]), **saved["step"])
