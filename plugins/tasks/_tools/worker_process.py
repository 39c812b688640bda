"""Carries out tool calls: python worker_process.py SOCKET. workers.py starts it, and it imports nothing of loratrain.

In: (sys.path, the tools' sources by name), and then (name, arguments) for each call.
Out, for each call: None as it begins, then (the kind of its failure or None, text). No name only loads the tools.
"""

import asyncio
import fcntl
import functools
import importlib.util
import inspect
import os
import pickle
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any


def end_with_the_trainer() -> None:
    """Our input closes when the trainer ends. The kernel then kills this process group, whatever it is busy with."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


@functools.cache
def import_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"loratrain_tools_{Path(path).stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load(source: tuple[str, str] | bytes) -> Any:
    if isinstance(source, bytes):
        return pickle.loads(source)
    path, name = source
    return getattr(import_file(path), name)


def as_text(result: Any) -> str:
    """As in TRL: a list of text parts is a message's content, and anything else goes through `str`."""
    is_parts = isinstance(result, list) and all(isinstance(part, dict) for part in result)
    if is_parts and {part.get("type") for part in result} == {"text"}:
        return "".join(part["text"] for part in result)
    return str(result)


def outcome(call: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> tuple[str | None, str]:
    try:
        result = call()
        if inspect.isawaitable(result):
            result = loop.run_until_complete(result)
        return None, as_text(result)
    except BaseException as error:  # exit() too
        return type(error).__name__, str(error) or type(error).__name__


def serve(trainer: Connection) -> None:
    sys.path[:], sources = trainer.recv()
    loop = asyncio.new_event_loop()  # one for all calls, since a tool's clients stay bound to it
    asyncio.set_event_loop(loop)
    tools: dict[str, Any] = {}

    def call(name: str, arguments: dict[str, Any]) -> Any:
        if not tools:  # here, so that the trainer gets the error of one that does not load
            tools.update({each: load(source) for each, source in sources.items()})
        trainer.send(None)
        return tools[name](**arguments) if name else ""

    while True:
        try:
            name, arguments = trainer.recv()
        except EOFError:
            return
        trainer.send(outcome(functools.partial(call, name, arguments), loop))


if __name__ == "__main__":
    end_with_the_trainer()
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)  # or a program that a tool starts would hide this process's end
    serve(Connection(descriptor))
