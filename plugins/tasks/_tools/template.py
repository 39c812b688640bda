"""What a chat template says about tools: how a call is written, and what stands between it and the next reply.

Both are found by rendering made-up calls. The model's own turns never go through the template again.
"""

import contextlib
import os
from collections.abc import Sequence

from loratrain import InputError
from loratrain.plugins.tasks._tools.formats import FORMATS, Call, Format, Malformed
from loratrain.plugins.tasks._tools.schemas import schema_of
from loratrain.prepare.chat import ChatTemplate
from loratrain.prepare.examples import Encoder
from loratrain.prepare.layouts import Conversation
from loratrain.prepare.messages import Message
from loratrain.prepare.turn_ends import ARGUMENT, OTHER, QUESTION, any_of

REMEDY = "Give one that does with --data.chat-template, such as chatml."
PROBE = Call("loratrain_probe", {"words": "a, b", "digits": "7", "count": 7, "flags": [True, False]})


def loratrain_probe(words: str, digits: str, count: int, flags: list[bool]) -> None:
    """A made-up tool.

    Args:
        words: Text.
        digits: Text that looks like a number.
        count: A number.
        flags: A list.
    """


def calling_turn(content: str, calls: Sequence[Call], ids: Sequence[str]) -> Message:
    listed = [{"type": "function", "id": id, "function": vars(call)} for id, call in zip(ids, calls, strict=True)]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def result_turn(name: str, id: str, content: str) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": id, "content": content}


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine letters and digits


class ToolTemplate:
    def __init__(self, encoder: Encoder, flag: str) -> None:
        """Refuses a template with which no call could be made, read or answered."""
        self.encoder = encoder
        stops = encoder.stop_tokens()
        self.stop = any_of([token for token, id in encoder.tokenizer.added.items() if id in stops])

        chat = Conversation([QUESTION], [schema_of(loratrain_probe)])
        template, _ = encoder.template_for(chat)
        try:
            if template is None:
                raise InputError("There is none.")
            self.format = self._find_format(template, chat)
            if OTHER not in encoder.tokenizer.decode(self.after_calls(chat, [result_turn("f", call_id(0), OTHER)])):
                raise InputError("This one does not print their results.")
        except InputError as error:
            raise InputError(f"{flag} needs a chat template that handles tool calls. {error} {REMEDY}") from None

    def _find_format(self, template: ChatTemplate, chat: Conversation) -> Format:
        prompt = template.render(chat.messages, chat.tools, prompt=True)
        if PROBE.name not in prompt:
            raise InputError("This one does not list the tools in the prompt.")
        if not template.prints_calls:
            raise InputError("This one does not print calls.")
        whole = template.render([*chat.messages, calling_turn("", [PROBE], [call_id(0)])], chat.tools)

        # The prompt may open a think block that the finished turn lacks. The two then part within a tag.
        start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        turn = whole[start if start == len(prompt) else whole.rfind("<", 0, start + 1) :]
        for format in FORMATS:
            with contextlib.suppress(Malformed):
                if format.parse(turn, lambda tool, name: isinstance(PROBE.arguments.get(name), str))[1] == [PROBE]:
                    return format
        raise InputError(f"This one writes them in a way that is not known here: {turn[:120]!r}.")

    def after_calls(self, prompt: Conversation, results: list[Message]) -> list[int]:
        """The tokens from the one that stops a calling turn, without it, up to the next reply."""
        template, tools = self.encoder.template_for(prompt)
        assert template
        calls = [Call(result["name"], {"a": ""}) for result in results]
        calls[-1].arguments["a"] = ARGUMENT
        calling = calling_turn("", calls, [result["tool_call_id"] for result in results])
        text = template.render([*prompt.messages, calling, *results], tools, prompt=True)

        after_arguments = text.partition(ARGUMENT)[2]
        if not after_arguments:
            raise InputError(f"The chat template does not print {len(calls)} call(s) in a turn.")
        stop = self.stop.search(after_arguments)
        if not stop or OTHER in after_arguments[: stop.start()]:
            raise InputError(
                "No token at which this model stops follows a call. If it lacks the template's, add --lora.chat-tokens."
            )
        # With the stop token in front, since some tokenizers put a space before the start of a text.
        return list(self.encoder.tokenizer.encode(after_arguments[stop.start() :]).ids[1:])
