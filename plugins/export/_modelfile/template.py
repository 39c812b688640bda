"""A chat template in Go's syntax, which is what Ollama takes.

The Jinja is not translated. Made-up chats show what it prints between the messages, and longer ones check that.
"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import astuple, dataclass

from loratrain import InputError
from loratrain.prepare.messages import Message
from loratrain.prepare.turn_ends import Render

SYSTEM = "\ue000system\ue001"  # where the system prompt goes
TURN = re.compile("\ue000turn \\d+\ue001")

# Go's templates have no trim, and no subtraction: (len (slice . 1)) is the place of the last byte.
TRIM = """\
{{- define "trim" }}
  {{- if not . }}
  {{- else if le (index . 0) ' ' }}{{ template "trim" (slice . 1) }}
  {{- else if le (index . (len (slice . 1))) ' ' }}{{ template "trim" (slice . 0 (len (slice . 1))) }}
  {{- else }}{{ . }}
  {{- end }}
{{- end }}"""
# Never printed. Ollama learns the tags from it, and then keeps a reply's reasoning apart, and out of later prompts.
THINKING = "{{- if false }}<think>{{ .Thinking }}</think>{{ end }}"


@dataclass
class Frame:
    """What a template prints around the messages of a chat. Any of these may hold SYSTEM."""

    before_only: str  # the question of a chat that has one
    before_first: str
    before_middle: str
    before_last: str
    before_reply: str
    ending: str  # which asks for the answer

    def before_question(self, is_first: bool, is_last: bool) -> str:
        if is_first:
            return self.before_only if is_last else self.before_first
        return self.before_last if is_last else self.before_middle


def made_up_chat(questions: int, has_system: bool) -> list[Message]:
    roles = itertools.islice(itertools.cycle(["user", "assistant"]), 2 * questions - 1)
    turns = [{"role": role, "content": f"\ue000turn {number}\ue001"} for number, role in enumerate(roles)]
    return with_system(SYSTEM, turns) if has_system else turns


def with_system(system: str, chat: list[Message]) -> list[Message]:
    return [{"role": "system", "content": system}, *chat]


def find_frame(render: Render, has_system: bool) -> Frame | None:
    """None if the template refuses such a chat, or does not print each message once."""
    try:
        before_only, ending = TURN.split(render(made_up_chat(1, has_system)))
    except (InputError, ValueError):
        return None
    try:
        before_first, before_reply, before_middle, _, before_last, _ = TURN.split(render(made_up_chat(3, has_system)))
    except (InputError, ValueError):
        return Frame(before_only, before_only, before_only, before_only, ending, ending)  # it takes one question only
    return Frame(before_only, before_first, before_middle, before_last, before_reply, ending)


class GoTemplate:
    def __init__(self, render: Render, plain: Frame, system: str | None = None) -> None:
        """`plain` is the frame of a chat with no system prompt, and `system` is the trained one."""
        self.render = render
        self.plain = plain
        self.with_any_system = find_frame(render, has_system=True)
        self.trimmed = [role for role in ("system", "user", "assistant") if self._trims(role)]
        # A template may read a system prompt, as SmolLM3's does for /no_think. The trained one then gets its own frame.
        self.frames_by_system: dict[str, Frame] = {}
        if system and not self.is_exact(with_system(system, made_up_chat(3, has_system=False))):
            frame = find_frame(lambda chat: render(with_system(system, chat)), has_system=False)
            self.frames_by_system = {system: frame} if frame else {}

    def _trims(self, role: str) -> bool:
        chat = made_up_chat(2, has_system=role == "system")
        try:
            return self.render(padded(chat, role)) == self.render(chat)
        except InputError:
            return False

    def _drops_earlier_reasoning(self) -> bool:
        question, reply, last = made_up_chat(2, has_system=False)
        reasoned = reply | {"content": f"<think>\nSo.\n</think>\n\n{reply['content']}"}
        try:
            return self.render([question, reasoned, last]) == self.render([question, reply, last])
        except InputError:
            return False

    def prints(self, messages: list[Message]) -> str:
        """What Ollama makes of `source`."""
        turns = [
            turn | {"content": turn["content"].strip()} if turn["role"] in self.trimmed else turn for turn in messages
        ]
        system = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
        frame = self.with_any_system if system and self.with_any_system else self.plain
        if messages[0]["role"] == "system":
            frame = self.frames_by_system.get(messages[0]["content"], frame)
        text = ""
        for place, turn in enumerate(turns):
            before_question = frame.before_question(place == 0, place == len(turns) - 1)
            text += before_question if turn["role"] == "user" else frame.before_reply
            text += turn["content"]
        return (text + frame.ending).replace(SYSTEM, system)

    def is_exact(self, messages: list[Message]) -> bool:
        try:
            return self.prints(messages) == self.render(messages)
        except InputError:
            return False

    def source(self, default_system: str | None = None) -> str:
        lines = [TRIM] if self.trimmed else []
        system = f"or .System {go_string(default_system)}" if default_system else ".System"
        lines += [
            f"{{{{- $system := {system} }}}}",
            "{{- $first := true }}",
            "{{- range $place, $turn := .Messages }}",
            "  {{- $last := eq (len (slice $.Messages $place)) 1 }}",
            '  {{- if eq .Role "user" }}',
            *_indented(self._by_system(self._before_question), 2),
            f"    {self._text('user', '.Content')}",
            "    {{- $first = false }}",
            "    {{- if $last }}",
            *_indented(self._by_system(lambda frame: self._literal(frame.ending)), 3),
            "    {{- end }}",
            '  {{- else if and (eq .Role "assistant") (not $first) }}',  # Ollama may cut a long chat before a reply
            *_indented(self._by_system(lambda frame: self._literal(frame.before_reply)), 2),
            *_indented([THINKING] if self._drops_earlier_reasoning() else [], 2),
            f"    {self._text('assistant', '.Content')}",
            "  {{- end }}",
            "{{- end }}",
        ]
        return "\n".join(lines)

    def _by_system(self, lines_of: Callable[[Frame], list[str]]) -> list[str]:
        lines = _either("$system", lines_of(self.with_any_system or self.plain), lines_of(self.plain))
        for system, frame in self.frames_by_system.items():
            lines = _either(f"eq $system {go_string(system)}", lines_of(frame), lines)
        return lines

    def _before_question(self, frame: Frame) -> list[str]:
        only, first, middle, last = map(self._literal, astuple(frame)[:4])
        return _either("$first", _either("$last", only, first), _either("$last", last, middle))

    def _literal(self, text: str) -> list[str]:
        parts = [part for part in re.split(f"({SYSTEM})", text) if part]
        return [
            self._text("system", "$system") if part == SYSTEM else f"{{{{- {go_string(part)} }}}}" for part in parts
        ]

    def _text(self, role: str, variable: str) -> str:
        return f'{{{{- template "trim" {variable} }}}}' if role in self.trimmed else f"{{{{- {variable} }}}}"


def padded(chat: list[Message], role: str) -> list[Message]:
    """With whitespace around the text of that role's messages."""
    return [turn | {"content": f"\n {turn['content']} \n"} if turn["role"] == role else turn for turn in chat]


def go_string(text: str) -> str:
    """On one line, and with no character that the Modelfile's reader would drop."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in quoted)


def _either(condition: str, then: list[str], otherwise: list[str]) -> list[str]:
    if then == otherwise:
        return then
    return [f"{{{{- if {condition} }}}}", *_indented(then), "{{- else }}", *_indented(otherwise), "{{- end }}"]


def _indented(lines: list[str], levels: int = 1) -> list[str]:
    return ["  " * levels + line for line in lines]
