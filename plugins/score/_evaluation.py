"""The scores of `loratrain eval`: one split, on its own or against the base."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loratrain import InputError, printable
from loratrain.plugins import Run
from loratrain.plugins.score import Score, _base, _paired, _saved, refuse_same_names
from loratrain.prepare.dataset import Rows
from loratrain.redaction import hidden


class Evaluation:
    """All ranks make it and call it together. Whatever is printed goes to stderr, since stdout is one JSON object."""

    def __init__(self, run: Run, plugin: Score, split: str, rows: Rows, folder: Path, against_base: bool) -> None:
        """Checks all that can be checked before the weights load. `folder` gets answers/."""
        self.run = run
        self.plugin = plugin
        self.split = split
        self.rows = rows
        self.folder = folder
        with contextlib.redirect_stdout(sys.stderr):
            plugin.plan(run, {split: rows})
        self.base = _base.find_base(run) if against_base else None
        if run.rank == 0:
            _saved.refuse_foreign(folder)
            try:
                _saved.make_folder(folder)
            except OSError as error:
                problem = f"Cannot save the answers in {folder}: {error.strerror}."
                raise InputError(f"{problem} Give another place with --output-dir.") from None

    def __call__(self, task_metrics: dict[str, float]) -> dict[str, Any]:
        """What is added to the command's output."""
        run = self.run
        with contextlib.redirect_stdout(sys.stderr):
            records = self._records()
            metrics = self.plugin.means(records)
            refuse_same_names(metrics, task_metrics)
            output: dict[str, Any] = metrics | {"rows_used": self.split, "rows_answered": len(records)}
            output |= self.plugin.means_by_source(records, self.rows)
            if self.base:
                output |= self._compare(self.base, records, metrics)
            if run.rank == 0:
                path = _saved.write(self.folder, f"eval-{self.split}", records)
                output["answers"] = str(path)
                run.log(printable(f"The answers are in {path}."))
                if self.base:
                    step = run.origin.about.get("metrics", {}).get("step")
                    _saved.note_comparison(self.folder, output | {"answers": path.name, "step": step})
        return output

    def _records(self) -> list[_saved.Record]:
        records = self.plugin.records(self.run, self.split, is_cancelled=lambda: False)
        assert records, "nothing cancels it"
        return records

    def _compare(self, base: Run, records: Sequence[_saved.Record], metrics: dict[str, float]) -> dict[str, Any]:
        """Also puts the base's answers into `records`."""
        run = self.run
        quantised = "" if base.config.quant.type == "none" else f" in {base.config.quant.type}"
        run.log(printable(f"Base: {base.config.model.name}{quantised}, with the same prompts."))
        _base.swap_in(base, run)
        base_records = self._records()
        for record, of_base in zip(records, base_records, strict=True):
            record |= {f"base_{key}": of_base[key] for key in ("answer", "cut_off", "scores")}

        comparisons = {}
        for name in metrics:
            both = [record for record in records if name in record["scores"] and name in record["base_scores"]]
            if both:
                scores = [record["scores"][name] for record in both]
                comparisons[name] = _paired.compare(name, scores, [record["base_scores"][name] for record in both])
                run.log(_in_words(name, comparisons[name]))
        warnings = self._warnings(records)
        for warning in warnings:
            run.log(f"warning: {warning}")
        base_metrics = {f"base_{name}": value for name, value in self.plugin.means(base_records).items()}
        against_base = {name: dataclasses.asdict(found) for name, found in comparisons.items()}
        return base_metrics | {"against_base": against_base, "warnings": warnings}

    def _warnings(self, records: Sequence[_saved.Record]) -> list[str]:
        """What may make the verdicts mislead. It goes wherever they go."""
        of_the_rows = [line for line in self.run.dataset.report if line.startswith("warning: ")]
        warnings = [hidden(line.removeprefix("warning: ")) for line in of_the_rows]
        if cut_off := sum(record["base_cut_off"] and not record["cut_off"] for record in records):
            warnings.append(
                f"in {cut_off:,} of {len(records):,} rows, only the base's answer was cut off. "
                "It may score better with a higher --score.max-tokens."
            )
        return warnings


def _in_words(name: str, comparison: _paired.Comparison) -> str:
    low, high = comparison.interval
    return (
        f"{name}: {comparison.verdict}. "
        f"The difference is {comparison.difference:+.3f} (95% interval: {low:+.3f} to {high:+.3f}); "
        f"of {comparison.rows:,} rows, {comparison.better:,} got better and {comparison.worse:,} worse."
    )
