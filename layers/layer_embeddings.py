"""Per-layer embeddings: each block gets a small embedding of the token for itself, and mixes it in at its end."""

from collections.abc import Collection

from torch import Tensor, nn

from loratrain import fused
from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.layers.norms import Norm, kept_by_norm
from loratrain.layers.sublayer import FP32_BYTES, Memory, Setup, Sublayer
from loratrain.lora import Embedding, Linear


class LayerEmbeddings(nn.Module):
    """Each is a blend of a second table's row and a projection of the token's ordinary embedding."""

    def __init__(self, *, vocabulary: int, width: int, layers: int, norm: Norm) -> None:
        super().__init__()
        self.width = width
        self.size = norm.size  # of one layer's embedding
        self.values = layers * self.size  # for each token
        self.table = Embedding(vocabulary, self.values)
        self.projection = Linear(width, self.values)
        self.projection.is_default_target = False  # like the tables, it lies outside the blocks
        self.projection.can_quantise = False
        self.norm = norm

    def forward(self, tokens: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        """For each layer, [T, size]."""
        gain = x.new_full((), self.size**0.5)  # rounded to the precision, as in pretraining
        looked_up = (self.table(tokens).to(x.dtype) * gain).unflatten(1, (-1, self.size))  # [T, layers, size]
        projected = (self.projection(x) * self.width**-0.5).unflatten(1, (-1, self.size))
        blend: Tensor = (looked_up + self.norm(projected)) * 2**-0.5
        return blend.unbind(1)

    def memory(self, setup: Setup) -> Memory:
        """Beside its result. A norm in torch's operations works in fp32."""
        in_norm = 2 * setup.value_bytes if "rms_norm" in setup.kernels else 3 * FP32_BYTES
        kept = 0 if setup.fused else self.values * kept_by_norm(self.norm, setup)
        return Memory(
            kept=kept, working=self.values * (2 * setup.value_bytes + in_norm) + self.width * setup.value_bytes
        )


class EmbeddingMLP(Sublayer, UsesKernels):
    """down(gelu(gate(x)) * embedded): a gated MLP with the layer's embedding in the place of up(x)."""

    token_wise = ("forward",)

    def __init__(self, *, width: int, size: int, out_norm: Norm) -> None:
        super().__init__()
        self.width = width
        self.size = size
        self.activation: fused.CheapStep = fused.geglu
        self.out_norm = out_norm
        self.gate = Linear(width, size)
        self.down = Linear(size, width)

    def forward(self, x: Tensor, embedded: Tensor) -> Tensor:
        (gate,) = self.project([self.gate], fused.identity, x)
        (projected,) = self.project([self.down], self.activation, gate, embedded)
        normed: Tensor = self.out_norm(projected)
        return normed

    def kernels_wanted(self) -> KernelSizes:
        return {"geglu": {"mlp_width": self.size}}

    def use_kernels(self, names: Collection[str]) -> None:
        self.activation = fused.triton_geglu if "geglu" in names else fused.geglu

    def memory(self, setup: Setup) -> Memory:
        kept = (self.width + self.size) * setup.value_bytes + self.kept_by_linears(setup)
        kept += self.width * kept_by_norm(self.out_norm, setup)
        return Memory(kept=kept, working=(5 * self.size + 3 * self.width) * setup.value_bytes)
