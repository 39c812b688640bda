"""Loads a model whole on one device, to be run and not trained."""

from collections.abc import Sequence

import torch

from loratrain import lora, pretrained, tuning
from loratrain.config import parse
from loratrain.data import Loader
from loratrain.plugins import Hooks, Run
from loratrain.prepare.examples import Example
from loratrain.prepare.origin import Origin


def load(run: Run) -> None:
    """Sets `run.model` and `run.loader`."""
    config, network = run.config, pretrained.assemble(run, Hooks(run), training=False)
    run.architecture, fast = network.shape, config.speed.fused
    run.attention, run.kernels = tuning.proven_attention(run, network.model), tuning.choose_kernels(run, network.model)
    network.model.configure(dtype=run.dtype, fast=fast, attention=run.attention, checkpoint_layers=0)
    tuning.use_kernels(network.model, run.kernels)
    lora.settle(network.model.modules(), run.dtype, run.device, run.device)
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
