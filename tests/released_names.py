"""Lists a release's public names, with their arguments, from its source.

git archive 67dc12a | tar -x -C FOLDER && python tests/released_names.py FOLDER > tests/release-1.txt
"""

import ast
import sys
from pathlib import Path

# The docs tell users to subclass what is in these.
DOCUMENTED_HELPERS = {"_notifier", "_ranked", "_services", "_shelf", "_store", "_tracker"}


def arguments(function):
    """As in a def, without the types. `=` marks one that has a default."""
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    required = len(positional) - len(given.defaults)
    words = [item.arg if place < required else f"{item.arg}=" for place, item in enumerate(positional)]
    if given.vararg or given.kwonlyargs:
        words.append(f"*{given.vararg.arg}" if given.vararg else "*")
    for item, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        words.append(f"{item.arg}=" if default else item.arg)
    if given.kwarg:
        words.append(f"**{given.kwarg.arg}")
    return f"({','.join(words)})"


def assigned(statement):
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        for target in getattr(statement, "targets", None) or [statement.target]:
            yield from target.elts if isinstance(target, ast.Tuple) else [target]


def decorators(node):
    return " ".join(map(ast.unparse, node.decorator_list))


def dataclass_arguments(kind):
    fields = [item for item in kind.body if isinstance(item, ast.AnnAssign)]
    fields = [item for item in fields if not any(x in ast.unparse(item) for x in ("ClassVar", "init=False"))]
    return f"({','.join(item.target.id + ('=' if item.value else '') for item in fields)})"


def names_in(body, prefix=""):
    for statement in body:
        yield from (prefix + target.id for target in assigned(statement) if isinstance(target, ast.Name))
        if isinstance(statement, ast.FunctionDef):
            yield prefix + statement.name + ("" if "property" in decorators(statement) else arguments(statement))
        if isinstance(statement, ast.ClassDef):
            has_own_fields = "dataclass" in decorators(statement) and not statement.bases
            yield statement.name + (dataclass_arguments(statement) if has_own_fields else "")
            yield from names_in(statement.body, f"{statement.name}.")
            for target in (target for node in ast.walk(statement) for target in assigned(node)):
                if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                    yield f"{statement.name}.{target.attr}"


def is_public(name):
    return not any(part.startswith("_") and not part.endswith("__") for part in name.partition("(")[0].split("."))


def listing(root):
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root).with_suffix("").parts
        is_private = parts[-1].startswith("_") and parts[-1] not in ("__init__", *DOCUMENTED_HELPERS)
        if parts[0] not in ("tests", "examples") and not is_private:
            module = ".".join(["loratrain", *parts]).removesuffix(".__init__")
            names = dict.fromkeys(filter(is_public, names_in(ast.parse(path.read_bytes()).body)))
            yield from (f"{module} {name}" for name in names)


if __name__ == "__main__":
    print("\n".join(listing(Path(sys.argv[1]))))
