"""Parses the YAML that people write by hand, and says how to mend the usual slips."""

import re
from typing import Any

import yaml

from loratrain import InputError
from loratrain.prepare.aliases import BoundedLoader

SCALAR_TAGS = (":int", ":float", ":bool", ":timestamp")


def parse_yaml(text: str, name: object, typed: bool) -> Any:
    """Unless `typed`, all scalars but null stay text."""
    try:
        return yaml.load(text, BoundedLoader if typed else _TextLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        problem = getattr(error, "problem", "unreadable text")  # str(error) quotes the line, which may hold a secret
        mark = getattr(error, "problem_mark", None)
        if not mark:
            raise InputError(f"{name}: not valid YAML: {problem}.") from None
        remedy = _remedy(text, mark.line)
        raise InputError(f"{name}, line {mark.line + 1}: not valid YAML: {problem}.{remedy}") from None


def _remedy(text: str, line: int) -> str:
    """For the usual slips, which the parser may notice only a line later."""
    near = "\n".join(text.split("\n")[max(0, line - 1) : line + 1])
    if re.search(r"(?m)^ *\t|:\t", near):
        return " Write spaces in place of tabs."
    if re.search(r"(?m)(^ *|:)\xa0", near):
        return " It has a no-break space, as text from a web page does. Type a plain one."
    if re.search(r"(?m)^```", near):
        return " Remove the Markdown fence."
    if re.search(r'"[A-Za-z]:\\', near):
        return " Put a path with backslashes in single quotes."
    return ""


class _TextLoader(BoundedLoader):
    """Leaves scalars as text, for each setting's own type to read: 3e-4, 007 and `no` survive."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    # For the same reason, a tag such as !!int changes nothing. !!binary and !!set are refused: no setting takes one.
    yaml_constructors = {  # noqa: RUF012
        tag: yaml.SafeLoader.construct_yaml_str if str(tag).endswith(SCALAR_TAGS) else constructor
        for tag, constructor in yaml.SafeLoader.yaml_constructors.items()
        if not str(tag).endswith((":binary", ":set", ":omap", ":pairs"))
    }

    def construct_scalar(self, node: Any) -> str:
        """Escapes can spell what no text holds. JSON writes an emoji as two of them, which are joined here."""
        text = str(super().construct_scalar(node))
        if "\0" in text:
            raise yaml.MarkedYAMLError(problem="a value holds a zero byte", problem_mark=node.start_mark)
        return text.encode("utf-16", "surrogatepass").decode("utf-16")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if isinstance(node, yaml.MappingNode):  # the tag !!map can bring any node here
            _refuse_repeated_keys(node)
        return super().construct_mapping(node, deep)


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if str(key.value) in seen:
            raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        seen.add(str(key.value))
