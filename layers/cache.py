"""What decoding keeps of the tokens that it has read.

A first pass reads whole prompts into an empty cache, and each later one a single token of each row. A prefix that the
prompts share is the first pass's first document, and every row gets a copy of its keys.
Shapes: R rows, D values in a head, and H heads that share a key.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from loratrain.batch import Batch
from loratrain.fused.attention import Attend, attend_packed, softmax_with_sinks
from loratrain.fused.products import fp32_scores


class KeyValueCache:
    """Each layer's keys and values, with room for `length` tokens in each row. A recurrent layer has states instead."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.layers: dict[int, Tensor] = {}  # [2, R, kv_heads, length, D]
        self.states: dict[int, tuple[Tensor, ...]] = {}  # each [R, ...], after the row's last token

    def attend(
        self,
        layer: int,
        batch: Batch,
        window: int,
        attention: Attend,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Keeps k and v. `attention` is for whole prompts."""
        if layer in self.layers:
            return self.next_token(batch, window)(layer, q, k, v, sinks)
        documents = batch.documents
        rows = len(documents.lengths)
        kept: slice | Tensor = slice(None)
        if documents.key_index is not None:  # the first document is the prefix, and no row
            rows -= 1
            kept = documents.key_index[documents.lengths[0] :]
        self.layers[layer] = k.new_zeros(2, rows, k.shape[1], self.length, k.shape[2])
        self._write(layer, batch.owners, batch.positions[kept], k[kept], v[kept])
        options = {} if sinks is None else {"sinks": sinks}
        return attend_packed(attention, documents, q, k, v, **options)

    def next_token(self, batch: Batch, window: int) -> Callable[..., Tensor]:
        """Attention for one more token of each row, as a function of a layer's number, q, k and v."""
        keys = min(max(batch.documents.key_lengths), self.length)
        return functools.partial(self._attend_next, batch, is_seen(batch.positions, keys, window))

    def _attend_next(
        self, batch: Batch, seen: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        self._write(layer, batch.owners, batch.positions, k, v)
        keys, values = self.layers[layer][:, :, :, : seen.shape[-1]].unbind()
        q = q.unflatten(1, (k.shape[1], -1))  # [R, kv_heads, H, D]: the heads that share a key act as its queries
        if sinks is None:
            return F.scaled_dot_product_attention(q, keys, values, seen).flatten(1, 2)
        weights = attention_weights(fp32_scores(q, keys) * q.shape[-1] ** -0.5, seen, sinks)
        return (weights.to(v.dtype) @ values).flatten(1, 2)

    def _write(self, layer: int, rows: Tensor, places: Tensor, k: Tensor, v: Tensor) -> None:
        keys, values = self.layers[layer].unbind()
        keys[rows, :, places] = k
        values[rows, :, places] = v

    def select_rows(self, rows: list[int]) -> None:
        """Copies these rows, in this order. A row may be repeated."""
        for layer, cached in self.layers.items():
            self.layers[layer] = cached[:, rows]
        self._select_states(rows)

    def keep_rows(self, rows: list[int]) -> None:
        """Drops the others in place, where a CUDA graph still finds the rest. A row may only move to a freed place."""
        places = [place for place, row in enumerate(rows) if place != row]
        for layer, cached in self.layers.items():
            for place in places:
                cached[:, place] = cached[:, rows[place]]
            self.layers[layer] = cached[:, : len(rows)]
        self._select_states(rows)

    def _select_states(self, rows: list[int]) -> None:
        for layer, states in self.states.items():
            self.states[layer] = tuple(state[rows] for state in states)

    def extend(self, other: Self) -> None:
        """Takes over another's rows, after its own."""
        for layer, cached in self.layers.items():
            self.layers[layer] = torch.cat([cached, other.layers.pop(layer)], dim=1)
        for layer, states in self.states.items():
            self.states[layer] = tuple(map(torch.cat, zip(states, other.states.pop(layer), strict=True)))

    def alias(self) -> Self:
        """The same memory, with as many rows as now, whatever `keep_rows` drops later."""
        alias = copy.copy(self)
        alias.layers = dict(self.layers)
        return alias


def is_seen(positions: Tensor, keys: int, window: int) -> Tensor:
    """[R, 1, 1, keys]: which of the first keys a query at each of these positions sees."""
    distance = positions[:, None, None, None] - torch.arange(keys, device=positions.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0


def attention_weights(scores: Tensor, seen: Tensor, sinks: Tensor | None) -> Tensor:
    """From scores [R, kv_heads, H, keys]."""
    scores = torch.where(seen, scores, -torch.inf)
    return scores.softmax(-1) if sinks is None else softmax_with_sinks(scores, sinks.view(scores.shape[1], -1, 1))
