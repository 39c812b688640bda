"""Adapters to start from: a fresh one, or one from a PEFT folder."""

from torch import Tensor, nn

from loratrain import InputError
from loratrain.config import Config
from loratrain.lora import Adapter, Linear, match_targets
from loratrain.prepare.encoding import read_json
from loratrain.prepare.hub import Repository
from loratrain.pretrained.architectures import only
from loratrain.pretrained.weights import mapped

# Any other option that is switched on in adapter_config.json changes what the adapter computes.
UNDERSTOOD = {"peft_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights", "task_type"}
UNDERSTOOD |= {"modules_to_save", "trainable_token_indices", "ensure_weight_tying"}
HARMLESS = {"auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "lora_dropout"}
HARMLESS |= {"fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "modules_to_tie"}
HARMLESS |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}  # the weights tell these
PEFT_PREFIX = "base_model.model."
PEFT_ENDINGS = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "rows": "token_adapter.trainable_tokens_delta"}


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
    indices = settings.get("trainable_token_indices") or []
    tokens, *others = indices.values() if isinstance(indices, dict) else [indices]
    try:
        only(settings, "peft_type", "LORA")
        only(settings, "task_type", "CAUSAL_LM", "SEQ_CLS")
        only(settings, "bias", "none")
        only(settings, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # the others alter the base
        for key in sorted(settings.keys() - UNDERSTOOD - HARMLESS):
            only({key: settings[key] or None}, key, None)
        for ids in others:
            only({"trainable_token_indices": ids}, "trainable_token_indices", tokens)
    except InputError as error:
        remedy = "Merge it into its base with PEFT, and use that."
        raise InputError(f"--model.adapter {repository.name}: {error}. {remedy}") from None
    weights = mapped([repository.require("adapter_model.safetensors")])
    layers = [
        name
        for name in modules
        if f"{PEFT_PREFIX}{name}.lora_A.weight" in weights and isinstance(modules[name], Linear)
    ]
    whole = [name for name in modules if f"{PEFT_PREFIX}{name}.weight" in weights]
    scaling = settings.get("r", 8), settings.get("lora_alpha", 8), dropout, settings.get("use_rslora", False)
    return Adapter(*scaling, layers, whole, tokens), weights
