"""What a hook returns either has its effect, or is an error."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loratrain import InputError, user_path

METRIC_HOOKS = ("on_step", "on_eval")
INSTEAD = {
    "on_model": "Change the model in place, or supply one in build_model.",
    "on_optimizer": "Change the optimizer in place.",
}


class Misuse(InputError):
    def __init__(self, plugin: str, hook: str, returned: str, remedy: str) -> None:
        super().__init__(f"In the plugin {plugin}, {hook} returned {returned}, which can have no effect. {remedy}")


def call(name: str, plugin: Any, hook: str, run: Any, *arguments: Any) -> Any:
    """Returns the hook's result, in the form in which it is used."""
    method = getattr(plugin, hook)
    if hook in METRIC_HOOKS:
        metrics = arguments[0]
        own = dict(metrics)  # what it changes, or adds that is no number, is its own affair
        returned = method(run, own)
        added = {key: float(value) for key, value in own.items() if key not in metrics and _is_metric(key, value)}
        if returned is not None and returned is not own:
            added |= _metrics(name, hook, returned)
        metrics.update({key: value for key, value in added.items() if key != "step"})
        return None
    result = method(run, *arguments)
    if result is None:
        return None
    if hook == "build_model":
        import torch

        if not isinstance(result, torch.nn.Module):
            raise Misuse(name, hook, _kind(result), "Return a torch module, or None.")
        return result
    if hook in ("choose_export", "build_export"):
        return _path(name, hook, result)
    if any(result is argument for argument in arguments):  # as model.to(...) does
        return None
    raise Misuse(name, hook, _kind(result), INSTEAD.get(hook, "Return nothing; run.request_stop() ends a run."))


def refuse_rivals(hook: str, results: dict[str, Any]) -> None:
    """There is one network, and one checkpoint is exported."""
    if hook in ("build_model", "choose_export") and len(set(results.values())) > 1:
        raise InputError(f"The plugins {' and '.join(results)} each answer {hook}, and only one can. Leave one out.")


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
