"""What is said of a run that does not fit: what it needs, and the settings that would lower that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loratrain.plugins import Run
from loratrain.plugins.memory import _choosing
from loratrain.plugins.memory._plan import GB, Limits, Plan

if TYPE_CHECKING:
    from loratrain.plugins.memory._footprint import Estimate


def leanest(need: Estimate, limits: Limits) -> Plan:
    """The plan that takes the least of the device, within the host's limit if any is."""
    plans = _choosing.plans(need.run, need.prefix)
    plan = min(plans, key=lambda plan: (max(need.host_peak(plan), limits.host), need.peak(*plan)))
    return _choosing.without_needless_tiles(need, plan)


def shortfall(need: Estimate, limits: Limits) -> str:
    plan = leanest(need, limits)
    if need.host_peak(plan) > limits.host:
        return (
            f"The run needs about {need.host_peak(plan) / GB:.2f} GB of host memory for what each rank offloads, "
            f"and has {limits.host / GB:.2f} GB."
        )
    return (
        f"The run needs about {need.peak(*plan) / GB:.2f} GB on each rank, of which the model takes "
        f"{need.weights / GB:.2f}, and has {limits.device / GB:.2f} GB."
    )


def all_remedies(need: Estimate, limits: Limits, longest_row: int) -> list[str]:
    found = []
    if longest_row:
        found.append(f"--data.max-length {longest_row}, the longest that fits")
    plan = leanest(need, limits)
    found += _for_the_host(need, limits) + _for_long_rows(need, plan, longest_row)
    if need.host_peak(plan) > limits.host:  # room on the card would not help
        return [*found, "leaving out --fsdp.cpu-offload"] if need.stored.on_host else found
    return found + remedies(need.run) or ["a device with more memory, or a smaller model"]


def remedies(run: Run) -> list[str]:
    """Those that don't depend on the rows."""
    from loratrain.plugins.memory._weights import sharding_saves

    config = run.config
    can_shard = sharding_saves(run)
    is_offloaded = config.backend == "fsdp" and config.fsdp.cpu_offload and run.device.type == "cuda"
    options = {
        "--quant.type nf4": config.quant.type in ("none", "int8") and config.lora.r > 0,
        "--optim.type adamw8bit": not config.lora.r and config.optim.type == "adamw",
        "--precision bf16": run.dtype.itemsize == 4,
        "--backend fsdp on more devices": can_shard and not is_offloaded,
        "--backend fsdp --fsdp.cpu-offload": can_shard and run.device.type == "cuda" and not is_offloaded,
    }
    return [option for option, applies in (options | run.reserved).items() if applies]


def _for_the_host(need: Estimate, limits: Limits) -> list[str]:
    run = need.run
    unlimited = limits._replace(host=float("inf"))
    plan = _choosing.choose(need, unlimited)
    if plan is None:
        return []
    found = [f"{need.host_peak(plan) / GB:.2f} GB of host memory for each rank, where it has {limits.host / GB:.2f}"]
    if run.offloaded_layers and need.stored.on_host <= limits.host:
        found.append("leaving out --offload-activations, so that auto offloads no more than it must")
    return found


def _for_long_rows(need: Estimate, plan: Plan, longest_row: int) -> list[str]:
    """A setting of the user's is named only if auto would take less."""
    from loratrain.plugins import _context_parallel

    run = need.run
    under_auto = {
        "--micro-tokens auto": plan._replace(micro_tokens=_choosing.auto_pass_sizes(run, need.prefix)[-1]),
        "--checkpoint-layers auto": plan._replace(checkpoint_layers=run.architecture.layers),
        "--tile-tokens auto": plan._replace(tile_tokens=_choosing.auto_tile_sizes(run)[-1]),
    }
    found = [option for option, other in under_auto.items() if need.peak(*other) < need.peak(*plan)]
    is_split_usefully = longest_row and need.most_tokens(plan.micro_tokens) > plan.micro_tokens
    if is_split_usefully and not _context_parallel.obstacle(run.config, run.architecture):
        ranks = 2 * run.config.context_parallel
        found.append(f"--context-parallel {ranks} on a multiple of {ranks} devices")
    return found
