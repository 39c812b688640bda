"""--export.gguf: what is refused before training, and the folder gguf/ with its files."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loratrain import InputError, printable, suggestion
from loratrain.plugins._services import require
from loratrain.plugins.export import _exports, _llama_quantize
from loratrain.prepare.storage import key

if TYPE_CHECKING:
    from loratrain.model import Architecture
    from loratrain.prepare.examples import Encoder
    from loratrain.prepare.origin import Origin
    from loratrain.pretrained import Network

Log = Callable[[str], None]
FOLDER = "gguf"
ADAPTER = "adapter"
TYPES = ("f32", "f16", "bf16", "q8_0", *_llama_quantize.TYPES, ADAPTER)
MODELFILE = "Modelfile"
TEMPLATE = "chat_template.jinja"  # for the adapter, since a GGUF of the base has the base's own


def types_in(words: Iterable[str]) -> list[str]:
    """In the order given. llama.cpp spells them in capitals."""
    return list(dict.fromkeys(word.lower() for word in ",".join(words).split(",") if word))


def of_the_model(types: list[str]) -> list[str]:
    return [file_type for file_type in types if file_type != ADAPTER]


def file_name(file_type: str) -> str:
    return "adapter.gguf" if file_type == ADAPTER else f"model-{file_type}.gguf"


def check_tools(types: list[str], formats: tuple[str, ...]) -> None:
    for file_type in types:
        if file_type not in TYPES:
            hint = suggestion(file_type, TYPES)
            raise InputError(f"--export.gguf {file_type}: no such type.{hint} There are: {' '.join(TYPES)}.")
    if FOLDER in formats:
        raise InputError(f"--export.gguf and --export.formats {FOLDER} would both write {FOLDER}/. Leave one out.")
    require("gguf", "gguf", "--export.gguf")
    for file_type in _llama_quantize.among(types):
        _llama_quantize.find_program(file_type)


def shortfall(types: list[str], folder: Path, cache: Path) -> str | None:
    """Why `folder` does not have these types, whole."""
    if damage := _exports.damage(folder, cache):
        return damage
    listed = _exports.record_in(folder).get("files", {})
    needed = [*map(file_name, types), *([MODELFILE] if of_the_model(types) else [])]
    missing = [name for name in needed if name not in listed]
    return f"{folder / missing[0]} is missing" if missing else None


def commands(types: list[str], folder: Path) -> str:
    """How to run what was written."""

    def path(name: str) -> str:
        return shlex.quote(str(folder / name))

    lines = [f"GGUF: {', '.join(str(folder / file_name(file_type)) for file_type in types)}"]
    models = of_the_model(types)
    if models:
        name = re.sub(r"[^a-z0-9]+", "-", folder.absolute().parent.name.lower())[:80].strip("-") or "tuned"
        lines.append(f"  llama-cli -m {path(file_name(models[0]))}")
        lines.append(f"  ollama create {name} -f {path(MODELFILE)} && ollama run {name}")
    if ADAPTER in types:
        adapter = f"--lora {path(file_name(ADAPTER))} --chat-template-file {path(TEMPLATE)}"
        lines.append(f"  llama-cli -m BASE.gguf {adapter}  # over a GGUF of the base, not of the merged model")
    if not models:
        lines.append("For Ollama, add a type of the merged model, which comes with a Modelfile: --export.gguf q8_0")
    return printable("\n".join(lines))


class Gguf:
    """The files of one model. Making this refuses a model that llama.cpp would not compute as it is trained."""

    def __init__(self, types: list[str], origin: Origin, shape: Architecture, encoder: Encoder, classifies: bool):
        from loratrain.pretrained.gguf.architectures import converter_for
        from loratrain.pretrained.gguf.keys import Unsupported
        from loratrain.pretrained.gguf.vocabulary import Vocabulary
        from loratrain.pretrained.gguf.vocabulary_template import refuse_secret_options

        self.types = types
        self.model_types = of_the_model(types)
        self.origin = origin
        self.encoder = encoder
        self.title = "scratch" if origin.is_blank else Path(origin.base.location()).name
        if classifies:
            raise InputError(
                "--export.gguf is for models that write text, and this one gives a label or a score. Leave the flag "
                "out, and use `loratrain predict` or the merged model (--export.what model)."
            )
        try:
            self.converter = converter_for(origin.settings, shape)
        except Unsupported as reason:
            raise InputError(
                f"--export.gguf can't write {origin.base.name} for llama.cpp: {reason}. Leave the flag out, and serve "
                "the merged model (--export.what model)."
            ) from None
        for file_type in _llama_quantize.among(types):
            _llama_quantize.check_width(shape.width, file_type)
        refuse_secret_options(encoder)
        self.vocabulary = Vocabulary(encoder) if self.model_types else None

    def check_adapter(self, network: Network) -> None:
        from loratrain.pretrained.gguf.adapter import check_adapter
        from loratrain.pretrained.gguf.keys import Unsupported

        try:
            check_adapter(network, self.converter)
        except Unsupported as reason:
            raise InputError(
                f"--export.gguf adapter: {reason}. Ask for the merged model in its place, as with --export.gguf q8_0."
            ) from None

    def tell_of_limits(self, log: Log) -> None:
        from loratrain.plugins.export._modelfile.engine import engine_notices

        notices = self.converter.notices()
        if vocabulary := self.vocabulary:
            notices += vocabulary.notices()
            notices += engine_notices(self.converter.architecture, self.converter.metadata(), vocabulary.kind.pre)
        if self.model_types and self.converter.shape.has_tower:
            notices.append("The GGUF holds only the text model, and takes no images or sound.")
        quant = self.origin.config.quant.type
        if ADAPTER in self.types and quant != "none":
            notices.append(
                f"The adapter is trained over a base in {quant}, and a GGUF of the base is rounded otherwise. "
                "Only a merged GGUF starts from the weights that training saw."
            )
        if ADAPTER in self.types and self.origin.rope_factor != 1:
            notices.append(
                "The adapter's GGUF can't hold --model.rope-factor. Its base's must have it, as from: loratrain merge "
                f"--model.name BASE --model.rope-factor {self.origin.rope_factor:g} --export.gguf q8_0 --output-dir DIR"
            )
        for text in notices:
            log(printable(f"notice: {text}"))

    def write(self, parent: Path, network: Network, record: dict[str, Any], run_folder: Path, log: Log) -> None:
        """All of gguf/ or none of it. Types that are there from the same weights, with the same prompts, stay."""
        from loratrain.plugins.export._system_prompt import system_to_serve
        from loratrain.pretrained.gguf.vocabulary_template import chat_templates

        target = parent / FOLDER
        system = system_to_serve(self.encoder, record, run_folder, log)
        prompts = key(chat_templates(self.encoder, system))
        with _exports.replacing(target, log) as folder:
            self._write_models(folder, network, system, log)
            if self.model_types:
                self._write_modelfile(folder, system, log)
            if ADAPTER in self.types:
                self._write_adapter(folder, network, system)
            earlier = _exports.record_in(target)
            if _exports.is_of_same_step(earlier, record):
                if earlier.get("prompts", prompts) == prompts:  # a plugin's own gguf/ has none
                    _exports.carry_over(target, folder)
                else:
                    log(f"notice: the files in {target} had another system prompt or template, so none of them stays.")
            _exports.write_format_record(folder, FOLDER, record, is_built_in=True, prompts=prompts)

    def _write_models(self, folder: Path, network: Network, system: str | None, log: Log) -> None:
        from loratrain.pretrained.gguf.model import write_model

        by_program = _llama_quantize.among(self.types)
        source = folder / file_name("f16")

        def write(file_type: str) -> None:
            path = folder / file_name(file_type)
            write_model(path, network, self.converter, self.encoder, file_type, self.title, system)

        if by_program:  # first, so that a source that nobody asked for is gone before the other files take room
            log(f"Writing {', '.join(map(file_name, by_program))}, from {source.name}.")
            write("f16")
            for file_type in by_program:
                _llama_quantize.quantize(source, folder / file_name(file_type), file_type)
            if "f16" not in self.types:
                source.unlink()
        for file_type in self.model_types:
            if not (folder / file_name(file_type)).exists():
                log(f"Writing {file_name(file_type)}.")
                write(file_type)

    def _write_modelfile(self, folder: Path, system: str | None, log: Log) -> None:
        from loratrain.plugins.export._modelfile import modelfile

        model_file = file_name(self.model_types[0])
        text = modelfile(model_file, self.encoder, system, self.origin.settings, log)
        (folder / MODELFILE).write_text(text, encoding="utf-8")

    def _write_adapter(self, folder: Path, network: Network, system: str | None) -> None:
        from loratrain.pretrained.gguf.adapter import write_adapter
        from loratrain.pretrained.gguf.vocabulary_template import chat_templates

        write_adapter(folder / file_name(ADAPTER), network, self.converter, self.title)
        (folder / TEMPLATE).write_text(chat_templates(self.encoder, system)["default"], encoding="utf-8")
