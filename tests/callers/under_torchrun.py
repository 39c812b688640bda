"""Each of torchrun's ranks calls fit: once with a folder that only rank 0 finds unusable, and then twice.

torchrun --nproc-per-node 2 under_torchrun.py MODEL CHATS
"""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import loratrain

keys = {"model": {"name": sys.argv[1]}, "data": {"path": sys.argv[2]}, "max_steps": 4, "batch_size": 4}
seen = []
try:
    loratrain.fit(**keys, output_dir=Path(sys.argv[2], "run"))
except loratrain.InputError as error:
    seen.append(str(error))
seen.append(loratrain.fit(**keys, output_dir="own", backend="fsdp").metrics)

dist.init_process_group("gloo")
seen.append(loratrain.fit(**keys, output_dir="theirs", ranks=2).metrics)
dist.barrier()
dist.destroy_process_group()
Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
