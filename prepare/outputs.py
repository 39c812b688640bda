"""Tells what runs, sweeps, stores and the cache wrote from the user's data, where a folder or a glob holds both."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

# A run, a sweep or a model may share its folder with the user's files, so there only these names are ours.
IN_A_RUN = re.compile(
    r"config\.yaml|metrics\.jsonl|result\.json|report\.html|reference-\w+\.bin|(earlier|rejected)-\d+"
    r"|checkpoints|adapter|model|profile|pipeline|tensorboard|wandb|loratrain-system-prompt\.json"
)
IN_A_SWEEP = re.compile(r"sweep\.(json|svg)|ranking\.(json|txt)|best\.yaml|report\.html|trial-\d+(\.json|\.log)?")
IN_A_MODEL = re.compile(
    r"(.*config|tokenizer|special_tokens_map|added_tokens|vocab|trainer_state|.*\.index)\.json|(merges|vocab)\.txt"
    r"|README\.md|.*\.(safetensors|bin|model|jinja|py)"
)
ANSWERS = "answers"  # the score plugin's folder
ANSWERS_INDEX = "loratrain-answers.json"
SYSTEM_PROMPT = "loratrain-system-prompt.json"  # the one that a run's rows share
# A folder with one of these is all an adapter, a checkpoint, an item in a store, or sampled answers.
MARKERS = ("adapter_config.json", "checkpoint.json", "loratrain.json", "loratrain-claim.json", ANSWERS_INDEX)
# A run's config.yaml has all of these keys, and one that a user wrote hardly does.
SETTINGS = {"backend", "micro_tokens", "checkpoint_layers", "fresh", "without", "variables", "speed", "fsdp"}
WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


def output_test(top: Path, cache: Path) -> Callable[[Path], bool]:
    """Returns a function that says whether a path below `top` is some run's output. It looks at each folder once."""
    cache = cache.resolve()

    @functools.cache
    def own_names(folder: Path) -> re.Pattern[str] | None:
        if is_sweep(folder):
            return IN_A_SWEEP
        if _is_run(folder):
            return IN_A_RUN
        if _has(folder, "config.json") and _has(folder, *WEIGHTS):
            return IN_A_MODEL
        return None

    @functools.cache
    def is_output_folder(folder: Path) -> bool:
        if folder == top or folder == folder.parent:
            return False
        return is_named_by_us(folder) or folder.resolve() == cache or _is_all_ours(folder)

    def is_named_by_us(path: Path) -> bool:
        names = own_names(path.parent)
        return bool(names and names.fullmatch(path.name)) or is_output_folder(path.parent)

    def is_output(path: Path) -> bool:
        if not path.is_dir():
            return is_named_by_us(path)
        if is_output_folder(path):
            return True
        inside = list(path.glob("[!.]*"))  # as in runs/, which holds nothing else
        return bool(inside) and all(map(is_output, inside))

    return is_output


def is_sweep(folder: Path) -> bool:
    return re.match(rb'\{\s*"format_version": \d+,\s*"settings": \{', first_bytes(folder / "sweep.json")) is not None


def _is_run(folder: Path) -> bool:
    """A run saves every setting, and a pipeline has its state there before its run begins."""
    keys = {key.decode() for key in re.findall(rb"(?m)^(\w+):", first_bytes(folder / "config.yaml"))}
    return keys >= SETTINGS or _has(folder, "pipeline/controller.lock")


def _is_all_ours(folder: Path) -> bool:
    is_named_by_key = re.fullmatch(r"[0-9a-f]{32}(\.partial)?", folder.name)
    is_cached = is_named_by_key and _has(folder.parent, f"{folder.stem}.lock", f"{folder.stem}.sha256")
    is_default_run = folder.parent.name == "runs" and _is_run(folder)  # with whatever its plugins wrote
    return bool(_has(folder, *MARKERS) or is_cached or is_default_run)


def _has(folder: Path, *names: str) -> bool:
    return any(os.path.isfile(folder / name) for name in names)  # noqa: PTH113  pathlib raises if it may not look


def first_bytes(path: Path, count: int = 2**16) -> bytes:
    """Empty if it is no file that can be read."""
    if not _has(path.parent, path.name):
        return b""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError:
        return b""
