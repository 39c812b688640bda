"""Gathers what the user typed into one dict, by dotted key: --config files first, then flags and key=value words.

The values stay text. tyro is not given the whole line, for three reasons: its lists would swallow the words, it does
not say which settings were given, and the plugins must be known before their flags are.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loratrain import InputError, user_path
from loratrain.config_keys import flag, settings_of
from loratrain.prepare import objects
from loratrain.prepare.arguments import PAIRS, Verbatim, check_encoding, convert, listed, merged_pairs
from loratrain.prepare.encoding import read_yaml
from loratrain.redaction import VARIABLE, in_each_text, remember

FLAG = re.compile(r"--[A-Za-z_][\w.-]*|-h")
WORD = re.compile(r"(?P<dashes>--)?(?P<key>[A-Za-z_][\w.-]*)=(?P<value>.*)", re.DOTALL)
ADDING = ("config", "plugins", "without")  # given twice on the command line, these add up
FLAG_BY_SUFFIX = {".yaml": "--config", ".yml": "--config", ".py": "--plugins"}
MAX_DEPTH = 4  # of sections within sections


class FlagValues(list[str]):
    """What followed a flag. It is read as tyro spells values, while YAML and words have more spellings."""


@dataclass
class Beside:
    """What a caller has to say beside the command line."""

    keys: Mapping[str, Any] = field(default_factory=dict)  # from Python: as a YAML file gives them, and over all else
    drops_objects: bool = False  # a run's config.yaml may name Python objects, which are gone with their process
    dropped: dict[str, list[str]] = field(default_factory=dict)  # is told their names, by setting


def read_given(argv: Sequence[str], schema: type, beside: Beside | None = None) -> dict[str, Any]:
    """The last to set a key wins."""
    beside = beside or Beside()
    kinds = {key: kind for key, kind, _ in settings_of(schema)}
    switches = {key: (key, "true") for key, kind in kinds.items() if kind is bool}
    switches |= {negated(key): (key, "false") for key in switches}

    typed: dict[str, Any] = {}
    for key, value in split(argv, switches, kinds):
        if key in switches and value == FlagValues():
            key, value = switches[key]
        if key in ADDING:
            more = listed(value) if isinstance(value, str) else value
            typed[key] = FlagValues([*typed.get(key, []), *more])
        else:
            _overrule(typed, key, value)
    for key in ("config", "data.path"):
        files = typed.get(key)
        if isinstance(files, FlagValues) and not (files and all(files)):  # as after an unset shell variable
            raise InputError(f"{flag(key)} needs a file, and got nothing.")

    given: dict[str, Any] = {}
    for path in typed.pop("config", []):
        settings = read_settings(user_path(path))
        if beside.drops_objects:
            beside.dropped |= _drop_objects(settings)
        for key, value in settings.items():
            _overrule(given, key, value)
    for key, value in typed.items():
        _overrule(given, key, _as_word_if_needed(key, value))
    for key, value in beside.keys.items():
        _overrule(given, key, value)
    for key in (*typed, *beside.keys):  # something else has taken their place
        beside.dropped.pop(key, None)
    if given.get("without"):
        _drop_left_out(given, from_files=given.keys() - {*typed, *beside.keys})
    in_each_text(remember, as_in_yaml(given))
    return given


def as_in_yaml(typed: Any) -> Any:
    """With each string from Python spelt so that a file gives it back."""
    return in_each_text(lambda text: text.escaped() if isinstance(text, Verbatim) else text, typed)


def _drop_objects(settings: dict[str, Any]) -> dict[str, list[str]]:
    """Removes each reference, and with a task's or a plugin's its section. Returns their names, by setting."""
    dropped = {}
    for key, value in list(settings.items()):
        items = value if isinstance(value, list) else [value]
        if names := [objects.name_in(item) for item in items if objects.is_reference(item)]:
            dropped[key] = names
            settings[key] = [item for item in items if not objects.is_reference(item)]
            if not settings[key]:
                del settings[key]
    sections = [*dropped.get("task", ()), *dropped.get("plugins", ())]
    for key in [*settings, *dropped]:
        if key.partition(".")[0] in sections:
            settings.pop(key, None)
            dropped.pop(key, None)
    return dropped


def _drop_left_out(given: dict[str, Any], from_files: Collection[str]) -> None:
    """A file's settings for a plugin go with the plugin. One that is typed beside --without is still an error."""
    left_out = _names(given, "without")
    in_use = _names(given, "plugins") - left_out  # one of these may take over the section
    sections = set(map(section_name, left_out)) - set(map(section_name, in_use))
    for key in from_files:
        if key.partition(".")[0] in sections:
            del given[key]


def _names(given: dict[str, Any], key: str) -> set[str]:
    typed = given.get(key, [])
    return set(typed if isinstance(typed, FlagValues) else convert(key, typed, tuple[str, ...]))


def _overrule(given: dict[str, Any], key: str, value: Any) -> None:
    if key == PAIRS and key in given and value:  # each sets only its own keys; an empty one clears all
        value = merged_pairs(given[key], value)
    given[key] = value


def _as_word_if_needed(key: str, value: Any) -> Any:
    """A flag that reads ${VAR}, or that sets one of the user's own variables, counts as a key=value word."""
    if not isinstance(value, FlagValues) or not value:
        return value
    if key.startswith("variables.") or VARIABLE.search(" ".join(value)):
        return value[0] if len(value) == 1 else list(value)
    return value


def key_of(spelling: str) -> str:
    return spelling if spelling.startswith("variables.") else spelling.replace("-", "_")


def section_name(plugin: str) -> str:
    """What a task's or a plugin's flags start with."""
    return key_of(Path(plugin).stem)


def negated(key: str) -> str:
    """data.shuffle becomes data.no_shuffle."""
    return re.sub(r"(\w+)$", r"no_\1", key)


# --- Flags and words -------------------------------------------------------------------------------


def split(argv: Sequence[str], switches: Collection[str], keys: Collection[str]) -> list[tuple[str, str | FlagValues]]:
    """In order: each word's key and text, and each flag's key and the values that follow it."""
    items: list[tuple[str, str | FlagValues]] = []
    for argument in argv:
        check_encoding("An argument", argument)
        last_key, last_values = items[-1] if items else ("", "")
        word = WORD.fullmatch(argument)
        if word and isinstance(last_values, FlagValues) and not word["dashes"]:
            is_first_value = not last_values and last_key not in switches  # as in --notes lr=high
            is_chat_option = last_key == PAIRS and _is_free_name(word["key"], keys)
            if is_first_value or is_chat_option:
                word = None

        if word:
            items.append((key_of(word["key"]), word["value"]))
        elif FLAG.fullmatch(argument):
            items.append(("help" if argument == "-h" else key_of(argument[2:]), FlagValues()))
        elif isinstance(last_values, FlagValues):
            last_values.append(argument)
        else:
            raise InputError(f"Unexpected argument {argument!r}. {_remedy(argument)}")
    return items


def _is_free_name(name: str, keys: Collection[str]) -> bool:
    return "." not in name and key_of(name) not in (*keys, *ADDING)


def _remedy(argument: str) -> str:
    if suffix := re.search(r"\.[A-Za-z]\w*$", argument):
        return f"A file needs a flag before it, such as {FLAG_BY_SUFFIX.get(suffix[0], '--data.path')}."
    return "Write settings as --key value or key=value."


# --- YAML files ------------------------------------------------------------------------------------


def read_settings(path: Path) -> dict[str, Any]:
    tree = read_yaml(path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold settings as `key: value` lines, such as `batch_size: 16`.")
    settings = dict(_leaves(tree))
    if isinstance(settings.get(PAIRS), dict):  # no setting's type says what these values are, so YAML's own does
        pairs = dict(_leaves(read_yaml(path, typed=True)))[PAIRS]
        settings[PAIRS] = [f"{name}={_as_text(value)}" for name, value in pairs.items()]
    return settings


def _leaves(branch: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in branch.items():
        key = key_of(f"{prefix}{name}")
        if isinstance(value, dict) and key != PAIRS and key.count(".") < MAX_DEPTH:
            yield from _leaves(value, key + ".")
        else:
            yield key, value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
