"""AdamW, LoRA+'s rates, the schedule, fp16's loss scale, and what any optimizer's state may hold."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from loratrain import InputError
from loratrain.config import Optim
from loratrain.fused import moments as eight_bits

MOMENTS = ("exp_avg", "exp_avg_sq")
LOSS_SCALE_GROWS_EVERY = 1000  # steps without an overflow


# --- AdamW -----------------------------------------------------------------------------------------


def adamw(optim: Optim, weights: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> Optimizer:
    groups = groups_by_decay(optim, weights, shapes)
    betas = (optim.beta1, optim.beta2)
    if optim.type == "adamw8bit":
        return AdamW8bit(groups, optim.lr, betas, optim.eps)
    return torch.optim.AdamW(groups, optim.lr, betas, optim.eps, fused=True)


def groups_by_decay(
    optim: Optim, weights: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
) -> list[dict[str, Any]]:
    matrices = [weight for name, weight in weights.items() if len(shapes[name]) > 1]
    norms_and_biases = [weight for name, weight in weights.items() if len(shapes[name]) <= 1]
    groups = []
    if matrices:
        groups.append({"params": matrices, "weight_decay": optim.weight_decay})
    if norms_and_biases:
        groups.append({"params": norms_and_biases, "weight_decay": 0.0})
    return groups


def add_moments(state: dict[str, Any], weight: Tensor, moments: Sequence[str], updates: int) -> None:
    """Those that a weight's state lacks, as zeros."""
    for moment in moments:
        if moment not in state:
            state[moment] = torch.zeros_like(weight)
            state["step"] = torch.full((), float(updates), device=weight.device)


@contextlib.contextmanager
def full_moments(
    optimizer: Any, weights: Iterable[Tensor], updates: int, loading: bool, with_one_moment: Collection[Tensor] = ()
) -> Iterator[None]:
    """Within this, the moments exist in fp32: also before the first step, and if they are kept in 8 bits."""
    states = {weight: optimizer.state[weight] for weight in weights}
    is_packed = isinstance(optimizer, AdamW8bit)
    for weight, state in states.items():
        add_moments(state, weight, MOMENTS[:1] if weight in with_one_moment else MOMENTS, updates)
        if is_packed:
            optimizer.unpack(weight, [state[moment] for moment in MOMENTS])
    yield
    if is_packed:
        for weight, state in states.items():
            moments = [state.pop(moment) for moment in MOMENTS]
            if loading:
                optimizer.pack(weight, moments)


class AdamW8bit(Optimizer):
    """bitsandbytes' AdamW8bit on each rank's own shard, with moments that a checkpoint can unpack.

    A weight's state["packed"] has, for each moment, (codes, levels, scales), or (values,) if the weight is small.
    """

    SMALLEST = 4096  # smaller tensors keep 32 bits, as in bitsandbytes

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        from loratrain.fused.bnb import functional as bnb

        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})
        self.maps = (bnb.create_dynamic_map(signed=True), bnb.create_dynamic_map(signed=False))  # levels, by moment

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                self._update(local(weight), local(weight.grad).contiguous(), self.state[weight], group)

    def _update(self, values: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        from loratrain.fused.bnb import functional as bnb

        state["step"] = int(state.get("step", 0)) + 1
        if "packed" not in state:
            state["packed"] = self.packed([torch.zeros_like(values) for _ in MOMENTS])
        beta1, beta2 = group["betas"]
        settings = {"beta1": beta1, "beta2": beta2, "step": state["step"]}
        settings |= {name: group[name] for name in ("eps", "lr", "weight_decay")}
        if values.numel() >= self.SMALLEST:
            (first, first_levels, first_scales), (second, second_levels, second_scales) = state["packed"]
            bnb.optimizer_update_8bit_blockwise(
                "adam",
                grad,
                values,
                state1=first,
                qmap1=first_levels,
                absmax1=first_scales,
                state2=second,
                qmap2=second_levels,
                absmax2=second_scales,
                beta3=0.0,  # this and alpha are for AdEMAMix
                alpha=0.0,
                **settings,
            )
        elif values.numel():
            (first,), (second,) = state["packed"]
            bnb.optimizer_update_32bit("adam", grad, values, state1=first, state2=second, **settings)

    def packed(self, moments: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        if moments[0].numel() < self.SMALLEST:
            return [(values,) for values in moments]
        states: list[tuple[Tensor, ...]] = []
        for values, levels in zip(moments, self.maps, strict=True):
            levels = levels.to(values.device)
            codes, scales = eight_bits.pack(values, levels)
            states.append((codes, levels, scales))
        return states

    def unpack(self, weight: Tensor, moments: Sequence[Tensor]) -> None:
        if "packed" not in self.state[weight]:  # before the first step
            return
        for moment, packed in zip(moments, self.state[weight]["packed"], strict=True):
            local(moment).copy_(packed[0] if len(packed) == 1 else eight_bits.unpack(*packed))

    def pack(self, weight: Tensor, moments: Sequence[Tensor]) -> None:
        self.state[weight]["packed"] = self.packed([local(moment) for moment in moments])


# --- The schedule and the loss scale ---------------------------------------------------------------


def multiply_rates(optimizer: Optimizer, weights: set[Tensor], ratio: float) -> None:
    """For LoRA+, before the first step: these weights move to copies of their groups, at `ratio` times the rate."""
    staying = []
    moved = []
    for group in optimizer.param_groups:
        chosen = [weight for weight in group["params"] if weight in weights]
        if chosen and group.get("lr") is None:
            name = type(optimizer).__name__
            raise InputError(f"--lora.plus multiplies a rate, and the optimizer {name} has none. Leave the flag out.")
        if chosen:
            rates = {key: group[key] * ratio for key in ("lr", "initial_lr") if key in group}
            moved.append(copy_of_values(group) | rates | {"params": chosen})
        group["params"] = [weight for weight in group["params"] if weight not in weights]
        if group["params"]:
            staying.append(group)
    optimizer.param_groups[:] = staying + moved


def keep_own_rates(optimizer: Optimizer, usual_rate: float) -> None:
    """A group that was given another rate than --optim.lr keeps that as its peak."""
    for group in optimizer.param_groups:
        rate = group.get("initial_lr", group.get("lr"))  # a torch scheduler lowers lr as it is attached
        if rate is not None and rate != usual_rate:
            group["peak_lr"] = float(rate)


def scheduled_rates(optimizer: Optimizer, flags: Optim, steps_done: int, total_steps: int) -> dict[int, float]:
    """By the number of the group, for those that have a rate."""
    rates = {}
    for number, group in enumerate(optimizer.param_groups):
        if "peak_lr" in group:
            rates[number] = dataclasses.replace(flags, lr=group["peak_lr"]).rate(steps_done, total_steps)
        elif group.get("lr") is not None:
            rates[number] = flags.rate(steps_done, total_steps)
    return rates


def set_rates(optimizer: Optimizer, flags: Optim, steps_done: int, total_steps: int) -> float:
    """Sets each group's rate for the next step. Returns the first, which is the one that is logged."""
    rates = scheduled_rates(optimizer, flags, steps_done, total_steps)
    for number, rate in rates.items():
        optimizer.param_groups[number]["lr"] = rate
    return rates.get(0, 0.0)


def first_loss_scale(dtype: torch.dtype) -> float | None:
    """The loss scale lifts fp16's small gradients above underflow. Other precisions need none."""
    return 2.0**14 if dtype == torch.float16 else None


def next_loss_scale(scale: float, steps_since_overflow: int) -> float:
    if steps_since_overflow == 0:
        return max(1.0, scale / 2)
    if steps_since_overflow % LOSS_SCALE_GROWS_EVERY == 0:
        return scale * 2
    return scale


# --- Any optimizer's state -------------------------------------------------------------------------


def is_storable(value: Any) -> bool:
    """Tensors other than the weights, numbers, strings, None, and lists, tuples and dicts of these."""
    if type(value) is dict:
        return all(isinstance(key, str) and is_storable(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(is_storable, value))
    return isinstance(value, Tensor | float | int | str | None) and not isinstance(value, nn.Parameter)


def check_storable(optimizer: Optimizer, state: dict[Any, Any]) -> None:
    """`state` is that of one weight."""
    for key, value in state.items():
        if not isinstance(key, str) or key == "weight" or not is_storable(value):
            raise InputError(
                f"The optimizer {type(optimizer).__name__} keeps a {type(value).__name__} as {key!r}, which no "
                "checkpoint can hold. Keep tensors, numbers and lists of them, under names other than 'weight'."
            )


def copy_of_values(values: dict[str, Any]) -> dict[str, Any]:
    """Of a group or of an optimizer's attributes. What a checkpoint can't hold is shared with the original."""
    return {key: copy.deepcopy(value) if is_storable(value) else value for key, value in values.items()}


@torch.no_grad()
def step_without_hooks(optimizer: Optimizer) -> None:
    """For a step that is no part of training, of which a plugin's step hooks should not hear."""
    inspect.unwrap(type(optimizer).step)(optimizer)


# --- Tensors that may be FSDP's DTensors -----------------------------------------------------------


def local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def laid_out_like(other: Any, values: Tensor) -> Any:
    """`values`, which every rank has whole, on the device of `other` and sharded as it is."""
    if not hasattr(other, "placements"):
        return values.to(other.device)
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [Replicate() if placement.is_partial() else placement for placement in other.placements]
    return distribute_tensor(values, other.device_mesh, placements, src_data_rank=None).to(other.device)


def placed_beside(weight: Any, values: Tensor) -> Any:
    """So that `values` can enter an operation with `weight`: sharded alike if shaped alike, or else replicated."""
    if values.shape == weight.shape:
        return laid_out_like(weight, values)
    if values.ndim == 0 or not hasattr(weight, "placements"):
        return values.to(weight.device)
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(values, weight.device_mesh).to(weight.device)
