"""The hook API. Beside it, a file is a plugin, kin share a folder, and a name that starts with _ is a helper.

No torch here: `loratrain preview` loads plugins and tasks for their flags.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from loratrain import InputError
from loratrain.plugins import _results
from loratrain.redaction import hidden

if TYPE_CHECKING:
    import torch

    from loratrain.config import Config
    from loratrain.data import Batch, Loader, Step
    from loratrain.model import Architecture
    from loratrain.prepare.dataset import Dataset
    from loratrain.prepare.examples import Encoder, Example, Row
    from loratrain.prepare.origin import Head, Origin
    from loratrain.pretrained.weights import Checksum

STOP_STATUSES = ("finished", "early_stopped", "approved", "rejected", "preempted")  # a later one overrules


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
    # build_model
    origin: Origin = field(init=False)  # the base's files, the adapter's, and the tokenizer
    # on_plan
    state: dict[str, Any] = field(default_factory=dict)  # plugins' JSON: rank 0's is saved, and comes back to all
    dataset: Dataset = field(init=False)
    architecture: Architecture = field(init=False)
    total_steps: int = field(init=False)
    adapter_weights: int = field(init=False)  # how many values are trained
    base_shards: int = 1  # over how many ranks the base is spread
    micro_tokens: int = field(init=False)  # on_plan may set this and the next
    checkpoint_layers: int = field(init=False)
    reserved: dict[str, int] = field(default_factory=dict)  # bytes that a task needs besides, by what would save them
    attention: str = field(default="sdpa", kw_only=True)  # the kind that --speed.attention came to
    kernels: frozenset[str] = field(default=frozenset(), kw_only=True)  # Triton kernels that passed their checks
    base_dtype: torch.dtype | None = field(default=None, kw_only=True)  # of frozen weights, if it is not `dtype`
    # on_optimizer
    model: torch.nn.Module = field(init=False)  # wrapped: all ranks must call it, equally often
    loader: Loader = field(init=False)  # deals examples to the ranks, and packs them
    own_weights: Callable[[], list[torch.Tensor]] = field(init=False)  # this rank's part of what is trained
    get_weights: Callable[[Sequence[str]], list[torch.Tensor]] = field(init=False)  # whole; all ranks must call it
    set_weights: Callable[[dict[str, torch.Tensor]], None] = field(init=False)  # likewise
    # on_start
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # plugins' own: rank 0's are saved, and come back

    wants_save: bool = False
    wants_stop: str | None = None
    passes_done: int = 0  # and pieces saved: the watchdog's sign of life
    base_checksum: Checksum | None = field(default=None, kw_only=True)  # on rank 0, of a base that has files
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed after every on_end
    end: Callable[[str], None] = field(init=False)  # writes result.json and calls on_end, for a plugin that must exit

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

    def on_optimizer(self, run: Run, optimizer: torch.optim.Optimizer) -> None:
        """The model is wrapped, and no checkpoint is loaded yet. All ranks."""

    def on_start(self, run: Run) -> None:
        """After the resume, if any; just before the first step."""

    def on_step(self, run: Run, metrics: dict[str, float]) -> Mapping[str, float] | None:
        """After each step, with metrics reduced over the ranks. May add to them, or return more."""
        return None

    def on_eval(self, run: Run, metrics: dict[str, float]) -> Mapping[str, float] | None:
        """After each validation. Likewise."""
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
ALL_RANK_HOOKS = ("on_plan", "build_model", "on_model", "on_optimizer")
LOOP_HOOKS = ("on_step", "on_eval", "on_save", "on_stop")  # there may be steps that no checkpoint has yet


class Task(Plugin):
    """An objective. It has flags and hooks like any plugin, and its hooks run on all ranks, before the others'."""

    is_task = True
    all_ranks = True
    joins_rows: ClassVar[bool] = False
    """The rows' tokens are laid end to end and cut into blocks of --data.max-length, all of them trained."""
    needs_targets: ClassVar[bool] = True
    """Drop an example with no trained token. Where it is kept, the model's output is that at its last token."""

    @property
    def steps_per_batch(self) -> int:
        """How many optimizer steps `steps` makes of each batch."""
        return 1

    @property
    def growth(self) -> tuple[int, int]:
        """For the memory plan: how many examples `steps` makes of one, and by how many tokens it may lengthen each."""
        return 1, 0

    def head(self, run: Run) -> Head | None:
        """A linear layer on the last hidden state, which is trained in full. Called again for a merge."""
        return None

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

    def is_implemented(self, hook: str) -> bool:
        return any(getattr(type(plugin), hook) is not getattr(Plugin, hook) for plugin in self.plugins.values())

    def __call__(self, hook: str, *arguments: Any) -> list[Any]:
        """Returns the results that are not None. The metrics that plugins add go into the dict that was given."""
        results = {}
        failure = None
        plugins = list(self.plugins.items())
        if hook in _results.METRIC_HOOKS:
            plugins.sort(key=lambda item: item[1].reads_metrics)
        for name, plugin in plugins:
            if self.run.rank and not plugin.all_ranks and hook not in ALL_RANK_HOOKS:
                continue
            try:
                result = _results.call(name, plugin, hook, self.run, *arguments)
            except Exception as error:
                if plugin.best_effort:
                    self.warn_once(name, hook, error)
                elif isinstance(error, _results.Misuse) and hook in LOOP_HOOKS:
                    self.misuse = self.misuse or error
                    self.run.request_stop("preempted")
                elif hook == "on_end":  # the other plugins still get their turn
                    failure = failure or error
                else:
                    raise
            else:
                if result is not None:
                    results[name] = result
        if failure:
            raise failure
        _results.refuse_rivals(hook, results)
        return list(results.values())

    def warn_once(self, name: str, hook: str, error: Exception) -> None:
        if name not in self.warned:
            self.warned.add(name)
            print(f"warning: plugin {name} failed in {hook}: {error!r}. The run goes on.", file=sys.stderr)
