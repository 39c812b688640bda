"""A program that calls fit and load in every way that sets something, and checks after each that nothing is left.

python alone.py MODEL CHATS
"""

import asyncio
import atexit
import contextlib
import csv
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import time
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

import loratrain
from loratrain import families, redaction
from loratrain.plugins import Plugin
from loratrain.plugins.memory import _host
from loratrain.prepare import objects

MODEL, CHATS = sys.argv[1:]
ROWS = [json.loads(line) for line in Path(CHATS).read_text().splitlines()]
FAMILY = """
from loratrain.families import register
from loratrain.families.llama import Llama

@register
class Mine(Llama):
    model_type = "llama"
"""


def of_each_thread(name):
    for file in Path("/proc/self/task").glob(f"*/{name}"):
        with contextlib.suppress(OSError):  # it is just ending
            yield file.read_text()


def snapshot():
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    return {
        "environment": dict(os.environ),
        "handlers": [wakeup, *map(signal.getsignal, signal.valid_signals())],
        "threads": threading.enumerate(),
        "gloo's threads": [name for name in of_each_thread("comm") if "gloo" in name],
        "children": "".join(of_each_thread("children")),
        "groups": list(dist.distributed_c10d._world.pg_map),
        "sys": [sys.stdout, sys.stderr, sys.excepthook, list(sys.path)],
        "random": [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()],
        "kernels": [torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()],
        "logging": [list(logging.root.handlers), logging.root.level, logging.getLogger("DeepSpeed").level],
        "warnings": list(warnings.filters),
        "libraries": [csv.field_size_limit(), tqdm.monitor_interval, tqdm.monitor],
        "ours": [
            set(redaction._variables),
            dict(redaction._url_parts),
            dict(families.FAMILIES),
            dict(objects._present),
        ],
        "atexit": list(at_exit),
    }


class Probe(Plugin):
    def __init__(self, action=lambda run: None):
        self.action = action

    def on_model(self, run, model):
        models.append(weakref.ref(model))

    def on_step(self, run, metrics):
        self.action(run)


@contextlib.contextmanager
def nothing_left(name):
    before = snapshot()
    yield
    after = snapshot()
    for key in before:
        assert after[key] == before[key], f"{name}: {key} was {before[key]!r:.500}, and is {after[key]!r:.500}"
    print(f"clean: {name}")
    gc.freeze()  # or each call's collection walks through all of torch


def fit(action=lambda run: None, rows=ROWS, plugins=(), **keys):
    keys = {"model": {"name": MODEL}, "max_steps": 2, "batch_size": 4, "fresh": True} | keys
    return loratrain.fit(data={"path": rows}, plugins=[Probe(action), *plugins], **keys)


def losses(outcome):
    return [row["loss"] for row in outcome.metrics if "loss" in row]


def interrupt(run):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.05)


async def reward(completion):
    return await asyncio.to_thread(len, completion) + random.random() + np.random.rand()


def note_at_exit(function, *arguments, register=atexit.register, **keywords):
    """A library's own, from its import, are its own."""
    if sys._getframe(1).f_globals["__name__"].startswith("loratrain"):
        at_exit.append(function)
    return register(function, *arguments, **keywords)


def forget_at_exit(function, unregister=atexit.unregister):
    at_exit[:] = [other for other in at_exit if other != function]
    unregister(function)


models = []
at_exit = []
atexit.register, atexit.unregister = note_at_exit, forget_at_exit
sys.modules[_host.__package__].keep_freed_memory = lambda: pytest.fail("mallopt can't be undone")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
Path(".env").write_text("PLANTED=planted-secret")
Path("train.yaml").write_text("notes: ${PLANTED} https://example.invalid/?key=planted")
Path("family.py").write_text(FAMILY)
Path("rows.csv").write_text("prompt,response\n" + "".join(f"the cat {n},yes\n" for n in range(8)))

with nothing_left("first"):
    first = fit(config="train.yaml", plugins=["family.py"], speed={"threads": 2}, deterministic=True)
assert not {"datasets", "transformers"} & sys.modules.keys()

with nothing_left("bad input"), pytest.raises(loratrain.InputError):
    fit(rows="rows.csv", lora={"targets": "none"})
with nothing_left("failure"), pytest.raises(ZeroDivisionError) as kept:  # as a notebook keeps its traceback
    fit(lambda run: run.request_save() or (run.step == 2 and 1 / 0), backend="fsdp")

torch.set_default_dtype(torch.float64)
for name, keys in [("deepspeed", {}), ("fsdp", {}), ("deepspeed", {"deepspeed": {"stage": 3}})]:
    with torch.inference_mode(), nothing_left(name):
        assert losses(fit(backend=name, **keys)) == pytest.approx(losses(first), rel=1e-5)
    assert models[-1]() is None
torch.set_default_dtype(torch.float32)

with nothing_left("an async reward"):
    fit(task="grpo", grpo={"reward": reward, "samples": 2, "max_tokens": 2}, max_steps=1)
with nothing_left("an interrupt"), pytest.raises(KeyboardInterrupt, match="has saved step 1"):
    fit(interrupt)
with nothing_left("two interrupts"), pytest.raises(KeyboardInterrupt, match="before it saved"):
    fit(lambda run: interrupt(run) or interrupt(run), seed=1)
with nothing_left("the watchdog"), pytest.raises(loratrain.RunError, match="Training is stuck"):
    fit(lambda run: time.sleep(60), watchdog={"minutes": 0.02})
with nothing_left("load"):
    assert loratrain.load(first.folder, speed={"threads": 2}).generate("a", max_tokens=2, temperature=1) is not None

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
while len(snapshot()["gloo's threads"]) < 3:  # each takes its name once it runs
    time.sleep(0.01)
with nothing_left("the program's group"):
    assert losses(fit(backend="deepspeed")) == pytest.approx(losses(first), rel=1e-5)
dist.barrier()
dist.destroy_process_group()
print("done")
