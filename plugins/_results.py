"""What a hook returns either has its effect, or is an error."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loratrain import InputError, user_path

METRIC_HOOKS = ("on_step", "on_eval")
ONE_ANSWER_HOOKS = ("build_model", "build_optimizer", "choose_export")
INSTEAD = {
    "on_model": "Change the model in place, or supply one in build_model.",
    "on_optimizer": "Change the optimizer in place, or supply one in build_optimizer.",
    "on_pass": "Return nothing; on_step can add metrics.",
    "on_gradients": "Change the gradients with run.set_gradients().",
}


class Misuse(InputError):
    def __init__(self, plugin: str, hook: str, returned: str, remedy: str) -> None:
        super().__init__(f"In the plugin {plugin}, {hook} returned {returned}, which can have no effect. {remedy}")


def call(name: str, plugin: Any, hook: str, run: Any, *arguments: Any) -> Any:
    """Returns the hook's result, in the form in which it is used."""
    if hook in METRIC_HOOKS:
        return _call_with_metrics(name, plugin, hook, run, arguments[0])
    if hook == "build_optimizer":  # a plugin may pop from its dict
        return _optimizer(name, plugin.build_optimizer(run, dict(arguments[0])), arguments[0])
    result = getattr(plugin, hook)(run, *arguments)
    if result is None:
        return None
    if hook == "build_model":
        return _model(name, result)
    if hook == "build_metrics":
        return _metrics(name, hook, result)
    if hook in ("choose_export", "build_export"):
        return _path(name, hook, result)
    if any(result is argument for argument in arguments):  # as model.to(...) does
        return None
    raise Misuse(name, hook, _kind(result), INSTEAD.get(hook, "Return nothing; run.request_stop() ends a run."))


def refuse_rivals(hook: str, results: dict[str, Any]) -> None:
    """There is one network and one optimizer, and one checkpoint is exported."""
    if hook in ONE_ANSWER_HOOKS and len(set(results.values())) > 1:
        raise InputError(f"The plugins {' and '.join(results)} each answer {hook}, and only one can. Leave one out.")


def _call_with_metrics(name: str, plugin: Any, hook: str, run: Any, metrics: dict[str, float]) -> None:
    """The plugin gets a copy. Only the numbers that it adds to that, or returns, go into `metrics`."""
    own = dict(metrics)
    returned = getattr(plugin, hook)(run, own)
    added = {key: float(value) for key, value in own.items() if key not in metrics and _is_metric(key, value)}
    if returned is not None and returned is not own:
        added |= _metrics(name, hook, returned)
    added.pop("step", None)
    metrics.update(added)


def _metrics(name: str, hook: str, returned: Any) -> dict[str, float]:
    if not isinstance(returned, Mapping):
        raise Misuse(name, hook, _kind(returned), "Return a dict of metrics, or call run.request_stop().")
    for key, value in returned.items():
        if not _is_metric(key, value):
            raise Misuse(name, hook, f"{_kind(value)} as {key!r}", "A metric is one number, under a name.")
    return {key: float(value) for key, value in returned.items()}


def _is_metric(key: Any, value: Any) -> bool:
    """NumPy's and torch's scalars count."""
    return isinstance(key, str) and hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0


def _model(name: str, returned: Any) -> Any:
    import torch

    if not isinstance(returned, torch.nn.Module):
        raise Misuse(name, "build_model", _kind(returned), "Return a torch module, or None.")
    return returned


def _optimizer(name: str, returned: Any, weights: dict[str, Any]) -> Any:
    import torch

    if returned is None:
        return None
    if not isinstance(returned, torch.optim.Optimizer):
        raise Misuse(name, "build_optimizer", _kind(returned), "Return a torch.optim.Optimizer, or None.")
    held = {weight for group in returned.param_groups for weight in group["params"]}
    left_out = [key for key, weight in weights.items() if weight not in held]
    if left_out:
        raise InputError(
            f"The optimizer of the plugin {name} leaves out {left_out[0]}, which would not be trained. "
            "Give it all the weights; a group whose lr is 0 keeps its own as they are."
        )
    if len(held) > len(weights):
        raise InputError(
            f"The optimizer of the plugin {name} has a tensor that build_optimizer was not given, which would be "
            "neither shared between ranks nor saved. Add it to the model, or leave it out."
        )
    return returned


def _path(name: str, hook: str, returned: Any) -> Path:
    if not isinstance(returned, str | os.PathLike):
        raise Misuse(name, hook, _kind(returned), "Return a path, or None.")
    path = user_path(os.fspath(returned))
    if hook == "build_export" and not path.exists():
        raise Misuse(name, hook, str(path), "Nothing is there: return what it wrote.")
    if hook == "choose_export" and not (path / "checkpoint.json").exists() and not (path / "checkpoints").is_dir():
        raise Misuse(name, hook, str(path), "No checkpoint is there: return one that on_save was given.")
    return path


def _kind(value: Any) -> str:
    return f"a value of type {type(value).__name__}"
