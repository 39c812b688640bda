"""Functions and plugins that a call from Python gives as objects. In the settings, each stands as a reference.

A reference is python:DIGEST/NAME. It is text, so it is saved and compared like a file's name. The object is not saved.
"""

import contextlib
import dataclasses
import inspect
import io
import re
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from loratrain import InputError
from loratrain.prepare import storage

REFERENCE = re.compile(r"python:[0-9a-f]{8}/(\w+)")

_present: dict[str, Any] = {}  # by reference, while their call lasts


def reference(name: str, digest: str) -> str:
    return f"python:{digest[:8]}/{name}"


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(REFERENCE.fullmatch(value))


def name_in(reference: str) -> str:
    return reference.rpartition("/")[2]


@contextlib.contextmanager
def present(objects: Mapping[str, Any]) -> Iterator[None]:
    """Inside, `find` knows these, by reference."""
    before = dict(_present)
    _present.update(objects)
    try:
        yield
    finally:
        _present.clear()
        _present.update(before)


def find(reference: str, flag: str) -> Any:
    if reference not in _present:
        raise InputError(
            f"{flag}: {name_in(reference)} was an object in a call of loratrain.fit, and is not saved with the run. "
            "Give it to fit again, or name a .py file in its place."
        )
    return _present[reference]


def file_of(kind: type) -> Path:
    """Where a class is defined. One from a notebook has no file, and its own name stands in for that."""
    try:
        return Path(inspect.getfile(kind))
    except (OSError, TypeError):
        return Path(kind.__name__.lower())


def pickled(thing: Any) -> bytes:
    """With the code of what no other process could import."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if value is dataclasses.MISSING:  # a copy of it would pass for each field's default_factory
                return getattr, (dataclasses, "MISSING")
            return super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(thing)
    return file.getvalue()


def cache_key(thing: Any) -> str:
    """Of its code and of all the values that it can reach, which is stricter than its reference's digest."""
    try:
        return storage.key(pickled(thing))
    except Exception:  # nothing tells whether it has changed, so nothing of it is reused
        return uuid.uuid4().hex
