"""The chat templates of a GGUF file: those of training, with the values that training gave them."""

import json
import re
from typing import Any

from loratrain import InputError
from loratrain.prepare.chat import PINNED_DATE, ChatTemplate
from loratrain.prepare.examples import Encoder
from loratrain.prepare.layouts import Conversation
from loratrain.prepare.messages import Message
from loratrain.prepare.turn_ends import QUESTION
from loratrain.redaction import hidden

# What `Encoder.ask` does without a template. llama-server would take ChatML.
PLAIN = "{%- for turn in messages %}{{ '' if loop.first else '\\n\\n' }}{{ turn['content'] }}{% endfor %}"
TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# llama-server sets these itself, whether or not the request does.
GIVEN_BY_THE_SERVER = ("bos_token", "eos_token", "enable_thinking", "date_string")


def prompt_text(encoder: Encoder, messages: list[Message]) -> str:
    """The text after which the model's answer begins. With no template, it lacks the tokenizer's opening."""
    template, tools = encoder.template_for(Conversation(messages))
    if template is None:
        return "\n\n".join(turn["content"] for turn in messages)
    return template.render(messages, tools, prompt=True)


def refuse_secret_options(encoder: Encoder) -> None:
    if hidden(repr(encoder.options)) != repr(encoder.options):
        raise InputError(
            "--export.gguf would save a secret of --data.chat-options in its chat template. Leave one out."
        )


def chat_templates(encoder: Encoder, system: str | None = None) -> dict[str, str]:
    """By name. A chat that has no system prompt gets `system`."""
    turns = [{"role": "system", "content": system}] if system else []
    templates = {"default": "".join(_default_system(turns)) + PLAIN}
    for name, template in encoder.templates.items():
        statements = _settings(template) + _default_system(template.dialect(turns))
        # After a statement, Jinja would drop a line break that opens the template.
        preamble = "".join(statements) + "{{ '' }}" if statements else ""
        templates[name] = preamble + _with_the_trained_date(template)
    return templates


def _default_system(turns: list[Message]) -> list[str]:
    has_none = "messages and messages[0]['role'] not in ['system', 'developer']"
    return [f"{{% if {has_none} %}}{{% set messages = {_literal(turns)} + messages %}}{{% endif %}}"] if turns else []


def _with_the_trained_date(template: ChatTemplate) -> str:
    source = TODAY.sub(lambda call: _literal(PINNED_DATE.strftime(call[2])), template.source)
    if "date_string" in template.variables and "date_string" not in template.options:
        source = re.sub(r"\bdate_string\b", "trained_date", source)  # Llama 3 would take the server's date
    return source


def _settings(template: ChatTemplate) -> list[str]:
    """Statements that print nothing. A request may still overrule the variables that the server leaves to it."""
    values = template.special | {"tools": None} | template.options  # to OLMo 3's, undefined tools are not none
    for name in ("bos_token", "eos_token"):
        if name not in values:
            values[name] = ""  # or the server would take some token of its own choice
        elif name not in template.options:
            del values[name]  # the file names it
    if _server_would_start_thinking(template):
        values["enable_thinking"] = False

    statements = []
    for name, value in values.items():
        if name not in template.variables:
            continue
        statement = f"{{% set {name} = {_literal(value)} %}}"
        if name == "tools":
            statement = f"{{% if not tools %}}{statement}{{% endif %}}"
        elif name not in GIVEN_BY_THE_SERVER:
            statement = f"{{% if {name} is not defined %}}{statement}{{% endif %}}"
        statements.append(statement)
    return statements


def _server_would_start_thinking(template: ChatTemplate) -> bool:
    """Qwen3.5 and Gemma 4 think only if asked to, and llama-server asks by default."""
    if "enable_thinking" in template.options or "enable_thinking" not in template.variables:
        return False
    thinking = template.with_options({"enable_thinking": True})
    try:
        return thinking.render([QUESTION], prompt=True) != template.render([QUESTION], prompt=True)
    except InputError:
        return False


def _literal(value: Any) -> str:
    """As Jinja source."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, str):
        return '"' + re.sub(r'["\\\n\r]', lambda found: json.dumps(found[0])[1:-1], value) + '"'
    return "none" if value is None else json.dumps(value)
