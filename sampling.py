"""Decoding: from prompts to new tokens, greedily or by sampling."""

import collections
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from loratrain import InputError
from loratrain.batch import MIN_SHARED_TOKENS, Batch, Documents
from loratrain.layers.cache import KeyValueCache
from loratrain.layers.group_cache import GroupCache
from loratrain.model import Architecture

Choose = Callable[[Tensor, list[int]], Tensor]  # from logits [rows, vocabulary] and the rows' numbers, a token for each
GREEDY_BELOW = 1e-9  # dividing by a lower temperature could overflow
ROOM_TO_JOIN = 0.25  # the share of the places that must be free before waiting prompts are read


def generate(
    model: nn.Module,
    shape: Architecture,
    prompts: Sequence[list[int]],
    max_tokens: int,
    stop: Collection[int],
    device: torch.device,
    temperature: float = 0.0,
    top_p: float = 1.0,
    *,
    share_prefix: bool = True,
) -> Iterator[tuple[int, int]]:
    """Yields each new token after the number of its prompt, until a stop token, which is left out."""

    def choose(logits: Tensor, numbers: list[int]) -> Tensor:
        return sample(logits, temperature, top_p)

    was_training = model.training
    model.eval()
    try:
        for chosen in decode(model, shape, prompts, max_tokens, stop, device, choose, share_prefix=share_prefix):
            for number, token in chosen.items():
                if token not in stop:
                    yield number, token
    finally:
        model.train(was_training)


def sample(logits: Tensor, temperature: float, top_p: float, draws: Tensor | None = None) -> Tensor:
    """A token for each row. `draws`, a number in [0, 1) for each, makes a row's token independent of the others."""
    if temperature < GREEDY_BELOW:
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


def entropy(logits: Tensor, temperature: float) -> Tensor:
    """[rows], of the distributions that `sample` draws from."""
    if temperature < GREEDY_BELOW:
        return logits.new_zeros(len(logits))
    log_probs = (logits / temperature).log_softmax(-1).clamp_(min=-1e4)  # 0 · -inf would be NaN
    return -log_probs.exp().mul_(log_probs).sum(-1)


def decode(
    model: nn.Module,
    shape: Architecture,
    prompts: Sequence[list[int]],
    max_tokens: int,
    stop: Collection[int],
    device: torch.device,
    choose: Choose,
    *,
    share_prefix: bool = True,
) -> Iterator[dict[int, int]]:
    """For each pass, the new tokens by the number of their prompt. `choose` gets the logits and those numbers."""
    limits = [max_tokens] * len(prompts)
    decoding = Decoding(model, shape, prompts, limits, stop, device, choose, share_prefix=share_prefix)
    while not decoding.is_done():
        yield decoding.advance()


class Decoding:
    """Answers prompts, `at_a_time` at most. Those that wait take the places of those that have ended."""

    def __init__(
        self,
        model: nn.Module,
        shape: Architecture,
        prompts: Sequence[list[int]],
        max_tokens: Sequence[int],  # for each prompt
        stop: Collection[int],
        device: torch.device,
        choose: Choose,
        at_a_time: int = sys.maxsize,
        prompt_tokens: int = sys.maxsize,  # the most that one pass reads, unless a single prompt is longer
        *,
        share_prefix: bool = True,  # what opens all the prompts of a pass is read once
    ) -> None:
        _check_lengths(prompts, shape)
        self.model = model
        self.shape = shape
        self.stop = stop
        self.device = device
        self.choose = choose
        self.at_a_time = at_a_time
        self.prompt_tokens = prompt_tokens
        self.share_prefix = share_prefix

        self.rows = [list(prompt) for prompt in prompts]  # each grows by its answer
        self.ends = [len(prompt) + most for prompt, most in zip(prompts, max_tokens, strict=True)]
        self.longest_answer = max(max_tokens, default=0)
        self.waiting = collections.deque(self._groups([number for number, most in enumerate(max_tokens) if most > 0]))
        self.shares_prompts = 2 * len(self.waiting) <= len(prompts)
        self.running: list[int] = []  # the rows' numbers, in the cache's order
        self.cache = KeyValueCache(0)

    def is_done(self) -> bool:
        return not self.running and not self.waiting

    @torch.no_grad()
    def advance(self) -> dict[int, int]:
        """One pass, over new prompts or else over the running rows. Returns the new tokens, by their row's number."""
        if self.running and not self.shape.cache_is_valid([len(self.rows[number]) for number in self.running]):
            self.waiting.extendleft(reversed(self._groups(sorted(self.running))))  # to be read again
            self.running = []
            self.cache = KeyValueCache(0)
        groups = self._admit()
        logits, places = self._read_prompts(groups) if groups else self._read_last_tokens()

        numbers = sorted(places)
        tokens = self.choose(logits[[places[number] for number in numbers]], numbers).tolist()
        chosen = dict(zip(numbers, tokens, strict=True))
        for number, token in chosen.items():
            self.rows[number].append(token)
        self._drop({number for number in numbers if self._has_ended(number)})
        return chosen

    def _groups(self, numbers: list[int]) -> list[list[int]]:
        """Rows that are equal are read once."""
        groups: list[list[int]] = []
        latest: dict[tuple[int, ...], list[int]] = {}
        for number in numbers:
            row = tuple(self.rows[number])
            if row not in latest or len(latest[row]) == self.at_a_time:
                latest[row] = []
                groups.append(latest[row])
            latest[row].append(number)
        return groups

    def _admit(self) -> list[list[int]]:
        """The groups that join now. That takes a pass and a copy of the cache, so it waits until there is much room."""
        room = self.at_a_time - len(self.running)
        if room < self.at_a_time * ROOM_TO_JOIN and room < sum(map(len, self.waiting)):
            return []
        groups: list[list[int]] = []
        tokens = 0
        while self.waiting and len(self.waiting[0]) <= room:
            tokens += len(self.rows[self.waiting[0][0]])
            if groups and tokens > self.prompt_tokens:
                break
            groups.append(self.waiting.popleft())
            room -= len(groups[-1])
        return groups

    def _read_prompts(self, groups: list[list[int]]) -> tuple[Tensor, dict[int, int]]:
        """The logits, and by a row's number its place among them."""
        prompts = [self.rows[group[0]] for group in groups]
        lengths = [len(prompt) for prompt in prompts]
        places = {number: place for place, group in enumerate(groups) for number in group}
        cache = KeyValueCache(max(lengths) if self.shares_prompts else min(max(self.ends), self.shape.max_positions))
        prefix = _common_prefix(prompts) if self.share_prefix and self.shape.can_cache_prefix(max(lengths)) else 0
        batch = _batch_after_prefix(prompts, prefix) if prefix else _batch_of(prompts, lengths)
        logits = self.model(batch.to(self.device), logits=True, cache=cache)

        if self.shares_prompts:
            room = min(self.longest_answer, self.shape.max_positions)
            cache = GroupCache(cache, lengths, list(places.values()), room, self.device)
        elif len(places) > len(groups):
            cache.select_rows(list(places.values()))
        if self.running:
            self.cache.extend(cache)
        else:
            self.cache = cache
        self.running += places
        return logits, places

    def _read_last_tokens(self) -> tuple[Tensor, dict[int, int]]:
        rows = [self.rows[number] for number in self.running]
        batch = _batch_of([row[-1:] for row in rows], [len(row) for row in rows])
        logits = self.model(batch.to(self.device), logits=True, cache=self.cache)
        return logits, {number: place for place, number in enumerate(self.running)}

    def _has_ended(self, number: int) -> bool:
        row = self.rows[number]
        return row[-1] in self.stop or len(row) == self.ends[number] or len(row) > self.shape.max_positions

    def _drop(self, ended: set[int]) -> None:
        """The last rows move into the freed places, so that the others stay where they are."""
        if not ended:
            return
        remaining = [place for place, number in enumerate(self.running) if number not in ended]
        kept = [remaining.pop() if self.running[place] in ended else place for place in range(len(remaining))]
        self.running = [self.running[place] for place in kept]
        if kept:
            self.cache.keep_rows(kept)
        else:
            self.cache = KeyValueCache(0)


def _check_lengths(prompts: Sequence[list[int]], shape: Architecture) -> None:
    for prompt in prompts:
        if not 0 < len(prompt) <= shape.max_positions:
            remedy = " Shorten it, or give --model.rope-factor." if prompt and not shape.learned_positions else ""
            raise InputError(
                f"A prompt has {len(prompt):,} tokens, and the model takes 1 to {shape.max_positions:,}.{remedy}"
            )


def _common_prefix(prompts: Sequence[list[int]]) -> int:
    """How many tokens open all of them, short of any one's last. 0 if those are too few to be worth sharing."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    length = sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
    return length if len(prompts) > 1 and length >= MIN_SHARED_TOKENS else 0


def _batch_after_prefix(prompts: Sequence[list[int]], prefix: int) -> Batch:
    """The prefix once, and then the rest of each prompt."""
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    rests = _batch_of([prompt[prefix:] for prompt in prompts], lengths.tolist())
    return Batch(
        tokens=torch.cat([torch.tensor(prompts[0][:prefix]), rests.tokens]),
        positions=torch.cat([torch.arange(prefix), rests.positions]),
        documents=Documents.after_prefix(prefix, rests.documents.lengths),
        scored=rests.scored + prefix,
        targets=rests.targets,
        owners=torch.repeat_interleave(lengths),  # here, of every key that the cache keeps
    )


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
