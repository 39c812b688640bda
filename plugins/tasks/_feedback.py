"""KTO's rows: a prompt, a completion, and a label that says whether the completion is desirable."""

import dataclasses
import re

from loratrain import InputError
from loratrain.prepare import layouts
from loratrain.prepare.examples import Encoder, Example, Row
from loratrain.prepare.layouts import Columns, Conversation

DESIRABLE = "desirable"
UNDESIRABLE = "undesirable"
# A spreadsheet saves a truth value in the language that it is set to.
TRUE = ("true", "1", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "истина")
FALSE = ("false", "0", "no", "falsch", "faux", "falso", "onwaar", "ложь")


def read(row: Row, encoder: Encoder) -> Example:
    """Its label is DESIRABLE or UNDESIRABLE. Only the completion is marked."""
    columns = Columns(row, encoder.data)
    label = _label(columns)
    chat = encoder.read(row, _layout(columns), columns)
    if not isinstance(chat, Conversation):
        raise InputError(f"this task needs a completion, and --data.format is {encoder.data.format}. Leave it out.")
    example = encoder.cut(encoder.conversation(_last_answer_only(chat), may_be_empty=label == UNDESIRABLE))
    for_scoring = {"is_undesirable": True} if label == UNDESIRABLE else None  # so it is not taken as the right answer
    return dataclasses.replace(example, label=label, row=for_scoring)


def _label(columns: Columns) -> str:
    text = layouts.label_of(columns, layouts.LABELS)
    word = re.sub(r"^([01])\.0+$", r"\1", text.lower())  # pandas writes 1.0 in a column with a gap
    if word in TRUE:
        return DESIRABLE
    if word in FALSE:
        return UNDESIRABLE
    raise InputError(
        f"the label {text[:40]!r} is neither true nor false. Write true or 1 for a desirable completion, "
        "and false or 0 for an undesirable one."
    )


def _layout(columns: Columns) -> str:
    """Without a completion beside them, the messages end with it."""
    data = columns.data
    has_completion = data.columns.target or data.response_template or columns.has(layouts.RESPONSES)
    has_messages = data.columns.input or columns.has(layouts.MESSAGES)
    return "messages" if has_messages and not has_completion else "prompt_response"


def _last_answer_only(chat: Conversation) -> Conversation:
    """The label is on what follows the last question. Earlier replies are context."""
    last_question = max((index for index, turn in enumerate(chat.messages) if turn["role"] == "user"), default=0)
    context = [turn | {"weight": 0} for turn in chat.messages[:last_question]]
    return dataclasses.replace(chat, messages=context + chat.messages[last_question:])
