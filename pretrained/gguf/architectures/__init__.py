"""A file for each of llama.cpp's architectures, or for a few close kin. Every file in this folder is imported."""

import importlib
import pkgutil

from loratrain.families import FAMILIES, Settings
from loratrain.families._tower import WithTower
from loratrain.model import Architecture
from loratrain.pretrained.gguf.converter import CONVERTERS, Converter
from loratrain.pretrained.gguf.keys import Unsupported

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def converter_for(settings: Settings, shape: Architecture) -> Converter:
    """Raises Unsupported unless llama.cpp computes this model as we do. `settings` are its config.json."""
    kind = settings.get("model_type")
    if shape.keeps_own_names or kind not in FAMILIES:
        raise Unsupported(f"its network ({kind}) comes from transformers or a plugin, and not from a built-in family")
    family = FAMILIES[kind](settings)
    if isinstance(family, WithTower):
        family = family.text
    if type(family) not in CONVERTERS:
        raise Unsupported(
            f"its family, {family.model_type}, comes from a plugin file that has no GGUF converter for it"
        )
    converter = CONVERTERS[type(family)](family, shape)
    converter.metadata()
    converter.shapes(has_own_head=True)
    return converter
