"""A W&B sweep file, and the points that grid, random and Bayesian search draw from it.

Every search works on quantiles, from 0 to 1. A parameter's distribution turns one into a value.
"""

import bisect
import contextlib
import itertools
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
PARAMETER_KEYS = ("value", "values", "probabilities", "distribution", "min", "max", "q", "mu", "sigma")
# Each takes the quantile u, and then min and max, or mu and sigma.
DISTRIBUTIONS: dict[str, Callable[[float, float, float], float]] = {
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
        if unknown := [key for key in spec if key not in PARAMETER_KEYS]:
            raise ValueError(f"it has no setting {unknown[0]}.{suggestion(str(unknown[0]), PARAMETER_KEYS)}")
        if "value" in spec or "values" in spec:
            self._read_values(spec)
        else:
            self._read_distribution(spec)

    def _read_values(self, spec: dict[str, Any]) -> None:
        self.values = spec.get("values", [spec.get("value")])
        self.is_ordered = False
        if not isinstance(self.values, list) or not self.values:
            raise ValueError("its values must be a list, such as [8, 16].")
        if self.weights and (len(self.weights) != len(self.values) or abs(sum(self.weights) - 1) > 1e-6):
            raise ValueError("it needs a probability for each value, and they must add up to 1.")

    def _read_distribution(self, spec: dict[str, Any]) -> None:
        are_whole = all(re.fullmatch(r"-?\d+", str(spec.get(end))) for end in ("min", "max"))
        name = str(spec.get("distribution", "int_uniform" if are_whole else "uniform"))
        self.shape = name.removeprefix("q_").removeprefix("int_")
        if self.shape not in DISTRIBUTIONS or (name.startswith("int_") and name != "int_uniform"):
            raise ValueError(
                f"its distribution must be int_uniform, or {', '.join(DISTRIBUTIONS)}, with or without q_."
            )
        self.ends = _read_ends(spec, is_normal="normal" in name)
        step = float(spec.get("q", 1))
        self.step = step if name.startswith("q_") else 0.0

        low, high = self.ends
        if name == "int_uniform":
            self.values = range(int(low), int(high) + 1)
        elif name == "q_uniform" and 0 < (high - low) / self.step <= MOST_TRIALS:
            multiples = range(round(low / self.step), round(high / self.step) + 1)
            self.values = [_tidy(multiple * self.step, 12) for multiple in multiples]
        # A logarithm of 0, or an overflow, raises now and not in the middle of the sweep.
        self.at(0)
        self.at(1)
        len(self.values)

    def at(self, quantile: float) -> Any:
        if self.weights:
            boundaries = list(itertools.accumulate(self.weights[:-1]))
            return self.values[bisect.bisect_right(boundaries, quantile)]
        if self.values:
            return self.values[min(int(quantile * len(self.values)), len(self.values) - 1)]
        value = DISTRIBUTIONS[self.shape](quantile, *self.ends)
        if self.step:
            return _tidy(round(value / self.step) * self.step, 12)
        return _tidy(value, 6)

    def middle_of(self, number: int) -> float:
        """The quantile of one of its listed values."""
        if self.weights:
            return sum(self.weights[:number]) + self.weights[number] / 2
        return (number + 0.5) / len(self.values)

    def middles(self) -> list[float]:
        return [self.middle_of(number) for number in range(len(self.values))]


def _read_ends(spec: dict[str, Any], is_normal: bool) -> tuple[float, float]:
    if is_normal:
        return float(spec.get("mu", 0)), float(spec.get("sigma", 1))
    if "min" not in spec or "max" not in spec:
        raise ValueError("give it `values`, or `min` and `max`.")
    low, high = float(spec["min"]), float(spec["max"])
    if not low <= high:
        raise ValueError("its min is above its max.")
    return low, high


def _tidy(value: float, digits: int) -> float:
    """Rounded to so many digits. A whole number becomes an int, which a setting such as lora.r needs."""
    value = float(f"{value:.{digits}g}")
    return int(value) if value % 1 == 0 else value


@dataclass
class Space:
    method: str
    metric: str  # as metrics.jsonl or result.json has it
    sign: int  # 1 or -1: times the metric, lower is better
    target: float | None
    cap: int | None
    parameters: dict[str, Parameter]
    flags: list[str]  # the fixed ones in the file's command
    content: dict[str, Any]  # what must not change while the sweep goes on
    notices: list[str]

    @classmethod
    def read(cls, path: Path) -> "Space":
        tree = read_yaml(path)
        _check_file(tree, path)
        metric = tree.get("metric") or {}
        parameters = {}
        for key, spec in _leaves(tree["parameters"], ""):
            with _naming(f"{path}: the parameter {key}"):
                parameter = Parameter(spec)
                if tree["method"] == "grid" and not parameter.values:
                    raise ValueError("a grid needs listed values. Give `values`, or use method random or bayes.")
            parameters[key.replace("-", "_")] = parameter
        with _naming(f"{path}: run_cap or the metric's target"):
            cap = int(tree["run_cap"]) if "run_cap" in tree else None
            target = float(metric["target"]) if "target" in metric else None
        return cls(
            method=tree["method"],
            metric=plain_name(str(metric.get("name", "val_loss"))),
            sign=-1 if metric.get("goal") == "maximize" else 1,
            target=target,
            cap=cap,
            parameters=parameters,
            flags=_fixed_flags(tree.get("command") or []),
            content={"method": tree["method"], "parameters": tree["parameters"], "order": list(parameters)},
            notices=[f"{key} has no effect here, only at W&B." for key in ONLY_AT_WANDB if key in tree],
        )

    @property
    def varied(self) -> list[str]:
        """The parameters that are not the same in every trial."""
        return [key for key, parameter in self.parameters.items() if len(parameter.values) != 1]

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
        kinds: dict[str, Any] = {}
        for key, parameter in self.parameters.items():
            if parameter.is_ordered:
                kinds[key] = optuna.distributions.FloatDistribution(0, 1)
            else:
                kinds[key] = optuna.distributions.CategoricalDistribution(parameter.middles())
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=2))
        for point, badness in seen:
            value = math.inf if badness is None else badness  # which steers away from it
            study.add_trial(optuna.trial.create_trial(params=self._snapped(point), distributions=kinds, value=value))
        return dict(study.ask(kinds).params)

    def _snapped(self, point: Point) -> Point:
        """The same settings, with each listed value at its middle quantile: Optuna knows it only by that."""
        snapped = dict(point)
        for key, parameter in self.parameters.items():
            if not parameter.is_ordered:
                value = parameter.at(point[key])
                snapped[key] = next(middle for middle in parameter.middles() if parameter.at(middle) == value)
        return snapped


def _check_file(tree: Any, path: Path) -> None:
    if not isinstance(tree, dict) or not isinstance(tree.get("parameters"), dict) or not tree["parameters"]:
        raise InputError(f"{path} is no sweep file: it needs `method` and `parameters`. See examples/sweep.yaml.")
    if unknown := [key for key in tree if key not in (*KEYS, *ONLY_AT_WANDB)]:
        hint = suggestion(str(unknown[0]), KEYS) or " Settings of training go under `parameters`, or in --config."
        raise InputError(f"{path}: a sweep file has no {unknown[0]}.{hint}")
    if tree.get("method") not in ("grid", "random", "bayes"):
        raise InputError(f"{path}: method must be grid, random or bayes.")
    metric = tree.get("metric") or {}
    if not isinstance(metric, dict) or metric.get("goal", "minimize") not in ("minimize", "maximize"):
        raise InputError(f"{path}: write the metric as `metric: {{name: val_loss, goal: minimize}}`, or maximize.")
    command = tree.get("command") or []
    if not isinstance(command, list) or not all(isinstance(word, str) for word in command):
        raise InputError(f"{path}: command must be a list of words.")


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
    if "${program}" in command:
        flags = command[command.index("${program}") :]
    else:
        flags = list(itertools.dropwhile(lambda word: not re.match(r"--\w|[\w.-]+=", word), command))
    for_the_agent = r"\$\{\w+\}|(--)?plugins=wandb|(--)?output[_-]dir=.*"
    kept = [word for word in flags if not re.fullmatch(for_the_agent, word)]
    return [re.sub(r"\$\{envvar:(\w+)\}", r"${\1}", word) for word in kept]


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    """Turns an error over a number into a message that says where the number is."""
    try:
        yield
    except (ValueError, TypeError, ArithmeticError) as error:
        said = str(error) if str(error).endswith((".", "?")) else f"check its numbers ({error})."
        raise InputError(f"{what}: {said}") from None
