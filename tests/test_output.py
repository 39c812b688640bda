"""Whatever becomes of stdout and stderr, and of the terminal, no step is lost."""

import os
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from helpers import MISHAP, ROOT, TORCHRUN, curve, result, saved_steps, train_here, words
from services import wait_until

OPENING = f"""
import importlib.util, os, subprocess, sys
spec = importlib.util.spec_from_file_location("output", {str(ROOT / "plugins/_output.py")!r})
spec.loader.exec_module(output := importlib.util.module_from_spec(spec))
with output.relayed():
"""
EVERY_WRITER = """
    print("x" * 300_000, flush=True)
    print("\\udc80 é", file=sys.stderr, flush=True)
    os.write(1, b"raw")
    os.write(2, b"raw")
    subprocess.run(["sh", "-ec", "echo child; echo child >&2"], check=True)
    open("done", "w").write("whole")
    print("left in the buffer", end="")
"""


def script(body):
    return [sys.executable, "-S", "-c", OPENING + body]


@pytest.mark.parametrize("redirection", [">&- 2>&-", ">/dev/full 2>&1", ">/dev/null 2>/dev/full", "<&- >&-"])
def test_no_writer_fails_on_a_closed_or_full_output(redirection):
    assert subprocess.run(["sh", "-c", f'exec "$@" {redirection}', "sh", *script(EVERY_WRITER)]).returncode == 0
    assert Path("done").read_text() == "whole"


@pytest.mark.parametrize("ends", [os.pipe, os.openpty])
def test_no_writer_fails_once_the_reader_has_gone(ends):
    reader, writer = ends()
    body = "    print(flush=True)\n    input()" + EVERY_WRITER
    with subprocess.Popen(script(body), stdin=subprocess.PIPE, stdout=writer, stderr=writer) as process:
        os.close(writer)
        os.read(reader, 1)
        os.close(reader)
        process.communicate(b"\n", timeout=60)
    assert (process.returncode, Path("done").read_text()) == (0, "whole")


def test_a_reader_that_stalls_holds_nothing_up_and_gets_everything_in_order_later():
    with subprocess.Popen(script(EVERY_WRITER), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        wait_until(Path("done").exists)
        said = process.stdout.read().decode()
    assert said == "x" * 300_000 + "\n\\udc80 é\nrawrawchild\nchild\nleft in the buffer"


def test_the_last_words_before_a_crash_get_out_on_their_own_stream():
    body = "    os.write(1, b'out')\n    os.write(2, b'last words')\n    os.kill(os.getpid(), 9)"
    done = subprocess.run(script(body), capture_output=True)
    assert (done.stdout, done.stderr) == (b"out", b"last words")


def test_a_terminal_is_still_one_and_has_its_width():
    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (20, 133))
    subprocess.run(script("    os.write(1, b'%d\\n' % os.get_terminal_size(1).columns)"), stdout=writer, check=True)
    assert os.read(reader, 100) == b"133\r\n"
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize(
    ("before", "outcome"), [(signal.SIG_DFL, ("preempted", 1)), (signal.SIG_IGN, ("finished", 3))], ids=["", "nohup"]
)
def test_sighup_saves_and_stops_unless_it_is_ignored(tiny, before, outcome):
    def fail(*_):
        raise AssertionError("SIGHUP would have killed the run")

    original = signal.signal(signal.SIGHUP, fail if before == signal.SIG_DFL else before)
    try:
        run = train_here(
            *tiny, "--micro-tokens", 200, "--plugins", MISHAP, "--mishap.what", "SIGHUP", "--mishap.step", 2
        )
    finally:
        signal.signal(signal.SIGHUP, original)
    assert (result(run)["status"], saved_steps(run)[-1]) == outcome


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[sys.executable], [*TORCHRUN, 2]], ids=["python", "torchrun"])
def test_ctrl_c_saves_though_tee_dies_first(tiny, launcher):
    Path("chatty.py").write_text(
        "import os\nfrom loratrain.plugins import Plugin\nclass Chatty(Plugin):\n    all_ranks = True\n"
        "    def on_step(self, run, metrics):\n        print('a', flush=True)\n        os.write(2, b'b')\n"
    )
    flags = [*tiny, "--max-steps", 100_000, "--save-every", 0, "--plugins", "chatty.py"]
    tee = subprocess.Popen(["tee", "log"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    trainer = subprocess.Popen(words([*launcher, ROOT / "train.py", *flags]), stdout=tee.stdin, stderr=tee.stdin)

    def steps_made():
        assert trainer.poll() is None, Path("log").read_text()
        return Path("run/metrics.jsonl").read_text().count('"lr"') if Path("run/metrics.jsonl").exists() else 0

    try:
        wait_until(lambda: steps_made() >= 2, 300)
        tee.kill()
        tee.wait()
        seen = steps_made()
        wait_until(lambda: steps_made() >= seen + 2)
        trainer.send_signal(signal.SIGINT)
        status = trainer.wait(120)
    finally:
        trainer.terminate()
        tee.kill()
        tee.stdin.close()
    assert (result("run")["status"], saved_steps("run")) == ("preempted", [len(curve("run", "loss"))])
    assert status == 75 or launcher != [sys.executable]
