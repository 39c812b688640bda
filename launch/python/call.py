"""The keys of a call from Python, turned into what a YAML file would have given, so that `parse` reads both alike."""

import contextlib
import dataclasses
import enum
import functools
import json
import keyword
import numbers
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from loratrain import InputError
from loratrain.arguments import DEFAULT_PLUGINS
from loratrain.command_line import MAX_DEPTH, Beside, key_of, section_name
from loratrain.config import Config
from loratrain.config_keys import default_of, flatten, settings_of
from loratrain.launch.python import sections
from loratrain.launch.python.digest import digest
from loratrain.plugins import Plugin, Task, _finding
from loratrain.prepare import in_memory, objects, storage
from loratrain.prepare.arguments import PAIRS, Verbatim

ROWS = ("data.path", "data.val_path", "data.test_path")
FUNCTIONS = ("data.filter", "data.reader", "split.stratify")  # of the core's settings. Any of a plugin's may take one
CORE = {spec.name for spec in dataclasses.fields(Config)}


@dataclass
class Call:
    """All that a rank needs to read the settings. It can be pickled, if the user's objects can."""

    argv: list[str] = field(default_factory=list)  # names the YAML files
    keys: dict[str, Any] = field(default_factory=dict)  # dotted; text, lists of it, and None
    functions: dict[str, Any] = field(default_factory=dict)  # by reference
    plugins: dict[str, Any] = field(default_factory=dict)  # likewise, with the task

    @contextlib.contextmanager
    def present(self) -> Iterator[Beside]:
        """Inside, the references lead to their objects. Afterwards, each instance has its own settings back."""
        with contextlib.ExitStack() as undo:
            made = {reference: sections.section_for(plugin, undo) for reference, plugin in self.plugins.items()}
            with objects.present(self.functions | made):
                yield Beside(self.keys)


class CallReader(contextlib.ExitStack):
    """Holds the rows that were in memory, in temporary files, until the settings say where the cache is."""

    def __init__(self) -> None:
        super().__init__()
        self.call = Call()
        self.rows: dict[str, IO[bytes]] = {}

    def read(self, keys: Mapping[str, Any]) -> Call:
        given: dict[str, Any] = {}
        for key, value in _leaves(keys):
            if key in given:
                raise InputError(f"{key} is given twice. Leave one out.")
            given[key] = value
        for file in _items(given.pop("config", None) or []):
            if not isinstance(file, str | os.PathLike):
                raise InputError(f"config must be a YAML file's path, not a {type(file).__name__}. Give keys as keys.")
            self.call.argv += ["--config", os.path.join(os.curdir, os.path.expanduser(file))]  # noqa: PTH111, PTH118

        if "task" in given and given["task"] is None:
            raise InputError("task is None. Name one, or leave it out for sft.")
        named = [item for key in ("task", "plugins") for item in _items(given.get(key, [])) if _is_a_name(item)]
        self.taken = {*dir(Config()), "config", "help", *DEFAULT_PLUGINS, *_finding.built_in(Plugin)}
        self.taken |= {section_name(os.fspath(name)) for name in named}
        for key, value in given.items():
            self.call.keys[key] = self._value(key, value)
        return self.call

    def store_rows(self, config: Config) -> None:
        for name, file in self.rows.items():
            in_memory.store(name, file, storage.cache_root(config.data))

    def _value(self, key: str, value: Any) -> Any:
        if value is None:
            return None
        if key in ROWS:
            return self._sources(key, value)
        if _are_rows(value):
            raise InputError(
                f'{key} takes no rows. Give them as data={{"path": rows}}, or as its val_path or test_path.'
            )
        if key == "task":
            return self._plugin(key, value)
        if key == "plugins":
            return [self._plugin(key, item) for item in _items(value)]
        if key == PAIRS and isinstance(value, Mapping):
            return [Verbatim(f"{name}={_as_option(option)}") for name, option in value.items()]
        if _is_a_list(value):
            return [self._value(key, item) for item in _items(value)]
        if isinstance(value, Mapping) and not value:  # a section with nothing in it
            return None
        if callable(value) and (key in FUNCTIONS or key.partition(".")[0] not in CORE):
            return self._reference(_function_name(value), value, self.call.functions)
        return _as_text(key, value)

    # --- Rows

    def _sources(self, key: str, value: Any) -> list[str]:
        if _are_rows(value):
            file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            name = in_memory.write(value, key, file)
            self.rows[name] = file
            return [name]
        if _is_a_name(value) and os.fspath(value):
            return [Verbatim(os.fspath(value))]
        if not isinstance(value, list | tuple):
            hint = "Make it one of these"
            if isinstance(value, Mapping):
                hint = "Take one split of it, or make a DataFrame of its columns"
            raise InputError(
                f"{key} takes paths, a list of dicts, a DataFrame, an Arrow table or a Dataset, and got "
                f"{'nothing' if _is_a_name(value) else f'a {type(value).__name__}'}. {hint}."
            )
        if not value and key == "data.path":  # which would mean the shipped example
            raise InputError(f"{key} has no rows. Check what made it.")
        return [name for item in value for name in self._sources(key, item)]

    # --- Objects

    def _plugin(self, key: str, plugin: Any) -> str:
        if _is_a_name(plugin):
            return Verbatim(os.fspath(plugin))
        kind = sections.class_of(plugin)
        if not issubclass(kind, Plugin) or issubclass(kind, Task) != (key == "task"):
            base = "Task" if key == "task" else "Plugin"
            hint = " Give it as the task." if issubclass(kind, Task) else ""
            raise InputError(
                f"{key} takes a name, a .py file, or a subclass of loratrain.plugins.{base} or an instance of one, "
                f"and got a {kind.__name__}.{hint}"
            )
        if name := sections.built_in_name(kind):  # it stands for its name and its settings
            if plugin is not kind:
                defaults = {setting: default_of(spec) for setting, _, spec in settings_of(kind)}
                self._take(name, {k: value for k, value in flatten(plugin).items() if value != defaults[k]})
            return name

        plugin = sections.checked(plugin)
        name = self._free_name(_snake_case(kind.__name__))
        if not isinstance(plugin, type):
            values = {setting: getattr(plugin, setting) for setting in sections.settings_in(plugin)}
            self._take(name, {k: value for k, value in values.items() if any(map(callable, _items(value)))})
        return self._reference(name, plugin, self.call.plugins)

    def _take(self, section: str, values: dict[str, Any]) -> None:
        """An instance's settings. The call's own keys overrule them."""
        for setting, value in values.items():
            key = f"{section}.{setting}"
            if key not in self.call.keys:
                self.call.keys[key] = self._value(key, value)

    def _free_name(self, name: str) -> str:
        """A second StopAt is stop_at_2, and a Progress of the user's is progress_2."""
        free = name
        number = 1
        while free in self.taken or keyword.iskeyword(free):
            number += 1
            free = f"{name}_{number}"
        self.taken.add(free)
        return free

    def _reference(self, name: str, thing: Any, known: dict[str, Any]) -> str:
        code = digest(thing)
        while known.setdefault(objects.reference(name, code), thing) is not thing:  # they differ where no digest sees
            code = storage.key(code)
        return objects.reference(name, code)


def _leaves(branch: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in branch.items():
        key = key_of(f"{prefix}{name}")
        is_a_section = isinstance(value, Mapping) and value and key not in (PAIRS, "config", *ROWS)
        if is_a_section and key.count(".") < MAX_DEPTH:
            yield from _leaves(value, key + ".")
        else:
            yield key, value


def _is_a_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_a_list(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def _items(value: Any) -> list[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if _is_a_list(value) else [value]


def _are_rows(value: Any) -> bool:
    """As against paths, or a list of several sources."""
    if not isinstance(value, list | tuple):
        return in_memory.is_table(value)
    if not value or not isinstance(value[0], list | tuple):
        return any(isinstance(item, Mapping) for item in value)
    return any(map(in_memory.is_a_message, value[0]))  # each is a chat


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if _is_a_name(value):
        return Verbatim(os.fspath(value))
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, numbers.Number | np.ndarray):
        return str(value)
    raise InputError(f"{key} takes text, a number, True or False, or a list of these, not a {type(value).__name__}.")


def _as_option(value: Any) -> str:
    plain = value.item() if isinstance(value, np.generic) else value
    return plain if isinstance(plain, str) else json.dumps(plain, default=str)


def _function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None) or _snake_case(type(function).__name__)
    return re.sub(r"\W", "", name) or "function"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().lstrip("_")
