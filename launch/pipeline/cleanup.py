"""Destroys machines: each at the end of its use, and by `loratrain cleanup` those that a killed controller left."""

import contextlib
import json
import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from loratrain import RunError
from loratrain.arguments import read_early
from loratrain.config import Config
from loratrain.launch.pipeline.manifest import PROVIDERS
from loratrain.launch.pipeline.state import State, controlling
from loratrain.launch.providers import Machine, Provider, until
from loratrain.plugins._services import cause, warn

PAUSES = (1, 5, 0)  # after each try to destroy a machine
SAVE_SECONDS = 300  # that a running job gets to save


def provider_of(machine: Machine) -> Provider:
    """As it was set when the machine was made, whatever the manifest says now."""
    return PROVIDERS[machine.provider](**machine.settings)


def send(provider: Provider, machine: Machine, name: str, content: dict[str, Any]) -> None:
    """As a JSON file in the machine's workspace."""
    with tempfile.NamedTemporaryFile("w") as file:  # which only its owner can read
        json.dump(content, file, default=str)
        file.flush()
        provider.put(machine, Path(file.name), name)


def halt(provider: Provider, machine: Machine) -> float:
    """Lets a job that is running save. Returns when it was last alive, by its machine's clock."""
    status: dict[str, Any] = {}

    def has_ended() -> bool:
        status.update(json.loads(provider.get(machine, "status.json") or "{}"))
        is_running = "exit" in status and status["exit"] is None
        return not is_running or provider.is_gone(machine)

    with contextlib.suppress(Exception):  # it may never have come up, and must be destroyed all the same
        send(provider, machine, "orders.json", {"stop": "interrupted"})
        until(time.time() + SAVE_SECONDS, has_ended, 0.5)
    return float(status.get("beat", 0))


def release(machine: Machine, state: State | None) -> bool:
    """For a machine that no controller has been following."""
    provider = provider_of(machine)
    if provider.is_rented:  # `destroy` halts the others
        halt(provider, machine)
    return destroy(machine, state)


def destroy(machine: Machine, state: State | None, provider: Provider | None = None) -> bool:
    """Returns whether the machine is gone. Its record stays until the provider confirms that."""
    if not machine.folder.exists():
        return True
    provider = provider or provider_of(machine)
    if not provider.is_rented:  # nothing else would end the job there, and only the job's own time counts
        billed_until = max(machine.asked_at, halt(provider, machine))
    elif provider.ends_itself:
        billed_until = machine.cap
    else:
        billed_until = math.inf

    problem = _destroy_with_retries(provider, machine)
    if state and (not problem or not provider.is_rented):
        state.end_attempt(machine.name, min(time.time(), billed_until))
    if problem:
        what = "may still be running and costing money" if provider.is_rented else "may still have our job"
        warn(f"{machine.name} at {machine.provider} {what}: {problem}. Run `loratrain cleanup`.")
        return False
    machine.forget()
    return True


def _destroy_with_retries(provider: Provider, machine: Machine) -> str:
    """Returns the last problem; empty if it worked."""
    for pause in PAUSES:
        try:
            provider.destroy(machine)
            return ""
        except Exception as error:
            problem = cause(error)
            time.sleep(pause)
    return problem


@dataclass
class Cleanup:
    """Destroy the machines that pipelines of this user on this computer made, and no longer look after."""

    dry_run: bool = False
    """Only list them."""
    forget: str | None = None
    """Drop the record of this machine, which you have seen to yourself."""


def main(argv: Sequence[str], prog: str) -> None:
    flags = tyro.cli(Cleanup, args=argv, prog=prog)
    read_early([], Config, {})  # for the providers' secrets in .env
    machines = [machine for machine in Machine.all() if flags.forget in (None, machine.name)]
    if not machines:
        print("No machine is on record.")
    left = 0
    for machine in machines:
        folder = Path(machine.run)
        title = f"{machine.name} at {machine.provider}, of {machine.run}"
        has_pipeline = (folder / "pipeline").is_dir()
        lock = controlling(folder) if has_pipeline else contextlib.nullcontext(True)
        with lock as is_orphan:
            if not is_orphan:
                print(f"{title}: its pipeline is running, so it stays.")
            elif flags.dry_run:
                print(f"{title}: would be destroyed.")
            elif flags.forget:
                machine.forget()
            elif release(machine, State.read(folder)):
                print(f"{title}: destroyed.")
            else:
                print(f"{title}: still there.")
                left += 1
    if left:
        raise RunError(f"{left} machine(s) may still be running. See to them at the provider, then add --forget NAME.")
