"""`loratrain preview`: the training examples, from the same shards that training reads."""

import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from loratrain import limits, printable
from loratrain.arguments import parse
from loratrain.config import Config
from loratrain.prepare import mixture_report
from loratrain.prepare.dataset import Dataset, prepare
from loratrain.prepare.examples import Example
from loratrain.prepare.tokenizer import Tokenizer

GREEN = "\x1b[1;32m"
DIM = "\x1b[2m"
PLAIN = "\x1b[0m"
USUAL_ROWS = 5  # examples, unless --rows says otherwise
Shown = tuple[Example, dict[str, Any]]  # with its source, if it is of a mixture


@dataclass
class PreviewConfig(Config):
    """Show which tokens of each training row are trained. Takes the flags of training."""

    json: bool = False
    """Print a line for each example: {"input_ids": [...], "trained": [0, 1, ...]}."""
    rows: int | None = limits(None, 1, 2**63)
    """How many examples to show. Default: 5, or all of them with --json."""


def main(argv: Sequence[str], prog: str) -> None:
    config = parse(argv, prog, PreviewConfig)
    dataset = prepare(config)
    print("\n".join(dataset.report), file=sys.stderr)
    task = config.objective
    with_labels = task.shows_labels or not task.needs_targets
    if config.json:
        _print_json(itertools.islice(_examples(config, dataset), config.rows), with_labels)
    elif config.rows or not dataset.train.mixture:
        _print_text(dataset, itertools.islice(_examples(config, dataset), config.rows or USUAL_ROWS), with_labels)
    else:
        _print_text(dataset, _of_every_source(config, dataset), with_labels)


def _examples(config: Config, dataset: Dataset) -> Iterator[Shown]:
    """In file order, or of a mixture the first epoch as training draws it."""
    rows = dataset.train
    if not rows.mixture:
        yield from ((example, {}) for example in rows)
        return
    sources = mixture_report.figures(config, rows)
    spans = rows.spans()
    seen = set()
    for index in itertools.islice(rows.drawn(config.data_seed), min(rows.epoch_length(), sys.maxsize)):
        if dataset.stream:  # only its first rows are here, and they would not come again so soon
            if index in seen:
                return
            seen.add(index)
        name = next(name for name, span in spans.items() if index in span)
        yield rows[index], {"source": name, "repeats": sources[name]["repeats_per_epoch"]}


def _of_every_source(config: Config, dataset: Dataset) -> list[Shown]:
    """The first draws, and a row of each source that is not among them."""
    shown = list(itertools.islice(_examples(config, dataset), USUAL_ROWS))
    names = {about["source"] for _, about in shown}
    others = [(rows[0], {"source": name}) for name, rows in dataset.train.by_source().items() if name not in names]
    return shown + others


def _print_json(examples: Iterable[Shown], with_labels: bool) -> None:
    for example, about in examples:
        line = {"input_ids": example.tokens.tolist(), "trained": example.trained.astype(int).tolist()}
        if example.starts:
            line["starts"] = example.starts
        if with_labels and example.label:
            line["label"] = example.label
        print(json.dumps(line | about))


def _print_text(dataset: Dataset, examples: Iterable[Shown], with_labels: bool) -> None:
    colour = _uses_colour()
    if colour:
        print(f"Trained tokens are {GREEN}green{PLAIN}; the rest are context.")
    else:
        print("Trained tokens are ⟦in brackets⟧.")
    for number, (example, about) in enumerate(examples, start=1):
        source = f", from {about['source']}" if about else ""
        print(f"\n--- Example {number}{source}: {len(example.tokens)} tokens, {example.trained.sum()} trained")
        texts = (highlight(sequence, dataset.encoder.tokenizer, colour) for sequence in example.sequences())
        print("\n--- against\n".join(texts))
        if example.label and (with_labels or not example.trained.any()):
            print(f"--- label: {printable(example.label)}")


def _uses_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))


def highlight(example: Example, tokenizer: Tokenizer, colour: bool) -> str:
    parts = []
    end = 0
    shown = ""
    for is_trained, span in itertools.groupby(example.trained):
        end += len(list(span))
        # Decoded from the row's start: some tokenizers drop a space that opens a piece.
        whole = tokenizer.decode(example.tokens[:end].tolist())
        text = printable(whole[len(shown) :])
        shown = whole
        if colour:
            parts.append((GREEN if is_trained else DIM) + text.replace("\n", "↵\n") + PLAIN)
        else:
            parts.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(parts)
