"""Attention with sinks, as in gpt-oss: a head has a learned score for attending to nothing."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loratrain.fused.attention import Attend
from loratrain.fused.launching import KernelSizes
from loratrain.fused.sdpa import ALIGNMENT
from loratrain.layers.attention import Attention
from loratrain.layers.sublayer import Memory, Setup
from loratrain.lora import frozen


class SinkAttention(Attention):
    casts_weights = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.sinks = frozen(torch.empty(self.heads))

    def mix(self, attend: Attend, *heads: Tensor) -> Sequence[Tensor]:
        # The sinks are read here and not in `bind`, since a sharded weight is whole only within its block's forward.
        return super().mix(functools.partial(attend, sinks=self.sinks), *heads)

    def kernels_wanted(self) -> KernelSizes:
        wanted = super().kernels_wanted()
        return wanted | {"flash": wanted["flash"] | {"sinks": True}}

    def memory(self, setup: Setup) -> Memory:
        memory = super().memory(setup)
        if self.kind(setup) == "sdpa":  # it widens each head of q, k, v and the output
            widening = self.heads * ALIGNMENT * setup.value_bytes
            memory.kept += 2 * widening
            memory.kept_per_key += 2 * widening
        return memory
