"""A plugin for benchmarks. Samples one rollout as GRPO does, notes its speed in result.json, and ends the run."""

import itertools
import time
from dataclasses import dataclass

from loratrain import limits
from loratrain.backends.ranks import from_all_ranks
from loratrain.plugins import Plugin, Run
from loratrain.plugins.tasks import _sampling
from loratrain.prepare.examples import Example


@dataclass
class TimedRollout(Plugin):
    prompts: int = limits(4, 1)
    samples: int = limits(8, 1)
    tokens: int = limits(64, 1)

    all_ranks = True

    def on_start(self, run: Run) -> None:
        prompts = []
        for row in itertools.islice(run.dataset.train, self.prompts):
            length = row.trained.argmax()
            prompts += [Example(row.tokens[:length], row.trained[:length])] * self.samples
        own_prompts, draws = _sampling.own_share(run, prompts, self.tokens, seed=[])

        from_all_ranks(None)  # they start together
        started = time.perf_counter()
        passes = _sampling.answers(run, own_prompts, draws, temperature=1.0, at_a_time=len(prompts))
        try:
            while True:
                next(passes)
        except StopIteration as finished:
            sampled = sum(from_all_ranks(sum(len(answer.tokens) for answer in finished.value)))
        run.result["sampled_tokens_per_s"] = sampled / (time.perf_counter() - started)
        run.request_stop()
