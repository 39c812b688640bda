"""Ends a job in which a rank is stuck, and says which.

The ranks meet before every pass, so when one is stuck, all stand still. Each then posts where its main
thread is. The stuck ones are those that post nothing, or else those that are not waiting for the others.
"""

import contextlib
import json
import os
import re
import socket
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain import limits
from loratrain.plugins import Plugin, Run

WAITING = re.compile(r"torch/distributed/|deepspeed/comm/|torch/autograd/graph|torch/cuda/|torch/_ops")


@dataclass
class Watchdog(Plugin):
    """Ends the job when training stands still."""

    minutes: float = limits(15.0, 1e-3)
    """How long one pass, save or hook may take."""

    all_ranks = True

    def __post_init__(self) -> None:
        self.done = threading.Event()

    def on_setup(self, run: Run) -> None:
        self.launcher = os.getppid()

    def on_start(self, run: Run) -> None:
        threading.Thread(target=self.watch, args=(run, threading.get_ident()), daemon=True).start()

    def build_export(self, run: Run, checkpoint: Path) -> None:
        self.done.set()  # merging and uploading may take any time

    def on_end(self, run: Run, status: str) -> None:
        self.done.set()

    def watch(self, run: Run, main_thread: int) -> None:
        tick = min(1.0, 6 * self.minutes)
        beats, idle = run.passes_done, 0.0  # counted in ticks, so that Ctrl-Z or a laptop's sleep does not count
        while not self.done.wait(tick):
            if os.getppid() != self.launcher and "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun was killed
                run.request_stop("preempted")
            beats, idle = run.passes_done, idle + tick if run.passes_done == beats else 0.0
            if idle >= 30 * self.minutes:
                with contextlib.suppress(RuntimeError):  # the store went with its node
                    run.store.set(f"still/{run.rank}", json.dumps(self.whereabouts(main_thread) | {"beats": beats}))
            if idle >= 60 * self.minutes:
                self.end(run, beats)

    def whereabouts(self, main_thread: int) -> dict[str, Any]:
        stack = traceback.extract_stack(sys._current_frames()[main_thread])
        line = f"{stack[-1].filename}, line {stack[-1].lineno}, in {stack[-1].name}"
        waits = WAITING.search(stack[-1].filename) or stack[-1].name == "mean_over_ranks"  # for its card
        return {"waits": bool(waits), "where": f"on {socket.gethostname()} is at {line}"}

    def end(self, run: Run, beats: int) -> None:
        threading.Timer(20, os._exit, [1]).start()  # whatever else hangs
        stuck, first = "the first node does not answer", True
        with contextlib.suppress(RuntimeError):
            keys = {rank: f"still/{rank}" for rank in range(run.world_size)}
            posts = {rank: json.loads(run.store.get(key)) for rank, key in keys.items() if run.store.check([key])}
            posts = {rank: post for rank, post in posts.items() if post["beats"] >= beats}
            silent = [f"rank {rank} does not answer" for rank in keys if rank not in posts]
            places = {f"rank {rank} {post['where']}": post["waits"] for rank, post in posts.items()}
            stuck = "; ".join((silent or [place for place in places if not places[place]] or list(places))[:8])
            first = run.store.add(f"stuck on node {os.environ.get('GROUP_RANK')}", 1) == 1
        if first:
            print(
                f"error: Training is stuck: nothing has moved for {self.minutes:g} minutes, and {stuck}. Run the same "
                "command to go on from the last checkpoint. If it is only slow, raise --watchdog.minutes.",
                file=sys.stderr,
                flush=True,
            )
        try:
            run.end("failed")
        finally:
            os._exit(1)
