"""What a sweep ends with: the ranking, the best trial's settings, a plot and a report."""

import contextlib
import math
from html import escape
from pathlib import Path

import yaml

from loratrain import InputError, printable
from loratrain.launch.sweep.space import Space
from loratrain.launch.sweep.trials import Trial, read_all, shown
from loratrain.plugins.report._chart import number, ticks
from loratrain.plugins.report._page import Shown, page
from loratrain.prepare.storage import write_json, write_text

IN_REPORT = 8  # the best trials, whose curves are laid over each other
COLUMNS = 3  # of panels in the plot
PANEL = 300  # pixels, wide and high
MARGIN = 55
AXIS_WIDTH = PANEL - MARGIN - 20
AXIS_HEIGHT = PANEL - 1.5 * MARGIN
ORANGE = "#e0701b"
BLUE = "#2a7ad2"


def summarise(space: Space, output: Path) -> tuple[str, bool]:
    """Writes the ranking, the plot, the report and best.yaml. Returns the table, and whether any trial has a score."""
    scored: list[tuple[Trial, float]] = []
    unscored: list[Trial] = []
    for trial in read_all(output).values():
        score = trial.score(output, space.metric)
        if score is None:
            unscored.append(trial)
        else:
            scored.append((trial, score))
    scored.sort(key=lambda pair: space.sign * pair[1])
    ranked = [*scored, *((trial, None) for trial in unscored)]

    table = _table(space, ranked, output)
    write_text(output / "ranking.txt", table + "\n")
    listed = [
        {"trial": trial.number, "score": score, "settings": trial.settings, "error": trial.error}
        for trial, score in ranked
    ]
    write_json(output / "ranking.json", {"metric": space.metric, "trials": listed})
    if scored:
        folders = [trial.folder(output) for trial, _ in scored]
        best = yaml.safe_load((folders[0] / "config.yaml").read_bytes()) | {"output_dir": None}
        write_text(output / "best.yaml", yaml.safe_dump(best, sort_keys=False, allow_unicode=True))
        write_text(output / "sweep.svg", plot(space, space.varied, scored))
        with contextlib.suppress(InputError):
            write_text(output / "report.html", page([Shown.read(folder) for folder in folders[:IN_REPORT]]))
    return table, bool(scored)


def _table(space: Space, ranked: list[tuple[Trial, float | None]], output: Path) -> str:
    rows = [["rank", "trial", space.metric, *space.varied, ""]]
    for rank, (trial, score) in enumerate(ranked, start=1):
        name = trial.folder(output).name
        values = [" ".join(shown(trial.settings[key]).split()) for key in space.varied]
        if score is None:
            rows.append(["-", name, "-", *values, _why_unscored(trial, output)])
        else:
            rows.append([str(rank), name, f"{score:.6g}", *values, ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return printable("\n".join(lines))


def _why_unscored(trial: Trial, output: Path) -> str:
    if trial.error:
        return f"failed: {trial.error}"
    return "no score" if trial.is_done(output) else "unfinished"


# --- The plot --------------------------------------------------------------------------------------


def plot(space: Space, keys: list[str], scored: list[tuple[Trial, float]]) -> str:
    """An SVG of the metric against each parameter, on the scale that it was drawn from. The best trial is orange."""
    panels = []
    for place, key in enumerate(keys):
        row, column = divmod(place, COLUMNS)
        panels.append(f'<g transform="translate({column * PANEL} {row * PANEL})">{_panel(space, key, scored)}</g>')
    width = PANEL * max(1, min(COLUMNS, len(keys)))
    height = PANEL * max(1, math.ceil(len(keys) / COLUMNS))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(panels)}</svg>\n'
    )


def _panel(space: Space, key: str, scored: list[tuple[Trial, float]]) -> str:
    parameter = space.parameters[key]
    marks_each_value = 0 < len(parameter.values) <= 12
    x_ticks = parameter.middles() if marks_each_value else [0.02, 0.34, 0.66, 0.98]  # quantiles
    scores = [score for _, score in scored]
    y_ticks = ticks(min(scores), max(scores))

    def x_of(quantile: float) -> float:
        return MARGIN + quantile * AXIS_WIDTH

    def y_of(score: float) -> float:
        return round(MARGIN / 2 + (y_ticks[-1] - score) / (y_ticks[-1] - y_ticks[0]) * AXIS_HEIGHT, 1)

    parts = []
    for tick in y_ticks:
        parts.append(f'<path stroke="#ddd" d="M{MARGIN} {y_of(tick)}h{AXIS_WIDTH}"/>')
        parts.append(_label(MARGIN - 6, y_of(tick) + 4, number(tick), "end"))
    for tick in x_ticks:
        value = parameter.at(tick)
        text = f"{value:.2g}" if isinstance(value, float) and not marks_each_value else shown(value)
        parts.append(_label(x_of(tick), PANEL - MARGIN + 18, text[: 40 // len(x_ticks)]))
    parts.append(_label(x_of(0.5), PANEL - 15, key))
    parts.append(_label(MARGIN, 15, space.metric, "start"))

    best, _ = scored[0]
    for trial, score in reversed(scored):  # so that the best lies on top
        quantile = trial.point[key]
        if marks_each_value:
            quantile = next((tick for tick in x_ticks if parameter.at(tick) == trial.settings[key]), quantile)
        parts.append(
            f'<circle cx="{x_of(quantile):.1f}" cy="{y_of(score)}" r="4.5" fill-opacity=".8" '
            f'fill="{ORANGE if trial is best else BLUE}"><title>trial {trial.number}</title></circle>'
        )
    return "".join(parts)


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    one_line = " ".join(printable(text).split())
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(one_line)}</text>'
