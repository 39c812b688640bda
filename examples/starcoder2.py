"""The StarCoder2 family: Llama with LayerNorm, biases, an MLP with no gate, and a sliding window in every layer.

loratrain train --plugins examples/starcoder2.py --model.name bigcode/starcoder2-3b --data.path code.jsonl
"""

from typing import Any, ClassVar

from loratrain.families import register
from loratrain.families.llama import Llama
from loratrain.layers import Mixer, Norm, Sublayer


@register
class Starcoder2(Llama):
    model_type = "starcoder2"
    defaults: ClassVar = {
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 4096,
        "norm_epsilon": 1e-5,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "use_bias": True,
    }
    names: ClassVar = {**Llama.names, "mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}

    def refuse_unimplemented(self) -> None:
        self.only("hidden_act", "gelu_pytorch_tanh", "gelu_new")  # both with tanh, unlike "gelu"

    def attention(self, layer: int, **differences: Any) -> Mixer:
        bias = self.config["use_bias"]
        return super().attention(layer, qkv_bias=bias, out_bias=bias, **differences)

    def mlp(self, layer: int, **differences: Any) -> Sublayer:
        bias = self.config["use_bias"]
        return super().mlp(layer, activation="gelu", up_bias=bias, down_bias=bias, **differences)

    def norm(self, size: int) -> Norm:
        return Norm(size, eps=self.config["norm_epsilon"], kind="layer")

    def window(self, layer: int) -> int:
        return self.size_or("sliding_window", 0)
