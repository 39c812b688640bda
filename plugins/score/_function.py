"""A scorer from a user's file: score(answer, expected)."""

import inspect
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from loratrain import InputError
from loratrain.plugins.score._questions import Question
from loratrain.plugins.score._scorers import MOST_FIELDS, Scorer, Scores, metric_name, unique_name
from loratrain.plugins.tasks._reward_functions import is_required, label_of
from loratrain.prepare.functions import UserFunction

USUAL_NAME = "score"
BY_NAME = {"completion": "answer", "expected": "expected", "prompt": "prompt"}  # what a parameter so named gets


class Function(Scorer):
    def __init__(self, choice: str, modules: dict[Path, ModuleType]) -> None:
        self.flag = f"--score.by {choice}"
        self.user = UserFunction(choice, USUAL_NAME, "--score.by", modules)
        label = label_of(choice, self.user.function)
        is_usual_in_a_file = label == USUAL_NAME and choice.endswith(".py")
        self.name = metric_name(self.user.path.stem if is_usual_in_a_file else label)
        self.parameters = self._parameters()
        self.needs_answers = "expected" in self.parameters.values()
        self.metrics: dict[str, str] = {self.name: self.name}  # by the keys of the dicts that it returns

    def _parameters(self) -> dict[inspect.Parameter, str]:
        """What each gets. Those of other names than in BY_NAME get the answer and then the expected one."""
        if inspect.iscoroutinefunction(self.user.function):
            raise InputError(f"{self.flag} is async. Give a plain function, which may call asyncio.run().")
        with self.user.blamed():
            parameters = list(inspect.signature(self.user.function).parameters.values())
        by_name = {BY_NAME[parameter.name] for parameter in parameters if parameter.name in BY_NAME}
        remaining = [value for value in ("answer", "expected") if value not in by_name]
        given = {}
        for parameter in parameters:
            if parameter.name in BY_NAME:
                given[parameter] = BY_NAME[parameter.name]
            elif is_required(parameter) and remaining:
                given[parameter] = remaining.pop(0)
            elif is_required(parameter):
                raise self._wrong_arguments(f"takes {parameter.name}, for which there is no value")
        if "answer" not in given.values():
            raise self._wrong_arguments("does not take the answer")
        return given

    def _wrong_arguments(self, problem: str) -> InputError:
        return InputError(f"{self.flag} {problem}. Write it as score(answer, expected), with prompt if it needs that.")

    def has_metric(self, metric: str) -> bool:
        return metric == self.name or metric.startswith(f"{self.name}_")

    def plan(self, questions: Sequence[Question]) -> list[str]:
        """Tries it on a right answer, so that a plain mistake shows before the weights load."""
        first = questions[0]
        if first.expected:
            self(first.expected.final, first)
        return []

    def __call__(self, answer: str, question: Question) -> Scores:
        expected = question.expected.final if question.expected else None
        values = {"answer": answer, "expected": expected, "prompt": question.prompt_text}
        arguments = []
        keywords = {}
        for parameter, what in self.parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                arguments.append(values[what])
            else:
                keywords[parameter.name] = values[what]
        with self.user.blamed():
            returned = self.user.function(*arguments, **keywords)

        by_key = returned if isinstance(returned, Mapping) else {self.name: returned}
        return {
            self._metric(str(key)): self._number(value, answer) for key, value in by_key.items() if value is not None
        }

    def _metric(self, key: str) -> str:
        if key not in self.metrics:
            if len(self.metrics) > MOST_FIELDS:
                raise InputError(
                    f"{self.flag} gave more than {MOST_FIELDS} different keys. Each is a metric: use fewer."
                )
            self.metrics[key] = unique_name(f"{self.name}_{metric_name(key)}", list(self.metrics.values()))
        return self.metrics[key]

    def _number(self, value: Any, answer: str) -> float:
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's
            number = math.nan
        if not math.isfinite(number):
            raise InputError(
                f"{self.flag} gave {value!r:.40} for the answer {answer[:80]!r}. "
                "A score is a finite number, True or False, a dict of those, or None to leave the row out."
            )
        return number
