"""Adapters to start from: a fresh one, or one from a PEFT folder."""

import dataclasses
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from loratrain import InputError, lora
from loratrain.config import Config
from loratrain.families.base import Settings, only
from loratrain.lora import Adapter
from loratrain.prepare.encoding import read_json
from loratrain.prepare.hub import Repository
from loratrain.pretrained.names import PEFT_PREFIX, peft_ending
from loratrain.pretrained.parameters import adapter_paths, parameter_names
from loratrain.pretrained.tables import is_named, tied_pair, trained_rows
from loratrain.pretrained.targets import adapted_layers, last_parts, lineage, whole_modules, words
from loratrain.pretrained.text_model import for_this_class
from loratrain.pretrained.weights import mapped

# The options of adapter_config.json. Any other that is switched on changes what the adapter computes, and is refused.
UNDERSTOOD = {
    "peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias",
    "init_lora_weights", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "target_parameters",
    "use_dora",
}  # fmt: skip
HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "lora_dropout",
    "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "modules_to_tie", "target_modules_to_tie",
    # The weights tell these.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    # These count only under an init_lora_weights that names them.
    "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config",
}  # fmt: skip
ONE_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.lora_A\.")


def fresh_adapter(config: Config, modules: dict[str, nn.Module], tokens: list[int]) -> Adapter:
    flags = config.lora
    if not flags.r:
        return Adapter(r=0, alpha=0, dropout=0, rslora=False, layers=[])
    whole = whole_modules(modules, flags.full_modules)
    targeted = adapted_layers(modules, flags.targets, with_experts=flags.expert_r != 0)
    if flags.targets and not targeted:
        raise InputError("--lora.targets names only experts, which --lora.expert-r 0 leaves out. Change one of them.")
    layers = [name for name in targeted if name not in whole]
    adapter = Adapter(flags.r, flags.alpha, flags.dropout, flags.rslora, layers, whole, tokens, dora=flags.dora)
    if refused := _first_without_dora(modules, adapter):
        remedy = "--lora.expert-r 0" if refused in lora.stacks(modules) else "other --lora.targets"
        raise InputError(
            f"--lora.dora can't adapt {refused}: PEFT has no DoRA for experts and routers, and could not load the "
            f"result. Leave them out with {remedy}, or leave --lora.dora out."
        )
    for name, stack in lora.stacks(modules).items():
        rank = flags.expert_r or stack.default_rank(flags.r)
        if name in layers and rank != flags.r:
            ratio = math.sqrt(rank / flags.r) if flags.rslora else rank / flags.r
            adapter.rank_pattern[last_parts(name, 2)] = rank
            adapter.alpha_pattern[last_parts(name, 2)] = flags.alpha * ratio  # for the same scale as the rest has
    return adapter


def _first_without_dora(modules: dict[str, nn.Module], adapter: Adapter) -> str | None:
    """Of a DoRA adapter's layers, one that can't take it: a table, or what PEFT has as a bare parameter."""
    able = {name for name, layer in lora.linears(modules).items() if layer.peft_parameter is None}
    return next((name for name in adapter.layers if name not in able), None) if adapter.dora else None


def with_plain_alphas(adapter: Adapter) -> Adapter:
    """The same scales as alpha / r, since some servers ignore use_rslora."""
    if not adapter.rslora:
        return adapter
    usual = adapter.scale * adapter.r
    alphas = {layer: adapter.scale_of(layer) * adapter.rank_of(layer) for layer in adapter.layers}
    by_ending = defaultdict(set)
    for layer, alpha in alphas.items():
        by_ending[last_parts(layer, 2)].add(alpha)
    pattern = {}
    for layer, alpha in alphas.items():
        if alpha != usual:
            ending = last_parts(layer, 2)
            pattern[ending if by_ending[ending] == {alpha} else layer] = alpha
    return dataclasses.replace(adapter, rslora=False, alpha=usual, alpha_pattern=pattern)


def expert_notices(config: Config, settings: Settings, modules: dict[str, nn.Module], adapter: Adapter) -> list[str]:
    """What the flags, or the `settings` of the base's config.json, ask of experts to no effect."""
    flags = config.lora
    stacks = lora.stacks(modules)
    adapts_experts = not stacks.keys().isdisjoint(adapter.layers)
    notices = []
    if flags.r and flags.expert_r is not None and not config.model.adapter:
        if not stacks:
            notices.append("--lora.expert-r has no effect: the model has no experts that can take an adapter.")
        elif flags.expert_r and not adapts_experts:
            notices.append("--lora.expert-r has no effect: --lora.targets or .full-modules leaves the experts out.")
        elif flags.expert_r == 0:
            idle = [target for target in words(flags.targets) if not adapted_layers(modules, [target], False)]
            notices += [f"--lora.targets {target} has no effect: --lora.expert-r is 0." for target in idle]
    text = settings.get("text_config") or settings
    if stacks and text.get("output_router_logits"):
        notices.append(
            "output_router_logits in config.json has no effect: no balancing loss is added, since it would "
            "depend on the micro-batch."
        )
    if stacks and text.get("router_jitter_noise"):
        notices.append("router_jitter_noise in config.json has no effect: tokens are routed without noise.")
    return notices


def read_adapter(
    repository: Repository, modules: dict[str, nn.Module], dropout: float, warn: Callable[[str], None] = warnings.warn
) -> tuple[Adapter, dict[str, Tensor]]:
    settings = read_json(repository.require("adapter_config.json"))
    source = f"--model.adapter {repository.name}"
    _check_options(settings, source)
    _check_values(settings, source)
    weights = mapped([repository.require("adapter_model.safetensors")])
    settings, weights = for_this_class(settings, weights, modules, source, warn)

    def holds(name: str, attribute: str) -> bool:
        return f"{PEFT_PREFIX}{name}.{attribute}" in weights

    layers = _layers_in(weights, settings, modules, source)
    _check_peft_version(settings, [stack for name, stack in lora.stacks(modules).items() if name in layers], source)
    saved = settings.get("modules_to_save") or []
    tables = lora.tables(modules)
    pair = tied_pair(modules)
    # A table is trained in full only if the settings say so. Any other module is in the file for no other reason.
    whole_tables = {name for name in tables if is_named(name, saved)}
    stays_tied = False
    if settings.get("ensure_weight_tying") and pair:
        if whole_tables.intersection(pair) and all(holds(name, "weight") for name in pair):
            whole_tables.update(pair)
        stays_tied = whole_tables.issuperset(pair) or set(layers).issuperset(pair)
    whole = []
    for name in modules:
        lies_in_saved = any(is_named(outer, saved) for outer in lineage(name))
        if name in whole_tables or (name not in tables and (lies_in_saved or holds(name, "weight"))):
            whole.append(name)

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
        dora=bool(settings.get("use_dora")),
    )
    if refused := _first_without_dora(modules, adapter):
        raise InputError(
            f"{source} has use_dora on {refused}, and here only the blocks' linear layers take DoRA. "
            "Merge it into its base with PEFT, and use that."
        )
    return adapter, weights


def _layers_in(weights: dict[str, Tensor], settings: Settings, modules: dict[str, nn.Module], source: str) -> list[str]:
    """Those that have an adapter. The weights tell, but for bare parameters, whose keys don't name them."""
    for key in weights:
        if ONE_EXPERT.search(key):
            raise InputError(
                f"{source} has an adapter for each expert apart ({key}), as under transformers 4. Load it with "
                "today's PEFT and transformers, which join them, and save it again."
            )
    endings = tuple(f".{target}" for target in settings.get("target_parameters") or [])
    parameters = parameter_names(modules, modules)
    others = [f".{name}.weight" for name in modules if name not in parameters]
    if endings and (not parameters or any(name.endswith(endings) for name in others)):
        raise InputError(
            f"{source}: target_parameters = {settings['target_parameters']!r} is implemented only for the experts and "
            "routers of a built-in family. Merge it into its base with PEFT, and use that."
        )
    left_out = {name for name, parameter in parameters.items() if not f".{parameter}".endswith(endings)}
    paths = adapter_paths(modules, [name for name in lora.adaptable(modules) if name not in left_out])
    keys = {name: f"{PEFT_PREFIX}{path}.{peft_ending(modules[name], 'lora_A')}" for name, path in paths.items()}
    return [name for name, key in keys.items() if key in weights]


def _check_peft_version(settings: Settings, stacks: list[lora.Stack], source: str) -> None:
    """Older versions took some stacks' outputs for their inputs. Where a stack is square, no shape would show it."""
    written = settings.get("peft_version")
    version = tuple(map(int, re.findall(r"\d{1,9}", str(written))[:3]))
    if not version or version >= (0, 19, 1):
        return
    if any(version == (0, 19, 0) or not stack.transposed for stack in stacks):
        raise InputError(
            f"{source} was saved by PEFT {written}, which laid out these experts' adapters the other way round. "
            "Merge it into its base with that version, and use that."
        )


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
    require("r", _is_rank(settings.get("r", 8)), "a whole number from 1 to 65,536")
    require("lora_alpha", _is_alpha(settings.get("lora_alpha", 8)), "a number")
    require("rank_pattern", _is_by_pattern(ranks, _is_rank), "ranks by regular expression")
    require("alpha_pattern", _is_by_pattern(alphas, _is_alpha), "numbers by regular expression")
    for key in ("modules_to_save", "target_parameters"):
        names = settings.get(key) or []
        require(key, isinstance(names, list) and all(isinstance(name, str) for name in names), "a list of names")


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
