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


def newest_here(run: Run) -> tuple[int, str]:
    """The step and the run id of the folder's newest sound checkpoint; -1 if there is none."""
    for step, path in reversed(listed(run.folder).items()):
        with contextlib.suppress(DamagedCheckpoint):
            return step, read_state(path)["plugins"].get("run id", {}).get("id", "")[:8]
    return -1, ""


def fetch(shelf: Shelf, run: Run, place: str, name: str | None = None) -> None:
    if not (stored := stored_checkpoints(shelf)):
        return
    step, owner = newest_here(run)
    if step < 0:  # of the runs that have had this folder's name, the last to upload
        name = name or run.folder.resolve().name
        markers = (shelf.marker(str(item)) for item in sorted(stored, key=lambda item: -item.number))
        owner = next((one["run"] for one in markers if one.get("folder_name") == name), "")
    ahead = [item for item in reversed(stored) if item.run == owner and item.step > step]
    for newest in ahead:
        if marker := fetch_checkpoint(shelf, run, place, newest, is_newest=True):
            for best in ahead:
                if best.step in marker["best"] and best.step not in listed(run.folder):
                    fetch_checkpoint(shelf, run, place, best, is_newest=False)
            return fetch_result(shelf, run, place, newest)
    if ahead and step < 0 and not run.config.fresh:
        raise InputError(f"{place} has checkpoints of this run, but no sound one. To start again, add --fresh.")


def fetch_checkpoint(shelf: Shelf, run: Run, place: str, item: Stored, is_newest: bool) -> dict[str, Any]:
    """Its marker; empty if it is unfinished or damaged."""
    if marker := shelf.marker(str(item)):
        try:
            with whole_folder(path_of(run.folder, item.step)) as folder:
                shelf.download(marker, folder)
                if is_newest and (folder / "metrics.jsonl").exists():
                    (folder / "metrics.jsonl").replace(run.folder / "metrics.jsonl")
                (folder / "metrics.jsonl").unlink(missing_ok=True)
        except Damaged as error:
            warn(f"in {place}, {error}.")
            return {}
        run.log(f"Fetched step {item.step} from {place}.")
    return marker


def fetch_result(shelf: Shelf, run: Run, place: str, last: Stored) -> None:
    """If the run has ended there, it has ended here."""
    for marker in (shelf.marker(name) for name in shelf.names() if not name.startswith("checkpoint-")):
        if (marker.get("run"), marker.get("step")) == (last.run, last.step) and not marker["name"].endswith("-merged"):
            try:
                with _exports.replacing(
                    run.folder / ("adapter" if marker["is_adapter"] else "model"), run.log
                ) as folder:
                    shelf.download(marker, folder)
                    for name in filter(marker["files"].get, BESIDE_THE_WEIGHTS):
                        (folder / name).replace(run.folder / name)
            except Damaged as error:
                return warn(f"in {place}, {error}.")
            return run.log(f"Fetched {marker['name']} from {place}.")
