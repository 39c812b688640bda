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

PAUSES = (1, 5, 0)
SAVE_SECONDS = 300


def provider_of(machine: Machine) -> Provider:
    """As it was set when the machine was made, whatever the manifest says now."""
    return PROVIDERS[machine.provider](**machine.settings)


def send(provider: Provider, machine: Machine, name: str, content: dict[str, Any]) -> None:
    with tempfile.NamedTemporaryFile("w") as file:  # which only its owner can read
        json.dump(content, file, default=str)
        file.flush()
        provider.put(machine, Path(file.name), name)


def halt(provider: Provider, machine: Machine) -> float:
    """Lets a job that is running save. Returns when it was last alive, by its machine's clock."""
    status: dict[str, Any] = {}

    def has_ended() -> bool:
        status.update(json.loads(provider.get(machine, "status.json") or "{}"))
        return status.get("exit", 0) is not None or provider.is_gone(machine)

    with contextlib.suppress(Exception):  # it may never have come up, and must be destroyed all the same
        send(provider, machine, "orders.json", {"stop": "interrupted"})
        until(time.time() + SAVE_SECONDS, has_ended, 0.5)
    return float(status.get("beat", 0))


def release(machine: Machine, state: State | None) -> bool:
    """For a machine that no controller has been following."""
    if (provider := provider_of(machine)).is_rented:
        halt(provider, machine)
    return destroy(machine, state)


def destroy(machine: Machine, state: State | None, provider: Provider | None = None) -> bool:
    """Its record stays until the provider confirms."""
    if not machine.folder.exists():
        return True
    provider = provider or provider_of(machine)
    last_cost = machine.asked_at + (machine.seconds or math.inf) if provider.ends_itself else math.inf
    if not provider.is_rented:  # where nothing else would end the job, and only its own time counts
        last_cost = max(machine.asked_at, halt(provider, machine))
    for pause in PAUSES:
        try:
            provider.destroy(machine)
            problem = ""
            break
        except Exception as error:
            problem = cause(error)
            time.sleep(pause)
    if state and (not problem or not provider.is_rented):
        for attempt in (attempt for attempt in state.attempts if attempt.machine == machine.name):
            attempt.ended = attempt.ended or max(attempt.began, min(time.time(), last_cost))
        state.save()
    if problem:
        what = "may still be running and costing money" if provider.is_rented else "may still have our job"
        warn(f"{machine.name} at {machine.provider} {what}: {problem}. Run `loratrain cleanup`.")
    else:
        machine.forget()
    return not problem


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
    machines, left = [one for one in Machine.all() if flags.forget in (None, one.name)], 0
    for machine in machines:
        folder, title = Path(machine.run), f"{machine.name} at {machine.provider}, of {machine.run}"
        with controlling(folder) if (folder / "pipeline").is_dir() else contextlib.nullcontext(True) as is_orphan:
            if not is_orphan or flags.dry_run:
                print(f"{title}: {'would be destroyed' if is_orphan else 'its pipeline is running, so it stays'}.")
            elif flags.forget:
                machine.forget()
            else:
                is_gone = release(machine, State.read(folder))
                print(f"{title}: {'destroyed' if is_gone else 'still there'}.")
                left += not is_gone
    if not machines:
        print("No machine is on record.")
    if left:
        raise RunError(f"{left} machine(s) may still be running. See to them at the provider, then add --forget NAME.")
