"""What comes after the last block: the language model's head, and a task's."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loratrain import fused
from loratrain.fused.adapted_loss import adapted_log_probs, adapted_log_probs_reference, adapted_logits
from loratrain.fused.divergence import LazyLogits
from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.fused.loss import soft_cap
from loratrain.fused.products import linear, working_dtype
from loratrain.lora import Embedding
from loratrain.prepare.origin import LabelUnits

Reader = Callable[[LazyLogits], Any]  # for a loss on the whole vocabulary, which computes the logits in parts


class Head(Embedding, UsesKernels):
    """A table like the embedding, and often the same one, that is multiplied and not looked up."""

    is_lookup = False
    fused = True
    triton = False

    def __init__(self, rows: int, width: int, divisor: float = 1.0, cap: float | None = None) -> None:
        super().__init__(rows, width)
        self.divisor = divisor  # of the logits
        self.cap = cap  # a soft one, after that

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None, temperature: float = 1.0, *, read: Reader | None = None
    ) -> Any:
        """The targets' log-probabilities [S]; with no targets, the logits [S, vocabulary], or what `read` returns."""
        # The temperature divides the capped logits. That is the same as dividing both the input and the cap.
        divisor = self.divisor * temperature
        if divisor != 1:
            hidden = hidden / divisor
        cap = None if self.cap is None else self.cap / temperature

        if read is not None:  # called here, since only here FSDP and ZeRO-3 have the table whole
            hidden = hidden.to(working_dtype(hidden))
            adapter = None if self.lora_A is None else self.adapter_factors(hidden)
            return read(LazyLogits(hidden, self.table(hidden.dtype), cap, adapter))
        if self.lora_A is not None:
            return self.adapted(hidden, targets, cap)
        if targets is None:
            return soft_cap(linear(hidden, self.table(hidden.dtype)).float(), cap)
        if not self.fused:
            return fused.log_probs_reference(hidden, self.table(hidden.dtype), targets, cap)
        is_frozen = self.rows is None and not self.weight.requires_grad
        table = self.weight if is_frozen else self.table(hidden.dtype)  # a frozen one is cast a slice at a time
        return fused.log_probs(hidden, table, targets, self.triton, cap)

    def adapted(self, hidden: Tensor, targets: Tensor | None, cap: float | None = None) -> Tensor:
        """With an adapter. B A is never formed, so that the frozen table needs no gradient."""
        low_rank, lora_B = self.adapter_factors(hidden)
        table = self.table(hidden.dtype)
        if targets is None:
            return adapted_logits(hidden, table, low_rank, lora_B, cap)
        log_probs = adapted_log_probs if self.fused else adapted_log_probs_reference
        return log_probs(hidden, table, low_rank, lora_B, targets, cap)

    def adapter_factors(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """[S, r] and [vocabulary, r], whose product the adapter adds to the logits."""
        assert self.lora_A is not None and self.lora_B is not None
        dropped = F.dropout(hidden, self.dropout, self.training)
        return F.linear(dropped, self.lora_A.to(hidden.dtype)) * self.scale, self.lora_B.to(hidden.dtype)

    def kernels_wanted(self) -> KernelSizes:
        """The kernel gives the table no gradient."""
        if any(weight.requires_grad for weight in self.parameters()):
            return {}
        vocabulary, width = self.weight_shape
        sizes = {"vocabulary": vocabulary, "width": width}
        return {"loss": sizes if self.cap is None else sizes | {"logit_cap": self.cap}}

    def use_kernels(self, names: Collection[str]) -> None:
        self.triton = "loss" in names and bool(self.kernels_wanted())


class Score(nn.Module):
    """A task's head: classes, a number, or a value. It starts at 0, and computes in fp32."""

    def __init__(self, outputs: int, width: int, units: LabelUnits | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, width))
        self.units = units or LabelUnits()  # a regression fills them in once it knows whether it resumes

    def forward(self, hidden: Tensor, log_probs: Tensor | None) -> Tensor:
        """[S, outputs], after a column of the log-probabilities if there are any."""
        scores = F.linear(hidden.float(), self.weight)
        if self.units.deviation != 1:
            scores = scores * self.units.deviation
        if self.units.mean:  # in fp64, where a large one does not round small differences away
            scores = scores.double() + self.units.mean
        return scores if log_probs is None else torch.cat([log_probs[:, None], scores], dim=1)

    def merged(self) -> Tensor:
        """The weight as it is exported: in the labels' units."""
        return self.weight.float() * self.units.deviation
