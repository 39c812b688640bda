"""What a config.json means for each built-in family, and what its weights are called."""

import dataclasses
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from loratrain import InputError
from loratrain.model import Architecture, Decoder, Rope

Settings = dict[str, Any]


def only(settings: Settings, key: str, *implemented: Any) -> None:
    """Refuses an option that would change the model, and that the decoder lacks."""
    if settings.get(key) is not None and settings[key] not in implemented:
        raise InputError(f"{key} = {settings[key]!r} is not implemented (only {', '.join(map(repr, implemented))})")


def _ropes(settings: Settings, head_size: int, given: Settings | None = None) -> dict[str, Any]:
    """`rope` and `long_rope`. Old files spread these settings over the top level and rope_scaling."""
    given = given or settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = settings | {key: value for key, value in given.items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    phi = settings["model_type"] == "phi3"
    kind = "longrope" if phi and kind in ("su", "yarn") else kind
    only({"rope_type": kind}, "rope_type", "default", "linear", "llama3", "longrope")
    only({} if phi else rope, "partial_rotary_factor", 1.0)
    plain = Rope(float(rope.get("rope_theta") or 10000), int(head_size * rope.get("partial_rotary_factor", 1)))
    if kind in ("default", "linear"):
        return {"rope": dataclasses.replace(plain, factor=rope["factor"] if kind == "linear" else 1.0)}
    length = (rope | settings)["original_max_position_embeddings"]
    if kind == "llama3":
        band = length / rope["high_freq_factor"], length / rope["low_freq_factor"]
        return {"rope": dataclasses.replace(plain, factor=rope["factor"], band=band)}
    stretch = max(1.0, given.get("factor") or settings["max_position_embeddings"] / length)
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(length))
    short, long = (dataclasses.replace(plain, factor=tuple(rope[f"{n}_factor"]), gain=gain) for n in ("short", "long"))
    return {"rope": short, "long_rope": (length, long)}


def _windows(settings: Settings, slides: Callable[[int], object]) -> tuple[int, ...]:
    """From layer_types, or in older files from the family's own rule."""
    layers = range(settings["num_hidden_layers"])
    kinds = settings.get("layer_types") or ["sliding_attention" if slides(n) else "full_attention" for n in layers]
    for kind in kinds:
        only({"layer_types": kind}, "layer_types", "full_attention", "sliding_attention")
    return tuple((settings.get("sliding_window") or 0) * (kinds[n] == "sliding_attention") for n in layers)


def _llama(settings: Settings, rope: Settings | None = None, **differences: Any) -> Architecture:
    only(settings, "hidden_act", "silu", "swish")
    only(settings, "rope_interleaved", False)
    heads = settings["num_attention_heads"]
    head_size = settings.get("head_dim") or settings["hidden_size"] // heads
    biased = ("qkv", "attention_out") * bool(settings.get("attention_bias"))
    biased += ("up", "down") * bool(settings.get("mlp_bias"))
    differences.setdefault("biased", biased)
    return Architecture(
        family=settings["model_type"],
        vocabulary=settings["vocab_size"],
        max_positions=settings.get("max_position_embeddings", 32768),
        layers=settings["num_hidden_layers"],
        width=settings["hidden_size"],
        mlp_width=settings["intermediate_size"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_size=head_size,
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        tied=settings.get("tie_word_embeddings", False),
        **_ropes(settings, head_size, rope),
        **differences,
    )


def _qwen(settings: Settings, **differences: Any) -> Architecture:
    # sliding_window alone is set in most, and unused.
    settings = (
        {"sliding_window": 4096} | settings | ({} if settings.get("use_sliding_window") else {"sliding_window": 0})
    )
    return _llama(
        settings, windows=_windows(settings, lambda n: n >= settings.get("max_window_layers", 28)), **differences
    )


def _mistral(settings: Settings) -> Architecture:
    settings = {"sliding_window": 4096, "num_key_value_heads": 8} | settings
    return _llama(settings, windows=_windows(settings, lambda _: True))


def _phi3(settings: Settings) -> Architecture:
    settings = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096} | settings
    return _llama(settings, windows=_windows(settings, lambda _: True), joined=("qkv", "up"))


def _gemma3(settings: Settings) -> Architecture:
    defaults = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    defaults |= {"sliding_window": 4096, "query_pre_attn_scalar": 256, "rope_theta": 10**6, "tie_word_embeddings": True}
    settings = defaults | settings | {"hidden_act": None}
    only(settings, "hidden_activation", "gelu_pytorch_tanh")
    only(settings, "use_bidirectional_attention", False)
    for key in ("final_logit_softcapping", "attn_logit_softcapping"):
        only(settings, key, None)
    by_kind = settings.pop("rope_parameters", None) or {}
    local = {"rope_theta": settings.get("rope_local_base_freq", 10000)} | (by_kind.get("sliding_attention") or {})
    return _llama(
        settings,
        (by_kind.get("full_attention") or {}) | (settings.get("rope_scaling") or {}),
        window_rope=_ropes(settings, settings["head_dim"], local)["rope"],
        windows=_windows(settings, lambda n: (n + 1) % settings.get("sliding_window_pattern", 6)),
        norm="rms_plus_one",
        qk_norm=True,
        output_norms=True,
        mlp="geglu",
        embedding_gain=settings["hidden_size"] ** 0.5,
        score_gain=(settings["head_dim"] / settings["query_pre_attn_scalar"]) ** 0.5,
    )


def _gpt2(settings: Settings) -> Architecture:
    only(settings, "activation_function", "gelu_new", "gelu_pytorch_tanh")
    only(settings, "scale_attn_weights", True)
    only(settings, "scale_attn_by_inverse_layer_idx", False)
    only(settings, "add_cross_attention", False)
    return Architecture(
        family="gpt2",
        vocabulary=settings["vocab_size"],
        max_positions=settings["n_positions"],
        layers=settings["n_layer"],
        width=settings["n_embd"],
        mlp_width=settings.get("n_inner") or 4 * settings["n_embd"],
        heads=settings["n_head"],
        kv_heads=settings["n_head"],
        head_size=settings["n_embd"] // settings["n_head"],
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
        tied=settings.get("tie_word_embeddings", True),
        rope=None,
        norm="layer",
        mlp="gelu",
        joined=("qkv",),
        transposed=True,
        biased=("qkv", "attention_out", "up", "down"),
    )


# Our modules' names, and theirs.
LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "attention_norm": "input_layernorm",
    "qkv.0": "self_attn.q_proj",
    "qkv.1": "self_attn.k_proj",
    "qkv.2": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "attention_out.0": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "up.0": "mlp.gate_proj",
    "up.1": "mlp.up_proj",
    "down.0": "mlp.down_proj",
    "norm": "model.norm",
    "head": "lm_head",
}
GPT2_NAMES = {
    "embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "blocks": "transformer.h",
    "attention_norm": "ln_1",
    "qkv.0": "attn.c_attn",
    "attention_out.0": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up.0": "mlp.c_fc",
    "down.0": "mlp.c_proj",
    "norm": "transformer.ln_f",
    "head": "lm_head",
}
PHI_NAMES = LLAMA_NAMES | {"qkv.0": "self_attn.qkv_proj", "up.0": "mlp.gate_up_proj"}
GEMMA_NAMES = LLAMA_NAMES | {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
FAMILIES: dict[str, tuple[Callable[[Settings], Architecture], dict[str, str]]] = {
    "llama": (_llama, LLAMA_NAMES),
    "mistral": (_mistral, LLAMA_NAMES),
    "qwen2": (lambda settings: _qwen(settings, biased=("qkv",)), LLAMA_NAMES),
    "qwen3": (lambda settings: _qwen({"head_dim": 128} | settings, qk_norm=True), LLAMA_NAMES),
    "gemma3_text": (_gemma3, GEMMA_NAMES),
    "phi3": (_phi3, PHI_NAMES),
    "gpt2": (_gpt2, GPT2_NAMES),
}


def read_architecture(settings: Settings, name: str) -> Architecture:
    kind, other_way = str(settings.get("model_type")), "Add --plugins transformers, or choose another model."
    if kind not in FAMILIES:
        raise InputError(f"{name} has the architecture {kind!r}; built in are {', '.join(FAMILIES)}. {other_way}")
    try:
        shape = FAMILIES[kind][0](settings)
        for size in ("vocabulary", "layers", "width", "mlp_width", "heads", "kv_heads", "head_size"):
            operator.index(getattr(shape, size))  # 576.0 and "576" would fail far from here
    except TypeError as error:
        raise InputError(
            f"The config.json of {name} has a value of the wrong type ({error}). "
            "Write sizes as whole numbers without quotes, or download the model again."
        ) from None
    except KeyError as error:
        raise InputError(f"The config.json of {name} lacks {error}. Download or save the model again.") from None
    except InputError as error:
        raise InputError(f"In the config.json of {name}, {error}. {other_way}") from None
    return shape


def their_name(shape: Architecture, module: str) -> str:
    """The Hugging Face name of one of our modules."""
    if shape.family not in FAMILIES:
        return module.removeprefix("network.")
    names = FAMILIES[shape.family][1]
    if in_block := re.fullmatch(r"blocks\.(\d+)\.(.+)", module):
        return f"{names['blocks']}.{in_block[1]}.{names.get(in_block[2], in_block[2])}"
    return names.get(module, module)


def their_key(shape: Architecture, weight: str) -> str:
    owner, _, attribute = weight.rpartition(".")
    return f"{their_name(shape, owner)}.{attribute}"


def skeleton(shape: Architecture) -> Decoder:
    """The decoder with no weights in it."""
    with torch.device("meta"):
        return Decoder(shape)


def weighted_modules(model: Any) -> dict[str, nn.Module]:
    """By their Hugging Face names."""
    found = ((name, module) for name, module in model.named_modules() if [*module.parameters(recurse=False)])
    return {their_name(model.shape, name): module for name, module in found}
