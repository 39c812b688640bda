"""Adapters to start from: a fresh one, or one from a PEFT folder."""

import math
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from loratrain import InputError, lora
from loratrain.config import Config
from loratrain.families.base import Settings, only
from loratrain.lora import Adapter, match_targets
from loratrain.prepare.encoding import read_json
from loratrain.prepare.hub import Repository
from loratrain.pretrained.names import PEFT_PREFIX, peft_ending
from loratrain.pretrained.tables import is_named, tied_pair, trained_rows
from loratrain.pretrained.weights import mapped

# The options of adapter_config.json. Any other that is switched on changes what the adapter computes, and is refused.
UNDERSTOOD = {
    "peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias",
    "init_lora_weights", "modules_to_save", "trainable_token_indices", "ensure_weight_tying",
}  # fmt: skip
HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "lora_dropout",
    "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "modules_to_tie", "target_modules_to_tie",
    # The weights tell these.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    # These count only under an init_lora_weights that names them.
    "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config",
}  # fmt: skip


def fresh_adapter(config: Config, modules: dict[str, nn.Module], tokens: list[int]) -> Adapter:
    flags = config.lora
    if not flags.r:
        return Adapter(r=0, alpha=0, dropout=0, rslora=False, layers=[])
    whole = match_targets(modules, flags.full_modules, "--lora.full-modules") if flags.full_modules else []
    layers = [name for name in match_targets(lora.linears(modules), flags.targets) if name not in whole]
    return Adapter(flags.r, flags.alpha, flags.dropout, flags.rslora, layers, whole, tokens)


def read_adapter(
    repository: Repository, modules: dict[str, nn.Module], dropout: float
) -> tuple[Adapter, dict[str, Tensor]]:
    settings = read_json(repository.require("adapter_config.json"))
    source = f"--model.adapter {repository.name}"
    _check_options(settings, source)
    _check_values(settings, source)
    weights = mapped([repository.require("adapter_model.safetensors")])

    def holds(name: str, attribute: str) -> bool:
        return f"{PEFT_PREFIX}{name}.{peft_ending(modules[name], attribute)}" in weights

    layers = [name for name in lora.adaptable(modules) if holds(name, "lora_A")]
    tables = lora.tables(modules)
    pair = tied_pair(modules)
    # A table is trained in full only if the settings say so. Any other module is in the file for no other reason.
    whole_tables = {name for name in tables if is_named(name, settings.get("modules_to_save") or [])}
    stays_tied = False
    if settings.get("ensure_weight_tying") and pair:
        if whole_tables.intersection(pair) and all(holds(name, "weight") for name in pair):
            whole_tables.update(pair)
        stays_tied = whole_tables.issuperset(pair) or set(layers).issuperset(pair)
    whole = [name for name in modules if name in whole_tables or (name not in tables and holds(name, "weight"))]

    rows = trained_rows(settings, modules)
    tokens = next(iter(rows.values()), [])
    tokens_by_table = {}
    for name, table in tables.items():
        own = rows.get(name, [])
        if table.holds_tokens and name not in whole and own != tokens:
            tokens_by_table[name] = own
    adapter = Adapter(
        r=settings.get("r", 8),
        alpha=settings.get("lora_alpha", 8),
        dropout=dropout,
        rslora=settings.get("use_rslora", False),
        layers=layers,
        modules=whole,
        tokens=tokens,
        rank_pattern=settings.get("rank_pattern") or {},
        alpha_pattern=settings.get("alpha_pattern") or {},
        tokens_by_table=tokens_by_table,
        unties=not stays_tied and any(name in layers or name in whole for name in pair),
    )
    return adapter, weights


def _check_options(settings: Settings, source: str) -> None:
    try:
        only(settings, "peft_type", "LORA")
        only(settings, "task_type", "CAUSAL_LM", "SEQ_CLS")
        only(settings, "bias", "none")
        # The others alter the base, or freeze B.
        only(settings, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal", "nora")
        for key in sorted(settings.keys() - UNDERSTOOD - HARMLESS):
            only({key: settings[key] or None}, key, None)
    except InputError as error:
        raise InputError(f"{source}: {error}. Merge it into its base with PEFT, and use that.") from None


def _check_values(settings: Settings, source: str) -> None:
    def require(key: str, is_sound: bool, wanted: str) -> None:
        if not is_sound:
            raise InputError(f"{source}: {key} = {settings[key]!r} in its adapter_config.json must be {wanted}.")

    ranks = settings.get("rank_pattern") or {}
    alphas = settings.get("alpha_pattern") or {}
    names = settings.get("modules_to_save") or []
    require("r", _is_rank(settings.get("r", 8)), "a whole number from 1 to 65,536")
    require("lora_alpha", _is_alpha(settings.get("lora_alpha", 8)), "a number")
    require("rank_pattern", _is_by_pattern(ranks, _is_rank), "ranks by regular expression")
    require("alpha_pattern", _is_by_pattern(alphas, _is_alpha), "numbers by regular expression")
    require("modules_to_save", isinstance(names, list) and all(isinstance(x, str) for x in names), "a list of names")


def _is_rank(value: Any) -> bool:
    return type(value) is int and 0 < value <= 2**16


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_by_pattern(patterns: Any, is_value: Callable[[Any], bool]) -> bool:
    if not isinstance(patterns, dict):
        return False
    try:
        for pattern in patterns:
            re.compile(f"({pattern})")
    except re.error:
        return False
    return all(map(is_value, patterns.values()))
