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
Result = TypeVar("Result")


def require(package: str, extra: str, what: str = "") -> None:
    """Without importing it, which can take many seconds."""
    spec = importlib.util.find_spec(package)
    if not spec or not spec.origin:  # a folder called wandb/ is no package
        what = what or f"The {extra} plugin"
        raise InputError(f'{what} needs {package}. In loratrain\'s checkout, run: pip install ".[{extra}]"')


def secret(name: str, what: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise InputError(f"{name} is not set. Export {what} under that name, or put it in .env.")
    return value


def redacted(text: str) -> str:
    """Clients quote URLs, headers and keys in their errors."""
    text = redaction.hidden(text)
    hidden = {value.strip(): name for name, value in os.environ.items() if SECRET_NAME.search(name)}
    for value, name in list(hidden.items()):
        if re.fullmatch(r"https?://[\w.:-]+/\S+", value):  # a webhook's path may be quoted without its host
            hidden[urlsplit(value).path] = name
    for value in sorted(hidden, key=len, reverse=True):
        if len(value) >= 8:  # a shorter one would match ordinary words
            text = text.replace(value, f"${{{hidden[value]}}}")
    return redaction.without_url_secrets(text)


def cause(error: BaseException) -> str:
    """One safe line."""
    text = " ".join(redacted(str(error)).split())[:500].rstrip(".")
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}".removesuffix(": ")


def warn(text: str) -> None:
    print(f"warning: {printable(redacted(text))}", file=sys.stderr, flush=True)


def within(seconds: float, action: Callable[[], Result], late: Exception) -> Result:
    """Some clients would wait for ever."""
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
    known, resume = run.state.get("run id"), run.config.saved()["resume"]
    stays = resume is None or user_path(run.config.resume or "").resolve() == run.folder.resolve()
    if not known or not (stays or resume == known["resume"]):
        run.state["run id"] = {"id": uuid.uuid4().hex, "resume": resume}
    return str(run.state["run id"]["id"])


def final_metrics(result: dict[str, Any]) -> dict[str, float]:
    best = {f"best_{name}": value for name, value in result.get("best", {}).items()}
    found = result.get("last", {}) | best | result.get("test", {})
    return {name: value for name, value in found.items() if name != "step" and value is not None}
