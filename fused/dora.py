"""DoRA (arXiv 2402.09353): each row of W + scale · B A is only a direction, and its length is trained apart.

The layer's weight is magnitude / norm · (W + scale · B A), row by row. As in the paper's section 4.3 and in PEFT, the
norm counts as a constant in backward. So a layer computes as it would under LoRA, and then rescales each output.
"""

from typing import Self

import torch
from torch import Tensor, nn

from loratrain.fused import projection
from loratrain.fused.frozen import FrozenLinear
from loratrain.fused.products import product, working_dtype

SMALLEST_NORM = 1e-12  # a row of zeros stays one, and gives no NaN


@torch.no_grad()
def row_norms_reference(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    norms: Tensor = (weight.float() + scale * b @ a).norm(dim=1)
    return norms.clamp(min=SMALLEST_NORM)


@torch.no_grad()
def row_norms(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Of W + scale · B A in fp32 [out], for the work of r tokens and without that matrix.

    A row's square is |w|² + 2 scale · b · (A w) + scale² · b (A Aᵀ) bᵀ.
    """
    overlap = product(a.to(weight.dtype), weight.T).T.float()  # W Aᵀ [out, r]
    growth = (b * torch.addmm(overlap, b, a @ a.T, beta=2 * scale, alpha=scale**2)).sum(1)
    return (_lengths(weight).square() + growth).clamp_(min=SMALLEST_NORM**2).sqrt_()


def _lengths(weight: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
    return lengths


class RescaledLinear(FrozenLinear):
    """The part of lora.Linear that DoRA adds. Without a magnitude, it changes nothing."""

    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None
    lora_magnitude: nn.Parameter | None  # [out]
    scale: float
    awaits_magnitude = False  # its first values, which take W's
    _kept_norms: tuple[tuple[int, ...], Tensor] | None = None  # with the key that they hold for
    _recorded_norms: Tensor | None = None  # that a CUDA graph reads, so they must stay in memory

    def __init__(self, in_features: int, out_features: int, bias: bool, transposed: bool = False) -> None:
        super().__init__(in_features, out_features, bias, transposed)
        self.register_parameter("lora_magnitude", None)

    def add_magnitude(self) -> None:
        self.lora_magnitude = nn.Parameter(torch.zeros(self.out_features))
        self.awaits_magnitude = True

    @torch.no_grad()
    def start_magnitude(self, dtype: torch.dtype | None) -> None:
        """Once W is quantised, and before it is sharded: its rows' lengths, so that the model starts as its base."""
        if self.awaits_magnitude and self.lora_magnitude is not None:
            self.lora_magnitude.data = _lengths(self.dense(self.compute_dtype or dtype or torch.float32))
            self.awaits_magnitude = False

    def rescaled(self, y: Tensor, direction: Tensor | None = None) -> Tensor:
        """DoRA's output from LoRA's. `direction` is the part of y that is rescaled: by default, all but the bias."""
        if self.lora_magnitude is None:
            return y
        if direction is None:
            direction = self.without_bias(y)
        # Not the factor itself: that is near 1, where half precision would round a young adapter's change away.
        change = self.lora_magnitude / self.norms(y) - 1
        return torch.addcmul(y, direction, change.to(y.dtype))

    def without_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y - self.bias.to(y.dtype)

    def rescaled_weight(self, merged: Tensor) -> Tensor:
        """DoRA's merged weight from LoRA's."""
        if self.lora_magnitude is None:
            return merged
        return merged * (self.lora_magnitude / _lengths(merged.detach()).clamp(min=SMALLEST_NORM))[:, None]

    # --- The norms, which are found once for a step's passes, a validation or a run of decoding

    def norms(self, like: Tensor) -> Tensor:
        key = self._key_of_norms()
        if key is not None and self._kept_norms is not None and self._kept_norms[0] == key:
            if _is_being_recorded(like):
                self._recorded_norms = self._kept_norms[1]
            return self._kept_norms[1]
        assert self.lora_A is not None and self.lora_B is not None
        with torch.no_grad():
            weight = self.dense(self.compute_dtype or like.dtype)
            norms = row_norms(weight.to(working_dtype(weight)), self.lora_A, self.lora_B, self.scale)
        if key is not None and not _is_being_recorded(like):  # a recording computes nothing until it is replayed
            self._kept_norms = key, norms
        return norms

    def _key_of_norms(self) -> tuple[int, ...] | None:
        """Changes whenever the norms may have. None where they must be found anew each time."""
        if torch.compiler.is_compiling():
            return None
        is_inference = not self.training and not torch.is_grad_enabled()
        if not is_inference and not projection.casts_are_kept():
            return None
        weights = [weight for weight in (self.weight, self.lora_A, self.lora_B) if weight is not None]
        return projection.adapter_changes(), *map(id, weights), *(weight._version for weight in weights)

    def train(self, mode: bool = True) -> Self:
        """Whoever writes to a weight's `data`, which no counter sees, can call eval() to have the norms found anew."""
        self._kept_norms = None
        return super().train(mode)


def _is_being_recorded(x: Tensor) -> bool:
    """By a CUDA graph. One that outlives the weights' values calls `forget_casts` first, and so finds norms itself."""
    return x.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
