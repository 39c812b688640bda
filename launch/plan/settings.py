"""The flags of `loratrain plan`: those of training, and the machine's."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from loratrain import limits
from loratrain.config import Config
from loratrain.launch.plan.cards import CARDS, Card

MOST_RANKS_PER_NODE = 8


@dataclass
class PlanConfig(Config):
    """Will it fit? Plan a run from a model's config alone, with no weights and no GPU. Takes the flags of training."""

    card: Literal["t4", "l4", "4090", "a100-40", "a100", "h100"] = "h100"
    """The card of each rank."""
    card_gb: float | None = limits(None, 1, 1e6)
    """Its memory, in place of the named card's, in GB of 10^9 bytes. 24 GiB are 25.8 GB."""
    ranks: int = limits(1, 1, 2**20)
    """How many cards the run has."""
    ranks_per_node: int | None = limits(None, 1)
    """How many share a host. Default: all, up to 8."""
    host_gb: float | None = limits(None, 1e-3)
    """A host's memory, in GB. Default: as much as it takes."""
    teraflops: float | None = limits(None, 1e-6)
    """The rate that a rank keeps up, for the time. Default: about half of the card's peak."""
    json: bool = False
    """Print the answer as one JSON object."""

    def the_card(self) -> Card:
        card = CARDS[self.card]
        return dataclasses.replace(card, bytes=self.card_gb * 1e9) if self.card_gb else card

    def ranks_on_a_node(self) -> int:
        return min(self.ranks, self.ranks_per_node or MOST_RANKS_PER_NODE)
