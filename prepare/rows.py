"""The rows of a split: those of one set of files, or under --data.weights those of several sources."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from loratrain.prepare import storage
from loratrain.prepare.cache import Prepared
from loratrain.prepare.examples import Example
from loratrain.prepare.mixture import Mixture
from loratrain.prepare.shards import Shards
from loratrain.prepare.windows import Tally

TYPICAL_ROWS = 100_000  # that stand for a mixture's epoch, which can be far longer than its sources


class Combined(Prepared):
    """Sources that were prepared apart, numbered as if they were laid end to end."""

    def __init__(self, parts: Mapping[str, Prepared]) -> None:
        self.names = list(parts)
        self.parts = list(parts.values())
        self.first_rows = np.cumsum([0, *(len(part.shards) for part in self.parts)])
        shards = Shards([batch for part in self.parts for batch in part.shards.batches])
        content = storage.key([part.content for part in self.parts])
        super().__init__(shards, content, sum((part.tally for part in self.parts), Tally()), remarks=[])

    def example(self, number: int) -> Example:
        part = int(np.searchsorted(self.first_rows, number, side="right")) - 1
        return self.parts[part].example(number - self.first_rows[part])


@dataclass
class Rows:
    """Some of the prepared examples, in file order. Each is here once, however often a mixture draws it."""

    source: Prepared
    numbers: np.ndarray
    mixture: Mixture | None = field(default=None, kw_only=True)  # of training rows under --data.weights

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Example:
        return self.source.example(self.numbers[index])

    def __iter__(self) -> Iterator[Example]:
        return map(self.source.example, self.numbers)

    def lengths(self) -> np.ndarray:
        return self.source.shards.lengths().take(self.numbers)

    def digests(self) -> np.ndarray:
        return self.source.shards.digests().take(self.numbers)

    def spans(self) -> dict[str, range]:
        """By a source's name, the indices of its rows. Empty where there is only one."""
        if not isinstance(self.source, Combined):
            return {}
        bounds = np.searchsorted(self.numbers, self.source.first_rows).tolist()
        return dict(zip(self.source.names, itertools.starmap(range, itertools.pairwise(bounds)), strict=True))

    def by_source(self) -> dict[str, "Rows"]:
        """The opposite of `combined`. Empty where there is only one."""
        if not isinstance(self.source, Combined):
            return {}
        parts = zip(self.spans().items(), self.source.parts, self.source.first_rows, strict=False)
        return {name: Rows(part, self.numbers[span.start : span.stop] - first) for (name, span), part, first in parts}

    def epoch_length(self) -> int:
        """How many rows an epoch draws."""
        if not self.mixture:
            return len(self)
        return self.mixture.epoch_length([len(span) for span in self.spans().values()])

    def in_a_step(self, batch_size: int) -> int:
        """A mixture fills every step, however few its rows."""
        return batch_size if self.mixture else min(batch_size, len(self))

    def drawn(self, seed: int | None, first: int = 0) -> Iterator[int]:
        """Of a mixture: the index of each row that is drawn, from the `first` draw on and without end."""
        assert self.mixture
        spans = list(self.spans().values())
        for source, row in self.mixture.rows([len(span) for span in spans], seed, first):
            yield spans[source][row]

    def typical(self) -> "Rows":
        """For estimates: rows among which each source has the share that it has of a step."""
        if not self.mixture:
            return self
        counts = self.mixture.counts(min(self.epoch_length(), TYPICAL_ROWS))
        spans = zip(self.spans().values(), counts, strict=True)
        indices = [np.linspace(span.start, span.stop, count, endpoint=False).astype(int) for span, count in spans]
        return Rows(self.source, self.numbers[np.concatenate(indices)])


def combined(sources: Mapping[str, Rows]) -> Rows:
    """The rows of all these sources, in turn."""
    if len(sources) == 1:
        return next(iter(sources.values()))
    whole = Combined({name: rows.source for name, rows in sources.items()})
    numbers = [rows.numbers + first for rows, first in zip(sources.values(), whole.first_rows, strict=False)]
    return Rows(whole, np.concatenate(numbers))
