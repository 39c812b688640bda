"""Llama and its kin, whose RoPE in llama.cpp pairs neighbours, and not a head's two halves."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch

from loratrain.families import Settings, granite, granitemoe, llama, ministral3, mistral, mixtral, smollm3
from loratrain.layers import Rope
from loratrain.pretrained.gguf.converter import Converter, Part, converts
from loratrain.pretrained.gguf.keys import Metadata, Unsupported, last_of_each, the_same

PROJECTIONS = ("attention.q", "attention.k", "attention.v", "attention.out", "mlp.gate", "mlp.up", "mlp.down")


@converts(llama.Llama, mistral.Mistral, mixtral.Mixtral)
class Llama(Converter):
    architecture = "llama"
    biased: ClassVar[Collection[str]] = PROJECTIONS
    rope_kinds: ClassVar[Collection[str]] = ("linear", "yarn", "factors")

    def parts(self, module: str, layer: Any) -> list[Part]:
        if module not in ("attention.q", "attention.k"):
            return super().parts(module, layer)
        heads = layer.heads if module == "attention.q" else layer.kv_heads
        by_half = torch.arange(heads * layer.head_size).view(heads, 2, -1)
        return [Part(self.names[module], outputs=by_half.mT.flatten())]


@converts(granite.Granite)
class Granite(Llama):
    architecture = "granite"

    def metadata(self) -> Metadata:
        multipliers = {
            "embedding_scale": "embedding_multiplier",
            "attention.scale": "attention_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        }
        return super().metadata() | {key: float(self.config[theirs]) for key, theirs in multipliers.items()}


@converts(granitemoe.GraniteMoe)
class GraniteMoe(Granite):
    architecture = "granitemoe"


@converts(smollm3.SmolLM3)
class SmolLM3(Llama):
    architecture = "smollm3"
    biased = ()
    rope_kinds = ("linear", "yarn")

    def rope(self) -> Rope | None:
        ropes = [attention.rope for attention in self.attentions.values()]
        if [rope is None for rope in ropes] != last_of_each(4, len(ropes)):
            raise Unsupported("its no_rope_layers are not those that llama.cpp assumes: every fourth")
        return the_same("RoPE", filter(None, ropes))


@converts(ministral3.Ministral3)
class Ministral3(Llama):
    architecture = "mistral3"
    rope_kinds = ("linear", "yarn")
    default_rope: ClassVar[Settings] = ministral3.DEFAULT_ROPE

    def metadata(self) -> Metadata:
        attention: Any = self.attentions[0]
        keys = {
            "attention.temperature_scale": attention.growth,
            "rope.scaling_beta": attention.growth,  # Ollama's name for it
            "rope.scaling.original_context_length": attention.period,
        }
        if attention.rope.gain == 1:  # by these two, Ollama knows to leave out YaRN's gain
            keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
        return super().metadata() | keys
