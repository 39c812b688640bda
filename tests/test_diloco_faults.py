"""Replicas and lighthouses that are killed, as real processes."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.launch import diloco
from loratrain.launch.lighthouse import Lighthouse

import helpers
from helpers import ROOT, adapter_weights, curve, result
from services import free_ports, last_step, listening_addresses, started, wait_until

STEPS = 400


@pytest.fixture
def flags(tiny):
    Path("slow").touch()
    settings = f"max_steps={STEPS} batch_size=1 save_every=6 eval_every=0 diloco.every=4 pace.seconds=0.3"
    settings += " diloco.timeout_seconds=45"  # a round that a kill cuts in two waits this long, and so must the tests
    return [*tiny, "--plugins", "diloco", ROOT / "tests" / "pace.py", *settings.split()]


def said(log, text):
    return Path(log).read_text().count(text)


def assert_one_result(folders):
    assert [(result(folder)["status"], result(folder)["step"]) for folder in folders] == [("finished", STEPS)] * 2
    torch.testing.assert_close(*map(adapter_weights, folders), atol=0, rtol=0)


@pytest.mark.slow
def test_the_group_outlives_a_replica_and_the_lighthouse_and_refuses_strangers(flags, models):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags += ["--diloco.lighthouse", address, "--diloco.address", "127.0.0.1"]
    with contextlib.ExitStack() as stack:

        def start(name, *command):
            return stack.enter_context(
                started(sys.executable, "-m", "loratrain", *command, log=f"{name}.log", env=here)
            )

        def replica(number):
            return start(number, "train", *flags, "--diloco.replica", number, "--output-dir", number)

        Path("path").mkdir()
        Path("path/loratrain").symlink_to(ROOT)
        here = os.environ | {"PYTHONPATH": "path"}
        serve = ["lighthouse", "lighthouse", "--address", address, "--dead-seconds", 2]
        lighthouse, survivor, victim = start(*serve), replica(0), replica(1)
        wait_until(lambda: last_step("1") >= 9)
        for process in (lighthouse, survivor, victim):
            assert set(listening_addresses(process.pid)) == {"0100007F"}

        for other, message in (
            (["--model.name", models("qwen3")], "another model"),
            (["--diloco.modules", "mlp", "self_attn"], "another fragment plan"),
            (["--diloco.delay", 0], "another schedule"),
            (["--seed", 1], "another data"),
            ([], "has a replica 1 already"),
        ):
            with pytest.raises(InputError, match=message):
                helpers.train_here(*flags, *other, "--diloco.replica", 1)
        assert not said("0.log", "warning: the sync")

        victim.kill()
        killed_at = last_step("0")
        wait_until(lambda: last_step("0") >= killed_at + 8)
        assert said("0.log", "the group is replica 0.")
        victim = replica(1)
        wait_until(lambda: said("1.log", "Healed") and said("0.log", "the group is replica 0, 1.") == 2)

        lighthouse.kill()
        lighthouse.wait()
        killed_at = last_step("0")
        start(*serve)
        wait_until(lambda: last_step("1") >= killed_at + 10)
        Path("slow").unlink()
        assert (survivor.wait(200), victim.wait(60)) == (0, 0)
    assert_one_result(["0", "1"])
    assert result("1")["diloco"]["last_with"] == [0, 1]
    assert len(curve("1", "loss")) < STEPS - 4  # it skipped ahead, and did not repeat what the group had done


@pytest.mark.slow
def test_a_replica_that_waits_for_the_lighthouse_saves_and_exits_on_sigterm(flags):
    with contextlib.ExitStack() as stack:
        lighthouse = stack.enter_context(contextlib.ExitStack())
        address = lighthouse.enter_context(Lighthouse("127.0.0.1:0").serving())
        flags += ["--diloco.lighthouse", address, "--diloco.replicas", 1]
        replica = stack.enter_context(started(sys.executable, "-m", "loratrain", "train", *flags, log="0.log"))
        wait_until(lambda: last_step("run") >= 3)
        lighthouse.close()
        time.sleep(3)  # until it is in its next round
        replica.terminate()
        assert replica.wait(120) == 75
    assert helpers.saved_steps(Path("run"))[-1] == result("run")["step"]


def test_a_replica_that_the_launcher_ends_is_not_restarted(tiny, capsys):
    """Both are refused, and the second is still on its way out when the launcher's signal comes."""
    first = "until grep -qs Refused replica-1.log; do sleep 0.02; done; echo 'error: Refused.'; exit 2"
    second = "echo 'error: Refused.'; exec sleep 60"
    config = parse(helpers.words(tiny))
    replicas = [diloco.Replica(config, ["sh", "-c", script], n, Path(), {}) for n, script in enumerate([first, second])]
    with pytest.raises(InputError, match="Refused"):
        diloco.supervise(replicas, [])
    assert "starts again" not in capsys.readouterr().out


@pytest.mark.slow
def test_the_launcher_restarts_a_replica_and_stops_and_resumes_the_group(flags):
    command = ["bash", ROOT / "launch" / "diloco.sh", 2, *flags, "--fresh"]
    with started(*command, log="first.log") as launcher:
        wait_until(lambda: last_step("run/replica-1") >= 9, 400)
        os.kill(int(re.search(r"\[1\] Process (\d+)", Path("first.log").read_text())[1]), signal.SIGKILL)
        wait_until(lambda: said("first.log", "[1] Healed"))
        launcher.terminate()
        assert launcher.wait(60) == 75
    assert [result(f"run/replica-{number}")["status"] for number in range(2)] == ["preempted"] * 2
    Path("slow").unlink()
    done = helpers.launch(*command)
    assert (done.returncode, done.stdout.count("Resuming from")) == (0, 2), done.stdout
    assert_one_result(["run/replica-0", "run/replica-1"])

    refused = helpers.launch(*command, "--diloco.every", 3, "--max-steps", STEPS + 1)
    assert (refused.returncode, refused.stdout.count("starts again")) == (2, 0), refused.stdout
    assert refused.stdout.splitlines()[-1].startswith("error: --diloco.every 3 must be")
