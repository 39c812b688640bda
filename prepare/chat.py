"""Renders a conversation through a chat template, and finds the assistant's characters in the text."""

import copy
import functools
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, Self

import jinja2

from loratrain import InputError, user_path
from loratrain.prepare.built_in_templates import CHATML, LLAMA3
from loratrain.prepare.chat_checks import notes_on_lost_text, refuse_lost_calls
from loratrain.prepare.chat_jinja import compile_template, to_json
from loratrain.prepare.encoding import read_text
from loratrain.prepare.long_chats import REPLIES_AT_A_TIME, Found, Span, from_excerpts, reply_places
from loratrain.prepare.messages import Message, call_arguments, with_arguments
from loratrain.prepare.reply_spans import ReplyFinder
from loratrain.prepare.turn_ends import QUESTION, REPLY, any_of, find_turn_ends, prints_arguments

BUILT_IN = {"chatml": CHATML, "llama3": LLAMA3}
BUILT_IN_TURN_ENDS = ("<|im_end|>", "<|eot_id|>")
# Templates that print today's date get this one, or the tokens would change overnight.
PINNED_DATE = datetime(2024, 7, 26)
MAX_MESSAGES = 10_000  # of a chat
# Where the time grows with the square of their number. The default --data.max-length leaves fewer.
MAX_MESSAGES_IF_QUADRATIC = 1200


def choose_template(choice: str | None, own: dict[str, str]) -> dict[str, str]:
    """The Jinja sources that --data.chat-template asks for, by name."""
    if choice is None:
        return own
    if choice == "none":
        return {}
    if choice in BUILT_IN:
        return {"default": BUILT_IN[choice]}
    if not user_path(choice).is_file():
        raise InputError(f"--data.chat-template {choice}: no such file. Give llama3, chatml, none or a Jinja file.")
    return {"default": read_text(user_path(choice))}


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special: dict[str, str],
        added_tokens: Iterable[str],
        name: str = "default",
        options: dict[str, Any] | None = None,
        stops: Collection[str] = (),
    ) -> None:
        """`options` are further variables for the template, and `stops` the tokens at which the model stops."""
        self.source = source
        self.special = special
        self.needs_tools = name == "tool_use"
        self.options = options or {}
        self.stops = stops

        compiled = compile_template(source, PINNED_DATE)
        self.template = compiled.template
        self.variables = compiled.variables
        self.keys = compiled.keys
        self.max_messages = MAX_MESSAGES_IF_QUADRATIC if compiled.is_quadratic else MAX_MESSAGES

        probe = functools.partial(self.render, tools=[] if self.needs_tools else None)
        self.arguments_as_text = False
        if not prints_arguments(probe):  # DeepSeek-V3's takes a call's arguments only as JSON text
            self.arguments_as_text = True
            if not prints_arguments(probe):  # it prints no calls at all
                self.arguments_as_text = False
        self.ends = find_turn_ends(probe, {*added_tokens, *BUILT_IN_TURN_ENDS}, stops)
        self.end_token = self.ends.reply
        self.turn_end = self.ends.closing
        self.after_turn = self.ends.after

    def with_options(self, options: dict[str, Any]) -> Self:
        """The same template, with a row's own variables over the run's."""
        other = copy.copy(self)
        other.options = self.options | options
        return other

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            if self.arguments_as_text:
                messages = [with_arguments(turn, map(to_json, call_arguments(turn))) for turn in messages]
            given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
            return self.template.render(self.special | self.options | given)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise InputError(f"The chat template refuses the conversation: {str(error).rstrip('.!')}.") from None

    def replies(self, messages: list[Message], tools: Any = None) -> Found:
        """The text, each reply's span with its end token, and whether the template rewrote a reply's history."""
        render = functools.partial(self.render, tools=tools)

        def first_replies(turns: list[Message], count: int) -> Found:
            text = render(turns)
            finder = ReplyFinder(render, self.ends, turns, text)
            found = [finder.find(index) for index in reply_places(turns)[:count]]
            return text, [span for span, _ in found], any(rewritten for _, rewritten in found)

        _check_length(messages, self.max_messages)
        count = len(reply_places(messages))
        if count > 2 * REPLIES_AT_A_TIME:
            if found := from_excerpts(messages, render(messages), first_replies):
                return found
            _check_length(messages, MAX_MESSAGES_IF_QUADRATIC)
        return first_replies(messages, count)

    def with_stops(self, messages: list[Message], text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """Where the next turn's opening token is what stops a reply, it joins the reply, and follows the last one."""
        if not self.ends.is_open:
            return text, spans
        last = messages[-1]
        if last["role"] == "assistant":
            if last.get("tool_calls") and self.ends.call:
                text += self.ends.call
            else:
                text += self.ends.reply or ""
        stop = any_of(self.ends.tokens())
        longer = []
        for start, end in spans:
            found = stop.match(text, end)
            longer.append((start, found.end() if found else end))
        return text, longer

    def is_stopped(self, text: str, span: Span) -> bool:
        return text.endswith((*self.ends.tokens(), *self.stops), *span)

    def check(self, messages: list[Message], tools: Any, text: str, spans: list[Span]) -> set[str]:
        """Notes on what the template left out of the text. A lost tool call or result is an error."""
        _check_length(messages, self.max_messages)
        refuse_lost_calls(functools.partial(self.render, tools=tools), messages)
        notes = notes_on_lost_text(messages, text, spans)
        if tools and not self.needs_tools:
            system = [turn for turn in messages[:1] if turn["role"] == "system"]
            short_chat = [*system, QUESTION, REPLY]
            if self.render(short_chat, tools) == self.render(short_chat):
                notes.add("list tools, which the template leaves out")
        return notes


def _check_length(messages: list[Message], limit: int) -> None:
    if len(messages) > limit:
        raise InputError(f"the chat has {len(messages):,} messages, and this template's limit is {limit:,}. Split it.")
