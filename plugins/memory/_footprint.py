"""How much memory a run takes on one rank. The layers say what they keep; this adds it up."""

import math

from loratrain import data, fused
from loratrain.layers import Memory, Setup
from loratrain.layers.sublayer import FP32_BYTES
from loratrain.plugins import Run

GB = 1e9


class Footprint:
    """The bytes of one rank's tensors, by the size of a pass. Of the data it needs only the longest row's length."""

    def __init__(self, run: Run, longest: int) -> None:
        config, shape = run.config, run.architecture
        self.trains_all = not config.lora.r and not config.model.adapter
        is_fused = config.speed.fused and shape.has_our_layers
        setup = Setup(
            value_bytes=run.dtype.itemsize,
            rank=config.lora.r,
            has_dropout=bool(config.lora.dropout),
            fused=is_fused and not self.trains_all,
            attention=run.attention,
            kernels=run.kernels,
            longest_row=longest,
        )
        self.blocks = [(block.attention.memory(setup), block.mlp.memory(setup)) for block in shape.blocks]
        self.kept_if_checkpointed = shape.width * setup.value_bytes  # a block's input, for each token
        self.loss = _loss_memory(run, is_fused)
        self.weights = self._weights(run)
        self.fixed = sum(run.reserved.values())

    def _weights(self, run: Run) -> float:
        config, shape = run.config, run.architecture
        dense_bytes = FP32_BYTES if self.trains_all else (run.base_dtype or run.dtype).itemsize
        linear_bytes = {"none": dense_bytes, "int8": 1, "nf4": 0.5, "fp4": 0.5}[config.quant.type]
        table_rows = shape.vocabulary if shape.tied else 2 * shape.vocabulary
        if shape.learned_positions:
            table_rows += shape.max_positions
        tables = table_rows * shape.width * dense_bytes
        base = tables + sum(shape.weights_by_block) * linear_bytes
        scales = 0.0  # one for each 64 weights, in a byte or in fp32
        if config.quant.type in ("nf4", "fp4"):
            scales = sum(shape.weights_by_block) / 64 * (1 if config.quant.double else FP32_BYTES)

        moment_bytes = 1 if config.optim.type == "adamw8bit" else FP32_BYTES
        trained = run.adapter_weights * (FP32_BYTES + 2 * moment_bytes)  # the gradient and two moments
        casts = 0
        if not self.trains_all:  # an adapter is no part of the base, and has a copy in half precision
            trained += run.adapter_weights * FP32_BYTES
            casts = 2 * run.adapter_weights

        is_fsdp = config.backend == "fsdp"
        is_offloaded = is_fsdp and config.fsdp.cpu_offload and run.device.type == "cuda"
        if run.base_shards == 1 and not is_offloaded:
            return base + scales + trained + casts
        own_shards = 0 if is_offloaded else (base + trained) / run.base_shards
        blocks_gathered = shape.layers if is_fsdp and config.fsdp.strategy == "grad_op" else 2
        return own_shards + scales + casts + 2 * tables + blocks_gathered * shape.largest_block_weights() * linear_bytes

    def pass_peak(self, tokens: float, keys: float, checkpointed: int) -> float:
        """`keys` counts a shared context once for each document that sees it."""
        is_mostly_context = keys > 2 * tokens  # as in Documents.mostly_context: then no layer keeps its copies

        def kept(layer: Memory) -> float:
            return tokens * layer.kept + (0 if is_mostly_context else keys * layer.kept_per_key)

        def working(layer: Memory) -> float:
            copied_keys = 2 * tokens if is_mostly_context and layer.shares_keys else keys  # a pair's prompt still is
            return tokens * layer.working + layer.working_fixed + copied_keys * layer.working_per_key

        by_block = [kept(attention) + kept(mlp) for attention, mlp in self.blocks]
        one_recomputed = max(by_block, default=0)
        activations = max(sum(by_block[checkpointed:]), one_recomputed)
        activations += tokens * self.kept_if_checkpointed * min(checkpointed, len(self.blocks))
        # Each layer's working memory is taken at another time.
        layers = [self.loss, *(layer for block in self.blocks for layer in block)]
        return self.weights + self.fixed + activations + max(map(working, layers))


def _loss_memory(run: Run, is_fused: bool) -> Memory:
    shape = run.architecture
    value_bytes = run.dtype.itemsize
    working = (2 + 3 * FP32_BYTES) * shape.width  # the hidden state, and three rows in fp32
    if not is_fused:
        working += 3 * FP32_BYTES * shape.vocabulary  # the logits, their log-softmax and its gradient
    logit_bytes = value_bytes if "loss" in run.kernels else 2 * value_bytes + FP32_BYTES
    return Memory(kept=0, working=working, working_fixed=fused.LOGITS_AT_A_TIME[run.device.type] * logit_bytes)


class Estimate(Footprint):
    """One rank's peak in bytes on the run's own data: resident memory on a CPU, allocated memory on a card."""

    def __init__(self, run: Run, in_use: int) -> None:
        config = run.config
        shape = run.architecture
        rows = run.dataset.train
        copies, added_tokens = run.task.growth
        lengths = rows.lengths() + added_tokens
        self.longest = run.dataset.encoder.max_length if run.dataset.stream else int(lengths.max())
        super().__init__(run, self.longest)
        self.runtime = in_use + (0.3 if run.device.type == "cuda" else 0.2) * GB  # what is yet to be imported
        trains_head = config.lora.full_modules or run.origin.tokenizer.trained_ids or run.origin.adapter_changes_tables
        if self.trains_all or trains_head:  # the head's gradient, and the logits of 256 tokens at a time
            self.fixed += shape.vocabulary * (12 * 256 + 8 * shape.width)

        sample = [rows[number] for number in range(0, len(rows), max(1, len(rows) // 64))]
        self.prefix = data.shared_prefix(data.sequences_of(sample)) if config.shares_prefix else 0
        documents = data.pack(sample, config.shares_prefix).documents
        beyond_prefix = len(sample) * added_tokens - self.prefix
        self.keys_per_token = (sum(documents.key_lengths) + beyond_prefix) / (sum(documents.lengths) + beyond_prefix)

        # A rank's tokens in a long step: two standard deviations above the mean.
        rows_per_rank = math.ceil(min(config.batch_size, len(rows)) * copies / run.world_size)
        mean_tokens = self.prefix + rows_per_rank * (lengths.mean() - self.prefix)
        self.step_tokens = mean_tokens + 2 * lengths.std() * rows_per_rank**0.5

    def peak(self, micro_tokens: int, checkpointed: int) -> float:
        tokens = max(self.longest, min(micro_tokens, self.step_tokens))
        keys = self.prefix + self.keys_per_token * (tokens - self.prefix)
        return float(self.runtime + self.pass_peak(tokens, keys, checkpointed))
