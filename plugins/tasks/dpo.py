"""Direct preference optimisation (Rafailov et al., 2023).

    reward(y) = beta * (log policy(y | x) - log reference(y | x))
    loss      = -log sigmoid(reward(chosen) - reward(rejected))

The reference is the policy that the run started with.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loratrain import limits
from loratrain.plugins import Run, Task

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch, Step
    from loratrain.prepare.examples import Encoder, Example, Row


@dataclass
class Dpo(Task):
    """Direct preference optimisation, on rows with a chosen and a rejected response."""

    beta: float = limits(0.1, 1e-9)
    """How firmly the policy is held to the one that it started as."""
    label_smoothing: float = limits(0.0, 0, 0.5)
    """The share of the pairs that are taken to be labelled the wrong way round."""

    sequences_per_example = 2

    def example(self, row: Row, encoder: Encoder) -> Example:
        chosen, rejected = encoder.pair(row)
        return encoder.cut(chosen, rejected)  # one example of two sequences

    def units(self, example: Example) -> int:
        return 1  # the loss is a mean over pairs

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        import torch
        from torch.nn.functional import logsigmoid

        reference_log_probs = batch.tensor([self.reference[pair] for pair in batch.examples], torch.float64)
        policy_log_probs = batch.totals(model(batch)).view(-1, 2)  # both [pairs, 2]: chosen, rejected
        rewards = self.beta * (policy_log_probs - reference_log_probs)
        chosen, rejected = rewards.T  # [pairs]
        margin = chosen - rejected
        loss = -(1 - self.label_smoothing) * logsigmoid(margin) - self.label_smoothing * logsigmoid(-margin)
        return {
            "loss": loss.sum().float(),
            "margin": margin.sum(),
            "accuracy": (margin > 0).sum(),
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
        }

    # --- The reference's log-probabilities ---

    def on_plan(self, run: Run) -> None:
        from loratrain.plugins.tasks._reference import record_start

        record_start(run)

    def on_optimizer(self, run: Run, optimizer: torch.optim.Optimizer) -> None:
        from loratrain.plugins.tasks._reference import starting_policy
        from loratrain.plugins.tasks._reference_cache import ReferenceCache

        trains_adapters = run.config.lora.r or run.origin.adapter
        if trains_adapters or run.dataset.stream:
            self.reference = ReferenceCache(run, starting_policy(run.own_weights), on_disk=not run.dataset.stream)
            return
        # All weights are trained. Rather than keep a copy of them, read every pair now, before they change.
        run.log("Computing the reference's log-probabilities, once.")
        self.reference = ReferenceCache(run)
        for step in _every_pair(run):
            list(self.reference.compute(step.examples))

    def steps(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
        from loratrain.plugins.tasks._reference import load_start
        from loratrain.plugins.tasks._reference_cache import ReferenceCache

        if not run.trains:  # `loratrain eval`, which calls no on_ hook
            self.reference = ReferenceCache(load_start(run), on_disk=False)
        for step in batches:
            if not step.examples:  # NOT_YET: a stream is waiting for rows
                yield step
                continue
            started = time.perf_counter()
            yield from self.reference.compute(step.examples)
            yield dataclasses.replace(step, seconds=time.perf_counter() - started)
            if run.dataset.stream and training:  # its pairs don't come again
                self.reference.forget(step.examples)


def _every_pair(run: Run) -> Iterator[Step]:
    """The steps of the first epoch, of the validation and of the test."""
    from loratrain.data import steps_per_epoch

    dataset = run.dataset
    batch_size = run.config.batch_size
    first_epoch = range(min(run.total_steps, steps_per_epoch(len(dataset.train), batch_size)))
    return itertools.chain(
        run.loader.training(dataset.train, batch_size, run.config.data_seed, first_epoch),
        run.loader.evaluation(dataset.val),
        run.loader.evaluation(dataset.test),
    )
