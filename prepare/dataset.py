"""From the settings to the training, validation and test rows."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from loratrain import InputError, printable
from loratrain.config import EXAMPLE_DATA, Config
from loratrain.prepare.cache import Prepared, cached_shards, joined
from loratrain.prepare.examples import PLAIN_TEXT, Encoder, Example
from loratrain.prepare.origin import Origin
from loratrain.prepare.readers import File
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
        parts += [file.name.encode() for file in (self.stream.files if self.stream else ())]
        return hashlib.sha256(b"\n".join(parts)).hexdigest()[:32]


def prepare(config: Config, origin: Origin | None = None) -> Dataset:
    data, task = config.data, config.objective
    if config.split.val * (not data.val_path) + config.split.test * (not data.test_path) >= 1:
        raise InputError("--split.val and --split.test together leave nothing for training. Lower them.")
    try:
        b"a".decode(data.encoding or "utf-8", "ignore")
    except (LookupError, UnicodeError):
        raise InputError(f"--data.encoding {data.encoding}: no such encoding. Use a name such as cp1251.") from None
    encoder = Encoder((origin or Origin(config)).tokenizer, data)
    converter = Converter(encoder, task, None if task.joins_rows else config.split.stratify)
    report: list[str] = []
    files = find_files(config, report)

    given = {
        name: cached_shards(_local(files[name]), Converter(encoder, task)) for name in ("val", "test") if files[name]
    }
    if task.joins_rows:
        apart = [prepared for name, prepared in given.items() if files[name] != files["train"]]
        converter.held_out = {digest for prepared in apart for digest in prepared.row_digests().tolist()}

    stream = Stream(files["train"], Converter(encoder, task), config.data_seed) if data.stream else None
    source = stream.head(converter) if stream else cached_shards(_local(files["train"]), converter)
    title = "The stream's first rows" if stream else "Data" if data.path else "No --data.path, so the shipped example"
    report.insert(0, describe(title, files["train"], source.tally, source.remarks))
    splits = _by_share(source, config, converter.stratify, report)
    for name, prepared in given.items():
        splits[name] = Rows(prepared, np.arange(len(prepared.shards)))
        report.append(describe(f"{TITLES[name].capitalize()} data", files[name], prepared.tally, prepared.remarks))
    shared = _keep_apart(splits, report) if given else {}
    if count := source.tally.notes.get(f"dropped: {SHARED}"):
        shared["before_joining"] = count
    if 0 < source.tally.notes.get(PLAIN_TEXT, 0) < source.tally.rows_kept:
        report.append(
            "warning: some rows are plain text and others are not. To refuse the odd ones, give --data.format."
        )

    if stream:
        stream.held_out = np.concatenate(
            [splits["val"].digests(), splits["test"].digests(), np.array([*converter.held_out], np.uint64)]
        )
        for name, rows in splits.items():
            if task.joins_rows and rows.source is source and rows:
                shards = Shards(list(joined(iter([to_batch(list(rows))]), encoder.max_length, [])))
                splits[name] = Rows(Prepared(shards, shards.content(), source.tally, []), np.arange(len(shards)))
    train, val, test = splits.values()
    unit = "blocks" if task.joins_rows else "rows"
    using = f"Using {len(train):,} {unit} ({train.lengths().sum():,} tokens) for training"
    using = f"Streaming all other {unit} for training" if stream else using
    report.append(f"{using}, {len(val):,} for validation and {len(test):,} for the test.")
    report += [f"warning: {warning}" for warning in encoder.warnings(not config.lora.r and not config.model.adapter)]
    return Dataset(train, val, test, encoder, [printable(hidden(line)) for line in report], shared, stream)


def find_files(config: Config, report: list[str]) -> dict[str, list[File]]:
    data = config.data
    wanted = {
        "train": (data.path, Sources(data, "--data.path", data.split, data.stream)),
        "val": (data.val_path, Sources(data, "--data.val-path", data.val_split)),
        "test": (data.test_path, Sources(data, "--data.test-path", data.test_split)),
    }
    files = {name: sources.find(paths) for name, (paths, sources) in wanted.items()}
    report += [f"notice: {remark}" for _, sources in wanted.values() for remark in sources.remarks]
    held_out = {file.resolve() for file in _local(files["val"] + files["test"])}
    in_both = [file for file in _local(files["train"]) if file.resolve() in held_out]
    if in_both != files["train"]:  # a folder or a glob took in a held-out file too
        files["train"] = [file for file in files["train"] if file not in in_both]
        report += [f"notice: {file} is held out, so it is not trained on." for file in in_both]
    return files | {"train": files["train"] or [EXAMPLE_DATA]}


def _local(files: list[File]) -> list[Path]:
    return [file for file in files if isinstance(file, Path)]


def _by_share(source: Prepared, config: Config, stratify: str | None, report: list[str]) -> dict[str, Rows]:
    """The test rows go first, so that they stay the same when --split.val changes."""
    data, count, seed = config.data, len(source.shards), config.data_seed
    order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)
    order = order if data.stream else order[: data.max_samples]
    digests, strata = source.shards.digests(), strata_of(source.shards, config.split) if stratify else None
    if strata is not None and strata.max() > max(100, count / 2):
        report.append(f"notice: few rows have the same {stratify}. If it is a number, add --split.bins 10.")
    splits, total = {}, len(order)
    for name, share, given in (("test", config.split.test, data.test_path), ("val", config.split.val, data.val_path)):
        order, taken = hold_out(order, 0 if given else round(total * share), digests, strata)
        splits[name] = Rows(source, np.sort(taken))
        if share and not given and not len(taken):
            report.append(f"notice: {total} rows are too few, or too alike, for --split.{name} {share} to take any.")
    return {"train": Rows(source, np.sort(order)), "val": splits["val"], "test": splits["test"]}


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
    names = ", ".join(file.name for file in files[:3]) + f" and {len(files) - 3:,} more" * (len(files) > 3)
    details = [f"{count:,} {note}" for note, count in tally.notes.items()]
    details += [f"Skipped {row}" for row in tally.bad_rows] + remarks
    counts = f"{tally.rows_read:,} rows read, {tally.rows_kept:,} kept."
    return printable("\n  ".join([f"{title} ({names}): {counts}", *details]))
