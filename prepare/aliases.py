"""A YAML loader that refuses files whose aliases stand for far more than the file holds."""

from typing import Any

import yaml

MAX_REPEATED = 2**20  # values and characters that all aliases together may stand for


class BoundedLoader(yaml.SafeLoader):
    """Each level of aliases can multiply a file's size, so a few lines could fill any memory."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.sizes: dict[yaml.Node, int] = {}  # of the nodes that are complete, with their aliases written out
        self.repeated = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        event: Any = self.peek_event()
        node: Any = super().compose_node(parent, index)
        if not is_alias:
            self.sizes[node] = 1 + self.size_of_content(node)
            return node
        if node not in self.sizes:
            raise yaml.MarkedYAMLError(problem="an alias refers to what holds it", problem_mark=event.start_mark)
        self.repeated += self.sizes[node]
        if self.repeated > MAX_REPEATED:
            problem = "its aliases (*name) stand for over a million values and characters. Nest fewer of them"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return node

    def size_of_content(self, node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            return sum(self.sizes[key] + self.sizes[value] for key, value in node.value)
        if isinstance(node, yaml.SequenceNode):
            return sum(self.sizes[item] for item in node.value)
        return len(node.value)
