"""Renders a conversation through a chat template, and finds the assistant's characters in the text."""

import json
import os
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loratrain import InputError, user_path
from loratrain.prepare.encoding import read_text
from loratrain.prepare.messages import Message

BUILT_IN = {
    "chatml": (
        "{% for turn in messages %}"
        "{{ '<|im_start|>' ~ turn.role ~ '\\n' ~ turn.content ~ '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    ),
    "llama3": (
        "{% macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\\n\\n' }}{% endmacro %}"
        "{{ bos_token }}"
        "{% for turn in messages %}{{ header(turn.role) ~ turn.content | trim ~ '<|eot_id|>' }}{% endfor %}"
        "{{ header('assistant') if add_generation_prompt }}"
    ),
}
BUILT_IN_TURN_ENDS = ("<|im_end|>", "<|eot_id|>")
# Templates that print today's date get this one, or the tokens would change overnight.
PINNED_DATE = datetime(2024, 7, 26)
OTHER_TEMPLATE = "Give one that does with --data.chat-template."
MARKER = "\ue000reply\ue001"


def choose_template(choice: str | None, own: dict[str, str]) -> dict[str, str]:
    """The Jinja sources that --data.chat-template asks for, by name."""
    if choice is None or choice == "none":
        return {} if choice else own
    if choice not in BUILT_IN and not user_path(choice).is_file():
        raise InputError(f"--data.chat-template {choice}: no such file. Give llama3, chatml, none or a Jinja file.")
    return {"default": BUILT_IN.get(choice) or read_text(user_path(choice))}


class ChatTemplate:
    def __init__(
        self, source: str, special: dict[str, str], added_tokens: Iterable[str], name: str = "default"
    ) -> None:
        self.source, self.special, self.needs_tools = source, special, name == "tool_use"
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=PINNED_DATE.strftime)
        try:
            self.template = environment.from_string(source)
            self.template.globals = dict(self.template.globals)  # its ChainMap costs as much as the rendering
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template is not valid Jinja, line {error.lineno}: {error.message}") from None

        # A made-up exchange shows what closes a reply. That is trained up to its first special token.
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARKER}]
        text = self.render(exchange, [] if self.needs_tools else None)
        if MARKER not in text:
            raise InputError(
                "The chat template does not print the assistant's reply. Choose another --data.chat-template."
            )
        closing = text.rpartition(MARKER)[2]
        ends = [token for token in (*added_tokens, *BUILT_IN_TURN_ENDS) if token.strip() and token in closing]
        self.end_token = min(ends, key=lambda token: (closing.index(token), -len(token)), default=None)
        self.turn_end = closing[: closing.index(self.end_token) + len(self.end_token)] if self.end_token else closing
        self.after_turn = closing[len(self.turn_end) :]

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            return self.template.render(messages=messages, tools=tools, add_generation_prompt=prompt, **self.special)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise InputError(f"The chat template refuses the conversation: {str(error).rstrip('.!')}.") from None

    def replies(self, messages: list[Message], tools: Any = None) -> tuple[str, list[tuple[int, int]], bool]:
        """The text, each reply's span with its end token, and whether the template rewrote a reply's history."""
        text = self.render(messages, tools)
        spans, rewritten = [], False
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            prompt = self.render(messages[:index], tools, prompt=True)
            so_far = text if index == len(messages) - 1 else self.render(messages[: index + 1], tools)
            so_far = so_far.removesuffix(self.after_turn)
            if text.startswith(so_far) and so_far.startswith(prompt):
                spans.append((len(prompt), len(so_far)))
                continue
            # The reply is what changes in the whole text when a marker takes its place.
            rewritten = True
            marked = self.render(
                [*messages[:index], {"role": "assistant", "content": MARKER}, *messages[index + 1 :]], tools
            )
            before, found, after = marked.partition(MARKER)
            after = after.removeprefix(self.turn_end)
            if not found or not text.endswith(after):
                raise InputError(
                    f"The chat template leaves out or moves message {index + 1}. Choose another --data.chat-template."
                )
            start = len(prompt) if text.startswith(prompt) else len(os.path.commonprefix([text, before]))  # noqa: RUF071
            spans.append((start, len(text) - len(after)))
        return text, spans, rewritten

    def check(self, messages: list[Message], tools: Any, text: str, spans: list[tuple[int, int]]) -> set[str]:
        """Templates drop what they don't know. A lost call or result is an error; the rest gets these notes."""

        def printed(part: str) -> bool:
            part = part.strip()
            return part in text or any(json.dumps(part, ensure_ascii=plain)[1:-1] in text for plain in (False, True))

        notes = set()
        reply_spans = iter(spans)
        for index, turn in enumerate(messages):
            start, end = next(reply_spans) if index and turn["role"] == "assistant" else (0, len(text))
            if any(call["function"]["name"] not in text[start:end] for call in turn.get("tool_calls", ())):
                raise InputError(f"the chat template does not print tool calls. {OTHER_TEMPLATE}")
            if turn["role"] == "tool" and not printed(turn["content"]):
                raise InputError(f"the chat template does not print tool results. {OTHER_TEMPLATE}")
            if not printed(turn["content"].rpartition("</think>")[2]):
                notes.add(f"have text in a turn of the {turn['role']} that the template leaves out or alters")
            if "thinking" in turn and not printed(turn["thinking"]):
                notes.add("have reasoning that the template leaves out")
            if self.end_token and self.end_token in turn["content"]:
                notes.add(f"hold {self.end_token} in their own text, where it reads as the end of a turn")
        if tools and not self.needs_tools and text == self.render(messages):
            notes.add("list tools, which the template leaves out")
        return notes


class _GenerationTag(jinja2.ext.Extension):
    """Some templates wrap replies in {% generation %}. Spans are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
