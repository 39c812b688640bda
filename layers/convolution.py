"""Short causal convolutions over tokens, and LFM2's mixer, which is little more than one."""

import functools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from loratrain.fused import Pullback
from loratrain.fused.convolution import Boundaries, Convolve, convolve_last, convolve_reference
from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.layers.context import Context
from loratrain.layers.deferred import Deferred
from loratrain.layers.sublayer import Memory, Mixer, Setup
from loratrain.lora import Linear, frozen


class Convolution(nn.Module, UsesKernels):
    """Each channel's own weighted sum over a token and the few before it."""

    casts_weights = True

    def __init__(self, channels: int, taps: int, bias: bool = False) -> None:
        super().__init__()
        self.channels = channels
        self.taps = taps
        self.weight = frozen(torch.empty(channels, 1, taps))
        self.bias = frozen(torch.empty(channels)) if bias else None
        self.triton = False

    def bind(self, context: Context) -> Convolve:
        batch = context.batch
        make = functools.partial(Boundaries, batch.documents.bounds, len(batch.tokens), self.taps)
        return Convolve(context.shared((Boundaries, self.taps), make), self.triton)

    def reference(self, context: Context, x: Tensor) -> Tensor:
        return convolve_reference(context.batch.documents.lengths, x, self.weight, self.bias)

    def decode(self, context: Context, windows: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each row's last inputs [rows, taps, channels].

        With no `windows` yet, x holds whole prompts. After that it has one token of each row.
        """
        if windows is None:
            convolve = self.bind(context)
            return convolve(x, self.weight, self.bias), convolve.boundaries.last_windows(x)
        windows = torch.cat([windows[:, 1:], x[:, None]], dim=1)
        return convolve_last(windows, self.weight, self.bias), windows

    def kernels_wanted(self) -> KernelSizes:
        return {"convolution": {"width": self.channels, "taps": self.taps}}

    def use_kernels(self, names: Collection[str]) -> None:
        self.triton = "convolution" in names


class GatedConvolution(Mixer):
    """out(c * convolution(b * x)), where one linear layer makes b, c and x."""

    token_wise = ("project_inputs", "output")
    keeps_cache = True

    def __init__(self, *, width: int, taps: int, bias: bool = False) -> None:
        super().__init__()
        self.width = width
        self.fast = True
        self.convolution = Convolution(width, taps, bias)
        self.gates_and_input = Linear(width, 3 * width, bias)
        self.out = Linear(width, width, bias)

    def project_inputs(self, x: Deferred, angles: Tensor | None) -> tuple[Tensor, ...]:
        """The gate that comes after the convolution, and the convolution's input."""
        (projected,) = x.through([self.gates_and_input], self.project)
        before, after, values = projected.chunk(3, dim=1)
        return after, before * values

    def mix(self, attend: Callable[..., Tensor], *inputs: Tensor) -> Sequence[Tensor]:
        gate, gated = inputs
        return gate, attend(gated)

    def output(self, gate: Tensor, convolved: Tensor) -> Tensor:
        return self.project([self.out], _multiply, gate, convolved)[0]

    def bind(self, context: Context, layer: int) -> Callable[..., Tensor]:
        own = self.convolution
        if context.cache is not None:
            return functools.partial(self._decode, context, context.cache.states, layer)
        if not self.fast:
            return functools.partial(own.reference, context)
        convolve = own.bind(context)
        return lambda x: convolve(x, own.weight, own.bias)  # which are whole only within the block's forward

    def _decode(self, context: Context, states: dict[int, tuple[Tensor, ...]], layer: int, x: Tensor) -> Tensor:
        (windows,) = states.get(layer, (None,))
        convolved, windows = self.convolution.decode(context, windows, x)
        states[layer] = (windows,)
        return convolved

    # --- What it says of itself ---

    def configure(self, fast: bool, norm: nn.Module) -> None:
        super().configure(fast, norm)
        self.fast = fast

    def state_bytes(self, value_bytes: int) -> int:
        return self.convolution.taps * self.width * value_bytes

    def mixed_values(self) -> int:
        return 2 * self.width  # with the gate

    def memory(self, setup: Setup) -> Memory:
        row = self.width * setup.value_bytes
        kept = 5 * row + self.kept_by_linears(setup)  # the input, b, c, x and the convolution's output
        if not setup.fused:
            kept += row
        return Memory(kept=kept, working=8 * row)  # the gradients of b, c and x, apart and then side by side


def _multiply(a: Tensor, b: Tensor) -> tuple[Tensor, Pullback]:
    return a * b, lambda grad: (grad * b, grad.mul_(a))
