"""Group relative policy optimisation (Shao et al., 2024).

An answer is raised by how much better it is than the other answers to its prompt. Every token of a step counts
alike, however long its answer.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from loratrain import limits
from loratrain.plugins import Run
from loratrain.plugins.tasks import _on_policy

if TYPE_CHECKING:
    import torch

    from loratrain.data import Step


@dataclass
class Grpo(_on_policy.OnPolicy):
    """Reinforcement learning from groups of answers to each prompt. --batch-size counts prompts."""

    samples: int = limits(8, 2)
    """Answers to each prompt: the group."""
    scale: bool = True
    """Divide a group's advantages by its standard deviation."""

    def estimate(
        self, run: Run, step: Step, rewards: np.ndarray, found: _on_policy.PerToken
    ) -> Generator[Step, None, None]:
        from loratrain.data import sequences_of
        from loratrain.plugins.tasks._reference import outputs

        groups = np.ma.masked_invalid(rewards.reshape(-1, self.samples))  # an unjudged answer is no part of its group
        relative = groups - groups.mean(1, keepdims=True)
        if self.scale:
            relative /= groups.std(1, ddof=1, keepdims=True) + 1e-4
        advantages = relative.filled(0.0)
        lengths = [int(answer.trained.sum()) for answer in sequences_of(step.examples)]
        found["advantages"] = list(map(np.full, lengths, advantages.flatten()))
        step.metrics["flat_groups"] = float((groups.ptp(1).filled(0) == 0).mean())  # from which nothing is learnt
        if self.passes > 1:  # with one, the policy that sampled is the one in the loss
            found["old"] = yield from outputs(run, step)

    def objective(self, outputs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        terms = self.clipped(outputs, known)
        if "reference" not in known:
            return terms
        lead = known["reference"] - outputs
        kl = lead.expm1() - lead  # unbiased, and never negative
        return terms | {"loss": terms["loss"] + self.kl * kl, "kl": kl}
