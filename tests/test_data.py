"""Order, dealing to ranks, and packing."""

import numpy as np
import pytest

from loratrain import data, train
from loratrain.arguments import parse

from helpers import CPU, example, prepared, random_examples, same_environment


def loader(rank=0, world_size=1, micro_tokens=200, share_prefix=False):
    return data.Loader(rank, world_size, CPU, micro_tokens, share_prefix, lambda tokens, scored: tokens)


def test_a_packed_batch_by_hand():
    batch = data.pack([example([5, 6, 7, 8], 2), example([9, 10, 11])])
    assert batch.tokens.tolist() == [5, 6, 7, 9, 10]
    assert batch.positions.tolist() == [0, 1, 2, 0, 1]
    assert (batch.scored.tolist(), batch.targets.tolist()) == ([1, 2, 3, 4], [7, 8, 10, 11])
    assert batch.owners.tolist() == [0, 0, 1, 1]
    assert batch.documents.bounds.tolist() == batch.documents.key_bounds.tolist() == [0, 3, 5]


def test_a_shared_prefix_stops_short_of_a_scored_position():
    same = example(list(range(30)), first_trained=20)
    batch = data.pack([same, same], share_prefix=True)
    assert (batch.documents.lengths, batch.documents.key_lengths) == ([19, 10, 10], [19, 29, 29])
    assert batch.tokens[batch.scored].tolist() == list(range(19, 29)) * 2


@pytest.mark.parametrize("seed", range(40))
def test_ranks_run_equally_many_passes_within_budget_and_each_row_once(seed):
    chance = np.random.default_rng(seed)
    world_size, budget, prefix = int(chance.integers(1, 6)), int(chance.integers(1, 400)), int(chance.choice([0, 30]))
    rows = random_examples(chance.integers(3, 300, size=chance.integers(1, 40)), prefix, seed)
    ranks = [loader(rank, world_size, budget, share_prefix=True).step(rows).passes for rank in range(world_size)]
    assert len({len(passes) for passes in ranks}) == 1
    real = [batch for passes in ranks for batch in passes if batch.weight]
    assert sorted(id(row) for batch in real for row in batch.examples) == sorted(map(id, rows))
    assert all(len(batch.tokens) <= budget or len(batch.examples) == 1 for batch in real)


def test_ranks_get_like_amounts_of_work():
    rows = random_examples([400, 390, *[50] * 16])
    work = [sum(len(batch.tokens) for batch in loader(rank, 2, 1000).step(rows).passes) for rank in (0, 1)]
    assert max(work) / min(work) < 1.03


def test_epochs_cover_every_row_in_a_new_order_and_any_step_can_be_found(llama, chats):
    rows = prepared("--model.name", llama, "--data.path", chats).train
    with same_environment():
        train.join(parse([]), train.meet())  # prefetching needs a process group

    def steps(seed, numbers):
        return [
            [row.tokens.tobytes() for row in step.examples]
            for step in data.prefetched(loader().training(rows, 16, seed, numbers))
        ]

    in_file, shuffled = [row.tokens.tobytes() for row in rows], steps(0, range(6))
    assert [len(step) for step in shuffled] == [16, 16, 8] * 2
    first, second = ([row for step in epoch for row in step] for epoch in (shuffled[:3], shuffled[3:]))
    assert sorted(first) == sorted(second) == sorted(in_file)
    assert in_file != first != second
    assert steps(0, range(4, 6)) == shuffled[4:]
    assert steps(1, range(1)) != shuffled[:1]
    assert steps(None, range(1)) == [in_file[:16]]
