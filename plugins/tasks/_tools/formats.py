"""The ways in which models write tool calls. For another, add a reader and its line in FORMATS.

A reader gets the text after the opening of a call, and returns the calls there and the text that it has not read.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

IsText = Callable[[str, str], bool]  # by a tool's and a parameter's name: whether its value is a string
END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<channel\|>")
JSON_CONSTANTS = {"true": True, "false": False, "null": None}
GEMMA_QUOTE = '<|"|>'
BARE_CALL = r'\s*\{\s*("type":\s*"function",\s*)?"name":[^,]*,\s*"parameters"'  # as against an answer in JSON


@dataclass
class Call:
    name: str
    arguments: dict[str, Any]


Read = tuple[list[Call], str]


class Malformed(Exception):
    """A call was opened, and what follows is none."""


@dataclass
class Format:
    opening: str  # a regular expression
    read: Callable[[str, IsText], Read]

    def parse(self, turn: str, is_text: IsText) -> tuple[str, list[Call]]:
        """A turn's text before its calls, and the calls. One that the model only thinks about is none."""
        reasoning = END_OF_REASONING.search(turn)
        opening = re.compile(self.opening)
        found = opening.search(turn, reasoning.end() if reasoning else 0)
        said = turn[: found.start()] if found else turn
        calls: list[Call] = []
        while found:
            try:
                more, rest = self.read(found.string[found.end() :], is_text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:  # the last is ast's
                raise Malformed from error
            if not more or not all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in more):
                raise Malformed
            calls += more
            found = opening.search(rest)
        return said, calls


# --- JSON ---


def _json_at_start(text: str) -> tuple[Any, str]:
    text = text.lstrip()
    value, end = json.JSONDecoder().raw_decode(text)
    return value, text[end:]


def _match(pattern: str, text: str) -> tuple[re.Match[str], str]:
    found = re.match(pattern, text, re.DOTALL)
    if not found:
        raise Malformed
    return found, text[found.end() :]


def json_objects(text: str, is_text: IsText) -> Read:
    """{"name": "f", "arguments": {"a": 1}}, or a list of such."""
    value, rest = _json_at_start(text)
    calls = []
    for written in value if isinstance(value, list) else [value]:
        if not isinstance(written, dict) or "name" not in written:
            raise Malformed
        arguments: Any = written.get("arguments", written.get("parameters", {}))
        calls.append(Call(written["name"], arguments))
    return calls, rest


def name_then_json(text: str, is_text: IsText) -> Read:
    """f[ARGS]{"a": 1}, or f<|channel|>commentary json<|message|>{"a": 1}"""
    found, rest = _match(r"([\w.-]+)[^{]*?(?:\[ARGS\]|<\|message\|>)", text)
    arguments, rest = _json_at_start(rest)
    return [Call(found[1], arguments)], rest


def gemma(text: str, is_text: IsText) -> Read:
    """call:f{a:1,b:<|"|>text<|"|>}, which is JSON with bare keys and with a token for its quotes."""
    found, rest = _match(r"call:([\w.-]+)(\{.*?\})<tool_call\|>", text)
    pieces = found[2].split(GEMMA_QUOTE)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    for place in range(0, len(pieces), 2):
        quoted_keys = re.sub(r"([{,])\s*([^{}\[\],:]+?)\s*:", r'\1"\2":', pieces[place])
        pieces[place] = re.sub(r'\bNone\b(?!")', "null", quoted_keys)
    return [Call(found[1], json.loads("".join(pieces)))], rest


# --- Tags, in which only the tool's schema tells the text 7 from the number ---


def function_tags(text: str, is_text: IsText) -> Read:
    """<function=f><parameter=a>1</parameter></function>"""
    found, rest = _match(r"\s*<function=([^>\n]+)>(.*?)</function>", text)
    return [_from_tags(found[1], found[2], r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", is_text)], rest


def argument_tags(text: str, is_text: IsText) -> Read:
    """f<arg_key>a</arg_key><arg_value>1</arg_value>"""
    found, rest = _match(r"\s*([\w.-]+)(.*?)</tool_call>", text)
    return [_from_tags(found[1], found[2], r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", is_text)], rest


def _from_tags(name: str, body: str, argument: str, is_text: IsText) -> Call:
    pattern = re.compile(argument, re.DOTALL)
    if pattern.sub("", body).strip():
        raise Malformed
    return Call(
        name, {key: text if is_text(name, key) else _value_or_text(text) for key, text in pattern.findall(body)}
    )


def _value_or_text(text: str) -> Any:
    for read in (json.loads, lambda text: _literal(_expression(text))):
        try:
            return read(text.strip())
        except (ValueError, SyntaxError):
            continue
    return text


# --- Python ---


def python_calls(text: str, is_text: IsText) -> Read:
    """[f(a=1), g()], or one call a line. Only literals are read, and nothing is run."""
    found, rest = _match(r"(.*?)(?:<\|tool_call_end\|>|</function_calls>)", text)
    calls = []
    for line in _statements(found[1].strip()):
        for node in line.elts if isinstance(line, ast.List) else [line]:
            if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
                raise Malformed
            arguments = {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords}
            calls.append(Call(ast.unparse(node.func), arguments))
    return calls, rest


def _statements(source: str) -> list[ast.expr]:
    with warnings.catch_warnings(action="ignore"):  # of a model's odd escapes
        body = ast.parse(source).body
    expressions = [statement.value for statement in body if isinstance(statement, ast.Expr)]
    if len(expressions) != len(body):
        raise ValueError("a statement is no value")
    return expressions


def _expression(source: str) -> ast.expr:
    (only,) = _statements(source)
    return only


class _JsonConstants(ast.NodeTransformer):
    """Templates mix Python's True with JSON's true."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_CONSTANTS[node.id]) if node.id in JSON_CONSTANTS else node


def _literal(node: ast.expr) -> Any:
    return json.loads(json.dumps(ast.literal_eval(_JsonConstants().visit(node))))  # as the other formats would give it


FORMATS = [
    Format(r"<tool_call>", json_objects),  # Hermes, Qwen2.5, Qwen3, SmolLM3, Granite 4
    Format(r"<tool_call>", function_tags),  # Qwen3.5, Qwen3-Coder, Nemotron 3
    Format(r"<tool_call>", argument_tags),  # GLM
    Format(r"\[TOOL_CALLS\]", name_then_json),  # Mistral
    Format(r"\[TOOL_CALLS\]|<\|tool_call\|>", json_objects),  # earlier Mistrals, Granite 3
    Format(r"(<\|start\|>assistant)?(<\|channel\|>\w+)? to=functions\.", name_then_json),  # gpt-oss
    Format(r"<\|tool_call>", gemma),  # Gemma 4
    Format(r"<\|tool_call_start\|>|<function_calls>", python_calls),  # LFM2, OLMo 3
    Format(rf"\A[\s;]*(<\|python_tag\|>)?(?={BARE_CALL})", json_objects),  # Llama 3
]
