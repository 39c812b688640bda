"""`loratrain eval`: the metrics of a base, an adapter or a run over all of --data.path."""

import itertools
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm import tqdm

from loratrain import InputError, RunError, printable, user_path
from loratrain.checkpoint.ownership import is_report
from loratrain.command_line import section_name
from loratrain.config import Config
from loratrain.config_keys import differences, dotted
from loratrain.launch import trained
from loratrain.plugins import Run, _scoring
from loratrain.plugins._loading import load
from loratrain.plugins.report._page import Shown, page
from loratrain.plugins.score import in_use
from loratrain.plugins.score._evaluation import Evaluation
from loratrain.prepare import mixture_report
from loratrain.prepare.dataset import TITLES, Dataset, Rows, prepare
from loratrain.prepare.origin import Origin
from loratrain.prepare.storage import as_json, write_text

# A result brings its tokenizer and its template along, and the others change no row.
BESIDE_THE_SPLIT = ("data.tokenizer", "data.chat_template", "data.cache_dir", "data.skip_bad_rows", "data.ignore_media")


@dataclass
class EvalConfig(Config):
    """Print the task's metrics as one JSON object: loratrain eval [RUN | ADAPTER | MODEL] --data.path FILE."""

    only: Literal["all", "val", "test"] = "all"
    """Score only the rows that training, with the same data settings, held out for this.
    With the score plugin, the default for a run's own data is its test rows, or else its validation rows."""
    against_base: bool = False
    """With the score plugin: score the base too, and say whether the difference is more than noise."""


def main(argv: Sequence[str], prog: str) -> None:
    metrics = score(argv, prog)
    if torch.distributed.get_rank() == 0:
        print(json.dumps(metrics))


def check_split(config: EvalConfig, origin: Origin, dataset: Dataset, is_a_run: bool) -> None:
    """The split is drawn again here, and holds out the same rows only from the same data and settings."""
    record = origin.training_record()
    if record.get("fingerprints", {}).get("data") in (None, dataset.fingerprint()):
        return
    before = dotted(record.get("settings", {}))
    now = dotted(config.saved())
    changed = {
        key: change
        for key, change in differences(before, now).items()
        if key.startswith(("data.", "split.", "seed", "pretrain.keep_rest")) and key not in BESIDE_THE_SPLIT
    }
    has_own_file = f"data.{config.only}_path" in changed and now[f"data.{config.only}_path"]
    is_other_data = not is_a_run and _file_names(before).isdisjoint(_file_names(now))
    if has_own_file or is_other_data:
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


def _file_names(settings: dict[str, Any]) -> set[str]:
    return {Path(path).name for path in settings.get("data.path", ())}


@torch.no_grad()
def score(argv: Sequence[str], prog: str) -> Any:
    config = _read_settings(argv, prog)
    run_folder = _run_folder(config)
    plugin = in_use(config)
    run = trained.start(config)
    run.dataset = prepare(config, run.origin)
    if config.only != "all" and "only" not in config.given:
        _choose_held_out(config, run.dataset)
    if config.only != "all":
        check_split(config, run.origin, run.dataset, run_folder is not None)
    if plugin:
        run.dataset.report.append(_rows_in_words(config, run.origin))
    rows: Rows = run.dataset.train if config.only == "all" else getattr(run.dataset, config.only)
    if not rows:
        raise InputError(f"--only {config.only}: no rows were held out for that. Give --data.path without --only.")
    if run.rank == 0:
        left_out = ("Using", mixture_report.TITLE, *run.origin.rope_lines())  # `trained.start` has printed the latter
        print("\n".join(line for line in run.dataset.report if not line.startswith(left_out)), file=sys.stderr)
    _check_task(run)
    config.data.max_length = run.dataset.encoder.max_length
    folder = run_folder if run_folder and not config.output_dir else config.folder()
    evaluation = Evaluation(run, plugin, config.only, rows, folder, config.against_base) if plugin else None
    load(run)

    hidden = None if run.rank == 0 else True  # None shows it only on a terminal
    with run.cleanup, tqdm(total=len(rows), unit=" rows", delay=2, leave=False, disable=hidden) as bar:
        scores = _scoring.score(run, rows, after_pass=lambda batch: bar.update(len(batch.examples) * run.world_size))
    assert scores, "nothing cancels it"
    if not math.isfinite(scores.metrics.get("loss", 0)):  # a task that has lost its rewards has none
        raise RunError("The loss is not finite. Try --precision fp32, and check the weights.")
    output = scores.metrics | {"rows": len(rows), "scored": scores.units}
    if evaluation:
        output |= evaluation(scores.metrics)
    if config.against_base and folder == run_folder and run.rank == 0:
        _update_report(folder)
    return as_json(output)


def _run_folder(config: EvalConfig) -> Path | None:
    """Until `Origin` has put its adapter or its model in its place."""
    folder = user_path(config.model.adapter) if config.model.adapter else None
    return folder if folder and trained.is_run(folder) else None


def _choose_held_out(config: EvalConfig, dataset: Dataset) -> None:
    if not dataset.test and not dataset.val:
        raise InputError(
            "This run held out no rows, and scores on trained rows would mislead. Give unseen rows with --data.path, "
            "or score the trained ones anyway with --only all."
        )
    config.only = "test" if dataset.test else "val"


def _rows_in_words(config: EvalConfig, origin: Origin) -> str:
    if config.only != "all":
        return f"These are the {TITLES[config.only]} rows (--only {config.only})."
    trained_on = dotted(origin.training_record().get("settings", {})).get("data.path", ())
    for before, now in itertools.product(_places(trained_on), _places(config.data.path)):
        if _may_overlap(before, now) or _may_overlap(now, before):
            return (
                f"warning: these are all rows, and the model was trained on {printable(before.name)}. Scores on "
                "trained rows say nothing about new ones: name the run's folder with --only val or --only test."
            )
    return "These are all rows of --data.path. Any that the model was trained on flatter it."


def _may_overlap(path: Path, other: Path) -> bool:
    """`other` may be a copy of it, its folder, or a glob."""
    return path.name == other.name or path.is_relative_to(other) or fnmatch(str(path), str(other))


def _update_report(folder: Path) -> None:
    path = folder / "report.html"
    if is_report(path):
        write_text(path, page([Shown.read(folder)]))
        print(f"The rows that got worse are in {path}.", file=sys.stderr)


def _with_the_runs_plugins(argv: Sequence[str]) -> list[str]:
    """Where score is among either, --plugins adds to the run's: the model may need those, and they have settings."""
    words = list(argv)
    starts_with_a_folder = bool(words) and trained.is_a_folder_name(words[0])
    flags = words[1:] if starts_with_a_folder else words
    folder = Path(words[0]) if starts_with_a_folder else trained.run_named_by(flags, EvalConfig)
    if folder is None or not trained.is_run(folder):
        return words
    named = trained.read_setting(flags, EvalConfig, "plugins")
    own = trained.setting_of(folder, EvalConfig, "plugins")
    if not named or "score" not in (*named, *own):
        return words
    by_section = {section_name(name): name for name in (*own, *named)}  # a file that has moved is named anew
    left_out = [name for name in trained.setting_of(folder, EvalConfig, "without") if name not in named]
    return [*words, "--plugins", *by_section.values(), "--without", *left_out]


def _is_a_runs_own_data(config: EvalConfig) -> bool:
    folder = _run_folder(config)
    if folder is None:
        return False
    return _places(trained.setting_of(folder, EvalConfig, "data.path")) == _places(config.data.path)


def _places(paths: Sequence[str]) -> list[Path]:
    return [user_path(path).resolve() for path in paths]


def _read_settings(argv: Sequence[str], prog: str) -> EvalConfig:
    argv = _with_the_runs_plugins(argv)
    config = trained.parse_command(argv, prog, EvalConfig)
    if "task" not in config.given:
        argv += ["--task", _task_of(Origin(config))]
        config = trained.parse_command(argv, prog, EvalConfig)
    if config.against_base and not in_use(config):
        raise InputError("--against-base compares the scores of sampled answers. Add --plugins score.")
    if in_use(config) and "only" not in config.given and _is_a_runs_own_data(config):
        config = trained.parse_command([*argv, "--only", "val"], prog, EvalConfig)  # or test, once the rows are split
        config.given.remove("only")
    names_weights = any("data.weights" in word for word in argv)
    if config.data.weights and len(config.data.weights) != len(config.data.path) and not names_weights:
        config.data.weights = (1.0,) * len(config.data.path)  # a run's, for other paths: each is still scored apart
    if config.only == "all":  # nothing is held out, so that the training split is all of --data.path
        if not config.data.path:
            raise InputError("There is nothing to score. Give --data.path.")
        config.split.val = config.split.test = 0
        config.split.stratify = None
        config.data.val_path = config.data.test_path = ()
        config.data.stream = False
    return config


def _task_of(origin: Origin) -> str:
    """A classifier without its run folder names its task by its head."""
    if not origin.head:
        return "sft"
    if origin.about.get("settings", {}).get("task") == "reward":
        return "reward"
    return "classification" if len(origin.head.labels) > 1 else "regression"


def _check_task(run: Run) -> None:
    run.task.other_models(run)  # it refuses those that don't suit
    head = run.task.head(run)
    task_classifies = head is not None and head.classifies
    if task_classifies != bool(run.origin.head):
        raise InputError(f"This is a classifier, and --task is {run.config.task}. Give the task that made it.")
