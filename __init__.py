"""loratrain: a LoRA and QLoRA trainer for language models. Start reading at train.py."""

import contextlib
import dataclasses
import difflib
import importlib
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loratrain import compat, redaction

__version__ = "0.1.0"

compat.install()

if TYPE_CHECKING:
    from loratrain.launch.python.fitting import fit as fit
    from loratrain.launch.python.loading import load as load
else:
    _LAZY = {"fit": "loratrain.launch.python.fitting", "load": "loratrain.launch.python.loading"}

    def __getattr__(name: str) -> Any:
        """`fit` and `load` are imported at their first use, so that importing the package stays quick."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


class RunError(Exception):
    """A failure whose cause is known. Shown as one message, with no traceback."""

    exit_status = 1

    def __str__(self) -> str:
        """Messages quote settings, and go to consoles, logs and notifications."""
        return redaction.without_url_secrets(redaction.hidden(super().__str__()))


class InputError(RunError):
    """Something in the settings or the files that the user can mend."""

    exit_status = 2


class Preempted(RunError):
    """The run has saved and stopped, and the same command goes on."""

    exit_status = 75


class Interrupted(BaseException):
    """A signal before training. No `except Exception` takes it for a fault; it leaves the run as Preempted."""


@contextlib.contextmanager
def one_message(store: Any) -> Iterator[None]:
    """A RunError on any rank: one message on each node, and its exit status on every rank.

    They meet in `store`. No rank leaves before the message is out, since torchrun then ends the others.
    """
    try:
        with redaction.hidden_on_console():
            yield
    except Exception as error:
        first = first_run_error(store, error)
        if first is None:
            raise
        status, message = first
        node = f"told node {os.environ.get('GROUP_RANK', 0)}"
        is_first_on_its_node = store.add(f"{node}/turn", 1) == 1
        if is_first_on_its_node:
            print(f"error: {printable(message)}", file=sys.stderr, flush=True)
            store.set(node, "done")
        store.wait([node])
        sys.exit(status)


def first_run_error(store: Any, error: Exception) -> tuple[int, str] | None:
    """The exit status and the message of the first RunError on any rank, which may be this rank's `error`.

    If there is one, any other error is a collective that the leaving rank broke.
    """
    if isinstance(error, RunError):
        store.compare_set("error", "", f"{error.exit_status} {error}")
    elif not store.check(["error"]):
        return None
    status, message = store.get("error").decode().split(" ", 1)
    return int(status), message


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name; empty when nothing is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def printable(text: str) -> str:
    """Users' text for a terminal: control characters are shown, not obeyed."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def user_path(*parts: str | Path) -> Path:
    """With ~ as a shell reads it: one that names no user stays as it is."""
    return Path(os.path.expanduser(Path(*parts)))  # noqa: PTH111


def limits(default: Any, low: float, below: float = math.inf, *, kw_only: bool = False) -> Any:
    """A setting whose numbers must lie in [low, below). Plugins may use it too."""
    options: dict[str, Any] = {"kw_only": True} if kw_only else {}  # False would overrule the class's own
    return dataclasses.field(default=default, metadata={"limits": (low, below)}, **options)


def allocator_defaults() -> dict[str, str]:
    """Variables that torch reads once, when it first allocates. Those that the user has set are left out."""
    defaults = {
        "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for large CPU tensors
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",  # each size of pass adds its own, at 0.2 MB each
        "LRU_CACHE_CAPACITY": "128",  # torch's own cache of the same
    }
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # no two passes are of one size, which would fragment a card's memory
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return {name: value for name, value in defaults.items() if name not in os.environ}


def cores() -> int:
    """Those that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
