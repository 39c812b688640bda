"""Each rank's own loss and seconds, which the loop only ever sees summed."""

import time
from typing import Any

import torch
import torch.distributed as dist

from loratrain.data import Batch
from loratrain.plugins import Run


class PerRank:
    """Watches the task's `loss`. The ranks meet before every pass, so only the time inside passes tells them apart."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.task = run.task
        self.task_loss = self.task.loss
        vars(self.task)["loss"] = self.watched_loss  # on this instance, in place of its method
        self.reset()

    def reset(self) -> None:
        self.loss: Any = 0.0
        self.units = 0.0
        self.seconds = 0.0

    def watched_loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        started = time.perf_counter()
        outputs = self.task_loss(model, batch)

        def after_backward() -> None:
            if self.run.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            self.seconds += time.perf_counter() - started

        if outputs["loss"].requires_grad:
            self.loss += outputs["loss"].detach().double() * batch.weight
            self.units += sum(map(self.task.units, batch.examples)) * batch.weight
            # Queued first, so it runs before DDP's own callback waits for the other ranks.
            engine = torch.autograd.Variable._execution_engine
            outputs["loss"].register_hook(lambda _: engine.queue_callback(after_backward))
        return outputs

    def gather(self) -> dict[str, float]:
        """Every rank's figures for this step. All ranks must call it."""
        table = torch.zeros(self.run.world_size, 3, dtype=torch.float64)
        table[self.run.rank] = torch.tensor([float(self.loss), self.units, self.seconds], dtype=torch.float64)
        dist.all_reduce(table)
        self.reset()
        metrics: dict[str, float] = {}
        for rank, (loss, units, seconds) in enumerate(table.tolist()):
            metrics[f"rank_seconds/{rank}"] = seconds
            if units:
                metrics[f"rank_loss/{rank}"] = loss / units
        return metrics
