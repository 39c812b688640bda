"""The first release's names of weights, in its table of families and in what plugins stored."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, ClassVar

from torch import Tensor, nn

from loratrain import compat, families
from loratrain.layers import MLP, Attention
from loratrain.model import Architecture, Block
from loratrain.pretrained.names import IN_BLOCK
from loratrain.pretrained.names import their_name as todays_their_name
from loratrain.released.architecture import layer_groups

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


def weight_names(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, block in model.named_modules():
        if isinstance(block, Block) and isinstance(block.attention, Attention) and isinstance(block.mlp, MLP):
            for attribute in ("q_norm", "k_norm", "attention_out_norm", "mlp_out_norm", *layer_groups(block)):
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
