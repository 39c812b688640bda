"""A progress bar on a terminal or in a notebook, and plain lines anywhere else."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from loratrain.plugins import Plugin, Run

REDRAWS = "LORATRAIN_REDRAWS"  # set for a rank whose output is passed on to where a line can be drawn again


def can_redraw() -> bool:
    is_a_notebook = hasattr(sys.stdout, "parent_header")  # as the stream of Jupyter's kernel has, and Colab's
    return sys.stdout.isatty() or is_a_notebook or REDRAWS in os.environ


@dataclass
class Progress(Plugin):
    """Shows loss, tokens/s and the time left."""

    reads_metrics = True

    def __post_init__(self) -> None:
        self.bar: tqdm[Any] | None = None

    def on_start(self, run: Run) -> None:
        self.first_step = run.step
        self.seconds = 0.0
        self.started = time.monotonic()
        if can_redraw():
            layout = "step {n}/{total} {bar} {desc}"
            width: dict[str, Any] = {"dynamic_ncols": True} if sys.stdout.isatty() else {"ncols": 80}
            self.bar = tqdm(total=run.total_steps, initial=run.step, file=sys.stdout, bar_format=layout, **width)

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        self.seconds += metrics["tokens"] / metrics["tokens_per_s"]
        if run.step % run.config.log_every and run.step < run.total_steps:
            return
        seconds_a_step = self.seconds / (run.step - self.first_step)
        left = tqdm.format_interval(seconds_a_step * (run.total_steps - run.step))
        text = "".join(f"{name} {metrics[name]:z.4f}  " for name in ("loss", "accuracy", "reward") if name in metrics)
        text += f"{metrics['tokens_per_s']:,.0f} tokens/s  {left} left"
        if self.bar is None:
            run.log(f"step {run.step}/{run.total_steps}  {text}")
        else:
            self.bar.n = run.step
            self.bar.set_description_str(text)

    def on_eval(self, run: Run, metrics: dict[str, float]) -> None:
        shown = "  ".join(f"{name} {value:z.4f}" for name, value in metrics.items() if name != "step")
        run.log(f"step {run.step}/{run.total_steps}  {shown}")

    def on_export(self, run: Run, path: Path) -> None:
        if "test" in run.result:
            self.on_eval(run, run.result["test"])
        duration = tqdm.format_interval(time.monotonic() - self.started)
        run.log(f"Trained {run.step - self.first_step} steps in {duration}. The result: {path}")

    def on_end(self, run: Run, status: str) -> None:
        if self.bar is not None:
            self.bar.close()
        if "stream" in run.result and run.dataset.stream:
            from loratrain.prepare.dataset import describe
            from loratrain.prepare.windows import Tally

            run.log(describe("Streamed", run.dataset.stream.files, Tally(**run.result["stream"]["tally"]), []))
            for name, source in run.result["stream"].get("mixture", {}).items():
                run.log("  {}: {drawn:,} drawn; it started again {restarts:,} time(s).".format(name, **source))
        if status not in ("finished", "failed"):
            advice = " The same command goes on from there." if status == "preempted" else ""
            run.log(f"The run ended as {status} at step {run.step}.{advice}")
