"""RMSNorm and LayerNorm."""

import functools
from collections.abc import Collection
from typing import Literal

import torch
from torch import Tensor, nn

from loratrain import fused
from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.layers.deferred import Deferred, NormOfSum, Sum
from loratrain.lora import frozen

NormKind = Literal["rms", "rms_plus_one", "layer"]  # rms_plus_one multiplies by 1 + weight; layer has a bias


class Norm(nn.Module, UsesKernels):
    casts_weights = True

    def __init__(self, size: int, *, eps: float, kind: NormKind = "rms") -> None:
        super().__init__()
        self.size = size
        self.eps = eps
        self.kind = kind
        self.weight = frozen(torch.empty(size))
        self.bias = frozen(torch.empty(size)) if kind == "layer" else None
        if kind == "layer":
            self.torch_step = functools.partial(fused.layer_norm, eps=eps)
        else:
            self.torch_step = functools.partial(fused.rms_norm, eps=eps, plus_one=kind == "rms_plus_one")
        self.triton_step = fused.TritonRmsNorm(eps, plus_one=kind == "rms_plus_one")
        self.step: fused.CheapStep = self.torch_step

    def forward(self, x: Tensor) -> Tensor:
        return self.step(*self.inputs(x))[0]

    def deferred(self, x: Tensor | Sum) -> Deferred:
        """The norm of x, for the linear layers that read it to compute."""
        if isinstance(x, Tensor):
            return Deferred(self.step, self.inputs(x))
        if self.step is self.triton_step:
            return NormOfSum(self.triton_step, x, self.weight)
        return Deferred(self.step, self.inputs(x.value()))

    def inputs(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x, self.weight) if self.bias is None else (x, self.weight, self.bias)

    def can_fuse(self) -> bool:
        """The hand-written backward gives its weights no gradient."""
        return type(self) is Norm and not any(weight.requires_grad for weight in self.parameters())

    def kept_bytes(self, value_bytes: int, kernels: Collection[str]) -> int:
        """For backward, of each value that `forward` norms. The torch path keeps an fp32 copy."""
        return value_bytes if "rms_norm" in kernels else value_bytes + 4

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

    def deferred(self, x: Tensor | Sum) -> Deferred:
        return Deferred(fused.identity, [x if isinstance(x, Tensor) else x.value()])

    def can_fuse(self) -> bool:
        return True

    def kept_bytes(self, value_bytes: int, kernels: Collection[str]) -> int:
        return 0
