"""Matrix products, by the library and in the precision in which this machine is fastest."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_TOKENS = 16  # up to here, as in generation, a product waits for memory and not for arithmetic
FEW_FOR_ONEDNN = range(5, 65)  # tokens. In fp32, it reads W as it lies, where MKL would first copy it into panels

_CPU = torch.cpu.get_capabilities()
HAS_ONEDNN = torch.backends.mkldnn.is_available()
# oneDNN also says yes where it would emulate bf16, and says no where ONEDNN_MAX_CPU_ISA hides the instructions.
CPU_HAS_BF16 = bool(
    (_CPU.get("avx512_bf16") or _CPU.get("amx_bf16")) and HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
)
# MKL, which torch takes for fp32, uses no AVX-512 on AMD's processors. Only those have SSE4a.
ONEDNN_FOR_FP32 = bool(_CPU.get("sse4a") and _CPU.get("avx512_f") and HAS_ONEDNN)


def working_dtype(x: Tensor) -> torch.dtype:
    """What to multiply x in. A CPU with no instructions for bf16 is many times faster in fp32."""
    emulated = x.device.type == "cpu" and x.dtype == torch.bfloat16 and not CPU_HAS_BF16
    return torch.float32 if emulated else x.dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. For a few tokens, as in generation, a CPU is faster with W first."""
    y = None if torch.compiler.is_compiling() or not x.is_cpu else _weight_first(x, weight)
    if y is None:
        return F.linear(x, weight, bias)
    return _own(y) if bias is None else _own(y).add_(bias)


def _own(y: Tensor) -> Tensor:
    """No view: callers add to it in place."""
    return y if y._base is None else y.clone(memory_format=torch.contiguous_format)


def _weight_first(x: Tensor, weight: Tensor) -> Tensor | None:
    """(W xᵀ)ᵀ, or None if x has too many tokens for that to pay."""
    tokens = x.shape[0]
    if tokens in FEW_FOR_ONEDNN and x.dtype == torch.float32 and HAS_ONEDNN and not torch.is_grad_enabled():
        transposed: Tensor = torch.ops.mkldnn._linear_pointwise.default(weight, x, None, "none", [], "")
        return transposed.T
    if tokens > FEW_TOKENS:
        return None
    slices = math.gcd(weight.shape[0], torch.get_num_threads()) if tokens == 1 else 1  # one for each core
    return torch.bmm(weight.unflatten(0, (slices, -1)), x.T.expand(slices, -1, -1)).flatten(0, 1).T


def product(x: Tensor, frozen: Tensor, add_to: Tensor | None = None) -> Tensor:
    """add_to + x @ frozen, outside autograd. The sum is made in `add_to`. A narrower matrix is widened first."""
    if torch.compiler.is_compiling():
        if add_to is None:
            output: Tensor = _opaque_product(x, frozen)
            return output
        _opaque_add_product(x, frozen, add_to)
        return add_to
    frozen = frozen.to(x.dtype)
    if x.is_cpu:
        weight = frozen.T
        y = _weight_first(x, weight) if weight.is_contiguous() else None
        if y is None and ONEDNN_FOR_FP32 and x.dtype == torch.float32:
            y = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        if y is not None:
            return _own(y) if add_to is None else add_to.add_(y)
    return x @ frozen if add_to is None else add_to.addmm_(x, frozen)


# Operators, so that torch.compile can't look inside. It would turn addmm_ into a copy and an addmm,
# take the slower library, and keep a widened weight for backward.
@torch.library.custom_op("loratrain::product", mutates_args=())
def _opaque_product(x: Tensor, frozen: Tensor) -> Tensor:
    return product(x, frozen)


@_opaque_product.register_fake
def _product_shape(x: Tensor, frozen: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], frozen.shape[1])


@torch.library.custom_op("loratrain::add_product", mutates_args=("total",))
def _opaque_add_product(x: Tensor, frozen: Tensor, total: Tensor) -> None:
    product(x, frozen, total)


def gradient_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """leftᵀ @ right in a weight's dtype: [T, m] and [T, n] -> [m, n]."""
    if left.device.type == "cpu" and left.shape[1] > right.shape[1]:
        return (right.T @ left).T.to(dtype)  # this way round is twice as fast
    if left.dtype.itemsize == 2 and dtype == torch.float32 and _can_return_fp32(left):
        return torch.mm(left.T, right, out_dtype=dtype)
    return (left.T @ right).to(dtype)


def fp32_scores(q: Tensor, keys: Tensor) -> Tensor:
    """q @ keysᵀ over two batch dimensions. Half precision is too coarse for large scores."""
    if q.dtype.itemsize == 2 and _can_return_fp32(q):
        scores = torch.bmm(q.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        return scores.view(*q.shape[:3], -1)
    return q.float() @ keys.float().mT


def _can_return_fp32(x: Tensor) -> bool:
    """cuBLAS sums in fp32 anyway, and can hand that sum over: no rounding, and no cast."""
    if x.device.type == "cpu" or torch.version.hip or torch.compiler.is_compiling():
        return False
    return x.is_meta or x.dtype == torch.float16 or torch.cuda.get_device_capability(x.device)[0] >= 8
