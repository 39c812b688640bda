"""`loratrain launch`: torchrun on this node, with a rank for each GPU, and an exit status that tells what happened."""

import argparse
import contextlib
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.config import Config
from loratrain.launch import jobs
from loratrain.plugins.diloco._roster import host_and_port

CHATTER = re.compile(r"[WE]\d{4} .* torch/distributed/.*(death signal|closing signal|exitcode: (2|75)\))")
# Node 0's torchrun holds the store, and may leave before another node has read there that all are done.
STORE_CLOSED = re.compile(r"\[W\d{3,4} \S+ TCPStore\.cpp:\d+\] .* failed on ")  # C++ doesn't pad the month
STORE_TRACE = re.compile(r"Exception raised from |frame #|<omitting python|E\d{4} .*/agent/server/api\.py:|$")


def main(argv: Sequence[str], prog: str) -> None:
    options, flags = _parser(prog).parse_known_args(argv)
    config: Config = parse(flags, prog)
    ranks = options.ranks
    if ranks is None:
        ranks = max(1, len(jobs.cards_for(config.device)))
    if ranks < 1 or not 0 <= options.node_rank < options.nodes:
        raise InputError("--ranks and --nodes must be at least 1, and --node-rank below --nodes.")
    meeting = []
    if options.nodes > 1:
        host, port = host_and_port(options.master or "", "--master")
        meeting += ["--nnodes", str(options.nodes), "--node-rank", str(options.node_rank)]
        meeting += ["--master-addr", host, "--master-port", str(port)]
    with tempfile.TemporaryDirectory() as scratch, jobs.signals_heard() as heard:
        job = jobs.Job([*jobs.train_command(ranks, meeting), *flags], Path(scratch, "log"), {})
        trace = _follow(job, heard)
        status = job.exit_status()
    if status == 1:  # only after a crash is torchrun's traceback of use
        show(trace)
    sys.exit(status)


def _parser(prog: str) -> argparse.ArgumentParser:
    about = "Train on this node's GPUs. Exits with 0 when done, 2 for bad input, 75 when pre-empted, and otherwise 1."
    parser = argparse.ArgumentParser(prog, description=f"{about} All other flags are training's.", allow_abbrev=False)
    parser.add_argument("--ranks", type=int, help="on this node. Default: one for each GPU, or 1")
    parser.add_argument("--nodes", type=int, default=1, help="in the whole job")
    parser.add_argument("--node-rank", type=int, default=0, help="which of them this is, from 0")
    parser.add_argument("--master", help="HOST:PORT of node 0, on a private network")
    return parser


def _follow(job: jobs.Job, heard: list[int]) -> list[str]:
    """Prints the job's output until it ends. Holds back torchrun's own traceback, and returns it."""
    held: list[str] = []
    has_ended = False
    while not has_ended:
        time.sleep(0.1)
        jobs.pass_on(heard, [job])
        has_ended = job.process.poll() is not None
        for line in job.new_lines():
            if not is_torchrun_trace([*held, line]):
                show(held)  # this line may still begin one
            held.append(line)
            if not is_torchrun_trace(held):
                show(held)
    return held


def is_torchrun_trace(lines: list[str]) -> bool:
    first, *rest = lines
    if STORE_CLOSED.match(first):
        return all(STORE_TRACE.match(line) for line in rest)
    return first.startswith("Traceback") and (not rest or "<frozen runpy>" in rest[0])


def show(lines: list[str]) -> None:
    """Prints them, less torchrun's remarks on signals, and empties the list."""
    text = "".join(f"{line}\n" for line in lines if not CHATTER.match(line))
    with contextlib.suppress(OSError):  # the terminal may have gone, and the run must still save
        print(text, end="", flush=True)
    lines.clear()
