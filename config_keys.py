"""Settings by dotted key, such as optim.lr. These work on any dataclass: the config, a section or a plugin."""

import dataclasses
import enum
import json
import operator
from collections.abc import Iterator
from typing import Any, get_type_hints

ADDED_LATER = "added_later"  # in a setting's metadata: at its default it changes no digest, so earlier runs are found
NAME = "name"  # in a setting's metadata: its name in flags and files, where a method has taken that, such as `loss`


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """By dotted key, how each setting has changed. One that `before` lacks is newer than it, and is no change."""
    keys = [key for key in now if key in before and before[key] != now[key]]
    return {key: f"{flag(key)} was {json.dumps(before[key])}, and is now {json.dumps(now[key])}" for key in keys}


def dotted(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one flat dict."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= dotted(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def as_json(value: Any) -> Any:
    """Tuples become lists; paths and enums become text."""
    if isinstance(value, enum.Enum):
        return value.name
    return json.loads(json.dumps(value, default=str))


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dataclasses as one flat dict."""
    flat = {}
    for key, _, spec in settings_of(type(section)):
        attribute = key.removesuffix(name_of(spec)) + spec.name
        flat[prefix + key] = operator.attrgetter(attribute)(section)
    return flat


def name_of(spec: dataclasses.Field[Any]) -> str:
    """The last part of a setting's key."""
    return str(spec.metadata.get(NAME, spec.name))


def fields_of(section: type) -> list[tuple[dataclasses.Field[Any], Any]]:
    """Each field that can be set, with its type."""
    kinds = get_type_hints(section)
    return [(spec, kinds[spec.name]) for spec in dataclasses.fields(section) if spec.init]


def settings_of(section: type, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """The key, the type and the field of every setting, those of inner sections included."""
    for spec, kind in fields_of(section):
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from settings_of(kind, f"{prefix}{spec.name}.")
        else:
            yield prefix + name_of(spec), kind, spec


def unused_additions(section: Any) -> list[str]:
    """Those of its ADDED_LATER settings that have their defaults, by attribute."""
    fields = getattr(type(section), "__dataclass_fields__", {})
    added = [spec for spec in fields.values() if spec.metadata.get(ADDED_LATER)]
    return [spec.name for spec in added if getattr(section, spec.name) == default_of(spec)]


def default_of(spec: dataclasses.Field[Any]) -> Any:
    """dataclasses.MISSING for a setting that is required."""
    if spec.default_factory is not dataclasses.MISSING:
        return spec.default_factory()
    return spec.default
