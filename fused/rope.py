"""Rotary positions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loratrain.fused.launching import TILE, as_rows, ceil_div, kernel, next_power_of_two

if TYPE_CHECKING:
    import triton.language as tl


def rotate_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates each pair (x[i], x[i + D/2]). x is [T, heads, D]; cos and sin are [T, 1, D/2]."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _Rotate.rotation(x, cos, sin, 1)
    rotated: Tensor = _Rotate.apply(x, cos, sin)
    return rotated


class _Rotate(torch.autograd.Function):
    """Backward is the same rotation the other way."""

    @staticmethod
    def rotation(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        half = x.shape[-1] // 2
        rotated = x * torch.cat([cos, cos], dim=-1)
        rotated[..., :half].addcmul_(x[..., half:], sin, value=-direction)
        rotated[..., half:].addcmul_(x[..., :half], sin, value=direction)
        return rotated

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _Rotate.rotation(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _Rotate.rotation(grads[0], cos, sin, -1), None, None


def triton_rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`rotate` of both in one launch. Values of a head past those that cos and sin cover stay as they are."""
    rotated: tuple[Tensor, Tensor] = _TritonRotate.apply(q, k, cos, sin)
    return rotated


class _TritonRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _launch(q, k, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_launch(grads[0], grads[1], cos, sin, direction=-1), None, None


def _launch(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    q, k = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k))
    cos = as_rows(cos)
    sin = as_rows(sin)
    q_out = q.new_empty(q.shape)
    k_out = k.new_empty(k.shape)
    rows, heads, size = q.shape
    half = cos.shape[1]
    tile_rows = max(1, TILE // 2 // next_power_of_two(size))
    _rotate(
        (ceil_div(rows, tile_rows), heads + k.shape[1]),
        warps=4,
        q=q,
        k=k,
        cos=cos,
        sin=sin,
        q_out=q_out,
        k_out=k_out,
        q_stride=q.stride(0),
        q_head_stride=q.stride(1),
        k_stride=k.stride(0),
        k_head_stride=k.stride(1),
        cos_stride=cos.stride(0),
        sin_stride=sin.stride(0),
        rows=rows,
        DIRECTION=direction,
        HEADS=heads,
        KV_HEADS=k.shape[1],
        SIZE=size,
        HALF=half,
        ROWS=tile_rows,
        COLUMNS=next_power_of_two(half),
        REST_COLUMNS=next_power_of_two(size - 2 * half),
    )
    return q_out, k_out


@kernel(writes=("q_out", "k_out"))
def _rotate(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_stride: tl.tensor,
    rows: tl.tensor,
    DIRECTION: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    REST_COLUMNS: tl.constexpr,
) -> None:
    """A program takes one head of some tokens. The keys' heads are numbered after the queries'."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.program_id(1).to(tl.int64)
    if head < HEADS:
        source = q + row * q_stride + head * q_head_stride
        target = q_out + (row * HEADS + head) * SIZE
    else:
        source = k + row * k_stride + (head - HEADS) * k_head_stride
        target = k_out + (row * KV_HEADS + head - HEADS) * SIZE

    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < HALF)
    cosine = tl.load(cos + row * cos_stride + column, inside, other=0.0).to(tl.float32)
    sine = tl.load(sin + row * sin_stride + column, inside, other=0.0).to(tl.float32) * DIRECTION
    first = tl.load(source + column, inside, other=0.0).to(tl.float32)
    second = tl.load(source + HALF + column, inside, other=0.0).to(tl.float32)
    tl.store(target + column, first * cosine - second * sine, inside)
    tl.store(target + HALF + column, second * cosine + first * sine, inside)

    if SIZE > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, REST_COLUMNS)[None, :]
        in_rest = (row < rows) & (rest < SIZE)
        tl.store(target + rest, tl.load(source + rest, in_rest), in_rest)
