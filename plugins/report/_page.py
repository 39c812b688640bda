"""One or more runs as a page of HTML, with no script and nothing to fetch."""

import contextlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import yaml

from loratrain import InputError
from loratrain.config import Config, dotted
from loratrain.plugins._services import final_metrics
from loratrain.plugins.report._chart import MOST_POINTS, Line, chart, number
from loratrain.prepare.aliases import BoundedLoader
from loratrain.redaction import hidden, safe_settings

COLOURS = ("#2a7ad2", "#e0701b", "#22996b", "#c8519b", "#8868d8", "#b39500", "#d84848", "#22a5bb", "#808890")
TITLES = {"loss": "Loss", "lr": "Learning rate", "tokens_per_s": "Tokens per second", "grad_norm": "Gradient norm"}
STYLE = """
:root { color-scheme: light dark; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin-top: 2em } h3 { font-size: 1em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 1.5em }
figure { margin: 0 } figcaption { font-weight: 600 } summary { cursor: pointer; margin: 1em 0 }
svg text { font-size: 12px; fill: currentColor; opacity: .75 } .grid { stroke: var(--faint) }
polyline { fill: none; stroke-width: 1.6; stroke-linejoin: round }
.validation { stroke-dasharray: 6 4; stroke-width: 2 }
.table { overflow-x: auto } table { border-collapse: collapse } .note { opacity: .75 }
td, th { text-align: left; vertical-align: top; padding: .25em 1.5em .25em 0; border-bottom: 1px solid var(--faint) }
td, pre { white-space: pre-wrap; overflow-wrap: anywhere } td:first-child { white-space: nowrap }
"""


@dataclass
class Shown:
    name: str
    settings: dict[str, Any]  # by dotted key
    result: dict[str, Any]
    curves: dict[str, list[tuple[float, float]]]

    @classmethod
    def read(cls, folder: Path, result: dict[str, Any] | None = None) -> "Shown":
        """From a run folder. One that is running, or was killed, has its result so far in its newest checkpoint."""
        try:
            settings = safe_settings(dotted(yaml.load((folder / "config.yaml").read_bytes(), BoundedLoader)))
        except (OSError, yaml.YAMLError, AttributeError):
            raise InputError(f"{folder} is no run folder: it has no readable config.yaml.") from None
        curves: dict[str, list[tuple[float, float]]] = {}
        path = folder / "metrics.jsonl"
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # a kill may have cut it short
                metrics = json.loads(line)
                step = int(metrics.pop("step"))
                for name, value in metrics.items():
                    if isinstance(value, int | float) and math.isfinite(value) and abs(value) < 1e100:
                        curves.setdefault(name, []).append((step, value))
        for path in [folder / "result.json", *sorted(folder.glob("checkpoints/step-*/checkpoint.json"))[-1:]]:
            with contextlib.suppress(OSError, ValueError, AttributeError):
                result = result or (found := json.loads(path.read_bytes())).get("result", found)
        last_step = max((points[-1][0] for points in curves.values()), default=0)
        name = hidden(folder.resolve().name)
        result = {"status": "unfinished", "step": last_step} | (result or {})
        if not all(isinstance(result.get(key, 0), int) for key in ("step", "total_steps")):
            raise InputError(f"{folder / 'result.json'} is damaged: its steps are no numbers. Move it away.")
        return cls(name, settings, result, curves)

    def facts(self) -> dict[str, Any]:
        result, speeds = self.result, sorted(speed for _, speed in self.curves.get("tokens_per_s", []))
        steps = f"{result['step']:,}" + (f" of {result['total_steps']:,}" if "total_steps" in result else "")
        facts = {"status": result["status"], "steps": steps, "model": self.settings.get("model.name") or "from scratch"}
        metrics = final_metrics(result | {"best": {}} if result.get("best") == result.get("last") else result)
        facts |= {name: number(value) for name, value in metrics.items()}
        facts |= {"tokens": number(sum(count for _, count in self.curves.get("tokens", [])))}
        facts |= {"median tokens/s": number(round(speeds[len(speeds) // 2], 1))} if speeds else {}
        chosen = result.get("chosen", {}) | {"ranks": result.get("ranks")}
        return facts | {name: chosen[name] for name in ("device", "precision", "ranks") if chosen.get(name)}


def table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """`head` is HTML, and the rows are text."""
    top = "".join(f"<th>{cell}</th>" for cell in head)
    body = "".join("<tr>" + "".join(f"<td>{escape(str(cell))}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="table"><table>{f"<tr>{top}</tr>" * bool(head)}{body}</table></div>'


def side_by_side(head: Sequence[str], columns: Sequence[dict[str, Any]], only_differing: bool = False) -> str:
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(as_text(column.get(name, "")) for column in columns)] for name in names]
    return table(head, [row for row in rows if not only_differing or len(set(row[1:])) > 1])


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def charts(runs: Sequence[Shown]) -> str:
    found = (name.removeprefix("val_") for run in runs for name in run.curves if name not in ("tokens", "loss_scale"))
    last_step = max((step for run in runs for points in run.curves.values() for step, _ in points), default=1)
    drawn = []
    for name in dict.fromkeys([*TITLES, *found]):
        lines = [
            Line(f"{run.name}: {prefix}{name}", colour(place), run.curves.get(prefix + name, []), bool(prefix))
            for prefix in ("", "val_")
            for place, run in enumerate(runs)
        ]
        drawn.append(chart(TITLES.get(name, name.replace("_", " ").capitalize()), lines, last_step))
    note = "By step. Solid is training, and dashed is validation."
    note += " Each point of a long curve is the mean of a stretch." * (last_step > MOST_POINTS)
    return (
        f'<p class="note">{note}</p><div class="charts">{"".join(drawn)}</div>'
        if any(drawn)
        else "<p>No steps yet.</p>"
    )


def colour(place: int) -> str:
    return COLOURS[place] if place < len(COLOURS) else f"hsl({place * 137 % 360} 55% 50%)"


def page(runs: Sequence[Shown]) -> str:
    several = len(runs) > 1
    title = f"{len(runs)} runs" if several else escape(runs[0].name)
    labels = [
        f'<span style="color:{colour(place)}">&#9632;</span> {escape(run.name)}' for place, run in enumerate(runs)
    ]
    head, settings = ["", *labels] * several, [run.settings for run in runs]
    parts = [f"<h1>{title}</h1>", side_by_side(head, [run.facts() for run in runs]), "<h2>Curves</h2>", charts(runs)]
    sections: dict[str, list[str]] = {"Data": [], "Samples": []}
    for label, run in zip(labels, runs, strict=True):
        heading = f"<h3>{label}</h3>" * several
        if lines := run.result.get("data"):
            sections["Data"].append(heading + "<pre>" + escape("\n".join(lines)) + "</pre>")
        if samples := run.result.get("samples"):
            rows = ([sample["step"], sample["prompt"], sample["answer"]] for sample in samples)
            sections["Samples"].append(heading + table(["Step", "Prompt", "Answer"], rows))
    parts += [f"<h2>{name}</h2>{''.join(content)}" for name, content in sections.items() if content]
    if several:
        parts += ["<h2>Settings that differ</h2>", side_by_side(head, settings, only_differing=True)]
    else:
        defaults = dotted(Config().saved())
        changed = {key: value for key, value in settings[0].items() if defaults.get(key, value) != value}
        parts += ["<h2>Settings</h2>", side_by_side(head, [changed])]
    parts.append(f"<details><summary>All settings</summary>{side_by_side(head, settings)}</details>")
    text = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title} - loratrain</title><style>{STYLE}</style></head><body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )
    return text.encode(errors="replace").decode()  # a file's name need not be UTF-8
