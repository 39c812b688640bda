"""Linear attention by the gated delta rule, behind a short convolution. fused/delta_rule.py has the formula."""

import functools
from collections.abc import Callable, Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loratrain import fused
from loratrain.fused.chunks import CHUNK, chunks_in_span, spans_of
from loratrain.fused.delta_kernels import TritonChunks
from loratrain.fused.delta_rule import Chunks, DeltaRule, Heads, Inputs, advance, delta_rule_reference
from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.fused.steps import Gradients
from loratrain.layers.context import Context
from loratrain.layers.convolution import Convolution
from loratrain.layers.deferred import Deferred
from loratrain.layers.norms import Norm, deferred, kept_by_norm
from loratrain.layers.sublayer import FP32_BYTES, Memory, Mixer, Setup
from loratrain.lora import Linear, frozen


class GatedDelta(Mixer, UsesKernels):
    """A row's past is one state for each head. A shared prefix would have to hand that on, so it shares none."""

    token_wise = ("project_inputs", "output")
    keeps_cache = True
    casts_weights = True

    def __init__(self, *, width: int, heads: Heads, taps: int, head_norm: Norm) -> None:
        super().__init__()
        self.width = width
        self.heads = heads
        self.fast = True
        self.chunks = Chunks
        self.swiglu: fused.CheapStep = fused.swiglu

        qkv_width = sum(heads.widths)
        self.value_width = heads.value_heads * heads.value_size
        self.log_rate = frozen(torch.empty(heads.value_heads))  # of the decay
        self.step_bias = frozen(torch.empty(heads.value_heads))
        self.convolution = Convolution(qkv_width, taps)
        self.head_norm = head_norm
        self.qkv = Linear(width, qkv_width)
        self.gate = Linear(width, self.value_width)
        self.beta = Linear(width, heads.value_heads)
        self.step = Linear(width, heads.value_heads)  # how much time passes with a token
        self.out = Linear(self.value_width, width)

    def project_inputs(self, x: Deferred, angles: Tensor | None) -> tuple[Tensor, ...]:
        """qkv before its convolution, the output's gate, and in fp32 the log-decay and beta [T, value heads]."""
        qkv, gate, beta, step = x.through([self.qkv, self.gate, self.beta, self.step], self.project)
        log_decay = -self.log_rate.float().exp() * F.softplus(step.float() + self.step_bias)
        return qkv, gate, log_decay, beta.float().sigmoid()

    def mix(self, attend: Callable[..., Tensor], *inputs: Tensor) -> Sequence[Tensor]:
        qkv, gate, log_decay, beta = inputs
        return gate, attend(qkv, log_decay, beta)  # that is [T, value heads, value size]

    def output(self, gate: Tensor, attended: Tensor) -> Tensor:
        normed = deferred(self.head_norm, attended)
        step = functools.partial(_gated, self.swiglu, normed.step)
        return self.project([self.out], step, gate, *normed.inputs)[0]

    def bind(self, context: Context, layer: int) -> Callable[..., Tensor]:
        if context.cache is not None:
            return functools.partial(self._decode, context, context.cache.states, layer)
        return functools.partial(self._in_chunks if self.fast else self._token_by_token, context)

    def _in_chunks(self, context: Context, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        convolve = self.convolution.bind(context)
        return self._rule(context)(log_decay, beta, convolve.with_silu, qkv, self.convolution.weight)

    def _token_by_token(self, context: Context, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        qkv = F.silu(self.convolution.reference(context, qkv))
        return delta_rule_reference(self.heads, context.batch.documents.lengths, qkv, log_decay, beta)

    def _decode(
        self, context: Context, states: dict[int, tuple[Tensor, ...]], layer: int, qkv: Tensor, *gates: Tensor
    ) -> Tensor:
        """The first batch holds whole prompts, and each later one a single token of each row."""
        log_decay, beta = gates
        windows, state = states.get(layer, (None, None))
        qkv, windows = self.convolution.decode(context, windows, qkv)
        if state is None:
            state = self.heads.zero_states(len(windows), qkv)
            attended, _ = self._rule(context).forward(Inputs(F.silu(qkv), log_decay, beta), last_states=state)
        else:
            attended, state = advance(self.heads, state, F.silu(qkv), log_decay, beta)
        states[layer] = windows, state
        return attended

    def _rule(self, context: Context) -> DeltaRule:
        batch = context.batch
        spans = context.shared(spans_of, lambda: spans_of(batch.documents.lengths, context.like.device, batch.tensor))
        return DeltaRule(self.heads, spans, self.chunks)

    # --- What it says of itself ---

    def configure(self, fast: bool, norm: nn.Module) -> None:
        super().configure(fast and self.head_norm.can_fuse(), norm)
        self.fast = fast

    def kernels_wanted(self) -> KernelSizes:
        heads = self.heads
        sizes = {
            "heads": heads.value_heads,
            "kv_heads": heads.key_heads,
            "head_size": heads.key_size,
            "value_size": heads.value_size,
        }
        return {"delta_rule": sizes, "swiglu": {"mlp_width": self.value_width}}

    def use_kernels(self, names: Collection[str]) -> None:
        self.chunks = TritonChunks if "delta_rule" in names else Chunks
        self.swiglu = fused.triton_swiglu if "swiglu" in names else fused.swiglu

    def can_be_replayed(self) -> bool:
        return False  # its chunks are laid out on the host

    def state_bytes(self, value_bytes: int) -> int:
        windows = self.convolution.taps * self.convolution.channels * value_bytes
        return windows + self.value_width * self.heads.key_size * FP32_BYTES

    def mixed_values(self) -> int:
        return 2 * self.value_width  # with the gate

    def memory(self, setup: Setup) -> Memory:
        heads = self.heads
        value = setup.value_bytes
        qkv = self.convolution.channels
        state = self.value_width * heads.key_size * FP32_BYTES
        span = chunks_in_span(setup.device) * CHUNK  # tokens

        kept = (self.width + qkv + 2 * self.value_width) * value  # the input, qkv, the gate and the rule's output
        kept += 4 * heads.value_heads * FP32_BYTES + self.kept_by_linears(setup)
        if not setup.fused:  # autograd keeps the steps of the gated norm
            kept += self.value_width * (value + kept_by_norm(self.head_norm, setup))
        if not setup.fast:  # and the convolution's output, SiLU's, and a state for each chunk
            kept += 2 * qkv * value
            return Memory(kept=kept + state // CHUNK, working=3 * qkv * value, working_fixed=3 * CHUNK * state)
        if setup.longest_row > span:
            kept += state // span

        # A span's backward holds three states for each chunk, and some fp32 arrays for each token.
        arrays = 3 if "delta_rule" in setup.kernels else 5
        in_span = 3 * state // CHUNK
        in_span += heads.value_heads * arrays * (heads.key_size + heads.value_size) * FP32_BYTES
        # The convolution's output, SiLU's, and its gradient. torch's convolution takes a padded copy too.
        copies = 3 if "convolution" in setup.kernels else 4
        return Memory(
            kept=kept,
            working=copies * qkv * value,
            working_fixed=span * in_span,
            tokens_at_a_time=span,
        )


def _gated(
    swiglu: fused.CheapStep, norm: fused.CheapStep, gate: Tensor, *inputs: Tensor
) -> tuple[Tensor, fused.Pullback]:
    """A cheap step: SiLU of the gate [T, heads * D], times the norm of each head [T, heads, D]."""
    normed, through_norm = norm(*inputs)
    output, through_swiglu = swiglu(gate, normed.flatten(1))

    def pullback(grad: Tensor) -> Gradients:
        grad_gate, grad_normed = through_swiglu(grad)
        assert grad_normed is not None
        return grad_gate, *through_norm(grad_normed.view(inputs[0].shape))

    return output, pullback
