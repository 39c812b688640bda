"""Mistral: Llama with a sliding window."""

from typing import ClassVar

from loratrain.families.base import Settings, register
from loratrain.families.llama import Llama


@register
class Mistral(Llama):
    model_type = "mistral"
    defaults: ClassVar[Settings] = {"sliding_window": 4096, "num_key_value_heads": 8}

    def window(self, layer: int) -> int:
        return self.window_from_config(layer, by_default=True)
