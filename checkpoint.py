"""The run folder and its checkpoints. Whatever is written there appears whole or not at all.

A checkpoint holds each trainable weight and its two moments whole and by name, so it knows nothing of
backends or ranks. Tensors pass through rank 0 a piece at a time, and a thread writes them beside training.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import queue
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import yaml
from torch import Tensor

from loratrain import InputError, RunError, user_path
from loratrain.config import differences, dotted
from loratrain.lora import MOMENTS
from loratrain.plugins import Hooks, Plugin, Run, _ownership
from loratrain.plugins.export import reason_to_export
from loratrain.prepare import storage
from loratrain.prepare.redaction import safe_settings
from loratrain.prepare.storage import as_json, flush, remove, sha256, whole_file, whole_folder, write_json, write_text  # noqa: F401
from loratrain.pretrained import Network, fingerprint

FORMAT_VERSION = 1
PIECE_BYTES = 2**28  # of one file. Rank 0 holds at most five at a time
RESULTS = ("result.json", "adapter", "model")
RUN_FILES = ("config.yaml", "metrics.jsonl", "report.html", "checkpoints", "profile", *RESULTS)
COMPLETE = ("finished", "early_stopped", "approved", "rejected")
# What must stay the same for a run to go on, with the settings that can change it.
FINGERPRINTS = {
    "model": ("model.", "scratch."),
    "quantisation": ("quant.",),
    "task": ("task",),
    "data": ("data.", "split.", "seed"),
    "order": ("batch_size", "seed", "data.seed", "data.shuffle", "data.stream"),
    "adapter": ("lora.", "model.adapter"),
}
CHECKSUM_SECONDS = 3  # that a pre-empted run waits for the checksum of its base, before it saves without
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


def fingerprints(run: Run, network: Network) -> dict[str, str]:
    config, uses = run.config, run.config.objective.steps_per_batch
    return {
        "model": fingerprint(run.origin.base, network.from_files),
        "quantisation": config.quant.type + ", single" * (config.quant.type[-1] == "4" and not config.quant.double),
        "task": type(config.objective).__name__ + f", {uses} steps a batch" * (uses > 1),
        "data": run.dataset.fingerprint(),
        "order": f"{config.batch_size} a step, seed {config.data_seed}{', streamed' * config.data.stream}"
        + f", part {run.part[0]} of {run.part[1]}" * (run.part[1] > 1),
        "adapter": network.adapter.fingerprint() if network.adapter else "",
    }


def checksums(run: Run) -> dict[str, str | None]:
    """Of the weights that a run starts from. Checkpoints of earlier versions have none. `with_base` adds the base's."""
    adapter = run.origin.adapter
    return {"adapter": sha256(adapter.require("adapter_model.safetensors"))[:32] if adapter else None}


def with_base(run: Run, seconds: float | None = None) -> dict[str, str | None]:
    """The run's checksums, once its base is read."""
    found: dict[str, str | None] = run.result.setdefault("checksums", {})
    if run.base_checksum and (checksum := run.base_checksum.get(seconds)):
        found["model"] = checksum
    return found


@contextlib.contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in storage.NO_ROOM:
            raise
        raise RunError(
            f"The disk is full: cannot write to {folder} ({error.strerror}). Earlier checkpoints are intact. Make "
            "room and run the same command again; --plugins keep_best removes old checkpoints as it goes."
        ) from None


# --- The run folder --------------------------------------------------------------------------------


def result_of(run: Run, status: str) -> dict[str, Any]:
    return {"status": status, "step": run.step, "total_steps": run.total_steps, "ranks": run.world_size} | run.result


class RunFolder:
    """Only rank 0 writes anything."""

    def __init__(self, run: Run) -> None:
        self.run, self.path = run, run.folder
        self.lock: IO[str] | None = None
        self.begun = False

    def close(self) -> None:
        if self.lock:
            self.lock.close()

    def names(self) -> list[str]:
        """What this run may write, move or remove."""
        has_profile = "profile" in self.run.config.sections(Plugin) or _ownership.is_ours(self.path / "profile")
        return [name for name in RUN_FILES if name != "profile" or has_profile]

    def claim(self) -> None:
        if self.run.rank:
            return
        if not self.lock:
            _ownership.refuse_foreign(self.path, self.names())
        for tries_left in reversed(range(20)):  # a run that was just killed may take a moment to let go
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self.lock = self.lock or (self.path / ".lock").open("a")
                return fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not tries_left:
                    raise InputError(
                        f"Another run is using {self.path}. Wait, or choose another --output-dir."
                    ) from None
                time.sleep(0.1)
            except OSError as error:
                raise InputError(
                    f"Cannot write to {self.path}: {error.strerror}. Choose another --output-dir."
                ) from None

    def outcome(self) -> State | None:
        """The result and the settings of a run that has ended here."""
        with contextlib.suppress(OSError, ValueError, KeyError, yaml.YAMLError):
            result = json.loads((self.path / "result.json").read_text(encoding="utf-8"))
            is_whole = all(_ownership.is_ours(self.path / name) for name in ("result.json", "config.yaml"))
            if is_whole and "exporting_as" in result:  # it was stopped, or failed, while it exported again
                result["status"] = result["exporting_as"]
            if is_whole and result["status"] in COMPLETE and result["fingerprints"].keys() >= FINGERPRINTS.keys():
                return dict(result, settings=yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8")))
        return None

    def begin(self, resumed: "Checkpoint | None") -> None:
        """Writes config.yaml. What this run would overwrite, and does not continue, moves to earlier-N/."""
        if self.run.rank:
            return
        origin, replaced = self.run.origin, [(self.path / name).resolve() for name in self.names()]
        for source in (origin.base, origin.adapter):
            if source and any(map(source.folder.resolve().is_relative_to, replaced)):
                raise InputError(
                    f"{source.flag} {source.name} lies where this run writes. Choose another --output-dir."
                )
        settings = _ownership.settings_text(self.run.config.saved())
        present = [self.path / name for name in self.names() if (self.path / name).exists()]
        if resumed and resumed.is_own:  # going back leaves what came after
            earlier = [path for step, path in listed(self.path).items() if step > resumed.state["step"]]
            earlier += [path for path in present if path.name in RESULTS and earlier]
        elif listed(self.path) or any(path.name in RESULTS[1:] for path in present):
            earlier = present
        else:  # a start that saved nothing is worth keeping only if it was of something else
            same = self.path / "config.yaml" in present and present[0].read_bytes() == settings.encode()
            earlier = present if self.path / "metrics.jsonl" in present and not same and not resumed else []
        if earlier or any(map(_ownership.is_edited, present)):
            aside = _ownership.unused(self.path, "earlier")
            (aside / "checkpoints").mkdir(parents=True)
            for path in present:
                if path.is_file() and path not in earlier:
                    shutil.copy(path, aside)
            for path in earlier:
                path.rename(aside / path.relative_to(self.path))
            self.run.log(f"notice: what this run would overwrite is now in {aside}.")
        for leftover in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        (self.path / "result.json").unlink(missing_ok=True)  # or a run that is killed would seem to have ended so
        write_text(self.path / "config.yaml", settings)
        self.begun = True

    def write_result(self, status: str) -> None:
        if self.begun:  # a start that is refused leaves an earlier run's result alone
            run, packages = self.run, ("loratrain", "torch", "tokenizers", "bitsandbytes", "deepspeed")
            versions = {name: sys.modules[name].__version__ for name in packages if name in sys.modules}
            versions["python"] = sys.version.split()[0]
            write_json(self.path / "result.json", result_of(run, status) | {"versions": versions})


# --- Reading ---------------------------------------------------------------------------------------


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
            key, values = _key(network.key(name), slot), torch.empty(shape)
            if dist.get_rank() == self.rank:
                stored = (
                    network.turned(name, safetensors.safe_open(files[key], "pt").get_tensor(key))
                    if key in files
                    else None
                )
                if stored is None or stored.shape != shape:
                    raise InputError(f"{self.path} has no {key} of shape {list(shape)}. Use the run's own plugins.")
                values.copy_(stored)
            dist.broadcast(values, self.rank)
            backend.set(name, slot, values)


def _key(name: str, slot: str) -> str:
    return name if slot == "weight" else f"{name}.{slot}"


def from_rank(rank: int, value: Any) -> Any:
    values = [value]
    dist.broadcast_object_list(values, rank)
    return values[0]


def newest(run: Run, folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint on any node's disk: after a restart, another node may be the first."""
    is_own = from_rank(0, folder.resolve() == run.folder.resolve())
    own = listed(folder) if os.environ["LOCAL_RANK"] == "0" else {}
    damaged: list[tuple[int, Path, str]] = []
    while True:
        best = torch.tensor((max(own, default=-1) + 1) * run.world_size - 1 - run.rank)  # of equals, the lowest rank
        dist.all_reduce(best, dist.ReduceOp.MAX)
        if best < 0:
            break
        step, rank = int(best) // run.world_size, run.world_size - 1 - int(best) % run.world_size
        found: State | str = ""
        if run.rank == rank:
            try:
                found = read_state(own[step])
            except Damaged as error:
                found = str(error)
        found, path = from_rank(rank, (found, own.get(step)))
        own.pop(step, None)
        if isinstance(found, dict):
            for holder, broken, problem in damaged:
                run.log(f"warning: {problem} Falling back to step {step}.")
                if is_own and holder == run.rank:
                    target = broken.with_name(f"damaged-{broken.name}")
                    broken.rename(_ownership.unused(target.parent, target.name) if target.exists() else target)
            return Checkpoint(path, found, rank, is_own)
        damaged.append((rank, path, found))
    if damaged:
        raise InputError(f"{damaged[0][2]} There is no sound one before it. To start again, add --fresh.")
    return None


def named(run: Run, path: Path) -> Checkpoint:
    """A checkpoint on rank 0's disk, or the newest in a run folder."""
    if from_rank(0, (path / "checkpoints").is_dir()) and (found := newest(run, path)):
        return found
    if not run.rank and not (path / "checkpoint.json").exists():
        raise InputError(f"--resume {path}: no checkpoint there. For an adapter alone, use --model.adapter.")
    is_own = path.resolve().parent == (run.folder / "checkpoints").resolve()
    return Checkpoint(path, *from_rank(0, None if run.rank else (read_state(path), 0, is_own)))


def find(run: Run, folder: RunFolder) -> tuple[Checkpoint | None, str | None]:
    """The checkpoint to go on from, and the status of a run that has ended here. Both, if it is to export again."""
    config, settings = run.config, run.config.saved()
    ended = from_rank(0, None if run.rank else folder.outcome())
    same_start = ended and not config.fresh and settings["resume"] in (None, ended["settings"].get("resume"))
    if same_start and run.total_steps <= ended["total_steps"]:
        if retuned := _compare(ended, run, folder.path):
            raise _another_run(folder.path, f"a run that has ended, with other settings: {retuned}")
        if reason := from_rank(0, None if run.rank else reason_to_export(run, ended)):
            return _to_export_again(run, ended, reason)
        run.step, run.result = ended["step"], {key: value for key, value in ended.items() if key != "settings"}
        return None, ended["status"]
    found = None
    with contextlib.suppress(*[InputError] * bool(config.fresh or config.resume)):  # they are the way out of damage
        found = newest(run, folder.path)
    # Given again, as at a restart, --fresh and --resume must not throw away the steps that were made since.
    earlier = found.state if found else {"settings": {}}
    if config.fresh:
        # An earlier version saved fewer keys, and hid less of a URL.
        before = dotted(safe_settings(earlier["settings"]))
        same_settings = bool(before) and before.items() <= dotted(settings).items()
        if ended or not same_settings or _differing(earlier, run):
            return None, None
    elif config.resume and earlier["settings"].get("resume") != settings["resume"]:
        found = named(run, user_path(config.resume))
    if found:
        retuned = _compare(found.state, run, found.path)
        if found.state["step"] > run.total_steps:
            raise _another_run(found.path, f"a step past the {run.total_steps:,} that --max-steps or --epochs now give")
        run.log(f"Resuming from {found.path}." + f" notice: {retuned}." * bool(retuned))
    return found, None


def _to_export_again(run: Run, ended: State, why: str) -> tuple[Checkpoint, str | None]:
    found = None
    with contextlib.suppress(InputError):
        found = newest(run, run.folder)
    is_last = found and found.state["step"] == ended["step"]
    if not found or not (is_last or ended["step"] == ended["total_steps"]):  # an early end can't be found again
        raise InputError(
            f"{run.folder} has ended, but {why}, and step {ended['step']} has no sound checkpoint to export from. "
            "`loratrain merge` makes model/ from a sound adapter/. To train again, add --fresh."
        )
    _compare(found.state, run, found.path)
    run.total_steps = ended["total_steps"]
    run.result["exporting_step"] = ended.get("exporting_step", ended.get("exported_step", ended["step"]))
    run.log(f"{run.folder} has ended, but {why}. Exporting again, from {found.path}.")
    return found, ended["status"] if is_last else None


def _result_in(earlier: State) -> State:
    """`earlier` is a result, or a checkpoint's state, which holds the result so far."""
    return earlier["result"] if "format_version" in earlier else earlier


def _differing(earlier: State, run: Run, but_for: str | None = None) -> str | None:
    """The first part of FINGERPRINTS in which this run is not the earlier one. All ranks must call it."""
    for part in FINGERPRINTS:
        if part != but_for and earlier["fingerprints"][part] != run.result["fingerprints"][part]:
            return part
    result = _result_in(earlier)
    labels = [one.get("head", {}).get("id2label") for one in (result, run.result)]
    if labels[0] != labels[1]:
        return "task"
    before: dict[str, str | None] = result.get("checksums", {})
    now = from_rank(0, with_base(run) if "model" in before else run.result.get("checksums", {}))
    for part, checksum in before.items():
        if now.get(part) not in (None, checksum):
            return part
    return None


def _compare(earlier: State, run: Run, where: Path) -> str:
    """Refuses what can't be continued. Returns the changes that only bend the loss curve."""
    changed = differences(dotted(safe_settings(earlier["settings"])), dotted(run.config.saved()))

    def changes(starts: tuple[str, ...]) -> str:
        return "; ".join(change for key, change in changed.items() if key.startswith(starts))

    task = f"{Path(run.config.task).stem}."
    is_older = "checksums" not in _result_in(earlier)  # its version read some rows wrongly
    part = _differing(earlier, run)
    if part == "data" and is_older and not changes(FINGERPRINTS["data"]):
        _allow_other_tokens(run, where)
        part = _differing(earlier, run, but_for="data")
    if part == "adapter" and earlier["fingerprints"][part] == run.result["fingerprints"][part]:
        raise _another_run(where, "a run that began from another --model.adapter, or from other weights in it")
    if part:
        starts = ("task", task) if part == "task" else FINGERPRINTS[part]
        sources = {"data": "--data.path", "model": "--model.name"}
        cause = changes(starts) or f"the content of {sources.get(part, 'a file or a variable')} has changed"
        raise _another_run(where, f"another run, whose {part} differs: {cause}")
    unchecked = ("model.adapter",) if is_older else ()
    return changes(("optim.", "lora.dropout", "seed", task, *unchecked))


def _allow_other_tokens(run: Run, where: Path) -> None:
    """Nothing tells corrected rows from edited ones, so the user has to ask for this."""
    cause = "the content of --data.path has changed, or this version corrects how some of its rows are read"
    if not run.config.resume:
        raise InputError(
            f"{where} was trained on other tokens: {cause}. To go on with today's, add --resume {run.folder}; "
            "to start again, --fresh."
        )
    run.log(f"notice: the run goes on with other tokens: {cause}. It may have seen rows that are now held out.")


def _another_run(where: Path, what: str) -> InputError:
    return InputError(f"{where} holds {what}. Change that back, choose another --output-dir, or add --fresh.")


# --- Saving ----------------------------------------------------------------------------------------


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
                _write_state(path, state | {"files": old["files"]})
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
                    values = self.network.turned(name, values.detach())
                    piece[_key(self.network.key(name), slot)] = torch.empty(values.shape).copy_(values)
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
            self.run.beats += 1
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
                _write_state(folder, state | {"files": files})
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


def _write_state(folder: Path, state: State) -> None:
    write_json(folder / "checkpoint.json", state | {"checksum": _checksum(state)})
