"""gpt-oss. Its experts take the type of the file, since a merged adapter moves them off the grid of MXFP4."""

from collections.abc import Mapping
from typing import ClassVar

from loratrain.families import Settings, gpt_oss
from loratrain.pretrained.gguf.converter import Converter, converts
from loratrain.pretrained.gguf.keys import Metadata, Unsupported

ASSUMED = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True}


@converts(gpt_oss.GptOss)
class GptOss(Converter):
    architecture = "gpt-oss"
    names: ClassVar[Mapping[str, str]] = {
        **Converter.names,
        "attention.sinks": "attn_sinks.weight",
        "mlp_norm": "post_attention_norm",
    }
    biased = (
        "attention.q", "attention.k", "attention.v", "attention.out", "mlp.router.logits", "mlp.gate_up", "mlp.down",
    )  # fmt: skip
    rope_kinds = ("yarn", "rounded yarn")
    default_rope: ClassVar[Settings] = gpt_oss.DEFAULT_ROPE
    needs_head = True

    def metadata(self) -> Metadata:
        for key, assumed in ASSUMED.items():
            if self.config[key] != assumed:
                raise Unsupported(f"it has {key} = {self.config[key]}, and llama.cpp assumes {assumed}")
        return super().metadata()

    def window_keys(self) -> Metadata:
        return self.periodic_window_keys(2)
