"""A run's model: putting it together, and choosing how this machine computes it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from loratrain import lora, pretrained, tuning
from loratrain.arguments import parse
from loratrain.config import Config
from loratrain.data import Loader, Step
from loratrain.plugins import Hooks, Run
from loratrain.prepare.examples import Example
from loratrain.prepare.origin import Origin


def check_family(run: Run) -> None:
    """Refuses a model that the decoder lacks, before the data is prepared."""
    pretrained.read_architecture(run.origin.settings, run.origin.base.name)


def assemble(run: Run, hook: Hooks, checkpoint: Path | None = None, training: bool = True) -> pretrained.Network:
    return pretrained.assemble(run, hook, checkpoint, training)


def has_only_built_ins(config: Config) -> bool:
    return tuning.has_only_built_ins(config)


def choose_compute(run: Run, network: pretrained.Network) -> None:
    """Sets `run.attention`, `run.kernels` and `run.base_dtype`. All ranks must call this."""
    run.attention = tuning.proven_attention(run, network.model)
    run.kernels = tuning.choose_kernels(run, network.model)
    run.base_dtype = tuning.base_dtype(run, network.model)


def make_ready(run: Run, hook: Hooks, network: pretrained.Network) -> None:
    """Lets the plugins at the model, and then tells it how it is computed."""
    network.make_ready(run, hook, run.attention)
    run.base_dtype = tuning.base_dtype(run, network.model)  # again, since a plugin may have changed the model


def loader(run: Run, max_length: int) -> Loader:
    return Loader.of(run, max_length)


def remaining_steps(run: Run, position: dict[str, Any] | None) -> Iterator[Step]:
    return run.loader.remaining(run, position)


def load(run: Run) -> None:
    """Sets `run.model` and `run.loader`."""
    config, network = run.config, pretrained.assemble(run, Hooks(run), training=False)
    run.architecture, fast = network.shape, config.speed.fused
    run.attention, run.kernels = tuning.proven_attention(run, network.model), tuning.choose_kernels(run, network.model)
    network.model.configure(dtype=run.dtype, fast=fast, attention=run.attention, checkpoint_layers=0)
    tuning.use_kernels(network.model, run.kernels)
    lora.materialise(network.model.modules(), run.dtype, run.device, run.device)
    run.model = network.model.eval()
    run.micro_tokens = 2048 if config.micro_tokens == "auto" else config.micro_tokens
    run.loader = Loader.of(run, config.data.max_length or network.shape.max_positions)


@torch.no_grad()
def scores(run: Run, examples: list[Example]) -> torch.Tensor:
    """A classifier's outputs [examples, outputs], on one rank."""
    passes = run.loader.step(examples).passes
    found = {id(x): row for batch in passes for x, row in zip(batch.examples, run.model(batch).cpu(), strict=True)}
    return torch.stack([found[id(example)] for example in examples])


def beside(run: Run, flags: Sequence[str]) -> Run:
    """For a second model on this rank's device, which involves no other rank. `load` comes next."""
    other = Run(parse(flags), run.folder, 0, 1, run.device, run.dtype, run.store, trains=False)
    other.origin = Origin(other.config)
    if (
        other.origin.settings.get("model_type") not in pretrained.FAMILIES
        and "transformers" not in other.config.plugins
    ):
        return beside(run, [*flags, "--plugins", "transformers"])
    return other
