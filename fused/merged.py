"""Products for decoding in fp32 on a CPU, where a pass is short and each operation's own cost counts.

Layers that share an input become one matrix, with their adapters merged in. That is sound only in fp32: half precision
would round a young adapter away.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loratrain.fused.products import FEW_FOR_ONEDNN, linear
from loratrain.fused.steps import CheapStep

USUAL_ROWS = 16  # what oneDNN lays a weight out for. It then takes any number


class Joined(NamedTuple):
    weight: Tensor  # [sum of widths, in]
    bias: Tensor | None
    widths: list[int]


def join(layers: Sequence[Any], for_onednn: bool) -> Joined:
    """Of lora.Linear layers. The weight is a copy, which outlives the gathering of a sharded one."""
    weight = torch.cat([layer.merged() for layer in layers])
    bias = None
    if any(layer.bias is not None for layer in layers):
        biases = [weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        bias = torch.cat(biases).float()
    if for_onednn:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    return Joined(weight, bias, [layer.out_features for layer in layers])


class MergedProject:
    """Stands in for fused.project, with no gradients and no dropout, as long as no weight changes."""

    def __init__(self, rows: int) -> None:
        self.for_onednn = rows >= FEW_FOR_ONEDNN.start  # fewer rows wait for memory, in whatever layout
        self.joined: dict[tuple[Any, ...], Joined] = {}

    def __call__(self, layers: Sequence[Any], before: CheapStep, *inputs: Tensor) -> tuple[Tensor, ...]:
        key = tuple(layers)
        if key not in self.joined:  # not before now: a sharded weight is whole only within its block's forward
            self.joined[key] = join(layers, self.for_onednn)
        weight, bias, widths = self.joined[key]
        x, _ = before(*inputs)
        if self.for_onednn:
            y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        else:
            y = linear(x, weight, bias)
        return y.split_with_sizes(widths, 1) if len(widths) > 1 else (y,)
