"""Which variables and attributes a function changes as it runs, read from its bytecode."""

import dis
import functools
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

CHANGING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
CHANGING_METHODS |= {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}
CONSTRUCTORS = ("__init__", "__post_init__")


@dataclass
class Changes:
    """By name: `count` is a variable, and `.count` an attribute of any object."""

    assigned: set[str] = field(default_factory=set)
    in_place: set[str] = field(default_factory=set)  # `self` and `.calls`, in self.calls.append(x) or self.calls[x] = 1

    def cover(self, name: str, value: Any) -> bool:
        """Of the names that lead to a change in place, only a container's counts. The rest of `self` stays the same."""
        is_an_array = hasattr(type(value), "__array__")
        is_a_container = isinstance(value, MutableSequence | MutableMapping | MutableSet) or is_an_array
        return name in self.assigned or (is_a_container and name in self.in_place)

    def add_methods(self, kind: type) -> None:
        for base in kind.__mro__:
            for name, member in vars(base).items():
                if isinstance(member, FunctionType):
                    self.add(member.__code__)
                elif isinstance(member, functools.cached_property):
                    self.assigned.add(f".{name}")

    def add(self, function: CodeType) -> None:
        if function.co_name in CONSTRUCTORS:
            return
        parameters = function.co_varnames[: function.co_argcount + function.co_kwonlyargcount]
        steps = list(steps_in(function))
        changes_at = {_start_of(step) for step in steps if _changes_in_place(step)}
        for step in steps:
            is_an_attribute = step.opname.endswith("_ATTR")
            is_shared = step.opname.endswith("_GLOBAL") or step.argval in function.co_freevars
            name = f".{step.argval}" if is_an_attribute else str(step.argval)
            if step.opname.startswith("STORE_") and (is_an_attribute or is_shared):
                self.assigned.add(name)
            elif _start_of(step) in changes_at and (is_an_attribute or is_shared or name in parameters):
                self.in_place.add(name)


def assigned_attributes(kind: type) -> set[str]:
    """Those that its methods assign to after it is made."""
    changes = Changes()
    changes.add_methods(kind)
    return {name.removeprefix(".") for name in changes.assigned if name.startswith(".")}


def steps_in(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of its lambdas, comprehensions and inner functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from steps_in(constant)


def _changes_in_place(step: dis.Instruction) -> bool:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return step.argval in CHANGING_METHODS
    return step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")


def _start_of(step: dis.Instruction) -> object:
    """An expression and the name that it begins with start at the same place in the source."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)
