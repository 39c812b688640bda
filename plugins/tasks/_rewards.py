"""What an answer is worth: the sum of what users' functions and reward models give it."""

import collections
import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np

from loratrain import InputError
from loratrain.plugins import Run, _loading
from loratrain.plugins.tasks._answers import Answer as Answer
from loratrain.plugins.tasks._answers import finite
from loratrain.plugins.tasks._labelled import encoder_for, unmarked
from loratrain.plugins.tasks._reference import from_all_ranks
from loratrain.plugins.tasks._reward_functions import Function
from loratrain.prepare.examples import Dropped, Example
from loratrain.prepare.functions import names_a_function
from loratrain.prepare.layouts import Columns, conversation_of

Reward = Callable[[list[Answer]], list[float]]  # NaN for an answer that it does not judge


def reward(run: Run, choice: str, flag: str, modules: dict[Path, ModuleType] | None = None) -> Reward:
    """`modules` collects the files that have been imported, so that each is run once."""
    return Function(choice, flag, run, modules) if names_a_function(choice) else RewardModel(run, choice, flag)


class Judgement:
    """The rewards' sum for one batch of answers, which keeps each one's part for the metrics."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self.rewards = rewards
        self.parts = np.zeros((len(rewards), 0))  # [rewards, this rank's answers]
        self.logged: dict[str, list[float]] = collections.defaultdict(list)

    def __call__(self, answers: list[Answer]) -> list[float]:
        """NaN for an answer that none of them judges."""
        with ThreadPoolExecutor() as pool:  # async functions wait side by side; the others need the main thread
            started = {id(one): pool.submit(one, answers) for one in self.rewards if getattr(one, "is_async", False)}
            done = {id(one): one(answers) for one in self.rewards if id(one) not in started}
            done |= {key: future.result() for key, future in started.items()}
        self.parts = np.array([done[id(one)] for one in self.rewards], float)
        for one in self.rewards:
            for name, values in getattr(one, "logged", {}).items():
                self.logged[name] += values
        totals: list[float] = np.where(np.isnan(self.parts).all(0), math.nan, np.nansum(self.parts, 0)).tolist()
        return totals

    def metrics(self) -> dict[str, np.ndarray]:
        """By name, a value or NaN for each answer of all ranks, which must all call this."""
        parts_by_rank, logged_by_rank = zip(*from_all_ranks((self.parts, self.logged)), strict=True)
        parts = np.concatenate(parts_by_rank, axis=1)
        found = {f"rewards/{label}/mean": values for label, values in zip(self.labels(), parts, strict=True)}
        for name in sorted({name for logged in logged_by_rank for name in logged}):
            values = [value for logged in logged_by_rank for value in logged.get(name, ())]
            found.setdefault(f"rewards/{name}", np.full(parts.shape[1], np.mean(values)))
        return found

    def labels(self) -> list[str]:
        labels, seen = [], collections.Counter[str]()
        for one in self.rewards:
            label = getattr(one, "label", "reward")
            seen[label] += 1
            labels.append(label if seen[label] == 1 else f"{label}-{seen[label]}")
        return labels


class RewardModel:
    """Whole on every rank, with its own tokenizer and template."""

    label = "model"

    def __init__(self, run: Run, choice: str, flag: str) -> None:
        self.name = f"{flag} {choice}"
        try:
            self.run = _loading.beside(run, ["--model.name", choice])
        except InputError as error:
            raise InputError(f"{self.name} is no Python file, and no reward model: {error}") from None
        head = self.run.origin.head
        if not head or len(head.labels) > 1:
            raise InputError(f"{self.name} gives no single score. Train one with --task reward or --task regression.")
        _loading.load(self.run)
        self.run.config.data.max_length = self.run.architecture.max_positions
        self.reads_chats, self.encoder, self.has_warned = head.reads != "text", encoder_for(self.run), False

    def example(self, answer: Answer) -> Example:
        """As in its training: the conversation, or for one that learnt from plain text, the answer alone."""
        with contextlib.suppress(Dropped):
            if not self.reads_chats:
                return unmarked(self.encoder, answer.text)
            turns = [turn | {"weight": 0} for turn in answer.messages]
            turns.append({"role": "assistant", "content": answer.text})
            return unmarked(self.encoder, conversation_of(Columns(answer.row, self.encoder.data), turns))
        return Example(np.array([self.encoder.tokenizer.eos or 0], np.int32), np.zeros(1, bool))  # an empty text

    def __call__(self, answers: list[Answer]) -> list[float]:
        values = _loading.scores(self.run, list(map(self.example, answers)))[:, 0].tolist()
        if not self.has_warned and any(note.startswith("cut") for note in self.encoder.notes):
            self.has_warned, limit = True, self.encoder.max_length
            print(f"warning: {self.name} reads only {limit:,} tokens, and misses some answers' ends.", file=sys.stderr)
        return [finite(value, answer, self.name) for value, answer in zip(values, answers, strict=True)]
