"""A plan, and the limits that it has to keep to. No torch here."""

import math
from typing import NamedTuple

GB = 1e9


class Plan(NamedTuple):
    """As the Run's fields of the same names. Earlier releases saved only the first two."""

    micro_tokens: int
    checkpoint_layers: int
    tile_tokens: int = 0
    offloaded_layers: int = 0

    def describe(self, layers: int) -> str:
        parts = [f"up to {self.micro_tokens:,} tokens a pass"]
        parts.append(f"{min(self.checkpoint_layers, layers)} of {layers} layers checkpointed")
        if self.tile_tokens:
            parts.append(f"tiles of {self.tile_tokens:,} tokens")
        if self.offloaded_layers:
            parts.append(f"the inputs of {self.offloaded_layers} offloaded")
        return ", ".join(parts)


class Limits(NamedTuple):
    """The bytes that one rank may take."""

    device: float
    host: float = math.inf  # pinned, beside a card
