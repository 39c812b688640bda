"""From the settings to the training, validation and test rows."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from loratrain import InputError, printable
from loratrain.config import EXAMPLE_DATA, Config, Data
from loratrain.prepare import mixture_report
from loratrain.prepare.cache import KEEP_REST, Prepared, cached_shards, joined
from loratrain.prepare.examples import PLAIN_TEXT, Encoder
from loratrain.prepare.mixed_stream import MixedStream
from loratrain.prepare.mixture import Mixture, mixture_of, names_of
from loratrain.prepare.model_config import text_settings
from loratrain.prepare.origin import Origin
from loratrain.prepare.readers import File
from loratrain.prepare.rope_factor import LENGTH, obstacle
from loratrain.prepare.rows import Rows as Rows
from loratrain.prepare.rows import combined
from loratrain.prepare.shards import Shards, to_batch
from loratrain.prepare.sources import Sources
from loratrain.prepare.splits import hold_out, strata_of
from loratrain.prepare.stream import Stream
from loratrain.prepare.windows import SHARED, Converter, Tally
from loratrain.redaction import hidden

TITLES = {"train": "training", "val": "validation", "test": "test"}
SourceFiles = dict[str, list[File]]  # by the source's name; without --data.weights there is one, and it has none


@dataclass
class Dataset:
    train: Rows  # of a stream, only those of its first window
    val: Rows
    test: Rows
    encoder: Encoder
    report: list[str]  # for the user: what became of the rows
    shared: dict[str, int] = field(default_factory=dict)  # rows that two splits' files had in common
    stream: Stream | MixedStream | None = None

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
    mixture = mixture_of(data)
    origin = origin or Origin(config)
    encoder = Encoder(origin.tokenizer, data)
    if task.growth[1] and encoder.max_length > encoder.positions:
        raise InputError(
            f"--data.max-length {encoder.max_length} is past the model's {encoder.positions} positions, where sampling "
            f"stops. Lower it, or {how_to_extend(origin, encoder.max_length)}."
        )
    report: list[str] = []
    files = find_sources(config, report)

    # Held-out files come first: once rows are joined into blocks, those that they share can't be taken out.
    given: dict[str, dict[str, Prepared]] = {}
    held_out: set[int] = set()
    for split in ("val", "test"):
        for name, own_files in files[split].items():
            prepared = cached_shards(_local(own_files), Converter(encoder, task))
            given.setdefault(split, {})[name] = prepared
            if task.joins_rows and files[split] != files["train"]:
                held_out.update(prepared.row_digests().tolist())

    sources, streams = _training_sources(config, encoder, files["train"], held_out)
    report[:0] = [_describe_source(_title(data), name, files["train"][name], sources[name]) for name in sources]
    splits = _split_sources(config, encoder, sources, mixture, report)
    tally = splits["train"].source.tally
    for split, parts in given.items():
        splits[split] = combined({name: _all_rows(prepared) for name, prepared in parts.items()})
        title = f"{TITLES[split].capitalize()} data"
        report += [_describe_source(title, name, files[split][name], parts[name]) for name in parts]
        if mixture and len(parts) == 1:
            report.append(f"notice: --data.{split}-path is one path, so it has no metrics for each source.")
    shared = _keep_apart(splits, report) if given or mixture else {}
    if count := tally.notes.get(f"dropped: {SHARED}"):
        shared["before_joining"] = count
    _refuse_empty_sources(splits["train"])
    if streams:
        _finish_stream_splits(list(streams.values()), splits, given, held_out)
    splits["train"].mixture = mixture
    stream = MixedStream(streams, mixture) if streams and mixture else streams.get("")

    report += _closing_lines(config, splits, [source.tally for source in sources.values()], encoder)
    report += _context_lines(origin, splits, encoder)
    report = [printable(hidden(line)) for line in report]
    return Dataset(splits["train"], splits["val"], splits["test"], encoder, report, shared, stream)


def _check_flags(config: Config) -> None:
    data = config.data
    if sum(_held_out_shares(config).values()) >= 1:
        raise InputError("--split.val and --split.test together leave nothing for training. Lower them.")
    try:
        b"a".decode(data.encoding or "utf-8", "ignore")
    except (LookupError, UnicodeError):
        raise InputError(f"--data.encoding {data.encoding}: no such encoding. Use a name such as cp1251.") from None


def _held_out_shares(config: Config) -> dict[str, float]:
    """A validation or test path replaces its share."""
    data, split = config.data, config.split
    return {"test": 0 if data.test_path else split.test, "val": 0 if data.val_path else split.val}


def _title(data: Data) -> str:
    if data.stream:
        return "The stream's first rows"
    return "Data" if data.path else "No --data.path, so the shipped example"


def _all_rows(prepared: Prepared) -> Rows:
    return Rows(prepared, np.arange(len(prepared.shards)))


def _training_sources(
    config: Config, encoder: Encoder, files: SourceFiles, held_out: set[int]
) -> tuple[dict[str, Prepared], dict[str, Stream]]:
    """Each source is cached by itself, so other weights or other company tokenise nothing again."""
    task = config.objective
    converter = Converter(encoder, task, stratify=None if task.joins_rows else config.split.stratify)
    converter.held_out = held_out
    if config.data.stream:
        streams = {name: Stream(own, Converter(encoder, task), config.data_seed) for name, own in files.items()}
        return {name: stream.head(converter) for name, stream in streams.items()}, streams

    sources = {name: cached_shards(_local(own), converter) for name, own in files.items()}
    if len(sources) > 1 and task.joins_rows and any(_held_out_shares(config).values()):
        # A text that is in two sources could be in a training block of one and a held-out block of the other.
        taken = np.empty(0, np.uint64)
        for name in sorted(sources, key=lambda name: sources[name].tally.rows_kept):
            digests = sources[name].row_digests()
            converter.in_other_sources = set(np.intersect1d(digests, taken).tolist())
            if converter.in_other_sources:
                sources[name] = cached_shards(_local(files[name]), converter)
            taken = np.concatenate([taken, digests])
    return sources, {}


def _split_sources(
    config: Config, encoder: Encoder, sources: dict[str, Prepared], mixture: Mixture | None, report: list[str]
) -> dict[str, Rows]:
    """Each source is split by itself, and before any row is repeated."""
    limit = config.data.max_samples
    limits = [max(1, count) for count in mixture.counts(limit)] if mixture and limit else [limit] * len(sources)
    by_source = {}
    for (name, source), own_limit in zip(sources.items(), limits, strict=True):
        may_have_rest = config.objective.keeps_rest and not config.data.stream and len(source.shards) > 1
        has_rest = may_have_rest and source.shards.lengths()[-1] < encoder.max_length
        notices: list[str] = []
        by_source[name] = _by_share(source, config, own_limit, notices, has_rest)
        report += [f"notice: in {name}, {notice}" if name else f"notice: {notice}" for notice in notices]
    return {split: combined({name: own[split] for name, own in by_source.items()}) for split in TITLES}


def _refuse_empty_sources(train: Rows) -> None:
    for name, span in train.spans().items():
        if not span:
            raise InputError(
                f"The source {name} leaves nothing to train on: all its rows are in the validation or test data. "
                "Hold out other rows, or leave out its path and its weight."
            )


def _finish_stream_splits(
    streams: list[Stream], splits: dict[str, Rows], given: Collection[str], before_joining: set[int]
) -> None:
    """Tells the streams which rows to skip. Only then can the splits of the first windows be joined into blocks."""
    digests = [splits["val"].digests(), splits["test"].digests(), np.array(list(before_joining), np.uint64)]
    for stream in streams:
        stream.held_out = np.concatenate(digests)
    converter = streams[0].converter
    if not converter.task.joins_rows:
        return
    for split, rows in splits.items():
        if split not in given:
            sources = rows.by_source() or {"": rows}
            splits[split] = combined({name: _as_blocks(own, converter) for name, own in sources.items()})


def _as_blocks(rows: Rows, converter: Converter) -> Rows:
    if not rows:
        return rows
    batches = joined(iter([to_batch(list(rows))]), converter.encoder.max_length, [], converter.task.keeps_rest)
    shards = Shards(list(batches))
    return _all_rows(Prepared(shards, shards.content(), rows.source.tally, remarks=[]))


def _closing_lines(config: Config, splits: dict[str, Rows], tallies: list[Tally], encoder: Encoder) -> list[str]:
    lines = []
    if any(0 < tally.notes.get(PLAIN_TEXT, 0) < tally.rows_kept for tally in tallies):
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
    if train.mixture:
        lines += [mixture_report.describe(config, train), *mixture_report.overlap_notices(train)]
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
    """By split."""
    found = find_sources(config, report)
    return {split: [file for files in sources.values() for file in files] for split, sources in found.items()}


def find_sources(config: Config, report: list[str]) -> dict[str, SourceFiles]:
    """By split. Under --data.weights each path is a source, also of those that are held out."""
    data = config.data
    is_mixed = mixture_of(data) is not None
    wanted = {
        "train": (data.path, Sources(data, "--data.path", data.split, data.stream)),
        "val": (data.val_path, Sources(data, "--data.val-path", data.val_split)),
        "test": (data.test_path, Sources(data, "--data.test-path", data.test_split)),
    }
    files: dict[str, SourceFiles] = {}
    for split, (paths, sources) in wanted.items():
        if is_mixed:
            files[split] = {name: sources.find([path]) for name, path in zip(names_of(paths), paths, strict=True)}
        else:
            files[split] = {"": sources.find(paths)} if paths else {}
        report += [f"notice: {remark}" for remark in sources.remarks]

    held_out = {file.resolve() for split in ("val", "test") for own in files[split].values() for file in _local(own)}
    for name, own in files["train"].items():
        in_both = [file for file in _local(own) if file.resolve() in held_out]
        if in_both != own:  # a folder or a glob took in a held-out file too
            files["train"][name] = [file for file in own if file not in in_both]
            report += [f"notice: {file} is held out, so it is not trained on." for file in in_both]
    return files | {"train": files["train"] or {"": [EXAMPLE_DATA]}}


def _local(files: list[File]) -> list[Path]:
    return [file for file in files if isinstance(file, Path)]


def _by_share(
    source: Prepared, config: Config, limit: int | None, notices: list[str], has_rest: bool
) -> dict[str, Rows]:
    """The test rows go first, so that they stay the same when --split.val changes.

    With `has_rest`, the last example is a partial block. It is for training, and moves no other between the splits.
    """
    stratify = None if config.objective.joins_rows else config.split.stratify
    count = len(source.shards) - 1 if has_rest else len(source.shards)
    seed = config.data_seed
    order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)
    if not config.data.stream:
        order = order[:limit]
    total = len(order)
    digests = source.shards.digests()
    strata = strata_of(source.shards, config.split) if stratify else None
    if strata is not None and strata.max() > max(100, count / 2):
        notices.append(f"few rows have the same {stratify}. If it is a number, add --split.bins 10.")

    held_out = {}
    for name, share in _held_out_shares(config).items():
        order, taken = hold_out(order, round(total * share), digests, strata)
        held_out[name] = Rows(source, np.sort(taken))
        if share and not len(taken):
            notices.append(f"{total} rows are too few, or too alike, for --split.{name} {share} to take any.")
    if has_rest and total != limit:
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


def _describe_source(title: str, name: str, files: list[File], prepared: Prepared) -> str:
    return describe(f"{title}, {name}" if name else title, files, prepared.tally, prepared.remarks)


def describe(title: str, files: list[File], tally: Tally, remarks: list[str]) -> str:
    names = ", ".join(file.name for file in files[:3])
    if len(files) > 3:
        names += f" and {len(files) - 3:,} more"
    details = [f"{count:,} {note}" for note, count in tally.notes.items()]
    details += [f"Skipped {row}" for row in tally.bad_rows] + remarks
    counts = f"{tally.rows_read:,} rows read, {tally.rows_kept:,} kept."
    return printable("\n  ".join([f"{title} ({names}): {counts}", *details]))
