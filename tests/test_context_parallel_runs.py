"""--context-parallel in whole runs on real ranks, against one plain process."""

import functools
import json
import re
import sys

import numpy as np
import pytest

from helpers import ROOT, command, curve, launch, many_runs, result, train_here, uneven_chats, write_rows
from objectives import task_flags

pytestmark = pytest.mark.slow

# Without this, a run that split nothing would pass every test.
COUNTER = """
import torch
from loratrain.backends.ranks import from_all_ranks
from loratrain.plugins import Plugin

class Counter(Plugin):
    def on_model(self, run, model):
        model.embedding.register_forward_hook(lambda module, inputs, x: setattr(self, "computed", len(x)))

    def on_pass(self, run, batch, outputs):
        run.result.setdefault("passes", []).extend(from_all_ranks([self.computed, len(batch.tokens)]))
        run.result["seeds"] = from_all_ranks(torch.initial_seed())
"""
VARIANTS = {
    "fsdp": "--backend fsdp",
    "hybrid": "--backend fsdp --fsdp.strategy hybrid --fsdp.shard-size 2",
    "grad_op": "--backend fsdp --fsdp.strategy grad_op",
    "ddp": "--backend ddp",
    "nf4": "--quant.type nf4",
    "full": "--lora.r 0 --optim.lr 1e-3",
    "checkpointed": "--checkpoint-layers all",
    "tiled": "--tile-tokens 16",
    "one-row": "--batch-size 1",  # so that a group runs fillers, and some ranks have no token
    "no-prefix": "--speed.no-share-prefix",  # each pass computes a shared one, so expert_load depends on the passes
    "20-steps": "--max-steps 20",
    "stream": "--data.stream --split.val 0 --max-steps 3",
    "answers": "--samples.prompts cat --samples.max-tokens 4",
}
HOW_IT_IS_COMPUTED = ("ddp", "fsdp", "hybrid", "grad_op", "checkpointed", "tiled")
METRICS = ["loss", "grad_norm", "val_loss", "tokens", "accuracy", "margin", "val_accuracy", "val_correlation"]
METRICS += ["val_token_accuracy", "expert_load", "expert_load_max", "idle_experts"]

# A case is how many ranks share a row, the model, the task, and some VARIANTS. All these models have 2 key heads.
ON_TWO = [
    "2 qwen2-window sft ddp 20-steps",
    "2 qwen2-window sft fsdp nf4 checkpointed answers",
    "2 llama dpo fsdp nf4",
    "2 llama pretrain ddp tiled checkpointed",
    "2 mixtral classification ddp one-row",
]
ON_FOUR = [
    "4 qwen2-window sft fsdp 20-steps",
    "4 mixtral sft ddp one-row",
    "2 llama dpo ddp",
    "2 mixtral sft fsdp one-row",
]
WIDER = [f"2 llama {task} {backend}" for task in ("regression", "reward", "pretrain") for backend in ("ddp", "fsdp")]
WIDER += [f"4 {model} sft fsdp full tiled" for model in ("gpt_oss", "gemma4-everything", "gpt2", "phi4")]
WIDER += [f"2 {model} sft ddp checkpointed tiled" for model in ("gemma4-e2b", "mistral3", "olmo3")]
WIDER += ["2 gpt_oss sft ddp checkpointed tiled no-prefix"]
WIDER += ["2 llama sft hybrid nf4", "4 llama dpo grad_op full", "4 llama classification fsdp one-row checkpointed"]


class Runs:
    def __init__(self, folder, models):
        self.folder, self.models = folder, models
        (folder / "counter.py").write_text(COUNTER)
        self.rows = write_rows(folder / "rows.jsonl", uneven_chats(18))
        self.short_rows = write_rows(folder / "short.jsonl", [{"text": " a" * n} for n in (1, 33, 2, 1, 8, 1, 50)])
        self.alone = functools.cache(lambda *words: train_here(*self.flags("1", *words), "--micro-tokens", 9999))

    def flags(self, ranks, model, task, *variants):
        plugins = [self.folder / "counter.py"]
        if task in ("sft", "pretrain"):
            flags = ["--task", task, "--data.path", self.short_rows if "one-row" in variants else self.rows]
            flags += ["--split.val", 0.2, "--batch-size", 4, "--max-steps", 5, "--lora.r", 4, "--optim.lr", 3e-3]
            flags += ["--data.max-length", 101] if task == "pretrain" else []
            plugins.append(ROOT / "examples" / "token_accuracy.py")
        else:
            flags = task_flags(task, self.folder)
        plugins += ["samples"] if "answers" in variants else []
        flags += ["--model.name", self.models(model), "--context-parallel", ranks, "--micro-tokens", 60]
        flags += ["--optim.eps", 1e-5, "--save-every", 10, "--plugins", *plugins, "--without", "report"]
        flags += [word for variant in variants for word in VARIANTS[variant].split()]
        return [*flags, "--output-dir", self.folder / " ".join([ranks, model, task, *variants])]

    def reference(self, case):
        return self.alone(*(word for word in case.split()[1:] if word not in HOW_IT_IS_COMPUTED))

    def resuming(self, case, earlier):
        """Flags that go on from step 10 of another run."""
        checkpoint = earlier / "checkpoints" / "step-000010"
        return [*self.flags(*case.split()), "--resume", checkpoint, "--output-dir", self.folder / f"{case} resumed"]

    def check(self, case):
        run, alone = self.folder / case, self.reference(case)
        for name in METRICS:
            first = int(" dpo " in case and name.endswith("accuracy"))  # at first a margin's sign is a rounding error's
            ours, expected = curve(run, name)[first:], curve(alone, name)[first:]
            np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-6, err_msg=name)
        assert result(run).get("samples") == result(alone).get("samples")
        assert all(own <= -(-whole // int(case[0])) for own, whole in result(run)["passes"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory, models):
    return Runs(tmp_path_factory.mktemp("split"), models)


@pytest.fixture(scope="module")
def two(runs):
    resumed = runs.resuming(ON_TWO[0], runs.reference(ON_TWO[0]))
    streamed = [runs.flags(ranks, "llama", "sft", "stream") for ranks in "12"]
    many_runs(2, runs.folder, [*(runs.flags(*case.split()) for case in ON_TWO), resumed, *streamed])


@pytest.fixture(scope="module")
def four(runs, two):
    resumed = runs.resuming(ON_FOUR[0], runs.folder / ON_TWO[0])
    many_runs(4, runs.folder, [*(runs.flags(*case.split()) for case in ON_FOUR), resumed])


@pytest.fixture(scope="module")
def wider(runs):
    many_runs(4, runs.folder, [runs.flags(*case.split()) for case in WIDER])


@pytest.mark.parametrize("case", ON_TWO)
def test_two_ranks_equal_one_process(runs, two, case):
    runs.check(case)


@pytest.mark.parametrize("case", ON_FOUR)
def test_so_do_four_ranks_and_two_groups_of_two(runs, four, case):
    runs.check(case)


@pytest.mark.soak
@pytest.mark.parametrize("case", WIDER)
def test_so_do_other_tasks_families_and_strategies(runs, wider, case):
    runs.check(case)


def test_a_stream_gives_what_it_gives_the_same_ranks_unsplit(runs, two):
    split, unsplit = (curve(runs.folder / f"{ranks} llama sft stream", "grad_norm") for ranks in "21")
    np.testing.assert_allclose(split, unsplit, rtol=1e-4)


def test_a_task_draws_the_same_random_numbers_on_the_ranks_of_a_group(runs, four):
    seeds = result(runs.folder / ON_FOUR[2])["seeds"]
    assert seeds[0] == seeds[1] != seeds[2] == seeds[3]


def test_some_rank_had_no_token(runs, four):
    assert min(whole for _, whole in result(runs.folder / ON_FOUR[1])["passes"]) < 4


def test_a_run_resumes_on_another_number_of_ranks(runs, four):
    """From 1 to 2, from 2 to 4 under another backend, and from 4 to 1."""
    case = ON_FOUR[0].replace("4", "1", 1)
    train_here(*runs.resuming(case, runs.folder / ON_FOUR[0]))
    for resumed in (ON_TWO[0], ON_FOUR[0], case):
        for name in ("loss", "grad_norm"):
            expected = curve(runs.reference(case), name)[10:]
            np.testing.assert_allclose(curve(runs.folder / f"{resumed} resumed", name), expected, rtol=1e-4)


def test_one_process_uses_such_a_run(runs, two, capsys, tmp_path):
    for case in (ON_TWO[0], ON_TWO[2]):
        scores = json.loads(command(capsys, "eval", runs.folder / case, "--only", "val"))
        assert scores["loss"] == pytest.approx(curve(runs.folder / case, "val_loss")[-1], rel=1e-4)
    asking = ["--prompt", "cat", "--max-tokens", 5]
    answer = command(capsys, "generate", runs.folder / ON_TWO[0], *asking)
    assert answer == command(capsys, "generate", runs.reference(ON_TWO[0]), *asking)
    command(capsys, "merge", runs.folder / ON_TWO[0], "--output-dir", tmp_path / "merged")
    assert (tmp_path / "merged" / "model.safetensors").exists()
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "a red cat"}])
    assert "prediction" in command(capsys, "predict", runs.folder / ON_TWO[4], "--data.path", texts)


@pytest.mark.soak
def test_the_benchmark_shows_a_rank_with_about_half_the_memory(llama, chats):
    flags = ["--model", llama, "--data", chats, "--tokens", 1000]
    shown = launch(sys.executable, "-m", "loratrain", "bench", "context", *flags).stdout
    lines = re.findall(r"MB +([\d.]+) +([\d.]+), ([\d.]+)", shown)
    assert len(lines) == 2, shown
    for ratio, whole_loss, split_loss in lines:
        assert 0.4 < float(ratio) < 0.8, shown  # a tiny model's keys are a large part of it
        assert float(split_loss) == pytest.approx(float(whole_loss), rel=1e-4)
