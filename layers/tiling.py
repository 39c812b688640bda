"""Work that treats each token alone, done over a tile of the tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def in_tiles(function: Callable[..., Any], tile_tokens: int, *inputs: Tensor | None) -> Any:
    """function(*inputs), whose inputs and outputs are each [T, ...]. It may return one tensor or a tuple.

    Only the inputs are kept for backward, which computes one tile at a time again. This is plain autograd, so each
    weight gets one gradient, summed over the tiles, as the backends' hooks expect.
    """
    assert inputs[0] is not None
    count = len(inputs[0].split(tile_tokens))
    by_input = [[None] * count if x is None else x.split(tile_tokens) for x in inputs]
    results = []
    for tile in zip(*by_input, strict=True):
        if torch.is_grad_enabled():
            results.append(checkpoint(function, *tile, use_reentrant=False))
        else:
            results.append(function(*tile))
    if isinstance(results[0], Tensor):
        return torch.cat(results)
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def has_forward_of(kind: type[nn.Module], module: nn.Module) -> bool:
    """Whether neither a subclass nor a plugin has replaced it."""
    return type(module).forward is kind.forward and "forward" not in vars(module)
