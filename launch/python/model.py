"""What `load` returns: `loratrain generate` and `loratrain predict`, for values in memory."""

import contextlib
import copy
import dataclasses
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from loratrain import InputError, printable
from loratrain.arguments import check_limits, parse
from loratrain.command_line import Beside
from loratrain.config import Data
from loratrain.config_keys import fields_of
from loratrain.launch import trained
from loratrain.launch.generate import GenerateConfig, Speaker
from loratrain.launch.predict import Predictor
from loratrain.launch.python import torch_state
from loratrain.plugins import Run, _loading
from loratrain.plugins.tasks._labelled import CHATS, check_kind
from loratrain.prepare import in_memory
from loratrain.prepare.arguments import TYPE_NAMES, Verbatim
from loratrain.prepare.layouts import Columns, Conversation, asked
from loratrain.prepare.values import to_row

PROG = "loratrain.load"
NOT_FOR_LOAD = ("prompt", "prompts", "seed", "data.path", "data.val_path", "data.test_path")


class Model:
    """It needs no process group, so any number of models and one fit can be in a process at a time."""

    def __init__(self, run: Run, config: GenerateConfig) -> None:
        self.run = run
        self.config = config
        self._speaker = None if run.origin.head else Speaker(config, run)
        self._predictor = Predictor(run) if run.origin.head else None
        if self._speaker:
            self._speaker.warn_of_idle_options()
        _loading.load(run)

    @classmethod
    def loaded(cls, folder: str | None, argv: list[str], beside: Beside) -> "Model":
        if folder is None:
            config = parse(argv, PROG, GenerateConfig, beside=beside)
        else:
            keys = {"model.adapter": Verbatim(folder), **_with_its_plugins(folder, beside)}
            config = trained.parse_for_folder(folder, argv, PROG, GenerateConfig, keys)
        if given := [key for key in NOT_FOR_LOAD if key in beside.keys]:
            raise InputError(f"{given[0]} has no effect in load. Give it to the model's generate or predict.")
        config.data.path = ()  # the rows that it was trained on need not be there any more
        return cls(trained.start_alone(config), config)

    def __repr__(self) -> str:
        return f"<loratrain model: {self.config.model.name}, with {self.config.model.adapter or 'no adapter'}>"

    @property
    def labels(self) -> list[str]:
        """A classifier's classes. Empty for any other model."""
        return list(self._predictor.labels) if self._predictor and len(self._predictor.labels) > 1 else []

    # --- Text

    def generate(
        self,
        prompts: Any,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        system: str | None = None,
        seed: int | None = None,
    ) -> Any:
        """The answer to a string, a chat (a list of messages) or a row (a dict); for a list or a table, a list of them.

        The defaults are 256 tokens, chosen greedily, and the system prompt of the run, unless `load` was given others.
        With a `seed`, the same call draws the same answers.
        """
        speaker = self._speaker
        if speaker is None:
            raise InputError("This is a classifier, which writes no text. Use its predict.")
        if not isinstance(system, str | None):
            raise InputError(f"system must be text, not a {type(system).__name__}.")
        config = self._with(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
        data = dataclasses.replace(config.data, system=config.data.system if system is None else system)
        items, is_one = _as_items(prompts, "generate")
        chats = []
        for number, item in enumerate(items, start=1):
            with _naming("The prompt" if is_one else f"Prompt {number}"):
                chats.append(_conversation(item, data))

        with self._computing(), torch.random.fork_rng(devices=[]):  # tokens are drawn on the CPU
            if seed is not None:
                torch.default_generator.manual_seed(config.seed)
            else:
                torch.default_generator.seed()
            answers = list(speaker.answers(chats, config))
        speaker.report()
        return answers[0] if is_one else answers

    def _with(self, **options: Any) -> GenerateConfig:
        """The settings, with those options that are given, checked as their flags are."""
        config = copy.copy(self.config)
        for spec, kind in fields_of(GenerateConfig):
            value = options.get(spec.name)
            if value is None:
                continue
            if not isinstance(value, numbers.Integral if kind is int else numbers.Real):
                raise InputError(f"{spec.name} must be {TYPE_NAMES[kind]}, not {value!r}.")
            check_limits(spec.name, kind(value), spec, value)
            setattr(config, spec.name, kind(value))
        return config

    # --- Classes and numbers

    def predict(self, inputs: Any) -> Any:
        """For a text, a chat or a row, its `prediction`, and a class's `confidence`; for a list or a table, a list.

        An input with no text has None for both.
        """
        predictor = self._predictor
        if predictor is None:
            raise InputError("This model has no head to predict with. For text, use its generate.")
        items, is_one = _as_items(inputs, "predict")
        predictor.encoder.notes.clear()
        examples = []
        for number, item in enumerate(items, start=1):
            row = {self.config.data.columns.input or "text": item} if isinstance(item, str | None) else item
            examples.append(predictor.read_row(row, "The input" if is_one else f"Input {number}")[1])
        if any(examples):
            check_kind(predictor.head, predictor.encoder.notes)
        for note, count in predictor.encoder.notes.items():
            if not note.startswith("read from") and note != CHATS:
                print(printable(f"notice: {count:,} {note}."), file=sys.stderr)
        with self._computing():
            predictions = predictor.predict(examples, predictor.names)
        return predictions[0] if is_one else predictions

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        with torch_state.as_usual(), contextlib.ExitStack() as stack:
            if self.config.speed.threads:
                torch.set_num_threads(self.config.speed.threads)
            if self.run.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.run.device))
            yield


def _with_its_plugins(folder: str, beside: Beside) -> Mapping[str, Any]:
    """The call's plugins add to a run's, since its config.yaml has their settings too."""
    if "plugins" not in beside.keys or not trained.is_run(Path(folder)):
        return beside.keys
    own = trained.setting_of(Path(folder), GenerateConfig, "plugins")
    return {**beside.keys, "plugins": [*own, *(beside.keys["plugins"] or ())]}


def _as_items(inputs: Any, what: str) -> tuple[list[Any], bool]:
    """Texts, and rows with plain values. Also whether it was one input, and no list of them."""
    if in_memory.is_table(inputs):
        return list(in_memory.rows_in(inputs, what)), False
    if in_memory.is_a(inputs, "pandas", "Series") and any(isinstance(name, str) for name in inputs.index):
        raise InputError(f"{what}: a Series with names may be a row or a column. Give its .to_dict() or its .tolist().")
    is_one = isinstance(inputs, str | Mapping) or _is_a_chat(inputs)
    if not is_one and (isinstance(inputs, bytes | set) or not isinstance(inputs, Iterable)):
        raise InputError(f"{what} takes a string, a chat, a row, or a list of these, not a {type(inputs).__name__}.")
    items = []
    for number, item in enumerate([inputs] if is_one else inputs, start=1):
        with _naming(f"{what}, input {number}"):
            plain = in_memory.plain(item)
            if not isinstance(plain, str | dict | list | None):
                raise InputError(f"it is a {type(item).__name__}. Give a string, a chat or a row.")
        items.append(plain)
    return items, is_one


def _is_a_chat(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and in_memory.is_a_message(value[0])


def _conversation(item: Any, data: Data) -> Conversation:
    if item is None:
        raise InputError("it is missing. Leave it out.")
    if isinstance(item, str):
        item = [{"role": "user", "content": item}]
    if isinstance(item, list):  # a chat is no row: the run's columns and template are not about it
        data = Data(system=data.system)
    return asked(Columns(to_row(item), data))


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
