"""Pretraining: cross-entropy on every token of raw text, joined and cut into full blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from loratrain.plugins.tasks import sft

if TYPE_CHECKING:
    from loratrain.prepare.examples import Encoder, Example, Row


@dataclass
class Pretrain(sft.Sft):
    """Language modelling on raw text."""

    joins_rows = True
    needs_targets = False

    def example(self, row: Row, encoder: Encoder) -> Example:
        return encoder.document(row)
