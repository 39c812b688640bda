"""Phi-3 and Phi-4. llama.cpp keeps their projections joined."""

from collections.abc import Mapping
from typing import ClassVar

from loratrain.families import phi3
from loratrain.pretrained.gguf.converter import Converter, converts
from loratrain.pretrained.gguf.keys import Metadata


@converts(phi3.Phi3)
class Phi3(Converter):
    architecture = "phi3"
    names: ClassVar[Mapping[str, str]] = {**Converter.names, "attention.qkv": "attn_qkv", "mlp.gate_up": "ffn_up"}
    rope_kinds = ("longrope",)

    def head_keys(self) -> Metadata:
        self.require_heads_to_fill_the_width()
        return super().head_keys()

    def window_keys(self) -> Metadata:
        return super().window_keys() | {"attention.sliding_window": 0}  # older versions require the key
