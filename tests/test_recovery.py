"""Real processes, real signals, a real full disk."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from loratrain import InputError, Preempted, checkpoint

from helpers import (
    MISHAP,
    ROOT,
    TORCHRUN,
    assert_same_run,
    curve,
    launch,
    result,
    saved_steps,
    torchrun,
    train_here,
    words,
)

TRAIN = ROOT / "train.py"


@pytest.fixture
def flags(tiny):
    return [*tiny, "--max-steps", 8, "--micro-tokens", 300, "--save-every", 2, "--plugins", MISHAP]


@contextlib.contextmanager
def running(*command):
    with Path("log").open("w") as log, subprocess.Popen(words(command), stdout=log, stderr=log) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, Path("log").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def outcome():
    return result("run")["status"], result("run")["step"], saved_steps("run")[-1]


def test_a_signal_drops_the_unfinished_step_and_the_same_command_goes_on(flags):
    flags += ["--lora.dropout", 0.2, "--micro-tokens", 100]  # so that the signal is not in the step's last pass
    done = launch(sys.executable, TRAIN, *flags, "--mishap.what", "SIGINT", "--mishap.step", 6)
    assert (done.returncode, outcome()) == (75, ("preempted", 5, 5)), done.stdout
    assert "Traceback" not in done.stdout
    assert_same_run(train_here(*flags), train_here(*flags, "--output-dir", "unbroken"))


def test_a_signal_to_one_rank_stops_all(flags):
    flags += ["--micro-tokens", 100]
    done = torchrun(2, TRAIN, *flags, "--backend", "fsdp", "--mishap.what", "SIGUSR1", "--mishap.step", 4)
    assert outcome() == ("preempted", 3, 3), done.stdout
    assert 'train.py", line' not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_torchrun_saves_and_meanwhile_a_second_run_is_refused(flags, number):
    flags += ["--max-steps", 10_000, "--save-every", 0]
    with running(*TORCHRUN, 2, TRAIN, *flags) as process:
        wait_for(lambda: "step 2/" in Path("log").read_text(), process)
        with pytest.raises(InputError, match="Another run is using"):
            train_here(*flags)
        process.send_signal(number)
        process.wait(60)
    deadline = time.monotonic() + 60
    while not Path("run/result.json").exists() and time.monotonic() < deadline:  # killed, it leaves its ranks behind
        time.sleep(0.1)
    steps = len(curve("run", "loss"))
    assert outcome() == ("preempted", steps, steps)


def test_a_second_ctrl_c_quits_at_once(flags):
    with running(
        sys.executable, TRAIN, *flags, "--mishap.what", "hang", "--mishap.step", 2, "--mishap.once", "hangs"
    ) as process:
        wait_for(Path("hangs").exists, process)
        process.send_signal(signal.SIGINT)
        wait_for(lambda: "Ctrl-C again quits" in Path("log").read_text(), process)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_a_signal_before_training_ends_the_run_without_waiting(flags):
    Path("slow.py").write_text("import time\ndef keep(row):\n    open('preparing', 'w').close()\n    time.sleep(600)")
    with running(sys.executable, TRAIN, *flags, "--data.filter", "slow.py", "--data.skip-bad-rows") as process:
        wait_for(Path("preparing").exists, process)
        process.terminate()
        assert process.wait(60) == 75


# Another thread takes the signal, so the sleep goes on: just as when the signal comes an instant before the sleep.
SLEEPS_THROUGH_A_SIGNAL = """
import signal, threading, time
def keep(row):
    threading.Timer(0.5, signal.raise_signal, [signal.SIGTERM]).start()
    time.sleep(600)
"""


def test_a_signal_that_does_not_interrupt_a_blocking_call_ends_the_run_too(flags):
    Path("slow.py").write_text(SLEEPS_THROUGH_A_SIGNAL)
    with running(sys.executable, TRAIN, *flags, "--data.filter", "slow.py") as process:
        assert process.wait(120) == 75
    assert "SIGTERM came before training began" in Path("log").read_text()


SIGNAL_ON_IMPORT = """
import pathlib, signal
if not pathlib.Path("signalled").exists():
    pathlib.Path("signalled").touch()
    signal.raise_signal(signal.SIGTERM)
def keep(row):
    return True
"""
SIGNAL_IN_A_FILTER_THAT_CATCHES_ERRORS = """
import pathlib, signal
def keep(row):
    try:
        if not pathlib.Path("signalled").exists():
            pathlib.Path("signalled").touch()
            signal.raise_signal(signal.SIGTERM)
    except Exception:
        return False
    return True
"""


@pytest.mark.parametrize("code", [SIGNAL_ON_IMPORT, SIGNAL_IN_A_FILTER_THAT_CATCHES_ERRORS], ids=["import", "filter"])
def test_a_signal_before_training_is_not_taken_for_an_error_and_costs_no_row(flags, code):
    Path("own.py").write_text(code)
    flags += ["--max-steps", 3]
    with pytest.raises(Preempted, match="SIGTERM came before training began"):
        train_here(*flags, "--data.filter", "own.py")
    assert_same_run(train_here(*flags, "--data.filter", "own.py"), train_here(*flags, "--output-dir", "unfiltered"))


TAKES_SIGUSR1 = """
import signal, time
from loratrain.plugins import Plugin
class TakesSigusr1(Plugin):
    def on_start(self, run):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.signal(signal.SIGURG, lambda *_: run.log("woken"))
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.8)
"""


def test_a_signal_that_another_plugin_has_taken_over_is_left_to_it(flags, capsys):
    Path("own.py").write_text(TAKES_SIGUSR1)
    assert result(train_here(*flags, "--max-steps", 1, "--plugins", "own.py"))["status"] == "finished"
    assert "woken" not in capsys.readouterr().out


ENDS_FROM_TWO_THREADS = """
import threading, time
from loratrain.plugins import Plugin
class EndsTwice(Plugin):
    def on_end(self, run, status):
        run.log(f"begins as {status}")
        if status == "finished":
            other = threading.Thread(target=run.end, args=["failed"])
            other.start()
            run.cleanup.callback(other.join)
            time.sleep(0.2)
        run.log(f"ends as {status}")
"""


def test_two_threads_that_end_the_run_take_turns(flags, capsys):
    """As the main thread and the watchdog may. Both write result.json."""
    Path("own.py").write_text(ENDS_FROM_TWO_THREADS)
    train_here(*flags, "--max-steps", 1, "--plugins", "own.py")
    order = re.findall(r"^(?:begins|ends) as \w+", capsys.readouterr().out, re.MULTILINE)
    assert order == ["begins as finished", "ends as finished", "begins as failed", "ends as failed"]


def test_a_time_limit_saves_and_stops(flags):
    run = train_here(*flags, "--max-steps", 100_000, "--save-every", 0, "--clock.limit-minutes", 0.03)
    steps = len(curve(run, "loss"))
    assert outcome() == ("preempted", steps, steps)


@pytest.mark.slow
def test_torchrun_restarts_after_a_worker_is_killed(flags):
    killed = ["--mishap.what", "SIGKILL", "--mishap.step", 6, "--mishap.once", "killed", "--fresh"]
    done = torchrun(2, "--max-restarts", 1, TRAIN, *flags, *killed)
    assert done.returncode == 0, done.stdout
    assert Path("killed").exists()
    assert "Resuming from" in done.stdout
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    assert curve("run", "loss") == pytest.approx(curve(unbroken, "loss"), rel=1e-4)


@pytest.mark.parametrize(
    ("mishap", "named"),
    [
        ("hang", "rank 1 on "),
        pytest.param("SIGSTOP", "rank 1 does not answer", marks=pytest.mark.slow),
        # First it outlasts the limit with one pass, as over a long row, and rank 0 waits for it.
        pytest.param("hang --mishap.slow-pass 6 --checkpoint-layers all", "rank 1 on ", marks=pytest.mark.slow),
    ],
)
def test_a_stuck_rank_ends_the_job_and_is_named(flags, mishap, named):
    done = torchrun(2, TRAIN, *flags, "--mishap.what", *mishap.split(), "--mishap.step", 4, "--watchdog.minutes", 0.06)
    (message,) = [line for line in done.stdout.splitlines() if line.startswith("error: ")]
    assert named in message
    assert "rank 0" not in message
    assert (done.returncode, outcome()) == (1, ("failed", 3, 2))


@pytest.mark.slow
def test_a_full_disk_is_named_and_harms_no_earlier_checkpoint(flags):
    Path("disk").mkdir()
    mount = "mount -t tmpfs -o size=1100k none disk"  # two checkpoints and a half
    if launch("unshare", "-rm", "sh", "-c", mount).returncode:
        pytest.skip("needs a mount namespace")
    script = f'{mount}; "$@"; status=$?; cp -r disk/run run; exit $status'
    done = launch("unshare", "-rm", "sh", "-c", script, "sh", sys.executable, TRAIN, *flags, "--output-dir", "disk/run")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith("error: The disk is full"), done.stdout
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-000002", "step-000004"]
    assert_same_run(train_here(*flags), train_here(*flags, "--output-dir", "unbroken"))


@pytest.mark.soak
def test_fifty_kills_at_random_moments(flags):
    flags += ["--max-steps", 400, "--save-every", 1, "--eval-every", 3, "--lora.dropout", 0.1, "--batch-size", 4]
    flags += ["--plugins", "keep_best", "--speed.threads", 1]
    chance, run = random.Random(0), Path("run")
    newest = inside_a_save = 0
    for _ in range(50):
        with running(sys.executable, TRAIN, *flags) as process:
            moment = chance.choice(["loading", "training", "training", "saving", "saving"])
            wait_for(lambda: ("Plan:" if moment == "loading" else "tokens/s") in Path("log").read_text(), process)  # noqa: B023
            time.sleep(chance.uniform(0, 1.5 if moment == "loading" else 0.15))
            if moment == "saving":
                wait_for(lambda: list(run.glob("checkpoints/.*.partial")), process)
            os.kill(process.pid, signal.SIGKILL)
            assert process.wait() == -signal.SIGKILL
        assert "damaged" not in Path("log").read_text()
        inside_a_save += bool(list(run.glob("checkpoints/.*.partial")))
        steps = [checkpoint.read_state(path)["step"] for path in checkpoint.listed(run).values()]
        # No checkpoint is lost, and at most the one in flight and the step after it are made again.
        assert max(steps, default=0) >= max(
            newest, Path("run/metrics.jsonl").read_text().count('"lr"') - 2 if steps else 0
        )
        newest = max(steps, default=0)
    print(f"\n50 kills, {inside_a_save} of them inside a save; {newest} steps by then")
    assert inside_a_save >= 10
    threads = torch.get_num_threads()
    assert_same_run(train_here(*flags), train_here(*flags, "--output-dir", "unbroken"))
    torch.set_num_threads(threads)
