"""How much memory a run takes on one rank. The layers say what they keep; this follows a pass through them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from loratrain import fused, lora
from loratrain.fused.loss import TILE_POSITIONS
from loratrain.layers import Memory, Setup, offloading
from loratrain.layers.sublayer import FP32_BYTES
from loratrain.model import Block
from loratrain.plugins import Run
from loratrain.plugins.memory._host import HOLES, HOLES_WITHIN_A_BLOCK, LONG_PASS
from loratrain.plugins.memory._lengths import Lengths
from loratrain.plugins.memory._plan import GB, Limits, Plan
from loratrain.plugins.memory._weights import weight_bytes
from loratrain.prepare.model_config import Settings, experts_quant


@dataclass(frozen=True)
class Moment:
    """A pass's bytes at some time."""

    kept: float  # for backward
    working: float

    @property
    def total(self) -> float:
        return self.kept + self.working


@dataclass(frozen=True)
class Pass:
    """One rank's part of a pass."""

    tokens: float
    keys: float  # a shared context counts once for each document that sees it

    @property
    def is_mostly_context(self) -> bool:
        """As in Documents.mostly_context: then no layer keeps its copies."""
        return self.keys > 2 * self.tokens

    def kept(self, layer: Memory) -> float:
        return self.tokens * layer.kept + (0 if self.is_mostly_context else self.keys * layer.kept_per_key)

    def working(self, layer: Memory) -> float:
        copies_few = self.is_mostly_context and layer.shares_keys
        copied_keys = 2 * self.tokens if copies_few else self.keys  # a pair's prompt is still copied
        return layer.working_for(self.tokens) + copied_keys * layer.working_per_key


class BlockFootprint:
    """What a block keeps if it is not checkpointed, and the most that it holds during its own backward."""

    def __init__(self, block: Block, setup: Setup, width: int, can_tile: bool, is_last: bool) -> None:
        self.layers = [layer.memory(setup) for layer in block.sublayers()]
        self.untiled_part = block.attention.memory_under_tiles(setup) if can_tile else None
        self.stream = width * setup.value_bytes  # for each token, as are the next two
        self.mixed = block.attention.mixed_values() * setup.value_bytes if can_tile else 0
        self.is_last = is_last  # it copies the scored positions, after attention

    def of(self, whole: Pass, tile_tokens: int) -> tuple[float, Moment]:
        if self.untiled_part and 0 < tile_tokens < whole.tokens:
            return self._in_tiles(whole, tile_tokens, self.untiled_part)
        kept = whole.tokens * self.mixed if self.is_last else 0.0
        moments = []
        for layer in self.layers:  # by a layer's backward, the later ones have freed what they kept
            kept += whole.kept(layer)
            moments.append(Moment(kept, whole.working(layer)))
        return kept, _highest(moments)

    def _in_tiles(self, whole: Pass, tile_tokens: int, untiled_part: Memory) -> tuple[float, Moment]:
        kept = whole.kept(untiled_part)
        in_mixing = Moment(kept, whole.working(untiled_part))

        tile = Pass(tile_tokens, keys=0)
        in_tile = sum(map(tile.kept, self.layers)) - tile.kept(untiled_part) + max(map(tile.working, self.layers))
        inputs = whole.tokens * (self.stream + self.mixed)  # of the tiles after attention
        if self.is_last:
            kept += inputs
        # The output's gradient, and the inputs', which are found a tile at a time and then joined.
        gradients = whole.tokens * self.stream + inputs
        return kept, _highest([in_mixing, Moment(kept, max(gradients + in_tile, 2 * inputs))])


def _highest(moments: list[Moment]) -> Moment:
    return max(moments, key=lambda moment: moment.total)


class Footprint:
    """The bytes of one rank's tensors, by the size of a pass. Of the data it needs only the longest row's length."""

    def __init__(self, run: Run, longest: int, settings: Settings) -> None:
        """`settings` are the config.json's, which says how the base is stored."""
        config, shape = run.config, run.architecture
        self.trains_all = config.trains_all_weights
        is_fused = config.speed.fused and shape.has_our_layers
        setup = Setup(
            value_bytes=run.dtype.itemsize,
            rank=config.lora.r,
            has_dropout=bool(config.lora.dropout),
            fused=is_fused and not self.trains_all and not (run.has_dora and config.lora.dropout),
            attention=run.attention,
            kernels=run.kernels,
            longest_row=longest,
            expert_rank=_expert_rank(run),
            device=run.device.type,
            fast=config.speed.fused,
            context_parallel=config.context_parallel,
            has_dora=run.has_dora,
        )
        self.by_block = [
            BlockFootprint(block, setup, shape.width, can_tile(run, block), is_last=block is shape.blocks[-1])
            for block in shape.blocks
        ]
        self.blocks = [block.layers for block in self.by_block]
        self.kept_if_checkpointed = shape.width * setup.value_bytes  # a block's input, for each token
        self.kept_in_links = shape.linked_values() * setup.value_bytes
        self.before_blocks = shape.layer_embeddings.memory(setup) if shape.layer_embeddings else Memory(kept=0)
        self.loss = _loss_memory(run, is_fused)
        self.stored = weight_bytes(run, experts_quant(settings, config.quant.type))
        self.weights = self.stored.base + self.stored.trained
        self.fixed = sum(run.reserved.values())
        self._through_blocks = functools.cache(self._each_block)  # a search asks for the same pass under many plans

    def _each_block(self, whole: Pass, tile_tokens: int) -> list[tuple[float, Moment]]:
        return [block.of(whole, tile_tokens) for block in self.by_block]

    def pass_peak(self, tokens: float, keys: float, plan: Plan) -> float:
        return self.weights + self.fixed + self.in_training(Pass(tokens, keys), plan).total

    def in_training(self, whole: Pass, plan: Plan) -> Moment:
        """At its peak. A block's backward comes on top of what the blocks before it have left on the device."""
        block_input = whole.tokens * self.kept_if_checkpointed
        held = whole.kept(self.before_blocks)
        moments = [Moment(held, whole.working(self.before_blocks))]
        held += whole.tokens * self.kept_in_links
        for layer, (kept, own) in enumerate(self._through_blocks(whole, plan.tile_tokens)):
            prefetched = block_input if 0 < layer < plan.offloaded_layers else 0
            moments.append(Moment(held + prefetched + own.kept, own.working))
            if layer >= plan.checkpoint_layers:
                held += kept
            elif layer >= plan.offloaded_layers - 1:  # an input leaves only when the next is offloaded
                held += block_input
        moments += [Moment(held + whole.kept(loss), whole.working(loss)) for loss in self.loss]
        return _highest(moments)

    def in_evaluation(self, whole: Pass, tile_tokens: int) -> Moment:
        """Nothing is kept, and a block's forward takes no more than its backward would."""
        working = [own.total for _, own in self._through_blocks(whole, tile_tokens)]
        working += [whole.kept(layer) + whole.working(layer) for layer in (self.before_blocks, *self.loss)]
        return Moment(0, whole.tokens * self.kept_in_links + max(working))

    def on_host(self, tokens: float, plan: Plan) -> float:
        """The pinned bytes of a rank on a card."""
        block_input = offloading.host_bytes(math.ceil(tokens) * self.kept_if_checkpointed)
        return self.stored.on_host + plan.offloaded_layers * block_input


def can_tile(run: Run, block: Block) -> bool:
    return run.architecture.has_our_layers and block.can_tile()


def _expert_rank(run: Run) -> int:
    flags = run.config.lora
    if flags.expert_r is not None:
        return flags.expert_r
    stacks = (stack for block in run.architecture.blocks for stack in lora.stacks(dict(block.named_modules())).values())
    return max((stack.default_rank(flags.r) for stack in stacks), default=0)


def _loss_memory(run: Run, is_fused: bool) -> list[Memory]:
    """At each of the times when it may be at its largest."""
    shape = run.architecture
    value_bytes = run.dtype.itemsize
    row = shape.width * value_bytes
    wide_row = shape.width * FP32_BYTES
    kept = 2 * row + wide_row  # the last norm's input and output, and the gradient that forward finds
    logit_bytes = value_bytes if "loss" in run.kernels else 2 * value_bytes + FP32_BYTES
    if shape.logit_cap and "loss" not in run.kernels:
        logit_bytes += FP32_BYTES  # the cap's slope
    logits = fused.LOGITS_AT_A_TIME[run.device.type] * logit_bytes
    if not is_fused:  # the logits, their log-softmax and its gradient
        return [Memory(kept=kept, working=2 * wide_row + 3 * FP32_BYTES * shape.vocabulary, working_fixed=logits)]
    tile = TILE_POSITIONS[run.device.type]
    return [
        Memory(kept=kept, working=row, working_fixed=logits),
        Memory(kept=kept, working_fixed=tile * (row + 2 * wide_row), tokens_at_a_time=tile),  # the targets' own logits
    ]


class Estimate(Footprint):
    """One rank's peak in bytes on the run's own data: resident memory on a CPU, allocated memory on a card."""

    def __init__(self, run: Run, in_use: int, lengths: Lengths | None = None) -> None:
        config = run.config
        shape = run.architecture
        self.run = run
        self.in_use = in_use
        self.lengths = lengths or Lengths.of(run)
        self.longest = self.lengths.longest
        self.prefix = self.lengths.prefix
        self.step_tokens = self.lengths.step_tokens
        super().__init__(run, self.longest, run.origin.settings)
        self.held_out: Footprint = self
        if self.lengths.longest_held_out > self.longest:
            self.held_out = Footprint(run, self.lengths.longest_held_out, run.origin.settings)
        self.runtime = in_use + (0.3 if run.device.type == "cuda" else 0.2) * GB  # what is yet to be imported

        self.fixed = sum((run.reserved | run.task.reserved_bytes(run, self.longest)).values())
        trains_head = config.lora.full_modules or run.origin.tokenizer.trained_ids or run.origin.adapter_changes_tables
        if self.trains_all or trains_head:  # the head's gradient, and the logits of 256 tokens at a time
            self.fixed += shape.vocabulary * (12 * 256 + 8 * shape.width)

    def up_to(self, max_length: int) -> Estimate:
        """The same run under another --data.max-length."""
        return Estimate(self.run, self.in_use, self.lengths.up_to(max_length))

    def peak(self, micro_tokens: int, checkpointed: int, tile_tokens: int = 0, offloaded: int = 0) -> float:
        plan = Plan(micro_tokens, checkpointed, tile_tokens, offloaded)
        return float(self.runtime + self.weights + self.fixed + self.activations(plan).total)

    def fits(self, plan: Plan, limits: Limits) -> bool:
        return self.host_peak(plan) <= limits.host and self.peak(*plan) <= limits.device

    def activations(self, plan: Plan) -> Moment:
        room = plan.micro_tokens * self.run.config.context_parallel
        moments = [self.in_training(one, plan) for one in self._shares(self.lengths.training_passes(room))]
        for one in self._shares(self.lengths.held_out_passes(room)):
            moments.append(self.held_out.in_evaluation(one, plan.tile_tokens))
        peak = _highest(moments)
        return Moment(peak.kept, peak.working + self._holes(plan) * peak.total)

    def _holes(self, plan: Plan) -> float:
        """Between the activations on a CPU, as a share of them."""
        if self.run.device.type != "cpu" or self.most_tokens(plan.micro_tokens) <= LONG_PASS:
            return 0
        if not self.run.owns_process:  # glibc keeps its settings
            return HOLES
        return HOLES_WITHIN_A_BLOCK if plan.checkpoint_layers or plan.tile_tokens else 0

    def most_tokens(self, micro_tokens: int) -> float:
        """On one rank, in a training pass."""
        room = micro_tokens * self.run.config.context_parallel
        return max(one.tokens for one in self._shares(self.lengths.training_passes(room)))

    def host_peak(self, plan: Plan) -> float:
        return self.on_host(self.most_tokens(plan.micro_tokens), plan)

    def _shares(self, passes: list[tuple[float, float]]) -> list[Pass]:
        ranks = self.run.config.context_parallel
        return [Pass(tokens / ranks, keys / ranks) for tokens, keys in passes]
