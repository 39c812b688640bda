"""`loratrain.fit`: the run that `loratrain train` makes, as a call that returns."""

import contextlib
import numbers
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, Literal

from loratrain import InputError, RunError
from loratrain.arguments import parse
from loratrain.command_line import Beside
from loratrain.config import Config
from loratrain.launch import jobs
from loratrain.launch.python import process
from loratrain.launch.python.call import Call, CallReader
from loratrain.launch.python.outcome import Outcome
from loratrain.launch.python.ranks import train_on

PROG = "loratrain.fit"

_running = threading.Lock()


def fit(*, ranks: int | Literal["auto"] | None = None, **keys: Any) -> Outcome:
    """Trains, or goes on with the run that the same call began, and returns its status, folder, metrics and result.

        fit(data={"path": rows}, max_steps=15, optim={"lr": 1e-3})

    `keys` are those of a YAML file, and `config` names such a file. Data may be paths, a list of dicts, a DataFrame, an
    Arrow table or a Dataset. Plugins and the task may be classes or instances, and rewards and scorers functions.
    `ranks` starts so many processes; "auto", one for each GPU. Without it, the run is in this process.

    Raises InputError for bad input, and RunError for another known fault. After Ctrl-C it saves, and then raises
    KeyboardInterrupt.
    """
    try:
        return _fit(ranks, keys)
    except (RunError, KeyboardInterrupt) as error:  # its message says it all
        raise error.with_traceback(None) from error.__cause__


def _fit(ranks: Any, keys: dict[str, Any]) -> Outcome:
    with _one_at_a_time(), process.borrowed(), CallReader() as reader:
        _check_ranks(ranks)
        call = reader.read(keys)
        if ranks in (None, 1) or _world_size() > 1:
            return _train_here(call, reader)
        count = _prepare_for_ranks(ranks, call, reader)
        return train_on(count, call) if count > 1 else _train_here(call, reader)


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    if not _running.acquire(blocking=False):
        raise RunError("Another fit is running in this process. Wait for it, or start this one in another process.")
    try:
        yield
    finally:
        _running.release()


def _check_ranks(ranks: Any) -> None:
    if ranks is None or ranks == "auto":
        return
    if not isinstance(ranks, numbers.Integral) or isinstance(ranks, bool) or int(ranks) < 1:
        raise InputError(f'ranks must be a whole number of at least 1, or "auto", not {ranks!r}.')
    if _world_size() not in (1, ranks):
        raise InputError(f"ranks is {ranks}, and this process is one of {_world_size()} ranks already. Leave it out.")


def _world_size() -> int:
    """Of the job that this process is a part of."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        return int(dist.get_world_size())
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def _prepare_for_ranks(ranks: Any, call: Call, reader: CallReader) -> int:
    """Bad settings are refused here, before any rank starts. Returns their number."""
    with call.present() as beside:
        config = _settings(call, beside, reader)
    return max(1, len(jobs.cards_for(config.device))) if ranks == "auto" else int(ranks)


def _settings(call: Call, beside: Beside, reader: CallReader) -> Config:
    config: Config = parse(call.argv, PROG, beside=beside)
    reader.store_rows(config)
    return config


def _train_here(call: Call, reader: CallReader) -> Outcome:
    from loratrain.launch.python import group, this_rank, torch_state

    # No variable here holds the config, whose plugins hold the model: it is to be freed as the group ends.
    with torch_state.borrowed(), group.joined() as store, call.present() as beside:
        return this_rank.run_to_the_end(_settings(call, beside, reader), store, owns_process=False)
