"""Keeps a closed, full or stalled stdout or stderr from ending a run, or holding it up.

The descriptors themselves are pointed at a relay, so this holds for every writer: a plugin, a library in C, a child
process. The relay is a process and not a thread, so that what is written just before a crash gets out.
"""

import contextlib
import io
import os
import subprocess
import sys
import termios
import tty
from collections.abc import Iterator
from pathlib import Path

DRAIN_SECONDS = 2  # how long the end waits for a relay. One that takes longer goes on by itself


@contextlib.contextmanager
def relayed() -> Iterator[None]:
    """Inside, no write to stdout or stderr fails or waits."""
    _open_missing_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
            stream.reconfigure(errors="backslashreplace")  # a character that the locale lacks is no error either
    groups = [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]  # one relay keeps the order of their lines
    with contextlib.ExitStack() as stack:
        for descriptors in groups:
            stack.enter_context(_through_a_relay(descriptors))
        stack.callback(sys.stdout.flush)
        stack.callback(sys.stderr.flush)
        yield


def _open_missing_streams() -> None:
    """After `>&-`, the next file that is opened would get descriptor 1, and all that is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stdout is None:
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    if sys.stderr is None:
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115


@contextlib.contextmanager
def _through_a_relay(descriptors: tuple[int, ...]) -> Iterator[None]:
    """The descriptors must all lead to one file."""
    original = os.dup(descriptors[0])
    if os.isatty(original):  # writers must still see a terminal
        reader, writer = os.openpty()
        tty.setraw(writer)
        termios.tcsetwinsize(writer, termios.tcgetwinsize(original))
    else:
        reader, writer = os.pipe()
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_relay.py"))]
    relay = subprocess.Popen(command, stdin=reader, stdout=original, stderr=subprocess.DEVNULL, start_new_session=True)
    for descriptor in descriptors:
        os.dup2(writer, descriptor)
    os.close(reader)
    os.close(writer)
    try:
        yield
    finally:
        for descriptor in descriptors:
            os.dup2(original, descriptor)
        os.close(original)
        with contextlib.suppress(subprocess.TimeoutExpired):
            relay.wait(DRAIN_SECONDS)
