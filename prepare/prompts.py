"""A row as a prompt, for the tasks in which the model samples the answer."""

import dataclasses
from collections.abc import Callable

import numpy as np

from loratrain.prepare.examples import Dropped, Encoder, Example, Row
from loratrain.prepare.layouts import Columns, Conversation, asked


def prompt_example(
    row: Row, encoder: Encoder, max_tokens: int, offer: Callable[[Conversation, Encoder], Row] | None = None
) -> Example:
    """Without any answer that the row has, and with room for one of `max_tokens`.

    `offer` may add tools to the conversation, and returns more for the example's `row`.
    """
    columns = Columns(row, encoder.data)
    chat = asked(columns)
    if not chat.messages[-1]["content"].strip():
        raise Dropped("the prompt is empty")
    more = offer(chat, encoder) if offer else {}
    tokens = encoder.ask(chat)
    if len(tokens) + max_tokens > encoder.max_length:
        raise Dropped(f"the prompt and an answer of {max_tokens} pass --data.max-length {encoder.max_length}")
    encoder.notes[f"prompts read from {' + '.join(columns.used)}; the model's own answers are trained"] += 1
    prompt = encoder.example(tokens, np.zeros(len(tokens), bool))
    return dataclasses.replace(prompt, row={"messages": chat.messages, "columns": row} | more)
