"""What Hugging Face and PEFT call our modules and their weights."""

import itertools
import re
from typing import Any

from torch import nn

from loratrain.lora import Adaptable
from loratrain.model import Architecture

SCORE = "score.weight"  # a task's head, for them as for us
PEFT_PREFIX = "base_model.model."
PEFT_ENDINGS = {
    "lora_A": "lora_A.weight",
    "lora_B": "lora_B.weight",
    "lora_magnitude": "lora_magnitude_vector",
    "rows": "token_adapter.trainable_tokens_delta",
}
LOOKUP_ENDINGS = {"lora_A": "lora_embedding_B", "lora_B": "lora_embedding_A"}  # each is the other's transpose
STACK_ENDINGS = {"weight": "", "bias": "_bias"}  # to transformers, a stack of experts is a parameter and no module
IN_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")


def their_name(shape: Architecture, module: str) -> str:
    """The Hugging Face name of one of our modules. One that its family does not name keeps ours."""
    names = shape.names
    if names is None:  # it lies in another library's network
        return module.removeprefix("network.")
    if in_block := IN_BLOCK.fullmatch(module):
        layer, inner = in_block.groups()
        return f"{names['blocks']}.{layer}.{names.get(module) or names.get(inner, inner)}"
    if module.startswith("blocks."):  # a block with a weight of its own
        return names["blocks"] + module.removeprefix("blocks")
    return names.get(module, module)


def their_key(shape: Architecture, weight: str) -> str:
    """The Hugging Face name of one of the base's weights or buffers, as transformers has it in memory."""
    owner, _, attribute = weight.rpartition(".")
    names = shape.names or {}
    in_block = IN_BLOCK.fullmatch(weight)
    if weight in names or (in_block and in_block[2] in names):
        return their_name(shape, weight)
    if attribute in STACK_ENDINGS and _is_stack(shape, owner):
        return their_name(shape, owner) + STACK_ENDINGS[attribute]
    return f"{their_name(shape, owner)}.{attribute}"


def _is_stack(shape: Architecture, module: str) -> bool:
    in_block = IN_BLOCK.fullmatch(module)
    if shape.keeps_own_names or not in_block:
        return False
    modules = dict(shape.blocks[int(in_block[1])].named_modules())
    return bool(getattr(modules.get(in_block[2]), "is_stack", False))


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
