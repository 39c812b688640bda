"""The functions that --grpo.tools names, and which of them a row offers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from loratrain import InputError, suggestion, user_path
from loratrain.plugins.tasks._tools.schemas import Schema, schema_of, takes_text
from loratrain.plugins.tasks._tools.template import ToolTemplate
from loratrain.prepare import objects
from loratrain.prepare.examples import Encoder
from loratrain.prepare.functions import UserFunction, import_file
from loratrain.prepare.layouts import Conversation


@dataclass
class Tool:
    schema: Schema
    user: UserFunction

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])

    def source(self) -> tuple[str, str] | bytes:
        """How another process gets the function: from its file and its name there, or from a pickle."""
        if not objects.is_reference(self.user.choice):
            return str(self.user.path), self.user.choice.rpartition(":")[2]
        with self.user.blamed(f"{self.name} can't be sent to the process that runs it: "):
            return objects.pickled(self.user.function)


class Toolbox:
    def __init__(self, choices: Sequence[str], flag: str) -> None:
        """A choice is FILE.py, FILE.py:NAME, or an object's reference."""
        self.flag = flag
        self.tools: dict[str, Tool] = {}  # by the name that the model calls
        modules: dict[Path, ModuleType] = {}
        for choice in choices:
            if choice.endswith(".py"):
                for each in _each_in_file(choice, flag, modules):
                    self._add(each, modules, hint=" If it is no tool, begin its name with _.")
            else:
                self._add(choice, modules)

    def _add(self, choice: str, modules: dict[Path, ModuleType], hint: str = "") -> None:
        user = UserFunction(choice, "a tool", self.flag, modules)
        try:
            tool = Tool(schema_of(user.function), user)
        except InputError as error:
            raise InputError(f"{self.flag} {choice}: {error}{hint}") from None
        if tool.name in self.tools:
            raise InputError(f"{self.flag} has two tools called {tool.name}. Rename one, or leave it out.")
        self.tools[tool.name] = tool

    def inputs_key(self, encoder: Encoder) -> str:
        """The schemas, which are in the prompts. A tool's body may be edited without a change to any token."""
        ToolTemplate(encoder, self.flag)  # refuses one that can't be used
        return json.dumps([tool.schema for tool in self.tools.values()])

    def offer(self, chat: Conversation, encoder: Encoder) -> dict[str, Any]:
        """Puts the tools into a row's prompt. Returns what the row must keep so that its calls can be answered."""
        listed = chat.tools or (encoder.options | chat.options).get("tools")
        if not self.tools:
            if listed:
                encoder.notes[f"list tools, whose calls are not carried out without {self.flag}"] += 1
            return {}
        if listed:
            encoder.notes["list tools of their own, and are offered only those"] += 1
        items = listed if isinstance(listed, list) else [listed]
        schemas = dict(map(self._listed, items if listed else self.tools))
        chat.tools = list(schemas.values())
        return {"tools": schemas, "options": chat.options}

    def _listed(self, item: Any) -> tuple[str, Schema]:
        """A row lists a tool by its name, or by a schema of its own."""
        function = item.get("function") if isinstance(item, dict) else None
        name = str(function.get("name") if isinstance(function, dict) else item)
        if name not in self.tools:
            hint = suggestion(name, self.tools)
            raise InputError(f"the row lists the tool {name[:60]}, which {self.flag} lacks. Add it there.{hint}")
        return name, item if function else self.tools[name].schema

    def takes_text(self, tool: str, parameter: str) -> bool:
        known = self.tools[tool].schema["function"]["parameters"]["properties"] if tool in self.tools else {}
        return takes_text(known.get(parameter, {}))


def _each_in_file(file: str, flag: str, modules: dict[Path, ModuleType]) -> list[str]:
    """FILE.py:NAME for each public function that it defines, those behind a decorator such as `cache` included."""
    path = user_path(file)
    if not path.is_file():
        raise InputError(f"{flag} {file}: no such Python file. Name one that defines the tools.")
    path = path.resolve()
    if path not in modules:
        modules[path] = import_file(path, "tools")
    module = modules[path]
    names = []
    for name, value in vars(module).items():
        is_function = callable(value) and hasattr(value, "__name__") and not isinstance(value, type)
        if is_function and getattr(value, "__module__", None) == module.__name__ and not name.startswith("_"):
            names.append(name)
    if not names:
        raise InputError(f"{flag} {file} defines no function. Name one that it imports as FILE.py:NAME.")
    return [f"{file}:{name}" for name in names]
