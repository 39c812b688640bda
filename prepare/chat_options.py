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
    """A value is JSON where it reads as such, since a template takes the text "false" for true."""
    options = {}
    for word in words:
        key, equals, text = word.partition("=")
        key = key.replace("-", "_")
        if not equals or not key.isidentifier():
            raise InputError("--data.chat-options takes KEY=VALUE words, such as enable_thinking=false.")
        options[key] = None if text == "None" else BOOLEANS.get(text.lower(), text)
        with contextlib.suppress(ValueError, RecursionError):
            options[key] = json.loads(text)
    return _checked(options, "--data.chat-options")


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
