"""Attention over long documents: the plain formula's gradients, in memory that is linear in the length."""

import numpy as np
import pytest
import torch

from loratrain.batch import Documents
from loratrain.fused import checks, flash, sdpa, tiled
from loratrain.fused.attention import attend_packed, eager_attention
from loratrain.launch.bench.tracer import Tracer, tensors_in
from loratrain.layers import Attention, Setup
from loratrain.layers.context import ATTENTION

import fake_efficient
from helpers import CPU


@pytest.fixture(scope="module", autouse=True)
def kernels_on_a_cpu(flash_on_a_cpu):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", fake_efficient.forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", fake_efficient.backward, "CPU")
        yield


def chunks_of_a_row(n):
    """As on one of two ranks that share the row: there are more keys than queries."""
    return Documents.of([n // 4, n // 4 + 1], [n // 4, n], torch.cat([torch.arange(n // 4), torch.arange(n)]))


def long_among_short(n):
    lengths = [3, n, 1, 5]
    return Documents.of(lengths, lengths)


def pairs_after_a_prefix(n):
    """Two prompts with two answers each. A document's keys are no single run of tokens."""
    lengths = [n // 8, n // 4, n // 8, 3, 5, n // 4, n // 4]
    own = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    seen = [[0], [0, 1], [0, 1, 2], [0, 1, 3], [0, 4], [0, 4, 5], [0, 4, 6]]
    return Documents.seeing(lengths, [np.concatenate([own[number] for number in numbers]) for numbers in seen])


LAYOUTS = {
    "plain": long_among_short,
    "pair": lambda n: Documents.after_prefix(n // 2, [n // 4, n // 4 + 1]),
    "prefix": lambda n: Documents.after_prefix(n // 2, [n // 16] * 8),
    "short rows after a prefix": lambda n: Documents.after_prefix(n - 16, [1, 7, 3, 5]),
    "pairs after a prefix": pairs_after_a_prefix,
    "chunks": chunks_of_a_row,
}


def inputs_for(documents, heads, kv_heads, size, **options):
    tokens = sum(documents.lengths)
    keys = tokens if documents.key_index is None else int(documents.key_index.max()) + 1
    shapes = (tokens, heads, size), (keys, kv_heads, size), (keys, kv_heads, size)
    return [torch.randn(shape, **options).requires_grad_() for shape in shapes]


def with_gradients(kind, documents, window, q, k, v, sinks=None):
    output = attend_packed(kind(documents, window, q), documents, q, k, v, sinks=sinks)
    upstream = torch.randn(q.shape, generator=torch.Generator().manual_seed(0)).to(q.dtype)
    return output, *torch.autograd.grad(output, [x for x in (q, k, v, sinks) if x is not None], upstream)


def assert_has_the_plain_gradients(kind, documents, window, *inputs):
    found, expected = (with_gradients(each, documents, window, *inputs) for each in (kind, eager_attention))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.fixture
def small_blocks(monkeypatch):
    for kind in (tiled.TiledAttention, sdpa.EfficientAttention):
        monkeypatch.setattr(kind, "tile_queries", 12)
        monkeypatch.setattr(kind, "span_keys", 16)
        monkeypatch.setattr(kind, "band_queries", 4)
    monkeypatch.setattr(tiled, "LONG", 20)
    monkeypatch.setattr(tiled, "LONGEST_PIECE", 8)
    monkeypatch.setattr(tiled, "SHARED_TILE", 10)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)  # which three key heads don't fill


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", [tiled.TiledAttention, sdpa.EfficientAttention])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_have_the_plain_formulas_gradients(kind, layout):
    documents = LAYOUTS[layout](80)
    inputs = inputs_for(documents, 6, 3, 8)
    sinks = torch.tensor([-200.0, -1, 0, 2, 5, 200], requires_grad=True)
    # One mask covers a window of up to 13 keys. A wider one has an edge of its own.
    for window, own_sinks in [(0, None), (0, sinks), (1, None), (13, None), (14, sinks), (49, None), (79, None)]:
        assert_has_the_plain_gradients(kind, documents, window, *inputs, own_sinks)


@pytest.mark.parametrize(("layout", "window"), [("chunks", 0), ("short rows after a prefix", 0), ("plain", 1900)])
@pytest.mark.parametrize("kind", ["tiled", "sdpa"])
def test_blocks_of_the_real_sizes_have_them_too(kind, layout, window):
    documents = LAYOUTS[layout](2300)
    assert_has_the_plain_gradients(ATTENTION[kind], documents, window, *inputs_for(documents, 1, 1, 8))


@pytest.mark.usefixtures("small_blocks")
def test_heads_and_a_precision_that_a_cards_kernel_lacks_are_fitted_to_it(monkeypatch):
    documents = chunks_of_a_row(60)
    assert_has_the_plain_gradients(sdpa.EfficientAttention, documents, 30, *inputs_for(documents, 4, 2, 10))

    monkeypatch.setattr(sdpa, "_kernel_dtype", lambda x: torch.float32)  # as for bf16 on a T4
    inputs = inputs_for(documents, 4, 2, 8, dtype=torch.bfloat16)
    found = with_gradients(sdpa.EfficientAttention, documents, 30, *inputs)
    expected = with_gradients(sdpa.EfficientAttention, documents, 30, *(x.float() for x in inputs))
    assert torch.equal(found[0], expected[0].bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_check_of_a_cards_blocks_can_pass_and_fail(monkeypatch, dtype):
    shapes = checks.Shapes(CPU, dtype, heads=4, kv_heads=2, head_size=16, sinks=True)
    checks.check_sdpa_in_blocks(shapes)
    monkeypatch.setattr(torch, "logaddexp", torch.maximum)
    with pytest.raises(checks.Disagreement):
        checks.check_sdpa_in_blocks(shapes)


@pytest.mark.parametrize(("keys", "kv_heads", "threads", "parts"), [(2048, 3, 2, 2), (2048, 8, 2, 1), (2047, 3, 2, 1)])
def test_keys_are_split_only_where_that_evens_out_the_threads(monkeypatch, keys, kv_heads, threads, parts):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert tiled._parts_for_threads(keys, kv_heads) == parts


@pytest.mark.parametrize(("layout", "window"), [("plain", 0), ("chunks", 9), ("prefix", 0)])
def test_flash_has_the_same_gradients_by_groups_of_heads(monkeypatch, layout, window):
    monkeypatch.setattr(flash.FlashAttention, "long_pass", 0)
    documents = LAYOUTS[layout](48)
    sinks = torch.randn(24, requires_grad=True)
    assert_has_the_plain_gradients(flash.FlashAttention, documents, window, *inputs_for(documents, 24, 12, 8), sinks)


class Watcher(Tracer):
    """Follows a CPU's tensors too, and notes the largest."""

    largest = 0

    def __torch_dispatch__(self, *arguments):
        result = super().__torch_dispatch__(*arguments)
        self.hold(tensors_in(result))
        self.largest = max([self.largest, *(x.untyped_storage().nbytes() for x in tensors_in(result))])
        return result


def watched(kind, documents, window, inputs, sinks=None):
    """Setting the kind up, forward, and backward."""
    q, watcher = inputs[0], Watcher(1, 1)
    documents = documents.to(q.device)
    watcher.hold(inputs)
    with watcher.recording() if q.is_meta else watcher:
        output = attend_packed(ATTENTION[kind](documents, window, q), documents, *inputs, sinks=sinks)
        torch.autograd.grad(output, inputs, torch.zeros_like(output))
    return watcher


CASES = [
    ("plain", 0, False),
    ("plain", 128, True),
    ("plain", 2100, False),
    ("chunks", 0, True),
    ("chunks", 2100, False),
]
CASES += [("pair", 0, False), ("pair", 128, False), ("prefix", 0, True), ("pairs after a prefix", 0, False)]


@pytest.mark.parametrize(("layout", "window", "has_sinks"), CASES)
@pytest.mark.parametrize(
    ("kind", "device", "length"),
    [
        ("flash", "meta", 40000),
        pytest.param("sdpa", "meta", 10000, marks=pytest.mark.slow),
        ("tiled", "cpu", 3400),
        pytest.param("sdpa", "cpu", 3400, marks=pytest.mark.slow),
    ],
)
def test_memory_is_linear_in_the_length(kind, device, length, layout, window, has_sinks):
    """Heads are tiny, so that a mask would be most of it."""

    def sizes(length):
        documents = LAYOUTS[layout](length)
        sinks = torch.zeros(1, device=device) if has_sinks else None
        watcher = watched(kind, documents, window, inputs_for(documents, 1, 1, 8, device=device), sinks)
        return np.array([watcher.largest, watcher.peak])

    short, long = sizes(length), sizes(2 * length)
    assert (long <= 2.1 * short).all()


def test_short_rows_that_share_a_tile_keep_no_mask_over_their_long_prefix():
    def peak(prefix):
        documents = Documents.after_prefix(prefix, [20] * 50)
        return watched("tiled", documents, 0, inputs_for(documents, 1, 1, 8)).peak

    assert peak(3000) - peak(1500) < 1500 * 1000  # a byte for each new pair of a query and a key


@pytest.mark.parametrize(
    ("kind", "length", "window", "at_least"),
    [("eager", 4000, 0, 0.8), ("flash", 30000, 0, 0.6), ("flash", 300000, 0, 0.5), ("sdpa", 12000, 4096, 0.3)],
)
def test_the_layer_counts_what_its_attention_takes(kind, length, window, at_least):
    """It also counts its input and the projections' gradients, which are not traced here."""
    layer = Attention(width=8, heads=32, kv_heads=8, head_size=128, rope=None, window=window)
    setup = Setup(value_bytes=2, rank=0, has_dropout=False, fused=True, attention=kind, kernels=(), longest_row=length)
    memory = layer.memory(setup)
    planned = length * (memory.kept + memory.working + memory.kept_per_key + memory.working_per_key)
    documents = Documents.of([length], [length])
    inputs = inputs_for(documents, 32, 8, 128, device="meta", dtype=torch.float16)
    traced = watched(kind, documents, window, inputs).peak
    assert at_least * planned < traced <= planned
