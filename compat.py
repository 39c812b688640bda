"""Keeps the names of earlier releases working. Nothing else in loratrain uses them.

`FORWARDED` says where each name is now. An import hook acts on it, so nothing is imported before it is asked for.
A name whose arguments have changed leads to a small adapter in released/. Only code that reads weights' names from
what was stored needs to know of this file: see its last two functions.
"""

import dataclasses
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import operator
import pkgutil
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

# From `module`, `module:name` or `module:Class.attribute`, to one of:
#   module         which takes the old one's place, or has the name unchanged
#   module:name    under another name
#   .path          an attribute of the same object
# `module:Class()` leads to an __init__ for the calls that today's does not take.
# `module:Class.attribute=` leads to a function that is told when that attribute is replaced.
FORWARDED = {
    "plugins._chart": "plugins.report._chart",
    "plugins._exchange": "plugins.diloco._exchange",
    "plugins._fetch": "plugins.stores._fetch",
    "plugins._foreign": "plugins.transformers._foreign",
    "plugins._fragments": "plugins.diloco._fragments",
    "plugins._notifier": "plugins.notify._notifier",
    "plugins._page": "plugins.report._page",
    "plugins._per_rank": "plugins.trackers._per_rank",
    "plugins._ranked": "plugins.ranking._ranked",
    "plugins._roster": "plugins.diloco._roster",
    "plugins._shelf": "plugins.stores._shelf",
    "plugins._store": "plugins.stores._store",
    "plugins._tracker": "plugins.trackers._tracker",
    "plugins._uploads": "plugins.stores._uploads",
    "plugins.comet": "plugins.trackers.comet",
    "plugins.discord": "plugins.notify.discord",
    "plugins.drive": "plugins.stores.drive",
    "plugins.early_stop": "plugins.ranking.early_stop",
    "plugins.email": "plugins.notify.email",
    "plugins.export_best": "plugins.ranking.export_best",
    "plugins.folder_store": "plugins.stores.folder_store",
    "plugins.hub": "plugins.stores.hub",
    "plugins.keep_best": "plugins.ranking.keep_best",
    "plugins.mlflow": "plugins.trackers.mlflow",
    "plugins.s3": "plugins.stores.s3",
    "plugins.slack": "plugins.notify.slack",
    "plugins.tensorboard": "plugins.trackers.tensorboard",
    "plugins.wandb": "plugins.trackers.wandb",
    "plugins.wandb_store": "plugins.stores.wandb_store",
    "plugins.webhook": "plugins.notify.webhook",
    "prepare.flags": "config",
    "backends.base:Backend.run": ".ranks.log.__self__",
    "checkpoint:COMPLETE": "checkpoint.folder",
    "checkpoint:Checkpoint": "checkpoint.format",
    "checkpoint:Damaged": "checkpoint.format",
    "checkpoint:FINGERPRINTS": "checkpoint.identity",
    "checkpoint:FORMAT_VERSION": "checkpoint.format",
    "checkpoint:PIECE_BYTES": "checkpoint.saving",
    "checkpoint:Progress": "checkpoint.format",
    "checkpoint:RESULTS": "checkpoint.folder",
    "checkpoint:RUN_FILES": "checkpoint.folder",
    "checkpoint:RunFolder": "released.loop",
    "checkpoint:Saver": "plugins._checkpoints",
    "checkpoint:State": "checkpoint.format",
    "checkpoint:Trainable": "released.loop",
    "checkpoint:as_json": "prepare.storage",
    "checkpoint:find": "plugins._checkpoints",
    "checkpoint:fingerprints": "plugins._checkpoints",
    "checkpoint:flush": "prepare.storage",
    "checkpoint:from_rank": "backends.ranks",
    "checkpoint:listed": "checkpoint.format",
    "checkpoint:named": "released.loop",
    "checkpoint:naming_a_full_disk": "checkpoint.folder",
    "checkpoint:newest": "released.loop",
    "checkpoint:path_of": "checkpoint.format",
    "checkpoint:read_state": "checkpoint.format",
    "checkpoint:remove": "prepare.storage",
    "checkpoint:result_of": "released.loop",
    "checkpoint:sha256": "prepare.storage",
    "checkpoint:whole_file": "prepare.storage",
    "checkpoint:whole_folder": "prepare.storage",
    "checkpoint:write_json": "prepare.storage",
    "checkpoint:write_text": "prepare.storage",
    "checkpoint.folder:RunFolder.run": ".ranks.log.__self__",
    "checkpoint.format:Progress.calm": ".steps_since_overflow",
    "config:DATA_SOURCES": "arguments",
    "config:DEFAULT_PLUGINS": "arguments",
    "config:Deepspeed.settings": "released.loop:deepspeed_settings",
    "config:Extended": "arguments",
    "config:NOT_FOR_DEEPSPEED": "backends.deepspeed",
    "config:URL": "redaction",
    "config:URL_SECRET": "redaction",
    "config:USUAL_FLAGS": "help",
    "config:dotted": "config_keys",
    "config:parse": "arguments",
    "config:read_early": "arguments",
    "config:without_url_secrets": "redaction",
    "data:Loader.of": "released.loading:loader_of",
    "data:Loader.remaining": "released.loading:loader_remaining",
    "launch.plugins:BUILT_IN": "plugins._finding:FOLDER",
    "launch.sweep.trials:COLUMNS": "launch.sweep.ranking",
    "launch.sweep.trials:IN_REPORT": "launch.sweep.ranking",
    "launch.sweep.trials:MARGIN": "launch.sweep.ranking",
    "launch.sweep.trials:PANEL": "launch.sweep.ranking",
    "launch.sweep.trials:plot": "launch.sweep.ranking",
    "launch.sweep.trials:summarise": "launch.sweep.ranking",
    "layers.norms:Norm()": "released.architecture:norm_of_shape",
    "lora:AdamW8bit": "optim",
    "lora:MOMENTS": "optim",
    "lora:adamw": "optim",
    "lora:dequantise": "fused.quantised",
    "lora:full_moments": "optim",
    "lora:linear": "fused.products",
    "lora:local": "optim",
    "lora:quantise": "fused.quantised",
    "lora:settle": "pretrained:materialise",
    "lora:stored_dtype": "pretrained",
    "model:Architecture()": "released.architecture:flat_architecture",
    "model:Architecture.block_weights": "model:Architecture.largest_block_weights",
    "model:Architecture.biased": "released.architecture:Flat.biased",
    "model:Architecture.head_size": "released.architecture:Flat.head_size",
    "model:Architecture.heads": "released.architecture:Flat.heads",
    "model:Architecture.joined": "released.architecture:Flat.joined",
    "model:Architecture.kv_heads": "released.architecture:Flat.kv_heads",
    "model:Architecture.linears": "released.architecture:Flat.linears",
    "model:Architecture.long_rope": "released.architecture:Flat.long_rope",
    "model:Architecture.mlp": "released.architecture:Flat.mlp",
    "model:Architecture.mlp_width": "released.architecture:Flat.mlp_width",
    "model:Architecture.norm": "released.architecture:Flat.norm",
    "model:Architecture.norm_eps": "released.architecture:Flat.norm_eps",
    "model:Architecture.output_norms": "released.architecture:Flat.output_norms",
    "model:Architecture.qk_norm": "released.architecture:Flat.qk_norm",
    "model:Architecture.rope": "released.architecture:Flat.rope",
    "model:Architecture.score_gain": "released.architecture:Flat.score_gain",
    "model:Architecture.transposed": "released.architecture:Flat.transposed",
    "model:Architecture.window_rope": "released.architecture:Flat.window_rope",
    "model:Architecture.windows": "released.architecture:Flat.windows",
    "model:Attend": "fused.attention",
    "model:Block()": "released.architecture:block_of_shape",
    "model:Block.__init_subclass__": "released.model:ReleasedBlock.__init_subclass__",
    "model:Block.activation": ".mlp.activation",
    "model:Block.after_attention": "released.model:ReleasedBlock.after_attention",
    "model:Block.attention_out": "released.model:ReleasedBlock.attention_out",
    "model:Block.attention_out_norm": ".attention.out_norm",
    "model:Block.before_attention": "released.model:ReleasedBlock.before_attention",
    "model:Block.compute": "released.model:ReleasedBlock.compute",
    "model:Block.down": "released.model:ReleasedBlock.down",
    "model:Block.halves": "released.model:ReleasedBlock.halves",
    "model:Block.k_norm": ".attention.k_norm",
    "model:Block.mlp_out_norm": ".mlp.out_norm",
    "model:Block.project": "released.model:ReleasedBlock.project",
    "model:Block.q_norm": ".attention.q_norm",
    "model:Block.qkv": "released.model:ReleasedBlock.qkv",
    "model:Block.rotate": ".attention.rotate",
    "model:Block.shape": "released.model:ReleasedBlock.shape",
    "model:Block.turned": "released.model:ReleasedBlock.turned",
    "model:Block.up": "released.model:ReleasedBlock.up",
    "model:Decoder.__init_subclass__": "released.model:ReleasedDecoder.__init_subclass__",
    "model:Decoder.shape=": "released.model:ReleasedDecoder.replace_shape",
    "model:Decoder.angles": "released.model:ReleasedDecoder.angles",
    "model:Decoder.attention": ".attention_kernel",
    "model:Decoder.long_rope": "released.model:ReleasedDecoder.long_rope",
    "model:Decoder.rope": "released.model:ReleasedDecoder.rope",
    "model:Decoder.window_rope": "released.model:ReleasedDecoder.window_rope",
    "model:HALVES": "released.model",
    "model:Norm": "layers.norms",
    "model:Rope": "layers.rope",
    "model:choose_attention": "released.loading",
    "model:decode": "sampling",
    "model:eager_attention": "fused.attention",
    "model:flash_attention": "fused.flash:FlashAttention",
    "model:generate": "sampling",
    "model:sample": "sampling",
    "model:sdpa_attention": "fused.sdpa",
    "plugins:Run.beats": ".passes_done",
    "plugins:blame": "prepare.functions",
    "plugins:import_file": "prepare.functions",
    "plugins:load": "plugins._finding",
    "plugins._checkpoints:Saver.adapter_config": ".writer.adapter_config",
    "plugins._checkpoints:Saver.error": ".writer.error",
    "plugins._checkpoints:Saver.in_flight": ".writer.in_flight",
    "plugins._checkpoints:Saver.seconds": ".writer.seconds",
    "plugins._checkpoints:Saver.thread": ".writer.thread",
    "plugins.diloco:OUTER": "plugins.diloco._joining",
    "plugins.memory:Estimate": "plugins.memory._footprint",
    "plugins.memory._footprint:Estimate.kept": "released.loading:estimate_kept",
    "plugins.memory._footprint:Estimate.layers": "released.loading:estimate_layers",
    "plugins.memory._footprint:Estimate.working": "released.loading:estimate_working",
    "plugins.signals:quit_when_pressed": "plugins.signals:listen",
    "prepare.arguments:ADDING": "command_line",
    "prepare.arguments:FLAG_BY_SUFFIX": "command_line",
    "prepare.arguments:key_of": "command_line",
    "prepare.arguments:negated": "command_line",
    "prepare.arguments:read_settings": "command_line",
    "prepare.arguments:split_arguments": "released.commands",
    "prepare.chat:MARKER": "prepare.turn_ends",
    "prepare.chat:OTHER_TEMPLATE": "prepare.chat_checks",
    "prepare.tables:DELIMITERS": "prepare.table_form",
    "prepare.tables:MAX_TITLE_RECORDS": "prepare.table_form",
    "prepare.tables:ONE_COLUMN": "prepare.table_form",
    "prepare.tables:SAMPLE_RECORDS": "prepare.table_form",
    "prepare.tables:find_form": "prepare.table_form",
    "pretrained:DERIVED": "pretrained.layout",
    "pretrained:FAMILIES": "released.names",
    "pretrained:GEMMA_NAMES": "released.names",
    "pretrained:GPT2_NAMES": "released.names",
    "pretrained:HARMLESS": "pretrained.adapters",
    "pretrained:LLAMA_NAMES": "released.names",
    "pretrained:PEFT_ENDINGS": "pretrained.names",
    "pretrained:PHI_NAMES": "released.names",
    "pretrained:Settings": "families",
    "pretrained:UNDERSTOOD": "pretrained.adapters",
    "pretrained:assemble": "plugins._loading",
    "pretrained:their_key": "released.names",
    "pretrained:their_name": "released.names",
    "pretrained.network:Network.make_ready": "released.loading:make_ready",
    "pretrained.network:Network.turned": "pretrained.network:Network.swap_layout",
    "train:BACKENDS": "released.loop",
    "train:Backend": "released.loop",
    "train:DDP": "released.loop",
    "train:DeepSpeed": "released.loop",
    "train:FSDP": "released.loop",
    "train:PATIENCE": "backends.ranks",
    "train:forward": "released.loop",
    "train:same_on_all_ranks": "backends.ranks",
}
# A weight's path in a block, as the first release had it: the layer's number, and the module.
RELEASED_PATH = r"blocks\.(\d+)\.((?:qkv|attention_out|up|down)\.\d|[qk]_norm|(?:attention|mlp)_out_norm)\b"


def _resolve(target: str, name: str) -> Any:
    return pkgutil.resolve_name(f"loratrain.{target}" if ":" in target else f"loratrain.{target}:{name}")


class _Attribute:
    """A class's attribute, method or property that is defined in another module now."""

    def __init__(self, target: str, name: str) -> None:
        self.target = target
        self.name = name

    def resolve(self) -> Any:
        return _resolve(self.target, self.name)

    def __get__(self, instance: Any, owner: type) -> Any:
        found = self.resolve()
        return found.__get__(instance, owner) if hasattr(found, "__get__") else found


def _renamed(path: str) -> property:
    owner, _, last = path.rpartition(".")

    def assign(instance: Any, value: Any) -> None:
        setattr(operator.attrgetter(owner)(instance) if owner else instance, last, value)

    return property(operator.attrgetter(path), assign)


def _forward_attributes(kind: Any, targets: dict[str, str]) -> None:
    for name, target in targets.items():
        if name.isidentifier():
            setattr(kind, name, _renamed(target[1:]) if target.startswith(".") else _Attribute(target, name))
    plain_setattr = kind.__setattr__

    def assign(instance: Any, name: str, value: Any) -> None:
        """A torch module would file a layer under the old name, where nothing reads it."""
        if f"{name}=" in targets and name in vars(instance):
            _resolve(targets[f"{name}="], name)(instance, value)
        forwarded = inspect.getattr_static(type(instance), name) if name in targets else None
        if isinstance(forwarded, _Attribute):
            forwarded = forwarded.resolve()
        if isinstance(forwarded, property):
            forwarded.__set__(instance, value)
        else:
            plain_setattr(instance, name, value)

    kind.__setattr__ = assign
    new_fields = {name: target[1:] for name, target in targets.items() if target.startswith(".")}
    if new_fields and dataclasses.is_dataclass(kind):
        _rename_keywords(kind, new_fields)


def _rename_keywords(kind: Any, new_names: dict[str, str]) -> None:
    plain_init = kind.__init__

    @functools.wraps(plain_init)
    def initialise(*arguments: Any, **keywords: Any) -> None:
        plain_init(*arguments, **{new_names.get(name, name): value for name, value in keywords.items()})

    kind.__init__ = initialise


def _forward_constructor(kind: Any, target: str) -> None:
    plain_init = kind.__init__

    def takes(function: Any, arguments: Any, keywords: Any) -> bool:
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError:
            return False
        return True

    @functools.wraps(plain_init)
    def initialise(*arguments: Any, **keywords: Any) -> None:
        try:
            plain_init(*arguments, **keywords)
        except TypeError:
            released_init = _resolve(target, "")
            if takes(plain_init, arguments, keywords) or not takes(released_init, arguments, keywords):
                raise
            released_init(*arguments, **keywords)

    kind.__init__ = initialise


def _forward_names(module: ModuleType, targets: dict[str, str]) -> None:
    names = {name: target for name, target in targets.items() if name.isidentifier()}

    def look_up(name: str) -> Any:
        if name == "__all__":  # for `import *`
            return [*(own for own in vars(module) if not own.startswith("_")), *names]
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return _resolve(names[name], name)

    vars(module)["__getattr__"] = look_up
    by_class: dict[str, dict[str, str]] = {}
    for path in targets.keys() - names.keys():
        if path.endswith("()"):
            _forward_constructor(getattr(module, path.removesuffix("()")), targets[path])
        else:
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


def released_weight_names(model: Any) -> list[tuple[str, Any]]:
    """For a setting that picks weights by name: those in the blocks, as earlier releases called them."""
    return list(_resolve("released.names", "weight_names")(model))


def with_todays_weight_names(stored: dict[str, Any], architecture: Any) -> dict[str, Any]:
    """What plugins kept in a checkpoint. Keys with a weight's released name in them are found by today's too."""
    for key, value in stored.items():
        if isinstance(value, dict):
            stored[key] = with_todays_weight_names(value, architecture)
    if architecture.has_our_layers and any(re.search(RELEASED_PATH, str(key)) for key in stored):
        stored = _resolve("released.names", "by_either_name")(stored, architecture)
    return stored
