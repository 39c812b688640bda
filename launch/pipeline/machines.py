"""Takes the job through the providers in turn, within the caps, and leaves no machine behind."""

import contextlib
import dataclasses
import json
import math
import re
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loratrain import InputError, Preempted, RunError, printable
from loratrain.launch.pipeline import cleanup
from loratrain.launch.pipeline.bundle import Bundle, check_credentials
from loratrain.launch.pipeline.manifest import Manifest
from loratrain.launch.pipeline.state import Attempt, State
from loratrain.launch.providers import Fault, Machine, Provider, Unavailable
from loratrain.plugins._services import redacted, warn
from loratrain.prepare.storage import write_text

SAVE_SECONDS = 300  # ahead of a cap, at most a quarter of the time
LEAST_SECONDS = {True: 120, False: 1}  # worth renting a machine for, and worth starting on one's own
TOO_SMALL = re.compile(r"needs about [\d.,]+ GB")  # from the memory plugin
WHY = {"capped": "its cap is reached", "revoked": "the machine is revoked"}


class Ended(Exception):
    """This machine is of no more use."""

    def __init__(self, outcome: str, why: str = "") -> None:
        super().__init__(why or WHY.get(outcome, outcome))
        self.outcome = outcome  # done, rejected, unavailable, unfit, fault, capped, revoked or lost


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a terminal that has gone must not keep a machine alive
        print(printable(redacted(text)), flush=True)


def hours_left(caps: Any, spent: tuple[float, float], hourly: float) -> float:
    """Under the max_hours and max_dollars of a provider, or of all."""
    dollars = (caps.max_dollars or math.inf) - spent[1]
    return float(min((caps.max_hours or math.inf) - spent[0], dollars / hourly if hourly else math.inf))


class Machines:
    def __init__(
        self, manifest: Manifest, state: State, recipe: str, heard: list[int], on_move: Callable[[str, str, str], None]
    ) -> None:
        self.manifest, self.state, self.recipe, self.heard, self.on_move = manifest, state, recipe, heard, on_move
        self.retries = manifest.compute.retries
        self.reasons: dict[str, str] = {}  # why each provider was left

    def __call__(self) -> str:
        """done, rejected, or exhausted."""
        providers = self.manifest.providers()
        may_return: list[str] = []
        waiting = list(providers)
        left = [machine for machine in Machine.all() if machine.run == str(self.state.folder)]
        last = self.state.attempts[-1] if self.state.attempts else None
        for machine in left:  # by a controller that was killed
            is_as_wanted = last and last.recipe == self.recipe and last.provider in providers
            if last and is_as_wanted and (last.machine, last.outcome) == (machine.name, ""):
                say(f"Taking up {machine.name} at {last.provider} again.")
                if (outcome := self.use(cleanup.provider_of(machine), machine, last)) in ("done", "rejected"):
                    return outcome
            else:
                cleanup.release(machine, self.state)
        while waiting or (may_return and self.take_retry()):
            name = (waiting or may_return).pop(0)
            if (outcome := self.rent(name, providers[name])) in ("done", "rejected"):
                return outcome
            if outcome == "fault" and self.take_retry():
                waiting.insert(0, name)
            elif outcome in ("revoked", "lost"):
                may_return.append(name)
        return "rejected" if self.state.decision() == "rejected" else "exhausted"

    def take_retry(self) -> bool:
        self.retries -= 1
        if self.retries >= 0:
            say(f"Trying again; {self.retries} more after this.")
            time.sleep(self.manifest.compute.poll_seconds * (self.manifest.compute.retries - self.retries))
        return self.retries >= 0

    def heed(self) -> None:
        """While nothing trains."""
        if self.heard:
            raise Preempted("The pipeline has stopped. Run the same command to go on.")
        if self.state.decision() == "rejected":
            raise Ended("rejected")

    def rent(self, name: str, provider: Provider) -> str:
        state = self.state
        try:
            self.heed()
            hourly = provider.hourly()
            own, all = state.spent(name), state.spent()
            seconds = 3600 * min(hours_left(provider, own, hourly), hours_left(self.manifest.compute, all, hourly))
            if seconds < LEAST_SECONDS[provider.is_rented]:
                raise Ended("capped")
            check_credentials(self.manifest, provider, seconds)
        except (Ended, Unavailable, Fault) as error:
            return self.leave(name, error)
        settings, limit = dataclasses.asdict(provider), seconds if seconds < math.inf else None
        machine = Machine(f"loratrain-{uuid.uuid4().hex[:12]}", name, settings, str(state.folder), state.id, limit)
        machine.note()
        state.save(attempts=[*state.attempts, Attempt(name, machine.name, hourly)])
        say(
            f"Starting on {name}"
            + f", at ${hourly:.2f} an hour" * bool(hourly)
            + f", for at most {seconds / 3600:.3g} h" * bool(limit)
            + "."
        )
        return self.use(provider, machine, state.attempts[-1])

    def leave(self, name: str, error: Exception) -> str:
        outcome = error.outcome if isinstance(error, Ended) else "fault" if isinstance(error, Fault) else "unavailable"
        if outcome not in ("done", "rejected"):
            self.reasons[name] = redacted(str(error)).rstrip(".")
            say(f"{name}: {self.reasons[name]}.")
        return outcome

    def use(self, provider: Provider, machine: Machine, attempt: Attempt) -> str:
        outcome = "stopped"
        try:
            session = Session(self, provider, machine, attempt)
            if not attempt.job:
                session.boot()
            while (problem := session.follow()) and self.take_retry():
                session.start()
            raise RunError(f"It failed on {attempt.provider}, with no retry left: {problem}")
        except (Ended, Unavailable, Fault) as error:
            outcome = self.leave(attempt.provider, error)
            return outcome
        finally:
            attempt.outcome = outcome
            with contextlib.suppress(OSError):  # a full disk is no reason to leave it running
                self.state.save()
                if machine.folder.exists():
                    machine.note(is_settled=outcome in ("done", "rejected"))
            cleanup.destroy(machine, self.state, provider)


class Session:
    """The controller's side of one machine."""

    def __init__(self, machines: Machines, provider: Provider, machine: Machine, attempt: Attempt) -> None:
        self.machines, self.provider, self.machine, self.attempt = machines, provider, machine, attempt
        self.manifest, self.state = machines.manifest, machines.state
        self.silence = 60 * self.manifest.compute.silence_minutes
        self.cap = machine.asked_at + (machine.seconds or math.inf)
        self.pause = min(self.manifest.compute.poll_seconds, math.inf if provider.is_remote else 0.3)
        self.sent: dict[str, Any] = {}

    def boot(self) -> None:
        try:
            self.provider.create(self.machine)
        except Unavailable:
            self.state.attempts.remove(self.attempt)
            self.machine.forget()
            raise
        deadline = min(self.cap, time.time() + self.silence)
        while True:
            self.machines.heed()
            with contextlib.suppress(Fault):
                if self.provider.is_ready(self.machine):
                    break
            if time.time() > deadline:
                raise Ended("lost", "the machine did not come up")
            time.sleep(self.pause)
        self.start()
        earlier = [one.provider for one in self.state.attempts[:-1] if one.job]
        tried = earlier[-1:] or list(self.machines.reasons)[-1:]
        if tried and tried[0] != self.attempt.provider:
            self.machines.on_move(tried[0], self.attempt.provider, self.machines.reasons.get(tried[0], ""))

    def start(self) -> None:
        bundle, id = Bundle(self.manifest, self.provider, self.machines.recipe), uuid.uuid4().hex
        if bundle.travels:
            with tempfile.TemporaryDirectory(dir=self.state.folder) as scratch:
                bundle.pack(archive := Path(scratch, "bundle.tar.gz"))
                self.provider.put(self.machine, archive, archive.name)
        self.machines.heed()
        left = self.cap - time.time()
        seconds = max(1e-3, left - min(SAVE_SECONDS, left / 4)) if self.machine.seconds else None
        job = bundle.job(id, self.attempt.provider, seconds)
        self.sent = self.orders()
        for name, content in (("job.json", job), ("orders.json", self.sent), ("secrets.json", bundle.secrets())):
            cleanup.send(self.provider, self.machine, name, content)
        self.attempt.job, self.attempt.recipe = id, self.machines.recipe
        self.state.save(phase="training" if self.state.phase == "starting" else self.state.phase)
        self.provider.start(self.machine)

    def orders(self) -> dict[str, Any]:
        if self.machines.heard:
            return {"stop": "interrupted"}
        return self.state.verdict() | {"publish": self.state.phase == "publishing"}

    def follow(self) -> str:
        """Until the agent ends. Returns the cause of a crash, which is worth another try."""
        status: dict[str, Any] = {"beat": 0, "line_count": 0, "exit": None, "why": ""}
        heard_at, error = time.time(), ""
        while status["exit"] is None:
            time.sleep(self.pause)
            with contextlib.suppress(Fault, ValueError):
                if self.sent != (orders := self.orders()):
                    cleanup.send(self.provider, self.machine, "orders.json", orders)
                    self.sent = orders
                news = json.loads(self.provider.get(self.machine, "status.json"))
                if news["job"] == self.attempt.job and news["beat"] != status["beat"]:
                    error = self.take_in(news, news["line_count"] - status["line_count"]) or error
                    status, heard_at = news, time.time()
            if status["exit"] is None:
                self.check_patience(status["why"], time.time() - heard_at)
        self.keep_files()
        return self.conclude(status, error or f"its step {status['step']} ended with status {status['exit']}.")

    def take_in(self, news: dict[str, Any], new_lines: int) -> str:
        """Returns the last error among the new lines."""
        lines = news["lines"][-new_lines:] if new_lines > 0 else []
        for line in lines:
            say(f"  {line}")
        if news["progress"] and news["progress"] != self.state.progress:
            self.state.save(progress=news["progress"])
        if news.get("step") == "trained" and self.state.phase != "publishing":
            self.state.close_decisions("publishing")
        errors = [line for line in lines if re.match(r"error: |(\[rank\d+\]: )?[A-Z]\w*Error: ", line)]
        return str(errors[-1].removeprefix("error: ")) if errors else ""

    def check_patience(self, why: str, silent: float) -> None:
        if len(self.machines.heard) > 1:
            self.machines.heed()
        if time.time() > self.cap:
            raise Ended("capped")
        with contextlib.suppress(Fault, Unavailable):
            if silent > self.silence or (silent > 2 * self.pause + 1 and self.provider.is_gone(self.machine)):
                self.machines.heed()
                raise Ended("revoked") if why == "revoked" else Ended("lost", "the machine is lost")

    def keep_files(self) -> None:
        for name in ("metrics.jsonl", "report.html") if self.provider.is_remote else ():
            with contextlib.suppress(Fault):
                if content := self.provider.get(self.machine, f"{self.manifest.name}/{name}"):
                    write_text(self.state.folder / name, content.decode(errors="replace"))

    def conclude(self, status: dict[str, Any], error: str) -> str:
        if status["exit"] == 0:
            raise Ended("done")
        self.machines.heed()
        if status["why"] in WHY:
            raise Ended(status["why"])
        if status["step"] == "install" and (self.manifest.compute.install or self.manifest.compute.packages):
            raise InputError(f"The install failed, so check compute.install and compute.packages: {error}")
        if status["step"] in ("install", "check") or TOO_SMALL.search(error):
            raise Ended("unfit", error)
        # No other machine would do better. But the store has just worked for us, so it gets another try.
        if status["exit"] == InputError.exit_status and "store can't be used" not in error:
            raise InputError(error)
        if status["exit"] == Preempted.exit_status:
            raise Ended("revoked", "training was told to stop")
        warn(f"it failed on {self.attempt.provider}: {error}")
        return error
