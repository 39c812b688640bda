"""Muon for the hidden matrices and AdamW for the other weights, as one optimizer that works under every backend.

The momentum treats each element alone, so it is sharded as the weights are. Only the orthogonalisation needs whole
matrices. Under every backend a rank holds one range of each flattened matrix, so one sum over the ranks joins them.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from loratrain import optim
from loratrain.config import Optim

# Of the Newton-Schulz iteration, as in torch.optim.Muon.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
SMALLEST_NORM = 1e-7  # a gradient of 0, as is A's first, gives an update of 0

ADAMW_RMS = 0.2  # of AdamW's updates in a long run, which Muon's are scaled to (arXiv 2502.16982)
VALUES_AT_A_TIME = 2**24


def hidden_matrices(model: nn.Module) -> list[str]:
    """The names of the trained weights that their layers call so."""
    layers = [module for module in model.modules() if hasattr(type(module), "hidden_matrices")]
    hidden = {weight for layer in layers for weight in layer.hidden_matrices()}  # type: ignore[operator]
    return [name for name, weight in model.named_parameters() if weight.requires_grad and weight in hidden]


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of [count, rows, columns] with all its singular values brought near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # so that x xᵀ is the smaller square
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=SMALLEST_NORM)
    linear, cubic, quintic = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if is_tall else x


@dataclass(frozen=True)
class Part:
    """What this rank holds of one weight. It may be empty."""

    shape: torch.Size  # of the whole: a matrix, or a stack with one for each expert
    start: int  # in the flattened whole
    size: int
    offset: int = 0  # in the flattened tensor that the optimizer steps, which under ZeRO has many weights

    def of_whole(self, whole: Tensor) -> Tensor:
        return whole.view(-1)[self.start : self.start + self.size]

    def of_stepped(self, stepped: Tensor) -> Tensor:
        return stepped.view(-1)[self.offset : self.offset + self.size]


@dataclass(frozen=True)
class Layout:
    """How a backend has spread the weights."""

    parts: Mapping[Tensor, Sequence[Part]]  # by the tensor that is stepped; on all ranks, of the same weights in turn
    group: dist.ProcessGroup | None = None  # the ranks that hold the other parts, if any


@dataclass
class _Pending:
    """A part's values, and the direction that they move in. Both are flat."""

    part: Part
    values: Tensor
    direction: Tensor


class Muon(torch.optim.Optimizer):
    """A matrix's momentum is its state's "exp_avg". The backend sets `layout` once it has spread the weights."""

    layout: Layout

    def __init__(self, groups: Any, flags: Optim, device: torch.device, dtype: torch.dtype) -> None:
        """Groups that are "orthogonalised" have their matrices joined on `device`, and multiplied in `dtype`."""
        defaults = {"lr": flags.lr, "betas": (flags.beta1, flags.beta2), "eps": flags.eps, "weight_decay": 0.0}
        super().__init__(groups, defaults | {"momentum": flags.momentum, "orthogonalised": False})
        self.device = device
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            tensors = [tensor for tensor in group["params"] if tensor.grad is not None]
            if not tensors:
                continue
            if group["orthogonalised"]:
                self._step_muon(tensors, group)
            else:
                self._step_adamw(tensors, group)

    def _moments(self, tensors: list[Tensor], moment: str) -> list[Tensor]:
        """This rank's part of each."""
        for tensor in tensors:
            optim.add_moments(self.state[tensor], tensor, [moment], updates=0)
        return [optim.local(self.state[tensor][moment]) for tensor in tensors]

    def _step_adamw(self, tensors: list[Any], group: dict[str, Any]) -> None:
        first, second = (self._moments(tensors, moment) for moment in optim.MOMENTS)
        beta1, beta2 = group["betas"]
        adamw(
            params=[optim.local(tensor) for tensor in tensors],
            grads=[optim.local(tensor.grad) for tensor in tensors],
            exp_avgs=first,
            exp_avg_sqs=second,
            max_exp_avg_sqs=[],
            state_steps=[self.state[tensor]["step"] for tensor in tensors],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            **{name: group[name] for name in ("lr", "weight_decay", "eps")},
        )

    def _step_muon(self, tensors: list[Any], group: dict[str, Any]) -> None:
        values = [optim.local(tensor) for tensor in tensors]
        directions = [optim.local(tensor.grad).contiguous() for tensor in tensors]
        momenta = self._moments(tensors, optim.MOMENTS[0])
        torch._foreach_lerp_(momenta, directions, 1 - group["momentum"])
        torch._foreach_lerp_(directions, momenta, group["momentum"])  # Nesterov's, in the gradients' place
        if group["weight_decay"]:
            torch._foreach_mul_(values, 1 - group["lr"] * group["weight_decay"])

        pending = []
        for tensor, own, direction in zip(tensors, values, directions, strict=True):
            for part in self.layout.parts[tensor]:
                pending.append(_Pending(part, part.of_stepped(own), part.of_stepped(direction)))
        for batch in _of_equal_shape(pending):
            self._update(batch, group["lr"])

    def _update(self, batch: list[_Pending], rate: float) -> None:
        shape = batch[0].part.shape
        wholes = torch.zeros(len(batch), *shape, device=self.device)
        own = [one.part.of_whole(whole) for one, whole in zip(batch, wholes, strict=True)]
        torch._foreach_copy_(own, [one.direction for one in batch])
        if self.layout.group is not None:
            dist.all_reduce(wholes, group=self.layout.group)  # exact, since each value comes from one rank

        rows, columns = shape[-2:]
        for matrices in wholes.view(-1, rows, columns).split(max(1, VALUES_AT_A_TIME // (rows * columns))):
            matrices.copy_(orthogonalised(matrices.to(self.dtype)))
        updates = [update.to(one.values.device) for one, update in zip(batch, own, strict=True)]  # if it is offloaded
        scale = ADAMW_RMS * max(rows, columns) ** 0.5
        torch._foreach_add_([one.values for one in batch], updates, alpha=-rate * scale)


def _of_equal_shape(pending: list[_Pending]) -> Iterator[list[_Pending]]:
    """Batches of VALUES_AT_A_TIME at most, or of one weight. They are the same on every rank."""
    by_shape = collections.defaultdict(list)
    for one in pending:
        by_shape[one.part.shape].append(one)
    for shape, alike in by_shape.items():
        count = max(1, VALUES_AT_A_TIME // shape.numel())
        for first in range(0, len(alike), count):
            yield alike[first : first + count]
