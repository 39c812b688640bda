"""Each kernel against its reference, at a run's own shapes and on its own device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loratrain import fused
from loratrain.batch import Documents
from loratrain.fused import (
    attention,
    chunks,
    convolution,
    delta_kernels,
    delta_rule,
    flash,
    grouped_kernels,
    loss,
    mxfp4,
    quantised,
    sdpa,
)
from loratrain.fused.activations import TritonGlu
from loratrain.fused.frozen import frozen
from loratrain.fused.grouped import Update
from loratrain.fused.stacked import FrozenStack, Matrices

TOKENS = 37  # no multiple of any tile
# The worst row's relative error. A kernel that rounds only its result stays far below these.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Shapes:
    """What a kernel is checked at. The layer that wants it gives the sizes that matter to it."""

    device: torch.device
    dtype: torch.dtype
    vocabulary: int = 0
    width: int = 0
    mlp_width: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    rotary_size: int = 0
    norm_sizes: tuple[int, ...] = ()
    norm_eps: float = 0.0
    norm_plus_one: bool = False
    four_bits: tuple[tuple[str, bool], ...] = ()  # the kind, and whether its scales are quantised too
    logit_cap: float | None = None
    sinks: bool = False  # of attention
    clamp: tuple[float, float] = (1.702, 7.0)  # a ClampedSwiglu's alpha and limit
    stack: tuple[int, int, str, bool] = (128, 128, "none", False)  # an expert's out and in, `quant`, `double_quant`
    stack_bias: bool = False
    rank: int = 0  # of its adapters
    taps: int = 0  # of a convolution
    value_size: int = 0  # in linear attention, where head_size is that of a key

    def random(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        """From a generator of their own, so that a check leaves the run's random numbers alone."""
        generator = torch.Generator(self.device).manual_seed(len(shapes))
        return [torch.randn(shape, generator=generator, device=self.device, dtype=self.dtype) for shape in shapes]


def assert_close(found: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    found, expected = (x.detach().float().reshape(len(x), -1) for x in (found, expected))
    sizes = expected.norm(dim=1)
    error = float(((found - expected).norm(dim=1) / (sizes + sizes.mean())).max())
    if not error <= tolerance:  # so that NaN fails
        raise Disagreement(f"its {what} is off by {error:.1e}, and {tolerance:.0e} is allowed")


def _compare(shapes: Shapes, fast: Callable[..., Any], reference: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
    """Outputs and gradients. Both functions return a sequence of tensors, and the reference gets fp32."""
    results = []
    for function, dtype in ((fast, shapes.dtype), (reference, torch.float32)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        with torch.enable_grad():
            outputs = function(*leaves)
            upstream = [x.flip(0) for x in shapes.random(*(output.shape for output in outputs))]
            results.append((outputs, torch.autograd.grad(outputs, leaves, upstream)))
    for what, found, expected in zip(("output", "gradient"), *results, strict=True):
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, theirs, TOLERANCES[shapes.dtype], what)


def check_rms_norm(shapes: Shapes) -> None:
    for size in shapes.norm_sizes:
        _check_one_norm(shapes, size)


def _check_one_norm(shapes: Shapes, size: int) -> None:
    norm = fused.TritonRmsNorm(shapes.norm_eps, shapes.norm_plus_one)
    x, added, grad, skipped, weight = shapes.random(*[(TOKENS, size)] * 4, (size,))

    def reference(x: Tensor) -> tuple[Tensor, fused.Pullback]:
        return fused.rms_norm(x.float(), weight.float(), eps=norm.eps, plus_one=norm.plus_one)

    _compare(shapes, lambda x: norm(x, weight)[:1], lambda x: reference(x)[:1], [x])

    total, output = norm.add_forward(x, added, weight)
    again, grad_total = norm.add_backward(grad, skipped, total, weight)
    expected, pullback = reference(x.float() + added)
    tolerance = TOLERANCES[shapes.dtype]
    assert_close(total, x.float() + added, tolerance, "sum")
    assert_close(output, expected, tolerance, "output")
    assert_close(again, expected, tolerance, "recomputed output")
    assert_close(grad_total, pullback(grad.float())[0] + skipped, tolerance, "gradient")  # type: ignore[operator]


def check_rope(shapes: Shapes) -> None:
    size = shapes.rotary_size
    heads = (shapes.heads, shapes.kv_heads)
    q, k, angles = shapes.random(*((TOKENS, count, shapes.head_size) for count in heads), (TOKENS, 2, 1, size // 2))
    cos, sin = angles.unbind(1)

    def reference(*tensors: Tensor) -> list[Tensor]:
        return [torch.cat([fused.rotate_reference(x[..., :size], cos, sin), x[..., size:]], -1) for x in tensors]

    _compare(shapes, lambda q, k: fused.triton_rotate(q, k, cos, sin), reference, [q, k])


def check_glu(step: Any, reference: fused.CheapStep, shapes: Shapes, spread: float = 1.0) -> None:
    gate, up = (spread * x for x in shapes.random((TOKENS, shapes.mlp_width), (TOKENS, shapes.mlp_width)))
    _compare(shapes, lambda *inputs: step(*inputs)[:1], lambda *inputs: reference(*inputs)[:1], [gate, up])
    expected = reference(gate.float(), up.float())[0]
    assert_close(step.backward(gate, gate, up)[0], expected, TOLERANCES[shapes.dtype], "recomputed output")


def check_clamped_swiglu(shapes: Shapes) -> None:
    reference = fused.ClampedSwiglu(*shapes.clamp)
    check_glu(TritonGlu(gelu=False, clamped=reference), reference, shapes, spread=reference.limit)


def check_loss(shapes: Shapes) -> None:
    """On one whole slice of the vocabulary, and the part that is left at its end."""
    whole = loss.slice_width(TOKENS, shapes.device, triton=True)
    words = min(shapes.vocabulary, whole + shapes.vocabulary % whole)
    (weight,) = shapes.random((words, shapes.width))
    weight *= shapes.width**-0.5
    targets = torch.linspace(0, words - 1, TOKENS, device=shapes.device).long()
    hidden = 12 * weight[targets.roll(1)]  # one rival leads, or the odds would hardly show in the gradient
    _compare(
        shapes,
        lambda x: [fused.log_probs(x, weight, targets, triton=True, cap=shapes.logit_cap)],
        lambda x: [fused.log_probs_reference(x, weight.float(), targets, cap=shapes.logit_cap)],
        [hidden],
    )


def check_dequantise(shapes: Shapes) -> None:
    shape = 100, 448  # the kernel sees a flat tensor, so any size serves that has several blocks of scales
    (weight,) = shapes.random(shape)
    for kind, double in shapes.four_bits:
        if kind == "mxfp4":
            codes, exponents = _random_mxfp4(shapes, *shape)
            found = mxfp4.triton_dequantise(codes, exponents, shapes.dtype)
            expected = mxfp4.dequantise(codes, exponents, torch.float32)
        else:
            codes, scales = quantised.quantise(weight, kind, double, shapes.device)
            found = quantised.triton_dequantise(codes, scales, kind, shape, shapes.dtype)
            expected = quantised.dequantise(codes, scales, kind, shape, torch.float32)
        assert_close(found, expected, TOLERANCES[shapes.dtype], "output")


def _random_mxfp4(shapes: Shapes, rows: int, width: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator(shapes.device).manual_seed(0)
    options: dict[str, Any] = {"generator": generator, "device": shapes.device, "dtype": torch.uint8}
    codes = torch.randint(256, (rows, width // 2), **options)
    return codes, torch.randint(120, 125, (rows, width // mxfp4.BLOCK), **options)


def check_grouped(shapes: Shapes) -> None:
    """With each size of tile. Of three experts the second has no token, and the first more than one tile of them."""
    outputs, inputs, quant, double = shapes.stack
    with torch.device("meta"):
        stack = FrozenStack(3, inputs, outputs)
    stack.quant = quant
    stack.double_quant = double
    if quant == "mxfp4":
        stack.take_mxfp4(*_random_mxfp4(shapes, 3 * outputs, inputs))
    else:
        stack.weight = frozen(shapes.random((3, outputs, inputs))[0].mul_(inputs**-0.5))
        stack.quantise_on(shapes.device)
    for tile in (grouped_kernels.SMALL_TILE, grouped_kernels.LARGE_TILE):
        chosen = torch.where(torch.arange(tile * 3 // 2, device=shapes.device) % 5 == 0, 2, 0).view(-1, 2)
        rows = grouped_kernels.TritonTiles(chosen, 3)
        _check_grouped_products(shapes, rows, stack.matrices(), forward=True)
        _check_grouped_products(shapes, rows, stack.matrices(), forward=False)

        y, weights, total = shapes.random((chosen.numel(), inputs), chosen.shape, (len(chosen), inputs))
        expected = total.float().index_add(0, rows.tokens, y.float() * weights.take(rows.choices)[:, None])
        rows.add_to_tokens(total, y, weights)
        assert_close(total, expected, TOLERANCES[shapes.dtype], "sum")


def _check_grouped_products(shapes: Shapes, rows: grouped_kernels.TritonTiles, base: Matrices, forward: bool) -> None:
    """An adapter's first product, the base's with its second, and the gradient of the first's matrix."""
    experts, outputs, inputs = base.shape
    rank = shapes.rank or 1
    x, bias, a, b = shapes.random(
        (len(rows.choices), inputs if forward else outputs),
        (experts, outputs),
        (experts, rank, inputs),
        (experts, outputs, rank),
    )
    adapter = [Matrices(matrix.float() * x.shape[1] ** -0.5, matrix.shape) for matrix in (a, b)]
    first, second = adapter if forward else adapter[::-1]
    has_bias = forward and shapes.stack_bias
    low = rows.product(x, first, forward=forward)
    update = Update(low, second) if shapes.rank else None
    y = rows.product(x, base, forward=forward, update=update, bias=bias if has_bias else None)
    left, right = (low, x) if forward else (x, low)
    grad = torch.zeros_like(first.values)
    rows.write_gradient(grad, left, right)

    def times(x: Tensor, matrices: Matrices, expert: int) -> Tensor:
        weight = matrices.of(slice(expert, expert + 1), torch.float32)[0]
        return x.float() @ (weight.T if forward else weight)

    tolerance = TOLERANCES[shapes.dtype]
    for expert in rows.row_experts.unique().tolist():
        own = rows.row_experts == expert
        expected = times(x[own], base, expert) + (bias[expert] if has_bias else 0)
        if update is not None:
            expected += times(low[own], second, expert)
        assert_close(y[own], expected, tolerance, "output" if forward else "gradient")
        assert_close(low[own], times(x[own], first, expert), tolerance, "adapter's product")
        assert_close(grad[expert], left[own].float().T @ right[own].float(), tolerance, "adapter's gradient")


def check_convolution(shapes: Shapes) -> None:
    lengths = [1, 2, TOKENS, 20]
    bounds = Documents.of(lengths, lengths).to(shapes.device).bounds
    convolve = convolution.Convolve(convolution.Boundaries(bounds, sum(lengths), shapes.taps), triton=True)
    x, weight, bias = shapes.random((sum(lengths), shapes.width), (shapes.width, 1, shapes.taps), (shapes.width,))

    def reference(x: Tensor) -> list[Tensor]:
        """In fp64, since cuDNN would round fp32 to TF32."""
        return [convolution.convolve_reference(lengths, x.double(), weight, bias).float()]

    _compare(shapes, lambda x: [convolve(x, weight, bias)], reference, [x])


def check_delta_rule(shapes: Shapes) -> None:
    """Against the chunks in torch, with a decay so weak that a state outlasts its chunk."""
    heads = delta_rule.Heads(shapes.kv_heads, shapes.heads, shapes.head_size, shapes.value_size)
    lengths = [1, 2 * chunks.CHUNK + 5, TOKENS]
    spans = chunks.spans_of(lengths, shapes.device, lambda table: torch.as_tensor(table).to(shapes.device))

    def rule(kind: type[delta_rule.Chunks], qkv: Tensor, step: Tensor, beta: Tensor) -> list[Tensor]:
        log_decay = -step.float().sigmoid() / 20
        return [delta_rule.DeltaRule(heads, spans, kind)(log_decay, beta.float().sigmoid(), fused.identity, qkv)]

    inputs = shapes.random(*((sum(lengths), width) for width in (sum(heads.widths), shapes.heads, shapes.heads)))
    fast = functools.partial(rule, delta_kernels.TritonChunks)
    _compare(shapes, fast, functools.partial(rule, delta_rule.Chunks), inputs)


class _FlashAsIfLong(flash.FlashAttention):
    long_pass = 0


class _EfficientInSmallBlocks(sdpa.EfficientAttention):
    tile_queries = 33
    span_keys = 50
    band_queries = 8


def check_flash(shapes: Shapes) -> None:
    if flash.flash_takes(shapes.head_size):  # any other layer uses sdpa
        _check_attention(shapes, [(flash.FlashAttention, 0), (flash.FlashAttention, 24), (_FlashAsIfLong, 0)])


def check_sdpa_in_blocks(shapes: Shapes) -> None:
    """Nothing could take its place, so this is for the tests on a card, and no run starts with it."""
    _check_attention(shapes, [(_EfficientInSmallBlocks, window) for window in (0, 24, 100)])


def _check_attention(shapes: Shapes, kinds_and_windows: list[tuple[type[attention.SharesKeys], int]]) -> None:
    """Three documents after a prefix that all see."""
    prefix = 150
    lengths = [1, 20, TOKENS]
    documents = Documents.after_prefix(prefix, lengths).to(shapes.device)
    heads = shapes.heads, shapes.kv_heads, shapes.kv_heads
    inputs = shapes.random(*((prefix + sum(lengths), count, shapes.head_size) for count in heads))
    if shapes.sinks:  # near the log-sums, so that they take a good share of the weight
        inputs.append(torch.linspace(3, 5, shapes.heads, device=shapes.device, dtype=shapes.dtype))

    def attend(kind: Any, window: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> list[Tensor]:
        return [attention.attend_packed(kind(documents, window, q), documents, q, k, v, sinks=sinks)]

    for kind, window in kinds_and_windows:
        fast = functools.partial(attend, kind, window)
        _compare(shapes, fast, functools.partial(attend, attention.eager_attention, window), inputs)


def launch_something(shapes: Shapes) -> None:
    """Raises if Triton can't work here at all, as where a verdict came from a machine that had a C compiler."""
    fused.triton_swiglu.forward(*shapes.random((1, 64), (1, 64)))


def suits(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel would be the faster way here."""
    return name != "grouped" or grouped_kernels.can_multiply(dtype, device)


def check(name: str, shapes: Shapes) -> None:
    """Raises if the kernel does not compile, run or agree."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")  # TF32's rounding would be blamed on the kernel
    try:
        CHECKS[name](shapes)
    finally:
        torch.set_float32_matmul_precision(precision)


CHECKS: dict[str, Callable[[Shapes], None]] = {
    "rms_norm": check_rms_norm,
    "rope": check_rope,
    "swiglu": functools.partial(check_glu, fused.triton_swiglu, fused.swiglu),
    "geglu": functools.partial(check_glu, fused.triton_geglu, fused.geglu),
    "clamped_swiglu": check_clamped_swiglu,
    "loss": check_loss,
    "dequantise": check_dequantise,
    "grouped": check_grouped,
    "convolution": check_convolution,
    "delta_rule": check_delta_rule,
    "flash": check_flash,
}
