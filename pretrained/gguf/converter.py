"""What a converter is: a family as one of llama.cpp's architectures, with its keys and its tensors' names and layouts.

It reads our layers, and not config.json, wherever it can: they have the defaults and the older spellings resolved.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from loratrain.families import Family, Settings
from loratrain.layers import MLP, Attention, Experts, Rope
from loratrain.model import Architecture
from loratrain.pretrained.gguf.keys import Metadata, Unsupported, expert_keys, last_of_each, one_or_each, the_same
from loratrain.pretrained.gguf.rope import StoredRope, is_unscaled, stored_rope
from loratrain.pretrained.names import IN_BLOCK, their_key
from loratrain.pretrained.weights import skeleton

Index = slice | Tensor


@dataclass(frozen=True)
class Part:
    """One of llama.cpp's layers, as a choice and an order of the outputs and inputs of one of ours.

    The same choice applies to the layer's weight, its bias and its adapter.
    """

    name: str
    outputs: Index = field(default_factory=lambda: slice(None))
    inputs: Index = field(default_factory=lambda: slice(None))

    def of_matrix(self, values: Tensor) -> Tensor:
        return values[..., self.outputs, :][..., self.inputs]

    def of_vector(self, values: Tensor) -> Tensor:
        return values[..., self.outputs]


class Converter:
    """The defaults are those of a Llama-like decoder. A subclass overrides what differs."""

    architecture: ClassVar[str]
    """llama.cpp's name for it."""
    names: ClassVar[Mapping[str, str]] = {
        "embedding": "token_embd",
        "attention_norm": "attn_norm",
        "attention.q": "attn_q",
        "attention.k": "attn_k",
        "attention.v": "attn_v",
        "attention.q_norm": "attn_q_norm",
        "attention.k_norm": "attn_k_norm",
        "attention.out": "attn_output",
        "attention.out_norm": "post_attention_norm",
        "mlp_norm": "ffn_norm",
        "mlp.gate": "ffn_gate",
        "mlp.up": "ffn_up",
        "mlp.down": "ffn_down",
        "mlp.router.logits": "ffn_gate_inp",
        "mlp.out_norm": "post_ffw_norm",
        "norm": "output_norm",
        "head": "output",
    }
    """llama.cpp's name for each of our modules, from its block on. A single weight is named with its ending."""
    biased: ClassVar[Collection[str]] = ()
    """Our modules whose bias llama.cpp adds."""
    rope_kinds: ClassVar[Collection[str]] = ("linear", "yarn")
    """Of those that rope.py knows."""
    default_rope: ClassVar[Settings] = {}
    """What the family takes if config.json has no RoPE parameters."""
    needs_head: ClassVar[bool] = False
    """llama.cpp does not take the embedding for a missing head, so a tied one is written twice."""
    ignores_adapters: ClassVar[Collection[str]] = ()
    """Our modules whose adapter llama.cpp would load, and never apply."""
    ollama_drops_yarns_gain: ClassVar[bool] = False
    """Its own engine does so for some architectures, whatever the file says."""

    def __init__(self, family: Family, shape: Architecture) -> None:
        self.config = family.config
        self.shape = shape
        self.model: Any = skeleton(shape)
        self.attentions = {layer: mixer for layer, mixer in enumerate(shape.mixers) if isinstance(mixer, Attention)}

    def notices(self) -> list[str]:
        """Where the file behaves otherwise than the model."""
        notices = list(self._stored_rope().notices)
        keys = self.metadata()
        if self.ollama_drops_yarns_gain and keys.get("rope.scaling.type") == "yarn":
            notices.append("Ollama leaves out YaRN's gain on attention for this family. Serve it with llama.cpp.")
        context = keys["context_length"]
        if context < self.shape.max_positions:
            notices.append(
                f"llama.cpp has no sliding window for this family, so the GGUF's context is the window's {context:,} "
                f"tokens, and not {self.shape.max_positions:,}."
            )
        return notices

    # --- Keys ---

    def metadata(self) -> Metadata:
        """Raises Unsupported for a model that these keys can't describe."""
        sizes = {
            "vocab_size": self.shape.vocabulary,
            "context_length": self.shape.max_positions,
            "embedding_length": self.shape.width,
            "block_count": self.shape.layers,
        }
        return sizes | self.norm_keys() | self.head_keys() | self.mlp_keys() | self.rope_keys() | self.window_keys()

    def norm_keys(self) -> Metadata:
        return {"attention.layer_norm_rms_epsilon": float(self.model.norm.eps)}

    def head_keys(self) -> Metadata:
        attentions = self.attentions.values()
        head_size = the_same("head size", (attention.head_size for attention in attentions))
        return {
            "attention.head_count": the_same("number of heads", (attention.heads for attention in attentions)),
            "attention.head_count_kv": one_or_each([attention.kv_heads for attention in attentions]),
            "attention.key_length": head_size,
            "attention.value_length": head_size,
        }

    def require_heads_to_fill_the_width(self) -> None:
        if any(attention.heads * attention.head_size != self.shape.width for attention in self.attentions.values()):
            raise Unsupported("its head_dim is not hidden_size / num_attention_heads, as llama.cpp assumes")

    def mlp_keys(self) -> Metadata:
        mlps: list[Any] = [block.mlp for block in self.shape.blocks]
        if all(isinstance(mlp, MLP) for mlp in mlps):
            return {"feed_forward_length": one_or_each([mlp.hidden for mlp in mlps])}
        if not all(isinstance(mlp, Experts) for mlp in mlps):
            raise Unsupported("only some of its layers have experts")
        return {"feed_forward_length": mlps[0].hidden} | expert_keys(mlps[0])

    def rope(self) -> Rope | None:
        """That of the layers without a window, where the two kinds differ."""
        return the_same("RoPE", (attention.rope for attention in self.attentions.values()))

    def full_and_sliding_rope(self) -> tuple[Rope, Rope]:
        """For an architecture whose sliding layers have an unscaled RoPE."""
        ropes = {bool(attention.window): attention.rope for attention in self.attentions.values() if attention.rope}
        full = ropes.get(False) or ropes[True]
        sliding = ropes.get(True, Rope(full.theta, full.size))
        if not is_unscaled(sliding):
            raise Unsupported("the RoPE of its sliding layers is scaled")
        return full, sliding

    def rope_keys(self) -> Metadata:
        return self._stored_rope().keys

    def window_keys(self) -> Metadata:
        """For an architecture in which llama.cpp has no window. Up to the window's length, that changes nothing."""
        return {"context_length": min(filter(None, [*self.windows(), self.shape.max_positions]))}

    def windows(self) -> list[int]:
        return [attention.window for attention in self.attentions.values()]

    def periodic_window_keys(self, period: int) -> Metadata:
        """For an architecture in which every layer slides but the last of each `period`."""
        windows = self.windows()
        if [not window for window in windows] != last_of_each(period, len(windows)):
            raise Unsupported(
                f"its layer_types are not those that llama.cpp assumes: one full layer ends each {period}"
            )
        return {"attention.sliding_window": max(windows)}

    def _stored_rope(self) -> StoredRope:
        return stored_rope(self.rope(), self.config, self.default_rope, self.rope_kinds)

    # --- Tensors ---

    def parts(self, module: str, layer: Any) -> list[Part]:
        """What a module becomes. `module` is its name from its block on, and `layer` its half of that block."""
        if isinstance(layer, Experts) and module == "mlp.gate_up":
            gate, up = slice(None, layer.hidden), slice(layer.hidden, None)
            if layer.interleaved:
                gate, up = slice(0, None, 2), slice(1, None, 2)
            return [Part("ffn_gate_exps", gate), Part("ffn_up_exps", up)]
        if isinstance(layer, Experts) and module == "mlp.down":
            return [Part("ffn_down_exps")]
        return [Part(self.names[module])] if module in self.names else []

    def adjusted(self, name: str, values: Tensor) -> Tensor:
        """A weight's values as llama.cpp wants them. `name` is ours, in full."""
        module = self.model.get_submodule(name.rpartition(".")[0])
        if getattr(module, "kind", None) == "rms_plus_one":
            return values.float() + 1
        if name.endswith(".convolution.weight"):
            return values.squeeze(1)  # [channels, taps]
        return values

    def constants(self) -> dict[str, Tensor]:
        """Tensors that llama.cpp wants, and that are no weights of ours."""
        return self._stored_rope().tensors

    def named_parts(self, path: str) -> list[Part]:
        """`parts` of the module or the single weight at this path in our model, with llama.cpp's names in full."""
        in_block = IN_BLOCK.fullmatch(path)
        if not in_block:
            return self.parts(path, None)
        number, module = in_block.groups()
        half = getattr(self.model.blocks[int(number)], module.partition(".")[0])
        return [Part(f"blk.{number}.{part.name}", part.outputs, part.inputs) for part in self.parts(module, half)]

    def convert(self, name: str, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        """llama.cpp's tensors for one of our weights, which is laid out as in our layers."""
        values = self.adjusted(name, values)
        path, _, ending = name.rpartition(".")
        if within_block(name) in self.names:
            yield from ((part.name, part.of_vector(values)) for part in self.named_parts(name))
            return
        parts = self.named_parts(path)
        if not parts or (ending != "weight" and within_block(path) not in self.biased):
            raise Unsupported(f"llama.cpp's {self.architecture} has no place for its {their_key(self.shape, name)}")
        is_matrix = ending == "weight" and values.ndim > 1
        for part in parts:
            yield f"{part.name}.{ending}", part.of_matrix(values) if is_matrix else part.of_vector(values)

    def tensors(self, weights: Iterable[tuple[str, Tensor]], has_own_head: bool) -> Iterator[tuple[str, Tensor]]:
        """All that the file holds, one at a time. `weights` are by our names, and have no tied head."""
        yield from self.constants().items()
        for name, values in weights:
            yield from self.convert(name, values)
            if name == "embedding.weight" and self.needs_head and not has_own_head:
                yield from self.convert("head.weight", values)

    def shapes(self, has_own_head: bool) -> dict[str, torch.Size]:
        """Of `tensors`, in their order. No weight is read."""
        empty = self.model.state_dict()
        if not has_own_head:
            del empty["head.weight"]
        return {name: values.shape for name, values in self.tensors(empty.items(), has_own_head)}


CONVERTERS: dict[type[Family], type[Converter]] = {}
AnyConverter = TypeVar("AnyConverter", bound=type[Converter])


def converts(*families: type[Family]) -> Callable[[AnyConverter], AnyConverter]:
    """A class decorator. A family's subclass needs an entry of its own, since it may compute anything."""

    def register(converter: AnyConverter) -> AnyConverter:
        CONVERTERS.update(dict.fromkeys(families, converter))
        return converter

    return register


def within_block(name: str) -> str:
    in_block = IN_BLOCK.fullmatch(name)
    return in_block[2] if in_block else name
