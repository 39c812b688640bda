"""--data.weights under --data.stream: a stream for each source, which starts again whenever it ends."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator

from loratrain.prepare.examples import Example
from loratrain.prepare.mixture import Mixture
from loratrain.prepare.stream import Offer, Position, Stream
from loratrain.prepare.windows import Tally


class MixedStream:
    """Its position holds the number of draws, and each source's own position: None before its first draw."""

    def __init__(self, streams: dict[str, Stream], mixture: Mixture) -> None:
        self.streams = streams
        self.mixture = mixture
        self.files = [file for stream in streams.values() for file in stream.files]

    def check_length(self, world_size: int) -> None:
        for stream in self.streams.values():
            stream.check_length(world_size)

    def batches(
        self, size: int, rank: int, world_size: int, gather: Callable[[Offer], list[Offer]], position: Position | None
    ) -> Generator[tuple[list[Example], Position]]:
        """As `Stream.batches`, but no step is short."""
        drawn = position["drawn"] if position else 0
        positions = list(position["sources"]) if position else [None] * len(self.streams)
        order = self.mixture.sources(drawn)
        missing = 0  # of the source whose turn it is

        with contextlib.ExitStack() as stack:
            supplies = []
            for stream, start in zip(self.streams.values(), positions, strict=True):
                supply = stream.batches_of(lambda: missing, rank, world_size, gather, start)
                supplies.append(stack.enter_context(contextlib.closing(supply)))
            while True:
                sources = list(itertools.islice(order, size))
                taken = []
                for source, supply in enumerate(supplies):
                    examples: list[Example] = []
                    while missing := sources.count(source) - len(examples):  # a source's end cuts a batch short
                        more, positions[source] = next(supply)
                        examples += more
                    taken.append(iter(examples))
                drawn += size
                yield [next(taken[source]) for source in sources], self._position(drawn, positions)

    def _position(self, drawn: int, positions: list[Position | None]) -> Position:
        """Its epoch is that of the source that is furthest behind. `mixture` is for the run's result."""
        epochs = [own["epoch"] if own else 0 for own in positions]
        tally = dataclasses.asdict(sum((Tally(**own["tally"]) for own in positions if own), Tally()))
        sources = zip(self.streams, self.mixture.counts(drawn), epochs, strict=True)
        mixture = {name: {"drawn": count, "restarts": epoch} for name, count, epoch in sources}
        return {"epoch": min(epochs), "tally": tally, "mixture": mixture, "drawn": drawn, "sources": list(positions)}
