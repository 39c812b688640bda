"""Regression: squared error on a head that reads the last token of a text.

The head's weight learns labels of about 1, and the model's output is in the labels' own units: see `LabelUnits`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from loratrain import InputError
from loratrain.config_keys import ADDED_LATER
from loratrain.plugins import Run
from loratrain.plugins.tasks import _labelled
from loratrain.prepare.origin import Head, LabelUnits

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch, Step
    from loratrain.prepare.examples import Encoder, Example, Row

LEAST_DEVIATION = 1e-30  # the head's fp32 weight is multiplied and divided by it
FAR = 100  # deviations from the mean, which the head is slow to reach
NARROW = 0.1  # a deviation, over the mean, below which a head with no mean to add learns slowly


@dataclass
class Regression(_labelled.Scored):
    """A number for each text or conversation."""

    scaling: Literal["rms", "standard", "none"] = field(default="rms", kw_only=True, metadata={ADDED_LATER: True})
    """What a new head learns. rms: the labels over their root mean square. standard: less their mean, over their
    deviation; other libraries must then add the mean to the export's output. none: the labels as they are."""

    label_units = LabelUnits()

    def example(self, row: Row, encoder: Encoder) -> Example:
        example = _labelled.read(row, encoder)
        with contextlib.suppress(ValueError):
            if abs(float(example.label)) < 1e15:  # which also refuses NaN and infinity
                return example
        raise InputError(
            f"the label {example.label[:40]!r} is no usable number. For classes, use --task classification."
        )

    # --- The labels' units ---

    def choose_head(self, run: Run) -> Head:
        head = super().choose_head(run)
        self.label_units = head.units  # the model's head has the same object
        return head

    def on_plan(self, run: Run) -> None:
        counts = _labelled.label_counts(run.dataset.train)
        wanted = units_for(counts, self.scaling if run.has_all_data else "none")  # all replicas need the same
        trained = Head.read(run.resumed_result["head"]) if run.resumed_result else run.origin.head
        units = trained.units if trained else wanted  # with others, a trained weight would give other values
        self.label_units = self.head(run).units
        self.label_units.mean, self.label_units.deviation = units.mean, units.deviation
        run.result["head"] = self.head(run).settings()
        self.tell_of_units(run, counts, wanted)

    def tell_of_units(self, run: Run, counts: Mapping[str, int], wanted: LabelUnits) -> None:
        units = self.label_units
        task = Path(run.config.task).stem
        if not run.has_all_data and self.scaling != "none":
            run.log(f"notice: --{task}.scaling has no effect: each replica would find other units in its own files.")
        rows = "the stream's first rows" if run.dataset.stream else "the training rows"
        if units != wanted:
            run.log(f"notice: the head goes on learning {_in_words(units)}. A new one would learn {_in_words(wanted)}.")
        elif not units.are_raw:
            run.log(f"The head learns {_in_words(units)}, as found in {rows}.")
        if units.mean:
            run.log("notice: other libraries must add that mean to the export's output, as its README.md shows.")

        labels = set(map(float, counts))
        standard = units_for(counts, "standard")
        if len(labels) == 1:
            run.log(f"warning: all of {rows} have the label {labels.pop():g}. Check --data.columns.label.")
        elif not 1 / FAR <= (largest := self.farthest(labels)) <= FAR:
            run.log(f"warning: as the head sees them, the labels reach {largest:g}. It learns best at about 1.")
        elif not units.mean and standard.deviation < NARROW * abs(standard.mean):
            run.log(
                f"notice: the labels differ by only about {standard.deviation:g} from their mean of {standard.mean:g}. "
                f"A new head learns such labels faster with --{task}.scaling standard."
            )

    def farthest(self, labels: Iterable[float]) -> float:
        return max((abs(self.label_units.standardised(label)) for label in labels), default=0.0)

    def steps(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
        """A stream may be sorted, so that its first rows say little about the rest."""
        is_watching = training and run.dataset.stream and not self.label_units.are_raw
        for step in batches:
            if is_watching and (largest := self.farthest(float(example.label) for example in step.examples)) > FAR:
                is_watching = False
                run.log(
                    f"warning: as the head sees it, a streamed label is {largest:,.0f}, and the first were about 1. "
                    "If the files are sorted, shuffle them, and add --fresh."
                )
            yield step

    # --- The loss, which is as the head sees the labels, and the metrics, which are in the labels' units ---

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        import torch

        predictions = model(batch)[:, 0].double()  # [rows]
        labels = batch.tensor([float(example.label) for example in batch.examples], torch.float64)
        x = self.label_units.standardised(predictions)
        y = self.label_units.standardised(labels)
        terms = {"loss": (x - y) ** 2, "mae": (predictions - labels).abs()}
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
        rmse = means["loss"] ** 0.5 * self.label_units.deviation
        return {"loss": means["loss"], "rmse": rmse, "mae": means["mae"], "correlation": correlation}


def units_for(counts: Mapping[str, int], scaling: str) -> LabelUnits:
    """From how many rows have each label. The sums are exact, so that every machine finds the same."""
    if scaling == "none":
        return LabelUnits()
    rows = sum(counts.values())
    labels = [(float(label), count) for label, count in counts.items()]
    mean = 0.0
    if scaling == "standard":
        first, _ = labels[0]  # measured from one of them, constant labels have no rounding error for a deviation
        mean = first + math.fsum((label - first) * count for label, count in labels) / rows
    deviation = math.sqrt(math.fsum((label - mean) ** 2 * count for label, count in labels) / rows)
    # Labels that don't vary yet, as in a stream, may come to vary by about their own size.
    return LabelUnits(mean, next(size for size in (deviation, abs(mean), 1.0) if size > LEAST_DEVIATION))


def _in_words(units: LabelUnits) -> str:
    if units.are_raw:
        return "the labels as they are"
    if not units.mean:
        return f"the labels over {units.deviation:g}"
    return f"the labels less a mean of {units.mean:g}, over {units.deviation:g}"
