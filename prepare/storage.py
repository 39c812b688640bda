"""Files and folders that appear whole or not at all: in the cache, however many processes want them, and elsewhere."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from loratrain import InputError, RunError, user_path
from loratrain.config import Data

WRONG_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP)
NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
LARGE_FILE_BYTES = 2**24


@contextlib.contextmanager
def naming_the_path() -> Iterator[None]:
    """Any path that a user gives can be refused by the system, wherever it is first used."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise RunError(f"Cannot write {error.filename or 'the output'}: {error.strerror}. Make room.") from error
        if error.filename and error.errno in (*WRONG_PATH, *NOT_ALLOWED):
            remedy = "Check its permissions" if error.errno in NOT_ALLOWED else "Check the path"
            raise InputError(f"Cannot use {error.filename}: {error.strerror}. {remedy}.") from error
        raise
    except RuntimeError as error:  # how Path.resolve reports a loop of links
        cause = error.__context__
        if isinstance(cause, OSError) and cause.errno == errno.ELOOP:
            raise InputError(f"Cannot use {cause.filename}: {cause.strerror}. Check the path.") from error
        raise


def cache_root(data: Data) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "loratrain"
    return user_path(data.cache_dir or os.environ.get("LORATRAIN_CACHE") or default)


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def make_once(folder: Path, fill: Callable[[Path], None], is_sound: Callable[[Path], object] = Path.is_dir) -> Path:
    """Ranks and runs that share a disk take turns on a lock: the first fills the folder, the others find it done.

    Its files' checksums are kept beside it, and a folder that no longer matches them is made again.
    """
    if _is_intact(folder) and is_sound(folder):
        return folder
    import filelock  # here, so that a start with a warm cache does not wait for it

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not (_is_intact(folder) and is_sound(folder)):
                _make(folder, fill)
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache {folder.parent}: {error.strerror}. Free it, or choose another --data.cache-dir."
        ) from None
    return folder


def _make(folder: Path, fill: Callable[[Path], None]) -> None:
    if folder.exists():
        print(f"notice: the cached {folder} is damaged, and is made again.", file=sys.stderr)
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
    partial.mkdir()
    try:
        fill(partial)
        for path in partial.rglob("*"):
            flush(path)
        write_text(checksums_file(folder), json.dumps(_checksums(partial)))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    _is_intact(folder)  # notes its large files' checksums, so that the next start need not read them


def checksums_file(folder: Path) -> Path:
    """Of a folder from `make_once`. Version 0.1.0 wrote none."""
    return folder.with_suffix(".sha256")


def _files(folder: Path) -> dict[str, Path]:
    """By a hash of each name, since a download's name may come from a ${VAR}."""
    return {key(str(path.relative_to(folder))): path for path in folder.rglob("*") if path.is_file()}


def _checksums(folder: Path) -> dict[str, str]:
    return {name: sha256(path) for name, path in _files(folder).items()}


def _is_intact(folder: Path) -> bool:
    """Quick for a large folder, whose files are read only if they were written to since the last look."""
    try:
        checksums = json.loads(checksums_file(folder).read_bytes())
        files = _files(folder)
        return all(sha256(files[name], folder.parent) == checksum for name, checksum in checksums.items())
    except FileNotFoundError:  # it has no checksums to contradict
        return True
    except (InputError, OSError, ValueError, AttributeError, KeyError):
        return False


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def identity(path: Path) -> tuple[int, ...]:
    """Changes with every write: unlike the modification time, the change time can't be set back."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sha256(path: Path, root: Path | None = None) -> str:
    """With a cache root, a large file is read only once for as long as it is untouched."""
    try:
        state = identity(path)
        note = root / "checksums" / key(str(path.resolve()), state) if root else None
        if note and note.exists():
            noted = note.read_bytes()
            if re.fullmatch(rb"[0-9a-f]{64}", noted):
                return noted.decode()
        _, _, size, _, changed_ns = state
        is_settled = time.time_ns() - changed_ns > 2e9  # or a second write might come within the clock's same tick
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if note and is_settled and size > LARGE_FILE_BYTES:
        write_note(note, digest)
    return digest


def write_note(path: Path, text: str) -> None:
    """For what only saves work later, so that a cache that can't be written to does no harm."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@contextlib.contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which is then flushed to disk and renamed to `path`."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in [*partial.iterdir(), partial]:
            flush(file)
        remove(path)
        partial.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove(folder: Path) -> None:
    """Renamed first, so that half of it is never found."""
    renamed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(renamed, ignore_errors=True)
    if folder.exists():
        folder.rename(renamed)
        shutil.rmtree(renamed)


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """The same as `whole_folder`, for one file."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def as_json(content: Any) -> Any:
    return json.loads(json.dumps(content, default=str), parse_constant=lambda _: None)  # JSON has no NaN


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(as_json(content), indent=2, ensure_ascii=False) + "\n")
