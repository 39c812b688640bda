"""The program of each rank that ranks.py starts. All that it reads and writes is in one temporary folder."""

import contextlib
import os
import pickle
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

from loratrain import InputError, RunError, redaction
from loratrain.arguments import parse
from loratrain.backends.ranks import meet, rank_and_world_size
from loratrain.families import FAMILIES
from loratrain.launch.python import process
from loratrain.launch.python.outcome import Outcome
from loratrain.launch.python.ranks import CALL, ERROR, OUTCOME
from loratrain.launch.python.this_rank import run_to_the_end
from loratrain.plugins.export._formats import FORMATS
from loratrain.prepare import objects


def main(folder: Path) -> None:
    try:
        with process.borrowed():
            outcome = _train(folder)
    except BaseException as error:
        _report(error, folder)
        sys.exit(1)
    if dist.get_rank() == 0:
        (folder / OUTCOME).write_bytes(pickle.dumps(outcome))
    dist.destroy_process_group()


def _train(folder: Path) -> Outcome:
    try:
        call, families, formats = pickle.loads((folder / CALL).read_bytes())
    except Exception as error:
        raise InputError(
            f"The ranks cannot rebuild an object of this call: {type(error).__name__}: {error}. "
            "Define it in the notebook or the script itself, or in a module that they can import."
        ) from error
    FAMILIES.update(families)
    FORMATS.update(formats)
    _, world_size = rank_and_world_size()
    store = meet(dist.FileStore(str(folder / "store"), world_size))
    with call.present() as beside:
        return run_to_the_end(parse(call.argv, "loratrain.fit", beside=beside), store, owns_process=True)


def _report(error: BaseException, folder: Path) -> None:
    """Only the first rank's counts: the others' are the collectives that it broke by leaving."""
    rank = os.environ["RANK"]
    trace = f"On rank {rank}:\n{redaction.hidden(''.join(traceback.format_exception(error)))}"
    if not isinstance(error, RunError | KeyboardInterrupt):
        error.add_note(trace)
    try:
        pickled = objects.pickled(error)
        pickle.loads(pickled)
    except Exception:
        pickled = pickle.dumps(RunError(trace))
    own = folder / f"{ERROR}-{rank}"
    own.write_bytes(pickled)
    with contextlib.suppress(FileExistsError):
        (folder / ERROR).symlink_to(own)
