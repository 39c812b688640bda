"""Proximal policy optimisation (Schulman et al., 2017), with a value head on the policy's own network."""

from __future__ import annotations

import itertools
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
    from loratrain.prepare.origin import Head


@dataclass
class Ppo(_on_policy.OnPolicy):
    """Reinforcement learning with a learnt value for each token. --batch-size counts prompts."""

    passes: int = limits(4, 1)
    """Optimizer steps on each rollout."""
    gamma: float = limits(1.0, 0, 1.000001)
    """The discount from one token to the next."""
    lam: float = limits(0.95, 0, 1.000001)
    """Lambda of generalised advantage estimation: lower trusts the value head more."""
    value_weight: float = limits(0.1, 0)
    """Of the value head's loss, beside the policy's."""
    value_clip: float = limits(0.2, 0)
    """How far a value may move within a rollout and still get a gradient."""

    def head(self, run: Run) -> Head:
        from loratrain.prepare.origin import Head

        return Head(["value"], classifies=False)

    def estimate(
        self, run: Run, step: Step, rewards: np.ndarray, found: _on_policy.PerToken
    ) -> Generator[Step, None, None]:
        from loratrain.plugins.tasks._reference import outputs

        sampled = yield from outputs(run, step)
        found["old"], found["values"] = ([x[:, column].astype(float) for x in sampled] for column in (0, 1))
        advantages, is_judged = [], ~np.isnan(rewards)
        for number, (old, values) in enumerate(zip(found["old"], found["values"], strict=True)):
            earned = -self.kl * (old - found["reference"][number]) if self.kl else np.zeros(len(old))
            earned[-1] += rewards[number]
            advantages.append(self.advantages(earned, values) if is_judged[number] else np.zeros(len(old)))
        found["returns"] = list(map(np.add, advantages, found["values"]))
        if is_judged.any():
            everything = np.concatenate(list(itertools.compress(advantages, is_judged)))
            for number in np.flatnonzero(is_judged).tolist():
                advantages[number] = (advantages[number] - everything.mean()) / (everything.std() + 1e-8)
        found["advantages"] = advantages

    def advantages(self, earned: np.ndarray, values: np.ndarray) -> np.ndarray:
        surprises: np.ndarray = earned + self.gamma * np.append(values[1:], 0) - values
        for place in reversed(range(len(surprises) - 1)):
            surprises[place] += self.gamma * self.lam * surprises[place + 1]
        return surprises

    def objective(self, outputs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        log_probs, values = outputs.T
        terms = self.clipped(log_probs, known)
        held = values.clamp(known["values"] - self.value_clip, known["values"] + self.value_clip)
        value_loss = 0.5 * ((values - known["returns"]) ** 2).maximum((held - known["returns"]) ** 2)
        terms |= {"policy_loss": terms["loss"], "value_loss": value_loss}
        terms |= {"kl": known["old"] - known["reference"]} if "reference" in known else {}
        return terms | {"loss": terms["loss"] + self.value_weight * value_loss}
