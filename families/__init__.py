"""One file a model family: it reads a config.json into layers, and names the weights.

Every file in this folder is imported, so a new family needs no line anywhere else.
"""

import importlib
import pkgutil

from loratrain.families.base import FAMILIES, Family, Settings, check_extended, read_architecture, register

__all__ = ["FAMILIES", "Family", "Settings", "check_extended", "read_architecture", "register"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
