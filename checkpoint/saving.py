"""Tensors pass through rank 0 a piece at a time, and a thread writes them beside training."""

import contextlib
import hashlib
import itertools
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from loratrain import InputError, RunError
from loratrain.backends.ranks import from_rank
from loratrain.checkpoint.finding import named
from loratrain.checkpoint.format import (
    FORMAT_VERSION,
    Checkpoint,
    Progress,
    State,
    Trainable,
    path_of,
    read_state,
    slot_key,
    write_state,
)
from loratrain.checkpoint.identity import with_base
from loratrain.optim import MOMENTS
from loratrain.plugins import Hooks, Run
from loratrain.prepare.storage import as_json, sha256, whole_folder
from loratrain.pretrained import Network

PIECE_BYTES = 2**28  # of one file. Rank 0 holds at most five at a time
CHECKSUM_SECONDS = 3  # that a pre-empted run waits for the checksum of its base, before it saves without


class Saver:
    """All ranks call its methods together. One checkpoint is in flight at a time."""

    def __init__(self, run: Run, backend: Trainable, network: Network, progress: Progress, hook: Hooks) -> None:
        self.run, self.backend, self.network, self.progress, self.hook = run, backend, network, progress, hook
        self.adapter_config = network.adapter_config(run.origin.base)
        self.saved_step = -1
        self.in_flight: Path | None = None
        self.thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def path(self) -> Path:
        return path_of(self.run.folder, self.run.step)

    def resume(self, found: Checkpoint | None) -> None:
        if found is None:
            return
        run, state, progress, optim = self.run, found.state, self.progress, self.run.config.optim
        with self.backend.moments(state["updates"], loading=True):
            found.restore(self.backend, self.network, ("weight", *MOMENTS))
        for name in (name for name in state["files"] if name.startswith("plugins-")):
            own = safetensors.torch.load_file(found.path / name) if run.rank == found.rank else {}
            run.tensors |= from_rank(found.rank, own) if found.rank else own
        run.step, run.result = state["step"], state["result"] | run.result
        progress.loss_scale = progress.loss_scale and (state["loss_scale"] or progress.loss_scale)
        vars(progress).update({name: state[name] for name in ("updates", "calm", "position", "metrics")})
        self.saved_step = run.step if found.is_own and found.rank == 0 else -1
        if state["total_steps"] != run.total_steps and 0 < run.step < run.total_steps:
            run.log(
                f"notice: the schedule now spans {run.total_steps:,} steps, not {state['total_steps']:,}: "
                f"the rate goes from {progress.metrics['lr']:.2e} to {optim.rate(run.step, run.total_steps):.2e}."
            )

    def go_back(self, chosen: list[Path]) -> Path:
        """Loads the weights of the checkpoint that rank 0 chose for export, if any. Returns the one to export."""
        self.run.result["exported_step"] = self.run.step
        earlier = self.run.result.get("exporting_step", self.run.step)
        if not chosen and earlier != self.run.step:  # the plugin that once chose it need not be named again
            chosen = [path_of(self.run.folder, earlier)]
        for path in from_rank(0, chosen[:1]):
            best = named(self.run, path)
            best.restore(self.backend, self.network, ("weight",))
            self.run.result["exported_step"] = best.state["step"]
            self.run.log(f"Exporting step {best.state['step']}.")
            return best.path
        return self.path()

    def save(self, wait: bool = False) -> None:
        self.finish()
        self._start()
        if wait:
            self.finish()

    @contextlib.contextmanager
    def before_input_errors(self) -> Iterator[None]:
        """Saves on the way out. Only for errors that all ranks get together, as a stream's or a reward's."""
        try:
            yield
        except InputError:
            if self.run.step:
                self.save(wait=True)
            raise

    def _start(self) -> None:
        """Returns once the tensors are copied."""
        run, path, started = self.run, self.path(), time.perf_counter()
        with_base(run, CHECKSUM_SECONDS if run.wants_stop == "preempted" else None)
        left_out = ("fingerprints", "test", "exporting_as", "exporting_step")
        result = {key: value for key, value in run.result.items() if key not in left_out}
        state = as_json(
            {
                "format_version": FORMAT_VERSION,
                "step": run.step,
                "total_steps": run.total_steps,
                **asdict(self.progress),
            }
            | {"fingerprints": run.result["fingerprints"], "plugins": run.state, "result": result}
            | {"settings": run.config.saved()}
        )
        if run.step == self.saved_step:  # the tensors are there already; a validation may have come since
            if run.rank == 0 and any(
                (old := read_state(path, False))[key] != state[key] for key in ("metrics", "plugins")
            ):
                write_state(path, state | {"files": old["files"]})
            return
        self.saved_step, self.in_flight = run.step, path
        pieces: queue.Queue[tuple[str, dict[str, Tensor]] | bool] = queue.Queue(3)
        if run.rank == 0:
            self.thread = threading.Thread(target=self._write, args=(path, state, pieces))
            self.thread.start()
        complete = False
        try:
            with self.backend.moments(self.progress.updates, loading=False):
                for piece in self._pieces():
                    pieces.put(piece)
            complete = True
        finally:
            pieces.put(complete)
        run.result["save_seconds"] = {"pause": time.perf_counter() - started}

    def _pieces(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        for kind, slots in (("weights", ("weight",)), ("optimizer", MOMENTS)):
            as_adapter = kind == "weights" and self.adapter_config  # one file, which PEFT can load
            file_names = (f"{kind}-{number:05d}.safetensors" for number in itertools.count())
            piece, size = {}, 0
            for name, slot, values in self._gathered(slots):
                if self.run.rank == 0:
                    values = self.network.swap_layout(name, values.detach())
                    piece[slot_key(self.network.key(name), slot)] = torch.empty(values.shape).copy_(values)
                    size += values.nbytes
                if size >= PIECE_BYTES and not as_adapter:
                    yield next(file_names), piece
                    piece, size = {}, 0
            if piece and as_adapter:
                piece |= self.network.rest_of_adapter(piece)
            if piece:
                yield "adapter_model.safetensors" if as_adapter else next(file_names), piece
        for number, (name, values) in enumerate(self.run.tensors.items() if self.run.rank == 0 else ()):
            yield f"plugins-{number:05d}.safetensors", {name: values.detach().to("cpu", copy=True).contiguous()}

    def _gathered(self, slots: tuple[str, ...]) -> Iterator[tuple[str, str, Tensor]]:
        """Small tensors come many at a time, since each collective takes a moment."""
        shapes = self.backend.shapes
        ends = dict(zip(shapes, itertools.accumulate(4 * shape.numel() for shape in shapes.values()), strict=True))
        lots = [list(lot) for _, lot in itertools.groupby(shapes, lambda name: 8 * ends[name] // PIECE_BYTES)]
        for names, slot in itertools.product(lots, slots):
            self.run.passes_done += 1
            yield from zip(names, itertools.repeat(slot), self.backend.get(names, slot), strict=False)

    def _write(self, path: Path, state: State, pieces: "queue.Queue[Any]") -> None:
        started, piece = time.perf_counter(), None
        try:
            with whole_folder(path) as folder:
                files = {}
                if self.adapter_config:
                    (folder / "adapter_config.json").write_text(self.adapter_config)
                    files["adapter_config.json"] = sha256(folder / "adapter_config.json")
                while not isinstance(piece := pieces.get(), bool):
                    name, tensors = piece
                    if not all(np.isfinite(values.float().numpy()).all() for values in tensors.values()):
                        raise RunError(
                            f"Step {state['step']} is not saved: its values are not finite. Lower --optim.lr."
                        )
                    content = safetensors.torch.save(tensors, {"format": "pt"})
                    (folder / name).write_bytes(content)
                    files[name] = hashlib.sha256(content).hexdigest()
                if not piece:
                    raise RunError("A rank failed while the checkpoint was being gathered.")
                write_state(folder, state | {"files": files})
            self.seconds = time.perf_counter() - started
        except BaseException as error:
            self.error = error
            while not isinstance(piece, bool):  # the ranks must get through their gathering
                piece = pieces.get()

    def is_written(self) -> bool:
        return self.thread is not None and not self.thread.is_alive()

    def finish(self) -> None:
        """Waits for the checkpoint in flight, and tells the plugins."""
        path, self.in_flight = self.in_flight, None
        if self.thread:
            self.thread.join()
            self.thread = None
            if self.error:
                raise self.error
            self.run.result["save_seconds"]["write"] = self.seconds
        if path:
            dist.all_reduce(torch.zeros(1))  # the hooks of other ranks may read it too
            self.hook("on_save", path)
