"""From each answer's reward, length and other statistics to the metrics of a rollout, or of an evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from loratrain.prepare.examples import Example

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch

COUNT = "answers with "  # before a metric's name: how many answers of an evaluation have a value for it


def by_name(samples: Sequence[Example]) -> dict[str, np.ndarray]:
    """Each is [answers], and NaN where an answer has no such value."""
    rows = [sample.row or {} for sample in samples]
    return {name: np.array([row[name] for row in rows], float) for name in rows[0]}


def rollout_metrics(statistics: dict[str, np.ndarray]) -> dict[str, float]:
    present = {name: values[~np.isnan(values)] for name, values in statistics.items()}
    metrics = {name: values.mean() for name, values in present.items() if len(values)}
    if len(present["reward"]):
        metrics["reward_std"] = present["reward"].std()
    return _with_entropy_per_token(metrics)


def evaluation_sums(batch: Batch) -> dict[str, torch.Tensor]:
    """The answers are rewarded already, so the model is not run."""
    statistics = {name: batch.tensor(values.tolist()) for name, values in by_name(batch.examples).items()}
    sums = {name: values.nansum() for name, values in statistics.items()}
    counts = {COUNT + name: (~values.isnan()).sum() for name, values in statistics.items()}
    return {"loss": -sums["reward"]} | sums | counts


def evaluation_metrics(means: dict[str, Any]) -> dict[str, float]:
    """From those sums' means over all answers, to means over the answers that have such a value."""
    metrics = {}
    for name, mean in means.items():
        share_with_value = means.get(COUNT + name, 1)
        if share_with_value and not name.startswith(COUNT):
            metrics[name] = mean / share_with_value
    return _with_entropy_per_token(metrics)


def _with_entropy_per_token(means: dict[str, float]) -> dict[str, float]:
    """An answer's entropy is the sum over its tokens."""
    if "entropy" not in means:  # a user's own `sample` may give none
        return means
    return means | {"entropy": means["entropy"] / means["length"]}
