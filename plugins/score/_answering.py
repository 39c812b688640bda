"""Samples an answer to each question. All ranks call this together.

Which prompts are decoded together depends on the prompts alone, and whole batches are dealt to the ranks. So neither
the ranks nor --micro-tokens change a rounding error, which could tip a close choice of token.
"""

from collections.abc import Callable, Sequence

import numpy as np
from tqdm import tqdm

from loratrain.backends.ranks import from_all_ranks
from loratrain.plugins import Run, _decoding
from loratrain.plugins.score._questions import Question
from loratrain.plugins.tasks import _sampling
from loratrain.prepare.examples import Example

PROMPT_TOKENS = 4096  # the most that one pass reads, unless a single prompt is longer


def batches_by_length(lengths: Sequence[int], at_a_time: int) -> list[list[int]]:
    """The prompts' numbers. By length, since each row of a batch takes as much of the cache as its longest."""
    batches: list[list[int]] = []
    tokens = 0
    for number in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not batches or len(batches[-1]) == at_a_time or tokens + lengths[number] > PROMPT_TOKENS:
            batches.append([])
            tokens = 0
        batches[-1].append(number)
        tokens += lengths[number]
    return batches


class Sampler:
    def __init__(self, questions: Sequence[Question], max_tokens: int, temperature: float, at_a_time: int) -> None:
        self.max_tokens = max_tokens
        self.temperature = temperature
        self.at_a_time = at_a_time
        self.rows = [question.row for question in questions]
        self.prompts = [
            Example(np.array(question.prompt, np.int32), np.zeros(len(question.prompt), bool)) for question in questions
        ]
        self.batches = batches_by_length([len(question.prompt) for question in questions], at_a_time)

    def cache_bytes(self, run: Run) -> int:
        """Of the largest batch."""
        sizes = [(len(batch), len(self.prompts[batch[-1]].tokens) + self.max_tokens) for batch in self.batches]
        return max((_decoding.cache_bytes(run, rows, longest) for rows, longest in sizes), default=0)

    def answers(self, run: Run, is_cancelled: Callable[[], bool]) -> list[list[int]] | None:
        """Each with the token that ends it. `is_cancelled` is asked before each pass. None if it says so."""
        by_number: dict[int, list[int]] = {}
        hidden = None if run.rank == 0 else True  # None shows it only on a terminal
        with tqdm(total=len(self.prompts), unit=" answers", delay=2, leave=False, disable=hidden) as bar:
            for first in range(0, len(self.batches), run.world_size):
                place = first + run.rank
                batch = self.batches[place] if place < len(self.batches) else []
                own = self._decode(run, batch, is_cancelled)
                if own is None:
                    return None
                for of_one_rank in from_all_ranks(dict(zip(batch, own, strict=True))):
                    by_number |= of_one_rank
                    bar.update(len(of_one_rank))
        return [by_number[number] for number in range(len(self.prompts))]

    def _decode(self, run: Run, batch: list[int], is_cancelled: Callable[[], bool]) -> list[list[int]] | None:
        draws = np.zeros((len(batch), self.max_tokens))
        for place, number in enumerate(batch):  # a row's are the same at each step, so a difference is the model's
            draws[place] = np.random.default_rng([run.config.seed, self.rows[number]]).random(self.max_tokens)
        prompts = [self.prompts[number] for number in batch]
        passes = _sampling.answers(run, prompts, draws, self.temperature, self.at_a_time, PROMPT_TOKENS)
        while not is_cancelled():
            try:
                next(passes)
            except StopIteration as finished:
                return [answer.tokens for answer in finished.value]
        return None
