"""What an answer is worth: the sum of what users' functions and reward models give it."""

import collections
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np

from loratrain.backends.ranks import from_all_ranks
from loratrain.plugins import Run
from loratrain.plugins.tasks._answers import Answer, Reward
from loratrain.plugins.tasks._reward_functions import RewardFunction
from loratrain.plugins.tasks._reward_model import RewardModel
from loratrain.prepare.functions import names_a_function


def load_reward(run: Run, choice: str, flag: str, modules: dict[Path, ModuleType]) -> Reward:
    """`modules` collects the files that have been imported, so that each is run once."""
    if names_a_function(choice):
        return RewardFunction(run, choice, flag, modules)
    return RewardModel(run, choice, flag)


class RewardSum:
    """Adds up the rewards for one batch of answers, and keeps each one's part for the metrics.

    A reward is any callable. It may have a `label`, say that it `is_async`, and keep values that it has `logged`.
    """

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self.rewards = rewards
        self.parts = np.zeros((len(rewards), 0))  # [rewards, this rank's answers]
        self.logged: dict[str, list[float]] = collections.defaultdict(list)

    def __call__(self, answers: list[Answer]) -> list[float]:
        """NaN for an answer that none of them judges."""
        self.parts = np.array(self.call_each(answers), float).reshape(len(self.rewards), len(answers))
        for reward in self.rewards:
            for name, values in getattr(reward, "logged", {}).items():
                self.logged[name] += values
        is_unjudged = np.isnan(self.parts).all(axis=0)
        totals: list[float] = np.where(is_unjudged, math.nan, np.nansum(self.parts, axis=0)).tolist()
        return totals

    def call_each(self, answers: list[Answer]) -> list[list[float]]:
        """Async functions wait side by side, in threads. The others may need the main thread."""
        futures = {}
        results = {}
        with ThreadPoolExecutor() as pool:
            for number, reward in enumerate(self.rewards):
                if getattr(reward, "is_async", False):
                    futures[number] = pool.submit(reward, answers)
            for number, reward in enumerate(self.rewards):
                if number not in futures:
                    results[number] = reward(answers)
            for number, future in futures.items():
                results[number] = future.result()
        return [results[number] for number in range(len(self.rewards))]

    def metrics(self) -> dict[str, np.ndarray]:
        """By name, a value or NaN for each answer of all ranks, which must all call this."""
        parts_by_rank, logged_by_rank = zip(*from_all_ranks((self.parts, self.logged)), strict=True)
        parts = np.concatenate(parts_by_rank, axis=1)  # [rewards, answers]
        metrics = {f"rewards/{label}/mean": values for label, values in zip(self.labels(), parts, strict=True)}

        logged: dict[str, list[float]] = collections.defaultdict(list)
        for of_one_rank in logged_by_rank:
            for name, values in of_one_rank.items():
                logged[name] += values
        for name in sorted(logged):
            metrics.setdefault(f"rewards/{name}", np.full(parts.shape[1], np.mean(logged[name])))
        return metrics

    def labels(self) -> list[str]:
        """A second reward called `length` is `length-2`."""
        labels = []
        seen: collections.Counter[str] = collections.Counter()
        for reward in self.rewards:
            label = getattr(reward, "label", "reward")
            seen[label] += 1
            labels.append(label if seen[label] == 1 else f"{label}-{seen[label]}")
        return labels
