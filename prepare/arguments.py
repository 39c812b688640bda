"""One setting's value: from the text that was typed, which may read ${VAR}, to the setting's type.

command_line.py gathers that text. This file is here because the chat options that an export saved are read with it too.
"""

import contextlib
import io
import os
import re
import types
from collections.abc import Sequence
from typing import Any, Literal, Union, get_args, get_origin

import tyro

from loratrain import InputError
from loratrain.redaction import VARIABLE as VARIABLE

PAIRS = "data.chat_options"  # its values are KEY=VALUE words themselves
ESCAPED_DOLLAR = "${LORATRAIN_DOLLAR:-$}"  # a variable that nobody sets, so it expands to its default
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class Verbatim(str):
    """A string from Python, which is a value and no spelling of one: a ${VAR}, a [list] or None in it is just text."""

    def escaped(self) -> str:
        """As a YAML file has to spell it."""
        return self.replace("${", ESCAPED_DOLLAR + "{") if VARIABLE.search(self) else str(self)


def parse_value(name: str, texts: Sequence[str], kind: Any, typed: str) -> Any:
    """tyro reads `texts` as it would after a flag. An error quotes `typed`, in which each ${VAR} is still a name."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # tyro's own message would show the value of a ${VAR}
            return tyro.cli(kind, args=["--", *texts], add_help=False)
    except SystemExit:
        raise _wrong_type(name, typed, kind) from None


def convert(key: str, typed: Any, kind: Any) -> Any:
    """A YAML value or a word's text, as its setting's type."""
    if isinstance(typed, Verbatim) and str in _options(kind):
        return expand(key, typed)
    if _is_none(key, typed, kind):
        return None
    if not is_list(kind) or isinstance(typed, dict):
        return parse_value(key, [_as_flag_value(key, typed, kind)], kind, typed or "")
    items = listed(typed) if isinstance(typed, str) else [_joined(item) for item in typed or []]
    texts = [_as_flag_value(key, item, _item_type(kind)) for item in items]
    return parse_value(key, texts, kind, " ".join(map(str, items)))


def _as_flag_value(key: str, typed: Any, kind: Any) -> str:
    """YAML and words have more spellings than flags do: null or nothing for None, and yes or off for a switch."""
    if _is_none(key, typed, kind):
        return "None"
    if typed is None and str in _options(kind):
        return ""
    if not isinstance(typed, str):
        raise _wrong_type(key, typed, kind)
    text = expand(key, typed)
    if bool in _options(kind):
        return str(BOOLEANS.get(text.lower(), text))
    return text


def _is_none(key: str, typed: Any, kind: Any) -> bool:
    if types.NoneType not in _options(kind):
        return False
    return typed is None or (isinstance(typed, str) and expand(key, typed) in ("None", "null", ""))


def expand(key: str, text: str) -> str:
    """Replaces each ${VAR} and ${VAR:-default}."""

    def replace(match: re.Match[str]) -> str:
        name, default = match.groups()
        if name not in os.environ and default is None:
            raise InputError(f"{key} reads ${{{name}}}, which is not set. Export it, or put it in .env.")
        value = os.environb.get(name.encode(), b"").decode(errors="surrogateescape")  # as UTF-8, whatever the locale
        return value or default or ""

    expanded = str(text) if isinstance(text, Verbatim) else VARIABLE.sub(replace, text)
    check_encoding(key, expanded)
    return expanded


def check_encoding(what: str, text: str) -> None:
    """Bytes that are not UTF-8 could be neither tokenised nor saved with the run."""
    try:
        text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise InputError(f"{what} is not UTF-8. Set the terminal to UTF-8; if it names a file, rename that.") from None


# --- Lists -----------------------------------------------------------------------------------------


def listed(text: str) -> list[str]:
    """One item, or several as in lora.targets=[q_proj,v_proj]."""
    if text.startswith("[") and text.endswith("]") and not isinstance(text, Verbatim):
        return re.findall(r"[^,\s'\"]+", text[1:-1])
    return [text]


def _joined(item: Any) -> Any:
    """A list within a list, as the command line writes it."""
    if isinstance(item, list) and all(isinstance(word, str) for word in item):
        return ",".join(item)
    return item


def merged_pairs(*layers: Any) -> list[str]:
    """KEY=VALUE words from several places. The last to set a key wins."""
    by_key = {}
    for layer in layers:
        words = listed(layer) if isinstance(layer, str) else layer or ()
        for word in words:
            key = str(word).partition("=")[0]
            by_key[key.replace("-", "_")] = word
    return list(by_key.values())


# --- Types -----------------------------------------------------------------------------------------


def is_list(kind: Any) -> bool:
    """Whether its flag takes several values."""
    return any(get_origin(option) in (tuple, list, set, dict) for option in _options(kind))


def _options(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or else the type alone."""
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def _item_type(kind: Any) -> Any:
    return next(get_args(option)[0] for option in _options(kind) if is_list(option))


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    if is_list(kind):
        return f"a list, with each item {_describe(_item_type(kind))}"
    return TYPE_NAMES.get(kind, "a value")


def _wrong_type(name: str, typed: Any, kind: Any) -> InputError:
    wanted = " or ".join(_describe(option) for option in _options(kind) if option is not types.NoneType)
    shown = repr(typed) if isinstance(typed, str | None) else f"a {type(typed).__name__}"
    return InputError(f"{name} must be {wanted}, not {shown}.")
