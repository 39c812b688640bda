"""The process group of a call: the program's own if it has one, and otherwise one that ends with the call."""

import contextlib
import gc
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the first group for ever, as a default argument

from loratrain import InputError, Preempted, RunError, first_run_error
from loratrain.backends import deepspeed, ranks
from loratrain.launch.python.process import let_go, no_exit


@contextlib.contextmanager
def joined() -> Iterator[dist.Store]:
    """Yields the store for `train.join`. All ranks raise the RunError of any of them."""
    groups = dist.distributed_c10d._world.pg_map  # torch has no public list of them
    before = set(groups)
    store = _meet_in_the_programs_group() if dist.is_initialized() else ranks.meet()
    try:
        with _one_error(store):
            yield store
    except BaseException as error:
        let_go(error)
        raise
    finally:
        deepspeed.forget_groups(keep=before)
        if before:
            for group in [group for group in groups if group not in before]:  # FSDP's and DeepSpeed's
                dist.destroy_process_group(group)
        elif dist.is_initialized():
            ranks.end_process_group()
        gc.collect()  # the run and its plugins refer to each other, and hold the model
        torch.cuda.empty_cache()


def _meet_in_the_programs_group() -> dist.Store:
    if "cpu:gloo" not in dist.get_backend_config():
        raise InputError(
            'The process group has no backend for the CPU, where the ranks vote. Start it with "cpu:gloo,cuda:nccl", '
            "or leave starting it to fit."
        )
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    return ranks.meet(dist.distributed_c10d._get_default_store())


@contextlib.contextmanager
def _one_error(store: dist.Store) -> Iterator[None]:
    try:
        with no_exit():
            yield
    except Exception as error:
        first = first_run_error(store, error)
        if first is None or isinstance(error, RunError):
            raise
        status, message = first
        kinds = {kind.exit_status: kind for kind in (InputError, Preempted)}
        raise kinds.get(status, RunError)(message) from None
