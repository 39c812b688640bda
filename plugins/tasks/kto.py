"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): good and bad completions, unpaired.

    gain = beta * (log policy(y | x) - log reference(y | x) - KL)
    loss = weight * sigmoid(-gain) for a desirable completion, and weight * sigmoid(gain) for an undesirable one

KL is the baseline: the same log-ratio for each prompt with another row's completion, as a mean over the whole step, and
at least 0. It gets no gradient. The reference is the policy that the run started with.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from loratrain import InputError, limits
from loratrain.plugins import Run, Task
from loratrain.plugins.tasks import _feedback
from loratrain.plugins.tasks._feedback import DESIRABLE, UNDESIRABLE
from loratrain.plugins.tasks._labelled import label_counts
from loratrain.prepare.examples import Encoder, Example, Row

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch, Step

# Of the desirable rows' total weight to the undesirable ones'. The paper advises 1 to 4/3, and a split shifts it.
LEAST_RATIO = 0.9
GREATEST_RATIO = 4 / 3


@dataclass
class Kto(Task):
    """Kahneman-Tversky optimisation, on rows with a prompt, a completion and a true or false label."""

    beta: float = limits(0.1, 1e-9)
    """How firmly the policy is held to the one that it started as."""
    desirable_weight: float = limits(1.0, 1e-9)
    """Of the loss of a row whose label is true."""
    undesirable_weight: float = limits(1.0, 1e-9)
    """Of the loss of a row whose label is false."""

    shows_labels = True

    def example(self, row: Row, encoder: Encoder) -> Example:
        return _feedback.read(row, encoder)

    def units(self, example: Example) -> int:
        return 1  # the loss is a mean over rows

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        import torch

        reference = batch.tensor([self.reference_log_probs[id(row)] for row in batch.examples], torch.float64)
        is_desirable = batch.tensor([row.label == DESIRABLE for row in batch.examples])
        log_ratios = batch.totals(model(batch)) - reference  # [rows]
        gains = self.beta * (log_ratios - self.kl)
        if_desirable = self.desirable_weight * (-gains).sigmoid()
        if_undesirable = self.undesirable_weight * gains.sigmoid()
        sums = {
            "loss": torch.where(is_desirable, if_desirable, if_undesirable).sum().float(),
            "kl": torch.full_like(reference, self.kl).sum(),
            "desirable": is_desirable.sum(),
        }
        # The loop divides by all rows, and each reward is a mean over those of one kind.
        rewards = self.beta * log_ratios.detach()
        for label, is_of_kind in ((DESIRABLE, is_desirable), (UNDESIRABLE, ~is_desirable)):
            share = self.shares[label] if torch.is_grad_enabled() else 1  # an evaluation's is known in `summarise`
            if share:
                sums[f"reward_{label}"] = (rewards * is_of_kind).sum() / share
        return sums

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """A kind of which there is no row has no reward, and then there is no margin."""
        shares = {DESIRABLE: means["desirable"], UNDESIRABLE: 1 - means["desirable"]}
        rewards = {f"reward_{label}": means[f"reward_{label}"] / share for label, share in shares.items() if share}
        if len(rewards) == 2:
            rewards["margin"] = rewards["reward_desirable"] - rewards["reward_undesirable"]
        return {"loss": means["loss"], "kl": means["kl"]} | rewards

    # --- Before training ---

    def on_plan(self, run: Run) -> None:
        from loratrain.plugins.tasks._reference import record_start

        if run.config.batch_size == 1:
            raise InputError(
                f"--task {run.config.task} takes its baseline from the other rows of a step, and --batch-size is 1. "
                "Raise it. That needs no more memory, which --micro-tokens decides."
            )
        record_start(run)
        if run.config.trains_all_weights:  # the reference's copy of them
            run.reserved["an adapter, with --lora.r"] = 4 * run.adapter_weights // run.base_shards
        self.advise_on_weights(run)

    def advise_on_weights(self, run: Run) -> None:
        counts = label_counts(run.dataset.train.typical())  # of a mixture, in the shares that are drawn
        good, bad = counts[DESIRABLE], counts[UNDESIRABLE]
        rows = "the stream's first rows" if run.dataset.stream else "the training rows"
        found = f"{good:,} of {rows} are desirable and {bad:,} undesirable"
        if not good or not bad:
            if good or bad:  # `loratrain plan` may have no data
                run.log(f"warning: {found}. KTO learns best from both kinds: check the labels.")
            return
        ratio = self.desirable_weight * good / (self.undesirable_weight * bad)
        if LEAST_RATIO <= ratio <= GREATEST_RATIO:
            return
        task = Path(run.config.task).stem
        if ratio < 1:
            remedy = f"--{task}.desirable-weight {self.desirable_weight / ratio:.3g}"
        else:
            remedy = f"--{task}.undesirable-weight {self.undesirable_weight * ratio:.3g}"
        run.log(f"warning: {found}, so the first weigh {ratio:.3g} times as much. To balance them, give {remedy}.")

    def on_optimizer(self, run: Run, optimizer: torch.optim.Optimizer) -> None:
        from loratrain.plugins.tasks._reference import starting_policy
        from loratrain.plugins.tasks._reference_cache import ReferenceCache

        self.reference = ReferenceCache(run, starting_policy(run.own_weights), on_disk=False)

    # --- Before each step: the reference's log-probabilities, and the baseline ---

    def steps(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
        from loratrain.plugins.tasks._reference import load_start
        from loratrain.plugins.tasks._reference_cache import ReferenceCache

        if not run.trains:  # `loratrain eval`, which calls no on_ hook
            self.reference = ReferenceCache(load_start(run), on_disk=False)
        for step in batches:
            started = time.perf_counter()
            if step.examples:  # and not NOT_YET, while a stream waits for rows
                yield from self.measure(run, step.examples, training)
                step = dataclasses.replace(step, seconds=time.perf_counter() - started)
            yield step

    def measure(self, run: Run, rows: list[Example], training: bool) -> Generator[Step, None, None]:
        """Finds what `loss` needs of the whole step. Yields NOT_YET before each pass."""
        from loratrain.plugins.tasks._inference import model_outputs

        max_length = run.dataset.encoder.max_length
        mismatched = [with_completion_of(row, rows[index - 1], max_length) for index, row in enumerate(rows)]
        pairs = [Example.joined(pair) for pair in zip(rows, mismatched, strict=True)]  # whose prompt is computed once
        yield from self.reference.compute(pairs)
        own, of_mismatched = np.array([self.reference[pair] for pair in pairs]).T  # [rows]
        if training:  # in the next epoch, a row has another neighbour
            self.reference.forget(pairs)
        token_log_probs = yield from model_outputs(run, run.loader.step(mismatched))
        policy = np.array([completion.sum(dtype=np.float64) for completion in token_log_probs])

        # Only now, since a validation may run at any of the yields above.
        self.kl = max(float((policy - of_mismatched).mean()), 0.0)
        self.reference_log_probs = dict(zip(map(id, rows), own.tolist(), strict=True))
        labels = [row.label for row in rows]
        self.shares = {label: labels.count(label) / len(rows) for label in (DESIRABLE, UNDESIRABLE)}


def with_completion_of(row: Example, other: Example, max_length: int) -> Example:
    """The prompt of one row, and the completion of another."""
    end = int(row.trained.argmax())
    start = int(other.trained.argmax())
    tokens = np.concatenate([row.tokens[:end], other.tokens[start:]])
    trained = np.concatenate([row.trained[:end], other.trained[start:]])
    return Example(tokens[:max_length], trained[:max_length])
