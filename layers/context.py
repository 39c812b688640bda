"""What all the layers of one forward pass share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from loratrain.batch import Batch, Documents
from loratrain.fused.attention import Attend, eager_attention
from loratrain.fused.flash import FlashAttention
from loratrain.fused.sdpa import sdpa_attention
from loratrain.fused.tiled import TiledAttention
from loratrain.layers.cache import KeyValueCache
from loratrain.layers.split_attention import split_attention
from loratrain.layers.zigzag import SplitDocuments

Made = TypeVar("Made")
AttentionKernel = Callable[[Documents, int, Tensor], Attend]  # from the documents, a window, and any activation
ATTENTION: dict[str, AttentionKernel] = {
    "flash": FlashAttention,
    "tiled": TiledAttention,
    "sdpa": sdpa_attention,
    "eager": eager_attention,
}


@dataclass
class Context:
    batch: Batch
    cache: KeyValueCache | None  # only in decoding
    kernel: AttentionKernel
    like: Tensor  # has the activations' dtype and device
    _set_up: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What is set up for this batch by the first layer that asks with this key, and then serves all."""
        if key not in self._set_up:
            self._set_up[key] = make()
        made: Made = self._set_up[key]
        return made

    def attention(self, window: int, suits_flash: bool = True) -> Attend:
        """The kernel, set up for this batch's documents. Layers with the same kernel and window share it."""
        kernel = sdpa_attention if self.kernel is FlashAttention and not suits_flash else self.kernel
        if isinstance(self.batch.documents, SplitDocuments):
            return self.shared((kernel, window), lambda: split_attention(kernel, self.batch, window, self.like))
        return self.shared((kernel, window), lambda: kernel(self.batch.documents, window, self.like))
