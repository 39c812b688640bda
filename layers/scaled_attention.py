"""Attention whose queries grow with their position, as in Ministral 3: a long row would flatten the softmax."""

from typing import Any

from torch import Tensor

from loratrain.fused.attention import Attend
from loratrain.layers.attention import Attention
from loratrain.layers.context import Context


class PositionScaledAttention(Attention):
    """A query is multiplied by 1 + growth * log(1 + position // period)."""

    def __init__(self, *, growth: float, period: int, **options: Any) -> None:
        super().__init__(**options)
        self.growth = growth
        self.period = period

    def bind(self, context: Context, layer: int) -> Attend:
        attend = super().bind(context, layer)
        batch = context.batch
        if not self.growth or max(batch.documents.key_lengths) <= self.period:  # every gain is 1
            return attend
        periods = batch.positions // self.period
        gains = (1 + self.growth * periods.float().log1p()).to(context.like.dtype)[:, None, None]

        def attend_scaled(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend(q * gains, k, v)

        return attend_scaled

    def can_cache_prefix(self) -> bool:
        return True

    def can_split(self) -> bool:
        return True
