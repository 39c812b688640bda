"""A task's metrics on held-out rows, and the check that a run has not diverged. All ranks call these together."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from loratrain import RunError, data
from loratrain.backends.ranks import from_rank, mean_over_ranks
from loratrain.plugins import Hooks, Run
from loratrain.plugins._checkpoints import Saver
from loratrain.plugins.score import in_use, refuse_same_names
from loratrain.prepare.dataset import Rows
from loratrain.prepare.mixture import of_source


def count_pass(run: Run, batch: data.Batch, outputs: dict[str, Tensor], sums: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds a pass's outputs to `sums`, on the device, so that nothing waits for them. Returns them detached."""
    run.passes_done += 1
    detached = {name: value.detach() for name, value in outputs.items()}
    for name, value in detached.items():
        sums[name] = sums.get(name, 0) + value.double() * batch.weight
    return detached


@dataclass
class Scores:
    metrics: dict[str, float]
    units: int  # what they are the means over


@torch.no_grad()
def score(
    run: Run,
    rows: Rows,
    is_cancelled: Callable[[], bool] = lambda: False,
    after_pass: Callable[[data.Batch], object] = lambda batch: None,
) -> Scores | None:
    """`is_cancelled` is asked before each pass. None if it says so.

    A mixture's sources come in turn, so that each pass counts for one of them, and the whole is their sum.
    """
    sources = rows.by_source() or {"": rows}
    units: Counter[str] = Counter()
    sums: dict[str, dict[str, Tensor]] = {}
    source = ""  # of the batch that the task took last

    def batches() -> Iterator[data.Step]:
        nonlocal source
        for name, own in sources.items():
            for step in run.loader.evaluation(own):
                source = name
                yield step

    run.model.eval()
    for step in run.task.steps(run, batches(), training=False):
        if step is data.NOT_YET and is_cancelled():
            return None
        units[source] += sum(map(run.task.units, step.examples))
        for batch in step.passes:
            if is_cancelled():
                return None
            count_pass(run, batch, run.task.loss(run.model, batch), sums.setdefault(source, {}))
            after_pass(batch)

    metrics = run.task.summarise(mean_over_ranks(_added_up(sums), units.total()))
    if "" not in sources:
        metrics = metrics | _metrics_by_source(run, sources, sums, units)
    return Scores(metrics, units.total())


def _added_up(sums: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    totals: dict[str, Tensor] = {}
    for own in sums.values():
        for name, value in own.items():
            totals[name] = totals.get(name, 0) + value
    return totals


def _metrics_by_source(
    run: Run, sources: dict[str, Rows], sums: dict[str, dict[str, Tensor]], units: Counter[str]
) -> dict[str, float]:
    if any(rows and source not in sums for source, rows in sources.items()):
        run.log("notice: no metrics for each source: the task's `steps` takes batches ahead, or leaves a source out.")
        return {}
    metrics: dict[str, float] = {}
    for source, own in sums.items():
        metrics |= of_source(source, run.task.summarise(mean_over_ranks(own, units[source])))
    return metrics


def score_held_out(run: Run, rows: Rows, split: str, is_cancelled: Callable[[], bool]) -> Scores | None:
    """In training: the task's metrics, and those of sampled answers where the score plugin is in use."""
    scores = score(run, rows, is_cancelled)
    plugin = in_use(run.config)
    if scores is None or plugin is None:
        return scores
    of_answers = plugin.metrics_in_training(run, split, is_cancelled)
    if of_answers is None:
        return None
    refuse_same_names(of_answers, scores.metrics)
    return Scores(scores.metrics | of_answers, scores.units)


@torch.no_grad()
def add_plugin_metrics(run: Run, hook: Hooks, metrics: dict[str, float]) -> None:
    """Rank 0's values count, so that all ranks decide alike by them."""
    if hook.is_implemented("build_metrics"):
        metrics.update(from_rank(0, hook.more_metrics(taken=metrics)))


def refuse_divergence(run: Run, saver: Saver, metrics: dict[str, float]) -> None:
    """Fails a run whose last losses are not finite. Weights that are ruined are not saved over the good ones."""
    verdicts = (_is_finite(metrics.get("loss", 0)), _is_finite(metrics.get("val_loss", 0)))
    last_step_worked, validation_worked = from_rank(0, verdicts)
    was_validated = validation_worked and len(run.dataset.val) > 0
    if not was_validated and not from_rank(0, _has_finite_outputs(run)):
        saver.finish()
        raise RunError(
            f"The loss is not finite after step {run.step}, so nothing is exported. "
            "Lower --optim.lr, or avoid fp16, and add --fresh or --resume an earlier checkpoint."
        )
    if not last_step_worked:
        saver.save(wait=True)
        raise RunError(
            f"The loss is not finite in step {run.step}, the last, so nothing is exported. Check the data, and "
            f"avoid fp16. The weights are in {saver.path()}, and more --max-steps go on from there."
        )
    if not validation_worked:
        saver.save(wait=True)
        raise RunError(
            "The loss is not finite on the validation rows, so nothing is exported. Check them, and avoid fp16. "
            f"The weights are in {saver.path()}."
        )


def _is_finite(loss: float | None) -> bool:
    return loss is not None and math.isfinite(loss)  # a checkpoint stores NaN as null


@torch.no_grad()
def _has_finite_outputs(run: Run) -> bool:
    """On one training row."""
    run.model.eval()
    (batch,) = run.loader.step([run.dataset.train[0]]).passes
    with torch.compiler.set_stance("force_eager"):  # one pass is not worth compiling for
        return bool(run.model(batch).isfinite().all())
