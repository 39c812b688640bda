"""The two CUDA operators of memory-efficient attention, by the plain formula, for a CPU.

They hold the caller to what the real ones need, and might not check. Tensors are [1, heads, tokens, D].
"""

import torch
import torch.nn.functional as F


def scores_of(q, k, v, mask, causal):
    assert q.shape[1] == k.shape[1] == v.shape[1]
    for x in (q, k, v) if mask is None else (q, k, v, mask):
        assert (x.dtype, x.stride(3)) == (q.dtype, 1)
        assert x.stride(1) % 8 == x.stride(2) % 8 == x.storage_offset() % 8 == 0
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if mask is not None:
        assert mask.shape == scores.shape
        scores += mask
    if causal:  # the first query is lined up with the first key
        scores += torch.full_like(scores, -torch.inf).triu(1)
    assert scores.amax(-1).isfinite().all()  # a query that sees no key would get a log-sum of 0
    return scores


def forward(q, k, v, mask, wants_log_sums, dropout=0.0, causal=False):
    scores = scores_of(q, k, v, mask, causal)
    log_sums = F.pad(scores.logsumexp(-1), (0, -q.shape[2] % 32), value=torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype), log_sums, torch.empty(()), torch.empty(())


def backward(grad, q, k, v, mask, output, log_sums, seed, offset, dropout, wanted, causal=False):
    queries = q.shape[2]
    assert output.transpose(1, 2).is_contiguous()
    assert log_sums.is_contiguous()
    assert log_sums.shape[2] == queries + -queries % 32
    assert (log_sums[..., queries:] == torch.inf).all()
    weights = (scores_of(q, k, v, mask, causal) - log_sums[..., :queries, None]).exp()
    grad = grad.float()
    slopes = weights * (grad @ v.float().mT - (grad * output).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    return *(x.to(q.dtype) for x in (slopes @ k.float(), slopes.mT @ q.float(), weights.mT @ grad)), torch.empty(0)
