"""Turns rows into examples a window at a time, on all cores."""

import itertools
import multiprocessing
import os
import signal
import threading
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from loratrain import InputError, RunError, cores
from loratrain.prepare.encoding import MAX_ROW_CHARACTERS, too_large
from loratrain.prepare.examples import Dropped, Encoder, Example
from loratrain.prepare.functions import UserFunction, names_a_function
from loratrain.prepare.layouts import Columns, known_columns
from loratrain.prepare.readers import File, Reader
from loratrain.prepare.shards import Batch, digest, to_batch
from loratrain.prepare.values import Entry, Row, problem_with, to_row
from loratrain.redaction import hidden

WINDOW_ROWS = 1000
WINDOW_CHARACTERS = 2**21
WORTH_WORKERS = 2**19  # characters
MAX_NOTES = 40  # kinds that are counted apart
MAX_BAD_ROWS = 5  # that the report quotes
BAD_ROW = "dropped: a bad row"
SHARED = "shared with the validation or test data"


class RowTask(Protocol):
    """What preparing needs of a task; `plugins.Task` says what each means. Its repr is part of the cache's key."""

    joins_rows: ClassVar[bool]
    needs_targets: ClassVar[bool]

    @property
    def keeps_rest(self) -> bool: ...

    def inputs_key(self, encoder: Encoder) -> str: ...

    def example(self, row: Row, encoder: Encoder) -> Example: ...


@dataclass
class Window:
    """Consecutive rows of one file: what a worker gets at a time."""

    file: str
    entries: list[Entry]
    characters: int


@dataclass
class Tally:
    """What became of the rows."""

    rows_read: int = 0
    rows_kept: int = 0
    notes: dict[str, int] = field(default_factory=dict)  # rows, by what happened to them
    bad_rows: list[str] = field(default_factory=list)  # the first few that were skipped

    def __add__(self, other: "Tally") -> "Tally":
        notes = Counter(self.notes)
        for note, count in other.notes.items():
            if len(notes) >= MAX_NOTES and note.startswith("read from") and note not in notes:
                note = "read from other columns"
            notes[note] += count
        bad_rows = (self.bad_rows + other.bad_rows)[:MAX_BAD_ROWS]
        return Tally(self.rows_read + other.rows_read, self.rows_kept + other.rows_kept, dict(notes), bad_rows)


def windows(entries: Iterable[Entry], file: File) -> Iterator[Window]:
    waiting: list[Entry] = []
    characters = 0
    for place, raw in entries:
        size = len(str(raw))
        if size > MAX_ROW_CHARACTERS:
            raise too_large(f"{file}, {place}")
        waiting.append((place, raw))
        characters += size
        if len(waiting) == WINDOW_ROWS or characters >= WINDOW_CHARACTERS:
            yield Window(str(file), waiting, characters)
            waiting = []
            characters = 0
    if waiting:
        yield Window(str(file), waiting, characters)


class Converter:
    """Filters a window's rows and has the task make examples of them."""

    def __init__(self, encoder: Encoder, task: RowTask, stratify: str | None = None, joined: bool = True) -> None:
        data = encoder.data
        self.encoder = encoder
        self.task = task
        self.task_inputs = task.inputs_key(encoder)
        self.stratify = stratify
        self.data = data
        self.joined = joined and task.joins_rows  # a text file is then one document
        self.held_out: set[int] = set()  # digests of rows to leave out, where blocks would hide them
        self.in_other_sources: set[int] = set()  # likewise: of rows that another source of the mixture keeps
        self.known_columns = known_columns(data)
        self.keep = UserFunction(data.filter, "keep", "--data.filter") if data.filter else None
        self.stratum: UserFunction | None = None
        if stratify and names_a_function(stratify):
            self.stratum = UserFunction(stratify, "stratum", "--split.stratify")
        self.reader = UserFunction(data.reader, "read", "--data.reader") if data.reader else None

    def read(self, file: File, part: tuple[int, int] = (0, 1)) -> Reader:
        return Reader(file, self.data, self.reader, self.known_columns, self.joined, part)

    def __call__(self, window: Window) -> tuple[Batch, Tally]:
        notes: Counter[str] = Counter()
        self.encoder.notes = notes
        examples = []
        strata = []
        bad_rows = []
        for place, raw in window.entries:
            try:
                example, stratum = self._example_and_stratum(to_row(raw))
            except Dropped as reason:
                notes[f"dropped: {reason}"] += 1
            except (InputError, UnicodeError) as error:
                problem = f"{window.file}, {place}: {problem_with(raw, error)}"
                if not self.data.skip_bad_rows:
                    raise InputError(f"{problem} To leave such rows out, add --data.skip-bad-rows.") from None
                notes[BAD_ROW] += 1
                bad_rows.append(hidden(problem))
            else:
                examples.append(example)
                strata.append(stratum)
        tally = Tally(len(window.entries), len(examples), dict(notes), bad_rows[:MAX_BAD_ROWS])
        return to_batch(examples, strata), tally

    def _example_and_stratum(self, row: Row) -> tuple[Example, str]:
        if self.keep and not self.keep(row):
            raise Dropped("by --data.filter")
        stratum = self.stratum_of(row)
        example = self.task.example(row, self.encoder)
        is_useful = example.trained[1:].any() if self.task.needs_targets else len(example.tokens) > 0
        if not is_useful:
            raise Dropped("no token to train on")
        if self.held_out and digest(example.tokens) in self.held_out:
            raise Dropped(SHARED)
        if self.in_other_sources and digest(example.tokens) in self.in_other_sources:
            raise Dropped("also in a smaller source, which keeps them")
        return example, stratum

    def stratum_of(self, row: Row) -> str:
        if self.stratum:
            return str(self.stratum(row))
        if not self.stratify:
            return ""
        columns = Columns(row, self.data)
        return columns.number_or_text(columns.require(self.stratify, "--split.stratify"))


def convert_all(converter: Converter, all_windows: Iterable[Window]) -> Iterator[tuple[Batch, Tally]]:
    """In order, with a bounded number in flight. A small file is not worth starting processes for."""
    remaining = iter(all_windows)
    characters = 0
    for window in remaining:
        characters += window.characters
        if characters > WORTH_WORKERS and cores() > 1:
            yield from _in_workers(converter, itertools.chain([window], remaining))
            return
        yield converter(window)


def _in_workers(converter: Converter, remaining: Iterator[Window]) -> Iterator[tuple[Batch, Tally]]:
    # Forked, the workers have the tokenizer and the user's functions without loading anything.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(cores(), context, initializer=_become_worker, initargs=(converter,))
    running: deque[Future[tuple[Batch, Tally]]] = deque()
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    try:
        for window in remaining:
            running.append(pool.submit(_convert, window))
            if len(running) > 2 * cores():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenExecutor:
        raise RunError("A process that was preparing the data was killed, as a rule for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


_converter: Converter  # set in each worker


def _become_worker(converter: Converter) -> None:
    global _converter
    _converter = converter
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:  # an orphan would hold the cache's lock for ever
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _convert(window: Window) -> tuple[Batch, Tally]:
    return _converter(window)
