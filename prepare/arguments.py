"""Settings as they are typed, on a command line or in YAML, and their values as each setting's type."""

import contextlib
import enum
import json
import os
import re
import types
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from loratrain import InputError
from loratrain.prepare.encoding import read_yaml
from loratrain.redaction import VARIABLE as VARIABLE

ADDING = ("config", "plugins", "without")  # given twice, these add up
PAIRS = "data.chat_options"  # its values are KEY=VALUE words themselves
FLAG_BY_SUFFIX = {".yaml": "--config", ".yml": "--config", ".py": "--plugins"}
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def split_arguments(
    argv: Sequence[str], switches: Collection[str], settings: Collection[str] = ()
) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Takes key=value words out from among the flags, whose lists would swallow them. The last to set a key wins."""
    flags: dict[str, list[str]] = {}
    words: dict[str, Any] = {}
    key, wants_value = None, False  # the flag that the next plain argument belongs to
    for argument in argv:
        _check_encoding("An argument", argument)
        word = re.fullmatch(r"(--)?([A-Za-z_][\w.-]*)=(.*)", argument, re.DOTALL)
        if word and key == PAIRS and "." not in word[2] and key_of(word[2]) not in (*settings, *ADDING):
            wants_value = True
        if word and (word[1] or not wants_value):
            key, wants_value = key_of(word[2]), False
            if key in ADDING:
                flags.setdefault(key, []).extend(_listed(word[3]))
            else:
                for spelling in (key, negated(key)):
                    flags.pop(spelling, None)
                words[key] = word[3]
            key = None
        elif re.fullmatch(r"--[A-Za-z_][\w.-]*|-h", argument):
            key = "help" if argument == "-h" else key_of(argument[2:])
            earlier = flags.pop(key, [])
            flags[key], wants_value = earlier if key in (*ADDING, PAIRS) else [], key not in switches
        elif key is None:
            remedy = "Write settings as --key value or key=value."
            if suffix := re.search(r"\.[A-Za-z]\w*$", argument):
                remedy = f"A file needs a flag before it, such as {FLAG_BY_SUFFIX.get(suffix[0], '--data.path')}."
            raise InputError(f"Unexpected argument {argument!r}. {remedy}")
        else:
            flags[key].append(argument)
            wants_value = False
    for key, texts in list(flags.items()):  # what tyro can't take: free names, and ${VAR} for a number
        if texts and key != "config" and (key.startswith("variables.") or VARIABLE.search(" ".join(texts))):
            words[key] = flags.pop(key) if len(texts) > 1 else flags.pop(key)[0]
    return flags, words


def key_of(spelling: str) -> str:
    return spelling if spelling.startswith("variables.") else spelling.replace("-", "_")


def negated(key: str) -> str:
    return re.sub(r"(\w+)$", r"no_\1", key)


def read_settings(path: Path) -> dict[str, Any]:
    tree = read_yaml(path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold settings as `key: value` lines, such as `batch_size: 16`.")

    def leaves(branch: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in branch.items():
            key = key_of(f"{prefix}{name}")
            if isinstance(value, dict) and key != PAIRS and key.count(".") < 4:
                yield from leaves(value, key + ".")
            else:
                yield key, value

    settings = dict(leaves(tree, ""))
    if isinstance(settings.get(PAIRS), dict):  # no setting's type says what these values are, so YAML's own does
        pairs = dict(leaves(read_yaml(path, typed=True), ""))[PAIRS]
        settings[PAIRS] = [f"{name}={_as_word(value)}" for name, value in pairs.items()]
    return settings


def _as_word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def merged_pairs(*layers: Any) -> list[str]:
    """KEY=VALUE words from several places. The last to set a key wins."""
    words = [word for layer in layers for word in (_listed(layer) if isinstance(layer, str) else layer or ())]
    return list({key_of(str(word).partition("=")[0]): word for word in words}.values())


def convert(key: str, typed: Any, kind: Any) -> Any:
    """A YAML value or a word's text, as its setting's type."""
    options = get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)
    text = _expand(key, typed) if isinstance(typed, str) else None
    if type(None) in options and (typed is None or text in ("None", "null", "")):
        return None
    for option in options:
        origin, members = get_origin(option), get_args(option)
        if origin in (tuple, list) and not isinstance(typed, dict):
            items = _listed(typed) if isinstance(typed, str) else typed or []
            return origin(convert(key, _joined(item), members[0]) for item in items)
        if option is str and typed is None:
            return ""
        if text is None or option is type(None):
            continue
        with contextlib.suppress(ValueError, KeyError):
            if isinstance(option, enum.EnumType):
                return option[text]
            if origin is Literal:
                return {str(member): member for member in members}[text]
            return BOOLEANS[text.lower()] if option is bool else option(text)
    plain = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    wanted = [plain.get(option) or " or ".join(map(str, get_args(option))) for option in options]
    shown = repr(typed) if isinstance(typed, str | None) else f"a {type(typed).__name__}"
    raise InputError(f"{key} must be {' or '.join(filter(None, wanted)) or 'a value'}, not {shown}.")


def _expand(key: str, text: str) -> str:
    def replace(match: re.Match[str]) -> str:
        name, fallback = match.groups()
        if name not in os.environ and fallback is None:
            raise InputError(f"{key} reads ${{{name}}}, which is not set. Export it, or put it in .env.")
        return os.environb.get(name.encode(), b"").decode(errors="surrogateescape") or fallback or ""

    expanded = VARIABLE.sub(replace, text)
    _check_encoding(key, expanded)
    return expanded


def _check_encoding(what: str, text: str) -> None:
    """Such bytes could be neither tokenised nor saved with the run."""
    try:
        text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise InputError(f"{what} is not UTF-8. Set the terminal to UTF-8; if it names a file, rename that.") from None


def _listed(text: str) -> list[str]:
    """One item, or several as in lora.targets=[q_proj,v_proj]."""
    return re.findall(r"[^,\s'\"]+", text[1:-1]) if text.startswith("[") and text.endswith("]") else [text]


def _joined(item: Any) -> Any:
    """A list within a list, as the command line writes it."""
    return ",".join(item) if isinstance(item, list) and all(isinstance(word, str) for word in item) else item
