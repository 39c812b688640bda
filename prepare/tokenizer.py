"""A model's tokenizer.json, with its special tokens and its own chat template."""

import hashlib
import json
from pathlib import Path
from typing import Any

import tokenizers

from loratrain import InputError
from loratrain.prepare.encoding import read_json, read_text
from loratrain.prepare.hub import Repository


class Tokenizer:
    def __init__(self, model: Repository, other: Repository | None = None) -> None:
        self.model_config, repository = read_json(model.require("config.json")), other or model
        self.file = repository.require("tokenizer.json")
        self.settings = repository.json("tokenizer_config.json")
        try:
            self.backend = self._whole()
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

        named = self.settings if "eos_token" in self.settings else repository.json("special_tokens_map.json")
        self.special = {
            key: _content(value) for key, value in named.items() if key.endswith("_token") and _content(value)
        }
        for key in ("bos_token", "eos_token"):
            ids = _listed((repository.json("config.json") if other else self.model_config).get(f"{key}_id"))
            if key not in named and ids and (token := self.backend.id_to_token(ids[0])):
                self.special[key] = token
        self.eos: int | None = self.backend.token_to_id(self.special.get("eos_token", ""))
        self.added = {token.content: id for id, token in self.backend.get_added_tokens_decoder().items()}

        self.generation_stops = _listed(repository.json("generation_config.json").get("eos_token_id"))
        self.new_tokens: list[str] = []
        self.trained_ids: list[int] = []
        self.chat_templates = _chat_templates(repository, self.settings)

    def _whole(self) -> tokenizers.Tokenizer:
        """With the tokens that only tokenizer_config.json lists, as transformers adds them."""
        whole = tokenizers.Tokenizer.from_file(str(self.file))
        for _, token in sorted((int(id), token) for id, token in self.settings.get("added_tokens_decoder", {}).items()):
            if whole.token_to_id(token["content"]) is None:
                whole.add_tokens([tokenizers.AddedToken(**token)])
        return whole

    def add(self, tokens: list[str], vocabulary: int = 0) -> None:
        """Marks tokens to be trained. Those that are new get ids, and the model's vocabulary grows to hold them."""
        if "" in tokens:
            raise InputError("--lora.tokens has an empty token. Leave it out.")
        self.new_tokens = [token for token in dict.fromkeys(tokens) if token not in self.added]
        self.backend.add_special_tokens(self.new_tokens)
        self.added = {token.content: id for id, token in self.backend.get_added_tokens_decoder().items()}
        ids, known = {self.added[token] for token in tokens}, self.model_config.get("vocab_size")
        if known:
            self.model_config["vocab_size"] = max(known, vocabulary, max(ids, default=0) + 1)
        self.trained_ids = sorted(ids.union(range(known or 0, max(ids, default=0))))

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

    def save(self, folder: Path, chat_templates: dict[str, str]) -> None:
        """As transformers reads it."""
        whole = self._whole()
        whole.add_special_tokens(self.new_tokens)
        whole.save(str(folder / "tokenizer.json"))
        settings = {
            key: value for key, value in self.settings.items() if key not in ("chat_template", "added_tokens_decoder")
        }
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


def _chat_templates(repository: Repository, settings: dict[str, Any]) -> dict[str, str]:
    """The default one, and the one for tools where there is such, from any of the places where they are kept."""
    if default := repository.find("chat_template.jinja"):
        for_tools = repository.find("additional_chat_templates/tool_use.jinja")
        return {name: read_text(file) for name, file in (("default", default), ("tool_use", for_tools)) if file}
    found = settings.get("chat_template") or repository.json("chat_template.json").get("chat_template") or {}
    named = {entry["name"]: entry["template"] for entry in found} if isinstance(found, list) else found
    named = named if isinstance(named, dict) else {"default": named}
    return {name: named[name] for name in ("default", "tool_use") if name in named}


def _content(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
