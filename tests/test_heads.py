"""Classification, regression and reward models, against transformers and PEFT; `loratrain predict`."""

import csv
import json
import math
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.launch import trained
from loratrain.plugins.tasks._answers import Answer
from loratrain.plugins.tasks._reward_model import RewardModel

from helpers import chat, command, curve, prepared, result, save_adapter, saved_steps, train_here, write_rows
from objectives import labelled, task_flags

CLASSES = ["cat", "house", "tree"]


@pytest.fixture
def flags(llama):
    return [*task_flags("classification"), "--model.name", llama, "--output-dir", "run"]


def as_the_card_says(folder):
    scope = {"json": json, "peft": peft, "transformers": transformers, "THIS_FOLDER": str(folder)}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], scope)
    return scope["model"].eval()


@torch.no_grad()
def their_scores(folder, rows):
    model, tokenizer = as_the_card_says(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**tokenizer(row["text"], return_tensors="pt")).logits for row in rows]), model


def predicted(capsys, *arguments):
    return [json.loads(line) for line in command(capsys, "predict", *arguments).splitlines()]


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("llama", []),
        ("qwen2", ["--lora.r", 0]),
        ("gpt2", []),
        ("neox", ["--plugins", "transformers"]),
    ],
)
def test_a_classifier_and_its_metrics_equal_transformers(flags, models, capsys, model, more):
    rows = labelled(60)[24:]
    rows[0]["text"], rows[1]["label"], rows[2]["label"] = "a </s> cat", "dog", "dog"
    val = write_rows("val.jsonl", rows)
    run = train_here(*flags, "--model.name", models(model), "--data.val-path", val, "--export.what", "both", *more)
    assert "2 validation row(s) have a label that is not in the training split: 'dog' (2)" in capsys.readouterr().err
    assert curve(run, "loss")[0] == pytest.approx(math.log(3))
    for folder in (path for path in (run / "adapter", run / "model") if path.exists()):
        scores, theirs = their_scores(folder, rows)
        assert list(theirs.config.id2label.values()) == CLASSES
        plugins = more * (model == "neox")
        ours = predicted(capsys, folder, "--data.path", val, *plugins)
        said, true = [CLASSES[n] for n in scores.argmax(1)], [row["label"] for row in rows]
        assert [row["prediction"] for row in ours] == said
        assert [row["confidence"] for row in ours] == pytest.approx(scores.softmax(1).amax(1).tolist(), abs=1e-4)

        right = [a for a, b in zip(said, true, strict=True) if a == b]
        f1 = np.mean([2 * right.count(name) / (said + true).count(name) for name in {*said, *true}])
        losses = [-line[CLASSES.index(x)] for line, x in zip(scores.log_softmax(1), true, strict=True) if x != "dog"]
        expected = {"loss": np.mean(losses), "accuracy": len(right) / len(rows), "macro_f1": f1}
        found = json.loads(command(capsys, "eval", folder, "--data.path", val, *plugins))
        for name, value in expected.items():
            assert (curve(run, f"val_{name}")[-1], found[name]) == pytest.approx((value, value), abs=1e-4)


def test_regression_equals_peft_and_numpy(llama, capsys):
    rows = labelled(60)[24:]
    val = write_rows("val.jsonl", rows)
    flags = [*task_flags("regression"), "--model.name", llama, "--data.val-path", val, "--max-steps", 30]
    run = train_here(*flags)
    said, true = their_scores(run / "adapter", rows)[0][:, 0].numpy(), np.array([row["size"] for row in rows])
    expected = {"rmse": ((said - true) ** 2).mean() ** 0.5, "mae": abs(said - true).mean()}
    expected["correlation"] = np.corrcoef(said, true)[0, 1]
    assert {name: curve(run, f"val_{name}")[-1] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert expected["correlation"] > 0.5
    command(capsys, "merge", run)
    for folder in (run, run / "model"):
        found = [row["prediction"] for row in predicted(capsys, folder, "--data.path", val)]
        assert found == pytest.approx(said.tolist(), abs=1e-4)
    with pytest.raises(InputError, match=r"line 1: the label '\w+' is no usable number"):
        prepared(*flags, "--data.columns.label", "label")


def test_a_reward_model_learns_to_prefer_the_chosen(llama, capsys):
    run = train_here(*task_flags("reward"), "--model.name", llama, "--max-steps", 30)
    assert curve(run, "loss")[0] == pytest.approx(math.log(2))
    assert np.mean(curve(run, "accuracy")[-5:]) > 0.9
    assert json.loads(command(capsys, "eval", run / "adapter", "--data.path", "reward.jsonl"))["accuracy"] > 0.8
    with pytest.raises(InputError, match="trained on chats, and these rows read as text"):
        predicted(capsys, run)

    judge = RewardModel(trained.start(parse(["--model.name", str(llama)])), str(run / "adapter"), "--grpo.reward")
    answer = Answer(chat("cat")["messages"], {"tools": [{"name": "find_cats"}]}, [], "dog")
    assert "find_cats" in judge.encoder.tokenizer.decode(judge.example(answer).tokens.tolist())


def test_a_text_that_ends_in_the_pad_token_scores_as_in_peft(models, capsys):
    rows = [{"question": row["text"] + "</s>", "answer": row["size"]} for row in labelled(24)]
    flags = [*task_flags("regression"), "--data.path", write_rows("rows.jsonl", rows), "--data.columns.label", "answer"]
    run = train_here(*flags, "--model.name", models("phi3"))
    expected = their_scores(run / "adapter", [{"text": row["question"]} for row in rows])[0][:, 0].tolist()
    assert [row["prediction"] for row in predicted(capsys, run)] == pytest.approx(expected, abs=1e-4)


def test_best_and_early_stop_go_by_f1(flags):
    flags += ["--max-steps", 200, "--eval-every", 5, "--plugins", "early_stop", "keep_best", "export_best"]
    run = train_here(*flags, *(f"{name}.metric=val_macro_f1" for name in ("early_stop", "keep_best", "export_best")))
    scores = curve(run, "val_macro_f1")
    assert result(run)["status"] == "early_stopped"
    assert result(run)["exported_step"] == 5 * scores.index(max(scores)) < result(run)["step"]
    assert result(run)["exported_step"] in saved_steps(run)
    assert max(scores) > scores[0]


def test_whole_numbers_keep_their_order_and_conversations_take_the_template(flags, capsys):
    rows = [chat("cat", f"dog {n}") | {"label": label} for n, label in enumerate([10, "2", 2.0, 0])]
    flags += ["--data.path", write_rows("rows.jsonl", rows), "--split.val", 0]
    assert list(result(train_here(*flags))["head"]["id2label"].values()) == ["0", "2", "10"]
    assert "assistant\ndog 0<|im_end|>\n\n--- label: 10" in command(capsys, "preview", *flags)
    assert len(predicted(capsys, "run", "--data.path", write_rows("new.jsonl", [chat("cat", "dog")]))) == 1


def test_training_goes_on_from_a_classifier_or_starts_from_an_sft_adapter(flags, llama, tmp_path):
    first = train_here(*flags, "--model.adapter", save_adapter(llama, tmp_path / "sft"))
    for start in (first, first / "checkpoints" / "step-000005"):
        second = train_here(*flags, "--model.adapter", start, "--output-dir", "second", "--fresh")
        assert curve(second, "val_loss")[0] == pytest.approx(curve(first, "val_loss")[-1])


def test_mistakes(flags, llama, chats, capsys):
    run = train_here(*flags)
    one_class = write_rows("one.jsonl", [{"text": f"cat {n}", "label": "a"} for n in range(5)])
    for more, message in {
        ("--data.path", one_class): "have 1 different label",
        ("--data.path", chats): "line 1: found no label",
        ("--classification.classes", "cat", "tree"): "label 'house', for which the head has no output",
        ("--task", "sft", "--model.adapter", run): "is a classifier",
        ("--task", "regression", "--data.columns.label", "size", "--model.adapter", run): "has 3 output",
        ("--plugins", "samples", "--samples.prompts", "cat"): "writes no text",
    }.items():
        with pytest.raises(InputError, match=message):
            train_here(*flags, *more, "--output-dir", "other")
    for arguments, message in {
        ("generate", run, "--prompt", "cat"): "Use loratrain predict",
        ("predict", llama, "--data.path", one_class): "no head",
        ("eval", llama, "--task", "classification", "--data.path", one_class): "no head",
        ("predict", run, "--data.path", one_class, "--output", one_class): "is the data itself",
        ("predict", run, "--data.path", one_class, "--output", "a.xlsx"): "must be a .csv or .jsonl",
    }.items():
        with pytest.raises(InputError, match=message):
            command(capsys, *arguments)


def test_in_csv_every_row_stays_and_a_formula_stays_text(flags, capsys):
    rows = [row | {"label": "=" + row["label"]} for row in labelled(24)]
    run = train_here(*flags, "--data.path", write_rows("rows.jsonl", rows))
    texts = ["=1+1", "+cat", "-dog", "@SUM(A1)", "\tred", " =A1", "", 'grüne, "cat"\nhouse', "-5"]
    with Path("new.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Text", "=id", "prediction"], *([text, "007", "old"] for text in texts)])
    command(capsys, "predict", run, "--data.path", "new.csv", "--output", "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *lines = csv.reader(file)
    assert header == ["Text", "'=id", "prediction", "new_prediction", "new_confidence"]
    assert [line[:3] for line in lines] == [["'" * (n < 6) + text, "007", "old"] for n, text in enumerate(texts)]
    assert [line[3][:2] for line in lines] == ["'=" if text else "" for text in texts]
