"""The released forms of the command line's parts."""

from collections.abc import Collection, Sequence
from typing import Any

from loratrain.command_line import ADDING, negated, split
from loratrain.prepare.arguments import VARIABLE, listed


def split_arguments(
    argv: Sequence[str], switches: Collection[str], settings: Collection[str] = ()
) -> tuple[dict[str, list[str]], dict[str, Any]]:
    flags: dict[str, list[str]] = {}
    words: dict[str, Any] = {}
    for key, value in split(argv, switches, settings):
        if key in ADDING:
            flags.setdefault(key, []).extend(listed(value) if isinstance(value, str) else value)
        elif isinstance(value, str):
            flags.pop(key, None)
            flags.pop(negated(key), None)
            words[key] = value
        else:
            flags.pop(key, None)
            flags[key] = list(value)
    for key, texts in list(flags.items()):
        if texts and key != "config" and (key.startswith("variables.") or VARIABLE.search(" ".join(texts))):
            del flags[key]
            words[key] = texts if len(texts) > 1 else texts[0]
    return flags, words
