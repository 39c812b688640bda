"""--data.weights: what the sources are called, and from which of them each row is drawn.

Draws are numbered from the start of the run. A draw's source follows from its number and the weights, and its row
from the seed as well, so any step can be found again by number.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import PurePosixPath

import numpy as np

from loratrain import InputError
from loratrain.config import Data
from loratrain.prepare import in_memory
from loratrain.redaction import hidden

LEAST_SHARE = 1e-9
OF_SOURCE = ":"  # between a metric's name and a source's, as in val_loss:orders


class Mixture:
    """Interleaves sources evenly. Nothing is left to chance, so the shares hold in any stretch of draws."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]  # as typed, so that 0.7 0.3 is the same as 7 3
        self.shares = [weight / sum(exact) for weight in exact]
        # The largest source takes its part of all draws, the next its part of the rest, and so on.
        self.turns: list[tuple[int, int, int]] = []  # a source, and its part as numerator and denominator
        rest = Fraction(1)
        for source in sorted(range(len(exact)), key=exact.__getitem__, reverse=True):
            self.turns.append((source, *(self.shares[source] / rest).as_integer_ratio()))
            rest -= self.shares[source]

    def counts(self, draws: int) -> list[int]:
        """How many of the first so many draws each source gets."""
        counts = [0] * len(self.shares)
        for source, numerator, denominator in self.turns:
            counts[source] = (2 * draws * numerator + denominator) // (2 * denominator)  # rounded to the nearest
            draws -= counts[source]
        return counts

    def sources(self, first: int) -> Iterator[int]:
        """The source of each draw from the `first` on."""
        for before, after in itertools.pairwise(map(self.counts, itertools.count(first))):
            yield next(source for source, count in enumerate(after) if count > before[source])

    def rows(self, sizes: Sequence[int], seed: int | None, first: int) -> Iterator[tuple[int, int]]:
        """The source and the row of each draw from the `first` on. A source gives all its rows before any again."""
        drawn = self.counts(first)
        supplies = [_rounds(size, seed, source, drawn[source]) for source, size in enumerate(sizes)]
        for source in self.sources(first):
            yield source, next(supplies[source])

    def epoch_length(self, sizes: Sequence[int]) -> int:
        """The draws that it takes for every row of every source to come up."""
        spare = 0
        while True:
            length = max(math.ceil((size + spare) / share) for size, share in zip(sizes, self.shares, strict=True))
            if all(count >= size for count, size in zip(self.counts(length), sizes, strict=True)):
                return length
            spare += 1  # among many sources, rounding can leave one a row behind


def _rounds(size: int, seed: int | None, source: int, drawn: int) -> Iterator[int]:
    """A source's rows without end, shuffled anew each time round, less the first `drawn`."""
    rounds_done, place = divmod(drawn, size)
    for number in itertools.count(rounds_done):
        order = np.arange(size) if seed is None else np.random.default_rng([seed, number + 1, source]).permutation(size)
        yield from map(int, order[place:])
        place = 0


def mixture_of(data: Data) -> Mixture | None:
    """None unless there are several sources with weights."""
    weights = data.weights
    if weights and len(weights) != len(data.path):
        raise InputError(
            f"--data.weights has {len(weights)} value(s), and --data.path has {len(data.path)}. Give one for each "
            "path. Quote a glob, so that it stays one path."
        )
    for weight in weights:
        if not 0 < weight < math.inf:
            raise InputError(
                f"--data.weights must be finite and above 0, not {weight:g}. To do without a source, leave out its "
                "path and its weight."
            )
    if weights and min(weights) / max(weights) < LEAST_SHARE:
        raise InputError(f"--data.weights: {min(weights):g} is as good as 0 beside {max(weights):g}. Raise it.")
    return Mixture(weights) if len(weights) > 1 else None


def names_of(paths: Sequence[str]) -> list[str]:
    """For reports and metrics: each path's last word, with the one before it or a number where two would be alike."""
    words = [_words(path) or [f"source_{number}"] for number, path in enumerate(paths, start=1)]
    last_words = Counter(own[-1] for own in words)
    names = ["_".join(own[-2:]) if last_words[own[-1]] > 1 else own[-1] for own in words]
    if len(set(names)) < len(names):
        return [f"{own[-1]}_{number}" for number, own in enumerate(words, start=1)]
    return names


def of_source(source: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{name}{OF_SOURCE}{source}": value for name, value in metrics.items()}


def without_source(metric: str) -> str:
    return metric.partition(OF_SOURCE)[0]


def _words(path: str) -> list[str]:
    """One for each part of the path, without suffixes, wildcards and secrets. Rows in memory have none."""
    if in_memory.NAME.fullmatch(path):
        return []
    parts = PurePosixPath(re.sub(r"(://[^?#]*).*", r"\1", hidden(path))).parts  # less a URL's query
    stems = (re.sub(r"(\.[^\W\d]\w*)+$", "", part.lower()) for part in parts)
    words = ("_".join(re.findall(r"[^\W_]+", stem)) for stem in stems)
    return [word for word in words if word]
