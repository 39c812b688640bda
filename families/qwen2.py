"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and on request a window in the later layers."""

from typing import Any, ClassVar

from loratrain.families.base import Settings, register
from loratrain.families.llama import Llama
from loratrain.layers import Mixer, Sublayer


class Qwen(Llama):
    """What Qwen2 and Qwen3 have in common."""

    defaults: ClassVar[Settings] = {"sliding_window": 4096, "max_window_layers": 28}

    def window(self, layer: int) -> int:
        first_sliding = self.config["max_window_layers"] or 0
        window = self.window_from_config(layer, by_default=layer >= first_sliding)
        return window if self.config.get("use_sliding_window") else 0  # most files set a window, and don't use it


@register
class Qwen2(Qwen):
    model_type = "qwen2"

    def attention(self, layer: int, **differences: Any) -> Mixer:
        return super().attention(layer, qkv_bias=True, out_bias=False, **differences)

    def mlp(self, layer: int, **differences: Any) -> Sublayer:
        return super().mlp(layer, up_bias=False, down_bias=False, **differences)
