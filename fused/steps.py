"""Cheap steps: what comes before a projection, and is computed again in backward.

Each returns its output, and a function from the output's gradient (which it may overwrite) to its inputs'
gradients. Norm weights are frozen, and get none.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]
Pullback = Callable[[Tensor], Gradients]
CheapStep = Callable[..., tuple[Tensor, Pullback]]


def identity(x: Tensor) -> tuple[Tensor, Pullback]:
    return x, lambda grad: (grad,)


class TritonStep(abc.ABC):
    """A cheap step as two kernels. Autograd can differentiate its output, as it can any other step's."""

    @abc.abstractmethod
    def forward(self, *inputs: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def backward(self, grad: Tensor, *inputs: Tensor) -> tuple[Tensor, Gradients]:
        """The output again, which costs no further read, and the inputs' gradients. Leaves `grad` as it is."""

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, Pullback]:
        return _TritonStep.apply(self, *inputs), lambda grad: self.backward(grad, *inputs)[1]


class _TritonStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: TritonStep, *inputs: Tensor) -> Tensor:
        ctx.step = step
        ctx.save_for_backward(*inputs)
        return step.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        return None, *ctx.step.backward(grads[0], *ctx.saved_tensors)[1]


def recompute_and_pull_back(step: CheapStep, grad: Tensor | None, inputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
    """The step's output, and its inputs' gradients if there is a `grad`."""
    if grad is not None and isinstance(step, TritonStep):
        return step.backward(grad, *inputs)
    output, pullback = step(*inputs)
    return output, (None,) * len(inputs) if grad is None else pullback(grad)
