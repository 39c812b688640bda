"""Ollama ignores a Gemma 4's TEMPLATE. It has two built-in renderers, and the Modelfile can only choose."""

import itertools

from loratrain import InputError
from loratrain.plugins.export._modelfile.template import made_up_chat
from loratrain.prepare.messages import Message
from loratrain.prepare.turn_ends import Render

ENDINGS = {"gemma4-small": "", "gemma4-large": "<|channel>thought\n<channel|>"}  # of a prompt with thinking off


def renderer_lines(render: Render) -> list[str] | None:
    """None if neither renderer gives the prompts that `render` does."""
    chats = [made_up_chat(questions, has_system) for questions in (1, 3) for has_system in (False, True)]
    try:
        ours = list(map(render, chats))
    except InputError:
        return None
    for renderer, thinks in itertools.product(ENDINGS, (False, True)):
        if ours == [_rendered(chat, thinks) + ("" if thinks else ENDINGS[renderer]) for chat in chats]:
            # With Gemma 4's own parser, Ollama turns thinking on unless a request turns it off.
            return [f"RENDERER {renderer}", f"PARSER {'gemma4' if thinks else 'passthrough'}"]
    return None


def _rendered(messages: list[Message], thinks: bool) -> str:
    turns = [("model" if turn["role"] == "assistant" else turn["role"], turn["content"]) for turn in messages]
    if thinks:
        system = turns.pop(0)[1] if turns[0][0] == "system" else ""
        turns.insert(0, ("system", f"<|think|>\n{system}"))
    return "<bos>" + "".join(f"<|turn>{role}\n{text}<turn|>\n" for role, text in turns) + "<|turn>model\n"
