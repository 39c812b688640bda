"""Export formats that a plugin file adds. `--export.formats NAME` writes one into NAME/ in the run folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loratrain import InputError, suggestion
from loratrain.prepare.outputs import IN_A_RUN

if TYPE_CHECKING:
    from torch import Tensor

    from loratrain.prepare.examples import Encoder


@dataclass
class Result:
    """What a format is given to write."""

    config: dict[str, Any]  # the merged model's config.json
    tensors: Callable[[], Iterator[tuple[str, Tensor]]]  # merged, one at a time, by their Hugging Face names
    encoder: Encoder  # has the tokenizer, the chat templates as trained, and the stop tokens
    adapter: Path | None  # a folder with PEFT's two files; None if all weights were trained


Writer = Callable[[Path, Result], None]  # fills an empty folder
FORMATS: dict[str, Writer] = {}


def register_format(name: str) -> Callable[[Writer], Writer]:
    """A decorator for a function (folder, result)."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name) or IN_A_RUN.fullmatch(name):
        raise ValueError(f"{name!r} can't name a format's folder: take a lower-case word that no run folder uses yet")

    def register(write: Writer) -> Writer:
        FORMATS[name] = write
        vars(write)["is_registered"] = True  # lets a plugin file hold nothing else
        return write

    return register


def refuse_unknown(names: tuple[str, ...]) -> None:
    for name in names:
        if name not in FORMATS:
            hint = suggestion(name, FORMATS) or " Name the file that registers it in --plugins."
            if name == "gguf":
                hint += " For the built-in one, give --export.gguf q8_0."
            raise InputError(f"--export.formats {name}: no such format.{hint}")
