"""A reward model from preference pairs: the chosen one should score higher (Bradley and Terry, 1952)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from loratrain.plugins.tasks import _labelled
from loratrain.prepare.examples import Encoder, Example, Row

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch


@dataclass
class Reward(_labelled.Scored):
    """A score for each response, learnt from rows with a chosen and a rejected one."""

    sequences_per_example = 2

    def example(self, row: Row, encoder: Encoder) -> Example:
        chosen, rejected = encoder.pair(row, add_stop=False)
        pair = _labelled.example_for_head(encoder, chosen.tokens, rejected.tokens)
        encoder.notes[_labelled.CHATS] += 1
        return pair

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        from torch.nn.functional import logsigmoid

        chosen, rejected = model(batch).view(-1, 2).T  # the scores, each [pairs]
        margin = chosen - rejected
        return {"loss": -logsigmoid(margin).sum(), "margin": margin.sum(), "accuracy": (margin > 0).sum()}
