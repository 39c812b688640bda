"""Context parallelism: which of a pass's tokens each rank computes, and which keys it needs for them.

Over N ranks a document is cut into 2N chunks. Rank r gets the r-th from the front and the r-th from the back, so under
the causal mask all ranks have equally many query-key pairs.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from loratrain import InputError
from loratrain.batch import Batch, Documents, concatenate
from loratrain.layers.exchange import Exchange


class Chunk(NamedTuple):
    """Tokens in a row of one document, which are the last of their keys."""

    length: int
    keys: np.ndarray  # the token that each is

    def reach(self, window: int) -> np.ndarray:
        """The keys that any of its tokens sees."""
        return self.keys[-(self.length + window - 1) :] if window else self.keys


class Zigzag:
    """The same on every rank. It is made from documents on the host.

    Every rank must compute something, so a pass with fewer tokens than ranks is padded with documents of one token.
    """

    def __init__(self, documents: Documents, ranks: int) -> None:
        self.shares_context = documents.key_index is not None
        tokens = sum(documents.lengths)
        padding = max(0, ranks - tokens)
        lengths = documents.lengths + [1] * padding
        self.key_lengths = documents.key_lengths + [1] * padding
        index = np.arange(tokens) if documents.key_index is None else documents.key_index.numpy()
        index = np.concatenate([index, tokens + np.arange(padding)])

        sizes = _chunk_sizes(np.array(lengths), ranks)  # [documents, 2 * ranks]
        chunk_ranks = [*range(ranks), *reversed(range(ranks))]
        self.holders = np.tile(chunk_ranks, len(lengths)).repeat(sizes.flatten())  # [tokens] the rank that has each
        self.shares = sizes[:, :ranks] + sizes[:, ranks:][:, ::-1]  # [documents, ranks] how many tokens

        self.chunks: list[list[Chunk]] = [[] for _ in range(ranks)]
        keys_by_document = np.split(index, np.cumsum(self.key_lengths)[:-1])
        for keys, length, of_document in zip(keys_by_document, lengths, sizes.tolist(), strict=True):
            end = len(keys) - length
            for rank, size in zip(chunk_ranks, of_document, strict=True):
                end += size
                if size:
                    self.chunks[rank].append(Chunk(size, keys[:end]))

    def needed(self, rank: int, window: int) -> np.ndarray:
        """The tokens whose keys this rank gathers.

        As a rule those of one chunk after another, which a kernel can read in place. But where documents share a
        context, each comes once.
        """
        by_chunk = np.concatenate([chunk.reach(window) for chunk in self.chunks[rank]])
        return np.unique(by_chunk) if self.shares_context else by_chunk

    def documents(self, rank: int, window: int) -> Documents:
        """This rank's chunks, as documents whose keys are among those that it needs."""
        reaches = [chunk.reach(window) for chunk in self.chunks[rank]]
        documents = Documents.of([chunk.length for chunk in self.chunks[rank]], [len(keys) for keys in reaches])
        if self.shares_context:
            documents.key_index = concatenate([self.needed(rank, window).searchsorted(np.concatenate(reaches))])
        return documents


def _chunk_sizes(lengths: np.ndarray, ranks: int) -> np.ndarray:
    """The tokens that a document has left over go round the ranks, from where those of the one before it stopped.

    So no rank has two tokens more than another, however short the documents are.
    """
    even, left_over = np.divmod(lengths[:, None], 2 * ranks)  # both [documents, 1]
    first_rank = np.cumsum(left_over, axis=0) - left_over
    turn = (np.arange(ranks) - first_rank) % ranks  # [documents, ranks]
    larger = even + (turn < left_over)
    smaller = even + (turn + ranks < left_over)
    # Among the front chunks the last rank's is the costliest. So, in order of length, every other document is mirrored.
    is_mirrored = lengths.argsort(kind="stable").argsort()[:, None] % 2
    front = np.where(is_mirrored, smaller, larger)
    back = np.where(is_mirrored, larger, smaller)
    return np.concatenate([front, back[:, ::-1]], axis=1)


def split(group: dist.ProcessGroup, batch: Batch, device: torch.device) -> Batch:
    """Moves a batch from the host to the device, for the group's ranks to compute together. Each gives the same one.

    All will find its loss, so that counts on the first alone. Backward hands the others their part of the gradient.
    """
    weight = batch.weight if group.rank() == 0 else 0.0
    moved = batch.to(device)
    return dataclasses.replace(moved, weight=weight, shard=ZigzagShard(group, batch, moved))


class ZigzagShard:
    """batch.Shard says what this is for."""

    def __init__(self, group: dist.ProcessGroup, batch: Batch, on_device: Batch) -> None:
        self.group = group
        self.whole = on_device
        self.zigzag = Zigzag(batch.documents, group.size())
        own_tokens = np.flatnonzero(self.zigzag.holders == group.rank())
        self.has_tokens = bool(batch.weight and own_tokens[0] < len(batch.tokens))
        self.tokens = np.minimum(own_tokens, len(batch.tokens) - 1)  # padding repeats the last

        scored = batch.scored.numpy()
        self.scored_holders = self.zigzag.holders[scored]
        self.outputs = np.flatnonzero(self.scored_holders == group.rank())  # among all the scored positions
        self.scored = own_tokens.searchsorted(scored[self.outputs])  # among its own tokens
        self.has_scored = bool(batch.weight and len(self.outputs))
        if not len(self.outputs):  # each weight needs a gradient. Nobody gets this output, so that will be 0
            self.outputs = self.scored = np.zeros(1, np.int64)

    def own_part(self, batch: Batch) -> Batch:
        if not _laid_out_alike(batch, self.whole):
            raise InputError(
                "A task has replaced the documents or the scored positions of a batch, which --context-parallel had "
                "split by them. Change the examples in Task.steps, and pack them with run.loader.step."
            )
        shares = self.zigzag.shares[:, self.group.rank()]
        rows = Documents.of(shares[shares > 0].tolist(), np.array(self.zigzag.key_lengths)[shares > 0].tolist())
        tokens = batch.tensor(self.tokens)
        outputs = batch.tensor(self.outputs)
        return dataclasses.replace(
            batch,
            tokens=batch.tokens[tokens],
            positions=batch.positions[tokens],
            documents=SplitDocuments(**vars(rows.to(tokens.device)), zigzag=self.zigzag, group=self.group),
            scored=batch.tensor(self.scored),
            targets=batch.targets[outputs],
            owners=batch.owners[outputs],
            shard=None,
        )

    def gather(self, batch: Batch, outputs: Tensor) -> Tensor:
        wanted = [np.arange(len(self.scored_holders))] * self.group.size()
        return Exchange(self.group, self.scored_holders, wanted, batch.tensor)(outputs)


def _laid_out_alike(batch: Batch, other: Batch) -> bool:
    """Tensors count by identity, since comparing their values would wait for the device."""
    ours, theirs = batch.documents, other.documents
    return batch.scored is other.scored and ours.lengths == theirs.lengths and ours.key_index is theirs.key_index


@dataclass
class SplitDocuments(Documents):
    """`lengths` count this rank's tokens of each document, and `key_lengths` the whole document's keys.

    That serves a layer which asks how long a token's row is. Attention goes by `zigzag`.
    """

    zigzag: Zigzag = field(kw_only=True)
    group: dist.ProcessGroup = field(kw_only=True)
