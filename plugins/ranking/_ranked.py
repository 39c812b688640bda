"""What the plugins that compare steps by a metric have in common."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loratrain import InputError, suggestion
from loratrain.plugins import Plugin, Run, _direction, score
from loratrain.plugins._direction import LOWER_IS_BETTER as LOWER_IS_BETTER


@dataclass
class Ranked(Plugin):
    metric: str = "val_loss"
    """Any name in metrics.jsonl. A score, such as exact, stands for val_exact."""
    mode: Literal["auto", "min", "max"] = "auto"
    """Which way is better. auto is min for losses, errors, cross-entropy and perplexity, and max for the rest."""

    reads_metrics = True
    names_a_score = False  # without its val_

    @property
    def logged_as(self) -> str:
        return f"val_{self.metric}" if self.names_a_score else self.metric

    @property
    def lower_is_better(self) -> bool:
        if self.mode == "auto":
            return _direction.lower_is_better(self.metric)
        return self.mode == "min"

    def is_validated(self, run: Run) -> bool:
        """A metric that a plugin adds to validations need not start with val_."""
        return self.logged_as in run.result.get("last", {})

    def badness(self, metrics: dict[str, float]) -> float | None:
        """The metric, negated if need be so that lower is better. None for a step's metrics if it is a validation's,
        and the other way round."""
        if self.logged_as not in metrics:
            are_of_a_validation = any(name.startswith("val_") for name in metrics)
            if metrics and are_of_a_validation == self.logged_as.startswith("val_"):
                known = [name for name in metrics if name != "step"]
                raise InputError(
                    f"No metric {self.logged_as}.{suggestion(self.logged_as, known)} There are: {', '.join(known)}."
                )
            return None
        value = metrics[self.logged_as]
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.lower_is_better else -value

    def find_metric(self, run: Run) -> None:
        """A score is sampled only on held-out rows, so its bare name can mean nothing but the validation's."""
        score.refuse_unscored(self.metric.removeprefix("val_"), run.config)
        scoring = score.in_use(run.config)
        if scoring is None:
            return
        self.names_a_score = scoring.has_metric(self.metric)
        if self.metric.startswith("test_") and scoring.has_metric(self.metric.removeprefix("test_")):
            instead = self.metric.replace("test_", "val_", 1)
            raise InputError(f"{self.metric} is known only after training, so it can't compare steps. Use {instead}.")

    def on_plan(self, run: Run) -> None:
        self.find_metric(run)
        if self.logged_as.startswith("val_") and not run.dataset.val:
            raise InputError(f"{self.logged_as} needs validation rows. Raise --split.val, or give --data.val-path.")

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
                if self.logged_as in metrics:
                    scored.append((self.badness(metrics), step, path))
        return [path for _, _, path in sorted(scored)]

    def save_if_among_best(self, run: Run, metrics: dict[str, float], count: int) -> None:
        """So that a good validation between two regular saves is not lost."""
        key = f"best {count} by {self.logged_as}" + ("" if self.mode == "auto" else f", {self.mode}")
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
