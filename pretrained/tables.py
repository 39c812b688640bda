"""The embedding and the head in a PEFT adapter: what of them is trained, and what only replaces the base's.

PEFT saves a whole table, frozen, whenever the base was resized or the table has an adapter.
"""

import re
import sys
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from loratrain import InputError, printable
from loratrain.lora import Adapter, Embedding
from loratrain.plugins import Run
from loratrain.prepare.adapter_tables import HEADS
from loratrain.pretrained.architectures import Settings

PEFT_PREFIX = "base_model.model."
HEAD_KEY = re.compile(rf"{re.escape(PEFT_PREFIX)}(?:{HEADS})\.(.+)")
UNDER_ADAPTER = "base_layer."  # where a table's own tensors lie once PEFT has wrapped it
UNDER_ROWS = "token_adapter.base_layer."
PADDED_TABLE = "model.embed_tokens"  # transformers gives its pad token no gradient; not so in GPT-2


def tables_among(modules: Mapping[str, nn.Module]) -> dict[str, Embedding]:
    return {name: module for name, module in modules.items() if isinstance(module, Embedding)}


def tied_pair(modules: Mapping[str, nn.Module]) -> list[str]:
    """The names of the embedding and the head if they are one tensor, or else none."""
    tables = tables_among(modules)
    return [
        name for name, table in tables.items() if sum(other.weight is table.weight for other in tables.values()) > 1
    ]


def is_named(name: str, targets: list[str]) -> bool:
    """As PEFT matches modules_to_save and trainable_token_indices."""
    return name.endswith(tuple(targets))


def trained_rows(settings: Settings, modules: Mapping[str, nn.Module]) -> dict[str, list[int]]:
    """The tokens whose rows are trained, by table. A tied head follows its embedding unless it has rows of its own."""
    indices, tables = settings.get("trainable_token_indices"), tables_among(modules)
    if not indices or not tables:
        return {}
    embedding = next(iter(tables))
    by_target = indices if isinstance(indices, dict) else {embedding: indices}
    rows = {name: ids for name in tables for target, ids in by_target.items() if is_named(name, [target])}
    if embedding in rows:
        rows = dict.fromkeys(tied_pair(modules), rows[embedding]) | rows
    return rows


def without_head(weights: dict[str, Tensor], embedding: str, tied: bool) -> dict[str, Tensor]:
    """For a classifier on a language model's adapter. A tied head's frozen table is the embedding's too."""
    kept = {}
    for key, values in weights.items():
        of_head = HEAD_KEY.fullmatch(key)
        if not of_head:
            kept[key] = values
        elif tied and of_head[1] == f"{UNDER_ADAPTER}weight":
            kept.setdefault(f"{PEFT_PREFIX}{embedding}.{of_head[1]}", values)
    return kept


def put_in(
    run: Run, modules: Mapping[str, nn.Module], adapter: Adapter, weights: dict[str, Tensor], source: str
) -> dict[str, Tensor]:
    """Moves the frozen tables out of `weights` and into the model. Returns those that the base can't supply, by key."""
    settings, tokenizer, tables = run.origin.settings, run.origin.tokenizer, tables_among(modules)
    before, now = settings.get("vocab_size", 0), tokenizer.model_config.get("vocab_size", 0)
    replaced: set[Tensor] = set()
    carried = {}
    for name, table in tables.items():
        for attribute, weight in table.named_parameters(recurse=False):
            for key, values in _pop_frozen(weights, name, attribute, adapter).items():
                if values.shape != weight.shape:
                    raise InputError(f"{source}: its {key} does not fit this model. Check --model.name.")
                differs = not torch.equal(values, weight)
                if weight in replaced and differs:
                    raise untied_error(source)
                if weight not in replaced and (differs or now != before):
                    weight.data = values
                    carried[f"{PEFT_PREFIX}{name}.{_place(name, adapter)}{attribute}"] = values
                replaced.add(weight)
    adapter.frozen_tables = "".join(f"{_checksum(values):08x}" for values in carried.values())
    if PADDED_TABLE in adapter.layers and settings.get("pad_token_id") in range(now):
        tables[PADDED_TABLE].padding_id = settings["pad_token_id"]

    if now > before > 0 and run.rank == 0:
        known = replaced | {table.weight for name, table in tables.items() if name in adapter.modules}
        for name, table in tables.items():
            is_complete = table.weight in known or set(range(before, now)) <= set(adapter.tokens_of(name))
            if not is_complete and not name.endswith("wpe"):
                _warn(f"{source} lacks the added tokens' rows of {name}. They are taken as the mean of the others.")
        if tokenizer.backend.get_vocab_size() <= before:
            _warn(
                f"{source} was made for {now:,} tokens, and the tokenizer has none beyond the base's {before:,}. "
                "If tokens were added, name their tokenizer with --data.tokenizer."
            )
    return carried


def _pop_frozen(weights: dict[str, Tensor], table: str, attribute: str, adapter: Adapter) -> dict[str, Tensor]:
    if table in adapter.modules:  # PEFT may repeat it, and add what it was before training
        for place in ("modules_to_save.", "original_module."):
            weights.pop(f"{PEFT_PREFIX}{table}.{place}{attribute}", None)
        return {}
    keys = [f"{PEFT_PREFIX}{table}.{place}{attribute}" for place in ("", UNDER_ADAPTER, UNDER_ROWS)]
    return {key: weights.pop(key) for key in keys if key in weights}


def _place(table: str, adapter: Adapter) -> str:
    if table in adapter.layers:
        return UNDER_ADAPTER
    return UNDER_ROWS if adapter.tokens_of(table) else ""


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.contiguous().view(torch.uint8).numpy().data)


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def untied_error(source: str) -> InputError:
    return InputError(
        f"{source} has a head that differs from its embedding, though the base or ensure_weight_tying ties them. "
        "Merge it with PEFT into the base as it was trained, and use that."
    )
