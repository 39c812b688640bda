import json
import math
import os
import statistics
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from loratrain import InputError
from loratrain.launch.sweep.space import Parameter, Space

import helpers
from helpers import ROOT, command, curve, result
from services import last_step, started, wait_until

GRID = """
method: grid
metric: {name: val/loss}
parameters:
  optim.lr: {values: [1e-2, -1, 1e-4]}
  lora: {parameters: {targets: {value: [q_proj, v_proj]}}}
  max-steps: {value: 12}
command: ["${env}", "${interpreter}", "${program}", plugins=wandb, --batch-size, 2, "${args}"]
"""


def space(text):
    Path("sweep.yaml").write_text(text)
    return Space.read(Path("sweep.yaml"))


@pytest.mark.slow
def test_a_grid_runs_in_parallel_outlives_a_failed_trial_and_resumes(tiny, tmp_path, capsys):
    Path("sweep.yaml").write_text(GRID)
    Path("slow").touch()
    flags = ["sweep.yaml", *tiny, "--parallel", 2, "--plugins", ROOT / "tests" / "pace.py", "--pace.hold-at", 2]
    flags += ["--data.cache-dir", "cache", "--plugins", "folder_store", "--folder-store.path", "."]
    with started(sys.executable, "-m", "loratrain", "sweep", *flags, log="first.log") as sweep:
        wait_until(lambda: min(last_step("run/trial-000"), last_step("run/trial-002")) >= 1)
        with pytest.raises(InputError, match="another sweep is using it"):
            command(capsys, "sweep", *flags)
        sweep.terminate()
        assert sweep.wait(60) == 75
    assert [result(f"run/trial-00{number}")["status"] for number in (0, 2)] == ["preempted"] * 2
    Path("slow").unlink()
    shown = command(capsys, "sweep", *flags)
    assert "2 of 3 trial(s) to run" in shown
    assert "Resuming from" in Path("run/trial-000.log").read_text()
    assert len(list(Path("cache").rglob("summary.json"))) == 1

    assert Path("run-trial-000/v1").is_dir()  # and not trial-000, which every sweep has
    losses = {number: curve(f"run/trial-00{number}", "val_loss")[-1] for number in (0, 2)}
    *scored, failed = json.loads(Path("run/ranking.json").read_text())["trials"]
    assert [(trial["trial"], trial["score"]) for trial in scored] == sorted(losses.items(), key=lambda pair: pair[1])
    assert "--optim.lr must be at least 0" in failed["error"]
    assert Path("run/ranking.txt").read_text() in shown
    assert len(ElementTree.parse("run/sweep.svg").findall(".//{*}circle")) == 2
    best = helpers.train_here("--config", "run/best.yaml")
    assert best.parent.name == "runs"
    assert curve(best, "val_loss")[-1] == pytest.approx(min(losses.values()), rel=1e-5)
    assert yaml.safe_load((best / "config.yaml").read_text())["batch_size"] == 2

    assert "0 of 3 trial(s) to run" in command(capsys, "sweep", *flags)
    with pytest.raises(InputError, match=r"holds a sweep with another lora\.r"):
        command(capsys, "sweep", *flags, "lora.r=2")
    Path("sweep.yaml").write_text(GRID.replace("val/loss", "val_los"))
    with pytest.raises(InputError, match=r"No metric val_los\. Did you mean val_loss"):
        command(capsys, "sweep", *flags)


def test_trials_get_cards_of_their_own(monkeypatch):
    from loratrain.launch import jobs

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [share["CUDA_VISIBLE_DEVICES"] for share in jobs.shares(2, 2, "auto")] == ["4,5", "6,7"]
    with pytest.raises(InputError, match="3 jobs need 6 GPUs, and there are 4"):
        jobs.shares(3, 2, "auto")


def test_the_example_lists_its_whole_grid(capsys):
    lines = command(capsys, "sweep", ROOT / "examples" / "sweep.yaml", "--list").splitlines()
    assert [line.split()[:2] for line in lines] == [
        [f"optim.lr={lr}", f"lora.r={r}"] for lr in ("3.0e-4", "1.0e-3") for r in (4, 16)
    ]


@pytest.mark.parametrize(
    ("spec", "quartiles"),
    [
        ({"min": "1", "max": "8"}, [3, 5, 7]),
        ({"min": "0.0", "max": "8"}, [2, 4, 6]),
        ({"distribution": "log_uniform_values", "min": "1e-5", "max": "1e-1"}, [1e-4, 1e-3, 1e-2]),
        ({"distribution": "log_uniform", "min": "0", "max": "4"}, [math.e, math.e**2, math.e**3]),
        ({"distribution": "q_log_uniform_values", "min": "8", "max": "200", "q": "8"}, [16, 40, 88]),
        ({"distribution": "q_uniform", "min": "0", "max": "0.4", "q": "0.1"}, [0.1, 0.2, 0.3]),
        ({"distribution": "normal", "mu": "1", "sigma": "2"}, [1 - 1.34898, 1, 1 + 1.34898]),
        ({"values": [1, 2, 3], "probabilities": ["0.6", "0.1", "0.3"]}, [1, 1, 3]),
    ],
)
def test_distributions(spec, quartiles):
    assert [Parameter(spec).at(share) for share in (0.25, 0.5, 0.75)] == pytest.approx(quartiles, rel=1e-5)


def test_bayesian_search_comes_nearer_than_random_search():
    text = "method: %s\nparameters: {x: {min: 0.0, max: 1.0}, y: {values: [a, b, c]}}"

    def late_badness(search, seed):
        seen = []
        for number in range(30):
            settings = search.settings(point := search.point(number, seed, seen))
            seen.append((point, None if number == 3 else abs(settings["x"] - 0.3) + (settings["y"] != "b")))
        return statistics.median(badness for _, badness in seen[20:])

    bayes, chance = (sum(late_badness(space(text % name), seed) for seed in range(3)) for name in ("bayes", "random"))
    assert bayes < chance / 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora: {r: 8}", "is no sweep file"),
        ("method: best\nparameters: {seed: {value: 1}}", "method must be grid, random or bayes"),
        ("method: grid\nmetrik: 1\nparameters: {seed: {value: 1}}", "Did you mean metric"),
        ("method: grid\nparameters: {seed: [1, 2]}", "seed must be like"),
        ("method: grid\nparameters: {optim.lr: {min: 0.1, max: 0.2}}", "a grid needs listed values"),
        ("method: random\nparameters: {optim.lr: {distribution: log_uniform_values, min: 0, max: 1}}", "its numbers"),
        ("method: grid\nparameters: {optim.rl: {values: [1, 2]}}", "Unknown setting optim.rl. Did you mean optim.lr"),
        ("method: grid\nparameters: {seed: {min: 0, max: 99999999}}", "the limit is 10,000"),
        ("method: grid\nmetric: {name: test_loss}\nparameters: {seed: {values: [1, 2]}}", "Raise --split.test"),
        ("method: grid\nparameters: {context_parallel: {value: 2}}", "Add --ranks 2"),
    ],
)
def test_a_wrong_file_is_refused_before_any_trial(tiny, capsys, text, message):
    Path("sweep.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        command(capsys, "sweep", "sweep.yaml", *tiny)
    assert not Path("run").exists()


@pytest.mark.services
def test_the_example_runs_under_wandbs_own_agent(llama, chats, monkeypatch):
    """The agent's real code starts the trial. What its server would have sent is given here."""
    from wandb.wandb_agent import Agent

    from services import wandb_records

    file = yaml.safe_load((ROOT / "examples" / "sweep.yaml").read_text())
    chosen = {key: spec.get("value") or spec["values"][0] for key, spec in file["parameters"].items()}
    chosen |= {"model.name": str(llama), "data.path": str(chats), "lora.rslora": True, "data.max_samples": None}
    with helpers.same_environment():
        os.environ.update(WANDB_SWEEP_ID="s1", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        agent = Agent(None, None, "s1")
        agent._sweep_command = file["command"]
        arguments = {key: {"value": value} for key, value in chosen.items()}
        agent._command_run({"run_id": "trial1", "program": str(ROOT / file["program"]), "args": arguments})
        assert agent._run_processes["trial1"].wait() == 0
    (log,) = Path("wandb").glob("offline-run-*-trial1/*.wandb")
    items = [item for record in wandb_records(log) for item in record.history.item]
    logged = [float(item.value_json) for item in items if list(item.nested_key) == [file["metric"]["name"]]]
    assert logged[-1] == result("runs/wandb/trial1")["last"]["val_loss"]
    assert max(curve("runs/wandb/trial1", "lr")) == 3e-4
