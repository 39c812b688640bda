"""Turns SIGTERM, SIGINT, SIGUSR1 and SIGHUP into a save and a stop."""

import contextlib
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from loratrain import Interrupted, Preempted
from loratrain.plugins import Plugin, Run

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
WAKE_SIGNAL = signal.SIGURG  # ignored by default, so one that comes after the run does no harm
WAKE_SECONDS = 0.5


def signals_to_catch() -> list[signal.Signals]:
    """SIGHUP stays ignored where it is, as under nohup."""
    ignores_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if number != signal.SIGHUP or not ignores_hangup]


@dataclass
class Signals(Plugin):
    """On a signal to any rank, all save the last whole step and end as preempted."""

    all_ranks = True
    received = 0  # the first signal's number

    def on_setup(self, run: Run) -> None:
        self.training = False
        self.handler = lambda number, frame: self._stop(run, signal.Signals(number))
        if threading.current_thread() is not threading.main_thread():  # no other may set handlers
            return
        run.cleanup.enter_context(interruption_as_preemption())
        heard, told = socket.socketpair()  # Python writes each signal's number to `told`
        told.setblocking(False)
        run.cleanup.enter_context(told)
        earlier_descriptor = signal.set_wakeup_fd(told.fileno())
        run.cleanup.callback(signal.set_wakeup_fd, earlier_descriptor)
        is_handled = functools.partial(self._is_handled, run)
        threading.Thread(target=listen, args=[heard, is_handled, run.owns_process], daemon=True).start()
        earlier_handler = signal.signal(WAKE_SIGNAL, lambda number, frame: None)
        run.cleanup.callback(signal.signal, WAKE_SIGNAL, earlier_handler)
        for number in signals_to_catch():
            earlier_handler = signal.signal(number, self.handler)
            run.cleanup.callback(signal.signal, number, earlier_handler)

    def _is_handled(self, run: Run, number: int) -> bool:
        """Or not ours to handle: another plugin has taken the signal over, or the run has ended."""
        return run.wants_stop == "preempted" or signal.getsignal(number) is not self.handler

    def _stop(self, run: Run, received: signal.Signals) -> None:
        if received == self.received == signal.SIGINT and not run.owns_process:  # where `listen` may not exit
            raise KeyboardInterrupt("The run was stopped before it saved. The same call goes on from a checkpoint.")
        self.received = self.received or received
        if run.wants_stop == "preempted":
            return
        run.request_stop("preempted")
        if not self.training:  # nothing to save yet, and the next vote may be minutes away
            raise Interrupted(f"{received.name} came before training began. Run the same command to go on.")
        if run.rank == 0:
            hint = " Ctrl-C again quits." if received == signal.SIGINT else ""
            with contextlib.suppress(OSError):  # the same signal may have ended the reader
                # Not print, which the signal may have interrupted.
                os.write(2, f"\n{received.name}: saving after this pass.{hint}\n".encode())

    def on_start(self, run: Run) -> None:
        self.training = True

    def on_end(self, run: Run, status: str) -> None:
        self.training = True  # a signal must not interrupt the other plugins' on_end


@contextlib.contextmanager
def interruption_as_preemption() -> Iterator[None]:
    try:
        yield
    except Interrupted as interruption:
        raise Preempted(str(interruption)) from None


def listen(heard: socket.socket, is_handled: Callable[[int], bool] | None = None, may_exit: bool = True) -> None:
    """A thread, since handlers don't run while a collective hangs. torchrun passes a second Ctrl-C on as SIGTERM."""
    interrupted = False
    with heard:
        while received := heard.recv(1):
            number = received[0]
            if may_exit and interrupted and number in (signal.SIGINT, signal.SIGTERM):
                os._exit(130)
            if number == signal.SIGINT:
                interrupted = True
            if is_handled and number in STOP_SIGNALS:
                threading.Thread(target=wake_main_thread, args=[number, is_handled], daemon=True).start()


def wake_main_thread(number: int, is_handled: Callable[[int], bool]) -> None:
    """Python runs handlers between bytecodes, so a signal just before a blocking call would wait for its end."""
    main_thread = threading.main_thread().ident
    assert main_thread
    time.sleep(WAKE_SECONDS)
    while not is_handled(number):
        signal.pthread_kill(main_thread, WAKE_SIGNAL)
        time.sleep(WAKE_SECONDS)
