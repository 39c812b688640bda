"""Lays out line charts: axes, ticks and points, in pixels. page.html draws them as SVG."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

MOST_POINTS = 400  # of a curve; a longer one is averaged down
MOST_DOTS = 60  # a validation curve with more points has no dots

Point = tuple[float, float]  # a step and a value


class Frame(NamedTuple):
    """The picture's size, and the edges of the plot inside it."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int


FRAME = Frame(width=520, height=250, left=58, right=502, top=10, bottom=222)


@dataclass
class Line:
    label: str
    colour: str
    points: list[Point]
    is_validation: bool = False


@dataclass
class Tick:
    position: float
    label: str


@dataclass
class Dot:
    x: float
    y: float
    step: str
    value: str


@dataclass
class Curve:
    line: Line
    points: str  # as SVG takes them: "x,y x,y ..."
    dots: list[Dot]


@dataclass
class Chart:
    title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    curves: list[Curve]


def chart(title: str, lines: list[Line], last_step: float) -> Chart:
    """Each line must have a point."""
    last_step = max(1, last_step)
    drawn = [(line, thinned(line.points)) for line in lines]
    values = [value for _, points in drawn for _, value in points]
    marked_values = ticks(min(values), max(values))
    low, high = marked_values[0], marked_values[-1]

    def x_of(step: float) -> float:
        return round(FRAME.left + step / last_step * (FRAME.right - FRAME.left), 1)

    def y_of(value: float) -> float:
        return round(FRAME.top + (high - value) / (high - low) * (FRAME.bottom - FRAME.top), 1)

    curves = []
    for line, points in drawn:
        dots = [Dot(x_of(step), y_of(value), number(step), number(value)) for step, value in points]
        path = " ".join(f"{dot.x},{dot.y}" for dot in dots)
        shows_dots = len(dots) == 1 or (line.is_validation and len(dots) <= MOST_DOTS)
        curves.append(Curve(line, path, dots if shows_dots else []))
    x_ticks = [Tick(x_of(step), number(step)) for step in ticks(0, last_step, least_gap=1) if step <= last_step]
    y_ticks = [Tick(y_of(value), number(value)) for value in marked_values]
    return Chart(title, x_ticks, y_ticks, curves)


def thinned(points: list[Point]) -> list[Point]:
    """A long curve, as the means of equal stretches."""
    size = math.ceil(len(points) / MOST_POINTS)
    means = []
    for start in range(0, len(points), size):
        steps, values = zip(*points[start : start + size], strict=True)
        means.append((fmean(steps), fmean(values)))
    return means


def ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    is_flat = high - low <= 1e-5 * abs(high) or high - low < 1e-30
    if is_flat:
        low -= abs(low) / 10 or 1
        high += abs(high) / 10 or 1
    rough_gap = max((high - low) / 5, least_gap)
    power = 10.0 ** math.floor(math.log10(rough_gap))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough_gap * 0.999)
    first = math.floor(low / gap + 1e-9)
    last = math.ceil(high / gap - 1e-9)
    return [multiple * gap for multiple in range(first, last + 1)]


def number(value: float) -> str:
    """Short enough for an axis: 12,345 or 0.25 or 3e-4."""
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e7:
        digits, exponent = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:.5g}"
