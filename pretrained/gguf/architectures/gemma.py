"""Gemma 3 and Gemma 4."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from loratrain.families import gemma3, gemma4
from loratrain.layers import Rope
from loratrain.layers.dense_and_experts import DenseAndExperts
from loratrain.pretrained.gguf.converter import Converter, converts
from loratrain.pretrained.gguf.keys import Metadata, Unsupported, expert_keys, one_or_each, the_same
from loratrain.pretrained.gguf.rope import divisors

LAYERS_OF_27B = 62


@converts(gemma3.Gemma3)
class Gemma3(Converter):
    architecture = "gemma3"
    rope_kinds = ("linear",)

    def rope(self) -> Rope:
        return self.full_and_sliding_rope()[0]

    def window_keys(self) -> Metadata:
        theta = self.full_and_sliding_rope()[1].theta
        return self.periodic_window_keys(6) | {"rope.freq_base_swa": theta, "rope.local.freq_base": theta}  # Ollama's

    def adjusted(self, name: str, values: Tensor) -> Tensor:
        """llama.cpp has no key for query_pre_attn_scalar, and assumes the usual. Any other goes into q's norm."""
        values = super().adjusted(name, values)
        if not name.endswith(".q_norm.weight"):
            return values
        attention = self.attentions[0]
        assumed = self.shape.width // attention.heads if self.shape.layers == LAYERS_OF_27B else attention.head_size
        gain: float = (assumed / self.config["query_pre_attn_scalar"]) ** 0.5
        return values * gain


@converts(gemma4.Gemma4)
class Gemma4(Converter):
    architecture = "gemma4"
    names: ClassVar[Mapping[str, str]] = {
        **Converter.names,
        "gain": "layer_output_scale.weight",
        # With per-layer embeddings:
        "layer_embeddings.table": "per_layer_token_embd",
        "layer_embeddings.projection": "per_layer_model_proj",
        "layer_embeddings.norm": "per_layer_proj_norm",
        "embedding_mlp.gate": "inp_gate",
        "embedding_mlp.down": "proj",
        "embedding_mlp.out_norm": "post_norm",
        # With experts:
        "mlp.dense_norm": "ffn_norm",
        "mlp.dense.gate": "ffn_gate",
        "mlp.dense.up": "ffn_up",
        "mlp.dense.down": "ffn_down",
        "mlp.dense.out_norm": "post_ffw_norm_1",
        "mlp.experts_norm": "pre_ffw_norm_2",
        "mlp.experts.router.scale": "ffn_gate_inp.scale",
        "mlp.experts.router.per_expert_scale": "ffn_down_exps.scale",
        "mlp.experts.router.logits": "ffn_gate_inp",
        "mlp.experts.gate_up": "ffn_gate_up_exps",
        "mlp.experts.down": "ffn_down_exps",
        "mlp.experts.out_norm": "post_ffw_norm_2",
    }
    rope_kinds = ("factors",)
    ignores_adapters = ("layer_embeddings.table", "layer_embeddings.projection")

    def metadata(self) -> Metadata:
        embeddings = self.shape.layer_embeddings
        return super().metadata() | {
            "embedding_length_per_layer_input": embeddings.size if embeddings else 0,
            "final_logit_softcapping": self.shape.logit_cap or 0.0,
            "attention.shared_kv_layers": self.borrowing_layers(),
        }

    def borrowing_layers(self) -> int:
        lenders = {layer: getattr(attention, "lender", None) for layer, attention in self.attentions.items()}
        borrowers = [layer for layer, lender in lenders.items() if lender is not None]
        for layer in borrowers:
            if lenders[layer] != borrowers[0] - (2 if self.attentions[layer].window else 1):
                raise Unsupported("its last two layers with keys of their own are not a sliding and then a full one")
        return len(borrowers)

    def head_keys(self) -> Metadata:
        attentions = self.attentions.values()
        full = the_same("head size", (attention.head_size for attention in attentions if not attention.window))
        sliding = the_same("window's head size", (attention.head_size for attention in attentions if attention.window))
        return {
            "attention.head_count": self.attentions[0].heads,
            "attention.head_count_kv": one_or_each([attention.kv_heads for attention in attentions]),
            "attention.key_length": full,
            "attention.value_length": full,
            "attention.key_length_swa": sliding,
            "attention.value_length_swa": sliding,
        }

    def mlp_keys(self) -> Metadata:
        mlps: list[Any] = [block.mlp for block in self.shape.blocks]
        if not isinstance(mlps[0], DenseAndExperts):
            return super().mlp_keys()
        return {"feed_forward_length": one_or_each([mlp.dense.hidden for mlp in mlps])} | expert_keys(mlps[0].experts)

    def rope(self) -> Rope:
        full, _ = self.full_and_sliding_rope()
        if full.gain != 1:
            raise Unsupported("its RoPE scales the queries and keys of the full layers alone")
        return full

    def constants(self) -> dict[str, Tensor]:
        return {"rope_freqs.weight": divisors(self.rope())}  # required even where they are all 1

    def window_keys(self) -> Metadata:
        _, sliding = self.full_and_sliding_rope()
        return {
            "attention.sliding_window": max(self.windows()),
            "attention.sliding_window_pattern": [window > 0 for window in self.windows()],
            "rope.freq_base_swa": sliding.theta,
            "rope.dimension_count_swa": sliding.size,
        }
