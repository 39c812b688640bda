"""Decoding: from prompts to new tokens, greedily or by chance."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from loratrain import InputError
from loratrain.data import Batch, Documents
from loratrain.model import Architecture, KeyValueCache


def sample(logits: Tensor, temperature: float, top_p: float, draws: Tensor | None = None) -> Tensor:
    """`draws`, a number in [0, 1) for each row, makes a row's token independent of the other rows."""
    if temperature < 1e-9:  # dividing by less could overflow
        return logits.argmax(-1)
    chances = (logits / temperature).softmax(-1)
    if top_p < 1:
        ranked, tokens = chances.sort(descending=True)
        ranked[ranked.cumsum(-1) - ranked >= top_p] = 0  # the likelier ones are enough without it
        chances.scatter_(1, tokens, ranked)
    bounds = chances.cumsum(-1, dtype=torch.float64)
    draws = torch.rand(len(logits)) if draws is None else draws
    chosen = torch.searchsorted(bounds, draws.to(bounds)[:, None] * bounds[:, -1:], right=True)
    return chosen[:, 0].clamp(max=logits.shape[1] - 1)


@torch.no_grad()
def decode(
    model: nn.Module,
    shape: Architecture,
    prompts: Sequence[list[int]],
    max_tokens: int,
    stop: Collection[int],
    device: torch.device,
    choose: Callable[[Tensor, list[int]], Tensor],
) -> Iterator[dict[int, int]]:
    """For each pass, the new tokens by the number of their prompt. `choose` gets the logits and those numbers."""
    for prompt in prompts:
        if not 0 < len(prompt) <= shape.max_positions:
            raise InputError(f"A prompt has {len(prompt):,} tokens, and the model takes 1 to {shape.max_positions:,}.")
    rows, cache = dict(enumerate(map(list, prompts))), None
    for _ in range(max_tokens if rows else 0):
        lengths = [len(row) for row in rows.values()]
        # A network of another make has no cache; and past long_rope's limit, a row's old keys are void.
        if shape.family == "transformers" or (shape.long_rope and shape.long_rope[0] + 1 in lengths):
            cache = None
        if cache:
            new, lines = [tuple(row[-1:]) for row in rows.values()], list(range(len(rows)))
        else:  # equal prompts are read once
            distinct: dict[tuple[int, ...], int] = {}
            lines = [distinct.setdefault(tuple(row), len(distinct)) for row in rows.values()]
            new, lengths = list(distinct), list(map(len, distinct))
            cache = KeyValueCache(min(max(map(len, prompts)) + max_tokens, shape.max_positions))
        documents = Documents.of(list(map(len, new)), lengths)
        positions = [place for part, end in zip(new, lengths, strict=True) for place in range(end - len(part), end)]
        tokens, last = torch.tensor([token for part in new for token in part]), documents.bounds[1:].long() - 1
        owners = torch.repeat_interleave(documents.bounds.diff().long())  # here, of every token
        batch = Batch(tokens, torch.tensor(positions), documents, last, last, owners).to(device)
        logits = model(batch, logits=True, cache=cache)
        chosen = dict(zip(rows, choose(logits[lines], list(rows)).tolist(), strict=True))
        yield chosen
        for number, token in chosen.items():
            rows[number].append(token)
            if token in stop or len(rows[number]) > shape.max_positions:
                del rows[number]
        if not rows:
            return
        going_on = [line for line, number in zip(lines, chosen, strict=True) if number in rows]
        for layer in cache.layers if going_on != list(range(len(new))) else ():
            cache.layers[layer] = cache.layers[layer][:, going_on]


def generate(
    model: nn.Module,
    shape: Architecture,
    prompts: Sequence[list[int]],
    max_tokens: int,
    stop: Collection[int],
    device: torch.device,
    temperature: float = 0.0,
    top_p: float = 1.0,
) -> Iterator[tuple[int, int]]:
    """Yields each new token with the number of its prompt, until a stop token, which is left out."""
    was_training = model.training
    model.eval()
    try:
        for chosen in decode(
            model, shape, prompts, max_tokens, stop, device, lambda x, _: sample(x, temperature, top_p)
        ):
            yield from ((number, token) for number, token in chosen.items() if token not in stop)
    finally:
        model.train(was_training)
