"""`loratrain predict`: a classifier's or a regression head's output for every row of a file."""

import csv
import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import torch
from tqdm import tqdm

from loratrain import InputError, printable, user_path
from loratrain.checkpoint.folder import naming_a_full_disk
from loratrain.config import Config, Data
from loratrain.launch import trained
from loratrain.plugins import Run
from loratrain.plugins._loading import load, scores
from loratrain.plugins.tasks._labelled import check_kind, encoder_for, read
from loratrain.prepare.dataset import past_positions
from loratrain.prepare.examples import Dropped, Example
from loratrain.prepare.layouts import MESSAGES, PROMPTS
from loratrain.prepare.sources import Sources
from loratrain.prepare.storage import as_json, whole_file
from loratrain.prepare.values import Raw, Row, as_text, plain_name, problem_with, to_row
from loratrain.prepare.windows import Converter

ROWS_AT_A_TIME = 256
FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?")


@dataclass
class PredictConfig(Config):
    """Add a prediction to each row: loratrain predict RUN | ADAPTER | MODEL --data.path FILE [--output FILE]."""

    output: str | None = None
    """A .csv or .jsonl file. Default: JSON lines on standard output."""


class Predictor:
    def __init__(self, run: Run) -> None:
        if not run.origin.head:
            raise InputError("This model has no head to predict with. For text, use loratrain generate.")
        self.run = run
        self.head = run.origin.head
        self.labels = self.head.labels
        self.names = ["prediction", "confidence"] if len(self.labels) > 1 else ["prediction"]  # of the new columns
        self.encoder = encoder_for(run)
        data = run.config.data
        sources = Sources(data, "--data.path", data.split)
        self.files = sources.find(data.path)
        self.remarks = dict.fromkeys(sources.remarks)  # in order, and each once

    def rows(self) -> Iterator[tuple[Row, Example | None]]:
        """Every row stays, in its place: one with no text gets no prediction."""
        converter = Converter(self.encoder, self.run.task, joined=False)
        for file in self.files:
            reader = converter.read(file)
            reader.keeps_blank_rows = True
            for place, raw in reader:
                yield self.read_row(raw, f"{file}, {place}")
            self.remarks |= dict.fromkeys(f"{file.name} {remark}." for remark in reader.remarks)

    def read_row(self, raw: Raw, place: str) -> tuple[Row, Example | None]:
        row: Row = {}
        try:
            row = to_row(raw)
            if is_blank(row, self.run.config.data):
                raise Dropped("the text is empty")
            return row, read(row, self.encoder, needs_label=False)
        except Dropped as reason:
            self.encoder.notes[f"no prediction: {reason}"] += 1
        except (InputError, UnicodeError) as error:
            if not self.run.config.data.skip_bad_rows:
                remedy = "To give such rows no prediction, add --data.skip-bad-rows."
                raise InputError(f"{place}: {problem_with(raw, error)} {remedy}") from None
            self.encoder.notes["no prediction: a bad row"] += 1
        return row, None

    def check(self) -> tuple[list[str], int]:
        """Reads every row, so that a bad one is found before the weights load. Returns the columns and the count."""
        columns: dict[str, None] = {}  # in order, and each once
        count = 0
        has_text = False
        too_long = []
        for row, example in self.rows():
            columns |= dict.fromkeys(row)
            count += 1
            if example is not None:
                has_text = True
                if len(example.tokens) > self.encoder.positions:
                    too_long.append(len(example.tokens))
        if has_text:
            check_kind(self.head, self.encoder.notes)
        notes = [f"{number:,} {note}" for note, number in self.encoder.notes.items()]
        print(printable("\n  ".join([f"{count:,} rows.", *notes, *self.remarks])), file=sys.stderr)
        if too_long:
            print(past_positions(self.run.origin, f"{len(too_long):,} row(s) are", max(too_long)), file=sys.stderr)
        return list(columns), count

    def predictions(self, names: list[str], count: int) -> Iterator[Row]:
        """Each row, with new columns of these names."""
        rows = iter(tqdm(self.rows(), total=count, unit=" rows", delay=2, leave=False, disable=None))
        while batch := list(itertools.islice(rows, ROWS_AT_A_TIME)):
            predictions = self.predict([example for _, example in batch], names)
            for (row, _), prediction in zip(batch, predictions, strict=True):
                yield row | prediction

    def predict(self, examples: list[Example | None], names: list[str]) -> list[Row]:
        """For each, the new columns alone."""
        present = [example for example in examples if example]
        outputs = iter(scores(self.run, present) if present else ())
        values = [self._prediction(next(outputs)) if example else [None] * len(names) for example in examples]
        return [dict(zip(names, own, strict=True)) for own in values]

    def _prediction(self, output: torch.Tensor) -> list[Any]:
        """A regression's number, or a class with its probability."""
        if len(self.labels) <= 1:
            return [float(output)]
        confidence, number = output.softmax(0).max(0)
        return [self.labels[int(number)], float(confidence)]


def is_blank(row: Row, data: Data) -> bool:
    """Whether all of it is empty or null, or else all the columns that could hold its text."""
    text_names = {plain_name(data.columns.input)} if data.columns.input else {*PROMPTS, *MESSAGES}
    names = [name for name in row if plain_name(name) in text_names]
    if data.template or not names:
        names = list(row)
    return all(_is_empty(row[name]) for name in names)


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == []


def cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text that begins like a formula. Numbers stay numbers."""
    if value is None:
        return ""
    is_plain = isinstance(value, str | int | float)
    text = as_text(value, "") if is_plain else json.dumps(value, ensure_ascii=False, default=str)
    if FORMULA.match(text) and not NUMBER.fullmatch(text):
        return "'" + text
    return text


def write(file: TextIO, rows: Iterator[Row], columns: list[str] | None) -> None:
    """CSV with these columns, or JSON lines if there are none."""
    if columns is None:
        file.writelines(json.dumps(as_json(row), ensure_ascii=False) + "\n" for row in rows)
        return
    file.write("\ufeff")  # or Excel would not take it for UTF-8
    csv.writer(file).writerow(map(cell, columns))
    csv.writer(file).writerows([cell(row.get(name)) for name in columns] for row in rows)


def holds_something_else(path: Path) -> bool:
    """Only earlier predictions are replaced. Their first line has a column of that name, as CSV or as JSON."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        line = file.readline()
    return bool(line) and not re.search(rb'prediction(": |(,(new_)*confidence)?\r\n)', line)


def main(argv: Sequence[str], prog: str) -> None:
    config = trained.parse_command(argv, prog, PredictConfig)
    if not config.data.path:
        raise InputError("There is nothing to predict. Give --data.path.")
    target = user_path(config.output or "-.jsonl")
    if target.suffix.lower() not in (".csv", ".jsonl") or not target.parent.is_dir() or target.is_dir():
        raise InputError(f"--output {target} must be a .csv or .jsonl file in a folder that exists.")
    predictor = Predictor(trained.start(config))
    if any(isinstance(file, Path) and file.resolve() == target.resolve() for file in predictor.files):
        raise InputError(f"--output {target} is the data itself. Choose another name.")
    if config.output and holds_something_else(target):
        raise InputError(f"--output {target} is there, and holds no predictions. Choose another name, or remove it.")

    columns, count = predictor.check()
    names = predictor.names
    while any(name in columns for name in names):
        names = [f"new_{name}" for name in names]
    load(predictor.run)
    rows = predictor.predictions(names, count)
    if not config.output:
        write(sys.stdout, rows, None)
        return
    with (
        naming_a_full_disk(target),
        whole_file(target) as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        write(file, rows, [*columns, *names] if target.suffix.lower() == ".csv" else None)
