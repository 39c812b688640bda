"""Finds the replies of a long chat in linear time.

Finding one reply takes a few renderings of its whole conversation. So the replies are found in short excerpts, and
the excerpts' pieces must then add up to the text of the whole chat, character for character.
"""

import itertools
from collections.abc import Callable, Iterator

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

    def chat_loops_in(node: nodes.Node) -> list[nodes.For]:
        return [loop for loop in node.find_all(nodes.For) if runs_over_chat(loop)]

    return any(chat_loops_in(outer) for outer in chat_loops_in(template))


def from_excerpts(messages: list[Message], text: str, find: Callable[[list[Message], int], Found]) -> Found | None:
    """`find` gives the first so many replies of a chat. None if the template's turns depend on distant ones."""
    spans: list[Span] = []
    rewritten = False
    for turns, count in _excerpts(messages):
        try:
            excerpt, found, is_rewritten = find(turns, count)
        except InputError:  # the whole chat will show whether the fault is real, and name its message
            return None
        # The end of the reply that this excerpt shares with the one before lines it up with the whole text.
        in_excerpt = found.pop(0)[1] if spans else 0
        in_text = spans[-1][1] if spans else 0
        if not text.startswith(excerpt[in_excerpt : found[-1][1]], in_text):
            return None
        shift = in_text - in_excerpt
        spans += [(start + shift, end + shift) for start, end in found]
        rewritten = rewritten or is_rewritten
    return text, spans, rewritten


def _excerpts(messages: list[Message]) -> Iterator[tuple[list[Message], int]]:
    """Short chats, each with how many of its replies are to be found. Each begins with the last of the one before."""
    places = reply_places(messages)
    # An exchange is a reply and what follows it. Any choice of them keeps the roles in a valid order.
    exchanges = [messages[start:end] for start, end in itertools.pairwise([*places, len(messages)])]
    asking = [number for number, turns in enumerate(exchanges) if any(turn["role"] == "user" for turn in turns)]
    # Templates look ahead for the last question and the last reply, as a rule to drop the reasoning before them.
    always = {*asking[-1:], len(exchanges) - 1}
    opening = messages[: places[0]]
    for first in range(0, len(exchanges), REPLIES_AT_A_TIME):
        own = range(max(0, first - 1), min(first + REPLIES_AT_A_TIME, len(exchanges)))
        later = sorted(number for number in {own.stop, *always} if own.stop <= number < len(exchanges))
        turns = opening[:2] if first else list(opening)
        for number in [*own, *later]:
            turns += exchanges[number]
        yield turns, len(own)
