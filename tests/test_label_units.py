"""Regression learns standardised labels, and everything that reads its head gives the labels' own units."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import transformers
from test_heads import predicted, their_scores

import loratrain
from loratrain import InputError
from loratrain.arguments import parse
from loratrain.launch import trained
from loratrain.launch.lighthouse import Lighthouse
from loratrain.plugins.diloco._joining import Joining
from loratrain.plugins.tasks._answers import Answer
from loratrain.plugins.tasks._reward_model import RewardModel
from loratrain.plugins.tasks.regression import units_for
from loratrain.prepare.origin import LabelUnits

from helpers import MISHAP, assert_same_run, command, curve, prepared, result, train_here, write_rows
from objectives import labelled, task_flags

MEAN, SCALE = 2e8, 50.0  # fp32 could not tell such labels apart


def prices(count=24, mean=MEAN, scale=SCALE):
    return [{"text": row["text"], "size": mean + scale * row["size"]} for row in labelled(count)]


def flags_for(model, rows, folder=Path(), name="rows"):
    flags = [*task_flags("regression", folder), "--data.path", write_rows(folder / f"{name}.jsonl", rows)]
    return [*flags, "--model.name", model, "--without", "report", "--output-dir", folder / name]


@pytest.fixture(scope="module")
def priced(tmp_path_factory, llama):
    """The flags, the run, its validation rows, and what transformers gives for those under the model card's lines."""
    folder = tmp_path_factory.mktemp("prices")
    rows = prices(36)[24:]
    flags = [*flags_for(llama, prices(), folder), "--data.val-path", write_rows(folder / "val.jsonl", rows)]
    flags += ["--regression.scaling", "standard"]
    run = train_here(*flags, "--export.what", "both")
    return flags, run, rows, their_scores(run / "adapter", rows)[0][:, 0].numpy()


def test_the_curve_is_that_of_labels_standardised_by_hand(priced, llama):
    _, run, rows, values = priced
    labels = np.array([row["size"] for row in prices()])
    head = result(run)["head"]
    assert (head["label_mean"], head["label_deviation"]) == pytest.approx((labels.mean(), labels.std()), rel=1e-9)
    by_hand = [row | {"size": (row["size"] - labels.mean()) / labels.std()} for row in prices()]
    plain = train_here(*flags_for(llama, by_hand), "--regression.scaling", "none", "--split.val", 0)
    for name in ("loss", "grad_norm"):
        assert curve(run, name) == pytest.approx(curve(plain, name), rel=1e-4)

    true = np.array([row["size"] for row in rows])
    expected = {"rmse": ((values - true) ** 2).mean() ** 0.5, "mae": abs(values - true).mean()}
    expected["correlation"] = np.corrcoef(values, true)[0, 1]
    assert {name: curve(run, f"val_{name}")[-1] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert values.std() > 0.1  # far more than the other tests allow for


def test_every_way_to_read_the_head_gives_the_labels_units(priced, llama, capsys):
    _, run, rows, values = priced
    expected = pytest.approx(values.tolist(), abs=1e-3, rel=0)
    val, checkpoint = run.parent / "val.jsonl", run / "checkpoints" / "step-000005"
    command(capsys, "merge", run / "adapter", "--output-dir", "of-adapter")
    command(capsys, "merge", checkpoint, "--output-dir", "of-checkpoint")
    for folder in (run / "model", Path("of-adapter"), Path("of-checkpoint")):
        assert their_scores(folder, rows)[0][:, 0].tolist() == expected
    for folder in (run, run / "model", checkpoint):
        assert [row["prediction"] for row in predicted(capsys, folder, "--data.path", val)] == expected
    found = json.loads(command(capsys, "eval", run / "model", "--data.path", val, "--data.columns.label", "size"))
    assert found["rmse"] == pytest.approx(curve(run, "val_rmse")[-1], rel=1e-4)
    assert [row["prediction"] for row in loratrain.load(run).predict([row["text"] for row in rows])] == expected
    judge = RewardModel(trained.start(parse(["--model.name", str(llama)])), str(run), "--grpo.reward")
    assert judge([Answer([], {}, [], row["text"]) for row in rows]) == expected


def test_by_default_a_bare_load_in_transformers_or_peft_gives_the_labels_units(llama, capsys):
    rows = prices(mean=1900, scale=50)
    run = train_here(*flags_for(llama, rows), "--export.what", "both")
    assert "learns such labels faster with --regression.scaling standard" in capsys.readouterr().out
    (ours,) = predicted(capsys, run, "--data.path", write_rows("one.jsonl", rows[:1]))
    assert ours["prediction"] > 100  # which five steps on the labels as they are don't reach

    load = transformers.AutoModelForSequenceClassification.from_pretrained
    adapters = [run / "adapter", run / "checkpoints" / "step-000005"]
    models = [load(run / "model"), *(peft.PeftModel.from_pretrained(load(llama, num_labels=1), at) for at in adapters)]
    tokens = transformers.AutoTokenizer.from_pretrained(run / "model")(rows[0]["text"], return_tensors="pt")
    assert [model(**tokens).logits.item() for model in models] == pytest.approx([ours["prediction"]] * 3, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["adapter", "model", "checkpoints/step-000005"])
def test_training_goes_on_from_a_head_in_its_own_units(priced, capsys, start):
    flags, first, rows, _ = priced
    flags = [*flags, "--data.path", write_rows("other.jsonl", prices(12, MEAN + 10)), "--max-steps", 2]
    second = train_here(*flags, "--model.adapter", first / start, "--output-dir", "second")
    assert "notice: the head goes on learning the labels less a mean of 2e+08" in capsys.readouterr().out
    assert curve(second, "val_rmse")[0] == pytest.approx(curve(first, "val_rmse")[-1], rel=1e-5)
    errors = their_scores(second / "adapter", rows)[0][:, 0].numpy() - [row["size"] for row in rows]
    assert curve(second, "val_mae")[-1] == pytest.approx(abs(errors).mean(), rel=1e-4)


@pytest.mark.parametrize("scaling", ["rms", "none"])
def test_a_resume_keeps_the_checkpoints_units(llama, scaling):
    """A checkpoint under `none` is as the first release wrote them: it says nothing of units."""
    flags = [*flags_for(llama, prices(mean=3, scale=2)), "--plugins", MISHAP]
    stopped = train_here(*flags, "--regression.scaling", scaling, "--mishap.step", 3)
    assert ("label_mean" in result(stopped)["head"]) == (scaling == "rms")
    unbroken = train_here(*flags, "--regression.scaling", scaling, "--output-dir", "unbroken")
    assert_same_run(train_here(*flags, "--regression.scaling", "standard"), unbroken)


def test_constant_labels_are_predicted_exactly(llama, capsys):
    run = train_here(*flags_for(llama, prices(mean=0.1, scale=0)), "--max-steps", 2, "regression.scaling=standard")
    assert "warning: all of the training rows have the label 0.1." in capsys.readouterr().out
    assert {row["prediction"] for row in predicted(capsys, run)} == {0.1}
    assert units_for({"0": 3, "0.0": 1}, "standard") == units_for({"0": 3}, "rms") == LabelUnits(0, 1)


@pytest.mark.slow
def test_a_stream_takes_its_units_from_its_first_rows_and_warns_if_it_leaves_them(llama, capsys):
    rows = [{"text": f"a {n}", "size": n % 2 if n < 1000 else 5000} for n in range(1010)]
    flags = [*flags_for(llama, rows), "--data.stream", "--data.no-shuffle", "--split.val", 0, "--batch-size", 505]
    head = result(train_here(*flags, "--max-steps", 2, "--regression.scaling", "standard"))["head"]
    assert (head["label_mean"], head["label_deviation"]) == (0.5, 0.5)
    assert capsys.readouterr().out.count("a streamed label is 9,999, and the first were about 1") == 1


@pytest.mark.slow
@pytest.mark.parametrize("own_data", [False, True])
def test_diloco_replicas_agree_on_units_or_with_files_of_their_own_use_none(llama, capsys, monkeypatch, own_data):
    agreed = []
    agreed_settings = Joining.agreed_settings
    monkeypatch.setattr(Joining, "agreed_settings", lambda *given: agreed.append(agreed_settings(*given)) or agreed[-1])
    for mean in (3, 9):
        flags = [*flags_for(llama, prices(mean=mean), name=f"of-{mean}"), "--max-steps", 1, "--plugins", "diloco"]
        with Lighthouse("127.0.0.1:0").serving() as address:
            train_here(*flags, "diloco.replicas=1", f"diloco.lighthouse={address}", f"diloco.own_data={own_data}")
    assert (agreed[0]["model"] == agreed[1]["model"]) == own_data
    assert ("--regression.scaling has no effect" in capsys.readouterr().out) == own_data


def test_a_damaged_deviation_is_refused(priced, tmp_path):
    settings = json.loads((priced[1] / "model" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"label_deviation": 0}))
    with pytest.raises(InputError, match="label_deviation must be a number above 0"):
        prepared("--model.name", tmp_path)
