"""RMSNorm and LayerNorm, as cheap steps. Under autograd, the output of a torch step is its own reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loratrain.fused.launching import Kernel, as_rows, ceil_div, kernel, row_tiles
from loratrain.fused.steps import Gradients, Pullback, TritonStep

if TYPE_CHECKING:
    import triton.language as tl


def rms_norm(x: Tensor, weight: Tensor, *, eps: float, plus_one: bool = False) -> tuple[Tensor, Pullback]:
    inverse = (torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32) ** 2 / x.shape[-1] + eps).rsqrt()
    unit = x * inverse  # fp32
    gain = weight.float() + 1 if plus_one else weight.to(x.dtype)

    def pullback(grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.float().mul_(gain)
        along = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along, value=-1).mul_(inverse).to(x.dtype), None

    return (unit.to(gain.dtype) * gain).to(x.dtype), pullback


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> tuple[Tensor, Pullback]:
    weight = weight.to(x.dtype)
    bias = bias.to(x.dtype)
    output, mean, inverse = torch.native_layer_norm(x, weight.shape, weight, bias, eps)

    def pullback(grad: Tensor) -> tuple[Tensor, None, None]:
        wanted = [True, False, False]
        grads = torch.ops.aten.native_layer_norm_backward(grad, x, weight.shape, mean, inverse, weight, bias, wanted)
        return grads[0], None, None

    return output, pullback


@dataclass(frozen=True)
class TritonRmsNorm(TritonStep):
    """`rms_norm`, of x and a weight. It can also make the residual add that comes before it."""

    eps: float
    plus_one: bool = False

    def forward(self, *inputs: Tensor) -> Tensor:
        x, weight = inputs
        return self.add_forward(x, None, weight)[1]

    def backward(self, grad: Tensor, *inputs: Tensor) -> tuple[Tensor, Gradients]:
        x, weight = inputs
        output, grad_x = self.add_backward(grad, None, x, weight)
        return output, (grad_x, None)

    def add_forward(self, x: Tensor, added: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        """x + added, and its norm."""
        output = x.new_empty(x.shape)
        total = None if added is None else x.new_empty(x.shape)
        self._launch(_rms_norm_forward, weight, {"x": x, "added": added}, total=total, output=output)
        return x if total is None else total, output

    def add_backward(self, grad: Tensor, skipped: Tensor | None, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of x, and x's gradient. `skipped` is the part of it that went around the norm."""
        output = x.new_empty(x.shape)
        grad_x = x.new_empty(x.shape)
        inputs = {"x": x, "grad": grad, "skipped": skipped}
        self._launch(_rms_norm_backward, weight, inputs, output=output, grad_x=grad_x)
        return output, grad_x

    def _launch(self, run: Kernel, weight: Tensor, inputs: dict[str, Tensor | None], **outputs: Tensor | None) -> None:
        width = len(weight)
        flat = {name: None if values is None else as_rows(values) for name, values in inputs.items()}
        strides = {f"{name}_stride": 0 if values is None else values.stride(0) for name, values in flat.items()}
        rows = next(values.numel() for values in flat.values() if values is not None) // width
        tile_rows, tile_columns, warps = row_tiles(width)
        run(
            (ceil_div(rows, tile_rows),),
            warps=warps,
            **flat,
            **strides,
            **outputs,
            weight=weight.contiguous(),
            rows=rows,
            EPS=self.eps,
            PLUS_ONE=self.plus_one,
            WIDTH=width,
            ROWS=tile_rows,
            COLUMNS=tile_columns,
        )


@kernel(writes=("total", "output"))
def _rms_norm_forward(
    x: tl.tensor,
    added: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    x_stride: tl.tensor,
    added_stride: tl.tensor,
    rows: tl.tensor,
    EPS: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * x_stride + column, inside, other=0.0).to(tl.float32)
    if added is not None:
        values += tl.load(added + row * added_stride + column, inside, other=0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + column, rounded, inside)
        values = rounded.to(tl.float32)  # what backward will read
    gain = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    if PLUS_ONE:
        gain += 1.0
    inverse = tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / WIDTH + EPS)
    tl.store(output + row * WIDTH + column, values * inverse * gain, inside)


@kernel(writes=("output", "grad_x"))
def _rms_norm_backward(
    x: tl.tensor,
    grad: tl.tensor,
    skipped: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    grad_x: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    skipped_stride: tl.tensor,
    rows: tl.tensor,
    EPS: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * x_stride + column, inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    if PLUS_ONE:
        gain += 1.0
    inverse = tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / WIDTH + EPS)
    unit = values * inverse
    tl.store(output + row * WIDTH + column, unit * gain, inside)

    grad_unit = tl.load(grad + row * grad_stride + column, inside, other=0.0).to(tl.float32) * gain
    along = tl.sum(grad_unit * unit, axis=1)[:, None] / WIDTH
    result = (grad_unit - unit * along) * inverse
    if skipped is not None:
        result += tl.load(skipped + row * skipped_stride + column, inside, other=0.0).to(tl.float32)
    tl.store(grad_x + row * WIDTH + column, result, inside)
