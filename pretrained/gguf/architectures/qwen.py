"""Qwen2 and Qwen3."""

from loratrain.families import qwen2, qwen3, qwen3_moe
from loratrain.pretrained.gguf.converter import Converter, converts
from loratrain.pretrained.gguf.keys import Metadata, Unsupported


@converts(qwen2.Qwen2)
class Qwen2(Converter):
    architecture = "qwen2"
    biased = ("attention.q", "attention.k", "attention.v")

    def head_keys(self) -> Metadata:
        self.require_heads_to_fill_the_width()
        return super().head_keys()


@converts(qwen3.Qwen3)
class Qwen3(Converter):
    architecture = "qwen3"
    ollama_drops_yarns_gain = True


@converts(qwen3_moe.Qwen3Moe)
class Qwen3Moe(Qwen3):
    architecture = "qwen3moe"

    def mlp_keys(self) -> Metadata:
        keys = super().mlp_keys()
        if "expert_count" not in keys:
            raise Unsupported("none of its layers has experts")
        return keys
