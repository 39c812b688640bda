"""Writes a torch.profiler trace of chosen steps, for ui.perfetto.dev or chrome://tracing."""

from dataclasses import dataclass
from typing import Any

from loratrain import InputError
from loratrain.plugins import Plugin, Run


@dataclass
class Profile(Plugin):
    """Writes profile/step-N-rank-R.json in the run folder, with a table of the most costly operations beside it."""

    steps: tuple[int, ...] = (3,)
    """The steps to trace. The first ones include warming up."""
    shapes: bool = False
    """Record the shapes of each operation's inputs, and group the table by them."""

    all_ranks = True

    def __post_init__(self) -> None:
        self.profiler: Any = None

    def on_plan(self, run: Run) -> None:
        if not self.steps or not all(1 <= step <= run.total_steps for step in self.steps):
            raise InputError(f"--profile.steps must name steps from 1 to {run.total_steps}, the length of this run.")

    def on_start(self, run: Run) -> None:
        self._trace_next_step(run)

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        if self.profiler:
            self.profiler.stop()
            self._write(run)
        self._trace_next_step(run)

    def _trace_next_step(self, run: Run) -> None:
        import torch

        self.profiler = None
        if run.step + 1 in self.steps:
            self.profiler = torch.profiler.profile(record_shapes=self.shapes, acc_events=True)
            self.profiler.start()

    def _write(self, run: Run) -> None:
        path = run.folder / "profile" / f"step-{run.step:06d}-rank-{run.rank}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.profiler.export_chrome_trace(str(path))
        order = "self_device_time_total" if run.device.type == "cuda" else "self_cpu_time_total"
        table = self.profiler.key_averages(group_by_input_shape=self.shapes).table(sort_by=order, row_limit=40)
        path.with_suffix(".txt").write_text(table)
        run.log(f"Profile of step {run.step}: {path}")

    def on_end(self, run: Run, status: str) -> None:
        if self.profiler:
            self.profiler.stop()
