"""Attention on a CPU: PyTorch's kernel over a tile of queries at a time.

Short documents share a tile, and read the context that they share once. It computes in fp32 whatever it is given:
on short documents the kernel's backward is several times slower in bf16, even on a CPU that has bf16.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loratrain.fused.attention import is_plainly_causal
from loratrain.fused.blockwise import BlockwiseAttention, Document, Span, Tile, each_document

SHARED_TILE = 96  # queries of short documents in a tile: more would waste work on hidden keys, and fewer on calls
LONGEST_PIECE = 256  # of a document that needs a mask, so that keys which a whole piece can't see cost nothing
LONG = 1024  # keys. A document with more is cut into blocks, and a context with more is left out of a tile's mask


@dataclass
class Piece:
    """Some queries of one short document."""

    start: int  # among the batch's queries
    keys: np.ndarray  # the token that each key of the document is
    places: np.ndarray  # of the queries, among those keys

    def reach(self, window: int) -> np.ndarray:
        """The places of the keys that any of its queries sees."""
        first = max(0, self.places[0] + 1 - window) if window else 0
        return np.arange(first, self.places[-1] + 1)


class TiledAttention(BlockwiseAttention):
    tile_queries = 768  # the fewest for which the kernel takes its largest blocks
    span_keys = 2048
    band_queries = LONGEST_PIECE

    @functools.cached_property
    def tiles(self) -> list[Tile]:
        documents = self.documents
        index = np.arange(sum(documents.key_lengths)) if documents.key_index is None else documents.key_index.numpy()
        tiles: list[Tile] = []
        pieces: list[Piece] = []
        for document in each_document(documents):
            if len(document.keys) > LONG and len(document.queries) > LONGEST_PIECE:
                tiles += self.cut(document)
            else:
                pieces += _pieces(document, index, self.window)
        return tiles + [_shared_tile(group, self.window) for group in _by_tile(pieces)]

    def new_mask(self, queries: int, keys: int) -> Tensor:
        return torch.empty(queries, keys)

    def forward(self, span: Span, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_for_kernel, (q, k, v)), 0.0, span.causal, attn_mask=span.mask
        )
        return _from_kernel(output), _from_kernel(log_sums)

    def backward(
        self, span: Span, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Keys that all queries see may go in as a batch of equal parts, each with the same queries."""
        parts = 1 if span.causal or span.mask is not None else _parts_for_threads(*k.shape[:2])
        grad, q, k, v, output, log_sums = map(_for_kernel, (grad, q, k, v, output, log_sums))
        if parts > 1:
            k, v = (x[0].unflatten(1, (parts, -1)).transpose(0, 1) for x in (k, v))
            grad, q, output, log_sums = (x.expand(parts, *x.shape[1:]) for x in (grad, q, output, log_sums))
        grad_q, grad_k, grad_v = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, output, log_sums, 0.0, span.causal, attn_mask=span.mask
        )
        if parts > 1:
            grad_q = grad_q.sum(0, keepdim=True)
        return _from_kernel(grad_q), _from_kernel(grad_k), _from_kernel(grad_v)


def _parts_for_threads(keys: int, kv_heads: int) -> int:
    """The kernel's backward gives each thread whole key heads: of three, one thread gets two and the other one.

    Each part of the keys counts as heads of its own.
    """
    threads = torch.get_num_threads()
    choices = [parts for parts in (1, 2, 4, 8, 16) if keys % parts == 0]
    return min(choices, key=lambda parts: math.ceil(parts * kv_heads / threads) / parts)


def _for_kernel(x: Tensor) -> Tensor:
    """[tokens, heads, D] -> [1, heads, tokens, D] in fp32."""
    return x.float().contiguous().transpose(0, 1)[None]


def _from_kernel(x: Tensor) -> Tensor:
    """[parts, heads, tokens, D] -> [parts * tokens, heads, D]."""
    return x.transpose(1, 2).flatten(0, 1)


def _pieces(document: Document, index: np.ndarray, window: int) -> list[Piece]:
    length = len(document.queries)
    keys = index[document.keys.start : document.keys.stop]
    context = len(keys) - length
    count = 1 if is_plainly_causal(length, len(keys), window) else math.ceil(length / LONGEST_PIECE)
    return [Piece(document.queries[own[0]], keys, context + own) for own in np.array_split(np.arange(length), count)]


def _by_tile(pieces: list[Piece]) -> list[list[Piece]]:
    tiles: list[list[Piece]] = []
    end = 0
    for piece in pieces:
        follows = tiles and piece.start == end  # no long document lies between
        end = piece.start + len(piece.places)
        if not follows or end - tiles[-1][0].start > SHARED_TILE:
            tiles.append([])
        tiles[-1].append(piece)
    return tiles


def _shared_tile(pieces: list[Piece], window: int) -> Tile:
    queries = slice(pieces[0].start, pieces[-1].start + len(pieces[-1].places))
    reaches = [piece.reach(window) for piece in pieces]
    keys = np.unique(np.concatenate([piece.keys[reach] for piece, reach in zip(pieces, reaches, strict=True)]))
    if len(pieces) == 1 and is_plainly_causal(len(pieces[0].places), len(keys), window):
        return Tile(queries, [Span(_selector(keys), causal=True)])
    parts = []
    for piece, reach in zip(pieces, reaches, strict=True):
        distance = piece.places[:, None] - reach
        part = np.zeros((len(piece.places), len(keys)), bool)
        part[:, keys.searchsorted(piece.keys[reach])] = (distance >= 0) & (distance < (window or len(piece.keys)))
        parts.append(part)
    seen = np.concatenate(parts)

    spans = []
    if len(keys) > LONG:
        # The queries' own keys stay under the mask, so that it leaves each query one.
        is_common = seen.all(0) & ~np.isin(keys, np.concatenate([piece.keys[piece.places] for piece in pieces]))
        if is_common.any():
            spans.append(Span(_selector(keys[is_common])))
            keys = keys[~is_common]
            seen = seen.compress(~is_common, axis=1)
    spans.append(Span(_selector(keys), torch.where(torch.from_numpy(seen), 0.0, -torch.inf)))
    return Tile(queries, spans)


def _selector(keys: np.ndarray) -> slice | Tensor:
    is_a_run = keys[-1] - keys[0] + 1 == len(keys)
    return slice(int(keys[0]), int(keys[-1]) + 1) if is_a_run else torch.from_numpy(keys)
