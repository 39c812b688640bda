"""A checkpoint on disk: where it lies, its checkpoint.json, and reading its tensors back."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from loratrain import InputError, optim
from loratrain.backends.base import Backend
from loratrain.backends.ranks import from_rank
from loratrain.fused.projection import forget_casts
from loratrain.prepare.storage import sha256, write_json
from loratrain.pretrained import Network

FORMAT_VERSION = 1
State = dict[str, Any]  # the content of checkpoint.json


@dataclass
class Progress:
    """What the loop must know to go on, besides the step. There is no random state: each pass seeds its own."""

    loss_scale: float | None  # only in fp16
    updates: int = 0  # steps that were not skipped
    steps_since_overflow: int = 0
    skipped: int = 0  # steps in a row that no loss scale could save
    position: dict[str, Any] | None = None  # in a stream; other data is found by the step
    metrics: dict[str, float] = field(default_factory=dict)  # of the last step, and its validation

    @property
    def last_step_was_skipped(self) -> bool:
        return self.steps_since_overflow == 0

    def count(self, finite: bool) -> None:
        """After each step, with whether its gradient was finite."""
        if finite:
            self.updates += 1
            self.steps_since_overflow += 1
            self.skipped = 0
        else:
            self.steps_since_overflow = 0
            scale_can_fall = self.loss_scale is not None and self.loss_scale > 1
            self.skipped = 0 if scale_can_fall else self.skipped + 1
        if self.loss_scale:
            self.loss_scale = optim.next_loss_scale(self.loss_scale, self.steps_since_overflow)

    def stored(self) -> State:
        return {
            "loss_scale": self.loss_scale,
            "updates": self.updates,
            "calm": self.steps_since_overflow,
            "skipped": self.skipped,
            "position": self.position,
            "metrics": self.metrics,
        }

    def restore(self, state: State) -> None:
        """`skipped` starts again, so that a run that failed by it can go on with other settings."""
        if self.loss_scale and state["loss_scale"]:  # the precision may have changed
            self.loss_scale = state["loss_scale"]
        self.updates = state["updates"]
        self.steps_since_overflow = state["calm"]
        self.position = state["position"]
        self.metrics = state["metrics"]


class Damaged(InputError):
    pass


def path_of(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:06d}"


def listed(folder: Path) -> dict[int, Path]:
    """A run folder's checkpoints by step, the oldest first."""
    paths = (path for path in folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name))
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in paths))


def read_state(path: Path, verify_files: bool = True) -> State:
    try:
        state: State = json.loads((path / "checkpoint.json").read_text(encoding="utf-8"))
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format {state['format_version']}, from a newer loratrain. Upgrade this one.")
        stored_checksum = state.pop("checksum")
        intact = stored_checksum == _checksum(state)
    except (OSError, ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise Damaged(f"{path} is damaged, or no checkpoint: its checkpoint.json is missing or altered.")
    if verify_files:
        for name, checksum in state["files"].items():
            if not _has_checksum(path / name, checksum):
                raise Damaged(f"{path} is damaged: its {name} is missing, unreadable or altered.")
    return state


def write_state(folder: Path, state: State) -> None:
    write_json(folder / "checkpoint.json", state | {"checksum": _checksum(state)})


def _checksum(state: State) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()


def _has_checksum(file: Path, checksum: str) -> bool:
    try:
        return sha256(file) == checksum
    except InputError:  # it is missing or unreadable
        return False


def has_slot(backend: Backend, name: str, slot: str) -> bool:
    """Muon's momentum is stored as a first moment, and it has no second."""
    return slot != optim.MOMENTS[1] or name not in getattr(backend, "muon_names", ())  # a user's may not know it


def slot_key(name: str, slot: str) -> str:
    return name if slot == "weight" else f"{name}.{slot}"


@dataclass
class Checkpoint:
    """All ranks call its methods together. One reads, and sends to the others."""

    path: Path
    state: State
    rank: int  # one that has it on its disk
    is_own: bool  # it lies in this run's folder there

    def restore(self, backend: Backend, network: Network, slots: tuple[str, ...]) -> None:
        """`slots` are among "weight" and AdamW's moments."""
        backend.reshard()
        forget_casts()
        for (name, shape), slot in itertools.product(backend.shapes.items(), slots):
            if not has_slot(backend, name, slot):
                continue
            values = torch.empty(shape)
            if dist.get_rank() == self.rank:
                key = slot_key(network.key(name), slot)
                stored = network.swap_layout(name, self._read(key)) if key in self._files else None
                if stored is None or stored.shape != shape:
                    raise InputError(f"{self.path} has no {key} of shape {list(shape)}. Use the run's own plugins.")
                values.copy_(network.scale_to_train(name, stored) if slot == "weight" else stored)
            dist.broadcast(values, self.rank)
            backend.set(name, slot, values)

    def tensor(self, key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """As it is stored, on every rank."""
        values = torch.empty(shape, dtype=dtype)
        if dist.get_rank() == self.rank:
            values.copy_(self._read(key))
        dist.broadcast(values.view(-1).view(torch.uint8), self.rank)  # gloo does not know every dtype
        return values

    def plugin_tensors(self) -> dict[str, Tensor]:
        """For rank 0."""
        tensors: dict[str, Tensor] = {}
        for name in self.state["files"]:
            if name.startswith("plugins-"):
                found = safetensors.torch.load_file(self.path / name) if dist.get_rank() == self.rank else {}
                tensors |= found if self.rank == 0 else from_rank(self.rank, found)
        return tensors

    @functools.cached_property
    def _files(self) -> dict[str, Path]:
        """The file that has each key."""
        files = {}
        for name in self.state["files"]:
            if name.endswith(".safetensors"):
                keys = safetensors.safe_open(self.path / name, "pt").keys()
                files.update(dict.fromkeys(keys, self.path / name))
        return files

    def _read(self, key: str) -> Tensor:
        values: Tensor = safetensors.safe_open(self._files[key], "pt").get_tensor(key)
        return values
