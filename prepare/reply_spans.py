"""Finds where a reply stands in the text of its whole conversation, by rendering variations of that conversation."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from loratrain import InputError
from loratrain.prepare.long_chats import Span
from loratrain.prepare.messages import Message, call_arguments, with_arguments
from loratrain.prepare.turn_ends import ARGUMENT, MARKER, REPLY, TurnEnds, any_of


@dataclass
class ReplyFinder:
    render: Callable[..., str]  # takes messages, and `prompt=True` to add the generation prompt
    ends: TurnEnds
    messages: list[Message]
    text: str  # of all the messages

    def find(self, index: int) -> tuple[Span, bool]:
        """The span of a reply with its end token, and whether the template rewrote the history around it."""
        prompt = self.render(self.messages[:index], prompt=True)
        is_last = index == len(self.messages) - 1
        with_reply = self.text if is_last else self.render(self.messages[: index + 1])
        with_reply = with_reply.removesuffix(self.ends.after)
        # Most templates only ever append, so the reply is what it adds to its prompt.
        if self.text.startswith(with_reply) and with_reply.startswith(prompt):
            return (len(prompt), len(with_reply)), False
        return self._by_marker(index, prompt), True

    def _by_marker(self, index: int, prompt: str) -> Span:
        """The reply is what changes in the whole text when a marker takes its place."""
        # Without the call, its result would be printed in another way, or not at all.
        keeps_call = self.messages[index].get("tool_calls") and self.ends.call and not self.ends.is_open
        before, after = self._around_last_call(index) if keeps_call else self._around_reply(index)
        if not self.text.endswith(after):
            raise _not_found(index)
        end = len(self.text) - len(after)
        if self.text.startswith(prompt):
            return len(prompt), end

        if keeps_call:  # `before` holds the start of the call too
            with contextlib.suppress(InputError):  # gpt-oss refuses a result without a call
                before = self._render_with(index, REPLY).partition(MARKER)[0]
        start = len(os.path.commonprefix([self.text, before]))  # noqa: RUF071
        if keeps_call or self.messages[index - 1]["role"] == "tool":
            generation_prompt = prompt.removeprefix(self.render(self.messages[:index]))
            start = self._back_to(generation_prompt, start)
        return start, end

    def _around_reply(self, index: int) -> tuple[str, str]:
        """The text before the reply, and after its end token."""
        before, found, after = self._render_with(index, REPLY).partition(MARKER)
        if not found:
            raise _not_found(index)
        if after.startswith(self.ends.closing):
            return before, after.removeprefix(self.ends.closing)
        return before, after.removeprefix(self.ends.earlier or "")

    def _around_last_call(self, index: int) -> tuple[str, str]:
        """The text before the arguments of the reply's last tool call, and after its end token."""
        turn = self.messages[index]
        marked = with_arguments(turn, [*call_arguments(turn)[:-1], {"a": ARGUMENT}])
        before, found, after = self._render_with(index, marked).partition(ARGUMENT)
        if not found:
            raise _not_found(index)
        return before, any_of(self.ends.tokens()).split(after, maxsplit=1)[-1]

    def _render_with(self, index: int, turn: Message) -> str:
        return self.render([*self.messages[:index], turn, *self.messages[index + 1 :]])

    def _back_to(self, generation_prompt: str, start: int) -> int:
        """Moves a reply's start back to the generation prompt's end: gpt-oss writes its own channel after that."""
        place = self.text.rfind(generation_prompt, 0, start)
        if place < 0:
            return start
        prompt_end = place + len(generation_prompt)
        is_of_an_earlier_turn = any_of(self.ends.tokens()).search(self.text, prompt_end, start)
        return start if is_of_an_earlier_turn else prompt_end


def _not_found(index: int) -> InputError:
    return InputError(
        f"The chat template leaves out or moves message {index + 1}. Choose another --data.chat-template."
    )
