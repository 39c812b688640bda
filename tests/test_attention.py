"""Each kind of attention against the plain formula, over all the ways in which documents share a context."""

import itertools

import numpy as np
import pytest
import torch

from loratrain import data, model
from loratrain.fused import checks
from loratrain.fused.attention import attend_packed
from loratrain.prepare.examples import Example

from helpers import kept_bytes, our_model, random_examples, save_adapter


def flash_scores(q, k, causal, left, right):
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    right = 0 if causal else right
    unseen = (distance > (len(k) if left is None else left)) | (-distance > (len(k) if right is None else right))
    return (torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5).masked_fill(unseen, -torch.inf)


def flash_documents(q, k, v, bounds, key_bounds, longest, most_keys):
    """Holds the caller to what the real operator needs, and might not check."""
    assert (bounds.dtype, key_bounds.dtype) == (torch.int32, torch.int32)
    assert (bounds[0], bounds[-1], key_bounds[0], key_bounds[-1]) == (0, len(q), 0, len(k))
    assert longest >= max(2, bounds.diff().max())
    assert most_keys >= key_bounds.diff().max()
    assert {x.stride(2) for x in (q, k, v)} == {1}
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    for own, keys in zip(itertools.pairwise(bounds.tolist()), itertools.pairwise(key_bounds.tolist()), strict=True):
        yield slice(*own), q[slice(*own)], k[slice(*keys)], v[slice(*keys)]


def flash_forward(q, k, v, *arguments, window_size_left=None, window_size_right=None):
    outputs, log_sums = [], []
    for _, query, key, value in flash_documents(q, k, v, *arguments[:4]):
        scores = flash_scores(query, key, arguments[5], window_size_left, window_size_right)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs), torch.cat(log_sums, 1), torch.empty(2), torch.empty(()), torch.empty(0)


def flash_backward(grad, q, k, v, output, log_sums, *arguments, window_size_left=None, window_size_right=None):
    """As in the FlashAttention paper, which takes the output and the log-sums on trust."""
    assert log_sums.is_contiguous()
    grads = []
    for own, query, key, value in flash_documents(q, k, v, *arguments[:4]):
        scores = flash_scores(query, key, arguments[5], window_size_left, window_size_right)
        weights, mean = (scores - log_sums[:, own, None]).exp(), (grad[own] * output[own]).sum(-1).T[..., None]
        slopes = weights * (torch.einsum("qhd,khd->hqk", grad[own], value) - mean) * q.shape[-1] ** -0.5
        by_head = torch.einsum("hqk,qhd->khd", slopes, query), torch.einsum("hqk,qhd->khd", weights, grad[own])
        summed = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in by_head)
        grads.append((torch.einsum("hqk,khd->qhd", slopes, key), *summed))
    return tuple(map(torch.cat, zip(*grads, strict=True)))


@pytest.fixture(scope="module", autouse=True)
def flash_on_a_cpu():
    """The two CUDA operators get a CPU implementation. All that is ours around them is the real thing."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        yield


def pairs(opening, prompts):
    chance, examples = np.random.default_rng(0), []
    for length in prompts:
        prompt = np.concatenate([np.arange(opening), chance.integers(400, size=length)])
        sides = [np.concatenate([prompt, chance.integers(400, size=size)]) for size in (6, 11)]
        trained = [np.arange(len(side)) >= len(prompt) for side in sides]
        examples.append(Example(np.concatenate(sides), np.concatenate(trained), starts=(len(sides[0]),)))
    return examples


LAYOUTS = {
    "apart": lambda: random_examples([300, 2, 40, 7, 9]),
    "short opening": lambda: random_examples([300, 3, 40], prefix=10),
    "long opening": lambda: random_examples([3, 20, 9, 30, 3], prefix=120),
    "pairs": lambda: pairs(0, [70, 5, 30]),
    "one pair": lambda: pairs(0, [70]),
    "pairs after a long opening": lambda: pairs(100, [4, 20, 9]),
}


@pytest.mark.parametrize("kind", ["flash", "tiled", "sdpa"])
@pytest.mark.parametrize("window", [0, 16, 500])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_kind_has_the_plain_formulas_gradients(kind, window, layout):
    documents = data.pack(LAYOUTS[layout](), share_prefix=True).documents
    tokens = sum(documents.lengths)
    joined, upstream = torch.randn(tokens, 10, 8, requires_grad=True), torch.randn(tokens, 6, 8)
    q, k, v = joined.split([6, 2, 2], dim=1)
    index = torch.arange(tokens) if documents.key_index is None else documents.key_index

    def with_gradient(output):
        return output, *torch.autograd.grad(output, joined, upstream, retain_graph=True)

    expected = with_gradient(model.eager_attention(documents, window, q)(q, k[index], v[index]))
    attention = model.ATTENTION[kind](documents, window, q)
    for output in (attend_packed(attention, documents, q, k, v), attention(q, k[index], v[index])):
        torch.testing.assert_close(with_gradient(output), expected, atol=2e-5, rtol=1e-4)


def test_flash_attends_to_a_long_opening_once():
    def calls(layout):
        return model.flash_attention(data.pack(LAYOUTS[layout](), share_prefix=True).documents, 0, None).calls

    _, copied_keys, opening = calls("long opening")
    assert (copied_keys, opening.most_keys) == (None, 120)
    assert calls("short opening")[2] is None


@pytest.mark.parametrize("kind", ["flash", "tiled", "sdpa"])
def test_backward_keeps_no_copy_of_a_prefix_for_each_row(llama, tmp_path, kind):
    network = our_model(llama, save_adapter(llama, tmp_path), attention=kind)
    shared = data.pack(random_examples([6] * 40, prefix=400), share_prefix=True)
    one_row = data.pack(random_examples([len(shared.tokens) + 1]))
    assert kept_bytes(network, shared) <= kept_bytes(network, one_row)


def test_the_start_up_check_of_flash_attention_can_pass_and_fail(monkeypatch):
    shapes = checks.Shapes(torch.device("cpu"), torch.float32, 400, 64, 128, 4, 2, 16, 16, (64,), 1e-5, False, ())
    checks.check("flash", shapes)
    monkeypatch.setattr(torch, "logaddexp", torch.maximum)
    with pytest.raises(checks.Disagreement, match="its gradient is off"):
        checks.check("flash", shapes)
