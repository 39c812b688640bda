"""Gemma 4's block, which reads and writes links: tensors that go between blocks beside the residual stream."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loratrain.layers.norms import NoNorm, deferred
from loratrain.layers.sublayer import Sublayer, select
from loratrain.layers.tiling import has_forward_of
from loratrain.model import Block, checkpointable


class LinkedBlock(Block):
    """May lend its keys and values or borrow a `lender`'s, and mix in an embedding of its own. Its output is scaled."""

    gain: Tensor

    def __init__(
        self, *halves: Any, embedding_mlp: Sublayer | None, layer: int, lender: int | None, lends: bool
    ) -> None:
        super().__init__(*halves)
        self.embedding_mlp = embedding_mlp
        self.register_buffer("gain", torch.empty(1))
        self.reads = (("embedding", layer),)
        if lender is not None:
            self.reads += (("keys", lender), ("values", lender))
        if lends:
            self.writes = (("keys", layer), ("values", layer))

    @checkpointable
    def forward(
        self,
        x: Tensor,
        angles: Tensor | None,
        attend: Callable[..., Tensor],
        keep: Tensor | None,
        embedded: Tensor | None,
        *borrowed: Tensor,
    ) -> Tensor | tuple[Tensor, ...]:
        own_keys_values: list[Tensor] = []

        def attend_linked(q: Tensor, *keys_values: Tensor) -> Tensor:
            if self.writes:
                own_keys_values.extend(keys_values)
            return attend(q, *keys_values, *borrowed)

        links = [] if embedded is None else [embedded]
        if 0 < self.tile_tokens < len(x):
            x = self.tiled_forward(x, angles, attend_linked, keep, *links)
        else:
            from_attention = self.attention(deferred(self.attention_norm, x), angles, attend_linked, keep)
            x = self.add_mlp(select(x, keep), from_attention, *(select(link, keep) for link in links))
        return (x, *own_keys_values) if self.writes else x

    def add_mlp(self, x: Tensor, from_attention: Tensor, embedded: Tensor | None = None) -> Tensor:
        x = super().add_mlp(x, from_attention)
        if self.embedding_mlp is not None and embedded is not None:
            x = x + self.embedding_mlp(x, embedded)
        return x * self.gain.to(x.dtype)

    def can_tile(self) -> bool:
        return has_forward_of(LinkedBlock, self) and self.attention.can_tile()

    def configure(self, fast: bool, checkpointed: bool) -> None:
        super().configure(fast, checkpointed)
        if self.embedding_mlp is not None:
            self.embedding_mlp.configure(fast, NoNorm())

    def sublayers(self) -> list[Sublayer]:
        halves = super().sublayers()
        return halves if self.embedding_mlp is None else [*halves, self.embedding_mlp]

    def linked_values(self) -> int:
        return self.attention.cached_values() if self.writes else 0
