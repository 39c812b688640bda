"""`loratrain prepare`: checks and tokenises the data, and sums it up. Needs no weights and no torch."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loratrain import printable
from loratrain.arguments import parse
from loratrain.config import Config
from loratrain.prepare import mixture_report
from loratrain.prepare.dataset import TITLES, Dataset, Rows, prepare

SHOWN_LABELS = 20
RAREST_LABELS = 5  # of those shown, where there are more
BARS = 8
BAR_WIDTH = 40  # characters


@dataclass
class PrepareConfig(Config):
    """Check the data, tokenise it for training, and report on it. Takes the flags of training."""

    json: bool = False
    """Print the figures as one JSON object."""


def main(argv: Sequence[str], prog: str) -> None:
    config = parse(argv, prog, PrepareConfig)
    dataset = prepare(config)
    found = figures(dataset)
    if dataset.train.mixture:
        found["mixture"] = _mixture(config, dataset)
    if not getattr(config.objective, "has_classes", True):
        for split in found["splits"].values():
            split["labels"] = {}  # numbers, nearly all of them different
    if config.json:
        print(json.dumps(found))
    else:
        notices = [f"notice: {notice}" for notice in config.notices()]
        print("\n".join([*notices, *dataset.report, *tables(found)]))


def figures(dataset: Dataset) -> dict[str, Any]:
    source = dataset.train.source
    notes = source.tally.notes
    dropped = {note.removeprefix("dropped: "): count for note, count in notes.items() if note.startswith("dropped: ")}
    splits = {name: getattr(dataset, name) for name in TITLES}
    return {
        "rows_read": source.tally.rows_read,
        "rows_kept": source.tally.rows_kept,
        "rows_cut": sum(count for note, count in notes.items() if note.startswith("cut ")),
        "rows_dropped": sum(dropped.values()),
        "dropped": dropped,
        "splits": {name: _split(rows) for name, rows in splits.items() if rows},
        "histogram": _histogram(dataset.train),
        "shared": dataset.shared,
        "fingerprint": dataset.fingerprint(),
        "folder": str(source.folder) if source.folder else None,
        "report": dataset.report,
    }


def _mixture(config: Config, dataset: Dataset) -> dict[str, Any]:
    sources = mixture_report.figures(config, dataset.train)
    for name, rows in dataset.train.by_source().items():
        sources[name]["folder"] = str(rows.source.folder) if rows.source.folder else None
    return {
        "epoch_rows": None if dataset.stream else dataset.train.epoch_length(),
        "sources": sources,
        "held_out": {"val": _sizes(dataset.val), "test": _sizes(dataset.test)},
    }


def _sizes(rows: Rows) -> dict[str, int]:
    return {name: len(span) for name, span in rows.spans().items()}


def _histogram(rows: Rows) -> list[dict[str, int]]:
    lengths = rows.lengths()
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, BARS + 1).astype(int))
    counts, _ = np.histogram(lengths, edges)
    bars = zip(itertools.pairwise(edges.tolist()), counts.tolist(), strict=True)
    return [{"from": low, "to": high - 1, "rows": count} for (low, high), count in bars]


def _split(rows: Rows) -> dict[str, Any]:
    lengths = rows.lengths()
    shards = rows.source.shards
    quantiles = np.quantile(lengths, [0, 0.5, 0.9, 0.99, 1], method="inverted_cdf").tolist()
    labels, codes = shards.categories("label")
    counts = np.bincount(codes[rows.numbers], minlength=len(labels))
    commonest_first = np.argsort(-counts, kind="stable")
    return {
        "rows": len(rows),
        "tokens": int(lengths.sum()),
        "trained_share": float(shards.trained_counts()[rows.numbers].sum() / lengths.sum()),
        "duplicates": len(rows) - len(np.unique(rows.digests())),
        "length": dict(zip(("min", "median", "p90", "p99", "max"), quantiles, strict=True)),
        "labels": {labels[code]: int(counts[code]) for code in commonest_first if labels[code] and counts[code]},
    }


def tables(found: dict[str, Any]) -> list[str]:
    lines = [*_split_table(found), *_length_chart(found["histogram"]), *_label_table(found["splits"])]
    if found["folder"]:
        lines.append(f"\nToken shards: {found['folder']}")
    sources = found["mixture"]["sources"] if "mixture" in found else {}
    if folders := [f"  {name}: {source['folder']}" for name, source in sources.items() if source["folder"]]:
        lines += ["", "Token shards", *folders]
    return lines


def _split_table(found: dict[str, Any]) -> list[str]:
    header = f"{'':12}{'rows':>10}{'tokens':>14}{'trained':>9}{'duplicates':>12}   length: min, median, p90, p99, max"
    lines = ["", header]
    for name, split in found["splits"].items():
        counts = "{rows:10,}{tokens:14,}{trained_share:9.0%}{duplicates:12,}".format(**split)
        lengths = ", ".join(map(str, split["length"].values()))
        lines.append(f"{TITLES[name]:12}{counts}   {lengths}")
    shared = sum(found["shared"].values())
    lines.append(f"Cut: {found['rows_cut']:,}. Dropped: {found['rows_dropped']:,}. Shared between splits: {shared:,}.")
    return lines


def _length_chart(histogram: list[dict[str, int]]) -> list[str]:
    lines = ["", "Training rows by length"]
    most_rows = max(bar["rows"] for bar in histogram)
    for bar in histogram:
        width = math.ceil(BAR_WIDTH * bar["rows"] / most_rows)
        lines.append("{from:7,} to {to:<7,}{rows:10,} ".format(**bar) + "#" * width)
    return lines


def _label_table(splits: dict[str, Any]) -> list[str]:
    labels = list(dict.fromkeys(itertools.chain.from_iterable(split["labels"] for split in splits.values())))
    if not labels:
        return []

    def line(label: str) -> str:
        name = printable(" ".join(label.split()))[:40]
        return f"{name:42}" + "".join(f"{split['labels'].get(label, 0):12,}" for split in splits.values())

    lines = ["", f"{len(labels):,} labels".ljust(42) + "".join(f"{TITLES[name]:>12}" for name in splits)]
    if len(labels) <= SHOWN_LABELS:
        lines += map(line, labels)
    else:
        lines += map(line, labels[: SHOWN_LABELS - RAREST_LABELS])
        lines.append("... (--json has all)")
        lines += map(line, labels[-RAREST_LABELS:])
    if unseen := [label for label in labels if label not in splits["train"]["labels"]]:
        lines.append(printable(f"notice: {len(unseen):,} label(s) are not in the training rows, as {unseen[0]!r}."))
    return lines
