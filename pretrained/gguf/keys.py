"""The keys that describe a model to llama.cpp, and the error for a model that they can't describe."""

from collections.abc import Iterable
from typing import Any, TypeVar

from loratrain import InputError
from loratrain.layers import Experts

Metadata = dict[str, Any]  # by GGUF's keys, less the architecture's name. An int becomes a uint32, a float a float32
Value = TypeVar("Value")


class Unsupported(InputError):
    """Something that llama.cpp would compute otherwise, or not at all. The text is a clause about the model."""


def the_same(what: str, values: Iterable[Value]) -> Value:
    """The one value that llama.cpp has for all layers."""
    distinct = set(values)
    if len(distinct) != 1:
        raise Unsupported(f"its layers differ in their {what}" if distinct else f"it has no layer with a {what}")
    return distinct.pop()


def one_or_each(by_layer: list[int]) -> int | list[int]:
    return by_layer[0] if len(set(by_layer)) == 1 else by_layer


def last_of_each(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period == 0 for layer in range(layers)]


def expert_keys(experts: Experts) -> Metadata:
    if not experts.router.normalise:
        raise Unsupported("it has norm_topk_prob = false, and llama.cpp always normalises the experts' weights")
    return {
        "expert_count": experts.router.experts,
        "expert_used_count": experts.router.per_token,
        "expert_feed_forward_length": experts.hidden,
    }
