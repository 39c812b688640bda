"""How many tokens a PEFT adapter was made for. Only the shapes of its tensors tell that its base was resized."""

import itertools
import re
from typing import Any

import safetensors

from loratrain import InputError
from loratrain.prepare.hub import Repository

HEADS = "lm_head|embed_out"
TABLE_KEY = re.compile(rf"\.(?:embed_tokens|wte|embed_in|word_embeddings|{HEADS})\.(.+)")
# By the end of its key, the axis of a tensor that runs over the tokens.
TOKEN_AXES = {
    "weight": 0,
    "base_layer.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_B.weight": 0,
    "lora_embedding_A": 1,
}


def adapter_vocabulary(adapter: Repository) -> int | None:
    """None if it holds no embedding and no head, and no adapter on them."""
    path = adapter.find("adapter_model.safetensors")
    if path is None:
        return None
    try:
        file = safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Download or save it again.") from None
    for key in file.keys():  # noqa: SIM118
        found = TABLE_KEY.search(key)
        shape: list[int] = file.get_slice(key).get_shape()
        if found and found[1] in TOKEN_AXES and len(shape) == 2:
            return shape[TOKEN_AXES[found[1]]]
    return None


def trained_tokens(settings: dict[str, Any]) -> list[int]:
    """Those whose rows are trained in any table, by adapter_config.json."""
    indices = settings.get("trainable_token_indices") or []
    lists = list(indices.values()) if isinstance(indices, dict) else [indices]
    if not all(map(_are_token_ids, lists)):
        raise InputError(
            f"--model.adapter: trainable_token_indices = {indices!r:.80} in its adapter_config.json must be "
            "a list of token ids, or such lists by layer."
        )
    return list(itertools.chain(*lists))


def _are_token_ids(ids: Any) -> bool:
    return isinstance(ids, list) and all(type(id) is int and 0 <= id < 2**24 for id in ids)
