"""Supervised fine-tuning: cross-entropy on the assistant's tokens, or on all of a plain text."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loratrain.plugins import Task

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch
    from loratrain.prepare.examples import Encoder, Example, Row


@dataclass
class Sft(Task):
    """Supervised fine-tuning."""

    def example(self, row: Row, encoder: Encoder) -> Example:
        return encoder.encode(row)

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        log_probs = model(batch)  # [trained tokens]
        return {"loss": -log_probs.sum()}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"perplexity": math.exp(min(means["loss"], 700))}  # past that, it overflows
