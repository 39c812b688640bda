"""Weights in 4 or 8 bits, and products with them. All three formats are bitsandbytes'.

nf4 and fp4 have a scale for each 64 values; doubly quantised, those are in 8 bits, which makes 4.13 bits
a value in all. int8 has a scale for each row.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loratrain.fused.launching import ceil_div, kernel
from loratrain.fused.products import product

if TYPE_CHECKING:
    import triton.language as tl


def quantise(weight: Tensor, kind: str, double: bool, device: torch.device) -> tuple[Tensor, list[Tensor]]:
    if kind == "int8":
        values = weight.to(device, torch.float32)
        peaks = values.abs().amax(1, keepdim=True).clamp_(min=1e-30)
        return (values * (127 / peaks)).round_().to(torch.int8).flatten(), [peaks / 127]
    from loratrain.fused.bnb import functional as bnb

    # In slices, since the CPU kernel takes many times its input in memory.
    slices = (part.to(device, torch.float32) for part in weight.reshape(-1).split(2**20))
    parts = [bnb.quantize_4bit(part, blocksize=64, quant_type=kind) for part in slices]
    codes = torch.cat([codes.flatten() for codes, _ in parts])
    scales = torch.cat([state.absmax for _, state in parts])
    if not double:
        return codes, [scales]
    offset = scales.mean()
    # Left to itself, bitsandbytes keeps this table on the first device that it meets, which in a trace has no values.
    scale_codes, state = bnb.quantize_blockwise(scales - offset, _scale_levels().to(device, copy=True), blocksize=256)
    return codes, [scale_codes, state.absmax, state.code, offset]


@functools.cache
def _scale_levels() -> Tensor:
    """What each of a scale's 256 codes stands for."""
    from loratrain.fused.bnb import functional as bnb

    with torch.device("cpu"):
        values: Tensor = bnb.create_dynamic_map()
    return values


def dequantise(
    codes: Tensor, scales: Sequence[Tensor], kind: str, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    if kind == "int8":
        return codes.view(torch.int8).view(shape).to(dtype).mul_(scales[0])
    from loratrain.fused.bnb import functional as bnb

    absmax = scales[0]
    if len(scales) > 1:
        absmax = bnb.dequantize_blockwise(absmax, absmax=scales[1], code=scales[2], blocksize=256) + scales[3]
    state = bnb.QuantState(absmax, torch.Size(shape), blocksize=64, quant_type=kind, dtype=dtype)
    weight: Tensor = bnb.dequantize_4bit(codes.view(-1, 1), state)
    return weight


def quantised_product(
    x: Tensor,
    codes: Tensor,
    scales: Sequence[Tensor],
    kind: str,
    width: int,
    dtype: torch.dtype,
    *,
    forward: bool,
    triton: bool,
    add_to: Tensor | None = None,
) -> Tensor:
    """add_to + x Wᵀ, or in backward add_to + x W: [T, width]. W is dequantised to `dtype` for this one product."""
    if torch.compiler.is_compiling():
        y: Tensor = _opaque_product(x, codes, scales, kind, width, forward, dtype, triton)
    else:
        shape = (width, x.shape[-1]) if forward else (x.shape[-1], width)
        weight = (triton_dequantise if triton else dequantise)(codes, scales, kind, shape, dtype)
        matrix = weight.T if forward else weight
        if dtype == x.dtype:
            return product(x, matrix, add_to)
        y = product(x.to(dtype), matrix).to(x.dtype)
    return y if add_to is None else add_to.add_(y)


def product_on_codes(x: Tensor, codes: Tensor, scales: Sequence[Tensor], kind: str, width: int) -> Tensor:
    """x Wᵀ for nf4 and fp4. On a card and for a few tokens, bitsandbytes does that without ever writing W."""
    import loratrain.fused.bnb  # noqa: F401  it registers the operator

    absmax = scales[0]
    nested = {}
    if len(scales) > 1:
        absmax = scales[1]
        nested = {"absmax_8bit": scales[0], "absmax_code": scales[2], "absmax_offset": scales[3]}
    y: Tensor = torch.ops.bitsandbytes.gemm_4bit(x, codes.view(-1, 1), (width, x.shape[-1]), absmax, 64, kind, **nested)
    return y


# An operator, so that torch.compile can't look inside and keep forward's dequantised W for backward.
@torch.library.custom_op("loratrain::quantised_product", mutates_args=())
def _opaque_product(
    x: Tensor,
    codes: Tensor,
    scales: Sequence[Tensor],
    kind: str,
    width: int,
    forward: bool,
    dtype: torch.dtype,
    triton: bool,
) -> Tensor:
    return quantised_product(x, codes, scales, kind, width, dtype, forward=forward, triton=triton)


@_opaque_product.register_fake
def _product_shape(x: Tensor, codes: Tensor, scales: Any, kind: str, width: int, *others: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], width)


def triton_dequantise(
    codes: Tensor, scales: Sequence[Tensor], kind: str, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """`dequantise` for nf4 and fp4, doubly quantised or not, in one launch."""
    weight = codes.new_empty(shape, dtype=dtype)
    outer_scales, scale_levels, offset = scales[1:] or (None, None, None)
    blocks = 32
    _dequantise(
        (ceil_div(weight.numel(), 64 * blocks),),
        warps=4,
        codes=codes.contiguous(),
        levels=levels(kind, codes.device),
        scales=scales[0].contiguous(),
        outer_scales=outer_scales,
        scale_levels=scale_levels,
        offset=offset,
        weight=weight,
        size=weight.numel(),
        code_bytes=codes.numel(),
        BLOCKS=blocks,
    )
    return weight


@functools.cache
def levels(kind: str, device: torch.device) -> Tensor:
    """What each of the 16 codes stands for."""
    from loratrain.fused.bnb import functional as bnb

    values: Tensor = bnb.get_4bit_type(kind, device="cpu")
    return values.to(device)


@kernel(writes=("weight",))
def _dequantise(
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    outer_scales: tl.tensor,
    scale_levels: tl.tensor,
    offset: tl.tensor,
    weight: tl.tensor,
    size: tl.tensor,
    code_bytes: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """A block is 64 values in 32 bytes, the first of each two in the high half of its byte."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    real = block * 64 < size
    scale = tl.load(scales + block, real, other=0)
    if outer_scales is not None:
        outer = tl.load(outer_scales + block // 256, real, other=0.0)
        scale = tl.load(scale_levels + scale.to(tl.int32)) * outer + tl.load(offset)

    byte = block * 32 + tl.arange(0, 32)[None, :]
    pairs = tl.load(codes + byte, byte < code_bytes, other=0).to(tl.int32)
    values = tl.interleave(tl.load(levels + (pairs >> 4)), tl.load(levels + (pairs & 15)))
    place = block * 64 + tl.arange(0, 64)[None, :]
    tl.store(weight + place, values * scale, place < size)
