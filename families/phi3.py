"""Phi-3, Phi-3.5 and Phi-4: joined projections, and RoPE that may be partial or LongRoPE."""

from collections.abc import Mapping
from typing import Any, ClassVar

from loratrain.families._rope import read_rope, rope_parameters, rope_type
from loratrain.families.base import Settings, register
from loratrain.families.llama import Llama
from loratrain.layers import Mixer, Rope, Sublayer


@register
class Phi3(Llama):
    model_type = "phi3"
    defaults: ClassVar[Settings] = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    names: ClassVar[Mapping[str, str]] = {
        **Llama.names,
        "attention.qkv": "self_attn.qkv_proj",
        "mlp.gate_up": "mlp.gate_up_proj",
    }

    def attention(self, layer: int, **differences: Any) -> Mixer:
        return super().attention(layer, joined=True, **differences)

    def mlp(self, layer: int, **differences: Any) -> Sublayer:
        return super().mlp(layer, joined=True, **differences)

    def rope(self, layer: int) -> Rope:
        parameters = rope_parameters(self.config)
        if rope_type(parameters) in ("su", "yarn"):  # Phi's older names for it
            parameters = parameters | {"rope_type": "longrope"}
        return read_rope(self.config, parameters, self.head_size, may_be_partial=True)

    def window(self, layer: int) -> int:
        return self.window_from_config(layer, by_default=True)
