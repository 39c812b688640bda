"""What makes a function or a task the same one, in this process and in the next: it names the run's folder.

That is its code, and the plain values and the user's other code that it reads. What it changes as it runs, such as a
counter or a list of its calls, is left out, or the same call would not find its run again. So is where it stands.
"""

import dis
import enum
import functools
import inspect
import re
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from loratrain.prepare import storage

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath, enum.Enum, np.generic)
COMPOUND = (list, dict, functools.partial, MethodType, FunctionType, type)
CHANGING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
CHANGING_METHODS |= {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}
CONSTRUCTORS = ("__init__", "__post_init__")
LIBRARY = re.compile(rf"^({re.escape(sysconfig.get_path('stdlib'))}|<frozen )|/(site|dist)-packages/")


def digest(thing: Any) -> str:
    first = _Description(set())
    first.of_all(thing)  # to learn what all of its code changes
    return storage.key(_Description(first.changed).of_all(thing))


def changed_attributes(kind: type) -> set[str]:
    """Those that its methods change after it is made."""
    methods = [member for base in kind.__mro__ for member in vars(base).values() if isinstance(member, FunctionType)]
    return {name for method in methods for name in _changed_by(method.__code__)}


class _Description:
    """As nested tuples and lists of text. Each object is described once, and wherever it occurs it is its number."""

    def __init__(self, changed: set[str]) -> None:
        self.changed = changed  # names of variables and attributes
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}  # by id

    def of_all(self, root: Any) -> list[Any]:
        self._number(root)
        return [self._of_object(thing) for thing in self.objects]  # which grows meanwhile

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
        if wrapped := not isinstance(value, COMPOUND) and inspect.getattr_static(value, "__wrapped__", None):
            return self.of(wrapped)  # as by functools.cache
        if isinstance(value, COMPOUND) or _is_users(type(value)):
            return self._number(value)
        return type(value).__name__  # a model, an array or a client, say

    def _of_object(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.of(item) for item in value]
        if isinstance(value, dict):
            return [(self.of(key), self.of(item)) for key, item in value.items()]
        if isinstance(value, functools.partial):
            return self._number(value.func), self.of(value.args), self._of_named(value.keywords)
        if isinstance(value, MethodType):
            return self.of(value.__func__), self.of(value.__self__)
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            return self._of_class(value)
        return self._of_class(type(value)), self._of_named(getattr(value, "__dict__", {}))

    def _of_named(self, values: Mapping[str, Any]) -> Any:
        return [(name, self.of(value)) for name, value in sorted(values.items()) if name not in self.changed]

    def _of_function(self, function: FunctionType) -> Any:
        """A library's counts by its name, so that an update changes nothing, and by the values that it closes over."""
        code = function.__code__
        self.changed |= _changed_by(code)
        values = dict(function.__kwdefaults__ or {})
        parameters = code.co_varnames[: code.co_argcount]
        values |= zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                values[name] = cell.cell_contents
            except ValueError:  # it has no value yet
                continue
        if LIBRARY.search(code.co_filename) or _is_ours(function):
            return function.__qualname__, self._of_named(values)
        read = {step.argval for inner in _with_inner(code) for step in _steps(inner) if step.opname == "LOAD_GLOBAL"}
        values |= {name: function.__globals__[name] for name in read if name in function.__globals__}
        return self.of(code), self._of_named(values)

    def _of_class(self, kind: type) -> Any:
        self.changed |= changed_attributes(kind)
        parts: list[Any] = [kind.__name__]
        for base in filter(_is_users, kind.__mro__):
            own = {name: value for name, value in vars(base).items() if callable(value) or not name.startswith("__")}
            parts.append(self._of_named(own))
        return parts


def _is_ours(thing: Any) -> bool:
    return str(thing.__module__).startswith("loratrain.")


def _is_users(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return True
    try:
        return not _is_ours(kind) and not LIBRARY.search(inspect.getfile(kind))
    except (TypeError, OSError):  # its module has no file
        return any(isinstance(member, FunctionType) for member in vars(kind).values())


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    """With its lambdas, comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _changed_by(function: CodeType) -> set[str]:
    """The names that it assigns to, and those that it changes in place: `calls` in calls.append(x) or calls[x] = 1."""
    if function.co_name in CONSTRUCTORS:
        return set()
    names = set()
    for code in _with_inner(function):
        steps = _steps(code)
        changes_at = {_start_of(step) for step in steps if _changes_in_place(step)}
        for step in steps:
            assigns = step.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
            is_changed_in_place = step.opname.startswith("LOAD_") and _start_of(step) in changes_at
            if assigns or is_changed_in_place:
                names.add(str(step.argval))
    return names


def _changes_in_place(step: dis.Instruction) -> bool:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return step.argval in CHANGING_METHODS
    return step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")


def _start_of(step: dis.Instruction) -> object:
    """An expression and the name that it begins with start at the same place in the source."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)
