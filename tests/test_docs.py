"""Every command, flag, config, message and link in the docs and the examples is a real one."""

import ast
import functools
import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
from test_help import help_of

from loratrain.arguments import parse
from loratrain.launch import trained
from loratrain.launch.cli import COMMANDS
from loratrain.launch.pipeline import manifest
from loratrain.launch.sweep.space import Space
from loratrain.plugins import Plugin, Task
from loratrain.plugins._finding import built_in

import helpers
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.yaml")) if path.name != "github-actions.yaml"]
OTHER_PROGRAMS = "--nproc-per-node --node-rank --max-restarts --signals-to-handle --signal --build-arg"
OTHER_PROGRAMS += " --rehearse --gather-wheels --figures --chat-template-file"
LAUNCHERS = r"(?:python|torchrun .*) (?:train\.py|-m loratrain\.train)|bash launch/local\.sh(?: \d)?|sbatch .*\.sbatch"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands():
    """As the words that `loratrain` would get."""
    texts = [block for page in PAGES for block in blocks(page, "sh")]
    texts += re.findall(r"(?m)^# (.*)", "".join(path.read_text() for path in EXAMPLES))
    texts += re.findall(r"run: (?:exec )?(.*)", (ROOT / "examples" / "github-actions.yaml").read_text())
    for line in "\n".join(re.sub(r" *\\\n *", " ", text) for text in texts).splitlines():
        line = re.sub(r"^\w+=\w+ ", "", line.partition("   ")[0]).replace("bash launch/diloco.sh", "loratrain diloco")
        line = re.sub(r"^sbatch --array.*\.sbatch", "loratrain sweep", line)
        if (line := re.sub(f"^(?:{LAUNCHERS})", "loratrain train", line)).startswith("loratrain "):
            yield line.removeprefix("loratrain ")


class Parsed(Exception):
    pass


@pytest.fixture
def checkout():
    """The files that the docs name."""
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy("examples/manifest.yaml", "manifest.yaml")
    Path("runs/sweep").mkdir(parents=True)
    for name in ("train.yaml", "runs/sweep/best.yaml"):
        Path(name).write_text("seed: 1")
    for name, code in zip(("stop_at", "focal"), blocks(ROOT / "docs" / "plugins.md", "python"), strict=True):
        Path(f"{name}.py").write_text(code)


@pytest.mark.parametrize("line", sorted(set(commands())))
def test_each_command_parses(checkout, monkeypatch, line):
    name = next(name for name in COMMANDS if f"{line} ".startswith(f"{name} "))
    words = shlex.split(line.removeprefix(name), comments=True)
    module = importlib.import_module(COMMANDS[name][0])

    def stop_after(owner, attribute):
        parser = getattr(owner, attribute)

        def wrapper(*arguments, **options):
            parser(*arguments, **options)
            raise Parsed

        monkeypatch.setattr(owner, attribute, wrapper)

    if hasattr(module, "tyro"):
        stop_after(module.tyro, "cli")
    else:
        stop_after(
            next((x for x in (module, module.__dict__.get("manifests")) if hasattr(x, "parse")), trained), "parse"
        )
    with pytest.raises(Parsed), helpers.same_environment():
        module.main(words, f"loratrain {name}")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_each_example_parses(checkout, path):
    if path.name.startswith("manifest"):
        assert manifest.read([str(path)], "").version
    elif path.name == "sweep.yaml":
        assert Space.read(path).grid_size() == 4
    else:
        assert parse(["--config", str(path)]).changed()


def test_the_yaml_in_the_docs_parses():
    for block in (block for page in PAGES for block in blocks(page, "yaml") if "sha256" not in block):
        Path("block.yaml").write_text(block)
        assert parse(["--config", "block.yaml"]).changed()


def test_each_flag_in_the_text_is_in_some_commands_help():
    plugins, tasks = built_in(Plugin), built_in(Task)
    helps = [*map(help_of, COMMANDS), help_of("train", "--plugins", *plugins)]
    helps += [help_of("train", "--task", task) for task in tasks]
    known = set(re.findall(r"--[\w.-]*\w", " ".join([*helps, OTHER_PROGRAMS])))
    known |= {re.sub(r"--[\w-]+\.", "--NAME.", flag) for flag in known}
    for page in PAGES:
        spans = re.findall(r"`[^`]+`", re.sub(r"(?ms)^ *```.*?```", "", page.read_text()))
        assert set(re.findall(r"(?<![\w-])--[\w.-]*\w", " ".join(spans))) - known == set(), page.name
    opening, _, rest = help_of("train").partition("\n\n")
    assert len(usual := re.findall(r"(?m)^  (--\S+)", opening)) == 12
    assert set(usual) - {"--config"} <= set(re.findall(r"--[\w.-]*\w", rest))


@functools.cache
def all_strings():
    nodes = (node for path in helpers.sources() for node in ast.walk(ast.parse(path.read_text())))
    return "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


@pytest.mark.parametrize("words", re.findall(r"(?m)^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text()))
def test_troubleshooting_quotes_real_messages(words):
    assert words in all_strings()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (file or page.name)).read_text())
        assert anchor in ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
