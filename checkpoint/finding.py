"""Which checkpoint a run goes on from, on any node's disk."""

import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist

from loratrain import InputError, user_path
from loratrain.backends.ranks import from_rank
from loratrain.checkpoint import ownership
from loratrain.checkpoint.folder import RunFolder
from loratrain.checkpoint.format import Checkpoint, Damaged, State, listed, read_state
from loratrain.checkpoint.identity import another_run, compare, differing
from loratrain.config import dotted
from loratrain.plugins import Run
from loratrain.plugins.export import reason_to_export
from loratrain.redaction import safe_settings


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
                    broken.rename(ownership.unused(target.parent, target.name) if target.exists() else target)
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
        if retuned := compare(ended, run, folder.path):
            raise another_run(folder.path, f"a run that has ended, with other settings: {retuned}")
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
        if ended or not same_settings or differing(earlier, run):
            return None, None
    elif config.resume and earlier["settings"].get("resume") != settings["resume"]:
        found = named(run, user_path(config.resume))
    if found:
        retuned = compare(found.state, run, found.path)
        if found.state["step"] > run.total_steps:
            raise another_run(found.path, f"a step past the {run.total_steps:,} that --max-steps or --epochs now give")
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
    compare(found.state, run, found.path)
    run.total_steps = ended["total_steps"]
    run.result["exporting_step"] = ended.get("exporting_step", ended.get("exported_step", ended["step"]))
    run.log(f"{run.folder} has ended, but {why}. Exporting again, from {found.path}.")
    return found, ended["status"] if is_last else None
