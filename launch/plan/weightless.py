"""A run that is set up as far as its memory plan, by training's own code, with no weights and no device."""

import functools
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from loratrain import InputError, printable, tuning, user_path
from loratrain.backends import devices
from loratrain.backends.deepspeed import zero_stage
from loratrain.backends.fsdp import mesh_layout
from loratrain.launch.plan.settings import PlanConfig
from loratrain.plugins import Hooks, Run, _context_parallel, _loading, _setup, score
from loratrain.plugins.memory._choosing import LONGEST_ROW
from loratrain.prepare.cache import Prepared
from loratrain.prepare.dataset import Dataset, Rows, past_positions, prepare
from loratrain.prepare.encoding import read_json
from loratrain.prepare.examples import Example, length_limits
from loratrain.prepare.origin import Head, Origin
from loratrain.prepare.shards import Shards, to_batch
from loratrain.prepare.windows import Tally
from loratrain.pretrained import DTYPES, Network
from loratrain.pretrained.assembly import Assembly
from loratrain.redaction import hidden

STORED_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class _QuietRun(Run):
    def log(self, text: str) -> None:
        """The standard output is the answer's."""
        print(printable(hidden(text)), file=sys.stderr)


@dataclass
class _NoTokenizer:
    """What is asked of a tokenizer where no text is read."""

    model_config: dict[str, Any]
    trained_ids: list[int] = field(default_factory=list)


@dataclass
class _NoEncoder:
    max_length: int


class _WeightlessAssembly(Assembly):
    def map_base(self, model: Any, stored: Any) -> None:
        settings = self.origin.text_settings
        if dtype := STORED_DTYPES.get(str(settings.get("dtype") or settings.get("torch_dtype"))):
            model.to(dtype)

    def warn_of_another_base(self) -> None:
        """That takes the weights."""


def set_up(config: PlanConfig) -> Run:
    """Close `run.cleanup` when done."""
    device = torch.device("cpu" if config.device == "cpu" else "cuda")
    run = _QuietRun(config, Path(), 0, config.ranks, device, _dtype(config, device), dist.HashStore())
    if Hooks(run).is_implemented("build_model"):
        raise InputError("A plugin builds this run's model, from its weights. Only built-in families can be planned.")
    for notice in config.notices():
        _notice(run, notice)
    if score.in_use(config):
        _notice(run, "the plan leaves out the cache with which the score plugin samples. Training counts it.")
    _context_parallel.check(config, config.ranks)
    run.base_shards = _base_shards(config)
    run.origin = _origin(run)
    _loading.check_family(run)

    has_data = bool(config.data.path)
    if not (has_data or config.lora.tokens or config.lora.chat_tokens or run.origin.adapter_changes_tables):
        vars(run.origin)["tokenizer"] = _NoTokenizer(run.origin.text_settings)
    run.dataset = prepare(config, run.origin) if has_data else _full_rows(run)
    for line in run.dataset.report:
        run.log(line)
    run.total_steps = _setup.count_steps(run)

    needs_labels = run.task.reads_labels and not has_data
    head = (run.origin.head or Head(["label"])) if needs_labels else run.task.head(run)
    with torch.device("meta"):
        network = _WeightlessAssembly(run.origin, head, training=True, warn=functools.partial(_notice, run)).build()
    _loading.refuse_overflow(run, network)
    _setup.note_sizes(run, network)
    _setup.take_memory_flags(run)
    _choose_compute(run, config, network)
    if not needs_labels:
        run.task.on_plan(run)  # it may reserve memory
    return run


def _notice(run: Run, text: str) -> None:
    run.log(f"notice: {text}")


def _dtype(config: PlanConfig, device: torch.device) -> torch.dtype:
    if device.type == "cpu" or config.precision != "auto":
        return DTYPES[devices.choose_precision(config.precision, device, world_size=1)]
    return torch.bfloat16 if config.the_card().is_ampere_or_newer else torch.float16


def _base_shards(config: PlanConfig) -> int:
    if config.backend == "fsdp":
        return mesh_layout(config.fsdp, config.ranks, config.ranks_on_a_node)[-1]
    return config.ranks if zero_stage(config) == 3 else 1


def _origin(run: Run) -> Origin:
    """A bare config.json stands for a folder that has nothing else."""
    model = run.config.model
    name = model.name
    if not (name and name.endswith(".json") and user_path(name).is_file()):
        return Origin(run.config)
    if run.config.data.path and not run.config.data.tokenizer:
        raise InputError(f"--data.path needs a tokenizer, and {name} is only a config. Add --data.tokenizer.")
    read_json(user_path(name))  # so that an error names the user's file
    model.name = run.cleanup.enter_context(tempfile.TemporaryDirectory())
    shutil.copy(user_path(name), Path(model.name, "config.json"))
    try:
        origin = Origin(run.config)
    except InputError as error:
        raise InputError(str(error).replace(model.name, name)) from None
    origin.base.name = model.name = name
    return origin


def _full_rows(run: Run) -> Dataset:
    """A batch of rows that are --data.max-length long and trained throughout, and so share no prefix."""
    config, task = run.config, run.task
    max_length, positions = length_limits(config.data, run.origin.text_settings)
    added_tokens = task.growth[1]
    if max_length > LONGEST_ROW:
        raise InputError(f"A plan is for rows of at most {LONGEST_ROW:,} tokens. Lower --data.max-length.")
    if max_length <= added_tokens:
        raise InputError(
            f"--data.max-length {max_length} leaves no prompt before an answer of {added_tokens}. Raise it."
        )
    length = max_length - added_tokens
    sequence = Example(np.zeros(length, np.int32), np.arange(length) > 0)
    shards = Shards([to_batch([Example.joined([sequence] * task.sequences_per_example)])])
    source = Prepared(shards, content="", tally=Tally(), remarks=[])
    rows = Rows(source, np.zeros(config.batch_size, int))
    none = Rows(source, np.zeros(0, int))
    report = run.origin.rope_lines()
    if max_length > positions:
        report.append(past_positions(run.origin, "the rows are", max_length))
    encoder: Any = _NoEncoder(max_length)
    return Dataset(rows, val=none, test=none, encoder=encoder, report=report)


def _choose_compute(run: Run, config: PlanConfig, network: Network) -> None:
    """As `_loading.choose_compute` would, if every kernel passed its check."""
    on_card = run.device.type == "cuda"
    is_recent = on_card and config.the_card().is_ampere_or_newer
    speed = config.speed
    head_sizes = [sizes["head_size"] for sizes in tuning.wanted_kernels(network.model).get(tuning.FLASH, [])]
    run.attention = tuning.choose_attention(speed, run.device, run.dtype, head_sizes, config.deterministic, is_recent)
    if on_card and speed.fused and speed.kernels != "torch":
        unsuited = set() if is_recent and run.dtype.itemsize == 2 else {"grouped"}
        run.kernels = frozenset(tuning.useful_kernels(network.model)) - unsuited
    run.base_dtype = _loading.base_dtype(run, network)
