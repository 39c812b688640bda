"""PyTorch's general attention: for cards that have no flash attention, for fp32, and for heads too large for flash.

On a card that means its memory-efficient kernel. Given what that can't take, such as grouped heads, heads of an odd
size, or bf16 on a T4, torch would silently compute all the scores instead.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loratrain.batch import Documents
from loratrain.fused.attention import Attend, for_each_head, is_plainly_causal, unseen
from loratrain.fused.blockwise import BlockwiseAttention, Span
from loratrain.fused.tiled import TiledAttention

ALIGNMENT = 8  # values: the memory-efficient kernel wants a head's size, and a mask's stride, to be a multiple of it
LOG_SUMS_ALIGNMENT = 1 if torch.version.hip else 32  # queries, to which it pads its log-sums
WIDEST_MASK = 2048  # keys. If a document needs a wider one, its pass is computed in blocks


def sdpa_attention(documents: Documents, window: int, like: Tensor) -> Attend:
    """PyTorch's kernel, once for each document: one mask over the pack would cost the square of its length."""
    # is_causal lines the queries up with the first keys, so a document with context needs a mask, as does a window.
    sizes = list(zip(documents.lengths, documents.key_lengths, strict=True))
    if any(keys > WIDEST_MASK and not is_plainly_causal(queries, keys, window) for queries, keys in sizes):
        return (TiledAttention if like.is_cpu else EfficientAttention)(documents, window, like)
    like = like.new_empty(0, dtype=_kernel_dtype(like))
    masks = [None if is_plainly_causal(*size, window) else unseen(*size, window, like) for size in sizes]

    @functools.cache
    def masks_with_sink() -> list[Tensor | None]:
        return [None if mask is None else _mask_with_sink(mask) for mask in masks]

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        if not q.is_cpu:
            k = for_each_head(q, k)
            v = for_each_head(q, v)
        outputs = []
        own_masks = masks if sinks is None else masks_with_sink()
        for mask, *parts in zip(own_masks, *documents.split(q[None], k[None], v[None], dim=1), strict=True):
            query, key, value = (part.transpose(1, 2) for part in parts)
            if sinks is None:
                output = _sdpa(query, key, value, mask)
            else:
                output = _sdpa_with_sink(query, key, value, mask, sinks)
            outputs.append(output.transpose(1, 2))
        return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]).squeeze(0)

    return attend if like.is_cpu else functools.partial(_fitted_to_kernel, attend)


def _kernel_dtype(x: Tensor) -> torch.dtype:
    """Before Ampere, the kernel has no bf16."""
    lacks_it = x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] < 8
    return torch.float32 if lacks_it else x.dtype


def _fitted_to_kernel(attend: Attend, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Attends on copies, if the kernel can't take this dtype or this size of head."""
    dtype = _kernel_dtype(q)
    size = q.shape[-1]
    padding = -size % ALIGNMENT
    if dtype == q.dtype and not padding:
        return attend(q, k, v, sinks)
    wide_q, wide_k, wide_v = (F.pad(x.to(dtype), (0, padding)) for x in (q, k, v))
    wide_q = wide_q * (1 + padding / size) ** 0.5  # the kernel will scale by the padded size
    return attend(wide_q, wide_k, wide_v, sinks)[..., :size].to(q.dtype)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
    """One document, as [1, heads, tokens, D]."""
    grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped)


def _sdpa_with_sink(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor) -> Tensor:
    """The kernel gives no log-sums, and sinks in a mask would make it as large as the scores.

    So the sink becomes a real token before the first. Heads get one more dimension, in which each query holds its
    head's sink, and only the new key is not 0.
    """
    size = q.shape[-1]
    q, k, v = (F.pad(x, (0, ALIGNMENT, 1, 0)) for x in (q, k, v))
    q[..., size] = sinks[:, None]
    k[:, :, 0, size].fill_(size**0.5)  # undoes the scale
    return _sdpa(q, k, v, mask, scale=size**-0.5)[:, :, 1:, :size]


def _mask_with_sink(mask: Tensor) -> Tensor:
    """With a first token that all see. Its rows are aligned, or each layer would keep an aligned copy."""
    keys = mask.shape[1] + 1
    return F.pad(mask, (1, -keys % ALIGNMENT, 1, 0))[:, :keys]


class EfficientAttention(BlockwiseAttention):
    """The two operators of the memory-efficient kernel, which give and take log-sums.

    The operators below them have a window of their own, but their backward misplaces it if a document has context.
    """

    tile_queries = 4096
    span_keys = 4096
    band_queries = 512

    def __init__(self, documents: Documents, window: int, like: Tensor) -> None:
        super().__init__(documents, window, like)
        self.like = like.new_empty(0, dtype=_kernel_dtype(like))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return _fitted_to_kernel(super().attend, q, k, v, sinks)

    def new_mask(self, queries: int, keys: int) -> Tensor:
        return self.like.new_empty(queries, keys + -keys % ALIGNMENT)[:, :keys]

    def forward(self, span: Span, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            *_operands(span, q, k, v), True, 0.0, span.causal
        )
        return output[0].transpose(0, 1), log_sums[0, :, : len(q)].T

    def backward(
        self, span: Span, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        padded = F.pad(log_sums.T[None], (0, -len(q) % LOG_SUMS_ALIGNMENT), value=torch.inf).contiguous()
        no_seed = q.new_empty((), dtype=torch.int64)  # only dropout reads it
        wanted = [True, True, True, False]  # no gradient of the mask
        arguments = _by_head(grad), *_operands(span, q, k, v), _by_head(output), padded, no_seed, no_seed
        found = torch.ops.aten._scaled_dot_product_efficient_attention_backward(*arguments, 0.0, wanted, span.causal)
        grad_q, *for_each = (x[0].transpose(0, 1) for x in found[:3])
        grad_k, grad_v = (x.unflatten(1, (k.shape[1], -1)).sum(2, dtype=torch.float32) for x in for_each)
        return grad_q, grad_k, grad_v


def _by_head(x: Tensor) -> Tensor:
    """[tokens, heads, D] -> [1, heads, tokens, D]."""
    return x.transpose(0, 1)[None]


def _operands(span: Span, q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
    mask = None if span.mask is None else span.mask.expand(1, q.shape[1], -1, -1)
    return _by_head(q), _by_head(for_each_head(q, k)), _by_head(for_each_head(q, v)), mask
