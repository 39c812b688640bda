"""Tokenises a set of files once, into a cache folder that is named after all that shapes the tokens."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import tokenizers
from tqdm import tqdm

from loratrain import InputError
from loratrain.prepare import objects, storage
from loratrain.prepare.examples import Example
from loratrain.prepare.shards import (
    Arrays,
    Batch,
    DamagedRow,
    Shards,
    blocks,
    digest,
    partial_block,
    to_batch,
    write_shards,
)
from loratrain.prepare.windows import Converter, Tally, Window, convert_all, windows
from loratrain.redaction import hidden

FORMAT_VERSION = 1
ROW_DIGESTS = "rows.u64"
MAX_REMARKS = 10
MUCH_LEFT_OUT = 0.01  # the share of a corpus from which the report names the remedy
KEEP_REST = "--pretrain.keep-rest uses those tokens too."
# These say which files are read or how their rows are used, and leave a file's tokens as they are.
NOT_IN_THE_KEY = {"path", "val_path", "test_path", "max_samples", "shuffle", "seed", "stream", "cache_dir", "tokenizer"}
NOT_IN_THE_KEY |= {"subset", "revision", "split", "val_split", "test_split", "catalogue", "fetch_command", "max_length"}
NOT_IN_THE_KEY |= {"weights"}


@dataclass
class Prepared:
    shards: Shards
    content: str  # a digest of the examples
    tally: Tally
    remarks: list[str]
    folder: Path | None = None
    remake: Callable[[], Shards] | None = None

    def example(self, number: int) -> Example:
        """Damage can come after start-up, or from the disk itself, which changes no file's times."""
        try:
            return self.shards[number]
        except DamagedRow:
            if not self.remake:
                raise
            self.shards = self.remake()
            return self.shards[number]

    def row_digests(self) -> np.ndarray:
        """Of the rows, also where they were joined into blocks."""
        if self.folder and (self.folder / ROW_DIGESTS).exists():
            return np.fromfile(self.folder / ROW_DIGESTS, np.uint64)
        return self.shards.digests()


def cached_shards(files: list[Path], converter: Converter) -> Prepared:
    root = storage.cache_root(converter.data)
    checksums = [storage.sha256(file, root) for file in files]
    folder = root / _key(files, checksums, converter)

    def fill(partial: Path) -> None:
        _write(partial, files, converter)
        if checksums != [storage.sha256(file, root) for file in files]:
            raise InputError(f"{files[0]} or a file beside it changed while it was being read. Run the command again.")

    def remake() -> Shards:
        again = _open_or_make(folder, fill, _open_and_check_rows)  # another rank may have made it by now
        if again.content != first.content:
            raise InputError(f"{folder} was damaged, and the data now gives other tokens. Run the command again.")
        return again.shards

    first = _open_or_make(folder, fill, open_prepared)
    first.remake = remake
    return first


def _open_or_make(folder: Path, fill: Callable[[Path], None], try_open: Callable[[Path], Prepared | None]) -> Prepared:
    prepared: Prepared | None = None

    def is_sound(folder: Path) -> bool:
        nonlocal prepared
        prepared = try_open(folder)
        return prepared is not None

    storage.make_once(folder, fill, is_sound)
    if prepared is None:  # it was made just now
        prepared = open_prepared(folder)
    if prepared is None:
        raise InputError(f"{folder} is damaged again. Check the disk, or choose another --data.cache-dir.")
    return prepared


def _key(files: list[Path], checksums: list[str], converter: Converter) -> str:
    # The code counts too: in a trainer made to be edited, an edit must not meet stale tokens.
    code = [storage.sha256(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
    code += _task_code(converter.task)
    code += [converter.task_inputs] if converter.task_inputs else []
    code += [function.cache_key() for function in (converter.reader, converter.keep, converter.stratum) if function]
    encoder = converter.encoder
    return storage.key(
        (FORMAT_VERSION, tokenizers.__version__, code),
        (checksums, [file.name if converter.reader else file.suffixes for file in files]),
        (encoder.tokenizer.fingerprint(), [template.source for template in encoder.templates.values()]),
        (encoder.max_length, converter.task, converter.stratify),
        [encoder.tokenizer.model_config.get(name) for name in ("vocab_size", "pad_token_id")],
        sorted(converter.held_out) + sorted(converter.in_other_sources),
        {name: value for name, value in vars(converter.data).items() if name not in NOT_IN_THE_KEY},
    )


def _task_code(task: object) -> list[str]:
    """Its classes' files. A task that was given as an object may have none, and holds values besides its flags."""
    files = [objects.file_of(kind) for kind in type(task).__mro__ if kind is not object]
    keys = [storage.sha256(file) for file in files if file.is_file()]
    is_from_its_file = type(task).__module__.startswith(("loratrain.", "loratrain_task_"))
    return keys if is_from_its_file else [*keys, objects.cache_key(task)]


def open_prepared(folder: Path) -> Prepared | None:
    """None if the folder is absent or damaged, and must be made again."""
    try:
        summary = json.loads((folder / "summary.json").read_text())
        prepared = Prepared(
            Shards.mapped(folder), summary["content"], Tally(**summary["tally"]), summary["remarks"], folder
        )
        if not storage.checksums_file(folder).exists() and not _matches_its_digests(prepared):
            return None
        return prepared if len(prepared.shards) == summary["examples"] else None
    except (OSError, ValueError, LookupError, TypeError, DamagedRow, pa.ArrowException):
        return None


def _matches_its_digests(prepared: Prepared) -> bool:
    """Reads every row, so it is only for a folder that has no checksums, or is known to have been damaged."""
    shards = prepared.shards
    for batch in shards.batches:
        batch.validate(full=True)
    digests = np.fromiter((digest(example.tokens) for example in shards), np.uint64)
    return np.array_equal(digests, shards.digests()) and shards.content() == prepared.content


def _open_and_check_rows(folder: Path) -> Prepared | None:
    prepared = open_prepared(folder)
    try:
        return prepared if prepared and _matches_its_digests(prepared) else None
    except (DamagedRow, pa.ArrowException):
        return None


def nothing_left(name: object, tally: Tally) -> InputError:
    reasons = [f"{count:,} {note}" for note, count in tally.notes.items() if note.startswith("dropped")]
    first = f" The first: {tally.bad_rows[0]}" if tally.bad_rows else ""
    return InputError(f"{name} leaves nothing to train on: {'; '.join(reasons) or 'it has no rows'}.{first}")


def joined(batches: Iterator[Batch], length: int, remarks: list[str], keep_rest: bool = False) -> Iterator[Batch]:
    """Rows laid end to end and cut into blocks."""
    left = np.empty(0, np.int32)
    count = 0
    for batch in batches:
        full, left = blocks(np.concatenate([left, Arrays.of(batch).tokens]), length)
        count += len(full)
        yield to_batch(full)
    cut = f"Joined and cut into {count:,} blocks of {length:,} tokens"
    rest = partial_block(left)
    if rest and not count:
        remarks.append(f"The text has only {len(left):,} tokens, which make one short block.")
        yield to_batch(rest)
    elif rest and keep_rest:
        remarks.append(f"{cut}, and one of the last {len(left):,}.")
        yield to_batch(rest)
    elif count:
        share = len(left) / (count * length + len(left))
        remedy = f" That is {share:.0%} of the text: {KEEP_REST}" if rest and share >= MUCH_LEFT_OUT else ""
        remarks.append(f"{cut}; the last {len(left):,} are left out.{remedy}")


def _write(folder: Path, files: list[Path], converter: Converter) -> None:
    tally = Tally()
    remarks: list[str] = []
    progress = _Progress(sum(file.stat().st_size for file in files))

    def row_batches() -> Iterator[Batch]:
        nonlocal tally
        for batch, counted in convert_all(converter, _all_windows(files, converter, progress, remarks)):
            tally += counted
            progress.show(tally.rows_read)
            yield batch

    batches = row_batches()
    if converter.task.joins_rows:
        rows = _noting_digests(batches, folder / ROW_DIGESTS)
        batches = joined(rows, converter.encoder.max_length, remarks, converter.task.keeps_rest)
    with progress.bar:
        write_shards(folder, batches)

    shards = Shards.mapped(folder)
    if not len(shards):
        raise nothing_left(files[0], tally)
    summary = {
        "format_version": FORMAT_VERSION,
        "examples": len(shards),
        "content": shards.content(),
        "tally": dataclasses.asdict(tally),
        "remarks": remarks,
    }
    (folder / "summary.json").write_text(json.dumps(summary, indent=2))


def _all_windows(
    files: list[Path], converter: Converter, progress: "_Progress", remarks: list[str]
) -> Iterator[Window]:
    bytes_before = 0
    for file in files:
        reader = converter.read(file)
        for window in windows(reader, file):
            progress.bytes_read = bytes_before + reader.position
            yield window
        bytes_before += reader.size
        for remark in reader.remarks:
            if len(remarks) < MAX_REMARKS:
                remarks.append(f"{hidden(file.name)} {remark}.")


def _noting_digests(batches: Iterator[Batch], path: Path) -> Iterator[Batch]:
    for batch in batches:
        if len(batch):
            with path.open("ab") as file:
                file.write(Shards([batch]).digests().data)
        yield batch


class _Progress:
    """A bar on a terminal; elsewhere a line every ten seconds."""

    def __init__(self, size: int) -> None:
        layout = "Preparing {percentage:3.0f}% {bar} {desc}{remaining} left"
        self.bar = tqdm(total=size, bar_format=layout, delay=1, leave=False, disable=None)
        self.size = max(1, size)
        self.bytes_read = 0
        self.shown = time.monotonic()

    def show(self, rows: int) -> None:
        if not self.bar.disable:
            self.bar.set_description_str(f"{rows:,} rows, ", refresh=False)
            self.bar.update(self.bytes_read - self.bar.n)
        elif time.monotonic() - self.shown > 10:
            self.shown = time.monotonic()
            print(f"Preparing: {self.bytes_read / self.size:.0%}, {rows:,} rows", file=sys.stderr, flush=True)
