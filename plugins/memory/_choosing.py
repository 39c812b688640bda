"""The search for the fastest plan that fits, and for the longest row that has one. What the user has set stays."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from loratrain.plugins import Run
from loratrain.plugins.memory._plan import Limits, Plan
from loratrain.prepare.model_config import has_rope

if TYPE_CHECKING:
    from loratrain.plugins.memory._footprint import Estimate

LONGEST_ROW = 2**24  # that is searched for


def choose(need: Estimate, limits: Limits) -> Plan | None:
    run = need.run
    plan = next((plan for plan in plans(run, need.prefix) if need.fits(plan, limits)), None)
    if plan is None:
        return None
    # Offloading was tried with every layer checkpointed, which the last ones may not need.
    for count in checkpoint_counts(run):
        lighter = plan._replace(checkpoint_layers=count)
        if count >= plan.offloaded_layers and need.fits(lighter, limits):
            plan = lighter
            break
    plan = without_needless_tiles(need, plan)
    # Where one long row sets the peak, the short ones need not go in small passes. They stay within one tile.
    for size in pass_sizes(run, need.prefix):
        longer = plan._replace(micro_tokens=size)
        if size <= (plan.tile_tokens or size) and size > plan.micro_tokens and need.fits(longer, limits):
            return longer
    return plan


def without_needless_tiles(need: Estimate, plan: Plan) -> Plan:
    """Offloading is tried with tiles, which do nothing for a pass that is shorter than one."""
    untiled = plan._replace(tile_tokens=tile_sizes(need.run)[0])
    return untiled if need.peak(*untiled) <= need.peak(*plan) else plan


def plans(run: Run, prefix: int) -> list[Plan]:
    """In order of cost: smaller passes, checkpointing, tiling, offloading."""
    tiles = tile_sizes(run)
    counts = checkpoint_counts(run)
    offloads = offloaded_counts(run)
    found = [Plan(size, count, tiles[0], offloads[0]) for size, count in candidates(run, prefix)]
    size = found[-1].micro_tokens
    # A tiled layer that is not checkpointed does not compute attention again, which is most of a long row's time.
    found += [Plan(size, count, tile, offloads[0]) for tile in tiles[1:] for count in counts]
    found += [Plan(size, counts[-1], tile, offloaded) for tile in tiles[1:] or tiles for offloaded in offloads[1:]]
    return found


def candidates(run: Run, prefix: int) -> list[tuple[int, int]]:
    """Pairs of pass size and checkpointed layers, fastest first."""
    sizes = pass_sizes(run, prefix)
    counts = checkpoint_counts(run)
    # A shorter pass costs less than recomputing does.
    return [(size, counts[0]) for size in sizes] + [(sizes[-1], count) for count in counts[1:]]


def is_allowed(run: Run, plan: Plan) -> bool:
    """Whether a plan from an earlier start keeps what the user has set."""
    keeps_size = run.config.micro_tokens in ("auto", plan.micro_tokens)
    keeps_tile = plan.tile_tokens == run.tile_tokens or len(tile_sizes(run)) > 1
    keeps_offloading = plan.offloaded_layers in offloaded_counts(run)
    return keeps_size and keeps_tile and keeps_offloading and plan.checkpoint_layers in checkpoint_counts(run)


# --- What each setting may be, from the fastest to the leanest -------------------------------------


def pass_sizes(run: Run, prefix: int) -> list[int]:
    return auto_pass_sizes(run, prefix) if run.config.micro_tokens == "auto" else [run.micro_tokens]


def auto_pass_sizes(run: Run, prefix: int) -> list[int]:
    usual = full_speed_tokens(run)
    samples, answer_tokens = run.task.growth
    if samples > 1 and samples * answer_tokens >= usual:  # a group in two passes would compute its prompt twice
        usual *= 2
    if run.task.sequences_per_example > 1:  # a pair is never split, so most of a short pass would stay empty
        usual = max(usual, 1024)
    largest = max(usual, 4 * prefix)  # every pass computes a shared prefix again
    return _halving(largest, 1024 if run.device.type == "cuda" else 256)


def checkpoint_counts(run: Run) -> list[int]:
    """--offload-activations under auto means every layer."""
    if run.config.checkpoint_layers != "auto" or run.offloaded_layers:
        return [run.checkpoint_layers]
    return list(range(run.architecture.layers + 1))


def tile_sizes(run: Run) -> list[int]:
    return auto_tile_sizes(run) if run.config.tile_tokens == "auto" else [run.tile_tokens]


def auto_tile_sizes(run: Run) -> list[int]:
    """A tile reads, and dequantises, each weight as a pass does. So it is about as long as a pass at full speed."""
    shape = run.architecture
    if not (shape.has_our_layers and any(block.can_tile() for block in shape.blocks)):
        return [0]
    usual = full_speed_tokens(run)
    if run.device.type == "cuda":  # a CPU's pass has grown already
        usual *= growth_for_experts(run)
    return [0, *_halving(2 * usual, usual // 2)]


def offloaded_counts(run: Run) -> list[int]:
    if run.offloaded_layers or not can_offload(run):
        return [run.offloaded_layers]
    return list(range(min(checkpoint_counts(run)[-1], run.architecture.layers) + 1))


def can_offload(run: Run) -> bool:
    return run.device.type == "cuda" and run.architecture.has_our_layers


def _halving(largest: int, smallest: int) -> list[int]:
    return [largest >> times for times in range(largest.bit_length()) if largest >> times >= smallest]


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


# --- The longest row -------------------------------------------------------------------------------


def longest_row(need: Estimate, limits: Limits) -> int:
    """The largest --data.max-length that has a plan, less a hundredth, since free memory varies. 0 if none has."""
    run = need.run
    leanest_first = plans(run, need.prefix)[::-1]

    def fits(max_length: int) -> bool:
        at_length = need.up_to(max_length)
        return any(at_length.fits(plan, limits) for plan in leanest_first)

    shortest = run.task.growth[1] + 2
    # Past its positions, a model with RoPE still trains, but does not sample.
    is_bounded = run.task.growth[1] or not has_rope(run.origin.text_settings)
    most = run.architecture.max_positions if is_bounded else LONGEST_ROW
    if not fits(shortest):
        return 0
    if fits(most):
        return most
    fitting, too_long = shortest, most + 1
    while too_long - fitting > max(1, fitting // 1000):
        middle = max(fitting + 1, math.isqrt(fitting * too_long))
        if fits(middle):
            fitting = middle
        else:
            too_long = middle
    length = max(shortest, fitting - fitting // 100)
    last_digit: int = 10 ** max(0, len(str(length)) - 3)
    return max(shortest, length - length % last_digit)
