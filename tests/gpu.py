"""What tests/gpu.sh runs. A worker goes through the checks; if one kills or hangs it, a new worker goes on."""

import argparse
import contextlib
import importlib.util
import io
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

LAST_START_S, END_S = 480, 570  # no check starts after the first, and whatever still runs is stopped at the second
LONGEST_CHECK_S = 200
NO_CARD = 3  # the worker's exit status


class Results:
    """Outcomes by name, kept in a file, which is how a new worker learns where to go on."""

    def __init__(self, folder):
        self.file = folder / "results.json"

    def read(self):
        return json.loads(self.file.read_text()) if self.file.exists() else {}

    def note(self, name, outcome, detail="", figures=None):
        record = {"outcome": outcome, "detail": detail} | ({"figures": figures} if figures else {})
        self.file.with_suffix(".partial").write_text(json.dumps(self.read() | {name: record}, indent=2))
        self.file.with_suffix(".partial").replace(self.file)


def lacks(need, rehearsal):
    import torch

    if need == "card":
        return rehearsal
    if need == "two-cards":
        return rehearsal or torch.cuda.device_count() < 2
    if need == "bf16":
        return not rehearsal and not torch.cuda.is_bf16_supported(False)
    if need == "flash":
        return rehearsal or torch.cuda.get_device_capability()[0] < 8
    return not importlib.util.find_spec(need)


def attempt(name, function, wait_for_card):
    """The two variables plant a failure, to show that the script outlives it."""
    if name == os.environ.get("GPU_SH_CRASHES"):
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        assert name != os.environ.get("GPU_SH_RAISES"), "planted"
        with contextlib.redirect_stdout(io.StringIO()):
            figures = function()
        wait_for_card()  # or a bad access would be blamed on no check
        return "passed", "", figures
    except Exception:
        return "failed", traceback.format_exc(), None


def work(options):
    runpy.run_path(str(Path(__file__).parents[1] / "train.py"))  # registers this checkout as loratrain
    import torch

    if not options.rehearse and not torch.cuda.is_available():
        sys.exit(NO_CARD)
    import gpu_benchmarks
    import gpu_checks

    device, results = "cpu" if options.rehearse else "cuda", Results(options.figures)
    checks = gpu_checks.Checks(options.scratch, device)
    benchmarks = gpu_benchmarks.Benchmarks(options.scratch, device, options.figures)
    wait_for_card = torch.get_device_module(device).synchronize
    in_order = [checks.machine(), *checks.main(), *benchmarks.main(), *checks.more(), *benchmarks.more()]
    for name, needs, function in in_order:
        if name in results.read() or not re.search(options.only, name):
            continue
        missing = [need for need in needs.split() if lacks(need, options.rehearse)]
        if time.time() - options.started > LAST_START_S and not options.rehearse:
            missing.append("more time")
        if missing:
            outcome, detail, figures = "skipped", f"needs {', '.join(missing)}", None
        else:
            results.note(name, "running")
            outcome, detail, figures = attempt(name, function, wait_for_card)
        results.note(name, outcome, detail, figures)
        print(f"{time.time() - options.started:4.0f} s  {outcome:8}{name}  {detail or figures or ''}", flush=True)
        torch.use_deterministic_algorithms(False)
        wait_for_card()  # after a bad access this raises for good, and a new worker takes over


def run_worker(results, started, deadline):
    """Returns its exit status."""
    command = [sys.executable, __file__, *sys.argv[1:], "--started", str(started)]
    launched = time.time()
    with subprocess.Popen(command, start_new_session=True) as worker:
        try:
            while worker.poll() is None and time.time() < deadline:
                last_news = max(launched, results.file.stat().st_mtime if results.file.exists() else 0)
                if time.time() - last_news > LONGEST_CHECK_S:
                    break
                time.sleep(0.2)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # with whatever it has started
    return worker.returncode


def supervise(options):
    for package in ("torch", "transformers", "peft", "pyarrow", "tyro", "dotenv"):
        if not importlib.util.find_spec(package):
            sys.exit(f"error: every check needs {package}. Install it, or put its wheel in $WHEELS.")
    if options.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    options.figures.mkdir(parents=True, exist_ok=True)
    results, started = Results(options.figures), time.time()
    results.file.unlink(missing_ok=True)
    deadline = float("inf") if options.rehearse else started + END_S
    while time.time() < deadline:
        done = len(results.read())
        status = run_worker(results, started, deadline)
        if status == NO_CARD:
            sys.exit("error: torch sees no CUDA device. To try this script on a CPU, add --rehearse.")
        for name, record in results.read().items():
            if record["outcome"] == "running":
                results.note(name, "failed", f"its process died or hung, and ended with status {status}")
                print(f"{time.time() - started:4.0f} s  failed  {name}  its process died or hung", flush=True)
        if status == 0:
            break
        if len(results.read()) == done:
            sys.exit("error: the checks could not start. The cause is above.")
    outcomes = [record["outcome"] for record in results.read().values()]
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("passed", "failed", "skipped")))
    print(f"Figures and profiles: {options.figures}")
    sys.exit("failed" in outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="tests/gpu.sh")
    parser.add_argument("scratch", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with tiny shapes")
    parser.add_argument("--figures", type=Path, default=Path("runs/gpu"), help="the folder for results and profiles")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the checks whose names match this expression")
    arguments = parser.parse_args()
    if arguments.started:
        work(arguments)
    else:
        supervise(arguments)
