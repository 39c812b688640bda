"""Each tracker's real client writes, offline or to a file, and the tests read that back."""

import html
import json
import os
import shutil
import socket
import sys
import zipfile
from pathlib import Path

import pytest

from loratrain import InputError
from loratrain.plugins import _relay, _services
from loratrain.plugins.signals import STOP_SIGNALS

from helpers import MISHAP, ROOT, curve, launch, result, torchrun, train_here
from services import everything_in, free_ports, wait_until, wandb_records

TRACKERS = ["wandb", "tensorboard", "mlflow", "comet"]
SECRETS = {"WANDB_API_KEY": "planted" + "0" * 33, "COMET_API_KEY": "planted-comet-key", "HF_TOKEN": "hf_planted_token"}
SECRETS |= {
    "MLFLOW_TRACKING_PASSWORD": "planted-mlflow",
    "AWS_SECRET_ACCESS_KEY": "planted-aws",
    "MINE": "planted-mine",
}
DIARY = """
import json, os, time
from dataclasses import dataclass
from loratrain.plugins._tracker import Tracker

@dataclass
class Diary(Tracker):
    trouble: str = ""

    def write(self, *entry):
        with open("diary.jsonl", "a") as file:
            print(json.dumps(entry), file=file)

    def open(self, start):
        self.failed = False
        self.write("open", start.id, os.getpid())
        self.write("name", start.name)

    def log(self, step, metrics):
        if self.trouble == "crash":
            os._exit(1)
        if self.trouble == "hang":
            time.sleep(600)
        if self.trouble == "outage" and not self.failed:
            self.failed = True
            raise ConnectionError("no route with " + os.environ["DIARY_TOKEN"])
        self.write("log", step, metrics)

    def close(self, status):
        self.write("close", status)
"""
# These two, like DIARY, import from where the first release had things.
SHED = """
import shutil
from pathlib import Path
from loratrain.plugins._shelf import MARKER
from loratrain.plugins._store import Store

class Shed(Store):
    def connect(self, run_name):
        self.root = Path("shed", run_name)
        self.root.mkdir(parents=True, exist_ok=True)
        return str(self.root)

    def names(self):
        return [path.name for path in self.root.iterdir()]

    def put(self, name, folder, files):
        (self.root / name).mkdir(exist_ok=True)
        for file in files:
            shutil.copy(folder / file, self.root / name / file)

    def get(self, name, file, target):
        shutil.copy(self.root / name / file, target)

    def delete(self, name, file=None):
        shutil.rmtree(self.root / name, ignore_errors=True)

    def published(self, name, folder):
        assert (self.root / name / MARKER).exists()
"""
BELL = """
from pathlib import Path
from loratrain.plugins._notifier import Later, Notifier, post, webhook_url
from loratrain.plugins._services import secret

class Bell(Notifier):
    def deliver(self, message):
        if not Path("rung").exists():
            Path("rung").touch()
            raise Later("nobody is in")
        Path("rung").write_text(message.event)
"""


@pytest.fixture
def diary(tiny):
    """A user's own tracker."""
    Path("diary.py").write_text(DIARY)
    return [*tiny, "--micro-tokens", 200, "--plugins", "./diary.py"]


def entries(kind):
    lines = Path("diary.jsonl").read_text().splitlines() if Path("diary.jsonl").exists() else []
    return [entry[1:] for entry in map(json.loads, lines) if entry[0] == kind]


def test_a_resume_keeps_the_id_and_a_new_start_does_not(diary):
    run = train_here(*diary, "--plugins", MISHAP, "--mishap.step", 2, "--log-every", 2)
    train_here(*diary, "--log-every", 2, "--resume", run, "--diary.name", "Second try")
    assert entries("name") == [["run"], ["Second try"]]
    train_here(*diary, "--log-every", 2)  # nothing to do
    assert [step for step, metrics in entries("log") if "train/loss" in metrics] == [2, 3]
    train_here(*diary, "--resume", run / "checkpoints/step-000001", "--output-dir", "branch")
    train_here(*diary, "--fresh")
    first, resumed, branch, fresh = (id for id, _ in entries("open"))
    assert first == resumed
    assert len({first, branch, fresh}) == 3
    assert entries("close")[:2] == [["preempted"], ["finished"]]


@pytest.mark.parametrize(
    ("trouble", "said"), [("outage", "no route with ${DIARY_TOKEN}"), ("hang", "not done 3 seconds"), ("crash", "lost")]
)
def test_a_tracker_in_trouble_costs_one_warning(diary, capsys, monkeypatch, trouble, said):
    monkeypatch.setenv("DIARY_TOKEN", "planted-token")
    run = train_here(*diary, "--diary.trouble", trouble, "--diary.wait-seconds", 3 if trouble == "hang" else 60)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert said in warning
    assert result(run)["status"] == "finished"
    assert len(entries("log")) == (6 if trouble == "outage" else 0)
    assert not any(Path(f"/proc/{process}").exists() for _, process in entries("open"))


def test_a_killed_run_is_closed_as_killed(diary):
    launch(
        sys.executable, ROOT / "train.py", *diary, "--plugins", MISHAP, "--mishap.what", "SIGKILL", "--mishap.step", 3
    )
    wait_until(lambda: entries("close"))
    assert entries("close") == [["killed"]]
    assert [step for step, _ in entries("log")] == [0, 1, 2]


def test_each_rank_has_its_own_loss_and_time(diary):
    done = torchrun(2, ROOT / "train.py", *diary, "--diary.per-rank", "--batch-size", 2, "--backend", "fsdp")
    assert done.returncode == 0, done.stdout[-4000:]
    steps = [metrics for _, metrics in entries("log") if "train/loss" in metrics]
    assert len(steps) == 3
    for metrics in steps:
        low, high = sorted([metrics["rank_loss/0"], metrics["rank_loss/1"]])
        assert low < metrics["train/loss"] < high
        assert 0 < metrics["rank_seconds/0"] < metrics["train/tokens"] / metrics["train/tokens_per_s"]
        assert 0 < metrics["rank_seconds/1"] != metrics["rank_seconds/0"]


def test_a_tracker_outlives_a_signal_to_every_process_of_the_job(diary):
    signalled = "        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):\n"
    signalled += "            os.kill(os.getpid(), number)\n"
    code = DIARY.replace("        self.failed = False\n", signalled)
    Path("diary.py").write_text("import signal" + code)
    train_here(*diary)
    assert entries("close") == [["finished"]]
    assert _relay.STOP_SIGNALS == STOP_SIGNALS, "the relay can't import the list"


def test_a_tracker_a_store_and_a_notifier_written_for_the_first_release_still_work(diary):
    Path("shed.py").write_text(SHED)
    Path("bell.py").write_text(BELL)
    train_here(*diary, "--plugins", "./shed.py", "./bell.py")
    assert entries("close") == [["finished"]]
    assert Path("shed/run/v1/adapter_model.safetensors").exists()
    assert Path("rung").read_text() == "success"


def test_a_missing_client_is_named_before_training(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "comet_ml", None)
    with pytest.raises(InputError, match=r'needs comet_ml.*pip install -e "\.\[comet\]"'):
        train_here(*tiny, "--plugins", "comet")


def test_secrets_are_taken_out_of_messages(monkeypatch):
    monkeypatch.setenv("SLACK_WEBHOOK_URL", "https://hooks.example/services/planted")
    monkeypatch.setenv("TOKENIZERS_NOTE", "ordinary")
    text = "/services/planted postgresql://me:planted@db/x https://s3.example/a?X-Amz-Signature=planted&v=1 ordinary"
    assert "planted" not in (shown := _services.redacted(text))
    assert shown.endswith("&v=1 ordinary")


# --- The real clients ------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def tracked(tmp_path_factory, llama, chats):
    """One run with all four, which loses its third step and is resumed. With secrets about."""
    folder = tmp_path_factory.mktemp("tracked")
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in SECRETS.items()))
    flags = ["--model.name", llama, "--data.path", chats, "--output-dir", "run", "--max-steps", 5, "--save-every", 0]
    flags += ["--plugins", *TRACKERS, "samples", MISHAP, "--comet.offline", "--samples.prompts", "a <b>cat"]
    flags += ["--split.test", 0.1, "--notes", "${MINE}", "variables.url=https://me:planted@example.org/?token=planted"]
    flags += ["--samples.max-tokens", 2, *(f"{name}.wait_seconds=300" for name in TRACKERS)]
    command, environment = [sys.executable, ROOT / "train.py", *flags], os.environ | {"HOME": str(folder)}
    first = launch(*command, "--max-steps", 3, "--save-every", 2, cwd=folder, env=environment)
    for lost in ("checkpoints/step-000003", "adapter"):
        shutil.rmtree(folder / "run" / lost)
    second = launch(*command, cwd=folder, env=environment)
    assert (first.returncode, second.returncode) == (0, 0), first.stdout + second.stdout
    assert "warning" not in first.stdout + second.stdout
    (folder / ".env").unlink()
    (folder / "output").write_text(first.stdout + second.stdout)
    return folder


def read_wandb(folder):
    ids, settings, points = set(), {}, []
    for log in sorted(folder.glob("run/wandb/offline-run-*/*.wandb")):
        for record in wandb_records(log):
            ids |= {record.run.run_id} - {""}
            settings |= {item.key: json.loads(item.value_json) for item in record.config.update if item.key}
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            points += [(name, row["step"], value) for name, value in row.items()]
    return ids, settings, points, "".join(path.read_text() for path in folder.glob("run/wandb/off*/**/*.table.json"))


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "run/tensorboard"), {"tensors": 0, "scalars": 0}).Reload()
    points = [(tag, one.step, one.value) for tag in events.Tags()["scalars"] for one in events.Scalars(tag)]
    assert [step for name, step, _ in points if name == "train/loss"] == [1, 2, 3, 4, 5], "the lost step is purged"
    settings, samples = (
        [html.unescape(one.tensor_proto.string_val[0].decode()[5:-6]) for one in events.Tensors(tag)]
        for tag in ("settings", "samples")
    )
    return set(folder.glob("run/tensorboard")), json.loads(settings[-1]), points, "".join(samples)


def read_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("loratrain").experiment_id])
    run = runs[0]
    assert (run.info.status, run.data.params["max_steps"], run.data.tags["now.max_steps"]) == ("FINISHED", "3", "5")
    history = (one for name in run.data.metrics for one in client.get_metric_history(run.info.run_id, name))
    points = [(one.key, one.step, one.value) for one in sorted(history, key=lambda one: one.timestamp)]
    return runs, run.data.params, points, "".join(path.read_text() for path in folder.glob("mlruns/**/samples/*"))


def read_comet(folder):
    ids, settings, points, samples = set(), {}, [], ""
    for path in sorted(folder.glob("run/comet/*.zip"), key=os.path.getmtime):
        with zipfile.ZipFile(path) as archive:
            ids.add(json.loads(archive.read("experiment.json"))["offline_id"])
            for message in map(json.loads, archive.read("messages.json").splitlines()):
                if one := message["payload"].get("metric"):
                    points.append((one["metricName"], one["step"], one["metricValue"]))
                if one := message["payload"].get("param"):
                    settings[one["paramName"]] = one.get("paramValue")
                samples += str(message) * (message["type"] == "file_upload")
    return ids, settings, points, samples


@pytest.mark.services
@pytest.mark.parametrize("read", [read_wandb, read_tensorboard, read_mlflow, read_comet])
def test_a_resumed_run_is_one_run_with_its_settings_curves_and_samples(tracked, read):
    (ids, settings, points, samples), run = read(tracked), tracked / "run"

    def logged(name):
        return [value for _, value in sorted({step: value for key, step, value in points if key == name}.items())]

    assert len(ids) == 1
    assert (str(settings["lora.r"]), settings["notes"]) == ("16", "${MINE}")
    for name in ("loss", "lr", "grad_norm", "tokens_per_s"):
        assert logged(f"train/{name}") == pytest.approx(curve(run, name), rel=1e-6)
    assert logged("val/loss")[-1] == pytest.approx(result(run)["last"]["val_loss"], rel=1e-6)
    assert logged("final/test_loss")[-1] == pytest.approx(result(run)["test"]["test_loss"], rel=1e-6)
    assert 0.1 < logged("train/memory_gb")[-1] < 10
    assert "a <b>cat" in samples


@pytest.mark.services
def test_no_secret_is_in_any_file_or_log(tracked):
    found = dict(everything_in(tracked))
    assert {"config.yaml", "result.json", "report.html", "output", "mlflow.db", "messages.json"} < {
        x.name for x in found
    }
    assert [path for path, content in found.items() if b"planted" in content] == []


@pytest.mark.services
def test_servers_that_refuse_or_never_answer_cost_one_warning_each(tiny, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:planted-password@127.0.0.1:{free_ports(1)[0]}")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", SECRETS["WANDB_API_KEY"])
        monkeypatch.setenv("HOME", str(Path.cwd()))
        run = train_here(*tiny, "--plugins", "mlflow", "wandb", "--wandb.wait-seconds", 3)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert [line.split()[2] for line in warnings] == ["mlflow", "wandb"]
    assert "planted" not in str(warnings)
    assert result(run)["status"] == "finished"
