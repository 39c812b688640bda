"""Decoding from CUDA graphs. A pass over one token of each row is thousands of launches with little work in each."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn

from loratrain import printable
from loratrain.batch import Batch
from loratrain.fused import checks
from loratrain.layers.cache import KeyValueCache
from loratrain.plugins.cuda_graphs import _replay

PASSES = 128  # that a recording serves: it reads so many keys more than its first pass needs, behind a mask
FEW_ROWS = 8  # fewer would be no faster


class Recording:
    """One pass on fixed addresses. It also serves fewer rows: those past them repeat their last token, unread."""

    def __init__(self, model: nn.Module, batch: Batch, cache: KeyValueCache) -> None:
        given = batch.documents
        key_lengths = [length + PASSES for length in given.key_lengths]
        documents = dataclasses.replace(given, key_lengths=key_lengths, key_bounds=given.key_bounds.clone())
        self.batch = dataclasses.replace(
            batch, tokens=batch.tokens.clone(), positions=batch.positions.clone(), documents=documents
        )
        self.passes = 0
        cache = cache.alias()

        def forward() -> None:
            self.logits: Tensor = model(self.batch, logits=True, cache=cache)

        self.forward = _replay.record(forward, None)

    def suits(self, batch: Batch) -> bool:
        recorded_rows = len(self.batch.tokens)
        is_half_idle = recorded_rows > FEW_ROWS and 2 * len(batch.tokens) <= recorded_rows
        return self.passes < PASSES and not is_half_idle

    def replay(self, batch: Batch) -> Tensor:
        rows = len(batch.tokens)
        self.batch.tokens[:rows] = batch.tokens
        self.batch.positions[:rows] = batch.positions
        self.batch.documents.key_bounds[: rows + 1] = batch.documents.key_bounds
        self.forward()
        self.passes += 1
        return self.logits[:rows]


class TokenReplayer(nn.Module):
    """Stands in for the model in one `Decoding`. The logits that it returns hold only until its next pass."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, give_up: Callable[[str], None]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.tolerance = checks.TOLERANCES[dtype]
        self.give_up = give_up
        self.has_failed = False
        self.recording: Recording | None = None

    def forward(self, batch: Batch, logits: bool, cache: KeyValueCache) -> Tensor:
        # Recurrent states are new tensors in each pass, and after new prompts the cache is.
        can_replay = bool(cache.layers) and not cache.states and not self.has_failed
        if can_replay and self.recording and self.recording.suits(batch):
            return self.recording.replay(batch)
        self.recording = None
        expected: Tensor = self.model(batch, logits=logits, cache=cache)  # this also compiles and loads the kernels
        if can_replay:
            self.record(batch, cache, expected)
        return expected

    def record(self, batch: Batch, cache: KeyValueCache, expected: Tensor) -> None:
        """Each recording has to agree with the usual way. The same pass again writes the same keys."""
        try:
            recording = Recording(self.model, batch, cache)
            checks.assert_close(recording.replay(batch)[None], expected[None], self.tolerance, "output")
            self.recording = recording
        except (RuntimeError, checks.Disagreement) as error:  # running out of memory too
            self.has_failed = True
            self.give_up(printable(_replay.reason_of(error)))
