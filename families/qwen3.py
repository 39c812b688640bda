"""Qwen3, dense: each head's query and key is normed."""

from typing import Any, ClassVar

from loratrain.families.base import Settings, register
from loratrain.families.qwen2 import Qwen
from loratrain.layers import Mixer


@register
class Qwen3(Qwen):
    model_type = "qwen3"
    defaults: ClassVar[Settings] = Qwen.defaults | {"head_dim": 128}

    def attention(self, layer: int, **differences: Any) -> Mixer:
        q_norm = self.norm(self.head_size)
        k_norm = self.norm(self.head_size)
        return super().attention(layer, q_norm=q_norm, k_norm=k_norm, **differences)
