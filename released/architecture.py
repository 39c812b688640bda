"""The first release's one flat `Architecture`, and the layers that were built from it."""

import dataclasses
import types
from typing import Any

import torch
from torch import nn

from loratrain import families
from loratrain.layers import MLP, Attention, NoNorm, Norm, Rope
from loratrain.model import Architecture, Block


@dataclasses.dataclass(frozen=True)
class Fields:
    """The released fields that today are the layers' own. From these, it builds the same layers."""

    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope: Rope | None
    long_rope: tuple[int, Rope] | None = None
    window_rope: Rope | None = None
    windows: tuple[int, ...] = ()
    norm: Any = "rms"
    qk_norm: bool = False
    output_norms: bool = False
    mlp: Any = "swiglu"
    joined: tuple[str, ...] = ()
    biased: tuple[str, ...] = ()
    transposed: bool = False
    score_gain: float = 1.0

    @classmethod
    def of(cls, blocks: list[Any], norm: Any) -> "Fields":
        attention, mlp = blocks[0].attention, blocks[0].mlp
        mixers = [block.attention for block in blocks]
        ropes = {bool(mixer.window): mixer.rope for mixer in mixers}
        rope = ropes.get(False, ropes.get(True))
        groups = layer_groups(blocks[0])
        return cls(
            width=attention.width,
            mlp_width=mlp.hidden,
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            norm_eps=getattr(norm, "eps", 0.0),
            rope=dataclasses.replace(rope, long=None, long_after=0) if rope else None,
            long_rope=(rope.long_after, rope.long) if rope and rope.long else None,
            window_rope=ropes[True] if ropes.get(True, rope) != rope else None,
            windows=tuple(mixer.window for mixer in mixers) if True in ropes else (),
            norm=getattr(norm, "kind", "rms"),
            qk_norm=not isinstance(attention.q_norm, NoNorm),
            output_norms=not isinstance(attention.out_norm, NoNorm),
            mlp=mlp.kind,
            joined=tuple(name for name, half in (("qkv", attention), ("up", mlp)) if half.joined),
            biased=tuple(name for name, (half, layers) in groups.items() if _has_bias(half, layers[0])),
            transposed=getattr(attention.out, "transposed", False),
            score_gain=attention.score_gain,
        )

    def make_norm(self, size: int) -> Norm:
        return Norm(size, eps=self.norm_eps, kind=self.norm)

    def parts(self, layer: int) -> tuple[Norm, Attention, Norm, MLP]:
        window = self.windows[layer] if self.windows else 0
        rope = self.window_rope if window and self.window_rope else self.rope
        if rope and self.long_rope:
            rope = dataclasses.replace(rope, long_after=self.long_rope[0], long=self.long_rope[1])
        attention = Attention(
            width=self.width,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            rope=rope,
            window=window,
            score_gain=self.score_gain,
            q_norm=self.make_norm(self.head_size) if self.qk_norm else None,
            k_norm=self.make_norm(self.head_size) if self.qk_norm else None,
            out_norm=self.make_norm(self.width) if self.output_norms else None,
            qkv_bias="qkv" in self.biased,
            out_bias="attention_out" in self.biased,
            joined="qkv" in self.joined,
            transposed=self.transposed,
        )
        mlp = MLP(
            width=self.width,
            hidden=self.mlp_width,
            activation=self.mlp,
            out_norm=self.make_norm(self.width) if self.output_norms else None,
            up_bias="up" in self.biased,
            down_bias="down" in self.biased,
            joined="up" in self.joined,
            transposed=self.transposed,
        )
        return self.make_norm(self.width), attention, self.make_norm(self.width), mlp

    def make_block(self, layer: int) -> Block:
        return Block(*self.parts(layer))


def _has_bias(half: nn.Module, layer: str) -> bool:
    return getattr(getattr(half, layer), "bias", None) is not None  # a plugin may have wrapped it


def fields_of(shape: Architecture) -> Fields:
    given = getattr(shape.make_block, "__self__", None)
    if isinstance(given, Fields):
        return given
    with torch.device("meta"):
        return Fields.of(shape.blocks, shape.make_norm(shape.width))


def flat_architecture(
    self: Architecture,
    family: str,
    vocabulary: int,
    max_positions: int,
    layers: int,
    width: int,
    mlp_width: Any = ...,
    heads: Any = ...,
    kv_heads: Any = ...,
    head_size: Any = ...,
    norm_eps: Any = ...,
    tied: bool = False,
    rope: Any = ...,
    long_rope: Any = ...,
    window_rope: Any = ...,
    windows: Any = ...,
    norm: Any = ...,
    qk_norm: Any = ...,
    output_norms: Any = ...,
    mlp: Any = ...,
    joined: Any = ...,
    biased: Any = ...,
    transposed: Any = ...,
    embedding_gain: float = 1.0,
    score_gain: Any = ...,
    **todays: Any,
) -> None:
    """`todays` are the fields that dataclasses.replace passes along with a released one."""
    arguments = locals()
    given = {field.name: arguments[field.name] for field in dataclasses.fields(Fields)}
    given = {name: value for name, value in given.items() if value is not ...}
    sizes: dict[str, Any] = {"family": family, "vocabulary": vocabulary, "max_positions": max_positions}
    sizes |= {"layers": layers, "width": width, "tied": tied, "embedding_gain": embedding_gain}
    if todays:
        fields = dataclasses.replace(fields_of(Architecture(**sizes, **todays)), **given)
    else:
        fields = Fields(**given)
        known = families.FAMILIES.get(family)
        todays = {"names": known.names if known else None, "pads_rows": family == "transformers"}
        todays["has_our_layers"] = family != "transformers"
    todays |= {"make_block": fields.make_block, "make_norm": fields.make_norm}
    todays["learned_positions"] = fields.rope is None
    Architecture.__init__(self, **sizes, **todays)


def _linears(self: Architecture) -> dict[str, tuple[int, list[int]]]:
    sizes = {}
    for group, (half, names) in layer_groups(self.blocks[0]).items():
        layers = [getattr(half, name) for name in names]
        sizes[group] = layers[0].in_features, [layer.out_features for layer in layers]
    return sizes


def _field(name: str) -> property:
    return property(lambda shape: getattr(fields_of(shape), name))


Flat = types.SimpleNamespace(linears=_linears, **{x.name: _field(x.name) for x in dataclasses.fields(Fields)})


def norm_of_shape(self: Norm, shape: Architecture, size: int) -> None:
    fields = fields_of(shape)
    Norm.__init__(self, size, eps=fields.norm_eps, kind=fields.norm)


def block_of_shape(self: Block, shape: Architecture) -> None:
    """It can't know its layer. Put in a decoder's place for one, it takes that layer's window and RoPE."""
    Block.__init__(self, *fields_of(shape).parts(0))
    vars(self)["shape"] = shape
    if len({(mixer.window, mixer.rope) for mixer in shape.mixers}) > 1:
        self.attention.__class__ = _AttentionOfAnyLayer
        vars(self.attention)["mixers"] = shape.mixers


class _AttentionOfAnyLayer(Attention):
    def bind(self, context: Any, layer: int) -> Any:
        original = vars(self)["mixers"][layer]
        self.window = original.window
        self.rope = original.rope
        return super().bind(context, layer)


def layer_groups(block: Any) -> dict[str, tuple[nn.Module, list[str]]]:
    """The released lists of layers: whose they are today, and under which names."""
    attention, mlp = block.attention, block.mlp
    up = ["gate", "up"] if mlp.gated else ["up"]
    return {
        "qkv": (attention, ["qkv"] if attention.joined else ["q", "k", "v"]),
        "attention_out": (attention, ["out"]),
        "up": (mlp, ["gate_up"] if mlp.joined else up),
        "down": (mlp, ["down"]),
    }
