"""The hook API. Beside it, a file is a plugin, kin share a folder, and a name that starts with _ is a helper.

No torch here: `loratrain preview` loads plugins and tasks for their flags.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from loratrain import InputError
from loratrain.plugins import _results
from loratrain.redaction import hidden

if TYPE_CHECKING:
    import torch

    from loratrain.backends.base import Backend
    from loratrain.backends.ranks import Ranks
    from loratrain.config import Config
    from loratrain.data import Batch, Loader, Step
    from loratrain.model import Architecture
    from loratrain.prepare.dataset import Dataset
    from loratrain.prepare.examples import Encoder, Example, Row
    from loratrain.prepare.origin import Head, Origin
    from loratrain.pretrained.weights import Checksum

STOP_STATUSES = ("finished", "early_stopped", "approved", "rejected", "preempted")  # a later one overrules


def outside_on_gradients(*arguments: Any, **keywords: Any) -> NoReturn:
    raise InputError("A plugin can call run.get_gradients() and run.set_gradients() only in on_gradients.")


@dataclass
class Run:
    """What a hook may read. An attribute is there from the hook named above it."""

    config: Config
    folder: Path
    rank: int
    world_size: int
    device: torch.device
    dtype: torch.dtype
    store: torch.distributed.Store  # keys and values that all ranks share
    step: int = 0
    trains: bool = True  # not so in `loratrain eval` and its like, which call no on_ hook
    result: dict[str, Any] = field(default_factory=dict)  # becomes result.json; plugins may add to it
    part: tuple[int, int] = (0, 1)  # on_setup may make this job one of several: which, and of how many batches a step
    has_all_data: bool = field(default=True, kw_only=True)  # not so if such jobs each have files of their own
    # build_model
    origin: Origin = field(init=False)  # the base's files, the adapter's, and the tokenizer
    # on_plan
    state: dict[str, Any] = field(default_factory=dict)  # plugins' JSON: rank 0's is saved, and comes back to all
    resumed_result: dict[str, Any] | None = field(default=None, kw_only=True)  # `result` as the checkpoint has it
    dataset: Dataset = field(init=False)
    architecture: Architecture = field(init=False)
    total_steps: int = field(init=False)
    adapter_weights: int = field(init=False)  # how many values are trained
    has_dora: bool = field(default=False, kw_only=True)  # by --lora.dora, or by --model.adapter
    base_shards: int = 1  # over how many ranks the base is spread
    micro_tokens: int = field(init=False)  # on_plan may set this and the next
    checkpoint_layers: int = field(init=False)
    tile_tokens: int = field(default=0, kw_only=True)  # on_plan may set these two as well; 0 for no tiles
    offloaded_layers: int = field(default=0, kw_only=True)  # the first so many of the checkpointed ones
    reserved: dict[str, int] = field(default_factory=dict)  # bytes that a task needs besides, by what would save them
    attention: str = field(default="sdpa", kw_only=True)  # the kind that --speed.attention came to
    kernels: frozenset[str] = field(default=frozenset(), kw_only=True)  # Triton kernels that passed their checks
    base_dtype: torch.dtype | None = field(default=None, kw_only=True)  # of frozen weights, if it is not `dtype`
    table_weights: int | None = field(default=None, kw_only=True)  # the base's values outside its blocks, if counted
    # on_optimizer, which comes after build_optimizer
    model: torch.nn.Module = field(init=False)  # wrapped: all ranks must call it, equally often
    loader: Loader = field(init=False)  # deals examples to the ranks, and packs them
    own_weights: Callable[[], list[torch.Tensor]] = field(init=False)  # this rank's part of what is trained
    get_weights: Callable[[Sequence[str]], list[torch.Tensor]] = field(init=False)  # whole; all ranks must call it
    set_weights: Callable[[dict[str, torch.Tensor]], None] = field(init=False)  # likewise
    backend: Backend | None = field(default=None, kw_only=True)  # for the built-in plugins: its methods may change
    # on_start
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # plugins' own: rank 0's are saved, and come back
    # only within on_gradients: whole and by name, and all ranks must call them
    get_gradients: Callable[..., dict[str, torch.Tensor]] = field(init=False)  # copies; of all, or of the names given
    set_gradients: Callable[[dict[str, torch.Tensor]], None] = field(init=False)

    wants_save: bool = False
    wants_stop: str | None = None
    passes_done: int = 0  # and pieces saved: the watchdog's sign of life
    base_checksum: Checksum | None = field(default=None, kw_only=True)  # on rank 0, of a base that has files
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed after every on_end
    owns_process: bool = field(default=True, kw_only=True)  # not under loratrain.fit: never exit, and leave nothing set
    is_a_call: bool = field(default=False, kw_only=True)  # of loratrain.fit, also in a rank that it has started
    end: Callable[[str], None] = field(init=False)  # writes result.json and calls on_end, for a plugin that must exit

    def __post_init__(self) -> None:
        self.get_gradients = outside_on_gradients
        self.set_gradients = outside_on_gradients

    @property
    def task(self) -> Task:
        task: Task = self.config.objective
        return task

    def request_save(self) -> None:
        """Asks for a checkpoint of the last whole step. Any one rank may ask."""
        self.wants_save = True

    def request_stop(self, status: str = "early_stopped") -> None:
        """Ends the run before its next pass; an unfinished step is dropped. Any one rank may ask."""
        if status not in STOP_STATUSES:
            raise ValueError(f"request_stop({status!r}): the status must be one of {', '.join(STOP_STATUSES)}")
        self.wants_stop = max(status, self.wants_stop or status, key=STOP_STATUSES.index)

    def summary(self, status: str) -> dict[str, Any]:
        """What result.json holds if the run ends now."""
        counts = {"step": self.step, "total_steps": self.total_steps, "ranks": self.world_size}
        return {"status": status} | counts | self.result

    def place(self) -> Ranks:
        """This process's place among the ranks, for backends/ and checkpoint/, which know nothing of the Run."""
        from loratrain.backends.ranks import Ranks

        return Ranks(self.rank, self.world_size, self.device, self.log)

    def log(self, text: str) -> None:
        """Prints on rank 0, above the progress bar."""
        if self.rank == 0:
            from tqdm import tqdm

            with contextlib.suppress(OSError):  # a program that makes its own Trainer has no relay
                tqdm.write(hidden(text))
                sys.stdout.flush()


class Plugin:
    """Subclass this as a dataclass: its fields are its flags, their docstrings the help."""

    all_ranks: ClassVar[bool] = False
    """Run the hooks on every rank, not on rank 0 alone."""
    best_effort: ClassVar[bool] = False
    """An error in a hook costs one warning, not the run."""
    reads_metrics: ClassVar[bool] = False
    """Run on_step and on_eval after the other plugins', so as to see the metrics that they add."""

    def on_setup(self, run: Run) -> None:
        """Before anything heavy: check credentials here."""

    def build_model(self, run: Run) -> torch.nn.Module | None:
        """May supply the network in place of the one that would be loaded. All ranks."""
        return None

    def on_plan(self, run: Run) -> None:
        """The data is prepared and the model's shape known; no weight is loaded yet. All ranks."""

    def on_model(self, run: Run, model: torch.nn.Module) -> None:
        """The adapters are in; the base is still as stored, and the backend has not wrapped it. All ranks."""

    def build_optimizer(self, run: Run, weights: dict[str, torch.nn.Parameter]) -> torch.optim.Optimizer | None:
        """May return an optimizer over all of `weights`, in place of AdamW. All ranks."""
        return None

    def on_optimizer(self, run: Run, optimizer: torch.optim.Optimizer) -> None:
        """The model is wrapped, and no checkpoint is loaded yet. All ranks."""

    def on_start(self, run: Run) -> None:
        """After the resume, if any; just before the first step."""

    def on_pass(self, run: Run, batch: Batch, outputs: dict[str, torch.Tensor]) -> None:
        """After each training pass's backward, with this rank's batch and the task's sums over it. All ranks."""

    def on_gradients(self, run: Run) -> None:
        """The step's gradients are summed over passes and ranks, and not yet clipped. All ranks."""

    def on_step(self, run: Run, metrics: dict[str, float]) -> Mapping[str, float] | None:
        """After each step, with metrics reduced over the ranks. May add to them, or return more."""
        return None

    def build_metrics(self, run: Run) -> Mapping[str, float] | None:
        """May return more metrics for each validation. All ranks, so it can call the model."""
        return None

    def on_eval(self, run: Run, metrics: dict[str, float]) -> Mapping[str, float] | None:
        """After each validation. May add to its metrics, or return more."""
        return None

    def on_save(self, run: Run, path: Path) -> None:
        """A checkpoint is whole on disk. It is written beside training, so `run.step` may have moved on."""

    def on_stop(self, run: Run, status: str) -> None:
        """No more steps will be made. The last validation and checkpoint are still to come."""

    def choose_export(self, run: Run) -> Path | None:
        """May name a checkpoint whose weights are tested and exported in place of the last step's."""
        return None

    def build_export(self, run: Run, checkpoint: Path) -> Path | None:
        """May write a result from the chosen checkpoint, and return its folder."""
        return None

    def on_export(self, run: Run, path: Path) -> None:
        """The final adapter is whole on disk."""

    def on_end(self, run: Run, status: str) -> None:
        """Always, also after a failure, so use no collectives here."""


HOOKS = [name for name in vars(Plugin) if name.startswith(("on_", "build_", "choose_"))]
ALL_RANK_HOOKS = (
    "build_model",
    "on_plan",
    "on_model",
    "build_optimizer",
    "on_optimizer",
    "on_pass",
    "on_gradients",
    "build_metrics",
)
# In these there may be steps that no checkpoint has yet.
LOOP_HOOKS = ("on_pass", "on_gradients", "on_step", "build_metrics", "on_eval", "on_save", "on_stop")
# Plugins that are older than these hooks may have helpers of the same names.
LATER_HOOKS = ("build_optimizer", "build_metrics")


class Task(Plugin):
    """An objective. It has flags and hooks like any plugin, and its hooks run on all ranks, before the others'."""

    is_task = True
    all_ranks = True
    joins_rows: ClassVar[bool] = False
    """The rows' tokens are laid end to end and cut into blocks of --data.max-length, all of them trained."""
    needs_targets: ClassVar[bool] = True
    """Drop an example with no trained token. Where it is kept, the model's output is that at its last token."""
    reads_labels: ClassVar[bool] = False
    """Its head is sized from the data, so `loratrain plan` asks for it only if there is some."""
    shows_labels: ClassVar[bool] = False
    """Its loss reads each example's label beside the trained tokens, so `loratrain preview` shows that too."""
    sequences_per_example: ClassVar[int] = 1
    """For the memory plan: 2 for a pair, where each may be --data.max-length long."""

    @property
    def steps_per_batch(self) -> int:
        """How many optimizer steps `steps` makes of each batch."""
        return 1

    @property
    def keeps_rest(self) -> bool:
        """Where rows are joined: whether the tokens after the last full block make a shorter one."""
        return False

    @property
    def growth(self) -> tuple[int, int]:
        """For the memory plan: how many examples `steps` makes of one, and by how many tokens it may lengthen each."""
        return 1, 0

    def reserved_bytes(self, run: Run, longest: int) -> dict[str, int]:
        """Entries of `run.reserved` that depend on the longest example, which the memory plan tries other values of."""
        return {}

    def other_models(self, run: Run) -> dict[str, Origin]:
        """Those that it reads besides, by their role. Asked before any weight loads; a resume needs the same ones."""
        return {}

    def head(self, run: Run) -> Head | None:
        """A linear layer on the last hidden state, which is trained in full. Called again for a merge."""
        return None

    def inputs_key(self, encoder: Encoder) -> str:
        """For the cache's key: what `example` reads besides rows and flags. Called first, so it may refuse those."""
        return ""

    def example(self, row: Row, encoder: Encoder) -> Example:
        """A row of the user's file, as tokens. Runs once: the result is cached."""
        raise NotImplementedError

    def steps(self, run: Run, batches: Iterator[Step], training: bool) -> Iterator[Step]:
        """May run the model to make what is trained or evaluated, as by sampling. Before each such pass, all ranks
        yield data.NOT_YET, at which the run can save and stop."""
        return batches

    def units(self, example: Example) -> int:
        """What the loss is averaged over: the loop divides by the sum over the whole step."""
        return int(example.trained.sum())

    def loss(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        """`loss` and any further metrics, each summed over the batch, never averaged."""
        raise NotImplementedError

    def summarise(self, means: dict[str, Any]) -> dict[str, float]:
        """An evaluation's metrics, from the means of what `loss` returned, which here may be vectors too."""
        return means


class Hooks:
    """Calls one hook on each plugin, in the order in which they were named."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.plugins: dict[str, Plugin] = run.config.sections(Plugin)
        self.warned: set[str] = set()
        self.misuse: InputError | None = None  # in one of LOOP_HOOKS; the loop raises it once it has saved

    def implementers(self, hook: str) -> list[str]:
        """The names of the plugins that have this hook."""
        return [
            name for name, plugin in self.plugins.items() if _overrides(plugin, hook) and not _is_helper(plugin, hook)
        ]

    def is_implemented(self, hook: str) -> bool:
        return bool(self.implementers(hook))

    @functools.cached_property
    def implemented(self) -> frozenset[str]:
        """For the hooks that would be called too often to ask each time."""
        return frozenset(filter(self.is_implemented, HOOKS))

    def notices(self) -> list[str]:
        notices = []
        for name, plugin in self.plugins.items():
            for hook in LATER_HOOKS:
                if _is_helper(plugin, hook) and callable(getattr(plugin, hook)):
                    arguments = ", ".join(inspect.signature(getattr(Plugin, hook)).parameters)
                    notices.append(f"in the plugin {name}, {hook} is not called: the hook's arguments are {arguments}.")
        return notices

    def __call__(self, hook: str, *arguments: Any) -> list[Any]:
        """Returns the results that are not None. The metrics that plugins add go into the dict that was given."""
        return list(self.results(hook, *arguments).values())

    def results(self, hook: str, *arguments: Any) -> dict[str, Any]:
        """By the plugin's name."""
        results = {}
        failures = []
        for name, plugin in self.to_call(hook):
            try:
                result = _results.call(name, plugin, hook, self.run, *arguments)
            except Exception as error:
                if plugin.best_effort:
                    self.warn_once(name, hook, error)
                elif isinstance(error, _results.Misuse) and hook in LOOP_HOOKS:
                    self.stop_for(error)
                elif hook == "on_end":  # the other plugins still get their turn
                    failures.append(error)
                else:
                    raise
            else:
                if result is not None:
                    results[name] = result
        if failures:
            raise failures[0]
        _results.refuse_rivals(hook, results)
        return results

    def to_call(self, hook: str) -> list[tuple[str, Plugin]]:
        plugins = [(name, plugin) for name, plugin in self.plugins.items() if not _is_helper(plugin, hook)]
        if self.run.rank != 0 and hook not in ALL_RANK_HOOKS:
            plugins = [(name, plugin) for name, plugin in plugins if plugin.all_ranks]
        if hook in _results.METRIC_HOOKS:
            plugins.sort(key=lambda item: item[1].reads_metrics)
        return plugins

    def more_metrics(self, taken: Collection[str]) -> dict[str, float]:
        """What build_metrics returns. The names get the val_ that a task's get."""
        added: dict[str, float] = {}
        for plugin, metrics in self.results("build_metrics").items():
            for name, value in metrics.items():
                name = f"val_{name.removeprefix('val_')}"
                if name in taken or name in added:
                    self.stop_for(_results.Misuse(plugin, "build_metrics", f"a second {name}", "Give it another name."))
                else:
                    added[name] = value
        return added

    def stop_for(self, misuse: InputError) -> None:
        self.misuse = self.misuse or misuse
        self.run.request_stop("preempted")

    def warn_once(self, name: str, hook: str, error: Exception) -> None:
        if name not in self.warned:
            self.warned.add(name)
            print(f"warning: plugin {name} failed in {hook}: {error!r}. The run goes on.", file=sys.stderr)


def _overrides(plugin: Plugin, hook: str) -> bool:
    return getattr(type(plugin), hook) is not getattr(Plugin, hook)


def _is_helper(plugin: Plugin, hook: str) -> bool:
    """Whether what the plugin has under the name of one of LATER_HOOKS does not take that hook's arguments."""
    if hook not in LATER_HOOKS:
        return False
    method = getattr(plugin, hook)
    if not callable(method):
        return True
    signature = inspect.signature(method)
    _, *arguments = inspect.signature(getattr(Plugin, hook)).parameters
    try:
        signature.bind(*arguments)
    except TypeError:
        return True
    first = next(iter(signature.parameters.values()))
    return first.kind != first.VAR_POSITIONAL and first.name.strip("_") not in ("run", "")
