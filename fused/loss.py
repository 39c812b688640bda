"""The log-probability of each target, without ever holding a batch's logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loratrain.fused.launching import ceil_div, kernel, next_power_of_two, row_tiles
from loratrain.fused.products import product, working_dtype

if TYPE_CHECKING:
    import triton.language as tl

# Logits that exist at a time: on a CPU few enough to stay in its cache, on a card enough to fill it.
LOGITS_AT_A_TIME = {"cpu": 2**19, "cuda": 2**26}
TILE_POSITIONS = {"cpu": 2**11, "cuda": 2**14}  # under a frozen head; each takes some rows of the width in fp32
WIDEST_SLICE = 16384  # the kernel holds a row of a slice in registers


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """Squeezes them between -cap and cap, and leaves small ones almost as they are."""
    return logits if cap is None else cap * torch.tanh(logits / cap)


def log_probs_reference(hidden: Tensor, weight: Tensor, targets: Tensor, cap: float | None = None) -> Tensor:
    """The log-probability of each target: hidden [S, width], weight [vocabulary, width] -> [S]."""
    return -F.cross_entropy(soft_cap(F.linear(hidden, weight).float(), cap), targets, reduction="none")


def log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, triton: bool = False, cap: float | None = None
) -> Tensor:
    """The same, a part of the logits at a time. A frozen head goes by slices of the vocabulary, and may be narrower."""
    if weight.requires_grad and torch.is_grad_enabled():  # by chunks of positions, each computed again in backward
        size = positions_at_a_time(hidden.device, len(weight))
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(log_probs_reference, x, weight, y, cap, use_reentrant=False) for x, y in chunks])
    wants_grad = hidden.requires_grad and torch.is_grad_enabled()
    size = TILE_POSITIONS["cpu" if hidden.is_cpu else "cuda"]
    if len(hidden) > size:
        tiles = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([_LogProbs.apply(x, weight, y, wants_grad, triton, cap) for x, y in tiles])
    result: Tensor = _LogProbs.apply(hidden, weight, targets, wants_grad, triton, cap)
    return result


def slice_width(positions: int, device: torch.device, triton: bool) -> int:
    """How many words of the vocabulary are scored at a time."""
    words = max(256, _logits_at_a_time(device) // max(1, positions) // 256 * 256)
    if triton:  # a power of two, so that passes of all sizes share a few compilations
        return min(next_power_of_two(words + 1) // 2, WIDEST_SLICE)
    return words


def positions_at_a_time(device: torch.device, vocabulary: int) -> int:
    """Where each needs all of its logits at once."""
    return max(256, _logits_at_a_time(device) // vocabulary)


def _logits_at_a_time(device: torch.device) -> int:
    return LOGITS_AT_A_TIME.get(device.type, LOGITS_AT_A_TIME["cuda"])


class _LogProbs(torch.autograd.Function):
    """An online softmax over the tokens other than the target, its rivals, that also finds the gradient.

    d log p / d hidden = (1 - p) (the target's row of the head - the rivals' rows, averaged by their probabilities).
    Forward sums that average while it has the logits, which saves backward a third product. The target stays
    apart, in fp32: near p = 1, half precision would leave nothing but rounding.
    Under a soft cap, each row in that formula is multiplied by the cap's slope at its logit.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, wants_grad: bool, triton: bool, cap: float | None
    ) -> Tensor:
        ctx.dtype = hidden.dtype
        hidden = hidden.to(working_dtype(hidden))
        targets = targets.contiguous()
        peak = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        total = torch.zeros_like(peak)
        rival_rows = torch.zeros_like(hidden, dtype=torch.float32) if wants_grad else None
        words = slice_width(len(hidden), hidden.device, triton)
        fold = _triton_fold if triton else _fold
        for start in range(0, len(weight), words):
            rows = weight[start : start + words].to(hidden.dtype)
            exps, shrink = fold(product(hidden, rows.T), targets, start, peak, total, cap)
            if rival_rows is not None:
                torch.addcmul(product(exps, rows), rival_rows, shrink, out=rival_rows)
            del exps  # before the next slice's logits are made
        target_rows = weight[targets]
        target_logits = soft_cap((hidden.float() * target_rows).sum(-1, keepdim=True), cap)
        if cap is not None:
            target_rows = target_rows * (1 - (target_logits / cap).square())
        log_odds = target_logits - (peak + total.log())  # log(p / (1 - p))
        if rival_rows is not None:
            ctx.save_for_backward(rival_rows.div_(-total).add_(target_rows).mul_(torch.sigmoid(-log_odds)))
        return F.logsigmoid(log_odds.squeeze(-1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (grads[0][:, None] * gradient).to(ctx.dtype), None, None, None, None, None


def _fold(
    logits: Tensor, targets: Tensor, start: int, peak: Tensor, total: Tensor, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Takes a slice's rivals into the running maximum `peak` and the running sum `total` of exp(logit - peak).

    Both are [S, 1]. Returns the slice's exp(logit - peak) times the cap's slope, and the factor by which the earlier
    slices' shrink.
    """
    wide = logits.float()
    if cap is not None:
        slope = 1 - wide.div_(cap).tanh_().square()
        wide.mul_(cap)
    column = targets[:, None] - start
    clamped = column.clamp(0, wide.shape[1] - 1)
    wide.scatter_add_(1, clamped, torch.zeros_like(peak).masked_fill_(clamped == column, -torch.inf))
    new_peak = torch.maximum(peak, wide.amax(-1, keepdim=True))
    shrink = (peak - new_peak).exp_()
    exps = wide.sub_(new_peak).exp_()
    peak.copy_(new_peak)
    total.mul_(shrink).add_(exps.sum(-1, keepdim=True))
    if cap is not None:
        exps.mul_(slope)
    return exps.to(logits.dtype), shrink


def _triton_fold(
    logits: Tensor, targets: Tensor, start: int, peak: Tensor, total: Tensor, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    rows, words = logits.shape
    tile_rows, tile_columns, warps = row_tiles(words)
    shrink = torch.empty_like(peak)
    _loss(
        (ceil_div(rows, tile_rows),),
        warps=warps,
        logits=logits,
        targets=targets,
        peak=peak,
        total=total,
        shrink=shrink,
        cap=cap,
        start=start,
        words=words,
        rows=rows,
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )
    return logits, shrink


@kernel(writes=("shrink",), updates=("logits", "peak", "total"))
def _loss(
    logits: tl.tensor,
    targets: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    shrink: tl.tensor,
    cap: tl.tensor,
    start: tl.tensor,
    words: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    real = row < rows
    inside = real & (column < words)
    values = tl.load(logits + row * words + column, inside, other=0.0).to(tl.float32)
    if cap is not None:
        squeezed = 2.0 * tl.sigmoid(2.0 * values / cap) - 1.0  # tanh, which the interpreter lacks
        values = cap * squeezed
    target = (tl.load(targets + row, real, other=0) - start).to(tl.int32)
    values = tl.where(inside & (column != target), values, -float("inf"))

    old_peak = tl.load(peak + row, real, other=0.0)
    old_total = tl.load(total + row, real, other=0.0)
    new_peak = tl.maximum(old_peak, tl.max(values, axis=1)[:, None])
    factor = tl.exp(old_peak - new_peak)
    exps = tl.exp(values - new_peak)
    new_total = old_total * factor + tl.sum(exps, axis=1)[:, None]
    if cap is not None:
        exps *= 1.0 - squeezed * squeezed

    tl.debug_barrier()  # every warp must have read the old peak and total before one overwrites them
    tl.store(logits + row * words + column, exps, inside)
    tl.store(peak + row, new_peak, real)
    tl.store(total + row, new_total, real)
    tl.store(shrink + row, factor, real)
