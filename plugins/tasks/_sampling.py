"""Samples answers on all ranks at once, and has them rewarded."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist

from loratrain import InputError, data
from loratrain.plugins import Run
from loratrain.plugins.tasks._reference import from_all_ranks
from loratrain.plugins.tasks._rewards import Answer
from loratrain.prepare.examples import Example
from loratrain.sampling import decode, sample


def lots(prompts: Sequence[Example], rows: int, tokens: int) -> list[list[int]]:
    """Runs of at most so many prompts and tokens. A repeated prompt is read once, and so is counted once."""
    found: list[list[int]] = []
    filled = 0
    for number, prompt in enumerate(prompts):
        is_new = not number or prompt is not prompts[number - 1]
        filled += len(prompt.tokens) * is_new
        if not found or len(found[-1]) == rows or (is_new and filled > tokens):
            found.append([])
            filled = len(prompt.tokens)
        found[-1].append(number)
    return found


def answers(
    run: Run, prompts: Sequence[Example], draws: np.ndarray, temperature: float, at_a_time: int
) -> Generator[data.Step, None, list[list[int]]]:
    """To this rank's prompts, with the token that ends each. `draws` [prompts, max tokens] decides them."""
    stop, max_tokens = run.dataset.encoder.stop_tokens(), draws.shape[1]
    found: list[list[int]] = [[] for _ in prompts]

    def passes(lot: list[int]) -> Iterator[None]:
        def choose(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
            place = len(found[lot[rows[0]]])
            return sample(logits, temperature, 1.0, torch.from_numpy(draws[lot, place][rows]))

        tokens = [prompts[number].tokens.tolist() for number in lot]
        for chosen in decode(run.model, run.architecture, tokens, max_tokens, stop, run.device, choose):
            for row, token in chosen.items():
                found[lot[row]].append(token)
            yield

    # With nothing kept for backward, a few passes' worth of prompts take the memory of one.
    own_passes = itertools.chain.from_iterable(map(passes, lots(prompts, at_a_time, 4 * run.micro_tokens)))
    filler = data.pack([Example(np.zeros(1, np.int32), np.zeros(1, bool))]).to(run.device)
    while True:
        busy = not all(tokens and (tokens[-1] in stop or len(tokens) == max_tokens) for tokens in found)
        dist.all_reduce(any_busy := torch.tensor(int(busy)), dist.ReduceOp.MAX)
        if not any_busy:
            return found
        yield data.NOT_YET
        run.passes_done += 1
        run.model.eval()
        if busy:
            next(own_passes)
        elif run.base_shards > 1:  # the others need this rank's shards
            with torch.no_grad():
                run.model(filler, logits=True)


def rewarded(
    run: Run,
    prompts: Sequence[Example],
    own_answers: list[list[int]],
    rewards: Sequence[Callable[[list[Answer]], list[float]]],
) -> tuple[list[list[int]], np.ndarray]:
    """All ranks' answers, and their rewards. One rank's failure is raised on all, so that they can still save."""
    encoder, stop, asked = run.dataset.encoder, run.dataset.encoder.stop_tokens(), []
    for prompt, tokens in zip(prompts, own_answers, strict=True):
        assert prompt.row
        text = encoder.tokenizer.decode(tokens[:-1] if tokens[-1] in stop else tokens)
        asked.append(Answer(prompt.row["messages"], prompt.row["columns"], tokens, text))
    try:
        own: np.ndarray | str = np.sum([reward(asked) if asked else [] for reward in rewards], axis=0)
    except InputError as error:
        own = str(error)
    tokens_by_rank, rewards_by_rank = zip(*from_all_ranks((own_answers, own)), strict=True)
    for failure in (part for part in rewards_by_rank if isinstance(part, str)):
        raise InputError(f"{failure} Mend it, and the same command goes on from the last checkpoint.")
    return [tokens for part in tokens_by_rank for tokens in part], np.concatenate(rewards_by_rank)
