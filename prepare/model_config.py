"""What a config.json says whatever its family: the text model's settings, and how the weights are quantised."""

from typing import Any

from loratrain import InputError

Settings = dict[str, Any]

# By model_type, what released files leave out of text_config since it is transformers' default. The families know
# the rest of that, but they need torch.
LEFT_OUT: dict[str, Settings] = {"gemma3": {"vocab_size": 262208, "max_position_embeddings": 131072, "pad_token_id": 0}}


def text_settings(config: Settings) -> Settings:
    """Flat. A model with a tower has its text model's settings under text_config, and some stop tokens outside."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    given = {key: value for key, value in text.items() if value is not None}
    outer = {key: value for key, value in config.items() if key != "pad_token_id"}  # classifiers read only the inner
    return outer | LEFT_OUT.get(str(config.get("model_type")), {}) | given


def has_tower(config: Settings) -> bool:
    return any(config.get(key) for key in ("text_config", "vision_config", "audio_config"))


def has_rope(flat: Settings) -> bool:
    """By `text_settings`. Such a model computes any position, and one with a table of positions does not."""
    names_it = any(key.startswith(("rope_", "rotary_")) for key in flat) and not flat.get("alibi")
    is_implied = flat.get("model_type") == "llama"  # the first Llama's files say nothing of it
    return bool(flat.get("max_position_embeddings")) and (names_it or is_implied)


def quantisation(config: Settings) -> Settings:
    return config.get("quantization_config") or text_settings(config).get("quantization_config") or {}


def stored_format(config: Settings) -> str | None:
    """bitsandbytes, fp8, mxfp4 or one that we don't read. None if the weights are dense."""
    stored = quantisation(config)
    return str(stored.get("quant_method", "bitsandbytes")) if stored else None


def experts_quant(config: Settings, quant_type: str) -> str:
    """What the experts are kept in under this --quant.type. FP8 is dequantised as it is read, and so is like dense."""
    return "mxfp4" if stored_format(config) == "mxfp4" else quant_type


def check_format(config: Settings, name: str) -> None:
    stored = quantisation(config)
    method = stored_format(config)
    if method == "bitsandbytes" and not stored.get("load_in_4bit"):
        method = "bitsandbytes' 8 bits"
    if method == "fp8" and stored.get("expert_dtype", "fp8") != "fp8":
        method = f"fp8, with expert_dtype = {stored['expert_dtype']!r}"
    if method not in (None, "bitsandbytes", "fp8", "mxfp4"):
        raise InputError(
            f"{name} is stored quantised ({method}), and not in FP8, MXFP4 or bitsandbytes' 4 bits. "
            "Name the original model, with --quant.type nf4 or int8."
        )
    block = stored.get("weight_block_size")
    is_block = isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    if block is not None and not is_block:
        raise InputError(f"In the config.json of {name}, weight_block_size = {block!r} must be two sizes. Mend it.")
