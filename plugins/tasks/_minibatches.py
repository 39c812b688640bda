"""The part of a rollout that one optimizer step is made on. Answers that have no gradient are not computed."""

import dataclasses

import numpy as np

from loratrain import data
from loratrain.plugins import Run
from loratrain.plugins.tasks import _rollouts
from loratrain.plugins.tasks._rollouts import LOSS_WEIGHT, PerToken
from loratrain.prepare.examples import Example


def current(run: Run, rollout: data.Step, minibatches: int, needs_advantage: bool) -> data.Step:
    """It goes by the seed and the step alone, so that every rank and a resume find the same one."""
    answers = data.sequences_of(rollout.examples)
    per_token = _rollouts.detach(rollout.examples)
    passes_done, part = divmod(run.step, minibatches)
    order = np.random.default_rng([run.config.seed, 2, passes_done]).permutation(len(answers))
    chosen = sorted(data.own_part(order, (part, minibatches)))

    # A backend steps only after a pass, so one answer is computed even if none has a gradient.
    computed = [answer for answer in chosen if _has_gradient(per_token, answer, needs_advantage)]
    computed = computed or [min(chosen, key=lambda answer: len(answers[answer].tokens))]
    per_token = {name: [values[answer] for answer in computed] for name, values in per_token.items()}
    if LOSS_WEIGHT in per_token:
        units = sum(map(len, per_token[LOSS_WEIGHT]))  # which the loop divides by
        parts = min(minibatches, len(answers))  # each stands for the whole rollout
        per_token[LOSS_WEIGHT] = [weights * units * parts for weights in per_token[LOSS_WEIGHT]]

    examples = _rollouts.join_groups([answers[answer] for answer in computed], run.loader)
    _rollouts.attach(per_token, examples)
    step = _rollouts.pack(examples, run.loader, rollout.passes[0].temperature)

    # These are in no pass and have no units, but count among the step's tokens.
    left_out = [answers[answer].tokens for answer in set(chosen) - set(computed)]
    untrained = [Example(tokens, np.zeros(len(tokens), bool)) for tokens in left_out]
    return dataclasses.replace(rollout, examples=examples + untrained, passes=step.passes)


def _has_gradient(per_token: PerToken, answer: int, needs_advantage: bool) -> bool:
    if LOSS_WEIGHT not in per_token:  # the loss is a mean over the computed tokens, so none can be left out
        return True
    if needs_advantage and not per_token["advantages"][answer].any():
        return False
    return bool(per_token[LOSS_WEIGHT][answer].any())
