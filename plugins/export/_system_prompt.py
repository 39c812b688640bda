"""The system prompt that a model is trained with, so that the servers give it to every chat that has none."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from loratrain import printable
from loratrain.plugins.export._modelfile.template import SYSTEM, find_frame
from loratrain.prepare.dataset import Rows
from loratrain.prepare.encoding import read_json
from loratrain.prepare.examples import Encoder
from loratrain.prepare.outputs import SYSTEM_PROMPT
from loratrain.prepare.storage import write_json
from loratrain.prepare.turn_ends import OTHER, any_of
from loratrain.pretrained.gguf.vocabulary_template import prompt_text
from loratrain.redaction import VARIABLE, hidden

Log = Callable[[str], None]
MOST_ROWS = 1000  # that are compared, spread evenly over the data
SHOWN = 60  # characters, in a message


def save_shared(run_folder: Path, rows: Rows, encoder: Encoder) -> None:
    """For `merge`, which has no rows. It is the rows' own text, so it stays out of the exports, which get shared."""
    found = {} if encoder.data.system else shared_by(rows, encoder)
    if found and all(hidden(text) == text for text in found.values()):
        write_json(run_folder / SYSTEM_PROMPT, found)
    else:
        (run_folder / SYSTEM_PROMPT).unlink(missing_ok=True)


def system_to_serve(encoder: Encoder, record: dict[str, Any], run_folder: Path, log: Log) -> str | None:
    """--data.system as it is now or as `record` has it, or else the one of `save_shared`. An empty one means none."""
    file = run_folder / SYSTEM_PROMPT
    shared = read_json(file) if file.is_file() else {}
    candidates = (encoder.data.system, _given_in_training(record), shared.get("system"))
    system = next((text for text in candidates if text is not None), None)
    if system and hidden(system) != system:
        log("notice: the system prompt holds a secret, so gguf/ leaves it out. Send it with each chat.")
        return None
    if system:
        log(
            f"gguf/ holds the system prompt {_shown(system)}, and llama.cpp and Ollama give it to each chat that has "
            "none. To leave it out, give `loratrain merge` the flag --data.system ''."
        )
    elif system is None and "opening" in shared:
        log(
            f"notice: every training row opens with {_shown(shared['opening'])}. This chat template does not show "
            "whether that is a system prompt. Send it with each chat, or name it in --data.system."
        )
    elif system is None:
        log("gguf/ holds no system prompt. If the model was trained with one, name it in --data.system.")
    return system or None


def _given_in_training(record: dict[str, Any]) -> str | None:
    typed = record.get("settings", {}).get("data", {}).get("system")
    return typed if isinstance(typed, str) and not VARIABLE.search(typed) else None


def _shown(text: str) -> str:
    return printable(repr(text if len(text) <= SHOWN else f"{text[:SHOWN]}..."))


def shared_by(rows: Rows, encoder: Encoder) -> dict[str, str]:
    """Only the rows' tokens are kept, so the text in the system prompt's place is read back from those."""
    render = functools.partial(prompt_text, encoder)
    frame = find_frame(render, has_system=True) if encoder.template and len(rows) else None
    if frame is None or frame.before_only.count(SYSTEM) != 1:
        return {}
    tokenizer = encoder.tokenizer
    made_up = tokenizer.encode(frame.before_only.replace(SYSTEM, OTHER)).ids
    before, _, after = tokenizer.decode(made_up).partition(OTHER)  # with the spaces that SentencePiece adds
    first_row = tokenizer.decode(rows[0].tokens.tolist())
    if not after or not first_row.startswith(before):
        return {}

    shared_length = len(tokenizer.decode(_shared_tokens(rows)))
    ends = [found.start() for found in re.finditer(re.escape(after), first_row)]
    texts = [first_row[len(before) : end] for end in ends if len(before) < end < shared_length]
    texts = [text for text in texts if not any_of(tokenizer.control).search(text)]
    if not texts:
        return {}
    plain = find_frame(render, has_system=False)
    if plain and plain.before_only == frame.before_only.replace(SYSTEM, texts[-1]):
        return {}  # the template's own default
    # Gemma 3 puts only an empty line after a system prompt, so it looks like a question's first paragraph.
    return {"opening" if after.isspace() else "system": texts[-1]}


def _shared_tokens(rows: Rows) -> list[int]:
    shared = rows[0].tokens
    for index in np.linspace(0, len(rows) - 1, min(len(rows), MOST_ROWS)).round().astype(int):
        tokens = rows[index].tokens[: len(shared)]
        differing = np.flatnonzero(tokens != shared[: len(tokens)])
        shared = tokens[: differing[0]] if len(differing) else tokens
    return list(map(int, shared))
