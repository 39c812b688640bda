"""`loratrain plugins`: what --plugins and --task can name."""

import argparse
import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from loratrain import printable
from loratrain.arguments import DEFAULT_PLUGINS
from loratrain.plugins import Plugin, Task, _finding


def described(folder: Path) -> Iterator[tuple[str, str]]:
    return first_lines({path.stem: path for path in sorted(folder.glob("[!_]*.py"))})


def first_lines(files: dict[str, Path]) -> Iterator[tuple[str, str]]:
    """By each file's first docstring, without running it."""
    for name, path in files.items():
        try:
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError) as error:
            yield name, f"Does not load: {error}"
            continue
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        texts = [ast.get_docstring(tree), *map(ast.get_docstring, classes)]
        yield name, next(filter(None, texts), "").partition("\n")[0]


def main(argv: Sequence[str], prog: str) -> None:
    about = "Lists the built-in plugins and tasks, and those in ./plugins."
    argparse.ArgumentParser(prog, description=about).parse_args(argv)
    built_in = dict(first_lines(_finding.built_in(Plugin)))
    own = Path("plugins")
    groups = {
        "On unless named in --without": {name: built_in[name] for name in DEFAULT_PLUGINS},
        "For --plugins": {name: line for name, line in built_in.items() if name not in DEFAULT_PLUGINS},
        "For --task": dict(first_lines(_finding.built_in(Task))),
    }
    if own.resolve() != _finding.FOLDER:
        groups["In ./plugins"] = dict(described(own))
        groups["In ./plugins/tasks"] = dict(described(own / "tasks"))
    for title, lines in groups.items():
        if lines:
            print(f"{title}:")
            for name, line in lines.items():
                print(printable(f"  {name:15} {line}"))
            print()
    print("For a plugin's flags: loratrain train --plugins NAME --help")
