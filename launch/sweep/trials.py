"""A sweep's trials, as its folder has them, and the ranking that it ends with."""

import contextlib
import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path
from typing import Any

import yaml

from loratrain import InputError, printable, suggestion
from loratrain.config import flag
from loratrain.launch.jobs import result_in
from loratrain.launch.sweep.space import Point, Space
from loratrain.plugins._services import SUCCESSES, final_metrics
from loratrain.plugins.report._chart import number, ticks
from loratrain.plugins.report._page import Shown, page
from loratrain.prepare.storage import write_json, write_text

PANEL, MARGIN, COLUMNS = 300, 55, 3
IN_REPORT = 8  # the best trials, whose curves are laid over each other


@dataclass
class Trial:
    """Saved beside its run folder before it starts, so an interrupted one goes on with the same settings."""

    number: int
    point: Point
    settings: dict[str, Any]
    error: str = ""

    def folder(self, output: Path) -> Path:
        return output / f"trial-{self.number:03d}"

    def save(self, output: Path) -> None:
        write_json(self.folder(output).with_suffix(".json"), asdict(self))

    def words(self) -> list[str]:
        return [f"{key}={shown(value)}" for key, value in self.settings.items()]

    def flags(self) -> list[str]:
        """A word would split a list's items at their commas."""
        flags = []
        for word, (key, value) in zip(self.words(), self.settings.items(), strict=True):
            items = [",".join(x) if isinstance(x, list) else str(x) for x in value] if isinstance(value, list) else []
            flags += [flag(key), *items] if items else [word]
        return flags

    def is_done(self, output: Path) -> bool:
        return not self.error and result_in(self.folder(output)).get("status") in SUCCESSES

    def metrics(self, output: Path) -> dict[str, float | None]:
        """Each at its last value, which is what W&B goes by too. None where that is not finite."""
        if not self.is_done(output):
            return {}
        run = Shown.read(self.folder(output))
        metrics = {name: points[-1][1] for name, points in run.curves.items()} | final_metrics(run.result)
        return dict(metrics | run.result.get("last", {}) | run.result.get("test", {}))

    def score(self, output: Path, metric: str) -> float | None:
        return self.metrics(output).get(metric)


def check_metric(metric: str, trials: Iterable[Trial], output: Path) -> None:
    known: dict[str, Any] = {}
    for trial in trials:
        known |= trial.metrics(output)
        if metric in known:
            return
    if known:
        raise InputError(f"No metric {metric}.{suggestion(metric, known)} There are: {', '.join(known)}.")


def shown(value: Any) -> str:
    return f"[{','.join(map(shown, value))}]" if isinstance(value, list) else str(value)


def read_all(output: Path) -> dict[int, Trial]:
    trials = []
    for path in output.glob("trial-*.json"):
        if not path.stem.removeprefix("trial-").isdigit():
            continue
        try:
            trials.append(Trial(**json.loads(path.read_bytes())))
        except (OSError, ValueError, TypeError):
            raise InputError(f"{path} is damaged. Remove it and its folder, and that trial runs again.") from None
    return {trial.number: trial for trial in sorted(trials, key=lambda trial: trial.number)}


def summarise(space: Space, output: Path) -> tuple[str, bool]:
    """Writes the ranking, the plot, the report and best.yaml. Returns the table, and whether any trial has a score."""
    trials = list(read_all(output).values())
    scores = {trial.number: score for trial in trials if (score := trial.score(output, space.metric)) is not None}
    trials.sort(key=lambda trial: space.sign * scores.get(trial.number, space.sign * math.inf))
    keys = [key for key, parameter in space.parameters.items() if len(parameter.values) != 1]
    rows = [["rank", "trial", space.metric, *keys, ""]]
    for rank, trial in enumerate(trials, 1):
        state = f"failed: {trial.error}" if trial.error else "no score" if trial.is_done(output) else "unfinished"
        values = [" ".join(shown(trial.settings[key]).split()) for key in keys]
        if trial.number in scores:
            rows.append([str(rank), trial.folder(output).name, f"{scores[trial.number]:.6g}", *values, ""])
        else:
            rows.append(["-", trial.folder(output).name, "-", *values, state])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    write_text(output / "ranking.txt", table + "\n")
    listed = [
        {"trial": t.number, "score": scores.get(t.number), "settings": t.settings, "error": t.error} for t in trials
    ]
    write_json(output / "ranking.json", {"metric": space.metric, "trials": listed})
    if scored := trials[: len(scores)]:
        best = yaml.safe_load((scored[0].folder(output) / "config.yaml").read_bytes()) | {"output_dir": None}
        write_text(output / "best.yaml", yaml.safe_dump(best, sort_keys=False, allow_unicode=True))
        write_text(output / "sweep.svg", plot(space, keys, [(trial, scores[trial.number]) for trial in scored]))
        with contextlib.suppress(InputError):
            write_text(output / "report.html", page([Shown.read(trial.folder(output)) for trial in scored[:IN_REPORT]]))
    return table, bool(scored)


def plot(space: Space, keys: list[str], scored: list[tuple[Trial, float]]) -> str:
    """The metric against each parameter, on the scale that it was drawn from. The best trial is orange."""
    up, inner, parts = ticks(min(y for _, y in scored), max(y for _, y in scored)), PANEL - 2 * MARGIN, []

    def y_of(value: float) -> float:
        return round(MARGIN / 2 + (up[-1] - value) / (up[-1] - up[0]) * (inner + MARGIN / 2), 1)

    def label(x: float, y: float, text: str, anchor: str = "middle") -> str:
        return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(" ".join(printable(text).split()))}</text>'

    for place, key in enumerate(keys):
        parameter, width = space.parameters[key], PANEL - MARGIN - 20
        is_short = 0 < len(parameter.values) <= 12
        marks = [parameter.middle_of(n) for n in range(len(parameter.values))] if is_short else [0.02, 0.34, 0.66, 0.98]
        parts.append(f'<g transform="translate({place % COLUMNS * PANEL} {place // COLUMNS * PANEL})">')
        for value in up:
            parts.append(f'<path stroke="#ddd" d="M{MARGIN} {y_of(value)}h{width}"/>')
            parts.append(label(MARGIN - 6, y_of(value) + 4, number(value), "end"))
        for mark in marks:
            value = parameter.at(mark)
            text = f"{value:.2g}" if isinstance(value, float) and not is_short else shown(value)
            parts.append(label(MARGIN + mark * width, PANEL - MARGIN + 18, text[: 40 // len(marks)]))
        parts.append(label(MARGIN + width / 2, PANEL - 15, key) + label(MARGIN, 15, space.metric, "start"))
        for rank, (trial, score) in reversed(list(enumerate(scored))):
            x = next((x for x in marks if is_short and parameter.at(x) == trial.settings[key]), trial.point[key])
            parts.append(
                f'<circle cx="{MARGIN + x * width:.1f}" cy="{y_of(score)}" r="4.5" fill-opacity=".8" '
                f'fill="{"#2a7ad2" if rank else "#e0701b"}"><title>trial {trial.number}</title></circle>'
            )
        parts.append("</g>")
    size = (
        f'width="{PANEL * max(1, min(COLUMNS, len(keys)))}" height="{PANEL * max(1, math.ceil(len(keys) / COLUMNS))}"'
    )
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return f'{opening}<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>\n'
