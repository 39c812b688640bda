"""Each of torchrun's ranks calls fit: once with a folder that only rank 0 finds unusable, and then three times.

torchrun --nproc-per-node 2 under_torchrun.py MODEL CHATS
"""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import loratrain
from loratrain.plugins import Plugin

KEPT = []


class Keeper(Plugin):
    all_ranks = True

    def on_start(self, run):
        KEPT.append(run)


def gloo_threads():
    """A group's workers end with it."""
    return sum("pt_gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))


keys = {"model": {"name": sys.argv[1]}, "data": {"path": sys.argv[2]}, "max_steps": 4, "batch_size": 4}
seen = []
try:
    loratrain.fit(**keys, output_dir=Path(sys.argv[2], "run"))
except loratrain.InputError as error:
    seen.append(str(error))
seen.append(loratrain.fit(**keys, output_dir="own", backend="fsdp").metrics)

dist.init_process_group("gloo")
seen.append(loratrain.fit(**keys, output_dir="theirs", ranks=2).metrics)
before = gloo_threads()
loratrain.fit(**keys, output_dir="split", context_parallel=2, plugins=[Keeper()])
assert gloo_threads() == before > 0, "the group that split the rows is still there"
dist.barrier()
dist.destroy_process_group()
Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
