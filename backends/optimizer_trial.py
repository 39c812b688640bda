"""Tries a plugin's optimizer before training, so that one that can't work is refused by name.

A copy of it makes a few steps on small stand-ins for the weights: once whole, and once sharded as the backend would
shard them. The two must come to the same weights and the same state.
"""

import collections
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from loratrain import InputError, optim

STEPS = 3
LONGEST_SIDE = 16  # of a stand-in
RATE = 0.1  # large, so that a difference shows
SLICE_TOLERANCE = 1e-4
DTENSOR_TOLERANCE = 5e-2  # Muon multiplies in bf16, where the order of a sum shows

Shard = Callable[[Tensor, Any], Tensor]  # a stand-in's whole values and its real weight -> what the optimizer gets


def refusal(optimizer: Optimizer, problem: str, remedy: str = "Use --backend ddp.") -> InputError:
    return InputError(f"The optimizer {type(optimizer).__name__} {problem}. {remedy}")


def check_whole(optimizer: Optimizer) -> None:
    """What holds under any backend."""
    needs_a_closure = refusal(optimizer, "needs a closure, and the loop computes each gradient once", "Use another.")
    try:
        inspect.signature(optimizer.step).bind()
    except TypeError:
        raise needs_a_closure from None
    if _holds_an_optimizer(list(vars(optimizer).values())):
        remedy = "Make it one optimizer with several param_groups."
        raise refusal(optimizer, "holds another optimizer, whose state no checkpoint would have", remedy)
    try:
        trial = _Trial(optimizer)
    except Exception as error:  # it may only need the real weights; if not, the first step fails as loudly
        if "closure" in str(error).lower():
            raise needs_a_closure from None
        return
    for state in trial.copy.state.values():
        optim.check_storable(optimizer, state)


def check_dtensors(optimizer: Optimizer) -> None:
    """For FSDP."""
    try:
        whole = _Trial(optimizer)
        sharded = _Trial(optimizer, lambda values, weight: optim.laid_out_like(weight, values))
        agrees = _is_close(whole.outcome(), sharded.outcome(), DTENSOR_TOLERANCE)
    except Exception as error:
        raise refusal(optimizer, f"fails when tried on FSDP's DTensors ({_first_line(error)})") from None
    if not agrees:
        raise refusal(optimizer, "computes or keeps something else on FSDP's shards than on whole weights")


def check_flat_slices(optimizer: Optimizer, stage: int) -> None:
    """For ZeRO, where a slice begins and ends anywhere. So only what treats each element alone can work.

    ZeRO also calls step() once for each group. Stages 1 and 2 hide the other groups meanwhile; stage 3 does not.
    """
    problem = "does not treat each element alone, and DeepSpeed gives it flat slices of the weights"
    remedy = "Use --backend ddp or fsdp."
    try:
        whole = _Trial(optimizer)
        flat = _Trial(optimizer, _second_half, keeps_first_state=False)
    except Exception as error:
        raise refusal(optimizer, f"fails on DeepSpeed's flat slices ({_first_line(error)})", remedy) from None
    if not _is_close(whole.outcome(_second_half), flat.outcome(), SLICE_TOLERANCE):
        raise refusal(optimizer, problem, remedy)
    counters = _changed_numbers(vars(optimizer), vars(flat.copy))
    if stage == 3:
        for group, stepped_group in zip(optimizer.param_groups, flat.copy.param_groups, strict=True):
            counters += _changed_numbers(group, stepped_group)
    if counters:
        problem = f"changes its {counters[0]} in step(), which ZeRO stage {stage} calls several times a step"
        raise refusal(optimizer, problem, "Keep that in each weight's state, or use --backend ddp or fsdp.")


def _changed_numbers(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The names of those that a step has changed or added."""
    changed = []
    for name, value in after.items():
        is_a_number = type(value) in (int, float) or (isinstance(value, Tensor) and value.numel() == 1)
        if is_a_number and name != "lr" and (name not in before or value != before[name]):
            changed.append(name)
    return changed


def _unsharded(values: Tensor, weight: Any) -> Tensor:
    return values


def _second_half(values: Tensor, weight: Any) -> Tensor:
    return values.flatten()[values.numel() // 2 :].clone()


class _Trial:
    """Steps a copy of the optimizer. Each group has one stand-in for its matrices, and one for its vectors."""

    def __init__(self, optimizer: Optimizer, shard: Shard = _unsharded, keeps_first_state: bool = True) -> None:
        self.shard = shard
        self.random = torch.Generator().manual_seed(0)
        self.copy = _without_weights(optimizer)
        self.real: dict[Tensor, Tensor] = {}  # by stand-in
        for group, copied_group in zip(optimizer.param_groups, self.copy.param_groups, strict=True):
            for weight in {weight.ndim: weight for weight in group["params"]}.values():
                stand_in: Tensor = nn.Parameter(self.random_values(weight))
                self.real[stand_in] = weight
                copied_group["params"].append(stand_in)
                if keeps_first_state:  # which some make in __init__
                    first_state = optimizer.state.get(weight, {})
                    self.copy.state[stand_in] = {key: _resized(x, weight, stand_in) for key, x in first_state.items()}
        self.first_values = {stand_in: stand_in.detach().clone() for stand_in in self.real}
        for _ in range(STEPS):
            for stand_in, weight in self.real.items():
                stand_in.grad = self.random_values(weight)
            optim.step_without_hooks(self.copy)

    def random_values(self, weight: Tensor) -> Tensor:
        shape = [min(side, LONGEST_SIDE) for side in weight.shape]
        return self.shard(torch.randn(shape, generator=self.random).to(weight.device), weight)

    def outcome(self, part: Shard = _unsharded) -> list[Any]:
        """The updates, the state and the groups' values. `part` is taken of each tensor of a stand-in's shape."""
        found = []
        for stand_in, weight in self.real.items():
            update = stand_in.detach() - self.first_values[stand_in]
            for value in (update, *self.copy.state[stand_in].values()):
                is_per_element = isinstance(value, Tensor) and value.shape == stand_in.shape
                found.append(part(value, weight) if is_per_element else value)
        for group in self.copy.param_groups:
            found += [value for value in group.values() if optim.is_storable(value)]
        return [optim.whole(value) for value in _leaves(found)]


def _without_weights(optimizer: Optimizer) -> Optimizer:
    """A copy with empty groups and no state, whose steps leave the original alone."""
    trial = object.__new__(type(optimizer))
    vars(trial).update(optim.copy_of_values(vars(optimizer)))
    trial.state = collections.defaultdict(dict)
    trial.param_groups = [optim.copy_of_values(group) | {"params": []} for group in optimizer.param_groups]
    for group in trial.param_groups:
        if group.get("lr") is not None:
            group["lr"] = RATE
    return trial


def _resized(value: Any, weight: Tensor, stand_in: Tensor) -> Any:
    if isinstance(value, Tensor) and value.shape == weight.shape:
        return torch.zeros_like(stand_in, dtype=value.dtype)
    return copy.deepcopy(value)


def _holds_an_optimizer(values: list[Any]) -> bool:
    return any(isinstance(value, Optimizer) for value in _leaves(values))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _is_close(expected: list[Any], found: list[Any], tolerance: float) -> bool:
    if len(expected) != len(found):
        return False
    for one, other in zip(expected, found, strict=True):
        if isinstance(one, Tensor | float):
            one = torch.as_tensor(one).double().cpu()
            other = torch.as_tensor(other).double().cpu()
            if one.shape != other.shape or (one - other).norm() > tolerance * one.norm():
                return False
        elif one != other:
            return False
    return True


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
