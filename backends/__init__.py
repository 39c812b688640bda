"""How ranks meet and share the work. `base.py` says what the loop needs; a library's quirks stay in its own file."""

from collections.abc import Callable

from loratrain.backends.base import Backend, OptimizerBuilder
from loratrain.backends.ddp import DDP
from loratrain.backends.deepspeed import DeepSpeed
from loratrain.backends.fsdp import FSDP
from loratrain.backends.ranks import Ranks
from loratrain.config import Config

BACKENDS: dict[str, Callable[[Config, Ranks, OptimizerBuilder], Backend]] = {
    "ddp": DDP,
    "fsdp": FSDP,
    "deepspeed": DeepSpeed,
}
