"""A checkpoint on disk: where it lies, its checkpoint.json, and reading its tensors back."""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from loratrain import InputError
from loratrain.prepare.storage import sha256, write_json
from loratrain.pretrained import Network

FORMAT_VERSION = 1
State = dict[str, Any]  # the content of checkpoint.json


class Trainable(Protocol):
    """A backend. All ranks call its methods together. `slot` is "weight" or one of MOMENTS."""

    shapes: dict[str, torch.Size]

    def get(self, names: Sequence[str], slot: str) -> list[Tensor]: ...
    def set(self, name: str, slot: str, values: Tensor) -> None: ...
    def reshard(self) -> None: ...
    def moments(self, updates: int, loading: bool) -> contextlib.AbstractContextManager[None]: ...


@dataclass
class Progress:
    """What the loop must know to go on, besides the step. There is no random state: each pass seeds its own."""

    loss_scale: float | None  # lifts fp16's small gradients above underflow; None in other precisions
    updates: int = 0  # steps that were not skipped
    calm: int = 0  # finite steps in a row
    skipped: int = 0  # steps in a row that no loss scale could save
    position: dict[str, Any] | None = None  # in a stream; other data is found by the step
    metrics: dict[str, float] = field(default_factory=dict)  # of the last step, and its validation

    def count(self, finite: bool) -> None:
        """The loss scale is halved on overflow, and doubled after a calm stretch."""
        self.updates, self.calm = self.updates + finite, self.calm + 1 if finite else 0
        self.skipped = 0 if finite or (self.loss_scale or 1) > 1 else self.skipped + 1
        if self.loss_scale and self.calm % 1000 == 0:
            self.loss_scale = self.loss_scale * 2 if finite else max(1.0, self.loss_scale / 2)


class Damaged(InputError):
    pass


def path_of(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:06d}"


def listed(folder: Path) -> dict[int, Path]:
    """A run folder's checkpoints by step, the oldest first."""
    paths = (path for path in folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name))
    return dict(sorted((int(path.name[5:]), path) for path in paths))


def _checksum(state: State) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()


def read_state(path: Path, verify_files: bool = True) -> State:
    try:
        state: State = json.loads((path / "checkpoint.json").read_text(encoding="utf-8"))
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format {state['format_version']}, from a newer loratrain. Upgrade this one.")
        intact = state.pop("checksum") == _checksum(state)
    except (OSError, ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise Damaged(f"{path} is damaged, or no checkpoint: its checkpoint.json is missing or altered.")
    for name, checksum in state["files"].items() if verify_files else ():
        with contextlib.suppress(InputError):
            if sha256(path / name) == checksum:
                continue
        raise Damaged(f"{path} is damaged: its {name} is missing, unreadable or altered.")
    return state


def write_state(folder: Path, state: State) -> None:
    write_json(folder / "checkpoint.json", state | {"checksum": _checksum(state)})


@dataclass
class Checkpoint:
    path: Path
    state: State
    rank: int  # one that has it on its disk
    is_own: bool  # it lies in this run's folder there

    def restore(self, backend: Trainable, network: Network, slots: tuple[str, ...]) -> None:
        backend.reshard()
        files = {}
        if dist.get_rank() == self.rank:
            paths = [self.path / name for name in self.state["files"] if name.endswith(".safetensors")]
            files = {key: path for path in paths for key in safetensors.safe_open(path, "pt").keys()}  # noqa: SIM118
        for (name, shape), slot in itertools.product(backend.shapes.items(), slots):
            key, values = slot_key(network.key(name), slot), torch.empty(shape)
            if dist.get_rank() == self.rank:
                stored = (
                    network.swap_layout(name, safetensors.safe_open(files[key], "pt").get_tensor(key))
                    if key in files
                    else None
                )
                if stored is None or stored.shape != shape:
                    raise InputError(f"{self.path} has no {key} of shape {list(shape)}. Use the run's own plugins.")
                values.copy_(stored)
            dist.broadcast(values, self.rank)
            backend.set(name, slot, values)


def slot_key(name: str, slot: str) -> str:
    return name if slot == "weight" else f"{name}.{slot}"
