"""The decoder over packed tokens: an embedding, blocks, and a head. A file in families/ says which layers it has.

Shapes: T tokens in a batch, and S scored positions among them, which are those whose output is wanted.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loratrain.batch import Batch
from loratrain.layers.cache import KeyValueCache
from loratrain.layers.context import ATTENTION, Context
from loratrain.layers.deferred import Sum
from loratrain.layers.heads import Head, Reader, Score
from loratrain.layers.layer_embeddings import LayerEmbeddings
from loratrain.layers.norms import Norm, deferred
from loratrain.layers.offloading import Offloader
from loratrain.layers.rope import RotaryEmbedding
from loratrain.layers.sublayer import Mixer, Sublayer, select
from loratrain.layers.tiling import has_forward_of, in_tiles
from loratrain.lora import Embedding

Link = tuple[str, int]  # names a tensor that goes to blocks beside the residual stream: what it is, and whose


def checkpointable(forward: Callable[..., Any]) -> Callable[..., Any]:
    """In a block that is `checkpointed`, keeps only the inputs, and runs forward again during backward."""

    def maybe_checkpointed(block: Block, x: Tensor, *rest: Any) -> Any:
        if not (block.checkpointed and torch.is_grad_enabled()):
            return forward(block, x, *rest)
        contexts = contextlib.nullcontext(), _Recomputing(block)
        with block.offloader.keeping(x) if block.offloader else contextlib.nullcontext():
            return checkpoint(forward, block, x, *rest, use_reentrant=False, context_fn=lambda: contexts)

    return maybe_checkpointed


@dataclass
class _Recomputing:
    """Tells a block that its forward runs only to find what backward needs."""

    block: Block

    def __enter__(self) -> None:
        self.block.is_recomputing = True

    def __exit__(self, *error: object) -> None:
        self.block.is_recomputing = False


class Block(nn.Module):
    """The unit that FSDP and ZeRO-3 gather, and that is checkpointed. `attention` may be any mixer of tokens."""

    # Links are further arguments and results of forward, since there checkpointing, FSDP and ZeRO-3 see them.
    # families/_linked_block.py has a block with some.
    reads: tuple[Link, ...] = ()
    writes: tuple[Link, ...] = ()
    tile_tokens = 0  # a longer pass is tiled; 0 for none
    offloader: Offloader | None = None  # keeps its input, if it is checkpointed
    is_recomputing = False

    def __init__(self, attention_norm: nn.Module, attention: Mixer, mlp_norm: nn.Module, mlp: Sublayer) -> None:
        super().__init__()
        self.attention_norm = attention_norm
        self.mlp_norm = mlp_norm
        self.attention = attention
        self.mlp = mlp
        self.checkpointed = False

    @checkpointable
    def forward(self, x: Tensor, angles: Tensor | None, attend: Callable[..., Tensor], keep: Tensor | None) -> Tensor:
        """h = x + attention(norm(x)), and then h + mlp(norm(h)).

        `Sum` and `deferred` leave the add and the norms to the products that read them, which saves memory.
        `angles` are RoPE's, `attend` mixes this batch's tokens, and `keep` picks the positions to return, if not all.
        """
        if 0 < self.tile_tokens < len(x):
            return self.tiled_forward(x, angles, attend, keep)
        return self.add_mlp(select(x, keep), self.attention(deferred(self.attention_norm, x), angles, attend, keep))

    def add_mlp(self, x: Tensor, from_attention: Tensor) -> Tensor:
        h = Sum(x, from_attention)
        return h + self.mlp(deferred(self.mlp_norm, h))  # type: ignore[no-any-return]

    def tiled_forward(
        self, x: Tensor, angles: Tensor | None, attend: Callable[..., Tensor], keep: Tensor | None, *links: Any
    ) -> Tensor:
        """The same, where only `attend` sees more than a tile of tokens at a time. `links` go to `add_mlp`."""

        def before(x: Tensor, angles: Tensor | None) -> tuple[Tensor, ...]:
            return self.attention.project_inputs(deferred(self.attention_norm, x), angles)

        def after(x: Tensor, *rest: Tensor) -> Tensor:
            if self.is_recomputing:  # that is only for a tile's inputs: its own backward computes it from those
                return x
            return self.add_mlp(x, self.attention.output(*rest[len(links) :]), *rest[: len(links)])

        mixed = self.attention.mix(attend, *in_tiles(before, self.tile_tokens, x, angles))
        output: Tensor = in_tiles(after, self.tile_tokens, *(select(part, keep) for part in (x, *links, *mixed)))
        return output

    def can_tile(self) -> bool:
        """Not if a subclass or a plugin has brought a forward of its own, which would leave out the tiles."""
        return has_forward_of(Block, self) and self.attention.can_tile()

    def configure(self, fast: bool, checkpointed: bool) -> None:
        self.attention.configure(fast, self.attention_norm)
        self.mlp.configure(fast, self.mlp_norm)
        self.checkpointed = checkpointed

    def sublayers(self) -> list[Sublayer]:
        return [self.attention, self.mlp]

    def linked_values(self) -> int:
        """For each token, in the links that it writes."""
        return 0


class Decoder(nn.Module):
    position_embedding: Embedding | None
    layer_embeddings: LayerEmbeddings | None
    blocks: Any  # a ModuleList of Block
    rotary: Any  # a ModuleList of RotaryEmbedding
    head: Head | None  # a classifier has none
    score: Score | None  # a task's head

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = Embedding(shape.vocabulary, shape.width)
        self.position_embedding = None
        if shape.learned_positions:
            self.position_embedding = Embedding(shape.max_positions, shape.width, holds_tokens=False)
        self.layer_embeddings = shape.make_layer_embeddings(shape.vocabulary) if shape.make_layer_embeddings else None
        self.blocks = nn.ModuleList(shape.make_block(layer) for layer in range(shape.layers))
        self.norm = shape.make_norm(shape.width)
        self.head = Head(shape.vocabulary, shape.width, shape.logit_divisor, shape.logit_cap)
        if shape.tied:
            self.head.weight = self.embedding.weight
        self.score = None

        ropes = dict.fromkeys(mixer.rope for mixer in shape.mixers)  # each distinct one, in order
        self.rotary = nn.ModuleList(RotaryEmbedding(rope) for rope in ropes if rope)
        self.attention_kernel = ATTENTION["sdpa"]
        self.dtype = torch.float32

    def forward(
        self, batch: Batch, logits: bool = False, cache: KeyValueCache | None = None, *, read: Reader | None = None
    ) -> Any:
        """At the scored positions: the targets' log-probabilities [S], or on request the logits [S, vocabulary].

        With a task's head, its outputs [S, outputs], after a column of log-probabilities unless it is a classifier.
        With `read`, what that makes of the head's lazy logits.
        """
        if batch.shard is not None:  # other ranks compute the rest of it
            own = batch.shard.own_part(batch)
            outputs = self.forward(own, read=read) if read else self.forward(own, logits)  # a subclass may lack `read`
            return batch.shard.gather(batch, outputs)
        x = self.embed(batch)  # [T, width]
        x = self.through_blocks(x, batch, cache)  # [S, width]
        x = self.norm(x)

        log_probs = None
        if self.head is not None:
            if read is not None:
                return self.head(x, read=read)
            if logits:
                return self.through_head(x, None, batch.temperature)
            log_probs = self.through_head(x, batch.targets, batch.temperature)
        return log_probs if self.score is None else self.score(x, log_probs)

    def embed(self, batch: Batch) -> Tensor:
        x: Tensor = self.embedding(batch.tokens).to(self.dtype)
        if self.shape.embedding_gain != 1:
            x = x * x.new_full((), self.shape.embedding_gain)  # rounded to the precision, as in pretraining
        if self.position_embedding is not None:
            x = x + self.position_embedding(batch.positions).to(self.dtype)
        return x

    def through_blocks(self, x: Tensor, batch: Batch, cache: KeyValueCache | None = None) -> Tensor:
        context = Context(batch, cache, self.attention_kernel, like=x.new_empty(0))
        angles = {rotary.rope: rotary.angles(batch, self.dtype) for rotary in self.rotary}
        return self.call_blocks(x, context, lambda mixer: angles[mixer.rope] if mixer.rope else None)

    def call_blocks(self, x: Tensor, context: Context, angles_for: Callable[[Mixer], Tensor | None]) -> Tensor:
        batch = context.batch
        links: dict[Link, Tensor] = {}
        if self.layer_embeddings is not None:
            for layer, embedded in enumerate(self.layer_embeddings(batch.tokens, x)):
                links["embedding", layer] = embedded
        for layer, block in enumerate(self.blocks):
            # After the last attention, nothing reads a position that is not scored.
            keep = batch.scored if layer == len(self.blocks) - 1 else None
            attend = block.attention.bind(context, layer)
            x = block(x, angles_for(block.attention), attend, keep, *map(links.get, block.reads))
            if block.writes:
                x, *written = x
                links.update(zip(block.writes, written, strict=True))
        return x

    def through_head(self, x: Tensor, targets: Tensor | None, temperature: float) -> Any:
        """The temperature divides the logits. Only under a cap is that not the same as dividing the head's input."""
        assert self.head is not None
        if temperature == 1:
            return self.head(x, targets)
        if self.shape.logit_cap is None:
            return self.head(x / temperature, targets)
        return self.head(x, targets, temperature)

    def configure(self, *, dtype: torch.dtype, fast: bool, attention: str, checkpoint_layers: int) -> None:
        """Chooses how the result is computed. `fast` takes the hand-written passes of fused/ where they apply."""
        self.dtype = dtype
        self.attention_kernel = ATTENTION[attention]
        if self.head is not None:
            self.head.fused = fast
        # The first layers are checkpointed, since backward frees the last ones' activations soonest anyway.
        for layer, block in enumerate(self.blocks):
            block.configure(fast, checkpointed=layer < checkpoint_layers)

    def configure_long_rows(self, *, tile_tokens: int = 0, offloaded_layers: int = 0) -> None:
        """Trades time for memory, with the same gradients. Only a checkpointed block offloads its input."""
        offloader = Offloader()
        for layer, block in enumerate(self.blocks):
            block.tile_tokens = tile_tokens if block.can_tile() else 0
            block.offloader = offloader if layer < offloaded_layers else None
        if isinstance(self.norm, Norm):
            self.norm.tile_tokens = tile_tokens


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    """What a family makes of a config.json: how to build the decoder, and what its weights are called."""

    family: str  # the config's model_type
    vocabulary: int
    max_positions: int
    layers: int
    width: int
    tied: bool  # the head is the embedding
    make_block: Callable[[int], Block]  # from the layer's number
    make_norm: Callable[[int], nn.Module]  # the one after the last block, from its size
    names: Mapping[str, str] | None = None  # Hugging Face's, by ours. None for another library's network
    learned_positions: bool = False  # an embedding of positions is added to that of the tokens
    make_layer_embeddings: Callable[[int], LayerEmbeddings] | None = None  # from the vocabulary's size
    embedding_gain: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None  # logits become cap · tanh(logit / cap)
    padding_id: int | None = None  # a token whose row transformers keeps out of an embedding's adapter
    overflows_fp16: bool = False  # its activations are too large for fp16
    pads_rows: bool = False  # a network that can't take packed rows, and so shares no prefix and keeps no cache
    has_our_layers: bool = True  # if not, `make_block` gives stand-ins of about the right size
    has_tower: bool = False  # transformers' model holds more than this text model

    @property
    def keeps_own_names(self) -> bool:
        """Whether this is another library's network, which names and loads its weights itself."""
        return self.names is None

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """With no weights in them: to be asked what they can do, and what they cost."""
        with torch.device("meta"):
            return [self.make_block(layer) for layer in range(self.layers)]

    @functools.cached_property
    def mixers(self) -> list[Mixer]:
        return [block.attention for block in self.blocks]

    @functools.cached_property
    def weights_by_block(self) -> list[int]:
        """How many values each block's linear layers have."""
        return [sum(part.weight_count() for part in block.sublayers()) for block in self.blocks]

    @functools.cached_property
    def active_weights(self) -> int:
        """Those among them that one token meets."""
        return sum(part.active_weight_count() for block in self.blocks for part in block.sublayers())

    @functools.cached_property
    def layer_embeddings(self) -> LayerEmbeddings | None:
        """With no weights in them, like `blocks`."""
        with torch.device("meta"):
            return self.make_layer_embeddings(self.vocabulary) if self.make_layer_embeddings else None

    def table_weights(self) -> int:
        """How many values lie outside the blocks, where nothing is quantised."""
        rows = self.vocabulary if self.tied else 2 * self.vocabulary
        if self.learned_positions:
            rows += self.max_positions
        by_layer = self.layer_embeddings.parameters() if self.layer_embeddings else []
        return rows * self.width + sum(weight.numel() for weight in by_layer)

    def linked_values(self) -> int:
        """For each token: what goes between blocks beside the residual stream. Checkpointing frees none of it."""
        embedded = self.layer_embeddings.values if self.layer_embeddings else 0
        return embedded + sum(block.linked_values() for block in self.blocks)

    @functools.cached_property
    def flops_per_key(self) -> int:
        return sum(mixer.flops_per_key() for mixer in self.mixers)

    def largest_block_weights(self) -> int:
        return max(self.weights_by_block, default=0)

    def flops(self, tokens: int, scored: int) -> float:
        """The least that forward and backward over one row take, with the base frozen and no adapter."""
        keys_seen = (tokens + 1) / 2  # on average
        in_blocks = 4 * self.active_weights + self.flops_per_key * keys_seen
        return tokens * in_blocks + scored * 4 * self.vocabulary * self.width

    def can_share_prefix(self, max_length: int) -> bool:
        return not self.pads_rows and all(mixer.can_share_prefix(max_length) for mixer in self.mixers)

    def can_cache_prefix(self, max_length: int) -> bool:
        return self.can_share_prefix(max_length) and all(mixer.can_cache_prefix() for mixer in self.mixers)

    def can_tile(self) -> bool:
        return self.has_our_layers and all(block.can_tile() for block in self.blocks)

    def cache_is_valid(self, lengths: Collection[int]) -> bool:
        """In decoding: whether the cache still holds, now that the rows have grown by a token to these lengths."""
        return not self.pads_rows and all(mixer.cache_is_valid(lengths) for mixer in self.mixers)

    def cached_values(self) -> int:
        """For each token in decoding, over all layers."""
        return sum(mixer.cached_values() for mixer in self.mixers)
