"""Products for decoding in fp32 on a CPU, where a pass is short and each operation's own cost counts.

Layers that share an input become one matrix, with their adapters merged in, laid out as oneDNN reads it fastest.
That is sound only in fp32: half precision would round a young adapter away.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loratrain.fused.steps import CheapStep


class Joined(NamedTuple):
    weight: Tensor  # [sum of widths, in]
    bias: Tensor | None
    widths: list[int]


def join(layers: Sequence[Any]) -> Joined:
    """Of lora.Linear layers."""
    weight = torch.cat([layer.merged() for layer in layers]) if len(layers) > 1 else layers[0].merged()
    bias = None
    if any(layer.bias is not None for layer in layers):
        biases = [weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        bias = torch.cat(biases).float()
    return Joined(torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias, [layer.out_features for layer in layers])


class MergedProject:
    """Stands in for fused.project, with no gradients and no dropout, as long as no weight changes."""

    def __init__(self) -> None:
        self.joined: dict[tuple[Any, ...], Joined] = {}

    def __call__(self, layers: Sequence[Any], before: CheapStep, *inputs: Tensor) -> tuple[Tensor, ...]:
        key = tuple(layers)
        if key not in self.joined:  # not before now: a sharded weight is whole only within its block's forward
            self.joined[key] = join(layers)
        weight, bias, widths = self.joined[key]
        y: Tensor = torch.ops.mkldnn._linear_pointwise.default(before(*inputs)[0], weight, bias, "none", [], "")
        return y.split_with_sizes(widths, 1) if len(widths) > 1 else (y,)
