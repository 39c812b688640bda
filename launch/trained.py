"""What eval, predict, generate and merge have in common: finding a run's result."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from loratrain import pretrained, printable, train, user_path
from loratrain.arguments import Extended, parse, read_early
from loratrain.backends import devices
from loratrain.backends.ranks import meet
from loratrain.command_line import Beside
from loratrain.config import Config
from loratrain.config_keys import flag
from loratrain.plugins import Run
from loratrain.prepare.origin import Origin

Keys = Mapping[str, Any]


def parse_command(argv: Sequence[str], prog: str, kind: type[Extended]) -> Extended:
    """A folder may come first: a run, whose settings then apply, an adapter, or a model."""
    flags = list(argv)
    if flags and is_a_folder_name(flags[0]):
        return parse_for_folder(flags[0], flags[1:], prog, kind, {})

    run_folder = run_named_by(flags, kind)
    names_an_adapter = any(word.lstrip("-").startswith("model.adapter") for word in flags)
    if run_folder is None or names_an_adapter:
        return _parse(flags, prog, kind, {})
    return _parse_for_run(str(run_folder), flags, prog, kind, {})


def parse_for_folder(folder: str, flags: list[str], prog: str, kind: type[Extended], keys: Keys) -> Extended:
    """`keys` are those of a call from Python."""
    if is_run(Path(folder)):
        return _parse_for_run(folder, flags, prog, kind, keys)
    return _parse(["--model.adapter", folder, *flags], prog, kind, keys)


def _parse(flags: list[str], prog: str, kind: type[Extended], keys: Keys) -> Extended:
    return parse(flags, prog, kind, beside=Beside(keys, drops_objects=True))


def is_a_folder_name(word: str) -> bool:
    """As against a flag, or a key=value word."""
    return not word.startswith("-") and "=" not in Path(word).name


def run_named_by(flags: list[str], kind: type[Config]) -> Path | None:
    """A run's config.yaml, or its --output-dir, stands for its result too, and not for its base."""
    folders = [Path(word.removeprefix("--config=")).parent for word in flags if word.endswith("config.yaml")]
    folders += [user_path(name) for name in read_setting(flags, kind, "output_dir") if name]
    return next(filter(is_run, folders), None)


def read_setting(flags: list[str], kind: type[Config], key: str) -> Sequence[str]:
    """As a list of words, before the plugins are known."""
    return read_early(flags, kind, {key: []}, Beside(drops_objects=True))[key]


def setting_of(run_folder: Path, kind: type[Config], key: str) -> Sequence[str]:
    """As `read_setting`, from a run's config.yaml."""
    return read_setting(["--config", str(run_folder / "config.yaml")], kind, key)


def _parse_for_run(folder: str, flags: list[str], prog: str, kind: type[Extended], keys: Keys) -> Extended:
    of_run = ["--config", str(Path(folder, "config.yaml")), "--model.adapter", folder]
    if Path(folder, "model").is_dir() and not Path(folder, "adapter").is_dir():  # the merged model is not quantised
        of_run.append("quant.type=none")
    # The result has the tokenizer, the template and the context as trained, and knows its base wherever it is used.
    of_run += ["data.tokenizer=None", "data.chat_template=None", "model.rope_factor=None", "output_dir=None"]
    config = _parse([*of_run, *flags], prog, kind, keys)
    if getattr(config, "only", "all") == "all":  # --data.max-samples is kept only to find the run's own splits again
        config = _parse([*of_run, "data.max_samples=None", *flags], prog, kind, keys)
    if not any("model.name" in word for word in (*flags, *keys)):
        config.given.discard("model.name")
    return config


def is_run(folder: Path) -> bool:
    has_run_files = all((folder / name).is_file() for name in ("config.yaml", "result.json"))
    has_weights = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return has_run_files and not has_weights


def start(config: Config) -> Run:
    run = _without_training(train.join(config, meet()))
    if run.rank == 0:
        quantised = "" if config.quant.type == "none" else f" in {config.quant.type}"
        used = f"Model: {config.model.name}{quantised}, with {config.model.adapter or 'no adapter'}."
        print(printable(used), *run.origin.rope_lines(), sep="\n", file=sys.stderr)
    return run


def start_alone(config: Config) -> Run:
    """With no process group, and whatever job this process is a rank of: on that rank's card, if it is one."""
    os.environ.setdefault("LOCAL_RANK", "0")
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    device = devices.choose_device(config)
    dtype = pretrained.DTYPES[devices.choose_precision(config.precision, device, world_size=1)]
    return _without_training(Run(config, config.folder(), 0, 1, device, dtype, dist.HashStore()))


def _without_training(run: Run) -> Run:
    run.origin = Origin(run.config)
    run.trains = False
    if run.rank == 0:
        for key, names in run.config.dropped.items():
            gone = f"{flag(key)} had Python objects in training, which are left out here: {', '.join(names)}"
            print(f"notice: {gone}. A .py file can take their place.", file=sys.stderr)
    return run
