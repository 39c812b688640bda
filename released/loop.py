"""The released forms of the backends and the checkpoints, which took the Run."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from loratrain import backends
from loratrain.backends import base, ddp, deepspeed, fsdp
from loratrain.checkpoint import finding, folder
from loratrain.checkpoint.format import Checkpoint
from loratrain.config import Deepspeed
from loratrain.data import Batch
from loratrain.plugins import Hooks, Run, _checkpoints, _optimizer, _scoring


def deepspeed_settings(self: Deepspeed, clip: float) -> tuple[dict[str, Any], list[str]]:
    return deepspeed.deepspeed_settings(self, clip)


def forward(run: Run, batch: Batch, sums: dict[str, Tensor]) -> Tensor:
    outputs = run.task.loss(run.model, batch)
    _scoring.count_pass(run, batch, outputs, sums)
    return outputs["loss"] * batch.weight


class _Released(type):
    """What a Trainer makes is of today's class, which is the last base of the released one."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if cls.__module__ == __name__:
            return isinstance(instance, cls.__bases__[-1])
        return super().__instancecheck__(instance)


# --- Backends --------------------------------------------------------------------------------------


class Backend(base.Backend, metaclass=_Released):
    run: Any = None

    def __init__(self, run: Run) -> None:
        self.run = run
        super().__init__(run.config, run.place(), lambda weights: _optimizer.build(run, Hooks(run), weights))

    @property
    def base_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.run.base_dtype or self.run.dtype
        return dtype

    @base_dtype.setter
    def base_dtype(self, dtype: torch.dtype) -> None:
        """The Run has it already."""


class DDP(Backend, ddp.DDP):
    pass


class FSDP(Backend, fsdp.FSDP):
    pass


class DeepSpeed(Backend, deepspeed.DeepSpeed):
    pass


class _Backends(MutableMapping[str, Callable[[Run], Any]]):
    """What a program puts in here is what its Trainer uses."""

    def __init__(self) -> None:
        self.kinds: dict[str, Callable[[Run], Any]] = {"ddp": DDP, "fsdp": FSDP, "deepspeed": DeepSpeed}

    def __getitem__(self, name: str) -> Callable[[Run], Any]:
        return self.kinds[name]

    def __setitem__(self, name: str, kind: Callable[[Run], Any]) -> None:
        def build(config: Any, ranks: Any, build_optimizer: Any) -> Any:
            return kind(ranks.log.__self__)  # the Run

        self.kinds[name] = kind
        backends.BACKENDS[name] = build

    def __delitem__(self, name: str) -> None:
        del self.kinds[name]
        del backends.BACKENDS[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.kinds)

    def __len__(self) -> int:
        return len(self.kinds)


BACKENDS = _Backends()


# --- Checkpoints -----------------------------------------------------------------------------------


class Trainable(Protocol):
    shapes: dict[str, torch.Size]
    has_plugin_optimizer: bool = False

    def get(self, names: Sequence[str], slot: str) -> list[Tensor]: ...
    def set(self, name: str, slot: str, values: Tensor) -> None: ...
    def reshard(self) -> None: ...
    def moments(self, updates: int, loading: bool) -> contextlib.AbstractContextManager[None]: ...


class RunFolder(folder.RunFolder, metaclass=_Released):
    run: Any = None

    def __init__(self, run: Run) -> None:
        self.run = run
        todays = _checkpoints.run_folder(run)
        super().__init__(todays.path, todays.config, todays.ranks, todays.result_of, todays.writes_profile)

    def begin(self, resumed: Checkpoint | None, sources: Any = ()) -> None:
        origin = self.run.origin
        super().begin(resumed, [source for source in (origin.base, origin.adapter) if source])


def result_of(run: Run, status: str) -> dict[str, Any]:
    return run.summary(status)


def newest(run: Run, folder: Path) -> Checkpoint | None:
    return finding.newest_in(folder, run.folder, run.place())


def named(run: Run, path: Path) -> Checkpoint:
    return finding.checkpoint_at(path, run.folder, run.place())
