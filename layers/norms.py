"""RMSNorm and LayerNorm."""

import functools
from collections.abc import Collection
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from loratrain import fused
from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.layers.deferred import Deferred, NormOfSum, Sum, value_of
from loratrain.layers.sublayer import FP32_BYTES, Setup
from loratrain.layers.tiling import in_tiles
from loratrain.lora import frozen

NormKind = Literal["rms", "rms_plus_one", "layer"]  # rms_plus_one multiplies by 1 + weight; layer has a bias


class Norm(nn.Module, UsesKernels):
    casts_weights = True
    tile_tokens = 0  # set for the last norm, which no block's tiles cover

    def __init__(self, size: int, *, eps: float, kind: NormKind = "rms", weighted: bool = True) -> None:
        super().__init__()
        if kind not in get_args(NormKind):
            raise ValueError(f"a Norm's kind is one of {', '.join(get_args(NormKind))}, not {kind!r}")
        if kind == "layer" and not weighted:
            raise ValueError("only an RMS Norm can be without a weight")
        self.size = size
        self.eps = eps
        self.kind = kind
        if weighted:
            self.weight = frozen(torch.empty(size))
        else:  # a constant that is in no file, so that the same steps and kernels serve
            neutral = torch.full((size,), 0.0 if kind == "rms_plus_one" else 1.0, device="cpu")
            self.register_buffer("weight", neutral, persistent=False)
        self.bias = frozen(torch.empty(size)) if kind == "layer" else None
        if kind == "layer":
            self.torch_step = functools.partial(fused.layer_norm, eps=eps)
        else:
            self.torch_step = functools.partial(fused.rms_norm, eps=eps, plus_one=kind == "rms_plus_one")
        self.triton_step = fused.TritonRmsNorm(eps, plus_one=kind == "rms_plus_one")
        self.step: fused.CheapStep = self.torch_step

    def forward(self, x: Tensor) -> Tensor:
        # The tiles are within the call: ZeRO-3 gathers at each, and ranks have different numbers of tiles.
        if self.tile_tokens and len(x) > self.tile_tokens:
            output: Tensor = in_tiles(self.normalise, self.tile_tokens, x)
            return output
        return self.normalise(x)

    def normalise(self, x: Tensor) -> Tensor:
        return self.step(*self.inputs(x))[0]

    def inputs(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x, self.weight) if self.bias is None else (x, self.weight, self.bias)

    def can_fuse(self) -> bool:
        """The hand-written backward gives its weights no gradient."""
        return type(self) is Norm and not any(weight.requires_grad for weight in self.parameters())

    def kept_bytes(self, setup: Setup) -> int:
        """Its input. Only the gradient of a trained weight needs the normed values too."""
        is_frozen = setup.fused or "rms_norm" in setup.kernels
        return setup.value_bytes if is_frozen else setup.value_bytes + FP32_BYTES

    def kernels_wanted(self) -> KernelSizes:
        if self.kind == "layer" or self.weight.requires_grad or not self._has_its_own_step():
            return {}
        sizes = {"norm_sizes": (self.size,), "norm_eps": self.eps, "norm_plus_one": self.triton_step.plus_one}
        return {"rms_norm": sizes}

    def use_kernels(self, names: Collection[str]) -> None:
        if self._has_its_own_step():
            self.step = self.triton_step if "rms_norm" in names and self.kernels_wanted() else self.torch_step

    def _has_its_own_step(self) -> bool:
        """Not one that a plugin has set."""
        return self.step is self.torch_step or self.step is self.triton_step


class NoNorm(nn.Identity):
    """Stands where a family has no norm."""

    def can_fuse(self) -> bool:
        return True

    def kept_bytes(self, setup: Setup) -> int:
        return 0


def kept_by_norm(norm: Any, setup: Setup) -> int:
    """For backward, of each value that goes through its forward. If it doesn't say: the value and an fp32 copy."""
    if hasattr(norm, "kept_bytes"):
        return int(norm.kept_bytes(setup))
    return setup.value_bytes + FP32_BYTES


def deferred(norm: Any, x: Tensor | Sum) -> Deferred:
    """norm(x), left for the linear layers that read it to compute. A norm with a forward of its own is called now."""
    if type(norm).forward is not Norm.forward:
        return Deferred(fused.identity, [norm(value_of(x))])
    if isinstance(x, Sum) and norm.step is norm.triton_step:
        return NormOfSum(norm.triton_step, x, norm.weight)
    return Deferred(norm.step, norm.inputs(value_of(x)))
