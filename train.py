"""loratrain's one training loop. Reads in the order in which things happen.

    python train.py --data.path chats.jsonl
    torchrun --nproc-per-node 2 train.py --backend fsdp --data.path chats.jsonl

The batch is global: each rank sums its rows' losses, and the sum is divided by the count over all
ranks and passes. That is why the backend, the ranks and --micro-tokens don't move the loss curve.
"""

import atexit
import contextlib
import datetime
import functools
import importlib.util
import itertools
import math
import os
import sys
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

if not __package__:  # run as a file: this folder is the package, whatever its name, installed or not
    _spec = importlib.util.spec_from_file_location("loratrain", Path(__file__).resolve().with_name("__init__.py"))
    assert _spec and _spec.loader
    sys.modules["loratrain"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["loratrain"])

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors; torch reads it once
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")  # each size of pass adds its own, at 0.2 MB each
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")  # torch's own cache of the same
if "PYTORCH_ALLOC_CONF" not in os.environ:  # no two passes are of one size, which would fragment a card's memory
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import loratrain
from loratrain import InputError, Preempted, RunError, data, lora, optim, pretrained, user_path
from loratrain.arguments import parse
from loratrain.backends.ranks import from_rank, true_on_all_ranks
from loratrain.checkpoint.finding import find
from loratrain.checkpoint.folder import RunFolder, naming_a_full_disk
from loratrain.checkpoint.format import Checkpoint, Progress
from loratrain.checkpoint.identity import checksums, fingerprints
from loratrain.checkpoint.saving import Saver
from loratrain.config import Config, Deepspeed
from loratrain.fused import products
from loratrain.fused.projection import adapters_cast_once, forget_casts
from loratrain.plugins import STOP_STATUSES, Hooks, Run, _loading
from loratrain.plugins._output import relayed
from loratrain.prepare.dataset import Rows, prepare
from loratrain.prepare.encoding import read_json
from loratrain.prepare.origin import Origin
from loratrain.prepare.storage import cache_root, naming_the_path
from loratrain.pretrained.weights import Checksum

PATIENCE = datetime.timedelta(hours=2)  # for another rank, which may be downloading or tokenising
DEVICE_FILES = Path("/dev")
MAX_SKIPPED_STEPS = 5  # in a row, once fp16's loss scale can fall no further


# --- Ranks -----------------------------------------------------------------------------------------


def meet() -> dist.Store:
    """The key-value store that torchrun's ranks share. Plain `python train.py` is a world of one."""
    if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.setdefault("LOCAL_RANK", "0")  # a launcher that does not set these is taken to start one rank a node
    os.environ.setdefault("LOCAL_WORLD_SIZE", "1")
    rank, world_size, token = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), uuid.uuid4().hex
    store = dist.HashStore() if world_size == 1 else next(dist.rendezvous("env://"))[0]
    # After a restart the store still holds the keys of the ranks that died, and the nodes count restarts each in
    # their own way. So rank 0 answers every rank's token with its own, which names this attempt.
    store.set(f"loratrain/token/{rank}", token)
    while rank == 0 and store.add(f"loratrain/{token}/joined", 0) < world_size - 1:
        for other in range(1, world_size):
            store.set(f"loratrain/answer/{store.get(f'loratrain/token/{other}').decode()}", token)
        time.sleep(0.01)
    if rank:
        token = store.get(f"loratrain/answer/{token}").decode()
        store.add(f"loratrain/{token}/joined", 1)
    return dist.PrefixStore(f"loratrain/{token}", store)


def join(config: Config, store: dist.Store) -> Run:
    """Picks this rank's device and precision, and starts the process group."""
    rank, world_size, local_ranks = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    device = torch.device("cpu")
    if config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available()):
        if torch.cuda.device_count() < local_ranks:
            found = f"this machine has {torch.cuda.device_count()}"
            raise InputError(f"{local_ranks} rank(s) need a CUDA device each, and {found}. Use fewer, or --device cpu.")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high" if config.speed.tf32 else "highest")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for each new length
    elif local_ranks > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default leaves cores idle
        torch.set_num_threads(max(1, loratrain.cores() // local_ranks))
    if config.speed.threads:
        torch.set_num_threads(config.speed.threads)
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    if local_ranks == world_size and sys.platform == "linux":  # one node need not listen to the network
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # On CUDA, votes and metrics still go over gloo, so that they never wait for the card.
    library = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if not dist.is_initialized():  # a program may start one run after another
        dist.init_process_group(library, store=store, rank=rank, world_size=world_size, timeout=PATIENCE)
        atexit.register(time.sleep, 0.2)  # a gloo thread that frees its last tensor while Python exits aborts it

    precision = fastest_precision(device, world_size) if config.precision == "auto" else config.precision
    run = Run(config, config.folder(), rank, world_size, device, pretrained.DTYPES[precision], store)
    if config.device == "auto" and device.type == "cpu" and was_given_a_card():
        problem = "this job has a GPU that torch can't use, so it runs on the CPU"
        print(f"warning: {problem}. Check torch's build and the driver, or give --device cpu.", file=sys.stderr)
    run.result["chosen"] = {"device": device.type, "precision": precision, "threads": torch.get_num_threads()}
    return run


def fastest_precision(device: torch.device, world_size: int) -> str:
    """Without hardware for it, bf16 is no faster than fp32."""
    on_cpu = device.type == "cpu"
    if true_on_all_ranks(products.CPU_HAS_BF16 if on_cpu else torch.cuda.is_bf16_supported(False), world_size):
        return "bf16"
    return "fp32" if on_cpu else "fp16"


def precision_on_resume(run: Run, earlier: dict[str, Any]) -> str:
    """Under auto a run keeps its precision, unless it has come to a device that lacks it. `earlier` is its `chosen`."""
    fastest: str = run.result["chosen"]["precision"]
    had: str = earlier["precision"]
    if run.config.precision != "auto" or had == fastest:
        return fastest
    on_an_older_card = (had, fastest) == ("bf16", "fp16")
    from_a_card_in_fp16 = (had, earlier["device"], run.device.type) == ("fp16", "cuda", "cpu")
    if on_an_older_card or from_a_card_in_fp16:
        run.log(f"notice: the run was in {had}, which this device lacks. It goes on in {fastest}.")
        return fastest
    run.log(f"notice: the run keeps its precision, {had}. For a new one, --precision would be {fastest} here.")
    return had


def was_given_a_card() -> bool:
    """By a scheduler or a container runtime, or simply by being on such a machine."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(DEVICE_FILES.glob("nvidia[0-9]*"))


def same_on_all_ranks(fingerprint: str) -> bool:
    ends = torch.tensor([1, -1]) * int(fingerprint[:15], 16)
    dist.all_reduce(ends, dist.ReduceOp.MAX)
    return bool(ends.sum() == 0)


def mean_over_ranks(sums: dict[str, Tensor], units: int) -> dict[str, Any]:
    values = torch.cat([total.flatten() for total in sums.values()]).cpu()
    dist.all_reduce(values)
    means = (values / units).split([total.numel() for total in sums.values()])
    return {name: mean.view_as(sums[name]).tolist() for name, mean in zip(sums, means, strict=True)}


def forward(run: Run, batch: data.Batch, sums: dict[str, Tensor]) -> Tensor:
    """A pass's summed loss. Its metrics are added to `sums`, on the device: nothing waits for them."""
    run.passes_done += 1
    outputs = run.task.loss(run.model, batch)
    for name, value in outputs.items():
        sums[name] = sums.get(name, 0) + value.detach().double() * batch.weight
    return outputs["loss"] * batch.weight


# --- Backends --------------------------------------------------------------------------------------


class Backend:
    """What the loop needs of DDP, FSDP and DeepSpeed. `backward` sums gradients over passes and ranks."""

    model: Any
    base_shards = 1  # over how many ranks the frozen base is spread
    unscale = 1.0  # turns the gradients, as the backend has reduced them, into the true ones

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    def base_dtype(self) -> torch.dtype:
        return self.run.base_dtype or self.run.dtype

    def wrap(self, model: Any) -> None:
        """Reads the mapped base into memory a block at a time, and shards each before the next is read."""
        self.shapes = {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}
        self.model = self.place(model) or model
        self.trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer = optim.adamw(self.run.config.optim, self.trainable, self.shapes)

    def place(self, model: Any) -> Any:
        lora.materialise(model.modules(), self.base_dtype, self.run.device, self.run.device)

    def begin_pass(self, last: bool) -> None:
        """Before each training forward: gradients need to be exchanged only in a step's last pass."""

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        self.unscale = self.run.world_size / loss_scale  # all three average over the ranks
        (loss * loss_scale).backward()

    def step(self) -> float:
        """Clips and updates, unless the gradient is not finite. Returns its norm before clipping."""
        grads = [weight.grad for weight in self.trainable.values() if weight.grad is not None]
        total: Any = nn.utils.get_total_norm(grads, foreach=True)
        norm = float(total.full_tensor() if hasattr(total, "full_tensor") else total) * self.unscale
        if math.isfinite(norm):
            factor = min(1.0, (self.run.config.optim.clip or math.inf) / (norm + 1e-6)) * self.unscale
            if factor != 1:
                torch._foreach_mul_(grads, factor)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def get(self, names: Sequence[str], slot: str) -> list[Any]:
        """Trainable weights, or one of their moments, whole. All ranks must call this and `set` together."""
        weights = [self.trainable[name] for name in names]
        return [weight.detach() if slot == "weight" else self.optimizer.state[weight][slot] for weight in weights]

    def set(self, name: str, slot: str, values: Tensor) -> None:
        weight = self.trainable[name]
        self.fill(weight.data if slot == "weight" else self.optimizer.state[weight][slot], values)

    def fill(self, tensor: Tensor, values: Tensor) -> None:
        tensor.copy_(values)

    def reshard(self) -> None:
        """Lets go of gathered copies, which would not see a change to the weights."""

    def own_weights(self) -> list[Tensor]:
        """This rank's part of each trainable weight, where the next pass will read it."""
        self.reshard()
        forget_casts()
        return [optim.local(getattr(weight, "ds_tensor", weight).data) for weight in self.trainable.values()]

    def moments(self, updates: int, loading: bool) -> contextlib.AbstractContextManager[None]:
        return optim.full_moments(self.optimizer, self.trainable.values(), updates, loading)


class DDP(Backend):
    def place(self, model: Any) -> Any:
        super().place(model)
        if self.run.world_size > 1:  # every rank has built the same weights, so none are broadcast
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 has nothing else
            options = {"init_sync": False, "broadcast_buffers": False, "gradient_as_bucket_view": True}
            return nn.parallel.DistributedDataParallel(model, **options)  # type: ignore[arg-type]

    def begin_pass(self, last: bool) -> None:
        if isinstance(self.model, nn.parallel.DistributedDataParallel):
            self.model.require_backward_grad_sync = last


class FSDP(Backend):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.layout: tuple[int, ...] = (run.world_size,)
        if run.config.fsdp.strategy == "hybrid":
            group = run.config.fsdp.shard_size or int(os.environ["LOCAL_WORLD_SIZE"])
            if run.world_size % group:
                raise InputError(f"--fsdp.shard-size {group} must divide the number of ranks, {run.world_size}.")
            self.layout = run.world_size // group, group
        self.base_shards = self.layout[-1]

    def place(self, model: Any) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        names = ("replicate", "shard")[-len(self.layout) :]
        mesh = init_device_mesh(self.run.device.type, self.layout, mesh_dim_names=names)
        run, flags, self.blocks = self.run, self.run.config.fsdp, list(model.blocks)
        options: dict[str, Any] = {"mesh": mesh, "reshard_after_forward": flags.strategy != "grad_op"}
        if flags.cpu_offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.run.device.type == "cuda")
        # torch 2.11 makes each shard a Parameter that needs a gradient, and only then freezes it,
        # which quantised bytes don't survive. For this moment, Parameters start frozen.
        with mock.patch.object(nn.Parameter.__new__, "__defaults__", (None, False)):
            for block in self.blocks:
                lora.materialise(block.modules(), self.base_dtype, run.device, run.device)
                fully_shard(block, **options)
            fully_shard(model, **options)  # the embeddings straight from their file; only the shards are cast
            model._apply(lambda x: x.to(lora.stored_dtype(x, self.base_dtype)) if isinstance(x, nn.Parameter) else x)
        for block, following in itertools.pairwise(self.blocks):  # backward prefetches by itself
            block.set_modules_to_forward_prefetch([following])

    def get(self, names: Sequence[str], slot: str) -> list[Any]:
        """In one collective. Each rank has an equal run of a tensor's rows, the last ones fewer."""
        tensors, ranks = super().get(names, slot), self.base_shards
        sizes = [math.ceil(len(tensor) / ranks) * tensor.shape[1:].numel() for tensor in tensors]
        shards = [tensor.to_local().flatten().to(self.run.device) for tensor in tensors]
        own = torch.cat([nn.functional.pad(x, (0, size - len(x))) for x, size in zip(shards, sizes, strict=True)])
        whole = own.new_empty(ranks, len(own))
        dist.all_gather(list(whole), own, tensors[0].device_mesh.get_group("shard"))
        return [x.flatten()[: t.numel()].view(t.shape) for x, t in zip(whole.split(sizes, 1), tensors, strict=True)]

    def reshard(self) -> None:
        for module in (self.model, *self.blocks):
            module.reshard()

    def fill(self, tensor: Any, values: Tensor) -> None:
        from torch.distributed.tensor import distribute_tensor

        own = distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.to_local().copy_(own.to_local())


NOT_FOR_DEEPSPEED = {"train_batch_size", "optimizer", "scheduler", "fp16", "bf16", "bfloat16", "amp", "torch_autocast"}


def deepspeed_settings(flags: Deepspeed, clip: float) -> tuple[dict[str, Any], list[str]]:
    """What DeepSpeed is given, and notices of what in the user's file is set aside.

    It sees fp32 training, one sample at a time: the loop does the batching, the schedule and
    the loss scaling, and DeepSpeed's bf16 and fp16 modes would cast the adapters too.
    """
    theirs = _without_auto(read_json(user_path(flags.config))) if flags.config else {}
    ours = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": clip}
    overruled = [key for key in theirs if key in ours or key in NOT_FOR_DEEPSPEED]
    notices = [f"in {flags.config}, {', '.join(overruled)} have no effect: the flags set these."] * bool(overruled)
    settings = {key: value for key, value in theirs.items() if key not in overruled}
    settings.setdefault("timers", {"throughput": {"enabled": False}})  # it waits for the card in every pass
    settings = {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True} | settings
    zero = settings.setdefault("zero_optimization", {})
    if not isinstance(zero, dict) or zero.setdefault("stage", flags.stage) not in (1, 2, 3):
        raise InputError(f"{flags.config}: zero_optimization.stage must be 1, 2 or 3. For none, use --backend ddp.")
    if flags.stage not in (zero["stage"], Deepspeed.stage):
        notices.append(f"--deepspeed.stage has no effect: {flags.config} sets stage {zero['stage']}.")
    # By default it allocates 2 GB for the first, and with the second keeps a billion weights gathered.
    zero.setdefault("reduce_bucket_size", 2**24)
    zero.setdefault("stage3_max_reuse_distance", 0)
    return settings | ours, notices


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Files written for transformers leave values to it with "auto". They get DeepSpeed's defaults."""
    kept = {key: value for key, value in settings.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


class DeepSpeed(Backend):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.settings, notices = deepspeed_settings(run.config.deepspeed, run.config.optim.clip)
        for notice in notices:
            run.log(f"notice: {notice}")
        self.stage = self.settings["zero_optimization"]["stage"]
        self.base_shards = run.world_size if self.stage == 3 else 1

        os.environ["DS_ACCELERATOR"] = run.device.type
        warnings.filterwarnings("ignore", category=FutureWarning, module="deepspeed|torch.distributed")
        import deepspeed

        deepspeed.utils.logger.setLevel("ERROR")
        # This extension takes a minute to build, and a build that is killed hangs every later start.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("nccl" if run.device.type == "cuda" else "gloo", auto_mpi_discovery=False)
        try:
            deepspeed.DeepSpeedConfig(self.settings)
        except (ValueError, AssertionError) as error:
            raise InputError(f"DeepSpeed refuses {run.config.deepspeed.config}: {error}") from None

    def place(self, model: Any) -> None:
        import deepspeed

        if self.stage < 3:
            return lora.materialise(model.modules(), self.base_dtype, self.run.device, self.run.device)
        partition = functools.partial(deepspeed.zero.Init, config_dict_or_path=self.settings, dtype=torch.float32)
        outside = set(model.parameters()) - {weight for block in model.blocks for weight in block.parameters()}
        for weight in [weight for weight in model.parameters() if weight in outside]:  # only their shards are cast
            weight.data = weight.data.to(self.run.device, copy=True)  # DeepSpeed writes to it
            partition(nn.ParameterList([weight]))
            weight.ds_tensor.data = weight.ds_tensor.data.to(lora.stored_dtype(weight, self.base_dtype))
        for block in model.blocks:
            lora.materialise(block.modules(), self.base_dtype, self.run.device, self.run.device)
            partition(block)
        lora.materialise(model.modules(), self.base_dtype, self.run.device, self.run.device)
        deepspeed.utils.set_z3_leaf_modules(model, list(set(map(type, model.blocks))))  # gathered at once, as in FSDP
        # It lets a block go once the input's gradient is there: at once, if the input needs none.
        model.blocks[0].register_forward_pre_hook(lambda _, inputs: (inputs[0].requires_grad_(), *inputs[1:]))

    def wrap(self, model: Any) -> None:
        import deepspeed

        super().wrap(model)
        for weight in self.trainable.values():  # before DeepSpeed clips them
            weight.register_hook(lambda grad: grad * self.unscale)
        self.engine = self.model = deepspeed.initialize(model=model, optimizer=self.optimizer, config=self.settings)[0]

    def begin_pass(self, last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(last)

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        self.unscale = self.run.world_size / loss_scale
        self.engine.backward(loss * loss_scale)
        if not self.engine.is_gradient_accumulation_boundary():
            self.engine.step()  # only counts the pass

    def step(self) -> float:
        self.engine.step()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.inf

    # The optimizer works on flat master copies, of which each rank has a slice. The model has copies of its own.

    def get(self, names: Sequence[str], slot: str) -> list[Any]:
        from deepspeed.utils import safe_get_full_optimizer_state

        key = None if slot == "weight" else slot
        return [safe_get_full_optimizer_state(self.trainable[name], key) for name in names]

    def set(self, name: str, slot: str, values: Tensor) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state, safe_set_local_optimizer_state

        weight: Any = self.trainable[name]
        working_copy, put = weight.data, safe_set_full_optimizer_state
        if self.stage == 3:  # its own way to set the whole fails where the ranks don't divide the size
            size, working_copy, put = weight.ds_tensor.numel(), weight.ds_tensor, safe_set_local_optimizer_state
            values = nn.functional.pad(values.flatten(), (0, size * self.run.world_size))[size * self.run.rank :][:size]
        put(weight, values, None if slot == "weight" else slot)
        if slot == "weight":
            working_copy.copy_(values)

    def reshard(self) -> None:
        if self.stage == 3:  # the engine's own method also collects garbage, which takes far longer
            self.engine.optimizer.empty_partition_cache()

    @contextlib.contextmanager
    def moments(self, updates: int, loading: bool) -> Iterator[None]:
        zero = self.engine.optimizer
        masters = zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups
        relink = (lambda: None) if self.stage == 3 else zero._relink_hp_params_optimizer_state
        with optim.full_moments(self.optimizer, masters, updates, loading):
            relink()
            yield
        relink()


BACKENDS = {"ddp": DDP, "fsdp": FSDP, "deepspeed": DeepSpeed}


# --- The run ---------------------------------------------------------------------------------------


def first_loss_scale(dtype: torch.dtype) -> float | None:
    return 2.0**14 if dtype == torch.float16 else None


def is_finite(loss: float | None) -> bool:
    return loss is not None and math.isfinite(loss)  # a checkpoint stores NaN as null


class Trainer:
    def __init__(self, run: Run) -> None:
        self.run, self.config, self.task = run, run.config, run.task
        self.hook = Hooks(run)
        self.progress = Progress(first_loss_scale(run.dtype))
        self.folder = RunFolder(run)
        self.shares_casts = _loading.has_only_built_ins(run.config)
        self.weights_were_set = False  # by a plugin, since the last validation
        run.end = self.end

    def __call__(self) -> str:
        """The whole run. Returns its status."""
        run, status = self.run, "failed"
        with run.cleanup, contextlib.closing(self.folder), naming_a_full_disk(run.folder):
            try:
                if run.folder.exists():  # a second run is refused at once, and bad input leaves no empty folder
                    self.folder.claim()
                self.hook("on_setup")
                self.plan()
                self.folder.claim()
                resumed, ended = find(run, self.folder)
                if ended and not resumed:
                    run.log(f"Nothing to do: {run.folder} has {ended}. Ask for more steps or epochs, or add --fresh.")
                    return (status := ended)
                if ended:  # it makes no step, and exports again
                    run.request_stop(ended)
                    run.result["exporting_as"] = ended  # or a failure here would let the next start train on
                self.load(resumed)
                status = self.fit()
            except Preempted:
                status = "preempted"
                raise
            finally:
                self.end(status)
        return status

    def end(self, status: str) -> None:
        try:
            self.folder.write_result(status)
        finally:
            self.hook("on_end", status)

    def plan(self) -> None:
        """All that can be checked and decided before a weight is read."""
        run, config = self.run, self.config
        for notice in config.notices():
            run.log(f"notice: {notice}")
        run.origin = Origin(config)
        if not self.hook.is_implemented("build_model"):
            _loading.check_family(run)
        self.backend = BACKENDS[config.backend](run)
        run.base_shards = self.backend.base_shards
        if config.data.stream and not config.max_steps:
            raise InputError("--data.stream can't know how long an epoch is. Give --max-steps.")
        run.dataset = prepare(config, run.origin)
        if not same_on_all_ranks(run.dataset.fingerprint()):
            raise InputError("The nodes prepared different tokens. Give each the same data, flags and loratrain.")
        run.log("\n".join(run.dataset.report))
        batches = data.steps_per_epoch(len(run.dataset.train), config.batch_size * run.part[1])
        per_epoch = batches * self.task.steps_per_batch
        run.total_steps = config.max_steps or max(1, math.ceil(round(config.epochs * per_epoch, 6)))

        self.network = _loading.assemble(run, self.hook)
        run.architecture = self.network.shape
        run.adapter_weights = sum(weight.numel() for weight in self.network.trainable().values())
        run.result["fingerprints"] = fingerprints(run, self.network)
        if not same_on_all_ranks(run.result["fingerprints"]["model"]):
            raise InputError("The nodes have different weights under --model.name. Give each the same files.")
        run.result["checksums"] = checksums(run)
        if self.network.from_files and run.rank == 0:
            run.base_checksum = Checksum(run.origin.base, cache_root(config.data))

    def load(self, resumed: Checkpoint | None) -> None:
        """The base, its adapters, the backend around them, and the loader that feeds them."""
        run, config, shape = self.run, self.config, self.run.architecture
        model, chosen = self.network.model, run.result["chosen"]
        run.state = resumed.state["plugins"] if resumed else {}
        if resumed:
            chosen["precision"] = precision_on_resume(run, resumed.state["result"]["chosen"])
            run.dtype = pretrained.DTYPES[chosen["precision"]]
            self.progress.loss_scale = first_loss_scale(run.dtype)
        run.micro_tokens = 1024 if config.micro_tokens == "auto" else config.micro_tokens
        wanted = config.checkpoint_layers
        run.checkpoint_layers = 0 if wanted == "auto" else shape.layers if wanted == "all" else wanted
        _loading.choose_compute(run, self.network)
        self.hook("on_plan")  # the memory plugin settles what is auto
        chosen.update(attention=run.attention, micro_tokens=run.micro_tokens, checkpoint_layers=run.checkpoint_layers)
        chosen.update(kernels="triton" if run.kernels else "torch", triton_kernels=sorted(run.kernels))
        self.folder.begin(resumed)

        torch.manual_seed(config.seed)
        _loading.make_ready(run, self.hook, self.network)
        self.backend.wrap(model)
        run.model, run.own_weights = self.backend.model, self.backend.own_weights
        run.get_weights, run.set_weights = functools.partial(self.backend.get, slot="weight"), self.set_weights
        run.loader = _loading.loader(run, run.dataset.encoder.max_length)
        self.hook("on_optimizer", self.backend.optimizer)
        self.saver = Saver(run, self.backend, self.network, self.progress, self.hook)
        self.saver.resume(resumed)
        base = f", {config.quant.type} base" if config.quant.type != "none" else ""
        how = f"{config.backend} on {run.world_size} x {run.device.type}, {chosen['precision']}{base}"
        run.log(f"Training {run.adapter_weights:,} weights in {run.total_steps:,} steps: {how}.\nFolder: {run.folder}")

    def set_weights(self, weights: dict[str, Tensor]) -> None:
        self.backend.reshard()
        forget_casts()
        for name, values in weights.items():
            self.backend.set(name, "weight", values)
        self.saver.saved_step, self.weights_were_set = -1, True

    def steps(self) -> Iterator[data.Step]:
        batches = data.prefetched(_loading.remaining_steps(self.run, self.progress.position))
        return self.task.steps(self.run, batches, training=True)

    def fit(self) -> str:
        run, config, progress = self.run, self.config, self.progress
        self.hook("on_start")
        steps = self.steps()
        while True:
            if run.step == 0 or (config.eval_every and run.step % config.eval_every == 0):
                self.evaluate()
            if self.vote():
                break
            with self.saver.before_input_errors():
                step = next(steps, None)
            if step is data.NOT_YET:
                continue
            if step is None or (metrics := self.train_step(step)) is None:
                break
            run.step += 1
            progress.position, progress.metrics = step.position, {"step": run.step} | metrics
            if step.position:
                run.result["stream"] = {name: step.position[name] for name in ("epoch", "tally")}
            self.hook("on_step", progress.metrics)
            if run.step != progress.metrics["step"]:  # a plugin has skipped ahead
                steps = self.steps()
            if not progress.calm:
                run.log(f"warning: step {run.step} changed nothing: its gradient is not finite.")
            if progress.skipped == MAX_SKIPPED_STEPS:
                self.saver.finish()
                raise RunError(f"No finite gradient in {MAX_SKIPPED_STEPS} steps. Lower --optim.lr, or avoid fp16.")
            if config.save_every and run.step % config.save_every == 0:
                run.request_save()
        self.hook("on_stop", self.vote(may_save=False) or "finished")
        self.evaluate()
        self.refuse_divergence()
        self.saver.save(wait=True)
        if self.hook.misuse:
            raise self.hook.misuse
        return self.export()

    def train_step(self, step: data.Step) -> dict[str, float] | None:
        """One optimizer step. None if the ranks voted to stop, which leaves the weights as they were."""
        run, backend, started = self.run, self.backend, time.perf_counter() - step.seconds
        units = sum(map(self.task.units, step.examples))
        sums: dict[str, Tensor] = {}
        run.model.train()
        with adapters_cast_once(self.shares_casts):
            for number, batch in enumerate(step.passes):
                if self.vote():
                    return None
                dropout_seed = np.random.SeedSequence([self.config.seed, run.step, run.rank, number])
                torch.manual_seed(int(dropout_seed.generate_state(1)[0]))
                backend.begin_pass(last=number == len(step.passes) - 1)
                loss = forward(run, batch, sums)
                backend.backward(loss / units, self.progress.loss_scale or 1.0)

        rate = self.config.optim.rate(run.step, run.total_steps)
        for group in backend.optimizer.param_groups:
            group["lr"] = rate
        grad_norm = backend.step()
        metrics = mean_over_ranks(sums, units) | step.metrics | {"grad_norm": grad_norm, "lr": rate}
        if self.progress.loss_scale:
            metrics["loss_scale"] = self.progress.loss_scale
        self.progress.count(math.isfinite(grad_norm))
        tokens = sum(len(example.tokens) for example in step.examples)
        return metrics | {"tokens": tokens, "tokens_per_s": tokens / (time.perf_counter() - started)}

    def vote(self, may_save: bool = True) -> str | None:
        """Makes any rank's request every rank's, and saves if asked. Returns the status to stop with, if any."""
        run = self.run
        stop = STOP_STATUSES.index(run.wants_stop) if run.wants_stop else -1
        wishes = torch.tensor([stop, run.wants_save, self.saver.is_written()])
        dist.all_reduce(wishes, dist.ReduceOp.MAX)
        stop, save, written = wishes.tolist()
        status = STOP_STATUSES[stop] if stop >= 0 else None
        if written:
            self.saver.finish()
        if save and may_save and not self.progress.skipped and not status:  # or bad steps might push out good ones
            run.wants_save = False
            self.saver.save()
        if status:
            run.request_stop(status)
        return status

    @torch.no_grad()
    def score(self, rows: Rows, prefix: str) -> dict[str, float] | None:
        """None if the run is pre-empted meanwhile."""
        run, units = self.run, 0
        sums: dict[str, Tensor] = {}
        run.model.eval()
        for step in self.task.steps(run, run.loader.evaluation(rows), training=False):
            units += sum(map(self.task.units, step.examples))
            if step is data.NOT_YET and self.vote(may_save=False) == "preempted":
                return None
            for batch in step.passes:
                if self.vote(may_save=False) == "preempted":
                    return None
                forward(run, batch, sums)
        metrics = self.task.summarise(mean_over_ranks(sums, units))
        return {"step": self.run.step} | {f"{prefix}_{name}": value for name, value in metrics.items()}

    def evaluate(self) -> None:
        run = self.run
        done = run.result.get("last", {}).get("step") == run.step and not self.weights_were_set
        with self.saver.before_input_errors():
            metrics = self.score(run.dataset.val, "val") if run.dataset.val and not done else None
        if metrics:
            self.weights_were_set = False
            run.result["last"] = metrics
            if not is_finite(metrics["val_loss"]):
                run.log(f"warning: the validation loss is not finite at step {run.step}. A run that ends so fails.")
            if metrics["val_loss"] < run.result.get("best", {}).get("val_loss", math.inf):
                run.result["best"] = metrics
            self.hook("on_eval", metrics)
            self.progress.metrics |= metrics  # with what the plugins added, which may choose the best checkpoint

    @torch.no_grad()
    def has_finite_outputs(self) -> bool:
        """On one training row, where no validation vouches for the last update."""
        self.run.model.eval()
        (batch,) = self.run.loader.step([self.run.dataset.train[0]]).passes
        with torch.compiler.set_stance("force_eager"):  # one pass is not worth compiling for
            return bool(self.run.model(batch).isfinite().all())

    def refuse_divergence(self) -> None:
        """A run whose last losses are not finite fails. Weights that are ruined are not saved over the good ones."""
        run, metrics = self.run, self.progress.metrics
        if self.vote(may_save=False) in ("preempted", "rejected"):
            return
        losses = [metrics.get(name, 0) for name in ("loss", "val_loss")]
        last_step_worked, validation_worked = from_rank(0, list(map(is_finite, losses)))
        is_proven = validation_worked and len(run.dataset.val) > 0
        works = is_proven or from_rank(0, self.has_finite_outputs())
        if not works:
            self.saver.finish()
            raise RunError(
                f"The loss is not finite after step {run.step}, so nothing is exported. "
                "Lower --optim.lr, or avoid fp16, and add --fresh or --resume an earlier checkpoint."
            )
        if not last_step_worked:
            self.saver.save(wait=True)
            raise RunError(
                f"The loss is not finite in step {run.step}, the last, so nothing is exported. Check the data, and "
                f"avoid fp16. The weights are in {self.saver.path()}, and more --max-steps go on from there."
            )
        if not validation_worked:
            self.saver.save(wait=True)
            raise RunError(
                "The loss is not finite on the validation rows, so nothing is exported. Check them, and avoid fp16. "
                f"The weights are in {self.saver.path()}."
            )

    def export(self) -> str:
        """Tests and writes the result, unless the run is to go on later. Returns the run's status."""
        run = self.run
        if self.vote(may_save=False) == "preempted":
            return "preempted"
        source = self.saver.go_back(self.hook("choose_export"))
        if run.dataset.test and (metrics := self.score(run.dataset.test, "test")):
            run.result["test"] = metrics | {"step": run.result["exported_step"]}
            if not is_finite(metrics["test_loss"]):
                raise RunError(
                    "The loss is not finite on the test rows, so nothing is exported. Check them; avoid fp16."
                )
        status = self.vote(may_save=False) or "finished"
        if status != "preempted":
            written = from_rank(0, self.hook("build_export", source))
            for key in ("exporting_as", "exporting_step"):  # before a store publishes the result
                run.result.pop(key, None)
            for path in written:
                self.hook("on_export", path)
        return status


def main(argv: Sequence[str] | None = None, prog: str = "train.py") -> None:
    with relayed():
        store = meet()
        with loratrain.one_message(store), naming_the_path():
            status = Trainer(join(parse(sys.argv[1:] if argv is None else argv, prog), store))()
    dist.destroy_process_group()
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))  # torchrun would take 75 for a crash
    if status == "preempted" and not restarts:
        sys.exit(Preempted.exit_status)


if __name__ == "__main__":
    main()
