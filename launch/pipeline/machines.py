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
from loratrain.launch.pipeline.bundle import Bundle
from loratrain.launch.pipeline.credentials import check_credentials
from loratrain.launch.pipeline.manifest import Manifest
from loratrain.launch.pipeline.state import Attempt, State
from loratrain.launch.providers import Fault, Machine, Provider, Unavailable
from loratrain.plugins._services import redacted, warn
from loratrain.prepare.storage import write_text

SAVE_SECONDS = 300  # how long before a cap the job stops to save; at most a quarter of its time
LEAST_SECONDS = {True: 120, False: 1}  # worth starting for, by whether the machine is rented
TOO_SMALL = re.compile(r"needs about [\d.,]+ GB")  # from the memory plugin
ERROR_LINE = re.compile(r"error: |(\[rank\d+\]: )?[A-Z]\w*Error: ")  # ours, or the end of a traceback
WHY = {"capped": "its cap is reached", "revoked": "the machine is revoked"}
FINAL = ("done", "rejected")  # the outcomes after which no other machine is needed


class Ended(Exception):
    """This machine is of no more use."""

    def __init__(self, outcome: str, why: str = "") -> None:
        super().__init__(why or WHY.get(outcome, outcome))
        self.outcome = outcome  # done, rejected, unavailable, unfit, fault, capped, revoked or lost


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a terminal that has gone must not keep a machine alive
        print(printable(redacted(text)), flush=True)


def hours_left(caps: Any, spent: tuple[float, float], hourly: float) -> float:
    """Under the max_hours and max_dollars of a provider, or of `compute`."""
    hours_spent, dollars_spent = spent
    hours: float = (caps.max_hours or math.inf) - hours_spent
    dollars: float = (caps.max_dollars or math.inf) - dollars_spent
    return min(hours, dollars / hourly) if hourly else hours


def hours_allowed(manifest: Manifest, state: State, name: str, hourly: float) -> float:
    """At this provider, under its own caps and those over all providers."""
    under_own = hours_left(manifest.providers()[name], state.spent(name), hourly)
    return min(under_own, hours_left(manifest.compute, state.spent(), hourly))


class Machines:
    """Decides which machine comes next. A Session looks after each."""

    def __init__(
        self, manifest: Manifest, state: State, recipe: str, heard: list[int], on_move: Callable[[str, str, str], None]
    ) -> None:
        self.manifest = manifest
        self.state = state
        self.recipe = recipe
        self.heard = heard  # the stop signals so far
        self.on_move = on_move  # takes the last provider, the new one, and the reason
        self.retries = manifest.compute.retries
        self.reasons: dict[str, str] = {}  # why each provider was left

    def __call__(self) -> str:
        """Returns done, rejected, or exhausted."""
        outcome = self._take_up_orphans()
        if outcome in FINAL:
            return outcome
        providers = self.manifest.providers()
        waiting = list(providers)
        may_return: list[str] = []  # whose machine was lost; going back to one costs a retry
        while waiting or (may_return and self.take_retry()):
            name = waiting.pop(0) if waiting else may_return.pop(0)
            outcome = self.rent(name, providers[name])
            if outcome in FINAL:
                return outcome
            if outcome == "fault" and self.take_retry():
                waiting.insert(0, name)
            elif outcome in ("revoked", "lost"):
                may_return.append(name)
        return "rejected" if self.state.decision() == "rejected" else "exhausted"

    def _take_up_orphans(self) -> str:
        """Of the machines that a killed controller left, follows the one with our job, and releases the others."""
        for machine in Machine.of_run(self.state.folder):
            attempt = self._unfinished_attempt(machine)
            if not attempt:
                cleanup.release(machine, self.state)
                continue
            say(f"Taking up {machine.name} at {attempt.provider} again.")
            outcome = self.use(cleanup.provider_of(machine), machine, attempt)
            if outcome in FINAL:
                return outcome
        return ""

    def _unfinished_attempt(self, machine: Machine) -> Attempt | None:
        """The last attempt, if it is under way on this machine and the manifest still asks for it."""
        if not self.state.attempts:
            return None
        last = self.state.attempts[-1]
        is_under_way = last.machine == machine.name and not last.outcome
        is_wanted = last.recipe == self.recipe and last.provider in self.manifest.providers()
        return last if is_under_way and is_wanted else None

    def take_retry(self) -> bool:
        """False if none is left. Each waits longer than the one before."""
        self.retries -= 1
        if self.retries < 0:
            return False
        say(f"Trying again; {self.retries} more after this.")
        used = self.manifest.compute.retries - self.retries
        time.sleep(used * self.manifest.compute.poll_seconds)
        return True

    def heed(self) -> None:
        """Raises if a signal or a rejection has come. For the times when no training would have to save first."""
        if self.heard:
            raise Preempted("The pipeline has stopped. Run the same command to go on.")
        if self.state.decision() == "rejected":
            raise Ended("rejected")

    def rent(self, name: str, provider: Provider) -> str:
        """Records a new machine, and uses it. Returns the outcome."""
        state = self.state
        try:
            self.heed()
            hourly = provider.hourly()
            seconds = 3600 * hours_allowed(self.manifest, state, name, hourly)
            if seconds < LEAST_SECONDS[provider.is_rented]:
                raise Ended("capped")
            check_credentials(self.manifest, provider, seconds)
        except (Ended, Unavailable, Fault) as error:
            return self.leave(name, error)

        machine = Machine(
            name=f"loratrain-{uuid.uuid4().hex[:12]}",
            provider=name,
            settings=dataclasses.asdict(provider),
            run=str(state.folder),
            workspace=state.id,
            seconds=seconds if seconds < math.inf else None,
        )
        machine.note()
        attempt = Attempt(name, machine.name, hourly)
        state.save(attempts=[*state.attempts, attempt])
        price = f", at ${hourly:.2f} an hour" if hourly else ""
        limit = f", for at most {seconds / 3600:.3g} h" if machine.seconds else ""
        say(f"Starting on {name}{price}{limit}.")
        return self.use(provider, machine, attempt)

    def leave(self, name: str, error: Exception) -> str:
        """Says why a provider is left. Returns the outcome."""
        if isinstance(error, Ended):
            outcome = error.outcome
        elif isinstance(error, Fault):
            outcome = "fault"
        else:
            outcome = "unavailable"
        if outcome not in FINAL:
            self.reasons[name] = redacted(str(error)).rstrip(".")
            say(f"{name}: {self.reasons[name]}.")
        return outcome

    def use(self, provider: Provider, machine: Machine, attempt: Attempt) -> str:
        """Runs the job there, again after a crash, and destroys the machine on every way out. Returns the outcome."""
        outcome = "stopped"
        try:
            session = Session(self, provider, machine, attempt)
            if not attempt.job:
                session.boot()
            while True:  # until Ended is raised, as it is on success too
                crash = session.follow()
                if not self.take_retry():
                    raise RunError(f"It failed on {attempt.provider}, with no retry left: {crash}")
                session.start()
        except (Ended, Unavailable, Fault) as error:
            outcome = self.leave(attempt.provider, error)
            return outcome
        finally:
            attempt.outcome = outcome
            with contextlib.suppress(OSError):  # a full disk is no reason to leave it running
                self.state.save()
                if machine.folder.exists():
                    machine.note(is_settled=outcome in FINAL)
            cleanup.destroy(machine, self.state, provider)


class Session:
    """The controller's side of one machine."""

    def __init__(self, machines: Machines, provider: Provider, machine: Machine, attempt: Attempt) -> None:
        self.machines = machines
        self.provider = provider
        self.machine = machine
        self.attempt = attempt
        self.manifest = machines.manifest
        self.state = machines.state
        compute = self.manifest.compute
        self.silence = 60 * compute.silence_minutes  # seconds, after which the machine counts as lost
        self.cap = machine.cap
        self.pause = compute.poll_seconds if provider.is_remote else min(compute.poll_seconds, 0.3)
        self.sent: dict[str, Any] = {}  # the last orders

    def boot(self) -> None:
        """Creates the machine, and starts the job on it."""
        try:
            self.provider.create(self.machine)
        except Unavailable:
            self.state.attempts.remove(self.attempt)
            self.machine.forget()
            raise
        self._wait_until_ready()
        self.start()
        self._tell_of_move()

    def _wait_until_ready(self) -> None:
        deadline = min(self.cap, time.time() + self.silence)
        while True:
            self.machines.heed()
            with contextlib.suppress(Fault):
                if self.provider.is_ready(self.machine):
                    return
            if time.time() > deadline:
                raise Ended("lost", "the machine did not come up")
            time.sleep(self.pause)

    def _tell_of_move(self) -> None:
        """From the provider that last had the job, or else from the last that was passed over."""
        with_a_job = [attempt.provider for attempt in self.state.attempts[:-1] if attempt.job]
        earlier = with_a_job or list(self.machines.reasons)
        if earlier and earlier[-1] != self.attempt.provider:
            reason = self.machines.reasons.get(earlier[-1], "")
            self.machines.on_move(earlier[-1], self.attempt.provider, reason)

    def start(self) -> None:
        """Sends the job, and starts the agent."""
        bundle = Bundle(self.manifest, self.provider, self.machines.recipe)
        if bundle.travels:
            with tempfile.TemporaryDirectory(dir=self.state.folder) as scratch:
                archive = Path(scratch, "bundle.tar.gz")
                bundle.pack(archive)
                self.provider.put(self.machine, archive, archive.name)
        self.machines.heed()

        job_id = uuid.uuid4().hex
        job = bundle.job(job_id, self.attempt.provider, self._seconds_to_train())
        self.sent = self.orders()
        files = {"job.json": job, "orders.json": self.sent, "secrets.json": bundle.secrets()}
        for name, content in files.items():
            cleanup.send(self.provider, self.machine, name, content)

        self.attempt.job = job_id
        self.attempt.recipe = self.machines.recipe
        if self.state.phase == "starting":
            self.state.phase = "training"
        self.state.save()
        self.provider.start(self.machine)

    def _seconds_to_train(self) -> float | None:
        """So that it has saved before the cap. None without a cap."""
        if not self.machine.seconds:
            return None
        left = self.cap - time.time()
        return max(1e-3, left - min(SAVE_SECONDS, left / 4))

    def orders(self) -> dict[str, Any]:
        if self.machines.heard:
            return {"stop": "interrupted"}
        return self.state.verdict() | {"publish": self.state.phase == "publishing"}

    def follow(self) -> str:
        """Until the agent ends. Returns the cause of a crash, which is worth another try. Any other end raises."""
        status: dict[str, Any] = {"beat": 0, "line_count": 0, "exit": None, "why": ""}
        heard_at = time.time()
        error = ""
        while status["exit"] is None:
            time.sleep(self.pause)
            with contextlib.suppress(Fault, ValueError):
                self._send_new_orders()
                news = json.loads(self.provider.get(self.machine, "status.json"))
                if news["job"] == self.attempt.job and news["beat"] != status["beat"]:
                    error = self.take_in(news, news["line_count"] - status["line_count"]) or error
                    status = news
                    heard_at = time.time()
            if status["exit"] is None:
                self.check_patience(status["why"], time.time() - heard_at)
        self.keep_files()
        return self.conclude(status, error or f"its step {status['step']} ended with status {status['exit']}.")

    def _send_new_orders(self) -> None:
        orders = self.orders()
        if orders != self.sent:
            cleanup.send(self.provider, self.machine, "orders.json", orders)
            self.sent = orders

    def take_in(self, news: dict[str, Any], new_lines: int) -> str:
        """Shows the job's new lines, and saves its progress. Returns the last error among those lines."""
        lines = news["lines"][-new_lines:] if new_lines > 0 else []
        for line in lines:
            say(f"  {line}")
        if news["progress"] and news["progress"] != self.state.progress:
            self.state.save(progress=news["progress"])
        if news.get("step") == "trained" and self.state.phase != "publishing":
            self.state.close_decisions("publishing")
        errors = [line for line in lines if ERROR_LINE.match(line)]
        return str(errors[-1].removeprefix("error: ")) if errors else ""

    def check_patience(self, why: str, silent: float) -> None:
        """Raises if there is no more point in waiting for a machine that has been silent for so many seconds."""
        if len(self.machines.heard) > 1:  # a second signal does not wait for the save
            self.machines.heed()
        if time.time() > self.cap:
            raise Ended("capped")
        if self._is_lost(silent):
            self.machines.heed()
            if why == "revoked":
                raise Ended("revoked")
            raise Ended("lost", "the machine is lost")

    def _is_lost(self, silent: float) -> bool:
        if silent > self.silence:
            return True
        is_overdue = silent > 2 * self.pause + 1
        try:
            return is_overdue and self.provider.is_gone(self.machine)
        except (Fault, Unavailable):
            return False

    def keep_files(self) -> None:
        """Copies the run's curves and report here."""
        if not self.provider.is_remote:
            return
        for name in ("metrics.jsonl", "report.html"):
            with contextlib.suppress(Fault):
                content = self.provider.get(self.machine, f"{self.manifest.name}/{name}")
                if content:
                    write_text(self.state.folder / name, content.decode(errors="replace"))

    def conclude(self, status: dict[str, Any], error: str) -> str:
        """Raises what the agent's last status means, or returns the error of a crash."""
        if status["exit"] == 0:
            raise Ended("done")
        self.machines.heed()
        if status["why"] in WHY:
            raise Ended(status["why"])
        if status["step"] == "install" and (self.manifest.compute.install or self.manifest.compute.packages):
            raise InputError(f"The install failed, so check compute.install and compute.packages: {error}")
        if status["step"] in ("install", "check") or TOO_SMALL.search(error):
            raise Ended("unfit", error)
        # No other machine would do better with bad input. But the store has just worked here, so it gets a retry.
        if status["exit"] == InputError.exit_status and "store can't be used" not in error:
            raise InputError(error)
        if status["exit"] == Preempted.exit_status:
            raise Ended("revoked", "training was told to stop")
        warn(f"it failed on {self.attempt.provider}: {error}")
        return error
