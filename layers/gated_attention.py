"""Attention whose output passes a sigmoid gate, as in Qwen3.5."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loratrain import fused
from loratrain.fused.attention import Attend
from loratrain.layers.attention import Attention, MakeLinear
from loratrain.layers.deferred import Deferred
from loratrain.layers.sublayer import Memory, Setup


def sigmoid_gate(attended: Tensor, gate: Tensor) -> tuple[Tensor, fused.Pullback]:
    """A cheap step, of `attended` [T, heads * D], whose shape a dropout mask takes, and the gate [T, heads, D]."""
    opening = torch.sigmoid(gate).reshape(attended.shape)

    def pullback(grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad * opening, torch.ops.aten.sigmoid_backward(grad * attended, opening).view(gate.shape)

    return attended * opening, pullback


class GatedAttention(Attention):
    """The layer `q` is twice as wide: for each head it gives the query, and then the gate."""

    def make_input_layers(self, linear: MakeLinear) -> None:
        self.q = linear(2 * self.heads)
        self.k = linear(self.kv_heads)
        self.v = linear(self.kv_heads)

    def project_inputs(self, x: Deferred, angles: Tensor | None) -> tuple[Tensor, ...]:
        q_and_gate, k, v = self.project_heads(x)
        q, gate = q_and_gate.unflatten(1, (self.heads, 2)).unbind(2)
        return *self.prepare(q, k, v, angles), gate

    def mix(self, attend: Attend, *inputs: Tensor) -> Sequence[Tensor]:
        q, k, v, gate = inputs
        return [*super().mix(attend, q, k, v), gate]

    def output(self, attended: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        (projected,) = self.project([self.out], sigmoid_gate, attended, gate)
        normed: Tensor = self.out_norm(projected)
        return normed

    def mixed_values(self) -> int:
        return 2 * super().mixed_values()  # with the gate

    def memory(self, setup: Setup) -> Memory:
        memory = super().memory(setup)
        gate = self.heads * self.head_size * setup.value_bytes
        memory.kept += gate
        memory.working += 2 * gate  # its gradient, and that joined with the query's
        return memory
