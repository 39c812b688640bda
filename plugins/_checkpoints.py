"""Between the Run and checkpoint/, which knows nothing of it: what of a run is saved, and how it comes back."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from loratrain import InputError, compat, optim
from loratrain.backends.base import Backend
from loratrain.backends.ranks import from_rank, same_on_all_ranks
from loratrain.checkpoint import finding, saving
from loratrain.checkpoint.folder import RunFolder
from loratrain.checkpoint.format import FORMAT_VERSION, Checkpoint, Progress, State, path_of
from loratrain.checkpoint.identity import Identity, fingerprints_of, labels_in, quantisation_of
from loratrain.plugins import Hooks, Plugin, Run, _ended
from loratrain.plugins.export import reason_to_export
from loratrain.prepare import storage
from loratrain.prepare.origin import Origin
from loratrain.prepare.storage import as_json, cache_root, sha256
from loratrain.pretrained import Network, fingerprint
from loratrain.pretrained.weights import Checksum

CHECKSUM_SECONDS = 3  # that a pre-empted run waits for the checksum of its base, before it saves without
EXPORTING_AGAIN = ("exporting_as", "exporting_step")  # in the result only while a run that has ended exports again


def run_folder(run: Run) -> RunFolder:
    return RunFolder(run.folder, run.config, run.place(), run.summary, "profile" in run.config.sections(Plugin))


# --- Which run this is -----------------------------------------------------------------------------


def record_identity(run: Run, hook: Hooks, network: Network) -> None:
    run.result["fingerprints"] = fingerprints(run, network)
    if run.origin.rope_factor != 1:  # an adapter has no config.json, so its checkpoints and its export say it
        run.result["rope_factor"] = run.origin.rope_factor
    builders = hook.implementers("build_optimizer")
    if builders:
        run.result["fingerprints"]["optimizer"] = " ".join(builders)
    if not same_on_all_ranks(run.result["fingerprints"]["model"]):
        raise InputError("The nodes have different weights under --model.name. Give each the same files.")
    for role, origin in run.task.other_models(run).items():
        other = _model_fingerprint(origin)
        if not same_on_all_ranks(other):
            raise InputError(f"The nodes have different weights for the {role}. Give each the same files.")
        run.result["fingerprints"]["task"] += f", {role} {other}"

    adapter = run.origin.adapter
    checksum = sha256(adapter.require("adapter_model.safetensors"))[:32] if adapter else None
    run.result["checksums"] = {"adapter": checksum}
    if network.from_files and run.rank == 0:
        run.base_checksum = Checksum(run.origin.base, cache_root(run.config.data))  # read beside training


def fingerprints(run: Run, network: Network) -> dict[str, str]:
    return fingerprints_of(
        run.config,
        model=fingerprint(run.origin.base, network.from_files),
        data=run.dataset.fingerprint(),
        adapter=network.adapter.fingerprint() if network.adapter else "",
        part=run.part,
    )


def _model_fingerprint(origin: Origin) -> str:
    """Of a model that is only read: its base, any adapter, and how it is quantised."""
    parts = [fingerprint(origin.base, has_weights=True), quantisation_of(origin.config)]
    if origin.adapter:
        parts += [sha256(origin.adapter.require(name)) for name in ("adapter_model.safetensors", "adapter_config.json")]
    return storage.key(*parts)


def _record_base_checksum(run: Run, seconds: float | None = None) -> str | None:
    """Waits for it, for `seconds` at most."""
    checksum = run.base_checksum.get(seconds) if run.base_checksum else None
    if checksum:
        run.result.setdefault("checksums", {})["model"] = checksum
    return checksum


def find(run: Run, folder: RunFolder) -> tuple[Checkpoint | None, str | None]:
    """The checkpoint to go on from, and the status of a run that has ended here. Both, if it is to export again."""
    identity = Identity(
        run.config,
        run.folder,
        run.result["fingerprints"],
        labels=labels_in(run.result),
        checksums=run.result.get("checksums", {}),
        base_checksum=lambda: _record_base_checksum(run),
    )
    start = finding.find_start(identity, folder, run.total_steps, run.place(), lambda x: reason_to_export(run, x))
    ended = start.ended
    if ended is None:
        return start.checkpoint, None
    _ended.check_settings(run, ended["settings"])
    if start.checkpoint is None:
        run.step = ended["step"]
        run.result = {key: value for key, value in ended.items() if key != "settings"}
        return None, ended["status"]
    run.total_steps = ended["total_steps"]
    run.result["exporting_step"] = ended.get("exporting_step", ended.get("exported_step", ended["step"]))
    has_steps_to_repeat = start.checkpoint.state["step"] != ended["step"]
    return start.checkpoint, None if has_steps_to_repeat else ended["status"]


# --- Saving and restoring --------------------------------------------------------------------------


class Saver:
    """All ranks call its methods together."""

    def __init__(self, run: Run, backend: Backend, network: Network, progress: Progress, hook: Hooks) -> None:
        self.run = run
        self.backend = backend
        self.network = network
        self.progress = progress
        self.hook = hook
        adapter_config = network.adapter_config(run.origin.base)
        self.tensors = saving.Tensors(backend, network, bool(adapter_config), self._show_life)
        self.writer = saving.Writer(adapter_config)
        self.saved_step = -1

    def _show_life(self) -> None:
        self.run.passes_done += 1

    def path(self) -> Path:
        return path_of(self.run.folder, self.run.step)

    def resume(self, found: Checkpoint | None) -> None:
        if found is None:
            return
        run, state = self.run, found.state
        self.tensors.restore(found)
        self.progress.restore(state)
        run.tensors |= found.plugin_tensors()
        run.tensors = compat.with_todays_weight_names(run.tensors, run.architecture)
        run.step = state["step"]
        run.result = state["result"] | run.result
        self.saved_step = run.step if found.is_own and found.rank == 0 else -1
        if state["total_steps"] != run.total_steps and 0 < run.step < run.total_steps:
            rates = optim.scheduled_rates(self.backend.optimizer, run.config.optim, run.step, run.total_steps)
            run.log(
                f"notice: the schedule now spans {run.total_steps:,} steps, not {state['total_steps']:,}: "
                f"the rate goes from {self.progress.metrics['lr']:.2e} to {rates.get(0, 0.0):.2e}."
            )

    def save(self, wait: bool = False) -> None:
        """Returns once the tensors are copied, or with `wait` once they are on disk."""
        self.finish()
        started = time.perf_counter()
        state = self._state()
        if self.run.step != self.saved_step:
            self.saved_step = self.run.step
            about_tensors, files = self.tensors.gather(self.progress.updates)
            files = itertools.chain(files, saving.plugin_files(self.run.tensors))
            self.writer.start(self.path(), state | about_tensors, files)
            self.run.result["save_seconds"] = {"pause": time.perf_counter() - started}
        elif self.run.rank == 0:
            saving.update_state(self.path(), state)
        if wait:
            self.finish()

    def _state(self) -> State:
        run = self.run
        _record_base_checksum(run, CHECKSUM_SECONDS if run.wants_stop == "preempted" else None)
        left_out = ("fingerprints", "test", *EXPORTING_AGAIN)
        state: State = as_json(
            {
                "format_version": FORMAT_VERSION,
                "step": run.step,
                "total_steps": run.total_steps,
                **self.progress.stored(),
                "fingerprints": run.result["fingerprints"],
                "plugins": run.state,
                "result": {key: value for key, value in run.result.items() if key not in left_out},
                "settings": run.config.saved(),
            }
        )
        return state

    def is_written(self) -> bool:
        return self.writer.is_written()

    def finish(self) -> None:
        """Waits for the checkpoint in flight, and tells the plugins."""
        path = self.writer.finish()
        if path:
            if self.run.rank == 0:
                self.run.result["save_seconds"]["write"] = self.writer.seconds
            self.hook("on_save", path)

    @contextlib.contextmanager
    def before_input_errors(self) -> Iterator[None]:
        """Saves on the way out. Only for errors that all ranks get together, as a stream's or a reward's."""
        try:
            yield
        except InputError:
            if self.run.step:
                self.save(wait=True)
            raise

    def go_back(self, chosen: list[Path]) -> Path:
        """Loads the weights of the checkpoint that rank 0 chose for export, if any. Returns the one to export."""
        run = self.run
        run.result["exported_step"] = run.step
        exported_before = run.result.get("exporting_step", run.step)
        if not chosen and exported_before != run.step:  # the plugin that once chose it need not be named again
            chosen = [path_of(run.folder, exported_before)]
        path = from_rank(0, chosen[0] if chosen else None)
        if path is None:
            return self.path()
        best = finding.checkpoint_at(path, run.folder, run.place())
        best.restore(self.backend, self.network, ("weight",))
        run.result["exported_step"] = best.state["step"]
        run.log(f"Exporting step {best.state['step']}.")
        return best.path


def export(run: Run, hook: Hooks, source: Path) -> None:
    """Has the plugins write their results from a checkpoint, and tells all plugins of each."""
    written = from_rank(0, hook("build_export", source))
    for key in EXPORTING_AGAIN:  # before a store publishes the result
        run.result.pop(key, None)
    for path in written:
        hook("on_export", path)
