"""Rows of a tensor that are spread over some ranks, sent to the ranks that want them.

It is one all-to-all each way, which gloo and NCCL both have. All sizes are known on the host, so nothing waits for
the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


class Exchange:
    """Each rank of the group makes one from the same arguments, and all call it together."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        holders: np.ndarray,  # [rows] the rank that has each. A rank has its own in that order
        wanted: Sequence[np.ndarray],  # for each rank, the rows that it gets; one may come twice
        to_device: Callable[[np.ndarray], Tensor],
    ) -> None:
        self.group = group
        is_own = holders == group.rank()
        place_among_own = np.cumsum(is_own) - 1
        sent = [place_among_own[rows[is_own[rows]]] for rows in wanted]
        self.sent = to_device(np.concatenate(sent))
        self.sent_counts = [len(rows) for rows in sent]

        senders = holders[wanted[group.rank()]]
        self.places = to_device(np.argsort(senders, kind="stable"))  # of the rows as they arrive, among the wanted
        self.received_counts = np.bincount(senders, minlength=group.size()).tolist()

    def __call__(self, own: Tensor) -> Tensor:
        """This rank's wanted rows. Backward sums each row's gradient over all its copies."""
        gathered: Tensor = _Gather.apply(self, own)
        return gathered

    def gather(self, own: Tensor) -> Tensor:
        received = self._receive(own)
        return torch.empty_like(received).index_copy_(0, self.places, received)

    def refill(self, gathered: Tensor, own: Tensor) -> None:
        """Gathers into an earlier result whose storage has been emptied, unseen by autograd."""
        received = self._receive(own)
        gathered.untyped_storage().resize_(gathered.nbytes)
        gathered.data.index_copy_(0, self.places, received)

    def reduce(self, grad: Tensor, own_rows: int) -> Tensor:
        returned = self._all_to_all(grad.index_select(0, self.places), self.received_counts, self.sent_counts)
        total = grad.new_zeros(own_rows, *grad.shape[1:], dtype=torch.float32)
        # A rank's at a time, so that only so much is widened at once.
        for rows, part in zip(self.sent.split(self.sent_counts), returned.split(self.sent_counts), strict=True):
            total.index_add_(0, rows, part.float())
        return total.to(grad.dtype)

    def _receive(self, own: Tensor) -> Tensor:
        return self._all_to_all(own.index_select(0, self.sent), self.sent_counts, self.received_counts)

    def _all_to_all(self, outgoing: Tensor, outgoing_counts: list[int], incoming_counts: list[int]) -> Tensor:
        incoming = outgoing.new_empty(sum(incoming_counts), *outgoing.shape[1:])
        dist.all_to_all_single(incoming, outgoing, incoming_counts, outgoing_counts, self.group)
        return incoming


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, own: Tensor) -> Tensor:
        ctx.exchange = exchange
        ctx.own_rows = len(own)
        return exchange.gather(own)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.exchange.reduce(grads[0], ctx.own_rows)
