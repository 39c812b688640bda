"""The feed-forward half of a block."""

from collections.abc import Collection
from typing import Literal

from torch import Tensor

from loratrain import fused
from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.layers.deferred import Deferred
from loratrain.layers.norms import NoNorm, Norm, kept_by_norm
from loratrain.layers.sublayer import Memory, Setup, Sublayer
from loratrain.lora import Linear

Activation = Literal["swiglu", "geglu", "gelu"]  # gelu, here and in geglu, is the tanh approximation
IN_TORCH: dict[str, fused.CheapStep] = {"swiglu": fused.swiglu, "geglu": fused.geglu, "gelu": fused.gelu}
IN_TRITON: dict[str, fused.CheapStep] = {"swiglu": fused.triton_swiglu, "geglu": fused.triton_geglu}


class MLP(Sublayer, UsesKernels):
    """down(act(gate(x)) * up(x)), or with no gate down(gelu(up(x)))."""

    token_wise = ("forward",)

    def __init__(
        self,
        *,
        width: int,
        hidden: int,
        activation: Activation = "swiglu",
        out_norm: Norm | None = None,  # of what is added to the residual stream
        up_bias: bool = False,  # the gate's too
        down_bias: bool = False,
        joined: bool = False,  # gate and up are stored as one layer
        transposed: bool = False,  # weights are stored [in, out]
    ) -> None:
        super().__init__()
        if activation not in IN_TORCH:
            raise ValueError(f"an MLP's activation is one of {', '.join(IN_TORCH)}, not {activation!r}")
        self.width = width
        self.hidden = hidden
        self.kind = activation
        self.activation = IN_TORCH[activation]
        self.gated = activation != "gelu"
        self.joined = joined and self.gated

        self.out_norm = out_norm or NoNorm()
        if self.joined:
            self.gate_up = Linear(width, 2 * hidden, up_bias, transposed)
        else:
            if self.gated:
                self.gate = Linear(width, hidden, up_bias, transposed)
            self.up = Linear(width, hidden, up_bias, transposed)
        self.down = Linear(hidden, width, down_bias, transposed)

    def forward(self, x: Deferred) -> Tensor:
        hidden = x.through(self.input_layers(), self.project)  # gate and up: each [T, hidden]
        if self.joined:
            hidden = hidden[0].chunk(2, dim=-1)
        (projected,) = self.project([self.down], self.activation, *hidden)
        normed: Tensor = self.out_norm(projected)
        return normed

    # --- What it says of itself ---

    def input_layers(self) -> list[Linear]:
        if self.joined:
            return [self.gate_up]
        return [self.gate, self.up] if self.gated else [self.up]

    def linears(self) -> list[Linear]:
        return [*self.input_layers(), self.down]

    def kernels_wanted(self) -> KernelSizes:
        """None in place of an activation that a plugin has set."""
        if self.gated and self.activation in (IN_TORCH[self.kind], IN_TRITON[self.kind]):
            return {self.kind: {"mlp_width": self.hidden}}
        return {}

    def use_kernels(self, names: Collection[str]) -> None:
        if self.kernels_wanted():
            self.activation = IN_TRITON[self.kind] if self.kind in names else IN_TORCH[self.kind]

    def memory(self, setup: Setup) -> Memory:
        value = setup.value_bytes
        before_activation = 2 * self.hidden if self.gated else self.hidden
        kept = (self.width + before_activation) * value + self.kept_by_linears(setup)
        kept += self.width * kept_by_norm(self.out_norm, setup)
        arrays = 4 if self.kind in setup.kernels else 5  # the output, three gradients, and in torch the activation
        return Memory(
            kept=kept,
            working=(arrays * self.hidden + 3 * self.width) * value,
            working_fixed=self.hidden * self.width * value,  # a dequantised or widened weight
        )
