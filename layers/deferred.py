"""Cheap results that are not computed yet, so that the linear layers that read them can do it on their way.

Those layers then keep only the inputs for backward, and compute the result again: see fused/projection.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from loratrain import fused
from loratrain.lora import Linear

Project = Callable[..., tuple[Tensor, ...]]  # fused.project or its reference


@dataclass
class Deferred:
    """step(*inputs): a norm or an activation."""

    step: fused.CheapStep
    inputs: Sequence[Tensor]

    def value(self) -> Tensor:
        return self.step(*self.inputs)[0]

    def through(self, layers: Sequence[Linear], project: Project) -> Sequence[Tensor]:
        """Each layer's output for this input."""
        return project(layers, self.step, *self.inputs)


class Sum:
    """residual + update. The kernel of the norm that reads it next may do the add, which saves a launch each way."""

    def __init__(self, residual: Tensor, update: Tensor) -> None:
        self.residual = residual
        self.update = update
        self.total: Tensor | None = None

    def value(self) -> Tensor:
        if self.total is None:
            self.total = self.residual + self.update
        return self.total

    def __add__(self, other: Tensor) -> Tensor:
        return self.value() + other


def value_of(x: Tensor | Sum) -> Tensor:
    return x.value() if isinstance(x, Sum) else x


class NormOfSum(Deferred):
    """The Triton norm of a `Sum`, which gets its value from the same kernel."""

    def __init__(self, kernel: fused.TritonRmsNorm, x: Sum, weight: Tensor) -> None:
        self.kernel = kernel
        self.x = x
        self.weight = weight

    def value(self) -> Tensor:
        return self.kernel(self.x.value(), self.weight)[0]

    def through(self, layers: Sequence[Linear], project: Project) -> Sequence[Tensor]:
        x = self.x
        if project is not fused.project or x.total is not None:
            return project(layers, self.kernel, x.value(), self.weight)
        x.total, *outputs = fused.add_and_project(layers, self.kernel, x.residual, x.update, self.weight)
        return outputs
