"""The loop, the run folder, and what a user sees when something is wrong."""

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from loratrain import train
from loratrain.config import Optim

from helpers import ROOT, adapter_weights, curve, launch, result, same_environment, torchrun, train_here, words


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_schedules(schedule, after_warmup):
    rates = [Optim(lr=1, schedule=schedule, warmup=0.3).rate(step, 6) for step in range(6)]
    assert rates == pytest.approx([0.5, 1, *after_warmup], abs=1e-6)


def test_the_run_folder_and_its_config_repeat_the_run_bit_for_bit(tiny):
    flags = ["--lora.dropout", 0.2, "--deterministic", "--save-every", 2, "--notes", "naïve: #1", "variables.a=007"]
    try:
        run = train_here(*tiny, *flags)
        again = train_here("--config", run / "config.yaml", "--output-dir", "again")
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(adapter_weights(again), adapter_weights(run), atol=0, rtol=0)
    assert curve(run, "step") == [0, 1, 2, 3, 3]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000002", "step-000003"]
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert (saved["notes"], saved["variables"], saved["precision"]) == ("naïve: #1", {"a": "007"}, "auto")
    assert (result(run)["status"], result(run)["step"], result(run)["chosen"]["precision"]) == ("finished", 3, "fp32")
    for other in (["--seed", 1], ["--lora.dropout", 0]):
        assert curve(train_here(*tiny, *flags[:2], *other, "--output-dir", "other", "--fresh"), "loss") != curve(
            run, "loss"
        )


def test_epochs_and_steps(llama, chats):
    flags = ["--model.name", llama, "--data.path", chats, "--split.val", 0, "--fresh"]
    tokens = curve(train_here(*flags, "--epochs", 2), "tokens")
    assert len(tokens) == 6
    assert sum(tokens[:3]) == sum(tokens[3:])
    assert curve(train_here(*flags, "--epochs", 0.5), "tokens") == tokens[:2]
    assert curve(train_here(*flags, "--max-steps", 7), "tokens")[:6] == tokens


def test_fp16_lowers_its_loss_scale_until_the_gradient_is_finite(tiny):
    flags = [*tiny, "--max-steps", 12, "--lora.alpha", 2000, "--optim.lr", 0]
    half, full = train_here(*flags, "--precision", "fp16"), train_here(*flags, "--output-dir", "full")
    norms, scales = curve(half, "grad_norm"), curve(half, "loss_scale")
    assert (norms[0], scales[1]) == (None, scales[0] / 2)
    assert norms[-1] == pytest.approx(curve(full, "grad_norm")[-1], rel=1e-2)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--data.path absent.jsonl", "absent.jsonl"),
        ("--model.name ./absent/model", "./absent/model"),
        ("--model.name mamba", "'mamba'"),
        ("--lora.targets q_proj qproj", "qproj"),
        ("--learning-rate 1", "--learning-rate"),
        ("--config bad.yaml", "lora.rank"),
        ("--backend fsdp --fsdp.strategy hybrid --fsdp.shard-size 2", "--fsdp.shard-size"),
        ("--model.name None --data.max-length 5000", "--data.max-length"),
        ("--speed.attention flash", "flash"),
        ("--device cuda", "CUDA"),
        ("--output-dir bad.yaml", "bad.yaml"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tiny, capsys, flags, named):
    Path("bad.yaml").write_text("lora: {rank: 4}")
    Path("mamba").mkdir()
    Path("mamba/config.json").write_text('{"model_type": "mamba"}')
    with same_environment(), pytest.raises(SystemExit) as stop:
        train.main(words([*tiny, *flags.split()]))
    (message,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    assert message.startswith("error: ")
    assert named in message


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--lora.rank 4", "--lora.rank"),
        ("--data.path absent.jsonl", "absent.jsonl"),
        ("--plugins lonely.py --backend fsdp", "only on the second rank"),
        ("--data.max-samples 2${RANK}", "different tokens"),
    ],
)
def test_under_torchrun_the_message_comes_once_and_no_rank_hangs(tiny, flags, named):
    Path("lonely.py").write_text(
        "from loratrain import InputError, plugins\nclass Lonely(plugins.Plugin):\n"
        "    def on_optimizer(self, run, optimizer):\n"
        "        if run.rank == 1:\n            raise InputError('only on the second rank')\n"
    )
    done = torchrun(2, ROOT / "train.py", *tiny, *flags.split())
    assert done.returncode == 1
    assert [named in line for line in done.stdout.splitlines() if line.startswith("error: ")] == [True], done.stdout
    assert "exitcode: 2" in done.stdout
    assert 'train.py", line' not in done.stdout


def test_an_unknown_hub_model_is_named(tiny):
    done = launch(
        sys.executable,
        ROOT / "train.py",
        *tiny,
        "--model.name",
        "nobody/nothing",
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    assert done.returncode == 2
    assert done.stdout.startswith("error: --model.name nobody/nothing")
    assert len(done.stdout.splitlines()) == 1


def test_a_fork_of_any_name_runs_its_own_code_with_a_bar_and_no_reference_library(tiny, tmp_path):
    left_out = shutil.ignore_patterns(".*", "runs", "tests", "build", "__pycache__")  # other tests write into the last
    fork = shutil.copytree(ROOT, tmp_path / "my-fork", ignore=left_out)
    (fork / "plugins" / "imports.py").write_text(
        "import sys\nfrom loratrain.plugins import Plugin\nclass Imports(Plugin):\n"
        "    def on_end(self, run, status):\n"
        "        heavy = {'transformers', 'peft', 'trl', 'datasets', 'accelerate', 'deepspeed', 'bitsandbytes'}\n"
        "        print('imported', heavy & set(sys.modules))\n"
    )
    screen, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=terminal, check=True)
    command = words([sys.executable, fork / "train.py", *tiny, "--plugins", "imports"])
    with subprocess.Popen(command, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = subprocess.run(["cat"], stdin=screen, capture_output=True).stdout.decode()
    os.close(screen)
    assert process.returncode == 0, shown
    assert "imported set()" in shown
    assert "step 3/3 ███" in shown
