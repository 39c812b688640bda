"""Compares two models' scores on the same rows.

The interval is that of the mean difference, after two made-up rows are added: one as much better as a row can be, and
one as much worse. For scores of 0 and 1 that is Bonett and Price's adjusted Wald interval. Other scores get
Student's t in place of z. Without the two rows, a few that happen to agree would give an interval of no width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pstdev

from loratrain.plugins._direction import lower_is_better

Z = NormalDist().inv_cdf(0.975)


@dataclass
class Comparison:
    rows: int  # that both models have a score for
    difference: float  # the mean of the model's score less the base's
    interval: tuple[float, float]  # 95%
    better: int  # rows
    worse: int
    verdict: str


def compare(metric: str, scores: Sequence[float], base_scores: Sequence[float]) -> Comparison:
    differences = [score - base for score, base in zip(scores, base_scores, strict=True)]
    low, high = interval(differences, [*scores, *base_scores])
    sign = -1 if lower_is_better(metric) else 1
    if low <= 0 <= high:
        verdict = "no clear difference from the base: it may be noise"
    elif sign * low > 0:
        verdict = "better than the base, by more than noise"
    else:
        verdict = "worse than the base, by more than noise"
    better = sum(sign * difference > 0 for difference in differences)
    worse = sum(sign * difference < 0 for difference in differences)
    return Comparison(len(differences), fmean(differences), (low, high), better, worse, verdict)


def interval(differences: Sequence[float], scores: Sequence[float]) -> tuple[float, float]:
    """Where the `scores` are not all between 0 and 1, the largest difference stands for what a row can change by."""
    are_shares = min(scores) >= 0 and max(scores) <= 1
    largest = 1.0 if are_shares else max(map(abs, differences)) or max(scores) - min(scores)
    padded = [*differences, largest, -largest]
    middle = fmean(padded)
    quantile = Z if set(scores) <= {0, 1} else t_quantile(len(padded) - 1)
    half_width = quantile * pstdev(padded) / math.sqrt(len(padded))
    if are_shares:
        return max(-1.0, middle - half_width), min(1.0, middle + half_width)
    return middle - half_width, middle + half_width


def t_quantile(degrees_of_freedom: int) -> float:
    """At 97.5%, by the Cornish-Fisher expansion around z. It is within 1% from 2 degrees of freedom."""
    terms = (Z, 2.37227, 2.82250, 2.55585, 1.58953)
    return math.fsum(term / degrees_of_freedom**power for power, term in enumerate(terms))
