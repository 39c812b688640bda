"""Streaming DiLoCo: replicas train on their own, and average one fragment of the weights at a time."""

from __future__ import annotations

import hashlib
import ipaddress
import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from loratrain import InputError, RunError, limits
from loratrain.plugins import STOP_STATUSES, Plugin, Run
from loratrain.plugins._services import cause, require
from loratrain.plugins.diloco import _roster

if TYPE_CHECKING:
    from torch import Tensor

    from loratrain.plugins.diloco._exchange import Landing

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
        self.in_flight, self.failures, self.is_late = False, 0, False
        self.partners: list[int] | None = None

    # --- Before training ---

    def on_setup(self, run: Run) -> None:
        require("torchft", "diloco")
        if max(self.replica + 1, self.min_replicas or 1) > self.replicas:
            raise InputError(f"--diloco.replica and .min-replicas must fit in --diloco.replicas {self.replicas}.")
        count = len(self.modules) or self.fragments
        self.gap, rest = divmod(self.every, count)
        if rest:
            raise InputError(f"--diloco.every {self.every} must be a multiple of the {count} fragments.")
        if self.delay >= self.gap:
            raise InputError(f"--diloco.delay {self.delay} must be below {self.gap}, the steps between two fragments.")
        if self.gap % (uses := run.task.steps_per_batch):
            raise InputError(f"The task makes {uses} steps of each batch, which must divide --diloco.every / {count}.")
        if "export_best" in run.config.sections(Plugin):
            raise InputError("export_best would export one replica's own weights, not the group's. Leave it out.")
        self.meeting = _roster.host_and_port(self.lighthouse, "--diloco.lighthouse")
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
        self.names, self.seen = self.partition(run, model), (model, self.own_partition(model))
        self.shapes = {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}
        prints, head = run.result["fingerprints"], run.task.head(run)
        stream_order = run.config.data.stream and run.world_size
        lr, momentum = OUTER["adapters" if run.config.lora.r or run.config.model.adapter else "all weights"]
        self.outer = self.outer_lr or lr, momentum if self.outer_momentum is None else self.outer_momentum
        agreed = {
            "model": [*(prints[part] for part in ("model", "quantisation", "adapter", "task")), head and head.labels],
            "fragment plan": [[(name, list(self.shapes[name])) for name in names] for names in self.names],
            "schedule": [self.replicas, self.every, self.delay, self.mix, self.outer, self.bf16, run.total_steps],
            "data": self.own_data or [prints["data"], run.config.batch_size, run.config.data_seed, stream_order],
        }
        self.name = _roster.name_of(self.replica, agreed)
        plan = self.name.split("-")[2]
        self.saved = run.state.setdefault("diloco", {"plan": plan})
        if self.saved["plan"] != plan:
            raise InputError("The checkpoint has another fragment plan. Change that back, or add --fresh.")
        if run.rank == 0:
            self.knock(run)

    def on_optimizer(self, run: Run, optimizer: Any) -> None:
        if self.own_partition(self.seen[0]) != self.seen[1]:
            raise InputError("A later plugin gave the model its partition(). Name it before diloco in --plugins.")

    def own_partition(self, model: Any) -> Any:
        wanted = self.pattern == "auto" and not self.modules
        return wanted and (
            getattr(model, "partition", None) or getattr(getattr(model, "network", 0), "partition", None)
        )

    def partition(self, run: Run, model: Any) -> list[list[str]]:
        from loratrain.plugins.diloco._fragments import by_layers, by_names

        if self.modules:
            lists = [fragment.replace(",", " ").split() for fragment in self.modules]
            return by_names(model, run.architecture, lists, "--diloco.modules")
        if not (own := self.own_partition(model)):
            return by_layers(model, self.fragments, self.pattern == "strided")
        if len(lists := own(self.fragments)) != self.fragments:
            raise InputError(f"The model's partition() made {len(lists)} fragments. Set --diloco.fragments to that.")
        return by_names(model, run.architecture, lists, "The model's partition()")

    def knock(self, run: Run) -> None:
        """A stranger leaves before the group has noticed it."""
        started, told = time.monotonic(), False
        while True:
            present, waited = _roster.members(*self.meeting), time.monotonic() - started
            if present is not None:
                _roster.refuse_strangers(self.name, [other for other in present if other.replica != self.replica])
                if all(other.replica != self.replica for other in present):
                    return
                if waited > _roster.ALIVE_SECONDS + 1:  # or it may be this replica's earlier self
                    raise InputError(f"The group has a replica {self.replica} already. Change --diloco.replica.")
            elif waited > self.timeout_seconds:
                raise RunError(f"No lighthouse answers at {self.lighthouse}. Start `loratrain lighthouse` there.")
            elif not told:
                told = True
                run.log(f"Waiting for the lighthouse at {self.lighthouse}.")
            time.sleep(0.25)

    def on_start(self, run: Run) -> None:
        from loratrain.backends.ranks import from_rank
        from loratrain.plugins.diloco._exchange import Exchange, Ledger

        fragments = [self.gather(run, number) for number in range(len(self.names))]
        digest = hashlib.sha256(b"".join(hashlib.sha256(flat.numpy().data).digest() for flat in fragments)).hexdigest()
        self.ledger = from_rank(0, Ledger(**self.saved.get("ledger", {"lineage": int(digest[:15], 16)})))
        if self.saved.get("total_steps") != run.total_steps:  # a group that had ended is given more steps
            self.ledger.ending, self.ledger.closed = -1, 0
        self.saved.update(ledger=vars(self.ledger), total_steps=run.total_steps)
        self.saved.setdefault("due", self.slot_after(run.step))
        if run.rank == 0 and self.ledger.closed < len(self.names):
            self.exchange = Exchange(self, self.name, fragments, self.ledger)
            run.cleanup.callback(self.exchange.close)
            for name, values in self.exchange.tensors.items():
                run.tensors[name] = values.copy_(run.tensors.get(name, values))
        if self.ledger.closed == len(self.names) or self.wait(run, self.roll_call(run)):
            self.advance(run)

    def roll_call(self, run: Run) -> Callable[[], bool]:
        deadline, wanted = time.monotonic() + 60 * self.wait_minutes, self.min_replicas or self.replicas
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

    def slot_after(self, step: int) -> int:
        return (step // self.gap + 1) * self.gap

    def advance(self, run: Run) -> None:
        due = self.saved["due"]
        if not self.in_flight and self.ledger.ending < 0 and due - self.delay <= run.step and due < run.total_steps:
            self.send(run, due, -1)
        if self.in_flight and run.step >= due and not self.land(run):
            return
        if run.step >= run.total_steps or self.ledger.ending >= 0:
            self.close(run, "finished")

    def close(self, run: Run, status: str) -> None:
        """A last round for each fragment, after which all replicas have the same weights. It ends the others too."""
        while self.ledger.closed < len(self.names):
            if not self.in_flight:
                self.send(run, run.step, max(STOP_STATUSES.index(status), self.ledger.ending))
            if not self.land(run):
                return
        run.request_stop(STOP_STATUSES[self.ledger.ending])

    def send(self, run: Run, lands_at: int, ending: int) -> None:
        weights, self.in_flight = self.gather(run, self.ledger.rounds % len(self.names)), True
        if self.exchange:
            self.exchange.send(weights, lands_at, ending)

    def land(self, run: Run, grace: float = 0.0) -> bool:
        """False if the run is pre-empted first."""
        from loratrain.backends.ranks import from_rank

        started = time.monotonic()
        if not self.wait(run, lambda: self.has_arrived(run), grace):
            return False
        seconds = time.monotonic() - started
        weights = self.gather(run, self.ledger.rounds % len(self.names))
        landing: Landing = from_rank(0, self.exchange and self.exchange.land(weights))
        self.ledger, self.in_flight = landing.ledger, False
        if landing.healed or self.ledger.closed == len(self.names):
            for number in range(len(self.names)):
                self.scatter(run, number, self.exchange and self.exchange.shared[number])
        elif landing.fragment is not None:  # after a failed round the local weights stay, and travel in the next
            self.scatter(run, landing.fragment, self.exchange and self.exchange.local[landing.fragment].data)
        if landing.healed or self.ledger.step > self.saved["due"] or self.ledger.ending >= 0:
            run.step = min(max(run.step, self.ledger.step), run.total_steps)
        self.saved.update(ledger=vars(self.ledger), due=self.slot_after(max(run.step, self.ledger.step)))
        self.report(run, landing, seconds)
        if self.ledger.closed == len(self.names) and self.exchange:
            self.exchange.close()  # or a replica that comes now would take the group for running
        return self.may_go_on(run, landing)

    def may_go_on(self, run: Run, landing: Landing) -> bool:
        from loratrain.backends.ranks import from_rank

        self.failures, why = self.failures + 1 if landing.problem else 0, ""
        if self.failures == MOST_FAILURES:
            why = f"{MOST_FAILURES} syncs in a row have failed. The replicas must reach each other on any port, and a "
            why += "fragment must arrive within --diloco.timeout-seconds"
        elif from_rank(0, self.is_late) and landing.replicas == [self.replica] and not landing.healed:
            why = "the group that was here has gone. If it has finished, its replicas' folders have the result"
        self.is_late &= bool(landing.problem)
        if why:
            self.give_up(run, why)
        return not why

    def give_up(self, run: Run, why: str) -> None:
        if run.wants_stop != "preempted":
            run.log(f"warning: this replica saves and stops: {why}. The same command goes on.")
        run.request_stop("preempted")

    def has_arrived(self, run: Run) -> bool:
        if self.exchange.arrived.wait(0.2) and self.exchange.error:
            self.give_up(run, f"the lighthouse at {self.lighthouse} gave no quorum ({cause(self.exchange.error)})")
        return bool(self.exchange.arrived.is_set() and not self.exchange.error)

    def wait(self, run: Run, is_ready: Callable[[], bool], grace: float = 0.0) -> bool:
        """All ranks wait for what rank 0 sees. False if the run is pre-empted first."""
        import torch
        import torch.distributed as dist

        deadline = time.monotonic() + grace
        while True:
            run.passes_done += 1
            ready = run.rank == 0 and is_ready()
            news = torch.tensor([ready, run.wants_stop == "preempted" and time.monotonic() >= deadline]).int()
            dist.all_reduce(news, dist.ReduceOp.MAX)
            if news.any():
                return bool(news[0])

    def report(self, run: Run, landing: Landing, seconds: float) -> None:
        tally = run.result.setdefault("diloco", {"failed_rounds": 0, "heals": 0, "waited_seconds": 0.0})
        for name, more in zip(list(tally), (bool(landing.problem), landing.healed, seconds), strict=False):
            tally[name] += more
        tally.update(rounds=self.ledger.rounds, last_with=landing.replicas)
        if landing.healed:
            run.log(f"Healed: this replica now has the group's weights, and goes on from step {run.step}.")
        if landing.problem:
            problem = " ".join(landing.problem.split())[:200]
            run.log(f"warning: the sync at step {run.step} failed, and is made up for in the next: {problem}")
        elif self.ledger.closed == len(self.names) and len(landing.replicas) < self.replicas:
            run.log(f"warning: only replica {', '.join(map(str, landing.replicas))} has these final weights.")
        elif landing.replicas != self.partners:
            self.partners = landing.replicas
            run.log(f"Step {run.step}: the group is replica {', '.join(map(str, landing.replicas))}.")

    # --- Between the model and a fragment's flat copy ---

    def gather(self, run: Run, fragment: int) -> Tensor:
        import torch

        weights = run.get_weights(self.names[fragment])
        return torch.cat([values.flatten().float().cpu() for values in weights]) if run.rank == 0 else torch.empty(0)

    def scatter(self, run: Run, fragment: int, flat: Tensor | None) -> None:
        import torch
        import torch.distributed as dist

        shapes = {name: self.shapes[name] for name in self.names[fragment]}
        sizes = [math.prod(shape) for shape in shapes.values()]
        flat = torch.empty(sum(sizes)) if flat is None else flat
        dist.broadcast(flat, 0)
        run.set_weights({name: x.view(shapes[name]) for name, x in zip(shapes, flat.split(sizes), strict=True)})
