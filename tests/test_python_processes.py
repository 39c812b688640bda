"""loratrain.fit where processes matter: what it leaves in a fresh one, the ranks that it starts, and torchrun's."""

import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import loratrain
from loratrain.plugins import Plugin

import helpers
from helpers import ROOT, curve, launch, saved_steps, torchrun, train_here

pytestmark = pytest.mark.slow
CALLERS = ROOT / "tests" / "callers"
# No guard for __main__, and nothing that a rank could import.
SCRIPT = """
import json, os, signal, sys, time
from dataclasses import dataclass
from pathlib import Path
import loratrain
from loratrain.plugins import Plugin

print("the script runs")
signal.signal(signal.SIGINT, signal.default_int_handler)
CALLER = os.getpid()

@dataclass
class Interrupt(Plugin):
    step: int = 0

    def on_step(self, run, metrics):
        if run.step == self.step:
            os.kill(CALLER, signal.SIGINT)
            while not run.wants_stop:
                time.sleep(0.01)
        return {"ranks": run.world_size}

rows = [json.loads(line) for line in open(sys.argv[2])]
data = {"path": rows, "filter": lambda row: len(row) > 0}
keys = dict(model={"name": sys.argv[1]}, data=data, max_steps=4, batch_size=4, plugins=[Interrupt(2)], ranks=2)
try:
    loratrain.fit(**keys)
except KeyboardInterrupt as interrupt:
    print(f"interrupted: {interrupt}")
Path("metrics.json").write_text(json.dumps(loratrain.fit(**keys).metrics))
print("left:", repr(Path(f"/proc/self/task/{CALLER}/children").read_text()), "torch" in sys.modules)
"""


@pytest.fixture(autouse=True)
def this_checkout(monkeypatch):
    """Scripts import it whether it is installed or not, and are no rank of an earlier test's job."""
    Path("packages").mkdir()
    Path("packages/loratrain").symlink_to(ROOT)
    monkeypatch.setenv("PYTHONPATH", str(Path("packages").absolute()), prepend=os.pathsep)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def expected(llama, chats, tmp_path_factory):
    flags = ["--model.name", llama, "--data.path", chats, "--max-steps", 4, "--batch-size", 4]
    return pytest.approx(curve(train_here(*flags, "--output-dir", tmp_path_factory.mktemp("run")), "loss"), rel=1e-5)


def column(metrics, name):
    return [row[name] for row in metrics if name in row]


def test_calls_leave_a_fresh_process_as_it_was(llama, chats):
    done = launch(sys.executable, CALLERS / "alone.py", llama, chats)
    assert done.returncode == 0, done.stdout[-4000:]
    assert done.stdout.count("clean: ") == 12


def test_a_script_starts_ranks_which_save_at_an_interrupt_and_go_on(llama, chats, expected):
    Path("script.py").write_text(SCRIPT)
    done = launch(sys.executable, "script.py", llama, chats)
    assert done.returncode == 0, done.stdout[-4000:]
    assert done.stdout.count("the script runs") == 1
    for words in ("step 1/4  loss", "interrupted: The run has saved step 2", "Resuming from", "left: '' False"):
        assert words in done.stdout
    metrics = json.loads(Path("metrics.json").read_text())
    assert (column(metrics, "loss"), column(metrics, "ranks")) == (expected, [2] * 4)
    assert saved_steps(next(Path("runs").iterdir())) == [2, 4]


@pytest.mark.parametrize("what", ["raise", pytest.param("die", marks=pytest.mark.soak)])
def test_one_ranks_failure_is_raised_in_the_caller(llama, chats, capsys, what):
    class Mine(Exception):
        pass

    @dataclass
    class Fail(Plugin):
        rank: int = 1
        all_ranks = True

        def on_setup(self, run):
            Path(f"pid-{os.getpid()}").touch()

        def on_start(self, run):
            if run.rank == self.rank and what == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if run.rank == self.rank:
                raise Mine("only here")

    kind, message = (Mine, "^only here\nOn rank 1") if what == "raise" else (loratrain.RunError, "Rank 1 was killed")
    with pytest.raises(kind, match=message):
        loratrain.fit(model={"name": llama}, data={"path": chats}, plugins=[Fail], output_dir="run", ranks=2)
    assert "Traceback" not in capsys.readouterr().out
    assert helpers.result("run")["status"] in ("failed", "preempted")
    assert [Path("/proc", file.name[4:]).exists() for file in Path().glob("pid-*")] == [False, False]


def test_a_script_under_torchrun_calls_fit(llama, chats, expected):
    done = torchrun(2, CALLERS / "under_torchrun.py", llama, chats)
    assert done.returncode == 0, done.stdout[-4000:]
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    error, own, theirs = first
    assert error.startswith("Cannot write to")
    assert column(own, "loss") == expected
    assert column(theirs, "loss") == expected
