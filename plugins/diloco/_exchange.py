"""A DiLoCo replica's end of the link: torchft, over one flat copy of each fragment on rank 0.

A round has two halves. `send` starts a thread that finds the quorum, heals whoever is behind, and averages how far
each replica has moved from the global weights. `land` then makes the outer step. Only `land` changes what a
checkpoint holds.
"""

import contextlib
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loratrain.plugins.diloco._roster import torchft

if TYPE_CHECKING:
    from loratrain.plugins.diloco import Diloco

managers = torchft("manager")
logging.getLogger("torchft").setLevel(logging.CRITICAL)  # a failed round gets one line from the plugin


@dataclass
class Ledger:
    """What a replica knows of its group. It is saved, and a healed replica takes it over."""

    lineage: int  # names the global weights: equal rounds do not prove equal histories
    rounds: int = 0  # that have landed
    step: int = 0  # the group's, when the last one landed
    ending: int = -1  # the index, in STOP_STATUSES, of how the group ends
    closed: int = 0  # fragments that have had their last round


@dataclass
class Landing:
    ledger: Ledger
    fragment: int | None = None  # whose local weights have changed
    healed: bool = False  # then all have
    replicas: list[int] = field(default_factory=list)  # that took part
    problem: str = ""


class Link(torchft("process_group").ProcessGroupGloo):  # type: ignore[misc]
    """Gloo on one address, where torchft's would choose its own."""

    def __init__(self, flags: "Diloco", own_news: Callable[[], Tensor]) -> None:
        super().__init__(timedelta(seconds=flags.timeout_seconds))
        self.address, self.wire = flags.address, torch.bfloat16 if flags.bf16 else torch.float32
        self.own_news = own_news  # travels with each fragment. `news` then has a row from each replica

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=self.address)], self._timeout
        group, kind = dist.ProcessGroup(store, rank, world_size), dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, gloo(store, rank, world_size, options))
        return group

    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:
        """Each replica sums one slice for all. Gloo's own ring waits for a round trip every megabyte."""
        rank, size = self.parent.rank(), self.size()
        others = [other for other in range(size) if other != rank]
        slices = tensors[0].to(self.wire).tensor_split(size)
        parts, totals = slices[rank].repeat(size, 1), [torch.empty_like(values) for values in slices]
        self.news = self.own_news().repeat(size, 1)
        first = [
            self.recv([rows[other]], other, tag) for other in others for tag, rows in enumerate((self.news, parts))
        ]
        second = [self.recv([totals[other]], other, 2) for other in others]
        first += [
            self.send([x], other, tag) for other in others for tag, x in enumerate((self.news[rank], slices[other]))
        ]
        for work in first:
            work.wait()
        totals[rank].copy_(parts.sum(0, dtype=torch.float32))
        for work in second + [self.send([totals[rank]], other, 2) for other in others]:
            work.wait()
        return torchft("work")._DummyWork([tensors[0].copy_(torch.cat(totals))])


class Healing:
    """Bare tensors over the link. torchft's own transport would open an HTTP server on every interface."""

    def __init__(self, exchange: "Exchange") -> None:
        self.link, self.state = exchange.link, exchange.state

    def send_checkpoint(self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta) -> None:
        for rank in dst_ranks:
            for tag, values in enumerate(state_dict["user"]["default"]):
                self.link.send([values], rank, tag).wait()

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> dict[str, Any]:
        received = [torch.empty_like(values) for values in self.state()]
        for tag, values in enumerate(received):
            self.link.recv([values], src_rank, tag).wait()
        return {"user": {"default": received}, "torchft": {"step": step, "batches_committed": 0}}

    def metadata(self) -> str:
        return ""

    def disallow_checkpoint(self) -> None: ...

    def shutdown(self, wait: bool = True) -> None: ...


class Manager(managers.Manager):  # type: ignore[misc,name-defined]
    def register_state_dict_fn(self, key: str, *functions: Any) -> None:
        if key == "default":  # ours. The fragments' own would change the global weights beside a save
            super().register_state_dict_fn(key, *functions)


class Exchange:
    def __init__(self, flags: "Diloco", name: str, fragments: list[Tensor], ledger: Ledger) -> None:
        self.flags, self.ledger = flags, ledger
        self.local = [nn.Parameter(weights) for weights in fragments]
        self.outer = [torch.optim.SGD([weights]) for weights in self.local]
        self.healed: list[Tensor] = []
        self.arrived = threading.Event()
        self.error: Exception | None = None

        timeout = timedelta(seconds=flags.timeout_seconds)
        self.link = Link(flags, self.own_news)
        listener = socket.create_server((flags.address, 0))
        port = listener.getsockname()[1]
        self.store = dist.TCPStore(flags.address, port, None, True, master_listen_fd=listener.detach())
        with listening_on(flags.address):
            self.manager = Manager(
                self.link,
                self.take_over,
                self.state,
                min_replica_size=1,
                use_async_quorum=False,
                timeout=timeout,
                connect_timeout=timedelta(seconds=5),
                quorum_timeout=timedelta(minutes=flags.wait_minutes),
                quorum_retries=10**6,  # through a lighthouse's restart
                heartbeat_interval=timedelta(seconds=0.5),
                rank=0,
                world_size=1,
                store_addr=flags.address,
                store_port=port,
                hostname=flags.address,
                lighthouse_addr="http://{}:{}".format(*flags.meeting),
                replica_id=name,
                checkpoint_transport=Healing(self),
                init_sync=False,
            )
        self.manager.load_state_dict({"step": ledger.rounds, "batches_committed": 0})
        # torchft's schedule counts an optimizer's steps. This one takes two a round: to send, and to land.
        self.clock = torch.optim.SGD([torch.zeros(1)])
        modules = [nn.ParameterList([weights]) for weights in self.local]
        options = {"fragment_sync_delay": 1, "fragment_update_alpha": flags.mix, "pin_memory": False}
        diloco = torchft("local_sgd").DiLoCo(self.manager, modules, self.clock, self.outer, 2 * len(modules), **options)
        self.shared = [fragment.original_parameters["0"] for fragment in diloco.__enter__()._fragments]
        self.tensors = {f"diloco.global.{number}": weights for number, weights in enumerate(self.shared)}
        for number, (outer, weights) in enumerate(zip(self.outer, self.local, strict=True)):
            momentum = outer.state[weights]["momentum_buffer"] = torch.zeros_like(weights)
            self.tensors[f"diloco.momentum.{number}"] = momentum

    def next_fragment(self) -> int:
        return int(self.manager.current_step()) % len(self.local)

    def state(self) -> list[Tensor]:
        return [torch.tensor(list(vars(self.ledger).values())), *self.tensors.values()]

    def take_over(self, state: list[Tensor]) -> None:
        """Kept until the landing. This round, a healed replica has not moved."""
        self.healed = state
        self.local[self.next_fragment()].data.copy_(self.shared[self.next_fragment()])

    def send(self, weights: Tensor, lands_at: int, ending: int) -> None:
        self.local[self.next_fragment()].data.copy_(weights)
        self.intent = lands_at, ending
        self.arrived.clear()
        threading.Thread(target=self.travel, daemon=True).start()

    def own_news(self) -> Tensor:
        lineage = int(self.healed[0][0]) if self.healed else self.ledger.lineage
        return torch.tensor([self.flags.replica, *self.intent, lineage, secrets.randbits(60)])

    def travel(self) -> None:
        try:
            self.clock.step()
        except Exception as error:  # no quorum; torchft keeps all other errors for the landing
            self.error = error
        self.arrived.set()

    def land(self, weights: Tensor) -> Landing:
        """`weights` are those of the next fragment, as they are now."""
        fragment, landing = self.next_fragment(), Landing(self.ledger, healed=bool(self.healed))
        if self.healed:
            landing.ledger = self.ledger = Ledger(*self.healed[0].tolist())
            torch._foreach_copy_(list(self.tensors.values()), self.healed[1:])
        self.local[fragment].data.copy_(self.shared[fragment] if self.healed else weights)
        self.healed, ledger = [], self.ledger

        news = self.own_news()[None] if self.manager.errored() else self.link.news
        replicas, steps, endings, lineages, tokens = news.T.tolist()
        if lineages[0] != ledger.lineage:  # failing this round leaves it behind, to be healed in the next
            self.manager.report_error(RuntimeError("another replica has other global weights"))
        # A fragment's last round is a plain mean: momentum would carry it past where any replica has been.
        lr, momentum = (1.0, 0.0) if max(endings) >= 0 else self.flags.outer
        self.outer[fragment].param_groups[0].update(lr=lr, momentum=momentum, nesterov=momentum > 0)
        self.clock.step()

        if error := self.manager.errored():
            landing.problem = str(error.original_exception)
        else:
            landing.fragment, landing.replicas = fragment, sorted(replicas)
            ledger.rounds, ledger.lineage, ledger.step = ledger.rounds + 1, tokens[0], max(steps)
            ledger.ending = max(endings)
            ledger.closed = ledger.closed + 1 if ledger.ending >= 0 and len(set(lineages)) == 1 else 0
        return landing

    def close(self) -> None:
        self.manager.shutdown(wait=False)


@contextlib.contextmanager
def listening_on(address: str) -> Iterator[None]:
    """torchft's Manager has no setting for it, and would take every interface."""
    server, bind = managers.ManagerServer, f"{socket.gethostbyname(address)}:0"
    with mock.patch.object(managers, "ManagerServer", lambda **options: server(**options | {"bind": bind})):
        yield
