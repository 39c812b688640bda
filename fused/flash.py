"""All documents in one call of PyTorch's variable-length flash attention. CUDA only.

It calls the two operators under torch's `varlen_attn`. They take grouped heads, which that function
does not in torch 2.11, and backward can be told of keys that another call attended to.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loratrain.fused.attention import SharesKeys, add_sinks_, merge_, sinks_gradient

LARGEST_HEAD = 256
LONG_PASS = 32768  # tokens. Beyond it, a few heads give a card enough work


def flash_takes(head_size: int) -> bool:
    return head_size % 8 == 0 and head_size <= LARGEST_HEAD


def head_groups(kv_heads: int) -> int:
    """In how many calls backward goes through a long pass. With only two, their copies would take what they save."""
    return max(groups for groups in (1, 3, 4, 5, 6, 7, 8) if kv_heads % groups == 0)


@dataclass
class Call:
    """The layout of one call's queries and keys."""

    bounds: Tensor
    key_bounds: Tensor
    longest: int
    most_keys: int
    causal: bool = True
    window: int = 0
    is_long: bool = False

    def arguments(self) -> tuple[Any, ...]:
        # With a longest of 1, forward takes a shortcut for decoding that lays its log-sums out in another way.
        longest = max(2, self.longest)
        return self.bounds, self.key_bounds, longest, self.most_keys, 0.0, self.causal and not self.window

    def options(self) -> dict[str, int]:
        return {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The output, the log of each query's sum of weights [heads, T], and a state that backward asks for."""
        results = torch.ops.aten._flash_attention_forward(q, k, v, *self.arguments(), False, **self.options())
        return results[0], results[1], list(results[2:4])

    def backward(
        self, state: list[Tensor], grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of q, k and v.

        The operator's workspace is four times the size of q, so a long pass gives it a group of heads at a time.
        """
        groups = head_groups(k.shape[1]) if self.is_long else 1
        if groups == 1:
            return self._backward(state, grad, q, k, v, output, log_sums)
        totals = tuple(x.new_empty(x.shape) for x in (q, k, v))
        by_group = [x.chunk(groups, dim=1) for x in (grad, q, k, v, output, *totals)]
        for own_log_sums, *own in zip(log_sums.chunk(groups), *by_group, strict=True):
            grad, q, k, v, output, *places = own
            torch._foreach_copy_(places, self._backward(state, grad, q, k, v, output, own_log_sums))
        return totals

    def _backward(
        self, state: list[Tensor], grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, ...]:
        arguments = grad.contiguous(), q, k, v, output.contiguous(), log_sums, *self.arguments(), *state
        return tuple(torch.ops.aten._flash_attention_backward(*arguments, **self.options()))


class Calls(NamedTuple):
    main: Call
    key_index: Tensor | None  # the token that each of its keys is
    prefix: Call | None  # from all later queries to a prefix that they share


class FlashAttention(SharesKeys):
    """A long prefix that all documents see gets a call of its own. Any other context is copied for one call only."""

    long_pass = LONG_PASS

    @functools.cached_property
    def calls(self) -> Calls:
        documents = self.documents
        prefix = None
        window = self.window if self.window < max(documents.key_lengths) else 0
        if documents.apart and documents.mostly_context() and not window:
            bounds = documents.bounds
            after = torch.stack([bounds[0], bounds[-1] - bounds[1]])
            prefix = Call(after, bounds[:2], sum(documents.lengths[1:]), documents.lengths[0], causal=False)
            documents = documents.apart
        longest = max(documents.lengths)
        most_keys = max(documents.key_lengths)
        is_long = max(sum(documents.lengths), most_keys) > self.long_pass
        main = Call(documents.bounds, documents.key_bounds, longest, most_keys, window=window, is_long=is_long)
        return Calls(main, documents.key_index, prefix)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        output: Tensor = _Flash.apply(self.calls, q, k, v, sinks)
        return output


def _gather(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(0, index)


def _scatter(grad: Tensor, index: Tensor | None, like: Tensor) -> Tensor:
    if index is None:
        return grad
    return torch.zeros_like(like, dtype=torch.float32).index_add_(0, index, grad.float()).to(like.dtype)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, calls: Calls, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        main, index, prefix = calls
        output, log_sums, ctx.state = main.forward(q, _gather(k, index), _gather(v, index))
        if prefix:
            shared = prefix.most_keys
            other, other_log_sums, _ = prefix.forward(q[shared:], k[:shared], v[:shared])
            merge_(output[shared:], log_sums.T[shared:], other, other_log_sums.T)
        if sinks is not None:
            add_sinks_(output, log_sums.T, sinks)
        ctx.main = main
        ctx.index = index
        ctx.prefix = prefix
        ctx.save_for_backward(q, k, v, sinks, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, log_sums = ctx.saved_tensors
        grad = grads[0].contiguous()
        index = ctx.index
        grad_q, grad_k, grad_v = ctx.main.backward(
            ctx.state, grad, q, _gather(k, index), _gather(v, index), output, log_sums
        )
        grad_k = _scatter(grad_k, index, k)
        grad_v = _scatter(grad_v, index, v)
        if ctx.prefix:
            shared = ctx.prefix.most_keys
            later_log_sums = log_sums[:, shared:].contiguous()  # the operator would not notice its strides
            more_q, more_k, more_v = ctx.prefix.backward(
                ctx.state, grad[shared:], q[shared:], k[:shared], v[:shared], output[shared:], later_log_sums
            )
            grad_q[shared:].add_(more_q)
            grad_k[:shared].add_(more_k)
            grad_v[:shared].add_(more_v)
        grad_sinks = sinks_gradient(grad, output, log_sums.T, sinks) if ctx.needs_input_grad[-1] else None
        return None, grad_q, grad_k, grad_v, grad_sinks
