"""What ranks tell each other."""

from typing import Any

import torch
import torch.distributed as dist


def from_rank(rank: int, value: Any) -> Any:
    values = [value]
    dist.broadcast_object_list(values, rank)
    return values[0]


def true_on_all_ranks(value: bool, world_size: int) -> bool:
    """All ranks must call this. Their cards may differ, and they have to choose alike."""
    agreed = torch.tensor(int(value))
    if world_size > 1:
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
    return bool(agreed)
