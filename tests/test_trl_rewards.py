"""Reward functions that were written for TRL, against its GRPOTrainer's own calls and sums."""

import dataclasses
import json
import types
from pathlib import Path

import accelerate
import numpy as np
import pytest
import torch
import transformers
import trl
from trl.trainer.utils import nanstd

from loratrain import InputError
from loratrain.plugins.tasks._on_policy import OnPolicy

from helpers import MISHAP, command, curve, many_runs, tiny_tokenizer, train_here, write_rows

REWARDS = """
import asyncio, sys
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

repetition, overlong = get_repetition_penalty_reward(1), get_soft_overlong_punishment(8, 4)

def sums(prompts, completions, completion_ids, task, solution, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("step", trainer_state.global_step)
    log_extra("solution", solution)
    texts = [completion[0]["content"] for completion in completions]
    return [len(text) + int(s) if kind == "sum" else None for text, kind, s in zip(texts, task, solution)]

def even(completion_ids, **kwargs):
    return [ids[0] if ids[0] % 2 == 0 else float("nan") for ids in completion_ids]

def progress(**kwargs):
    return [kwargs["trainer_state"].global_step / kwargs["trainer_state"].max_steps] * len(kwargs["prompts"])

def nothing(completions, **kwargs):
    return [None] * len(completions)

first, second, loops = asyncio.Event(), asyncio.Event(), set()

async def ping(completions, **kwargs):
    loops.add(asyncio.get_running_loop())
    first.set()
    await asyncio.wait_for(second.wait(), 60)
    return [1.0] * len(completions)

async def pong(completion):
    loops.add(asyncio.get_running_loop())
    second.set()
    await asyncio.wait_for(first.wait(), 60)
    return 2.0 / len(loops)

async def leaves(completions, **kwargs):
    sys.exit()

def broken(completion_ids, **kwargs):
    return kwargs["absent"]
"""


@pytest.fixture
def flags(talker):
    rows = [{"prompt": [{"role": "user", "content": f"What is {n}+{n}?"}], "task": "rhyme"} for n in range(8)]
    for n in range(0, 8, 2):  # only these have a solution
        rows[n] |= {"task": "sum", "solution": str(2 * n)}
    Path("rewards.py").write_text(REWARDS)
    flags = ["--model.name", talker, "--data.path", write_rows("rows.jsonl", rows), "--output-dir", "run"]
    return [*flags, "--split.val", 0, "--batch-size", 4, "--max-steps", 2, "--lora.r", 2]


def rewards(*names, task="grpo"):
    flags = ["--task", task, f"--{task}.samples", 4, f"--{task}.max-tokens", 8, f"--{task}.passes", 1]
    return [*flags, f"--{task}.reward", *(f"rewards.py:{name}" for name in names)]


@pytest.fixture
def rollouts(monkeypatch):
    """The prompts, the answers, and the step that was made of them."""
    found, sample, rollout = [], OnPolicy.sample, OnPolicy.rollout

    def sampling(self, run, asked, seed):
        samples = yield from sample(self, run, asked, seed)
        answers = [sample.tokens[sample.trained].tolist() for sample in samples]
        found.append(types.SimpleNamespace(rows=[prompt.row["columns"] for prompt in asked], answers=answers))
        return samples

    def rolling(self, run, batch):
        step = yield from rollout(self, run, batch)
        found[-1].advantages = np.concatenate([example.row["advantages"] for example in step.examples])
        return step

    monkeypatch.setattr(OnPolicy, "sample", sampling)
    monkeypatch.setattr(OnPolicy, "rollout", rolling)
    return found


def by_trl(names, rollout, step):
    """[answers, functions], from the trainer's own method."""
    exec(REWARDS, scope := {})
    trainer = types.SimpleNamespace(
        accelerator=accelerate.PartialState(cpu=True),
        args=types.SimpleNamespace(report_to=[]),
        reward_funcs=[scope[name] for name in names],
        reward_func_names=names,
        reward_processing_classes=[None] * len(names),
        state=transformers.TrainerState(global_step=step, max_steps=2),
        environments=None,
        _log_metric=lambda *_: None,
        _log_completion_extra=lambda *_: None,
    )
    rows = [{"solution": None} | row for row in rollout.rows]  # as datasets fills them
    without_stop = [ids[:-1] if ids[-1] % 10 == 1 else ids for ids in rollout.answers]  # the talker's are plain words
    texts = tiny_tokenizer().batch_decode(without_stop, skip_special_tokens=True)
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    prompts = [row["prompt"] for row in rows]
    return trl.GRPOTrainer._calculate_rewards(trainer, rows, prompts, completions, rollout.answers)


@pytest.mark.parametrize("names", [["sums", "even"], ["sums", "repetition", "overlong", "progress"]])
def test_rewards_their_means_and_the_advantages_are_those_of_trl(flags, rollouts, names, capsys):
    run = train_here(*flags, *rewards(*names))
    for step, rollout in enumerate(rollouts):
        parts = by_trl(names, rollout, step)
        for name, values in zip(names, parts.T, strict=True):
            assert curve(run, f"rewards/{name}/mean")[step] == pytest.approx(values.nanmean().item(), rel=1e-5)
        unjudged = parts.isnan().all(1)
        groups = parts.nansum(1).masked_fill(unjudged, torch.nan).view(-1, 4)
        assert curve(run, "reward")[step] == pytest.approx(groups.nanmean().item(), rel=1e-5)
        assert curve(run, "unjudged")[step] == unjudged.float().mean()
        expected = (groups - groups.nanmean(1, keepdim=True)) / (nanstd(groups, dim=1, keepdim=True) + 1e-4)
        lengths = [len(answer) for answer in rollout.answers]
        assert rollout.advantages == pytest.approx(
            np.repeat(expected.nan_to_num().flatten().numpy(), lengths), abs=1e-4
        )
    assert curve(run, "rewards/step") == [0, 1]
    notices = capsys.readouterr().err
    assert notices.count("log_extra('solution'), which has no effect") == 1
    assert notices.count("every reward gave None") == ("even" in names)


def test_ppo_learns_nothing_from_unjudged_answers_and_validation_leaves_them_out(flags, rollouts, capsys):
    run = train_here(*flags, *rewards("sums", "nothing", task="ppo"), "--data.val-path", "rows.jsonl", "--max-steps", 1)
    (rollout,) = (rollout for rollout in rollouts if hasattr(rollout, "advantages"))
    is_judged = np.repeat([row["task"] == "sum" for row in rollout.rows], list(map(len, rollout.answers)))
    assert 0 < is_judged.mean() < 1
    assert not rollout.advantages[~is_judged].any()
    assert rollout.advantages[is_judged].std() == pytest.approx(1)
    scored = json.loads(command(capsys, "eval", run, "--data.path", "rows.jsonl"))
    values = torch.cat([by_trl(["sums"], batch, 1) for batch in rollouts[-2:]])
    assert scored["unjudged"] == 0.5
    assert scored["reward"] == scored["rewards/sums/mean"] == -scored["loss"] == pytest.approx(values.nanmean().item())
    assert curve(run, "val_rewards/sums/mean") == curve(run, "val_reward")
    assert "rewards/nothing/mean" not in scored


def test_async_functions_wait_side_by_side_on_one_loop(flags):
    assert curve(train_here(*flags, *rewards("ping", "pong")), "reward") == [3, 3]


@pytest.mark.parametrize(
    ("name", "message"), [("leaves", "SystemExit"), ("broken", "Given one answer, .*KeyError.* Given lists, as in TRL")]
)
def test_a_failure_is_one_message(flags, name, message):
    with pytest.raises(InputError, match=message):
        train_here(*flags, *rewards(name))


def test_a_function_of_one_answers_ids_that_takes_any_argument_is_still_called_for_each(flags, rollouts):
    body = "json.dumps(others)\n    return len(completion_ids)"  # the others are plain values
    Path("rewards.py").write_text(f"import json\ndef length(completion_ids, **others):\n    {body}\n")
    run = train_here(*flags, *rewards("length", "length"), "--max-steps", 1)
    assert curve(run, "rewards/length-2/mean") == [np.mean([len(answer) for answer in rollouts[0].answers])]


@pytest.mark.slow
def test_the_trainer_state_has_the_names_of_transformers_and_survives_a_resume(flags):
    fields = {field.name for field in dataclasses.fields(transformers.TrainerState)}
    fields -= {"total_flos", "stateful_callbacks"}
    Path("rewards.py").write_text(
        "def state(completions, trainer_state, log_metric, **kwargs):\n"
        f"    seen = {{name: getattr(trainer_state, name) for name in {fields}}}\n"
        "    for name in ('epoch', 'num_train_epochs', 'num_input_tokens_seen'):\n"
        "        log_metric(name, seen[name])\n"
        "    log_metric('lines', len(seen['log_history']))\n"
        "    return [len(completion[0]['content']) for completion in completions]\n"
    )
    flags += [*rewards("state"), "--max-steps", 3, "--plugins", MISHAP]
    train_here(*flags, "--mishap.step", 2)
    run = train_here(*flags)
    assert curve(run, "rewards/epoch") == [0, 0.5, 1]
    assert curve(run, "rewards/num_train_epochs") == [2, 2, 2]
    assert curve(run, "rewards/lines") == [0, 1, 2]
    assert curve(run, "rewards/num_input_tokens_seen") == np.cumsum([0, *curve(run, "tokens")[:2]]).tolist()


@pytest.mark.slow
def test_two_ranks_log_the_same(flags, tmp_path):
    flags += [*rewards("sums", "even"), "--data.val-path", write_rows("one.jsonl", [{"prompt": "a", "task": "rhyme"}])]
    Path("rewards.py").write_text(REWARDS.replace('completion[0]["content"]', "str(completion)"))
    many_runs(2, tmp_path, [flags])
    alone = train_here(*flags, "--output-dir", "alone")
    for name in ("loss", "reward", "unjudged", "rewards/sums/mean", "rewards/even/mean", "rewards/step", "val_reward"):
        assert curve("run", name) == pytest.approx(curve(alone, name), rel=1e-4, abs=1e-6), name
        assert curve("run", name)
