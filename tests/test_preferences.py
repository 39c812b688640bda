"""IPO, SimPO, ORPO and KTO, against TRL's trainers. A standardised regression shares their launch on ranks."""

import json
import math
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import trl
from trl.experimental import cpo, orpo

from loratrain import InputError, data
from loratrain.arguments import parse
from loratrain.launch.bench.speed import for_trl
from loratrain.launch.bench.trl_peer import PreparedDpoTrainer
from loratrain.plugins.score import _questions
from loratrain.plugins.tasks import _reference
from loratrain.plugins.tasks.dpo import Dpo

from helpers import (
    MISHAP,
    adapter_weights,
    assert_close,
    assert_same_run,
    chat,
    command,
    curve,
    exchange,
    many_runs,
    prepared,
    result,
    same_environment,
    save_adapter,
    texts,
    their_model,
    tiny_tokenizer,
    train_here,
    write_rows,
)
from objectives import feedback, task_flags

METHODS = ["ipo", "simpo", "orpo", "kto"]
AS_IN_TRL = ["--data.no-shuffle", "--split.val", 0, "--max-steps", 4, "--optim.schedule", "constant"]
AS_IN_TRL += ["--optim.warmup", 0, "--optim.lr", 1e-3, "--optim.eps", 1e-5]
TRL = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "adam_epsilon": 1e-5}
TRL |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "max_length": 1000}
TRL |= {"bf16": False, "use_cpu": True, "activation_checkpointing": False, "dataloader_pin_memory": False}
TRL |= {"output_dir": "trl", "logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def flags_of(method, model, folder=Path()):
    """KTO's desirable rows weigh so much that its baseline rises above 0."""
    task, *own = {
        "kto": ["kto", "--kto.desirable-weight", 4],
        "regression": ["regression", "--regression.scaling", "standard"],
    }.get(method, ["dpo", "--dpo.loss", method])
    return [*task_flags(task, folder), *own, "--model.name", model]


def on_our_tokens(trainer, pairs):
    def tokenize_row(self, row):
        row = for_trl(pairs[row["number"]])
        found = {"prompt_input_ids": row["prompt_ids"]}
        for side in ("chosen", "rejected"):
            found[f"{side}_input_ids"] = row["prompt_ids"] + row[f"{side}_ids"]
            found[f"{side}_labels"] = [-100] * len(row["prompt_ids"]) + row[f"{side}_ids"]
            found[f"{side}_attention_mask"] = [1] * len(found[f"{side}_labels"])
        return found

    return type("OnOurTokens", (trainer,), {"tokenize_row": tokenize_row})


def assert_equals_trl(run, base, adapter, trainer, config, rows, metrics):
    """Each step's loss, gradient norm and metrics, and what the steps have added to each weight."""
    with same_environment(), pytest.MonkeyPatch.context() as patch:
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            patch.delenv(name, raising=False)
        patch.setattr(datasets.Dataset, "shuffle", lambda rows, seed: rows)
        model = peft.PeftModel.from_pretrained(their_model(base), adapter, is_trainable=True)
        start = {key: weight.clone() for key, weight in peft.get_peft_model_state_dict(model).items()}
        rows = datasets.Dataset.from_list(rows)
        theirs = trainer(model=model, args=config(), train_dataset=rows, processing_class=tiny_tokenizer())
        theirs.train()
    steps = [entry for entry in theirs.state.log_history if "loss" in entry]
    for name, their_name in ({"loss": "loss", "grad_norm": "grad_norm"} | metrics).items():
        floor = 1e-5 if name in metrics else 0  # a first reward is 0, but for rounding
        assert curve(run, name) == pytest.approx([step[their_name] for step in steps], rel=1e-4, abs=floor), name
    trained, ours = peft.get_peft_model_state_dict(model), adapter_weights(run)
    assert_close(
        {key: ours[key] - start[key] for key in start}, {key: trained[key] - start[key] for key in start}, 1e-3
    )


@pytest.mark.parametrize("loss", ["ipo", "simpo", "orpo"])
def test_a_loss_on_pairs_equals_trls(llama, tmp_path, loss):
    """TRL has each step in one batch. Here each pair has a pass of its own, which a mean of means would not survive."""
    adapter = save_adapter(llama, tmp_path / "sft")
    flags = [*flags_of(loss, llama), *AS_IN_TRL, "--model.adapter", adapter, "--micro-tokens", 1]
    if loss == "simpo":
        flags += ["--dpo.beta", 2, "--dpo.simpo-gamma", 1.5, "--dpo.label-smoothing", 0.1]
    run = train_here(*flags)
    pairs = list(prepared(*flags).train)
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c", "number": number} for number in range(len(pairs))]
    metrics = {"margin": "rewards/margins", "reward_chosen": "rewards/chosen"}
    simpo = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0, "simpo_gamma": 1.5, "label_smoothing": 0.1}
    trainer, config = {
        "ipo": (PreparedDpoTrainer, lambda: trl.DPOConfig(**TRL, loss_type="ipo")),
        "simpo": (on_our_tokens(cpo.CPOTrainer, pairs), lambda: cpo.CPOConfig(**TRL, **simpo)),
        "orpo": (on_our_tokens(orpo.ORPOTrainer, pairs), lambda: orpo.ORPOConfig(**TRL)),
    }[loss]
    rows = list(map(for_trl, pairs)) if loss == "ipo" else rows
    metrics |= {"nll": "nll_loss"} if loss == "orpo" else {}
    assert_equals_trl(run, llama, adapter, trainer, config, rows, metrics)


def test_kto_equals_trls_from_the_same_text(llama, tmp_path):
    adapter = save_adapter(llama, tmp_path / "sft")
    rows = [row | {"completion": " " + row["completion"]} for row in feedback(24)]
    flags = [*flags_of("kto", llama), *AS_IN_TRL, "--model.adapter", adapter, "--micro-tokens", 1]
    flags += ["--data.path", write_rows("rows.jsonl", rows), "--data.chat-template", "none"]
    run = train_here(*flags, "--kto.undesirable-weight", 0.5, "--kto.beta", 0.3)
    assert max(curve(run, "kl")) > 0.1
    settings = {"desirable_weight": 4.0, "undesirable_weight": 0.5, "beta": 0.3}
    metrics = {"reward_desirable": "rewards/chosen", "reward_undesirable": "rewards/rejected", "kl": "kl"}
    assert_equals_trl(run, llama, adapter, trl.KTOTrainer, lambda: trl.KTOConfig(**TRL, **settings), rows, metrics)


@pytest.mark.parametrize("method", ["orpo", "kto"])
def test_a_stopped_run_resumes_and_eval_agrees(llama, capsys, method):
    flags = [*flags_of(method, llama), "--eval-every", 2, "--plugins", MISHAP, "--without", "report"]
    assert result(train_here(*flags, "--mishap.step", 3, "--output-dir", "run"))["status"] == "preempted"
    run = train_here(*flags, "--output-dir", "run")
    assert_same_run(run, train_here(*flags, "--output-dir", "unbroken"))
    found = json.loads(command(capsys, "eval", run, "--only", "val"))
    for name in ("loss", "margin"):
        assert found[name] == pytest.approx(curve(run, f"val_{name}")[-1], abs=1e-4)


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_a_loss_without_a_reference_makes_no_pass_for_one_and_no_copy(llama, monkeypatch, capsys, loss):
    for name in ("starting_policy", "load_start"):
        monkeypatch.setattr(_reference, name, None)
    run = train_here(*flags_of(loss, llama), "--max-steps", 1, "--without", "report")
    assert not list(run.glob("reference-*"))
    assert "margin" in json.loads(command(capsys, "eval", run))


def test_orpo_has_a_finite_gradient_for_a_response_that_is_certain(llama):
    task = Dpo(loss_type="orpo")
    run = type("Run", (), {"loader": data.Loader(0, 1, torch.device("cpu"), 999, True, max)})
    step = run.loader.step([prepared(*flags_of("orpo", llama)).train[0]])
    (batch,) = next(task.steps(run, iter([step]), training=True)).passes
    log_probs = torch.zeros(len(batch.scored), requires_grad=True)
    task.loss(lambda batch: log_probs, batch)["loss"].backward()
    assert log_probs.grad.isfinite().all()


def test_the_folder_of_a_released_command_keeps_its_name():
    assert parse(["--task", "dpo"]).folder().name.endswith("99610bc4")
    assert parse(["--task", "regression"]).folder().name.endswith("fcce2dae")
    assert not parse(["--task", "dpo", "--dpo.loss", "ipo"]).folder().name.endswith("99610bc4")


def test_settings_without_effect_and_a_changed_loss_are_noticed(llama, capsys):
    flags = [*flags_of("ipo", llama), "--dpo.simpo-gamma", 1, "--dpo.label-smoothing", 0.1, "--output-dir", "run"]
    train_here(*flags, "--max-steps", 1, "--split.val", 0)
    said = capsys.readouterr().out
    assert "--dpo.simpo-gamma has no effect" in said
    assert "--dpo.label-smoothing has no effect" in said
    train_here(*flags, "--max-steps", 2, "--split.val", 0, "--dpo.loss", "simpo")
    said = capsys.readouterr().out
    assert "no effect" not in said
    assert "need a larger scale. Try --dpo.beta 2." in said
    assert '--dpo.loss was "ipo", and is now "simpo"' in said


# --- KTO's rows ------------------------------------------------------------------------------------


def test_kto_reads_text_and_messages_and_trains_only_the_completion(llama, capsys):
    turns = chat("cat", "yes")["messages"]
    rows = [
        {"prompt": "cat", "completion": "yes", "label": True},
        {"prompt": turns[:1], "completion": turns[1:], "label": False},
        {"messages": turns[:1], "completion": "yes", "label": False},
        {"messages": turns, "label": True},
        chat("dog", "no", "cat", "yes") | {"label": False},
        {"prompt": "cat", "completion": "", "label": False},
    ]
    flags = ["--task", "kto", "--model.name", llama, "--data.path", write_rows("rows.jsonl", rows), "--split.val", 0]
    dataset = prepared(*flags)
    earlier = exchange("dog", "no").replace("⟦", "").replace("⟧", "")
    assert texts(dataset) == [*[exchange("cat", "yes")] * 4, earlier + exchange("cat", "yes"), exchange("cat", "")]
    assert f"{exchange('cat', '')}\n--- label: undesirable" in command(capsys, "preview", *flags, "--rows", 6)
    assert json.loads(command(capsys, "preview", *flags, "--json", "--rows", 1))["label"] == "desirable"

    questions = _questions.choose(dataset.train, dataset.encoder, None, needs_answers=True)
    assert [question.row for question in questions.chosen] == [0, 3]  # an undesirable completion is no right answer


def test_kto_reads_truth_values_as_they_are_saved_and_refuses_the_rest(llama):
    def labels(path, *more):
        return [row.label for row in prepared("--task", "kto", "--model.name", llama, "--data.path", path, *more).train]

    def rows_with(*values):
        return write_rows("rows.jsonl", [{"prompt": "cat", "completion": "yes", "label": value} for value in values])

    both = ["desirable", "undesirable"]
    assert labels(rows_with(True, False, 1, 0, 1.0, 0.0, "true", "False")) == both * 4
    cells = ["TRUE", "FALSE", "WAHR", "FALSCH", " Yes", "no ", "1,0", "0,0"]
    Path("rows.csv").write_text("Prompt;Completion;Good\n" + "".join(f"cat;yes;{cell}\n" for cell in cells))
    assert labels("rows.csv", "--data.columns.label", "good") == both * 4
    for value in ("maybe", 2, -1, 0.5):
        with pytest.raises(InputError, match=f"line 2: the label '{value}' is neither true nor false"):
            labels(rows_with(True, value))
    for value, message in ((None, "found no label"), ("", "found no label"), ([True], "label is a list")):
        with pytest.raises(InputError, match=f"line 2: {message}"):
            labels(rows_with(True, value))
    with pytest.raises(InputError, match="line 1: found no response"):
        labels(write_rows("rows.jsonl", [{"prompt": "cat", "label": True}]))


def test_kto_advises_weights_that_balance_the_rows(llama, capsys):
    def said(good, bad, *more):
        rows = [{"prompt": f"cat {n}", "completion": "yes", "label": n < good} for n in range(good + bad)]
        flags = ["--task", "kto", "--model.name", llama, "--split.val", 0]
        flags += ["--data.path", write_rows("rows.jsonl", rows)]
        run = train_here(*flags, *more, "--max-steps", 1, "--fresh", "--without", "export", "report")
        assert math.isfinite(curve(run, "loss")[0])
        return capsys.readouterr().out

    assert "give --kto.desirable-weight 4." in said(2, 8)
    assert "warning" not in said(2, 8, "--kto.desirable-weight", 4)
    assert "give --kto.undesirable-weight 2." in said(4, 2)
    assert "learns best from both kinds" in said(3, 0)
    with pytest.raises(InputError, match="baseline from the other rows of a step"):
        said(2, 2, "--batch-size", 1)


# --- Ranks, backends and the rest of the product ---------------------------------------------------

LAYOUTS = {
    "ddp": "--backend ddp",
    "fsdp": "--backend fsdp",
    "zero3": "--backend deepspeed --deepspeed.config zero3.json",
    "split": "--context-parallel 2",
}
VARIANTS = {"lora": "", "nf4": "--quant.type nf4", "full": "--lora.r 0 --optim.lr 1e-3 --optim.eps 1e-5"}
ON_RANKS = [(method, "nf4", layout) for method in METHODS for layout in ("ddp", "fsdp", "zero3")]
ON_RANKS += [("kto", "full", "fsdp"), ("kto", "nf4", "split"), ("orpo", "nf4", "split")]
ON_RANKS += [("regression", "nf4", "zero3"), ("regression", "full", "fsdp"), ("regression", "nf4", "ddp")]


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory, talker):
    """Gives a case's run on two ranks, and that of one process with each step in one pass."""
    folder = tmp_path_factory.mktemp("preferences")
    zero3 = {"stage": 3, "stage3_param_persistence_threshold": 0}
    (folder / "zero3.json").write_text(json.dumps({"zero_optimization": zero3}))

    def flags(method, variant, layout=""):
        flags = [*flags_of(method, talker, folder), *VARIANTS[variant].split(), *LAYOUTS.get(layout, "").split()]
        flags += ["--max-steps", 3, "--micro-tokens", 120 if layout else 9999, "--without", "report", "export"]
        return [*flags, "--output-dir", folder / f"{method}-{variant}-{layout}"]

    def runs(method, variant, layout):
        alone = folder / f"{method}-{variant}-"
        if not alone.exists():
            train_here(*flags(method, variant))
        return folder / f"{method}-{variant}-{layout}", alone

    many_runs(2, folder, [flags(*case) for case in ON_RANKS])
    return runs


@pytest.mark.slow
@pytest.mark.parametrize(("method", "variant", "layout"), ON_RANKS)
def test_two_ranks_equal_one_process(on_ranks, method, variant, layout):
    run, alone = on_ranks(method, variant, layout)
    for name in ("loss", "grad_norm", "val_loss", "val_margin", "kl", "val_kl", "nll", "val_rmse"):
        np.testing.assert_allclose(curve(run, name), curve(alone, name), rtol=1e-4, atol=1e-5, err_msg=name)
    assert method != "kto" or max(curve(run, "kl")) > 0.01
    assert result(run).get("head") == result(alone).get("head")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_stream_the_transformers_plugin_and_the_plan(llama, capsys, method):
    flags = [*flags_of(method, llama), "--data.no-shuffle", "--max-steps", 3, "--split.val", 0, "--without", "report"]
    expected = pytest.approx(curve(train_here(*flags), "grad_norm"), rel=1e-4)
    assert curve(train_here(*flags, "--data.stream"), "grad_norm") == expected
    assert curve(train_here(*flags, "--plugins", "transformers", "--output-dir", "theirs"), "grad_norm") == expected
    assert command(capsys, "plan", *flags, "--card", "h100")
    without_data = ["--task", "kto"] if method == "kto" else ["--task", "dpo", "--dpo.loss", method]
    assert command(capsys, "plan", *without_data, "--model.name", llama, "--card", "h100", "--lora.r", 0)
