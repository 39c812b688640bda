"""Stops when a metric has stopped improving."""

import math
from dataclasses import dataclass

from loratrain import limits
from loratrain.plugins import Run
from loratrain.plugins.ranking import _ranked


@dataclass
class EarlyStop(_ranked.Ranked):
    """Ends the run as early_stopped."""

    patience: int = limits(3, 1)
    """How many validations in a row may bring no gain. For a training metric, how many steps."""
    min_gain: float = limits(0.0, 0)
    """A gain counts only if it beats the best so far by more than this."""

    def on_start(self, run: Run) -> None:
        self.seen = run.state.setdefault(f"early stop by {self.logged_as}", {"best": None, "waited": 0})
        if self.seen.get("lower_is_better", self.lower_is_better) != self.lower_is_better:
            run.log("notice: --early-stop.mode has changed, so its patience starts again.")
            self.seen.update(best=None, waited=0)
        self.seen["lower_is_better"] = self.lower_is_better
        if run.total_steps > self.seen.get("tired_in_a_run_of", math.inf):  # more steps were asked for
            self.seen["waited"] = 0
            del self.seen["tired_in_a_run_of"]
        self.stop_if_tired(run)

    def on_eval(self, run: Run, metrics: dict[str, float]) -> None:
        badness = self.badness(metrics)
        if badness is None:
            return
        to_beat = math.inf if self.seen["best"] is None else self.seen["best"] - self.min_gain
        if badness < to_beat:
            self.seen.update(best=badness, waited=0)
        else:
            self.seen["waited"] += 1
        self.stop_if_tired(run)

    def on_step(self, run: Run, metrics: dict[str, float]) -> None:
        if self.logged_as in metrics or not self.is_validated(run):
            self.on_eval(run, metrics)

    def stop_if_tired(self, run: Run) -> None:
        """Once the patience has run out. The run's length is noted, since a longer one gets new patience."""
        if self.seen["waited"] < self.patience:
            return
        self.seen["tired_in_a_run_of"] = run.total_steps
        if run.step < run.total_steps and not run.wants_stop:
            run.log(f"{self.logged_as} has not improved in {self.seen['waited']} tries: stopping.")
            run.request_stop("early_stopped")
