"""The stages of setting a run up, in the order in which train.py calls them. Each fills in its part of the Run."""

import math
from collections.abc import Sequence

from torch import Tensor

from loratrain import InputError, compat, data, pretrained
from loratrain.backends import BACKENDS, devices
from loratrain.backends.base import Backend
from loratrain.backends.ranks import same_on_all_ranks
from loratrain.checkpoint.format import Checkpoint
from loratrain.plugins import Hooks, Run, _checkpoints, _context_parallel, _loading, _optimizer, score
from loratrain.prepare.dataset import prepare
from loratrain.prepare.hub import Repository
from loratrain.prepare.origin import Origin

USUAL_MICRO_TOKENS = 1024  # for auto, where the memory plugin is left out


def check_settings(run: Run, hook: Hooks) -> None:
    for notice in (*run.config.notices(), *hook.notices()):
        run.log(f"notice: {notice}")
    run.origin = Origin(run.config)
    shape = None if hook.is_implemented("build_model") else _loading.check_family(run)
    _context_parallel.check(run.config, run.world_size, shape)


def choose_backend(run: Run, hook: Hooks) -> Backend:
    kind = BACKENDS[run.config.backend]
    backend = kind(run.config, run.place(), lambda weights: _optimizer.build(run, hook, weights))
    if hook.is_implemented("on_gradients"):
        backend.check_gradient_access()
    run.base_shards = backend.base_shards
    return backend


def prepare_data(run: Run, hook: Hooks) -> None:
    config = run.config
    if config.data.stream and not config.max_steps:
        raise InputError("--data.stream can't know how long an epoch is. Give --max-steps.")
    run.dataset = prepare(config, run.origin)
    if not same_on_all_ranks(run.dataset.fingerprint()):
        raise InputError("The nodes prepared different tokens. Give each the same data, flags and loratrain.")
    if run.dataset.stream:
        run.dataset.stream.check_length(run.world_size)
    run.log("\n".join(run.dataset.report))
    if not run.dataset.val:
        for name in hook.implementers("build_metrics"):
            run.log(f"notice: the plugin {name} adds validation metrics, and there are no validation rows.")

    run.total_steps = count_steps(run)


def count_steps(run: Run) -> int:
    config = run.config
    _, jobs = run.part
    batches = data.steps_per_epoch(run.dataset.train.epoch_length(), config.batch_size * jobs)
    steps = config.epochs * (batches * run.task.steps_per_batch)
    return config.max_steps or max(1, math.ceil(round(steps, 6)))  # 0.1 * 30 is a little over 3


def assemble_model(run: Run, hook: Hooks) -> pretrained.Network:
    network = _loading.assemble(run, hook)
    note_sizes(run, network)
    _checkpoints.record_identity(run, hook, network)
    if scoring := score.in_use(run.config):
        scoring.plan_training(run)
    return network


def note_sizes(run: Run, network: pretrained.Network) -> None:
    run.architecture = network.shape
    _context_parallel.check(run.config, run.world_size, network.shape)
    run.adapter_weights = sum(weight.numel() for weight in network.trainable().values())
    run.has_dora = bool(network.adapter and network.adapter.dora)
    run.table_weights = network.table_weights()


def choose_compute(run: Run, hook: Hooks, network: pretrained.Network, resumed: Checkpoint | None) -> None:
    """Decides all that is auto, and notes it in the result."""
    config = run.config
    chosen = run.result["chosen"]
    run.state = compat.with_todays_weight_names(resumed.state["plugins"], run.architecture) if resumed else {}
    run.resumed_result = resumed.state["result"] if resumed else None
    if resumed and config.precision == "auto":
        chosen["precision"] = devices.precision_on_resume(resumed.state["result"]["chosen"], chosen, run.log)
        run.dtype = pretrained.DTYPES[chosen["precision"]]

    take_memory_flags(run)
    _loading.choose_compute(run, network)
    hook("on_plan")  # the memory plugin fits those to the device, where they are auto

    chosen["attention"] = run.attention
    chosen["micro_tokens"] = run.micro_tokens
    chosen["checkpoint_layers"] = run.checkpoint_layers
    chosen["tile_tokens"] = run.tile_tokens
    chosen["offloaded_layers"] = run.offloaded_layers
    chosen["kernels"] = "triton" if run.kernels else "torch"
    chosen["triton_kernels"] = sorted(run.kernels)


def take_memory_flags(run: Run) -> None:
    """Sets what the user has given, and for auto what takes the least time."""
    config, shape = run.config, run.architecture
    run.micro_tokens = USUAL_MICRO_TOKENS if config.micro_tokens == "auto" else config.micro_tokens

    offloads = config.offload_activations
    if offloads and (reason := _why_nothing_is_offloaded(run)):
        run.log(f"notice: --offload-activations has no effect: {reason}.")
        offloads = False
    if config.checkpoint_layers == "auto":
        run.checkpoint_layers = shape.layers if offloads else 0
    elif config.checkpoint_layers == "all":
        run.checkpoint_layers = shape.layers
    else:
        run.checkpoint_layers = config.checkpoint_layers
    run.offloaded_layers = min(run.checkpoint_layers, shape.layers) if offloads else 0

    run.tile_tokens = 0 if config.tile_tokens == "auto" else config.tile_tokens
    if run.tile_tokens and not shape.has_our_layers:
        run.log("notice: --tile-tokens has no effect: only the built-in families are tiled.")
        run.tile_tokens = 0
    elif run.tile_tokens and not shape.can_tile():
        count = sum(not block.can_tile() for block in shape.blocks)
        run.log(f"notice: --tile-tokens has no effect on {count} layer(s) with a forward of their own.")


def _why_nothing_is_offloaded(run: Run) -> str | None:
    if not run.architecture.has_our_layers:
        return "only the built-in families offload"
    if run.config.checkpoint_layers == 0:
        return "only a checkpointed layer offloads its input, and --checkpoint-layers is 0"
    if run.device.type != "cuda":
        return "on a CPU, the activations are in host memory already"
    return None


def sources(run: Run) -> list[Repository]:
    """What the run reads its weights from."""
    origins = [run.origin, *run.task.other_models(run).values()]
    return [source for origin in origins for source in (origin.base, origin.adapter) if source]


def wrap(run: Run, hook: Hooks, network: pretrained.Network, backend: Backend) -> None:
    def get_weights(names: Sequence[str]) -> list[Tensor]:
        return backend.get([backend.own_name(name) for name in names], "weight")

    _loading.make_ready(run, hook, network)
    _context_parallel.check_model(run.config, network.model)
    stays_narrow = run.base_dtype not in (None, run.dtype)
    backend.base_dtype = None if stays_narrow else run.dtype  # a cast would round the base's few fp32 vectors
    backend.wrap(network.model)
    run.backend = backend
    run.model = backend.model
    run.own_weights = backend.own_weights
    run.get_weights = get_weights
    loader = _loading.loader(run, run.dataset.encoder.max_length)
    run.loader = _context_parallel.splitting(loader, run.config.context_parallel)


def announce(run: Run) -> None:
    config = run.config
    how = f"{config.backend} on {run.world_size} x {run.device.type}, {run.result['chosen']['precision']}"
    if config.context_parallel > 1:
        how += f", each row over {config.context_parallel} ranks"
    if config.quant.type != "none":
        how += f", {config.quant.type} base"
    run.log(f"Training {run.adapter_weights:,} weights in {run.total_steps:,} steps: {how}.\nFolder: {run.folder}")
