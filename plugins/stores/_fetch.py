"""Brings a run folder up to what a store has. The resume then finds it there, and judges it as it always does."""

import contextlib
from typing import Any

from loratrain import InputError
from loratrain.checkpoint.format import Damaged as DamagedCheckpoint
from loratrain.checkpoint.format import listed, path_of, read_state
from loratrain.plugins import Run
from loratrain.plugins._services import warn
from loratrain.plugins.export import _exports
from loratrain.plugins.stores._shelf import Damaged, Shelf
from loratrain.plugins.stores._uploads import Stored, stored_checkpoints
from loratrain.prepare.storage import whole_folder

BESIDE_THE_WEIGHTS = ("metrics.jsonl", "config.yaml", "report.html", "result.json")  # the result last: it ends a run


def fetch(shelf: Shelf, run: Run, place: str, name: str | None = None) -> None:
    """The newest sound checkpoint that is ahead of the folder, the best ones, and the result if there is one."""
    stored = stored_checkpoints(shelf)
    if not stored:
        return
    step, run_id = newest_here(run)
    is_empty = step < 0
    if is_empty:
        run_id = _last_run_named(shelf, stored, name or run.folder.resolve().name)
    ahead = [item for item in reversed(stored) if item.run == run_id and item.step > step]
    for newest in ahead:
        marker = _fetch_checkpoint(shelf, run, place, newest, is_newest=True)
        if not marker:
            continue
        for item in ahead:
            if item.step in marker["best"] and item.step not in listed(run.folder):
                _fetch_checkpoint(shelf, run, place, item, is_newest=False)
        _fetch_result(shelf, run, place, newest)
        return
    if ahead and is_empty and not run.config.fresh:
        raise InputError(f"{place} has checkpoints of this run, but no sound one. To start again, add --fresh.")


def newest_here(run: Run) -> tuple[int, str]:
    """The step and the run id of the folder's newest sound checkpoint; -1 if there is none."""
    for step, path in reversed(listed(run.folder).items()):
        with contextlib.suppress(DamagedCheckpoint):
            run_id = read_state(path)["plugins"].get("run id", {}).get("id", "")
            return step, run_id[:8]
    return -1, ""


def _last_run_named(shelf: Shelf, stored: list[Stored], folder_name: str) -> str:
    """Of the runs that have had this folder's name, the id of the last to upload."""
    for item in sorted(stored, key=lambda item: item.number, reverse=True):
        marker = shelf.marker(str(item))
        if marker.get("folder_name") == folder_name:
            return str(marker["run"])
    return ""


def _fetch_checkpoint(shelf: Shelf, run: Run, place: str, item: Stored, is_newest: bool) -> dict[str, Any]:
    """Returns its marker; empty if it is unfinished or damaged."""
    marker = shelf.marker(str(item))
    if not marker:
        return {}
    try:
        with whole_folder(path_of(run.folder, item.step)) as folder:
            shelf.download(marker, folder)
            metrics = folder / "metrics.jsonl"  # it travels with each checkpoint, but belongs to the run folder
            if is_newest and metrics.exists():
                metrics.replace(run.folder / metrics.name)
            metrics.unlink(missing_ok=True)
    except Damaged as error:
        warn(f"in {place}, {error}.")
        return {}
    run.log(f"Fetched step {item.step} from {place}.")
    return marker


def _fetch_result(shelf: Shelf, run: Run, place: str, last: Stored) -> None:
    """If the run has ended there, it has ended here."""
    marker = _version_made_from(shelf, last)
    if not marker:
        return
    target = run.folder / ("adapter" if marker["is_adapter"] else "model")
    try:
        with _exports.replacing(target, run.log) as folder:
            shelf.download(marker, folder)
            for name in BESIDE_THE_WEIGHTS:
                if name in marker["files"]:
                    (folder / name).replace(run.folder / name)
    except Damaged as error:
        warn(f"in {place}, {error}.")
        return
    run.log(f"Fetched {marker['name']} from {place}.")


def _version_made_from(shelf: Shelf, checkpoint: Stored) -> dict[str, Any]:
    """Its marker; empty if there is none."""
    for name in shelf.names():
        if name.startswith("checkpoint-") or name.endswith("-merged"):
            continue
        marker = shelf.marker(name)
        if marker.get("run") == checkpoint.run and marker.get("step") == checkpoint.step:
            return marker
    return {}
