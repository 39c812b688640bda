"""Attention over rows that are split over ranks. It is the only part of a block that talks to the others.

A rank gathers the keys and values in reach of its own tokens, and attends with any kind of attention. What it has
gathered is as long as the row, so no layer keeps that: backward gathers it again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loratrain.batch import Batch, Documents
from loratrain.fused.attention import Attend, SharesKeys
from loratrain.layers.exchange import Exchange
from loratrain.layers.zigzag import SplitDocuments


def split_attention(
    kind: Callable[[Documents, int, Tensor], Attend], batch: Batch, window: int, like: Tensor
) -> Attend:
    """Takes q, k and v of this rank's own tokens."""
    assert isinstance(batch.documents, SplitDocuments)
    zigzag, group = batch.documents.zigzag, batch.documents.group
    needed = [zigzag.needed(rank, window) for rank in range(group.size())]
    exchange = Exchange(group, zigzag.holders, needed, batch.tensor)
    documents = zigzag.documents(group.rank(), window).to(batch.tokens.device)
    kernel = kind(documents, window, like)

    def on_copies(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        keys, values = exchange(k), exchange(v)
        if (index := documents.key_index) is not None:
            keys, values = keys.index_select(0, index), values.index_select(0, index)
        return kernel(q, keys, values, **options)

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Ranks may differ in the branch that they take. Both have the same collectives, in the same order."""
        output: Tensor
        if isinstance(kernel, SharesKeys):  # it keeps k and v as it got them
            keys, values = exchange(k), exchange(v)
            output = _GatherAgain.apply(exchange, kernel.attend(q, keys, values, **options), k, v, keys, values)
            # Only now, since a saved-tensor hook may have copied them.
            keys.untyped_storage().resize_(0)
            values.untyped_storage().resize_(0)
        elif torch.is_grad_enabled():  # it would keep copies, so backward computes attention again too
            output = checkpoint(on_copies, q, k, v, use_reentrant=False, **options)
        else:
            output = on_copies(q, k, v, **options)
        return output

    return attend


class _GatherAgain(torch.autograd.Function):
    """Passes attention's output on, and gathers the keys and values again just before attention's backward.

    As with FSDP's weights, their storage is empty in between, and autograd keeps the tensors that it has saved.
    Saved-tensor hooks would displace those of a checkpointed block, which would then keep q and the output.
    """

    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, output: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        ctx.exchange = exchange
        ctx.save_for_backward(k, v, keys, values)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        k, v, keys, values = ctx.saved_tensors
        ctx.exchange.refill(keys, k)
        ctx.exchange.refill(values, v)
        return None, grads[0], None, None, None, None
