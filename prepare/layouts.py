"""Recognises what a row holds: a conversation, a preference pair, a labelled text, or plain text."""

import os
import re
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from loratrain import InputError, suggestion
from loratrain.config import Data
from loratrain.prepare import chat_options, messages
from loratrain.prepare.arguments import BOOLEANS
from loratrain.prepare.messages import Message
from loratrain.prepare.values import Row, SemicolonRow, as_text, plain_name, with_decimal_point

MESSAGES = ("messages", "conversations", "conversation")
TEXTS = ("text", "content", "sentence", "review")
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input", "inputs", "user", *TEXTS)
RESPONSES = ("response", "completion", "answer", "output", "solution", "target", "targets", "assistant")
CONTEXTS = ("input", "context")  # the second half of a prompt, as in Alpaca and Dolly
SYSTEMS = ("system", "system_prompt")
CHOSEN = ("chosen", "chosen_response", "chosen_messages")
REJECTED = ("rejected", "rejected_response", "rejected_messages")
LABELS = ("label", "labels", "category", "class", "intent", "sentiment")
WEAK_LABELS = ("score", "rating", "reward", "target")  # plain text has these too, so only when labels are asked for
FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


@dataclass
class Conversation:
    messages: list[Message]
    tools: Any = None
    verbatim: bool = False  # the text has its own markup, and takes no chat template
    options: dict[str, Any] = field(default_factory=dict)  # the row's own variables for the template


@dataclass
class Preference:
    """The prompt's own replies have weight 0 in both."""

    chosen: Conversation
    rejected: Conversation


@dataclass
class Labelled:
    text: str
    label: str
    system: list[Message]


Content = Conversation | Preference | Labelled | str


def known_columns(data: Data) -> set[str]:
    """The names by which a table's header is recognised."""
    named = [name for name in astuple(data.columns) if name] + _fields(data.template) + _fields(data.response_template)
    return {*MESSAGES, *PROMPTS, *RESPONSES, *CHOSEN, *REJECTED, *LABELS, *map(plain_name, named)}


def _fields(template: str | None) -> list[str]:
    matches = [match for match in FIELD.finditer(template or "") if match[0] not in ("{{", "}}")]
    if any(not (match[1] or "").strip() for match in matches):
        raise InputError(f"The template {template!r} has a stray brace. Write a column as {{name}}, a brace as {{{{.")
    return [match[1] for match in matches]


class Columns:
    """Looks up a row's values whatever the case and spacing of their names, and notes which were used."""

    def __init__(self, row: Row, data: Data) -> None:
        self.row, self.data = row, data
        self.names = {plain_name(name): name for name in row}
        self.used: list[str] = []

    def find(self, usual: tuple[str, ...] = (), choice: str | None = None, flag: str = "") -> str | None:
        """The column that the user chose, or else the first usual one that has a value."""
        if choice is None:
            names = (self.names[name] for name in usual if name in self.names)
            return next((name for name in names if self.row[name] is not None and name not in self.used), None)
        name = choice if choice in self.row else self.names.get(plain_name(choice))
        if name is None or self.row[name] is None:
            hint = "" if name else suggestion(choice, self.row)
            raise InputError(f"{flag} {choice}: the row has no such value.{hint} {self.listed()}")
        return name

    def chosen(self, part: str, usual: tuple[str, ...]) -> str | None:
        return self.find(usual, getattr(self.data.columns, part), f"--data.columns.{part}")

    def has(self, usual: tuple[str, ...]) -> bool:
        return any(name in self.names and self.names[name] not in self.used for name in usual)

    def take(self, name: str) -> Any:
        self.used += [name] * (name not in self.used)
        return self.row[name]

    def text(self, name: str) -> str:
        return as_text(self.take(name), name)

    def number_or_text(self, name: str) -> str:
        mark = "comma" if self.data.decimal == "auto" and isinstance(self.row, SemicolonRow) else self.data.decimal
        return with_decimal_point(self.text(name).strip(), name, mark)

    def fill(self, template: str, flag: str) -> str:
        """Only names are looked up: unlike str.format, it reaches into no attribute."""
        return FIELD.sub(
            lambda match: self.text(self.find((), match[1], flag) or "") if match[1] else match[0][0], template
        )

    def listed(self) -> str:
        names = [name[:40] + " (null)" * (value is None) for name, value in self.row.items()]
        return f"Its columns: {', '.join(names[:20]) or 'none'}."


def interpret(columns: Columns, wanted: str = "auto") -> Content:
    """`wanted` is a layout, or auto. Afterwards `columns.used` says what the content was made from."""
    data, named = columns.data, columns.data.columns
    if wanted == "auto":
        wanted = "labelled" if named.label else "preference" if named.chosen or named.rejected else "auto"
    if wanted == "auto" and (named.target or data.response_template):
        wanted = "prompt_response"
    if wanted == "text":
        return _text(columns, TEXTS) or ""

    if wanted == "preference" or (wanted == "auto" and columns.find(CHOSEN) and columns.has(REJECTED)):
        return _preference(columns)
    chat = None if data.template else columns.chosen("input", MESSAGES)
    if wanted == "messages" or (wanted == "auto" and chat and _is_whole_chat(columns, chat)):
        chat = _need(chat, "messages", columns)
        return conversation_of(columns, messages.conversation(columns.take(chat), chat))

    if data.template:  # first, so that a column that it prints is not the response too
        columns.fill(data.template, "--data.template")
    # Beside a response column, even an empty one, text is a prompt: training on it would be wrong.
    if wanted == "prompt_response" or (wanted == "auto" and columns.has(RESPONSES)):
        if data.response_template:
            reply = [{"role": "assistant", "content": columns.fill(data.response_template, "--data.response-template")}]
        else:
            response = _need(columns.chosen("target", RESPONSES), "response", columns)
            reply = messages.turn(columns.take(response), response, "assistant")
        answered = list(columns.used)
        prompt = _need(_prompt(columns), "prompt", columns)  # last, so that it can't take the response's column
        columns.used.sort(key=answered.__contains__)
        return conversation_of(columns, _context(prompt) + reply)

    if wanted == "labelled" or columns.has(LABELS):
        value, label = label_of(columns, LABELS + WEAK_LABELS * (wanted == "labelled")), columns.used[-1]
        text = _text(columns, TEXTS + PROMPTS)
        text += "" if data.template or named.input else _more(columns)
        columns.used.sort(key=label.__eq__)
        return Labelled(text, value, _system(columns))
    if columns.has(("role",)) and not data.template:
        raise InputError('the row is a single message. Put a conversation in each row, as {"messages": [...]}.')
    return _text(columns, TEXTS, "messages, prompt and response, preference pair or text")


def label_of(columns: Columns, usual: tuple[str, ...] = LABELS + WEAK_LABELS) -> str:
    name = _need(columns.chosen("label", usual), "label", columns)
    return str(_need(columns.number_or_text(name), f"label in {name}", columns))


def question(columns: Columns) -> list[Message]:
    return asked(columns).messages


def asked(columns: Columns) -> Conversation:
    """What a row asks, with its tools and without the answer that it may hold."""
    turns = _need(_prompt(columns), "prompt", columns)
    while len(turns) > 1 and turns[-1]["role"] == "assistant":
        turns.pop()
    return conversation_of(columns, turns)


def _need(found: Any, what: str, columns: Columns) -> Any:
    if not found:
        remedy = "Mend the row, or name the columns with --data.columns.input and .target or .label"
        raise InputError(f"found no {what}. {columns.listed()} {remedy}.")
    return found


def _is_whole_chat(columns: Columns, name: str) -> bool:
    value = messages.unquoted(columns.row[name])
    if isinstance(value, str):
        return plain_name(name) in MESSAGES and (value.lstrip().startswith("[") or not columns.has(RESPONSES))
    if not columns.find(RESPONSES):
        return True
    return isinstance(value, list) and messages.conversation(value, name)[-1]["role"] == "assistant"


def _text(columns: Columns, usual: tuple[str, ...], what: str = "text") -> str:
    if columns.data.template:
        return columns.fill(columns.data.template, "--data.template")
    return columns.text(_need(columns.chosen("input", usual), what, columns))


def _prompt(columns: Columns) -> list[Message]:
    if columns.data.template:
        return [{"role": "user", "content": columns.fill(columns.data.template, "--data.template")}]
    name = columns.chosen("input", PROMPTS + MESSAGES)
    if not name:
        return []
    turns = messages.turn(columns.take(name), name, "user")
    if not columns.data.columns.input and isinstance(columns.row[name], str):
        turns[-1]["content"] += _more(columns)
        if (history := columns.find(("history",))) and isinstance(columns.row[history], list):  # [[user, reply], ...]
            said = [text for pair in columns.take(history) for text in (pair if isinstance(pair, list) else [None])]
            roles = ("user", "assistant")
            turns[:0] = [{"role": roles[n % 2], "content": as_text(text, history)} for n, text in enumerate(said)]
    return turns


def _more(columns: Columns) -> str:
    name = columns.find(CONTEXTS)
    return "\n\n" + extra if name and (extra := columns.text(name)).strip() else ""


def _context(turns: list[Message]) -> list[Message]:
    return [turn | {"weight": 0} for turn in turns]


def _system(columns: Columns) -> list[Message]:
    name = columns.chosen("system", SYSTEMS)
    text = (columns.text(name) if name else None) or columns.data.system
    return [{"role": "system", "content": text}] if text else []


def conversation_of(columns: Columns, turns: list[Message]) -> Conversation:
    """These turns, with the row's system prompt, tools and options."""
    chat = Conversation(turns if turns[0]["role"] == "system" else _system(columns) + turns)
    if name := columns.find(("tools", "functions")):
        chat.tools = messages.tool_list(columns.take(name), name)
    if name := columns.find(("chat_template_kwargs",)):
        chat.options = chat_options.from_row(columns.take(name), name)
    return chat


def _chosen_column(columns: Columns) -> str | None:
    """Beside a rejected response, a row's own reply is the chosen one."""
    if name := columns.chosen("chosen", CHOSEN):
        return name
    rejected = columns.chosen("rejected", REJECTED)
    if columns.has(CHOSEN) or not rejected:
        return None
    may_be_a_verdict = plain_name(rejected) == "rejected" and not columns.data.columns.rejected
    if may_be_a_verdict and str(columns.row[rejected]).strip().lower() in BOOLEANS:  # on the row's own reply
        return None
    chat = columns.chosen("input", MESSAGES)
    if chat and messages.turn(columns.row[chat], chat, "user")[-1]["role"] == "assistant":
        return chat
    return columns.chosen("target", RESPONSES)


def _preference(columns: Columns) -> Preference:
    names = [
        _need(_chosen_column(columns), "chosen response", columns),
        _need(columns.chosen("rejected", REJECTED), "rejected response", columns),
    ]
    chosen, rejected = (messages.turn(columns.take(name), name, "assistant") for name in names)
    if chosen[0]["role"] != "assistant" and rejected[0]["role"] == "assistant":  # it replaces the chat's last reply
        prompt, chosen = chosen[:-1], chosen[-1:]
    elif chosen[0]["role"] != "assistant":  # whole conversations, whose prompt is what they have in common
        same = [a == b for a, b in zip(chosen[:-1], rejected[:-1], strict=False)]
        shared = [*same, False].index(False)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif not (prompt := _prompt(columns)):  # whole transcripts, as in HH-RLHF
        texts = chosen[0]["content"], rejected[0]["content"]
        common = os.path.commonprefix(texts)  # noqa: RUF071
        speakers = list(re.finditer(r"\nAssistant:|\n###\s*\w+:", common))
        cut = speakers[-1].end() if speakers else len(re.sub(r"\s\S*\Z", "", common[-200:])) + len(common[:-200])
        opening = {
            "role": "user",
            "content": _need(common[:cut], "prompt, and the pair's texts open differently", columns),
        }
        pair = ([opening, {"role": "assistant", "content": text[cut:]}] for text in texts)
        return Preference(*(Conversation(turns, verbatim=True) for turns in pair))
    prompt = _context(_need(prompt, "prompt, and the pair's conversations open differently", columns))
    shared_part = conversation_of(columns, prompt)  # once: a column that is taken is not found again
    return Preference(*(replace(shared_part, messages=shared_part.messages + side) for side in (chosen, rejected)))
