"""How ranks meet, and what they tell each other. All ranks must call each function here together."""

import atexit
import datetime
import os
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PATIENCE = datetime.timedelta(hours=2)  # for another rank, which may be downloading or tokenising


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks."""

    rank: int
    world_size: int
    device: torch.device
    log: Callable[[str], None]  # prints on rank 0


def meet(store: dist.Store | None = None) -> dist.Store:
    """The key-value store that torchrun's ranks share, or a part of `store`. `python train.py` is a world of one."""
    if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.setdefault("LOCAL_RANK", "0")  # a launcher that does not set these is taken to start one rank a node
    os.environ.setdefault("LOCAL_WORLD_SIZE", "1")
    rank, world_size = rank_and_world_size()
    if store is None:
        store = dist.HashStore() if world_size == 1 else next(dist.rendezvous("env://"))[0]
    return dist.PrefixStore(f"loratrain/{_name_this_attempt(store, rank, world_size)}", store)


def _name_this_attempt(store: dist.Store, rank: int, world_size: int) -> str:
    """After a restart the store still holds the keys of the ranks that died, and each node counts restarts in its
    own way. So every rank posts a fresh token, and rank 0 answers each with its own, which all then use."""
    token = uuid.uuid4().hex
    store.set(f"loratrain/token/{rank}", token)
    if rank != 0:
        answer = store.get(f"loratrain/answer/{token}").decode()
        store.add(f"loratrain/{answer}/joined", 1)
        return answer
    while store.add(f"loratrain/{token}/joined", 0) < world_size - 1:
        for other in range(1, world_size):
            their_token = store.get(f"loratrain/token/{other}").decode()
            store.set(f"loratrain/answer/{their_token}", token)
        time.sleep(0.01)
    return token


def rank_and_world_size() -> tuple[int, int]:
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def ranks_on_this_node() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"])


def start_process_group(store: dist.Store, device: torch.device) -> None:
    rank, world_size = rank_and_world_size()
    if ranks_on_this_node() == world_size and sys.platform == "linux":  # one node need not listen to the network
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if dist.is_initialized():  # a program may start one run after another
        return
    # On CUDA, votes and metrics still go over gloo, so that they never wait for the card.
    library = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(library, store=store, rank=rank, world_size=world_size, timeout=PATIENCE)
    atexit.register(_let_gloo_finish)


def end_process_group() -> None:
    """For a program that goes on."""
    dist.destroy_process_group()
    atexit.unregister(_let_gloo_finish)
    _let_gloo_finish()


def _let_gloo_finish() -> None:
    time.sleep(0.2)  # a gloo thread that frees its last tensor while Python exits aborts it


def from_rank(rank: int, value: Any) -> Any:
    values = [value]
    dist.broadcast_object_list(values, rank)
    return values[0]


def from_all_ranks(value: Any) -> list[Any]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def max_over_ranks(values: list[int]) -> list[int]:
    highest = torch.tensor(values)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return highest.tolist()


def mean_over_ranks(sums: dict[str, Tensor], units: int) -> dict[str, Any]:
    """Adds up each rank's sums in one collective, and divides them by `units`, the count over all ranks."""
    values = torch.cat([total.flatten() for total in sums.values()]).cpu()
    dist.all_reduce(values)
    means = (values / units).split([total.numel() for total in sums.values()])
    return {name: mean.view_as(sums[name]).tolist() for name, mean in zip(sums, means, strict=True)}


def true_on_all_ranks(value: bool, world_size: int) -> bool:
    """The ranks' cards may differ, and they have to choose alike."""
    agreed = torch.tensor(int(value))
    if world_size > 1:
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
    return bool(agreed)


def same_on_all_ranks(fingerprint: str) -> bool:
    number = int(fingerprint[:15], 16)
    highest, minus_lowest = max_over_ranks([number, -number])
    return highest == -minus_lowest
