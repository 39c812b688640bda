"""Frozen layers that share an input, with their adapters, after a cheap step.

An adapter's small product is written first, and the base's large one is added onto it. The other way round,
the small one would have to read and write the whole output again, and in half precision a young adapter's
update would be lost on an output that is already rounded.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from loratrain.fused.norms import TritonRmsNorm
from loratrain.fused.products import gradient_product, working_dtype
from loratrain.fused.steps import CheapStep, Gradients, recompute_and_pull_back


class Layer(Protocol):
    """What is needed here of a lora.Linear."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def lora_A(self) -> Tensor | None: ...
    @property
    def lora_B(self) -> Tensor | None: ...
    def __call__(self, x: Tensor) -> Any: ...
    def dropout_mask(self, x: Tensor) -> Tensor | None: ...
    def gain(self, mask: Tensor | None) -> float: ...
    def rescaled(self, y: Tensor) -> Tensor: ...
    def add_base_forward(self, x: Tensor, weight: Tensor, add_to: Tensor | None) -> Tensor: ...
    def base_backward(self, grad: Tensor, weight: Tensor, add_to: Tensor | None) -> Tensor: ...


def project_reference(layers: Sequence[Layer], before: CheapStep, *inputs: Tensor) -> tuple[Tensor, ...]:
    x, _ = before(*inputs)
    return tuple(layer(x) for layer in layers)


def project(layers: Sequence[Layer], before: CheapStep, *inputs: Tensor) -> tuple[Tensor, ...]:
    """A cheap step, then frozen layers with their adapters. Keeps the step's inputs, not its output."""
    products, operands = _plan(layers, inputs[0])
    if not torch.is_grad_enabled():  # in decoding, autograd's bookkeeping would be a tenth of the time
        return _rescaled(layers, products.forward(before(*inputs)[0], operands)[0])
    outputs: tuple[Tensor, ...] = _Project.apply(products, before, len(inputs), *inputs, *operands)
    return _rescaled(layers, outputs)


def add_and_project(
    layers: Sequence[Layer], norm: TritonRmsNorm, x: Tensor, added: Tensor, weight: Tensor
) -> tuple[Tensor, ...]:
    """x + added, followed by what `project` makes of that sum. The norm's kernels do the add, both ways."""
    products, operands = _plan(layers, x)
    total, *outputs = _AddAndProject.apply(products, norm, x, added, weight, *operands)
    return total, *_rescaled(layers, outputs)


def _rescaled(layers: Sequence[Layer], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """DoRA's last step, which is left to autograd."""
    return tuple(layer.rescaled(y) for layer, y in zip(layers, outputs, strict=True))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, before: CheapStep, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        x, _ = before(*tensors[:count])  # [T, in]
        outputs, kept = products.forward(x, tensors[count:])
        ctx.products = products
        ctx.before = before
        ctx.count = count
        ctx.save_for_backward(*tensors[:count], *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        saved = ctx.saved_tensors
        inputs = saved[: ctx.count]
        kept = saved[ctx.count :]
        wants_input = any(ctx.needs_input_grad[3 : 3 + ctx.count])  # not so in the first block
        grad_x, grad_lows, grad_bs = ctx.products.backward(grads, kept, wants_input)
        x, grad_inputs = recompute_and_pull_back(ctx.before, grad_x, inputs)
        return None, None, None, *grad_inputs, *ctx.products.operand_grads(x, kept, grad_lows, grad_bs)


class _AddAndProject(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, products: Products, norm: TritonRmsNorm, x: Tensor, added: Tensor, weight: Tensor, *operands: Any
    ) -> tuple[Tensor, ...]:
        total, normed = norm.add_forward(x, added, weight)
        outputs, kept = products.forward(normed, operands)
        ctx.products = products
        ctx.norm = norm
        ctx.save_for_backward(total, weight, *kept)
        return total, *outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        total, weight, *kept = ctx.saved_tensors
        grad_normed, grad_lows, grad_bs = ctx.products.backward(grads[1:], kept, True)
        normed, grad_total = ctx.norm.add_backward(grad_normed, grads[0], total, weight)
        return None, None, grad_total, grad_total, None, *ctx.products.operand_grads(normed, kept, grad_lows, grad_bs)


# --- The products ----------------------------------------------------------------------------------


@dataclass
class Group:
    """Adapters whose A matrices are stacked, so that the input is read once for all of them."""

    members: list[int]  # their layers' places
    ranks: list[int]
    gain: float

    def columns(self) -> list[slice]:
        """Each member's part of the stacked rank."""
        return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(self.ranks, initial=0))]


class Kept(NamedTuple):
    """What backward needs of one group."""

    group: Group
    mask: Tensor | None  # [T, in] of dropout
    low: Tensor  # [T, sum of ranks] the input times the stacked A
    a: Tensor  # [sum of ranks, in] stacked and cast
    bs: list[Tensor]  # each member's, cast


@dataclass
class Products:
    """Holds no tensor: those go through autograd in flat lists, where checkpointing and sharding can get at them.

    Both lists start with each layer's weight. Then come, for each group:
    - in `operands`, its mask, its stacked A, its cast Bs, and the As and Bs themselves, which get the gradients;
    - in `kept`, the tensors of a `Kept`.
    """

    layers: Sequence[Layer]
    groups: list[Group]
    adapter_dtype: torch.dtype

    def forward(self, x: Tensor, operands: Sequence[Any]) -> tuple[list[Tensor], list[Tensor | None]]:
        dtype = x.dtype
        x = x.to(working_dtype(x))
        rest = iter(operands)
        weights = _take(rest, len(self.layers))
        kept = list(weights)
        adapted = {}
        for group in self.groups:
            mask, a, *bs = _take(rest, 2 + len(group.members))
            _take(rest, 2 * len(group.members))  # the As and Bs themselves
            low = x.new_empty(len(x), len(a))  # [T, sum of ranks]
            low.addmm_(x if mask is None else x * mask, a.T, beta=0, alpha=group.gain)
            for member, columns, b in zip(group.members, group.columns(), bs, strict=True):
                adapted[member] = low[:, columns], b.T
            kept += [mask, low, a, *bs]
        outputs = []
        for number, (layer, weight) in enumerate(zip(self.layers, weights, strict=True)):
            update = torch.mm(*adapted[number]) if number in adapted else None
            outputs.append(layer.add_base_forward(x, weight, add_to=update).to(dtype))
        return outputs, kept

    def backward(
        self, grads: Sequence[Tensor], kept: Sequence[Any], wants_input: bool
    ) -> tuple[Tensor | None, list[Tensor], list[list[Tensor]]]:
        """All that can be found without the input: its gradient, and by group those of the low product and the Bs."""
        dtype = grads[0].dtype
        grads = [grad.to(working_dtype(grad)) for grad in grads]
        grad_x: Tensor | None = None
        grad_lows = []
        grad_bs = []
        for group, mask, low, a, bs in self._by_group(kept):
            grad_low = torch.empty_like(low)
            own_bs = []
            for member, columns, b in zip(group.members, group.columns(), bs, strict=True):
                grad_low[:, columns].addmm_(grads[member], b, beta=0, alpha=group.gain)
                own_bs.append(gradient_product(grads[member], low[:, columns], self.adapter_dtype))
            grad_lows.append(grad_low)
            grad_bs.append(own_bs)
            if wants_input:
                through = grad_low @ a if mask is None else (grad_low @ a).mul_(mask)
                grad_x = through if grad_x is None else grad_x.add_(through)
        if wants_input:
            for layer, grad, weight in zip(self.layers, grads, kept[: len(grads)], strict=True):
                grad_x = layer.base_backward(grad, weight, add_to=grad_x)
        return None if grad_x is None else grad_x.to(dtype), grad_lows, grad_bs

    def operand_grads(
        self, x: Tensor, kept: Sequence[Any], grad_lows: list[Tensor], grad_bs: list[list[Tensor]]
    ) -> list[Tensor | None]:
        """With the input at hand again: the As' gradients, laid out with the Bs' as the operands are."""
        x = x.to(working_dtype(x))
        found: list[Tensor | None] = [None] * len(self.layers)
        for own, grad_low, own_bs in zip(self._by_group(kept), grad_lows, grad_bs, strict=True):
            grad_a = gradient_product(grad_low, x if own.mask is None else x * own.mask, self.adapter_dtype)
            found += [None] * (2 + len(own.bs))  # the mask and the cast copies
            found += [*grad_a.split(own.group.ranks), *own_bs]
        return found

    def _by_group(self, kept: Sequence[Any]) -> list[Kept]:
        rest = iter(kept[len(self.layers) :])
        groups = []
        for group in self.groups:
            mask, low, a, *bs = _take(rest, 3 + len(group.members))
            groups.append(Kept(group, mask, low, a, bs))
        return groups


def _take(values: Iterator[Any], count: int) -> list[Any]:
    return [next(values) for _ in range(count)]


def _plan(layers: Sequence[Layer], like: Tensor) -> tuple[Products, list[Tensor | None]]:
    """Adapters are joined unless each drops its own inputs. In evaluation too, so that a reference rounds alike."""
    masks = [layer.dropout_mask(like) for layer in layers]
    gains = [layer.gain(mask) for layer, mask in zip(layers, masks, strict=True)]
    adapted = [number for number, layer in enumerate(layers) if layer.lora_A is not None]
    alike = all(masks[number] is None and gains[number] == gains[adapted[0]] for number in adapted)
    memberships = [adapted] if adapted and alike else [[number] for number in adapted]

    groups = []
    adapter_dtype = torch.float32
    operands: list[Tensor | None] = [layer.weight for layer in layers]
    for members in memberships:
        a_matrices: list[Any] = [layers[number].lora_A for number in members]
        b_matrices: list[Any] = [layers[number].lora_B for number in members]
        groups.append(Group(members, [len(a) for a in a_matrices], gains[members[0]]))
        operands += [masks[members[0]], *_cast(a_matrices, b_matrices, working_dtype(like)), *a_matrices, *b_matrices]
        adapter_dtype = a_matrices[0].dtype
    return Products(layers, groups, adapter_dtype), operands


# --- Casts -----------------------------------------------------------------------------------------

_kept_casts: dict[tuple[Any, ...], list[Tensor]] | None = None
_adapter_changes = 0


@contextlib.contextmanager
def adapters_cast_once(enabled: bool = True) -> Iterator[None]:
    """Within this, training passes share the adapters' stacked and cast copies. The loop wraps a step in it."""
    global _kept_casts
    _kept_casts = {} if enabled else None
    try:
        yield
    finally:
        _kept_casts = None


def forget_casts() -> None:
    """For whoever may change the adapters in a way that their version counters don't show. DoRA's norms go too."""
    global _adapter_changes
    _adapter_changes += 1
    if _kept_casts:
        _kept_casts.clear()


def adapter_changes() -> int:
    """How often `forget_casts` has been called."""
    return _adapter_changes


def casts_are_kept() -> bool:
    return _kept_casts is not None


def _cast(a_matrices: list[Tensor], b_matrices: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The stacked A, and then the Bs."""

    def made() -> list[Tensor]:
        stacked = torch.cat([a.detach() for a in a_matrices]) if len(a_matrices) > 1 else a_matrices[0].detach()
        return [stacked.to(dtype), *(b.detach().to(dtype) for b in b_matrices)]

    if torch.compiler.is_compiling() or _kept_casts is None or not torch.is_grad_enabled():
        return made()
    if dtype == a_matrices[0].dtype:  # these would be views of what FSDP and ZeRO-3 gather for one pass only
        return made()
    key = (dtype, *((id(weight), weight._version) for weight in a_matrices + b_matrices))
    if key not in _kept_casts:
        _kept_casts[key] = made()
    return _kept_casts[key]
