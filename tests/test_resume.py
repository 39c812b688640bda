"""Going on from a checkpoint: what is resumed, what is refused, and what is kept."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from loratrain import InputError, RunError, checkpoint
from loratrain.prepare.cache import open_prepared
from loratrain.prepare.dataset import Dataset

from helpers import (
    MISHAP,
    ROOT,
    adapter_weights,
    assert_same_run,
    contents,
    curve,
    prepared,
    result,
    saved_steps,
    train_here,
    uneven_chats,
    write_rows,
)


@pytest.fixture
def flags(tiny):
    """Three steps an epoch, each of several passes."""
    more = "--max-steps 8 --lora.dropout 0.2 --micro-tokens 200 --eval-every 2 --save-every 3 --optim.lr 1e-2"
    return [*tiny, *more.split(), "--plugins", MISHAP]


@pytest.fixture
def unbroken(flags):
    return train_here(*flags, "--output-dir", "unbroken")


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["--precision", "fp16", "--lora.alpha", 2000, "--optim.lr", 1e-3],
        ["--data.stream"],
        ["--quant.type", "nf4"],
        ["--lora.r", 0],
    ],
    ids=["plain", "fp16", "stream", "nf4", "full"],
)
def test_stopped_inside_the_second_epoch_with_dropout_it_goes_on_bit_for_bit(flags, more):
    run = train_here(*flags, *more, "--mishap.step", 5)
    assert (result(run)["status"], result(run)["step"], saved_steps(run)[-1]) == ("preempted", 4, 4)
    assert not (run / "adapter").exists()
    assert_same_run(train_here(*flags, *more), train_here(*flags, *more, "--output-dir", "unbroken"))
    assert result(run)["best"] == result("unbroken")["best"]


def test_a_validation_that_is_cut_off_is_made_up_for(flags):
    flags += ["--split.val", 0.3, "--micro-tokens", 1]
    run = train_here(*flags, "--mishap.step", 4, "--mishap.in-validation")
    assert (saved_steps(run), len(curve(run, "val_loss"))) == ([3, 4], 2)
    assert_same_run(train_here(*flags), train_here(*flags, "--output-dir", "unbroken"))


def test_the_optimizer_is_saved_in_pieces_and_the_base_never(flags, unbroken, monkeypatch):
    monkeypatch.setattr(checkpoint.saving, "PIECE_BYTES", 20_000)
    saved = train_here(*flags, "--mishap.step", 5) / "checkpoints/step-000004"
    pieces = [load_file(path) for path in saved.glob("optimizer-*")]
    assert len(pieces) > 8
    assert max(sum(tensor.nbytes for tensor in piece.values()) for piece in pieces) < 30_000
    assert all(".lora_" in key for path in saved.glob("*.safetensors") for key in load_file(path))
    assert {path.suffix for path in saved.iterdir()} == {".json", ".safetensors"}
    assert_same_run(train_here(*flags), unbroken)


def test_a_finished_run_changes_nothing_until_more_steps_are_asked_for(flags, capsys):
    run = train_here(*flags)
    before = contents(run)
    train_here(*flags, "--backend", "fsdp")
    train_here(*flags, "--max-steps", 5)
    with pytest.raises(InputError, match=r"has ended, with other settings: --optim\.lr was 0\.01, and is now 0\.5"):
        train_here(*flags, "--optim.lr", 0.5)
    assert contents(run) == before
    assert capsys.readouterr().out.count("Nothing to do") == 2
    train_here(*flags, "--max-steps", 12)
    assert "schedule now spans 12 steps, not 8: the rate goes from 4.95e-04 to 2.92e-03" in capsys.readouterr().out
    assert (len(curve(run, "loss")), curve(run, "lr")[8]) == (12, pytest.approx(2.92e-3, rel=1e-2))
    assert (run / "adapter/adapter_model.safetensors").read_bytes() != before[
        run / "adapter/adapter_model.safetensors"
    ][0]
    shutil.rmtree(run / "checkpoints")
    train_here(*flags, "--max-steps", 12)
    assert "Nothing to do" in capsys.readouterr().out


def test_another_model_data_or_adapter_is_refused_by_the_setting_that_differs(flags, models, chats, unbroken):
    flags += ["--data.path", shutil.copy(chats, "mine.jsonl")]
    run = train_here(*flags, "--mishap.step", 5)
    before = contents(run)
    changes = {"--lora.r": 8, "--lora.targets": "q_proj", "--lora.alpha": 1, "--model.name": models("llama3")}
    changes |= {"--quant.type": "nf4", "--data.max-length": 50, "--split.val": 0.2, "--batch-size": 4, "--seed": 1}
    for flag, value in (changes | {"--task": "pretrain"}).items():
        with pytest.raises(InputError, match=f"differs: {flag} was .*, and is now .*{value}.*--fresh"):
            train_here(*flags, flag, value)
    write_rows("mine.jsonl", uneven_chats(39))
    with pytest.raises(InputError, match=r"the content of --data\.path has changed"):
        train_here(*flags)
    assert contents(run) == before
    Path("moved.json").write_text(json.dumps(uneven_chats(40)))  # the same rows are the same data
    assert_same_run(train_here(*flags, "--data.path", "moved.json"), unbroken)


def test_backend_precision_and_pass_size_may_change(flags):
    flags += ["--lora.dropout", 0]
    train_here(*flags, "--mishap.step", 3)
    train_here(*flags, "--mishap.step", 6, "--backend", "fsdp", "--precision", "fp16", "--micro-tokens", 1)
    run, whole = train_here(*flags, "--micro-tokens", 4096), train_here(*flags, "--output-dir", "whole")
    assert curve(run, "loss") == pytest.approx(curve(whole, "loss"), rel=1e-2)


def test_a_resume_on_the_same_layout_keeps_its_memory_plan(flags):
    flags += ["--micro-tokens", "auto"]
    Path("tight.py").write_text(
        "from loratrain.plugins import Plugin\nclass Tight(Plugin):\n"
        "    def on_start(self, run):\n        run.state['memory']['plan'] = [300, 1]\n"
    )
    assert result(train_here(*flags, "--plugins", "tight.py", "--mishap.step", 3))["chosen"]["micro_tokens"] == 1024
    chosen = result(train_here(*flags, "--mishap.step", 5))["chosen"]
    assert (chosen["micro_tokens"], chosen["checkpoint_layers"]) == (300, 1)
    assert result(train_here(*flags, "--precision", "bf16", "--mishap.step", 6))["chosen"]["micro_tokens"] == 1024


def test_a_named_checkpoint_is_used_once_and_nothing_is_overwritten(flags, unbroken, capsys):
    named = ["--resume", unbroken / "checkpoints/step-000003"]
    run = train_here(*flags, *named, "--mishap.step", 6)
    train_here(*flags, *named)
    assert f"Resuming from {run}/checkpoints/step-000005" in capsys.readouterr().out
    assert curve(run, "loss") == curve(unbroken, "loss")[3:]

    train_here(*flags, "--resume", run / "checkpoints/step-000005", "--optim.lr", 0.1)
    assert (saved_steps(run), saved_steps(run / "earlier-1")) == ([5, 6, 8], [6, 8])
    assert (curve(run, "loss")[:3], len(curve(run, "loss"))) == (curve(unbroken, "loss")[3:6], 5)
    torch.testing.assert_close(adapter_weights(run / "earlier-1"), adapter_weights(unbroken), atol=0, rtol=0)

    assert_same_run(train_here(*flags, "--fresh"), unbroken)
    assert saved_steps(run / "earlier-2") == [5, 6, 8]
    with pytest.raises(InputError, match="no checkpoint there"):
        train_here(*flags, "--resume", unbroken / "adapter")


@pytest.mark.parametrize(
    "name", ["adapter_model.safetensors", "optimizer-00000.safetensors", "checkpoint.json", "gone"]
)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(flags, unbroken, capsys, name):
    run = train_here(*flags, "--mishap.step", 6)
    newest = run / "checkpoints/step-000005"
    if name == "gone":
        (newest / "checkpoint.json").unlink()
    else:
        content = (newest / name).read_bytes()
        altered = content.replace(b'"updates": 5', b'"updates": 4') if "json" in name else content[:-9] + b"\1" * 9
        (newest / name).write_bytes(altered)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert_same_run(train_here(*flags), unbroken)
    assert "step-000005 is damaged" in capsys.readouterr().out
    assert (run / "checkpoints/damaged-step-000005").exists()


def test_with_no_sound_checkpoint_or_a_newer_format_the_run_does_not_start_again_by_itself(flags):
    state = train_here(*flags, "--mishap.step", 3) / "checkpoints/step-000002/checkpoint.json"
    for text, message in {'{"format_version": 99}': "from a newer loratrain", "": "no sound one before it"}.items():
        state.write_text(text)
        with pytest.raises(InputError, match=message):
            train_here(*flags)


def test_several_steps_without_a_finite_gradient_end_the_run_and_save_nothing(flags, unbroken):
    with pytest.raises(RunError, match="No finite gradient in 5 steps"):
        train_here(*flags, "--save-every", 1, "--mishap.what", "nan", "--mishap.step", 3)
    assert (result("run")["status"], saved_steps("run"), curve("run", "grad_norm")[2:]) == (
        "failed",
        [1, 2],
        [None] * 5,
    )
    assert_same_run(train_here(*flags), unbroken)


def test_fresh_given_again_goes_on_and_fewer_steps_than_were_made_are_refused(flags, unbroken):
    flags += ["--fresh", "--mishap.step", 5, "--mishap.once", "stopped"]
    assert result(train_here(*flags))["step"] == 4
    with pytest.raises(InputError, match="a step past the 3 that --max-steps"):
        train_here(*flags, "--no-fresh", "--max-steps", 3)
    assert_same_run(train_here(*flags), unbroken)
    assert not list(Path("run").glob("earlier-*"))
    with pytest.raises(InputError, match="lies where this run writes"):
        train_here(*flags, "--model.adapter", "run")


def test_a_stream_that_stalls_can_still_save_and_stop_and_a_bad_row_saves_too(flags):
    Path("stall.py").write_text(
        "import os, signal, time\ndef keep(row):\n    if 'late' in row and not os.path.exists('stalled'):\n"
        "        open('stalled', 'w').close()\n"
        "        while 'grad_norm' not in open('run/metrics.jsonl').read():\n            time.sleep(0.1)\n"
        "        os.kill(os.getpid(), signal.SIGTERM)\n"
        "        while not os.path.exists('run/checkpoints'):\n            time.sleep(0.1)\n    return True\n"
    )
    files = write_rows("a.jsonl", uneven_chats(16)), write_rows("b.jsonl", [{"late": "and bad"}])
    flags += [
        "--data.path",
        *files,
        "--data.stream",
        "--data.no-shuffle",
        "--data.filter",
        "stall.py",
        "--split.val",
        0,
    ]
    assert (result(train_here(*flags))["status"], saved_steps("run")) == ("preempted", [1])
    with pytest.raises(InputError, match=r"b\.jsonl, line 1"):
        train_here(*flags, "--fresh")
    assert (result("run")["status"], saved_steps("run")) == ("failed", [1])
    assert result(train_here(*flags, "--data.skip-bad-rows"))["status"] == "finished"


def test_saving_by_minutes(flags):
    assert saved_steps(train_here(*flags, "--save-every", 0, "--clock.save-minutes", 1e-9)) == list(range(1, 9))
    assert saved_steps(train_here(*flags, "--save-every", 0, "--output-dir", "rarely")) == [8]


@pytest.fixture
def scripted(flags):
    """A validation metric that is best at step 3, and second best at step 1."""
    Path("scripted.py").write_text(
        "from loratrain.plugins.tasks import sft\nclass Scripted(sft.Sft):\n"
        "    def summarise(self, means):\n"
        "        import sys\n        step = sys._getframe(1).f_locals['run'].step\n"
        "        return means | {'accuracy': [0.1, 0.7, 0.3, 0.9, 0.6, 0.5, self.sixth, 0.2, 0.2, 0.2][step]}\n"
        "    sixth: float = 0.65\n"
    )
    return [*flags, "--task", "scripted.py", "--eval-every", 1]


def test_the_best_checkpoints_are_kept_and_the_best_is_tested_and_exported_across_a_resume(scripted, chats):
    best = ["--plugins", "keep_best", "export_best", "--keep-best.metric", "loss", "--keep-best.mode", "max"]
    best += [
        "--export-best.metric",
        "val_accuracy",
        "--save-every",
        1,
        "--data.test-path",
        write_rows("held.jsonl", uneven_chats(44)[40:]),
    ]
    best += ["--data.val-path", "held.jsonl"]
    train_here(*scripted, *best, "--mishap.step", 6)
    run = train_here(*scripted, *best)
    losses = curve(run, "loss")
    assert saved_steps(run) == sorted({1 + losses.index(max(losses)), 3, 7, 8})
    third = load_file(run / "checkpoints/step-000003/adapter_model.safetensors")
    torch.testing.assert_close(adapter_weights(run), third, atol=0, rtol=0)
    assert (result(run)["exported_step"], result(run)["test"]["test_loss"]) == (3, curve(run, "val_loss")[3])


def test_a_good_validation_between_saves_is_saved(scripted):
    best = ["--plugins", "keep_best", "--keep-best.metric", "val_accuracy", "--keep-best.k", 3, "--save-every", 0]
    assert saved_steps(train_here(*scripted, *best)) == [1, 3, 6, 8]
    with pytest.raises(InputError, match=r"No metric val_acuracy\. Did you mean val_accuracy"):
        train_here(*scripted, *best, "--keep-best.metric", "val_acuracy", "--fresh")


@pytest.mark.parametrize(("gain", "outcome"), [(0.01, ("early_stopped", 7)), (0, ("finished", 8))])
def test_early_stopping_counts_its_patience_across_a_resume(scripted, gain, outcome):
    flags = [*scripted, "--scripted.sixth", 0.905, "--plugins", "early_stop", "--early-stop.metric", "val_accuracy"]
    flags += ["--early-stop.patience", 4, "--early-stop.min-gain", gain]
    train_here(*flags, "--mishap.step", 6)
    for _ in range(2):
        run = train_here(*flags)
        assert (result(run)["status"], result(run)["step"]) == outcome
    assert result(train_here(*flags, "--max-steps", 9))["step"] == 9


@pytest.mark.slow
def test_early_stopping_forgets_its_best_when_the_other_way_becomes_better(scripted):
    flags = [*scripted, "--plugins", "early_stop", "--early-stop.metric", "val_accuracy", "--early-stop.patience", 2]
    train_here(*flags, "--mishap.step", 4, "--max-steps", 5)
    assert result(train_here(*flags, "--max-steps", 6, "--early-stop.mode", "min"))["status"] == "finished"


def test_what_format_1_stored_still_opens_and_goes_on():
    """tests/format-1 is never regenerated: it stands for what users have on their disks."""
    stored = Path(shutil.copytree(ROOT / "tests/format-1", "stored"))
    flags = ["--config", stored / "run/config.yaml"]
    old, new = open_prepared(stored / "shards"), prepared(*flags).train.source
    assert [(row.tokens.tolist(), row.trained.tolist()) for row in old.shards] == [
        (row.tokens.tolist(), row.trained.tolist()) for row in new.shards
    ]
    run = train_here(*flags)
    assert curve(run, "loss")[:2] == curve(ROOT / "tests/format-1/run", "loss")
    assert curve(run, "loss") == pytest.approx(json.loads((stored / "losses.json").read_text()), rel=1e-5)
    assert not list(run.glob("earlier-*"))
    assert saved_steps(run) == [2, 6]


def test_a_format_1_run_whose_rows_now_read_otherwise_goes_on_when_asked(monkeypatch, capsys):
    stored = Path(shutil.copytree(ROOT / "tests/format-1", "stored"))
    flags = ["--config", stored / "run/config.yaml"]
    monkeypatch.setattr(Dataset, "fingerprint", lambda self: "f" * 32)
    with pytest.raises(InputError, match=r"corrects how some of its rows are read.*add --resume stored/run"):
        train_here(*flags)
    with pytest.raises(InputError, match="order differs"):
        train_here(*flags, "--resume", stored / "run", "--batch-size", 1)
    assert saved_steps(train_here(*flags, "--resume", stored / "run")) == [2, 6]
    assert "notice: the run goes on with other tokens" in capsys.readouterr().out
