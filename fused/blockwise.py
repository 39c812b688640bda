"""Attention in blocks, by a kernel that knows three patterns: every key, a causal square, and a mask.

A long document is cut into tiles of queries, and the keys that a tile sees into spans. Only the spans at a window's
edges need a mask, and the tiles share those, so memory is linear in the document's length and in its context's.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from loratrain.batch import Documents
from loratrain.fused.attention import SharesKeys, add_sinks_, merge_, sinks_gradient, unseen


@dataclass
class Span:
    """The keys of one call of the kernel. Each of the call's queries sees at least one of them."""

    keys: slice | Tensor
    mask: Tensor | None = None  # [queries, keys] -inf where unseen
    causal: bool = False  # they are the queries' own

    def add_to(self, total: Tensor, values: Tensor) -> None:
        if isinstance(self.keys, slice):
            total[self.keys].add_(values)
        else:
            total.index_add_(0, self.keys, values)


@dataclass
class Tile:
    queries: slice
    spans: list[Span]


class Document(NamedTuple):
    queries: range  # among the batch's
    keys: range  # among those of all documents, laid end to end


def each_document(documents: Documents) -> Iterator[Document]:
    queries, keys = (
        itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=0)))
        for lengths in (documents.lengths, documents.key_lengths)
    )
    return map(Document, queries, keys)


class BlockwiseAttention(SharesKeys):
    """A subclass brings the kernel, and the sizes that suit it."""

    tile_queries: ClassVar[int]
    span_keys: ClassVar[int]
    band_queries: ClassVar[int]  # of a tile that one mask may cover whole. At most half of `span_keys`

    def __init__(self, documents: Documents, window: int, like: Tensor) -> None:
        super().__init__(documents, window, like)
        self.masks: dict[tuple[int, int, int], Tensor] = {}

    @abc.abstractmethod
    def forward(self, span: Span, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Of a tile's queries and a span's keys: the output, and the log-sums [queries, heads]."""

    @abc.abstractmethod
    def backward(
        self, span: Span, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The span's share of the gradients of q, k and v, given the output and log-sums over all spans.

        Those of k and v are in fp32.
        """

    @abc.abstractmethod
    def new_mask(self, queries: int, keys: int) -> Tensor:
        """An empty one, in the dtype and the layout that the kernel takes."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        output: Tensor = _Blockwise.apply(self, q, k, v, sinks)
        return output

    @functools.cached_property
    def tiles(self) -> list[Tile]:
        return [tile for document in each_document(self.documents) for tile in self.cut(document)]

    def cut(self, document: Document) -> Iterator[Tile]:
        size = self.tile_queries
        if 0 < self.window < len(document.keys):  # half of the work at a window's far edge is wasted: keep it narrow
            size = min(size, max(self.band_queries, self.window // 4))
        own_keys = document.keys[-len(document.queries) :]
        for start in range(0, len(own_keys), size):
            queries = document.queries[start : start + size]
            own = own_keys[start : start + size]
            spans = [self.span(own, keys) for keys in self.cut_keys(own, document.keys.start)]
            yield Tile(slice(queries.start, queries.stop), spans)

    def cut_keys(self, own: range, document_start: int) -> list[range]:
        """The keys that a tile sees: those that leave its window, those that all its queries see, and its own."""
        window = self.window or own.stop + 1
        first = max(document_start, own.start + 1 - window)
        if len(own) <= self.band_queries and window < own.stop - first <= self.span_keys:  # a narrow band
            return [range(first, own.stop)]
        after_edge = max(first, own.stop + 1 - window)  # the edge ends on a key that the last query still sees
        cuts = [first, *range(after_edge, own.start, self.span_keys), own.start, own.stop]
        return [range(start, stop) for start, stop in itertools.pairwise(cuts) if start < stop]

    def span(self, own: range, keys: range) -> Span:
        index = self.documents.key_index
        which = slice(keys.start, keys.stop) if index is None else index[keys.start : keys.stop]
        if not self.window or own.stop - keys.start <= self.window:  # the window hides none of them
            if keys == own:
                return Span(which, causal=True)
            if keys.stop <= own.start:
                return Span(which)
        return Span(which, self.mask(len(own), len(keys), own.start - keys.start))

    def mask(self, queries: int, keys: int, ahead: int) -> Tensor:
        if (queries, keys, ahead) not in self.masks:
            mask = self.new_mask(queries, keys)
            self.masks[queries, keys, ahead] = mask.copy_(unseen(queries, keys, self.window, mask, ahead))
        return self.masks[queries, keys, ahead]


class _Blockwise(torch.autograd.Function):
    """Autograd would keep each call's keys, values and output, and make a gradient of the whole length for each."""

    @staticmethod
    def forward(ctx: Any, kind: BlockwiseAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        output = q.new_empty(q.shape)
        log_sums = q.new_empty(q.shape[:2], dtype=torch.float32)
        for tile in kind.tiles:
            queries = q[tile.queries]
            results = (kind.forward(span, queries, k[span.keys], v[span.keys]) for span in tile.spans)
            merged, merged_log_sums = next(results)
            for other, other_log_sums in results:
                merged = merged.float()  # or each span would round it again
                merge_(merged, merged_log_sums, other.float(), other_log_sums)
            output[tile.queries] = merged
            log_sums[tile.queries] = merged_log_sums
        if sinks is not None:
            add_sinks_(output, log_sums, sinks)
        ctx.kind = kind
        ctx.save_for_backward(q, k, v, sinks, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, log_sums = ctx.saved_tensors
        grad_q = q.new_empty(q.shape)
        grad_k = k.new_zeros(k.shape, dtype=torch.float32)
        grad_v = v.new_zeros(v.shape, dtype=torch.float32)
        for tile in ctx.kind.tiles:
            grad, queries, *results = (x[tile.queries] for x in (grads[0], q, output, log_sums))
            total = None
            for span in tile.spans:
                of_q, of_k, of_v = ctx.kind.backward(span, grad, queries, k[span.keys], v[span.keys], *results)
                total = of_q if total is None else total.float().add_(of_q)
                span.add_to(grad_k, of_k)
                span.add_to(grad_v, of_v)
            grad_q[tile.queries] = total
        grad_sinks = sinks_gradient(grads[0], output, log_sums, sinks) if ctx.needs_input_grad[-1] else None
        return None, grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), grad_sinks
