"""Turns SIGTERM, SIGINT, SIGUSR1 and SIGHUP into a save and a stop."""

import contextlib
import os
import signal
import socket
import threading
from dataclasses import dataclass
from typing import Any

from loratrain import Preempted
from loratrain.plugins import Plugin, Run

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def signals_to_catch() -> list[signal.Signals]:
    """SIGHUP stays ignored where it is, as under nohup."""
    ignores_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if number != signal.SIGHUP or not ignores_hangup]


@dataclass
class Signals(Plugin):
    """On a signal to any rank, all save the last whole step and end as preempted."""

    all_ranks = True

    def on_setup(self, run: Run) -> None:
        self.training = False

        def stop(number: int, frame: Any) -> None:
            first, name = run.wants_stop != "preempted", signal.Signals(number).name
            run.request_stop("preempted")
            if first and not self.training:  # nothing to save yet, and the next vote may be minutes away
                raise Preempted(f"{name} came before training began. Run the same command to go on.")
            if first and run.rank == 0:  # not print, which the signal may have interrupted
                hint = " Ctrl-C again quits." if number == signal.SIGINT else ""
                with contextlib.suppress(OSError):  # the same signal may have ended the reader
                    os.write(2, f"\n{name}: saving after this pass.{hint}\n".encode())

        if threading.current_thread() is not threading.main_thread():  # no other may set handlers
            return
        heard, told = socket.socketpair()
        told.setblocking(False)
        run.cleanup.enter_context(told)
        run.cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(told.fileno()))
        threading.Thread(target=quit_when_pressed, args=[heard], daemon=True).start()
        for number in signals_to_catch():
            run.cleanup.callback(signal.signal, number, signal.signal(number, stop))

    def on_start(self, run: Run) -> None:
        self.training = True

    def on_end(self, run: Run, status: str) -> None:
        self.training = True  # the other plugins must be let finish


def quit_when_pressed(heard: socket.socket) -> None:
    """A thread, since handlers don't run while a collective hangs. torchrun passes a second Ctrl-C on as SIGTERM."""
    interrupted = False
    with heard:
        while number := heard.recv(1):
            if interrupted and number[0] in (signal.SIGINT, signal.SIGTERM):
                os._exit(130)
            interrupted |= number[0] == signal.SIGINT
