"""The Modelfile with which Ollama gives a GGUF file the prompts that it was trained on."""

import re
from collections.abc import Callable
from typing import Any

from loratrain.plugins.export._modelfile_template import (
    Frame,
    GoTemplate,
    find_frame,
    made_up_chat,
    padded,
)
from loratrain.prepare.examples import Encoder
from loratrain.prepare.messages import Message
from loratrain.pretrained.gguf.vocabulary import adds_bos, stop_ids
from loratrain.pretrained.gguf.vocabulary_template import prompt_text

Log = Callable[[str], None]
OLLAMA_CONTEXT = 4096  # its smallest default; it cuts longer prompts without a word
CLOSES_THE_QUOTES = re.compile(r'"""\s*[\r\n]')
UNFRAMED = Frame("", "", "\n\n", "\n\n", "\n\n", "")


def modelfile(model_file: str, encoder: Encoder, system: str | None, config: dict[str, Any], log: Log) -> str:
    """`model_file` lies beside the Modelfile, and `config` is the model's config.json."""
    template = _template(encoder, log)
    is_inlined = system is not None and not _can_quote(system)
    lines = [
        f"FROM ./{model_file.removeprefix('./')}",
        f'TEMPLATE """{template.source(system if is_inlined else None)}"""',
    ]
    if system and not is_inlined:
        lines.append(f'SYSTEM """{system}"""')

    for stop in _stop_texts(encoder):
        if _can_quote(stop):
            lines.append(f'PARAMETER stop """{stop}"""' if '"' in stop else f'PARAMETER stop "{stop}"')
        else:
            log(f"notice: a Modelfile can't hold the stop token {stop!r}. It is left to the GGUF file, which has it.")
    lines += [
        "# As in loratrain generate. Ollama's defaults draw at random, and punish an answer that repeats the question.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
    ]
    if encoder.max_length > OLLAMA_CONTEXT:
        lines.append(f"PARAMETER num_ctx {encoder.max_length}")
    return "\n".join(lines) + "\n"


def _template(encoder: Encoder, log: Log) -> GoTemplate:
    bos = encoder.tokenizer.special["bos_token"] if encoder.template and adds_bos(encoder) else ""

    def render(messages: list[Message]) -> str:
        return prompt_text(encoder, messages).removeprefix(bos)  # Ollama adds it, even where it is there

    template = GoTemplate(render, find_frame(render, has_system=False) or UNFRAMED)
    if cases := _inexact_cases(template):
        log(f"notice: the Modelfile's template differs from the trained one for {', '.join(cases)}. Use llama-server.")
    return template


def _inexact_cases(template: GoTemplate) -> list[str]:
    systems = (False, True) if template.with_system else (False,)
    if not template.is_exact(made_up_chat(1, has_system=False)):
        return ["every chat"]
    cases = {
        "a system prompt": [made_up_chat(1, has_system=True)],
        "chats of several turns": [made_up_chat(count, system) for count in (2, 3, 4, 5) for system in systems],
        "whitespace around a message": [
            padded(made_up_chat(2, systems[-1]), role) for role in ("system", "user", "assistant")
        ],
    }
    return [case for case, chats in cases.items() if not all(map(template.is_exact, chats))]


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
