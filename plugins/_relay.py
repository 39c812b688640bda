"""A process that copies its input to its output, and goes on reading whatever becomes of that; see _output.py.

It imports only the standard library, so that it starts at once and stays small.
"""

import contextlib
import os
import queue
import select
import signal
import termios
import threading

BACKLOG_BYTES = 2**24  # kept for a reader that has stalled; what comes on top is dropped
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)  # as in signals.py


class Relay:
    def __init__(self) -> None:
        self.chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.received = 0
        self.sent = 0

    def receive(self) -> None:
        with contextlib.suppress(OSError):  # how a pseudo-terminal says that its other end is closed
            while chunk := os.read(0, 2**16):
                if self.received - self.sent < BACKLOG_BYTES:
                    self.received += len(chunk)
                    self.chunks.put(chunk)
        self.chunks.put(b"")  # the end

    def send(self) -> None:
        while chunk := self.chunks.get():
            with contextlib.suppress(OSError):  # the next is tried all the same: a full disk may get room again
                write_all(chunk)
            self.sent += len(chunk)
            with contextlib.suppress(termios.error):  # the progress bar follows the window's width
                termios.tcsetwinsize(0, termios.tcgetwinsize(1))


def write_all(chunk: bytes) -> None:
    while chunk:
        select.select([], [1], [])  # the output may be non-blocking
        written = os.write(1, chunk)
        chunk = chunk[written:]


if __name__ == "__main__":
    for number in STOP_SIGNALS:  # a scheduler may signal every process of a job
        signal.signal(number, signal.SIG_IGN)
    relay = Relay()
    threading.Thread(target=relay.receive).start()
    relay.send()
