"""Regression: squared error on a head that reads the last token of a text."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loratrain import InputError
from loratrain.plugins import Run
from loratrain.plugins.tasks import _labelled

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch
    from loratrain.prepare.examples import Encoder, Example, Row


@dataclass
class Regression(_labelled.Scored):
    """A number for each text or conversation."""

    def example(self, row: Row, encoder: Encoder) -> Example:
        example = _labelled.read(row, encoder)
        with contextlib.suppress(ValueError):
            if abs(float(example.label)) < 1e15:  # which also refuses NaN and infinity
                return example
        raise InputError(
            f"the label {example.label[:40]!r} is no usable number. For classes, use --task classification."
        )

    def on_plan(self, run: Run) -> None:
        largest = max(abs(float(label)) for label in _labelled.label_counts(run.dataset.train))
        if not 0.01 <= largest <= 100:
            run.log(f"warning: the labels reach {largest:g}. The head learns best if they are scaled to about 1.")

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        import torch

        x = model(batch)[:, 0].double()  # [rows] the predictions
        y = batch.tensor([float(example.label) for example in batch.examples], torch.float64)  # [rows] the labels
        terms = {"loss": (x - y) ** 2, "mae": (x - y).abs()}
        if not torch.is_grad_enabled():  # an evaluation, whose correlation needs these
            terms |= {"x": x, "y": y, "xx": x**2, "yy": y**2, "xy": x * y}
        return {name: values.sum() for name, values in terms.items()}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """The correlation is Pearson's, and 0 where the predictions or the labels don't vary."""
        x_variance = means["xx"] - means["x"] * means["x"]
        y_variance = means["yy"] - means["y"] * means["y"]
        covariance = means["xy"] - means["x"] * means["y"]
        both_vary = x_variance > 1e-12 * means["xx"] and y_variance > 1e-12 * means["yy"]
        correlation = covariance / math.sqrt(x_variance * y_variance) if both_vary else 0.0
        return {"loss": means["loss"], "rmse": means["loss"] ** 0.5, "mae": means["mae"], "correlation": correlation}
