"""What PPO and GRPO share: a batch of prompts becomes a rollout, on which one or more steps are made.

`sample` answers the prompts and has the answers rewarded. The subclass's `estimate` turns the rewards into an
advantage for each token. These travel in each example's `row` to `loss`, which calls the subclass's `objective`.

Methods that run the model are generators: they yield NOT_YET before each pass, so that the run can save and stop.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from loratrain import InputError, limits
from loratrain.plugins import Run, Task
from loratrain.plugins.tasks import _rollouts
from loratrain.plugins.tasks._rollouts import PerToken as PerToken
from loratrain.prepare.examples import Dropped, Encoder, Example, Row
from loratrain.prepare.layouts import Columns, asked

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch, Step

COUNT = "answers with "  # before a metric's name: how many answers of an evaluation have a value for it


@dataclass
class OnPolicy(Task):
    reward: tuple[str, ...] = ()
    """FILE.py[:NAME], with a function reward(completion, COLUMN...), or a reward model's folder. Several add up.
    Functions that were written for TRL work as they are."""
    samples: int = limits(1, 1)
    """Answers to each prompt."""
    max_tokens: int = limits(128, 1)
    """The longest answer."""
    temperature: float = limits(1.0, 1e-3)
    """Of the sampling, and of the probabilities that are trained."""
    passes: int = limits(1, 1)
    """Optimizer steps on each rollout."""
    clip: float = limits(0.2, 0)
    """How far a token's probability may move within a rollout and still get a gradient, as a share."""
    kl: float = limits(0.04, 0)
    """The penalty for leaving the starting policy. 0 saves a forward pass, and logs no KL."""
    at_a_time: int = limits(64, 1)
    """Answers that a rank samples at once. Changes memory and speed."""

    needs_targets = False
    has_warned_of_unjudged = False

    # --- The algorithm ---

    def estimate(self, run: Run, step: Step, rewards: np.ndarray, found: PerToken) -> Generator[Step, None, None]:
        """Adds `advantages` to `found`, and whatever else the loss needs of each token.

        `found["reference"]` has the reference's log-probabilities already, unless kl is 0. `rewards` is [answers].
        An answer that no reward has judged has the reward NaN, and must get no advantage.
        """
        raise NotImplementedError

    def objective(self, outputs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The loss and the metrics, each [tokens]. `known` is what `estimate` found, for this batch's tokens."""
        raise NotImplementedError

    def clipped(self, log_probs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """PPO's clipped surrogate objective, negated to be a loss. All tensors are [tokens]."""
        old_log_probs = known.get("old", log_probs.detach())  # of the policy that sampled
        advantages = known["advantages"]
        ratio = (log_probs - old_log_probs).exp()
        unclipped = ratio * advantages
        clipped = ratio.clamp(1 - self.clip, 1 + self.clip) * advantages
        return {"loss": -unclipped.minimum(clipped), "ratio": ratio, "clipped": clipped < unclipped}

    # --- Setting up ---

    @property
    def steps_per_batch(self) -> int:
        return self.passes

    @property
    def growth(self) -> tuple[int, int]:
        return self.samples, self.max_tokens

    def example(self, row: Row, encoder: Encoder) -> Example:
        columns = Columns(row, encoder.data)
        chat = asked(columns)
        if not chat.messages[-1]["content"].strip():
            raise Dropped("the prompt is empty")
        tokens = encoder.ask(chat)
        if len(tokens) + self.max_tokens > encoder.max_length:
            raise Dropped(f"the prompt and an answer of {self.max_tokens} pass --data.max-length {encoder.max_length}")
        encoder.notes[f"prompts read from {' + '.join(columns.used)}; the model's own answers are trained"] += 1
        prompt = encoder.example(tokens, np.zeros(len(tokens), bool))
        return dataclasses.replace(prompt, row={"messages": chat.messages, "columns": row})

    def on_setup(self, run: Run) -> None:
        from loratrain.plugins.tasks._rewards import load_reward

        flag = f"--{Path(run.config.task).stem}.reward"
        was_an_object = f"{Path(run.config.task).stem}.reward" in run.config.dropped  # eval then does without it
        if not self.reward and not was_an_object:
            raise InputError(f"There is no reward. Give {flag} FILE.py, with a function reward(completion).")
        if run.config.lora.dropout and run.trains:
            run.log("notice: --lora.dropout has no effect: the policy that is trained must be the one that sampled.")
            run.config.lora.dropout = 0.0
        modules: dict[Path, ModuleType] = {}
        self.rewards = [load_reward(run, choice, flag, modules) for choice in self.reward]

    def on_plan(self, run: Run) -> None:
        from loratrain.plugins.tasks._reference import record_start

        record_start(run)
        run.reserved |= self.reserved_bytes(run, int(run.dataset.train.lengths().max()) + self.max_tokens)

    def reserved_bytes(self, run: Run, longest: int) -> dict[str, int]:
        """The cache, and the reference's copy of the trained weights."""
        task = Path(run.config.task).stem
        shape = run.architecture
        most_answers = max(run.config.batch_size * self.samples, len(run.dataset.val), len(run.dataset.test))
        answers_at_once = min(self.at_a_time, math.ceil(most_answers / run.world_size))
        bytes_per_answer = longest * shape.cached_values() * run.dtype.itemsize
        bytes_per_answer += sum(mixer.state_bytes(run.dtype.itemsize) for mixer in shape.mixers)
        return {
            f"a lower --{task}.at-a-time": answers_at_once * bytes_per_answer,
            f"--{task}.kl 0": 4 * run.adapter_weights // run.base_shards if self.kl else 0,
        }

    def on_optimizer(self, run: Run, optimizer: torch.optim.Optimizer) -> None:
        from loratrain.plugins.tasks._reference import starting_policy

        self.start = starting_policy(run.own_weights) if self.kl else None

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        from loratrain.plugins.tasks._trainer_state import TOKENS_SEEN

        was_first_of_rollout = (run.step - 1) % self.passes == 0
        if was_first_of_rollout:
            run.state[TOKENS_SEEN] = run.state.get(TOKENS_SEEN, 0) + metrics["tokens"]

    # --- Rollouts ---

    def steps(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
        if not run.trains:  # `loratrain eval`, which calls no on_ hook
            self.on_setup(run)
        if training and run.step % self.passes:  # resumed between two steps of a rollout
            yield from self.updates(run, _rollouts.from_json(run.state["rollout"], run.loader))
        for number, batch in enumerate(batches):
            if not batch.examples:  # NOT_YET: a stream is waiting for rows
                yield batch
            elif training:
                rollout = yield from self.rollout(run, batch)
                yield from self.updates(run, rollout)
            else:  # the same random numbers in each evaluation, so that a difference is the policy's
                samples = yield from self.sample(run, batch.examples, [0, number])
                yield run.loader.step(samples)

    def rollout(self, run: Run, batch: Step) -> Generator[Step, None, Step]:
        """From a batch of prompts to a step of answers, each with all that the loss needs."""
        from loratrain.plugins.tasks._inference import model_outputs

        started = time.perf_counter()
        prompts = [prompt for prompt in batch.examples for _ in range(self.samples)]
        samples = yield from self.sample(run, prompts, [1, run.step])
        statistics = _rollouts.statistics_of(samples)

        tokens_per_rank = sum(len(sample.tokens) for sample in samples) // run.world_size
        examples = _rollouts.join_groups(samples, self.samples, min(run.micro_tokens, tokens_per_rank))
        step = _rollouts.pack(examples, run.loader, self.temperature)

        per_token: PerToken = {}
        if self.start:
            outputs = yield from model_outputs(run, step, self.start)
            per_token["reference"] = [answer if answer.ndim == 1 else answer[:, 0] for answer in outputs]  # no values
        yield from self.estimate(run, step, statistics["reward"], per_token)
        _rollouts.attach(per_token, step.examples)

        step.metrics |= _rollouts.metrics_of(statistics)
        step.position = batch.position
        step.seconds = time.perf_counter() - started
        if self.passes > 1:  # for a checkpoint between two of its steps
            run.state["rollout"] = _rollouts.as_json(step, self.temperature)
        return step

    def sample(self, run: Run, prompts: list[Example], seed: list[int]) -> Generator[Step, None, list[Example]]:
        """Each prompt with an answer after it, and that answer's reward and other statistics in `row`."""
        from loratrain.backends.ranks import from_all_ranks
        from loratrain.plugins.tasks import _sampling
        from loratrain.plugins.tasks._rewards import RewardSum

        # An answer's random numbers depend on its place alone, and not on the rank that samples it.
        draws = np.random.default_rng([run.config.seed, *seed]).random((len(prompts), self.max_tokens))
        own = slice(len(prompts) * run.rank // run.world_size, len(prompts) * (run.rank + 1) // run.world_size)
        sampled = yield from _sampling.answers(run, prompts[own], draws[own], self.temperature, self.at_a_time)
        own_answers = [answer.tokens for answer in sampled]
        entropies = list(itertools.chain.from_iterable(from_all_ranks([answer.entropy for answer in sampled])))

        reward_sum = RewardSum(self.rewards)
        answers, rewards = _sampling.reward_and_gather(run.dataset.encoder, prompts[own], own_answers, reward_sum)
        reward_parts = reward_sum.metrics()
        is_unjudged = np.isnan(rewards)
        if is_unjudged.any() and self.rewards and run.rank == 0:
            self.warn_of_unjudged(prompts[is_unjudged.argmax()])

        stop_tokens = run.dataset.encoder.stop_tokens()
        samples = []
        for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            tokens = np.concatenate([prompt.tokens, answer], dtype=np.int32)
            is_answer = np.arange(len(tokens)) >= len(prompt.tokens)
            statistics = {
                "reward": float(rewards[number]),
                "length": len(answer),
                "entropy": entropies[number],  # summed over the `length` tokens that were sampled
                "ended": answer[-1] in stop_tokens,
                "unjudged": is_unjudged[number],
            }
            statistics |= {name: values[number] for name, values in reward_parts.items()}
            samples.append(Example(tokens, is_answer, row=statistics))
        return samples

    def warn_of_unjudged(self, prompt: Example) -> None:
        if prompt.row and not self.has_warned_of_unjudged:
            print(
                f"warning: every reward gave None for an answer to {prompt.row['messages'][-1]['content'][:60]!r}. "
                "Nothing is learnt from such answers, and the metric unjudged is their share.",
                file=sys.stderr,
            )
        self.has_warned_of_unjudged = True

    def updates(self, run: Run, step: Step) -> Iterator[Step]:
        """The rollout, once for each optimizer step that is still to be made on it."""
        remaining = min(self.passes - run.step % self.passes, run.total_steps - run.step)
        for _ in range(remaining):
            yield step
            step = dataclasses.replace(step, seconds=0.0)  # the time for sampling counts only once
        if run.step % self.passes == 0:
            run.state.pop("rollout", None)

    # --- The loss ---

    def units(self, example: Example) -> int:
        """Training is averaged over tokens, and an evaluation over answers."""
        return 1 if _is_for_evaluation(example) else int(example.trained.sum())

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        if _is_for_evaluation(batch.examples[0]):
            return _evaluation_sums(batch)
        rows: list[Any] = [example.row for example in batch.examples]
        known = {}
        for name in rows[0]:
            known[name] = batch.tensor(list(itertools.chain.from_iterable(row[name] for row in rows)))  # [tokens]
        terms = self.objective(model(batch), known)
        return {name: values.sum() for name, values in terms.items()}

    def summarise(self, means: dict[str, Any]) -> dict[str, float]:
        """Each mean is over the answers that have such a value. With none judged, the reward is 0."""
        metrics = {}
        for name, mean in means.items():
            share_with_value = means.get(COUNT + name, 1)
            if share_with_value and not name.startswith(COUNT):
                metrics[name] = mean / share_with_value
        _rollouts.entropy_per_token(metrics)
        if not self.reward:
            return {name: metrics[name] for name in ("length", "ended")}
        reward = metrics.get("reward", 0.0)
        return metrics | {"loss": -reward, "reward": reward}


def _is_for_evaluation(example: Example) -> bool:
    """Its row still has the statistics from `sample`. In training, `rollout` puts each token's values there."""
    return "reward" in (example.row or {})


def _evaluation_sums(batch: Batch) -> dict[str, torch.Tensor]:
    """The answers are rewarded already, so the model is not run."""
    rows: list[Any] = [example.row for example in batch.examples]
    statistics = {name: batch.tensor([float(row[name]) for row in rows]) for name in rows[0]}  # [answers]
    sums = {name: values.nansum() for name, values in statistics.items()}
    counts = {COUNT + name: (~values.isnan()).sum() for name, values in statistics.items()}
    return {"loss": -sums["reward"]} | sums | counts
