"""Removes all checkpoints but the best few and the two newest."""

from dataclasses import dataclass
from pathlib import Path

from loratrain import limits
from loratrain.plugins import Run
from loratrain.plugins.ranking import _ranked
from loratrain.prepare.storage import remove


@dataclass
class KeepBest(_ranked.Ranked):
    """Keeps the best k checkpoints by a metric, and always the two newest."""

    k: int = limits(1, 0)
    """How many of the best to keep."""

    def on_plan(self, run: Run) -> None:
        if self.k:
            super().on_plan(run)
        else:
            self.find_metric(run)

    def on_eval(self, run: Run, metrics: dict[str, float]) -> None:
        self.save_if_among_best(run, metrics, self.k)

    def on_save(self, run: Run, path: Path) -> None:
        from loratrain.checkpoint.format import listed

        present = list(listed(run.folder).values())
        kept = {*present[-2:], *self.ranking(run)[: self.k], *_ranked.chosen_for_export(run)}
        for old in present:
            if old not in kept and is_all_ours(old):
                remove(old)


def is_all_ours(path: Path) -> bool:
    """Not so of a folder that is only named like a checkpoint, or of one in which a user has put a file."""
    from loratrain.checkpoint.format import Damaged, read_state

    try:
        written = read_state(path, verify_files=False)["files"]
    except Damaged:
        return False
    return {file.name for file in path.iterdir()} <= {"checkpoint.json", *written}
