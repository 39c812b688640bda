"""A run's model: putting it together, and choosing how this machine computes it.

This is where the values that the lower layers need are taken out of the `Run`.
"""

import functools
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from loratrain import InputError, families, pretrained, printable, tuning
from loratrain.config import Config, Model, Quant
from loratrain.data import Loader, Step
from loratrain.model import Architecture
from loratrain.plugins import Hooks, Plugin, Run, _earlier_runs
from loratrain.plugins.transformers import Transformers
from loratrain.prepare.examples import Example
from loratrain.prepare.origin import Origin
from loratrain.prepare.storage import cache_root
from loratrain.pretrained import Network
from loratrain.pretrained.assembly import Assembly

INFERENCE_TOKENS = 2048  # in a pass, under --micro-tokens auto


def check_family(run: Run) -> Architecture:
    """Refuses a model that the decoder lacks, before the data is prepared."""
    origin = run.origin
    shape = families.read_architecture(origin.settings, origin.base.name)
    if origin.rope_factor != 1:
        families.check_extended(shape, origin.stored_settings, origin.base.name)
    return shape


def assemble(run: Run, hook: Hooks, checkpoint: Path | None = None, training: bool = True) -> Network:
    """The base and what is trained on it: fresh, from --model.adapter, or from a checkpoint. Reads no base weight."""
    config = run.config
    starts_training = training and not checkpoint

    def warn(text: str) -> None:
        if run.rank == 0:
            print(f"warning: {printable(text)}", file=sys.stderr)

    uses_bitsandbytes = config.quant.type in ("nf4", "fp4") or (training and config.optim.type == "adamw8bit")
    if uses_bitsandbytes and run.device.type == "cuda":
        from loratrain.fused import bnb

        bnb.require_its_library()
    _ = run.origin.tokenizer  # it settles the vocabulary, which a plugin's model may need
    supplied = hook("build_model")
    network = Assembly(
        origin=run.origin,
        head=run.task.head(run) if training else run.origin.head,
        training=training,
        warn=warn,
        supplied=supplied[0] if supplied else None,
        checkpoint=checkpoint,
        revise=functools.partial(_earlier_runs.as_begun, run) if starts_training else None,
        notice=lambda text: run.log(f"notice: {printable(text)}"),
    ).build()
    refuse_overflow(run, network)
    if starts_training and run.rank == 0:  # each checkpoint carries these, whatever becomes of their file
        network.frozen_tables = {key: values.clone() for key, values in network.frozen_tables.items()}
    return network


def refuse_overflow(run: Run, network: Network) -> None:
    if network.shape.overflows_fp16 and run.config.precision == "auto" and run.dtype == torch.float16:
        raise InputError("This model's activations overflow in fp16, and the card has no bf16. Use --precision fp32.")


def has_only_built_ins(config: Config) -> bool:
    """Whether the task and all plugins are ours. Other code may count on fp32 weights, or write to them unseen."""
    return all(type(plugin).__module__.startswith("loratrain.plugins.") for plugin in config.sections(Plugin).values())


def choose_compute(run: Run, network: Network) -> None:
    """Sets `run.attention`, `run.kernels` and `run.base_dtype`. All ranks must call this."""
    _choose_kernels(run, network)
    run.base_dtype = base_dtype(run, network)


def _choose_kernels(run: Run, network: Network) -> None:
    def notice(text: str) -> None:
        if run.trains:
            run.log(f"notice: {printable(text)}")
        elif run.rank == 0:  # the other commands' output is data
            print(f"notice: {printable(text)}", file=sys.stderr)

    config = run.config
    cache = cache_root(config.data)
    tuner = tuning.Tuner(network.model, config.speed, run.device, run.dtype, run.world_size, cache, notice)
    run.attention = tuner.attention(config.deterministic)
    run.kernels = tuner.kernels()


def base_dtype(run: Run, network: Network) -> torch.dtype:
    """What the frozen weights are kept in.

    On a CPU, those of a half-precision file stay so under fp32, and each is widened for its product: the same
    numbers in half the memory.
    """
    in_fp32_on_a_cpu = run.device.type == "cpu" and run.dtype == torch.float32 and run.config.speed.fused
    samples = run.task.growth[1] > 0  # it would widen them all for every token
    if not in_fp32_on_a_cpu or samples or not has_only_built_ins(run.config):
        return run.dtype
    return tuning.narrow_base_dtype(network.model) or run.dtype


def make_ready(run: Run, hook: Hooks, network: Network) -> None:
    """Lets the plugins at the model, and then tells it how it is computed."""
    planned = network.trainable().keys()
    hook("on_model", network.model)
    added = [name for name in network.trainable() if name not in planned]
    if added and network.has_adapter:
        raise InputError(f"A plugin made {added[0]} trainable, which no adapter would hold. Use --lora.full-modules.")
    _configure(run, network.model, run.checkpoint_layers)
    if run.tile_tokens or run.offloaded_layers:
        _configure_long_rows(run, network.model)
    run.base_dtype = base_dtype(run, network)  # again, since a plugin may have changed the model


def _configure(run: Run, model: Any, checkpoint_layers: int) -> None:
    fast = run.config.speed.fused
    model.configure(dtype=run.dtype, fast=fast, attention=run.attention, checkpoint_layers=checkpoint_layers)
    tuning.use_kernels(model, run.kernels)


def _configure_long_rows(run: Run, model: Any) -> None:
    """The plan went by the architecture, but a plugin may have supplied the model, or changed its blocks."""
    consequence = "A pass may need more memory than was planned."
    if not hasattr(model, "configure_long_rows"):
        run.log(f"notice: a plugin's network is neither tiled nor offloaded. {consequence}")
        return
    model.configure_long_rows(tile_tokens=run.tile_tokens, offloaded_layers=run.offloaded_layers)
    blocks = zip(run.architecture.blocks, model.blocks, strict=False)
    changed = sum(planned.can_tile() and not block.can_tile() for planned, block in blocks)
    if run.tile_tokens and changed:
        run.log(f"notice: {changed} layer(s) that a plugin has changed are not tiled. {consequence}")


def loader(run: Run, max_length: int) -> Loader:
    shape = run.architecture
    share_prefix = run.config.shares_prefix and shape.can_share_prefix(max_length)
    return Loader(run.rank, run.world_size, run.device, run.micro_tokens, share_prefix, shape.flops, shape.pads_rows)


def remaining_steps(run: Run, position: dict[str, Any] | None, source: Loader | None = None) -> Iterator[Step]:
    """The batches that are yet to be drawn. A task that makes several steps of each keeps the one that it is at."""
    config, dataset = run.config, run.dataset
    source = source or run.loader
    uses = run.task.steps_per_batch
    batches = range(math.ceil(run.step / uses), math.ceil(run.total_steps / uses))
    if dataset.stream:
        return source.streamed(dataset.stream, config.batch_size, position, batches, run.part)
    return source.training(dataset.train, config.batch_size, config.data_seed, batches, run.part)


def load(run: Run) -> None:
    """Loads the model whole on one device, to be run and not trained. Sets `run.model` and `run.loader`."""
    config = run.config
    network = assemble(run, Hooks(run), training=False)
    run.architecture = network.shape
    _choose_kernels(run, network)
    _configure(run, network.model, checkpoint_layers=0)
    pretrained.materialise(network.model.modules(), run.dtype, run.device, run.device)
    run.model = network.model.eval()
    run.micro_tokens = INFERENCE_TOKENS if config.micro_tokens == "auto" else config.micro_tokens
    run.loader = loader(run, config.data.max_length or network.shape.max_positions)


@torch.no_grad()
def scores(run: Run, examples: list[Example]) -> torch.Tensor:
    """A classifier's outputs [examples, outputs], on one rank."""
    by_id = {}
    for batch in run.loader.step(examples).passes:
        for example, outputs in zip(batch.examples, run.model(batch).cpu(), strict=True):
            by_id[id(example)] = outputs
    return torch.stack([by_id[id(example)] for example in examples])


def beside(run: Run, model: Model, quant: Quant | None = None, plugins: Mapping[str, Plugin] | None = None) -> Run:
    """For a second model on this rank's device, which involves no other rank. `load` comes next."""
    config = Config(model=model, quant=quant or Quant())
    config.given = {"model.name", *(f"quant.{key}" for key in vars(config.quant) if quant)}
    vars(config).update(plugins or {})
    other = Run(config, run.folder, 0, 1, run.device, run.dtype, run.store, trains=False)
    other.origin = Origin(config)
    is_built_in = other.origin.settings.get("model_type") in families.FAMILIES
    if not is_built_in and not Hooks(other).is_implemented("build_model"):
        vars(config)["transformers"] = Transformers()
    return other
