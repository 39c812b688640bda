"""Optimizers, and the state that a checkpoint keeps of them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from loratrain.config import Optim
from loratrain.fused import moments as eight_bits

MOMENTS = ("exp_avg", "exp_avg_sq")


def adamw(optim: Optim, weights: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> torch.optim.Optimizer:
    groups = []
    for decays in (True, False):  # norms and biases don't
        if group := [weight for name, weight in weights.items() if (len(shapes[name]) > 1) == decays]:
            groups.append({"params": group, "weight_decay": optim.weight_decay * decays})
    settings = optim.lr, (optim.beta1, optim.beta2), optim.eps
    return (
        AdamW8bit(groups, *settings) if optim.type == "adamw8bit" else torch.optim.AdamW(groups, *settings, fused=True)
    )


@contextlib.contextmanager
def full_moments(optimizer: Any, weights: Iterable[Tensor], updates: int, loading: bool) -> Iterator[None]:
    """Within this, the moments exist in fp32: also before the first step, and if they are kept in 8 bits."""
    states, packs = {weight: optimizer.state[weight] for weight in weights}, isinstance(optimizer, AdamW8bit)
    for weight, state in states.items():
        if MOMENTS[0] not in state:
            state.update({moment: torch.zeros_like(weight) for moment in MOMENTS})
            state["step"] = torch.tensor(float(updates), device=weight.device)
        if packs:
            optimizer.unpack(weight, [state[moment] for moment in MOMENTS])
    yield
    for weight, state in states.items() if packs else ():
        moments = [state.pop(moment) for moment in MOMENTS]
        if loading:
            optimizer.pack(weight, moments)


class AdamW8bit(torch.optim.Optimizer):
    """bitsandbytes' AdamW8bit on each rank's own shard, with moments that a checkpoint can unpack."""

    SMALLEST = 4096  # smaller tensors keep 32 bits, as in bitsandbytes

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        from loratrain.fused.bnb import functional as bnb

        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})
        self.maps = bnb.create_dynamic_map(signed=True), bnb.create_dynamic_map(signed=False)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        from loratrain.fused.bnb import functional as bnb

        for group in self.param_groups:
            (beta1, beta2), eps, rate, decay = (group[key] for key in ("betas", "eps", "lr", "weight_decay"))
            for weight in group["params"]:
                state, values, grad = self.state[weight], local(weight), local(weight.grad).contiguous()
                step = state["step"] = int(state.get("step", 0)) + 1
                if "packed" not in state:
                    state["packed"] = self.packed([torch.zeros_like(values) for _ in self.maps])
                if values.numel() >= self.SMALLEST:
                    (first, second), maps, scales = zip(*state["packed"], strict=True)
                    settings = beta1, beta2, 0.0, 0.0, eps, step, rate  # the zeros are for AdEMAMix
                    bnb.optimizer_update_8bit_blockwise(
                        "adam", grad, values, first, second, *settings, *maps, *scales, decay
                    )
                elif values.numel():
                    (first,), (second,) = state["packed"]
                    bnb.optimizer_update_32bit(
                        "adam", grad, values, first, beta1, eps, step, rate, second, beta2, weight_decay=decay
                    )

    def packed(self, moments: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        if moments[0].numel() < self.SMALLEST:
            return [(values,) for values in moments]
        states: list[tuple[Tensor, ...]] = []
        for values, levels in zip(moments, self.maps, strict=True):
            levels = levels.to(values.device)
            codes, scales = eight_bits.pack(values, levels)
            states.append((codes, levels, scales))
        return states

    def unpack(self, weight: Tensor, moments: Sequence[Tensor]) -> None:
        for moment, (values, *rest) in zip(moments, self.state[weight].get("packed", ()), strict=False):
            local(moment).copy_(eight_bits.unpack(values, *rest) if rest else values)

    def pack(self, weight: Tensor, moments: Sequence[Tensor]) -> None:
        self.state[weight]["packed"] = self.packed([local(moment) for moment in moments])


def local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
