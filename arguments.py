"""From the command line to a checked Config. No torch here.

command_line.py gathers what was typed, the task and the plugins add their sections, and tyro reads each value.
"""

import dataclasses
import io
import keyword
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import dotenv

from loratrain import InputError, suggestion
from loratrain.command_line import Beside, FlagValues, as_in_yaml, negated, read_given, section_name
from loratrain.config import Config
from loratrain.config_keys import default_of, fields_of, flag, name_of, settings_of
from loratrain.help import show_help
from loratrain.plugins import Plugin, Task
from loratrain.plugins._finding import load
from loratrain.prepare.arguments import convert, is_list, parse_value
from loratrain.prepare.encoding import read_text
from loratrain.redaction import REDACTED, VARIABLE

DEFAULT_PLUGINS = (
    "signals", "memory", "compile", "expert_load", "progress", "metrics", "clock", "watchdog", "export", "report",
)  # fmt: skip
# The data settings that say where rows are. The others make tokens, so they can't do with a ${REDACTED} in them.
DATA_SOURCES = ("data.path", "data.val_path", "data.test_path", "data.fetch_command")
EARLY = {"task": "sft", "plugins": [], "without": []}  # these decide which other settings there are

Extended = TypeVar("Extended", bound=Config)


def parse(
    argv: Sequence[str],
    prog: str = "train.py",
    base: type[Extended] = Config,  # type: ignore[assignment]
    plugins: Sequence[str] = (),
    beside: Beside | None = None,
) -> Extended:
    """The command line, the YAML file that it names and .env, checked. A command may extend Config, and add plugins."""
    # The task and the plugins bring flags of their own, so they are loaded first.
    chosen = read_early(argv, base, EARLY, beside)
    schema = _schema(base, chosen, plugins)
    given = read_given(argv, schema, beside)  # again, now that their switches are known
    if _as_lists(given, EARLY) != chosen:  # in `--profile.shapes task=dpo`, the word had passed for a value
        chosen = _as_lists(given, EARLY)
        schema = _schema(base, chosen, plugins)
        given = read_given(argv, schema, beside)

    if isinstance(given.get("help"), FlagValues):
        named = [section_name(name) for name in (*chosen["plugins"], *plugins)]
        show_help(schema, prog, section_name(chosen["task"][0]), named)
    values = _read_values(given, schema)
    as_typed = {key: as_in_yaml(typed) for key, typed in given.items() if _is_saved_as_typed(key, typed)}
    _check(values, schema, as_typed)

    config: Extended = _build(schema, values)
    config.as_typed = as_typed
    config.given = set(given)
    config.dropped = dict(beside.dropped) if beside else {}
    return config


def read_early(
    argv: Sequence[str], base: type, defaults: dict[str, Any], beside: Beside | None = None
) -> dict[str, Sequence[str]]:
    """Loads .env, and reads a few settings as lists of words, before the others are known."""
    _load_dotenv()
    return _as_lists(read_given(argv, base, beside), defaults)


def _as_lists(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Sequence[str]]:
    early: dict[str, Sequence[str]] = {}
    for key, default in defaults.items():
        typed = given.get(key, default)
        if isinstance(typed, FlagValues):
            early[key] = list(typed) or convert(key, default, tuple[str, ...])
        else:
            early[key] = convert(key, typed, tuple[str, ...])
    return early


def _load_dotenv() -> None:
    if Path(".env").is_file():
        for name, text in dotenv.dotenv_values(stream=io.StringIO(read_text(Path(".env")))).items():
            if text is not None:
                os.environb.setdefault(name.encode(), text.encode())  # as UTF-8, whatever the locale
    os.environ.setdefault("REDACTED", REDACTED)  # it stands for itself, so that a run's config.yaml can be read


def _is_saved_as_typed(key: str, typed: Any) -> bool:
    return key.startswith("variables.") or bool(VARIABLE.search(str(typed)))


# --- The task's and the plugins' sections ----------------------------------------------------------


def _schema(base: type[Config], chosen: dict[str, Sequence[str]], added: Sequence[str]) -> type:
    """Config, with one more section for the task and for each plugin."""
    task = chosen["task"][0] if chosen["task"] else ""
    names = list(dict.fromkeys([*DEFAULT_PLUGINS, *chosen["plugins"], *added]))
    removed = chosen["without"]
    if unknown := [name for name in removed if name not in names]:
        raise InputError(f"--without {unknown[0]}: no such plugin is in use. In use: {', '.join(names)}.")
    wanted: list[tuple[str, type]] = [(task, Task)]
    wanted += [(name, Plugin) for name in names if name not in removed]

    taken = {*vars(base()), *dir(base), "config", "help"}
    fields = []
    for name, kind in wanted:
        key = section_name(name)
        if key in taken:
            raise InputError(f"{name}: its flags would start with {flag(key)}, which is taken. Rename the file.")
        if not key.isidentifier() or keyword.iskeyword(key):
            raise InputError(f"{name}: a file's name becomes its flags' prefix. Rename it like my_plugin.py.")
        taken.add(key)
        section = load(name, kind)
        fields.append((key, section, dataclasses.field(default_factory=section)))
    return dataclasses.make_dataclass("Config", fields, bases=(base,), namespace={"__doc__": base.__doc__})


# --- Values ----------------------------------------------------------------------------------------


def _read_values(given: dict[str, Any], schema: type) -> dict[str, Any]:
    """Every setting's value, by dotted key."""
    values = {key: default_of(spec) for key, _, spec in settings_of(schema)}
    kinds = {key: kind for key, kind, _ in settings_of(schema) if key != "variables"}
    for key, typed in given.items():
        if isinstance(typed, FlagValues):
            values[key] = _read_flag(key, typed, kinds)
        elif key.startswith("variables."):
            values["variables"][key.removeprefix("variables.")] = convert(key, typed, str)
        elif key in kinds:
            values[key] = convert(key, typed, kinds[key])
        else:
            _check_is_empty_section(key, typed, kinds)
    return values


def _read_flag(key: str, texts: FlagValues, kinds: dict[str, Any]) -> Any:
    switches = [name for name, kind in kinds.items() if kind is bool]
    for switch in switches:
        if key in (switch, negated(switch)):  # one that stands alone has become a word
            raise InputError(f"{flag(key)} takes no value. Write {flag(switch)} or {flag(negated(switch))}.")
    if key not in kinds:
        known = ["help", *kinds, *map(negated, switches)]
        raise InputError(f"Unknown flag {flag(key)}.{_hint(flag(key), map(flag, known))}")
    if not is_list(kinds[key]):
        if len(texts) != 1:
            raise InputError(f"{flag(key)} takes one value, and got {len(texts)}. Quote a value that has spaces.")
    elif short_flags := [text for text in texts if re.match(r"-+[A-Za-z]", text)]:
        raise InputError(f"Unknown flag {short_flags[0]}. Write settings as --key value or key=value.")
    return parse_value(flag(key), texts, kinds[key], " ".join(texts))


def _check_is_empty_section(key: str, typed: Any, known: Iterable[str]) -> None:
    """In YAML, a section may have nothing under it."""
    inner = [name for name in [*known, "variables.NAME"] if name.startswith(f"{key}.")]
    if not inner:
        raise InputError(f"Unknown setting {key}.{_hint(key, [*known, 'variables'])}")
    if isinstance(typed, str) and ":\xa0" in typed:  # YAML has taken the section's one line for text
        raise InputError(f"{key} has a no-break space after a colon, as text from a web page does. Type a plain one.")
    if typed is not None:
        raise InputError(f"{key} is a section, not a setting. Give a setting in it, such as {inner[0]}.")


def _hint(name: str, known: Iterable[str]) -> str:
    if name == "version":
        return " A manifest is run by `loratrain pipeline FILE`."
    names = list(known)
    in_section = [other for other in names if other.startswith(f"{name}.")]  # its main setting comes first
    same_ending = sorted(other for other in names if other.endswith("." + name.lstrip("-")))
    if related := in_section or same_ending:
        return f" Did you mean {related[0]}?"
    return suggestion(name, names) or " --help lists them all; a plugin's need it named in --plugins."


def _check(values: dict[str, Any], schema: type, as_typed: dict[str, Any]) -> None:
    for key, _, spec in settings_of(schema):
        value = values[key]
        if value is dataclasses.MISSING:
            raise InputError(f"{flag(key)} is required: it has no default.")
        if key.startswith("data.") and key not in DATA_SOURCES and REDACTED in str(value):
            raise InputError(f"{flag(key)} was saved without a part of a URL that may be a secret. Give it again.")
        check_limits(flag(key), value, spec, as_typed.get(key, value))


def check_limits(name: str, value: Any, spec: dataclasses.Field[Any], typed: Any) -> None:
    if "limits" in spec.metadata and isinstance(value, int | float):
        low, below = spec.metadata["limits"]
        if not low <= value < below:
            bounds = f"at least {low:g} and below {below}" if below < math.inf else f"at least {low:g}"
            raise InputError(f"{name} must be {bounds}, not {typed}.")


def _build(section: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """Dotted values to nested dataclasses."""
    arguments = {}
    for spec, kind in fields_of(section):
        key = prefix + name_of(spec)
        arguments[spec.name] = values[key] if key in values else _build(kind, values, key + ".")
    try:
        return section(**arguments)
    except ValueError as error:  # from a plugin's __post_init__
        raise InputError(f"{prefix.rstrip('.') or 'The settings'}: {error}") from None
