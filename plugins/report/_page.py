"""Reads run folders, and fills page.html with them: one file, with no script and nothing to fetch."""

import contextlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median_high
from typing import Any

import jinja2
import yaml

from loratrain import InputError
from loratrain.config import Config
from loratrain.config_keys import dotted
from loratrain.plugins._services import final_metrics
from loratrain.plugins.report._answers import Change, changes_in
from loratrain.plugins.report._chart import FRAME, MOST_POINTS, Chart, Line, Point, chart, number
from loratrain.prepare.aliases import BoundedLoader
from loratrain.redaction import hidden, safe_settings

# Read now, as the code is, so that an edit of the checkout does not reach a run that is under way.
TEMPLATE = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
COLOURS = ("#2a7ad2", "#e0701b", "#22996b", "#c8519b", "#8868d8", "#b39500", "#d84848", "#22a5bb", "#808890")
TITLES = {"loss": "Loss", "lr": "Learning rate", "tokens_per_s": "Tokens per second", "grad_norm": "Gradient norm"}
NOT_CHARTED = ("tokens", "loss_scale")

Rows = dict[str, list[str]]  # by name, a value for each run


@dataclass
class Shown:
    """A run, as the report shows it."""

    name: str
    settings: dict[str, Any]  # by dotted key
    result: dict[str, Any]
    curves: dict[str, list[Point]]
    changes: list[Change] = field(default_factory=list)  # in the answers that the score plugin saved

    @classmethod
    def read(cls, folder: Path, result: dict[str, Any] | None = None) -> "Shown":
        settings = _read_settings(folder)
        curves = _read_curves(folder / "metrics.jsonl")
        last_step = max((points[-1][0] for points in curves.values()), default=0)
        result = {"status": "unfinished", "step": last_step} | (result or _read_result(folder))
        if not all(isinstance(result.get(key, 0), int) for key in ("step", "total_steps")):
            raise InputError(f"{folder / 'result.json'} is damaged: its steps are no numbers. Move it away.")
        return cls(hidden(folder.resolve().name), settings, result, curves, changes_in(folder, result))

    def without_rows(self) -> "Shown":
        """With the scores, and none of the held-out rows' text."""
        return replace(self, changes=[replace(change, worse=[]) for change in self.changes])

    def facts(self, is_alone: bool = True) -> dict[str, Any]:
        """The table at the top of the page. Beside other runs, a row that is left out would be a blank cell."""
        result = self.result
        steps = f"{result['step']:,}"
        if "total_steps" in result:
            steps += f" of {result['total_steps']:,}"
        facts = {
            "status": result["status"],
            "steps": steps,
            "model": self.settings.get("model.name") or "from scratch",
        }

        if is_alone and result.get("best") == result.get("last"):  # not the same figures twice
            result = result | {"best": {}}
        for name, value in final_metrics(result).items():
            facts[name] = number(value)

        facts["tokens"] = number(sum(count for _, count in self.curves.get("tokens", [])))
        speeds = [speed for _, speed in self.curves.get("tokens_per_s", [])]
        if speeds:
            facts["median tokens/s"] = number(round(median_high(speeds), 1))

        chosen = result.get("chosen", {}) | {"ranks": result.get("ranks")}
        for name in ("device", "precision", "ranks"):
            if chosen.get(name):
                facts[name] = chosen[name]
        return facts


def _read_settings(folder: Path) -> dict[str, Any]:
    try:
        saved = yaml.load((folder / "config.yaml").read_bytes(), BoundedLoader)
        settings: dict[str, Any] = safe_settings(dotted(saved))
    except (OSError, yaml.YAMLError, AttributeError):
        raise InputError(f"{folder} is no run folder: it has no readable config.yaml.") from None
    return settings


def _read_curves(path: Path) -> dict[str, list[Point]]:
    if not path.exists():
        return {}
    curves: dict[str, list[Point]] = {}
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # a kill may have cut it short
            metrics = json.loads(line)
            step = int(metrics.pop("step"))
            for name, value in metrics.items():
                if isinstance(value, int | float) and math.isfinite(value) and abs(value) < 1e100:
                    curves.setdefault(name, []).append((step, value))
    return curves


def _read_result(folder: Path) -> dict[str, Any]:
    """A run that is under way, or was killed, has its result so far in its newest checkpoint."""
    newest_checkpoint = sorted(folder.glob("checkpoints/step-*/checkpoint.json"))[-1:]
    for path in [folder / "result.json", *newest_checkpoint]:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            content = json.loads(path.read_bytes())
            result: dict[str, Any] = content.get("result", content)
            if result:
                return result
    return {}


def page(runs: Sequence[Shown]) -> str:
    columns = [
        {
            "name": run.name,
            "colour": _colour(index),
            "data": run.result.get("data"),
            "samples": run.result.get("samples"),
            "changes": run.changes,
        }
        for index, run in enumerate(runs)
    ]
    all_settings = _side_by_side([run.settings for run in runs])
    if len(runs) > 1:
        title = f"{len(runs)} runs"
        notable_settings = {key: values for key, values in all_settings.items() if len(set(values)) > 1}
    else:
        title = runs[0].name
        notable_settings = _side_by_side([_without_defaults(runs[0].settings)])

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    last_step = _last_step(runs)
    text = environment.from_string(TEMPLATE).render(
        title=title,
        columns=columns,
        facts=_side_by_side([run.facts(is_alone=len(runs) == 1) for run in runs]),
        charts=_charts(runs, last_step),
        frame=FRAME,
        is_thinned=last_step > MOST_POINTS,
        notable_settings=notable_settings,
        all_settings=all_settings,
    )
    return text.encode(errors="replace").decode()  # a file's name need not be UTF-8


def _side_by_side(columns: Sequence[dict[str, Any]]) -> Rows:
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [_as_text(column.get(name, "")) for column in columns] for name in names}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    defaults = dotted(Config().saved())
    return {key: value for key, value in settings.items() if key in defaults and value != defaults[key]}


def _last_step(runs: Sequence[Shown]) -> float:
    curves = [points for run in runs for points in run.curves.values()]
    return max((step for points in curves for step, _ in points), default=1)


def _charts(runs: Sequence[Shown], last_step: float) -> list[Chart]:
    """One for each metric, the usual ones first."""
    logged = [name for run in runs for name in run.curves]
    metrics = [*TITLES, *(name.removeprefix("val_") for name in logged if name not in NOT_CHARTED)]
    charts = []
    for metric in dict.fromkeys(metrics):
        lines = _lines(runs, metric, is_validation=False) + _lines(runs, f"val_{metric}", is_validation=True)
        if lines:
            title = TITLES.get(metric, metric.replace("_", " ").capitalize())
            charts.append(chart(title, lines, last_step))
    return charts


def _lines(runs: Sequence[Shown], metric: str, is_validation: bool) -> list[Line]:
    return [
        Line(f"{run.name}: {metric}", _colour(index), run.curves[metric], is_validation)
        for index, run in enumerate(runs)
        if run.curves.get(metric)
    ]


def _colour(index: int) -> str:
    if index < len(COLOURS):
        return COLOURS[index]
    return f"hsl({index * 137 % 360} 55% 50%)"  # the golden angle keeps neighbours apart
