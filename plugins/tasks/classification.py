"""Classification: cross-entropy on a head that reads the last token of a text."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from loratrain import InputError, limits, printable
from loratrain.plugins import Run
from loratrain.plugins.tasks import _labelled

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch, Step
    from loratrain.prepare.examples import Encoder, Example, Row

MAX_CLASSES = 10_000
_UNKNOWN = -1  # the number of a label for which the head has no output


@dataclass
class Classification(_labelled.Scored):
    """One class for each text or conversation."""

    classes: tuple[str, ...] = ()
    """The classes, in the order of the head's outputs. Default: the training rows' labels, sorted."""
    label_smoothing: float = limits(0.0, 0, 1)
    """The share of each training target that is spread over all classes."""

    has_classes = True
    unknown_labels = None  # those of any split for which the head has no output

    def example(self, row: Row, encoder: Encoder) -> Example:
        example = _labelled.read(row, encoder)
        example.label = re.sub(r"^(-?\d+)\.0+$", r"\1", example.label)  # pandas writes 1.0 in a column with a gap
        return example

    def labels(self, run: Run) -> list[str]:
        labels = list(dict.fromkeys(self.classes)) or sorted(_labelled.label_counts(run.dataset.train))
        if not 2 <= len(labels) <= MAX_CLASSES:
            raise InputError(
                f"The training rows have {len(labels):,} different label(s), and classification takes 2 to "
                f"{MAX_CLASSES:,}. Check --data.columns.label; for numbers, use --task regression."
            )
        if not self.classes and all(re.fullmatch(r"-?\d{1,18}", label) for label in labels):
            return sorted(labels, key=int)  # 2 before 10
        return labels

    def on_plan(self, run: Run) -> None:
        if self.classes and list(dict.fromkeys(self.classes)) != self.chosen.labels:
            raise InputError("The model has a head with other classes. Leave out --classification.classes.")
        self.refuse(self.unknown(_labelled.label_counts(run.dataset.train)))
        for title, rows in (("validation", run.dataset.val), ("test", run.dataset.test)):
            self.report(run, self.unknown(_labelled.label_counts(rows)), title)
        spellings = Counter(label.casefold() for label in self.chosen.labels)
        lookalikes = [label for label in self.chosen.labels if spellings[label.casefold()] > 1]
        if lookalikes:
            run.log(printable(f"warning: labels that differ only in case are different classes: {lookalikes[:6]}."))

    def unknown(self, counts: Counter[str]) -> Counter[str]:
        """Of the labels' counts, those for which the head has no output."""
        known = set(self.chosen.labels)
        return Counter({label: count for label, count in counts.items() if label not in known})

    def refuse(self, unknown: Counter[str]) -> None:
        if unknown:
            label = next(iter(unknown))
            raise InputError(
                f"A training row has the label {label!r}, for which the head has no output. Name all classes with "
                "--classification.classes, on a model that has no head yet."
            )

    def report(self, run: Run, unknown: Counter[str], title: str) -> None:
        if unknown and run.rank == 0:
            listed = ", ".join(f"{label!r} ({count:,})" for label, count in unknown.most_common(10))
            text = f"{unknown.total():,} {title} row(s) have a label that is not in the training split: {listed}"
            print(printable(f"warning: {text}. They count as wrong, and are left out of the loss."), file=sys.stderr)

    def steps(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
        self.numbers = {label: number for number, label in enumerate(self.chosen.labels)}
        if not training and self.unknown_labels is None:
            splits = run.dataset.train, run.dataset.val, run.dataset.test
            self.unknown_labels = sorted(set().union(*map(_labelled.label_counts, splits)) - self.numbers.keys())
        unseen: Counter[str] = Counter()
        for step in batches:
            unseen.update(example.label for example in step.examples if example.label not in self.numbers)
            if training:  # a stream may bring a new one
                self.refuse(unseen)
            yield step
        self.unseen_classes = len(unseen)
        if not run.trains:
            self.report(run, unseen, "scored")

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        import torch
        import torch.nn.functional as F

        is_training = torch.is_grad_enabled()
        logits = model(batch)  # [rows, classes]
        labels = batch.tensor([self.numbers.get(example.label, _UNKNOWN) for example in batch.examples])  # [rows]
        smoothing = self.label_smoothing if is_training else 0.0
        loss = F.cross_entropy(logits, labels, ignore_index=_UNKNOWN, reduction="sum", label_smoothing=smoothing)
        predictions = logits.argmax(1)
        sums = {"loss": loss, "accuracy": (predictions == labels).sum()}
        if is_training:
            return sums

        # For the F1: in how many rows each class is predicted, is the label, and is both.
        classes = torch.arange(logits.shape[1], device=logits.device)
        is_predicted = predictions[:, None] == classes  # [rows, classes]
        is_label = labels[:, None] == classes
        if self.unknown_labels:  # which of them occur differs from source to source
            counts = Counter(example.label for example in batch.examples)
            sums["unknown"] = batch.tensor([counts[label] for label in self.unknown_labels])
        return sums | {"said": is_predicted.sum(0), "true": is_label.sum(0), "right": (is_predicted & is_label).sum(0)}

    def summarise(self, means: dict[str, Any]) -> dict[str, float]:
        """F1 is averaged over the classes that occur or are predicted, as scikit-learn does it."""
        predicted = np.array(means["said"])  # [classes], each a share of the rows
        actual = np.array(means["true"])
        true_positives = np.array(means["right"])
        occurs = predicted + actual > 0
        f1_by_class = 2 * true_positives[occurs] / (predicted + actual)[occurs]
        unseen = np.count_nonzero(means["unknown"]) if "unknown" in means else self.unseen_classes
        macro_f1 = f1_by_class.sum() / (occurs.sum() + unseen)  # a class that the head lacks scores 0
        share_in_loss = actual.sum() or 1  # rows of such a class are left out of the loss
        return {
            "loss": float(means["loss"] / share_in_loss),
            "accuracy": means["accuracy"],
            "macro_f1": float(macro_f1),
        }
