"""Tensors pass through rank 0 a piece at a time, and a thread writes them beside training."""

import contextlib
import hashlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from loratrain import RunError
from loratrain.backends.base import Backend
from loratrain.checkpoint.format import Checkpoint, State, has_slot, read_state, slot_key, write_state
from loratrain.checkpoint.optimizer import Gatherers, PluginOptimizerState, check_kind
from loratrain.optim import MOMENTS
from loratrain.prepare.storage import sha256, whole_folder
from loratrain.pretrained import Network

PIECE_BYTES = 2**28  # of one file. Rank 0 holds at most five at a time

Piece = tuple[str, dict[str, Tensor]]  # a file's name, and its tensors by key


class Tensors:
    """The weights and the optimizer's state, out of a backend and back in. All ranks call the methods together."""

    def __init__(self, backend: Backend, network: Network, is_adapter: bool, on_progress: Callable[[], None]) -> None:
        self.backend = backend
        self.network = network
        self.is_adapter = is_adapter
        self.on_progress = on_progress  # a long save is no stuck rank
        self.plugin_state = PluginOptimizerState(backend, network) if backend.has_plugin_optimizer else None

    def restore(self, checkpoint: Checkpoint) -> None:
        check_kind(checkpoint, self.backend)
        if self.plugin_state:
            self.plugin_state.restore(checkpoint)
            checkpoint.restore(self.backend, self.network, ("weight",))
        else:
            with self.backend.moments(checkpoint.state["updates"], loading=True):
                checkpoint.restore(self.backend, self.network, ("weight", *MOMENTS))

    def gather(self, updates: int) -> tuple[State, Iterator[Piece]]:
        """What checkpoint.json must say of the tensors, and their files. Only on rank 0 does the iterator yield any."""
        if self.plugin_state is None:
            return {}, itertools.chain(self._weight_files(), self._moment_files(updates))
        described, gatherers = self.plugin_state.describe()
        state_files = _in_files("optimizer", self._plugin_state(gatherers))
        return {"optimizer": described}, itertools.chain(self._weight_files(), state_files)

    def _weight_files(self) -> Iterator[Piece]:
        weights = self._copies(("weight",))
        if not self.is_adapter:
            yield from _in_files("weights", weights)
            return
        adapter = dict(weights)
        if adapter:  # in one file, which PEFT can load
            yield "adapter_model.safetensors", adapter | self.network.rest_of_adapter(adapter)

    def _moment_files(self, updates: int) -> Iterator[Piece]:
        with self.backend.moments(updates, loading=False):
            yield from _in_files("optimizer", self._copies(MOMENTS))

    def _copies(self, slots: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
        """In fp32 on rank 0's CPU, by stored key and in the stored layout."""
        for batch, slot in itertools.product(self._batches(), slots):
            self.on_progress()
            names = [name for name in batch if has_slot(self.backend, name, slot)]
            gathered = self.backend.get(names, slot)
            if dist.get_rank() != 0:
                continue
            for name, values in zip(names, gathered, strict=True):
                values = self.network.swap_layout(name, values.detach())
                values = torch.empty(values.shape).copy_(values)
                if slot == "weight":
                    values = self.network.scale_to_store(name, values)
                yield slot_key(self.network.key(name), slot), values

    def _batches(self) -> list[list[str]]:
        """Each collective takes a moment, so small tensors come many at a time: about an eighth of a file."""
        batches: dict[int, list[str]] = {}
        bytes_so_far = 0
        for name, shape in self.backend.shapes.items():
            bytes_so_far += 4 * shape.numel()
            batches.setdefault(8 * bytes_so_far // PIECE_BYTES, []).append(name)
        return list(batches.values())

    def _plugin_state(self, gatherers: Gatherers) -> Iterator[tuple[str, Tensor]]:
        for key, gather in gatherers.items():
            self.on_progress()
            values = gather()
            if dist.get_rank() == 0:
                yield key, _copy_on_cpu(values)


def _in_files(kind: str, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Piece]:
    file_names = (f"{kind}-{number:05d}.safetensors" for number in itertools.count())
    piece: dict[str, Tensor] = {}
    size = 0
    for key, values in tensors:
        piece[key] = values
        size += values.nbytes
        if size >= PIECE_BYTES:
            yield next(file_names), piece
            piece = {}
            size = 0
    if piece:
        yield next(file_names), piece


def plugin_files(tensors: dict[str, Tensor]) -> Iterator[Piece]:
    """For rank 0's tensors."""
    if dist.get_rank() == 0:
        for number, (name, values) in enumerate(tensors.items()):
            yield f"plugins-{number:05d}.safetensors", {name: _copy_on_cpu(values)}


def _copy_on_cpu(values: Tensor) -> Tensor:
    return values.detach().to("cpu", copy=True).contiguous()


def update_state(path: Path, state: State) -> None:
    """For a checkpoint that is already written: a validation may have come since."""
    old = read_state(path, verify_files=False)
    if old["metrics"] != state["metrics"] or old["plugins"] != state["plugins"]:
        write_state(path, old | state)


class Writer:
    """All ranks call `start` and `finish` together. One checkpoint is in flight at a time."""

    def __init__(self, adapter_config: str | None) -> None:
        self.adapter_config = adapter_config
        self.in_flight: Path | None = None
        self.thread: threading.Thread | None = None  # on rank 0
        self.error: BaseException | None = None
        self.seconds = 0.0  # that the last write took

    def start(self, path: Path, state: State, pieces: Iterable[Piece]) -> None:
        """Returns once the tensors are copied."""
        self.in_flight = path
        waiting: queue.Queue[Piece | bool] = queue.Queue(3)  # the pieces, and then whether they were all
        if dist.get_rank() == 0:
            self.thread = threading.Thread(target=self._write, args=(path, state, waiting))
            self.thread.start()
        complete = False
        try:
            for piece in pieces:
                waiting.put(piece)
            complete = True
        finally:
            waiting.put(complete)

    def is_written(self) -> bool:
        return self.thread is not None and not self.thread.is_alive()

    def finish(self) -> Path | None:
        """Waits for the checkpoint in flight, if any, and returns it."""
        path = self.in_flight
        self.in_flight = None
        if self.thread:
            self.thread.join()
            self.thread = None
            if self.error:
                raise self.error
        if path:
            dist.all_reduce(torch.zeros(1))  # a barrier: the other ranks may read it too
        return path

    def _write(self, path: Path, state: State, waiting: queue.Queue[Piece | bool]) -> None:
        started = time.perf_counter()
        pieces = _until_complete(waiting)
        try:
            with whole_folder(path) as folder:
                files = {}
                if self.adapter_config:
                    (folder / "adapter_config.json").write_text(self.adapter_config)
                    files["adapter_config.json"] = sha256(folder / "adapter_config.json")
                for name, tensors in pieces:
                    files[name] = _write_file(folder / name, tensors, state["step"])
                write_state(folder, state | {"files": files})
            self.seconds = time.perf_counter() - started
        except BaseException as error:
            self.error = error
            with contextlib.suppress(RunError):
                for _ in pieces:  # the ranks must get through their gathering
                    pass


def _until_complete(waiting: queue.Queue[Piece | bool]) -> Iterator[Piece]:
    while not isinstance(piece := waiting.get(), bool):
        yield piece
    if not piece:
        raise RunError("A rank failed while the checkpoint was being gathered.")


def _write_file(file: Path, tensors: dict[str, Tensor], step: int) -> str:
    """Returns its checksum."""
    if not all(np.isfinite(values.float().numpy()).all() for values in tensors.values()):
        raise RunError(f"Step {step} is not saved: its values are not finite. Lower --optim.lr.")
    content = safetensors.torch.save(tensors, {"format": "pt"})
    file.write_bytes(content)
    return hashlib.sha256(content).hexdigest()
