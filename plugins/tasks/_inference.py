"""Forward passes without a gradient, whose results every rank gets."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import torch

from loratrain import data
from loratrain.backends.ranks import from_all_ranks
from loratrain.plugins import Run

Policy = Callable[[], contextlib.AbstractContextManager[Any]]  # within it, the model has that policy's weights


def model_outputs(
    run: Run, step: data.Step, policy: Policy = contextlib.nullcontext
) -> Generator[data.Step, None, list[np.ndarray]]:
    """For each sequence of the step, in order: [trained tokens] log-probabilities, and beside them any value head's.

    Call it with `yield from`: it yields NOT_YET before each pass, so that the run can save and stop there.
    """
    index_of = {id(example): index for index, example in enumerate(step.examples)}
    own_outputs: dict[int, list[np.ndarray]] = {}
    for batch in step.passes:
        yield data.NOT_YET
        run.passes_done += 1
        with torch.no_grad(), policy():
            run.model.eval()
            outputs = run.model(batch).cpu()
        if not batch.weight:  # a filler, run only because the other ranks need this one's shards
            continue
        by_sequence = iter(outputs.split(batch.owners.bincount().tolist()))
        for example in batch.examples:
            own_outputs[index_of[id(example)]] = [next(by_sequence).numpy() for _ in example.sequences()]

    by_example: dict[int, list[np.ndarray]] = {}
    for of_one_rank in from_all_ranks(own_outputs):
        by_example |= of_one_rank
    return [sequence for index in sorted(by_example) for sequence in by_example[index]]
