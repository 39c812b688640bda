"""--pretrain.keep-rest: the tokens after the last full block."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.prepare import windows
from loratrain.prepare.dataset import prepare

from helpers import ROOT, WORDS, curve, train_here, words

ROWS = [{"text": " ".join(WORDS[start:])} for start in range(12)]
PRETRAIN = ["--task", "pretrain", "--data.max-length"]
KEEP = "--pretrain.keep-rest"


def tokens_of(rows):
    return [row.tokens.tolist() for row in rows]


@pytest.fixture
def corpus(load):
    """All of its tokens, which make one short block."""
    return load(ROWS, *PRETRAIN, 1000).train[0].tokens.tolist()


def test_the_rest_is_trained_and_counted_also_in_a_held_out_file(load, corpus):
    rest = len(corpus) % 50
    without = load(ROWS, *PRETRAIN, 50)
    assert f"the last {rest} are left out. That is {rest / len(corpus):.0%} of the text: {KEEP}" in without.report[0]

    dataset = load(ROWS, *PRETRAIN, 50, KEEP)
    assert tokens_of(dataset.train) == [*tokens_of(without.train), corpus[-rest:]]
    assert dataset.train[-1].trained.tolist() == [False] + [True] * (rest - 1)
    assert f"and one of the last {rest}." in dataset.report[0]
    assert f"({len(corpus)} tokens)" in "".join(dataset.report)
    held_out = load(
        [{"text": "yes no"}], *PRETRAIN, 50, KEEP, "--data.val-path", shutil.copy("rows.jsonl", "val.jsonl")
    )
    assert tokens_of(held_out.val) == tokens_of(dataset.train)


def test_a_rest_of_one_token_makes_no_block(load, corpus):
    for flags in ([], [KEEP]):
        dataset = load(ROWS, *PRETRAIN, len(corpus) - 1, *flags)
        assert tokens_of(dataset.train) == [corpus[:-1]]
        assert dataset.report[0].endswith("the last 1 are left out.")


def test_the_rest_is_never_held_out_and_moves_no_other_block(load, corpus):
    for seed in range(4):
        flags = [*PRETRAIN, 13, "--data.shuffle", "--seed", seed, "--split.val", 0.4, "--split.test", 0.4]
        without, dataset = load(ROWS, *flags), load(ROWS, *flags, KEEP)
        assert tokens_of(dataset.train) == [*tokens_of(without.train), corpus[-(len(corpus) % 13) :]]
        assert (tokens_of(dataset.val), tokens_of(dataset.test)) == (tokens_of(without.val), tokens_of(without.test))


def test_a_stream_has_the_rest_once_an_epoch_wherever_it_resumes(load, corpus, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_ROWS", 5)

    def steps(count, position=None, flags=(50, KEEP)):
        stream = load(ROWS, *PRETRAIN, *flags, "--data.stream").stream
        batches = stream.batches(1, 0, 1, lambda offer: [offer], json.loads(json.dumps(position)))
        return [(tokens_of(examples), after) for examples, after in itertools.islice(batches, count)]

    count = len(corpus) // 50 + 1
    unbroken = steps(2 * count)
    assert np.concatenate([block for (block,), _ in unbroken]).tolist() == corpus * 2
    for done in range(1, count + 1):
        assert steps(2 * count - done, unbroken[done - 1][1]) == unbroken[done:]
    assert steps(1, flags=(1000, KEEP))[0][0] == [corpus]
    with pytest.raises(InputError, match=f"too short to stream.*{KEEP}"):
        steps(1, flags=[1000])


@pytest.mark.parametrize(
    ("more", "digest", "data"),
    [
        ([], "41d50d38", "5cd59bfbce2133126bd7e42e39e73c4c"),
        (["--data.stream"], "c676d597", "c973adfee17d8de0a2ad55bf951755c3"),
    ],
)
def test_a_run_of_the_release_keeps_its_folder_and_its_blocks(more, digest, data):
    """The expected values are those that the code of 67dc12a gives for these flags."""
    Path("stored").symlink_to(ROOT / "tests/format-1")
    flags = [*PRETRAIN, 50, "--model.name", "stored/model", "--data.path", "stored/rows.jsonl", "--batch-size", 2]
    flags = words([*flags, "--split.val", 0.2, "--optim.schedule", "constant", "--optim.warmup", 0, *more])
    assert parse(flags).folder().name == f"model-rows-{digest}"
    assert prepare(parse(flags)).fingerprint() == data
    assert parse([*flags, KEEP]).folder() != parse(flags).folder()


def test_every_token_is_trained_and_a_resume_without_the_flag_is_refused(llama, corpus):
    flags = ["--model.name", llama, "--data.path", "rows.jsonl", *PRETRAIN, 50, "--split.val", 0, "--output-dir", "run"]
    assert sum(curve(train_here(*flags, KEEP), "tokens")) == len(corpus)
    with pytest.raises(InputError, match=f"{KEEP} was true, and is now false"):
        train_here(*flags)
