"""GRPO's losses against TRL's trainer on the same answers, and what is left out of a step."""

import dataclasses
import json
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import trl
from trl.trainer import grpo_trainer

from loratrain import InputError, data
from loratrain.arguments import parse
from loratrain.launch.bench import grpo as bench
from loratrain.plugins.tasks._on_policy import OnPolicy
from loratrain.plugins.tasks.grpo import Grpo

from helpers import (
    MISHAP,
    adapter_weights,
    assert_same_run,
    curve,
    many_runs,
    result,
    same_environment,
    save_adapter,
    their_model,
    tiny_tokenizer,
    train_here,
    words,
    write_rows,
)
from objectives import minibatches_of, prompts, task_flags

STOP_TOKENS = [3, *range(1, 400, 10)]  # the talker's
BY_FIRST_TOKEN = "def reward(completion_ids):\n    return completion_ids[0] % 4 == 0\n"  # so that some groups are flat


@pytest.fixture
def flags(talker):
    return [*task_flags("grpo"), "--model.name", talker, "--output-dir", "run", "--split.val", 0]


@pytest.fixture
def rollouts(monkeypatch):
    """The answers of each. Some of their tokens are not trained, as a tool's result is not."""
    found, sample = [], OnPolicy.sample

    def with_gaps(self, run, asked, seed):
        samples = yield from sample(self, run, asked, seed)
        for answer in samples:
            first = answer.trained.argmax()
            answer.trained[first + 2 : min(first + 4, len(answer.tokens) - 1)] = False
        found.append(samples)
        return samples

    monkeypatch.setattr(OnPolicy, "sample", with_gaps)
    return found


def trained_by_trl(talker, adapter, rollouts, **settings):
    """Its log and its adapter. Only the answers and their rewards are ours."""
    remaining = iter(rollouts)

    def replay(prompts, trainer):
        answers = next(remaining)
        firsts = [(answer, answer.trained.argmax()) for answer in answers]
        return {
            "prompt_ids": [answer.tokens[:first].tolist() for answer, first in firsts],
            "completion_ids": [answer.tokens[first:].tolist() for answer, first in firsts],
            "env_mask": [answer.trained[first:].astype(int).tolist() for answer, first in firsts],
            "logprobs": None,
            "given": [answer.row["reward"] for answer in answers],
        }

    def reward(given, **others):
        return given

    model = peft.PeftModel.from_pretrained(their_model(talker), adapter, is_trainable=True)
    model.generation_config.eos_token_id = STOP_TOKENS
    shared = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "logging_steps": 1, "max_steps": 4}
    shared |= {"num_generations": 3, "max_completion_length": 12, "per_device_train_batch_size": 6}
    shared |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "disable_dropout": True}
    shared |= {"output_dir": "trl", "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    rows = datasets.Dataset.from_list([{"prompt": "cat"}] * 24)
    with same_environment(), pytest.MonkeyPatch.context() as patch:
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            patch.delenv(name, raising=False)
        patch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
        config = trl.GRPOConfig(**shared, **settings)
        trainer = trl.GRPOTrainer(model, reward, config, rows, processing_class=tiny_tokenizer(), rollout_func=replay)
        trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry], peft.get_peft_model_state_dict(model)


@pytest.mark.parametrize(
    ("loss", "variant"),
    [
        ("grpo", "masked"),
        ("dr_grpo", "masked"),
        ("dapo", "masked"),
        ("gspo", "plain"),
        ("dapo", "minibatches"),
        *(pytest.param(loss, "plain", marks=pytest.mark.slow) for loss in ("grpo", "dr_grpo", "dapo")),
        *(pytest.param("gspo", variant, marks=pytest.mark.slow) for variant in ("masked", "minibatches")),
    ],
)
def test_losses_and_gradients_equal_trls(flags, talker, rollouts, monkeypatch, tmp_path, loss, variant):
    is_masked = variant == "masked"  # and with TRL's default KL
    passes, minibatches = (1, 2) if variant == "minibatches" else (2, 1)
    clip, clip_high = (0.01, 0.02) if loss == "gspo" else (0.03, 0.06)
    if (loss, variant) == ("gspo", "minibatches"):  # the ratio of an answer that is not trained yet moves less
        clip, clip_high = 3e-4, 4e-4
    adapter = save_adapter(talker, tmp_path / "sft")
    flags += ["--model.adapter", adapter, "--max-steps", 4, "--micro-tokens", 120, "--grpo.loss", loss]
    flags += ["--optim.schedule", "constant", "--optim.warmup", 0, "--optim.lr", 1e-3, "--grpo.kl", 0.3]
    flags += ["--grpo.clip", clip, "--grpo.clip-high", clip_high, "--grpo.temperature", 0.8]
    flags += ["--grpo.passes", passes, "--grpo.minibatches", minibatches]
    flags += [f"grpo.mask_truncated={is_masked}", f"grpo.kl_correction={is_masked}", f"grpo.scale={loss != 'dr_grpo'}"]
    steps = minibatches_of(monkeypatch)
    run = train_here(*flags)

    if minibatches > 1:  # TRL's shuffle is made ours
        orders = iter([steps[0] + steps[1], steps[2] + steps[3]])
        permute = grpo_trainer.permute_sequence_dict
        monkeypatch.setattr(grpo_trainer, "shuffle_sequence_dict", lambda x: permute(x, torch.tensor(next(orders))))
    settings = {"loss_type": "grpo", "importance_sampling_level": "sequence"} if loss == "gspo" else {"loss_type": loss}
    settings |= {"beta": 0.3, "epsilon": clip, "epsilon_high": clip_high, "temperature": 0.8}
    settings |= {"num_iterations": passes, "steps_per_generation": 2, "gradient_accumulation_steps": 2 // minibatches}
    settings |= {"mask_truncated_completions": is_masked, "use_bias_correction_kl": is_masked}
    settings |= {"scale_rewards": "none" if loss == "dr_grpo" else "group"}
    log, weights = trained_by_trl(talker, adapter, rollouts, **settings)

    for name in ("loss", "grad_norm"):
        assert curve(run, name) == pytest.approx([step[name] for step in log], rel=1e-4, abs=1e-6), name
    # Adam divides by each gradient's size, so a weight with almost none moves by its rounding.
    differences = torch.cat([(ours - weights[name]).flatten() for name, ours in adapter_weights(run).items()])
    assert differences.abs().mean() < 1e-7
    if minibatches > 1 and loss != "gspo":  # TRL's are means of its micro-batches' means, and here a step has one
        assert curve(run, "clipped") == pytest.approx([step["clip_ratio/region_mean"] for step in log], abs=1e-6)
        assert curve(run, "kl") == pytest.approx([step["kl"] for step in log], rel=1e-3, abs=1e-7)
    for side in ("low", "high"):
        assert max(step[f"clip_ratio/{side}_mean"] for step in log) > 0
    assert all(0 < share < 1 for share in curve(run, "ended"))


def test_the_entropy_is_the_mean_over_the_sampled_tokens(flags, talker, rollouts):
    run = train_here(*flags, "--max-steps", 1, "--grpo.temperature", 0.7, "--split.val", 0.2, "--optim.lr", 0)
    model = their_model(talker)

    def entropy(answers):
        by_token = []
        for answer in answers:
            logits = model(torch.tensor(answer.tokens).long()[None]).logits[0, answer.trained.argmax() - 1 : -1]
            by_token += torch.distributions.Categorical(logits=logits / 0.7).entropy().tolist()
        return np.mean(by_token)

    assert curve(run, "val_entropy")[0] == pytest.approx(entropy(rollouts[0]), rel=1e-4)
    assert curve(run, "entropy")[0] == pytest.approx(entropy(rollouts[1]), rel=1e-4)


@pytest.mark.parametrize("loss", ["dapo", "gspo"])
def test_a_step_whose_answers_are_all_masked_is_harmless(flags, llama, capsys, loss):
    flags += ["--model.name", llama, "--grpo.max-tokens", 2, "--grpo.mask-truncated", "--grpo.loss", loss]
    run = train_here(*flags, "--max-steps", 2)
    assert curve(run, "ended") == curve(run, "loss") == curve(run, "grad_norm") == [0, 0]
    assert not any(weight.any() for name, weight in adapter_weights(run).items() if "lora_B" in name)
    assert "".join(capsys.readouterr()).count("all its answers were cut off") == 1


def test_answers_without_a_gradient_are_not_computed_and_no_figure_shows_it(flags, monkeypatch):
    Path("reward.py").write_text(BY_FIRST_TOKEN)
    flags += ["--grpo.kl", 0, "--grpo.passes", 1, "--max-steps", 3]
    computed, loss = [], OnPolicy.loss

    def counting(self, model, batch):
        computed.append(len(data.sequences_of(batch.examples)))
        return loss(self, model, batch)

    monkeypatch.setattr(OnPolicy, "loss", counting)
    run = train_here(*flags)
    assert 0 < sum(computed) == 12 * (3 - sum(curve(run, "flat_groups"))) < 36

    # A subclass with a loss of its own may have a gradient anywhere, so it gets all answers.
    Path("own.py").write_text(
        "from dataclasses import dataclass\nfrom loratrain.plugins.tasks import grpo\n"
        "@dataclass\nclass Own(grpo.Grpo):\n"
        "    def objective(self, outputs, known):\n        return super().objective(outputs, known)\n"
    )
    computed.clear()
    own = [word.replace("--grpo.", "--own.") for word in words(flags)]
    whole = train_here(*own, "--task", "./own.py", "--output-dir", "whole")
    assert sum(computed) == 36
    for name in ("loss", "grad_norm", "tokens", "ratio", "clipped", "reward"):
        assert curve(run, name) == pytest.approx(curve(whole, name), rel=1e-4, abs=1e-6), name


def test_a_prompt_is_computed_once_for_a_group_that_fits_in_a_pass(flags, monkeypatch):
    steps, minibatch = [], OnPolicy.minibatch
    monkeypatch.setattr(OnPolicy, "minibatch", lambda *given: steps.append(minibatch(*given)) or steps[-1])
    flags += ["--data.path", write_rows("long.jsonl", [{"prompt": "the cat " * 20, "wanted": "a"}])]
    train_here(*flags, "--max-steps", 1, "--grpo.samples", 8, "--grpo.max-tokens", 4, "--micro-tokens", 200)
    (batch,) = steps[0].passes
    assert len(batch.tokens) <= 200 < sum(len(example.tokens) for example in batch.examples)


@pytest.mark.parametrize("task", ["grpo", "ppo"])
def test_each_pass_takes_every_answer_once_and_a_resume_finds_its_place(talker, monkeypatch, task):
    flags = [*task_flags(task), "--model.name", talker, "--split.val", 0, "--max-steps", 8, "--plugins", MISHAP]
    flags += [f"--{task}.minibatches", 3, *(["--grpo.loss", "gspo", "--grpo.mask-truncated"] if task == "grpo" else [])]
    steps = minibatches_of(monkeypatch)
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    assert sorted(np.ravel(steps[:3])) == sorted(np.ravel(steps[3:6])) == list(range(12))
    assert [len(step) for step in steps] == [4] * 8
    assert sorted(steps[:3]) != sorted(steps[3:6])

    flags += ["--output-dir", "run"]
    assert result(train_here(*flags, "--mishap.step", 4))["step"] == 4
    with pytest.raises(InputError, match=f"--{task}.minibatches was 3, and is now 2"):
        train_here(*flags, f"--{task}.minibatches", 2)
    assert_same_run(train_here(*flags), unbroken)


def test_a_rollout_that_an_earlier_version_saved_goes_on(flags, monkeypatch):
    flags += ["--plugins", MISHAP, "--max-steps", 4]
    with monkeypatch.context() as patch:
        patch.setattr(Grpo, "loss_weights", OnPolicy.loss_weights)  # it had none
        assert result(train_here(*flags, "--mishap.step", 3))["step"] == 3
    assert_same_run(train_here(*flags), train_here(*flags, "--output-dir", "unbroken"))


def test_an_epochs_last_rollout_may_have_fewer_answers_than_minibatches(talker):
    flags = [*task_flags("ppo", count=5), "--model.name", talker, "--split.val", 0, "--max-steps", 6]
    flags += ["--ppo.samples", 1, "--ppo.passes", 1]
    assert np.isfinite(curve(train_here(*flags, "--ppo.minibatches", 3), "grad_norm")).sum() == 6
    with pytest.raises(InputError, match=r"--ppo.minibatches 5 is more than a rollout's 4 answers"):
        train_here(*flags, "--ppo.minibatches", 5)


def test_settings_without_effect_get_a_notice(flags, capsys):
    flags += ["--grpo.passes", 1, "--grpo.kl", 0, "--max-steps", 1]
    train_here(*flags, "--grpo.loss", "gspo", "--grpo.clip-high", 0.3, "--grpo.kl-correction")
    said = "".join(capsys.readouterr())
    for notice in ("loss gspo is the same as grpo", "clip-high has no effect", "kl-correction has no effect"):
        assert f"notice: --grpo.{notice}" in said


def test_the_new_settings_change_a_folders_name_only_when_they_are_used():
    assert parse(["--task", "grpo"]).folder().name.endswith("204e9534")  # as in the first release
    assert parse(["--task", "ppo"]).folder().name.endswith("72e4638d")
    config = parse(["--task", "grpo", "--grpo.loss", "gspo"])
    assert not config.folder().name.endswith("204e9534")
    assert config.saved()["grpo"]["loss"] == dataclasses.asdict(config.objective)["loss_type"] == "gspo"


RANK_CASES = {
    "grpo": "--grpo.loss grpo --grpo.mask-truncated --grpo.minibatches 2 --backend ddp",
    "gspo": "--grpo.loss gspo --grpo.clip 0.01 --grpo.minibatches 2 --quant.type nf4 --backend fsdp",
    "dr_grpo": "--grpo.loss dr_grpo --grpo.mask-truncated --quant.type nf4 --backend zero3",
    "all-masked": "--grpo.mask-truncated --grpo.max-tokens 1 --batch-size 1 --backend zero3",
    "flat": "--grpo.kl 0 --grpo.passes 1 --grpo.reward first.py --batch-size 1 --backend fsdp",
    "ppo-ddp": "--ppo.minibatches 2 --backend ddp",
    "ppo-fsdp": "--ppo.minibatches 12 --backend fsdp",  # one rank is idle
    "ppo-zero3": "--ppo.minibatches 2 --quant.type nf4 --backend zero3",
}


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(None, marks=pytest.mark.slow),
        *(pytest.param(backend, marks=pytest.mark.soak) for backend in ("ddp", "fsdp", "zero3")),
    ],
)
def test_two_ranks_equal_one_process(talker, tmp_path, backend):
    """Each case under its own backend, or all under one."""
    Path("first.py").write_text(BY_FIRST_TOKEN)
    zero3 = {"stage": 3, "stage3_param_persistence_threshold": 0}
    Path("zero3.json").write_text(json.dumps({"zero_optimization": zero3}))
    plans = []
    for name, case in RANK_CASES.items():
        *settings, _, own_backend = case.split()
        flags = [*task_flags("ppo" if "ppo" in name else "grpo"), "--model.name", talker, "--split.val", 0]
        flags += ["--max-steps", 3, "--grpo.max-tokens" if "ppo" not in name else "--ppo.max-tokens", 8, *settings]
        train_here(*flags, "--output-dir", f"{name}-alone")
        chosen = (backend or own_backend).replace("zero3", "deepspeed --deepspeed.config zero3.json")
        plans.append([*flags, "--backend", *chosen.split(), "--micro-tokens", 100, "--output-dir", name])
    many_runs(2, Path.cwd(), plans)
    for name in RANK_CASES:
        for metric in ("loss", "grad_norm", "entropy", "clipped", "ratio", "tokens"):
            expected = curve(Path(f"{name}-alone"), metric)
            assert curve(Path(name), metric) == pytest.approx(expected, rel=1e-4, abs=1e-5), (name, metric)


@pytest.mark.soak
@pytest.mark.parametrize("peer", ["16-malloc", "4-continuous-malloc"])
def test_the_benchmark_reports_steps_and_sampled_tokens(talker, capsys, peer):
    flags = ["--model", talker, "--data", write_rows("prompts.jsonl", prompts(4)), "--repeats", 1, "--max-tokens", 8]
    bench.main(words([*flags, "--peers", peer, "--json"]), "loratrain bench grpo")
    figures = json.loads(capsys.readouterr().out)
    for run in (figures["loratrain"], figures["trl"]):
        assert 1 < run["length"] < 8  # both stop where the model does
        assert run["sampled_per_s"] == pytest.approx(run["steps_per_s"] * 16 * run["length"])
    assert "loratrain / this" in bench.table(figures)
