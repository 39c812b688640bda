"""`loratrain bench trace`: what a training pass would cost on a card, from a config.json alone."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import tyro

from loratrain import InputError, data, families, lora, optim, pretrained, tuning, user_path
from loratrain.arguments import parse
from loratrain.config import EXAMPLE_DATA, Config, Lora, Quant
from loratrain.config_keys import flag
from loratrain.fused import mxfp4
from loratrain.fused.projection import adapters_cast_once
from loratrain.fused.quantised import quantise
from loratrain.launch.bench.tracer import ATTENTION, BASE, Cost, Tracer
from loratrain.launch.plan import answer, timing, weightless
from loratrain.launch.plan.settings import PlanConfig
from loratrain.model import Architecture, Decoder
from loratrain.plugins import Run
from loratrain.plugins.memory._footprint import Footprint
from loratrain.plugins.memory._plan import Plan
from loratrain.prepare.encoding import read_json
from loratrain.prepare.examples import Example
from loratrain.prepare.hub import Repository
from loratrain.prepare.model_config import Settings, stored_format

META = torch.device("meta")
DEFAULT_SHAPE = str(EXAMPLE_DATA.with_name("llama-3.1-8b-shape.json"))
CHOSEN_FOR_LONGEST_ROW = ("rows", "tokens", "prefix", "checkpoint_layers", "tile_tokens", "offloaded_layers")
MOST_TILES = 1024  # in a pass: each takes about a tenth of a second a layer to trace
MOST_TOKENS = 2**24  # the batch's token numbers are real


@dataclass
class Trace:
    """Trace a pass on tensors that have shapes and no values: launches, bytes moved, estimated time, peak memory.

    It needs no weights, no GPU and no Triton.
    """

    model: str | None = None
    """A config.json, a folder that has one, or a Hub id. Default: the shape of Llama-3.1-8B."""
    rows: int = 4
    """Rows in the pass."""
    tokens: int = 1024
    """Tokens of each row's own. All are trained."""
    prefix: int = 0
    """Tokens that open all rows, before their own."""
    rank: int = 16
    """Of the adapters, on all of a block's linear layers."""
    dropout: float = 0.0
    """Of the adapters."""
    dora: bool = field(default=False, kw_only=True)
    """The adapters have DoRA's magnitudes."""
    quant: Literal["none", "nf4", "fp4", "int8"] = "none"
    """How the base is stored."""
    precision: Literal["bf16", "fp16"] = "bf16"
    """Of the base and the activations."""
    kernels: Literal["triton", "torch"] = "triton"
    """Our Triton kernels, or the torch operations that they replace."""
    checkpoint_layers: int | Literal["all"] = 0
    """How many layers are recomputed in backward."""
    terabytes_per_s: float = 2.8
    """The card's memory bandwidth. The default is what an H100 reaches."""
    teraflops: float = 700.0
    """Its rate for large products, likewise."""
    json: bool = False
    """Print the figures as one JSON object."""
    expert_r: int | None = None
    """The rank of the experts' adapters. Default: that of --lora.expert-r."""
    tile_tokens: int = 0
    """All but attention works on this many tokens at a time; 0 for all at once."""
    offloaded_layers: int | Literal["all"] = 0
    """How many of the checkpointed layers keep their input in host memory."""
    longest_row_gb: float | None = None
    """Trace the longest row that `loratrain plan` finds for a card of so many GB (10^9 bytes), with its settings."""
    attention: Literal["flash", "sdpa"] = "flash"
    """sdpa is what a card before Ampere has, such as a T4."""


def read_config(model: str | None) -> tuple[Settings, str]:
    """Its content, and a name for messages."""
    name = model or DEFAULT_SHAPE
    file = user_path(name)
    if not file.is_file():
        file = Repository(name, "--model").require("config.json")
    settings = read_json(file)
    if settings.get("model_type") not in families.FAMILIES:
        raise InputError(f"{name} is of no family that can be traced. Those are: {', '.join(families.FAMILIES)}.")
    return settings, name


def architecture(model: str | None) -> Architecture:
    return pretrained.read_architecture(*read_config(model))


def weightless_model(run: Run, settings: Settings | None = None) -> Decoder:
    """As it would be on the card, with its adapters."""
    config = run.config
    model = pretrained.skeleton(run.architecture)
    modules = pretrained.weighted_modules(model)
    with META:
        lora.inject(modules, pretrained.fresh_adapter(config, modules, []), seed=0)

    @functools.cache
    def quantised(size: torch.Size) -> tuple[torch.Tensor, list[torch.Tensor]]:
        return quantise(torch.empty(size, device=META), config.quant.type, config.quant.double, META)

    for layer in lora.linears(modules).values():
        if layer.can_quantise and config.quant.type != "none":
            layer.quant = config.quant.type
            layer.take_codes(*quantised(layer.weight.shape))
    for stack in lora.stacks(modules).values():
        stack.quant = config.quant.type
        if stored_format(settings or {}) == "mxfp4":
            codes = torch.empty(stack.weight.numel() // 2, dtype=torch.uint8, device=META)
            stack.take_mxfp4(codes, codes.new_empty(stack.weight.numel() // mxfp4.BLOCK))
    pretrained.materialise(model.modules(), run.dtype, META, META)
    return model.train()


def batch_of(bench: Trace, shares_prefix: bool) -> data.Batch:
    rows = []
    for number in range(bench.rows):  # with one more token, which is only a target
        tokens = np.concatenate([np.zeros(bench.prefix, np.int32), np.full(bench.tokens + 1, 1 + number, np.int32)])
        rows.append(Example(tokens, np.arange(len(tokens)) > bench.prefix))
    return data.pack(rows, shares_prefix)


def attention_flops(shape: Architecture, documents: data.Documents, checkpointed: int) -> float:
    sizes = zip(documents.lengths, documents.key_lengths, strict=True)
    seen = np.concatenate([np.arange(keys - length, keys) + 1 for length, keys in sizes])
    total = 0.0
    for layer, mixer in enumerate(shape.mixers):
        total += (
            timing.attention_flops_per_key(mixer, layer < checkpointed) * np.minimum(seen, mixer.window or seen).sum()
        )
    return total


def run_of(bench: Trace) -> tuple[Run, Settings]:
    """A run on a card that need not be there, and its model's config.json."""
    adapters = Lora(r=bench.rank, dropout=bench.dropout, expert_r=bench.expert_r, dora=bench.dora)
    config = Config(lora=adapters, quant=Quant(type=bench.quant))
    run = Run(config, Path(), 0, 1, torch.device("cuda"), pretrained.DTYPES[bench.precision], dist.HashStore())
    settings, name = read_config(bench.model)
    run.architecture = pretrained.read_architecture(settings, name)
    return run, settings


def trace(bench: Trace) -> dict[str, Any]:
    run, settings = run_of(bench)
    config, shape = run.config, run.architecture
    checkpointed = shape.layers if bench.checkpoint_layers == "all" else min(shape.layers, bench.checkpoint_layers)
    model = weightless_model(run, settings)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    run.attention = bench.attention
    run.has_dora = bench.dora
    run.adapter_weights = sum(weight.numel() for weight in trained)
    run.kernels = frozenset(tuning.useful_kernels(model) if bench.kernels == "triton" else ())
    model.configure(dtype=run.dtype, fast=True, attention=run.attention, checkpoint_layers=checkpointed)
    offloaded = checkpointed if bench.offloaded_layers == "all" else min(checkpointed, bench.offloaded_layers)
    model.configure_long_rows(tile_tokens=bench.tile_tokens, offloaded_layers=offloaded)
    tuning.use_kernels(model, run.kernels)
    batch = batch_of(bench, config.shares_prefix and shape.can_share_prefix(bench.prefix + bench.tokens)).to(META)

    tracer = Tracer(bench.terabytes_per_s * 1e12, bench.teraflops * 1e12)
    moments = [torch.empty_like(weight) for weight in trained for _ in optim.MOMENTS]
    tracer.hold([weight for weight in model.parameters() if not weight.requires_grad], base=True)
    tracer.hold([*trained, *moments, *model.buffers()])
    if bench.longest_row_gb:  # a pass takes minutes to trace, so one with the gradients in place stands for both
        for weight in trained:
            weight.grad = torch.empty_like(weight)
            tracer.hold([weight.grad])
    passes = []
    with adapters_cast_once():
        # The first of a step casts the adapters, and a later one adds to their gradients.
        for _ in range(1 if bench.longest_row_gb else 2):
            with tracer.recording() as costs:
                model(batch).sum().backward()
            costs[ATTENTION].ms = 1e3 * attention_flops(shape, batch.documents, checkpointed) / tracer.flops_per_s
            passes.append(costs)

    first, later = totals(passes[0]), totals(passes[-1])
    tokens = len(batch.tokens)
    keys = sum(batch.documents.key_lengths)
    plan = Plan(tokens, checkpointed, bench.tile_tokens, offloaded)
    footprint = Footprint(run, bench.prefix + bench.tokens, settings)
    planned = footprint.pass_peak(tokens, keys, plan)
    figures = {"tokens": tokens, "first_pass": first, "peak_bytes": tracer.peak, "planned_bytes": round(planned)}
    return later | figures | {"host_bytes": round(footprint.on_host(tokens, plan))}


def trace_longest_row(bench: Trace) -> dict[str, Any]:
    assert bench.longest_row_gb
    read_config(bench.model)  # which refuses in this command's words
    flags = {
        "model.name": bench.model or DEFAULT_SHAPE,
        "card_gb": bench.longest_row_gb,
        "lora.r": bench.rank,
        "lora.dropout": bench.dropout,
        "lora.expert_r": bench.expert_r,
        "quant.type": bench.quant,
        "precision": bench.precision,
        "speed.kernels": bench.kernels,
        "speed.attention": bench.attention,
    }
    config = parse([f"{key}={value}" for key, value in flags.items()], base=PlanConfig)
    run = weightless.set_up(config)
    with run.cleanup:
        row = answer.answer(run, config)["longest_row"]
    if row is None:
        raise InputError(f"No row fits in {bench.longest_row_gb:g} GB. Raise --longest-row-gb, or add --quant nf4.")
    settings = {key: row["chosen"][key] for key in ("checkpoint_layers", "tile_tokens", "offloaded_layers")}
    figures = trace(dataclasses.replace(bench, rows=1, tokens=row["tokens"], **settings))
    return figures | {"card_bytes": round(bench.longest_row_gb * 1e9), "chosen": settings}


def totals(costs: dict[str, Cost]) -> dict[str, Any]:
    ranked = sorted(costs.items(), key=lambda item: -item[1].ms)
    return {
        "launches": sum(cost.launches for cost in costs.values()),
        "bytes": sum(cost.bytes for cost in costs.values()),
        "ms": sum(cost.ms for cost in costs.values()),
        "outside_ms": sum(cost.ms for kind, cost in costs.items() if kind not in (BASE, ATTENTION)),
        "work": {kind: dataclasses.asdict(cost) for kind, cost in ranked},
    }


def table(figures: dict[str, Any]) -> str:
    lines = [f"Traced, not measured: a pass of {figures['tokens']:,} tokens.", ""]
    lines.append(f"{'':24}{'launches':>10}{'GB moved':>10}{'est. ms':>10}")
    for name, cost in (figures["work"] | {"all": figures, "all, first of a step": figures["first_pass"]}).items():
        lines.append(f"{name:24}{cost['launches']:10,}{cost['bytes'] / 1e9:10.1f}{cost['ms']:10.1f}")
    peak = figures["peak_bytes"]
    planned = figures["planned_bytes"]
    lines += ["", f"Outside base products and attention: {figures['outside_ms']:.1f} ms."]
    lines.append(f"Peak memory: {peak / 1e9:.2f} GB. Planned: {planned / 1e9:.2f} GB ({planned / peak - 1:+.1%}).")
    if figures["host_bytes"]:
        lines.append(f"Offloaded to the host: {figures['host_bytes'] / 1e9:.1f} GB.")
    if "card_bytes" in figures:
        settings = " ".join(f"{flag(key)} {value}" for key, value in figures["chosen"].items())
        lines.append(f"That is the longest row that the plan takes for {figures['card_bytes'] / 1e9:g} GB: {settings}.")
    return "\n".join(lines)


def _check_long_rows(bench: Trace) -> None:
    if min(bench.tile_tokens, 0 if bench.offloaded_layers == "all" else bench.offloaded_layers) < 0:
        raise InputError("--tile-tokens and --offloaded-layers must be at least 0.")
    if bench.tile_tokens and bench.rows * (bench.prefix + bench.tokens) > MOST_TILES * bench.tile_tokens:
        raise InputError(f"A traced pass takes at most {MOST_TILES:,} tiles. Raise --tile-tokens.")
    if bench.longest_row_gb is not None:
        if not 1 <= bench.longest_row_gb < 1e4:
            raise InputError("--longest-row-gb must be at least 1 and below 10000.")
        if given := [key for key in CHOSEN_FOR_LONGEST_ROW if getattr(bench, key) != getattr(Trace, key)]:
            raise InputError(f"--longest-row-gb chooses {flag(given[0])} itself. Leave one of them out.")
    least_offloaded = 1 if bench.offloaded_layers == "all" else bench.offloaded_layers
    if bench.checkpoint_layers != "all" and bench.checkpoint_layers < least_offloaded:
        raise InputError(
            "Only checkpointed layers are offloaded. Raise --checkpoint-layers, or lower --offloaded-layers."
        )


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Trace, args=argv, prog=prog)
    if min(bench.rows, bench.tokens, bench.rank) < 1:
        raise InputError("--rows, --tokens and --rank must be at least 1.")
    if min(bench.prefix, bench.expert_r or 0, 0 if bench.checkpoint_layers == "all" else bench.checkpoint_layers) < 0:
        raise InputError("--prefix, --expert-r and --checkpoint-layers must be at least 0.")
    if not (bench.terabytes_per_s > 0 and bench.teraflops > 0 and 0 <= bench.dropout < 1):
        raise InputError("--terabytes-per-s and --teraflops must be above 0, and --dropout at least 0 and below 1.")
    if bench.rows * (bench.prefix + bench.tokens) > MOST_TOKENS:
        raise InputError(f"A traced pass takes at most {MOST_TOKENS:,} tokens. Lower --rows or --tokens.")
    _check_long_rows(bench)
    figures = trace_longest_row(bench) if bench.longest_row_gb else trace(bench)
    print(json.dumps(figures) if bench.json else table(figures))
