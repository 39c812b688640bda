"""--model.rope-factor: a config.json with a longer context, in keys that transformers reads in the same way."""

import copy
import math

from loratrain import InputError
from loratrain.prepare.model_config import Settings, has_rope, text_settings

BASE_CONFIG = "base_config.json"  # beside an adapter that was trained under a factor: its base's config, extended
LENGTH = "max_position_embeddings"
ORIGINAL_LENGTH = "original_max_position_embeddings"
FULL = "full_attention"
KINDS = {"yarn": "YaRN", "llama3": "Llama 3's scaling", "linear": "linear scaling"}  # those that have a factor to raise
# By model_type, since the families need torch.
YARN_IS_LONGROPE = {"phi3"}
YARN_NEEDS_HEAD_SIZE = {"mixtral"}  # or transformers fails to load it
SCALED_BY_DEFAULT = {"gpt_oss", "ministral3", "gemma4_text"}


def with_rope_factor(settings: Settings, factor: float | None, name: str = "the model") -> Settings:
    """The settings of a config.json, for `factor` times as many positions. `name` is the model's, for messages.

    Plain RoPE gets YaRN. RoPE that is scaled already keeps its kind, as the weights were trained for that.
    """
    if not factor or factor == 1:
        return settings
    flat = text_settings(settings)
    if reason := obstacle(flat):
        remedy = "Leave the flag out: longer rows train without it." if has_rope(flat) else "Leave the flag out."
        raise InputError(f"--model.rope-factor can't extend {name}: {reason}. {remedy}")

    extended = copy.deepcopy(settings)
    text = extended["text_config"] if isinstance(extended.get("text_config"), dict) else extended
    parameters = _own_parameters(text)
    parameters |= _scaled(flat, factor)
    if "type" in parameters:  # the older name
        parameters["type"] = parameters["rope_type"]
    if flat.get("model_type") in YARN_NEEDS_HEAD_SIZE and not flat.get("head_dim"):
        text["head_dim"] = flat.get("hidden_size", 4096) // flat.get("num_attention_heads", 32)
    text[LENGTH] = round(flat[LENGTH] * factor)
    return extended


def describe_extension(settings: Settings, factor: float) -> str:
    """For settings that `with_rope_factor` takes."""
    before, after = text_settings(settings), text_settings(with_rope_factor(settings, factor))
    parameters = full_layers_rope(after)
    kind = rope_type(parameters)
    how = KINDS[kind] if kind == "yarn" else f"{KINDS[kind]} in place of YaRN"
    if rope_type(full_layers_rope(before)) != "default":
        total = parameters["factor"]
        how += f". The model is scaled that way already, and its own factor goes from {total / factor:g} to {total:g}"
    positions = f"from {before[LENGTH]:,} to {after[LENGTH]:,} positions"
    return f"--model.rope-factor {factor:g} takes the model {positions}, by {how}."


def full_layers_rope(flat: Settings) -> Settings:
    """The RoPE parameters of the layers without a window. A window's positions are never further apart than before."""
    parameters = flat.get("rope_parameters") or {}
    if _is_by_layer_type(parameters):
        return (parameters.get(FULL) or {}) | (flat.get("rope_scaling") or {})
    return flat.get("rope_scaling") or parameters


def rope_type(parameters: Settings) -> str:
    return str(parameters.get("rope_type") or parameters.get("type") or "default")


def _is_by_layer_type(parameters: Settings) -> bool:
    return any(isinstance(value, dict) for value in parameters.values())


def obstacle(flat: Settings) -> str | None:
    """Why a model with these `text_settings` can't be extended."""
    if not has_rope(flat):
        return f"its config.json has no RoPE and {LENGTH}, and learned positions can't be scaled"
    if not all(isinstance(flat.get(key) or {}, dict) for key in ("rope_scaling", "rope_parameters")):
        return "rope_scaling or rope_parameters in its config.json is no object"
    parameters = full_layers_rope(flat)
    kind = rope_type(parameters)
    if kind not in ("default", *KINDS):
        return f"its RoPE is of the type {kind}, which can't be combined with YaRN"
    if flat.get("model_type") in YARN_IS_LONGROPE:
        return f"transformers has no YaRN for {flat['model_type']}"
    if not parameters and flat.get("model_type") in SCALED_BY_DEFAULT:
        return "its config.json leaves out how its RoPE is scaled"
    own_factor = parameters.get("factor", 1) or 1
    if not isinstance(own_factor, int | float) or own_factor < 1:
        return f"its RoPE's own factor, {own_factor!r}, is not a number from 1 up"
    return None


def _own_parameters(text: Settings) -> Settings:
    """The place in `text` that decides the full layers' RoPE, in the file's own style of keys."""
    if text.get("rope_scaling") or not text.get("rope_parameters"):
        holder, key = text, "rope_scaling"
    elif _is_by_layer_type(text["rope_parameters"]):
        holder, key = text["rope_parameters"], FULL
    else:
        holder, key = text, "rope_parameters"
    parameters: Settings = holder.get(key) or {}
    holder[key] = parameters
    return parameters


def _scaled(flat: Settings, factor: float) -> Settings:
    """The parameters that change."""
    parameters = full_layers_rope(flat)
    kind = rope_type(parameters)
    if kind == "default":
        return {"rope_type": "yarn", "factor": float(factor), ORIGINAL_LENGTH: int(flat[LENGTH])}

    # Either may be left to follow from the length, which is about to change.
    original = int(flat.get(ORIGINAL_LENGTH) or parameters.get(ORIGINAL_LENGTH) or flat[LENGTH])
    before = parameters.get("factor") or flat[LENGTH] / original
    changes: Settings = {"rope_type": kind, "factor": float(before * factor)}
    if kind != "linear":
        changes[ORIGINAL_LENGTH] = original
    if kind == "yarn" and parameters.get("attention_factor"):  # it grows as YaRN's usual gain does
        growth = (1 + 0.1 * math.log(before * factor)) / (1 + 0.1 * math.log(before))
        changes["attention_factor"] = parameters["attention_factor"] * growth
    return changes
