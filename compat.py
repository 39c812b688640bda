"""Keeps the names of earlier releases working. Nothing else in loratrain uses them, or needs to know of this file.

`FORWARDED` says where each name is now. An import hook acts on it, so nothing is imported before it is asked for.
A name whose arguments have changed leads to a small adapter in released/.
"""

import dataclasses
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import operator
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

# From `module`, `module:name` or `module:Class.attribute`, to one of:
#   module         which takes the old one's place, or has the name unchanged
#   module:name    under another name
#   .path          an attribute of the same object
FORWARDED = {
    "plugins.wandb": "plugins.trackers.wandb",
    "plugins.tensorboard": "plugins.trackers.tensorboard",
    "plugins.mlflow": "plugins.trackers.mlflow",
    "plugins.comet": "plugins.trackers.comet",
    "plugins._tracker": "plugins.trackers._tracker",
    "plugins._per_rank": "plugins.trackers._per_rank",
    "plugins.folder_store": "plugins.stores.folder_store",
    "plugins.s3": "plugins.stores.s3",
    "plugins.drive": "plugins.stores.drive",
    "plugins.hub": "plugins.stores.hub",
    "plugins.wandb_store": "plugins.stores.wandb_store",
    "plugins._store": "plugins.stores._store",
    "plugins._shelf": "plugins.stores._shelf",
    "plugins._uploads": "plugins.stores._uploads",
    "plugins._fetch": "plugins.stores._fetch",
    "plugins.email": "plugins.notify.email",
    "plugins.slack": "plugins.notify.slack",
    "plugins.discord": "plugins.notify.discord",
    "plugins.webhook": "plugins.notify.webhook",
    "plugins._notifier": "plugins.notify._notifier",
    "plugins.keep_best": "plugins.ranking.keep_best",
    "plugins.export_best": "plugins.ranking.export_best",
    "plugins.early_stop": "plugins.ranking.early_stop",
    "plugins._ranked": "plugins.ranking._ranked",
    "plugins._exchange": "plugins.diloco._exchange",
    "plugins._fragments": "plugins.diloco._fragments",
    "plugins._roster": "plugins.diloco._roster",
    "plugins._page": "plugins.report._page",
    "plugins._chart": "plugins.report._chart",
    "plugins._foreign": "plugins.transformers._foreign",
    "prepare.flags": "config",
    "config:parse": "arguments",
    "config:read_early": "arguments",
    "config:USUAL_FLAGS": "arguments",
    "config:DATA_SOURCES": "arguments",
    "config:DEFAULT_PLUGINS": "arguments",
    "config:Extended": "arguments",
    "config:URL": "redaction",
    "config:URL_SECRET": "redaction",
    "config:without_url_secrets": "redaction",
    "config:NOT_FOR_DEEPSPEED": "train",
    "config:Deepspeed.settings": "released.loop:deepspeed_settings",
    "plugins:blame": "prepare.functions",
    "plugins:import_file": "prepare.functions",
    "plugins:load": "plugins._finding",
    "plugins:Run.beats": ".passes_done",
    "lora:MOMENTS": "optim",
    "lora:adamw": "optim",
    "lora:full_moments": "optim",
    "lora:AdamW8bit": "optim",
    "lora:local": "optim",
    "lora:settle": "lora:materialise",
    "model:sample": "sampling",
    "model:decode": "sampling",
    "model:generate": "sampling",
    "pretrained:Network.turned": ".swap_layout",
    "launch.plugins:BUILT_IN": "plugins._finding:FOLDER",
    "checkpoint:find": "checkpoint.finding",
    "checkpoint:named": "checkpoint.finding",
    "checkpoint:newest": "checkpoint.finding",
    "checkpoint:COMPLETE": "checkpoint.folder",
    "checkpoint:RESULTS": "checkpoint.folder",
    "checkpoint:RUN_FILES": "checkpoint.folder",
    "checkpoint:RunFolder": "checkpoint.folder",
    "checkpoint:naming_a_full_disk": "checkpoint.folder",
    "checkpoint:result_of": "released.loop",
    "checkpoint:FORMAT_VERSION": "checkpoint.format",
    "checkpoint:Checkpoint": "checkpoint.format",
    "checkpoint:Damaged": "checkpoint.format",
    "checkpoint:Progress": "checkpoint.format",
    "checkpoint:State": "checkpoint.format",
    "checkpoint:Trainable": "checkpoint.format",
    "checkpoint:from_rank": "backends.ranks",
    "checkpoint:listed": "checkpoint.format",
    "checkpoint:path_of": "checkpoint.format",
    "checkpoint:read_state": "checkpoint.format",
    "checkpoint:FINGERPRINTS": "checkpoint.identity",
    "checkpoint:checksums": "checkpoint.identity",
    "checkpoint:fingerprints": "checkpoint.identity",
    "checkpoint:PIECE_BYTES": "checkpoint.saving",
    "checkpoint:Saver": "checkpoint.saving",
    "checkpoint:as_json": "prepare.storage",
    "checkpoint:flush": "prepare.storage",
    "checkpoint:remove": "prepare.storage",
    "checkpoint:sha256": "prepare.storage",
    "checkpoint:whole_file": "prepare.storage",
    "checkpoint:whole_folder": "prepare.storage",
    "checkpoint:write_json": "prepare.storage",
    "checkpoint:write_text": "prepare.storage",
}


def _resolve(target: str, name: str) -> Any:
    return pkgutil.resolve_name(f"loratrain.{target}" if ":" in target else f"loratrain.{target}:{name}")


class _Attribute:
    """A class's attribute, method or property that is defined in another module now."""

    def __init__(self, target: str, name: str) -> None:
        self.target, self.name = target, name

    def __get__(self, instance: Any, owner: type) -> Any:
        found = _resolve(self.target, self.name)
        return found.__get__(instance, owner) if hasattr(found, "__get__") else found


def _renamed(path: str) -> property:
    owner, _, last = path.rpartition(".")

    def assign(instance: Any, value: Any) -> None:
        setattr(operator.attrgetter(owner)(instance) if owner else instance, last, value)

    return property(operator.attrgetter(path), assign)


def _forward_attributes(kind: Any, targets: dict[str, str]) -> None:
    for name, target in targets.items():
        setattr(kind, name, _renamed(target[1:]) if target.startswith(".") else _Attribute(target, name))
    plain_setattr = kind.__setattr__

    def assign(instance: Any, name: str, value: Any) -> None:
        """A torch module would file a layer under the old name, where nothing reads it."""
        forwarded = getattr(type(instance), name) if name in targets else None
        if isinstance(forwarded, property):
            forwarded.__set__(instance, value)
        else:
            plain_setattr(instance, name, value)

    kind.__setattr__ = assign
    if dataclasses.is_dataclass(kind):
        _rename_keywords(kind, {name: target[1:] for name, target in targets.items() if target.startswith(".")})


def _rename_keywords(kind: Any, new_names: dict[str, str]) -> None:
    plain_init = kind.__init__

    @functools.wraps(plain_init)
    def initialise(*arguments: Any, **keywords: Any) -> None:
        plain_init(*arguments, **{new_names.get(name, name): value for name, value in keywords.items()})

    kind.__init__ = initialise


def _forward_names(module: ModuleType, targets: dict[str, str]) -> None:
    names = {name: target for name, target in targets.items() if "." not in name}

    def look_up(name: str) -> Any:
        if name == "__all__":  # for `import *`
            return [*(own for own in vars(module) if not own.startswith("_")), *names]
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return _resolve(names[name], name)

    vars(module)["__getattr__"] = look_up
    by_class: dict[str, dict[str, str]] = {}
    for path in targets.keys() - names.keys():
        kind, attribute = path.split(".")
        by_class.setdefault(kind, {})[attribute] = targets[path]
    for kind, attributes in by_class.items():
        _forward_attributes(getattr(module, kind), attributes)


def _names_of(module: str) -> dict[str, str]:
    prefix = f"{module.removeprefix('loratrain.')}:"
    return {old.removeprefix(prefix): new for old, new in FORWARDED.items() if old.startswith(prefix)}


class _ForwardingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward_names(module, _names_of(self.name))


class _MovedModuleLoader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        target = FORWARDED[module.__name__.removeprefix("loratrain.")]
        sys.modules[module.__name__] = importlib.import_module(f"loratrain.{target}")


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("loratrain."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None and name.removeprefix("loratrain.") in FORWARDED:
            return importlib.util.spec_from_loader(name, _MovedModuleLoader())
        if spec and spec.origin and _names_of(name):
            spec.loader = _ForwardingLoader(name, spec.origin)
            return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
