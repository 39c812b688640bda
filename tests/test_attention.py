"""Each kind of attention against the plain formula, over all the ways in which documents share a context."""

import numpy as np
import pytest
import torch

from loratrain import data, model
from loratrain.fused import checks
from loratrain.fused.attention import attend_packed
from loratrain.layers.context import ATTENTION
from loratrain.prepare.examples import Example

from helpers import kept_bytes, our_model, random_examples, save_adapter

pytestmark = pytest.mark.usefixtures("flash_on_a_cpu")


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
    attention = ATTENTION[kind](documents, window, q)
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
