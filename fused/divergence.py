"""How far a student's next-token distributions are from a teacher's, without ever holding a batch's logits.

With p the student's distribution and q the teacher's, `beta` chooses the divergence (Agarwal et al., 2023):

    0        KL(q ‖ p), the forward KL
    1        KL(p ‖ q), the reverse KL
    between  beta KL(q ‖ m) + (1 - beta) KL(p ‖ m), the Jensen-Shannon divergence, where m = beta q + (1 - beta) p

Tables may be padded to different sizes. Both distributions are then over the rows that both have.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loratrain.fused.adapted_loss import adapted_logits
from loratrain.fused.loss import positions_at_a_time, soft_cap

COPIES_OF_LOGITS = 9  # in fp32, of one chunk: the most that exist at a time


@dataclass
class LazyLogits:
    """What a head's logits [S, vocabulary] are computed from."""

    hidden: Tensor  # [S, width]
    table: Tensor  # [vocabulary, width]
    cap: float | None = None
    adapter: tuple[Tensor, Tensor] | None = None  # the hidden state times its A [S, r], and its B [vocabulary, r]

    def compute(self) -> Tensor:
        if self.adapter is not None:
            return adapted_logits(self.hidden, self.table, *self.adapter, self.cap)
        return soft_cap(F.linear(self.hidden, self.table).float(), self.cap)

    def split(self, size: int) -> list[LazyLogits]:
        """Into chunks of so many positions."""
        chunks = [dataclasses.replace(self, hidden=hidden) for hidden in self.hidden.split(size)]
        if self.adapter is not None:
            low_rank, lora_B = self.adapter
            for chunk, own in zip(chunks, low_rank.split(size), strict=True):
                chunk.adapter = own, lora_B
        return chunks


def divergence_reference(student: LazyLogits, teacher: LazyLogits, beta: float, temperature: float) -> Tensor:
    """At each position [S]. The temperature divides both models' logits."""
    log_p, log_q = _log_distributions(student.compute(), teacher.compute().detach(), temperature)
    if beta == 0:
        return _kl(log_q, log_p)
    if beta == 1:
        return _kl(log_p, log_q)
    log_mixture = torch.logaddexp(log_q + math.log(beta), log_p + math.log1p(-beta))
    return beta * _kl(log_q, log_mixture) + (1 - beta) * _kl(log_p, log_mixture)


def divergence(student: LazyLogits, teacher: LazyLogits, beta: float, temperature: float) -> Tensor:
    """The same, by chunks of positions."""

    def of_chunk(own: LazyLogits, taught: LazyLogits) -> Tensor:
        values: Tensor = _Divergence.apply(own.compute(), taught.compute(), beta, temperature)
        return values

    is_frozen = student.adapter is None and not student.table.requires_grad
    size = _chunk_size(student, teacher)
    parts = []
    for own, taught in zip(student.split(size), teacher.split(size), strict=True):
        if is_frozen and own.hidden.requires_grad and torch.is_grad_enabled():
            # A position's gradient is found now, while the logits are there, which saves backward two products.
            hidden = own.hidden.detach().requires_grad_()
            values = of_chunk(dataclasses.replace(own, hidden=hidden), taught)
            (gradient,) = torch.autograd.grad(values.sum(), hidden)
            parts.append(_WithGradient.apply(own.hidden, values.detach(), gradient))
        else:  # a table's gradient mixes the positions, so backward computes the chunk again
            parts.append(checkpoint(of_chunk, own, taught, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(parts)


@torch.no_grad()
def compare(student: LazyLogits, teacher: LazyLogits, targets: Tensor, beta: float, temperature: float) -> Tensor:
    """For validation, [S, 4]: the divergence, and then three that depend on neither `beta` nor the temperature.

    Those are the forward KL, whether the top tokens agree, and the student's cross-entropy on the targets.
    """
    size = _chunk_size(student, teacher)
    parts = []
    for own, taught, wanted in zip(student.split(size), teacher.split(size), targets.split(size), strict=True):
        logits, teacher_logits = own.compute(), taught.compute()
        columns = [
            _Divergence.apply(logits, teacher_logits, beta, temperature),
            _Divergence.apply(logits, teacher_logits, 0.0, 1.0),
            (logits.argmax(-1) == teacher_logits.argmax(-1)).float(),
            F.cross_entropy(logits, wanted, reduction="none"),
        ]
        parts.append(torch.stack(columns, dim=1))
    return torch.cat(parts)


def _chunk_size(student: LazyLogits, teacher: LazyLogits) -> int:
    return positions_at_a_time(student.hidden.device, max(len(student.table), len(teacher.table)))


def _log_distributions(logits: Tensor, teacher_logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    shared = min(logits.shape[1], teacher_logits.shape[1])
    log_p = (logits[:, :shared] / temperature).log_softmax(-1)
    log_q = (teacher_logits[:, :shared] / temperature).log_softmax(-1)
    return log_p, log_q


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


class _Divergence(torch.autograd.Function):
    """From logits. Autograd would keep several times as much, and give rounding noise where p = q.

    The gradient for the student's logits is p - q under the forward KL. Otherwise it is p (r - the mean of r under p),
    where r is log(p / q) under the reverse KL, and (1 - beta) log(p / m) under the Jensen-Shannon divergence.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, teacher_logits: Tensor, beta: float, temperature: float) -> Tensor:
        log_p, log_q = _log_distributions(logits, teacher_logits, temperature)
        log_ratio = log_q - log_p  # log(q / p)
        p, q = log_p.exp_(), log_q.exp_()
        if beta == 0:
            values = log_ratio.mul_(q).sum(-1)
            gradient = p.sub_(q)
        elif beta == 1:
            r = log_ratio.neg_()
            values = (p * r).sum(-1)
            gradient = r.sub_(values[:, None]).mul_(p)
        else:
            r = torch.logaddexp(log_ratio + math.log(beta), p.new_full((), math.log1p(-beta))).neg_()  # log(p / m)
            student_kl = (p * r).sum(-1)
            teacher_kl = log_ratio.add_(r).mul_(q).sum(-1)
            values = beta * teacher_kl + (1 - beta) * student_kl
            gradient = r.sub_(student_kl[:, None]).mul_(p).mul_(1 - beta)
        ctx.save_for_backward(gradient)
        ctx.temperature = temperature
        ctx.padding = logits.shape[1] - gradient.shape[1]
        return values

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        gradient = gradient * (grads[0][:, None] / ctx.temperature)
        return F.pad(gradient, (0, ctx.padding)) if ctx.padding else gradient, None, None, None


class _WithGradient(torch.autograd.Function):
    """Returns `values` [S], each of which has its row of `gradient` [S, width] as its gradient for `hidden`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, values: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (grads[0][:, None] * gradient).to(gradient.dtype), None, None
