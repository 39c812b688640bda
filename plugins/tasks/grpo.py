"""Group relative policy optimisation (Shao et al., 2024).

    advantage = (reward - mean of its group) / standard deviation of its group
    loss      = -min(ratio * advantage, clip(ratio) * advantage) + kl * KL(policy || reference)

A group is the answers to one prompt. Every token of a step counts alike, however long its answer.
Sampling, rewards and the clipped term, which PPO shares, are in _on_policy.py.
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
        from loratrain.plugins.tasks._inference import model_outputs

        # [prompts, samples]. An answer that no reward has judged is masked, and so is no part of its group.
        groups = np.ma.masked_invalid(rewards.reshape(-1, self.samples))
        advantages = groups - groups.mean(axis=1, keepdims=True)
        if self.scale:
            advantages /= groups.std(axis=1, ddof=1, keepdims=True) + 1e-4

        # Every token of an answer gets the answer's advantage.
        by_answer = zip(sequences_of(step.examples), advantages.filled(0.0).flatten(), strict=True)
        found["advantages"] = [np.full(answer.trained.sum(), advantage) for answer, advantage in by_answer]

        is_flat = groups.ptp(axis=1).filled(0) == 0  # nothing is learnt from a group whose rewards are all equal
        step.metrics["flat_groups"] = float(is_flat.mean())
        if self.passes > 1:  # with one, the old policy is the one in the loss
            found["old"] = yield from model_outputs(run, step)

    def objective(self, outputs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        log_probs = outputs  # [tokens], as is all that follows
        terms = self.clipped(log_probs, known)
        if "reference" in known:
            log_ratio = known["reference"] - log_probs
            kl = log_ratio.expm1() - log_ratio  # r - log r - 1, an estimate that is unbiased and never negative
            terms["loss"] = terms["loss"] + self.kl * kl
            terms["kl"] = kl
        return terms
