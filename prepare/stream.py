"""--data.stream: examples straight from the files, with nothing kept on disk.

The corpus is cut into parts, which are dealt to the ranks. Each rank reads and tokenises its own, a window
ahead, and brings its share of each step's examples. The position says how far each part has been used,
whichever rank read it, so it holds for any number of ranks.
"""

import contextlib
import dataclasses
import itertools
import math
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loratrain import InputError
from loratrain.prepare.cache import Prepared, nothing_left
from loratrain.prepare.examples import Example
from loratrain.prepare.readers import File
from loratrain.prepare.shards import Shards, blocks, partial_block
from loratrain.prepare.windows import Converter, Tally, windows

PART_BYTES = 2**28  # a resume reads a part again from its start
Cursor = dict[str, Any] | None  # a window's first row, its examples used, and tokens carried into it; None: finished
Position = dict[str, Any]  # JSON: the epoch, the parts of a file, each begun part's cursor, the tally


@dataclass
class Offer:
    """What one rank brings to a step."""

    examples: list[Example] = field(default_factory=list)
    cursors: dict[str, Cursor] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    error: str | None = None

    def add(self, other: "Offer") -> None:
        self.examples += other.examples
        self.cursors |= other.cursors
        if other.tally.rows_read:
            self.tally += other.tally


class Stream:
    mixture = None  # a MixedStream has one

    def __init__(self, files: list[File], converter: Converter, seed: int | None) -> None:
        self.files = files
        self.converter = converter
        self.seed = seed
        self.held_out = np.empty(0, np.uint64)  # digests of the validation and test rows
        self.divisible_bytes = 0  # the first file's size, if it can be entered in the middle
        self.first_window = Shards([])

    def head(self, converter: Converter) -> Prepared:
        """The first window, from which the run is planned and its validation share is taken."""
        tally = Tally()
        for file in self.files:
            reader = converter.read(file)
            for window in windows(reader, file):
                batch, counted = converter(window)
                tally += counted
                if len(batch):
                    self.divisible_bytes = reader.size if reader.divisible else 0
                    shards = self.first_window = Shards([batch])
                    remarks = [f"{file.name} {remark}." for remark in reader.remarks]
                    return Prepared(shards, shards.content(), tally, remarks)
        raise nothing_left(self.files[0], tally)

    def check_length(self, world_size: int) -> None:
        """Refuses text of which no part fills a block. It reads on only where the first window leaves that open."""
        task = self.converter.task
        if not task.joins_rows or task.keeps_rest:
            return
        full, _ = self._examples(self.first_window, carried=[])
        if len(full) >= world_size:  # a short file is cut into at most so many parts
            return
        all_windows = self._own_windows(self._start(0, world_size, {}), rank=0, world_size=1)
        if not any(offer.examples for window in all_windows for offer in window):
            raise self._too_short()

    def _too_short(self) -> InputError:
        task = self.converter.task
        or_keep = ", or add --pretrain.keep-rest" if task.joins_rows and not task.keeps_rest else ""
        return InputError(
            f"{self.files[0]} is too short to stream: it fills no step. Leave out --data.stream{or_keep}."
        )

    def batches(
        self, size: int, rank: int, world_size: int, gather: Callable[[Offer], list[Offer]], position: Position | None
    ) -> Generator[tuple[list[Example], Position]]:
        """Each step's examples, the same on all ranks, with the position after them. An epoch's last may be short."""
        return self.batches_of(lambda: size, rank, world_size, gather, position)

    def batches_of(
        self,
        size: Callable[[], int],
        rank: int,
        world_size: int,
        gather: Callable[[Offer], list[Offer]],
        position: Position | None,
    ) -> Generator[tuple[list[Example], Position]]:
        """`size` is asked before each batch."""
        position = position or self._start(0, world_size, dataclasses.asdict(Tally()))
        while True:
            with contextlib.closing(_prefetched(self._own_windows(position, rank, world_size))) as own:
                supply = itertools.chain.from_iterable(own)
                while True:
                    step = self._collect(supply, size(), rank, world_size, gather, position["steps"])
                    tally = dataclasses.asdict(Tally(**position["tally"]) + step.tally)
                    if not step.examples:
                        break
                    cursors = position["cursors"] | step.cursors
                    position = position | {"cursors": cursors, "tally": tally, "steps": position["steps"] + 1}
                    yield step.examples, position
            if not position["steps"]:
                raise self._too_short()
            position = self._start(position["epoch"] + 1, world_size, tally)

    def _start(self, epoch: int, world_size: int, tally: dict[str, Any]) -> Position:
        parts = 1
        if self.divisible_bytes:
            multiple = world_size // math.gcd(world_size, len(self.files))  # so that all ranks get equally many parts
            parts = multiple * math.ceil(self.divisible_bytes / multiple / PART_BYTES)
        return {"epoch": epoch, "steps": 0, "parts_of_a_file": parts, "cursors": {}, "tally": tally}

    def _collect(
        self,
        supply: Iterator[Offer],
        size: int,
        rank: int,
        world_size: int,
        gather: Callable[[Offer], list[Offer]],
        steps_done: int,
    ) -> Offer:
        """All ranks bring equally many examples. Where one has run out, the others make up for it."""
        step = Offer()
        suppliers = list(range(world_size))
        while suppliers and len(step.examples) != size:
            quotas = _quotas(size - len(step.examples), suppliers, steps_done)
            offers = gather(_take(supply, quotas.get(rank, 0)))
            for offer in offers:
                if offer.error:  # on all ranks at once, so that they can still save
                    raise InputError(offer.error)
                step.add(offer)
            suppliers = [other for other in suppliers if len(offers[other].examples) == quotas[other]]
        return step

    def _own_windows(self, position: Position, rank: int, world_size: int) -> Iterator[list[Offer]]:
        """An offer for each example, with the cursor that holds once it is used."""
        epoch = position["epoch"]
        parts_of_a_file = position["parts_of_a_file"]
        for part in self._order(len(self.files) * parts_of_a_file, epoch)[rank::world_size]:
            cursor = position["cursors"].get(str(part), {"row": 0, "used": 0, "carried": []})
            if cursor is not None:
                yield from self._windows_of_part(part, parts_of_a_file, cursor, epoch)

    def _windows_of_part(
        self, part: int, parts_of_a_file: int, cursor: dict[str, Any], epoch: int
    ) -> Iterator[list[Offer]]:
        file = self.files[part // parts_of_a_file]
        reader = self.converter.read(file, (part % parts_of_a_file, parts_of_a_file))
        for window in windows(itertools.islice(reader, cursor["row"], None), file):
            batch, tally = self.converter(window)
            examples, carried = self._examples(Shards([batch]), cursor["carried"])
            offers = []
            for used, row in enumerate(self._order(len(examples), epoch, part, cursor["row"]), start=1):
                offers.append(Offer([examples[row]], {str(part): cursor | {"used": used}}))
            if cursor["used"]:  # resumed inside this window, whose rows are counted already
                yield offers[cursor["used"] :]
            else:
                yield [Offer(tally=tally), *offers]
            cursor = {"row": cursor["row"] + len(window.entries), "used": 0, "carried": carried}
            yield [Offer(cursors={str(part): cursor})]
        rest = partial_block(np.array(cursor["carried"], np.int32)) if self.converter.task.keeps_rest else []
        yield [Offer(rest, {str(part): None})]

    def _examples(self, shards: Shards, carried: list[int]) -> tuple[list[Example], list[int]]:
        """Those of a window that are not held out, and the tokens that are left over for the next one's first block."""
        rows = np.flatnonzero(~np.isin(shards.digests(), self.held_out))
        examples = [shards[row] for row in rows.tolist()]
        if not self.converter.task.joins_rows:
            return examples, carried
        tokens = np.concatenate([np.array(carried, np.int32), *(example.tokens for example in examples)])
        full, left = blocks(tokens, self.converter.encoder.max_length)
        return full, left.tolist()

    def _order(self, count: int, *place: int) -> list[int]:
        """Shuffled, in a way that depends on the seed and on `place` alone."""
        if self.seed is None:
            return list(range(count))
        return [int(number) for number in np.random.default_rng([self.seed, *place]).permutation(count)]


def _quotas(count: int, ranks: list[int], steps_done: int) -> dict[int, int]:
    """Equal shares of `count`. The ranks take turns at bringing the remainder."""
    return {rank: (count + (place + steps_done) % len(ranks)) // len(ranks) for place, rank in enumerate(ranks)}


def _take(supply: Iterator[Offer], count: int) -> Offer:
    """So many examples, or all that are left."""
    taken = Offer()
    try:
        while len(taken.examples) < count:
            offer = next(supply, None)
            if offer is None:
                break
            taken.add(offer)
    except InputError as error:
        taken.error = str(error)
    return taken


def _prefetched(items: Iterator[list[Offer]]) -> Generator[list[Offer]]:
    """Makes the next windows in a thread while this one is used."""
    ready: queue.Queue[Any] = queue.Queue(2)
    closed = threading.Event()

    def work() -> None:
        try:
            for item in itertools.chain(items, [None]):
                ready.put(item)
                if closed.is_set():
                    return
        except BaseException as error:
            ready.put(error)

    worker = threading.Thread(target=work, daemon=True)  # a stalled download must not hold up the exit
    worker.start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
        worker.join(5)
