"""Chooses --micro-tokens and --checkpoint-layers from the model's shape and the free memory."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from loratrain import InputError, limits
from loratrain.plugins import Plugin, Run

GB = 1e9
HEADROOM = 0.9  # of the free memory: the estimate may be off, and allocators fragment


@dataclass
class Memory(Plugin):
    """Plans the run's memory before any weight is loaded."""

    limit_gb: float | None = limits(None, 1e-3)
    """What each rank may use, in GB. Default: its share of what is free, on the card if there is one."""

    all_ranks = True

    def on_plan(self, run: Run) -> None:
        import torch
        import torch.distributed as dist

        local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        if run.device.type == "cuda":
            in_use, free = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
        else:
            keep_freed_memory()
            in_use, free = resident_bytes(), free_host_bytes() // local_ranks
        worst = torch.tensor([in_use, -free])  # the tightest rank decides for all
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        in_use, free = int(worst[0]), -int(worst[1])
        limit = self.limit_gb * GB if self.limit_gb else in_use + HEADROOM * free

        need = Estimate(run, in_use)
        plans = candidates(run, need.prefix)
        fitting = [plan for plan in plans if need.peak(*plan) <= limit]
        # Other passes would mean other dropout masks, so a resume keeps its plan while that fits.
        layout = f"{run.world_size} x {run.device.type}, {run.dtype}, base in {run.base_shards}"
        earlier = run.state.get("memory", {})
        if earlier.get("layout") == layout and is_allowed(run, *earlier["plan"]):
            fitting = [tuple(earlier["plan"])] if need.peak(*earlier["plan"]) <= limit else fitting
        if not fitting:
            raise InputError(
                f"The run needs about {need.peak(*plans[-1]) / GB:.2f} GB on each rank, of which the model takes "
                f"{need.weights / GB:.2f}, and has {limit / GB:.2f} GB. What would help: {', '.join(remedies(run))}. "
                "To try anyway, add --without memory."
            )
        run.micro_tokens, run.checkpoint_layers = fitting[0]
        run.state["memory"] = {"layout": layout, "plan": fitting[0]}
        run.result["chosen"]["estimated_peak_bytes"] = round(need.peak(*fitting[0]))
        run.log(
            f"Plan: up to {run.micro_tokens:,} tokens a pass, {run.checkpoint_layers} of {run.architecture.layers} "
            f"layers checkpointed, about {need.peak(*fitting[0]) / GB:.2f} GB of {limit / GB:.2f} on each rank."
        )

    def on_stop(self, run: Run, status: str) -> None:
        # The last save and the export allocate in other threads, which can't reuse what training has freed.
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            malloc_trim(0)


def is_allowed(run: Run, micro_tokens: int, checkpoint_layers: int) -> bool:
    """Whether a plan keeps what the user has set."""
    keeps_size = run.config.micro_tokens in ("auto", micro_tokens)
    return keeps_size and (run.config.checkpoint_layers == "auto" or checkpoint_layers == run.checkpoint_layers)


def candidates(run: Run, prefix: int) -> list[tuple[int, int]]:
    """Pairs of pass size and checkpointed layers, fastest first. What the user has set stays."""
    config = run.config
    if run.device.type == "cuda":  # narrow models need more tokens to keep a card busy between launches
        full_speed, smallest = min(16384, max(4096, 2**24 // run.architecture.width // 1024 * 1024)), 1024
    elif run.base_shards > 1:  # a sharded base is gathered in every pass, so those runs want longer ones
        full_speed, smallest = 2048, 256
    elif run.architecture.width < 512:
        full_speed, smallest = 1024, 256
    else:  # the slower the products, the fewer tokens it takes to hide what a pass costs besides
        full_speed, smallest = 512 if run.dtype.itemsize == 4 else 768, 256
    full_speed = max(full_speed, 4 * prefix)  # every pass computes a shared prefix again
    sizes = [size for halvings in range(16) if (size := full_speed >> halvings) >= smallest]
    sizes = sizes if config.micro_tokens == "auto" else [run.micro_tokens]
    layers = range(run.architecture.layers + 1) if config.checkpoint_layers == "auto" else [run.checkpoint_layers]
    # A shorter pass costs less than recomputing does.
    return [(size, layers[0]) for size in sizes] + [(sizes[-1], count) for count in layers[1:]]


class Footprint:
    """The bytes of one rank's tensors, by the size of a pass. Of the data it needs only the longest row's length."""

    def __init__(self, run: Run, longest: int) -> None:
        config, shape = run.config, run.architecture
        self.layers, self.value = shape.layers, run.dtype.itemsize
        self.thawed = not config.lora.r and not config.model.adapter
        self.unfused = not config.speed.fused or shape.family == "transformers"
        self.weights = self._weights(run)
        self.kept = self._kept(run)
        self.kept_if_checkpointed = shape.width * self.value

        # Three parts of a pass take room for a moment, each at another time: an MLP, attention, and the loss.
        arrays = 4 if shape.mlp in run.kernels else 5  # the output, three gradients, and in torch the activation
        self.working = (arrays * shape.mlp_width + 3 * shape.width) * self.value
        self.converted = shape.mlp_width * shape.width * self.value  # a dequantised or widened weight
        query, key = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self.attention_working = (
            4 * query + (3 * query + 2 * shape.width) * self.value
        )  # q's gradient is summed in fp32
        self.copied_key = (4 * key + 2 * query) * self.value  # k, v and their gradients, and those for each head
        if run.attention in ("sdpa", "eager"):
            self.copied_key += 2 * query * self.value
        has_windows = any(0 < window < longest for window in shape.windows)
        self.shares_keys = run.attention == "tiled" or (run.attention == "flash" and not has_windows)
        self.kept_key = 2 * query * self.value if run.attention in ("sdpa", "eager") else 0
        # The hidden state, and three rows in fp32. Unfused, also the logits, their log-softmax and its gradient.
        self.loss_working = 14 * shape.width + (12 * shape.vocabulary if self.unfused else 0)
        self.logits = fused_logits_bytes(run)
        self.fixed = sum(run.reserved.values())

    def _weights(self, run: Run) -> float:
        config, shape = run.config, run.architecture
        stored = 4 if self.thawed else (run.base_dtype or run.dtype).itemsize
        per_weight = {"none": stored, "int8": 1}.get(config.quant.type, 0.5)
        block = shape.block_weights() * per_weight
        positions = shape.max_positions if shape.family == "gpt2" else 0
        tables = shape.width * (shape.vocabulary * (1 if shape.tied else 2) + positions) * stored
        scales = 0.0
        if config.quant.type in ("nf4", "fp4"):
            scales = shape.layers * shape.block_weights() / (64 if config.quant.double else 16)
        base = tables + shape.layers * block

        # A trained value has a gradient and two moments. An adapter's is not part of the base, and has a cast copy.
        moments = 2 if config.optim.type == "adamw8bit" else 8
        adapters = run.adapter_weights * (4 + moments + (0 if self.thawed else 4))
        casts = 0 if self.thawed else 2 * run.adapter_weights
        offloaded = config.backend == "fsdp" and config.fsdp.cpu_offload and run.device.type == "cuda"
        if run.base_shards == 1 and not offloaded:
            return base + scales + adapters + casts
        gathered = shape.layers if config.backend == "fsdp" and config.fsdp.strategy == "grad_op" else 2
        own = 0 if offloaded else (base + adapters) / run.base_shards
        return own + scales + casts + 2 * tables + gathered * block

    def _kept(self, run: Run) -> int:
        """What backward keeps of one token in one layer: see fused.project."""
        shape, flags, linears = run.architecture, run.config.lora, run.architecture.linears()
        qkv, attended = sum(linears["qkv"][1]), linears["attention_out"][0]
        inputs = sum(size * len(outputs) for size, outputs in linears.values())
        values = 2 * shape.width + qkv + attended + sum(linears["up"][1]) + 7 * flags.r
        if run.attention in ("sdpa", "eager"):  # its output by document, and joined
            values += attended
        if self.thawed or self.unfused:  # autograd keeps each layer's input
            values += inputs
        normed = 2 * shape.width if shape.output_norms else 0
        if shape.qk_norm:
            normed += (shape.heads + shape.kv_heads) * shape.head_size
        per_normed = self.value if "rms_norm" in run.kernels else self.value + 4
        return values * self.value + normed * per_normed + 4 * shape.heads + (inputs if flags.dropout else 0)

    def pass_peak(self, tokens: float, keys: float, checkpointed: int) -> float:
        """`keys` counts a shared context once for each document that sees it."""
        kept, copied = tokens * self.kept, keys
        if keys <= 2 * tokens:
            kept += keys * self.kept_key
        elif self.shares_keys:
            copied = 2 * tokens  # a pair's prompt is still copied
        checkpointed = min(checkpointed, self.layers)
        kept = kept * max(1, self.layers - checkpointed) + tokens * self.kept_if_checkpointed * checkpointed
        working = max(
            tokens * self.working + self.converted,
            tokens * self.attention_working + copied * self.copied_key,
            tokens * self.loss_working + self.logits,
        )
        return self.weights + self.fixed + kept + working


def fused_logits_bytes(run: Run) -> int:
    from loratrain import fused

    value = run.dtype.itemsize
    return fused.LOGITS_AT_A_TIME[run.device.type] * (value if "loss" in run.kernels else 2 * value + 4)


class Estimate(Footprint):
    """One rank's peak in bytes on the run's own data: resident memory on a CPU, allocated memory on a card."""

    def __init__(self, run: Run, in_use: int) -> None:
        from loratrain import data

        config, shape, rows = run.config, run.architecture, run.dataset.train
        copies, added = config.objective.growth
        lengths = rows.lengths() + added
        self.longest = run.dataset.encoder.max_length if run.dataset.stream else int(lengths.max())
        super().__init__(run, self.longest)
        self.runtime = in_use + (0.3 if run.device.type == "cuda" else 0.2) * GB  # what is yet to be imported
        trains_head = config.lora.full_modules or run.origin.tokenizer.trained_ids or run.origin.adapter_changes_tables
        if self.thawed or trains_head:  # the head's gradient, by lots
            self.fixed += shape.vocabulary * (12 * 256 + 8 * shape.width)

        sample = [rows[number] for number in range(0, len(rows), max(1, len(rows) // 64))]
        self.prefix = data.shared_prefix(data.sequences_of(sample)) if config.shares_prefix else 0
        documents = data.pack(sample, config.shares_prefix).documents
        beyond_prefix = len(sample) * added - self.prefix
        self.keys_per_token = (sum(documents.key_lengths) + beyond_prefix) / (sum(documents.lengths) + beyond_prefix)
        rows_each = -(-min(config.batch_size, len(rows)) * copies // run.world_size)
        self.step_tokens = self.prefix + rows_each * (lengths.mean() - self.prefix) + 2 * lengths.std() * rows_each**0.5

    def peak(self, micro_tokens: int, checkpointed: int) -> float:
        tokens = max(self.longest, min(micro_tokens, self.step_tokens))
        keys = self.prefix + self.keys_per_token * (tokens - self.prefix)
        return float(self.runtime + self.pass_peak(tokens, keys, checkpointed))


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


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system, and faults the next in page by page."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**31 - 1)


def resident_bytes() -> int:
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def free_host_bytes(root: Path = Path("/")) -> int:
    """What the system can give, or less where a container's or a batch job's control group sets a limit."""
    if not (root / "proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = [1024 * _table(root / "proc/meminfo")["MemAvailable:"]]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):  # version 2, version 1
            continue
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / str(level).lstrip("/")
            limit = folder / ("memory.limit_in_bytes" if controllers else "memory.max")
            if limit.exists() and limit.read_text().strip().isdigit():
                used = _table(folder / "memory.stat")  # cached files don't count: they give way
                free.append(int(limit.read_text()) - used.get("anon", used.get("total_rss", 0)))
    return min(free)


def _table(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
