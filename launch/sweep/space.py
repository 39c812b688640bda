"""A W&B sweep file, and the points that grid, random and Bayesian search draw from it.

Every search works on quantiles, from 0 to 1. A parameter's distribution turns one into a value.
"""

import contextlib
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

from loratrain import InputError, suggestion
from loratrain.plugins.trackers._tracker import plain_name
from loratrain.prepare.encoding import read_yaml

Point = dict[str, float]  # a quantile for each parameter
MOST_TRIALS = 10_000
RANDOM_TRIALS = 5  # with which Bayesian search begins
KEYS = ("method", "metric", "parameters", "command", "run_cap", "program", "name", "description", "project", "entity")
ONLY_AT_WANDB = ("early_terminate", "controller", "scheduler", "job")
DISTRIBUTIONS: dict[str, Callable[[float, float, float], float]] = {  # of the quantile, and min and max or mu and sigma
    "uniform": lambda u, a, b: a + u * (b - a),
    "log_uniform": lambda u, a, b: math.exp(a + u * (b - a)),
    "log_uniform_values": lambda u, a, b: math.exp(math.log(a) + u * math.log(b / a)),
    "inv_log_uniform": lambda u, a, b: math.exp(-a - u * (b - a)),
    "inv_log_uniform_values": lambda u, a, b: math.exp(math.log(a) + u * math.log(b / a)),
    "normal": lambda u, a, b: NormalDist(a, b).inv_cdf(min(max(u, 1e-9), 1 - 1e-9)),
    "log_normal": lambda u, a, b: math.exp(DISTRIBUTIONS["normal"](u, a, b)),
}


class Parameter:
    values: Sequence[Any] = ()  # where they can be listed
    is_ordered = True

    def __init__(self, spec: dict[str, Any]) -> None:
        self.weights = [float(weight) for weight in spec.get("probabilities", [])]
        known = ("value", "values", "probabilities", "distribution", "min", "max", "q", "mu", "sigma")
        for key in spec.keys() - known:
            raise ValueError(f"it has no setting {key}.{suggestion(str(key), known)}")
        if "value" in spec or "values" in spec:
            self.values, self.is_ordered = spec.get("values", [spec.get("value")]), False
            if not isinstance(self.values, list) or not self.values:
                raise ValueError("its values must be a list, such as [8, 16].")
            if self.weights and (len(self.weights) != len(self.values) or abs(sum(self.weights) - 1) > 1e-6):
                raise ValueError("it needs a probability for each value, and they must add up to 1.")
            return
        are_whole = all(re.fullmatch(r"-?\d+", str(spec.get(end))) for end in ("min", "max"))
        name = str(spec.get("distribution", "int_uniform" if are_whole else "uniform"))
        self.shape = name.removeprefix("q_").removeprefix("int_")
        if self.shape not in DISTRIBUTIONS or name.startswith("int_") > (name == "int_uniform"):
            raise ValueError(
                f"its distribution must be int_uniform, or {', '.join(DISTRIBUTIONS)}, with or without q_."
            )
        if "normal" not in name and not spec.keys() >= {"min", "max"}:
            raise ValueError("give it `values`, or `min` and `max`.")
        ends = (spec.get("mu", 0), spec.get("sigma", 1)) if "normal" in name else (spec["min"], spec["max"])
        self.ends, self.step = tuple(map(float, ends)), float(spec.get("q", 1)) * name.startswith("q_")
        if "normal" not in name and not self.ends[0] <= self.ends[1]:
            raise ValueError("its min is above its max.")
        if name == "int_uniform":
            self.values = range(int(self.ends[0]), int(self.ends[1]) + 1)
        elif name == "q_uniform" and 0 < (self.ends[1] - self.ends[0]) / self.step <= MOST_TRIALS:
            first, last = (round(end / self.step) for end in self.ends)
            self.values = [_tidy(number * self.step, 12) for number in range(first, last + 1)]
        self.at(0), self.at(1), len(self.values)  # a logarithm of 0, or an overflow, is found now

    def at(self, quantile: float) -> Any:
        if self.weights:
            sums = (sum(self.weights[: number + 1]) for number in range(len(self.weights) - 1))
            return self.values[sum(total <= quantile for total in sums)]
        if self.values:
            return self.values[min(int(quantile * len(self.values)), len(self.values) - 1)]
        value = DISTRIBUTIONS[self.shape](quantile, *self.ends)
        return _tidy(round(value / self.step) * self.step, 12) if self.step else _tidy(value, 6)

    def middle_of(self, number: int) -> float:
        """The quantile of one of its listed values."""
        return (
            sum(self.weights[:number]) + self.weights[number] / 2 if self.weights else (number + 0.5) / len(self.values)
        )


def _tidy(value: float, digits: int) -> float:
    value = float(f"{value:.{digits}g}")
    return int(value) if value % 1 == 0 else value


@dataclass
class Space:
    method: str
    metric: str  # as metrics.jsonl or result.json has it
    sign: int  # turns the metric so that lower is better
    target: float | None
    cap: int | None
    parameters: dict[str, Parameter]
    flags: list[str]  # the fixed ones in the file's command
    content: dict[str, Any]  # what must not change while the sweep goes on
    notices: list[str]

    @classmethod
    def read(cls, path: Path) -> "Space":
        tree = read_yaml(path)
        if not isinstance(tree, dict) or not isinstance(tree.get("parameters"), dict) or not tree["parameters"]:
            raise InputError(f"{path} is no sweep file: it needs `method` and `parameters`. See examples/sweep.yaml.")
        for key in tree.keys() - {*KEYS, *ONLY_AT_WANDB}:
            hint = suggestion(str(key), KEYS) or " Settings of training go under `parameters`, or in --config."
            raise InputError(f"{path}: a sweep file has no {key}.{hint}")
        if tree.get("method") not in ("grid", "random", "bayes"):
            raise InputError(f"{path}: method must be grid, random or bayes.")
        metric, command = tree.get("metric") or {}, tree.get("command") or []
        if not isinstance(metric, dict) or metric.get("goal", "minimize") not in ("minimize", "maximize"):
            raise InputError(f"{path}: write the metric as `metric: {{name: val_loss, goal: minimize}}`, or maximize.")
        if not isinstance(command, list) or not all(isinstance(word, str) for word in command):
            raise InputError(f"{path}: command must be a list of words.")
        parameters = {}
        for key, spec in _leaves(tree["parameters"], ""):
            with _naming(f"{path}: the parameter {key}"):
                parameters[key.replace("-", "_")] = parameter = Parameter(spec)
                if tree["method"] == "grid" and not parameter.values:
                    raise ValueError("a grid needs listed values. Give `values`, or use method random or bayes.")
        with _naming(f"{path}: run_cap or the metric's target"):
            cap = int(tree["run_cap"]) if "run_cap" in tree else None
            target = float(metric["target"]) if "target" in metric else None
        name, sign = plain_name(str(metric.get("name", "val_loss"))), -1 if metric.get("goal") == "maximize" else 1
        notices = [f"{key} has no effect here, only at W&B." for key in ONLY_AT_WANDB if key in tree]
        content = {key: tree[key] for key in ("method", "parameters")} | {"order": list(parameters)}
        return cls(tree["method"], name, sign, target, cap, parameters, _fixed_flags(command), content, notices)

    def grid_size(self) -> int:
        return math.prod(len(parameter.values) for parameter in self.parameters.values())

    def settings(self, point: Point) -> dict[str, Any]:
        return {key: self.parameters[key].at(quantile) for key, quantile in point.items()}

    def point(self, number: int, seed: int, seen: Sequence[tuple[Point, float | None]]) -> Point:
        """`seen` has each earlier trial's badness; None if it is running or has failed. Only bayes looks at it."""
        if self.method == "grid":
            point = {}
            for key, parameter in reversed(self.parameters.items()):
                number, place = divmod(number, len(parameter.values))
                point[key] = parameter.middle_of(place)
            return dict(reversed(point.items()))
        chance = random.Random(f"{seed} {number}")
        if self.method == "random" or number < RANDOM_TRIALS:
            return {key: chance.random() for key in self.parameters}
        return self.suggested(chance.getrandbits(32), seen)

    def suggested(self, seed: int, seen: Sequence[tuple[Point, float | None]]) -> Point:
        """By Optuna's TPE. The study is built anew each time, so the trials' own files are all the state there is."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        kinds: dict[str, Any] = dict.fromkeys(self.parameters, optuna.distributions.FloatDistribution(0, 1))
        choices = {
            key: [parameter.middle_of(number) for number in range(len(parameter.values))]
            for key, parameter in self.parameters.items()
            if not parameter.is_ordered
        }
        kinds |= {key: optuna.distributions.CategoricalDistribution(middles) for key, middles in choices.items()}
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=2))
        for point, badness in seen:
            for key, middles in choices.items():
                same = (x for x in middles if self.parameters[key].at(x) == self.parameters[key].at(point[key]))
                point = point | {key: next(same)}
            value = math.inf if badness is None else badness  # which steers away from it
            study.add_trial(optuna.trial.create_trial(params=point, distributions=kinds, value=value))
        return dict(study.ask(kinds).params)


def _leaves(parameters: dict[Any, Any], prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, spec in parameters.items():
        if not isinstance(spec, dict) or prefix.count(".") > 3:
            raise InputError(f"The parameter {prefix}{name} must be like `{{values: [8, 16]}}` or `{{value: 8}}`.")
        if isinstance(spec.get("parameters"), dict):
            yield from _leaves(spec["parameters"], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", spec


def _fixed_flags(command: list[str]) -> list[str]:
    """Less what is there for the agent alone: its macros, the run's folder, and the wandb plugin."""
    first = next((number for number, word in enumerate(command) if re.match(r"--\w|[\w.-]+=", word)), len(command))
    if "${program}" in command:
        first = command.index("${program}")
    agents = r"\$\{\w+\}|(--)?plugins=wandb|(--)?output[_-]dir=.*"
    kept = [word for word in command[first:] if not re.fullmatch(agents, word)]
    return [re.sub(r"\$\{envvar:(\w+)\}", r"${\1}", word) for word in kept]


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, ArithmeticError) as error:
        said = str(error) if str(error).endswith((".", "?")) else f"check its numbers ({error})."
        raise InputError(f"{what}: {said}") from None
