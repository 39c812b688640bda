"""Which trainable weights make up each of DiLoCo's fragments."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

from loratrain import InputError, suggestion
from loratrain.model import Architecture
from loratrain.pretrained import their_key

Fragments = list[list[str]]  # our names of trainable weights


def by_layers(model: Any, count: int, strided: bool) -> Fragments:
    """Whole layers. The embeddings go with the first fragment, and all else outside the layers with the last."""
    trainable = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
    layers = [[trainable.pop(weight) for weight in block.parameters() if weight in trainable] for block in model.blocks]
    layers = [layer for layer in layers if layer]
    if count > max(1, len(layers)):
        raise InputError(f"--diloco.fragments {count} is more than the {len(layers)} layer(s) that train. Use fewer.")
    fragments: Fragments = [[] for _ in range(count)]
    for number, layer in enumerate(layers):
        fragments[number % count if strided else number * count // len(layers)] += layer
    for name in trainable.values():
        fragments[0 if re.search("embed|wte|wpe|position", name) else -1].append(name)
    return fragments


def by_names(model: Any, shape: Architecture, lists: Sequence[Sequence[str]], source: str) -> Fragments:
    """Modules by their Hugging Face names or ours, with * for any text. A name may leave out its first parts."""
    spellings: dict[Any, list[str]] = {}  # a tied weight has several names
    for name, weight in model.named_parameters(remove_duplicate=False):
        spellings.setdefault(weight, []).extend([name, their_key(shape, name)])
    trainable = {names[0]: names for weight, names in spellings.items() if weight.requires_grad}

    def matches(module: str, names: list[str]) -> bool:
        return any(fnmatch.fnmatchcase(f".{name}.", f"*.{module}.*") for name in names)

    fragments: Fragments = []
    for number, modules in enumerate(lists):
        for module in modules:
            if not any(matches(module, names) for names in spellings.values()):
                known = {".".join(names[1].split(".")[:n]) for names in spellings.values() for n in range(1, 6)}
                hint = suggestion(module, known) or f" Names look like {next(iter(trainable.values()))[1]}."
                raise InputError(f"{source}: the model has no module {module}.{hint}")
        fragments.append([name for name, names in trainable.items() if any(matches(x, names) for x in modules)])
        if not fragments[-1]:
            raise InputError(f"{source}: fragment {number} ({', '.join(modules)}) has no trainable weight. Remove it.")
    for name, names in trainable.items():
        homes = [str(number) for number, fragment in enumerate(fragments) if name in fragment]
        if len(homes) != 1:
            where = f"fragments {' and '.join(homes)}" if homes else "no fragment"
            raise InputError(f"{source}: the trainable {names[1]} is in {where}. Put it in exactly one.")
    return fragments
