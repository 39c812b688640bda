"""Samples answers on all ranks at once, and has them rewarded."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from loratrain import InputError, data
from loratrain.backends.ranks import from_all_ranks, max_over_ranks
from loratrain.plugins import Run, _decoding
from loratrain.plugins.tasks._answers import Answer, Exchange, Reward
from loratrain.prepare.examples import Example
from loratrain.sampling import Decoding, entropy, sample

PASSES_OF_PROMPTS = 4  # with nothing kept for backward, so many passes' worth of prompts take the memory of one


@dataclass
class Sampled:
    tokens: list[int] = field(default_factory=list)  # with the one that ends the answer, if any
    entropy: float = 0.0  # of the distributions that they were drawn from, summed


def own_share(
    run: Run, prompts: list[Example], max_tokens: int, seed: Sequence[int]
) -> tuple[list[Example], np.ndarray]:
    """This rank's prompts and their draws. Those depend on an answer's place alone, and not on the rank."""
    draws = np.random.default_rng([run.config.seed, *seed]).random((len(prompts), max_tokens))
    own = slice(len(prompts) * run.rank // run.world_size, len(prompts) * (run.rank + 1) // run.world_size)
    return prompts[own], draws[own]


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
    sampled = [Sampled() for _ in prompts]

    def choose(logits: torch.Tensor, numbers: list[int]) -> torch.Tensor:
        own_draws = torch.from_numpy(draws[numbers, [len(sampled[number].tokens) for number in numbers]])
        tokens = sample(logits, temperature, 1.0, own_draws)
        for number, value in zip(numbers, entropy(logits, temperature).tolist(), strict=True):
            sampled[number].entropy += value
        return tokens

    rows = [prompt.tokens.tolist() for prompt in prompts]
    max_tokens = max_tokens or [draws.shape[1]] * len(prompts)
    longest = max(map(len, rows), default=0)
    stop_tokens = run.dataset.encoder.stop_tokens()
    prompt_tokens = prompt_tokens or PASSES_OF_PROMPTS * run.micro_tokens
    filler = data.pack([Example(np.zeros(1, np.int32), np.zeros(1, bool))]).to(run.device)

    run.model.eval()
    with _decoding.model_for(run, min(at_a_time, len(rows)), longest, max(max_tokens, default=0)) as model:
        decoding = Decoding(
            model,
            run.architecture,
            rows,
            max_tokens,
            stop_tokens,
            run.device,
            choose,
            at_a_time,
            prompt_tokens,
            share_prefix=run.config.speed.share_prefix,
        )
        while max_over_ranks([int(not decoding.is_done())]) == [1]:
            yield data.NOT_YET
            run.passes_done += 1
            if not decoding.is_done():
                for number, token in decoding.advance().items():
                    sampled[number].tokens.append(token)
            elif run.base_shards > 1:  # the others need this rank's shards
                with torch.no_grad():
                    model(filler, logits=True)
    return sampled


def reward_and_gather(
    prompts: Sequence[Example], own_answers: list[Exchange], reward: Reward
) -> tuple[list[Exchange], np.ndarray]:
    """All ranks' answers, and their rewards. One rank's failure is raised on all, so that they can still save."""
    to_judge = []
    for prompt, answer in zip(prompts, own_answers, strict=True):
        assert prompt.row
        messages, columns = prompt.row["messages"], prompt.row["columns"]
        to_judge.append(Answer(messages, columns, answer.tokens, answer.text, turns=answer.turns))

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
