"""The Triton kernels under Triton's interpreter, against torch's own formulas in fp64."""

import functools
import mmap

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from triton.runtime import interpreter

from loratrain import data, fused, lora, tuning
from loratrain.fused import launching, quantised

from helpers import assert_close, gradients, our_model, random_examples, save_adapter

# A unit in the last place, since the interpreter cuts bf16 off and does not round it.
PRECISIONS = [(torch.float32, 2e-6), (torch.bfloat16, 2**-7), (torch.float16, 2**-10)]
in_each_precision = pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS, ids=["fp32", "bf16", "fp16"])


def strided(*shape, dtype):
    """A view with gaps between its rows, and NaN in them."""
    whole = torch.full((*shape[:-1], shape[-1] + 5), torch.nan, dtype=dtype)
    return whole[..., 3 : 3 + shape[-1]].copy_(torch.randn(shape))


def transposed(*shape, dtype):
    return torch.randn(shape[::-1]).to(dtype).permute(*reversed(range(len(shape))))


def compare(fast, formula, inputs, tolerance):
    results = []
    for function, leaves in ((fast, [x.detach() for x in inputs]), (formula, [x.double() for x in inputs])):
        outputs = function(*(leaf.requires_grad_() for leaf in leaves))
        torch.manual_seed(1)
        upstream = [strided(*output.shape, dtype=inputs[0].dtype) for output in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    for found, expected in zip(*results, strict=True):
        assert found.shape == expected.shape
        assert (found - expected).abs().max() <= tolerance * expected.abs().max()


@in_each_precision
@pytest.mark.parametrize(("shape", "make"), [((70, 96), strided), ((3, 5, 7), transposed), ((2, 5000), strided)])
@pytest.mark.parametrize("plus_one", [False, True])
def test_rms_norm(dtype, tolerance, shape, make, plus_one):
    x, weight = make(*shape, dtype=dtype), torch.randn(shape[-1]).to(dtype)
    compare(
        lambda x: fused.TritonRmsNorm(0.01, plus_one)(x, weight)[:1],
        lambda x: [F.rms_norm(x, shape[-1:], weight.double() + plus_one, 0.01)],
        [x],
        tolerance,
    )


@in_each_precision
def test_rms_norm_with_the_residual_add(dtype, tolerance):
    layer, weight = lora.Linear(72, 72, bias=False), torch.randn(72).to(dtype)
    layer.weight.data = torch.eye(72, dtype=dtype)
    compare(
        lambda x, added: fused.add_and_project([layer], fused.TritonRmsNorm(1e-5), x, added, weight),
        lambda x, added: [x + added, F.rms_norm(x + added, (72,), weight.double(), 1e-5)],
        [strided(40, 72, dtype=dtype), transposed(40, 72, dtype=dtype)],
        2 * tolerance,  # the sum is rounded, and then its norm
    )


@in_each_precision
@pytest.mark.parametrize(("size", "turning", "make"), [(80, 80, strided), (24, 18, strided), (6, 2, transposed)])
def test_rope(dtype, tolerance, size, turning, make):
    q, k = make(37, 5, size, dtype=dtype).split([3, 2], dim=1)
    angles = 9 * torch.rand(37, 1, turning // 2)
    cos, sin = torch.stack([angles.cos(), angles.sin()], 1).to(dtype).unbind(1)

    def formula(x):
        turned = torch.complex(*x[..., :turning].chunk(2, -1)) * torch.complex(cos.double(), sin.double())
        return torch.cat([turned.real, turned.imag, x[..., turning:]], -1)

    compare(lambda q, k: fused.triton_rotate(q, k, cos, sin), lambda q, k: [formula(q), formula(k)], [q, k], tolerance)


@in_each_precision
@pytest.mark.parametrize(("width", "make"), [(700, strided), (3, transposed)])
@pytest.mark.parametrize("kind", ["swiglu", "geglu"])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_gated_activations(dtype, tolerance, width, make, kind):
    step = getattr(fused, f"triton_{kind}")
    activation = F.silu if kind == "swiglu" else functools.partial(F.gelu, approximate="tanh")
    gate, up = make(9, 2 * width, dtype=dtype).chunk(2, -1)
    gate[0, 0], gate[1, 0], up[:2, 0] = -200, 200, 0.01  # past the range of exp
    compare(lambda *inputs: step(*inputs)[:1], lambda gate, up: [activation(gate) * up], [gate, up], tolerance)
    assert torch.equal(step.backward(torch.ones_like(gate), gate, up)[0], step.forward(gate, up))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize("vocabulary", [7, 769])  # the last slice of 769 has one word
def test_loss(monkeypatch, dtype, tolerance, vocabulary):
    monkeypatch.setitem(fused.LOGITS_AT_A_TIME, "cpu", 1)
    monkeypatch.setattr(fused.products, "CPU_HAS_BF16", True)  # as on a card
    torch.manual_seed(0)
    spread = 8 if dtype == torch.float32 else 0.3  # in fp32, logits past the range of exp
    weight = strided(vocabulary, 24, dtype=dtype) * spread
    targets = torch.linspace(0, vocabulary - 1, 41).long()[::2]
    compare(
        lambda x: [fused.log_probs(x, weight, targets, triton=True)],
        lambda x: [-F.cross_entropy(x @ weight.double().T, targets, reduction="none")],
        [strided(21, 24, dtype=dtype)],
        tolerance,
    )


@in_each_precision
@pytest.mark.parametrize("shape", [(300, 100), (7, 10)])  # two runs of 256 scales; a block that is not full
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
def test_dequantising_equals_bitsandbytes(dtype, tolerance, shape, kind, double):
    weight = torch.randn(shape) * torch.linspace(0.1, 3, shape[0])[:, None]
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type=kind, compress_statistics=double)
    scales = [state.absmax, state.state2.absmax, state.state2.code, state.offset] if double else [state.absmax]
    found = quantised.triton_dequantise(codes.flatten(), scales, kind, shape, dtype)
    assert found.dtype == dtype
    torch.testing.assert_close(found.float(), bnb.dequantize_4bit(codes, state), rtol=tolerance, atol=1e-6)


def far_apart(rows, *shape):
    """Rows of which the last starts past element 2^31. Only the pages that they touch are ever backed."""
    stride = 2**31 // (rows - 1) + 64
    memory = mmap.mmap(-1, 2 * stride * rows, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = torch.frombuffer(memory, dtype=torch.float16).view(rows, stride)
    return whole[:, : np.prod(shape)].unflatten(1, shape).copy_(torch.randn(rows, *shape))


def test_inputs_past_two_to_the_31_elements():
    x, weight, (cos, sin) = far_apart(5, 24), torch.randn(24).half(), torch.randn(2, 5, 1, 6).half()
    norm = fused.TritonRmsNorm(1e-5)
    for operation in (
        lambda x: norm.add_forward(x, x, weight),
        lambda x: norm.add_backward(x, x, x, weight),
        lambda x: fused.triton_swiglu.backward(x, x, x),
        lambda x: fused.triton_rotate(x.unflatten(1, (2, 12)), x.unflatten(1, (2, 12)), cos, sin),
    ):
        torch.testing.assert_close(operation(x), operation(x.contiguous()), rtol=0, atol=0)


class Traffic:
    """Notes every address that the interpreter loads from or stores to."""

    def __init__(self, monkeypatch, dry=False):
        self.loaded, self.stored = [], []
        memory = interpreter._interpreter

        def load(addresses, mask, other, dtype, real=memory.load):
            self.loaded.append((addresses[mask.astype(bool)], np.dtype(dtype).itemsize))
            return np.ones(addresses.shape, dtype) if dry else real(addresses, mask, other, dtype)

        def store(addresses, values, mask, real=memory.store):
            self.stored.append((addresses[mask.astype(bool)], values.itemsize))
            if not dry:
                real(addresses, values, mask)

        monkeypatch.setattr(memory, "load", load)
        monkeypatch.setattr(memory, "store", store)

    @staticmethod
    def take(accesses):
        """The distinct bytes that were touched since the last call."""
        found = [(addresses.astype(np.int64)[:, None] + np.arange(size)).ravel() for addresses, size in accesses]
        accesses.clear()
        return np.unique(np.concatenate(found))


def test_the_last_program_of_a_huge_launch_writes_the_end_of_its_output(monkeypatch):
    """Each kernel at 2^32 elements, on addresses alone: offsets of 32 bits would wrap around."""
    launches, x = [], torch.empty(2**20, 4096, device="meta", dtype=torch.float16)
    column, norm = x.new_empty(len(x), 1, dtype=torch.float32), fused.TritonRmsNorm(1e-5)
    with launching.intercepted(launches.append):
        norm.add_forward(x, x, x[0])
        norm.add_backward(x, x, x, x[0])
        fused.triton_swiglu.backward(x, x, x)
        fused.triton_rotate(*[x.view(-1, 32, 128)] * 2, *[x[:, None, :64]] * 2)
        fused.loss._triton_fold(x, column[:, 0].long(), 0, column, column)
        codes = x.new_empty(2**31, dtype=torch.uint8)
        quantised.triton_dequantise(codes, [column.new_empty(2**26)], "nf4", x.shape, x.dtype)
    assert len(launches) == 6

    traffic, builder = Traffic(monkeypatch, dry=True), interpreter.interpreter_builder
    for launch in launches:
        stand_ins = {name: torch.zeros(1, dtype=tensor.dtype) for name, tensor in launch.tensors().items()}
        last = tuple(size - 1 for size in (*launch.grid, 1, 1)[:3])
        monkeypatch.setattr(builder, "set_grid_idx", lambda *_, last=last: setattr(builder, "grid_idx", last))
        launching.Launch(launch.kernel, (1,), launch.warps, launch.arguments | stand_ins).run()
        stored, loaded = traffic.take(traffic.stored), traffic.take(traffic.loaded)
        for name, tensor in launch.tensors().items():
            if tensor.numel() >= 2**31 and name not in ("q", "q_out"):  # the last program has a head of k
                end = stand_ins[name].data_ptr() + tensor.nbytes - 1
                assert end in (stored if name in launch.kernel.writes + launch.kernel.updates else loaded), name


def with_kernels(model):
    tuning.use_kernels(model, frozenset(tuning.useful_kernels(model)))
    return model


def test_the_trace_counts_the_bytes_that_each_kernel_really_moves(models, tmp_path, monkeypatch):
    model = with_kernels(our_model(models("phi4"), save_adapter(models("phi4"), tmp_path), nf4=True))
    traffic, seen = Traffic(monkeypatch), set()

    def run_and_count(launch):
        launch.run()
        seen.add(launch.kernel.function.__name__)
        assert len(traffic.take(traffic.stored)) == launch.bytes_written()
        unused_levels = 1024 if "levels" in launch.arguments else 0  # a small weight has few distinct scales
        assert 0 <= launch.bytes_read() - len(traffic.take(traffic.loaded)) <= unused_levels

    with launching.intercepted(run_and_count):
        gradients(model, data.pack(random_examples([9, 14])))
    assert seen == {"_rms_norm_forward", "_rms_norm_backward", "_rotate", "_glu", "_loss", "_dequantise"}


@pytest.mark.parametrize(
    ("name", "options", "kernels"),
    [
        ("llama", {"nf4": True, "dropout": 0.3, "checkpoint_layers": 1}, "rms_norm rope swiglu loss dequantise"),
        ("gemma3", {}, "rms_norm rope geglu loss"),
        ("phi4", {}, "rms_norm rope swiglu loss"),
        ("gpt2", {}, "loss"),
    ],
)
def test_a_model_with_the_kernels_has_the_references_gradients(models, tmp_path, name, options, kernels):
    adapter, rows = save_adapter(models(name), tmp_path), random_examples([30, 3, 17], prefix=12)
    model, batch = our_model(models(name), adapter, attention="tiled", **options), data.pack(rows, share_prefix=True)
    assert tuning.useful_kernels(model) == kernels.split()
    reference = our_model(models(name), adapter, **options, fast=False, attention="eager")
    assert_close(gradients(with_kernels(model), batch), gradients(reference, batch))


def test_what_is_trained_in_full_or_changed_by_a_plugin_keeps_its_torch_path(llama, tmp_path):
    def changed(**options):
        model = our_model(llama, save_adapter(llama, tmp_path), **options)
        model.blocks[0].mlp.activation = fused.geglu
        model.blocks[0].mlp_norm.step = functools.partial(fused.rms_norm, eps=5.0)
        model.blocks[1].requires_grad_()
        model.head.requires_grad_()
        model.configure(dtype=torch.float32, fast=options["fast"], attention="eager", checkpoint_layers=0)
        return model

    batch = data.pack(random_examples([20, 9]))
    assert_close(gradients(with_kernels(changed(fast=True)), batch), gradients(changed(fast=False), batch))
