"""Users' own code: importing a file, blaming its line, and finding a reader, filter, reward or scorer."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from loratrain import InputError, Preempted, user_path
from loratrain.prepare import objects, storage


def import_file(path: Path, kind: str, built_in_name: str | None = None) -> ModuleType:
    try:
        if built_in_name:
            return importlib.import_module(built_in_name)
        # Under a name of its own, so that a plugin called wandb.py does not hide wandb.
        spec = importlib.util.spec_from_file_location(f"loratrain_{kind}_{path.stem}", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(blame(error, path, f"the {kind} does not load: ")) from error
    return module


def blame(error: BaseException, path: Path, what: str = "") -> str:
    """An error in a user's file, at the last of its lines that ran."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    where = f"{path}, line {lines[-1]}" if lines else path
    return f"{where}: {what}{type(error).__name__}: {error}"


def names_a_function(text: str) -> bool:
    return bool(re.search(r"\.py(:\w+)?$", text)) or objects.is_reference(text)


class UserFunction:
    """FILE.py:NAME; or FILE.py, for its function of the usual name or else its only one; or an object's reference."""

    def __init__(self, choice: str, usual_name: str, flag: str, modules: dict[Path, ModuleType] | None = None) -> None:
        """Functions that are given the same `modules` import each file once, and so share its state."""
        self.flag = flag
        self.choice = choice
        if objects.is_reference(choice):
            self.function: Any = objects.find(choice, flag)
            self.path = _defined_in(self.function)
            return

        file, name = choice.rsplit(":", 1) if re.search(r"\.py:\w+$", choice) else (choice, "")
        self.path = Path(os.path.realpath(user_path(file)))  # resolve() raises for a loop of links
        if self.path.suffix != ".py" or not self.path.is_file():
            raise InputError(f"{flag} {choice}: no such Python file. Name one that defines {usual_name}().")
        if modules is None:
            modules = {}
        if self.path not in modules:
            modules[self.path] = import_file(self.path, kind=flag.rpartition(".")[2])
        module = modules[self.path]

        own = _public_functions(module)
        if not name:
            name = own[0] if len(own) == 1 and not hasattr(module, usual_name) else usual_name
        self.function = getattr(module, name, None)
        if not callable(self.function):
            raise InputError(
                f"{flag} {choice}: the file has no function {name}, but {', '.join(own) or 'none'}. "
                "Name one as FILE.py:NAME."
            )

    def cache_key(self) -> str:
        """Changes with what the function does."""
        of_file = storage.sha256(self.path) if self.path.is_file() else ""
        return of_file + objects.cache_key(self.function) if objects.is_reference(self.choice) else of_file

    @contextlib.contextmanager
    def blamed(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except Preempted:
            raise
        except (Exception, SystemExit) as error:
            names_the_folder = objects.is_reference(self.choice) and self.flag.endswith(".reward")
            hint = " An edited reward is another run, unless output_dir names this one." if names_the_folder else ""
            raise InputError(f"{prefix}{self.flag} failed in {blame(error, self.path)}.{hint}") from error

    def __call__(self, row: Any) -> Any:
        with self.blamed():
            return self.function(row)


def _defined_in(function: Any) -> Path:
    """As a traceback names it, which for a notebook's cell is no real file."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None) or getattr(function.__call__, "__code__", None)
    return Path(code.co_filename if code else type(function).__name__)


def _public_functions(module: ModuleType) -> list[str]:
    """Those that it defines, as against imports."""
    names = []
    for name, value in vars(module).items():
        if inspect.isfunction(value) and value.__module__ == module.__name__ and not name.startswith("_"):
            names.append(name)
    return names
