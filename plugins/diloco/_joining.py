"""A DiLoCo replica until it has found its group: its flags, its fragments, and whether it fits with the others."""

from __future__ import annotations

import ipaddress
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from loratrain import InputError, RunError, compat, limits
from loratrain.plugins import Plugin, Run
from loratrain.plugins._services import require
from loratrain.plugins.diloco import _roster

OUTER = {"adapters": (1.0, 0.5), "all weights": (0.7, 0.9)}  # rate and momentum; see docs/diloco.md


@dataclass
class Joining(Plugin):
    """The part of the plugin that comes before the first round."""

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
        run.has_all_data = not self.own_data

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
        if head and not head.units.are_raw:
            trained.append([head.units.mean, head.units.deviation])
        if "rope_factor" in fingerprints:
            trained.append(fingerprints["rope_factor"])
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


def _stored_plan(model: Any, fragments: list[list[str]]) -> list[list[tuple[str, list[int]]]]:
    """Each fragment's weights and their shapes, by the first release's names, since checkpoints hold its digest."""
    weights = dict(model.named_parameters())
    released_names = {weight: name for name, weight in compat.released_weight_names(model)}

    def entry(name: str) -> tuple[str, list[int]]:
        return released_names.get(weights[name], name), list(weights[name].shape)

    return [list(map(entry, names)) for names in fragments]
