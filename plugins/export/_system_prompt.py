"""The system prompt that a model is trained with, so that the servers give it to every chat that has none."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from loratrain import printable
from loratrain.plugins.export._modelfile.template import SYSTEM, find_frame
from loratrain.prepare.dataset import Dataset, Rows
from loratrain.prepare.examples import Encoder
from loratrain.prepare.turn_ends import OTHER, QUESTION, any_of
from loratrain.pretrained.gguf.vocabulary_template import prompt_text
from loratrain.redaction import hidden

MOST_ROWS = 10_000  # that are compared, spread evenly over the data
SHOWN = 60  # characters, in a message


def system_record(dataset: Dataset) -> dict[str, str]:
    """For loratrain.json, since `merge` has no rows."""
    given = dataset.encoder.data.system
    found = {"system": given} if given else _shared_by(dataset.train, dataset.encoder)
    return {key: text for key, text in found.items() if hidden(text) == text}


def system_to_serve(encoder: Encoder, record: dict[str, Any], log: Callable[[str], None]) -> str | None:
    """--data.system, or else the one of `system_record`."""
    system: str | None = encoder.data.system or record.get("system")
    if system and hidden(system) != system:
        log("notice: the system prompt holds a secret, so gguf/ leaves it out. Send it with each chat.")
        return None
    if system:
        log(
            printable(f"In llama.cpp and Ollama, a chat with no system prompt gets the trained one: {system[:SHOWN]!r}")
        )
    elif opening := record.get("opening"):
        log(
            printable(f"notice: every training row opens with {opening[:SHOWN]!r}. This chat template does not show ")
            + "whether that is a system prompt. Send it with each chat, or name it in --data.system."
        )
    return system


def _shared_by(rows: Rows, encoder: Encoder) -> dict[str, str]:
    """Only the rows' tokens are kept, so the text in the system prompt's place is read back from those."""
    frame = find_frame(functools.partial(prompt_text, encoder), has_system=True)
    if encoder.template is None or frame is None or frame.before_only.count(SYSTEM) != 1 or not len(rows):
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
    if not texts or prompt_text(encoder, [QUESTION]).startswith(frame.before_only.replace(SYSTEM, texts[-1])):
        return {}  # none, or the template's own default
    # Gemma 3 puts only an empty line after a system prompt, so it looks like a question's first paragraph.
    return {"opening" if after.isspace() else "system": texts[-1]}


def _shared_tokens(rows: Rows) -> list[int]:
    shared = rows[0].tokens
    for index in np.linspace(0, len(rows) - 1, min(len(rows), MOST_ROWS)).round().astype(int):
        tokens = rows[index].tokens[: len(shared)]
        differing = np.flatnonzero(tokens != shared[: len(tokens)])
        shared = tokens[: differing[0]] if len(differing) else tokens
        if not len(shared):
            break
    return list(map(int, shared))
