"""Plans a run for the machine that the flags describe."""

import math
from typing import Any

import torch

from loratrain import InputError, cores
from loratrain.launch.plan import timing
from loratrain.launch.plan.cards import CUDA_CONTEXT_BYTES
from loratrain.launch.plan.settings import PlanConfig
from loratrain.plugins import Run, memory
from loratrain.plugins.memory._choosing import choose, longest_row
from loratrain.plugins.memory._footprint import Estimate
from loratrain.plugins.memory._host import free_host_bytes, resident_bytes
from loratrain.plugins.memory._plan import GB, Limits, Plan
from loratrain.plugins.memory._refusal import all_remedies, leanest, shortfall
from loratrain.prepare.dataset import how_to_extend
from loratrain.pretrained import DTYPES

RANK_ON_HOST_BYTES = 3 * GB  # Python, torch and CUDA's libraries
TERAFLOPS_PER_CORE = 0.06


def need_and_limits(run: Run, config: PlanConfig) -> tuple[Estimate, Limits]:
    """What the memory plugin would find on that machine."""
    plugin = next(iter(config.sections(memory.Memory).values()), memory.Memory())
    ranks = config.ranks_on_a_node()
    if run.device.type == "cpu":
        in_use = resident_bytes()
        free = config.host_gb * GB / ranks - in_use if config.host_gb else free_host_bytes() / ranks
        return Estimate(run, in_use), plugin.limits_for(run, in_use, free, math.inf, ranks)
    free = config.the_card().bytes - CUDA_CONTEXT_BYTES
    if plugin.limit_gb and plugin.limit_gb * GB > free:
        raise InputError(
            f"--memory.limit-gb {plugin.limit_gb:g} is more than the {free / GB:.1f} GB that this card has free. "
            "Lower it, or give another --card or --card-gb."
        )
    free_on_host = max(0, config.host_gb * GB / ranks - RANK_ON_HOST_BYTES) if config.host_gb else math.inf
    return Estimate(run, 0), plugin.limits_for(run, 0, free, free_on_host, ranks)


def answer(run: Run, config: PlanConfig) -> dict[str, Any]:
    """What --json prints. Where nothing fits, the settings and the bytes are those of the leanest plan."""
    need, limits = need_and_limits(run, config)
    chosen = choose(need, limits)
    plan = chosen or leanest(need, limits)
    activations = need.activations(plan)
    parts = {
        "base": need.stored.base,
        "trained": need.stored.trained,
        "reserved": need.fixed,
        "kept": activations.kept,
        "working": activations.working,
        "runtime": need.runtime,
    }
    longest = longest_row(need, limits)
    on_card = run.device.type == "cuda"
    precision = next(name for name, dtype in DTYPES.items() if dtype == run.dtype)
    return {
        "fits": chosen is not None,
        "model": config.model.name,
        "device": config.card if on_card else "cpu",
        "card_bytes": round(config.the_card().bytes) if on_card else None,
        "ranks": run.world_size,
        "row_tokens": need.lengths.longest_of_all,
        "sequences_in_row": need.lengths.sequences,
        "chosen": {"precision": precision, "attention": run.attention} | plan._asdict(),
        "layers": run.architecture.layers,
        "bytes": {name: round(size) for name, size in parts.items()},
        "peak_bytes": round(need.peak(*plan)),
        "limit_bytes": round(limits.device),
        "host_bytes": round(need.host_peak(plan)),
        "host_limit_bytes": round(limits.host) if math.isfinite(limits.host) else None,
        "longest_row": _longest(need, limits, longest),
        "time": _time(run, config, plan) if chosen else None,
        "shortfall": None if chosen else shortfall(need, limits),
        "remedies": [] if chosen else all_remedies(need, limits, longest),
    }


def _longest(need: Estimate, limits: Limits, length: int) -> dict[str, Any] | None:
    origin = need.run.origin
    at_length = need.up_to(length) if length else need
    plan = choose(at_length, limits)
    if not length or plan is None:
        return None
    positions = need.run.architecture.max_positions
    return {
        "tokens": length,
        "chosen": plan._asdict(),
        "host_bytes": round(at_length.host_peak(plan)),
        "model_positions": positions,
        "to_extend": how_to_extend(origin, length) if length > positions else None,
    }


def _time(run: Run, config: PlanConfig, plan: Plan) -> dict[str, Any]:
    card = config.the_card()
    has_tensor_cores = run.dtype == torch.float16 or (run.dtype == torch.bfloat16 and card.is_ampere_or_newer)
    usual = card.teraflops if has_tensor_cores else card.fp32_teraflops
    if run.device.type == "cpu":
        usual = TERAFLOPS_PER_CORE * cores() / config.ranks_on_a_node()
    teraflops = config.teraflops or usual
    seconds = timing.step_seconds(run, plan, teraflops * 1e12, card.host_link_gb_per_s * GB)
    steps = run.total_steps if config.max_steps or (config.data.path and not config.data.stream) else None
    return {
        "step_seconds": seconds,
        "rows_in_step": timing.rows_in_step(run),
        "steps": steps,
        "seconds": steps * seconds if steps else None,
        "teraflops": teraflops,
        "host_link_gb_per_s": card.host_link_gb_per_s if plan.offloaded_layers else None,
    }
