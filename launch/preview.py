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
from loratrain.prepare.dataset import prepare
from loratrain.prepare.examples import Example
from loratrain.prepare.tokenizer import Tokenizer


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
        for example in itertools.islice(dataset.train, config.rows):
            line = {"input_ids": example.tokens.tolist(), "trained": example.trained.astype(int).tolist()}
            label = example.label if not config.objective.needs_targets else ""
            more = {"starts": example.starts, "label": label}
            print(json.dumps(line | {name: value for name, value in more.items() if value}))
        return
    colour = (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))) and not os.environ.get("NO_COLOR")
    print("Trained tokens are " + ("\x1b[1;32mgreen\x1b[0m; the rest are context." if colour else "⟦in brackets⟧."))
    for number, example in enumerate(itertools.islice(dataset.train, config.rows or 5), start=1):
        print(f"\n--- Example {number}: {len(example.tokens)} tokens, {example.trained.sum()} trained")
        texts = (highlight(sequence, dataset.encoder.tokenizer, colour) for sequence in example.sequences())
        print("\n--- against\n".join(texts))
        if example.label and not example.trained.any():
            print(f"--- label: {printable(example.label)}")


def highlight(example: Example, tokenizer: Tokenizer, colour: bool) -> str:
    parts = []
    start, shown = 0, ""
    for trained, run in itertools.groupby(example.trained):
        start += len(list(run))
        # Decoded from the row's start: some tokenizers drop a space that opens a piece.
        whole = tokenizer.decode(example.tokens[:start].tolist())
        text, shown = printable(whole[len(shown) :]), whole
        if colour:
            parts.append(f"\x1b[{'1;32' if trained else '2'}m{text}\x1b[0m".replace("\n", "↵\n"))
        else:
            parts.append(f"⟦{text}⟧" if trained else text)
    return "".join(parts)
