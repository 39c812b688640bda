"""What the loop, the checkpoints and the plugins need of a backend, and how it is done where nothing is sharded."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loratrain import InputError, lora, optim, pretrained, suggestion
from loratrain.backends import muon, optimizer_trial
from loratrain.backends.ranks import Ranks
from loratrain.config import Config
from loratrain.fused.projection import forget_casts

# Given the trainable weights by name, returns a plugin's optimizer, or None for ours.
OptimizerBuilder = Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer | None]


class Backend:
    """All ranks call its methods together. Tensors go in and out whole and by name, however they are sharded."""

    model: Any  # wrapped
    base_dtype: torch.dtype | None  # of the frozen weights, or None to keep each as stored; set it before `wrap`
    base_shards = 1  # over how many ranks the frozen base is spread
    unscale = 1.0  # turns the gradients, as the backend has reduced them, into the true ones
    has_plugin_optimizer = False
    muon_names: frozenset[str] = frozenset()  # of the weights that our Muon steps, which have no second moment

    def __init__(self, config: Config, ranks: Ranks, build_optimizer: OptimizerBuilder) -> None:
        self.config = config
        self.ranks = ranks
        self.build_optimizer = build_optimizer

    # --- Wrapping

    def wrap(self, model: Any) -> None:
        """Brings the model into memory, and gives it an optimizer."""
        self.unwrapped = model
        self.shapes = {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}
        hidden = muon.hidden_matrices(model) if self.config.optim.type == "muon" else []  # while they have shapes
        self.model = self.place(model) or model
        self.trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        supplied = self.plugin_optimizer()
        self.has_plugin_optimizer = supplied is not None
        self.muon_names = frozenset(() if supplied else hidden)
        self.optimizer = supplied or self.own_optimizer()
        self.apply_lora_plus()
        self.start_optimizer()
        if isinstance(self.optimizer, muon.Muon):
            self.optimizer.layout = self.muon_layout()

    def place(self, model: Any) -> Any:
        """Reads the mapped base. A backend that shards does so a block at a time. May return a wrapper."""
        self.materialise(model)

    def materialise(self, module: nn.Module) -> None:
        pretrained.materialise(module.modules(), self.base_dtype, self.ranks.device, self.ranks.device)

    def own_optimizer(self) -> torch.optim.Optimizer:
        flags = self.config.optim
        if flags.type != "muon":
            return optim.adamw(flags, self.trainable, self.shapes)
        hidden = {name: weight for name, weight in self.trainable.items() if name in self.muon_names}
        others = {name: weight for name, weight in self.trainable.items() if name not in self.muon_names}
        groups = [group | {"orthogonalised": True} for group in optim.groups_by_decay(flags, hidden, self.shapes)]
        groups += optim.groups_by_decay(flags, others, self.shapes)
        # bf16 is slow on a CPU. And it magnifies the rounding in which backends differ, so fp32 runs avoid it.
        in_bf16 = self.ranks.device.type == "cuda" and self.base_dtype == torch.bfloat16
        return muon.Muon(groups, flags, self.ranks.device, torch.bfloat16 if in_bf16 else torch.float32)

    def apply_lora_plus(self) -> None:
        """As in PEFT, the vectors that are trained beside an adapter share B's rate."""
        ratio = self.config.lora.plus
        if ratio == 1 or self.config.trains_all_weights:
            return
        layers = lora.adaptable(dict(self.unwrapped.named_modules())).values()
        faster: set[Tensor] = {layer.lora_B for layer in layers if layer.lora_B is not None}
        faster |= {weight for name, weight in self.trainable.items() if len(self.shapes[name]) == 1}
        optim.multiply_rates(self.optimizer, faster, ratio)

    def start_optimizer(self) -> None:
        """For a library that takes the optimizer over, once its groups are settled."""

    def plugin_optimizer(self) -> torch.optim.Optimizer | None:
        optimizer = self.build_optimizer(dict(self.trainable))
        if optimizer is not None:
            # DeepSpeed drops empty groups, and a group must have the same number under each backend.
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
            self.check_optimizer(optimizer)
        return optimizer

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Refuses a plugin's optimizer that would not train or resume rightly under this backend."""
        optimizer_trial.check_whole(optimizer)

    def close(self) -> None:
        """For a process that goes on after the run: has the library let go of the model and the process groups."""

    # --- A step

    def begin_pass(self, last: bool) -> None:
        """Before each training forward: gradients need to be exchanged only in a step's last pass."""

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        """Gradients add up over a step's passes and over the ranks."""
        self.unscale = self.ranks.world_size / loss_scale  # each library averages over the ranks, where we want a sum
        (loss * loss_scale).backward()

    def step(self) -> float:
        """Clips and updates, unless the gradient is not finite. Returns its norm before clipping."""
        grads = self._grads()
        norm = float(optim.whole(nn.utils.get_total_norm(grads, foreach=True))) * self.unscale
        if math.isfinite(norm):
            limit = self.config.optim.clip or math.inf
            factor = min(1.0, limit / (norm + 1e-6)) * self.unscale
            if factor != 1:
                torch._foreach_mul_(grads, factor)
            self.optimizer.step()
        self.optimizer.zero_grad()
        forget_casts()
        return norm

    def _grads(self) -> list[Tensor]:
        return [weight.grad for weight in self.trainable.values() if weight.grad is not None]

    # --- Weights

    def own_name(self, name: str) -> str:
        """The key in `trainable` of a weight, for any attribute path that leads to it."""
        if name in self.trainable:
            return name
        with contextlib.suppress(AttributeError):
            wanted = self.unwrapped.get_parameter(name)
            # Not among `trainable`'s values: while FSDP has a module gathered, that holds other Parameters.
            for own, weight in self.unwrapped.named_parameters():
                if weight is wanted and own in self.trainable:
                    return str(own)
        raise InputError(f"A plugin asked for {name}, which is no trainable weight.{suggestion(name, self.trainable)}")

    def get(self, names: Sequence[str], slot: str) -> list[Any]:
        """Whole tensors. `slot` is "weight", or the key of a per-element tensor in the optimizer's state."""
        return self.gather([self._slot(name, slot) for name in names])

    def set(self, name: str, slot: str, values: Tensor) -> None:
        self.fill(self._slot(name, slot), values)

    def _slot(self, name: str, slot: str) -> Any:
        weight = self.trainable[name]
        return weight.data if slot == "weight" else self.optimizer.state[weight][slot]

    def gather(self, tensors: list[Any]) -> list[Tensor]:
        """The whole of tensors that are sharded as the weights are."""
        return tensors

    def fill(self, tensor: Any, values: Tensor) -> None:
        """Copies this rank's part of the whole `values` into such a tensor."""
        tensor.copy_(values)

    def gathered_bytes(self) -> int:
        """Of the sharded weights, once they are whole."""
        return 0

    def reshard(self) -> None:
        """Lets go of gathered copies, which would not see a change to the weights."""

    def keep_gathered(self, keep: bool) -> None:
        """While this is on, a pass without gradients leaves what it has gathered for the next."""

    def set_weights(self, weights: dict[str, Tensor]) -> None:
        self.reshard()
        forget_casts()
        for name, values in weights.items():
            self.set(self.own_name(name), "weight", values)

    def own_weights(self) -> list[Tensor]:
        """This rank's part of each trainable weight, where the next pass will read it."""
        self.reshard()
        forget_casts()
        return [self.own_part(weight) for weight in self.trainable.values()]

    def own_part(self, weight: Any) -> Any:
        return optim.local(weight.data)

    # --- Gradients, between a step's last backward and `step`

    def check_gradient_access(self) -> None:
        """Refuses settings under which the next three would not work."""

    def unscale_gradients(self) -> None:
        """`step` does this together with the clipping, so it is needed only where a plugin looks."""
        if self.unscale != 1:
            torch._foreach_mul_(self._grads(), self.unscale)
            self.unscale = 1.0

    def get_gradients(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Copies. A weight that the loss did not depend on may be left out."""
        grads = {name: self.trainable[name].grad for name in names if self.trainable[name].grad is not None}
        gathered = self.gather(list(grads.values()))
        return {name: grad.clone() for name, grad in zip(grads, gathered, strict=True)}

    def set_gradient(self, name: str, values: Tensor) -> None:
        weight = self.trainable[name]
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        self.fill(weight.grad, values)

    # --- The optimizer's state

    def stepped_tensors(self) -> dict[str, Tensor]:
        """For each weight, the tensor that the optimizer updates, and under which it keeps the weight's state."""
        return dict(self.trainable)

    def stepped_groups(self) -> list[list[Tensor]]:
        """Those tensors, by the optimizer's groups."""
        return [group["params"] for group in self.optimizer.param_groups]

    def muon_layout(self) -> muon.Layout:
        """Which part of each of Muon's weights this rank steps."""
        shapes = {self.trainable[name]: self.shapes[name] for name in self.muon_names}
        return muon.Layout({weight: [muon.Part(shape, 0, shape.numel())] for weight, shape in shapes.items()})

    def link_state(self) -> None:
        """Lets `get` and `set` find tensors that are new in the optimizer's state."""

    def moments(self, updates: int, loading: bool) -> contextlib.AbstractContextManager[None]:
        """Within this, `get` and `set` reach the moments of our AdamW or Muon."""
        return self.full_moments(self.trainable.values(), updates, loading)

    def full_moments(
        self, stepped: Iterable[Tensor], updates: int, loading: bool
    ) -> contextlib.AbstractContextManager[None]:
        with_one_moment = self.optimizer.layout.parts.keys() if isinstance(self.optimizer, muon.Muon) else ()
        return optim.full_moments(self.optimizer, stepped, updates, loading, with_one_moment)
