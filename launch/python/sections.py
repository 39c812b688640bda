"""A plugin or a task that is given as an object, as the section of the config that a file's class would be."""

import contextlib
import dataclasses
import enum
import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from loratrain import InputError
from loratrain.launch.python.changes import assigned_attributes
from loratrain.plugins import Plugin, Task, _finding
from loratrain.plugins.trackers._tracker import Tracker
from loratrain.prepare import objects


def class_of(plugin: Any) -> type:
    return plugin if isinstance(plugin, type) else type(plugin)


def built_in_name(kind: type) -> str | None:
    name = kind.__module__.rpartition(".")[2]
    is_ours = kind.__module__.startswith("loratrain.plugins.")
    return name if is_ours and name in _finding.built_in(Task if issubclass(kind, Task) else Plugin) else None


def checked(plugin: Any) -> Any:
    """A dataclass, which is made from its settings as a file's is, or else an instance."""
    kind = class_of(plugin)
    _finding.refuse_misspelt_hooks(kind, kind.__name__)
    if issubclass(kind, Tracker) and (kind.__module__ == "__main__" or not objects.file_of(kind).is_file()):
        raise InputError(f"{kind.__name__} is a tracker, which runs in a process of its own. Put it in a .py file.")
    if plugin is not kind or _is_a_section(kind):
        return plugin
    try:
        return kind()
    except TypeError as error:
        raise InputError(f"Cannot make a {kind.__name__}: {error}. Give an instance of it.") from error


def settings_in(instance: Any) -> dict[str, Any]:
    """The types of the fields that count as its settings: those that a flag could set, and that it does not change."""
    fields = getattr(instance, "__dataclass_fields__", {})
    left_out = {name for name, spec in fields.items() if not spec.init or not spec.repr}
    left_out |= assigned_attributes(type(instance))
    return {
        name: kind
        for name, kind in _types_in(type(instance)).items()
        if _is_plain(kind) and hasattr(instance, name) and name not in left_out and not name.startswith("_")
    }


def section_for(plugin: Any, undo: contextlib.ExitStack) -> type:
    """For an instance, a dataclass of its settings which, when it is called, sets those and returns that instance."""
    if isinstance(plugin, type):
        return plugin
    undo.callback(_forget_cached, plugin)

    def the_instance(cls: type, **values: Any) -> Any:
        for name, value in values.items():
            if value is not getattr(plugin, name):
                undo.callback(setattr, plugin, name, getattr(plugin, name))
                setattr(plugin, name, value)
        return plugin

    own = getattr(plugin, "__dataclass_fields__", {})
    fields = []
    for name, kind in settings_in(plugin).items():
        current: Callable[[], Any] = functools.partial(getattr, plugin, name)
        metadata = own[name].metadata if name in own else None  # its limits
        fields.append((name, kind, dataclasses.field(default_factory=current, metadata=metadata)))
    return dataclasses.make_dataclass(type(plugin).__name__, fields, namespace={"__new__": the_instance})


def _forget_cached(plugin: Any) -> None:
    """What a base class of ours has worked out from this call's settings, such as Score's scorers."""
    for base in type(plugin).__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property) and base.__module__.startswith("loratrain."):
                vars(plugin).pop(name, None)


def _is_a_section(kind: type) -> bool:
    has_known_types = not any(isinstance(annotation, str) for annotation in _types_in(kind).values())
    return "__dataclass_fields__" in vars(kind) and has_known_types


def _types_in(kind: type) -> dict[str, Any]:
    try:
        return get_type_hints(kind)
    except NameError:  # an annotation in quotes names something that is local, or only imported for types
        return {name: spec.type for name, spec in getattr(kind, "__dataclass_fields__", {}).items()}


def _is_plain(kind: Any) -> bool:
    if get_origin(kind) in (tuple, Union, types.UnionType):
        return all(_is_plain(item) for item in get_args(kind) if item is not Ellipsis)
    is_a_choice = get_origin(kind) is Literal or isinstance(kind, enum.EnumMeta)
    return is_a_choice or kind in (str, int, float, bool, Path, types.NoneType)
