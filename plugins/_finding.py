"""Finds a plugin or a task by its name, and imports it."""

import dataclasses
import os
from pathlib import Path
from types import ModuleType

from loratrain import InputError, suggestion, user_path
from loratrain.plugins import HOOKS, LATER_HOOKS, Plugin, Task
from loratrain.prepare import objects
from loratrain.prepare.functions import import_file

FOLDER = Path(__file__).resolve().parent
GROUPS = ("notify", "ranking", "stores", "trackers")  # each file in these is a plugin; any other folder is one


def built_in(base: type) -> dict[str, Path]:
    """The files of our own tasks, or of our own plugins, by name."""
    folders = [FOLDER / "tasks"] if base is Task else [FOLDER, *(FOLDER / group for group in GROUPS)]
    files = {path.stem: path for folder in folders for path in folder.glob("[!_]*.py")}
    if base is not Task:
        packages = {path.parent.name: path for path in FOLDER.glob("*/__init__.py")}
        files |= {name: path for name, path in packages.items() if name not in (*GROUPS, "tasks")}
    return dict(sorted(files.items()))


def load(name: str, base: type) -> type:
    """The one subclass of `base` in a file: a path, ./plugins/NAME.py, or else a built-in. Or an object's section."""
    if objects.is_reference(name):
        section: type = objects.find(name, "--task" if base is Task else "--plugins")
        return section
    path = _find(name, base)
    kind = base.__name__.lower()
    if path in built_in(base).values():
        parts = path.with_suffix("").relative_to(FOLDER).parts
        module = import_file(path, kind, ".".join(["loratrain.plugins", *parts]).removesuffix(".__init__"))
    else:
        module = import_file(path, kind)

    classes = _subclasses_in(module, base)
    if not classes and base is Plugin and _registers_something(module):
        classes = [type("Registrations", (Plugin,), {"__module__": module.__name__, "__doc__": "It has no flags."})]
    if len(classes) != 1:
        problem = f"{path} must define one subclass of loratrain.plugins.{base.__name__}; it has {len(classes)}."
        if not classes and base is Plugin:
            problem += " A model family or an export format needs its decorator instead."
        raise InputError(problem)
    found = classes[0]
    refuse_misspelt_hooks(found, path)
    return found if "__dataclass_fields__" in vars(found) else dataclasses.dataclass(found)


def _subclasses_in(module: ModuleType, base: type) -> list[type]:
    """Those that it defines itself. A task is a Plugin too, but is not found as one."""
    own = [item for item in vars(module).values() if isinstance(item, type) and item.__module__ == module.__name__]
    if base is Task:
        return [kind for kind in own if issubclass(kind, Task)]
    return [kind for kind in own if issubclass(kind, base) and not issubclass(kind, Task)]


def _registers_something(module: ModuleType) -> bool:
    """A model family or an export format, whose decorators leave a mark."""
    own = [item for item in vars(module).values() if getattr(item, "__module__", None) == module.__name__]
    return any("is_registered" in getattr(item, "__dict__", ()) for item in own)


def _find(name: str, base: type) -> Path:
    ours = built_in(base)
    stem = name.replace("-", "_")
    if name.endswith(".py"):
        places = [user_path(name)]
    else:
        own_folder = Path("plugins", "tasks") if base is Task else Path("plugins")
        places = [own_folder / f"{stem}.py", Path("plugins", f"{name}.py")]
    for place in places:
        if os.path.isfile(place):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            return place.resolve()
    if stem in ours:
        return ours[stem]
    raise InputError(
        f"No {base.__name__.lower()} {name}.{suggestion(name, ours)} Built in: {', '.join(ours)}; or name a .py file."
    )


def refuse_misspelt_hooks(plugin: type, path: Path | str) -> None:
    run_together = {hook.replace("_", "") for hook in HOOKS if not hook.startswith("on_")}
    for method in dir(plugin):
        if method.lstrip("_") in LATER_HOOKS:  # a private helper that is older than the hook
            continue
        looks_like_hook = method.startswith("on_") or method.replace("_", "").lower() in run_together
        if looks_like_hook and method not in HOOKS and callable(getattr(plugin, method)):
            hint = suggestion(method, HOOKS) or f" The hooks are {', '.join(HOOKS)}."
            raise InputError(f"{path}: {method} is not a hook, so it would never be called.{hint}")
