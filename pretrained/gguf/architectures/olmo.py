"""OLMo 3, which to llama.cpp is OLMo 2 with a window."""

from loratrain.families import olmo3
from loratrain.layers import Rope
from loratrain.pretrained.gguf.converter import Converter, converts
from loratrain.pretrained.gguf.keys import Metadata, Unsupported


@converts(olmo3.Olmo3)
class Olmo3(Converter):
    architecture = "olmo2"
    needs_head = True

    def head_keys(self) -> Metadata:
        self.require_heads_to_fill_the_width()
        return super().head_keys()

    def rope(self) -> Rope:
        full, sliding = self.full_and_sliding_rope()
        if sliding.theta != full.theta:
            raise Unsupported("its sliding layers have a rope_theta of their own")
        return full

    def window_keys(self) -> Metadata:
        return self.periodic_window_keys(4) if any(self.windows()) else {}
