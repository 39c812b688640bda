"""A mixture of experts, in an MLP's place."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from loratrain import fused
from loratrain.fused.activations import TritonGlu
from loratrain.fused.experts import working_values
from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.layers.deferred import Deferred
from loratrain.layers.mlp import IN_TORCH, IN_TRITON, Activation
from loratrain.layers.norms import NoNorm, kept_by_norm
from loratrain.layers.routers import Gate, Router
from loratrain.layers.sublayer import FP32_BYTES, Memory, Setup, Sublayer
from loratrain.lora import Linear, Stack

ROUTING_BYTES = 40  # of one token in one expert: its weight, and its places before and after sorting


class _Kernel(NamedTuple):
    """An activation in Triton, and what its check at start-up is called and needs."""

    name: str
    step: fused.CheapStep
    sizes: dict[str, Any]


def _kernel_for(activation: Activation | fused.CheapStep) -> _Kernel | None:
    if isinstance(activation, str):
        return _Kernel(activation, IN_TRITON[activation], {})
    if isinstance(activation, fused.ClampedSwiglu):
        step = TritonGlu(gelu=False, clamped=activation)
        return _Kernel("clamped_swiglu", step, {"clamp": (activation.alpha, activation.limit)})
    return None


class Experts(Sublayer, UsesKernels):
    """The weighted sum of down(act(gate(x), up(x))) over the experts that the router chooses for each token."""

    load: Tensor | None = None  # [experts] once it is set, a training pass adds there how many tokens each got

    def __init__(
        self,
        *,
        width: int,
        hidden: int,  # of one expert
        router: Router,
        activation: Activation | fused.CheapStep = "swiglu",  # by its name, or a step of (gate, up)
        bias: bool = False,
        interleaved: bool = False,  # gate and up alternate in gate_up's outputs, and are not its halves
        transposed: bool = False,  # weights are stored [experts, in, out]
        shared: Sublayer | None = None,  # an expert that every token goes through, scaled by a sigmoid gate
        out_norm: nn.Module | None = None,  # of what is added to the residual stream
    ) -> None:
        super().__init__()
        if isinstance(activation, str) and activation not in IN_TRITON:
            raise ValueError(f"an expert's activation is one of {', '.join(IN_TRITON)} or a step, not {activation!r}")
        self.width = width
        self.hidden = hidden
        self.torch_step = IN_TORCH[activation] if isinstance(activation, str) else activation
        self.kernel = _kernel_for(activation)
        self.activation = self.torch_step
        self.interleaved = interleaved
        self.through_experts = fused.through_experts

        self.out_norm = out_norm or NoNorm()
        self.router = router
        self.gate_up = Stack(router.experts, width, 2 * hidden, bias, transposed)
        self.down = Stack(router.experts, hidden, width, bias, transposed)
        self.gate_up.per_token = self.down.per_token = router.per_token
        self.shared = shared
        self.shared_gate = Gate(width, 1) if shared else None

    def forward(self, x: Deferred, routed_by: Tensor | None = None) -> Tensor:
        """`routed_by` [T, width] is what the router reads, if not what the experts do."""
        normed = x.value()
        chosen, weights = self.router(normed if routed_by is None else routed_by)  # each [T, per_token]
        self.record_load(chosen)
        y = self.through_experts(
            normed, chosen, weights.to(normed.dtype), self.gate_up, self.down, self.activation, self.interleaved
        )
        if self.shared is not None and self.shared_gate is not None:
            y = y + torch.sigmoid(self.shared_gate(normed)) * self.shared(Deferred(fused.identity, [normed]))
        output: Tensor = self.out_norm(y)
        return output

    def record_load(self, chosen: Tensor) -> None:
        """Adds up over a pass's tiles. What backward computes again is not counted again."""
        if self.load is not None and self.training and torch.is_grad_enabled() and not ModuleTracker().is_bw:
            choices = chosen.flatten()
            self.load.scatter_add_(0, choices, torch.ones_like(choices))  # bincount would wait for the card

    # --- What it says of itself ---

    def stacks(self) -> list[Stack]:
        return [self.gate_up, self.down]

    def linears(self) -> list[Linear]:
        """Those that every token goes through."""
        if self.shared is None or self.shared_gate is None:
            return [self.router.logits]
        return [self.router.logits, self.shared_gate, *self.shared.linears()]

    def configure(self, fast: bool, norm: nn.Module) -> None:
        self.through_experts = fused.through_experts if fast else fused.through_experts_reference
        if self.shared is not None:
            self.shared.configure(fast, NoNorm())  # it gets the norm's output

    def kernels_wanted(self) -> KernelSizes:
        """None in place of an activation that a plugin has set."""
        if self.kernel and self.activation in (self.torch_step, self.kernel.step):
            return {self.kernel.name: {"mlp_width": self.hidden} | self.kernel.sizes}
        return {}

    def use_kernels(self, names: Collection[str]) -> None:
        if self.kernel and self.kernels_wanted():
            self.activation = self.kernel.step if self.kernel.name in names else self.torch_step

    def weight_count(self) -> int:
        return super().weight_count() + self.router.experts * self._weights_of_one()

    def active_weight_count(self) -> int:
        return super().weight_count() + self.router.per_token * self._weights_of_one()

    def _weights_of_one(self) -> int:
        return sum(stack.in_features * stack.out_features for stack in self.stacks())

    def memory(self, setup: Setup) -> Memory:
        value = setup.value_bytes
        per_token = self.router.per_token
        kept = 2 * self.width * value + self.width * kept_by_norm(self.out_norm, setup)  # the norm's input and output
        kept += self.router.experts * FP32_BYTES + per_token * self._kept_by_choice(setup)
        if setup.has_dropout:
            kept += self.width + per_token * self.hidden
        if self.shared is not None:
            kept += self.shared.memory(setup).kept  # it counts its input again, which is as large as its output
        on_cpu = setup.device == "cpu"
        working, fixed = working_values(
            self.width, self.hidden, self.router.experts, per_token, on_cpu=on_cpu, triton="grouped" in setup.kernels
        )
        return Memory(kept=kept, working=working * value, working_fixed=fixed * value)

    def _kept_by_choice(self, setup: Setup) -> int:
        """For one token in one expert."""
        values = 2 * self.hidden + 2 * setup.expert_rank  # gate, up, and the adapters' small products
        if not setup.fast:  # autograd keeps the expert's input, activation and output too
            values += 2 * self.width + 2 * self.hidden
        return values * setup.value_bytes + ROUTING_BYTES
