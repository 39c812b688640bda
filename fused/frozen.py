"""The frozen half of a linear layer: its weight, dense or quantised to 4 or 8 bits, and the products with it."""

from collections.abc import Collection, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.fused.products import product
from loratrain.fused.quantised import dequantise, product_on_codes, quantise, quantised_product, triton_dequantise

InDecoding = Literal["dequantised", "codes"]  # once, and kept; or not at all, by a kernel that reads 4-bit codes
MOST_TOKENS_ON_CODES = 128  # more are whole prompts, which repay dequantising


def frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


class FrozenWeight(nn.Module, UsesKernels):
    """A module whose weight may be quantised.

    Quantised, `weight` holds the codes as flat bytes, which FSDP and ZeRO-3 shard like any other parameter,
    and every rank keeps all the scales. It is dequantised for each product, in backward again.
    """

    def __init__(self, shape: tuple[int, ...], bias: bool, transposed: bool) -> None:
        super().__init__()
        self.in_features = shape[-1]
        self.out_features = shape[-2]
        self.transposed = transposed  # Hugging Face stores this weight as [in, out]
        self.weight = frozen(torch.empty(shape))
        self.bias = frozen(torch.empty(shape[:-1])) if bias else None
        self.quant = "none"  # what the weight is in, or will be in once it is read
        self.double_quant = True
        self.scale_count = 0  # 0 until it is quantised
        self.compute_dtype: torch.dtype | None = None
        self.triton = False  # our kernel dequantises, and not bitsandbytes

    def take_codes(self, codes: Tensor, scales: Sequence[Tensor]) -> None:
        self.weight = frozen(codes.flatten().view(torch.uint8))
        self.scale_count = len(scales)
        for number, values in enumerate(scales):
            self.register_buffer(f"scales_{number}", values, persistent=False)

    def scales(self) -> list[Tensor]:
        return [getattr(self, f"scales_{number}") for number in range(self.scale_count)]

    def kernels_wanted(self) -> KernelSizes:
        if self.quant not in ("nf4", "fp4", "mxfp4"):
            return {}
        is_double = self.scale_count > 1 if self.scale_count else self.double_quant
        return {"dequantise": {"four_bits": ((self.quant, is_double),)}}

    def use_kernels(self, names: Collection[str]) -> None:
        self.triton = "dequantise" in names and "dequantise" in self.kernels_wanted()


class FrozenLinear(FrozenWeight):
    """x Wᵀ + bias."""

    def __init__(self, in_features: int, out_features: int, bias: bool, transposed: bool = False) -> None:
        super().__init__((out_features, in_features), bias, transposed)
        self.in_decoding: InDecoding | None = None
        self.dequantised: Tensor | None = None

    def decode_by(self, way: InDecoding | None) -> None:
        """How a quantised W is multiplied with a few tokens at a time, until this is called with None."""
        self.in_decoding = way
        self.dequantised = None

    def base(self, x: Tensor) -> Tensor:
        """The reference, under autograd."""
        dtype = self.compute_dtype or x.dtype
        weight = self._kept(self.weight, dtype) if self.in_decoding == "dequantised" else self.dense(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        return F.linear(x.to(dtype), weight, bias).to(x.dtype)

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.quant == "none":
            return self.weight.to(dtype)
        return dequantise(self.weight, self.scales(), self.quant, (self.out_features, self.in_features), dtype)

    def as_trained(self) -> Tensor:
        """W in fp32 as training sees it: rounded by its quantisation, even if that is yet to be done."""
        if self.quant == "none" or self.scale_count:
            return self.dense(torch.float32)
        codes, scales = quantise(self.weight, self.quant, self.double_quant, self.weight.device)
        return dequantise(codes, scales, self.quant, (self.out_features, self.in_features), torch.float32)

    def quantise_on(self, device: torch.device) -> None:
        if self.quant != "none" and not self.scale_count:
            self.take_codes(*quantise(self.weight, self.quant, self.double_quant, device))

    # For fused.project, outside autograd. The weight is handed in: backward must use the one that it saved.

    def base_forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._forward_onto(x, weight, None)

    def add_base_forward(self, x: Tensor, weight: Tensor, add_to: Tensor | None) -> Tensor:
        """add_to + base_forward, within the one product unless a subclass has a base_forward of its own."""
        if type(self).base_forward is FrozenLinear.base_forward:
            return self._forward_onto(x, weight, add_to)
        y = self.base_forward(x, weight)
        return y if add_to is None else add_to.add_(y)

    def base_backward(self, grad: Tensor, weight: Tensor, add_to: Tensor | None) -> Tensor:
        if self.quant == "none":
            return product(grad, weight, add_to)
        return self._quantised_product(grad, weight, add_to, forward=False)

    def _forward_onto(self, x: Tensor, weight: Tensor, add_to: Tensor | None) -> Tensor:
        if self.quant == "none":
            y = product(x, weight.T, add_to)
        elif self.in_decoding == "dequantised" or (self.in_decoding == "codes" and len(x) <= MOST_TOKENS_ON_CODES):
            y = self._decoding_product(x, weight, add_to)
        else:
            y = self._quantised_product(x, weight, add_to, forward=True)
        return y if self.bias is None else y.add_(self.bias)

    def _decoding_product(self, x: Tensor, codes: Tensor, add_to: Tensor | None) -> Tensor:
        """A kept W rounds as in `quantised_product`, so that no answer depends on how much memory was free."""
        dtype = self.compute_dtype or x.dtype
        if self.in_decoding == "codes":
            y = product_on_codes(x.to(dtype), codes, self.scales(), self.quant, self.out_features)
        elif dtype == x.dtype:
            return product(x, self._kept(codes, dtype).T, add_to)
        else:
            y = product(x.to(dtype), self._kept(codes, dtype).T)
        return y.to(x.dtype) if add_to is None else add_to.add_(y.to(x.dtype))

    def _kept(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        if self.dequantised is None:  # not before now: a sharded weight is whole only within its block's forward
            expand = triton_dequantise if self.triton else dequantise
            self.dequantised = expand(codes, self.scales(), self.quant, (self.out_features, self.in_features), dtype)
        return self.dequantised

    def _quantised_product(self, x: Tensor, codes: Tensor, add_to: Tensor | None, *, forward: bool) -> Tensor:
        width = self.out_features if forward else self.in_features
        dtype = self.compute_dtype or x.dtype
        return quantised_product(
            x, codes, self.scales(), self.quant, width, dtype, forward=forward, triton=self.triton, add_to=add_to
        )
