"""Chooses how this machine computes a model: its attention, and the Triton kernels that it can be trusted with."""

import contextlib
import dataclasses
import importlib.metadata
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from loratrain import InputError
from loratrain.config import Speed
from loratrain.fused import checks
from loratrain.fused.flash import flash_takes
from loratrain.fused.launching import UsesKernels
from loratrain.prepare import storage

DEVICES_FOR_TRITON = ("cuda",)  # elsewhere it has only its interpreter, which is for tests
FLASH = "flash"  # layers ask for it as for a kernel, but it is PyTorch's, and has a flag of its own


def wanted_kernels(model: nn.Module) -> dict[str, list[dict[str, Any]]]:
    """The kernels that the model's layers have a use for, each with the distinct sizes at which it would run."""
    wanted: dict[str, list[dict[str, Any]]] = {name: [] for name in checks.CHECKS}
    for module in model.modules():
        if isinstance(module, UsesKernels):
            for name, sizes in module.kernels_wanted().items():
                if sizes not in wanted[name]:
                    wanted[name].append(sizes)
    return {name: cases for name, cases in wanted.items() if cases}


def useful_kernels(model: nn.Module) -> list[str]:
    """The names of the Triton kernels among those."""
    return [name for name in wanted_kernels(model) if name != FLASH]


def use_kernels(model: nn.Module, names: frozenset[str]) -> None:
    for module in model.modules():
        if isinstance(module, UsesKernels):
            module.use_kernels(names)


def narrow_base_dtype(model: nn.Module) -> torch.dtype | None:
    """The half precision in which the frozen weights are stored, if every layer can widen its own for a product.

    Some vectors may be in fp32 beside them, as Qwen3.5's decay rates are.
    """
    stored = set()
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point() and not weight.requires_grad:
                if not getattr(module, "casts_weights", False):
                    return None
                if weight.ndim > 1 or weight.dtype != torch.float32:
                    stored.add(weight.dtype)
    return stored.pop() if stored in ({torch.bfloat16}, {torch.float16}) else None


def choose_attention(
    speed: Speed,
    device: torch.device,
    dtype: torch.dtype,
    head_sizes: list[int],
    deterministic: bool,
    card_has_flash: bool | None = None,
) -> str:
    """What --speed.attention comes to, before any check. `card_has_flash` is for a card that is not here."""
    if card_has_flash is None:
        card_has_flash = device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    heads_suit_flash = not head_sizes or any(map(flash_takes, head_sizes))  # the other layers take sdpa
    has_flash = card_has_flash and dtype != torch.float32 and heads_suit_flash
    if speed.attention == "flash" and not heads_suit_flash:
        raise InputError(f"--speed.attention flash can't take this model's heads of {head_sizes[0]} values. Use auto.")
    if speed.attention == "flash" and not has_flash:
        raise InputError("--speed.attention flash needs bf16 or fp16 on an Ampere or newer card. Use auto.")
    if speed.attention == "tiled" and device.type != "cpu":
        raise InputError("--speed.attention tiled is for a CPU. Use auto.")
    if speed.attention != "auto":
        return speed.attention
    if device.type == "cpu" and speed.fused:
        return "tiled"
    return "flash" if has_flash and not deterministic else "sdpa"


@dataclass
class Tuner:
    """Trusts a kernel once it has agreed with its reference on every rank's device. All ranks must call it."""

    model: nn.Module
    speed: Speed
    device: torch.device
    dtype: torch.dtype
    world_size: int
    cache: Path  # where passed checks are remembered
    notice: Callable[[str], None]

    def attention(self, deterministic: bool) -> str:
        head_sizes = [sizes["head_size"] for sizes in wanted_kernels(self.model).get(FLASH, [])]
        kind = choose_attention(self.speed, self.device, self.dtype, head_sizes, deterministic)
        if not head_sizes:  # a network with attention of its own
            return "sdpa" if kind == "tiled" else kind
        if set(self._from_all_ranks(kind)) != {"flash"}:  # their cards may differ
            return "sdpa" if kind == "flash" else kind
        reason = self._failures([FLASH]).get(FLASH)
        if not reason:
            if unsuited := [size for size in head_sizes if not flash_takes(size)]:
                self.notice(f"flash attention can't take heads of {unsuited[0]} values. Those layers use sdpa.")
            return "flash"
        if self.speed.attention == "flash":
            raise InputError(f"Flash attention failed its check: {reason}. Use --speed.attention auto or sdpa.")
        self.notice(f"flash attention failed its check: {reason}. sdpa takes its place.")
        return "sdpa"

    def kernels(self) -> frozenset[str]:
        wanted = self.speed.kernels
        on_card = self.device.type in DEVICES_FOR_TRITON
        if wanted == "torch" or not self.speed.fused or (wanted == "auto" and not on_card):
            return frozenset()
        if not on_card and os.environ.get("TRITON_INTERPRET") != "1":
            raise InputError("--speed.kernels triton needs a CUDA device, or TRITON_INTERPRET=1 on a CPU. Use auto.")
        names = [name for name in useful_kernels(self.model) if checks.suits(name, self.device, self.dtype)]
        failures = self._failures(names)
        for name, reason in failures.items():
            if wanted == "triton":
                raise InputError(f"The {name} kernel failed its check: {reason}. Use --speed.kernels auto or torch.")
            self.notice(f"the {name} kernel failed its check: {reason}. Its torch path takes its place.")
        return frozenset(names) - failures.keys()

    def _failures(self, names: list[str]) -> dict[str, str]:
        """Why each kernel that failed on any rank did so."""
        wanted = wanted_kernels(self.model)
        setup = _setup(self.device)
        own = {}
        for name in names:
            try:
                for sizes in wanted[name]:
                    self._check(name, checks.Shapes(self.device, self.dtype, **sizes), setup)
            except Exception as error:  # whatever Triton, its C compiler or the driver may raise
                own[name] = _last_line(error)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # before the memory plan asks what is free
        failures: dict[str, str] = {}
        for found in self._from_all_ranks(own):
            failures |= found
        return failures

    def _check(self, name: str, shapes: checks.Shapes, setup: list[Any]) -> None:
        """A pass is remembered. A failure is tried again, since its cause may have been mended."""
        passed = self.cache / "kernels" / storage.key(name, setup, dataclasses.asdict(shapes) | {"device": None})
        if os.path.exists(passed):  # noqa: PTH110 (Path.exists raises where the folder can't be read)
            if name != FLASH:
                checks.launch_something(shapes)
            return
        checks.check(name, shapes)
        with contextlib.suppress(OSError):  # with a read-only cache, the next start checks again
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()

    def _from_all_ranks(self, value: Any) -> list[Any]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values


def _last_line(error: Exception) -> str:
    if isinstance(error, checks.Disagreement):
        return str(error)
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].strip().rstrip('.')[:300]}"


def _setup(device: torch.device) -> list[Any]:
    """All that a kernel's verdict depends on, but for the shapes."""
    sources = [storage.sha256(path) for path in sorted(Path(checks.__file__).parent.glob("*.py"))]
    versions = [torch.__version__, torch.version.cuda, os.environ.get("TRITON_INTERPRET")]
    for package in ("triton", "bitsandbytes"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(package))
    if device.type != "cuda":
        return [sources, versions]
    return [sources, versions, torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)]
