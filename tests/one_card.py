"""many_runs.py with all ranks on the first card. NCCL refuses that, so their tensors go over gloo."""

import os
import runpy
from pathlib import Path

import torch.distributed as dist

os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
dist.init_process_group("gloo")
runpy.run_path(str(Path(__file__).with_name("many_runs.py")))
