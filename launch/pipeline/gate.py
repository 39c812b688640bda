"""output.gate: what a model's metrics must be for the pipeline to tag it and succeed."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loratrain import InputError, RunError, suggestion
from loratrain.config import Config
from loratrain.plugins import score

SIGNS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
CONDITION = re.compile(r"\s*([^\s<>=]+)\s*(>=|<=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


@dataclass
class Condition:
    metric: str  # with its val_ or test_
    sign: str
    limit: float


def conditions(texts: Sequence[str], has_test: bool) -> list[Condition]:
    """A metric's bare name stands for the test's, or without a test for the last validation's."""
    found = []
    for text in texts:
        match = CONDITION.fullmatch(text)
        if not match:
            raise InputError(f"output.gate {text}: write a metric, one of >= <= > <, and a number: 'exact >= 0.8'.")
        metric = match[1]
        if not metric.startswith(("val_", "best_val_", "test_")):
            metric = f"test_{metric}" if has_test else f"val_{metric}"
        found.append(Condition(metric, match[2], float(match[3])))
    return found


def check_plan(gate: Sequence[Condition], config: Config, has_test: bool, has_validation: bool) -> None:
    """Refuses, before any machine is rented, what no model could pass."""
    for condition in gate:
        split, _, name = condition.metric.removeprefix("best_").partition("_")
        if split == "test" and not has_test:
            raise InputError(f"output.gate needs {condition.metric}, and output.test is false. Use val_{name}.")
        if split == "val" and not has_validation:
            raise InputError(f"output.gate needs {condition.metric}, and no rows are held out. Raise split.val.")
        score.refuse_unscored(name, config)


def enforce(gate: Sequence[Condition], metrics: Mapping[str, float], model: str) -> None:
    faults = []
    for condition in gate:
        value = metrics.get(condition.metric)
        if value is None:
            known = f"{suggestion(condition.metric, metrics)} There are: {', '.join(metrics)}."
            raise InputError(f"output.gate: no metric {condition.metric}.{known} Mend it; nothing is trained again.")
        if not SIGNS[condition.sign](value, condition.limit):
            faults.append(f"{condition.metric} is {value:.6g}, and must be {condition.sign} {condition.limit:g}")
    if faults:
        raise RunError(
            f"{model} does not pass output.gate: {'; '.join(faults)}. It stays in the store, and is not tagged. "
            "Train a better one under the next version, or change the gate and run this again."
        )
