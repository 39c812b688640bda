"""The variables that a chat template gets besides the messages: --data.chat-options and a row's own."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from loratrain import InputError
from loratrain.prepare.arguments import BOOLEANS
from loratrain.prepare.messages import decoded, tool_list

RESERVED = ("messages", "add_generation_prompt")


def from_flag(words: Sequence[str]) -> dict[str, Any]:
    options = {}
    for word in words:
        key, equals, text = word.partition("=")
        key = key.replace("-", "_")
        if not equals or not key.isidentifier():
            raise InputError("--data.chat-options takes KEY=VALUE words, such as enable_thinking=false.")
        options[key] = _value_of(text)
    return _checked(options, "--data.chat-options")


def _value_of(text: str) -> Any:
    """JSON where it reads as such, since a template takes the text "false" for true."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if text == "None":
        return None
    return BOOLEANS.get(text.lower(), text)


def from_row(value: Any, field: str) -> dict[str, Any]:
    options = decoded(value or None, field) or {}
    if not isinstance(options, dict):
        raise InputError(f'{field} must be an object such as {{"enable_thinking": false}}.')
    # In a table, a row has null for the keys that only other rows set.
    return _checked({key: value for key, value in options.items() if value is not None}, field)


def _checked(options: dict[str, Any], source: str) -> dict[str, Any]:
    for key in RESERVED:
        if key in options:
            raise InputError(f"{source} sets {key}, which the trainer gives the template itself. Remove it.")
    if "tools" in options:
        options["tools"] = tool_list(options["tools"], f"tools in {source}")
    return options
