"""From the settings to the training, validation and test rows."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from loratrain import InputError, printable
from loratrain.config import EXAMPLE_DATA, Config, Data
from loratrain.prepare.cache import KEEP_REST, Prepared, cached_shards, joined
from loratrain.prepare.examples import PLAIN_TEXT, Encoder, Example
from loratrain.prepare.model_config import text_settings
from loratrain.prepare.origin import Origin
from loratrain.prepare.readers import File
from loratrain.prepare.rope_factor import LENGTH, obstacle
from loratrain.prepare.shards import Shards, to_batch
from loratrain.prepare.sources import Sources
from loratrain.prepare.splits import hold_out, strata_of
from loratrain.prepare.stream import Stream
from loratrain.prepare.windows import SHARED, Converter, Tally
from loratrain.redaction import hidden

TITLES = {"train": "training", "val": "validation", "test": "test"}


@dataclass
class Rows:
    """Some of the prepared examples, in file order."""

    source: Prepared
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Example:
        return self.source.example(self.numbers[index])

    def __iter__(self) -> Iterator[Example]:
        return map(self.source.example, self.numbers)

    def lengths(self) -> np.ndarray:
        return self.source.shards.lengths().take(self.numbers)

    def digests(self) -> np.ndarray:
        return self.source.shards.digests().take(self.numbers)


@dataclass
class Dataset:
    train: Rows  # of a stream, only those of its first window
    val: Rows
    test: Rows
    encoder: Encoder
    report: list[str]  # for the user: what became of the rows
    shared: dict[str, int] = field(default_factory=dict)  # rows that two splits' files had in common
    stream: Stream | None = None

    def fingerprint(self) -> str:
        """Of the examples themselves, so that it outlasts a move, another file format, or a new version."""
        splits = self.train, self.val, self.test
        parts = [rows.source.content.encode() + rows.numbers.astype("<i8").tobytes() for rows in splits]
        if self.stream:
            parts += [file.name.encode() for file in self.stream.files]
        return hashlib.sha256(b"\n".join(parts)).hexdigest()[:32]


def prepare(config: Config, origin: Origin | None = None) -> Dataset:
    """Finds the files, tokenises them or opens their cached shards, and splits the rows."""
    data = config.data
    task = config.objective
    _check_flags(config)
    origin = origin or Origin(config)
    encoder = Encoder(origin.tokenizer, data)
    if task.growth[1] and encoder.max_length > encoder.positions:
        raise InputError(
            f"--data.max-length {encoder.max_length} is past the model's {encoder.positions} positions, where sampling "
            f"stops. Lower it, or {how_to_extend(origin, encoder.max_length)}."
        )
    converter = Converter(encoder, task, stratify=None if task.joins_rows else config.split.stratify)
    report: list[str] = []
    files = find_files(config, report)

    # Held-out files come first: once rows are joined into blocks, those that they share can't be taken out.
    given: dict[str, Prepared] = {}
    for name in ("val", "test"):
        if files[name]:
            given[name] = cached_shards(_local(files[name]), Converter(encoder, task))
            if task.joins_rows and files[name] != files["train"]:
                converter.held_out.update(given[name].row_digests().tolist())

    if data.stream:
        stream = Stream(files["train"], Converter(encoder, task), config.data_seed)
        source = stream.head(converter)
    else:
        stream = None
        source = cached_shards(_local(files["train"]), converter)
    report.insert(0, describe(_title(data), files["train"], source.tally, source.remarks))

    may_have_rest = task.keeps_rest and not stream and len(source.shards) > 1
    has_rest = may_have_rest and source.shards.lengths()[-1] < encoder.max_length
    splits = _by_share(source, config, converter.stratify, report, has_rest)
    for name, prepared in given.items():
        splits[name] = _all_rows(prepared)
        report.append(describe(f"{TITLES[name].capitalize()} data", files[name], prepared.tally, prepared.remarks))
    shared = _keep_apart(splits, report) if given else {}
    if count := source.tally.notes.get(f"dropped: {SHARED}"):
        shared["before_joining"] = count
    if stream:
        _finish_stream_splits(stream, splits, source, converter)

    report += _closing_lines(config, splits, source.tally, encoder)
    report += _context_lines(origin, splits, encoder)
    report = [printable(hidden(line)) for line in report]
    return Dataset(splits["train"], splits["val"], splits["test"], encoder, report, shared, stream)


def _check_flags(config: Config) -> None:
    data = config.data
    val_share = 0 if data.val_path else config.split.val
    test_share = 0 if data.test_path else config.split.test
    if val_share + test_share >= 1:
        raise InputError("--split.val and --split.test together leave nothing for training. Lower them.")
    try:
        b"a".decode(data.encoding or "utf-8", "ignore")
    except (LookupError, UnicodeError):
        raise InputError(f"--data.encoding {data.encoding}: no such encoding. Use a name such as cp1251.") from None


def _title(data: Data) -> str:
    if data.stream:
        return "The stream's first rows"
    return "Data" if data.path else "No --data.path, so the shipped example"


def _all_rows(prepared: Prepared) -> Rows:
    return Rows(prepared, np.arange(len(prepared.shards)))


def _finish_stream_splits(stream: Stream, splits: dict[str, Rows], head: Prepared, converter: Converter) -> None:
    """Tells the stream which rows to skip. Only then can the splits of its first window be joined into blocks."""
    before_joining = np.array(list(converter.held_out), np.uint64)
    stream.held_out = np.concatenate([splits["val"].digests(), splits["test"].digests(), before_joining])
    if not converter.task.joins_rows:
        return
    for name, rows in splits.items():
        if rows.source is head and len(rows):
            batches = joined(iter([to_batch(list(rows))]), converter.encoder.max_length, [], converter.task.keeps_rest)
            shards = Shards(list(batches))
            splits[name] = _all_rows(Prepared(shards, shards.content(), head.tally, remarks=[]))


def _closing_lines(config: Config, splits: dict[str, Rows], tally: Tally, encoder: Encoder) -> list[str]:
    lines = []
    if 0 < tally.notes.get(PLAIN_TEXT, 0) < tally.rows_kept:
        lines.append(
            "warning: some rows are plain text and others are not. To refuse the odd ones, give --data.format."
        )
    unit = "blocks" if config.objective.joins_rows else "rows"
    train, val, test = (splits[name] for name in ("train", "val", "test"))
    if config.data.stream:
        using = f"Streaming all other {unit}"
    else:
        using = f"Using {len(train):,} {unit} ({train.lengths().sum():,} tokens)"
    lines.append(f"{using} for training, {len(val):,} for validation and {len(test):,} for the test.")
    if config.data.stream and config.objective.joins_rows and not config.objective.keeps_rest:
        lines.append(f"The last, partial block of each of the stream's parts is left out. {KEEP_REST}")
    return lines + [f"warning: {warning}" for warning in encoder.warnings(config.trains_all_weights)]


def _context_lines(origin: Origin, splits: dict[str, Rows], encoder: Encoder) -> list[str]:
    """What --model.rope-factor has done, and the rows that need more of it."""
    config = origin.config
    lines = origin.rope_lines()
    if origin.rope_factor != 1 and not config.data.max_length and encoder.max_length < encoder.positions:
        lines.append(f"Rows still end at {encoder.max_length:,} tokens, the default of --data.max-length.")
    if encoder.max_length <= encoder.positions:
        return lines
    if config.data.stream:
        return [*lines, past_positions(origin, "a stream's rows may be", encoder.max_length)]

    lengths = []
    for rows in splits.values():
        for index in np.flatnonzero(rows.lengths() > encoder.positions).tolist():
            lengths.append(max(len(sequence.tokens) for sequence in rows[index].sequences()))  # a pair is two
    too_long = [length for length in lengths if length > encoder.positions]
    if too_long:
        unit = "block" if config.objective.joins_rows else "row"
        lines.append(past_positions(origin, f"{len(too_long):,} {unit}(s) are", max(too_long)))
    return lines


def past_positions(origin: Origin, subject: str, longest: int) -> str:
    """The notice for rows that are longer than a model with RoPE was made for."""
    return (
        f"notice: {subject} longer than the model's {origin.text_settings[LENGTH]:,} positions, up to {longest:,} "
        f"tokens. They are used, but the model was not made for that: lower --data.max-length, or "
        f"{how_to_extend(origin, longest)}."
    )


def how_to_extend(origin: Origin, length: int) -> str:
    stored = text_settings(origin.stored_settings)
    if obstacle(stored):
        return "choose a longer model, since --model.rope-factor can't extend this one"
    return f"give --model.rope-factor {math.ceil(length / stored[LENGTH])}"


def find_files(config: Config, report: list[str]) -> dict[str, list[File]]:
    data = config.data
    wanted = {
        "train": (data.path, Sources(data, "--data.path", data.split, data.stream)),
        "val": (data.val_path, Sources(data, "--data.val-path", data.val_split)),
        "test": (data.test_path, Sources(data, "--data.test-path", data.test_split)),
    }
    files = {}
    for name, (paths, sources) in wanted.items():
        files[name] = sources.find(paths)
        report += [f"notice: {remark}" for remark in sources.remarks]

    held_out = {file.resolve() for file in _local(files["val"] + files["test"])}
    in_both = [file for file in _local(files["train"]) if file.resolve() in held_out]
    if in_both != files["train"]:  # a folder or a glob took in a held-out file too
        files["train"] = [file for file in files["train"] if file not in in_both]
        report += [f"notice: {file} is held out, so it is not trained on." for file in in_both]
    return files | {"train": files["train"] or [EXAMPLE_DATA]}


def _local(files: list[File]) -> list[Path]:
    return [file for file in files if isinstance(file, Path)]


def _by_share(
    source: Prepared, config: Config, stratify: str | None, report: list[str], has_rest: bool = False
) -> dict[str, Rows]:
    """The test rows go first, so that they stay the same when --split.val changes.

    With `has_rest`, the last example is a partial block. It is for training, and moves no other between the splits.
    """
    data = config.data
    count = len(source.shards) - 1 if has_rest else len(source.shards)
    seed = config.data_seed
    order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)
    if not data.stream:
        order = order[: data.max_samples]
    total = len(order)
    digests = source.shards.digests()
    strata = strata_of(source.shards, config.split) if stratify else None
    if strata is not None and strata.max() > max(100, count / 2):
        report.append(f"notice: few rows have the same {stratify}. If it is a number, add --split.bins 10.")

    held_out = {}
    for name, share, path in (("test", config.split.test, data.test_path), ("val", config.split.val, data.val_path)):
        wanted = 0 if path else round(total * share)
        order, taken = hold_out(order, wanted, digests, strata)
        held_out[name] = Rows(source, np.sort(taken))
        if share and not path and not len(taken):
            report.append(f"notice: {total} rows are too few, or too alike, for --split.{name} {share} to take any.")
    if has_rest and total != data.max_samples:
        order = np.append(order, count)
    return {"train": Rows(source, np.sort(order)), "val": held_out["val"], "test": held_out["test"]}


def _keep_apart(splits: dict[str, Rows], report: list[str]) -> dict[str, int]:
    """A row that is in two splits stays in the later one, unless that would empty the earlier."""
    shared = {}
    for earlier, later in (("train", "test"), ("val", "test"), ("train", "val")):
        rows = splits[earlier]
        in_both = np.isin(rows.digests(), splits[later].digests())
        if count := int(in_both.sum()):
            shared[f"{earlier}_{later}"] = count
            both = f"{count:,} row(s) are shared between the {TITLES[earlier]} and the {TITLES[later]} data"
            if in_both.all():
                report.append(f"warning: {both}, which is all of the first: the second says nothing about new rows.")
            else:
                splits[earlier] = Rows(rows.source, rows.numbers[~in_both])
                report.append(f"notice: {both}, and are left out of the first.")
    return shared


def describe(title: str, files: list[File], tally: Tally, remarks: list[str]) -> str:
    names = ", ".join(file.name for file in files[:3])
    if len(files) > 3:
        names += f" and {len(files) - 3:,} more"
    details = [f"{count:,} {note}" for note, count in tally.notes.items()]
    details += [f"Skipped {row}" for row in tally.bad_rows] + remarks
    counts = f"{tally.rows_read:,} rows read, {tally.rows_kept:,} kept."
    return printable("\n  ".join([f"{title} ({names}): {counts}", *details]))
