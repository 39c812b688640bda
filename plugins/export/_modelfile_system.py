"""The system prompt that a model is trained with, so that Ollama gives it to every chat."""

import re

import numpy as np

from loratrain.plugins.export._modelfile_template import SYSTEM, find_frame
from loratrain.prepare.dataset import Dataset, Rows
from loratrain.prepare.examples import Encoder
from loratrain.prepare.turn_ends import OTHER, any_of
from loratrain.pretrained.gguf.vocabulary_template import prompt_text
from loratrain.redaction import hidden

MOST_ROWS = 10_000  # that are compared, spread evenly over the data


def system_record(dataset: Dataset) -> dict[str, str]:
    """For loratrain.json, since `merge` has no rows."""
    system = dataset.encoder.data.system or shared_system(dataset.encoder, dataset.train)
    return {"system": system} if system and hidden(system) == system else {}


def shared_system(encoder: Encoder, rows: Rows) -> str | None:
    """The one that all rows open with, if any. Only their tokens are kept, so it is read back from those."""
    if encoder.template is None or not len(rows):
        return None
    frame = find_frame(lambda messages: prompt_text(encoder, messages), has_system=True)
    if frame is None or frame.before_only.count(SYSTEM) != 1:
        return None
    tokenizer = encoder.tokenizer

    def read_back(text: str) -> str:
        return tokenizer.decode(tokenizer.encode(text).ids)  # with the spaces that SentencePiece adds

    before, _, after = read_back(frame.before_only.replace(SYSTEM, OTHER)).partition(OTHER)
    first_row = tokenizer.decode(rows[0].tokens.tolist())
    if not after or not first_row.startswith(before):
        return None
    shared_length = len(tokenizer.decode(_shared_opening(rows)))
    ends = [found.start() for found in re.finditer(re.escape(after), first_row)]
    candidates = [first_row[len(before) : end] for end in ends if len(before) < end < shared_length]
    # Gemma 3 puts only an empty line between the system prompt and the question, so there may be several.
    candidates = [text for text in candidates if not any_of(tokenizer.control).search(text)]
    if not candidates or (encoder.data.template and not any_of(tokenizer.control).search(after)):
        return None

    opening = frame.before_only.replace(SYSTEM, candidates[-1])
    is_the_default = prompt_text(encoder, [{"role": "user", "content": OTHER}]).startswith(opening)
    return None if is_the_default else candidates[-1]


def _shared_opening(rows: Rows) -> list[int]:
    shared = rows[0].tokens
    for index in np.linspace(0, len(rows) - 1, min(len(rows), MOST_ROWS)).round().astype(int):
        tokens = rows[index].tokens[: len(shared)]
        differing = np.flatnonzero(tokens != shared[: len(tokens)])
        shared = tokens[: differing[0]] if len(differing) else tokens
    return list(map(int, shared))
