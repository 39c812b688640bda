"""A model's tokenizer.json, with its special tokens and its own chat template."""

import functools
import hashlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import tokenizers

from loratrain import InputError, printable
from loratrain.prepare.encoding import read_json, read_text
from loratrain.prepare.hub import Repository
from loratrain.prepare.model_config import text_settings
from loratrain.prepare.storage import write_json


class Tokenizer:
    def __init__(self, model: Repository, other: Repository | None = None) -> None:
        """The tokenizer's files come from `other` where that is given."""
        repository = other or model
        self.repository = repository
        self.base = model
        self.model_config = text_settings(read_json(model.require("config.json")))
        self.file = repository.require("tokenizer.json")
        self.settings = repository.json("tokenizer_config.json")
        try:
            self.backend = self._load()
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{self.file} is not a tokenizer: {error}. Download or save it again.") from None
        self.backend.no_padding()
        self.backend.no_truncation()

        # What the tokenizer puts before plain text: usually BOS, or nothing. The post-processor
        # then goes, since it may also trim the offsets by which tokens are masked.
        probe = self.backend.encode("a")
        self.opening: list[int] = probe.ids[: probe.sequence_ids.index(0)]
        self.backend.post_processor = None
        # Some put a space before any text, even one that has its own.
        self.adds_space = self.encode("a").ids + self.encode(" a").ids != self.encode("a a").ids

        its_config = text_settings(other.json("config.json")) if other else self.model_config
        self.special = self._special_tokens(repository, its_config)
        self.eos: int | None = self.backend.token_to_id(self.special.get("eos_token", ""))
        self.added = self._added_tokens()

        self.generation_stops = _listed(repository.json("generation_config.json").get("eos_token_id"))
        self.new_tokens: list[str] = []
        self.trained_ids: list[int] = []
        self.chat_templates = _chat_templates(repository, self.settings)

    def _load(self) -> tokenizers.Tokenizer:
        """With the tokens that only tokenizer_config.json lists, as transformers adds them."""
        backend = tokenizers.Tokenizer.from_file(str(self.file))
        listed = self.settings.get("added_tokens_decoder", {})
        for id in sorted(listed, key=int):
            if backend.token_to_id(listed[id]["content"]) is None:
                backend.add_tokens([tokenizers.AddedToken(**listed[id])])
        return backend

    def _special_tokens(self, repository: Repository, model_config: dict[str, Any]) -> dict[str, str]:
        """By the names that chat templates use, such as eos_token."""
        named = self.settings if "eos_token" in self.settings else repository.json("special_tokens_map.json")
        special = {key: _content(value) for key, value in named.items() if key.endswith("_token") and _content(value)}
        for key in ("bos_token", "eos_token"):
            ids = _listed(model_config.get(f"{key}_id"))
            if key not in named and ids and (token := self.backend.id_to_token(ids[0])):
                special[key] = token
        return special

    def _added_tokens(self) -> dict[str, int]:
        return {token.content: id for id, token in self.backend.get_added_tokens_decoder().items()}

    def add(self, tokens: list[str], vocabulary: int = 0) -> None:
        """Marks tokens to be trained. Those that are new get ids, and the model's vocabulary grows to hold them."""
        if "" in tokens:
            raise InputError("--lora.tokens has an empty token. Leave it out.")
        self.new_tokens = [token for token in dict.fromkeys(tokens) if token not in self.added]
        self.backend.add_special_tokens(self.new_tokens)
        self.added = self._added_tokens()
        ids = {self.added[token] for token in tokens}
        highest = max(ids, default=0)
        old_size = self.model_config.get("vocab_size") or 0
        if old_size:
            self.model_config["vocab_size"] = max(old_size, vocabulary, highest + 1)
        self.trained_ids = sorted(ids.union(range(old_size, highest)))  # every new row of the table is trained

    def set_length(self, length: int) -> None:
        """For a model that has another number of positions than its files say."""
        self.model_config["max_position_embeddings"] = length
        self.settings = self.settings | {"model_max_length": length}

    @property
    def control(self) -> set[str]:
        """The tokens that are flagged or named as special."""
        flagged = {token.content for token in self.backend.get_added_tokens_decoder().values() if token.special}
        return flagged | (set(self.special.values()) & self.added.keys())

    @property
    def stops(self) -> set[str]:
        """The added tokens at which the model's own files say that it stops."""
        ids = {self.eos, *self.generation_stops}
        return {token for token, id in self.added.items() if id in ids}

    @functools.cached_property
    def sentencepiece_file(self) -> Path | None:
        """tokenizer.model. We never read it, but llama.cpp's and Ollama's converters need it for Gemma and Phi-3."""
        is_byte_level = isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)
        if is_byte_level and not self.repository.folder.is_dir():  # not worth asking the Hub
            return None
        try:
            return self.repository.find("tokenizer.model") or self._sentencepiece_file_of_base()
        except InputError as error:  # a model that is in the cache must train without the Hub
            print(printable(f"notice: the export goes without tokenizer.model. {error}"), file=sys.stderr)
            return None

    def _sentencepiece_file_of_base(self) -> Path | None:
        """Many adapters come with their base's tokenizer.json alone."""
        if self.repository is self.base or not (file := self.base.find("tokenizer.model")):
            return None
        of_base = self.base.json("tokenizer.json").get("model", {})
        return file if of_base.get("vocab") == read_json(self.file)["model"].get("vocab") else None

    def save(self, folder: Path, chat_templates: dict[str, str]) -> None:
        """As transformers reads it, and the converters of llama.cpp and Ollama."""
        unchanged = self._load()  # self.backend has lost its post-processor
        unchanged.add_special_tokens(self.new_tokens)
        unchanged.save(str(folder / "tokenizer.json"))
        settings = {
            key: value for key, value in self.settings.items() if key not in ("chat_template", "added_tokens_decoder")
        }
        if self.sentencepiece_file:  # which knows nothing of added tokens, so its readers look for them beside it
            shutil.copyfile(self.sentencepiece_file, folder / "tokenizer.model")
            settings["added_tokens_decoder"] = _described_tokens(unchanged)
            pieces = unchanged.get_vocab_size(with_added_tokens=False)
            write_json(folder / "added_tokens.json", {token: id for token, id in self.added.items() if id >= pieces})
        if list(chat_templates) == ["default"]:
            settings["chat_template"] = chat_templates["default"]
        elif chat_templates:
            settings["chat_template"] = [{"name": name, "template": text} for name, text in chat_templates.items()]
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | self.special, indent=2) + "\n")
        for name, source in chat_templates.items():
            path = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
            path.parent.mkdir(exist_ok=True)
            path.write_text(source, encoding="utf-8")

    def fingerprint(self) -> str:
        described = repr((sorted(self.special.items()), self.new_tokens, sorted(self.added.items())))
        described += repr((sorted(self.control), sorted(self.stops)))
        return hashlib.sha256(self.file.read_bytes() + described.encode()).hexdigest()

    def encode(self, text: str) -> Any:
        try:
            return self.backend.encode(text, add_special_tokens=False)
        except TypeError:
            raise InputError("the text holds half of a surrogate pair. Remove or complete it.") from None

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))


def _described_tokens(backend: tokenizers.Tokenizer) -> dict[str, dict[str, Any]]:
    """The added ones, as tokenizer_config.json lists them."""
    fields = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    tokens = sorted(backend.get_added_tokens_decoder().items())
    return {str(id): {field: getattr(token, field) for field in fields} for id, token in tokens}


def _chat_templates(repository: Repository, settings: dict[str, Any]) -> dict[str, str]:
    """The default one, and the one for tools where there is such, from any of the places where they are kept."""
    if default := repository.find("chat_template.jinja"):
        templates = {"default": read_text(default)}
        if for_tools := repository.find("additional_chat_templates/tool_use.jinja"):
            templates["tool_use"] = read_text(for_tools)
        return templates

    found = (
        settings.get("chat_template")
        or repository.json("chat_template.json").get("chat_template")
        or repository.json("processor_config.json").get("chat_template")
        or {}
    )
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    elif not isinstance(found, dict):
        found = {"default": found}
    return {name: found[name] for name in ("default", "tool_use") if name in found}


def _content(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _listed(ids: int | list[int] | None) -> list[int]:
    if isinstance(ids, int):
        return [ids]
    return ids or []
