"""What inference servers will refuse or misread in a PEFT adapter, so that its export can say so."""

import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors

from loratrain import printable
from loratrain.prepare.encoding import read_json
from loratrain.prepare.rope_factor import BASE_CONFIG


def obstacles(adapter: Path) -> list[str]:
    """A sentence for each. Empty for an adapter that any server reads rightly."""
    settings = read_json(adapter / "adapter_config.json")
    keys = safetensors.safe_open(adapter / "adapter_model.safetensors", "numpy").keys()
    beside_lora = []
    if settings.get("trainable_token_indices"):
        beside_lora.append("trained token rows")
    if any(key.endswith((".weight", ".bias")) and ".lora_" not in key for key in keys) or settings["modules_to_save"]:
        beside_lora.append("whole modules")

    found = []
    if beside_lora:
        found.append(
            f"This adapter has {' and '.join(beside_lora)}: vLLM and llama.cpp refuse it, and SGLang leaves them out."
        )
    if settings.get("use_dora"):
        found.append("This is a DoRA adapter: vLLM refuses it, and llama.cpp's adapters have no magnitudes.")
    if _has_several_scales(settings):
        found.append("This adapter's layers differ in scale, and vLLM takes one scale for all.")
    if (adapter / BASE_CONFIG).exists():
        found.append(
            "This adapter was trained under --model.rope-factor, which PEFT, vLLM and llama.cpp don't read from an "
            f"adapter: their base needs its {BASE_CONFIG} in place of config.json."
        )
    return found


def tell_of_obstacles(adapter: Path, log: Callable[[str], None]) -> None:
    """For the adapter/ of a run folder."""
    found = obstacles(adapter)
    if not found:
        return
    model = adapter.with_name("model")
    how = "" if model.is_dir() else f", which `loratrain merge {shlex.quote(str(adapter.parent))}` writes"
    log(printable(f"notice: {' '.join(found)} For those, use the merged model, {model}{how}."))


def _has_several_scales(settings: dict[str, Any]) -> bool:
    rank, ranks = settings["r"], settings.get("rank_pattern", {})
    alpha, alphas = settings["lora_alpha"], settings.get("alpha_pattern", {})
    scales = [alphas.get(pattern, alpha) / ranks.get(pattern, rank) for pattern in ranks | alphas]
    return any(not math.isclose(scale, alpha / rank) for scale in scales)
