"""Streaming DiLoCo: replicas train on their own, and average one fragment of the weights at a time.

In a *round*, the replicas *send* one fragment, train on while it travels, and *land* it: they make the outer step.
A replica that is behind is *healed* with another's state. At the end, each fragment is *closed* by one last round.

_joining.py has the flags, and joins the group. This file times the rounds, on all ranks; _exchange.py does them, on
rank 0.
"""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from loratrain.plugins import STOP_STATUSES, Run
from loratrain.plugins._services import cause
from loratrain.plugins.diloco._joining import Joining
from loratrain.plugins.diloco._ledger import NOT_ENDING, Landing, Ledger

if TYPE_CHECKING:
    from torch import Tensor

MOST_FAILURES = 5  # rounds in a row
LANDING_SECONDS = 5  # that a pre-empted replica waits for the round under way


@dataclass
class Diloco(Joining):
    """Makes this job one replica of a group. `loratrain diloco` starts a whole group on one machine."""

    all_ranks = True

    def __post_init__(self) -> None:
        self.exchange: Any = None  # on rank 0
        self.in_flight = False  # a fragment has been sent, and has not landed
        self.failures = 0  # rounds in a row
        self.is_late = False  # the group was running before this replica came, and they have not synced yet
        self.partners: list[int] | None = None  # the replicas that were last reported

    def on_start(self, run: Run) -> None:
        from loratrain.backends.ranks import from_rank

        fragments = [self.gather(run, number) for number in range(len(self.names))]
        ledger = Ledger(lineage=_first_lineage(fragments))
        if "ledger" in self.saved:
            ledger = Ledger(**self.saved["ledger"])
        self.ledger: Ledger = from_rank(0, ledger)
        if self.saved.get("total_steps") != run.total_steps:  # a group that had ended is given more steps
            self.ledger.ending = NOT_ENDING
            self.ledger.closed = 0
        self.saved.update(ledger=vars(self.ledger), total_steps=run.total_steps)
        self.saved.setdefault("due", self.slot_after(run.step))

        if not self.has_ended:
            if run.rank == 0:
                self.open_exchange(run, fragments)
            if not self.wait(run, self.roll_call(run)):
                return
        self.advance(run)

    def open_exchange(self, run: Run, fragments: list[Tensor]) -> None:
        from loratrain.plugins.diloco._exchange import Exchange, Settings

        outer_lr, outer_momentum = self.outer
        settings = Settings(
            replica=self.replica,
            name=self.name,
            address=self.address,
            lighthouse=self.meeting,
            timeout=timedelta(seconds=self.timeout_seconds),
            quorum_timeout=timedelta(minutes=self.wait_minutes),
            bf16=self.bf16,
            mix=self.mix,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
        )
        self.exchange = Exchange(settings, fragments, self.ledger)
        run.cleanup.callback(self.exchange.close)
        for name, values in self.exchange.tensors.items():
            if name in run.tensors:  # from the checkpoint
                values.copy_(run.tensors[name])
            run.tensors[name] = values

    # --- Rounds ---

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        self.advance(run)

    def on_stop(self, run: Run, status: str) -> None:
        if status != "preempted":
            self.close(run, status)
        elif self.in_flight:  # the others may land it, and this replica would then be behind
            self.land(run, LANDING_SECONDS)

    @property
    def has_ended(self) -> bool:
        """Every fragment has had its last round."""
        return self.ledger.closed == len(self.names)

    def slot_after(self, step: int) -> int:
        """The next step at which a round is due to land."""
        return (step // self.gap + 1) * self.gap

    def advance(self, run: Run) -> None:
        """Sends, lands or closes, if this step calls for it."""
        due = self.saved["due"]
        is_time_to_send = run.step >= due - self.delay and due < run.total_steps
        if is_time_to_send and not self.in_flight and not self.ledger.is_ending:
            self.send(run, due, NOT_ENDING)
        if self.in_flight and run.step >= due:
            may_go_on = self.land(run)
            if not may_go_on:
                return
        if run.step >= run.total_steps or self.ledger.is_ending:
            self.close(run, "finished")

    def close(self, run: Run, status: str) -> None:
        """A last round for each fragment, after which all replicas have the same weights. It ends the others too."""
        while not self.has_ended:
            if not self.in_flight:
                self.send(run, run.step, max(STOP_STATUSES.index(status), self.ledger.ending))
            if not self.land(run):
                return
        run.request_stop(STOP_STATUSES[self.ledger.ending])

    def send(self, run: Run, lands_at: int, ending: int) -> None:
        weights = self.gather(run, self.ledger.rounds % len(self.names))
        self.in_flight = True
        if self.exchange:
            self.exchange.send(weights, lands_at, ending)

    def land(self, run: Run, grace: float = 0.0) -> bool:
        """Waits for the fragment that is in flight, and applies it. False if the run is to stop."""
        from loratrain.backends.ranks import from_rank

        started = time.monotonic()
        if not self.wait(run, lambda: self.has_arrived(run), grace):
            return False
        waited_seconds = time.monotonic() - started

        weights = self.gather(run, self.ledger.rounds % len(self.names))
        landing: Landing = from_rank(0, self.exchange.land(weights) if self.exchange else None)
        self.ledger = landing.ledger
        self.in_flight = False
        self.update_model(run, landing)

        group_is_ahead = self.ledger.step > self.saved["due"]
        if landing.healed or group_is_ahead or self.ledger.is_ending:  # skip to the group's step
            run.step = min(max(run.step, self.ledger.step), run.total_steps)
        self.saved.update(ledger=vars(self.ledger), due=self.slot_after(max(run.step, self.ledger.step)))
        self.report(run, landing, waited_seconds)
        if self.has_ended and self.exchange:
            self.exchange.close()  # or a replica that comes now would take the group for running
        return self.may_go_on(run, landing)

    def update_model(self, run: Run, landing: Landing) -> None:
        """After a failed round the model stays as it is, and its progress travels in the next."""
        exchange = self.exchange
        if landing.healed or self.has_ended:
            for number in range(len(self.names)):
                self.scatter(run, number, exchange.global_weights[number] if exchange else None)
        elif landing.fragment is not None:
            self.scatter(run, landing.fragment, exchange.local_weights[landing.fragment].data if exchange else None)

    def may_go_on(self, run: Run, landing: Landing) -> bool:
        from loratrain.backends.ranks import from_rank

        self.failures = self.failures + 1 if landing.problem else 0
        if self.failures == MOST_FAILURES:
            self.give_up(
                run,
                f"{MOST_FAILURES} syncs in a row have failed. The replicas must reach each other on any port, and a "
                "fragment must arrive within --diloco.timeout-seconds",
            )
            return False
        was_late = from_rank(0, self.is_late)
        if not landing.problem:
            self.is_late = False
        if was_late and landing.replicas == [self.replica] and not landing.healed:
            self.give_up(
                run, "the group that was here has gone. If it has finished, its replicas' folders have the result"
            )
            return False
        return True

    def give_up(self, run: Run, why: str) -> None:
        if run.wants_stop != "preempted":
            run.log(f"warning: this replica saves and stops: {why}. The same command goes on.")
        run.request_stop("preempted")

    def has_arrived(self, run: Run) -> bool:
        if not self.exchange.arrived.wait(0.2):
            return False
        if self.exchange.error:
            self.give_up(run, f"the lighthouse at {self.lighthouse} gave no quorum ({cause(self.exchange.error)})")
            return False
        return True

    def wait(self, run: Run, is_ready: Callable[[], bool], grace: float = 0.0) -> bool:
        """All ranks wait for what rank 0 sees. False if the run is pre-empted, but not within `grace` seconds."""
        from loratrain.backends.ranks import max_over_ranks

        deadline = time.monotonic() + grace
        while True:
            run.passes_done += 1  # or the watchdog would take the wait for a hang
            ready = run.rank == 0 and is_ready()
            preempted = run.wants_stop == "preempted" and time.monotonic() >= deadline
            any_ready, any_preempted = max_over_ranks([int(ready), int(preempted)])
            if any_ready or any_preempted:
                return bool(any_ready)

    def report(self, run: Run, landing: Landing, seconds: float) -> None:
        totals = run.result.setdefault("diloco", {"failed_rounds": 0, "heals": 0, "waited_seconds": 0.0})
        totals["waited_seconds"] += seconds
        totals["rounds"] = self.ledger.rounds
        totals["last_with"] = landing.replicas
        if landing.healed:
            totals["heals"] += 1
            run.log(f"Healed: this replica now has the group's weights, and goes on from step {run.step}.")

        replicas = ", ".join(map(str, landing.replicas))
        if landing.problem:
            totals["failed_rounds"] += 1
            problem = " ".join(landing.problem.split())[:200]
            run.log(f"warning: the sync at step {run.step} failed, and is made up for in the next: {problem}")
        elif self.has_ended and len(landing.replicas) < self.replicas:
            run.log(f"warning: only replica {replicas} has these final weights.")
        elif landing.replicas != self.partners:
            self.partners = landing.replicas
            run.log(f"Step {run.step}: the group is replica {replicas}.")

    # --- Between the model and a fragment's flat copy. All ranks must call these ---

    def gather(self, run: Run, fragment: int) -> Tensor:
        """The fragment's weights end to end, in fp32 on the host. Empty on all ranks but 0."""
        import torch

        weights = run.get_weights(self.names[fragment])
        if run.rank != 0:
            return torch.empty(0)
        return torch.cat([values.flatten().float().cpu() for values in weights])

    def scatter(self, run: Run, fragment: int, flat: Tensor | None) -> None:
        """Sets the fragment's weights to rank 0's `flat`."""
        import torch
        import torch.distributed as dist

        names = self.names[fragment]
        sizes = [math.prod(self.shapes[name]) for name in names]
        if flat is None:
            flat = torch.empty(sum(sizes))
        dist.broadcast(flat, 0)
        pieces = zip(names, flat.split(sizes), strict=True)
        run.set_weights({name: values.view(self.shapes[name]) for name, values in pieces})


def _first_lineage(fragments: list[Tensor]) -> int:
    """60 bits of the weights' hash. Replicas that start from other weights than the first one are healed."""
    digests = b"".join(hashlib.sha256(flat.numpy().data).digest() for flat in fragments)
    return int(hashlib.sha256(digests).hexdigest()[:15], 16)
