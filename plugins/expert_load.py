"""Adds to each step's metrics how evenly its tokens were spread over the experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from loratrain.plugins import Plugin, Run

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch


@dataclass
class ExpertLoad(Plugin):
    """Logs the experts' load, in a model that has experts."""

    all_ranks = True

    def __post_init__(self) -> None:
        self.layers: list[Any] = []

    def on_model(self, run: Run, model: Any) -> None:
        import torch

        self.layers = [layer for layer in model.modules() if hasattr(layer, "record_load")]
        if not self.layers:
            return
        self.sizes = [layer.router.experts for layer in self.layers]
        self.of_pass = torch.zeros(sum(self.sizes), dtype=torch.int64, device=run.device)
        self.of_step = torch.zeros_like(self.of_pass)
        for layer, counts in zip(self.layers, self.of_pass.split(self.sizes), strict=True):
            layer.load = counts
        self.in_last_block = [layer.load for layer in model.blocks[-1].modules() if layer in self.layers]

    def on_pass(self, run: Run, batch: Batch, outputs: dict[str, torch.Tensor]) -> None:
        if not self.layers:
            return
        if batch.shard and not batch.shard.has_scored:  # the last block's experts got only a filler
            for counts in self.in_last_block:
                counts.zero_()
        if batch.shard.has_tokens if batch.shard else batch.weight:  # not a filler
            self.of_step += self.of_pass
        self.of_pass.zero_()

    def on_step(self, run: Run, metrics: dict[str, float]) -> dict[str, float] | None:
        import torch.distributed as dist

        if not self.layers:
            return None
        counts = self.of_step.to("cpu", copy=True)
        self.of_step.zero_()
        dist.all_reduce(counts)
        return summary([of_layer.tolist() for of_layer in counts.split(self.sizes)])


def summary(counts_by_layer: Sequence[Sequence[int]]) -> dict[str, float]:
    """A layer's load is its busiest expert's tokens over the mean: 1 if they are spread evenly."""
    loads = [max(counts) * len(counts) / max(1, sum(counts)) for counts in counts_by_layer]
    idle = [count == 0 for counts in counts_by_layer for count in counts]
    return {
        "expert_load": sum(loads) / len(loads),
        "expert_load_max": max(loads),
        "idle_experts": sum(idle) / len(idle),
    }
