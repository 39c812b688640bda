"""As users meet it: installs, the real model, and the benchmark. All slow."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import peft
import pytest
import transformers

from loratrain.launch.bench import speed

from helpers import MEETING, ROOT, SMOL, curve, launch, result, torchrun, words

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def ordinary_exit(monkeypatch):
    """Without tests/quick_exit, so that a crash in Python's last moments shows under each backend."""
    monkeypatch.delenv("PYTHONPATH")


def must(*command, **options):
    done = launch(*command, **options)
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


def test_a_wheel_and_a_git_url_train_with_the_required_dependencies_alone(tiny, llama, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    for git in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m all"):
        must("git", *git.split(), cwd=source)
    must(sys.executable, "-m", "venv", "venv")
    pip, commands = [tmp_path / "venv/bin/python", "-m", "pip"], tmp_path / "venv/bin"
    install = [*pip, "install", "--no-compile"]
    must(*install, next(line for line in (ROOT / "requirements.txt").read_text().split() if line.startswith("torch==")))

    code = {
        f"loratrain/{path.relative_to(source)}"
        for path in source.rglob("*.py")
        if path.relative_to(source).parts[0] not in ("tests", "examples")
    }
    must(*pip, "wheel", "--no-deps", source)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")} == code
    must(*install, wheel)
    assert "transformers" not in must(*pip, "freeze")
    must(commands / "loratrain", "train", "--model.name", llama, "--max-steps", 2, "--output-dir", "shipped")
    assert result("shipped")["status"] == "finished"

    must(*pip, "uninstall", "--yes", "loratrain")
    must(*install, f"git+{source.as_uri()}")
    must(
        commands / "torchrun",
        "--nproc-per-node",
        2,
        *MEETING,
        "-m",
        "loratrain.train",
        *tiny,
        "--backend",
        "deepspeed",
        "--quant.type",
        "nf4",
    )
    assert len(curve("run", "loss")) == 3


def test_local_sh_trains_on_two_ranks_from_another_folder(tiny):
    assert "on 2 x cpu" in must(
        "bash", ROOT / "launch/local.sh", 2, *tiny, env=os.environ | {"LORATRAIN_VENV": sys.prefix}
    )
    assert result("run")["status"] == "finished"


def test_smollm2_learns_the_example_under_fsdp():
    flags = ["--config", ROOT / "examples/orders.yaml", "--backend", "fsdp", "--max-steps", 12, "--output-dir", "run"]
    done = torchrun(2, ROOT / "train.py", *flags, "--samples.max-tokens", 7)  # each token gathers the whole model
    assert done.returncode == 0, done.stdout[-4000:]
    before, after = curve("run", "val_loss")
    assert after < before / 10
    model = peft.AutoPeftModelForCausalLM.from_pretrained(Path("run/adapter").resolve())
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)

    sample, tokenizer = result("run")["samples"][-1], transformers.AutoTokenizer.from_pretrained(SMOL)
    turns = [{"role": "system", "content": "Turn the message into a JSON order."}]
    turns += [{"role": "user", "content": sample["prompt"]}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    answer = model.float().generate(**prompt, max_new_tokens=64, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert json.loads(tokenizer.decode(answer, skip_special_tokens=True))["name"] == "Priya"
    assert sample["answer"] == tokenizer.decode(answer[:7])


def test_the_speed_benchmark_trains_the_same_thing_as_trl(llama, chats):
    command = [sys.executable, "-m", "loratrain", "bench", "speed", "--model", llama, "--data", chats, "--repeats", 1]
    figures = json.loads(subprocess.check_output(words([*command, "--peers", "single", "flat-2-malloc", "--json"])))
    ours, theirs = figures["medians"]["loratrain"], figures["medians"][figures["fastest_peer"]]
    assert len(ours["losses"]) == 4
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-4)
    assert f"{ours['tokens_per_s'] / theirs['tokens_per_s']:.2f}x" in speed.table(figures)


@pytest.mark.soak
def test_the_speed_benchmark_takes_a_row_length_and_our_own_flags(llama, chats, capsys):
    flags = ["--model", llama, "--data", chats, "--workload", "long-text", "--length", 1500, "--steps", 2, "--json"]
    flags += ["--batch-size", 1, "--repeats", 1, "--peers", "selective-lean", "--also", "--flags", "optim.lr=0"]
    speed.main(words(flags), "loratrain bench speed")
    shown = capsys.readouterr()
    assert "trying" not in shown.err
    figures = json.loads(shown.out)
    assert figures["tokens"] == 3000
    ours, theirs = (figures["medians"][name]["losses"] for name in ("loratrain", "selective-lean"))
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5)
    assert ours[1] > theirs[1] + 1e-4  # only they have learnt


def test_the_scaling_benchmark_plots_what_it_measured(llama, chats):
    flags = ["--model", llama, "--data", chats, "--ranks", 1, 2, "--backends", "fsdp"]
    must(sys.executable, "-m", "loratrain", "bench", "scaling", *flags)
    one, two = json.loads(Path("scaling.json").read_text())
    assert two["efficiency"] == pytest.approx(two["tokens_per_s"] / one["tokens_per_s"] / 2)
    assert Path("scaling.png").read_bytes().startswith(b"\x89PNG")


def test_the_memory_benchmark_reports_each_length_and_the_long_run(llama, chats):
    flags = ["--model", llama, "--data", chats, "--lengths", 1000, "--steps", 20]
    shown = must(sys.executable, "-m", "loratrain", "bench", "memory", *flags)
    assert re.search(r"a row of 1,000 tokens +\d\.\d\d +\d\.\d\d", shown)
    assert "at step 20" in shown


def test_the_data_benchmark_prepares_the_same_tokens_as_trl():
    shown = must(sys.executable, "-m", "loratrain", "bench", "data", "--rows", 500, 3000)
    assert "with the same tokens in 100.0%" in shown
    assert re.search(r"\n +3,000 +[\d.]+ +[\d,]+ +0\.\d[1-9]|0\.[1-9]\d", shown)


def test_the_save_benchmark(llama, chats):
    shown = must(sys.executable, "-m", "loratrain", "bench", "save", "--model", llama, "--data", chats)
    assert re.search(r"holds training up for 0\.\d+ s, which is [\d.]+% of it", shown)


def test_the_load_and_generate_benchmarks(llama, chats):
    bench = [sys.executable, "-m", "loratrain", "bench"]
    shown = must(*bench, "load", "--layers", 1, "--vocabulary", 1000, "--backends", "fsdp")
    assert re.search(r"fsdp +0\.\d\d GB \(\d+%\), 0\.\d\d GB", shown)
    sampled = must(*bench, "sampling", "--model", llama, "--data", chats, "--backends", "fsdp", "--repeats", 1)
    assert re.search(r"fsdp +[1-9][\d,.]* +1.00x", sampled)
    assert "8 of 8" in must(*bench, "generate", "--model", llama, "--data", chats, "--tokens", 5)


def test_the_gpu_script_in_rehearsal_from_the_wheels_that_it_gathers():
    script, environment = ["bash", ROOT / "tests/gpu.sh"], os.environ | {"PYTHON": sys.executable}
    must(*script, "--gather-wheels", "wheels", env=environment)
    wheels = list(Path("wheels").glob("*.whl"))
    assert {"bitsandbytes", "python_dotenv", "tyro"} <= {wheel.name.partition("-")[0] for wheel in wheels}
    assert sum(wheel.stat().st_size for wheel in wheels) < 60e6

    # A check that raises, and one that takes its process with it, must not stop those after them.
    planted = {"GPU_SH_RAISES": "fp32", "GPU_SH_CRASHES": "eager attention", "WHEELS": "wheels"}
    done = launch(*script, "--rehearse", "--figures", "figures", env=environment | planted)
    results = json.loads(Path("figures/results.json").read_text())
    failed = [name for name, found in results.items() if found["outcome"] == "failed"]
    assert (done.returncode, failed) == (1, ["fp32", "eager attention"]), done.stdout[-6000:]
    for name in ("kernels nf4 bf16", "generation", "resume", "dpo", "grpo", "sliding windows", "long shared prefix"):
        assert results[name]["outcome"] == "passed"
    for name in ("tiles and offloading", "benchmark tiny long row, offloaded"):
        assert results[name]["outcome"] == "passed"
    assert results["benchmark tiny QLoRA against PEFT"]["figures"]["times_peft"] > 0
    assert "aten::mm" in Path("figures/profile-tiny-QLoRA.txt").read_text()
