"""Chooses the pass size, checkpointing, tiles and offloading from the model's shape and the free memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from loratrain import InputError, limits
from loratrain.plugins import Plugin, Run
from loratrain.plugins.memory._choosing import candidates as candidates
from loratrain.plugins.memory._choosing import choose, full_speed_tokens, is_allowed, longest_row
from loratrain.plugins.memory._host import (
    LARGEST_ON_HEAP,
    LONG_PASS,
    free_host_bytes,
    keep_freed_memory,
    map_tensors_from,
    release_freed_memory,
    resident_bytes,
)
from loratrain.plugins.memory._plan import GB, Limits, Plan
from loratrain.plugins.memory._refusal import all_remedies, shortfall
from loratrain.plugins.memory._refusal import remedies as remedies

HEADROOM = 0.9  # of the free memory: the estimate may be off, and allocators fragment


@dataclass
class Memory(Plugin):
    """Plans the run's memory before any weight is loaded."""

    limit_gb: float | None = limits(None, 1e-3)
    """What each rank may use, in GB. Default: its share of what is free, on the card if there is one."""
    host_limit_gb: float | None = limits(None, 0, kw_only=True)
    """What a node's ranks together may offload from their cards to the host, in GB. Default: by what is free."""

    all_ranks = True

    def on_plan(self, run: Run) -> None:
        from loratrain.plugins.memory._footprint import Estimate

        in_use, free = tightest_rank(run)
        room = self.limits_for(run, in_use, free, *tightest_host(run))
        need = Estimate(run, in_use)
        # Other passes would mean other dropout masks, so a resume keeps its plan while that fits.
        layout = f"{run.world_size} x {run.device.type}, {run.dtype}, base in {run.base_shards}"
        if run.config.context_parallel > 1:
            layout += f", rows over {run.config.context_parallel}"
        earlier = run.state.get("memory", {})
        plan = Plan(*earlier["plan"]) if earlier.get("layout") == layout else None
        if not (plan and is_allowed(run, plan) and need.fits(plan, room)):
            plan = choose(need, room)
        if plan is None:
            helps = "; ".join(all_remedies(need, room, longest_row(need, room)))
            raise InputError(f"{shortfall(need, room)} What would help: {helps}. To try anyway, add --without memory.")

        run.micro_tokens, run.checkpoint_layers, run.tile_tokens, run.offloaded_layers = plan
        # A plan with no tiles and no offloading stays two numbers, which an earlier release can read.
        run.state["memory"] = {"layout": layout, "plan": plan if any(plan[2:]) else plan[:2]}
        run.result["chosen"]["estimated_peak_bytes"] = round(need.peak(*plan))
        amounts = f"about {need.peak(*plan) / GB:.2f} GB of {room.device / GB:.2f} on each rank"
        if on_host := need.host_peak(plan):
            run.result["chosen"]["estimated_host_bytes"] = round(on_host)
            amounts += f", and {on_host / GB:.2f} GB of {room.host / GB:.2f} on the host"
        run.log(f"Plan: {plan.describe(run.architecture.layers)}, {amounts}.")

    def limits_for(self, run: Run, in_use: float, free: float, free_on_host: float, ranks_on_node: int) -> Limits:
        """The bytes are each rank's own."""
        device = self.limit_gb * GB if self.limit_gb else in_use + HEADROOM * free
        if self.host_limit_gb is None:
            return Limits(device, HEADROOM * free_on_host)
        if run.device.type != "cuda":
            run.log("notice: --memory.host-limit-gb has no effect: a CPU offloads nothing. Use --memory.limit-gb.")
        return Limits(device, self.host_limit_gb * GB / ranks_on_node)

    def on_model(self, run: Run, model: Any) -> None:
        """On a CPU, keeps the holes in glibc's heap small during a long pass, so that the peak is the plan's."""
        if run.device.type != "cpu" or not run.owns_process:
            return
        long_pass = max(LONG_PASS, full_speed_tokens(run))
        token_bytes = run.architecture.width * run.dtype.itemsize

        def before_pass(model: Any, inputs: tuple[Any, ...]) -> None:
            tokens = len(inputs[0].tokens) if inputs else 0
            map_tensors_from(tokens * token_bytes if tokens > long_pass else LARGEST_ON_HEAP)

        def after_block(block: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if len(inputs[0]) > long_pass:  # what it has freed lies between autograd's small, lasting objects
                release_freed_memory()

        model.register_forward_pre_hook(before_pass)
        if run.architecture.has_our_layers and (run.checkpoint_layers or run.tile_tokens):
            for block in model.blocks:
                block.register_forward_hook(after_block)

    def on_stop(self, run: Run, status: str) -> None:
        # The last save and the export allocate in other threads, which can't reuse what training has freed.
        release_freed_memory()


def free_bytes(run: Run) -> int:
    """What this rank can still allocate on its device, within --memory.limit-gb."""
    import torch

    from loratrain.backends.ranks import ranks_on_this_node

    if run.device.type == "cuda":
        in_use = torch.cuda.memory_allocated()
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - in_use
    else:
        in_use = resident_bytes()
        free = free_host_bytes() // (ranks_on_this_node() if run.world_size > 1 else 1)
    for memory in run.config.sections(Memory).values():
        if memory.limit_gb:
            free = min(free, int(memory.limit_gb * GB) - in_use)
    return free


def tightest_rank(run: Run) -> tuple[int, int]:
    """The most bytes that any rank has in use, and the fewest that any has free."""
    import torch

    from loratrain.backends.ranks import max_over_ranks, ranks_on_this_node

    if run.device.type == "cuda":
        in_use = torch.cuda.memory_reserved()
        free = torch.cuda.mem_get_info()[0]
    else:
        if run.owns_process:  # glibc has no way back
            keep_freed_memory()
        in_use = resident_bytes()
        free = free_host_bytes() // ranks_on_this_node()
    most_in_use, minus_least_free = max_over_ranks([in_use, -free])
    return most_in_use, -minus_least_free


def tightest_host(run: Run) -> tuple[float, int]:
    """Beside cards: the smallest share that any rank has of its host's free bytes, and the most ranks on a host."""
    from loratrain.backends.ranks import max_over_ranks, ranks_on_this_node

    if run.device.type != "cuda":
        return math.inf, 1
    minus_least_free, most_ranks = max_over_ranks([-(free_host_bytes() // ranks_on_this_node()), ranks_on_this_node()])
    return -minus_least_free, most_ranks
