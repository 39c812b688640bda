"""Pretraining: cross-entropy on every token of raw text, joined and cut into blocks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from loratrain.config_keys import ADDED_LATER
from loratrain.plugins.tasks import sft

if TYPE_CHECKING:
    from loratrain.prepare.examples import Encoder, Example, Row


@dataclass
class Pretrain(sft.Sft):
    """Language modelling on raw text."""

    keep_rest: bool = field(default=False, kw_only=True, metadata={ADDED_LATER: True})
    """Train on the last, partial block too."""

    joins_rows = True
    needs_targets = False

    @property
    def keeps_rest(self) -> bool:
        return self.keep_rest

    def example(self, row: Row, encoder: Encoder) -> Example:
        return encoder.document(row)
