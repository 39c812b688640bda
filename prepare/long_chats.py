"""Finds the replies of a long chat in linear time.

Finding one reply takes a few renderings of its whole conversation. So the replies are found in short excerpts, and
the excerpts' pieces must then add up to the text of the whole chat, character for character.
"""

from collections.abc import Callable

from jinja2 import nodes

from loratrain import InputError
from loratrain.prepare.messages import Message

REPLIES_AT_A_TIME = 8
Span = tuple[int, int]
Found = tuple[str, list[Span], bool]  # the text, the replies in it, and whether the template rewrote any


def reply_places(messages: list[Message]) -> list[int]:
    """A greeting that opens the chat answers nothing, and is no reply."""
    return [index for index, turn in enumerate(messages) if index and turn["role"] == "assistant"]


def rescans_messages(template: nodes.Template) -> bool:
    """Whether it goes through the chat again for each message, as Gemma 4's does. No excerpt makes that linear."""

    def runs_over_chat(loop: nodes.For) -> bool:
        names = [node.name for node in (loop.iter, *loop.iter.find_all(nodes.Name)) if isinstance(node, nodes.Name)]
        return any(name == "loop" or name.endswith("messages") for name in names)

    outer = filter(runs_over_chat, template.find_all(nodes.For))
    return any(runs_over_chat(inner) for loop in outer for inner in loop.find_all(nodes.For))


def from_excerpts(messages: list[Message], text: str, find: Callable[[list[Message], int], Found]) -> Found | None:
    """`find` gives the first so many replies of a chat. None if the template's turns depend on distant ones."""
    places = reply_places(messages)
    # An exchange is a reply and what follows it. Any choice of them keeps the roles in a valid order.
    exchanges = [messages[start:end] for start, end in zip(places, [*places[1:], len(messages)], strict=True)]
    asking = [number for number, turns in enumerate(exchanges) if any(turn["role"] == "user" for turn in turns)]
    # Templates look ahead for the last question and the last reply, as a rule to drop the reasoning before them.
    always = {*asking[-1:], len(exchanges) - 1}
    spans: list[Span] = []
    rewritten = False
    for first in range(0, len(exchanges), REPLIES_AT_A_TIME):
        own = range(max(0, first - 1), min(first + REPLIES_AT_A_TIME, len(exchanges)))  # from the last that was found
        kept = [*own, *sorted(number for number in {own.stop, *always} if own.stop <= number < len(exchanges))]
        opening = messages[: min(places[0], 2)] if first else messages[: places[0]]
        try:
            excerpt, found, changed = find(opening + [turn for number in kept for turn in exchanges[number]], len(own))
        except InputError:  # the whole chat will show whether the fault is real, and name its message
            return None
        known = found.pop(0)[1] if first else 0
        position = spans[-1][1] if first else 0
        if not text.startswith(excerpt[known : found[-1][1]], position):
            return None
        spans += [(start - known + position, end - known + position) for start, end in found]
        rewritten = rewritten or changed
    return text, spans, rewritten
