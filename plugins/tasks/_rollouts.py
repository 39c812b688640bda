"""A rollout's sampled answers as a training step: packing them, their metrics, and their form in a checkpoint."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from loratrain.prepare.examples import Example

if TYPE_CHECKING:
    from loratrain.data import Loader, Step

PerToken = dict[str, list[np.ndarray]]  # by name, for each answer, a value for each of its tokens


def join_groups(samples: list[Example], group_size: int, max_tokens: int) -> list[Example]:
    """As many answers to a prompt as fit in `max_tokens` become one example, so that the prompt is computed once."""
    examples = []
    for first in range(0, len(samples), group_size):
        group = samples[first : first + group_size]
        longest = max(len(sample.tokens) for sample in group)
        together = max(1, max_tokens // longest)
        for start in range(0, len(group), together):
            examples.append(Example.joined(group[start : start + together]))
    return examples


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


def statistics_of(samples: list[Example]) -> dict[str, np.ndarray]:
    """The reward, the length and so on, each [answers]. NaN where an answer has no such value."""
    rows = [sample.row or {} for sample in samples]
    return {name: np.array([row[name] for row in rows], float) for name in rows[0]}


def metrics_of(statistics: dict[str, np.ndarray]) -> dict[str, float]:
    present = {name: values[~np.isnan(values)] for name, values in statistics.items()}
    metrics = {name: values.mean() for name, values in present.items() if len(values)}
    if len(present["reward"]):
        metrics["reward_std"] = present["reward"].std()
    entropy_per_token(metrics)
    return metrics


def entropy_per_token(means: dict[str, float]) -> None:
    """From the mean over answers of their summed entropy, to the mean over their tokens."""
    if "entropy" in means:  # a user's own `sample` may give none
        means["entropy"] /= means["length"]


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
