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
from torch import Tensor

if TYPE_CHECKING:
    from loratrain.plugins import Run
    from loratrain.prepare.dataset import Rows
    from loratrain.prepare.examples import Example
    from loratrain.prepare.stream import Offer, Position, Stream

MIN_SHARED_TOKENS = 8  # a shorter prefix saves less than its bookkeeping costs
EVALUATION_ROWS = 256  # planned at a time


@dataclass
class Documents:
    """Who attends to whom. A document's tokens are the last of its keys; any before are its context."""

    lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor | None  # [sum(key_lengths)] the token that each key is; None if no document has context
    bounds: Tensor  # [documents + 1] running sums of the lengths, as flash attention takes them
    key_bounds: Tensor
    # If all the others see the first document, as [P], [P a], [P b]: the same without it, as [P], [a], [b].
    apart: Documents | None = None

    @classmethod
    def of(cls, lengths: list[int], key_lengths: list[int], key_index: Tensor | None = None) -> Documents:
        bounds = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
        key_bounds = torch.from_numpy(np.cumsum([0, *key_lengths], dtype=np.int32))
        return cls(lengths, key_lengths, key_index, bounds, key_bounds)

    @classmethod
    def seeing(cls, lengths: list[int], keys: list[np.ndarray]) -> Documents:
        """From the tokens that each document's keys are."""
        key_lengths = list(map(len, keys))
        if key_lengths == lengths:
            return cls.of(lengths, key_lengths)
        documents = cls.of(lengths, key_lengths, _joined(keys))
        if all(own[0] == 0 for own in keys):
            documents.apart = cls.seeing(lengths, [keys[0], *(own[lengths[0] :] for own in keys[1:])])
        return documents

    @classmethod
    def after_opening(cls, opening: int, lengths: list[int]) -> Documents:
        """An opening of so many tokens, and documents that each see it."""
        shared, ends = np.arange(opening), opening + np.cumsum(lengths)
        keys = [np.concatenate([shared, np.arange(end - n, end)]) for n, end in zip(lengths, ends, strict=True)]
        return cls.seeing([opening, *lengths], [shared, *keys])

    def mostly_context(self) -> bool:
        """Whether a copy of its context for each document would come to more than the batch's own tokens."""
        return sum(self.key_lengths) > 2 * sum(self.lengths)

    def to(self, device: torch.device) -> Documents:
        moved: Documents = _moved(self, device)
        return moved

    def split(self, q: Tensor, k: Tensor, v: Tensor, dim: int) -> list[tuple[Tensor, ...]]:
        return [q.split(self.lengths, dim), k.split(self.key_lengths, dim), v.split(self.key_lengths, dim)]


@dataclass
class Batch:
    """Rows laid end to end, with no padding."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T] within the token's own row
    documents: Documents
    scored: Tensor  # [S] the indices, among T, whose next token is trained
    targets: Tensor  # [S] those next tokens
    owners: Tensor  # [S] the sequence that each belongs to; an example is one, a pair two
    examples: Sequence[Example] = ()
    weight: float = 1.0  # 0 for a filler
    temperature: float = 1.0  # of the log-probabilities

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        """A task's own numbers, on the batch's device."""
        host = torch.as_tensor(values, dtype=dtype)
        return (host.pin_memory() if self.tokens.is_cuda else host).to(self.tokens.device, non_blocking=True)

    def totals(self, values: Tensor) -> Tensor:
        """[S] summed by sequence, in fp64: a long response's sum would lose the small differences."""
        count = sum(1 + len(example.starts) for example in self.examples)
        return values.new_zeros(count, dtype=torch.float64).index_add(0, self.owners, values.double())

    def to(self, device: torch.device) -> Batch:
        moved: Batch = _moved(self, device)
        return moved


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Batch | Documents):
        return dataclasses.replace(value, **{name: _moved(item, device) for name, item in vars(value).items()})
    if isinstance(value, Tensor) and device.type == "cuda":
        with torch.cuda.device(device):  # the prefetch thread would otherwise pin through card 0
            return value.pin_memory().to(device, non_blocking=True)
    return value.to(device) if isinstance(value, Tensor) else value


def _joined(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64))


@dataclass
class Step:
    examples: list[Example]  # of all ranks
    passes: list[Batch]  # of this rank; every rank has equally many
    position: Position | None = None  # of a stream, after this step
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # that the task found while making it
    seconds: float = 0.0  # that the task took for that


def shared_prefix(sequences: Sequence[Example], least: int = MIN_SHARED_TOKENS) -> int:
    """How many tokens open all of these sequences, short of the first scored position."""
    length = min(int(sequence.scored()[0]) for sequence in sequences)
    if len(sequences) < 2 or length < least:
        return 0
    openings = np.stack([sequence.tokens[:length] for sequence in sequences])
    length = int(np.logical_and.accumulate((openings == openings[0]).all(axis=0)).sum())
    return length if length >= least else 0


def sequences_of(examples: Sequence[Example]) -> list[Example]:
    return [sequence for example in examples for sequence in example.sequences()]


def pack(examples: Sequence[Example], share_prefix: bool = False, weight: float = 1.0) -> Batch:
    """What opens all rows, and then what opens an example's sequences, is a document, and the others' context."""
    tokens: list[np.ndarray] = []
    positions, keys = [], []
    scored, targets = [], []
    filled = 0

    def add(sequence: Example, context: np.ndarray, end: int) -> np.ndarray:
        """Lays down the tokens from the end of their context to `end`. Returns the places of all up to there."""
        nonlocal filled
        if end <= len(context):
            return context
        tokens.append(sequence.tokens[len(context) : end])
        positions.append(np.arange(len(context), end))
        keys.append(np.concatenate([context, filled + np.arange(end - len(context))]))
        filled += end - len(context)
        return keys[-1]

    opening = add(examples[0], np.arange(0), shared_prefix(sequences_of(examples)) if share_prefix else 0)
    for example in examples:
        sequences = example.sequences()
        prompt = add(example, opening, shared_prefix(sequences, 1) if share_prefix else 0)
        for sequence in sequences:
            read = sequence.scored()  # nothing after the last of these is needed
            scored.append(add(sequence, prompt, read[-1] + 1)[read])
            targets.append(sequence.tokens.take(read + 1, mode="clip"))

    documents = Documents.seeing(list(map(len, tokens)), keys)
    owners = _joined([np.full(len(part), number) for number, part in enumerate(scored)])
    return Batch(
        _joined(tokens), _joined(positions), documents, _joined(scored), _joined(targets), owners, examples, weight
    )


def deal(sizes: Sequence[int], costs: Sequence[float], room: int, world_size: int) -> list[list[list[int]]]:
    """Row numbers by [rank][pass]: few passes of at most `room` tokens, and of like cost at a time.

    A row longer than `room` goes alone. A pass is empty where there are too few rows to go round.
    """
    sizes = [min(size, room) for size in sizes]
    passes = math.ceil(sum(sizes) / (room * world_size))
    while True:
        groups: list[list[int]] = [[] for _ in range(passes * world_size)]
        filled, spent = np.zeros(len(groups)), np.zeros(len(groups))
        for row in np.argsort(costs, kind="stable")[::-1].tolist():  # dearest first, into the cheapest with room
            group = int(np.where(filled + sizes[row] <= room, spent, np.inf).argmin())
            groups[group].append(row)
            filled[group] += sizes[row]
            spent[group] += costs[row]
        if filled.max() <= room:
            break
        passes += 1 + passes // 16
    ranked = [sorted(groups[group]) for group in np.argsort(-spent, kind="stable")]
    rounds = [ranked[start : start + world_size] for start in range(0, len(ranked), world_size)]
    # Back and forth, so that no rank always gets the dearest pass of a round.
    return [
        [groups[rank if turn % 2 == 0 else -1 - rank] for turn, groups in enumerate(rounds)]
        for rank in range(world_size)
    ]


@dataclass
class Loader:
    rank: int
    world_size: int
    device: torch.device
    micro_tokens: int
    share_prefix: bool
    cost: Callable[[int, int], float]  # of a row, from its tokens and its scored positions
    padded: bool = False  # the network pads each row to the longest, so that is what a row takes of a pass

    @classmethod
    def of(cls, run: Run, max_length: int) -> Loader:
        shape = run.architecture
        shares = run.config.shares_prefix and shape.can_share_prefix(max_length)
        return cls(
            run.rank, run.world_size, run.device, run.micro_tokens, shares, shape.flops, shape.family == "transformers"
        )

    def step(self, examples: list[Example]) -> Step:
        prefix = shared_prefix(sequences_of(examples)) if self.share_prefix else 0
        sizes, costs = [], []
        for sequences in (example.sequences() for example in examples):
            prompt = max(prefix, shared_prefix(sequences, 1)) if self.share_prefix else 0
            scored = [sequence.scored() for sequence in sequences]
            sizes.append(prompt - prefix + sum(int(read[-1]) + 1 - prompt for read in scored))
            costs.append(self.cost(sizes[-1], sum(map(len, scored))))
        if self.padded:
            longest = max(int(sequence.scored()[-1]) + 1 for sequence in sequences_of(examples))
            sizes = [longest * (1 + len(example.starts)) for example in examples]
        plan = deal(sizes, costs, max(1, self.micro_tokens - prefix), self.world_size)[self.rank]
        # Sharded weights are gathered in every pass, so a rank with no rows runs one at weight 0.
        filler = [examples[int(np.argmin(costs))]]
        passes = [
            pack([examples[row] for row in rows] or filler, self.share_prefix, float(bool(rows))) for rows in plan
        ]
        return Step(examples, [batch.to(self.device) for batch in passes])

    def remaining(self, run: Run, position: Position | None) -> Iterator[Step]:
        """The batches that are yet to be drawn. A task that makes several steps of each keeps the one it is at."""
        config, uses = run.config, run.config.objective.steps_per_batch
        steps = range(math.ceil(run.step / uses), math.ceil(run.total_steps / uses))
        if run.dataset.stream:
            return self.streamed(run.dataset.stream, config.batch_size, position, steps, run.part)
        return self.training(run.dataset.train, config.batch_size, config.data_seed, steps, run.part)

    def training(
        self, rows: Rows, batch_size: int, seed: int | None, steps: range, part: tuple[int, int] = (0, 1)
    ) -> Iterator[Step]:
        """Steps count from 0; with no seed, rows come in file order. An epoch's last step may be short."""
        size = batch_size * part[1]
        per_epoch = steps_per_epoch(len(rows), size)
        order = np.arange(len(rows))
        for step in steps:
            epoch, place = divmod(step, per_epoch)
            if seed is not None and (place == 0 or step == steps.start):
                order = np.random.default_rng([seed, epoch + 1]).permutation(len(rows))
            yield self.step([rows[row] for row in own_part(order[place * size : (place + 1) * size], part)])

    def streamed(
        self, stream: Stream, batch_size: int, position: Position | None, steps: range, part: tuple[int, int] = (0, 1)
    ) -> Iterator[Step]:
        """Each rank brings its own rows; pooled, they are dealt by cost like any others."""
        group = dist.new_group(backend="gloo")  # of its own, since the prefetch thread uses it

        def gather(offer: Offer) -> list[Offer]:
            offers = [offer] * self.world_size
            dist.all_gather_object(offers, offer, group)
            return offers

        batches = stream.batches(batch_size * part[1], self.rank, self.world_size, gather, position)
        wanted = itertools.islice(batches, len(steps))
        return (dataclasses.replace(self.step(own_part(examples, part)), position=after) for examples, after in wanted)

    def evaluation(self, rows: Rows) -> Iterator[Step]:
        return self.training(rows, EVALUATION_ROWS, None, range(steps_per_epoch(len(rows), EVALUATION_ROWS)))


def own_part(rows: Any, part: tuple[int, int]) -> Any:
    """Of a step that several jobs share. Where there are too few rows to go round, one is used again."""
    return rows[part[0] % len(rows) :: part[1]]


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return math.ceil(rows / batch_size)


NOT_YET = Step([], [])


def prefetched(steps: Iterator[Step]) -> Iterator[Step]:
    """Packs the next step, and starts its copy to the device, while this one trains.

    While any rank waits for a stream, all get NOT_YET each second, so that they can still save and stop.
    """
    outcome: list[Step | BaseException | None] = []

    def fetch() -> None:
        try:
            outcome.append(next(steps, None))
        except BaseException as error:
            outcome.append(error)

    def start() -> threading.Thread:
        worker = threading.Thread(target=fetch, daemon=True)
        worker.start()
        return worker

    worker = start()
    try:
        while True:
            worker.join(1)
            ready = torch.tensor(len(outcome))
            dist.all_reduce(ready, dist.ReduceOp.MIN)
            step = outcome.pop() if ready else NOT_YET
            if isinstance(step, BaseException):
                raise step
            if step is None:
                return
            worker = start() if ready else worker
            yield step
    finally:
        worker.join(5)
