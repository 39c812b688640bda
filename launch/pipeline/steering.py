"""`loratrain status`, `approve` and `reject`: a pipeline, from another terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro
from tqdm import tqdm

from loratrain import InputError, user_path
from loratrain.launch.pipeline.state import Attempt, State, controlling
from loratrain.prepare.storage import write_json

DECISIONS = {"approve": "approved", "reject": "rejected"}  # by command


@dataclass
class Flags:
    """See or steer a pipeline. approve stops training and publishes; reject aborts, and publishes nothing."""

    run: tyro.conf.Positional[Path]
    """Its folder."""


def main(argv: Sequence[str], prog: str) -> None:
    folder = user_path(tyro.cli(Flags, args=argv, prog=prog).run)
    state = State.read(folder)
    if not state:
        raise InputError(f"{folder} is no pipeline's folder. `loratrain pipeline` names it as it starts.")
    with controlling(folder) as is_unattended:
        pass  # the lock is free only if no controller is running
    command = prog.split()[-1]
    if command == "status":
        show(state, is_unattended)
        return
    with state.deciding():
        decide(State.read(folder) or state, DECISIONS[command])  # read again, under the lock
    advice = " Run its pipeline again to carry that out." if is_unattended else ""
    print(f"{state.name} is {state.decision()}.{advice}")


def decide(state: State, decision: str) -> None:
    if state.status not in ("", "preempted", "failed"):
        raise InputError(f"It is too late: {state.name} has ended as {state.status}.")
    if state.phase not in ("starting", "training"):
        raise InputError(f"It is too late: training is over, and {state.name} is being published.")
    if state.decision() == "rejected" and decision != "rejected":
        raise InputError(f"{state.name} is rejected already.")
    if decision == "approved" and not state.progress.get("step"):
        raise InputError("No step is trained yet, so there is nothing to approve. Wait for the first.")
    step = state.progress["step"] if decision == "approved" else 0
    write_json(state.decision_file, {"stop": decision, "step": step})


def show(state: State, is_unattended: bool) -> None:
    progress = state.progress
    hours, dollars = state.spent()
    facts = {"status": _status(state, is_unattended)}
    facts["step"] = f"{progress['step']:,} of {progress['total_steps']:,}" if progress else "0"
    for name, value in progress.items():
        if name.endswith("loss") and value is not None:
            facts[name] = f"{value:.4f}"
    facts["provider"] = ", then ".join(_with_outcome(attempt) for attempt in state.attempts)
    facts["time"] = tqdm.format_interval(3600 * hours)
    facts["cost"] = f"${dollars:.2f}"

    print(state.name)
    for name, text in facts.items():
        print(f"  {name:10}{text or '-'}")
    if is_unattended and any(not attempt.ended for attempt in state.attempts):
        print("Its machine may still be running. Run the pipeline again, or `loratrain cleanup`.")


def _status(state: State, is_unattended: bool) -> str:
    if state.status:
        return state.status
    status = state.phase
    if state.decision():
        status += f", {state.decision()}"
    if is_unattended:
        status += "; no controller is running"
    return status


def _with_outcome(attempt: Attempt) -> str:
    return f"{attempt.provider} ({attempt.outcome})" if attempt.outcome else attempt.provider
