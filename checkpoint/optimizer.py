"""Whatever state a plugin's optimizer keeps, into a checkpoint and back. Ours keep only moments."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loratrain import InputError, optim
from loratrain.backends.base import Backend
from loratrain.checkpoint.format import Checkpoint, State
from loratrain.checkpoint.identity import another_run
from loratrain.pretrained import Network

NOT_STATE = ("params", "lr", "state", "param_groups", "defaults")  # among a group's keys and an optimizer's attributes

Gatherers = dict[str, Callable[[], Tensor]]  # by stored key; all ranks call each, for the whole tensor


def check_kind(checkpoint: Checkpoint, backend: Backend) -> None:
    stored = checkpoint.state["optimizer"]["class"] if "optimizer" in checkpoint.state else "the built-in AdamW"
    present = type(backend.optimizer).__name__ if backend.has_plugin_optimizer else "the built-in AdamW"
    if stored != present:
        raise _another_optimizer(checkpoint, f"it was {stored}, and is now {present}")


def _another_optimizer(checkpoint: Checkpoint, difference: str) -> InputError:
    return another_run(checkpoint.path, f"another run, whose optimizer differs: {difference}")


class PluginOptimizerState:
    """checkpoint.json describes the state under "optimizer", and the tensors in it lie in optimizer-*.safetensors.

    Of the groups' values and the optimizer's attributes, only those are stored that have changed since it was built.
    The others are settings, which a resumed run may give anew. All ranks call the methods together.
    """

    def __init__(self, backend: Backend, network: Network) -> None:
        self.backend = backend
        self.network = network
        self.optimizer = backend.optimizer
        self.as_built = [optim.copy_of_values(_state_among(values)) for values in self._shared()]

    def _shared(self) -> list[dict[str, Any]]:
        """Where an optimizer keeps what is not of one weight: its attributes, and then each group."""
        return [vars(self.optimizer), *self.optimizer.param_groups]

    # --- Saving

    def describe(self) -> tuple[State, Gatherers]:
        self.backend.link_state()
        gatherers: Gatherers = {}
        weights = {}
        for name, stepped in self.backend.stepped_tensors().items():
            weights[self.network.key(name)] = self._describe_weight(name, stepped, gatherers)
        shared = []
        for number, (values, as_built) in enumerate(zip(self._shared(), self.as_built, strict=True)):
            changed = {key: x for key, x in _state_among(values).items() if _may_have_changed(key, x, as_built)}
            shared.append({key: _encode(x, f"shared.{number}.{key}", gatherers) for key, x in changed.items()})
        return {"class": type(self.optimizer).__name__, "weights": weights, "shared": shared}, gatherers

    def _describe_weight(self, name: str, stepped: Tensor, gatherers: Gatherers) -> State:
        state = self.optimizer.state.get(stepped, {})
        optim.check_storable(self.optimizer, state)
        described = {}
        for slot, value in state.items():
            key = f"{self.network.key(name)}.state.{slot}"  # unlike AdamW's keys, which an earlier version would load
            if _is_per_element(value, stepped):
                gatherers[key] = self._gatherer(name, slot, value.dtype)
                described[slot] = _tensor_entry(key, self.backend.shapes[name], value.dtype)
            else:
                described[slot] = _encode(value, key, gatherers)
        return described

    def _gatherer(self, name: str, slot: str, dtype: torch.dtype) -> Callable[[], Tensor]:
        return lambda: self.backend.get([name], slot)[0].to(dtype)

    # --- Restoring

    def restore(self, checkpoint: Checkpoint) -> None:
        """Spoils the weights, so they must be restored after this."""
        described = checkpoint.state["optimizer"]
        if len(described["shared"]) != len(self.as_built):
            raise _another_optimizer(checkpoint, "it had another number of param_groups")
        self._make_state()

        stepped_tensors = self.backend.stepped_tensors()
        stored = {name: described["weights"].get(self.network.key(name), {}) for name in stepped_tensors}
        per_element = self._restore_all_but_per_element(checkpoint, stepped_tensors, stored)
        self.backend.link_state()
        for name, slot in per_element:
            self.backend.set(name, slot, _read(stored[name][slot], checkpoint))

        any_weight = next(iter(stepped_tensors.values()))
        for values, as_built, changed in zip(self._shared(), self.as_built, described["shared"], strict=True):
            made = {key: values.pop(key) for key in _state_among(values)}
            values.update(optim.copy_of_values(as_built))
            for key, entry in changed.items():
                values[key] = _decode(entry, made.get(key), checkpoint, any_weight)

    def _make_state(self) -> None:
        """One step on made-up gradients. Only so does an optimizer show on which device, and how sharded, it wants
        each tensor of its state."""
        self.backend.reshard()
        groups = self.optimizer.param_groups
        own_params = [group["params"] for group in groups]
        stepped_groups = self.backend.stepped_groups()
        own_grads = {tensor: tensor.grad for tensor in itertools.chain(*stepped_groups)}
        for group, tensors in zip(groups, stepped_groups, strict=True):
            group["params"] = tensors
        for tensor in own_grads:
            tensor.grad = torch.ones_like(tensor)

        optim.step_without_hooks(self.optimizer)

        for group, tensors in zip(groups, own_params, strict=True):
            group["params"] = tensors
        for tensor, grad in own_grads.items():
            tensor.grad = grad

    def _restore_all_but_per_element(
        self, checkpoint: Checkpoint, stepped_tensors: dict[str, Tensor], stored: dict[str, State]
    ) -> list[tuple[str, str]]:
        """Per-element tensors are left as zeros for the backend to fill. Returns their weights' names and slots."""
        per_element = []
        done: set[Tensor] = set()
        for name, stepped in stepped_tensors.items():
            made = self.optimizer.state[stepped]
            missing = sorted(made.keys() - stored[name].keys())
            if missing and stored[name]:  # a weight that was never stepped has no state at all
                raise _another_optimizer(checkpoint, f"it kept no {missing[0]}")
            state = {}
            for slot, entry in stored[name].items():
                has_weights_shape = isinstance(entry, dict) and entry.get("shape") == list(self.backend.shapes[name])
                if has_weights_shape and (made.get(slot) is None or _is_per_element(made[slot], stepped)):
                    per_element.append((name, slot))
                    state[slot] = made.get(slot) if stepped in done else torch.zeros_like(stepped, dtype=_dtype(entry))
                else:
                    state[slot] = _decode(entry, made.get(slot), checkpoint, stepped)
            if stepped in done and not _is_same(state, made):  # under ZeRO, many weights share one flat tensor
                raise InputError(
                    f"In {checkpoint.path}, the weights of a group differ in their optimizer's step count or the "
                    "like, and DeepSpeed keeps one for them all. Use --backend ddp or fsdp."
                )
            self.optimizer.state[stepped] = state
            done.add(stepped)
        return per_element


def _state_among(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in NOT_STATE and optim.is_storable(value)}


def _may_have_changed(key: str, value: Any, as_built: dict[str, Any]) -> bool:
    return key not in as_built or not _is_same(value, as_built[key])


def _is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        return torch.equal(optim.whole(one).cpu(), optim.whole(other).cpu())
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other)


def _is_per_element(value: Any, stepped: Tensor) -> bool:
    """Whether it is shaped and sharded as the tensor that the optimizer updates."""
    if not isinstance(value, Tensor) or value.shape != stepped.shape:
        return False
    return getattr(value, "placements", None) == getattr(stepped, "placements", None)


# --- Values as JSON. What JSON lacks is an object that names its kind ------------------------------


def _encode(value: Any, key: str, gatherers: Gatherers) -> Any:
    if isinstance(value, Tensor):
        gatherers[key] = lambda: optim.whole(value)
        return _tensor_entry(key, value.shape, value.dtype)
    if isinstance(value, dict):
        return {"dict": {name: _encode(item, f"{key}.{name}", gatherers) for name, item in value.items()}}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{key}.{number}", gatherers) for number, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else {"list": items}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _decode(entry: Any, made: Any, checkpoint: Checkpoint, weight: Tensor) -> Any:
    """`made` is what the optimizer itself has put in this place, if anything. A tensor is placed as that is."""
    if not isinstance(entry, dict):
        return entry
    if "float" in entry:
        return float(entry["float"])
    if "tensor" in entry:
        values = _read(entry, checkpoint)
        return optim.laid_out_like(made, values) if isinstance(made, Tensor) else optim.placed_beside(weight, values)
    if "dict" in entry:
        made_items = made if isinstance(made, dict) else {}
        return {name: _decode(item, made_items.get(name), checkpoint, weight) for name, item in entry["dict"].items()}
    ((kind, entries),) = entry.items()
    made_items = dict(enumerate(made)) if isinstance(made, list | tuple) else {}
    items = [_decode(item, made_items.get(number), checkpoint, weight) for number, item in enumerate(entries)]
    return tuple(items) if kind == "tuple" else items


def _tensor_entry(key: str, shape: torch.Size, dtype: torch.dtype) -> State:
    return {"tensor": key, "shape": list(shape), "dtype": str(dtype).removeprefix("torch.")}


def _dtype(entry: State) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, entry["dtype"])
    return dtype


def _read(entry: State, checkpoint: Checkpoint) -> Tensor:
    return checkpoint.tensor(entry["tensor"], entry["shape"], _dtype(entry))
