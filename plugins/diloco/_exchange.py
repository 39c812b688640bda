"""DiLoCo's rounds, by torchft, over one flat copy of each fragment on rank 0.

A round has two halves. `send` starts a thread that finds the quorum, heals whoever is behind, and averages how far
each replica has moved from the global weights. `land` then makes the outer step. Only `land` changes what a
checkpoint holds.
"""

import dataclasses
import secrets
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor, nn

from loratrain.plugins.diloco._ledger import NOT_ENDING, Landing, Ledger
from loratrain.plugins.diloco._link import Link, Manager
from loratrain.plugins.diloco._roster import torchft


@dataclass
class Settings:
    replica: int
    name: str  # at the lighthouse
    address: str
    lighthouse: tuple[str, int]
    timeout: timedelta  # of one transfer
    quorum_timeout: timedelta
    bf16: bool
    mix: float
    outer_lr: float
    outer_momentum: float


class Header(NamedTuple):
    """What each replica tells the others in a round."""

    replica: int
    lands_at: int  # its step
    ending: int  # as in the ledger
    lineage: int  # of its global weights
    next_lineage: int  # random. The first replica's identifies the global weights after this round


class Exchange:
    def __init__(self, settings: Settings, fragments: list[Tensor], ledger: Ledger) -> None:
        self.settings = settings
        self.ledger = ledger
        self.local_weights = [nn.Parameter(weights) for weights in fragments]
        self.outer_optimizers = [torch.optim.SGD([weights]) for weights in self.local_weights]

        # Of the round under way.
        self.lands_at = 0
        self.ending = NOT_ENDING
        self.received_state: list[Tensor] = []  # another replica's `state()`, if this one is being healed
        self.arrived = threading.Event()
        self.error: Exception | None = None

        dtype = torch.bfloat16 if settings.bf16 else torch.float32
        self.link = Link(settings.address, settings.timeout, dtype, lambda: torch.tensor(self.own_header()))
        self.manager = Manager(
            self.link,
            settings.name,
            settings.lighthouse,
            self.state,
            self.receive_state,
            settings.timeout,
            settings.quorum_timeout,
        )
        self.manager.load_state_dict({"step": ledger.rounds, "batches_committed": 0})
        # torchft's schedule counts an inner optimizer's steps. This stand-in makes two a round: to send, and to land.
        self.clock = torch.optim.SGD([torch.zeros(1)])
        self.global_weights = self.start_diloco()
        self.tensors = self.outer_state()

    def start_diloco(self) -> list[Tensor]:
        """Hooks torchft's DiLoCo onto the clock, and returns its global weights, by fragment."""
        modules = [nn.ParameterList([weights]) for weights in self.local_weights]
        diloco = torchft("local_sgd").DiLoCo(
            self.manager,
            modules,
            self.clock,
            self.outer_optimizers,
            sync_every=2 * len(modules),
            fragment_sync_delay=1,
            fragment_update_alpha=self.settings.mix,
            pin_memory=False,
        )
        return [fragment.original_parameters["0"] for fragment in diloco.__enter__()._fragments]

    def outer_state(self) -> dict[str, Tensor]:
        """The global weights and their momentum, by their names in a checkpoint."""
        tensors = {f"diloco.global.{number}": weights for number, weights in enumerate(self.global_weights)}
        for number, weights in enumerate(self.local_weights):
            momentum = torch.zeros_like(weights)
            self.outer_optimizers[number].state[weights]["momentum_buffer"] = momentum
            tensors[f"diloco.momentum.{number}"] = momentum
        return tensors

    def close(self) -> None:
        self.manager.shutdown(wait=False)

    def next_fragment(self) -> int:
        return int(self.manager.current_step()) % len(self.local_weights)

    # --- A round ---

    def send(self, weights: Tensor, lands_at: int, ending: int) -> None:
        self.local_weights[self.next_fragment()].data.copy_(weights)
        self.lands_at = lands_at
        self.ending = ending
        self.arrived.clear()
        threading.Thread(target=self.transfer, daemon=True).start()

    def transfer(self) -> None:
        try:
            self.clock.step()
        except Exception as error:  # no quorum; torchft keeps all other errors for the landing
            self.error = error
        self.arrived.set()

    def own_header(self) -> Header:
        lineage = self.received_ledger().lineage if self.received_state else self.ledger.lineage
        return Header(self.settings.replica, self.lands_at, self.ending, lineage, secrets.randbits(60))

    def land(self, weights: Tensor) -> Landing:
        """`weights` are those of the next fragment, as they are now."""
        fragment = self.next_fragment()
        healed = bool(self.received_state)
        if healed:
            self.load_received_state()
            weights = self.global_weights[fragment]
        self.local_weights[fragment].data.copy_(weights)

        if self.manager.errored():  # the others' headers may not have come
            headers = [self.own_header()]
        else:
            headers = [Header(*fields) for fields in self.link.headers.tolist()]
        if headers[0].lineage != self.ledger.lineage:  # failing this round leaves it behind, to be healed in the next
            self.manager.report_error(RuntimeError("another replica has other global weights"))
        self.outer_step(fragment, is_last=any(header.ending != NOT_ENDING for header in headers))

        error = self.manager.errored()
        if error:
            return Landing(self.ledger, healed=healed, problem=str(error.original_exception))
        self.record_round(headers)
        return Landing(self.ledger, fragment, healed, sorted(header.replica for header in headers))

    def outer_step(self, fragment: int, is_last: bool) -> None:
        """A fragment's last round is a plain mean: momentum would carry it past where any replica has been."""
        lr = 1.0 if is_last else self.settings.outer_lr
        momentum = 0.0 if is_last else self.settings.outer_momentum
        self.outer_optimizers[fragment].param_groups[0].update(lr=lr, momentum=momentum, nesterov=momentum > 0)
        self.clock.step()

    def record_round(self, headers: list[Header]) -> None:
        ledger = self.ledger
        ledger.rounds += 1
        ledger.lineage = headers[0].next_lineage
        ledger.step = max(header.lands_at for header in headers)
        ledger.ending = max(header.ending for header in headers)
        all_agreed = len({header.lineage for header in headers}) == 1
        if ledger.is_ending and all_agreed:
            ledger.closed += 1
        else:
            ledger.closed = 0

    # --- Healing: a replica that is behind takes another's state ---

    def state(self) -> list[Tensor]:
        return [torch.tensor(dataclasses.astuple(self.ledger)), *self.tensors.values()]

    def receive_state(self, state: list[Tensor]) -> None:
        """Kept until the landing. In this round, a healed replica counts as not having moved."""
        self.received_state = state
        fragment = self.next_fragment()
        self.local_weights[fragment].data.copy_(self.global_weights[fragment])

    def received_ledger(self) -> Ledger:
        return Ledger(*self.received_state[0].tolist())

    def load_received_state(self) -> None:
        self.ledger = self.received_ledger()
        for own, received in zip(self.tensors.values(), self.received_state[1:], strict=True):
            own.copy_(received)
        self.received_state = []
