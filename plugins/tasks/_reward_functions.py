"""Calls users' reward functions: our kind, which judges one answer, and TRL's, which judges a list of them."""

import asyncio
import collections
import copy
import functools
import inspect
import re
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

from loratrain import InputError, printable
from loratrain.plugins import Run
from loratrain.plugins.tasks._answers import Answer, as_reward
from loratrain.plugins.tasks._reward_arguments import TrlArguments, for_one_answer
from loratrain.plugins.tasks._trainer_state import TrainerState
from loratrain.prepare.functions import UserFunction
from loratrain.prepare.objects import REFERENCE

STARTING_THE_LOOP = threading.Lock()  # or two threads might each start it


class RewardFunction:
    """reward(completion, ...) is called for each answer; one that was written for TRL, once with lists."""

    def __init__(self, run: Run, choice: str, flag: str, modules: dict[Path, ModuleType]) -> None:
        self.run = run
        self.name = f"{flag} {choice}"
        self.user = UserFunction(choice, "reward", flag, modules)
        function = self.user.function
        self.label = label_of(choice, function)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__)

        self.parameters = inspect.signature(function).parameters
        self.takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        self.required = [name for name, parameter in self.parameters.items() if is_required(parameter)]
        self.takes_lists = self.kind_by_signature()
        self.trl_arguments = TrlArguments(set(self.required) - {"trainer_state", "log_metric", "log_extra"})

        self.logged: dict[str, list[float]] = collections.defaultdict(list)  # in the last call
        self.has_noted_extras = False

    def kind_by_signature(self) -> bool | None:
        """Whether it takes lists. None for reward(completion_ids, **others), which may be of either kind."""
        if "completions" in self.parameters:
            return True
        if not self.takes_kwargs or self.parameters.keys() & {"completion", "prompt"}:  # TRL passes neither
            return False
        return None

    def __call__(self, answers: list[Answer]) -> list[float]:
        """NaN for an answer that it does not judge."""
        if self.takes_lists is None:
            return self.try_both_kinds(answers)
        return self.call_with_lists(answers) if self.takes_lists else self.call_for_each(answers)

    def try_both_kinds(self, answers: list[Answer]) -> list[float]:
        try:
            rewards = self.call_for_each(answers)
            self.takes_lists = False
        except InputError as for_each:
            try:
                rewards = self.call_with_lists(answers)
                self.takes_lists = True
            except InputError as with_lists:
                raise InputError(f"Given one answer, {for_each} Given lists, as in TRL, {with_lists}") from None
        return rewards

    def call_for_each(self, answers: list[Answer]) -> list[float]:
        services = self.services()
        calls = [for_one_answer(answer) for answer in answers]
        for arguments in calls:
            self.check_required(arguments | services, arguments["prompt"])
        # Only those that it names, since it may take all of its **others for columns.
        services = {name: service for name, service in services.items() if name in self.parameters}
        values = self.call(calls, services)
        return [
            as_reward(value, answer, self.name, allow_none=True) for value, answer in zip(values, answers, strict=True)
        ]

    def call_with_lists(self, answers: list[Answer]) -> list[float]:
        services = self.services()
        arguments = self.trl_arguments(answers, self.run.dataset)
        self.check_required(arguments | services, arguments["prompts"][0])
        (returned,) = self.call([arguments], services)
        if not isinstance(returned, Iterable):
            raise InputError(f"{self.name} gave {returned!r:.40}. Return a list, with a reward for each answer.")
        with self.user.blamed():  # a generator runs only now
            values = list(returned)
        if len(values) != len(answers):
            raise InputError(f"{self.name} gave {len(values)} rewards for {len(answers)} answers. Return one for each.")
        return [
            as_reward(value, answer, self.name, allow_none=True, allow_nan=True)
            for value, answer in zip(values, answers, strict=True)
        ]

    def check_required(self, offered: dict[str, Any], prompt: Any) -> None:
        missing = [name for name in self.required if name not in offered]
        if missing:
            raise InputError(
                f"{self.name} takes {missing[0]}, which the row of {prompt!r:.60} lacks. "
                f"It can take: {', '.join(offered)}."
            )

    def call(self, calls: list[dict[str, Any]], services: dict[str, Any]) -> list[Any]:
        """What the function returns for each set of arguments, awaited if need be."""
        self.logged.clear()
        copies = [copy.deepcopy(arguments) | services for arguments in calls]  # it may change what it gets
        with self.user.blamed():
            values = [self.user.function(**self.accepted(arguments)) for arguments in copies]
        if not any(map(inspect.isawaitable, values)):
            return values
        with STARTING_THE_LOOP:
            loop = running_loop(self.run)
        return asyncio.run_coroutine_threadsafe(self.all_awaited(values), loop).result()

    def accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self.takes_kwargs or name in self.parameters}

    async def all_awaited(self, values: list[Any]) -> list[Any]:
        async def awaited(value: Any) -> Any:
            with self.user.blamed():  # here, since an exit() would end the loop
                return await value if inspect.isawaitable(value) else value

        return await asyncio.gather(*map(awaited, values))

    # --- What TRL passes besides the data ---

    def services(self) -> dict[str, Any]:
        return {"trainer_state": TrainerState(self.run), "log_metric": self.log_metric, "log_extra": self.log_extra}

    def log_metric(self, name: str, value: float) -> None:
        self.logged[str(name)].append(float(value))

    def log_extra(self, column: str, values: list[Any]) -> None:
        if not self.has_noted_extras and self.run.rank == 0:
            notice = (
                f"notice: {self.name} calls log_extra({column!r}), which has no effect: no table of answers is kept."
            )
            print(printable(notice), file=sys.stderr)
        self.has_noted_extras = True


def label_of(choice: str, function: Any) -> str:
    """Its name in the metrics: the NAME of FILE.py:NAME, or else the function's own."""
    named = re.search(r"\.py:(\w+)$", choice) or REFERENCE.fullmatch(choice)
    if named:
        return named[1]
    return re.sub(r"\W", "", getattr(function, "__name__", "reward"))


def is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    return not is_variadic and parameter.default is parameter.empty


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all runs, since a function's clients stay bound to it."""
    return asyncio.new_event_loop()


def running_loop(run: Run) -> asyncio.AbstractEventLoop:
    """In a thread, since a notebook has a loop of its own. The thread and the loop's workers end with the run."""
    loop = event_loop()
    if not loop.is_running():
        workers = ThreadPoolExecutor()
        loop.set_default_executor(workers)
        has_started = threading.Event()
        loop.call_soon_threadsafe(has_started.set)
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        has_started.wait()
        run.cleanup.callback(workers.shutdown, cancel_futures=True)
        run.cleanup.callback(thread.join)
        run.cleanup.callback(loop.call_soon_threadsafe, loop.stop)
    return loop
