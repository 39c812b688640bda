"""GPT-2, and so a model from scratch."""

from collections.abc import Mapping
from typing import ClassVar

from loratrain.families import gpt2
from loratrain.pretrained.gguf.converter import Converter, converts
from loratrain.pretrained.gguf.keys import Metadata


@converts(gpt2.GPT2)
class GPT2(Converter):
    architecture = "gpt2"
    names: ClassVar[Mapping[str, str]] = {
        **Converter.names,
        "position_embedding": "position_embd",
        "attention.qkv": "attn_qkv",
    }
    biased = ("attention_norm", "attention.qkv", "attention.out", "mlp_norm", "mlp.up", "mlp.down", "norm")
    ignores_adapters = ("position_embedding",)

    def norm_keys(self) -> Metadata:
        return {"attention.layer_norm_epsilon": float(self.model.norm.eps)}
