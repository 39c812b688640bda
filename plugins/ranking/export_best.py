"""Makes the best checkpoint the run's result, in place of the last step."""

from dataclasses import dataclass
from pathlib import Path

from loratrain import InputError
from loratrain.plugins import Run
from loratrain.plugins.ranking import _ranked


@dataclass
class ExportBest(_ranked.Ranked):
    """Exports, and scores on the test split, the checkpoint that is best by a metric."""

    def on_eval(self, run: Run, metrics: dict[str, float]) -> None:
        self.save_if_among_best(run, metrics, 1)

    def choose_export(self, run: Run) -> Path | None:
        from loratrain.checkpoint.format import Damaged, read_state

        for path in self.ranking(run):
            try:
                read_state(path)
            except Damaged as error:
                run.log(f"warning: {error} Taking the next best.")
                continue
            run.log(f"{path.name} has the {'lowest' if self.lower_is_better else 'highest'} {self.logged_as}.")
            return path
        raise InputError(
            f"No sound checkpoint has {self.logged_as}. Change --export-best.metric, or leave the plugin out."
        )
