"""Which checkpoint a run goes on from, on any node's disk. All ranks must call the functions here together."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from loratrain import InputError, user_path
from loratrain.backends.ranks import Ranks, from_rank, max_over_ranks
from loratrain.checkpoint import ownership
from loratrain.checkpoint.folder import RunFolder
from loratrain.checkpoint.format import Checkpoint, Damaged, State, listed, read_state
from loratrain.checkpoint.identity import Identity, another_run
from loratrain.config_keys import dotted
from loratrain.redaction import safe_settings


@dataclass
class Start:
    """With neither field, the run starts from step 0. With both, it has ended and is to export again."""

    checkpoint: Checkpoint | None = None
    ended: State | None = None  # the result and the settings of this same run, if it has ended here


def find_start(
    identity: Identity,
    folder: RunFolder,
    total_steps: int,
    ranks: Ranks,
    reason_to_export: Callable[[State], str | None],
) -> Start:
    """`reason_to_export` is asked on rank 0, about a run that has ended."""
    ended = from_rank(0, folder.outcome() if ranks.rank == 0 else None)
    if ended and _asks_for_nothing_new(identity, total_steps, ended):
        changes = identity.compare(ended, folder.path, ranks.log)
        if changes:
            raise another_run(folder.path, f"a run that has ended, with other settings: {changes}")
        reason = from_rank(0, reason_to_export(ended) if ranks.rank == 0 else None)
        return Start(_to_export_again(identity, ended, reason, ranks) if reason else None, ended)

    found = _to_resume(identity, ranks, has_ended=bool(ended))
    if found:
        changes = identity.compare(found.state, found.path, ranks.log)
        if found.state["step"] > total_steps:
            raise another_run(found.path, f"a step past the {total_steps:,} that --max-steps or --epochs now give")
        notice = f" notice: {changes}." if changes else ""
        ranks.log(f"Resuming from {found.path}.{notice}")
    return Start(found)


def _asks_for_nothing_new(identity: Identity, total_steps: int, ended: State) -> bool:
    same_resume = identity.config.saved()["resume"] in (None, ended["settings"].get("resume"))
    return same_resume and not identity.config.fresh and total_steps <= ended["total_steps"]


def _to_resume(identity: Identity, ranks: Ranks, has_ended: bool) -> Checkpoint | None:
    """Given again, as at a restart, --fresh and --resume must not throw away the steps that were made since."""
    config = identity.config
    try:
        own = newest_in(identity.folder, identity.folder, ranks)
    except InputError:
        if not config.fresh and not config.resume:  # they are the way out of damage
            raise
        own = None
    if config.fresh:
        return own if own and not has_ended and _is_same_command(identity, own.state) else None
    if config.resume and not (own and own.state["settings"].get("resume") == config.saved()["resume"]):
        return checkpoint_at(user_path(config.resume), identity.folder, ranks)
    return own


def _is_same_command(identity: Identity, earlier: State) -> bool:
    before = dotted(safe_settings(earlier["settings"]))  # an earlier version saved fewer keys, and hid less of a URL
    return before.items() <= dotted(identity.config.saved()).items() and not identity.differing(earlier)


def _to_export_again(identity: Identity, ended: State, reason: str, ranks: Ranks) -> Checkpoint:
    """The last step's checkpoint; or an earlier one, if training on from there leads to the same end."""
    folder = identity.folder
    found = None
    with contextlib.suppress(InputError):
        found = newest_in(folder, folder, ranks)
    ended_early = ended["step"] != ended["total_steps"]
    if not found or (ended_early and found.state["step"] != ended["step"]):
        raise InputError(
            f"{folder} has ended, but {reason}, and step {ended['step']} has no sound checkpoint to export from. "
            "`loratrain merge` makes model/ from a sound adapter/. To train again, add --fresh."
        )
    identity.compare(found.state, found.path, ranks.log)
    ranks.log(f"{folder} has ended, but {reason}. Exporting again, from {found.path}.")
    return found


def checkpoint_at(path: Path, own_folder: Path, ranks: Ranks) -> Checkpoint:
    """A checkpoint on rank 0's disk, or the newest in a run folder."""
    is_run_folder = from_rank(0, (path / "checkpoints").is_dir())
    found = newest_in(path, own_folder, ranks) if is_run_folder else None
    if found:
        return found
    state = None
    if ranks.rank == 0:
        if not (path / "checkpoint.json").exists():
            raise InputError(f"--resume {path}: no checkpoint there. For an adapter alone, use --model.adapter.")
        state = read_state(path)
    is_own = path.resolve().parent == (own_folder / "checkpoints").resolve()
    state, is_own = from_rank(0, (state, is_own))
    return Checkpoint(path, state, 0, is_own)


@dataclass
class _Reading:
    step: int
    rank: int  # that has the checkpoint on its disk
    path: Path
    state: State | None = None
    damage: str = ""


def newest_in(folder: Path, own_folder: Path, ranks: Ranks) -> Checkpoint | None:
    """The newest sound checkpoint on any node's disk: after a restart, another node may be the first."""
    is_own = from_rank(0, folder.resolve() == own_folder.resolve())
    unread = listed(folder) if os.environ["LOCAL_RANK"] == "0" else {}
    damaged: list[_Reading] = []
    while reading := _read_newest(unread, ranks):
        if reading.state is None:
            damaged.append(reading)
            continue
        for other in damaged:
            ranks.log(f"warning: {other.damage} Falling back to step {reading.step}.")
            if is_own and other.rank == ranks.rank:
                _rename_as_damaged(other.path)
        return Checkpoint(reading.path, reading.state, reading.rank, is_own)
    if damaged:
        raise InputError(f"{damaged[0].damage} There is no sound one before it. To start again, add --fresh.")
    return None


def _read_newest(unread: dict[int, Path], ranks: Ranks) -> _Reading | None:
    """Takes the highest step out of all ranks' `unread`. The lowest rank that has it reads it for all."""
    (step,) = max_over_ranks([max(unread, default=-1)])
    if step < 0:
        return None
    path = unread.pop(step, None)
    (minus_reader,) = max_over_ranks([-ranks.rank if path else -ranks.world_size])
    reader = -minus_reader
    own = None
    if path and ranks.rank == reader:
        try:
            own = _Reading(step, reader, path, state=read_state(path))
        except Damaged as error:
            own = _Reading(step, reader, path, damage=str(error))
    reading: _Reading = from_rank(reader, own)
    return reading


def _rename_as_damaged(path: Path) -> None:
    target = path.with_name(f"damaged-{path.name}")
    if target.exists():
        target = ownership.unused(target.parent, target.name)
    path.rename(target)
