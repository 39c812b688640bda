"""Reads and compares JSON more strictly than Python does."""

import json
from typing import Any, NoReturn


def loads(text: str) -> Any:
    """Raises ValueError also for NaN, and for a key that is there twice: parsers differ in which value they keep."""
    return json.loads(text, parse_constant=_refuse, object_pairs_hook=_with_unique_keys)


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is Python's, not JSON's")


def _with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("a key is there twice")
    return values


def is_same(first: Any, second: Any) -> bool:
    """As JSON values: 1 is 1.0, and unlike in Python, is not true."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and bool(first == second)
