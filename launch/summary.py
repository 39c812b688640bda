"""`loratrain prepare`: checks and tokenises the data, and sums it up. Needs no weights and no torch."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loratrain import printable
from loratrain.arguments import parse
from loratrain.config import Config
from loratrain.prepare.dataset import TITLES, Dataset, Rows, prepare

SHOWN_LABELS = 20


@dataclass
class PrepareConfig(Config):
    """Check the data, tokenise it for training, and report on it. Takes the flags of training."""

    json: bool = False
    """Print the figures as one JSON object."""


def main(argv: Sequence[str], prog: str) -> None:
    config = parse(argv, prog, PrepareConfig)
    dataset = prepare(config)
    found = figures(dataset)
    for split in found["splits"].values() if not getattr(config.objective, "has_classes", True) else ():
        split["labels"] = {}  # numbers, nearly all of them different
    notices = [f"notice: {notice}" for notice in config.notices()]
    print(json.dumps(found) if config.json else "\n".join([*notices, *dataset.report, *tables(found)]))


def figures(dataset: Dataset) -> dict[str, Any]:
    source = dataset.train.source
    notes = source.tally.notes
    dropped = {note.removeprefix("dropped: "): count for note, count in notes.items() if note.startswith("dropped: ")}
    lengths = dataset.train.lengths()
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, 9).astype(int))
    histogram = zip(itertools.pairwise(edges.tolist()), np.histogram(lengths, edges)[0].tolist(), strict=True)
    return {
        "rows_read": source.tally.rows_read,
        "rows_kept": source.tally.rows_kept,
        "rows_cut": sum(count for note, count in notes.items() if note.startswith("cut ")),
        "rows_dropped": sum(dropped.values()),
        "dropped": dropped,
        "splits": {name: _split(rows) for name in TITLES if (rows := getattr(dataset, name))},
        "histogram": [{"from": low, "to": high - 1, "rows": count} for (low, high), count in histogram],
        "shared": dataset.shared,
        "fingerprint": dataset.fingerprint(),
        "folder": source.folder and str(source.folder),
        "report": dataset.report,
    }


def _split(rows: Rows) -> dict[str, Any]:
    lengths, shards = rows.lengths(), rows.source.shards
    quantiles = np.quantile(lengths, [0, 0.5, 0.9, 0.99, 1], method="inverted_cdf").tolist()
    labels, codes = shards.categories("label")
    counts = np.bincount(codes[rows.numbers], minlength=len(labels))
    return {
        "rows": len(rows),
        "tokens": int(lengths.sum()),
        "trained_share": float(shards.trained_counts()[rows.numbers].sum() / lengths.sum()),
        "duplicates": len(rows) - len(np.unique(rows.digests())),
        "length": dict(zip(("min", "median", "p90", "p99", "max"), quantiles, strict=True)),
        "labels": {labels[n]: int(counts[n]) for n in np.argsort(-counts, kind="stable") if labels[n] and counts[n]},
    }


def tables(found: dict[str, Any]) -> list[str]:
    splits = found["splits"]
    lines = [
        "",
        f"{'':12}{'rows':>10}{'tokens':>14}{'trained':>9}{'duplicates':>12}   length: min, median, p90, p99, max",
    ]
    for name, split in splits.items():
        counts = "{rows:10,}{tokens:14,}{trained_share:9.0%}{duplicates:12,}".format(**split)
        lines.append(f"{TITLES[name]:12}{counts}   {', '.join(map(str, split['length'].values()))}")
    lines.append(f"Cut: {found['rows_cut']:,}. Dropped: {found['rows_dropped']:,}.")
    lines[-1] += f" Shared between splits: {sum(found['shared'].values()):,}."

    lines += ["", "Training rows by length"]
    tallest = max(bar["rows"] for bar in found["histogram"])
    for bar in found["histogram"]:
        lines.append("{from:7,} to {to:<7,}{rows:10,} ".format(**bar) + "#" * -(-40 * bar["rows"] // tallest))

    if labels := list(dict.fromkeys(label for split in splits.values() for label in split["labels"])):
        lines += ["", f"{f'{len(labels):,} labels':42}" + "".join(f"{TITLES[name]:>12}" for name in splits)]
        ends = labels if len(labels) <= SHOWN_LABELS else [*labels[: SHOWN_LABELS - 5], None, *labels[-5:]]
        for label in ends:
            counts = "".join(f"{split['labels'].get(label, 0):12,}" for split in splits.values())
            lines.append(f"{printable(' '.join(label.split()))[:40]:42}{counts}" if label else "... (--json has all)")
        if unseen := [label for label in labels if label not in splits["train"]["labels"]]:
            lines.append(printable(f"notice: {len(unseen):,} label(s) are not in the training rows, as {unseen[0]!r}."))
    return lines + [f"\nToken shards: {found['folder']}"] * bool(found["folder"])
