"""What the plugins that compare steps by a metric have in common."""

import contextlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loratrain import InputError, suggestion
from loratrain.plugins import Plugin, Run

LOWER_IS_BETTER = re.compile(r"loss|perplexity|error|rmse|mae|mse|(grad|weight)_norm|(^|_)(kl|ppl|nll|wer|cer)$")


@dataclass
class Ranked(Plugin):
    metric: str = "val_loss"
    """Any name in metrics.jsonl."""
    mode: Literal["auto", "min", "max"] = "auto"
    """Which way is better. auto is min for losses, errors and perplexity, and max for the rest."""

    reads_metrics = True

    @property
    def lower_is_better(self) -> bool:
        if self.mode == "auto":
            return bool(LOWER_IS_BETTER.search(self.metric))
        return self.mode == "min"

    def is_validated(self, run: Run) -> bool:
        """A metric that a plugin adds to validations need not start with val_."""
        return self.metric in run.result.get("last", {})

    def badness(self, metrics: dict[str, float]) -> float | None:
        """The metric, negated if need be so that lower is better. None for a step's metrics if it is a validation's,
        and the other way round."""
        if self.metric not in metrics:
            are_of_a_validation = any(name.startswith("val_") for name in metrics)
            if metrics and are_of_a_validation == self.metric.startswith("val_"):
                known = [name for name in metrics if name != "step"]
                raise InputError(
                    f"No metric {self.metric}.{suggestion(self.metric, known)} There are: {', '.join(known)}."
                )
            return None
        value = metrics[self.metric]
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.lower_is_better else -value

    def on_plan(self, run: Run) -> None:
        if self.metric.startswith("val_") and not run.dataset.val:
            raise InputError(f"{self.metric} needs validation rows. Raise --split.val, or give --data.val-path.")

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        if not self.is_validated(run):
            self.badness(metrics)  # a misspelt name is found at once

    def ranking(self, run: Run) -> list[Path]:
        """The checkpoints that have the metric, the best first. Each holds its own step's metrics."""
        from loratrain.checkpoint.format import Damaged, listed, read_state

        scored = []
        for step, path in listed(run.folder).items():
            with contextlib.suppress(Damaged):
                metrics = read_state(path, verify_files=False)["metrics"]
                if self.metric in metrics:
                    scored.append((self.badness(metrics), step, path))
        return [path for _, _, path in sorted(scored)]

    def save_if_among_best(self, run: Run, metrics: dict[str, float], count: int) -> None:
        """So that a good validation between two regular saves is not lost."""
        key = f"best {count} by {self.metric}" + ("" if self.mode == "auto" else f", {self.mode}")
        badness = self.badness(metrics)
        best = run.state.setdefault(key, [])
        if badness is None or run.step == 0 or count == 0:
            return
        to_beat = max(best) if len(best) == count else math.inf
        if badness < to_beat:
            best[:] = sorted([*best, badness])[:count]
            run.request_save()


def chosen_for_export(run: Run) -> list[Path]:
    """The checkpoint that export_best would take now, if it is in use. Whatever prunes must keep it."""
    chosen = []
    for plugin in run.config.sections(Ranked).values():
        if type(plugin).choose_export is not Plugin.choose_export:
            chosen += plugin.ranking(run)[:1]
    return chosen
