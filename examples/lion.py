"""Lion (Chen et al., 2023) in place of AdamW: loratrain train --plugins examples/lion.py --optim.lr 3e-5"""

from dataclasses import dataclass
from typing import Any

import torch

from loratrain.plugins import Plugin, Run


class Lion(torch.optim.Optimizer):
    def __init__(self, weights: Any, lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]  # checkpoints hold whatever is in here
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = state["momentum"].lerp(weight.grad, 1 - beta1).sign()
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(weight.grad, 1 - beta2)


@dataclass
class UseLion(Plugin):
    betas: tuple[float, float] = (0.9, 0.99)
    """How much of the momentum goes into the update's direction, and into the next momentum."""

    def build_optimizer(self, run: Run, weights: dict[str, torch.nn.Parameter]) -> Lion:
        return Lion(weights.values(), run.config.optim.lr, self.betas, run.config.optim.weight_decay)
