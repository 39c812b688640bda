"""What the model reads: rows laid end to end as flat tokens, and who attends to whom.

Shapes: T tokens in a batch, and S scored positions among them, which are those whose output is wanted.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from loratrain.prepare.examples import Example

MIN_SHARED_TOKENS = 8  # a shorter prefix saves less than its bookkeeping costs


@dataclass
class Documents:
    """A document is a run of tokens that attend to each other. It may also see earlier tokens, its context.

    That is how rows share a prefix: [P a] and [P b] are laid down as P, a, b, and both a and b have P as context.
    A document's keys are its context and then its own tokens.
    """

    lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor | None  # [sum(key_lengths)] the token that each key is; None if no document has context
    bounds: Tensor  # [documents + 1] running sums of the lengths, as flash attention takes them
    key_bounds: Tensor
    apart: Documents | None = None  # if all the others see the first document: the same documents without that

    @classmethod
    def of(cls, lengths: list[int], key_lengths: list[int], key_index: Tensor | None = None) -> Documents:
        bounds = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
        key_bounds = torch.from_numpy(np.cumsum([0, *key_lengths], dtype=np.int32))
        return cls(lengths, key_lengths, key_index, bounds, key_bounds)

    @classmethod
    def seeing(cls, lengths: list[int], keys: list[np.ndarray]) -> Documents:
        """`keys` has, for each document, the indices of the tokens that it sees."""
        key_lengths = [len(own) for own in keys]
        if key_lengths == lengths:
            return cls.of(lengths, key_lengths)
        documents = cls.of(lengths, key_lengths, concatenate(keys))
        if all(own[0] == 0 for own in keys):
            without_first = [own[lengths[0] :] for own in keys[1:]]
            documents.apart = cls.seeing(lengths, [keys[0], *without_first])
        return documents

    @classmethod
    def after_prefix(cls, prefix: int, lengths: list[int]) -> Documents:
        """A prefix of so many tokens, and documents that each see it."""
        keys = [np.arange(prefix)]
        start = prefix
        for length in lengths:
            keys.append(np.concatenate([keys[0], np.arange(start, start + length)]))
            start += length
        return cls.seeing([prefix, *lengths], keys)

    def mostly_context(self) -> bool:
        """Whether a copy of its context for each document would come to more than the batch's own tokens."""
        return sum(self.key_lengths) > 2 * sum(self.lengths)

    def split(self, q: Tensor, k: Tensor, v: Tensor, dim: int) -> list[tuple[Tensor, ...]]:
        return [q.split(self.lengths, dim), k.split(self.key_lengths, dim), v.split(self.key_lengths, dim)]

    def to(self, device: torch.device) -> Documents:
        return dataclasses.replace(self, **_moved_fields(self, device))


class Shard(Protocol):
    """Under --context-parallel: this rank's part of a batch that several ranks compute together."""

    has_tokens: bool  # if not, it computes a filler
    has_scored: bool  # likewise, from the last attention on

    def own_part(self, batch: Batch) -> Batch:
        """What the model computes on this rank."""

    def gather(self, batch: Batch, outputs: Tensor) -> Tensor:
        """From the outputs of each rank's own part, those at all the batch's scored positions."""


@dataclass
class Batch:
    """The rows of one forward pass, with no padding."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T] within the token's own row
    documents: Documents
    scored: Tensor  # [S] the indices, among T, whose next token is trained
    targets: Tensor  # [S] those next tokens
    owners: Tensor  # [S] the sequence that each belongs to; an example is one, a pair two
    examples: Sequence[Example] = ()
    weight: float = 1.0  # 0 for a filler, which a rank with no rows runs to stay in step
    temperature: float = 1.0  # of the log-probabilities
    # If it is split over ranks, each has the whole batch and gets all its outputs, and on all but one its weight is 0.
    shard: Shard | None = dataclasses.field(default=None, kw_only=True)

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        """A task's own numbers, on the batch's device."""
        host = torch.as_tensor(values, dtype=dtype)
        if self.tokens.is_cuda:
            host = host.pin_memory()
        return host.to(self.tokens.device, non_blocking=True)

    def totals(self, values: Tensor) -> Tensor:
        """[S] summed by sequence, in fp64: a long response's sum would lose the small differences."""
        sequences = sum(1 + len(example.starts) for example in self.examples)
        return values.new_zeros(sequences, dtype=torch.float64).index_add(0, self.owners, values.double())

    def to(self, device: torch.device) -> Batch:
        return dataclasses.replace(self, **_moved_fields(self, device))


def _moved_fields(owner: Batch | Documents, device: torch.device) -> dict[str, Any]:
    moved: dict[str, Any] = {}
    for name, value in vars(owner).items():
        if isinstance(value, Tensor) and device.type == "cuda":
            with torch.cuda.device(device):  # the prefetch thread would otherwise pin through card 0
                moved[name] = value.pin_memory().to(device, non_blocking=True)
        elif isinstance(value, Tensor | Documents):
            moved[name] = value.to(device)
    return moved


def concatenate(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64))
