"""Causal attention over packed documents: the plain formula, and what the faster kinds share.

Each kind, here and in flash.py, sdpa.py and tiled.py, is set up once for a batch, and then serves all layers:
q [T, heads, D], k and v [keys, kv_heads, D] -> [T, heads, D]. A document's queries are the last of its keys.
Each also takes `sinks` [heads]: for each head, the score of one more key, which every query sees and whose value is 0.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loratrain.batch import Documents

Attend = Callable[..., Tensor]  # of q, k and v, and on request `sinks`


class SharesKeys(abc.ABC):
    """A kind of attention that needs no copy of a context for each document that sees it."""

    def __init__(self, documents: Documents, window: int, like: Tensor) -> None:
        self.documents = documents
        self.window = window

    @abc.abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Here k and v are [T, kv_heads, D], and `documents.key_index` says which of them a document sees."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        documents = self.documents
        if documents.key_index is None:
            return self.attend(q, k, v, **options)
        laid_out = Documents(documents.lengths, documents.key_lengths, None, documents.bounds, documents.key_bounds)
        return type(self)(laid_out, self.window, q).attend(q, k, v, **options)


def attend_packed(attention: Attend, documents: Documents, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Any kind of attention, on the keys and values of the batch's own tokens."""
    if isinstance(attention, SharesKeys):
        return attention.attend(q, k, v, **options)
    index = documents.key_index
    if index is None:
        return attention(q, k, v, **options)

    def on_copies(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k.index_select(0, index), v.index_select(0, index), **options)

    if documents.mostly_context() and torch.is_grad_enabled():  # or every layer would keep its copies for backward
        output: Tensor = checkpoint(on_copies, q, k, v, use_reentrant=False)
        return output
    return on_copies(q, k, v)


def softmax_with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """Over the last dimension. `sinks` broadcasts to one more column, which takes its share and is then dropped."""
    column = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]


def merge_(output: Tensor, log_sums: Tensor, other: Tensor, other_log_sums: Tensor) -> None:
    """Attention over two sets of keys is the mean of that over each, weighted by their sums of weights.

    Given the merged output [T, heads, D] and log-sums [T, heads], a kernel's backward over either set of keys gives
    that set's exact share of the gradients.
    """
    share = torch.sigmoid(other_log_sums - log_sums)
    output.lerp_(other, share[:, :, None].to(other.dtype))
    log_sums.copy_(torch.logaddexp(log_sums, other_log_sums))


def add_sinks_(output: Tensor, log_sums: Tensor, sinks: Tensor) -> None:
    """Turns a kernel's output [T, heads, D] and log-sums [T, heads] into those with sinks.

    The kernel's own backward, given these, then finds the gradients of q, k and v with sinks.
    """
    sinks = sinks.float()
    output.mul_(torch.sigmoid(log_sums - sinks)[:, :, None])  # the keys' share of the weight
    log_sums.copy_(torch.logaddexp(log_sums, sinks))


def sinks_gradient(grad: Tensor, output: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """From what `add_sinks_` left. Raising a sink shrinks each output by the sink's share of the weight."""
    shares = (sinks.float() - log_sums).exp()  # [T, heads]
    along_output = (grad.float() * output).sum(-1)
    return -(shares * along_output).sum(0).to(sinks.dtype)


def for_each_head(q: Tensor, x: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def is_plainly_causal(queries: int, keys: int, window: int) -> bool:
    return queries == keys and (not window or keys <= window)


def unseen(queries: int, keys: int, window: int, like: Tensor, ahead: int | None = None) -> Tensor:
    """-inf at the keys after a query, and at those before its window.

    The first query stands so far `ahead` of the first key. By default the queries are the last of the keys.
    """
    hidden = like.new_full((queries, keys), -torch.inf)
    context = keys - queries if ahead is None else ahead
    if not window:
        return hidden.triu_(context + 1)
    return hidden.triu(context + 1) + hidden.tril(context - window)


def eager_attention(documents: Documents, window: int, like: Tensor) -> Attend:
    """The plain formula, and the reference for the other kinds."""

    def attend_one(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        scores = torch.einsum("qhd,khd->hqk", q, for_each_head(q, k)).float() * q.shape[-1] ** -0.5
        scores = scores + unseen(len(q), len(k), window, scores)
        weights = scores.softmax(-1) if sinks is None else softmax_with_sinks(scores, sinks[:, None, None])
        return torch.einsum("hqk,khd->qhd", weights.to(v.dtype), for_each_head(q, v))

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        by_document = zip(*documents.split(q, k, v, dim=0), strict=True)
        return torch.cat([attend_one(query, key, value, sinks) for query, key, value in by_document])

    return attend
