"""Which trainable weights make up each of DiLoCo's fragments."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from loratrain import InputError, compat, suggestion
from loratrain.model import Architecture
from loratrain.pretrained.names import modules_in_order, their_key

Fragments = list[list[str]]  # our names of trainable weights


def _trainable(model: Any) -> dict[Tensor, str]:
    """With their names, in the order in which checkpoints hold a fragment's weights."""
    trainable: dict[Tensor, str] = {}
    for path, module in modules_in_order(model):
        for name, weight in module.named_parameters(path, recurse=False):
            if weight.requires_grad:
                trainable.setdefault(weight, name)
    return trainable


def by_layers(model: Any, count: int, strided: bool) -> Fragments:
    """Whole layers. The embeddings go with the first fragment, and all else outside the layers with the last."""
    rest = _trainable(model)
    layers = []
    for block in model.blocks:
        in_block = set(block.parameters())
        if names := [rest.pop(weight) for weight in list(rest) if weight in in_block]:
            layers.append(names)
    if count > max(1, len(layers)):
        raise InputError(f"--diloco.fragments {count} is more than the {len(layers)} layer(s) that train. Use fewer.")
    fragments: Fragments = [[] for _ in range(count)]
    for number, layer in enumerate(layers):
        place = number % count if strided else number * count // len(layers)
        fragments[place] += layer
    for name in rest.values():  # by name, since another library's network says nothing of its modules
        is_embedding = re.search("embed|wte|wpe|position", name)
        fragments[0 if is_embedding else -1].append(name)
    return fragments


def by_names(model: Any, shape: Architecture, lists: Sequence[Sequence[str]], source: str) -> Fragments:
    """Modules by their Hugging Face names or ours, with * for any text. A name may leave out its first parts."""
    spellings: dict[Tensor, list[str]] = {}  # a tied weight has several names
    for name, weight in model.named_parameters(remove_duplicate=False):
        spellings.setdefault(weight, []).extend([name, their_key(shape, name)])
    for name, weight in compat.released_weight_names(model):
        spellings[weight].append(name)
    trainable = {name: spellings[weight] for weight, name in _trainable(model).items()}

    fragments: Fragments = []
    for number, modules in enumerate(lists):
        for module in modules:
            if not any(_matches(module, names) for names in spellings.values()):
                keys = [their_key(shape, name) for name, _ in model.named_parameters()]
                known = {".".join(key.split(".")[:depth]) for key in keys for depth in range(1, 6)}
                hint = suggestion(module, known) or f" Names look like {their_key(shape, next(iter(trainable)))}."
                raise InputError(f"{source}: the model has no module {module}.{hint}")
        fragment = [name for name, names in trainable.items() if any(_matches(module, names) for module in modules)]
        if not fragment:
            raise InputError(f"{source}: fragment {number} ({', '.join(modules)}) has no trainable weight. Remove it.")
        fragments.append(fragment)
    for name in trainable:
        homes = [str(number) for number, fragment in enumerate(fragments) if name in fragment]
        if len(homes) != 1:
            where = f"fragments {' and '.join(homes)}" if homes else "no fragment"
            raise InputError(f"{source}: the trainable {their_key(shape, name)} is in {where}. Put it in exactly one.")
    return fragments


def _matches(module: str, names: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{module}.*") for name in names)
