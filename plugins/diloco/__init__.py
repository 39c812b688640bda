"""Streaming DiLoCo: replicas train on their own, and average one fragment of the weights at a time.

In a *round*, the replicas *send* one fragment, train on while it travels, and *land* it: they make the outer step.
A replica that is behind is *healed* with another's state. At the end, each fragment is *closed* by one last round.

This file checks the flags, joins the group and times the rounds, on all ranks. _exchange.py does them, on rank 0.
"""

from __future__ import annotations

import hashlib
import ipaddress
import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from loratrain import InputError, RunError, compat, limits
from loratrain.plugins import STOP_STATUSES, Plugin, Run
from loratrain.plugins._services import cause, require
from loratrain.plugins.diloco import _roster
from loratrain.plugins.diloco._ledger import NOT_ENDING, Landing, Ledger

if TYPE_CHECKING:
    from torch import Tensor

OUTER = {"adapters": (1.0, 0.5), "all weights": (0.7, 0.9)}  # rate and momentum; see docs/diloco.md
MOST_FAILURES = 5  # rounds in a row
LANDING_SECONDS = 5  # that a pre-empted replica waits for the round under way


@dataclass
class Diloco(Plugin):
    """Makes this job one replica of a group. `loratrain diloco` starts a whole group on one machine."""

    replicas: int = limits(2, 1, 1024)
    """How many the group has. Each draws --batch-size rows a step, which no other draws."""
    replica: int = limits(0, 0)
    """Which of them this job is, from 0."""
    lighthouse: str = "127.0.0.1:29510"
    """Where `loratrain lighthouse` listens."""
    address: str = "127.0.0.1"
    """This machine's own address, at which the others reach it. Nothing is authenticated: use a private network."""
    own_data: bool = False
    """This replica's files are its part of the data, so it trains on all their rows."""
    fragments: int = limits(2, 1)
    """Into how many parts the layers are divided, unless --diloco.modules is given."""
    pattern: Literal["auto", "contiguous", "strided"] = "auto"
    """auto is the model's own partition(count), if it has that method, and otherwise contiguous."""
    modules: tuple[str, ...] = ()
    """The fragments by hand, each a comma-separated list of modules: layers.0,layers.1 layers.2,layers.3."""
    every: int = limits(20, 1)
    """Steps between two syncs of one fragment. The fragments take turns, so their number must divide it."""
    delay: int = limits(1, 0)
    """Steps that are trained while a fragment travels. Must be below every / fragments."""
    mix: float = limits(0.5, 0, 1)
    """After a sync, the share of the local weights that is kept; the rest is the global ones."""
    outer_lr: float | None = limits(None, 1e-9)
    """Of the outer optimizer, SGD with Nesterov momentum. Default: by what is trained."""
    outer_momentum: float | None = limits(None, 0, 1)
    """Likewise."""
    bf16: bool = False
    """Send the updates in bf16, which halves the bytes."""
    min_replicas: int | None = limits(None, 1)
    """How many must be there for the group to start. Default: all. A running group goes on with any number."""
    wait_minutes: float = limits(30.0, 1e-3)
    """How long to wait for the others, at the start or at a sync."""
    timeout_seconds: float = limits(120.0, 1)
    """How long one fragment may travel, and the lighthouse take to come up."""

    all_ranks = True

    def __post_init__(self) -> None:
        self.exchange: Any = None  # on rank 0
        self.in_flight = False  # a fragment has been sent, and has not landed
        self.failures = 0  # rounds in a row
        self.is_late = False  # the group was running before this replica came, and they have not synced yet
        self.partners: list[int] | None = None  # the replicas that were last reported

    # --- Before training ---

    def on_setup(self, run: Run) -> None:
        require("torchft", "diloco")
        if self.replica >= self.replicas or (self.min_replicas or 1) > self.replicas:
            raise InputError(f"--diloco.replica and .min-replicas must fit in --diloco.replicas {self.replicas}.")
        count = len(self.modules) or self.fragments
        if self.every % count:
            raise InputError(f"--diloco.every {self.every} must be a multiple of the {count} fragments.")
        self.gap = self.every // count  # steps from one round to the next
        if self.delay >= self.gap:
            raise InputError(f"--diloco.delay {self.delay} must be below {self.gap}, the steps between two fragments.")
        steps = run.task.steps_per_batch
        if self.gap % steps:
            raise InputError(f"The task makes {steps} steps of each batch, which must divide --diloco.every / {count}.")
        if "export_best" in run.config.sections(Plugin):
            raise InputError("export_best would export one replica's own weights, not the group's. Leave it out.")
        self.meeting = _roster.host_and_port(self.lighthouse, "--diloco.lighthouse")  # the lighthouse's
        if run.rank == 0:
            self.check_address()
        run.part = (0, 1) if self.own_data else (self.replica, self.replicas)

    def check_address(self) -> None:
        try:
            with socket.create_server((self.address, 0)) as listener:
                own = ipaddress.ip_address(listener.getsockname()[0])
            theirs = ipaddress.ip_address(socket.gethostbyname(self.meeting[0]))
        except OSError as error:
            raise InputError(
                f"--diloco.address {self.address} is not this machine's, or the lighthouse's host is unknown: {error}."
            ) from None
        if own.is_unspecified or (own.is_loopback and not theirs.is_loopback):
            raise InputError(f"Other machines can't reach {own}. Give this one's private address in --diloco.address.")

    def on_model(self, run: Run, model: Any) -> None:
        self.names = self.partition(run, model)  # of each fragment's weights
        self.shapes = {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}
        self.seen = (model, self.own_partition(model))  # for on_optimizer

        trains_adapters = run.config.lora.r or run.config.model.adapter
        lr, momentum = OUTER["adapters" if trains_adapters else "all weights"]
        self.outer = (self.outer_lr or lr, momentum if self.outer_momentum is None else self.outer_momentum)

        agreed = self.agreed_settings(run, model)
        self.name = _roster.name_of(self.replica, agreed)
        plan = _roster.digest(agreed["fragment plan"])
        self.saved = run.state.setdefault("diloco", {"plan": plan})  # what checkpoints keep
        if self.saved["plan"] != plan:
            raise InputError("The checkpoint has another fragment plan. Change that back, or add --fresh.")
        if run.rank == 0:
            self.knock(run)

    def agreed_settings(self, run: Run, model: Any) -> dict[str, Any]:
        """What all replicas of a group must have in common."""
        config = run.config
        fingerprints = run.result["fingerprints"]
        head = run.task.head(run)
        trained = [fingerprints[part] for part in ("model", "quantisation", "adapter", "task")]
        trained.append(head.labels if head else None)
        stream_ranks = run.world_size if config.data.stream else False  # a stream's order depends on them
        data = [fingerprints["data"], config.batch_size, config.data_seed, stream_ranks]
        return {
            "model": trained,
            "fragment plan": _stored_plan(model, self.names),
            "schedule": [self.replicas, self.every, self.delay, self.mix, self.outer, self.bf16, run.total_steps],
            "data": True if self.own_data else data,
        }

    def on_optimizer(self, run: Run, optimizer: Any) -> None:
        model, partition_at_on_model = self.seen
        if self.own_partition(model) != partition_at_on_model:
            raise InputError("A later plugin gave the model its partition(). Name it before diloco in --plugins.")

    def own_partition(self, model: Any) -> Any:
        """The model's partition method, if it has one and no flag overrules it."""
        if self.modules or self.pattern != "auto":
            return None
        wrapped = getattr(model, "network", None)  # as under --plugins transformers
        return getattr(model, "partition", None) or getattr(wrapped, "partition", None)

    def partition(self, run: Run, model: Any) -> list[list[str]]:
        from loratrain.plugins.diloco._fragments import by_layers, by_names

        if self.modules:
            lists = [fragment.replace(",", " ").split() for fragment in self.modules]
            return by_names(model, run.architecture, lists, "--diloco.modules")
        own_partition = self.own_partition(model)
        if not own_partition:
            return by_layers(model, self.fragments, self.pattern == "strided")
        lists = own_partition(self.fragments)
        if len(lists) != self.fragments:
            raise InputError(f"The model's partition() made {len(lists)} fragments. Set --diloco.fragments to that.")
        return by_names(model, run.architecture, lists, "The model's partition()")

    # --- Joining the group ---

    def knock(self, run: Run) -> None:
        """Looks at who is at the lighthouse without joining, so that a job that does not fit disturbs no one."""
        started = time.monotonic()
        has_said_so = False
        while True:
            present = _roster.members(*self.meeting)
            waited = time.monotonic() - started
            if present is None:
                if waited > self.timeout_seconds:
                    raise RunError(f"No lighthouse answers at {self.lighthouse}. Start `loratrain lighthouse` there.")
                if not has_said_so:
                    run.log(f"Waiting for the lighthouse at {self.lighthouse}.")
                    has_said_so = True
            else:
                others = [member for member in present if member.replica != self.replica]
                _roster.refuse_strangers(self.name, others)
                if len(others) == len(present):
                    return
                if waited > _roster.ALIVE_SECONDS + 1:  # until then, it may be this replica before a restart
                    raise InputError(f"The group has a replica {self.replica} already. Change --diloco.replica.")
            time.sleep(0.25)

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

    def roll_call(self, run: Run) -> Callable[[], bool]:
        """For `wait`: a function that says whether the group is running, or has enough replicas to start."""
        deadline = time.monotonic() + 60 * self.wait_minutes
        wanted = self.min_replicas or self.replicas
        run.log(f"Replica {self.replica} of {self.replicas}: waiting for the group at {self.lighthouse}.")

        def all_here() -> bool:
            time.sleep(0.1)
            present = _roster.members(*self.meeting) or []
            here = {member.replica for member in present}
            running = [member for member in present if member.has_synced]
            _roster.refuse_strangers(self.name, running or present)
            if running:
                self.is_late = True
                return True
            if len(here) < len(present):
                raise InputError("Two jobs have the same --diloco.replica. Give each its own.")
            if len(here) < wanted and time.monotonic() > deadline:
                missing = ", ".join(str(number) for number in range(self.replicas) if number not in here)
                raise RunError(
                    f"Replica {missing} did not come in {self.wait_minutes:g} minutes. If it has finished, its "
                    "folder has the group's result. Otherwise start it, or lower --diloco.min-replicas."
                )
            return len(here) >= wanted

        return all_here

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


def _stored_plan(model: Any, fragments: list[list[str]]) -> list[list[tuple[str, list[int]]]]:
    """Each fragment's weights and their shapes, by the first release's names, since checkpoints hold its digest."""
    weights = dict(model.named_parameters())
    released_names = {weight: name for name, weight in compat.released_weight_names(model)}

    def entry(name: str) -> tuple[str, list[int]]:
        return released_names.get(weights[name], name), list(weights[name].shape)

    return [list(map(entry, names)) for names in fragments]


def _first_lineage(fragments: list[Tensor]) -> int:
    """60 bits of the weights' hash. Replicas that start from other weights than the first one are healed."""
    digests = b"".join(hashlib.sha256(flat.numpy().data).digest() for flat in fragments)
    return int(hashlib.sha256(digests).hexdigest()[:15], 16)
