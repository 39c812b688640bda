"""Ends a job in which a rank is stuck, and says which.

The ranks meet before every pass, so when one is stuck, all stand still. Each then posts where its main
thread is. The stuck ones are those that post nothing, or else those that are not waiting for the others.
"""

import contextlib
import json
import os
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain import RunError, limits
from loratrain.plugins import Plugin, Run

WAITING = re.compile(r"torch/distributed/|deepspeed/comm/|torch/autograd/graph|torch/cuda/|torch/_ops")
ALARM = signal.SIGUSR2  # with which the thread has the main one raise, where it may not exit


class _BlockProgress:
    """Signs of life within a pass: a block's forward or backward, on any rank, since the others wait for that one."""

    def __init__(self, blocks: Iterable[Any]) -> None:
        self.has_moved = False
        self.signs = 0  # of all ranks

        def note(*_: object) -> None:
            self.has_moved = True

        def after_forward(block: Any, inputs: object, output: Any) -> None:
            note()
            hidden = output[0] if isinstance(output, tuple) else output
            if hidden.requires_grad:
                hidden.register_hook(note)

        for block in blocks:
            block.register_forward_hook(after_forward)

    def share(self, store: Any, done: threading.Event, tick: float) -> None:
        """In a thread and over a connection of its own: if the first node freezes, this hangs."""
        with contextlib.suppress(RuntimeError):
            own_store = store.clone()
            while not done.wait(tick):
                has_moved = self.has_moved
                self.has_moved = False
                self.signs = own_store.add("signs of life", int(has_moved))


@dataclass
class Watchdog(Plugin):
    """Ends the job when training stands still."""

    minutes: float = limits(15.0, 1e-3)
    """How long one pass, save or hook may take. With checkpointed layers or tiles, how long one layer may."""

    all_ranks = True

    def __post_init__(self) -> None:
        self.done = threading.Event()
        self.error: RunError | None = None
        self.can_raise = False
        self.blocks: _BlockProgress | None = None

    def on_setup(self, run: Run) -> None:
        self.launcher = os.getppid()

    def on_model(self, run: Run, model: Any) -> None:
        if run.checkpoint_layers or run.tile_tokens:  # a pass over a long row may well outlast the limit
            self.blocks = _BlockProgress(getattr(model, "blocks", ()))  # a plugin's network need not list them

    def on_start(self, run: Run) -> None:
        self.can_raise = not run.owns_process and threading.current_thread() is threading.main_thread()
        if self.can_raise:
            run.cleanup.callback(signal.signal, ALARM, signal.signal(ALARM, self.raise_if_stuck))
        run.cleanup.callback(self.done.set)
        threading.Thread(target=self.watch, args=(run, threading.get_ident()), daemon=True).start()
        if self.blocks:
            threading.Thread(target=self.blocks.share, args=(run.store, self.done, self.tick()), daemon=True).start()

    def build_export(self, run: Run, checkpoint: Path) -> None:
        self.done.set()  # merging and uploading may take any time

    def on_end(self, run: Run, status: str) -> None:
        self.done.set()

    def tick(self) -> float:
        """Seconds between two looks."""
        return min(1.0, 60 * self.minutes / 10)

    def watch(self, run: Run, main_thread: int) -> None:
        limit = 60 * self.minutes
        tick = self.tick()
        passes = run.passes_done
        signs = 0
        idle = 0.0  # seconds, counted in ticks so that Ctrl-Z or a laptop's sleep does not count
        while not self.done.wait(tick):
            if os.getppid() != self.launcher and "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun was killed
                run.request_stop("preempted")
            earlier = passes, signs
            passes = run.passes_done
            signs = self.blocks.signs if self.blocks else 0
            idle = idle + tick if (passes, signs) == earlier else 0.0
            if idle >= limit / 2:
                with contextlib.suppress(RuntimeError):  # the store went with its node
                    run.store.set(f"still/{run.rank}", json.dumps(self.whereabouts(main_thread) | {"passes": passes}))
            if idle >= limit and run.owns_process:
                self.end(run, passes)
            elif idle >= limit:
                self.interrupt(run, passes, main_thread)
                return

    def whereabouts(self, main_thread: int) -> dict[str, Any]:
        frame = traceback.extract_stack(sys._current_frames()[main_thread])[-1]
        line = f"{frame.filename}, line {frame.lineno}, in {frame.name}"
        waits = WAITING.search(frame.filename) or frame.name == "mean_over_ranks"  # which waits for its card
        return {"waits": bool(waits), "where": f"on {socket.gethostname()} is at {line}"}

    def end(self, run: Run, beats: int) -> None:
        """`beats` is `run.passes_done`, at which training stands."""
        threading.Timer(20, os._exit, [1]).start()  # whatever else hangs
        self.say_who_is_stuck(run, beats)
        try:
            run.end("failed")
        finally:
            os._exit(1)

    def interrupt(self, run: Run, passes: int, main_thread: int) -> None:
        """It is said too, since a thread that hangs outside Python can't raise."""
        self.error = RunError(self.say_who_is_stuck(run, passes))
        if self.can_raise and not self.done.is_set():
            signal.pthread_kill(main_thread, ALARM)

    def raise_if_stuck(self, number: int, frame: object) -> None:
        if self.error:
            raise self.error

    def say_who_is_stuck(self, run: Run, passes: int) -> str:
        stuck = "the first node does not answer"
        first = True  # of this node's ranks to say so
        with contextlib.suppress(RuntimeError):
            stuck = "; ".join(_stuck_ranks(run, passes)[:8])
            first = run.store.add(f"stuck on node {os.environ.get('GROUP_RANK')}", 1) == 1
        message = (
            f"Training is stuck: nothing has moved for {self.minutes:g} minutes, and {stuck}. Run the same "
            "command to go on from the last checkpoint. If it is only slow, raise --watchdog.minutes."
        )
        if first:
            print(f"error: {message}", file=sys.stderr, flush=True)
        return message


def _stuck_ranks(run: Run, passes: int) -> list[str]:
    silent, busy, waiting = [], [], []
    for rank in range(run.world_size):
        key = f"still/{rank}"
        post = json.loads(run.store.get(key)) if run.store.check([key]) else None
        if post is None or post["passes"] < passes:  # the latter is from an earlier pause
            silent.append(f"rank {rank} does not answer")
        elif post["waits"]:
            waiting.append(f"rank {rank} {post['where']}")
        else:
            busy.append(f"rank {rank} {post['where']}")
    return silent or busy or waiting
