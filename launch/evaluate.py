"""`loratrain eval`: the metrics of a base, an adapter or a run over all of --data.path."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm import tqdm

from loratrain import InputError, RunError, train, user_path
from loratrain.config import Config, differences, dotted
from loratrain.launch import trained
from loratrain.plugins._loading import load
from loratrain.prepare.dataset import Dataset, prepare
from loratrain.prepare.origin import Origin
from loratrain.prepare.storage import as_json

# A result brings its tokenizer and its template along, and the others change no row.
BESIDE_THE_SPLIT = ("data.tokenizer", "data.chat_template", "data.cache_dir", "data.skip_bad_rows")


@dataclass
class EvalConfig(Config):
    """Print the task's metrics as one JSON object: loratrain eval [RUN | ADAPTER | MODEL] --data.path FILE."""

    only: Literal["all", "val", "test"] = "all"
    """Score only the rows that training, with the same data settings, held out for this."""


def main(argv: Sequence[str], prog: str) -> None:
    metrics = score(argv, prog)
    if torch.distributed.get_rank() == 0:
        print(json.dumps(metrics))


def check_split(config: EvalConfig, origin: Origin, dataset: Dataset, is_a_run: bool) -> None:
    """The split is drawn again here, and holds out the same rows only from the same data and settings."""
    record = origin.training_record()
    if record.get("fingerprints", {}).get("data") in (None, dataset.fingerprint()):
        return
    before, now = dotted(record.get("settings", {})), dotted(config.saved())
    changed = {
        key: change
        for key, change in differences(before, now).items()
        if key.startswith(("data.", "split.", "seed")) and key not in BESIDE_THE_SPLIT
    }
    names_before, names_now = ({Path(path).name for path in side.get("data.path", ())} for side in (before, now))
    has_own_file = f"data.{config.only}_path" in changed and now[f"data.{config.only}_path"]
    if has_own_file or (not is_a_run and names_before.isdisjoint(names_now)):
        dataset.report.append("notice: these are not the rows that training held out. It may have seen some of them.")
        return
    causes = "; ".join(changed.values())
    paths = [path for key in ("path", "val_path", "test_path") for path in now[f"data.{key}"]]
    edited = f"the content of {', '.join(paths) or 'the data'} has changed since training, or how it is read has"
    raise InputError(
        f"--only {config.only} can't find the rows that training held out: {causes or edited}. A new "
        "split could score rows that were trained on. Change that back, or score a file of unseen rows with "
        "--data.path and without --only."
    )


@torch.no_grad()
def score(argv: Sequence[str], prog: str) -> Any:
    config = trained.parse_command(argv, prog, EvalConfig)
    if "task" not in config.given:  # a classifier without its run folder names its task by its head
        head, task_name = (origin := Origin(config)).head, "sft"
        if head:
            from_pairs = origin.about.get("settings", {}).get("task") == "reward"
            task_name = "reward" if from_pairs else "classification" if len(head.labels) > 1 else "regression"
        config = trained.parse_command([*argv, "--task", task_name], prog, EvalConfig)
    if config.only == "all":
        if not config.data.path:
            raise InputError("There is nothing to score. Give --data.path.")
        config.split.val = config.split.test = 0
        config.data.val_path = config.data.test_path = ()
        config.split.stratify, config.data.stream = None, False
    is_a_run = bool(config.model.adapter) and trained.is_run(user_path(config.model.adapter or ""))
    run, task = trained.start(config), config.objective
    dataset = run.dataset = prepare(config, run.origin)
    if config.only != "all":
        check_split(config, run.origin, dataset, is_a_run)
    if not (rows := dataset.train if config.only == "all" else getattr(dataset, config.only)):
        raise InputError(f"--only {config.only}: no rows were held out for that. Give --data.path without --only.")
    if run.rank == 0:
        print("\n".join(line for line in dataset.report if not line.startswith("Using")), file=sys.stderr)
    if bool((head := task.head(run)) and head.classifies) != bool(run.origin.head):
        raise InputError(f"This is a classifier, and --task is {config.task}. Give the task that made it.")
    config.data.max_length = dataset.encoder.max_length
    load(run)

    sums: dict[str, torch.Tensor] = {}
    units = 0
    with tqdm(total=len(rows), unit=" rows", delay=2, leave=False, disable=True if run.rank else None) as bar:
        for step in task.steps(run, run.loader.evaluation(rows), training=False):
            units += sum(map(task.units, step.examples))
            for batch in step.passes:
                train.forward(run, batch, sums)
                bar.update(len(batch.examples) * run.world_size)
    metrics = task.summarise(train.mean_over_ranks(sums, units))
    if not math.isfinite(metrics["loss"]):
        raise RunError("The loss is not finite. Try --precision fp32, and check the weights.")
    return as_json(metrics | {"rows": len(rows), "scored": units})
