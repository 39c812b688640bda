"""A function's JSON schema, from its type hints and its docstring in Google's style.

It is the one that transformers' `get_json_schema` makes, down to the order of the keys, since templates print it.
"""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

from loratrain import InputError

Schema = dict[str, Any]

SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}
CONTAINERS = {list: "array", tuple: "array", dict: "object"}
ARGUMENT = re.compile(r"(?P<indent>[ \t]*)(?P<name>\w+)(?:[ \t]*\([^()]*\))?:(?P<text>.*)")  # name (type): text
CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def schema_of(function: Callable[..., Any]) -> Schema:
    docstring = inspect.getdoc(function)
    if not docstring or not hasattr(function, "__name__"):
        raise InputError("it is no function with a docstring. Write one that tells the model what the tool does.")
    try:
        hints = typing.get_type_hints(function)
    except (NameError, TypeError, AttributeError) as error:
        raise InputError(f"its type hints can't be read: {error}. Mend them.") from None

    descriptions = _argument_descriptions(_section(docstring, "Args", "Returns:|Raises:"))
    given = inspect.signature(function).parameters.values()
    properties = {parameter.name: _parameter(parameter, hints, descriptions) for parameter in given}
    parameters: Schema = {"type": "object", "properties": properties}
    if required := [parameter.name for parameter in given if parameter.default is parameter.empty]:
        parameters["required"] = required

    summary = re.split("Args:|Returns:|Raises:", docstring)[0].strip()
    described = {"name": function.__name__, "description": summary, "parameters": parameters}
    return {"type": "function", "function": described | _returned(hints, docstring)}


def _parameter(parameter: inspect.Parameter, hints: dict[str, Any], descriptions: dict[str, str]) -> Schema:
    name = parameter.name
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise InputError(f"a call can't give {name} by its name. Make it a plain parameter.")
    if name not in hints:
        raise InputError(f"{name} has no type hint. Give it one, as in `{name}: str`.")
    if name not in descriptions:
        raise InputError(f"its docstring does not describe {name}. Add a line `{name}: ...` under `Args:`.")

    schema = _of_type(hints[name])
    description = descriptions[name]
    if choices := CHOICES.search(description):
        try:
            schema["enum"] = [item.strip() if isinstance(item, str) else item for item in json.loads(choices[1])]
        except (ValueError, TypeError):
            raise InputError(f'the choices of {name} are no JSON list. Write (choices: ["a", "b"]).') from None
        description = description[: choices.start()].strip()
    return schema | {"description": description}


def _returned(hints: dict[str, Any], docstring: str) -> Schema:
    """The model never writes this value, so a type that has no schema is no fault here."""
    try:
        schema = _of_type(hints["return"])
    except (KeyError, InputError):
        return {}
    if description := _section(docstring, "Returns", "Raises:").strip():
        schema["description"] = description
    return {"return": schema}


def _section(docstring: str, title: str, later_titles: str) -> str:
    _, *rest = re.split(rf"\n\s*{title}:\n", docstring, maxsplit=1)
    return re.split(later_titles, rest[0])[0] if rest else ""


def _argument_descriptions(section: str) -> dict[str, str]:
    """A line goes on with the description above it, unless it names an argument and is indented no deeper."""
    lines: dict[str, list[str]] = {}
    current: list[str] = []
    indent = None
    for line in section.splitlines():
        found = ARGUMENT.fullmatch(line)
        if found and (indent is None or len(found["indent"]) <= indent):
            indent = len(found["indent"])
            current = lines[found["name"]] = [found["text"].strip()]
        else:
            current.append(line.strip())
    return {name: " ".join(filter(None, parts)) for name, parts in lines.items()}


def _of_type(hint: Any) -> Schema:
    kind = typing.get_origin(hint) or hint
    inner = typing.get_args(hint)
    if hint is Any:
        return {}
    if kind in (typing.Union, types.UnionType):
        return _of_union(inner)
    if kind is typing.Literal:
        return _of_choices(inner)
    if isinstance(kind, enum.EnumType):
        return _of_choices([member.value for member in hint])
    if kind in SCALARS:
        return {"type": SCALARS[kind]}
    if kind not in CONTAINERS or ... in inner:
        raise InputError(f"the type {hint} has no JSON schema. Use str, int, float, bool, list, dict or Literal.")

    schema: Schema = {"type": CONTAINERS[kind]}
    if inner and kind is list:
        schema["items"] = _of_type(inner[0])
    elif inner and kind is tuple:
        schema["prefixItems"] = [_of_type(item) for item in inner]
    elif inner:
        schema["additionalProperties"] = _of_type(inner[-1])
    return schema


def _of_union(members: Sequence[Any]) -> Schema:
    schemas = [_of_type(member) for member in members if member is not types.NoneType]
    if len(schemas) == 1:
        schema = schemas[0]
    elif all(list(each) == ["type"] for each in schemas):
        schema = {"type": _one_or_all(sorted(each["type"] for each in schemas))}
    else:
        schema = {"anyOf": schemas}
    return schema | {"nullable": True} if types.NoneType in members else schema


def _of_choices(values: Sequence[Any]) -> Schema:
    if not values or any(type(value) not in SCALARS for value in values):
        raise InputError(f"the choices {list(values)} have no JSON schema. Use texts or numbers.")
    return {"type": _one_or_all([SCALARS[type(value)] for value in values]), "enum": list(values)}


def _one_or_all(names: list[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(names))
    return distinct[0] if len(distinct) == 1 else distinct


def takes_text(schema: Schema) -> bool:
    """Whether a parameter of this schema may be a string."""
    return "string" in schema.get("type", ()) or any(map(takes_text, schema.get("anyOf", ())))
