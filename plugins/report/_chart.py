"""Line charts as SVG."""

import html
import math
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 250, 58, 18, 10, 28
MOST_POINTS = 400


@dataclass
class Line:
    label: str
    colour: str
    points: list[tuple[float, float]]
    is_validation: bool = False


def thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """A long curve, as the means of equal stretches."""
    size = math.ceil(len(points) / MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in stretch), fmean(y for _, y in stretch)) for stretch in stretches]


def ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    if high - low <= 1e-5 * abs(high) or high - low < 1e-30:
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    rough = max((high - low) / 5, least_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
    return [number * gap for number in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e7:
        digits, exponent = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:.5g}"


def chart(title: str, lines: list[Line], last_step: float) -> str:
    drawn = [(line, thinned(line.points)) for line in lines if line.points]
    if not drawn:
        return ""
    values = [y for _, points in drawn for _, y in points]
    across, up = ticks(0, max(1, last_step), 1), ticks(min(values), max(values))
    across, last_step = [step for step in across if step <= max(1, last_step)], max(1, last_step)

    def x_of(step: float) -> str:
        return f"{LEFT + step / last_step * (WIDTH - LEFT - RIGHT):.1f}"

    def y_of(value: float) -> str:
        return f"{TOP + (up[-1] - value) / (up[-1] - up[0]) * (HEIGHT - TOP - BOTTOM):.1f}"

    parts = [f'<text x="{x_of(step)}" y="{HEIGHT - 8}" text-anchor="middle">{number(step)}</text>' for step in across]
    for value in up:
        parts.append(f'<path class="grid" d="M{LEFT} {y_of(value)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y_of(value)}" dy="4" text-anchor="end">{number(value)}</text>')
    for line, points in drawn:
        path, label = " ".join(f"{x_of(x)},{y_of(y)}" for x, y in points), html.escape(line.label)
        kind = "validation" if line.is_validation else "training"
        parts.append(
            f'<polyline class="{kind}" stroke="{line.colour}" points="{path}"><title>{label}</title></polyline>'
        )
        for x, y in points if len(points) == 1 or (line.is_validation and len(points) <= 60) else ():
            tip = f"<title>{label}, step {number(x)}: {number(y)}</title>"
            parts.append(f'<circle cx="{x_of(x)}" cy="{y_of(y)}" r="3.5" fill="{line.colour}">{tip}</circle>')
    title = html.escape(title)
    picture = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}, by step">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{picture}</figure>"
