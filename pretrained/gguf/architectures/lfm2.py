"""LFM2. llama.cpp knows a layer with a convolution by its having no heads for keys."""

from collections.abc import Mapping
from typing import ClassVar

from loratrain.families import lfm2
from loratrain.layers import GatedConvolution
from loratrain.pretrained.gguf.converter import Converter, Part, converts
from loratrain.pretrained.gguf.keys import Metadata, Unsupported

CONVOLUTION_NAMES = {
    "attention.gates_and_input": "shortconv.in_proj",
    "attention.convolution": "shortconv.conv",
    "attention.out": "shortconv.out_proj",
}


@converts(lfm2.Lfm2)
class Lfm2(Converter):
    architecture = "lfm2"
    names: ClassVar[Mapping[str, str]] = {**Converter.names, "norm": "token_embd_norm"}

    def head_keys(self) -> Metadata:
        self.require_heads_to_fill_the_width()
        taps = self.config["conv_L_cache"]
        if taps < 2:
            raise Unsupported(f"it has conv_L_cache = {taps}, and llama.cpp needs 2 or more")
        kv_heads = [getattr(mixer, "kv_heads", 0) for mixer in self.shape.mixers]
        return super().head_keys() | {"attention.head_count_kv": kv_heads, "shortconv.l_cache": taps}

    def parts(self, module: str, layer: object) -> list[Part]:
        if isinstance(layer, GatedConvolution):
            return [Part(CONVOLUTION_NAMES[module])]
        return super().parts(module, layer)
