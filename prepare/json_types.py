"""The types that the values in a model's and an adapter's JSON files must have. People edit these by hand."""

import math
from pathlib import Path
from types import NoneType
from typing import Any

from loratrain import InputError

NAMES = {int: "a whole number", float: "a number", str: "text", list: "a list", dict: "an object"}
TYPES: dict[str, dict[str, tuple[type, ...]]] = {
    "config.json": {
        "model_type": (str, NoneType),
        "architectures": (list, NoneType),
        "vocab_size": (int,),
        "max_position_embeddings": (int, float, NoneType),
        "n_positions": (int, float, NoneType),
        "quantization_config": (dict, NoneType),
        "id2label": (dict, NoneType),
        "text_config": (dict, NoneType),
    },
    "adapter_config.json": {
        "base_model_name_or_path": (str, NoneType),
        "revision": (str, NoneType),
        "r": (int,),
        "lora_alpha": (float, int),
        "target_modules": (list, str, NoneType),
        "modules_to_save": (list, NoneType),
    },
    "loratrain-system-prompt.json": {"system": (str,), "opening": (str,)},
    "loratrain.json": {
        "vocabulary": (int,),
        "quant": (dict,),
        "settings": (dict,),
        "fingerprints": (dict,),
        "head": (dict, NoneType),
        "start": (dict,),
        "rope_factor": (float, int),
    },
}


def check_types(path: Path, content: dict[str, Any]) -> None:
    if path.name not in TYPES:
        return
    for key, types in TYPES[path.name].items():
        if key in content and not isinstance(content[key], types):
            raise InputError(f"{path}: {key} must be {NAMES[types[0]]}. Mend it there, or restore the file.")
    if path.name == "config.json" and content.get("text_config"):
        check_types(path, content["text_config"])
    head = content.get("head") if path.name == "loratrain.json" else content
    labels = head.get("id2label") if head else None
    if labels and not _is_by_number(labels):
        raise InputError(f"{path}: id2label must give each output's number a name. Mend it there, or restore the file.")
    for key, least, wanted in (("label_mean", -math.inf, "a number"), ("label_deviation", 0, "a number above 0")):
        if head and key in head and not (isinstance(head[key], int | float) and least < head[key] < math.inf):
            raise InputError(f"{path}: {key} must be {wanted}. Mend it there, or restore the file.")


def _is_by_number(labels: Any) -> bool:
    return isinstance(labels, dict) and all(key.removeprefix("-").isdecimal() for key in labels)
