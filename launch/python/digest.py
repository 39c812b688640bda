"""What makes a function or a task the same one, in this process and in the next: it names the run's folder.

That is its code, and the values and the user's other code that it reads. What it changes as it runs, such as a
counter or a list of its calls, is left out, or the same call would not find its run again. So is where it stands.
"""

import argparse
import collections
import datetime
import enum
import functools
import hashlib
import inspect
import numbers
import operator
import re
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from loratrain.config_keys import unused_additions
from loratrain.launch.python.changes import CHANGING_METHODS, Changes, steps_in
from loratrain.prepare import in_memory, storage

PLAIN = (
    *(type(None), numbers.Number, str, bytes, range, slice, PurePath, enum.Enum, np.generic, np.ufunc),
    *(datetime.date, datetime.time, datetime.timedelta, operator.itemgetter, operator.attrgetter),
)
COMPOUND = (
    *(list, collections.deque, dict, np.ndarray, SimpleNamespace, argparse.Namespace),
    *(functools.partial, MethodType, BuiltinMethodType, FunctionType, type),
)
LIBRARY = re.compile(rf"^({re.escape(sysconfig.get_path('stdlib'))}|<frozen )|/(site|dist)-packages/")


def digest(thing: Any) -> str:
    changes = Changes()
    _Description(changes).of_all(thing)  # to learn what all of its code changes
    return storage.key(_Description(changes).of_all(thing))


class _Description:
    """As nested tuples and lists of text. Each object is described once, and wherever it occurs it is its number."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}  # by id

    def of_all(self, root: Any) -> list[Any]:
        of_root = self.of(root)
        return [of_root, *map(self._of_object, self.objects)]  # which grow meanwhile

    def _number(self, thing: Any) -> int:
        if id(thing) not in self.numbers:
            self.numbers[id(thing)] = len(self.objects)
            self.objects.append(thing)
        return self.numbers[id(thing)]

    def of(self, value: Any) -> Any:
        if isinstance(value, PLAIN):
            return repr(value)
        if isinstance(value, tuple):
            return [self.of(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.of(item)) for item in value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, CodeType):
            return value.co_code.hex(), value.co_names, value.co_varnames, self.of(value.co_consts)
        if isinstance(value, property):
            return self.of(value.fget)
        if isinstance(value, staticmethod | classmethod):
            return self.of(value.__func__)
        if isinstance(value, COMPOUND) or _is_from_pandas(value):
            return self._number(value)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return self.of(wrapped)  # as by functools.cache
        if _is_users(type(value)):
            return self._number(value)
        return type(value).__name__  # a model, a tensor or a client, say

    def _of_object(self, value: Any) -> Any:
        if _is_from_pandas(value):
            return storage.key(value.to_csv())
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype.str, self._of_content(value)
        if isinstance(value, list | collections.deque):
            return [self.of(item) for item in value]
        if isinstance(value, dict):
            return [(self.of(key), self.of(item)) for key, item in value.items()]
        if isinstance(value, functools.partial):
            return self.of(value.func), self.of(value.args), self._of_variables(value.keywords)
        if isinstance(value, MethodType):
            return self.of(value.__func__), self.of(value.__self__)
        if isinstance(value, BuiltinMethodType):  # such as max, or a pattern's search
            return value.__qualname__, None if value.__name__ in CHANGING_METHODS else self.of(value.__self__)
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            return self._of_class(value)
        return self._of_class(type(value)), self._of_attributes(_attributes_of(value))

    def _of_content(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject:
            return self.of(tuple(array.flat))
        return None if isinstance(array, np.memmap) else hashlib.sha256(array.tobytes()).digest()  # that is a file

    def _of_variables(self, values: Mapping[str, Any]) -> Any:
        return [(name, self.of(value)) for name, value in sorted(values.items()) if not self.changes.cover(name, value)]

    def _of_attributes(self, values: Mapping[str, Any]) -> Any:
        return self._of_variables({f".{name}": value for name, value in values.items()})

    def _of_function(self, function: FunctionType) -> Any:
        """A library's counts by its name, so that an update changes nothing, and by the values that it closes over."""
        code = function.__code__
        self.changes.add(code)
        values = dict(function.__kwdefaults__ or {})
        parameters = code.co_varnames[: code.co_argcount]
        values |= zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                values[name] = cell.cell_contents
            except ValueError:  # it has no value yet
                continue
        if LIBRARY.search(code.co_filename) or _is_ours(function.__module__):
            return function.__qualname__, self._of_variables(values)

        steps = list(steps_in(code))
        read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        values |= {name: function.__globals__[name] for name in read & function.__globals__.keys()}
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        in_modules = self._of_modules([value for _, value in sorted(values.items())], attributes)
        return self.of(code), self._of_variables(values), self._of_attributes(vars(function)), in_modules

    def _of_modules(self, values: Iterable[Any], attributes: set[str]) -> Any:
        """What a function reads in those of `values` that are the user's own modules, as in settings.THRESHOLD."""
        modules = list(filter(_is_users_module, values))
        parts = []
        for module in modules:  # which grow meanwhile
            read = {name: vars(module)[name] for name in sorted(attributes & vars(module).keys())}
            modules += [value for value in read.values() if _is_users_module(value) and value not in modules]
            constant = {name: value for name, value in read.items() if not self.changes.cover(name, value)}
            parts.append(self._of_attributes(constant))
        return parts

    def _of_class(self, kind: type) -> Any:
        self.changes.add_methods(kind)
        parts: list[Any] = [kind.__name__]
        for base in filter(_is_users, kind.__mro__):
            own = {name: value for name, value in vars(base).items() if callable(value) or not name.startswith("__")}
            parts.append(self._of_attributes(own))
            parts += [self.of(value.func) for value in own.values() if isinstance(value, functools.cached_property)]
        return parts


def _attributes_of(instance: Any) -> dict[str, Any]:
    members = [member for base in filter(_is_users, type(instance).__mro__) for member in vars(base).values()]
    slots = [member.__name__ for member in members if inspect.ismemberdescriptor(member)]
    attributes = {name: getattr(instance, name, None) for name in slots} | getattr(instance, "__dict__", {})
    unused = unused_additions(instance)
    return {name: value for name, value in attributes.items() if name not in unused}


def _is_from_pandas(value: Any) -> bool:
    return in_memory.is_a(value, "pandas", "DataFrame") or in_memory.is_a(value, "pandas", "Series")


def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] == "loratrain"


def _is_users_module(value: Any) -> bool:
    if not isinstance(value, ModuleType) or _is_ours(value.__name__):
        return False
    file = vars(value).get("__file__")
    return bool(file) and not LIBRARY.search(str(file))


def _is_users(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return True
    try:
        return not _is_ours(kind.__module__) and not LIBRARY.search(inspect.getfile(kind))
    except (TypeError, OSError):  # its module has no file
        return any(isinstance(member, FunctionType) for member in vars(kind).values())
