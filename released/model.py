"""The first release's block and decoder: their attribute paths, and the steps that a plugin could replace."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from loratrain.batch import Batch
from loratrain.layers import Attention
from loratrain.layers.context import Context
from loratrain.layers.norms import deferred
from loratrain.layers.rope import RotaryEmbedding, apply_rope
from loratrain.layers.sublayer import select
from loratrain.model import Architecture, Block, checkpointable
from loratrain.released.architecture import Fields, fields_of, layer_groups

# --- Blocks ----------------------------------------------------------------------------------------


class _Layers(nn.ModuleList):
    """One of those lists. A layer that is put into it goes into the model."""

    def __init__(self, owner: nn.Module, names: list[str]) -> None:
        super().__init__([getattr(owner, name) for name in names])
        vars(self)["places"] = {str(number): (owner, name) for number, name in enumerate(names)}

    def __setattr__(self, name: str, value: Any) -> None:
        if place := vars(self).get("places", {}).get(name):
            setattr(*place, value)  # type: ignore[call-arg]
        super().__setattr__(name, value)

    def __getitem__(self, index: Any) -> Any:
        return nn.ModuleList(list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)


def _layers(group: str) -> property:
    def assign(block: Block, layers: Any) -> None:
        owner, names = layer_groups(block)[group]
        for name, layer in zip(names, layers, strict=True):
            setattr(owner, name, layer)

    return property(lambda block: _Layers(*layer_groups(block)[group]), assign)


def _compute(self: Any, x: Tensor, angles: Tensor | None, attend: Any, keep: Tensor | None) -> Any:
    before_attention, after_attention = self.halves
    attended = attend(*before_attention(self, x, angles)).flatten(1)
    return after_attention(self, select(x, keep), select(attended, keep))


def _before_attention(self: Any, x: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = Attention.project_inputs(self.attention, deferred(self.attention_norm, x), None)
    return self.turned(q, angles), self.turned(k, angles), v


def _turned(self: Any, x: Tensor, angles: Tensor | None) -> Tensor:
    return x if angles is None else apply_rope(x, angles, self.attention.rotate)


def _after_attention(self: Any, x: Tensor, attended: Tensor) -> Any:
    x = x + self.attention.output(attended)
    return x + self.mlp(deferred(self.mlp_norm, x))


HALVES = (_before_attention, _after_attention)


@checkpointable
def _released_forward(self: Any, x: Tensor, *rest: Any) -> Any:
    """For a block in which a plugin has replaced one of the released steps, which today's forward would not call."""
    return self.compute(x, *rest)


def _use_released_forward(block: Any) -> None:
    if type(block).forward is Block.forward:
        vars(block).setdefault("forward", types.MethodType(_released_forward, block))


class _Replaceable(property):
    """A released method or value. Once it is replaced, `go_the_released_way` has its owner call it."""

    def __init__(
        self, name: str, default: Any, go_the_released_way: Callable[[Any], None] = _use_released_forward
    ) -> None:
        self.go_the_released_way = go_the_released_way
        self.name = name
        self.default = default

    def __get__(self, block: Any, owner: type | None = None) -> Any:
        if block is None:
            return self.default
        if self.name in vars(block):
            return vars(block)[self.name]
        return types.MethodType(self.default, block) if callable(self.default) else self.default

    def __set__(self, block: Any, value: Any) -> None:
        vars(block)[self.name] = value
        self.go_the_released_way(block)


def _set_project(block: Any, project: Callable[..., Any]) -> None:
    block.attention.project = project
    block.mlp.project = project


def _shape_of(block: Any) -> Architecture:
    """As far as a block can tell."""
    if "shape" in vars(block):
        return vars(block)["shape"]  # type: ignore[no-any-return]
    fields = dataclasses.asdict(Fields.of([block], block.attention_norm)) | {"rope": block.attention.rope}
    return Architecture(family="", vocabulary=0, max_positions=0, layers=1, tied=False, **fields)


def _set_block_shape(block: Any, shape: Architecture) -> None:
    """These are what a block read of its shape in each pass."""
    vars(block)["shape"] = shape
    for name in ("heads", "kv_heads", "head_size", "score_gain"):
        setattr(block.attention, name, getattr(fields_of(shape), name))


def _on_subclass(kind: Any) -> None:
    replaces_a_step = not vars(kind).keys().isdisjoint(("compute", "turned", "halves"))
    if replaces_a_step and kind.forward is Block.forward:
        kind.forward = _released_forward


ReleasedBlock = types.SimpleNamespace(
    shape=property(_shape_of, _set_block_shape),
    qkv=_layers("qkv"),
    attention_out=_layers("attention_out"),
    up=_layers("up"),
    down=_layers("down"),
    project=property(lambda block: block.attention.project, _set_project),
    halves=_Replaceable("halves", HALVES),
    compute=_Replaceable("compute", _compute),
    before_attention=_Replaceable("before_attention", _before_attention),
    turned=_Replaceable("turned", _turned),
    after_attention=_Replaceable("after_attention", _after_attention),
    __init_subclass__=classmethod(_on_subclass),
)


# --- The decoder -----------------------------------------------------------------------------------


def _rotary(decoder: Any, window: int) -> Any:
    mixers = [block.attention for block in decoder.blocks]
    mixer = next((mixer for mixer in mixers if bool(mixer.window) == bool(window)), mixers[0])
    return next((rotary for rotary in decoder.rotary if rotary.rope == mixer.rope), None)


def _angles(self: Any, batch: Batch, window: int) -> Any:
    rotary = _rotary(self, window)
    return None if rotary is None else rotary.angles(batch, self.dtype)


def _frequencies(field: str, window: int, buffer: str) -> property:
    def read(decoder: Any) -> Any:
        return getattr(_rotary(decoder, window), buffer) if getattr(decoder.shape, field) else None

    return property(read, lambda decoder, values: setattr(_rotary(decoder, window), buffer, values))


def _released_through_blocks(self: Any, x: Tensor, batch: Batch, cache: Any = None) -> Tensor:
    """For a decoder whose `angles` a plugin has replaced."""
    context = Context(batch, cache, self.attention_kernel, like=x)
    output: Tensor = self.call_blocks(x, context, lambda mixer: self.angles(batch, mixer.window))
    return output


def _use_released_angles(decoder: Any) -> None:
    decoder.through_blocks = types.MethodType(_released_through_blocks, decoder)


def _on_decoder_subclass(kind: Any) -> None:
    if "angles" in vars(kind) and "through_blocks" not in vars(kind):
        kind.through_blocks = _released_through_blocks


def _replace_shape(decoder: Any, shape: Architecture) -> None:
    """The windows and RoPE's settings were read from the shape in each pass. Today they are the layers'."""
    if shape.make_block == decoder.shape.make_block:
        return
    for block, wanted in zip(decoder.blocks, shape.mixers, strict=False):
        block.attention.window = wanted.window
        block.attention.rope = wanted.rope
    known = {rotary.rope for rotary in decoder.rotary}
    for rope in dict.fromkeys(mixer.rope for mixer in shape.mixers):
        if rope and rope not in known:
            decoder.rotary.append(RotaryEmbedding(rope))


ReleasedDecoder = types.SimpleNamespace(
    angles=_Replaceable("angles", _angles, _use_released_angles),
    replace_shape=_replace_shape,
    __init_subclass__=classmethod(_on_decoder_subclass),
    rope=_frequencies("rope", 0, "frequencies"),
    window_rope=_frequencies("window_rope", 1, "frequencies"),
    long_rope=_frequencies("long_rope", 0, "long_frequencies"),
)
