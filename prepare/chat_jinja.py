"""Compiles a chat template as transformers does: in Jinja's sandbox, with its extra tag, filter and functions."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loratrain import InputError
from loratrain.prepare.long_chats import rescans_messages


@dataclass
class Compiled:
    template: jinja2.Template
    variables: set[str]  # that it reads
    keys: set[str]  # that it may look up in a message
    is_quadratic: bool  # its time grows with the square of the number of messages


def compile_template(source: str, today: datetime) -> Compiled:
    extensions = [jinja2.ext.loopcontrols, _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=today.strftime)
    try:
        tree = environment.parse(source)
        variables = _variables_read(tree)  # before compiling, which may fold parts of the tree away
        keys = _keys_read(tree)
        is_quadratic = rescans_messages(tree)
        template = environment.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"The chat template is not valid Jinja, line {error.lineno}: {error.message}") from None
    template.globals = dict(template.globals)  # its ChainMap costs as much as the rendering
    return Compiled(template, variables, keys, is_quadratic)


def _variables_read(tree: nodes.Template) -> set[str]:
    return {node.name for node in tree.find_all(nodes.Name)}


def _keys_read(tree: nodes.Template) -> set[str]:
    """A key is written as `turn.name` or as `turn["name"]`."""
    attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
    strings = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    return attributes | strings


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """Some templates wrap replies in {% generation %}. Spans are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
