"""Reads the settings: defaults, then --config FILE.yaml, then flags and key=value words. No torch here."""

import contextlib
import dataclasses
import io
import keyword
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import dotenv
import tyro

from loratrain import InputError, suggestion, user_path
from loratrain.config import Config, fields_of, flag, flatten, settings_of
from loratrain.plugins import Plugin, Task
from loratrain.plugins._finding import load
from loratrain.prepare.arguments import (
    PAIRS,
    VARIABLE,
    convert,
    key_of,
    merged_pairs,
    negated,
    read_settings,
    split_arguments,
)
from loratrain.prepare.encoding import read_text
from loratrain.redaction import REDACTED, in_each_text, remember

DEFAULT_PLUGINS = ("signals", "memory", "compile", "progress", "metrics", "clock", "watchdog", "export", "report")
USUAL_FLAGS = """The flags that most runs need:
  --data.path FILE...      chats, prompts with responses, or text: JSONL, CSV, Parquet, a URL or a Hub data set
  --model.name NAME        a Hub id or a folder
  --output-dir FOLDER      the same command resumes the run that is there
  --task NAME              sft, pretrain, dpo, grpo, ppo, classification, regression or reward
  --epochs N               or --max-steps N
  --batch-size N           rows in a step, over all ranks
  --optim.lr RATE          the peak learning rate
  --lora.r N               the adapters' rank; 0 trains all weights
  --quant.type nf4         QLoRA: the base in 4 bits
  --data.max-length N      longer rows are cut, and counted
  --backend NAME           ddp, fsdp or deepspeed, under torchrun
  --config FILE.yaml       any of the settings, from a file
"""
# The data settings that say where rows are. The others make tokens, so they can't do with a ${REDACTED} in them.
DATA_SOURCES = ("data.path", "data.val_path", "data.test_path", "data.fetch_command")

Extended = TypeVar("Extended", bound=Config)


def parse(
    argv: Sequence[str],
    prog: str = "train.py",
    base: type[Extended] = Config,  # type: ignore[assignment]
    plugins: Sequence[str] = (),
) -> Extended:
    """The command line, the YAML file that it names and .env, checked. A command may extend Config, and add plugins."""
    # Plugins and the task bring flags of their own, so they are loaded first.
    task, added, removed = read_early(argv, base, {"task": "sft", "plugins": [], "without": []}).values()
    schema = _schema(base, "".join(task[:1]), [*added, *plugins], removed)
    settings = {key: (kind, spec) for key, kind, spec in settings_of(schema)}
    flags, given = _read_given(argv, schema)  # again, now that their switches are known

    # YAML values and words reach tyro as its defaults.
    values = {key: _default(spec) for key, (_, spec) in settings.items()}
    as_typed = {key: value for key, value in given.items() if VARIABLE.search(str(value))}
    for key, value in given.items():
        if key.startswith("variables."):
            values["variables"][key.removeprefix("variables.")] = convert(key, value, str)
            as_typed[key] = value
        elif key in settings and (key, value) != ("variables", None):
            values[key] = convert(key, value, settings[key][0])
        elif not (inner := [name for name in [*settings, "variables.NAME"] if name.startswith(f"{key}.")]):
            raise InputError(f"Unknown setting {key}.{_hint(key, settings)}")
        elif value is not None:  # a section may have nothing under it
            raise InputError(f"{key} is a section, not a setting. Give a setting in it, such as {inner[0]}.")
    if "help" in flags and base is Config:
        print(USUAL_FLAGS)
    values = flatten(_run_tyro(schema, flags, settings, values, prog)) | {"variables": values["variables"]}

    for key, (_, spec) in settings.items():
        if key.startswith("data.") and key not in DATA_SOURCES and REDACTED in str(values[key]):
            raise InputError(f"{flag(key)} was saved without a part of a URL that may be a secret. Give it again.")
        low, below = spec.metadata.get("limits", (None, None))
        if low is not None and isinstance(values[key], int | float) and not low <= values[key] < below:
            bounds = f"at least {low:g}" + (f" and below {below}" if below < math.inf else "")
            raise InputError(f"{flag(key)} must be {bounds}, not {as_typed.get(key, values[key])}.")
    config: Extended = _build(schema, values)
    config.as_typed, config.given = as_typed, {key.replace(".no_", ".") for key in (*flags, *given)}
    return config


def read_early(argv: Sequence[str], base: type, defaults: dict[str, Any]) -> dict[str, Sequence[str]]:
    """Loads .env, and reads a few settings as lists of words, before the others are known."""
    if Path(".env").is_file():
        for name, text in dotenv.dotenv_values(stream=io.StringIO(read_text(Path(".env")))).items():
            if text is not None:  # as UTF-8, whatever the locale
                os.environb.setdefault(name.encode(), text.encode())
    os.environ.setdefault("REDACTED", REDACTED)  # it stands for itself, so that a run's config.yaml can be read
    flags, given = _read_given(argv, base)
    return {key: flags.get(key) or convert(key, (defaults | given)[key], tuple[str, ...]) for key in defaults}


def _read_given(argv: Sequence[str], schema: type) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """The flags, and the values from YAML files and words that no flag overrules."""
    flags, words = split_arguments(argv, _switches(schema), [key for key, _, _ in settings_of(schema)])
    for key in ("config", "data.path"):  # as after an unset shell variable
        if key in flags and not (flags[key] and all(flags[key])):
            raise InputError(f"{flag(key)} needs a file, and got nothing.")
    layers = [*(read_settings(user_path(path)) for path in flags.pop("config", [])), words]
    given = {key: value for layer in layers for key, value in layer.items() if key not in flags}
    pairs = [layer[PAIRS] for layer in (*layers, flags) if PAIRS in layer]
    if len(pairs) > 1 and pairs[-1]:  # each sets only its own keys; an empty one clears all
        flags.pop(PAIRS, None)
        given[PAIRS] = merged_pairs(*pairs)
    in_each_text(remember, [flags, given])
    return flags, given


def _switches(schema: type) -> set[str]:
    keys = {key for key, kind, _ in settings_of(schema) if kind is bool}
    return keys | set(map(negated, keys))


def _run_tyro(schema: type, flags: dict[str, list[str]], settings: dict[str, Any], values: Any, prog: str) -> Any:
    known = ["help", *settings, *sorted(_switches(schema))]
    for key in flags.keys() - known:
        raise InputError(f"Unknown flag {flag(key)}.{_hint(flag(key), map(flag, known))}")
    for key, texts in flags.items():  # for a message like that of a YAML value
        if key in settings and settings[key][0] is not bool and not _is_list(settings[key][0]):
            if len(texts) != 1:
                raise InputError(f"{flag(key)} takes one value, and got {len(texts)}. Quote a value that has spaces.")
            convert(flag(key), texts[0], settings[key][0])
    arguments = [word for key, texts in flags.items() for word in (flag(key), *texts)]
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            default, markers = _build(schema, values, checked=False), [tyro.conf.HelptextFromCommentsOff]  # slow
            return tyro.cli(schema, args=arguments, default=default, prog=prog, config=markers)
    except SystemExit as stop:
        if not stop.code:
            raise
        unboxed = re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]", " ", complaint.getvalue().strip().partition("\n")[2])
        raise InputError(" ".join(unboxed.split())) from None


def _is_list(kind: Any) -> bool:
    return any(get_origin(option) in (tuple, list, set, dict) for option in (kind, *get_args(kind)))


def _hint(name: str, known: Iterable[str]) -> str:
    if name == "version":
        return " A manifest is run by `loratrain pipeline FILE`."
    names = list(known)
    in_section = [other for other in names if other.startswith(f"{name}.")]  # its main setting comes first
    same_ending = sorted(other for other in names if other.endswith("." + name.lstrip("-")))
    if related := in_section or same_ending:
        return f" Did you mean {related[0]}?"
    return suggestion(name, names) or " --help lists them all; a plugin's need it named in --plugins."


def _schema(base: type[Config], task: str, added: Sequence[str], removed: Sequence[str]) -> type:
    """Config, with one more section for the task and for each plugin."""
    names = list(dict.fromkeys([*DEFAULT_PLUGINS, *added]))
    for name in set(removed) - set(names):
        raise InputError(f"--without {name}: no such plugin is in use. In use: {', '.join(names)}.")
    wanted = [(task, Task), *((name, Plugin) for name in names if name not in removed)]
    sections: dict[str, type] = {}
    for name, kind in wanted:
        key = key_of(Path(name).stem)
        if key in sections or key in vars(base()) or hasattr(base, key) or key in ("config", "help"):
            raise InputError(f"{name}: its flags would start with {flag(key)}, which is taken. Rename the file.")
        if not key.isidentifier() or keyword.iskeyword(key):
            raise InputError(f"{name}: a file's name becomes its flags' prefix. Rename it like my_plugin.py.")
        sections[key] = load(name, kind)
    fields = [(key, section, field(default_factory=section)) for key, section in sections.items()]
    return dataclasses.make_dataclass("Config", fields, bases=(base,), namespace={"__doc__": base.__doc__})


def _default(spec: dataclasses.Field[Any]) -> Any:
    if spec.default_factory is not dataclasses.MISSING:
        return spec.default_factory()
    return tyro.MISSING if spec.default is dataclasses.MISSING else spec.default


def _build(section: Any, values: dict[str, Any], prefix: str = "", checked: bool = True) -> Any:
    """Dotted values to nested dataclasses. Unchecked, no __post_init__ runs: values may be missing."""
    arguments = {}
    for spec, kind in fields_of(section):
        key = prefix + spec.name
        arguments[spec.name] = values[key] if key in values else _build(kind, values, key + ".", checked)
    if checked:
        return section(**arguments)
    instance = object.__new__(section)
    vars(instance).update(arguments)
    return instance
