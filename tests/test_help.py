"""Each command's --help shows its own flags, and the command still accepts those of training."""

import contextlib
import importlib
import io
import re
import subprocess
import sys

import pytest

from loratrain.arguments import parse
from loratrain.config import Config
from loratrain.config_keys import flag, flatten
from loratrain.help import SHOWN, USUAL_FLAGS
from loratrain.launch.cli import COMMANDS
from loratrain.plugins import Task
from loratrain.plugins._finding import built_in

from helpers import ROOT, same_environment

OF_TRAINING = r"--(optim\.|lora\.|fsdp\.|deepspeed\.|backend|epochs|max-steps|save-every|resume|watchdog\.)"
OPENING = {
    "generate": ["--prompt", "--prompts"],
    "eval": ["--only", "--against-base", "--data.path"],
    "predict": ["--output", "--data.path"],
    "merge": ["--output-dir", "--export.dtype"],
    "preview": ["--json", "--rows", "--data.path"],
    "prepare": ["--json", "--data.path"],
}


def help_of(name, *flags):
    said = io.StringIO()
    with contextlib.redirect_stdout(said), pytest.raises(SystemExit) as stop, same_environment():
        importlib.import_module(COMMANDS[name][0]).main([*flags, "--help"], f"loratrain {name}")
    assert not stop.value.code
    return said.getvalue()


def listed(text):
    """The flags that have an entry of their own, in order."""
    return re.findall(r"(?m)^\W (--[\w.-]+)", text)


@pytest.mark.parametrize("name", OPENING)
def test_a_command_that_does_not_train_fits_a_screen_and_opens_with_its_own_flags(name):
    text = help_of(name)
    assert len(text.splitlines()) <= 60
    assert listed(text)[: len(OPENING[name])] == OPENING[name]
    assert not re.search(OF_TRAINING, text)


@pytest.mark.parametrize("name", SHOWN)
def test_each_setting_that_is_chosen_for_a_command_exists(name):
    assert set(map(flag, SHOWN[name])) <= set(listed(help_of(name)))


def test_train_opens_with_the_usual_flags_and_has_all():
    text = help_of("train")
    assert listed(text)[:3] == ["--data.path", "--model.name", "--output-dir"]
    assert set(map(flag, flatten(parse([])))) - set(listed(text)) == {"--variables"}


def test_the_usual_flags_name_every_task():
    (line,) = (line for line in USUAL_FLAGS.splitlines() if "--task" in line)
    assert set(built_in(Task)) <= set(re.findall(r"\w+", line))


@pytest.mark.parametrize("name", ["train", "generate", "preview"])
def test_a_named_plugin_shows_its_flags(name):
    assert "--samples.prompts" not in help_of(name)
    assert "User messages to answer." in help_of(name, "--plugins", "samples")


def test_the_task_and_a_commands_own_sections_show_their_flags():
    assert "--dpo.beta" in listed(help_of("eval", "--task", "dpo"))
    assert "--diloco.fragments" in listed(help_of("diloco"))
    assert {"--dry-run", "--compute.aws.max-hours", "--tag.prefix"} <= set(listed(help_of("pipeline")))


@pytest.mark.parametrize("name", OPENING)
def test_the_flags_that_a_command_does_not_show_are_still_accepted(name):
    module = importlib.import_module(COMMANDS[name][0])
    (kind,) = [item for item in vars(module).values() if isinstance(item, type) and Config in item.__bases__]
    assert flatten(parse([], f"loratrain {name}", kind)).keys() >= flatten(parse([])).keys()
    config = parse(["--optim.lr", "1", "--backend", "fsdp", "--watchdog.minutes", "2"], f"loratrain {name}", kind)
    assert (config.optim.lr, config.backend, config.watchdog.minutes) == (1, "fsdp", 2)


@pytest.mark.slow
def test_train_py_opens_with_the_usual_flags():
    done = subprocess.run([sys.executable, ROOT / "train.py", "--help"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("The flags that most runs need:")
