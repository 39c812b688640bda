"""Attention that has only queries of its own, and borrows the keys and values of an earlier layer."""

import dataclasses
from typing import Any

from torch import Tensor

from loratrain.fused.attention import Attend
from loratrain.layers.attention import Attention, MakeLinear
from loratrain.layers.context import Context
from loratrain.layers.deferred import Deferred
from loratrain.layers.rope import apply_rope
from loratrain.layers.sublayer import Memory, Setup
from loratrain.lora import Linear


class BorrowingAttention(Attention):
    """For a `LinkedBlock`, which puts the lender's keys and values into `attend`."""

    def __init__(self, *, lender: int, **options: Any) -> None:
        super().__init__(**options)
        self.lender = lender  # that layer's number

    def make_input_layers(self, linear: MakeLinear) -> None:
        self.q = linear(self.heads)

    def input_layers(self) -> list[Linear]:
        return [self.q]

    def project_inputs(self, x: Deferred, angles: Tensor | None) -> tuple[Tensor, ...]:
        (q,) = self.project_heads(x)
        q = self.q_norm(q)
        if self.triton_rope:  # the kernel takes keys too, so it gets stand-ins
            q, _ = self.apply_rope(q, q[:, : self.kv_heads].detach(), angles)
        elif angles is not None:
            q = apply_rope(q, angles, self.rotate)
        return (q if self.score_gain == 1 else q * self.score_gain,)

    def bind(self, context: Context, layer: int) -> Attend:
        """It caches nothing. Whole prompts need no cache, and each later token reads the lender's."""
        documents = context.batch.documents
        reads_prompts = documents.lengths == documents.key_lengths or documents.key_index is not None
        if reads_prompts:
            context = dataclasses.replace(context, cache=None)
        return super().bind(context, self.lender)

    def can_cache_prefix(self) -> bool:
        return True

    def can_split(self) -> bool:
        return True

    def cached_values(self) -> int:
        return 0

    def memory(self, setup: Setup) -> Memory:
        memory = super().memory(setup)
        memory.kept -= 2 * self.kv_heads * self.head_size * setup.value_bytes  # the lender keeps k and v
        return memory
