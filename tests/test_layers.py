"""Imports run one way: those inside functions, and those only for types, too."""

import ast
import functools
import graphlib
import re

import pytest

from helpers import ROOT, sources

# From the top, as in docs/architecture.md. A module may import from its own row and from those below.
ROWS = [
    "released",
    "launch __main__",
    "train",
    "arguments command_line help",
    "plugins",
    "checkpoint",
    "backends",
    "optim sampling tuning",
    "pretrained",
    "families",
    "model",
    "layers",
    "lora",
    "fused",
    "data batch",
    "prepare",
    "config",
    "config_keys",
    "__init__ redaction compat",
]
HEIGHT = {name: -number for number, row in enumerate(ROWS) for name in row.split()}


def module_of(path):
    return ".".join(["loratrain", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")


MODULES = {module_of(path): path for path in sources()}


def imported_by(source):
    """`from package import module` counts for that module, and not for its package."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports would not be seen here"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                found.add(inner if inner in MODULES or node.module == "unittest" else node.module)
    return found


@functools.cache
def graph():
    imports = {name: imported_by(path.read_bytes()) for name, path in MODULES.items()}
    # The one exception: the package names `fit` and `load` for type checkers, and imports them at their first use.
    imports["loratrain"] -= {"loratrain.launch.python.fitting", "loratrain.launch.python.loading"}
    return imports


def height(module):
    return HEIGHT[module.split(".")[1] if "." in module else "__init__"]


def ours(names):
    return {name for name in names if name.split(".")[0] == "loratrain"}


def test_no_module_imports_from_a_row_above_it():
    upward = [
        (name, other) for name, others in graph().items() for other in ours(others) if height(other) > height(name)
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    sorter = graphlib.TopologicalSorter({name: ours(others) - {name} for name, others in graph().items()})
    assert set(sorter.static_order()) == set(MODULES), "or something imports a module by a released name"


def test_the_product_uses_no_mock_and_its_core_no_peer():
    for name, others in graph().items():
        libraries = {other.split(".")[0] for other in others}
        assert not libraries & {"unittest", "mock"}, name
        if height(name) < HEIGHT["plugins"] or name == "loratrain.train":
            assert not libraries & {"transformers", "peft", "trl", "datasets", "accelerate"}, name
        if height(name) <= HEIGHT["prepare"]:
            assert "torch" not in libraries, name


def test_only_the_families_know_a_familys_name():
    for name, path in MODULES.items():
        if not name.startswith(("loratrain.families", "loratrain.released")):
            assert not re.search(r"\.family (==|!=|in|not in) ", path.read_text()), name


def test_every_package_is_listed_and_the_docs_have_these_rows():
    found = [path for path in ROOT.glob("[!.]*/**/__init__.py") if not path.is_relative_to(ROOT / "tests")]
    packages = {module_of(path) for path in found if "build" not in path.parts}
    assert packages <= set(MODULES)
    table = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs/architecture.md").read_text())
    documented = [re.sub(r"`|,|/|\.py", "", row) for row in table]
    assert documented[: len(ROWS)] == ROWS


@pytest.mark.parametrize(
    "source", ["def f():\n from loratrain import train", "if TYPE_CHECKING:\n from loratrain.train import Trainer"]
)
def test_imports_are_found_wherever_they_stand(source):
    assert imported_by(source) == {"loratrain.train"}
