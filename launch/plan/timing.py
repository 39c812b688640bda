"""A step's estimated time: its FLOPs at an assumed rate, or its copies to the host if those take longer."""

import math

import numpy as np

from loratrain.layers import Mixer
from loratrain.plugins import Run
from loratrain.plugins.memory._plan import Plan


def step_flops(run: Run, plan: Plan, lengths: np.ndarray) -> float:
    """Of all ranks, on average. `lengths` are the sequences', all of whose tokens count as trained."""
    shape = run.architecture
    products = 3 if run.config.trains_all_weights else 2  # forward, the input's gradient, and the weight's
    lengths = lengths.astype(float)
    tokens = lengths.sum()
    tiled_tokens = lengths[lengths > plan.tile_tokens].sum() if plan.tile_tokens else 0.0
    keys_seen = {window: _keys_seen(lengths, window) for window in {mixer.window for mixer in shape.mixers}}

    total = 2 * products * tokens * shape.vocabulary * shape.width
    for layer, block in enumerate(shape.blocks):
        is_checkpointed = layer < plan.checkpoint_layers
        weights = sum(part.active_weight_count() for part in block.sublayers())
        total += 2 * weights * (products * tokens + (tokens if is_checkpointed else tiled_tokens))
        total += attention_flops_per_key(block.attention, is_checkpointed) * keys_seen[block.attention.window]
    return float(total / len(lengths) * sequences_in_step(run))


def attention_flops_per_key(mixer: Mixer, is_checkpointed: bool) -> float:
    """Two products in forward, and five in backward, for each key that a query sees."""
    per_product = mixer.flops_per_key() / 6  # that count leaves out backward's recomputing of the scores
    return (9 if is_checkpointed else 7) * per_product


def _keys_seen(lengths: np.ndarray, window: int) -> float:
    """Summed over all queries."""
    reach = np.minimum(lengths, window) if window else lengths
    return float((reach * (reach + 1) / 2 + (lengths - reach) * reach).sum())


def rows_in_step(run: Run) -> int:
    return run.dataset.train.in_a_step(run.config.batch_size) * run.task.growth[0]


def sequences_in_step(run: Run) -> int:
    return rows_in_step(run) * run.task.sequences_per_example


def step_seconds(run: Run, plan: Plan, flops_per_s: float, host_bytes_per_s: float) -> float:
    """Leaves out sampling, a reference's passes, validation, and what the ranks send each other."""
    config, task = run.config, run.task
    lengths = (run.dataset.train.typical().lengths() + task.growth[1]) / task.sequences_per_example
    rows = rows_in_step(run)
    groups = run.world_size // config.context_parallel
    busiest_share = math.ceil(rows / groups) / rows / config.context_parallel  # rows are dealt whole
    computing = step_flops(run, plan, lengths) / flops_per_s
    offloaded = plan.offloaded_layers * run.architecture.width * run.dtype.itemsize  # for each token
    copying = 2 * offloaded * lengths.mean() * sequences_in_step(run) / host_bytes_per_s
    return float(max(computing, copying) * busiest_share)
