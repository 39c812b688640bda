"""What Hugging Face and PEFT call our modules and their weights."""

import itertools
import re
from typing import Any

from torch import nn

from loratrain.lora import Adaptable
from loratrain.model import Architecture

SCORE = "score.weight"  # a task's head, for them as for us
PEFT_PREFIX = "base_model.model."
PEFT_ENDINGS = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "rows": "token_adapter.trainable_tokens_delta"}
LOOKUP_ENDINGS = {"lora_A": "lora_embedding_B", "lora_B": "lora_embedding_A"}  # each is the other's transpose
IN_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")


def their_name(shape: Architecture, module: str) -> str:
    """The Hugging Face name of one of our modules. One that its family does not name keeps ours."""
    names = shape.names
    if names is None:  # it lies in another library's network
        return module.removeprefix("network.")
    if in_block := IN_BLOCK.fullmatch(module):
        layer, inner = in_block.groups()
        return f"{names['blocks']}.{layer}.{names.get(inner, inner)}"
    return names.get(module, module)


def their_key(shape: Architecture, weight: str) -> str:
    owner, _, attribute = weight.rpartition(".")
    return f"{their_name(shape, owner)}.{attribute}"


def peft_ending(module: nn.Module, attribute: str) -> str:
    """What follows the module's name in an adapter's file."""
    if getattr(module, "is_lookup", False) and attribute in LOOKUP_ENDINGS:
        return LOOKUP_ENDINGS[attribute]
    return PEFT_ENDINGS.get(attribute, attribute)


def is_stored_transposed(module: nn.Module, attribute: str) -> bool:
    if attribute in LOOKUP_ENDINGS:
        return bool(getattr(module, "is_lookup", False))
    return attribute == "weight" and bool(getattr(module, "transposed", False))


def modules_in_order(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Those with weights of their own, by our names. Within a block, the linear layers come last.

    Fingerprints and DiLoCo's flat tensors are stored in this order, so it must not follow how a block is nested.
    """

    def block_of(item: tuple[str, nn.Module]) -> str:
        in_block = IN_BLOCK.fullmatch(item[0])
        return f"block {in_block[1]}" if in_block else item[0]

    weighted = [(name, module) for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    ordered = []
    for _, group in itertools.groupby(weighted, block_of):
        ordered += sorted(group, key=lambda item: isinstance(item[1], Adaptable))
    return ordered


def weighted_modules(model: Any) -> dict[str, nn.Module]:
    """By their Hugging Face names."""
    return {their_name(model.shape, name): module for name, module in modules_in_order(model)}
