"""A merged model's weights and config.json, as transformers loads them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from loratrain import RunError
from loratrain.prepare.origin import Origin
from loratrain.prepare.storage import write_json
from loratrain.pretrained.network import Network, merged


def merged_tensors(network: Network, dtype: str) -> Iterator[tuple[str, Tensor]]:
    """`dtype` is as in a config.json."""
    for key, values in merged(network):
        if values.is_floating_point():
            values = values.to(getattr(torch, dtype))
        if dtype == "float16" and values.isinf().any():
            raise RunError(f"{key} has values that are too large for fp16. Give --export.dtype bf16 or fp32.")
        yield key, values.contiguous()


def merged_config(network: Network, origin: Origin, dtype: str, head: dict[str, Any] | None) -> dict[str, Any]:
    """`head` has a classifier's settings."""
    config = {key: value for key, value in origin.settings.items() if key != "quantization_config"}
    config |= {"dtype": dtype, "torch_dtype": dtype, "vocab_size": network.shape.vocabulary}
    if not network.shape.keeps_own_names:
        config.pop("auto_map", None)  # its code was never fetched, and transformers needs none
        config["tie_word_embeddings"] = not network.has_own_head()
    elif network.has_own_head():
        config["tie_word_embeddings"] = False
    if origin.is_blank:
        config["bos_token_id"] = origin.tokenizer.eos
        config["eos_token_id"] = origin.tokenizer.eos
    if head:
        class_name = (config.get("architectures") or ["GPT2"])[0]
        family = re.split("For|LMHead", class_name)[0]
        config |= head | {"architectures": [f"{family}ForSequenceClassification"]}
    return config


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """One file, or shards with an index. Only one shard is in memory at a time."""
    keys_by_shard: list[list[str]] = []
    total_bytes = 0
    for shard in _shards(tensors, shard_bytes):
        # Under its number for now: a shard's name has the count of all.
        (folder / str(len(keys_by_shard))).write_bytes(safetensors.torch.save(shard, {"format": "pt"}))
        keys_by_shard.append(list(shard))
        total_bytes += sum(values.nbytes for values in shard.values())
        shard.clear()
    if len(keys_by_shard) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map = {}
    for number, keys in enumerate(keys_by_shard):
        name = f"model-{number + 1:05d}-of-{len(keys_by_shard):05d}.safetensors"
        (folder / str(number)).rename(folder / name)
        weight_map.update(dict.fromkeys(keys, name))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def _shards(tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for key, values in tensors:
        if shard and size + values.nbytes > shard_bytes:
            yield shard
            shard = {}
            size = 0
        shard[key] = values
        size += values.nbytes
    yield shard
