"""What plugins get of the optimizer: they may build it, change it, and read or change the gradients before it steps."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loratrain import InputError, optim
from loratrain.backends.base import Backend
from loratrain.config import Optim
from loratrain.config_keys import flag
from loratrain.plugins import Hooks, Run, outside_on_gradients

ADAMW_FLAGS = ("type", "lr", "weight_decay", "beta1", "beta2", "eps")
SCHEDULE_FLAGS = ("schedule", "warmup")


def build(run: Run, hook: Hooks, weights: dict[str, nn.Parameter]) -> torch.optim.Optimizer | None:
    """A plugin's optimizer, if one is given."""
    with _noting_reads(run.config.optim) as read:
        supplied = hook("build_optimizer", weights)
    if not supplied:
        return None
    optimizer: torch.optim.Optimizer = supplied[0]
    name = type(optimizer).__name__
    changed = run.config.changed()
    for key in _unused_flags(optimizer, run.config.optim, read):
        if f"optim.{key}" in changed:
            run.log(f"notice: {flag(f'optim.{key}')} has no effect: a plugin's optimizer, {name}, does not use it.")
    return optimizer


@contextlib.contextmanager
def _noting_reads(flags: Optim) -> Iterator[set[str]]:
    """Yields the names of the flags that are read inside."""
    read: set[str] = set()

    class Watched(Optim):
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    kind = type(flags)
    flags.__class__ = Watched
    try:
        yield read
    finally:
        flags.__class__ = kind


def _unused_flags(optimizer: torch.optim.Optimizer, flags: Optim, read: set[str]) -> list[str]:
    groups = optimizer.param_groups

    def is_used(key: str) -> bool:
        """A plugin may have read the flag in an earlier hook."""
        return key in read or any(group.get(key) == getattr(flags, key) for group in groups)

    unused = [key for key in ADAMW_FLAGS if not is_used(key)]
    if all(group.get("lr") is None for group in groups):
        unused += SCHEDULE_FLAGS
    return unused


def show_to_plugins(run: Run, hook: Hooks, backend: Backend) -> None:
    """After this, the schedule knows each group's own rate."""
    usual_rate = run.config.optim.lr
    if backend.muon_names == backend.trainable.keys():
        for key in run.config.changed().keys() & {"optim.beta1", "optim.beta2", "optim.eps"}:
            run.log(f"notice: {flag(key)} has no effect: it is AdamW's, and Muon steps all that is trained.")
    hook("on_optimizer", backend.optimizer)
    optim.keep_own_rates(backend.optimizer, usual_rate)


def show_gradients(run: Run, hook: Hooks, backend: Backend) -> None:
    def get_gradients(names: Sequence[str] | None = None) -> dict[str, Tensor]:
        if names is None:
            return backend.get_gradients(list(backend.trainable))
        own_names = {name: backend.own_name(name) for name in names}
        found = backend.get_gradients(list(own_names.values()))
        return {name: found[own] for name, own in own_names.items() if own in found}

    def set_gradients(gradients: dict[str, Tensor]) -> None:
        for name, values in gradients.items():
            own = backend.own_name(name)
            if values.shape != backend.shapes[own]:
                shapes = f"{list(values.shape)}, and its weight {list(backend.shapes[own])}"
                raise InputError(f"The gradient that a plugin gave for {name} has the shape {shapes}.")
            backend.set_gradient(own, values.detach())

    backend.unscale_gradients()
    run.get_gradients = get_gradients
    run.set_gradients = set_gradients
    try:
        hook("on_gradients")
    finally:
        run.get_gradients = outside_on_gradients
        run.set_gradients = outside_on_gradients
