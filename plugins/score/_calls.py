"""Reads the tool calls in a reply, in the markup of any built-in family's template."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from loratrain.plugins.score._json import loads

UNREADABLE = (ValueError, SyntaxError, RecursionError, MemoryError)  # the last is ast's, for deep nesting
JSON_WORDS = {"true": True, "false": False, "null": None}
GEMMA_PARTS = re.compile(r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<key>[^\s,:{}\[\]<]+)\s*:|(?P<none>\bNone\b)', re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: Any  # a dict; or the call's text, where that is malformed


def calls_in(text: str) -> list[Call]:
    """A malformed call counts as a call, and equals only the same text."""
    for markup, read in MARKUPS:
        bodies = [body.strip() for body in re.findall(markup, text, re.DOTALL)]
        if bodies:
            return [call for body in bodies for call in _read_or_keep(read, body)]
    try:
        return _as_json(text)  # Llama 3's have no markup
    except UNREADABLE:
        return []


def _read_or_keep(read: Callable[[str], list[Call]], body: str) -> list[Call]:
    try:
        return read(body)
    except UNREADABLE:
        name = re.search(r'(?:"name":\s*"|<function=|^\[|^)(\w[\w.-]*)', body)
        return [Call(name[1] if name else "", body)]


def _as_json(body: str) -> list[Call]:
    """{"name": "f", "arguments": {...}}, or a list of such."""
    content = loads(body)
    calls = []
    for item in content if isinstance(content, list) else [content]:
        is_named = isinstance(item, dict) and isinstance(item.get("name"), str)
        if not is_named or item.keys().isdisjoint({"arguments", "parameters"}):
            raise ValueError("not a call")
        arguments = item.get("arguments", item.get("parameters"))
        calls.append(Call(item["name"], loads(arguments) if isinstance(arguments, str) else arguments))
    return calls


def _as_json_or_xml(body: str) -> list[Call]:
    """Qwen 3.5's is <function=f><parameter=a>1</parameter></function>."""
    function = re.fullmatch(r"<function=([^>]+)>(.*)</function>", body, re.DOTALL)
    if not function:
        return _as_json(body)
    parameters = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], re.DOTALL)
    return [Call(function[1], {name: _untyped(text) for name, text in parameters})]


def _untyped(text: str) -> Any:
    """XML does not tell a string from other values, which templates print as JSON or as Python does."""
    try:
        return _literal(ast.parse(text, mode="eval").body)
    except UNREADABLE:
        return text


def _name_then_json(separator: str) -> Callable[[str], list[Call]]:
    def read(body: str) -> list[Call]:
        head, found, arguments = body.partition(separator)
        name = re.match(r"[\w.-]+", head)
        if not found or not name:
            return _as_json(body)  # as Mistral's earlier templates have it
        return [Call(name[0], loads(arguments))]

    return read


def _as_gemma(body: str) -> list[Call]:
    """f{a:<|"|>text<|"|>,b:1}, which is JSON but for its quotes."""

    def as_json(part: re.Match[str]) -> str:
        if part["key"]:
            return f"{json.dumps(part['key'])}:"
        return "null" if part["none"] else json.dumps(part["text"])

    name, brace, arguments = body.partition("{")
    return [Call(name, loads(GEMMA_PARTS.sub(as_json, brace + arguments)))]


def _as_python(body: str) -> list[Call]:
    """f(a=1), on lines of their own or in a list. It is parsed, and never run."""
    nodes: list[ast.AST] = []
    for statement in ast.parse(body).body:
        value = statement.value if isinstance(statement, ast.Expr) else statement
        nodes += value.elts if isinstance(value, ast.List) else [value]
    calls = []
    for node in nodes:
        prefix = ""
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):  # get-tide(a=1)
            prefix = ast.unparse(node.left).replace(" ", "") + "-"
            node = node.right
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("not a call with named arguments")
        arguments = {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
        calls.append(Call(prefix + ast.unparse(node.func), arguments))
    return calls


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(JSON_WORDS[node.id]) if node.id in JSON_WORDS else node


def _literal(node: ast.AST) -> Any:
    try:
        return ast.literal_eval(_JsonWords().visit(node))
    except TypeError:  # as for {[]: 1}
        raise ValueError("not a literal") from None


def _as_json_or_python(body: str) -> list[Call]:
    return _as_json(body) if body.startswith(("{", "[")) else _as_python(body)


# Each pattern finds the calls' bodies, also that of one which is never closed.
MARKUPS: list[tuple[str, Callable[[str], list[Call]]]] = [
    (r"<tool_call>(.*?)(?:</tool_call>|\Z)", _as_json_or_xml),  # Qwen, SmolLM, Granite 4, and chatml
    (r"<\|tool_call\|>(.*?)(?:<\|/tool_call\|>|\Z)", _as_json),  # Granite 3, Phi-4-mini
    (r"<\|tool_call>call:(.*?)(?:<tool_call\|>|\Z)", _as_gemma),  # Gemma 4
    (r"<\|tool_call_start\|>(.*?)(?:<\|tool_call_end\|>|\Z)", _as_python),  # LFM2
    (r"<function_calls>(.*?)(?:</function_calls>|\Z)", _as_python),  # OLMo 3
    (r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)", _name_then_json("[ARGS]")),  # Mistral
    (r"to=functions\.(.*?)(?:<\|call\|>|<\|end\|>|\Z)", _name_then_json("<|message|>")),  # gpt-oss
    (r"<\|python_tag\|>(.*)", _as_json_or_python),  # Llama 3.1
]
