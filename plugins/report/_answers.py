"""What the report shows of the score plugin's saved answers: the scores before and after, and what got worse."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from loratrain.plugins._direction import lower_is_better
from loratrain.plugins.report._chart import number
from loratrain.plugins.score import _saved
from loratrain.prepare.dataset import TITLES
from loratrain.prepare.outputs import ANSWERS

MOST_ROWS = 20  # that are shown of those that got worse
MOST_CHARACTERS = 1500  # of a text
DAMAGED = (KeyError, TypeError, ValueError, AttributeError, OSError)  # people edit these files


@dataclass
class WorseRow:
    row: int
    changes: str
    prompt: str
    expected: str
    before: str
    after: str


@dataclass
class Change:
    """Two models' answers to the same rows."""

    title: str
    before: str  # the first model, in words
    after: str
    files: list[str]
    rows: int
    scores: list[list[str]]  # each a name, the mean before and after, and any interval and verdict
    worse_count: int
    worse: list[WorseRow]
    warnings: list[str] = field(default_factory=list)


def changes_in(folder: Path, result: dict[str, Any]) -> list[Change]:
    found = []
    for read in (_in_training, _against_the_base):
        with contextlib.suppress(*DAMAGED):
            found += read(folder, result)
    return found


def _in_training(folder: Path, result: dict[str, Any]) -> list[Change]:
    """From the first validation to that of the exported step, or else to the last."""
    listed = result.get("answers", {}).get("val", {})  # a resume from another folder brings its list, and no files
    files = {int(step): name for step, name in listed.items() if (folder / ANSWERS / name).is_file()}
    if len(files) < 2:
        return []
    first = min(files)
    last = result["exported_step"] if result.get("exported_step") in files.keys() - {first} else max(files)
    before = {(record["row"], record["prompt"]): record for record in _saved.read(folder, files[first])}
    records = []
    for record in _saved.read(folder, files[last]):
        if earlier := before.get((record["row"], record["prompt"])):
            records.append(record | {"base_answer": earlier["answer"], "base_scores": earlier["scores"]})
    if not records:
        return []
    return [_change("Validation rows", f"Step {first:,}", f"Step {last:,}", [files[first], files[last]], records, {})]


def _against_the_base(folder: Path, result: dict[str, Any]) -> list[Change]:
    noted = _saved.noted_comparison(folder)
    records = _saved.read(folder, noted["answers"]) if noted else []
    if not records:
        return []
    split = noted["rows_used"]
    title = f"{TITLES.get(split, split).capitalize()} rows, against the base"
    after = "Trained" if noted["step"] is None else f"Step {noted['step']:,}"
    change = _change(title, "Base", after, [noted["answers"]], records, noted["against_base"])
    change.warnings = noted["warnings"]
    return [change]


def _change(
    title: str, before: str, after: str, files: list[str], records: list[_saved.Record], comparisons: dict[str, Any]
) -> Change:
    scores = []
    for name in dict.fromkeys(name for record in records for name in _scored_in_both(record)):
        both = [record for record in records if name in _scored_in_both(record)]
        means = [fmean(record[key][name] for record in both) for key in ("base_scores", "scores")]
        cells = [name, *(number(round(mean, 4)) for mean in means)]
        if name in comparisons:
            comparison = comparisons[name]
            low, high = comparison["interval"]
            cells += [f"{comparison['difference']:+.3f} ({low:+.3f} to {high:+.3f})", comparison["verdict"]]
        scores.append(cells)

    worse = [record for record in records if _fallen(record)]
    worse.sort(key=lambda record: -len(_fallen(record)))
    return Change(title, before, after, files, len(records), scores, len(worse), list(map(_shown, worse[:MOST_ROWS])))


def _scored_in_both(record: _saved.Record) -> list[str]:
    return [name for name in record["scores"] if name in record["base_scores"]]


def _fallen(record: _saved.Record) -> list[str]:
    """The scores that got worse."""
    names = []
    for name in _scored_in_both(record):
        gain = record["scores"][name] - record["base_scores"][name]
        if gain > 0 if lower_is_better(name) else gain < 0:
            names.append(name)
    return names


def _shown(record: _saved.Record) -> WorseRow:
    changes = [
        f"{name}: {number(record['base_scores'][name])} to {number(record['scores'][name])}" for name in _fallen(record)
    ]
    texts = [_shortened(record[key] or "") for key in ("prompt", "expected", "base_answer", "answer")]
    return WorseRow(record["row"], "\n".join(changes), *texts)


def _shortened(text: str) -> str:
    """Without its middle: a prompt ends with the question, and an answer with the result."""
    if len(text) <= MOST_CHARACTERS:
        return text
    return f"{text[: MOST_CHARACTERS // 3]} … {text[-2 * MOST_CHARACTERS // 3 :]}"
