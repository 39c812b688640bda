"""The bytes of one rank's weights, their gradients and the optimizer's state."""

import copy
import math
from dataclasses import dataclass

from loratrain import lora
from loratrain.backends.deepspeed import zero_stage
from loratrain.config import Quant
from loratrain.fused.stacked import stored_bytes
from loratrain.layers.sublayer import FP32_BYTES
from loratrain.model import Block
from loratrain.plugins import Run
from loratrain.prepare import model_config


@dataclass
class Weights:
    base: float
    trained: float  # adapters, gradients and the optimizer's state
    on_host: float = 0.0  # under --fsdp.cpu-offload


def weight_bytes(run: Run, experts_quant: str) -> Weights:
    config, shape = run.config, run.architecture
    trains_all = config.trains_all_weights
    dense_bytes = FP32_BYTES if trains_all else (run.base_dtype or run.dtype).itemsize
    by_block = [_block_bytes(block, config.quant, experts_quant, dense_bytes) for block in shape.blocks]
    blocks = [sum(weights) for weights, _ in by_block]
    scales = sum(scales for _, scales in by_block)
    tables = (run.table_weights or shape.table_weights()) * dense_bytes
    base = tables + sum(blocks)

    moment_bytes = 1 if config.optim.type == "adamw8bit" else FP32_BYTES
    trained: float = run.adapter_weights * (FP32_BYTES + 2 * moment_bytes)  # the gradient and two moments
    if config.optim.type == "muon" and trains_all:  # one moment. For an adapter, its step takes the other's room
        trained -= sum(shape.weights_by_block) * FP32_BYTES
    stage = zero_stage(config)
    if stage in (1, 2):  # a rank has a slice of those and of an fp32 copy, and under stage 1 the whole gradient too
        whole = run.adapter_weights * FP32_BYTES
        trained = (trained + whole) / run.world_size + (whole if stage == 1 else 0)
    casts = 0
    if not trains_all:  # an adapter is no part of the base, and has a copy in half precision
        trained += run.adapter_weights * FP32_BYTES
        casts = 2 * run.adapter_weights

    is_fsdp = config.backend == "fsdp"
    is_offloaded = is_fsdp and config.fsdp.cpu_offload and run.device.type == "cuda"
    if run.base_shards == 1 and not is_offloaded:
        return Weights(base + scales, trained + casts)
    blocks_gathered = shape.layers if is_fsdp and config.fsdp.strategy == "grad_op" else 2
    unsharded = scales + 2 * tables + blocks_gathered * max(blocks, default=0)
    if not is_offloaded:
        return Weights(base / run.base_shards + unsharded, trained / run.base_shards + casts)
    shards = [size / run.base_shards for size in (tables, *(size for weights, _ in by_block for size in weights))]
    return Weights(unsharded, casts, on_host=sum(map(_pinned, shards)) + trained / run.base_shards)


def sharding_saves(run: Run) -> bool:
    """Whether FSDP over many ranks would take less. Not if the tables, which it holds twice, are most of the model."""
    sharded = copy.copy(run)
    sharded.config = copy.copy(run.config)
    sharded.config.backend = "fsdp"
    sharded.base_shards = 64 * run.base_shards
    experts = model_config.experts_quant(run.origin.settings, run.config.quant.type)
    now, then = (weight_bytes(one, experts) for one in (run, sharded))
    return then.base + then.trained < now.base + now.trained


def _pinned(size: float) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length()


def _block_bytes(block: Block, quant: Quant, experts_quant: str, dense_bytes: int) -> tuple[list[int], int]:
    """Those of each weight, which may be sharded, and those of their scales, which every rank keeps."""
    modules = dict(block.named_modules())
    weights = []
    scales = 0
    for name, layer in lora.projections(modules).items():
        kind: str = quant.type if layer.can_quantise else "none"
        shape = (1, *layer.weight.shape)
        if name in lora.stacks(modules):
            kind = experts_quant
            shape = tuple(layer.weight.shape)
        own_weights, own_scales = stored_bytes(shape, kind, quant.double, dense_bytes)
        weights.append(own_weights)
        scales += own_scales
    return weights, scales
