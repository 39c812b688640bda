"""Samples answers on all ranks at once, and has them rewarded."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from loratrain import InputError, data
from loratrain.backends.ranks import from_all_ranks, max_over_ranks
from loratrain.plugins import Run
from loratrain.plugins.tasks._answers import Answer, Reward
from loratrain.prepare.examples import Encoder, Example
from loratrain.sampling import decode, sample

PASSES_OF_PROMPTS = 4  # with nothing kept for backward, so many passes' worth of prompts take the memory of one


@dataclass
class Sampled:
    tokens: list[int] = field(default_factory=list)  # with the one that ends the answer, if any
    entropy: float = 0.0  # of the distributions that they were drawn from, summed


def decoding_batches(prompts: Sequence[Example], max_rows: int, max_tokens: int) -> list[list[int]]:
    """The prompts' numbers, in batches. A repeated prompt is read once, so its tokens are counted once."""
    batches: list[list[int]] = []
    tokens_in_batch = 0
    for number, prompt in enumerate(prompts):
        is_repeat = number > 0 and prompt is prompts[number - 1]
        if not is_repeat:
            tokens_in_batch += len(prompt.tokens)
        has_no_room = not is_repeat and tokens_in_batch > max_tokens
        if not batches or len(batches[-1]) == max_rows or has_no_room:
            batches.append([])
            tokens_in_batch = len(prompt.tokens)
        batches[-1].append(number)
    return batches


def answers(
    run: Run,
    prompts: Sequence[Example],
    draws: np.ndarray,
    temperature: float,
    at_a_time: int,
    prompt_tokens: int | None = None,
    *,
    max_tokens: Sequence[int] | None = None,
) -> Generator[data.Step, None, list[Sampled]]:
    """To this rank's prompts, with the token that ends each. `draws` [prompts, max tokens] are the random numbers.

    The ranks go pass by pass together until all have finished, since a sharded model needs them all.
    `prompt_tokens` is the most that one pass reads; by default that goes by --micro-tokens.
    `max_tokens` is the longest answer to each prompt, at least 1; by default it is the width of `draws`.
    """
    stop_tokens = run.dataset.encoder.stop_tokens()
    limits = max_tokens or [draws.shape[1]] * len(prompts)
    entropies = np.zeros(len(prompts))
    sampled: list[list[int]] = [[] for _ in prompts]

    def is_finished(prompt: Example, answer: list[int], limit: int) -> bool:
        has_no_position_left = len(prompt.tokens) + len(answer) > run.architecture.max_positions
        return bool(answer) and (answer[-1] in stop_tokens or len(answer) == limit or has_no_position_left)

    def passes(batch: list[int]) -> Iterator[None]:
        """Each pass adds a token to the batch's unfinished answers."""

        def choose(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
            position = max(len(sampled[batch[row]]) for row in rows)
            entropy = torch.special.entr((logits / max(temperature, 1e-9)).softmax(-1)).sum(-1).tolist()
            for row, value in zip(rows, entropy, strict=True):
                entropies[batch[row]] += value * (position < limits[batch[row]])
            return sample(logits, temperature, 1.0, torch.from_numpy(draws[batch, position][rows]))

        tokens = [prompts[number].tokens.tolist() for number in batch]
        longest = max(limits[number] for number in batch)
        for chosen in decode(run.model, run.architecture, tokens, longest, stop_tokens, run.device, choose):
            for row, token in chosen.items():
                if len(sampled[batch[row]]) < limits[batch[row]]:
                    sampled[batch[row]].append(token)
            yield

    batches = decoding_batches(prompts, at_a_time, prompt_tokens or PASSES_OF_PROMPTS * run.micro_tokens)
    own_passes = itertools.chain.from_iterable(map(passes, batches))
    filler = data.pack([Example(np.zeros(1, np.int32), np.zeros(1, bool))]).to(run.device)
    while True:
        is_busy = not all(map(is_finished, prompts, sampled, limits))
        (any_rank_is_busy,) = max_over_ranks([int(is_busy)])
        if not any_rank_is_busy:
            return [Sampled(*answer) for answer in zip(sampled, entropies.tolist(), strict=True)]
        yield data.NOT_YET
        run.passes_done += 1
        run.model.eval()
        if is_busy:
            next(own_passes)
        elif run.base_shards > 1:  # the others need this rank's shards
            with torch.no_grad():
                run.model(filler, logits=True)


def reward_and_gather(
    encoder: Encoder, prompts: Sequence[Example], own_answers: list[list[int]], reward: Reward
) -> tuple[list[list[int]], np.ndarray]:
    """All ranks' answers, and their rewards. One rank's failure is raised on all, so that they can still save."""
    stop_tokens = encoder.stop_tokens()
    to_judge = []
    for prompt, tokens in zip(prompts, own_answers, strict=True):
        assert prompt.row
        text = encoder.tokenizer.decode(tokens[:-1] if tokens[-1] in stop_tokens else tokens)
        to_judge.append(Answer(prompt.row["messages"], prompt.row["columns"], tokens, text))

    own_rewards: list[float] = []
    own_failure = None
    try:
        if to_judge:
            own_rewards = reward(to_judge)
    except InputError as error:
        own_failure = str(error)

    all_answers = []
    all_rewards = []
    for rank_answers, rank_rewards, failure in from_all_ranks((own_answers, own_rewards, own_failure)):
        if failure is not None:
            raise InputError(f"{failure} Mend it, and the same command goes on from the last checkpoint.")
        all_answers += rank_answers
        all_rewards += rank_rewards
    return all_answers, np.array(all_rewards, float)
