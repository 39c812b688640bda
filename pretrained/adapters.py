"""Adapters to start from: a fresh one, or one from a PEFT folder."""

import math
import re
from typing import Any

from torch import Tensor, nn

from loratrain import InputError
from loratrain.config import Config
from loratrain.lora import Adapter, Embedding, Linear, match_targets
from loratrain.prepare.encoding import read_json
from loratrain.prepare.hub import Repository
from loratrain.pretrained.architectures import Settings, only
from loratrain.pretrained.tables import PEFT_PREFIX as PEFT_PREFIX
from loratrain.pretrained.tables import is_named, tables_among, tied_pair, trained_rows
from loratrain.pretrained.weights import mapped

# Any other option that is switched on in adapter_config.json changes what the adapter computes.
UNDERSTOOD = {"peft_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights", "task_type"}
UNDERSTOOD |= {"modules_to_save", "trainable_token_indices", "ensure_weight_tying", "rank_pattern", "alpha_pattern"}
HARMLESS = {"auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "lora_dropout"}
HARMLESS |= {"fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "modules_to_tie"}
HARMLESS |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}  # the weights tell these
HARMLESS |= {"target_modules_to_tie"}
HARMLESS |= {"eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"}  # see init_lora_weights
PEFT_ENDINGS = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "rows": "token_adapter.trainable_tokens_delta"}
EMBEDDING_ENDINGS = {"lora_A": "lora_embedding_B", "lora_B": "lora_embedding_A"}  # each is the other's transpose


def is_lookup(module: nn.Module) -> bool:
    return isinstance(module, Embedding) and not module.is_head


def fresh_adapter(config: Config, modules: dict[str, nn.Module], tokens: list[int]) -> Adapter:
    flags = config.lora
    if not flags.r:
        return Adapter(0, 0, 0, False, [])
    whole = match_targets(modules, flags.full_modules, "--lora.full-modules") if flags.full_modules else []
    linears = [name for name, module in modules.items() if isinstance(module, Linear)]
    layers = [name for name in match_targets(linears, flags.targets) if name not in whole]
    return Adapter(flags.r, flags.alpha, flags.dropout, flags.rslora, layers, whole, tokens)


def read_adapter(
    repository: Repository, modules: dict[str, nn.Module], dropout: float
) -> tuple[Adapter, dict[str, Tensor]]:
    settings = read_json(repository.require("adapter_config.json"))
    source = f"--model.adapter {repository.name}"
    _check_options(settings, source)
    _check_values(settings, source)
    weights = mapped([repository.require("adapter_model.safetensors")])

    def holds(name: str, ending: str) -> bool:
        return f"{PEFT_PREFIX}{name}.{ending}" in weights

    layers = [
        name
        for name, module in modules.items()
        if isinstance(module, Linear | Embedding)
        and holds(name, (EMBEDDING_ENDINGS if is_lookup(module) else PEFT_ENDINGS)["lora_A"])
    ]
    # A whole table is trained only if the settings say so. Any other module is there for no other reason.
    tables, pair = tables_among(modules), tied_pair(modules)
    whole_tables = [name for name in tables if is_named(name, settings.get("modules_to_save") or [])]
    stays_tied = False
    if settings.get("ensure_weight_tying") and pair:
        if set(pair) & set(whole_tables) and all(holds(name, "weight") for name in pair):
            whole_tables += pair
        stays_tied = set(pair) <= set(whole_tables) or set(pair) <= set(layers)
    whole = [name for name in modules if (name in whole_tables if name in tables else holds(name, "weight"))]

    rows = trained_rows(settings, modules)
    tokens = next(iter(rows.values()), [])
    scaling = settings.get("r", 8), settings.get("lora_alpha", 8), dropout, settings.get("use_rslora", False)
    adapter = Adapter(*scaling, layers, whole, tokens)
    adapter.rank_pattern = settings.get("rank_pattern") or {}
    adapter.alpha_pattern = settings.get("alpha_pattern") or {}
    adapter.tokens_by_table = {
        name: rows.get(name, [])
        for name in tables
        if name not in whole and rows.get(name, []) != adapter.tokens_of(name)
    }
    adapter.unties = not stays_tied and any(name in layers or name in whole for name in pair)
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
    def is_rank(value: Any) -> bool:
        return type(value) is int and 0 < value <= 2**16

    def is_alpha(value: Any) -> bool:
        return type(value) in (int, float) and math.isfinite(value)

    ranks, alphas = settings.get("rank_pattern") or {}, settings.get("alpha_pattern") or {}
    names = settings.get("modules_to_save") or []
    checks = [
        ("r", is_rank(settings.get("r", 8)), "a whole number from 1 to 65,536"),
        ("lora_alpha", is_alpha(settings.get("lora_alpha", 8)), "a number"),
        ("rank_pattern", _are_patterns(ranks) and all(map(is_rank, ranks.values())), "ranks by regular expression"),
        (
            "alpha_pattern",
            _are_patterns(alphas) and all(map(is_alpha, alphas.values())),
            "numbers by regular expression",
        ),
        (
            "modules_to_save",
            isinstance(names, list) and all(isinstance(name, str) for name in names),
            "a list of names",
        ),
    ]
    for key, is_sound, wanted in checks:
        if not is_sound:
            raise InputError(f"{source}: {key} = {settings[key]!r} in its adapter_config.json must be {wanted}.")


def _are_patterns(patterns: Any) -> bool:
    if not isinstance(patterns, dict):
        return False
    try:
        for pattern in patterns:
            re.compile(f"({pattern})")
    except re.error:
        return False
    return True
