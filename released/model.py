"""The model as the first release had it: one flat `Architecture`, and blocks that hold their linear layers in lists."""

import dataclasses
import functools
import re
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from loratrain import compat, families, tuning
from loratrain.batch import Batch
from loratrain.data import Loader, Step
from loratrain.layers import MLP, Attention, NoNorm, Norm, Rope
from loratrain.layers.context import Context
from loratrain.layers.norms import deferred
from loratrain.layers.rope import RotaryEmbedding, apply_rope
from loratrain.layers.sublayer import select
from loratrain.model import Architecture, Block, checkpointable
from loratrain.plugins import Hooks, Run, _loading
from loratrain.pretrained import Network
from loratrain.pretrained.names import IN_BLOCK
from loratrain.pretrained.names import their_name as todays_their_name

# --- The flat Architecture -------------------------------------------------------------------------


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
        groups = _groups(blocks[0])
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


def _fields(shape: Architecture) -> Fields:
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
        fields = dataclasses.replace(_fields(Architecture(**sizes, **todays)), **given)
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
    for group, (half, names) in _groups(self.blocks[0]).items():
        layers = [getattr(half, name) for name in names]
        sizes[group] = layers[0].in_features, [layer.out_features for layer in layers]
    return sizes


def _field(name: str) -> property:
    return property(lambda shape: getattr(_fields(shape), name))


Flat = types.SimpleNamespace(linears=_linears, **{x.name: _field(x.name) for x in dataclasses.fields(Fields)})


def norm_of_shape(self: Norm, shape: Architecture, size: int) -> None:
    fields = _fields(shape)
    Norm.__init__(self, size, eps=fields.norm_eps, kind=fields.norm)


def block_of_shape(self: Block, shape: Architecture) -> None:
    """It can't know its layer. Put in a decoder's place for one, it takes that layer's window and RoPE."""
    Block.__init__(self, *_fields(shape).parts(0))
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


# --- Blocks ----------------------------------------------------------------------------------------


def _groups(block: Any) -> dict[str, tuple[nn.Module, list[str]]]:
    """The released lists of layers: whose they are today, and under which names."""
    attention, mlp = block.attention, block.mlp
    up = ["gate", "up"] if mlp.gated else ["up"]
    return {
        "qkv": (attention, ["qkv"] if attention.joined else ["q", "k", "v"]),
        "attention_out": (attention, ["out"]),
        "up": (mlp, ["gate_up"] if mlp.joined else up),
        "down": (mlp, ["down"]),
    }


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
        owner, names = _groups(block)[group]
        for name, layer in zip(names, layers, strict=True):
            setattr(owner, name, layer)

    return property(lambda block: _Layers(*_groups(block)[group]), assign)


def _compute(self: Any, x: Tensor, angles: Tensor | None, attend: Any, keep: Tensor | None) -> Any:
    before_attention, after_attention = self.halves
    attended = attend(*before_attention(self, x, angles)).flatten(1)
    return after_attention(self, select(x, keep), select(attended, keep))


def _before_attention(self: Any, x: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = Attention.queries_keys_values(self.attention, deferred(self.attention_norm, x), None)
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
        setattr(block.attention, name, getattr(_fields(shape), name))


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


def weight_names(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, block in model.named_modules():
        if isinstance(block, Block) and isinstance(block.attention, Attention) and isinstance(block.mlp, MLP):
            for attribute in ("q_norm", "k_norm", "attention_out_norm", "mlp_out_norm", *_groups(block)):
                yield from getattr(block, attribute).named_parameters(f"{path}.{attribute}")


class _ByEitherName(dict[Any, Any]):
    """What a plugin stored under weights' names. A key starts with today's name in it, and either name finds it.

    It then takes the spelling that was used, so that it is saved as the plugin will ask for it again.
    """

    def __init__(self, stored: dict[Any, Any], shape: Architecture) -> None:
        self.shape = shape
        super().__init__({self.todays(key): values for key, values in stored.items()})
        self.spellings = {key: key for key in self}  # by today's

    def todays(self, key: Any) -> Any:
        def path(found: re.Match[str]) -> str:
            return f"blocks.{found[1]}.{_todays_path(self.shape.blocks[int(found[1])], found[2])}"

        return re.sub(compat.RELEASED_PATH, path, key) if isinstance(key, str) else key

    def respell(self, key: Any) -> None:
        if dict.__contains__(self, key):
            return
        todays = self.todays(key)
        if dict.__contains__(self, self.spellings.get(todays)):
            dict.__setitem__(self, key, dict.pop(self, self.spellings[todays]))
        self.spellings[todays] = key

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _respelling(method: str) -> Callable[..., Any]:
    def call(self: _ByEitherName, key: Any, *rest: Any) -> Any:
        self.respell(key)
        return getattr(dict, method)(self, key, *rest)

    return call


for _method in ("__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault"):
    setattr(_ByEitherName, _method, _respelling(_method))


def by_either_name(stored: dict[Any, Any], shape: Architecture) -> dict[Any, Any]:
    return _ByEitherName(stored, shape)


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
    for layer, block in enumerate(self.blocks):
        attend = block.attention.bind(context, layer)
        keep = batch.scored if layer == len(self.blocks) - 1 else None
        x = block(x, self.angles(batch, block.attention.window), attend, keep)
    return x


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

# --- Families --------------------------------------------------------------------------------------

TODAYS_NAMES = {
    "qkv.0": ("attention.q", "attention.qkv"),
    "qkv.1": ("attention.k",),
    "qkv.2": ("attention.v",),
    "q_norm": ("attention.q_norm",),
    "k_norm": ("attention.k_norm",),
    "attention_out.0": ("attention.out",),
    "attention_out_norm": ("attention.out_norm",),
    "up.0": ("mlp.gate", "mlp.gate_up"),
    "up.1": ("mlp.up",),
    "down.0": ("mlp.down",),
    "mlp_out_norm": ("mlp.out_norm",),
}


def _released_names(family: type[families.Family]) -> dict[str, str]:
    released = {today: name for name, todays in TODAYS_NAMES.items() for today in todays}
    if "mlp.gate" not in family.names:
        released["mlp.up"] = "up.0"
    return {released.get(name, name): theirs for name, theirs in family.names.items()}


def _todays_names(names: dict[str, str]) -> dict[str, str]:
    todays = {today: theirs for name, theirs in names.items() for today in TODAYS_NAMES.get(name, [name])}
    return {"mlp.up": names.get("up.0", "mlp.up")} | todays  # with no gate, it was the first


def their_name(shape: Architecture, module: str) -> str:
    if in_block := IN_BLOCK.fullmatch(module):
        layer, inner = in_block.groups()
        if inner in TODAYS_NAMES:
            module = f"blocks.{layer}.{_todays_path(shape.blocks[int(layer)], inner)}"
    return todays_their_name(shape, module)


def their_key(shape: Architecture, weight: str) -> str:
    owner, _, attribute = weight.rpartition(".")
    return f"{their_name(shape, owner)}.{attribute}"


def _todays_path(block: Block, released: str) -> str:
    layer = block.get_submodule(released)
    return next(str(path) for path, module in block.named_modules() if module is layer)


class _Families(MutableMapping[str, tuple[Callable[[families.Settings], Architecture], dict[str, str]]]):
    """By model_type: a function that reads a config.json, and the modules' names."""

    def __getitem__(self, model_type: str) -> Any:
        family = families.FAMILIES[model_type]
        return functools.partial(_read, family), _released_names(family)

    def __setitem__(self, kind: str, entry: Any) -> None:
        read, released_names = entry

        @families.register
        class Released(families.Family):
            model_type = kind
            names: ClassVar[dict[str, str]] = _todays_names(released_names)

            def architecture(self) -> Architecture:
                shape: Architecture = read(self.config)
                return dataclasses.replace(shape, names=self.names)

    def __delitem__(self, model_type: str) -> None:
        del families.FAMILIES[model_type]

    def __iter__(self) -> Iterator[str]:
        return iter(families.FAMILIES)

    def __len__(self) -> int:
        return len(families.FAMILIES)


def _read(family: type[families.Family], settings: families.Settings) -> Architecture:
    return dataclasses.replace(family(settings).architecture(), family=settings["model_type"])


FAMILIES = _Families()
LLAMA_NAMES = FAMILIES["llama"][1]
GPT2_NAMES = FAMILIES["gpt2"][1]
PHI_NAMES = FAMILIES["phi3"][1]
GEMMA_NAMES = FAMILIES["gemma3_text"][1]

# --- What took the Run -----------------------------------------------------------------------------


def choose_attention(run: Run) -> str:
    config = run.config
    head_sizes = [_fields(run.architecture).head_size]
    return tuning.choose_attention(config.speed, run.device, run.dtype, head_sizes, config.deterministic)


def make_ready(self: Network, run: Run, hook: Hooks, attention: str) -> None:
    run.attention = attention
    _loading.make_ready(run, hook, self)


@classmethod  # type: ignore[misc]
def loader_of(cls: Any, run: Run, max_length: int) -> Any:
    return cls(**vars(_loading.loader(run, max_length)))


def loader_remaining(self: Loader, run: Run, position: dict[str, Any] | None) -> Iterator[Step]:
    return _loading.remaining_steps(run, position, self)


estimate_layers = property(lambda self: len(self.blocks))
estimate_kept = property(lambda self: max(attention.kept + mlp.kept for attention, mlp in self.blocks))
estimate_working = property(lambda self: max(mlp.working for _, mlp in self.blocks))
