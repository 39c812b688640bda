"""The Modelfile with which Ollama gives a GGUF file the prompts that it was trained on."""

import functools
import re
from collections.abc import Callable
from typing import Any

from loratrain import printable
from loratrain.families._rope import original_length
from loratrain.plugins.export._modelfile.gemma4 import renderer_lines
from loratrain.plugins.export._modelfile.template import (
    Frame,
    GoTemplate,
    find_frame,
    made_up_chat,
    padded,
    with_system,
)
from loratrain.prepare.examples import Encoder
from loratrain.prepare.messages import Message
from loratrain.prepare.model_config import text_settings
from loratrain.pretrained.gguf.rope import parameters_of
from loratrain.pretrained.gguf.vocabulary import adds_bos, is_gemma4, stop_ids
from loratrain.pretrained.gguf.vocabulary_template import prompt_text

Log = Callable[[str], None]
OLLAMA_CONTEXT = 4096  # its smallest default; it cuts longer prompts without a word
CLOSES_THE_QUOTES = re.compile(r'"""\s*[\r\n]')
UNFRAMED = Frame("", "", "\n\n", "\n\n", "\n\n", "")


def modelfile(model_file: str, encoder: Encoder, system: str | None, config: dict[str, Any], log: Log) -> str:
    """`model_file` lies beside the Modelfile, and `config` is the model's config.json."""

    def notice(text: str) -> None:
        log(printable(f"notice: {text}"))

    lines = [f"FROM ./{model_file}"]
    if is_gemma4(config):
        lines += _gemma4_lines(encoder, system, notice)
    else:
        lines += _template_lines(encoder, system, notice)
    if system and _can_quote(system):
        lines.append(f'SYSTEM """{system}"""')

    for stop in _stop_texts(encoder):
        if _can_quote(stop):
            lines.append(f'PARAMETER stop """{stop}"""' if '"' in stop else f'PARAMETER stop "{stop}"')
        else:
            notice(f"a Modelfile can't hold the stop token {stop!r}. It is left to the GGUF file, which has it.")
    lines += [
        "# As in loratrain generate. Ollama's defaults draw at random, and punish an answer that repeats the question.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
    ]
    if context := _context(encoder, text_settings(config)):
        lines.append(f"PARAMETER num_ctx {context}")
    return "\n".join(lines) + "\n"


def _context(encoder: Encoder, config: dict[str, Any]) -> int | None:
    """None where any of Ollama's defaults will do."""
    rope = parameters_of(config, {})
    if "long_factor" in rope and encoder.max_length <= original_length(config, rope):
        return original_length(config, rope)  # in a longer context, LongRoPE's long factors would apply to any chat
    return encoder.max_length if encoder.max_length > OLLAMA_CONTEXT else None


def _template_lines(encoder: Encoder, system: str | None, notice: Log) -> list[str]:
    bos = encoder.tokenizer.special["bos_token"] if encoder.template and adds_bos(encoder) else ""

    def render(messages: list[Message]) -> str:
        return prompt_text(encoder, messages).removeprefix(bos)  # Ollama adds it, even where it is there

    template = GoTemplate(render, find_frame(render, has_system=False) or UNFRAMED, system)
    if cases := _inexact_cases(template):
        notice(f"Ollama's prompt will differ from the trained one for {' and '.join(cases)}. Use llama-server there.")
    if encoder.template and encoder.template.prints_calls:
        notice("the Modelfile is for chats without tools. For tool calls, use llama-server.")
    # A Go string can hold any text, so the template carries a system prompt that SYSTEM can't.
    default_system = system if system and not _can_quote(system) else None
    return [f'TEMPLATE """{template.source(default_system)}"""']


def _gemma4_lines(encoder: Encoder, system: str | None, notice: Log) -> list[str]:
    lines = renderer_lines(functools.partial(prompt_text, encoder))
    if not lines:
        notice("Ollama gives every Gemma 4 its built-in prompt, which is not the trained one. Use llama-server.")
    elif "PARSER passthrough" in lines:
        notice("the Modelfile is for chats without tools. For tool calls, use llama-server.")
    if system and not _can_quote(system):
        notice("a Modelfile can't hold this system prompt, so it is left out. Send it with each chat.")
    return lines or []


def _inexact_cases(template: GoTemplate) -> list[str]:
    if not template.is_exact(made_up_chat(1, has_system=False)):
        return ["every chat"]
    inexact, systems = [], [False, True]
    if not template.is_exact(made_up_chat(1, has_system=True)):
        inexact, systems = ["a system prompt"], [False]
    elif not template.is_exact(with_system("/no_think Be brief.", made_up_chat(1, has_system=False))):
        inexact = ["/no_think in any system prompt but the trained one"]
    if not all(template.is_exact(made_up_chat(count, system)) for count in (2, 3, 4, 5) for system in systems):
        return [*inexact, "chats of several turns"]
    chat = made_up_chat(2, systems[-1])
    if not all(template.is_exact(padded(chat, role)) for role in ("system", "user", "assistant")):
        inexact.append("a message that begins or ends with whitespace")
    return inexact


def _stop_texts(encoder: Encoder) -> list[str]:
    """Ollama also stops where ordinary tokens spell one of these, so only added tokens are listed."""
    added = {id: token for token, id in encoder.tokenizer.added.items()}
    stops = [added[id] for id in stop_ids(encoder) if id in added]
    if encoder.template:
        stops += encoder.template.ends.tokens()  # a built-in template's end may be no token of this model
    return list(dict.fromkeys(stops))


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops the characters that don't print."""
    return re.sub(r"[\t\r\n]", "", text).isprintable() and not CLOSES_THE_QUOTES.search(text)
