"""What each command's --help shows. Every command still accepts all the settings, since it may read a run's."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import docstring_parser
import tyro

from loratrain.config import Config
from loratrain.config_keys import default_of, fields_of, settings_of

USUAL_FLAGS = """The flags that most runs need:
  --data.path FILE...      chats, prompts with responses, or text: JSONL, CSV, Parquet, a URL or a Hub data set
  --model.name NAME        a Hub id or a folder
  --output-dir FOLDER      the same command resumes the run that is there
  --task NAME              sft, pretrain, distill, dpo, kto, grpo, ppo, classification, regression or reward
  --epochs N               or --max-steps N
  --batch-size N           rows in a step, over all ranks
  --optim.lr RATE          the peak learning rate
  --lora.r N               the adapters' rank; 0 trains all weights
  --quant.type nf4         QLoRA: the base in 4 bits
  --data.max-length N      longer rows are cut, and counted
  --backend NAME           ddp, fsdp or deepspeed, under torchrun
  --config FILE.yaml       any of the settings, from a file
"""
THE_REST = "Settings can also be key=value words, or come from --config FILE.yaml. `loratrain train --help` has all."

# In these tables, a text takes the place of a field's docstring that speaks of training. "" keeps the docstring.
MODEL = {
    "model.name": "The base: a Hub id or a folder. An adapter brings its own.",
    "model.adapter": "A PEFT LoRA adapter to put on the base.",
    "model.rope_factor": "",
}
COMPUTE = {
    "quant.type": "Load the base in 4 or 8 bits.",
    "precision": "auto is bf16 where the hardware has it.",
    "device": "",
}
COLUMNS = {"data.columns.input": "", "data.columns.target": "", "data.format": "", "data.template": ""}
CHAT = {"data.system": "", "data.chat_template": "", "data.chat_options": "KEY=VALUE variables for the chat template."}
ROWS = {
    "data.path": "",
    "data.weights": "Each path's share of the rows that are drawn, as in 0.7 0.3.",
    "model.name": "The model whose tokenizer is used: a Hub id or a folder.",
    "task": "",
    **COLUMNS,
    **CHAT,
    "data.max_length": "",
    "model.rope_factor": "Multiplies the model's length.",
    "data.max_samples": "",
    "data.skip_bad_rows": "Count a row that can't be used and go on.",
    "data.ignore_media": "Use the text of a row with images, audio or video.",
}
TRAINING = dict.fromkeys(["data.path", "model.name", "task", "epochs", "max_steps", "batch_size", "optim.lr"], "")
FILES = "Files, folders, globs, URLs or Hub data sets."

# By command: the settings that it shows, in this order, after those that its own Config class adds.
# One that is not here, such as train, shows USUAL_FLAGS and then everything.
SHOWN: dict[str, dict[str, str]] = {
    "preview": ROWS,
    "prepare": ROWS | {"split.val": "", "split.test": "", "data.val_path": "", "data.cache_dir": ""},
    "plan": {
        "model.name": "A Hub id, a folder, or a bare config.json. Only the config is read.",
        "data.path": "Take the lengths and the steps from these rows. That needs the tokenizer.",
        "data.max_length": "Without --data.path, the length of every row. Default: 2048.",
        **dict.fromkeys(["task", "batch_size", "max_steps", "lora.r", "quant.type", "backend", "context_parallel"], ""),
        "device": "cpu plans for this machine, in place of a card.",
    },
    "generate": {
        **MODEL,
        **CHAT,
        "batch_size": "How many of --prompts are answered at a time.",
        "seed": "Fixes which tokens are drawn.",
        **COMPUTE,
    },
    "eval": {
        "data.path": f"The rows to score. {FILES}",
        "data.weights": "With one for each path, each is also scored by itself. Every row still counts once.",
        **MODEL,
        "task": "Whose metrics to report. A run or a classifier brings its own.",
        **COLUMNS,
        "data.max_length": "",
        "data.max_samples": "Score only this many rows.",
        "output_dir": "With the score plugin: the folder that gets answers/. Default: the run's.",
        "data.skip_bad_rows": "",
        **COMPUTE,
    },
    "predict": {
        "data.path": f"The rows to predict for. {FILES}",
        **MODEL,
        "data.columns.input": "The column with the text.",
        "data.template": "",
        "data.max_length": "",
        "data.skip_bad_rows": "Give a row that can't be used no prediction, rather than stop.",
        **COMPUTE,
    },
    "merge": {
        "output_dir": "A new or empty folder. Default: model/ in the run folder.",
        "export.dtype": "",
        "export.formats": "",
        "export.gguf": "",
        **MODEL,
    },
    "diloco": TRAINING | {"output_dir": "Gets a run folder for each replica.", "backend": ""},
    "pipeline": TRAINING,
}


@dataclasses.dataclass
class Entry:
    kind: Any
    default: Any
    text: str


def show_help(schema: type, prog: str, task: str, plugins: Sequence[str]) -> NoReturn:
    """`task` and `plugins` are the sections of those that the user named."""
    entries = {key: _entry(schema, key, kind, spec) for key, kind, spec in settings_of(schema) if key != "variables"}
    own = _own_fields(schema)
    description = inspect.getdoc(schema) or ""
    command = prog.rpartition(" ")[2]
    if command in SHOWN:
        shown = SHOWN[command]
        sections = [*own, task, *plugins] if "task" in shown else [*own, *plugins]
        description = description.partition("\n\n")[0] + f"\n\n{THE_REST}"
    else:
        print(USUAL_FLAGS)
        shown = {key: "" for key in entries if "." not in key}
        sections = [task, *plugins, *(spec.name for spec, _ in fields_of(schema))]

    # tyro lays out a dataclass that has only the chosen settings: a box for the first ones, and one for each section.
    fields = []
    for key in [*own, *shown]:
        if entry := entries.pop(key, None):  # not a section, nor the flag of a plugin that was left out
            entry.text = shown.get(key) or entry.text
            fields.append(_field(key, entry))
    for section, inner in _by_section(entries, sections).items():
        box = _dataclass([_field(name, entry) for name, entry in inner.items()])
        about = tyro.conf.arg(name=section, help=inspect.getdoc(_class_at(schema, section)))
        fields.append((section.replace(".", "__"), Annotated[box, about], dataclasses.field()))
    tyro.cli(_dataclass(fields), args=["--help"], prog=prog, description=description)
    sys.exit(0)


def _own_fields(schema: type) -> list[str]:
    """Those that a command's class adds to Config. The schema is a subclass of that class."""
    shared = {spec.name for spec, _ in fields_of(Config)}
    return [spec.name for spec, _ in fields_of(schema.__mro__[1]) if spec.name not in shared]


def _by_section(entries: dict[str, Entry], sections: Sequence[str]) -> dict[str, dict[str, Entry]]:
    found: dict[str, dict[str, Entry]] = {}
    for wanted in sections:
        for key, entry in entries.items():
            if key.startswith(f"{wanted}."):
                section, _, name = key.rpartition(".")
                found.setdefault(section, {})[name] = entry
    return found


def _entry(schema: type, key: str, kind: Any, spec: dataclasses.Field[Any]) -> Entry:
    owner = _class_at(schema, key.rpartition(".")[0])
    texts = (_docstrings(parent).get(spec.name) for parent in owner.__mro__ if dataclasses.is_dataclass(parent))
    return Entry(kind, default_of(spec), next(filter(None, texts), ""))


def _class_at(schema: type, section: str) -> type:
    for name in filter(None, section.split(".")):
        schema = next(kind for spec, kind in fields_of(schema) if spec.name == name)
    return schema


@functools.cache
def _docstrings(section: type) -> dict[str, str]:
    fields = docstring_parser.parse_from_object(section).params
    return {field.arg_name: " ".join((field.description or "").split()) for field in fields}


def _dataclass(fields: list[tuple[str, Any, Any]]) -> type:
    return dataclasses.make_dataclass("Help", fields, kw_only=True)


def _field(name: str, entry: Entry) -> tuple[str, Any, Any]:
    kind = entry.kind
    hint = None  # tyro's own, such as (default: 16)
    if entry.default in (None, (), ""):  # the text says what happens then
        kind = Annotated[kind, tyro.conf.DisallowNone]
        hint = ""
    kind = Annotated[kind, tyro.conf.arg(name=name, help=entry.text, help_behavior_hint=hint)]
    if entry.default is dataclasses.MISSING:
        return name.replace(".", "__"), kind, dataclasses.field()
    return name.replace(".", "__"), kind, dataclasses.field(default_factory=lambda: entry.default)
