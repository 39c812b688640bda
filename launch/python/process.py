"""A command owns its process, and sets it up as it likes. A call only borrows it: here, all of that is put back."""

import contextlib
import csv
import logging
import multiprocessing.pool
import os
import random
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
from tqdm import tqdm

from loratrain import RunError, allocator_defaults, redaction
from loratrain.prepare.storage import naming_the_path

QUIETED_LOGGERS = ("bitsandbytes", "DeepSpeed", "torchft")
THREAD_SECONDS = 10  # for our threads to end. Only one that hangs in a download or an upload takes longer


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Everything but torch, which torch_state.py has. Nothing inside can exit, and no message shows a secret."""
    with contextlib.ExitStack() as undo:
        undo.callback(_restore, os.environ, dict(os.environ))
        os.environ.update(allocator_defaults())
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        for name in ("stdout", "stderr", "excepthook"):  # torch.distributed replaces the last
            undo.callback(setattr, sys, name, getattr(sys, name))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(csv.field_size_limit, csv.field_size_limit())
        undo.enter_context(warnings.catch_warnings())
        for logger in map(logging.getLogger, (None, *QUIETED_LOGGERS)):
            undo.callback(logger.setLevel, logger.level)
        undo.callback(setattr, logging.root, "handlers", list(logging.root.handlers))
        undo.callback(setattr, tqdm, "monitor_interval", tqdm.monitor_interval)
        tqdm.monitor_interval = 0  # or the first bar starts a thread that never ends

        undo.enter_context(redaction.forgotten_afterwards())
        undo.callback(_join_our_threads, set(threading.enumerate()))
        undo.enter_context(_errors_fit_to_leave())
        undo.enter_context(redaction.hidden_on_console())
        undo.enter_context(naming_the_path())
        yield


def _restore(variables: MutableMapping[str, str], before: dict[str, str]) -> None:
    """Touches only those that have changed: the program's other threads may be reading the rest."""
    for name in variables.keys() - before.keys():
        del variables[name]
    variables.update(before.items() - variables.items())


@contextlib.contextmanager
def _errors_fit_to_leave() -> Iterator[None]:
    try:
        with no_exit():
            yield
    except BaseException as error:
        for link in _chain(error):
            parts = tuple(redaction.hidden(part) if isinstance(part, str) else part for part in link.args)
            object.__setattr__(link, "args", parts)  # it may be a frozen dataclass
        let_go(error)
        raise


@contextlib.contextmanager
def no_exit() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise RunError(f"A plugin called exit({error.code!r}). To end a run, call run.request_stop().") from error


def let_go(error: BaseException) -> None:
    """A notebook keeps its last traceback, and through our frames' variables that would keep the model."""
    for link in _chain(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            if str(frame.f_globals.get("__name__")).partition(".")[0] in ("loratrain", "torch", "deepspeed"):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()


def _chain(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links


def _join_our_threads(before: set[threading.Thread]) -> None:
    """Each has been told to end. Those that the user's code started are theirs."""
    deadline = time.monotonic() + THREAD_SECONDS
    for thread in set(threading.enumerate()) - before:
        work: Any = getattr(thread, "_target", None) or getattr(thread, "function", thread)  # the latter of a Timer
        if str(getattr(work, "__module__", "")).startswith(("loratrain.", multiprocessing.pool.__name__)):
            thread.join(max(0.0, deadline - time.monotonic()))
