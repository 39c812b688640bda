"""RoPE's settings, as every family's config.json has them."""

import dataclasses
import math

from loratrain import InputError
from loratrain.families.base import Settings, only
from loratrain.layers import Rope
from loratrain.prepare.rope_factor import rope_type as rope_type


def rope_parameters(config: Settings) -> Settings:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def read_rope(config: Settings, parameters: Settings, head_size: int, may_be_partial: bool = False) -> Rope:
    """Older files have some of the `parameters` at the top level of the config."""
    settings = config | {key: value for key, value in parameters.items() if value is not None}
    kind = rope_type(parameters)
    only({"rope_type": kind}, "rope_type", "default", "linear", "llama3", "longrope", "yarn", "proportional")
    theta = float(settings.get("rope_theta") or 10000)
    share = settings.get("partial_rotary_factor") or 1
    if kind == "proportional":
        return _proportional(Rope(theta, head_size), share, parameters.get("factor") or 1.0)
    if not may_be_partial:
        only(settings, "partial_rotary_factor", 1.0)
    plain = Rope(theta, size=int(head_size * share))
    if kind == "default":
        return plain
    if kind == "linear":
        return dataclasses.replace(plain, factor=settings["factor"])

    trained_length = original_length(config, parameters)
    if kind == "yarn":
        factor = parameters.get("factor") or config["max_position_embeddings"] / trained_length
        return _yarn(plain, parameters, factor, trained_length)
    if kind == "llama3":
        band = trained_length / settings["high_freq_factor"], trained_length / settings["low_freq_factor"]
        return dataclasses.replace(plain, factor=settings["factor"], band=band)

    stretch = max(1.0, parameters.get("factor") or config["max_position_embeddings"] / trained_length)
    gain = settings.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(trained_length))
    short = dataclasses.replace(plain, factor=tuple(settings["short_factor"]), gain=gain)
    long = dataclasses.replace(plain, factor=tuple(settings["long_factor"]), gain=gain)
    return dataclasses.replace(short, long=long, long_after=trained_length)


def original_length(config: Settings, parameters: Settings) -> int:
    """What the model was trained at before its RoPE was scaled. Here the top level wins."""
    key = "original_max_position_embeddings"
    return int(config.get(key) or parameters.get(key) or config["max_position_embeddings"])


def _proportional(whole_head: Rope, share: float, factor: float) -> Rope:
    """Unlike partial RoPE, it keeps a whole head's pairs and frequencies. All but the first share stand still."""
    pairs = whole_head.size // 2
    rotated = int(share * whole_head.size // 2)
    return dataclasses.replace(whole_head, factor=tuple(factor if i < rotated else math.inf for i in range(pairs)))


def _yarn(plain: Rope, parameters: Settings, factor: float, trained_length: int) -> Rope:
    """Pairs that turn often within the trained length stay as they are, and slow ones are scaled by the factor."""
    for key in ("factor", "beta_fast", "beta_slow"):
        value = parameters.get(key)
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise InputError(f"YaRN's {key} = {value!r} is not a positive number")
    if plain.theta <= 1:
        raise InputError(f"rope_theta = {plain.theta:g} is not above 1, as YaRN needs")

    def pair_that_turns(times: float) -> float:
        return plain.size / 2 * math.log(trained_length / (2 * math.pi * times), plain.theta)

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, plain.size - 1)

    factors = []
    for pair in range(plain.size // 2):
        share_scaled = min(max((pair - first) / (last - first or 0.001), 0), 1)
        factors.append(1 / (share_scaled / factor + 1 - share_scaled))
    return dataclasses.replace(plain, factor=tuple(factors), gain=_yarn_gain(parameters, factor))


def _yarn_gain(parameters: Settings, factor: float) -> float:
    """Sharpens the softmax, which a longer row would flatten."""
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return float((1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"]))
    return 1 + growth
