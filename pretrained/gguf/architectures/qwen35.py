"""Qwen3.5, dense and with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from loratrain.families import qwen3_5, qwen3_5_moe
from loratrain.fused.delta_rule import Heads
from loratrain.layers import GatedDelta
from loratrain.pretrained.gguf.converter import Converter, Part, converts
from loratrain.pretrained.gguf.keys import Metadata, Unsupported, last_of_each


@converts(qwen3_5.Qwen35)
class Qwen35(Converter):
    architecture = "qwen35"
    names: ClassVar[Mapping[str, str]] = {
        **Converter.names,
        "mlp_norm": "post_attention_norm",
        "attention.qkv": "attn_qkv",
        "attention.gate": "attn_gate",
        "attention.beta": "ssm_beta",
        "attention.step": "ssm_alpha",
        "attention.log_rate": "ssm_a",
        "attention.step_bias": "ssm_dt.bias",
        "attention.convolution": "ssm_conv1d",
        "attention.head_norm": "ssm_norm",
    }
    ollama_drops_yarns_gain = True

    def metadata(self) -> Metadata:
        keys = super().metadata()
        linear = self.shape.mixers[0]
        interval = min(self.attentions) + 1
        is_full = [layer in self.attentions for layer in range(self.shape.layers)]
        if not isinstance(linear, GatedDelta) or is_full != last_of_each(interval, len(is_full)):
            raise Unsupported(
                "its layer_types are not as llama.cpp assumes: equal runs of linear layers, each before a full one"
            )
        heads = linear.heads
        if heads.key_size != heads.value_size:
            raise Unsupported("its linear_key_head_dim and linear_value_head_dim differ")
        # In text, time, height and width are all the position. They take the frequencies in turn, and none is left.
        pairs = keys["rope.dimension_count"] // 2
        sections = [len(range(first, pairs, 3)) for first in range(3)]
        return keys | {
            "rope.dimension_sections": [*sections, 0],
            "full_attention_interval": interval,
            "ssm.conv_kernel": linear.convolution.taps,
            "ssm.state_size": heads.key_size,
            "ssm.group_count": heads.key_heads,
            "ssm.time_step_rank": heads.value_heads,
            "ssm.inner_size": linear.value_width,
        }

    def parts(self, module: str, layer: Any) -> list[Part]:
        if not isinstance(layer, GatedDelta) or module == "attention.head_norm":
            return super().parts(module, layer)
        heads = layer.heads
        values = _value_order(heads, heads.value_size)
        if module == "attention.out":
            return [Part("ssm_out", inputs=values)]
        if module == "attention.gate":
            return [Part(self.names[module], values)]
        if module in ("attention.qkv", "attention.convolution"):
            before_values = 2 * heads.key_heads * heads.key_size
            return [Part(self.names[module], torch.cat([torch.arange(before_values), before_values + values]))]
        return [Part(self.names[module], _value_order(heads, 1))]

    def adjusted(self, name: str, values: Tensor) -> Tensor:
        return -values.float().exp() if name.endswith(".log_rate") else super().adjusted(name, values)


@converts(qwen3_5_moe.Qwen35Moe)
class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"
    names: ClassVar[Mapping[str, str]] = {
        **Qwen35.names,
        "mlp.shared.gate": "ffn_gate_shexp",
        "mlp.shared.up": "ffn_up_shexp",
        "mlp.shared.down": "ffn_down_shexp",
        "mlp.shared_gate": "ffn_gate_inp_shexp",
    }

    def mlp_keys(self) -> Metadata:
        shared = self.config["shared_expert_intermediate_size"]
        return super().mlp_keys() | {"expert_shared_feed_forward_length": shared}


def _value_order(heads: Heads, size: int) -> Tensor:
    """Our value heads are grouped by their key head. llama.cpp's go through all key heads, and then again."""
    grouped = torch.arange(heads.value_heads * size).view(heads.key_heads, -1, size)
    return grouped.transpose(0, 1).flatten()
