"""What the plan needs to know of the data: how many tokens and keys a pass can have."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from loratrain import data
from loratrain.plugins import Run

SAMPLE_ROWS = 64  # that are packed to find a shared prefix
SAMPLE_TOKENS = 2**21  # fewer rows, if they are long


@dataclass(frozen=True)
class Lengths:
    """In tokens, before --context-parallel splits them. A pair counts as one row."""

    longest: int  # of the training rows
    longest_held_out: int
    held_out_tokens: int  # of all those rows
    sequences: int  # in a row; --data.max-length limits each
    rows_in_step: int  # on one rank, or on the ranks that share its rows
    step_tokens: float  # of those, in a long step
    prefix: int  # that opens every row
    keys_per_token: float  # beyond the prefix

    @classmethod
    def of(cls, run: Run) -> Lengths:
        config, dataset = run.config, run.dataset
        rows = dataset.train.typical()
        copies, added_tokens = run.task.growth
        lengths = rows.lengths() + added_tokens
        held_out = [split.lengths() + added_tokens for split in (dataset.val, dataset.test) if len(split)]

        count = min(SAMPLE_ROWS, max(2, int(SAMPLE_TOKENS / lengths.mean())))
        sample = [rows[number] for number in range(0, len(rows), max(1, len(rows) // count))]
        sequences = max(run.task.sequences_per_example, *(len(example.sequences()) for example in sample))
        shares_prefix = config.shares_prefix and run.architecture.can_share_prefix(dataset.encoder.max_length)
        prefix = data.shared_prefix(data.sequences_of(sample)) if shares_prefix else 0
        documents = data.pack(sample, shares_prefix).documents
        beyond_prefix = len(sample) * added_tokens - prefix

        groups = run.world_size // config.context_parallel
        rows_in_step = math.ceil(dataset.train.in_a_step(config.batch_size) * copies / groups)
        mean_tokens = prefix + rows_in_step * (lengths.mean() - prefix)
        longest_row = int(dataset.train.lengths().max()) + added_tokens
        longest = sequences * dataset.encoder.max_length if dataset.stream else longest_row
        return cls(
            longest=longest,
            longest_held_out=max((int(split.max()) for split in held_out), default=0),
            held_out_tokens=sum(int(split.sum()) for split in held_out),
            sequences=sequences,
            rows_in_step=rows_in_step,
            step_tokens=min(mean_tokens + 2 * lengths.std() * rows_in_step**0.5, rows_in_step * longest),
            prefix=prefix,
            keys_per_token=(sum(documents.key_lengths) + beyond_prefix) / (sum(documents.lengths) + beyond_prefix),
        )

    @property
    def longest_of_all(self) -> int:
        return max(self.longest, self.longest_held_out)

    def up_to(self, max_length: int) -> Lengths:
        """Under this --data.max-length: the rows are cut to it. Where it would cut none, all grow to it."""
        row = self.sequences * max_length
        full_step = self.rows_in_step * row
        if row >= self.longest_of_all:
            return dataclasses.replace(self, longest=row, step_tokens=full_step)
        return dataclasses.replace(
            self,
            longest=min(self.longest, row),
            longest_held_out=min(self.longest_held_out, row),
            step_tokens=min(self.step_tokens, full_step),
        )

    def training_passes(self, room: int) -> list[tuple[float, float]]:
        """The tokens and keys of the largest: rows that fill this room, and the longest row, which may go alone."""
        return [self._packed(min(room, self.step_tokens)), self._alone(self.longest)]

    def held_out_passes(self, room: int) -> list[tuple[float, float]]:
        if not self.longest_held_out:
            return []
        return [self._packed(min(room, self.held_out_tokens)), self._alone(self.longest_held_out)]

    def _packed(self, tokens: float) -> tuple[float, float]:
        return tokens, max(tokens, self.prefix + self.keys_per_token * (tokens - self.prefix))

    def _alone(self, tokens: int) -> tuple[float, float]:
        return tokens, tokens + min(tokens, self.prefix)
