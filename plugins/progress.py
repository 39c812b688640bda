"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from loratrain.plugins import Plugin, Run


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
        if sys.stdout.isatty():
            layout = "step {n}/{total} {bar} {desc}"
            self.bar = tqdm(
                total=run.total_steps, initial=run.step, file=sys.stdout, bar_format=layout, dynamic_ncols=True
            )

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        self.seconds += metrics["tokens"] / metrics["tokens_per_s"]
        if run.step % run.config.log_every and run.step < run.total_steps:
            return
        seconds_a_step = self.seconds / (run.step - self.first_step)
        left = tqdm.format_interval(seconds_a_step * (run.total_steps - run.step))
        text = "".join(f"{name} {metrics[name]:.4f}  " for name in ("loss", "accuracy", "reward") if name in metrics)
        text += f"{metrics['tokens_per_s']:,.0f} tokens/s  {left} left"
        if self.bar is None:
            run.log(f"step {run.step}/{run.total_steps}  {text}")
        else:
            self.bar.n = run.step
            self.bar.set_description_str(text)

    def on_eval(self, run: Run, metrics: dict[str, float]) -> None:
        shown = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name != "step")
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
        if status not in ("finished", "failed"):
            advice = " The same command goes on from there." if status == "preempted" else ""
            run.log(f"The run ended as {status} at step {run.step}.{advice}")
