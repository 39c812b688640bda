"""Each hand-written pass against its plain autograd reference."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from loratrain import data, fused, lora
from loratrain.launch.bench import stopwatch
from loratrain.plugins.compile import compile_blocks

from helpers import assert_close, gradients, kept_bytes, our_model, random_examples, save_adapter

REFERENCE = {"fast": False, "attention": "eager"}


@pytest.mark.parametrize("name", ["llama", "llama-biased", "gpt2"])
@pytest.mark.parametrize("nf4", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_fast_path_has_the_references_gradients(models, tmp_path, name, nf4, dropout):
    same = {"adapter": save_adapter(models(name), tmp_path), "nf4": nf4, "dropout": dropout}
    batch = data.pack(random_examples([150, 3, 70]))
    expected = gradients(our_model(models(name), **same, **REFERENCE), batch)
    assert_close(gradients(our_model(models(name), **same), batch), expected)
    assert_close(gradients(our_model(models(name), **same, checkpoint_layers=2), batch), expected)


@pytest.mark.parametrize("targets", [["v_proj"], ["down_proj"], ["model.layers.1.mlp.up_proj"]])
def test_layers_with_no_adapter_pass_gradients_on(llama, tmp_path, targets):
    adapter, batch = save_adapter(llama, tmp_path, target_modules=targets), data.pack(random_examples([30, 9]))
    assert_close(gradients(our_model(llama, adapter), batch), gradients(our_model(llama, adapter, **REFERENCE), batch))


@pytest.mark.parametrize("attention", ["tiled", "sdpa", "eager"])
def test_a_shared_prefix_gives_the_gradients_of_separate_rows(llama, tmp_path, attention):
    adapter, rows = save_adapter(llama, tmp_path), random_examples([150, 3, 70], prefix=80)
    shared = gradients(our_model(llama, adapter, attention=attention), data.pack(rows, share_prefix=True))
    assert_close(shared, gradients(our_model(llama, adapter, **REFERENCE), data.pack(rows)))


@pytest.mark.parametrize(
    ("dtype", "native", "tolerance"),
    [(torch.bfloat16, True, 0.1), (torch.bfloat16, False, 0.1), (torch.float16, False, 0.015)],
)
def test_half_precision_stays_near_fp32_with_fp32_adapters(llama, tmp_path, monkeypatch, dtype, native, tolerance):
    monkeypatch.setattr(fused.products, "CPU_HAS_BF16", native)
    adapter, batch = save_adapter(llama, tmp_path), data.pack(random_examples([60, 20]))
    half = gradients(our_model(llama, adapter, dtype=dtype), batch)
    assert {grad.dtype for grad in half.values()} == {torch.float32}
    assert_close(half, gradients(our_model(llama, adapter, **REFERENCE), batch), tolerance)


def test_an_update_far_below_a_step_of_bf16_is_not_rounded_away(monkeypatch):
    monkeypatch.setattr(fused.products, "CPU_HAS_BF16", True)
    torch.manual_seed(0)
    layer, x = lora.Linear(64, 512, bias=False), torch.randn(256, 64).bfloat16()
    layer.weight.data = torch.randn(512, 64).bfloat16()
    layer.lora_A = torch.nn.Parameter(torch.randn(4, 64))
    layer.lora_B = torch.nn.Parameter(torch.randn(512, 4) * 1e-4)
    layer.scale = 1.0
    update = x.float() @ layer.lora_A.T @ layer.lora_B.T

    def share_kept(y):
        return ((y.float() - layer.base(x).float()) * update).sum().item() / update.square().sum().item()

    assert share_kept(*fused.project([layer], fused.identity, x)) == pytest.approx(1, abs=0.1)
    assert share_kept(layer(x)) < 0.5  # the plain path rounds the base's output first


@pytest.mark.parametrize("nf4", [False, True])
def test_products_through_onednn_give_the_references_gradients(llama, tmp_path, monkeypatch, nf4):
    adapter, batch = save_adapter(llama, tmp_path), data.pack(random_examples([60, 20]))
    expected = gradients(our_model(llama, adapter, nf4, **REFERENCE), batch)
    monkeypatch.setattr(fused.products, "ONEDNN_FOR_FP32", True)
    assert_close(gradients(our_model(llama, adapter, nf4), batch), expected)


def test_the_flop_floor_is_timed_with_the_library_that_training_takes(monkeypatch):
    monkeypatch.setattr(fused.products, "ONEDNN_FOR_FP32", True)
    with torch.profiler.profile(acc_events=True) as profile:
        stopwatch.matrix_rate(torch.device("cpu"), torch.float32)
    assert "mkldnn::_linear_pointwise" in {event.key for event in profile.key_averages()}


def test_adapters_of_unlike_rank_or_scale_on_one_input(llama, tmp_path):
    def unlike(**options):
        model = our_model(llama, save_adapter(llama, tmp_path), **options)
        model.blocks[0].attention.k.scale = 0.5
        layer = model.blocks[1].mlp.gate
        layer.lora_A.data, layer.lora_B.data = layer.lora_A[:3].clone(), layer.lora_B[:, :3].clone()
        return model

    batch = data.pack(random_examples([30, 9]))
    assert_close(gradients(unlike(), batch), gradients(unlike(**REFERENCE), batch))


def test_casts_last_for_a_step_unless_the_adapters_change(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(fused.products, "CPU_HAS_BF16", True)
    model = our_model(llama, save_adapter(llama, tmp_path), dtype=torch.bfloat16).train()
    batch, weight = data.pack(random_examples([30])), model.blocks[0].attention.v.lora_B
    with fused.projection.adapters_cast_once():
        first = model(batch)
        weight.data.mul_(2)  # behind autograd's back, which shows that the cast is kept
        assert torch.equal(model(batch), first)
        with torch.no_grad():
            assert not torch.equal(model(batch), first)
        fused.projection.forget_casts()
        assert not torch.equal(model(batch), first)
        with torch.no_grad():
            weight.div_(2)
        assert torch.equal(model(batch), first)
    weight.data.mul_(2)
    assert not torch.equal(model(batch), first)


def test_the_chunked_loss_over_many_slices_and_large_logits(monkeypatch):
    monkeypatch.setitem(fused.LOGITS_AT_A_TIME, "cpu", 1)
    torch.manual_seed(0)
    hidden, weight = torch.randn(50, 32, requires_grad=True), torch.randn(2000, 32) * 8  # logits past exp's range
    targets, upstream = torch.randint(2000, (50,)), torch.randn(50)
    results = []
    for function in (fused.log_probs, fused.log_probs_reference):
        scores = function(hidden, weight, targets)
        results.append({"scores": scores, "grad": torch.autograd.grad(scores, hidden, upstream)[0]})
    assert_close(*results, 1e-5)


def test_a_confident_token_keeps_its_loss_and_slope_in_bf16():
    torch.manual_seed(0)
    weight, targets = torch.randn(1000, 64).bfloat16(), torch.arange(40)
    hidden = (0.5 * weight[targets] + 0.01).requires_grad_()  # each target leads by about 15
    exact = hidden.detach().double().requires_grad_()
    expected = (exact @ weight.double().T).log_softmax(-1)[targets, targets]
    scores = fused.log_probs(hidden, weight, targets)
    torch.testing.assert_close(scores.double(), expected, atol=0, rtol=0.1)
    slopes, expected_slopes = (
        torch.autograd.grad(scores.sum(), hidden)[0],
        torch.autograd.grad(expected.sum(), exact)[0],
    )
    assert ((slopes - expected_slopes).norm(dim=1) < 0.1 * expected_slopes.norm(dim=1)).all()


def test_backward_keeps_little_and_never_a_dequantised_weight(llama, tmp_path):
    adapter, batch = save_adapter(llama, tmp_path), data.pack(random_examples([60, 40]))
    fast = kept_bytes(our_model(llama, adapter), batch)
    # A layer keeps its input, q, k, v, attention's output (by row and joined), the middle, gate, up and 7 r's.
    per_token = 64 + (64 + 32 + 32) + 2 * 64 + 64 + 2 * 128 + 7 * 4
    assert fast <= 2 * len(batch.tokens) * per_token * 4
    assert kept_bytes(our_model(llama, adapter, fast=False), batch) > 1.5 * fast
    assert kept_bytes(our_model(llama, adapter, nf4=True), batch) == fast
    assert kept_bytes(our_model(llama, adapter, nf4=True, fast=False), batch) <= kept_bytes(
        our_model(llama, adapter, fast=False), batch
    )
    assert kept_bytes(our_model(llama, adapter, checkpoint_layers=2), batch) < fast / 3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "nf4"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_compiling_breaks_no_graph_and_does_not_recur_for_new_shapes(models, tmp_path, name, nf4):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    adapter = save_adapter(models(name), tmp_path)
    model, plain = (our_model(models(name), adapter, nf4) for _ in range(2))
    compile_blocks(model, "aot_eager_decomp_partition")  # all of inductor's work but writing code
    for lengths in ([30, 9], [50], [7, 8, 9, 10], [64, 3], [129, 33]):
        batch = data.pack(random_examples(lengths, prefix=10), share_prefix=True)
        assert_close(gradients(model, batch), gradients(plain, batch))
    counters = torch._dynamo.utils.counters
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 4  # q, k and v twice, as the first block's input has no gradient
    assert kept_bytes(model, batch) < 1.15 * kept_bytes(plain, batch)


@pytest.mark.slow
def test_inductor_gives_the_references_gradients(llama, tmp_path):
    torch._dynamo.reset()
    adapter, batch = save_adapter(llama, tmp_path), data.pack(random_examples([150, 3, 70]))
    model = our_model(llama, adapter, nf4=True)
    compile_blocks(model, "inductor")
    assert_close(gradients(model, batch), gradients(our_model(llama, adapter, nf4=True, **REFERENCE), batch))


@pytest.mark.slow
def test_inductor_adds_the_base_product_in_place(llama, tmp_path):
    torch._dynamo.reset()
    adapter, batch = save_adapter(llama, tmp_path), data.pack(random_examples([150, 3, 70]))
    model = our_model(llama, adapter)
    compile_blocks(model, "inductor")
    found, sources = run_and_get_code(gradients, model, batch)
    assert_close(found, gradients(our_model(llama, adapter, **REFERENCE), batch))
    for source in sources:  # each sum starts as an adapter's product, and not as a copy of one
        totals = re.findall(r"^ +torch\.ops\.loratrain\.add_product\.default\(.*, (buf\d+)\)$", source, re.MULTILINE)
        assert set(totals) <= set(re.findall(r"extern_kernels\.mm\(.*out=(buf\d+)\)", source))
    assert "add_product" in sources[0]


def test_a_subclass_with_its_own_base_forward_still_projects():
    class Doubled(lora.Linear):
        def base_forward(self, x, weight):
            return 2 * super().base_forward(x, weight)

    layer, x = Doubled(8, 6, bias=False), torch.randn(20, 8)
    layer.weight.normal_()
    lora.inject({"layer": layer}, lora.Adapter(2, 4, 0, False, ["layer"]), seed=0)
    layer.lora_B.data.normal_()
    (found,) = fused.project([layer], fused.identity, x)
    torch.testing.assert_close(found, layer(x) + x @ layer.weight.T)


@pytest.mark.parametrize("attention", ["flash", "sdpa", "eager"])
@pytest.mark.parametrize(("name", "nf4"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_a_pass_never_reads_a_value_back_or_makes_a_tensor_on_the_host(models, tmp_path, attention, name, nf4):
    """The meta device stands in for a card: it has no values to read."""

    class OneDevice(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            output = function(*arguments, **options or {})
            for tensor in torch.utils._pytree.tree_leaves(output):
                assert not isinstance(tensor, torch.Tensor) or tensor.is_meta, function
            return output

    adapter, meta = save_adapter(models(name), tmp_path), torch.device("meta")
    model = our_model(models(name), adapter, nf4, 0.1, torch.bfloat16, attention=attention).to(meta)
    batch = data.pack(random_examples([30, 9], prefix=10), share_prefix=True).to(meta)
    with OneDevice():
        model.train()(batch).sum().backward()
    assert all(weight.grad.is_meta for weight in model.parameters() if weight.requires_grad)


def test_what_backward_keeps_is_linear_in_the_length_of_a_row(llama, tmp_path):
    model = our_model(llama, save_adapter(llama, tmp_path))
    short, long = (kept_bytes(model, data.pack(random_examples([length]))) for length in (1024, 8192))
    assert long / short == pytest.approx(8, rel=0.02)
