"""Chooses how this machine computes a run: its precision, how the base is stored, and which kernels it trusts."""

import contextlib
import importlib.metadata
import inspect
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from loratrain import InputError, printable
from loratrain.backends.ranks import true_on_all_ranks
from loratrain.config import Config
from loratrain.fused import checks
from loratrain.fused.launching import UsesKernels
from loratrain.lora import Linear
from loratrain.model import Architecture, Decoder, choose_attention
from loratrain.plugins import Plugin, Run
from loratrain.prepare import storage

PACKAGE = Path(__file__).resolve().parent
DEVICES_FOR_TRITON = ("cuda",)  # elsewhere it has only its interpreter, which is for tests


def has_only_built_ins(config: Config) -> bool:
    """Whether the task and all plugins are ours. Other code may count on fp32 weights, or write to them unseen."""
    additions = [config.objective, *config.sections(Plugin).values()]
    return all(Path(inspect.getfile(type(addition))).resolve().is_relative_to(PACKAGE) for addition in additions)


# --- Precision -------------------------------------------------------------------------------------


def base_dtype(run: Run, model: nn.Module) -> torch.dtype:
    """What the frozen weights are kept in. On a CPU, those of a half-precision file stay so under fp32, and each is
    widened for its product: the same numbers in half the memory."""
    config = run.config
    if run.device.type != "cpu" or run.dtype != torch.float32 or not config.speed.fused:
        return run.dtype
    if config.objective.growth[1]:  # a task that samples would widen them all for every token
        return run.dtype
    if not has_only_built_ins(config) or not isinstance(model, Decoder) or not model.is_built_in():
        return run.dtype
    stored = {weight.dtype for weight in model.parameters() if weight.is_floating_point() and not weight.requires_grad}
    return stored.pop() if stored in ({torch.bfloat16}, {torch.float16}) else run.dtype


# --- Kernels ---------------------------------------------------------------------------------------


def useful_kernels(model: Any) -> list[str]:
    """The Triton kernels that this model has a use for."""
    names = {name for module in model.modules() if isinstance(module, UsesKernels) for name in module.kernels_wanted()}
    return [name for name in checks.CHECKS if name in names]


def use_kernels(model: nn.Module, names: frozenset[str]) -> None:
    for module in model.modules():
        if isinstance(module, UsesKernels):
            module.use_kernels(names)


def choose_kernels(run: Run, model: Any) -> frozenset[str]:
    """The Triton kernels to use. Each has agreed with its reference on every rank's device."""
    wanted, on_card = run.config.speed.kernels, run.device.type in DEVICES_FOR_TRITON
    if wanted == "torch" or not run.config.speed.fused or (wanted == "auto" and not on_card):
        return frozenset()
    if not on_card and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("--speed.kernels triton needs a CUDA device, or TRITON_INTERPRET=1 on a CPU. Use auto.")
    names = useful_kernels(model)
    failures = failed_checks(run, model, names)
    for name, reason in failures.items():
        if wanted == "triton":
            raise InputError(f"The {name} kernel failed its check: {reason}. Use --speed.kernels auto or torch.")
        _notice(run, f"the {name} kernel failed its check: {reason}. Its torch path takes its place.")
    return frozenset(names) - failures.keys()


def proven_attention(run: Run, model: Any) -> str:
    """Flash attention, too, has to agree with the plain formula on this card."""
    kind = choose_attention(run)
    if not isinstance(model, Decoder):  # a plugin's own model has not heard of tiled
        return "sdpa" if kind == "tiled" else kind
    if not true_on_all_ranks(kind == "flash", run.world_size):
        return "sdpa" if kind == "flash" else kind
    reason = failed_checks(run, model, ["flash"]).get("flash")
    if not reason:
        return kind
    if run.config.speed.attention == "flash":
        raise InputError(f"Flash attention failed its check: {reason}. Use --speed.attention auto or sdpa.")
    _notice(run, f"flash attention failed its check: {reason}. sdpa takes its place.")
    return "sdpa"


def _notice(run: Run, text: str) -> None:
    if run.trains:
        run.log(f"notice: {printable(text)}")
    elif run.rank == 0:  # the other commands' output is data
        print(f"notice: {printable(text)}", file=sys.stderr)


def failed_checks(run: Run, model: Any, names: list[str]) -> dict[str, str]:
    """Why each failed, on any rank. A pass is remembered; a failure is tried again, since its cause may be mended."""
    shapes, failures = _shapes(run, model), {}
    folder = storage.cache_root(run.config.data) / "kernels"
    setup = _setup(run.device)
    for name in names:
        passed = folder / storage.key(name, setup, {**vars(shapes), "device": None})
        try:
            if not os.path.exists(passed):  # noqa: PTH110 (Path.exists raises where the folder can't be read)
                checks.check(name, shapes)
            elif name != "flash":
                checks.launch_something(shapes)
        except Exception as error:  # whatever Triton, its C compiler or the driver may raise
            failures[name] = _last_line(error)
            continue
        with contextlib.suppress(OSError):  # with a read-only cache, the next start checks again
            folder.mkdir(parents=True, exist_ok=True)
            passed.touch()
    if run.device.type == "cuda":
        torch.cuda.empty_cache()  # before the memory plan asks what is free
    by_rank = [failures] * run.world_size
    if run.world_size > 1:
        dist.all_gather_object(by_rank, failures)
    return {name: reason for found in by_rank for name, reason in found.items()}


def _last_line(error: Exception) -> str:
    if isinstance(error, checks.Disagreement):
        return str(error)
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].strip().rstrip('.')[:300]}"


def _setup(device: torch.device) -> list[Any]:
    """All that a kernel's verdict depends on, but for the shapes."""
    sources = [storage.sha256(path) for path in sorted(PACKAGE.glob("fused/*.py"))]
    versions = [torch.__version__, torch.version.cuda, os.environ.get("TRITON_INTERPRET")]
    for package in ("triton", "bitsandbytes"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(package))
    if device.type != "cuda":
        return [sources, versions]
    return [sources, versions, torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)]


def _shapes(run: Run, model: Any) -> checks.Shapes:
    shape: Architecture = model.shape
    linears = [module for module in model.modules() if isinstance(module, Linear) and module.kernels_wanted()]
    return checks.Shapes(
        device=run.device,
        dtype=run.dtype,
        vocabulary=shape.vocabulary,
        width=shape.width,
        mlp_width=shape.mlp_width,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_size=shape.head_size,
        rotary_size=shape.rope.size if shape.rope else 0,
        norm_sizes=(shape.width, shape.head_size) if shape.qk_norm else (shape.width,),
        norm_eps=shape.norm_eps,
        norm_plus_one=shape.norm == "rms_plus_one",
        four_bits=tuple(sorted({(layer.quant, layer.is_doubly_quantised()) for layer in linears})),
    )
