"""Group relative policy optimisation (Shao et al., 2024).

    advantage = (reward - mean of its group) / standard deviation of its group
    loss      = -min(ratio * advantage, clip(ratio) * advantage) + kl * KL(policy || reference)

A group is the answers to one prompt. The losses differ in how they average that over the tokens:

    dapo     over all tokens of the rollout (Yu et al., 2025)
    grpo     over each answer's tokens, and then over the answers
    dr_grpo  as if every answer had the greatest length allowed (Liu et al., 2025)
    gspo     as grpo, and an answer's tokens share one ratio, the geometric mean of theirs (Zheng et al., 2025)

Sampling, rewards and the clipped term, which PPO shares, are in _on_policy.py.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from loratrain import limits
from loratrain.config_keys import ADDED_LATER, NAME
from loratrain.plugins import Run
from loratrain.plugins.tasks import _on_policy

if TYPE_CHECKING:
    import torch

    from loratrain.data import Step

LOSS_METHODS = ("units", "loss", "objective", "clipped")


@dataclass
class Grpo(_on_policy.OnPolicy):
    """Reinforcement learning from groups of answers to each prompt. --batch-size counts prompts."""

    samples: int = limits(8, 2)
    """Answers to each prompt: the group."""
    scale: bool = True
    """Divide a group's advantages by its standard deviation."""
    loss_type: Literal["grpo", "dr_grpo", "dapo", "gspo"] = field(
        default="dapo", kw_only=True, metadata={ADDED_LATER: True, NAME: "loss"}
    )
    """What counts alike: every answer (grpo), or every token, over their number (dapo) or over the most that there
    could be (dr_grpo). gspo is grpo with one ratio for each answer."""
    mask_truncated: bool = field(default=False, kw_only=True, metadata={ADDED_LATER: True})
    """Learn nothing from an answer that was cut off. Its reward still counts in its group."""
    kl_correction: bool = field(default=False, kw_only=True, metadata={ADDED_LATER: True})
    """Multiply each token's KL by its ratio, which makes the KL's gradient unbiased. TRL does so by default."""

    has_warned_of_truncation = False

    def check_steps(self, run: Run) -> None:
        super().check_steps(run)
        task = Path(run.config.task).stem
        if self.loss_type == "gspo" and self.steps_per_batch == 1:
            run.log(
                f"notice: --{task}.loss gspo is the same as grpo with one step on each rollout. "
                f"Raise --{task}.passes or --{task}.minibatches."
            )
        if self.kl_correction and not self.kl:
            run.log(f"notice: --{task}.kl-correction has no effect with --{task}.kl 0.")

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        super().on_step(run, metrics)
        if self.mask_truncated and not metrics["ended"] and not self.has_warned_of_truncation:
            self.has_warned_of_truncation = True
            run.log(
                f"warning: step {run.step} had no gradient: all its answers were cut off, and are masked. "
                f"If the metric ended stays low, raise --{Path(run.config.task).stem}.max-tokens."
            )

    def loss_weights(self, lengths: np.ndarray, has_ended: np.ndarray) -> np.ndarray:
        counts = has_ended if self.mask_truncated else np.ones(len(lengths), bool)
        if self.loss_type == "dapo":
            divisor = max(1, lengths[counts].sum())
        elif self.loss_type == "dr_grpo":
            divisor = len(lengths) * self.max_tokens
        else:
            divisor = len(lengths) * lengths
        weights: np.ndarray = counts / divisor
        return weights

    def needs_advantage(self) -> bool:
        """One with no advantage still counts in the KL, in `ratio` over several steps, or in a subclass's loss."""
        has_own_loss = any(getattr(type(self), name) is not getattr(Grpo, name) for name in LOSS_METHODS)
        return not self.kl and self.steps_per_batch == 1 and not has_own_loss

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
        if self.steps_per_batch > 1:  # with one, the old policy is the one in the loss
            found["old"] = yield from model_outputs(run, step)

    def log_ratio(self, log_probs: torch.Tensor, known: dict[str, torch.Tensor]) -> torch.Tensor:
        by_token = super().log_ratio(log_probs, known)
        if self.loss_type != "gspo":
            return by_token
        answer = known["answer"]
        zeros = by_token.new_zeros(len(by_token))  # enough for all answers, with no wait for the device to count them
        sums = zeros.index_add(0, answer, by_token)
        lengths = zeros.index_add(0, answer, zeros + 1)
        return sums[answer] / lengths[answer]

    def objective(self, outputs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        log_probs = outputs  # [tokens], as is all that follows
        terms = self.clipped(log_probs, known)
        if "reference" in known:
            log_ratio = known["reference"] - log_probs
            kl = log_ratio.expm1() - log_ratio  # r - log r - 1, an estimate that is unbiased and never negative
            if self.kl_correction:  # by the token's own ratio, also in gspo
                kl = kl * super().log_ratio(log_probs, known).exp()
            terms["loss"] = terms["loss"] + self.kl * kl
            terms["kl"] = kl
        return terms
