"""Users' reward functions: ours, which judge one answer, and TRL's, which judge lists of them."""

import asyncio
import collections
import copy
import functools
import inspect
import re
import sys
import threading
from collections.abc import Awaitable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from loratrain import InputError, printable
from loratrain.plugins import Run
from loratrain.plugins.tasks._answers import Answer, finite
from loratrain.plugins.tasks._trainer_state import TrainerState
from loratrain.prepare.functions import UserFunction
from loratrain.prepare.values import Row, plain_name

ROWS_FOR_COLUMNS = 1000  # of each split, from which the data's columns are learnt
STARTING_THE_LOOP = threading.Lock()  # functools.cache would let two threads each start one


class Function:
    """reward(completion, ...) is called for each answer; one that was written for TRL, once with lists."""

    def __init__(self, choice: str, flag: str, run: Run, modules: dict[Path, ModuleType] | None = None) -> None:
        self.function = UserFunction(choice, "reward", flag, modules)
        self.name, self.run = f"{flag} {choice}", run
        function = self.function.function
        named = re.search(r"\.py:(\w+)$", choice)
        self.label = named[1] if named else re.sub(r"\W", "", getattr(function, "__name__", "reward"))
        self.is_async = any(map(inspect.iscoroutinefunction, (function, function.__call__)))
        self.wanted = inspect.signature(function).parameters
        self.takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.wanted.values())
        self.required = [
            name
            for name, parameter in self.wanted.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and parameter.default is parameter.empty
        ]
        # TRL passes `completions`, and never `completion` or `prompt`. reward(completion_ids, **others) may be of
        # either kind, which its first call then tells.
        self.takes_lists: bool | None = None
        if "completions" in self.wanted:
            self.takes_lists = True
        elif not self.takes_all or self.wanted.keys() & {"completion", "prompt"}:
            self.takes_lists = False
        self.columns: set[str] = set()
        self.logged: dict[str, list[float]] = collections.defaultdict(list)  # in the last call
        self.has_noted_extras = False

    def __call__(self, answers: list[Answer]) -> list[float]:
        """NaN for an answer that it does not judge."""
        if self.takes_lists is not None:
            return self.judge(answers, self.takes_lists)
        try:
            rewards, self.takes_lists = self.judge(answers, as_lists=False), False
        except InputError as singly:
            try:
                rewards, self.takes_lists = self.judge(answers, as_lists=True), True
            except InputError as with_lists:
                raise InputError(f"Given one answer, {singly} Given lists, as in TRL, {with_lists}") from None
        return rewards

    def judge(self, answers: list[Answer], as_lists: bool) -> list[float]:
        self.logged.clear()
        calls = [self.lists(answers)] if as_lists else [self.arguments(answer) for answer in answers]
        helpers = {"trainer_state": TrainerState(self.run), "log_metric": self.log_metric, "log_extra": self.log_extra}
        for call in calls:
            missing = [name for name in self.required if name not in call | helpers]
            if missing:
                prompt = call["prompts"][0] if as_lists else call["prompt"]
                raise InputError(
                    f"{self.name} takes {missing[0]}, which the row of {prompt!r:.60} lacks. "
                    f"It can take: {', '.join(call | helpers)}."
                )
        if not as_lists:  # a function of our own kind may take all of its **others for columns
            helpers = {name: helper for name, helper in helpers.items() if name in self.wanted}
        values = self.results([copy.deepcopy(call) | helpers for call in calls])  # it may change what it gets
        if as_lists:
            if not isinstance(values[0], Iterable):
                raise InputError(f"{self.name} gave {values[0]!r:.40}. Return a list, with a reward for each answer.")
            with self.function.blamed():
                values = list(values[0])
        if len(values) != len(answers):
            raise InputError(f"{self.name} gave {len(values)} rewards for {len(answers)} answers. Return one for each.")
        pairs = zip(values, answers, strict=True)
        return [finite(value, answer, self.name, allow_none=True, allow_nan=as_lists) for value, answer in pairs]

    def results(self, calls: list[dict[str, Any]]) -> list[Any]:
        with self.function.blamed():
            values = [self.function.function(**self.accepted(call)) for call in calls]
        if not any(map(inspect.isawaitable, values)):
            return values
        with STARTING_THE_LOOP:
            loop = event_loop()
        return asyncio.run_coroutine_threadsafe(self.all_awaited(values), loop).result()

    async def all_awaited(self, values: list[Awaitable[Any]]) -> list[Any]:
        async def awaited(value: Any) -> Any:
            with self.function.blamed():  # here, since an exit() would end the loop
                return await value if inspect.isawaitable(value) else value

        return await asyncio.gather(*map(awaited, values))

    # --- What it is given ---

    def accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self.takes_all or name in self.wanted}

    def arguments(self, answer: Answer) -> dict[str, Any]:
        ours = {"prompt": answer.messages[-1]["content"], "completion": answer.text, "completion_ids": answer.tokens}
        return columns_of(answer.row) | ours | {"messages": answer.messages, "row": answer.row}

    def lists(self, answers: list[Answer]) -> dict[str, list[Any]]:
        """As in a table, a row has None in a column that only other rows have."""
        rows = [columns_of(answer.row) | self.for_trl(answer) for answer in answers]
        if not self.columns:
            self.learn_columns(ROWS_FOR_COLUMNS)
        self.columns.update(*rows)
        if set(self.required) - self.columns - {"trainer_state", "log_metric", "log_extra"}:  # a rare one, perhaps
            self.learn_columns(sys.maxsize)
        return {name: [row.get(name) for row in rows] for name in sorted(self.columns)}

    def for_trl(self, answer: Answer) -> dict[str, Any]:
        columns = columns_of(answer.row)
        given: dict[str, Any] = {"prompts": answer.messages[-1]["content"], "completions": answer.text}
        if isinstance(columns.get("prompt"), list):
            encoder = self.run.dataset.encoder
            tokens = answer.tokens[:-1] if answer.tokens[-1] in encoder.stop_tokens() else answer.tokens
            content = encoder.tokenizer.backend.decode(tokens, skip_special_tokens=True)
            given = {"prompts": answer.messages, "completions": [{"role": "assistant", "content": content}]}
        messages = columns.get("messages", answer.messages) if "prompt" in columns else answer.messages
        return given | {"completion_ids": answer.tokens, "messages": messages, "row": columns.get("row", answer.row)}

    def learn_columns(self, most: int) -> None:
        dataset = self.run.dataset
        for split in (dataset.train, dataset.val, dataset.test):
            for number in range(0, len(split), max(1, len(split) // most)):
                self.columns.update(columns_of((split[number].row or {}).get("columns", {})))

    def log_metric(self, name: str, value: float) -> None:
        self.logged[str(name)].append(float(value))

    def log_extra(self, column: str, values: list[Any]) -> None:
        if not self.has_noted_extras and self.run.rank == 0:
            notice = (
                f"notice: {self.name} calls log_extra({column!r}), which has no effect: no table of answers is kept."
            )
            print(printable(notice), file=sys.stderr)
        self.has_noted_extras = True


def columns_of(row: Row) -> dict[str, Any]:
    """By their own names, and by names that a parameter can have."""
    return {plain_name(name): value for name, value in row.items()} | row


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for good, since a function's clients stay bound to it. In a thread, since a notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
