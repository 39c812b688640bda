"""Knowledge distillation: at each token of an answer, the model learns a teacher's whole distribution.

The answers are the data's (Hinton et al., 2015), or the student's own (Agarwal et al., 2023), through whose sampling
no gradient flows. The divergences are in fused/divergence.py.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from loratrain import InputError, limits
from loratrain.config import Model, Quant
from loratrain.config_keys import NAME, flag
from loratrain.plugins import Hooks, Run, Task
from loratrain.prepare.examples import Dropped, Encoder, Example, Row
from loratrain.prepare.prompts import prompt_example

if TYPE_CHECKING:
    import torch

    from loratrain.data import Batch, Step
    from loratrain.plugins.tasks._teacher import Teacher
    from loratrain.prepare.origin import Origin

FROM_DATA = "share from the data"  # of an evaluation's tokens; the others are of sampled answers


@dataclass
class Distill(Task):
    """Distillation from a teacher that has the same tokenizer."""

    teacher: str | None = None
    """A Hub id, or the folder of a model, an adapter or a run."""
    revision: str | None = None
    """The branch, tag or commit of a teacher on the Hub."""
    quant: Literal["auto", "none", "nf4", "fp4", "int8"] = "auto"
    """How the teacher's linear layers are kept. auto is as it is stored, or as its adapter was trained."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = field(default="forward_kl", metadata={NAME: "loss"})
    """forward_kl covers all that the teacher might say, reverse_kl keeps to its likeliest, and jsd lies between."""
    beta: float = limits(0.5, 1e-6, 1)
    """For jsd: the teacher's share of the mixture. Near 0 it acts as forward_kl, and near 1 as reverse_kl."""
    temperature: float = limits(1.0, 1e-3)
    """Divides both models' logits, in the loss and in sampling."""
    answers: Literal["data", "student"] = "data"
    """Whose answers the two are compared on. The student samples its own at each step, and needs only prompts."""
    max_tokens: int = limits(128, 1)
    """The longest answer that the student samples."""
    at_a_time: int = limits(64, 1)
    """Answers that a rank samples at once. Changes memory and speed."""

    needs_targets = False  # a prompt has none

    def __post_init__(self) -> None:
        self.found: Teacher | None = None

    @property
    def samples(self) -> bool:
        return self.answers == "student"

    @property
    def growth(self) -> tuple[int, int]:
        return 1, self.max_tokens if self.samples else 0

    def example(self, row: Row, encoder: Encoder) -> Example:
        if self.samples:
            return prompt_example(row, encoder, self.max_tokens)
        example = encoder.encode(row)
        if not example.trained.any():
            raise Dropped("no token to train on")
        return example

    # --- The teacher ---

    def on_setup(self, run: Run) -> None:
        self.check(run)
        unused = {} if self.divergence == "jsd" else {"beta": f"the loss is {self.divergence}"}
        if not self.samples:
            unused |= dict.fromkeys(("max_tokens", "at_a_time"), "the answers are the data's")
        for name, reason in unused.items():
            if getattr(self, name) != getattr(type(self), name):
                run.log(f"notice: {_flag(run, name)} has no effect: {reason}.")

    def check(self, run: Run) -> None:
        if not self.teacher:
            raise InputError(f"There is no teacher. Give {_flag(run, 'teacher')} NAME.")
        if builders := Hooks(run).implementers("build_model"):
            raise InputError(
                f"--task {run.config.task} needs the head of a built-in family, and the {builders[0]} plugin brings "
                "a network of its own. Leave the plugin out."
            )

    def teacher_of(self, run: Run) -> Teacher:
        """Found and checked once for each run."""
        from loratrain.plugins.tasks._teacher import Teacher

        if self.found is None or self.found.student is not run:
            self.check(run)
            model = Model(name=self.teacher, revision=self.revision)
            quant = None if self.quant == "auto" else Quant(type=self.quant)
            self.found = Teacher(run, _flag(run, "teacher"), model, quant)
            run.cleanup.callback(setattr, self, "found", None)  # a caller in Python may keep the task
        return self.found

    def other_models(self, run: Run) -> dict[str, Origin]:
        return {"teacher": self.teacher_of(run).origin}

    def on_plan(self, run: Run) -> None:
        if not self.teacher_of(run).can_share_prefix:  # both models read the same passes
            run.config.speed.share_prefix = False
        run.reserved |= self.reserved_bytes(run, int(run.dataset.train.lengths().max()) + self.growth[1])

    def reserved_bytes(self, run: Run, longest: int) -> dict[str, int]:
        from loratrain.plugins._decoding import cache_bytes

        teacher = self.teacher_of(run)
        is_in_4_bits = teacher.run.config.quant.type in ("nf4", "fp4")
        remedy = f"a smaller {_flag(run, 'teacher')}" if is_in_4_bits else f"{_flag(run, 'quant')} nf4"
        reserved = {remedy: teacher.reserved_bytes(longest)}
        if self.samples:
            most_answers = max(run.config.batch_size, len(run.dataset.val), len(run.dataset.test))
            at_once = min(self.at_a_time, math.ceil(most_answers / run.world_size))
            reserved[f"a lower {_flag(run, 'at_a_time')}"] = cache_bytes(run, at_once, longest)
        return reserved

    def on_model(self, run: Run, model: torch.nn.Module) -> None:
        self.teacher_of(run).load()

    # --- The answers ---

    def steps(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
        if not run.trains:  # `loratrain eval`, which calls no on_ hook
            teacher = self.teacher_of(run)
            teacher.load()
            run.loader.share_prefix &= teacher.can_share_prefix
        for number, batch in enumerate(batches):
            if not self.samples or not batch.examples:  # the latter is NOT_YET: a stream is waiting for rows
                yield batch
            elif training:
                step = yield from self.training_step(run, batch)
                yield step
            else:
                step = yield from self.evaluation_step(run, batch, number)
                yield step

    def training_step(self, run: Run, batch: Step) -> Generator[Step, None, Step]:
        started = time.perf_counter()
        examples = yield from self.sample(run, batch.examples, [1, run.step])
        stop_tokens = run.dataset.encoder.stop_tokens()
        step = run.loader.step(examples)
        step.metrics["length"] = float(np.mean([example.trained.sum() for example in examples]))
        step.metrics["ended"] = float(np.mean([example.tokens[-1] in stop_tokens for example in examples]))
        return dataclasses.replace(step, position=batch.position, seconds=time.perf_counter() - started)

    def evaluation_step(self, run: Run, batch: Step, number: int) -> Generator[Step, None, Step]:
        """On a row's own answer, so that it compares with other runs. Only a row without one is answered."""
        answered = [_with_own_answer(prompt, run.dataset.encoder) for prompt in batch.examples]
        prompts = [prompt for prompt, example in zip(batch.examples, answered, strict=True) if example is None]
        sampled = yield from self.sample(run, prompts, [0, number])  # the same random numbers in each evaluation
        return run.loader.step([*filter(None, answered), *sampled])

    def sample(self, run: Run, prompts: list[Example], seed: list[int]) -> Generator[Step, None, list[Example]]:
        """Each prompt with the student's answer after it, on all ranks."""
        from loratrain.backends.ranks import from_all_ranks
        from loratrain.plugins.tasks import _sampling

        own_prompts, draws = _sampling.own_share(run, prompts, self.max_tokens, seed)
        sampled = yield from _sampling.answers(run, own_prompts, draws, self.temperature, self.at_a_time)
        answers = itertools.chain.from_iterable(from_all_ranks([answer.tokens for answer in sampled]))
        examples = []
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens = np.concatenate([prompt.tokens, answer], dtype=np.int32)
            examples.append(Example(tokens, np.arange(len(tokens)) >= len(prompt.tokens), row={"sampled": True}))
        return examples

    # --- The loss ---

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        import torch

        from loratrain.fused.divergence import compare, divergence, divergence_reference

        assert self.found
        own = batch.shard.own_part(batch) if batch.shard else batch  # under --context-parallel, for both models
        beta = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": self.beta}[self.divergence]
        given: dict[str, Any] = {"teacher": self.found.logits(own), "beta": beta, "temperature": self.temperature}
        is_training = torch.is_grad_enabled()
        if is_training:
            read = functools.partial(divergence if self.found.run.config.speed.fused else divergence_reference, **given)
        else:
            read = functools.partial(compare, targets=own.targets, **given)

        outputs = model(own, read=read)  # [trained tokens], and in an evaluation four columns of that
        if batch.shard:
            outputs = batch.shard.gather(batch, outputs)
        return {"loss": outputs.sum()} if is_training else _evaluation_sums(batch, outputs)

    def summarise(self, means: dict[str, Any]) -> dict[str, float]:
        metrics = {name: means[name] for name in ("loss", "kl", "agreement")}
        if means[FROM_DATA]:
            metrics["cross_entropy"] = means["cross_entropy"] / means[FROM_DATA]
        return metrics


def _flag(run: Run, name: str) -> str:
    """A subclass has the flags under its own name."""
    return flag(f"{Path(run.config.task).stem}.{name}")


def _with_own_answer(prompt: Example, encoder: Encoder) -> Example | None:
    """The prompt's row as supervised training reads it. None if that finds no answer in it."""
    assert prompt.row
    encoder = copy.copy(encoder)
    encoder.notes = collections.Counter()  # the row has been counted
    try:
        if isinstance(encoder.read(prompt.row["columns"]), str):
            return None
        example = encoder.encode(prompt.row["columns"])
    except (InputError, Dropped):
        return None
    return example if example.trained.any() else None


def _evaluation_sums(batch: Batch, outputs: torch.Tensor) -> dict[str, torch.Tensor]:
    loss, kl, agreement, cross_entropy = outputs.T  # each [trained tokens]
    is_from_data = batch.tensor([not example.row for example in batch.examples])[batch.owners]
    return {
        "loss": loss.sum(),
        "kl": kl.sum(),
        "agreement": agreement.sum(),
        "cross_entropy": (cross_entropy * is_from_data).sum(),
        FROM_DATA: is_from_data.sum(),
    }
