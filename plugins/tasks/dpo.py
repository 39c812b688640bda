"""Direct preference optimisation (Rafailov et al., 2023), and three other losses on pairs.

    sigmoid  -log sigmoid(beta * gap)            of log policy(y | x) - log reference(y | x)
    ipo      (gap - 1 / (2 beta))^2              of the same, over the length of y (Azar et al., 2023)
    simpo    -log sigmoid(beta * gap - gamma)    of log policy(y | x), over the length of y (Meng et al., 2024)
    orpo     NLL - beta * log sigmoid(gap)       of the log-odds of that (Hong et al., 2024)

The gap is the chosen response's value less the rejected one's. The reference is the policy that the run started with.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from loratrain import limits
from loratrain.config_keys import ADDED_LATER, NAME
from loratrain.plugins import Run, Task

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch, Step
    from loratrain.prepare.examples import Encoder, Example, Row

SIMPO_GAMMA = 0.5


@dataclass
class Dpo(Task):
    """Direct preference optimisation, on rows with a chosen and a rejected response."""

    beta: float = limits(0.1, 1e-9)
    """How firmly the policy is held to the one that it started as. In orpo it weighs the odds ratio. In simpo it
    scales the rewards, and should be about 2."""
    label_smoothing: float = limits(0.0, 0, 0.5)
    """For sigmoid and simpo: the share of the pairs that are taken to be labelled the wrong way round."""
    loss_type: Literal["sigmoid", "ipo", "simpo", "orpo"] = field(
        default="sigmoid", kw_only=True, metadata={ADDED_LATER: True, NAME: "loss"}
    )
    """sigmoid is DPO's own. simpo and orpo need no reference, and orpo also trains on the chosen text as SFT would."""
    simpo_gamma: float = field(default=SIMPO_GAMMA, kw_only=True, metadata={ADDED_LATER: True, "limits": (0, np.inf)})
    """For simpo: by how much the chosen response's reward should exceed the rejected one's."""

    sequences_per_example = 2

    @property
    def has_reference(self) -> bool:
        return self.loss_type in ("sigmoid", "ipo")

    def example(self, row: Row, encoder: Encoder) -> Example:
        chosen, rejected = encoder.pair(row)
        pair = encoder.cut(chosen, rejected)  # one example of two sequences
        if self.loss_type == "orpo":
            encoder.notes["are pairs for ORPO, which also trains on all that comes before the chosen response"] += 1
        return pair

    def units(self, example: Example) -> int:
        return 1  # the loss is a mean over pairs

    # --- The losses. A tensor that is [pairs, 2] has the chosen response first ---

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        import torch

        log_probs = model(batch)  # [trained tokens]
        if self.loss_type == "orpo":
            return self._orpo(log_probs, batch)

        beta = self.beta
        totals = batch.totals(log_probs).view(-1, 2)  # [pairs, 2]
        if self.has_reference:
            totals = totals - batch.tensor([self.reference[pair] for pair in batch.examples], torch.float64)
        if self.loss_type == "sigmoid":
            return _sums(self._logistic(_gap(beta * totals)), rewards=beta * totals)

        means = totals / batch.totals(torch.ones_like(log_probs)).view(-1, 2)
        if self.loss_type == "ipo":
            return _sums((_gap(means) - 1 / (2 * beta)) ** 2, rewards=beta * totals)
        return _sums(self._logistic(_gap(beta * means) - self.simpo_gamma), rewards=beta * means)

    def _logistic(self, margin: torch.Tensor) -> torch.Tensor:
        from torch.nn.functional import logsigmoid

        return -(1 - self.label_smoothing) * logsigmoid(margin) - self.label_smoothing * logsigmoid(-margin)

    def _orpo(self, log_probs: torch.Tensor, batch: Batch) -> dict[str, torch.Tensor]:
        from torch.nn.functional import logsigmoid

        beta = self.beta
        in_response = batch.tensor(np.concatenate([self.in_response[id(pair)] for pair in batch.examples]))
        means = (batch.totals(log_probs * in_response) / batch.totals(in_response)).view(-1, 2)  # [pairs, 2]
        log_odds = means - (-means.clamp(max=-1e-12).expm1()).log()  # a certain response would have infinite odds
        # The loop divides by the step's pairs, and the NLL is a mean over the step's tokens.
        nll = -batch.totals(log_probs)[::2] / self.chosen_tokens_per_pair  # [pairs]
        return _sums(nll - beta * logsigmoid(_gap(log_odds)), rewards=beta * means) | {"nll": nll.sum()}

    # --- What a step needs first: the reference's log-probabilities, or ORPO's marks ---

    def on_plan(self, run: Run) -> None:
        from loratrain.plugins.tasks._reference import record_start

        record_start(run)
        task = Path(run.config.task).stem
        if self.loss_type == "simpo" and self.beta < 1:
            run.log(f"warning: SimPO's rewards are means over tokens, and need a larger scale. Try --{task}.beta 2.")
        if self.simpo_gamma != SIMPO_GAMMA and self.loss_type != "simpo":
            run.log(f"notice: --{task}.simpo-gamma has no effect: it is for --{task}.loss simpo.")
        if self.label_smoothing and self.loss_type in ("ipo", "orpo"):
            run.log(f"notice: --{task}.label-smoothing has no effect: it is for --{task}.loss sigmoid and simpo.")

    def on_optimizer(self, run: Run, optimizer: torch.optim.Optimizer) -> None:
        from loratrain.plugins.tasks._reference import starting_policy
        from loratrain.plugins.tasks._reference_cache import ReferenceCache

        if not self.has_reference:
            return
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
        if self.has_reference:
            return self._with_reference(run, batches, training)
        if self.loss_type == "orpo":
            return (self._with_prompts_trained(run, step) if step.examples else step for step in batches)
        return batches

    def _with_reference(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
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

    def _with_prompts_trained(self, run: Run, step: Step) -> Step:
        """ORPO's NLL covers the chosen response's prompt too. The stored marks stay those of the responses, which
        the odds ratio and the score plugin go by."""
        pairs = []
        chosen_tokens = 0
        self.in_response: dict[int, np.ndarray] = {}  # by the pair's id, for each of its scored positions
        for pair in step.examples:
            chosen, rejected = pair.sequences()
            last = int(np.flatnonzero(chosen.trained)[-1])
            trained = pair.trained.copy()
            trained[1:last] = True
            pairs.append(dataclasses.replace(pair, trained=trained))
            marks = [chosen.trained[1 : last + 1], np.ones(len(rejected.scored()), bool)]
            self.in_response[id(pairs[-1])] = np.concatenate(marks)
            chosen_tokens += last
        self.chosen_tokens_per_pair = chosen_tokens / len(pairs)
        return dataclasses.replace(step, examples=pairs, passes=run.loader.step(pairs).passes)


def _gap(values: torch.Tensor) -> torch.Tensor:
    chosen, rejected = values.unbind(1)
    return chosen - rejected


def _sums(losses: torch.Tensor, rewards: torch.Tensor) -> dict[str, torch.Tensor]:
    chosen, rejected = rewards.detach().T  # [pairs]
    margin = chosen - rejected
    return {
        "loss": losses.sum().float(),
        "margin": margin.sum(),
        "accuracy": (margin > 0).sum(),
        "reward_chosen": chosen.sum(),
        "reward_rejected": rejected.sum(),
    }


def _every_pair(run: Run) -> Iterator[Step]:
    """The steps of the first epoch, of the validation and of the test."""
    from loratrain.data import steps_per_epoch

    dataset = run.dataset
    batch_size = run.config.batch_size
    _, jobs = run.part  # the rows of all jobs, since each epoch deals them anew
    first_epoch = range(min(run.total_steps * jobs, steps_per_epoch(dataset.train.epoch_length(), batch_size)))
    return itertools.chain(
        run.loader.training(dataset.train, batch_size, run.config.data_seed, first_epoch),
        run.loader.evaluation(dataset.val),
        run.loader.evaluation(dataset.test),
    )
