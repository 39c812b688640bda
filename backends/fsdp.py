"""FSDP2: each rank holds some rows of every weight, as a DTensor, and a block is gathered while it computes."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loratrain import InputError, optim, pretrained
from loratrain.backends import muon, optimizer_trial
from loratrain.backends.base import Backend, OptimizerBuilder
from loratrain.backends.ranks import Ranks, ranks_on_this_node
from loratrain.config import Config, Fsdp
from loratrain.pretrained.weights import modules_outside_blocks, start_magnitudes


def mesh_layout(flags: Fsdp, world_size: int, ranks_on_node: Callable[[], int]) -> tuple[int, ...]:
    """(shards,), or (replicas, shards)."""
    if flags.strategy != "hybrid":
        return (world_size,)
    shards = flags.shard_size or ranks_on_node()
    if world_size % shards:
        raise InputError(f"--fsdp.shard-size {shards} must divide the number of ranks, {world_size}.")
    return world_size // shards, shards


class FSDP(Backend):
    def __init__(self, config: Config, ranks: Ranks, build_optimizer: OptimizerBuilder) -> None:
        super().__init__(config, ranks, build_optimizer)
        self.layout = mesh_layout(config.fsdp, ranks.world_size, ranks_on_this_node)
        self.base_shards = self.layout[-1]

    def place(self, model: Any) -> None:
        from torch.distributed.fsdp import fully_shard

        options = self._sharding_options()
        self.blocks = list(model.blocks)
        # The root unit stays gathered for a whole pass, and this table is read once and may be half of the model.
        layer_embeddings = getattr(model, "layer_embeddings", None)
        self.large_tables = [layer_embeddings.table] if layer_embeddings else []
        start_magnitudes(modules_outside_blocks(model, self.blocks), self.base_dtype)
        with _parameters_start_frozen():
            for block in self.blocks:
                self.materialise(block)
                fully_shard(block, **options)
            table_options: dict[str, Any] = options | {"reshard_after_forward": True}
            for table in self.large_tables:
                fully_shard(table, **table_options)
            fully_shard(model, **options)  # the embeddings straight from their file; only the shards are cast
            model._apply(self._as_stored)
        for block, following in itertools.pairwise(self.blocks):  # backward prefetches by itself
            block.set_modules_to_forward_prefetch([following])

    def _sharding_options(self) -> dict[str, Any]:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import CPUOffloadPolicy

        device_type = self.ranks.device.type
        names = ("shard",) if len(self.layout) == 1 else ("replicate", "shard")
        self.mesh = init_device_mesh(device_type, self.layout, mesh_dim_names=names)
        options: dict[str, Any] = {
            "mesh": self.mesh,
            "reshard_after_forward": self.config.fsdp.strategy != "grad_op",
        }
        if self.config.fsdp.cpu_offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device_type == "cuda")
        return options

    def close(self) -> None:
        """DTensor's caches keep the mesh for ever, and that would keep its groups' threads and sockets."""
        if hasattr(self, "mesh"):
            getattr(self.mesh, "_pg_registry", {}).clear()

    def _as_stored(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor
        return tensor.to(pretrained.stored_dtype(tensor, self.base_dtype))

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        super().check_optimizer(optimizer)
        optimizer_trial.check_dtensors(optimizer)

    def muon_layout(self) -> muon.Layout:
        """Rows are shared out as `gather` says. A replica's ranks join its matrices among themselves."""
        parts: dict[Tensor, list[muon.Part]] = {}
        for name in self.muon_names:
            weight, shape = self.trainable[name], self.shapes[name]
            full_shard = math.ceil(shape[0] / self.base_shards) * shape[1:].numel()
            start = self.mesh.get_local_rank("shard") * full_shard
            parts[weight] = [muon.Part(shape, start, optim.local(weight).numel())]
        return muon.Layout(parts, self.mesh.get_group("shard"))

    def gather(self, tensors: list[Any]) -> list[Tensor]:
        """In one collective. Ranks have equally many of a tensor's rows; the last have fewer, and are padded."""
        if not tensors:
            return []
        sizes = [math.ceil(len(tensor) / self.base_shards) * tensor.shape[1:].numel() for tensor in tensors]
        padded = []
        for tensor, size in zip(tensors, sizes, strict=True):
            shard = tensor.to_local().flatten().to(self.ranks.device)
            padded.append(nn.functional.pad(shard, (0, size - len(shard))))
        own = torch.cat(padded)
        of_all_ranks = own.new_empty(self.base_shards, len(own))
        dist.all_gather(list(of_all_ranks), own, tensors[0].device_mesh.get_group("shard"))
        return [
            shards.flatten()[: tensor.numel()].view(tensor.shape)
            for shards, tensor in zip(of_all_ranks.split(sizes, dim=1), tensors, strict=True)
        ]

    def fill(self, tensor: Any, values: Tensor) -> None:
        tensor.to_local().copy_(optim.laid_out_like(tensor, values).to_local())

    def gathered_bytes(self) -> int:
        return sum(weight.numel() * weight.itemsize for weight in self.model.parameters())

    def reshard(self) -> None:
        for module in (self.model, *self.large_tables, *self.blocks):
            module.reshard()

    def keep_gathered(self, keep: bool) -> None:
        for module in (self.model, *self.large_tables, *self.blocks):
            usually_reshards = self.config.fsdp.strategy != "grad_op" or module in self.large_tables
            module.set_reshard_after_forward(usually_reshards and not keep, recurse=False)
        if not keep:
            self.reshard()


@contextlib.contextmanager
def _parameters_start_frozen() -> Iterator[None]:
    """torch 2.11 makes each shard a Parameter that needs a gradient, and only then freezes it, which quantised
    bytes don't survive. Within this, `requires_grad` is False by default."""
    constructor = nn.Parameter.__new__
    defaults = constructor.__defaults__
    constructor.__defaults__ = (None, False)
    try:
        yield
    finally:
        constructor.__defaults__ = defaults
