"""What trackers, stores and notifications have in common."""

import importlib.util
import os
import re
import sys
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar
from urllib.parse import urlsplit

from loratrain import InputError, printable, redaction, user_path
from loratrain.plugins import Run

SECRET_NAME = re.compile(r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|PASS|KEY|WEBHOOK|CREDENTIALS?)(_|$)")
SUCCESSES = ("finished", "early_stopped", "approved")
SHORTEST_SECRET = 8  # characters. A shorter value would match ordinary words
Result = TypeVar("Result")


def require(package: str, extra: str, what: str = "") -> None:
    """Checks that a package is installed, without importing it, which can take many seconds."""
    spec = importlib.util.find_spec(package)
    if not spec or not spec.origin:  # a folder called wandb/ is no package
        what = what or f"The {extra} plugin"
        raise InputError(f'{what} needs {package}. In loratrain\'s checkout, run: pip install -e ".[{extra}]"')


def secret(name: str, what: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value:
        raise InputError(f"{name} is not set. Export {what} under that name, or put it in .env.")
    return value


def redacted(text: str) -> str:
    """The text without secrets. Clients quote URLs, headers and keys in their errors."""
    text = redaction.hidden(text)
    names = _secrets_in_environment()
    for value in sorted(names, key=len, reverse=True):  # one may be a part of another
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, "${" + names[value] + "}")
    return redaction.without_url_secrets(text)


def _secrets_in_environment() -> dict[str, str]:
    """The variables' names, by their values."""
    names = {value.strip(): name for name, value in os.environ.items() if SECRET_NAME.search(name)}
    for value, name in list(names.items()):
        if re.fullmatch(r"https?://[\w.:-]+/\S+", value):  # a webhook's path may be quoted without its host
            names[urlsplit(value).path] = name
    return names


def cause(error: BaseException) -> str:
    """An error as one short line, without secrets."""
    one_line = " ".join(redacted(str(error)).split())
    text = one_line[:500].rstrip(".")
    if isinstance(error, InputError):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def warn(text: str) -> None:
    print(f"warning: {printable(redacted(text))}", file=sys.stderr, flush=True)


def within(seconds: float, action: Callable[[], Result], late: Exception) -> Result:
    """The action's result; raises `late` if it takes longer. Some clients would wait for ever."""
    outcome: Future[Result] = Future()

    def act() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=act, daemon=True).start()
    if wait([outcome], seconds).not_done:
        raise late
    return outcome.result()


def run_id(run: Run) -> str:
    """The same after every resume. A run that starts afresh, or branches off with --resume, gets a new one."""
    known = run.state.get("run id")
    resume = run.config.saved()["resume"]
    from_own_folder = resume is None or user_path(run.config.resume or "").resolve() == run.folder.resolve()
    # A branch that is started again by the same command still has its --resume.
    is_same_run = known and (from_own_folder or resume == known["resume"])
    if not is_same_run:
        run.state["run id"] = {"id": uuid.uuid4().hex, "resume": resume}
    return str(run.state["run id"]["id"])


def final_metrics(result: dict[str, Any]) -> dict[str, float]:
    """Of the last validation, the best one, and the test."""
    best = {f"best_{name}": value for name, value in result.get("best", {}).items()}
    metrics = result.get("last", {}) | best | result.get("test", {})
    return {name: value for name, value in metrics.items() if name != "step" and value is not None}
