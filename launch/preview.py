"""`loratrain preview`: the training examples, from the same shards that training reads."""

import itertools
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from loratrain import limits, printable
from loratrain.arguments import parse
from loratrain.config import Config
from loratrain.prepare.dataset import Dataset, prepare
from loratrain.prepare.examples import Example
from loratrain.prepare.tokenizer import Tokenizer

GREEN = "\x1b[1;32m"
DIM = "\x1b[2m"
PLAIN = "\x1b[0m"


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
    if config.json:
        _print_json(dataset, config.rows, with_labels=not config.objective.needs_targets)
    else:
        _print_text(dataset, config.rows or 5)


def _print_json(dataset: Dataset, count: int | None, with_labels: bool) -> None:
    for example in itertools.islice(dataset.train, count):
        line = {"input_ids": example.tokens.tolist(), "trained": example.trained.astype(int).tolist()}
        if example.starts:
            line["starts"] = example.starts
        if with_labels and example.label:
            line["label"] = example.label
        print(json.dumps(line))


def _print_text(dataset: Dataset, count: int) -> None:
    colour = _uses_colour()
    if colour:
        print(f"Trained tokens are {GREEN}green{PLAIN}; the rest are context.")
    else:
        print("Trained tokens are ⟦in brackets⟧.")
    for number, example in enumerate(itertools.islice(dataset.train, count), start=1):
        print(f"\n--- Example {number}: {len(example.tokens)} tokens, {example.trained.sum()} trained")
        texts = (highlight(sequence, dataset.encoder.tokenizer, colour) for sequence in example.sequences())
        print("\n--- against\n".join(texts))
        if example.label and not example.trained.any():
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
