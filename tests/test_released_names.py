"""Every public name of the first release imports from where it was, and takes the same arguments."""

import collections
import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest

from loratrain.compat import FORWARDED

from helpers import ROOT

NAMES = collections.defaultdict(list)
for line in (ROOT / "tests/release-1.txt").read_text().splitlines():
    NAMES[line.split()[0]].append(line.split()[1])
NEEDS = {"loratrain.launch.airflow_dag": "airflow"}


def is_instance_attribute(kind, name):
    own = [base for base in kind.__mro__ if base.__module__.startswith("loratrain")]
    is_declared = any(name in vars(base).get("__annotations__", {}) for base in own)
    return is_declared or any(re.search(rf"self\.{name}\b[^\n(]* = ", inspect.getsource(base)) for base in own)


def mismatch(function, released):
    """Why some call that the released function took would fail, or would mean something else."""
    signature = inspect.signature(function)
    words = [word for word in released.split(",") if word and word != "cls"]
    star = next((place for place, word in enumerate(words) if word.startswith("*")), len(words))
    positional = [word.rstrip("=") for word in words[:star]]
    keywords = [word.rstrip("=") for word in words[star:] if not word.startswith("*")]
    required = [word for word in words if not word.startswith("*") and not word.endswith("=")]
    try:
        bound = signature.bind(*positional, **dict.fromkeys(keywords)).arguments
        signature.bind(*[x for x in required if x in positional], **{x: x for x in required if x in keywords})
    except TypeError as error:
        return str(error)
    renamed = [old for new, old in bound.items() if isinstance(old, str) and old not in (new, "self")]
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if renamed:
        return f"{renamed[0]} has another name or place"
    if any(re.match(r"\*\w", word) for word in words) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        return "it takes no further arguments"
    if any(word.startswith("**") for word in words) and inspect.Parameter.VAR_KEYWORD not in kinds:
        return "it takes no further keywords"
    return None


def home(kind):
    return kind.__module__.removeprefix("loratrain.")


def todays_field(kind, field):
    target = FORWARDED.get(f"{home(kind)}:{kind.__name__}.{field}", "")
    return target[1:] if target.startswith(".") else field


def fault(module, entry):
    path, is_called, released = entry.removesuffix(")").partition("(")
    *owners, name = path.split(".")
    owner = getattr(module, owners[0], None) if owners else module
    if not hasattr(owner, name):
        return None if inspect.isclass(owner) and is_instance_attribute(owner, name) else "it is gone"
    if dataclasses.is_dataclass(found := getattr(owner, name)):  # a renamed field takes its old keyword too
        released = re.sub(r"\w+", lambda word: todays_field(found, word[0]), released)
    kind = owner if name == "__init__" else found
    if inspect.isclass(kind) and (adapter := FORWARDED.get(f"{home(kind)}:{kind.__name__}()")):
        found = pkgutil.resolve_name(f"loratrain.{adapter}")
        released = released if name == "__init__" else f"self,{released}"
    return mismatch(found, released) if is_called else None


@pytest.mark.parametrize("name", NAMES)
def test_a_released_module_has_all_its_names(name):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    module = importlib.import_module(name)
    faults = [f"{entry}: {found}" for entry in NAMES[name] if (found := fault(module, entry))]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "today",
    [lambda a: 0, lambda b, a, *, c: 0, lambda a, b, *, c: 0, lambda a, x=0, *, c: 0, lambda a, b=0, *, c, d: 0],
)
def test_a_changed_signature_is_noticed(today):
    assert mismatch(today, "a,b=,*,c")
    assert not mismatch(lambda a, b=0, more=0, *, c, d=0: 0, "a,b=,*,c")
