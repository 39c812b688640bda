"""--context-parallel in a run: what it refuses, and which ranks split a pass between them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from loratrain import InputError
from loratrain.backends.ranks import PATIENCE
from loratrain.config import Config
from loratrain.data import Loader
from loratrain.layers import Mixer, zigzag
from loratrain.layers.tiling import has_forward_of
from loratrain.model import Architecture, Decoder
from loratrain.plugins.cuda_graphs import CudaGraphs
from loratrain.plugins.transformers import Transformers


def check(config: Config, world_size: int, shape: Architecture | None = None) -> None:
    """Refuses a run whose rows can't be split. It needs no process group, and checks the model if that is known."""
    ranks = config.context_parallel
    if ranks == 1:
        return
    if reason := obstacle(config, shape):
        raise InputError(f"--context-parallel {ranks} can't split rows {reason}")
    if world_size % ranks:
        raise InputError(
            f"--context-parallel {ranks} must divide the number of ranks, {world_size}. "
            f"Start a multiple of {ranks} ranks, or change the flag."
        )


def obstacle(config: Config, shape: Architecture | None = None) -> str | None:
    """Why no number of ranks could split this run's rows, and the remedy. None if they can."""
    if config.backend not in ("ddp", "fsdp"):
        return f"under --backend {config.backend}. Use --backend ddp or fsdp."
    if config.objective.growth[1]:
        return f"for --task {config.task}, which samples each answer whole on one rank. Leave the flag out."
    if config.sections(CudaGraphs):
        return "with the cuda_graphs plugin, whose recordings can't talk to other ranks. Leave one of them out."
    if config.sections(Transformers):
        return "with the transformers plugin, whose attention sees only one rank's tokens. Leave one of them out."
    if shape is None:
        return None
    if not shape.has_our_layers:
        return f"of {shape.family} as a plugin has built it, with layers of its own. Leave one of them out."
    return _unsplittable_layer(shape.family, shape.mixers)


def _unsplittable_layer(family: str, mixers: Sequence[Mixer]) -> str | None:
    for layer, mixer in enumerate(mixers):
        if not mixer.can_split():
            kind = type(mixer).__name__
            return f"of {family}: its layer {layer} ({kind}) needs a whole row on one rank. Leave the flag out."
    return None


def check_model(config: Config, model: Any) -> None:
    """Again, now that the plugins have had the model."""
    if config.context_parallel == 1:
        return
    reason: str | None = "of a model whose forward a plugin has replaced. Leave one of them out."
    if has_forward_of(Decoder, model):
        reason = _unsplittable_layer(model.shape.family, [block.attention for block in model.blocks])
    if reason:
        raise InputError(f"--context-parallel {config.context_parallel} can't split rows {reason}")


def splitting(loader: Loader, ranks: int) -> Loader:
    """The loader, with each pass split over so many neighbouring ranks, which as a rule share a node.

    All ranks must call this. The group is always a new one, so that keys don't queue behind the backend's collectives.
    """
    if ranks == 1:
        return loader
    group, _ = dist.new_subgroups(ranks, timeout=PATIENCE)
    return dataclasses.replace(loader, context_parallel=ranks, to_device=functools.partial(zigzag.split, group))
