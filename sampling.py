"""Decoding: from prompts to new tokens, greedily or by sampling."""

from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from loratrain import InputError
from loratrain.batch import Batch, Documents
from loratrain.layers.cache import KeyValueCache
from loratrain.model import Architecture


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
    """Yields each new token after the number of its prompt, until a stop token, which is left out."""

    def choose(logits: Tensor, numbers: list[int]) -> Tensor:
        return sample(logits, temperature, top_p)

    was_training = model.training
    model.eval()
    try:
        for chosen in decode(model, shape, prompts, max_tokens, stop, device, choose):
            for number, token in chosen.items():
                if token not in stop:
                    yield number, token
    finally:
        model.train(was_training)


def sample(logits: Tensor, temperature: float, top_p: float, draws: Tensor | None = None) -> Tensor:
    """A token for each row. `draws`, a number in [0, 1) for each, makes a row's token independent of the others."""
    if temperature < 1e-9:  # dividing by less could overflow
        return logits.argmax(-1)
    probabilities = (logits / temperature).softmax(-1)
    if top_p < 1:
        ranked, tokens = probabilities.sort(descending=True)
        likelier = ranked.cumsum(-1) - ranked
        ranked[likelier >= top_p] = 0
        probabilities.scatter_(1, tokens, ranked)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    if draws is None:
        draws = torch.rand(len(logits))
    chosen = torch.searchsorted(cumulative, draws.to(cumulative)[:, None] * cumulative[:, -1:], right=True)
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
            remedy = " Shorten it, or give --model.rope-factor." if prompt and not shape.learned_positions else ""
            raise InputError(
                f"A prompt has {len(prompt):,} tokens, and the model takes 1 to {shape.max_positions:,}.{remedy}"
            )
    if not prompts:
        return
    capacity = min(max(map(len, prompts)) + max_tokens, shape.max_positions)
    rows = {number: list(prompt) for number, prompt in enumerate(prompts)}  # those that have not ended
    cache = None

    for _ in range(max_tokens):
        lengths = [len(row) for row in rows.values()]
        if cache and shape.cache_is_valid(lengths):
            batch = _batch_of([row[-1:] for row in rows.values()], lengths)
            slots = list(range(len(rows)))  # each row's place in the batch and in the cache
        else:  # equal prompts are read once
            distinct: dict[tuple[int, ...], int] = {}
            slots = [distinct.setdefault(tuple(row), len(distinct)) for row in rows.values()]
            batch = _batch_of(list(distinct), [len(row) for row in distinct])
            cache = KeyValueCache(capacity)
        logits = model(batch.to(device), logits=True, cache=cache)
        chosen = dict(zip(rows, choose(logits[slots], list(rows)).tolist(), strict=True))
        yield chosen

        for number, token in chosen.items():
            rows[number].append(token)
            if token in stop or len(rows[number]) > shape.max_positions:
                del rows[number]
        if not rows:
            return
        remaining = [slot for slot, number in zip(slots, chosen, strict=True) if number in rows]
        if remaining != list(range(len(logits))):
            cache.select_rows(remaining)


def _batch_of(new_tokens: Sequence[Sequence[int]], lengths: list[int]) -> Batch:
    """The last tokens of rows of these lengths. Each row's very last is scored."""
    documents = Documents.of([len(new) for new in new_tokens], lengths)
    tokens: list[int] = []
    positions: list[int] = []
    for new, length in zip(new_tokens, lengths, strict=True):
        tokens.extend(new)
        positions.extend(range(length - len(new), length))
    last = documents.bounds[1:].long() - 1
    owners = torch.repeat_interleave(documents.bounds.diff().long())  # here, of every token
    return Batch(torch.tensor(tokens), torch.tensor(positions), documents, scored=last, targets=last, owners=owners)
