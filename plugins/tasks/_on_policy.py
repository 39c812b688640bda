"""What PPO and GRPO share: a batch of prompts becomes a rollout, on which one or more steps are made."""

from __future__ import annotations

import dataclasses
import itertools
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
from loratrain.prepare.examples import Dropped, Encoder, Example, Row
from loratrain.prepare.layouts import Columns, asked

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch, Step

PerToken = dict[str, list[np.ndarray]]  # by name, for each answer, a value for each of its tokens
COUNT = "answers with "  # before the name of an evaluation's sum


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

    def estimate(self, run: Run, step: Step, rewards: np.ndarray, found: PerToken) -> Generator[Step, None, None]:
        """Adds `advantages` to `found`, and whatever else the loss needs. `reference` is there, unless kl is 0.

        An answer that no reward has judged has the reward NaN, and must get no advantage.
        """
        raise NotImplementedError

    def objective(self, outputs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The loss and the metrics of each token, from the model's outputs and what was found."""
        raise NotImplementedError

    def clipped(self, log_probs: torch.Tensor, known: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        ratio = (log_probs - known.get("old", log_probs.detach())).exp()
        free, held = (-known["advantages"] * x for x in (ratio, ratio.clamp(1 - self.clip, 1 + self.clip)))
        return {"loss": free.maximum(held), "ratio": ratio, "clipped": held > free}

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
        turns = chat.messages
        if not turns[-1]["content"].strip():
            raise Dropped("the prompt is empty")
        tokens = encoder.ask(chat)
        if len(tokens) + self.max_tokens > encoder.max_length:
            raise Dropped(f"the prompt and an answer of {self.max_tokens} pass --data.max-length {encoder.max_length}")
        encoder.notes[f"prompts read from {' + '.join(columns.used)}; the model's own answers are trained"] += 1
        prompt = encoder.example(tokens, np.zeros(len(tokens), bool))
        return dataclasses.replace(prompt, row={"messages": turns, "columns": row})

    def on_setup(self, run: Run) -> None:
        from loratrain.plugins.tasks._rewards import reward

        flag = f"--{Path(run.config.task).stem}.reward"
        if not self.reward:
            raise InputError(f"There is no reward. Give {flag} FILE.py, with a function reward(completion).")
        if run.config.lora.dropout and run.trains:
            run.log("notice: --lora.dropout has no effect: the policy that is trained must be the one that sampled.")
            run.config.lora.dropout = 0.0
        modules: dict[Path, ModuleType] = {}
        self.rewards = [reward(run, choice, flag, modules) for choice in self.reward]

    def on_plan(self, run: Run) -> None:
        from loratrain.plugins.tasks._reference import check_start

        check_start(run)
        shape, name = run.architecture, Path(run.config.task).stem
        most = max(run.config.batch_size * self.samples, len(run.dataset.val), len(run.dataset.test))
        rows = min(self.at_a_time, -(-most // run.world_size))
        cached = rows * (int(run.dataset.train.lengths().max()) + self.max_tokens) * shape.layers
        run.reserved[f"a lower --{name}.at-a-time"] = 2 * cached * shape.kv_heads * shape.head_size * run.dtype.itemsize
        run.reserved[f"--{name}.kl 0"] = 4 * run.adapter_weights // run.base_shards * bool(self.kl)

    def on_optimizer(self, run: Run, optimizer: torch.optim.Optimizer) -> None:
        from loratrain.plugins.tasks._reference import starting_policy

        self.start = starting_policy(run) if self.kl else None

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        from loratrain.plugins.tasks._trainer_state import TOKENS_SEEN

        if (run.step - 1) % self.passes == 0:
            run.state[TOKENS_SEEN] = run.state.get(TOKENS_SEEN, 0) + metrics["tokens"]

    # --- Rollouts ---

    def steps(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
        if not run.trains:
            self.on_setup(run)
        if training and run.step % self.passes:  # resumed within a rollout
            saved = run.state["rollout"]
            examples = [Example(np.int32(a), np.bool_(b), "", tuple(c), d) for a, b, c, d in saved["examples"]]  # type: ignore[arg-type]
            step = self.packed(run, examples, saved["temperature"])
            yield from self.updates(run, dataclasses.replace(step, **saved["step"]))
        for number, batch in enumerate(batches):
            if not batch.examples:
                yield batch
            elif training:
                yield from self.updates(run, (yield from self.rollout(run, batch)))
            else:  # the same draws each time, so that a difference is the policy's
                yield run.loader.step((yield from self.sample(run, batch.examples, [0, number])))

    def sample(self, run: Run, prompts: list[Example], seed: list[int]) -> Generator[Step, None, list[Example]]:
        """An answer to each prompt. Its draws depend on its place alone, and not on the rank that makes it."""
        from loratrain.plugins.tasks import _sampling
        from loratrain.plugins.tasks._rewards import Judgement

        draws = np.random.default_rng([run.config.seed, *seed]).random((len(prompts), self.max_tokens))
        own = slice(len(prompts) * run.rank // run.world_size, len(prompts) * (run.rank + 1) // run.world_size)
        own_answers = yield from _sampling.answers(run, prompts[own], draws[own], self.temperature, self.at_a_time)
        judgement = Judgement(self.rewards)
        answers, rewards = _sampling.rewarded(run, prompts[own], own_answers, [judgement])
        by_reward, unjudged = judgement.metrics(), np.isnan(rewards)
        if unjudged.any():
            self.warn_of_unjudged(run, prompts[unjudged.argmax()])
        stop, samples = run.dataset.encoder.stop_tokens(), []
        for number, (prompt, answer, reward) in enumerate(zip(prompts, answers, rewards.tolist(), strict=True)):
            tokens = np.concatenate([prompt.tokens, answer], dtype=np.int32)
            facts = {"reward": reward, "length": len(answer), "ended": answer[-1] in stop, "unjudged": unjudged[number]}
            facts |= {name: values[number] for name, values in by_reward.items()}
            samples.append(Example(tokens, np.arange(len(tokens)) >= len(prompt.tokens), row=facts))
        return samples

    def warn_of_unjudged(self, run: Run, prompt: Example) -> None:
        if run.rank == 0 and prompt.row and not self.has_warned_of_unjudged:
            print(
                f"warning: every reward gave None for an answer to {prompt.row['messages'][-1]['content'][:60]!r}. "
                "Nothing is learnt from such answers, and the metric unjudged is their share.",
                file=sys.stderr,
            )
        self.has_warned_of_unjudged = True

    def rollout(self, run: Run, batch: Step) -> Generator[Step, None, Step]:
        from loratrain.plugins.tasks._reference import outputs

        started, prompts = time.perf_counter(), [prompt for prompt in batch.examples for _ in range(self.samples)]
        samples = yield from self.sample(run, prompts, [1, run.step])
        facts = {name: np.array([(x.row or {})[name] for x in samples], float) for name in samples[0].row or {}}
        step = self.packed(run, self.bundles(run, samples), self.temperature)
        found: PerToken = {}
        if self.start:
            found["reference"] = [x if x.ndim == 1 else x[:, 0] for x in (yield from outputs(run, step, self.start))]
        yield from self.estimate(run, step, facts["reward"], found)
        first = 0
        for example in step.examples:
            own = slice(first, first := first + len(example.sequences()))
            example.row = {name: np.concatenate(values[own]).tolist() for name, values in found.items()}
        known = {name: values[~np.isnan(values)] for name, values in facts.items()}
        step.metrics |= {name: values.mean() for name, values in known.items() if len(values)}
        if len(known["reward"]):
            step.metrics["reward_std"] = known["reward"].std()
        step.position, step.seconds = batch.position, time.perf_counter() - started
        if self.passes > 1:  # for a checkpoint between two of its steps
            examples = [[x.tokens.tolist(), x.trained.tolist(), x.starts, x.row] for x in step.examples]
            run.state["rollout"] = {"examples": examples, "temperature": self.temperature}
            run.state["rollout"]["step"] = {"metrics": step.metrics, "position": step.position}
        return step

    def bundles(self, run: Run, samples: list[Example]) -> list[Example]:
        """As many answers to a prompt as fit a pass are one example, so that the prompt is computed once."""
        room = min(run.micro_tokens, sum(len(sample.tokens) for sample in samples) // run.world_size)
        bundles = []
        for first in range(0, len(samples), self.samples):
            group = samples[first : first + self.samples]
            size = max(1, room // max(len(sample.tokens) for sample in group))
            bundles += [Example.joined(group[start : start + size]) for start in range(0, len(group), size)]
        return bundles

    def packed(self, run: Run, examples: list[Example], temperature: float) -> Step:
        step = run.loader.step(examples)
        for batch in step.passes:
            batch.temperature = temperature
        return step

    def updates(self, run: Run, step: Step) -> Iterator[Step]:
        for number in range(min(self.passes - run.step % self.passes, run.total_steps - run.step)):
            yield dataclasses.replace(step, seconds=0.0) if number else step
        if run.step % self.passes == 0:
            run.state.pop("rollout", None)

    # --- The loss ---

    def units(self, example: Example) -> int:
        """Training is averaged over tokens, and an evaluation over answers."""
        return 1 if "reward" in (example.row or {}) else int(example.trained.sum())

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        rows: list[Any] = [example.row for example in batch.examples]
        if "reward" in rows[0]:
            facts = {name: batch.tensor([float(row[name]) for row in rows]) for name in rows[0]}
            sums = {name: values.nansum() for name, values in facts.items()}
            counts = {COUNT + name: (~values.isnan()).sum() for name, values in facts.items()}
            return {"loss": -sums["reward"]} | sums | counts
        known = {name: batch.tensor(list(itertools.chain(*(row[name] for row in rows)))) for name in rows[0]}
        return {name: values.sum() for name, values in self.objective(model(batch), known).items()}

    def summarise(self, means: dict[str, Any]) -> dict[str, float]:
        """Each mean is over the answers that have such a value. With none judged, the reward is 0."""
        shares = {name: means.get(COUNT + name, 1) for name in means if not name.startswith(COUNT)}
        found = {name: means[name] / share for name, share in shares.items() if share}
        return found | {"loss": -found.get("reward", 0.0), "reward": found.get("reward", 0.0)}
