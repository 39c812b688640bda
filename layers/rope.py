"""Rotary position embeddings (RoPE)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from loratrain.batch import Batch


@dataclass(frozen=True)
class Rope:
    """The settings. Layers whose settings are equal share their angles."""

    theta: float
    size: int  # how many of a head's values are rotated
    factor: float | tuple[float, ...] = 1.0  # divides the frequencies: all alike, or each by its own
    band: tuple[float, float] | None = None  # Llama 3 scales only low frequencies: the wavelengths where that fades in
    gain: float = 1.0  # multiplies queries and keys
    long: Rope | None = None  # LongRoPE: for rows of more than `long_after` tokens
    long_after: int = 0

    def frequencies(self) -> Tensor:
        """[size / 2]"""
        plain = 1.0 / self.theta ** (torch.arange(0, self.size, 2, device="cpu").float() / self.size)
        scaled = plain / torch.tensor(self.factor, device="cpu")
        if self.band is None:
            return scaled
        shortest, longest = self.band
        share_unscaled = (plain / (2 * math.pi) - 1 / longest) / (1 / shortest - 1 / longest)
        return torch.lerp(scaled, plain, share_unscaled.clamp(0, 1))


class RotaryEmbedding(nn.Module):
    frequencies: Tensor
    long_frequencies: Tensor | None

    def __init__(self, rope: Rope) -> None:
        super().__init__()
        self.rope = rope
        self.register_buffer("frequencies", rope.frequencies(), persistent=False)
        self.register_buffer("long_frequencies", rope.long.frequencies() if rope.long else None, persistent=False)

    def angles(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """Each token's cosines and sines: [T, 2, 1, size / 2]."""
        frequencies = self.frequencies
        if self.long_frequencies is not None:
            documents = batch.documents
            is_long = documents.key_bounds.diff() > self.rope.long_after  # [documents]
            is_long = is_long.repeat_interleave(documents.bounds.diff(), output_size=len(batch.tokens))  # [T]
            frequencies = torch.where(is_long[:, None, None], self.long_frequencies, frequencies)
        radians = batch.positions[:, None, None] * frequencies
        return (torch.stack([radians.cos(), radians.sin()], dim=1) * self.rope.gain).to(dtype)


def apply_rope(x: Tensor, angles: Tensor, rotate: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """x is [T, heads, D]. Values past those that the angles cover stay as they are."""
    cos, sin = angles.unbind(1)
    size = 2 * angles.shape[-1]
    if size == x.shape[-1]:
        return rotate(x, cos, sin)
    return torch.cat([rotate(x[..., :size], cos, sin), x[..., size:]], dim=-1)
