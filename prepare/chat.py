"""Renders a conversation through a chat template, and finds the assistant's characters in the text."""

import contextlib
import copy
import functools
import json
import os
import re
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, NoReturn, Self

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loratrain import InputError, user_path
from loratrain.prepare.built_in_templates import CHATML, LLAMA3
from loratrain.prepare.encoding import read_text
from loratrain.prepare.long_chats import REPLIES_AT_A_TIME, Found, Span, from_excerpts, reply_places, rescans_messages
from loratrain.prepare.messages import Message
from loratrain.prepare.turn_ends import ARGUMENT, CALLING, MARKER, QUESTION, REPLY, any_of, find_turn_ends, text_between

BUILT_IN = {"chatml": CHATML, "llama3": LLAMA3}
BUILT_IN_TURN_ENDS = ("<|im_end|>", "<|eot_id|>")
# Templates that print today's date get this one, or the tokens would change overnight.
PINNED_DATE = datetime(2024, 7, 26)
OTHER_TEMPLATE = "Give one that does with --data.chat-template."
MAX_MESSAGES = 10_000  # of a chat
# Where the time grows with the square of their number. The default --data.max-length leaves fewer.
MAX_MESSAGES_IF_QUADRATIC = 1200


def choose_template(choice: str | None, own: dict[str, str]) -> dict[str, str]:
    """The Jinja sources that --data.chat-template asks for, by name."""
    if choice is None or choice == "none":
        return {} if choice else own
    if choice not in BUILT_IN and not user_path(choice).is_file():
        raise InputError(f"--data.chat-template {choice}: no such file. Give llama3, chatml, none or a Jinja file.")
    return {"default": BUILT_IN.get(choice) or read_text(user_path(choice))}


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
        self.source, self.special, self.needs_tools = source, special, name == "tool_use"
        self.options, self.stops = options or {}, stops
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=PINNED_DATE.strftime)
        try:
            tree = environment.parse(source)
            self.variables, self.keys = _names_read(tree)
            self.max_messages = MAX_MESSAGES_IF_QUADRATIC if rescans_messages(tree) else MAX_MESSAGES
            self.template = environment.from_string(tree)
            self.template.globals = dict(self.template.globals)  # its ChainMap costs as much as the rendering
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template is not valid Jinja, line {error.lineno}: {error.message}") from None

        probe = functools.partial(self.render, tools=[] if self.needs_tools else None)
        # DeepSeek-V3's takes a call's arguments only as JSON text.
        self.arguments_as_text = False
        if not text_between(probe, [QUESTION, CALLING], ARGUMENT):
            self.arguments_as_text = True
            self.arguments_as_text = bool(text_between(probe, [QUESTION, CALLING], ARGUMENT))
        self.ends = find_turn_ends(probe, {*added_tokens, *BUILT_IN_TURN_ENDS}, stops)
        self.end_token, self.turn_end, self.after_turn = self.ends.reply, self.ends.closing, self.ends.after

    def with_options(self, options: dict[str, Any]) -> Self:
        """The same template, with a row's own variables over the run's."""
        other = copy.copy(self)
        other.options = self.options | options
        return other

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            if self.arguments_as_text:
                messages = [_with_arguments(turn, map(_to_json, _arguments(turn))) for turn in messages]
            given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
            return self.template.render(self.special | self.options | given)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise InputError(f"The chat template refuses the conversation: {str(error).rstrip('.!')}.") from None

    def replies(self, messages: list[Message], tools: Any = None) -> Found:
        """The text, each reply's span with its end token, and whether the template rewrote a reply's history."""

        def find(turns: list[Message], count: int) -> Found:
            text = self.render(turns, tools)
            found = [self._reply(turns, index, tools, text) for index in reply_places(turns)[:count]]
            return text, [span for span, _ in found], any(rewritten for _, rewritten in found)

        _check_length(messages, self.max_messages)
        count = len(reply_places(messages))
        if count > 2 * REPLIES_AT_A_TIME:
            if found := from_excerpts(messages, self.render(messages, tools), find):
                return found
            _check_length(messages, MAX_MESSAGES_IF_QUADRATIC)
        return find(messages, count)

    def _reply(self, messages: list[Message], index: int, tools: Any, text: str) -> tuple[Span, bool]:
        prompt = self.render(messages[:index], tools, prompt=True)
        so_far = text if index == len(messages) - 1 else self.render(messages[: index + 1], tools)
        so_far = so_far.removesuffix(self.after_turn)
        if text.startswith(so_far) and so_far.startswith(prompt):
            return (len(prompt), len(so_far)), False

        # The reply is what changes in the whole text when a marker takes its place.
        def marked(turn: Message) -> list[Message]:
            return [*messages[:index], turn, *messages[index + 1 :]]

        turn = messages[index]
        keeps_call = turn.get("tool_calls") and self.ends.call and not self.ends.is_open
        if keeps_call:  # without the call, its result would be printed in another way, or not at all
            calling = _with_arguments(turn, [*_arguments(turn)[:-1], {"a": ARGUMENT}])
            before, found, after = self.render(marked(calling), tools).partition(ARGUMENT)
            after = any_of(self.ends.tokens()).split(after, maxsplit=1)[-1]
        else:
            before, found, after = self.render(marked(REPLY), tools).partition(MARKER)
            after = after.removeprefix(self.turn_end if after.startswith(self.turn_end) else self.ends.earlier or "")
        if not found or not text.endswith(after):
            raise InputError(
                f"The chat template leaves out or moves message {index + 1}. Choose another --data.chat-template."
            )
        end = len(text) - len(after)
        if text.startswith(prompt):
            return (len(prompt), end), True
        if keeps_call:  # the call itself is still in `before`
            with contextlib.suppress(InputError):  # gpt-oss refuses a result without a call; its cue is found below
                before = self.render(marked(REPLY), tools).partition(MARKER)[0]
        start = len(os.path.commonprefix([text, before]))  # noqa: RUF071
        if keeps_call or messages[index - 1]["role"] == "tool":
            start = self._after_cue(text, start, prompt.removeprefix(self.render(messages[:index], tools)))
        return (start, end), True

    def _after_cue(self, text: str, start: int, cue: str) -> int:
        """Moves a reply's start back to the generation prompt, `cue`: gpt-oss writes its own channel after that."""
        place = text.rfind(cue, 0, start)
        if place < 0 or any_of(self.ends.tokens()).search(text, place + len(cue), start):
            return start
        return place + len(cue)

    def with_stops(self, messages: list[Message], text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """Where the next turn's opening token is what stops a reply, it joins the reply, and follows the last one."""
        if not self.ends.is_open:
            return text, spans
        if messages[-1]["role"] == "assistant":
            text += (messages[-1].get("tool_calls") and self.ends.call) or self.ends.reply or ""
        stop, longer = any_of(self.ends.tokens()), []
        for start, end in spans:
            found = stop.match(text, end)
            longer.append((start, found.end() if found else end))
        return text, longer

    def is_stopped(self, text: str, span: Span) -> bool:
        return text.endswith((*self.ends.tokens(), *self.stops), *span)

    def check(self, messages: list[Message], tools: Any, text: str, spans: list[Span]) -> set[str]:
        """Templates drop what they don't know. A lost call or result is an error; the rest gets these notes."""
        _check_length(messages, self.max_messages)
        self._check_calls(messages, tools)
        notes = set()
        replies = dict(zip(reply_places(messages), spans, strict=False))  # a prompt's replies have no spans
        last_reply, position = max(replies, default=None), 0
        reply_ends = iter([end for _, end in spans])
        limit = next(reply_ends, len(text))
        for index, turn in enumerate(messages):
            start, end = replies.get(index, (position, limit))
            reasoning, _, said = turn["content"].rpartition("</think>")
            # Looking between the replies first keeps a long chat linear. A system message may have moved.
            if not (_printed(said, text, start, end) or (index not in replies and _printed(said, text, 0, len(text)))):
                notes.add(f"have text in a turn of the {turn['role']} that the template leaves out or alters")
            thoughts = reasoning.rpartition("<think>")[2], turn.get("thinking", "")
            if index in replies and not all(_printed(thought, text, start, end) for thought in thoughts):
                remedy = "give a --data.chat-template that prints it"
                if index != last_reply:
                    remedy += ", or a row that ends with that reply"
                notes.add(f"have reasoning that the template leaves out; to train it, {remedy}")
            if index in replies:
                position, limit = end, next(reply_ends, len(text))
        short = [*(turn for turn in messages[:1] if turn["role"] == "system"), QUESTION, REPLY]
        if tools and not self.needs_tools and self.render(short, tools) == self.render(short):
            notes.add("list tools, which the template leaves out")
        return notes

    def _check_calls(self, messages: list[Message], tools: Any) -> None:
        """Calls may be alike, and a result may be quoted. So each gets a number, which must show in the text."""
        if not any(turn["role"] == "tool" or turn.get("tool_calls") for turn in messages):
            return
        marked = []
        for index, turn in enumerate(messages):
            numbers = [{"a": f"{ARGUMENT}{index}_{call}_"} for call in range(len(_arguments(turn)))]
            result = {"content": f"{ARGUMENT}{index}_result_"} if turn["role"] == "tool" else {}
            marked.append(_with_arguments(turn, numbers) | result)
        shown = set(re.findall(rf"{ARGUMENT}(\d+_(?:\d+|result))_", self.render(marked, tools)))
        for index, turn in enumerate(messages):
            calls = turn.get("tool_calls") or []
            lost = [number for number in range(len(calls)) if f"{index}_{number}" not in shown]
            if lost and len(lost) == len(calls):
                raise InputError(f"the chat template does not print tool calls. {OTHER_TEMPLATE}")
            if lost:
                raise InputError(
                    f"the chat template leaves out tool call {lost[0] + 1} of {len(calls)} "
                    f"({calls[lost[0]]['function']['name']}) in message {index + 1}. "
                    "Give each call a turn of its own, followed by its result, or choose another --data.chat-template."
                )
            if turn["role"] == "tool" and f"{index}_result" not in shown:
                raise InputError(f"the chat template does not print tool results. {OTHER_TEMPLATE}")


def _names_read(tree: jinja2.nodes.Template) -> tuple[set[str], set[str]]:
    """The variables that a template names, and what it may look up in a message."""
    variables = {node.name for node in tree.find_all(jinja2.nodes.Name)}
    keys = {node.attr for node in tree.find_all(jinja2.nodes.Getattr)}
    return variables, keys | {node.value for node in tree.find_all(jinja2.nodes.Const) if isinstance(node.value, str)}


def _arguments(turn: Message) -> list[Any]:
    return [call["function"]["arguments"] for call in turn.get("tool_calls") or ()]


def _with_arguments(turn: Message, arguments: Iterable[Any]) -> Message:
    if not turn.get("tool_calls"):
        return turn
    pairs = zip(turn["tool_calls"], arguments, strict=True)
    return turn | {"tool_calls": [call | {"function": call["function"] | {"arguments": new}} for call, new in pairs]}


def _printed(part: str, text: str, start: int, end: int) -> bool:
    """As it is, or escaped as in JSON."""
    part = part.strip()
    if not part or text.find(part, start, end) >= 0:
        return True
    return any(text.find(json.dumps(part, ensure_ascii=plain)[1:-1], start, end) >= 0 for plain in (False, True))


def _check_length(messages: list[Message], limit: int) -> None:
    if len(messages) > limit:
        raise InputError(f"the chat has {len(messages):,} messages, and this template's limit is {limit:,}. Split it.")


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
