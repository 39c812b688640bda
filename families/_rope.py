"""RoPE's settings, as every family's config.json has them."""

import dataclasses
import math

from loratrain.families.base import Settings, only
from loratrain.layers import Rope


def rope_parameters(config: Settings) -> Settings:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def rope_type(parameters: Settings) -> str:
    return str(parameters.get("rope_type") or parameters.get("type") or "default")


def read_rope(config: Settings, parameters: Settings, head_size: int, may_be_partial: bool = False) -> Rope:
    """Older files have some of the `parameters` at the top level of the config."""
    settings = config | {key: value for key, value in parameters.items() if value is not None}
    kind = rope_type(parameters)
    only({"rope_type": kind}, "rope_type", "default", "linear", "llama3", "longrope")
    if not may_be_partial:
        only(settings, "partial_rotary_factor", 1.0)
    theta = float(settings.get("rope_theta") or 10000)
    plain = Rope(theta, size=int(head_size * settings.get("partial_rotary_factor", 1)))
    if kind == "default":
        return plain
    if kind == "linear":
        return dataclasses.replace(plain, factor=settings["factor"])

    trained_length = (settings | config)["original_max_position_embeddings"]  # here the top level wins
    if kind == "llama3":
        band = trained_length / settings["high_freq_factor"], trained_length / settings["low_freq_factor"]
        return dataclasses.replace(plain, factor=settings["factor"], band=band)

    stretch = max(1.0, parameters.get("factor") or config["max_position_embeddings"] / trained_length)
    gain = settings.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(trained_length))
    short = dataclasses.replace(plain, factor=tuple(settings["short_factor"]), gain=gain)
    long = dataclasses.replace(plain, factor=tuple(settings["long_factor"]), gain=gain)
    return dataclasses.replace(short, long=long, long_after=trained_length)
