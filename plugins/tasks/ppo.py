"""Proximal policy optimisation (Schulman et al., 2017), with a value head on the policy's own network.

    token's reward = -kl * (log old policy - log reference), and at the last token the answer's reward too
    advantage      = generalised advantage estimation (GAE) over those, normalised over the rollout
    loss           = -min(ratio * advantage, clip(ratio) * advantage) + value_weight * (value - return)^2 / 2

Sampling, rewards and the clipped term, which GRPO shares, are in _on_policy.py.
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
    from loratrain.prepare.origin import Head


@dataclass
class Ppo(_on_policy.OnPolicy):
    """Reinforcement learning with a learnt value for each token. --batch-size counts prompts."""

    passes: int = limits(4, 1)
    """Times that a rollout is trained on, each in one optimizer step for each minibatch."""
    gamma: float = limits(1.0, 0, 1.000001)
    """The discount from one token to the next."""
    lam: float = limits(0.95, 0, 1.000001)
    """Lambda of generalised advantage estimation: lower trusts the value head more."""
    value_weight: float = limits(0.1, 0)
    """Of the value head's loss, beside the policy's."""
    value_clip: float = limits(0.2, 0)
    """How far a value may move within a rollout and still get a gradient."""

    def head(self, run: Run) -> Head:
        """With it, the model gives [tokens, 2]: each token's log-probability, and the value of the state before it."""
        from loratrain.prepare.origin import Head

        return Head(["value"], classifies=False)

    def estimate(
        self, run: Run, step: Step, rewards: np.ndarray, found: _on_policy.PerToken
    ) -> Generator[Step, None, None]:
        from loratrain.plugins.tasks._inference import model_outputs

        outputs = yield from model_outputs(run, step)  # for each answer, [tokens, 2]
        found["old"] = [answer[:, 0].astype(float) for answer in outputs]
        found["values"] = [answer[:, 1].astype(float) for answer in outputs]

        advantages = []
        returns = []
        for answer, reward in enumerate(rewards):
            values = found["values"][answer]  # [tokens], as are the next two
            token_rewards = np.zeros(len(values))
            if self.kl:
                token_rewards = -self.kl * (found["old"][answer] - found["reference"][answer])
            token_rewards[-1] += reward
            advantage = np.zeros(len(values)) if np.isnan(reward) else self.advantages(token_rewards, values)
            advantages.append(advantage)
            returns.append(advantage + values)
        found["returns"] = returns
        found["advantages"] = _normalised(advantages, is_judged=~np.isnan(rewards))

    def advantages(self, earned: np.ndarray, values: np.ndarray) -> np.ndarray:
        """GAE for one answer, from each token's reward and value. All are [tokens]."""
        next_values = np.append(values[1:], 0)  # nothing follows the last token
        deltas: np.ndarray = earned + self.gamma * next_values - values  # the temporal-difference errors
        advantages = deltas.copy()
        for t in reversed(range(len(deltas) - 1)):
            advantages[t] = deltas[t] + self.gamma * self.lam * advantages[t + 1]
        return advantages

    def objective(self, outputs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        log_probs, values = outputs.T  # [tokens], as is all that follows
        terms = self.clipped(log_probs, known)
        policy_loss = terms["loss"]

        old_values = known["values"]
        returns = known["returns"]
        clipped_values = values.clamp(old_values - self.value_clip, old_values + self.value_clip)
        value_loss = 0.5 * ((values - returns) ** 2).maximum((clipped_values - returns) ** 2)

        terms["loss"] = policy_loss + self.value_weight * value_loss
        terms["policy_loss"] = policy_loss
        terms["value_loss"] = value_loss
        if "reference" in known:
            terms["kl"] = known["old"] - known["reference"]  # only logged: the penalty is in the advantages
        return terms


def _normalised(advantages: list[np.ndarray], is_judged: np.ndarray) -> list[np.ndarray]:
    """To mean 0 and deviation 1 over the tokens of all judged answers. The other answers keep their zeros."""
    judged = np.flatnonzero(is_judged).tolist()
    if not judged:
        return advantages
    pooled = np.concatenate([advantages[answer] for answer in judged])
    mean = pooled.mean()
    deviation = pooled.std() + 1e-8
    normalised = list(advantages)
    for answer in judged:
        normalised[answer] = (advantages[answer] - mean) / deviation
    return normalised
