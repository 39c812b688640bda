"""Chooses --micro-tokens and --checkpoint-layers from the model's shape and the free memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from loratrain import InputError, limits
from loratrain.plugins import Plugin, Run
from loratrain.plugins.memory._host import free_host_bytes, keep_freed_memory, release_freed_memory, resident_bytes

GB = 1e9
HEADROOM = 0.9  # of the free memory: the estimate may be off, and allocators fragment


@dataclass
class Memory(Plugin):
    """Plans the run's memory before any weight is loaded."""

    limit_gb: float | None = limits(None, 1e-3)
    """What each rank may use, in GB. Default: its share of what is free, on the card if there is one."""

    all_ranks = True

    def on_plan(self, run: Run) -> None:
        from loratrain.plugins.memory._footprint import Estimate

        in_use, free = tightest_rank(run)
        limit = self.limit_gb * GB if self.limit_gb else in_use + HEADROOM * free
        need = Estimate(run, in_use)
        plans = candidates(run, need.prefix)
        # Other passes would mean other dropout masks, so a resume keeps its plan while that fits.
        layout = f"{run.world_size} x {run.device.type}, {run.dtype}, base in {run.base_shards}"
        earlier = run.state.get("memory", {})
        if earlier.get("layout") == layout and is_allowed(run, *earlier["plan"]):
            plans.insert(0, tuple(earlier["plan"]))

        plan = next((plan for plan in plans if need.peak(*plan) <= limit), None)
        if plan is None:
            raise InputError(
                f"The run needs about {need.peak(*plans[-1]) / GB:.2f} GB on each rank, of which the model takes "
                f"{need.weights / GB:.2f}, and has {limit / GB:.2f} GB. What would help: {', '.join(remedies(run))}. "
                "To try anyway, add --without memory."
            )
        run.micro_tokens, run.checkpoint_layers = plan
        run.state["memory"] = {"layout": layout, "plan": plan}
        run.result["chosen"]["estimated_peak_bytes"] = round(need.peak(*plan))
        run.log(
            f"Plan: up to {run.micro_tokens:,} tokens a pass, {run.checkpoint_layers} of {run.architecture.layers} "
            f"layers checkpointed, about {need.peak(*plan) / GB:.2f} GB of {limit / GB:.2f} on each rank."
        )

    def on_stop(self, run: Run, status: str) -> None:
        # The last save and the export allocate in other threads, which can't reuse what training has freed.
        release_freed_memory()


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


def is_allowed(run: Run, micro_tokens: int, checkpoint_layers: int) -> bool:
    """Whether a plan keeps what the user has set."""
    keeps_size = run.config.micro_tokens in ("auto", micro_tokens)
    return keeps_size and (run.config.checkpoint_layers == "auto" or checkpoint_layers == run.checkpoint_layers)


def candidates(run: Run, prefix: int) -> list[tuple[int, int]]:
    """Pairs of pass size and checkpointed layers, fastest first. What the user has set stays."""
    sizes = [run.micro_tokens]
    if run.config.micro_tokens == "auto":
        size = max(full_speed_tokens(run), 4 * prefix)  # every pass computes a shared prefix again
        smallest = 1024 if run.device.type == "cuda" else 256
        sizes = []
        while size >= smallest:
            sizes.append(size)
            size //= 2
    counts = [run.checkpoint_layers]
    if run.config.checkpoint_layers == "auto":
        counts = list(range(run.architecture.layers + 1))
    # A shorter pass costs less than recomputing does.
    return [(size, counts[0]) for size in sizes] + [(sizes[-1], count) for count in counts[1:]]


def full_speed_tokens(run: Run) -> int:
    """The size of pass from which a longer one is no faster."""
    width = run.architecture.width
    if run.device.type == "cuda":  # narrow models need more tokens to keep a card busy between launches
        return min(16384, max(4096, 2**24 // width // 1024 * 1024))
    if run.base_shards > 1:  # a sharded base is gathered in every pass
        return 2048
    if width < 512:
        return 1024
    # The slower the products, the fewer tokens it takes to hide what a pass costs besides.
    return (512 if run.dtype.itemsize == 4 else 768) * growth_for_experts(run)


def growth_for_experts(run: Run) -> int:
    """An expert gets only its share of a pass, which has to be longer to pay for reading that expert's weights."""
    sparsity = sum(run.architecture.weights_by_block) / max(1, run.architecture.active_weights)
    most = 4 if run.config.quant.type == "none" else 2  # or activations would take back what quantising saved
    return max(1, min(most, math.ceil(sparsity)))


def remedies(run: Run) -> list[str]:
    config = run.config
    options = {
        "--quant.type nf4": config.quant.type == "none" and config.lora.r > 0,
        "--optim.type adamw8bit": not config.lora.r and config.optim.type == "adamw",
        "--precision bf16": run.dtype.itemsize == 4,
        "--backend fsdp on more devices": True,
        "--backend fsdp --fsdp.cpu-offload": run.device.type == "cuda" and not config.fsdp.cpu_offload,
        "--micro-tokens auto": config.micro_tokens != "auto",
        "--checkpoint-layers auto": config.checkpoint_layers != "auto",
        f"a --data.max-length below {run.dataset.train.lengths().max()}": True,
    }
    return [option for option, applies in (options | run.reserved).items() if applies]
