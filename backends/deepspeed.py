"""DeepSpeed's ZeRO. The optimizer works on flat master copies of the weights, of which each rank has a slice.

The model has copies of its own, which under stage 3 are sliced too. deepspeed is imported only by a run that uses it.
"""

import contextlib
import inspect
import math
import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loratrain import InputError, pretrained, user_path
from loratrain.backends import muon, optimizer_trial
from loratrain.backends.base import Backend, OptimizerBuilder
from loratrain.backends.ranks import Ranks
from loratrain.config import Config, Deepspeed
from loratrain.fused.projection import forget_casts
from loratrain.prepare.encoding import read_json
from loratrain.pretrained.weights import modules_outside_blocks, outside_blocks, start_magnitudes

NOT_FOR_DEEPSPEED = {"train_batch_size", "optimizer", "scheduler", "fp16", "bf16", "bfloat16", "amp", "torch_autocast"}
NO_MODULE = -1  # DeepSpeed numbers its modules from 0


def deepspeed_settings(flags: Deepspeed, clip: float) -> tuple[dict[str, Any], list[str]]:
    """What DeepSpeed is given, and notices of what in the user's file is set aside.

    It sees fp32 training, one sample at a time: the loop does the batching, the schedule and
    the loss scaling, and DeepSpeed's bf16 and fp16 modes would cast the adapters too.
    """
    theirs = _without_auto(read_json(user_path(flags.config))) if flags.config else {}
    ours = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": clip}
    notices = []
    overruled = [key for key in theirs if key in ours or key in NOT_FOR_DEEPSPEED]
    if overruled:
        notices.append(f"in {flags.config}, {', '.join(overruled)} have no effect: the flags set these.")

    settings = {key: value for key, value in theirs.items() if key not in overruled}
    settings.setdefault("timers", {"throughput": {"enabled": False}})  # it waits for the card in every pass
    settings.setdefault("zero_force_ds_cpu_optimizer", False)
    settings.setdefault("zero_allow_untested_optimizer", True)
    zero = settings.setdefault("zero_optimization", {})
    if not isinstance(zero, dict) or zero.setdefault("stage", flags.stage) not in (1, 2, 3):
        raise InputError(f"{flags.config}: zero_optimization.stage must be 1, 2 or 3. For none, use --backend ddp.")
    if flags.stage not in (zero["stage"], Deepspeed.stage):
        notices.append(f"--deepspeed.stage has no effect: {flags.config} sets stage {zero['stage']}.")
    if zero.pop("round_robin_gradients", False):  # it reorders the master copies, but not DeepSpeed's map of them
        notices.append(f"in {flags.config}, round_robin_gradients has no effect: it would scramble the checkpoints.")
    zero.setdefault("reduce_bucket_size", 2**24)  # its default takes 2 GB
    zero.setdefault("stage3_max_reuse_distance", 0)  # its default keeps a billion weights gathered
    return settings | ours, notices


def zero_stage(config: Config) -> int:
    """The one that the flags and the user's file come to; 0 under another backend."""
    if config.backend != "deepspeed":
        return 0
    settings, _ = deepspeed_settings(config.deepspeed, config.optim.clip)
    return int(settings["zero_optimization"]["stage"])


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Files written for transformers leave values to it with "auto". They get DeepSpeed's defaults."""
    kept = {key: value for key, value in settings.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _start_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    warnings.filterwarnings("ignore", category=FutureWarning, module="deepspeed|torch.distributed")
    import deepspeed

    deepspeed.utils.logger.setLevel("ERROR")
    # This extension takes a minute to build, and a build that is killed hangs every later start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if device.type == "cuda" else "gloo", auto_mpi_discovery=False)
    return deepspeed


def forget_groups(keep: Collection[Any]) -> None:
    """DeepSpeed holds on to its process groups, and a later run would use them after they have been destroyed."""
    library: Any = sys.modules.get("deepspeed")
    if library is None:
        return
    if library.utils.groups._WORLD_GROUP not in keep:
        library.utils.groups._WORLD_GROUP = None
    if not keep:
        library.comm.comm.cdb = None
        for name in ("barrier", "monitored_barrier"):  # whose default is the group that there was at their import
            method = inspect.unwrap(getattr(library.comm.comm.TorchBackend, name))
            method.__defaults__ = (None, *method.__defaults__[1:])


class DeepSpeed(Backend):
    def __init__(self, config: Config, ranks: Ranks, build_optimizer: OptimizerBuilder) -> None:
        super().__init__(config, ranks, build_optimizer)
        self.settings, notices = deepspeed_settings(config.deepspeed, config.optim.clip)
        for notice in notices:
            ranks.log(f"notice: {notice}")
        self.stage = self.settings["zero_optimization"]["stage"]
        self.base_shards = ranks.world_size if self.stage == 3 else 1
        self.hooks: list[Any] = []
        self.library = _start_deepspeed(ranks.device)
        try:
            self.parsed_settings = self.library.DeepSpeedConfig(self.settings)
        except (ValueError, AssertionError) as error:
            raise InputError(f"DeepSpeed refuses {config.deepspeed.config}: {error}") from None

    # --- Wrapping

    def start_optimizer(self) -> None:
        for weight in self.trainable.values():  # DeepSpeed clips by itself, so it must get the true gradients
            self.hooks.append(weight.register_hook(lambda grad: grad * self.unscale))
        self.engine = self.library.initialize(model=self.unwrapped, optimizer=self.optimizer, config=self.settings)[0]
        self.model = self.engine
        self.zero = self.engine.optimizer
        if self.zero.optimizer is not self.optimizer:  # it builds an Adagrad anew, over the master copies
            self.optimizer.state.clear()
            self.optimizer = self.zero.optimizer

    def place(self, model: Any) -> None:
        if self.stage < 3:
            self.materialise(model)
            return
        start_magnitudes(modules_outside_blocks(model, model.blocks), self.base_dtype)
        weight: Any  # DeepSpeed adds attributes to it
        for weight in outside_blocks(model, model.blocks):  # the embeddings are large, so only their slices are cast
            weight.data = weight.data.to(self.ranks.device, copy=True)  # DeepSpeed writes to it
            self._partition(nn.ParameterList([weight]))
            weight.ds_tensor.data = weight.ds_tensor.data.to(pretrained.stored_dtype(weight, self.base_dtype))
        for block in model.blocks:
            self.materialise(block)
            self._partition(block)
        self.materialise(model)
        block_types = list({type(block) for block in model.blocks})
        self.library.utils.set_z3_leaf_modules(model, block_types)  # a block is gathered at once, as in FSDP
        # ZeRO-3 lets a block go once its input's gradient is there, which is too early if the input needs none.
        model.blocks[0].register_forward_pre_hook(lambda _, inputs: (inputs[0].requires_grad_(), *inputs[1:]))

    def _partition(self, module: nn.Module) -> None:
        self.library.zero.Init(module, config_dict_or_path=self.settings, dtype=torch.float32)

    def plugin_optimizer(self) -> torch.optim.Optimizer | None:
        """Under stage 3 the weights are empty by now. A plugin may group them by shape, so it is shown the shapes."""
        if self.stage < 3:
            return super().plugin_optimizer()
        emptied = {name: weight.data for name, weight in self.trainable.items()}
        for name, weight in self.trainable.items():
            weight.data = weight.new_zeros(()).expand(self.shapes[name])  # takes no memory
        optimizer = super().plugin_optimizer()
        for name, weight in self.trainable.items():
            weight.data = emptied[name]
        return optimizer

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        super().check_optimizer(optimizer)
        if type(optimizer) is torch.optim.Adagrad:  # DeepSpeed has code of its own for this one
            return
        if isinstance(optimizer, torch.optim.Adagrad):
            raise optimizer_trial.refusal(optimizer, "would be replaced with a plain Adagrad by DeepSpeed")
        optimizer_trial.check_flat_slices(optimizer, self.stage)

    def close(self) -> None:
        for hook in self.hooks:  # they hold this backend from where the garbage collector does not look
            hook.remove()
        if hasattr(self, "engine"):
            self.engine.destroy()

    # --- A step

    def begin_pass(self, last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(last)

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        self.unscale = self.ranks.world_size / loss_scale
        self.engine.backward(loss * loss_scale)
        if not self.engine.is_gradient_accumulation_boundary():
            self.engine.step()  # only counts the pass

    def step(self) -> float:
        self.engine.step()
        forget_casts()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.inf

    # --- Weights

    def get(self, names: Sequence[str], slot: str) -> list[Any]:
        key = None if slot == "weight" else slot
        return [self.library.utils.safe_get_full_optimizer_state(self.trainable[name], key) for name in names]

    def set(self, name: str, slot: str, values: Tensor) -> None:
        weight = self.trainable[name]
        key = None if slot == "weight" else slot
        if self.stage == 3:
            values = self._own_slice(weight, values)
            self.library.utils.safe_set_local_optimizer_state(weight, values, key)
        else:
            self.library.utils.safe_set_full_optimizer_state(weight, values, key)
        if slot == "weight":  # that was the master copy
            self.own_part(weight).copy_(values)

    def _own_slice(self, weight: Any, values: Tensor) -> Tensor:
        """Under stage 3. DeepSpeed's own way to set a whole tensor fails where the ranks don't divide its size."""
        size = weight.ds_tensor.numel()
        start = size * self.ranks.rank
        own = values.flatten()[start : start + size]
        return nn.functional.pad(own, (0, size - len(own)))

    def own_part(self, weight: Any) -> Any:
        return weight.ds_tensor.data if self.stage == 3 else weight.data

    def reshard(self) -> None:
        if self.stage == 3:  # the engine's own method also collects garbage, which takes far longer
            self.zero.empty_partition_cache()

    def gathered_bytes(self) -> int:
        if self.stage < 3:
            return 0
        return sum(weight.ds_numel * weight.ds_tensor.itemsize for weight in self.unwrapped.parameters())

    def keep_gathered(self, keep: bool) -> None:
        if self.stage < 3:
            return
        for weight in self.unwrapped.parameters():  # it does not let go of one that another module may still need
            if keep:
                weight.ds_active_sub_modules.add(NO_MODULE)
            else:
                weight.ds_active_sub_modules.discard(NO_MODULE)
        if not keep:
            self.reshard()

    # --- Gradients

    def check_gradient_access(self) -> None:
        offload = self.parsed_settings.zero_config.offload_optimizer
        if offload and offload.device != "none":  # it takes the norm during backward, and would not see a change
            raise InputError(
                f"A plugin has on_gradients, which does not work with offload_optimizer in "
                f"{self.config.deepspeed.config}. Leave that out, or use --backend fsdp --fsdp.cpu-offload."
            )

    def unscale_gradients(self) -> None:
        """They were unscaled during backward."""

    def get_gradients(self, names: Sequence[str]) -> dict[str, Tensor]:
        weights: dict[str, Any] = {name: self.trainable[name] for name in names}
        if self.stage == 3:
            return {name: self.zero.get_fp32_grad_for_param(weight) for name, weight in weights.items()}
        return {name: weight.get_full_hp_grad() for name, weight in weights.items()}

    def set_gradient(self, name: str, values: Tensor) -> None:
        weight: Any = self.trainable[name]
        if self.stage == 3:
            self.zero.set_local_grad_for_param(self._own_slice(weight, values), weight)
        else:
            weight.set_full_hp_grad(values)

    # --- The optimizer's state

    def _masters(self) -> list[Tensor]:
        zero = self.zero
        return list(zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups)

    def stepped_tensors(self) -> dict[str, Tensor]:
        weights_by_master = self.zero.fp16_groups if self.stage == 3 else self.zero.bit16_groups
        master_of = {}
        for master, weights in zip(self._masters(), weights_by_master, strict=True):
            master_of.update(dict.fromkeys(weights, master))
        return {name: master_of[weight] for name, weight in self.trainable.items()}

    def stepped_groups(self) -> list[list[Tensor]]:
        if self.stage < 3:
            return super().stepped_groups()
        groups: list[list[Tensor]] = [[] for _ in self.optimizer.param_groups]  # it fills them only while it steps
        for number, master in enumerate(self._masters()):
            groups[self.zero.sub_group_to_group_id[number]].append(master)
        return groups

    def muon_layout(self) -> muon.Layout:
        shapes = {self.trainable[name]: self.shapes[name] for name in self.muon_names}
        weights_by_master = self.zero.fp16_groups if self.stage == 3 else self.zero.bit16_groups
        parts = {}
        for number, (master, weights) in enumerate(zip(self._masters(), weights_by_master, strict=True)):
            if weights[0] not in shapes:  # a group of AdamW's
                continue
            own_shapes = [shapes[weight] for weight in weights]
            if self.stage == 3:
                parts[master] = _slices_end_to_end(own_shapes, self.ranks)
            else:
                first = self.ranks.rank * master.numel()
                offsets = self.zero.round_robin_bit16_offsets[number]
                parts[master] = _within_range(own_shapes, offsets, first, first + master.numel())
        return muon.Layout(parts, dist.group.WORLD)

    def link_state(self) -> None:
        if self.stage < 3:
            self.zero._relink_hp_params_optimizer_state()

    @contextlib.contextmanager
    def moments(self, updates: int, loading: bool) -> Iterator[None]:
        with self.full_moments(self._masters(), updates, loading):
            self.link_state()
            yield
        self.link_state()


def _within_range(shapes: Sequence[torch.Size], offsets: Sequence[int], first: int, end: int) -> list[muon.Part]:
    """Stages 1 and 2 lay a group's weights end to end, at `offsets`. A rank's master copy is one range of that."""
    parts = []
    for shape, offset in zip(shapes, offsets, strict=True):
        start = max(offset, first)
        size = max(0, min(offset + shape.numel(), end) - start)
        parts.append(muon.Part(shape, start - offset, size, start - first))
    return parts


def _slices_end_to_end(shapes: Sequence[torch.Size], ranks: Ranks) -> list[muon.Part]:
    """Stage 3 cuts each weight into equal slices, padding the last. A rank's master copy has its slice of each."""
    parts = []
    offset = 0
    for shape in shapes:
        padded = math.ceil(shape.numel() / ranks.world_size)
        start = ranks.rank * padded
        parts.append(muon.Part(shape, start, max(0, min(padded, shape.numel() - start)), offset))
        offset += padded
    return parts
