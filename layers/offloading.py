"""Checkpointed blocks' inputs, which wait for backward in the host's memory.

The copies run on a stream of their own: each goes out while its block computes, and comes back while backward is
still in the block after it. The host never waits for the card.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import Any

import torch
from torch import Tensor

# torch rounds pinned memory up to a power of two, which could double it. Pieces of one size also serve any later pass.
PIECE_BYTES = 2**24


def host_bytes(input_bytes: int) -> int:
    """What a block's input of this size takes there."""
    return math.ceil(input_bytes / PIECE_BYTES) * PIECE_BYTES


class Offloader:
    """One for a model. Its blocks call `keeping` in their order."""

    def __init__(self) -> None:
        self.link: _Link | None = None
        self.latest: weakref.ref[_Offloaded] | None = None  # weak, so that a pass with no backward leaves nothing

    def keeping(self, x: Tensor) -> contextlib.AbstractContextManager[Any]:
        """Within this, autograd keeps x in the host's memory, and all else where it is."""
        identity = id(x)  # autograd holds on to these two functions, so they must not hold x

        def pack(tensor: Tensor) -> Tensor | _Offloaded:
            return self._offload(tensor) if id(tensor) == identity else tensor.detach()

        def unpack(packed: Tensor | _Offloaded) -> Tensor:
            return packed.take() if isinstance(packed, _Offloaded) else packed

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _offload(self, x: Tensor) -> _Offloaded:
        if self.link is None:
            self.link = _CardLink(x.device) if x.is_cuda else _Link()
        before = self.latest() if self.latest else None
        if before is not None:
            before.leave_device()  # its block is done
        offloaded = _Offloaded(x.detach(), self.link, before)
        self.latest = weakref.ref(offloaded)
        return offloaded


class _Offloaded:
    """One block's input.

    Its memory on the card belongs to the computing stream, which waits for a copy before that memory is freed.
    `record_stream` would not do: the host runs far ahead of the card, and would take new memory for each block.
    """

    on_device: Tensor | None = None

    def __init__(self, x: Tensor, link: _Link, before: _Offloaded | None) -> None:
        self.shape = x.shape
        self.device = x.device
        self.link = link
        self.before = before  # the one that backward needs next
        x = x.contiguous()
        self.pieces = [link.new_piece(part) for part in _split(x)]
        self.copied = link.copy(_split(x), self.pieces)
        self.on_device = x

    def leave_device(self) -> None:
        self.link.wait_for(self.copied)
        self.on_device = None

    def prefetch(self) -> None:
        if self.on_device is None:
            self.on_device = torch.empty(self.shape, dtype=self.pieces[0].dtype, device=self.device)
            self.copied = self.link.copy(self.pieces, _split(self.on_device))

    def take(self) -> Tensor:
        """For backward, which from here on is the only one to hold it."""
        self.prefetch()
        x = self.on_device
        assert x is not None
        self.leave_device()
        if self.before is not None:
            self.before.prefetch()
        return x

    def __del__(self) -> None:
        """A pass may end before its backward, with a copy under way."""
        if self.on_device is not None:
            self.leave_device()


def _split(x: Tensor) -> list[Tensor]:
    return list(x.view(-1).split(PIECE_BYTES // x.itemsize))


class _Link:
    """To the host, from a device with no streams. It is the reference for the card's, and what a trace runs."""

    def new_piece(self, like: Tensor) -> Tensor:
        return torch.empty(len(like), dtype=like.dtype)

    def copy(self, sources: list[Tensor], targets: list[Tensor]) -> Any:
        """Starts the copies, and returns what `wait_for` takes."""
        for source, target in zip(sources, targets, strict=True):
            if not (source.is_meta or target.is_meta):  # in a trace, they would count as time on the card
                target.copy_(source, non_blocking=True)

    def wait_for(self, copied: Any) -> None:
        """Holds up the device's later work, and not the host."""


class _CardLink(_Link):
    def __init__(self, device: torch.device) -> None:
        self.computing = torch.cuda.current_stream(device)
        self.copying = torch.cuda.Stream(device)

    def new_piece(self, like: Tensor) -> Tensor:
        return torch.empty(PIECE_BYTES // like.itemsize, dtype=like.dtype, pin_memory=True)[: len(like)]

    def copy(self, sources: list[Tensor], targets: list[Tensor]) -> Any:
        self.copying.wait_stream(self.computing)  # which may still write the source, or use the target's memory
        with torch.cuda.stream(self.copying):
            super().copy(sources, targets)
        return self.copying.record_event()

    def wait_for(self, copied: Any) -> None:
        self.computing.wait_event(copied)
