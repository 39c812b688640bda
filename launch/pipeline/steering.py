"""`loratrain status`, `approve` and `reject`: a pipeline, from another terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro
from tqdm import tqdm

from loratrain import InputError, user_path
from loratrain.launch.pipeline.state import State, controlling
from loratrain.prepare.storage import write_json


@dataclass
class Flags:
    """See or steer a pipeline. approve stops training and publishes; reject aborts, and publishes nothing."""

    run: tyro.conf.Positional[Path]
    """Its folder."""


def main(argv: Sequence[str], prog: str) -> None:
    folder = user_path(tyro.cli(Flags, args=argv, prog=prog).run)
    if not (state := State.read(folder)):
        raise InputError(f"{folder} is no pipeline's folder. `loratrain pipeline` names it as it starts.")
    with controlling(folder) as is_unattended:
        pass
    if (verb := prog.split()[-1]) == "status":
        return show(state, is_unattended)
    with state.deciding():
        decide(State.read(folder) or state, {"approve": "approved", "reject": "rejected"}[verb])
    print(f"{state.name} is {state.decision()}." + " Run its pipeline again to carry that out." * is_unattended)


def decide(state: State, decision: str) -> None:
    if state.status not in ("", "preempted", "failed"):
        raise InputError(f"It is too late: {state.name} has ended as {state.status}.")
    if state.phase not in ("starting", "training"):
        raise InputError(f"It is too late: training is over, and {state.name} is being published.")
    if state.decision() == "rejected" != decision:
        raise InputError(f"{state.name} is rejected already.")
    if decision == "approved" and not state.progress.get("step"):
        raise InputError("No step is trained yet, so there is nothing to approve. Wait for the first.")
    write_json(state.decision_file, {"stop": decision, "step": state.progress["step"] if decision == "approved" else 0})


def show(state: State, is_unattended: bool) -> None:
    progress, (hours, dollars) = state.progress, state.spent()
    going = state.phase + f", {state.decision()}" * bool(state.decision())
    facts = {"status": state.status or going + "; no controller is running" * is_unattended}
    facts["step"] = "{step:,} of {total_steps:,}".format(**progress) if progress else "0"
    facts |= {name: f"{value:.4f}" for name, value in progress.items() if name.endswith("loss") and value is not None}
    facts["provider"] = ", then ".join(one.provider + f" ({one.outcome})" * bool(one.outcome) for one in state.attempts)
    facts |= {"time": tqdm.format_interval(3600 * hours), "cost": f"${dollars:.2f}"}
    print("\n".join([state.name, *(f"  {name:10}{text or '-'}" for name, text in facts.items())]))
    if is_unattended and any(not attempt.ended for attempt in state.attempts):
        print("Its machine may still be running. Run the pipeline again, or `loratrain cleanup`.")
