"""RoPE in llama.cpp's terms. Which kinds of scaling it has depends on the architecture:

linear, yarn   by keys. Its YaRN has the usual betas, and rounds the ramp's ends outwards
factors        any scaling, by a tensor with a divisor for each frequency
longrope       two such tensors
rounded yarn   YaRN that should not round its ramp's ends is let pass, with a notice
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from loratrain.families import Settings
from loratrain.families._rope import original_length, read_rope, rope_type
from loratrain.layers import Rope
from loratrain.pretrained.gguf.keys import Metadata, Unsupported

STANDS_STILL = 1e30  # the divisor of a pair that is not rotated


@dataclass
class StoredRope:
    keys: Metadata = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def stored_rope(rope: Rope | None, config: Settings, default: Settings, kinds: Collection[str]) -> StoredRope:
    if rope is None:
        return StoredRope()
    stored = _scaling(rope, config, parameters_of(config, default), kinds)
    stored.keys |= {"rope.dimension_count": rope.size, "rope.freq_base": rope.theta}
    return stored


def parameters_of(config: Settings, default: Settings) -> Settings:
    """Those of the layers without a window, where the two kinds have their own."""
    by_kind = config.get("rope_parameters") or {}
    return ((by_kind.get("full_attention") or by_kind) | (config.get("rope_scaling") or {})) or default


def is_unscaled(rope: Rope) -> bool:
    return rope == Rope(rope.theta, rope.size)


def _scaling(rope: Rope, config: Settings, parameters: Settings, kinds: Collection[str]) -> StoredRope:
    kind = "longrope" if rope.long else rope_type(parameters)
    if is_unscaled(rope):
        return StoredRope()
    if kind == "linear" and kind in kinds and isinstance(rope.factor, int | float):
        return StoredRope({"rope.scaling.type": "linear", "rope.scaling.factor": float(rope.factor)})
    if rope.long and kind in kinds:
        return _longrope(rope, rope.long)
    if kind == "yarn" and kind in kinds and (stored := _yarn(rope, config, parameters, "rounded yarn" in kinds)):
        return stored
    if "factors" in kinds and not rope.long:
        gain = {"rope.scaling.attn_factor": float(rope.gain)} if rope.gain != 1 else {}
        return StoredRope(gain, {"rope_freqs.weight": divisors(rope)})
    what = "YaRN with its own beta_fast, beta_slow or truncate" if kind == "yarn" and kind in kinds else kind
    raise Unsupported(f"its RoPE is {what}, which llama.cpp lacks for this family")


def divisors(rope: Rope) -> Tensor:
    """[size / 2]"""
    return (Rope(rope.theta, rope.size).frequencies() / rope.frequencies()).clamp(max=STANDS_STILL)


def _longrope(short: Rope, long: Rope) -> StoredRope:
    keys = {
        "rope.scaling.original_context_length": short.long_after,
        "rope.scaling.attn_factor": float(short.gain),
    }
    tensors = {"rope_factors_long.weight": divisors(long), "rope_factors_short.weight": divisors(short)}
    notice = (
        "llama.cpp chooses LongRoPE's factors by the size of its context, and not by a prompt's length. For chats of "
        f"up to {short.long_after:,} tokens, give it -c {short.long_after}, or in Ollama that num_ctx."
    )
    return StoredRope(keys, tensors, [notice])


def _yarn(rope: Rope, config: Settings, parameters: Settings, may_round: bool) -> StoredRope | None:
    """None if llama.cpp's frequencies would differ from the model's."""
    length = original_length(config, parameters)
    factor = float(parameters.get("factor") or config["max_position_embeddings"] / length)
    usual = {"rope_type": "yarn", "rope_theta": rope.theta, "factor": factor}

    def is_matched_by(**options: bool) -> bool:
        theirs = read_rope({"max_position_embeddings": length}, usual | options, rope.size)
        return torch.allclose(theirs.frequencies(), rope.frequencies(), atol=0)

    keys: Metadata = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": length,
    }
    usual_gain = 1 + 0.1 * math.log(max(factor, 1))  # llama.cpp applies this one unasked
    if not math.isclose(rope.gain, usual_gain):
        keys["rope.scaling.attn_factor"] = rope.gain / usual_gain
    if is_matched_by():
        return StoredRope(keys)
    if may_round and is_matched_by(truncate=False):
        notice = (
            "llama.cpp rounds the ends of YaRN's ramp, and this model does not. As with any GGUF of it, the "
            "log-probabilities drift a little from the model's as a text grows."
        )
        return StoredRope(keys, notices=[notice])
    return None
