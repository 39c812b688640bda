"""From mapped token shards to packed batches: the order of rows, each rank's part, and packing.

A step's rows depend on the seed and the step alone. Every rank makes the same plan from them and
packs only its own part, so ranks exchange no data and any step can be found again by number.
Only a stream is different: see prepare/stream.py.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from loratrain.batch import MIN_SHARED_TOKENS as MIN_SHARED_TOKENS
from loratrain.batch import Batch as Batch
from loratrain.batch import Documents as Documents
from loratrain.batch import concatenate

if TYPE_CHECKING:
    from loratrain.prepare.dataset import Rows
    from loratrain.prepare.examples import Example
    from loratrain.prepare.mixed_stream import MixedStream
    from loratrain.prepare.stream import Offer, Position, Stream

EVALUATION_ROWS = 256  # planned at a time


@dataclass
class Step:
    """The rows of one optimizer step."""

    examples: list[Example]  # of all ranks
    passes: list[Batch]  # of this rank; every rank has equally many
    position: Position | None = None  # of a stream, after this step
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # that the task found while making it
    seconds: float = 0.0  # that the task took for that


NOT_YET = Step([], [])  # in place of a step that is still being made, so that the loop can save or stop meanwhile


# --- The order of rows -----------------------------------------------------------------------------


@dataclass
class Loader:
    rank: int
    world_size: int
    device: torch.device
    micro_tokens: int  # the most in one pass, on one rank
    share_prefix: bool
    cost: Callable[[int, int], float]  # of a row, from its tokens and its scored positions
    padded: bool = False  # the network pads each row to the longest, so that is what a row takes of a pass
    # So many neighbouring ranks get the same passes, and `to_device` then also gives each its shard of one.
    context_parallel: int = dataclasses.field(default=1, kw_only=True)
    to_device: Callable[[Batch, torch.device], Batch] = dataclasses.field(default=Batch.to, kw_only=True)

    def training(
        self, rows: Rows, batch_size: int, seed: int | None, steps: range, part: tuple[int, int] = (0, 1)
    ) -> Iterator[Step]:
        """Steps count from 0; with no seed, rows come in file order. An epoch's last step may be short.

        `part` (i, n) makes this the i-th of n jobs, which draw n batches a step between them.
        """
        if rows.mixture:
            yield from self._mixed(rows, batch_size, seed, steps, part)
            return
        _, jobs = part
        rows_per_step = batch_size * jobs
        per_epoch = steps_per_epoch(len(rows), rows_per_step)
        order = np.arange(len(rows))
        for step in steps:
            epoch, step_in_epoch = divmod(step, per_epoch)
            if seed is not None and (step_in_epoch == 0 or step == steps.start):
                order = np.random.default_rng([seed, epoch + 1]).permutation(len(rows))
            start = step_in_epoch * rows_per_step
            chosen = own_part(order[start : start + rows_per_step], part)
            yield self.step([rows[row] for row in chosen])

    def _mixed(
        self, rows: Rows, batch_size: int, seed: int | None, steps: range, part: tuple[int, int]
    ) -> Iterator[Step]:
        """Under --data.weights, the draws go on from epoch to epoch, and no step is short."""
        _, jobs = part
        drawn = rows.drawn(seed, first=steps.start * batch_size * jobs)
        for _ in steps:
            chosen = own_stretch(list(itertools.islice(drawn, batch_size * jobs)), part)
            yield self.step([rows[row] for row in chosen])

    def evaluation(self, rows: Rows) -> Iterator[Step]:
        """Each row once, in file order."""
        for start in range(0, len(rows), EVALUATION_ROWS):
            yield self.step([rows[row] for row in range(len(rows))[start : start + EVALUATION_ROWS]])

    def streamed(
        self,
        stream: Stream | MixedStream,
        batch_size: int,
        position: Position | None,
        steps: range,
        part: tuple[int, int] = (0, 1),
    ) -> Iterator[Step]:
        """Each rank brings its own rows; pooled, they are dealt by cost like any others."""
        group = dist.new_group(backend="gloo")  # of its own, since the prefetch thread uses it

        def gather(offer: Offer) -> list[Offer]:
            offers = [offer] * self.world_size
            dist.all_gather_object(offers, offer, group)
            return offers

        def make_step(examples: list[Example], position_after: Position) -> Step:
            own = own_stretch(examples, part) if stream.mixture else own_part(examples, part)
            return dataclasses.replace(self.step(own), position=position_after)

        _, jobs = part
        batches = stream.batches(batch_size * jobs, self.rank, self.world_size, gather, position)
        return itertools.starmap(make_step, itertools.islice(batches, len(steps)))

    def step(self, examples: list[Example]) -> Step:
        """Deals the examples to the ranks, and packs this rank's."""
        prefix = shared_prefix(sequences_of(examples)) if self.share_prefix else 0
        sizes, costs = self._sizes_and_costs(examples, prefix)
        together = self.context_parallel
        room = max(1, together * self.micro_tokens - prefix)
        passes = []
        for rows in deal(sizes, costs, room, self.world_size // together)[self.rank // together]:
            if rows:
                batch = pack([examples[row] for row in rows], self.share_prefix)
            else:  # sharded weights are gathered in every pass, so this rank runs a row whose loss counts for nothing
                cheapest = examples[int(np.argmin(costs))]
                batch = pack([cheapest], self.share_prefix, weight=0.0)
            passes.append(self.to_device(batch, self.device))
        return Step(examples, passes)

    def _sizes_and_costs(self, examples: list[Example], prefix: int) -> tuple[list[int], list[float]]:
        """A size is what an example adds to a pass that has the prefix already, in tokens."""
        sizes = []
        costs = []
        for example in examples:
            sequences = example.sequences()
            prompt = max(prefix, shared_prefix(sequences, least=1)) if self.share_prefix else 0
            scored = [sequence.scored() for sequence in sequences]
            after_prompt = sum(int(positions[-1]) + 1 - prompt for positions in scored)
            sizes.append(prompt - prefix + after_prompt)
            costs.append(self.cost(sizes[-1], sum(map(len, scored))))
        if self.padded:
            longest = max(int(sequence.scored()[-1]) + 1 for sequence in sequences_of(examples))
            sizes = [longest * len(example.sequences()) for example in examples]
        return sizes, costs


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return math.ceil(rows / batch_size)


def own_part(rows: Any, part: tuple[int, int]) -> Any:
    """Of a step that several jobs share. Where there are too few rows to go round, one is used again."""
    job, jobs = part
    return rows[job % len(rows) :: jobs]


def own_stretch(rows: Any, part: tuple[int, int]) -> Any:
    """The same for a mixture, of which every n-th row might be of one source."""
    job, jobs = part
    size = len(rows) // jobs
    return rows[job * size : (job + 1) * size]


# --- Each rank's part ------------------------------------------------------------------------------


def deal(sizes: Sequence[int], costs: Sequence[float], room: int, world_size: int) -> list[list[list[int]]]:
    """Row numbers by [rank][pass]: few passes of at most `room` tokens, and of like cost at a time.

    A row longer than `room` goes alone. A pass is empty where there are too few rows to go round.
    """
    sizes = [min(size, room) for size in sizes]
    passes = math.ceil(sum(sizes) / (room * world_size))
    while (bins := _fill_bins(sizes, costs, room, passes * world_size)) is None:
        passes += 1 + passes // 16

    by_rank: list[list[list[int]]] = [[] for _ in range(world_size)]
    for number, rows in enumerate(bins):
        turn, rank = divmod(number, world_size)
        if turn % 2:  # back and forth, so that no rank always gets the costliest pass of a turn
            rank = world_size - 1 - rank
        by_rank[rank].append(rows)
    return by_rank


def _fill_bins(sizes: Sequence[int], costs: Sequence[float], room: int, count: int) -> list[list[int]] | None:
    """The rows in `count` bins of like cost, the costliest first. None if they don't fit."""
    bins: list[list[int]] = [[] for _ in range(count)]
    bin_sizes = np.zeros(count)
    bin_costs = np.zeros(count)
    for row in np.argsort(costs, kind="stable")[::-1].tolist():  # the costliest first, into the cheapest with room
        has_room = bin_sizes + sizes[row] <= room
        if not has_room.any():
            return None
        chosen = int(np.where(has_room, bin_costs, np.inf).argmin())
        bins[chosen].append(row)
        bin_sizes[chosen] += sizes[row]
        bin_costs[chosen] += costs[row]
    return [sorted(bins[number]) for number in np.argsort(-bin_costs, kind="stable")]


# --- Packing ---------------------------------------------------------------------------------------


def pack(examples: Sequence[Example], share_prefix: bool = False, weight: float = 1.0) -> Batch:
    """Lays the examples end to end.

    With `share_prefix`, what opens all of them is laid down once, and so is the prompt that opens an example's own
    sequences, as in a pair. Each of those is a document, and the context of the documents that follow it.
    """
    tape = _Tape()
    scored = []
    targets = []
    prefix_length = shared_prefix(sequences_of(examples)) if share_prefix else 0
    prefix = tape.extend(np.arange(0), examples[0].tokens[:prefix_length])
    for example in examples:
        sequences = example.sequences()
        prompt_length = shared_prefix(sequences, least=1) if share_prefix else 0
        prompt = tape.extend(prefix, example.tokens[:prompt_length])
        for sequence in sequences:
            positions = sequence.scored()
            indices = tape.extend(prompt, sequence.tokens[: positions[-1] + 1])  # nothing later is needed
            scored.append(indices[positions])
            targets.append(sequence.tokens.take(positions + 1, mode="clip"))  # a classifier scores its last token

    return Batch(
        tokens=concatenate(tape.tokens),
        positions=concatenate(tape.positions),
        documents=Documents.seeing([len(document) for document in tape.tokens], tape.keys),
        scored=concatenate(scored),
        targets=concatenate(targets),
        owners=concatenate([np.full(len(own), number) for number, own in enumerate(scored)]),
        examples=examples,
        weight=weight,
    )


class _Tape:
    """The documents of a batch so far. Each list has an entry for each document."""

    def __init__(self) -> None:
        self.tokens: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []
        self.keys: list[np.ndarray] = []
        self.length = 0

    def extend(self, context: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Lays down a row, whose first tokens already lie at the indices `context`. Returns the indices of all."""
        new = tokens[len(context) :]
        if not len(new):
            return context
        self.tokens.append(new)
        self.positions.append(np.arange(len(context), len(tokens)))
        self.keys.append(np.concatenate([context, self.length + np.arange(len(new))]))
        self.length += len(new)
        return self.keys[-1]


def shared_prefix(sequences: Sequence[Example], least: int = MIN_SHARED_TOKENS) -> int:
    """How many tokens open all of these sequences, short of the first scored position. 0 if fewer than `least`."""
    longest = min(int(sequence.scored()[0]) for sequence in sequences)
    if len(sequences) < 2 or longest < least:
        return 0
    openings = np.stack([sequence.tokens[:longest] for sequence in sequences])
    differs = (openings != openings[0]).any(axis=0)  # [longest]
    length = int(differs.argmax()) if differs.any() else longest
    return length if length >= least else 0


def sequences_of(examples: Sequence[Example]) -> list[Example]:
    return [sequence for example in examples for sequence in example.sequences()]


# --- Prefetching -----------------------------------------------------------------------------------


def prefetched(steps: Iterator[Step]) -> Iterator[Step]:
    """Packs the next step, and starts its copy to the device, while this one trains.

    While any rank waits for a stream, all get NOT_YET each second.
    """
    fetch = _Fetch(steps)
    try:
        while True:
            fetch.join(timeout=1)
            all_are_done = torch.tensor(int(not fetch.is_alive()))
            dist.all_reduce(all_are_done, dist.ReduceOp.MIN)
            if not all_are_done:
                yield NOT_YET
                continue
            if fetch.error:
                raise fetch.error
            step = fetch.step
            if step is None:
                return
            fetch = _Fetch(steps)
            yield step
    finally:
        fetch.join(timeout=5)


class _Fetch(threading.Thread):
    """Takes the next step. A daemon, unlike an executor's threads: a stream that hangs can't hold up the exit."""

    def __init__(self, steps: Iterator[Step]) -> None:
        super().__init__(daemon=True)
        self.steps = steps
        self.step: Step | None = None
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self.step = next(self.steps, None)
        except BaseException as error:
            self.error = error
