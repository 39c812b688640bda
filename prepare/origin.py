"""Where the base, the adapter and the tokenizer come from. An adapter knows the base that it was made for."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loratrain import InputError, user_path
from loratrain.config import Config
from loratrain.prepare import chat_options
from loratrain.prepare.adapter_tables import adapter_vocabulary, trained_tokens
from loratrain.prepare.arguments import PAIRS, convert, merged_pairs
from loratrain.prepare.chat import ChatTemplate, choose_template
from loratrain.prepare.encoding import read_json
from loratrain.prepare.hub import Repository
from loratrain.prepare.model_config import check_format, quantisation, stored_format, text_settings
from loratrain.prepare.rope_factor import BASE_CONFIG, LENGTH, describe_extension, with_rope_factor
from loratrain.prepare.scratch import blank_model
from loratrain.prepare.tokenizer import Tokenizer

RECORD = "loratrain.json"  # beside an exported adapter: how it was trained
CHAT_TOKEN = re.compile(r"<\|[^|<>\s]+\|>|<\w+_of_turn>")


@dataclass
class LabelUnits:
    """A head's output is mean + deviation * (weight . hidden), so that the weight learns standardised labels.

    Files hold the weight times the deviation, since other libraries know nothing of this. Their heads have no bias, so
    there is a mean only on request, and it goes beside the weights.
    """

    mean: float = 0.0
    deviation: float = 1.0

    @property
    def are_raw(self) -> bool:
        return self == LabelUnits()

    def standardised(self, values: Any) -> Any:
        return (values - self.mean) / self.deviation


@dataclass
class Head:
    """A task's linear layer on the last hidden state. transformers calls it `score`."""

    labels: list[str]  # a name for each output; a single one is a number, not a class
    classifies: bool = True  # it replaces the language model's head, and is exported. A value head does neither
    reads: str | None = None  # as trained: "text", "chats" in the template, or "transcripts" that are joined without
    units: LabelUnits = field(default_factory=LabelUnits, kw_only=True)

    def settings(self) -> dict[str, Any]:
        """As in a sequence classifier's config.json."""
        units = {} if self.units.are_raw else {"label_mean": self.units.mean, "label_deviation": self.units.deviation}
        return {
            "id2label": {str(number): label for number, label in enumerate(self.labels)},
            "label2id": {label: number for number, label in enumerate(self.labels)},
            "problem_type": "single_label_classification" if len(self.labels) > 1 else "regression",
            "head_reads": self.reads,
            **units,
        }

    @classmethod
    def read(cls, settings: dict[str, Any]) -> "Head":
        names = settings.get("id2label") or {str(n): f"LABEL_{n}" for n in range(settings.get("num_labels", 2))}
        labels = [str(names[key]) for key in sorted(names, key=int)]
        units = LabelUnits(settings.get("label_mean", 0.0), settings.get("label_deviation", 1.0))
        return cls(labels, classifies=True, reads=settings.get("head_reads"), units=units)


class Origin:
    """Fills in the settings that the user left to the adapter or to the model."""

    def __init__(self, config: Config) -> None:
        self.config = config
        model = config.model
        _sort_out_folders(config)

        self.adapter = Repository(model.adapter, "--model.adapter") if model.adapter else None
        self.peft = read_json(self.adapter.require("adapter_config.json")) if self.adapter else {}
        self.record = self.adapter.json(RECORD) if self.adapter else {}
        self._take_adapters_base()

        self.is_blank = model.name is None
        if self.is_blank and self.adapter:
            raise InputError("--model.adapter needs a base, and --model.name is None. Leave one of them out.")
        name = model.name or str(blank_model(config.scratch, config.data))
        self.base = Repository(name, "--model.name", model.revision)
        self.stored_settings = read_json(self.base.require("config.json"))
        if model.rope_factor is None:
            model.rope_factor = self._adapters_rope_factor
        self.rope_factor = model.rope_factor or 1.0
        self.settings = with_rope_factor(self.stored_settings, self.rope_factor, model.name or "a model from scratch")
        self.text_settings = text_settings(self.settings)
        self._take_stored_quantisation()
        if not {"data.chat_template", "data.tokenizer"} & config.given:
            self._take_chat_options()

    def _take_adapters_base(self) -> None:
        """With the quantisation that the adapter was trained over."""
        config = self.config
        if "model.name" not in config.given and self.peft.get("base_model_name_or_path"):
            config.model.name = self.peft["base_model_name_or_path"]
            config.model.revision = config.model.revision or self.peft.get("revision")
        for key, value in self.record.get("quant", {}).items():
            if f"quant.{key}" not in config.given:
                setattr(config.quant, key, value)

    def _take_stored_quantisation(self) -> None:
        check_format(self.settings, str(self.config.model.name))
        if stored_format(self.settings) != "bitsandbytes":
            return
        stored = quantisation(self.settings)
        self.config.quant.type = stored.get("bnb_4bit_quant_type", "fp4")
        self.config.quant.double = bool(stored.get("bnb_4bit_use_double_quant"))

    def _take_chat_options(self) -> None:
        """An export brings the template that it was trained with, and so also that template's options."""
        config = self.config
        are_cleared = PAIRS in config.given and not config.data.chat_options
        is_hub_model = not self.adapter and not self.base.folder.is_dir()
        if are_cleared or is_hub_model:
            return
        saved = self.training_record().get("settings", {}).get("data", {}).get("chat_options")
        if saved:
            typed = merged_pairs(saved, config.as_typed.get(PAIRS, config.data.chat_options))  # it may read ${VAR}
            config.data.chat_options = convert(PAIRS, typed, tuple[str, ...])
            config.as_typed[PAIRS] = typed

    def training_record(self) -> dict[str, Any]:
        """Has the settings and the fingerprints of the run that made this export or checkpoint, if one did."""
        source = self.adapter or self.base
        return self.record or source.json(RECORD) or source.json("checkpoint.json")

    @property
    def about(self) -> dict[str, Any]:
        """What its run noted of the adapter or the model, be that an export or a checkpoint."""
        source = self.adapter or self.base
        return source.json(RECORD) or dict(source.json("checkpoint.json").get("result", {}))

    @functools.cached_property
    def _adapters_rope_factor(self) -> float | None:
        """None also for a base whose config.json has been replaced by the adapter's, as servers need it."""
        factor = self.about.get("rope_factor") if self.adapter else None
        is_in_the_base = factor and self.adapter and self.adapter.json(BASE_CONFIG) == self.stored_settings
        return None if is_in_the_base else factor

    def rope_lines(self) -> list[str]:
        """For the user: what --model.rope-factor does to this model."""
        lines = [describe_extension(self.stored_settings, self.rope_factor)] if self.rope_factor != 1 else []
        if self._adapters_rope_factor not in (None, self.rope_factor):
            lines.append(
                f"notice: the adapter was trained under --model.rope-factor {self._adapters_rope_factor:g}, "
                f"and now runs under {self.rope_factor:g}. Leave the flag out to keep its own."
            )
        return lines

    @property
    def rope_factor_since_training(self) -> float:
        """Over the base that training began from. A merged model has that run's factor in its config.json."""
        return self.rope_factor * (1.0 if self.adapter else float(self.about.get("rope_factor", 1)))

    @functools.cached_property
    def head(self) -> Head | None:
        """That of a classifier or a reward model."""
        if self.adapter and self.peft.get("task_type") == "SEQ_CLS":
            return Head.read(self.about.get("head") or self.settings)
        classes = self.settings.get("architectures")
        if not classes:  # our own export names none where transformers has none
            return Head.read(self.settings) if "head_reads" in self.settings else None
        has_one = any(name.endswith("ForSequenceClassification") for name in classes)
        return Head.read(self.settings) if has_one else None

    @functools.cached_property
    def adapter_changes_tables(self) -> bool:
        return bool(self.adapter and (trained_tokens(self.peft) or adapter_vocabulary(self.adapter)))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        data = self.config.data
        lora = self.config.lora
        other = Repository(data.tokenizer, "--data.tokenizer") if data.tokenizer else None
        as_trained = self.adapter if self.adapter and self.adapter.find("tokenizer.json") else None
        tokenizer = Tokenizer(self.base, other or as_trained)
        if self.rope_factor != 1 or self._adapters_rope_factor:  # that adapter's tokenizer names its own length
            tokenizer.set_length(self.text_settings[LENGTH])

        tokens = list(lora.tokens)
        source = choose_template(data.chat_template, tokenizer.chat_templates).get("default")
        if source and lora.chat_tokens:
            tokens += _chat_tokens(source, tokenizer, chat_options.from_flag(data.chat_options))
        if lora.chat_tokens and not tokens:
            raise InputError(
                "--lora.chat-tokens finds no special token in the chat template. Add --data.chat-template chatml."
            )
        if self.adapter and (vocabulary := adapter_vocabulary(self.adapter)):
            tokenizer.model_config["vocab_size"] = vocabulary
        highest_trained = max(trained_tokens(self.peft), default=-1)
        tokenizer.add(tokens, vocabulary=max(self.record.get("vocabulary", 0), highest_trained + 1))
        return tokenizer


def _chat_tokens(source: str, tokenizer: Tokenizer, options: dict[str, Any]) -> list[str]:
    """The special tokens that a template prints, whether the tokenizer has them yet or not."""
    template = ChatTemplate(source, tokenizer.special, tokenizer.added, options=options)
    text = template.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}])
    return [token for token in (*CHAT_TOKEN.findall(text), *tokenizer.added) if token.strip() and token in text]


def _sort_out_folders(config: Config) -> None:
    """--model.name and --model.adapter may each name a run, a model or an adapter."""
    model = config.model
    model.name = _result_of(model.name, "model")
    model.adapter = _result_of(model.adapter, "adapter")
    if model.adapter and _is_model(model.adapter) and not _is_adapter(model.adapter):
        model.name = model.adapter
        model.adapter = None
        model.revision = None
        config.data.tokenizer = None
    elif model.name and _is_adapter(model.name) and not _is_model(model.name):
        model.adapter = model.name
        config.given = config.given - {"model.name"}  # so that the adapter's own base takes its place


def _is_model(folder: str) -> bool:
    return _holds(folder, "config.json")


def _is_adapter(folder: str) -> bool:
    return _holds(folder, "adapter_config.json")


def _holds(folder: str, file: str) -> bool:
    return len(folder) < 4000 and user_path(folder, file).is_file()  # pathlib raises for a longer path


def _result_of(name: str | None, preferred: str) -> str | None:
    """A run folder stands for its adapter or its model."""
    if not name or not _holds(name, "config.yaml") or _is_model(name) or _is_adapter(name):
        return name
    for part in (preferred, "adapter", "model"):
        if user_path(name, part).is_dir():
            return str(Path(name, part))
    raise InputError(f"The run in {name} has exported nothing yet. Finish it, or name one of its checkpoints.")
