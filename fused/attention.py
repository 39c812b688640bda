"""Causal attention over packed documents: the plain formula, and PyTorch's kernel.

Each kind, here and in flash.py and tiled.py, is set up once for a batch, and then serves all layers:
q [T, heads, D], k and v [keys, kv_heads, D] -> [T, heads, D]. A document's queries are the last of its keys.
"""

from __future__ import annotations

import abc
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loratrain.batch import Documents

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class SharesKeys(abc.ABC):
    """A kind of attention that needs no copy of a context for each document that sees it."""

    def __init__(self, documents: Documents, window: int, like: Tensor) -> None:
        self.documents = documents
        self.window = window

    @abc.abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Here k and v are [T, kv_heads, D], and `documents.key_index` says which of them a document sees."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        documents = self.documents
        if documents.key_index is None:
            return self.attend(q, k, v)
        laid_out = Documents(documents.lengths, documents.key_lengths, None, documents.bounds, documents.key_bounds)
        return type(self)(laid_out, self.window, q).attend(q, k, v)


def attend_packed(attention: Attend, documents: Documents, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Any kind of attention, on the keys and values of the batch's own tokens."""
    if isinstance(attention, SharesKeys):
        return attention.attend(q, k, v)
    index = documents.key_index
    if index is None:
        return attention(q, k, v)

    def on_copies(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k.index_select(0, index), v.index_select(0, index))

    if documents.mostly_context() and torch.is_grad_enabled():  # or every layer would keep its copies for backward
        output: Tensor = checkpoint(on_copies, q, k, v, use_reentrant=False)
        return output
    return on_copies(q, k, v)


def _for_each_head(q: Tensor, x: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _unseen(queries: int, keys: int, window: int, like: Tensor) -> Tensor:
    """-inf at the keys after a query, and at those before its window."""
    hidden = like.new_full((queries, keys), -torch.inf)
    context = keys - queries
    if not window:
        return hidden.triu_(context + 1)
    return hidden.triu(context + 1) + hidden.tril(context - window)


def sdpa_attention(documents: Documents, window: int, like: Tensor) -> Attend:
    """PyTorch's kernel, once for each document: one mask over the pack would cost the square of its length."""
    # is_causal lines the queries up with the first keys, so a document with context needs a mask, as does a window.
    masks: list[Tensor | None] = []
    for queries, keys in zip(documents.lengths, documents.key_lengths, strict=True):
        needs_mask = keys > queries or 0 < window < keys
        masks.append(_unseen(queries, keys, window, like) if needs_mask else None)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.is_cuda:  # the memory-efficient kernel takes no grouped heads
            k = _for_each_head(q, k)
            v = _for_each_head(q, v)
        outputs = []
        for mask, *parts in zip(masks, *documents.split(q[None], k[None], v[None], dim=1), strict=True):
            query, key, value = (part.transpose(1, 2) for part in parts)
            output = F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, enable_gqa=not q.is_cuda
            )
            outputs.append(output.transpose(1, 2))
        return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]).squeeze(0)

    return attend


def eager_attention(documents: Documents, window: int, like: Tensor) -> Attend:
    """The plain formula, and the reference for the other kinds."""

    def attend_one(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = torch.einsum("qhd,khd->hqk", q, _for_each_head(q, k)).float() * q.shape[-1] ** -0.5
        weights = (scores + _unseen(len(q), len(k), window, scores)).softmax(-1).to(v.dtype)
        return torch.einsum("hqk,khd->qhd", weights, _for_each_head(q, v))

    return lambda q, k, v: torch.cat(list(map(attend_one, *documents.split(q, k, v, dim=0))))
