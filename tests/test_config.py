"""Flags, YAML, words and .env."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from torch.distributed.run import get_args_parser

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.config_keys import flag, flatten

from helpers import same_environment


def config(line="", text=None):
    if text is not None:
        Path("c.yaml").write_text(text)
        line = f"--config c.yaml {line}"
    with same_environment():
        return parse(shlex.split(line))


def test_flags_and_words_overrule_yaml_which_overrules_defaults():
    text = "lora: {r: 8, alpha: 4}\noptim:\n  lr: 3e-5\n  weight-decay: 1\nbatch_size: 2\ndata.shuffle: no\nfsdp:\n"
    read = config("--lora.targets q_proj v_proj lora.r=2 --batch_size 3 --seed=7", text)
    assert (read.lora.r, read.lora.alpha, read.lora.targets) == (2, 4, ("q_proj", "v_proj"))
    assert (read.optim.lr, read.optim.weight_decay, read.optim.clip) == (3e-5, 1, 1)
    assert (read.batch_size, read.seed, read.data.shuffle) == (3, 7, False)


def test_words_after_switches_and_values_that_look_like_words():
    read = config("--deterministic seed=3 --notes lr=high --data.no-shuffle lora.targets=[a,b] --micro-tokens 64")
    assert (read.deterministic, read.seed, read.notes, read.data.shuffle) == (True, 3, "lr=high", False)
    assert (read.lora.targets, read.micro_tokens) == (("a", "b"), 64)


def test_the_last_to_set_a_key_wins_but_configs_and_plugins_add_up():
    Path("over.yaml").write_text("seed: 2")
    line = "--config over.yaml --lora.r 8 --lora.r=4 --data.path a --data.path=b --plugins profile --plugins samples"
    read = config(f"{line} --profile.shapes batch_size=3", "seed: 1\nepochs: 5")
    assert (read.seed, read.epochs, read.lora.r, read.batch_size) == (2, 5, 4, 3)
    assert (read.data.path, read.plugins, read.profile.shapes) == (("b",), ("profile", "samples"), True)


def test_a_word_after_a_plugins_switch_can_choose_the_task():
    read = config("--plugins profile --profile.shapes task=dpo dpo.beta=2")
    assert (read.profile.shapes, read.task, read.objective.beta) == (True, "dpo", 2)


def test_only_yaml_and_words_spell_none_as_null_or_as_nothing():
    assert config("model.name= data.system=null").model.name is None
    read = config("--model.name '' --data.system null --data.template None")
    assert (read.model.name, read.data.system, read.data.template) == ("", "null", None)


def test_a_plugins_flags_can_have_any_type_that_tyro_reads():
    Path("odd.py").write_text(
        "import dataclasses, enum, pathlib\n"
        "from loratrain.plugins import Plugin\n"
        "Mood = enum.Enum('Mood', 'sad glad')\n"
        "class Odd(Plugin):\n"
        "    pair: tuple[int, float] = (0, 0.0)\n"
        "    table: dict[str, int] = dataclasses.field(default_factory=dict)\n"
        "    mood: Mood = Mood.sad\n"
        "    place: pathlib.Path | None = None\n"
        "    options: tuple[str, ...] = ()\n"
        "    def __post_init__(self):\n"
        "        if self.pair[0] < 0: raise ValueError('no pair starts below 0')\n"
    )
    line = "--plugins odd.py --odd.pair 1 2.5 --odd.table a 1 odd.mood=glad --odd.place a"
    odd = config(line, "odd: {options: [-o, --, --seed]}").odd
    assert (odd.pair, odd.table, odd.mood.name, odd.place) == ((1, 2.5), {"a": 1}, "glad", Path("a"))
    assert odd.options == ("-o", "--", "--seed")
    with pytest.raises(InputError, match="odd: no pair starts below 0"):
        config("--plugins odd.py --odd.pair -1 0")


def test_notes_and_variables_stay_as_typed():
    read = config("variables.Team-Name=nlp --variables.day 2024-01-02", "notes: no\nvariables: {ticket: 007}")
    assert (read.notes, read.variables) == ("no", {"ticket": "007", "Team-Name": "nlp", "day": "2024-01-02"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_environment_is_read_but_never_saved(encoding, monkeypatch, capsys):
    monkeypatch.setenv("RANK_OF_LORA", "4")
    Path(".env").write_bytes("PLANTED=hunter2\r\nRANK_OF_LORA=9\r\n".encode(encoding))
    text = "data: {path: '${PLANTED}.jsonl'}\nlora:\n  r: ${RANK_OF_LORA}\nvariables: {key: '${PLANTED}'}"
    read = config("--seed '${ABSENT:-5}'", text)
    assert (read.data.path, read.lora.r, read.seed, read.variables) == (("hunter2.jsonl",), 4, 5, {"key": "hunter2"})
    saved = yaml.safe_dump(read.saved())
    assert "hunter2" not in saved + str(read.folder())
    assert flatten(config(text=saved)) == flatten(read)
    with pytest.raises(InputError) as refusal:
        config("seed='${PLANTED}'")
    assert "hunter2" not in str(refusal.value) + capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        ("--lora.rank 4", None, r"Unknown flag --lora.rank. Did you mean --lora.r\?"),
        ("--lr 4", None, r"Did you mean --optim.lr\?"),
        ("", "optim: {warmupp: 1}", r"Unknown setting optim.warmupp. Did you mean optim.warmup\?"),
        ("bakend=fsdp", None, r"bakend. Did you mean backend\?"),
        ("--backend fsdb", None, "--backend must be ddp or fsdp or deepspeed, not 'fsdb'"),
        ("--batch-size 0", None, "--batch-size must be at least 1"),
        ("--optim.lr nan", None, "--optim.lr must be at least 0"),
        ("--data.path --seed 1", None, "--data.path needs a file"),
        ("--fresh true", None, "--fresh takes no value. Write --fresh or --no-fresh"),
        ("--lora.targets q_proj -r 8", None, "Unknown flag -r"),
        (
            "--plugins profile --profile.steps 1 x",
            None,
            "steps must be a list, with each item a whole number",
        ),
        ("--seed", None, "--seed takes one value"),
        ("data.jsonl", None, "Unexpected argument 'data.jsonl'.*such as --data.path"),
        ("run.yaml", None, "Unexpected argument 'run.yaml'.*such as --config"),
        ("fsdp", None, "Unexpected argument 'fsdp'. Write settings as"),
        ("--data chats.jsonl", None, r"Did you mean --data.path\?"),
        ("--model gpt2", None, r"Did you mean --model.name\?"),
        ("", "version: 1.0.0", "loratrain pipeline"),
        ("", "lora: {r: 1.5}", "lora.r must be a whole number"),
        ("", "lora:\n  r:\xa08", "lora has a no-break space"),
        ("", "lora: 8", "lora is a section"),
        ("", "seed: 1\nseed: 2", "seed is given twice"),
        ("", "seed: 1\n\tx: [", "c.yaml, line 2: not valid YAML"),
        ("", "- a", "must hold settings"),
        ("", "notes: ${ABSENT}", r"notes reads \$\{ABSENT\}, which is not set"),
        ("--config absent.yaml", None, "Cannot read absent.yaml"),
        ("--plugins sampels", None, r"No plugin sampels. Did you mean samples\?"),
        ("--without samples", None, "no such plugin is in use"),
        ("--task nope", None, "No task nope"),
    ],
)
def test_bad_settings_are_named(line, text, message):
    with pytest.raises(InputError, match=message):
        config(line, text)


def test_without_drops_a_files_settings_for_that_plugin():
    text = "plugins: [samples, early-stop]\nsamples: {prompts: [a]}\nearly_stop: {patience: 7}\nclock: {own: 3}"
    Path("clock.py").write_text("from loratrain.plugins import Plugin\nclass Clock(Plugin):\n    own: int = 0")
    assert config("--without samples clock", text).early_stop.patience == 7
    assert not hasattr(config("without=[early-stop,clock]", text), "early_stop")
    assert config("--without clock --plugins samples early-stop clock.py", text).clock.own == 3
    with pytest.raises(InputError, match=r"Unknown setting samples\.prompts"):
        config("--without samples clock samples.prompts=b", text)


def test_the_folder_is_named_after_what_makes_it_another_run():
    folder = config("--data.path d/chats.jsonl").folder()
    assert re.fullmatch(r"runs/SmolLM2-135M-Instruct-chats-\w{8}", str(folder))
    free = "--backend fsdp --max-steps 9 --precision bf16 --micro-tokens 7 --save-every 3 --plugins samples"
    assert config(f"--data.path d/chats.jsonl {free}").folder() == folder
    assert config("--data.path d/chats.jsonl --lora.r 4").folder() != folder


def test_a_setting_with_no_effect_gets_a_notice():
    assert config("--backend fsdp --fsdp.strategy grad_op").notices() == []
    assert config("--deepspeed.stage 3").notices() == ["--deepspeed.stage has no effect: the backend is ddp."]
    assert len(config("--model.adapter a --lora.r 4 --epochs 2 --max-steps 3").notices()) == 2


def test_torchrun_passes_every_flag_on():
    parser = get_args_parser()
    for key in [
        *flatten(config("--plugins samples keep_best export_best early_stop transformers")),
        "config",
        "data.no_shuffle",
    ]:
        assert parser.parse_args(["train.py", flag(key), "1"]).training_script_args == [flag(key), "1"]


def test_help_has_the_fields_docstrings(capsys):
    with pytest.raises(SystemExit) as stop:
        config("--plugins samples --help")
    shown = capsys.readouterr().out
    assert stop.value.code == 0
    assert "The peak learning rate." in shown
    assert "User messages to answer." in shown


@pytest.mark.parametrize("line", ["--config ~nobody-here/a", "--plugins ~nobody-here/a.py", f"--task {'a' * 300}"])
def test_a_name_that_no_file_can_have_is_a_plain_error(line):
    with pytest.raises(InputError):
        config(line)
