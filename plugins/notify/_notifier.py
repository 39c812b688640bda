"""The base of the notifications: which events there are, what a message says, and how one is posted."""

import contextlib
import json
import os
import re
import socket
import sys
import threading
import time
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any

from loratrain import InputError, RunError, __version__, limits, printable
from loratrain.plugins import Plugin, Run
from loratrain.plugins._services import cause, final_metrics, redacted, secret, warn
from loratrain.prepare.objects import file_of
from loratrain.prepare.retries import retry_after
from loratrain.prepare.storage import as_json
from loratrain.redaction import in_each_text

EVENTS = {  # by the status with which a run ends
    "finished": "success",
    "approved": "success",
    "rejected": "failure",
    "failed": "failure",
    "early_stopped": "early_stop",
    "preempted": "preemption",
}
LONGEST_ERROR = 1000  # characters


@dataclass
class Message:
    event: str  # the name of its switch
    title: str  # one line
    text: str
    facts: dict[str, Any] = field(default_factory=dict)  # the same, for programs


class Later(Exception):
    """The service may take the message after a while."""

    def __init__(self, why: str, seconds: float = 0) -> None:
        super().__init__(why)
        self.seconds = seconds


@dataclass
class Notifier(Plugin):
    """A subclass writes `check` and `deliver`. A message that can't be delivered costs a warning."""

    success: bool = True
    """Tell when the run has finished."""
    failure: bool = True
    """Tell when it has failed, or was rejected."""
    early_stop: bool = True
    """Tell when it has stopped early."""
    preemption: bool = True
    """Tell when a signal or a time limit has stopped it."""
    provider_change: bool = True
    """Tell when it goes on under another LORATRAIN_PROVIDER."""
    wait_seconds: float = limits(20.0, 0)
    """How long to keep trying to deliver a message."""

    def check(self) -> None:
        """Reads settings and secrets. Raises InputError if one is missing."""

    def deliver(self, message: Message) -> None:
        """Raises Later where another try may work."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        self.plugin = file_of(type(self)).stem
        self.sending: list[threading.Thread] = []
        self.planned = False

    def on_setup(self, run: Run) -> None:
        self.check()

    def on_plan(self, run: Run) -> None:
        self.planned = True
        self.provider = run.state.get(f"{self.plugin} provider")  # where it ran before this start, if it did
        run.state[f"{self.plugin} provider"] = os.environ.get("LORATRAIN_PROVIDER") or "local"

    def on_start(self, run: Run) -> None:
        before = self.provider
        now = run.state[f"{self.plugin} provider"]
        if before is not None and before != now:
            self.tell(run, "provider_change", f"moved from {before} to {now}", {"from": before, "to": now})

    def on_end(self, run: Run, status: str) -> None:
        error = sys.exception()  # this hook is called on the error's way out
        try:
            self.check()  # a plugin before this one may have refused the start, so that on_setup was not called
        except InputError:
            return
        if self.planned or status in ("failed", "preempted"):  # else the run had ended before, and was told of then
            facts: dict[str, Any] = {"status": status, "metrics": final_metrics(run.result)}
            if status == "failed" and error:
                facts["error"] = _why_it_failed(run, error)
            self.tell(run, EVENTS[status], status.replace("_", " "), facts)
        self.wait_for_delivery()

    def wait_for_delivery(self) -> None:
        deadline = time.monotonic() + self.wait_seconds + 1
        for thread in self.sending:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                warn(f"the {self.plugin} notification got no answer in {self.wait_seconds:g} seconds.")

    def tell(self, run: Run, event: str, what: str, facts: dict[str, Any]) -> None:
        name = run.folder.resolve().name
        total_steps = getattr(run, "total_steps", None)
        moment = f"Step {run.step:,} of {total_steps:,}" if total_steps else "Before training"
        lines = [f"{moment}, on {socket.gethostname()}, in {run.folder}."]
        lines += [f"{metric}: {value:.6g}" for metric, value in facts.get("metrics", {}).items()]
        if "error" in facts:
            lines.append(facts["error"])
        facts = as_json({"run": name, "step": run.step, "total_steps": total_steps} | facts)
        self.notify(Message(event, f"loratrain: {name} {what}", "\n".join(lines), facts))

    def notify(self, message: Message) -> None:
        """Delivers it in the background, after any earlier message, unless its event is switched off."""
        if not getattr(self, message.event):
            return
        message.title = " ".join(printable(redacted(message.title)).split())
        message.text = printable(redacted(message.text))
        message.facts = in_each_text(redacted, message.facts)
        thread = threading.Thread(target=self.persist, args=[message, self.sending[-1:]], daemon=True)
        self.sending.append(thread)
        thread.start()

    def persist(self, message: Message, earlier: list[threading.Thread]) -> None:
        """Delivers it, with retries for up to wait_seconds."""
        deadline = time.monotonic() + self.wait_seconds
        for thread in earlier:
            thread.join()
        backoff = 1.0
        while True:
            try:
                self.deliver(message)
                return
            except Later as error:
                pause = max(backoff, error.seconds)
                if time.monotonic() + pause > deadline:
                    why = str(error)
                    break
            except Exception as error:
                why = cause(error)
                break
            time.sleep(pause)
            backoff *= 2
        warn(f"the {self.plugin} notification was not sent: {why}.")


def describe_error(error: BaseException) -> str:
    """For a message: ours as they are, and others as one line with their type."""
    return redacted(str(error))[:LONGEST_ERROR] if isinstance(error, RunError) else cause(error)


def _why_it_failed(run: Run, error: BaseException) -> str:
    """This rank may only have seen another one leave, whose error is then in the ranks' store."""
    if not isinstance(error, RunError):
        with contextlib.suppress(RuntimeError):
            if run.store.check(["error"]):
                _exit_status, _, message = run.store.get("error").decode().partition(" ")
                return redacted(message)[:LONGEST_ERROR]
    return describe_error(error)


def webhook_url(name: str) -> str:
    url = secret(name, "the webhook's URL")
    if not re.fullmatch(r"https?://[\w.:\[\]-]+([/?][!-~]*)?", url):
        raise InputError(f"{name} must be a URL that starts with https:// or http://, with no spaces or user name.")
    return url


class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        """urllib would follow with a GET, which loses the message and looks like success."""


def post(url: str, content: dict[str, Any], headers: dict[str, str] | None = None) -> None:
    """Its errors never hold the URL, which is the credential."""
    headers = {"Content-Type": "application/json", "User-Agent": f"loratrain/{__version__}", **(headers or {})}
    request = urllib.request.Request(url, json.dumps(content).encode(), headers)
    try:
        urllib.request.build_opener(NoRedirects).open(request, timeout=10).close()
    except urllib.error.HTTPError as error:
        with error:
            raise _refusal(error) from None
    except OSError as error:
        raise Later(cause(error)) from None


def _refusal(error: urllib.error.HTTPError) -> Exception:
    why = f"the server answered {error.code}"
    if error.code != 429 and error.code < 500:
        return InputError(f"{why}. Check the webhook's URL")
    seconds = asked_pause(error.headers.get("Retry-After", ""), error.read(4096))
    if seconds:
        why += f", and asks for {seconds:.0f} seconds' pause"
    return Later(why, seconds)


def asked_pause(header: str, body: bytes) -> float:
    """In seconds. Discord's body is more exact than its Retry-After."""
    seconds = [retry_after({"Retry-After": header})]
    with contextlib.suppress(ValueError, KeyError, TypeError):
        seconds.append(float(json.loads(body)["retry_after"]))
    return max(seconds)
