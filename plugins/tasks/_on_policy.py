"""What PPO and GRPO share: a batch of prompts becomes a rollout, on which one or more steps are made.

`sample` answers the prompts and has the answers rewarded. The subclass's `estimate` turns the rewards into an
advantage for each token. These travel in each example's `row` to `loss`, which calls the subclass's `objective`.
Each optimizer step takes one `minibatch` of the rollout's answers.

Methods that run the model are generators: they yield NOT_YET before each pass, so that the run can save and stop.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from loratrain import InputError, limits
from loratrain.config_keys import ADDED_LATER
from loratrain.plugins import Run, Task
from loratrain.plugins.tasks import _rollouts, _statistics
from loratrain.plugins.tasks._rollouts import PerToken as PerToken
from loratrain.plugins.tasks._tools.toolbox import Toolbox
from loratrain.prepare.examples import Encoder, Example, Row
from loratrain.prepare.prompts import prompt_example

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch, Step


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
    """Times that a rollout is trained on, each in one optimizer step for each minibatch."""
    minibatches: int = field(default=1, kw_only=True, metadata={"limits": (1, math.inf), ADDED_LATER: True})
    """Into how many optimizer steps each pass divides the rollout's answers, shuffled anew."""
    clip: float = limits(0.2, 0)
    """How far a token's probability may move within a rollout and still get a gradient, as a share."""
    clip_high: float | None = field(default=None, kw_only=True, metadata={"limits": (0, math.inf), ADDED_LATER: True})
    """How far it may rise, where that is not as far as it may fall. DAPO has 0.28."""
    kl: float = limits(0.04, 0)
    """The penalty for leaving the starting policy. 0 saves a forward pass, and logs no KL."""
    at_a_time: int = limits(64, 1)
    """Answers that a rank samples at once. Changes memory and speed."""
    tools: tuple[str, ...] = field(default=(), kw_only=True, metadata={ADDED_LATER: True})
    """FILE.py[:NAME], with functions that the model may call. Their results count towards max-tokens."""
    tool_turns: int = field(default=4, kw_only=True, metadata={"limits": (1, math.inf), ADDED_LATER: True})
    """How many turns of an answer may call tools."""
    tool_seconds: float = field(default=30.0, kw_only=True, metadata={"limits": (1e-3, math.inf), ADDED_LATER: True})
    """How long a call may take. It is then killed, and the model is told so."""
    tool_workers: int = field(default=8, kw_only=True, metadata={"limits": (1, math.inf), ADDED_LATER: True})
    """Calls that a rank runs at once, each in a process of its own."""

    needs_targets = False
    has_warned_of_unjudged = False

    # --- The algorithm ---

    def estimate(self, run: Run, step: Step, rewards: np.ndarray, found: PerToken) -> Generator[Step, None, None]:
        """Adds `advantages` to `found`, and whatever else the loss needs of each token.

        `found["reference"]` has the reference's log-probabilities already, unless kl is 0. `rewards` is [answers].
        An answer that no reward has judged has the reward NaN, and must get no advantage.
        """
        raise NotImplementedError

    def loss_weights(self, lengths: np.ndarray, has_ended: np.ndarray) -> np.ndarray | None:
        """What one token of each answer counts in the rollout's loss. With None, a step's loss is its tokens' mean.

        All are [answers]. `lengths` counts the trained tokens.
        """
        return None

    def needs_advantage(self) -> bool:
        """Whether an answer whose advantages are all 0 adds nothing to the loss, the gradient or a metric."""
        return False

    def objective(self, outputs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The loss and the metrics, each [tokens]. `known` is what `estimate` found, for this batch's tokens.

        `known["answer"]` numbers the answer that each token belongs to, within the batch.
        """
        raise NotImplementedError

    def log_ratio(self, log_probs: torch.Tensor, known: dict[str, torch.Tensor]) -> torch.Tensor:
        """Of each token's probability now, to that under the policy that sampled."""
        return log_probs - known.get("old", log_probs.detach())

    def clipped(self, log_probs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """PPO's clipped surrogate objective, negated to be a loss. All tensors are [tokens]."""
        advantages = known["advantages"]
        ratio = self.log_ratio(log_probs, known).exp()
        clip_high = self.clip if self.clip_high is None else self.clip_high
        unclipped = ratio * advantages
        clipped = ratio.clamp(1 - self.clip, 1 + clip_high) * advantages
        return {"loss": -unclipped.minimum(clipped), "ratio": ratio, "clipped": clipped < unclipped}

    # --- Setting up ---

    @property
    def steps_per_batch(self) -> int:
        return self.passes * self.minibatches

    @property
    def growth(self) -> tuple[int, int]:
        return self.samples, self.max_tokens

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        task = re.sub(r"\B(?=[A-Z])", "-", type(self).__name__).lower()  # rows are prepared without a Run to ask
        return Toolbox(self.tools, f"--{task}.tools")

    def inputs_key(self, encoder: Encoder) -> str:
        return self.toolbox.inputs_key(encoder) if self.tools else ""

    def example(self, row: Row, encoder: Encoder) -> Example:
        return prompt_example(row, encoder, self.max_tokens, self.toolbox.offer)

    def on_setup(self, run: Run) -> None:
        from loratrain.plugins.tasks._rewards import load_reward

        flag = f"--{Path(run.config.task).stem}.reward"
        was_an_object = f"{Path(run.config.task).stem}.reward" in run.config.dropped  # eval then does without it
        if not self.reward and not was_an_object:
            raise InputError(f"There is no reward. Give {flag} FILE.py, with a function reward(completion).")
        if run.trains:
            self.check_steps(run)
        if run.config.lora.dropout and run.trains:
            run.log("notice: --lora.dropout has no effect: the policy that is trained must be the one that sampled.")
            run.config.lora.dropout = 0.0
        modules: dict[Path, ModuleType] = {}
        self.rewards = [load_reward(run, choice, flag, modules) for choice in self.reward]
        self.set_up_tools(run)

    def set_up_tools(self, run: Run) -> None:
        from loratrain.plugins.tasks._tools.exchanges import ToolUse

        if self.tools:
            self.tool_use = ToolUse(run, self.toolbox, self.tool_turns, self.tool_seconds, self.tool_workers)
            return
        task = Path(run.config.task).stem
        for name in ("tool_turns", "tool_seconds", "tool_workers"):
            if getattr(self, name) != getattr(OnPolicy, name):
                run.log(f"notice: --{task}.{name.replace('_', '-')} has no effect without --{task}.tools.")

    def check_steps(self, run: Run) -> None:
        """The settings that concern the steps on a rollout."""
        task = Path(run.config.task).stem
        answers = run.config.batch_size * self.samples
        if self.minibatches > answers:
            raise InputError(
                f"--{task}.minibatches {self.minibatches} is more than a rollout's {answers} answers. "
                f"Lower it, or raise --batch-size or --{task}.samples."
            )
        if self.clip_high is not None and self.steps_per_batch == 1:
            run.log(
                f"notice: --{task}.clip-high has no effect: nothing is clipped with one step on each rollout. "
                f"Raise --{task}.passes or --{task}.minibatches."
            )

    def on_plan(self, run: Run) -> None:
        from loratrain.plugins.tasks._reference import record_start

        record_start(run)
        run.reserved |= self.reserved_bytes(run, int(run.dataset.train.lengths().max()) + self.max_tokens)

    def reserved_bytes(self, run: Run, longest: int) -> dict[str, int]:
        """The cache, and the reference's copy of the trained weights."""
        from loratrain.plugins._decoding import cache_bytes

        task = Path(run.config.task).stem
        most_answers = max(run.config.batch_size * self.samples, len(run.dataset.val), len(run.dataset.test))
        answers_at_once = min(self.at_a_time, math.ceil(most_answers / run.world_size))
        if self.tools:  # a later turn's cache has room for the longest context, and then for the longest reply
            longest += self.max_tokens
        return {
            f"a lower --{task}.at-a-time": cache_bytes(run, answers_at_once, longest),
            f"--{task}.kl 0": 4 * run.adapter_weights // run.base_shards if self.kl else 0,
        }

    def on_optimizer(self, run: Run, optimizer: torch.optim.Optimizer) -> None:
        from loratrain.plugins.tasks._reference import starting_policy

        self.start = starting_policy(run.own_weights) if self.kl else None

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        from loratrain.plugins.tasks._trainer_state import TOKENS_SEEN

        was_in_first_pass = (run.step - 1) % self.steps_per_batch < self.minibatches
        if was_in_first_pass:
            run.state[TOKENS_SEEN] = run.state.get(TOKENS_SEEN, 0) + metrics["tokens"]

    # --- Rollouts ---

    def steps(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
        if not run.trains:  # `loratrain eval`, which calls no on_ hook
            self.on_setup(run)
        if training and run.step % self.steps_per_batch:  # resumed between two steps of a rollout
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
        statistics = _statistics.by_name(samples)

        step = _rollouts.pack(_rollouts.join_groups(samples, run.loader), run.loader, self.temperature)

        per_token: PerToken = {}
        lengths = np.array([sample.trained.sum() for sample in samples])
        weights = self.loss_weights(lengths, statistics["ended"].astype(bool))
        if weights is not None:
            per_token[_rollouts.LOSS_WEIGHT] = list(map(np.full, lengths, weights))
        if self.start:
            outputs = yield from model_outputs(run, step, self.start)
            per_token["reference"] = [answer if answer.ndim == 1 else answer[:, 0] for answer in outputs]  # no values
        yield from self.estimate(run, step, statistics["reward"], per_token)
        _rollouts.attach(per_token, step.examples)

        step.metrics |= _statistics.rollout_metrics(statistics)
        step.position = batch.position
        step.seconds = time.perf_counter() - started
        if self.steps_per_batch > 1:  # for a checkpoint between two of its steps
            run.state["rollout"] = _rollouts.as_json(step, self.temperature)
        return step

    def sample(self, run: Run, prompts: list[Example], seed: list[int]) -> Generator[Step, None, list[Example]]:
        """Each prompt with an answer after it, and that answer's reward and other statistics in `row`."""
        from loratrain.plugins.tasks import _sampling
        from loratrain.plugins.tasks._answers import Exchange
        from loratrain.plugins.tasks._rewards import RewardSum

        own_prompts, draws = _sampling.own_share(run, prompts, self.max_tokens, seed)
        request = run, own_prompts, draws, self.temperature, self.at_a_time
        if self.tools:
            own_answers = yield from self.tool_use.answers(*request)
        else:
            sampled = yield from _sampling.answers(*request)
            own_answers = [Exchange().add_sampled(one.tokens, one.entropy, run.dataset.encoder) for one in sampled]

        reward_sum = RewardSum(self.rewards)
        answers, rewards = _sampling.reward_and_gather(own_prompts, own_answers, reward_sum)
        reward_parts = reward_sum.metrics()
        is_unjudged = np.isnan(rewards)
        if is_unjudged.any() and self.rewards and run.rank == 0:
            self.warn_of_unjudged(prompts[is_unjudged.argmax()])

        samples = []
        for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            tokens = np.concatenate([prompt.tokens, answer.tokens], dtype=np.int32)
            is_answer = np.concatenate([np.zeros(len(prompt.tokens), bool), answer.is_sampled])
            statistics = {
                "reward": float(rewards[number]),
                "length": sum(answer.is_sampled),
                "entropy": answer.entropy,  # summed over the `length` tokens that were sampled
                "ended": answer.ended,
                "unjudged": is_unjudged[number],
                **answer.counts,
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
        remaining = min(self.steps_per_batch - run.step % self.steps_per_batch, run.total_steps - run.step)
        for _ in range(remaining):
            yield self.minibatch(run, step)
            step = dataclasses.replace(step, seconds=0.0)  # the time for sampling counts only once
        if run.step % self.steps_per_batch == 0:
            run.state.pop("rollout", None)

    def minibatch(self, run: Run, rollout: Step) -> Step:
        from loratrain.plugins.tasks import _minibatches

        return _minibatches.current(run, rollout, self.minibatches, self.needs_advantage())

    # --- The loss ---

    def units(self, example: Example) -> int:
        """Training is averaged over tokens, and an evaluation over answers."""
        return 1 if _is_for_evaluation(example) else int(example.trained.sum())

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        if _is_for_evaluation(batch.examples[0]):
            return _statistics.evaluation_sums(batch)
        rows: list[Any] = [example.row for example in batch.examples]
        known = {"answer": batch.owners}
        for name in rows[0]:
            known[name] = batch.tensor(list(itertools.chain.from_iterable(row[name] for row in rows)))  # [tokens]
        terms = self.objective(model(batch), known)
        if _rollouts.LOSS_WEIGHT in known:  # the metrics stay plain means over the tokens
            terms["loss"] = terms["loss"] * known[_rollouts.LOSS_WEIGHT]
        return {name: values.sum() for name, values in terms.items()}

    def summarise(self, means: dict[str, Any]) -> dict[str, float]:
        """With no answer judged, the reward is 0."""
        metrics = _statistics.evaluation_metrics(means)
        if not self.reward:
            return {name: metrics[name] for name in ("length", "ended")}
        reward = metrics.get("reward", 0.0)
        return metrics | {"loss": -reward, "reward": reward}


def _is_for_evaluation(example: Example) -> bool:
    """Its row still has the statistics from `sample`. In training, `rollout` puts each token's values there."""
    return "reward" in (example.row or {})
