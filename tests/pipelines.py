"""A user's repository with a manifest, and its pipeline as a process."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from helpers import ROOT, launch
from services import started, wait_until

RUN = Path("runs/orders-v1.0")
PIPELINE = [sys.executable, "-m", "loratrain", "pipeline", "manifest.yaml"]


def git(*words):
    return subprocess.run(["git", *words], capture_output=True, text=True, check=True).stdout.strip()


def make_project(llama, chats):
    """In the working folder. Training is slow for as long as the folder `slow` is there."""
    git("init", "--initial-branch", "main")
    git("config", "user.name", "A test")
    git("config", "user.email", "test@example.org")
    shutil.copy(chats, "my chats.jsonl")
    shutil.copy(ROOT / "tests" / "pace.py", "pace.py")
    settings = {"model": {"name": str(llama)}, "data": {"path": "my chats.jsonl"}, "split": {"val": 0.1, "test": 0.1}}
    settings |= {"max_steps": 12, "batch_size": 4, "device": "cpu", "save_every": 2, "optim": {"lr": 0.003}}
    settings["precision"] = "fp32"  # a login over ssh lacks the variable that hides the CPU's bf16
    Path("train.yaml").write_text(yaml.safe_dump(settings))
    settings |= {"version": "1.0", "tag": {"prefix": "orders"}, "notifications": {"to": ["webhook"]}}
    settings |= {"plugins": ["./pace.py"], "pace": {"file": str(Path("slow").absolute()), "seconds": 1.5}}
    Path("manifest.yaml").write_text(yaml.safe_dump(settings))
    git("add", ".")
    git("commit", "-m", "Start")


def amend(**sections):
    settings = yaml.safe_load(Path("manifest.yaml").read_text()) | sections
    Path("manifest.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))


def run(*flags, status=0):
    done = launch(*PIPELINE, *flags)
    assert (done.returncode, "Traceback" in done.stdout) == (status, False), done.stdout[-5000:]
    return done.stdout


def running(*flags):
    Path("slow").mkdir(exist_ok=True)
    return started(*PIPELINE, *flags, log="pipeline.log")


def state():
    path = RUN / "pipeline" / "state.json"
    return json.loads(path.read_text()) if path.exists() else {"progress": {}, "attempts": [], "phase": ""}


def wait_for_step(controller, step):
    def is_there():
        assert controller.poll() is None, Path("pipeline.log").read_text()[-5000:]
        return state()["progress"].get("step", -1) >= step

    wait_until(is_there)


def ends_with(controller, status):
    assert controller.wait(200) == status, Path("pipeline.log").read_text()[-5000:]


def tagged(name="orders-v1.0"):
    return yaml.safe_load(git("for-each-ref", "--format=%(contents:body)", f"refs/tags/{name}"))


def events(inbox):
    return [(post["event"], post.get("status") or post["to"]) for post in inbox.to("loratrain")]


def attempts():
    return [(attempt["provider"], attempt["outcome"]) for attempt in state()["attempts"]]
