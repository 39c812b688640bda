"""One decoder over packed tokens. Model families differ only in their `Architecture`.

Shapes: T tokens in a batch, S scored positions among them, D the size of a head.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loratrain import InputError, fused
from loratrain.data import Batch, Documents
from loratrain.fused.adapted_loss import adapted_log_probs, adapted_log_probs_reference, adapted_logits
from loratrain.fused.attention import Attend as Attend
from loratrain.fused.attention import attend_packed, eager_attention, sdpa_attention
from loratrain.fused.flash import FlashAttention
from loratrain.fused.launching import UsesKernels
from loratrain.fused.tiled import TiledAttention
from loratrain.lora import Embedding, Linear, frozen, linear
from loratrain.plugins import Run


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Llama 3 slows only the long waves by `factor`; linear scaling slows all; Phi each apart."""

    theta: float
    size: int  # how many of a head's values turn
    factor: float | tuple[float, ...] = 1.0
    band: tuple[float, float] | None = None  # wavelengths between which the slowing fades in
    gain: float = 1.0  # of queries and keys

    def frequencies(self) -> Tensor:
        plain = 1.0 / self.theta ** (torch.arange(0, self.size, 2, device="cpu").float() / self.size)
        slowed = plain / torch.tensor(self.factor, device="cpu")
        if self.band is None:
            return slowed
        shortest, longest = self.band
        kept = ((plain / (2 * math.pi) - 1 / longest) / (1 / shortest - 1 / longest)).clamp(0, 1)
        return torch.lerp(slowed, plain, kept)


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    max_positions: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    tied: bool  # the head is the embedding
    rope: Rope | None  # None: a learned embedding of positions
    long_rope: tuple[int, Rope] | None = None  # for rows of more than so many tokens
    window_rope: Rope | None = None  # for layers with a window
    windows: tuple[int, ...] = ()  # by layer, how many keys a query sees; 0 for all
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    qk_norm: bool = False  # each head's query and key is normed
    output_norms: bool = False  # so is what attention and the MLP add
    mlp: Literal["swiglu", "geglu", "gelu"] = "swiglu"
    joined: tuple[str, ...] = ()  # which of qkv and up are stored as one layer
    biased: tuple[str, ...] = ()  # which of qkv, attention_out, up and down have a bias
    transposed: bool = False  # linear weights are stored [in, out]
    embedding_gain: float = 1.0
    score_gain: float = 1.0  # on top of 1 / sqrt(D)

    def can_share_prefix(self, max_length: int) -> bool:
        """Not where a row's own length decides how its first tokens turn, nor in a network of another make."""
        return self.family != "transformers" and not (self.long_rope and max_length > self.long_rope[0])

    def linears(self) -> dict[str, tuple[int, list[int]]]:
        """A block's linear layers, in groups that share an input: its size, and each layer's output size."""
        qkv = [self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size]
        groups = {
            "qkv": (self.width, qkv),
            "attention_out": (qkv[0], [self.width]),
            "up": (self.width, [self.mlp_width] * (1 if self.mlp == "gelu" else 2)),
            "down": (self.mlp_width, [self.width]),
        }
        return {name: (size, [sum(out)] if name in self.joined else out) for name, (size, out) in groups.items()}

    def block_weights(self) -> int:
        return sum(size * sum(outputs) for size, outputs in self.linears().values())

    def flops(self, tokens: int, scored: int) -> float:
        """The least that forward and backward over one row take, with the base frozen and no adapter."""
        attention = 12 * self.heads * self.head_size * (tokens + 1) / 2
        return tokens * self.layers * (4 * self.block_weights() + attention) + 4 * scored * self.vocabulary * self.width


# --- Attention -------------------------------------------------------------------------------------

flash_attention = FlashAttention
ATTENTION: dict[str, Callable[[Documents, int, Tensor], Attend]] = {
    "flash": flash_attention,
    "tiled": TiledAttention,
    "sdpa": sdpa_attention,
    "eager": eager_attention,
}


def choose_attention(run: Run) -> str:
    wanted, head_size = run.config.speed.attention, run.architecture.head_size
    card_has_it = run.device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    has_flash = card_has_it and run.dtype != torch.float32 and head_size % 8 == 0 and head_size <= 256
    if wanted == "flash" and not has_flash:
        raise InputError("--speed.attention flash needs bf16 or fp16 on an Ampere or newer card. Use auto.")
    if wanted == "tiled" and run.device.type != "cpu":
        raise InputError("--speed.attention tiled is for a CPU. Use auto.")
    if wanted != "auto":
        return wanted
    if run.device.type == "cpu" and run.config.speed.fused:
        return "tiled"
    return "flash" if has_flash and not run.config.deterministic else "sdpa"


class KeyValueCache:
    """The keys and values of the tokens read so far, in a line for each row."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.layers: dict[int, Tensor] = {}  # [2, rows, kv_heads, length, D]

    def attend(
        self, layer: int, batch: Batch, window: int, attention: Attend, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """The first batch holds whole prompts, and each later one a single token of each row."""
        documents, first = batch.documents, layer not in self.layers
        rows, longest = len(documents.lengths), max(documents.key_lengths)
        if first:
            self.layers[layer] = k.new_zeros(2, rows, k.shape[1], self.length, k.shape[2])
        keys, values = self.layers[layer]
        keys[batch.owners, :, batch.positions], values[batch.owners, :, batch.positions] = k, v
        if first:
            return attention(q, k, v)
        distance = batch.positions[:, None, None, None] - torch.arange(longest, device=q.device)
        seen = (distance >= 0) & (distance < (window or longest))
        grouped = q.unflatten(1, (k.shape[1], -1))  # the heads that share a key, as its queries
        return F.scaled_dot_product_attention(grouped, keys[:, :, :longest], values[:, :, :longest], seen).flatten(1, 2)


# --- The network -----------------------------------------------------------------------------------


class Norm(nn.Module, UsesKernels):
    def __init__(self, shape: Architecture, size: int) -> None:
        super().__init__()
        self.weight = frozen(torch.empty(size))
        self.bias = frozen(torch.empty(size)) if shape.norm == "layer" else None
        rms_norm = functools.partial(fused.rms_norm, plus_one=shape.norm == "rms_plus_one")
        self.torch_step = functools.partial(fused.layer_norm if shape.norm == "layer" else rms_norm, eps=shape.norm_eps)
        self.triton_step = fused.TritonRmsNorm(shape.norm_eps, plus_one=shape.norm == "rms_plus_one")
        self.step: fused.CheapStep = self.torch_step

    def kernels_wanted(self) -> set[str]:
        """The kernel gives its weight no gradient, and does not stand in for a step that a plugin has set."""
        suits = self.bias is None and not self.weight.requires_grad and self.has_its_own_step()
        return {"rms_norm"} if suits else set()

    def use_kernels(self, names: Collection[str]) -> None:
        if self.has_its_own_step():
            self.step = self.triton_step if self.kernels_wanted().intersection(names) else self.torch_step

    def has_its_own_step(self) -> bool:
        return self.step is self.torch_step or self.step is self.triton_step

    def inputs(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x, self.weight) if self.bias is None else (x, self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.step(*self.inputs(x))[0]


GATED_ACTIVATIONS: dict[str, tuple[fused.CheapStep, fused.CheapStep]] = {
    "swiglu": (fused.swiglu, fused.triton_swiglu),
    "geglu": (fused.geglu, fused.triton_geglu),
}


class Block(nn.Module, UsesKernels):
    """Attention and an MLP. The unit that FSDP and ZeRO-3 gather, and that is checkpointed."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.attention_norm, self.mlp_norm = Norm(shape, shape.width), Norm(shape, shape.width)
        self.q_norm, self.k_norm = (Norm(shape, shape.head_size) if shape.qk_norm else nn.Identity() for _ in "qk")
        self.attention_out_norm, self.mlp_out_norm = (
            Norm(shape, shape.width) if shape.output_norms else nn.Identity() for _ in "am"
        )
        self.qkv, self.attention_out, self.up, self.down = (
            nn.ModuleList(Linear(size, output, group in shape.biased, shape.transposed) for output in outputs)
            for group, (size, outputs) in shape.linears().items()
        )
        self.activation: fused.CheapStep = getattr(fused, shape.mlp)
        self.halves = HALVES
        # Decoder.configure sets the rest.
        self.project: Callable[..., tuple[Tensor, ...]] = fused.project
        self.rotate = fused.rotate
        self.checkpointed = False
        self.triton_rope = False

    def is_built_in(self) -> bool:
        return all(type(module) in (Block, Linear, Norm, nn.ModuleList, nn.Identity) for module in self.modules())

    def kernels_wanted(self) -> set[str]:
        """None in place of what a plugin has changed."""
        names = {"rope"} if self.shape.rope and type(self) is Block and "turned" not in vars(self) else set()
        if self.activation in GATED_ACTIVATIONS.get(self.shape.mlp, ()):
            names.add(self.shape.mlp)
        return names

    def use_kernels(self, names: Collection[str]) -> None:
        wanted, mlp = self.kernels_wanted(), self.shape.mlp
        self.triton_rope = "rope" in wanted and "rope" in names
        if mlp in wanted:
            in_torch, in_triton = GATED_ACTIVATIONS[mlp]
            self.activation = in_triton if mlp in names else in_torch

    def forward(self, x: Tensor, *rest: Any) -> Tensor:
        if self.checkpointed and torch.is_grad_enabled():
            output: Tensor = checkpoint(self.compute, x, *rest, use_reentrant=False)
            return output
        return self.compute(x, *rest)

    def compute(self, x: Tensor, angles: Tensor | None, attend: Attend, keep: Tensor | None) -> Tensor:
        before_attention, after_attention = self.halves
        attended = attend(*before_attention(self, x, angles)).flatten(1)
        if keep is not None:
            x, attended = x.index_select(0, keep), attended.index_select(0, keep)
        output: Tensor = after_attention(self, x, attended)
        return output

    def before_attention(self, x: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        shape = self.shape
        outputs = self.project(list(self.qkv), self.attention_norm.step, *self.attention_norm.inputs(x))
        heads = [output.unflatten(1, (-1, shape.head_size)) for output in outputs]
        q, k, v = heads[0].split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1) if len(heads) == 1 else heads
        q, k = self.q_norm(q), self.k_norm(k)
        if self.triton_rope and angles is not None:
            q, k = fused.triton_rotate(q, k, *angles.unbind(1))
        else:
            q, k = self.turned(q, angles), self.turned(k, angles)
        return q if shape.score_gain == 1 else q * shape.score_gain, k, v

    def turned(self, x: Tensor, angles: Tensor | None) -> Tensor:
        if angles is None:
            return x
        size = 2 * angles.shape[-1]
        if size == x.shape[-1]:
            return self.rotate(x, *angles.unbind(1))
        return torch.cat([self.rotate(x[..., :size], *angles.unbind(1)), x[..., size:]], dim=-1)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        added = self.attention_out_norm(self.project(list(self.attention_out), fused.identity, attended)[0])
        norm = self.mlp_norm
        widened: Sequence[Tensor]
        if self.project is fused.project and isinstance(norm.step, fused.TritonRmsNorm):
            layers: list[Any] = list(self.up)
            x, *widened = fused.add_and_project(layers, norm.step, x, added, norm.weight)
        else:
            x = x + added
            widened = self.project(list(self.up), norm.step, *norm.inputs(x))
        widened = widened[0].chunk(2, dim=-1) if "up" in self.shape.joined else widened
        output: Tensor = x + self.mlp_out_norm(self.project(list(self.down), self.activation, *widened)[0])
        return output


# What a block computes around its attention. The compile plugin swaps in compiled ones.
HALVES: tuple[Callable[..., Any], ...] = (Block.before_attention, Block.after_attention)


class Head(Embedding, UsesKernels):
    is_head = True
    fused = True
    triton = False

    def kernels_wanted(self) -> set[str]:
        return set() if any(weight.requires_grad for weight in self.parameters()) else {"loss"}

    def use_kernels(self, names: Collection[str]) -> None:
        self.triton = not self.kernels_wanted().isdisjoint(names)

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        if self.lora_A is not None:
            return self.adapted(hidden, targets)
        if targets is None:
            return linear(hidden, self.table(hidden.dtype)).float()
        if not self.fused:
            return fused.log_probs_reference(hidden, self.table(hidden.dtype), targets)
        is_frozen = self.rows is None and not self.weight.requires_grad  # then it is widened a slice at a time
        return fused.log_probs(hidden, self.weight if is_frozen else self.table(hidden.dtype), targets, self.triton)

    def adapted(self, hidden: Tensor, targets: Tensor | None) -> Tensor:
        """With an adapter. B A is never formed, so that the frozen table needs no gradient."""
        assert self.lora_A is not None and self.lora_B is not None
        dtype = hidden.dtype
        low = F.linear(F.dropout(hidden, self.dropout, self.training), self.lora_A.to(dtype)) * self.scale  # [S, r]
        table, lora_B = self.table(dtype), self.lora_B.to(dtype)
        if targets is None:
            return adapted_logits(hidden, table, low, lora_B)
        score = adapted_log_probs if self.fused else adapted_log_probs_reference
        return score(hidden, table, low, lora_B, targets)


class Score(nn.Module):
    """A task's head: classes, a number, or a value. It starts at 0, and computes in fp32."""

    def __init__(self, outputs: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, width))

    def forward(self, hidden: Tensor, log_probs: Tensor | None) -> Tensor:
        scores = F.linear(hidden.float(), self.weight)
        return scores if log_probs is None else torch.cat([log_probs[:, None], scores], dim=1)


class Decoder(nn.Module):
    head: Head | None  # a classifier has none
    score: Score | None

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = Embedding(shape.vocabulary, shape.width)
        self.position_embedding = None if shape.rope else Embedding(shape.max_positions, shape.width)
        ropes = {
            "rope": shape.rope,
            "window_rope": shape.window_rope,
            "long_rope": shape.long_rope and shape.long_rope[1],
        }
        for name, rope in ropes.items():
            self.register_buffer(name, rope.frequencies() if rope else None, persistent=False)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = Norm(shape, shape.width)
        self.head, self.score = Head(shape.vocabulary, shape.width), None
        self.attention, self.dtype = ATTENTION["sdpa"], torch.float32
        if shape.tied:
            self.head.weight = self.embedding.weight

    def configure(self, *, dtype: torch.dtype, fast: bool, attention: str, checkpoint_layers: int) -> None:
        """Chooses how the result is computed. The fused passes know only our own layers, frozen, so a
        block with any other takes the reference path."""
        self.attention, self.dtype = ATTENTION[attention], dtype
        if self.head:
            self.head.fused = fast
        for number, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            thawed = any(weight.requires_grad and ".lora_" not in name for name, weight in block.named_parameters())
            block.project = fused.project if fast and block.is_built_in() and not thawed else fused.project_reference
            block.rotate = fused.rotate if fast else fused.rotate_reference
            block.checkpointed = number < checkpoint_layers  # the last layers free their activations first anyway

    def is_built_in(self) -> bool:
        """Whether no plugin has put a module of its own in."""
        outside = (module for name, module in self.named_modules() if not name.startswith("blocks"))
        plain = all(type(module) in (Decoder, Embedding, Norm, Head, Score) for module in outside)
        return plain and all(isinstance(block, Block) and block.is_built_in() for block in self.blocks)

    def angles(self, batch: Batch, window: int) -> Tensor | None:
        """Cosines and sines: [T, 2, 1, D/2]."""
        shape, documents = self.shape, batch.documents
        if shape.rope is None:
            return None
        frequencies = self.get_buffer("window_rope" if window and shape.window_rope else "rope")
        if shape.long_rope:
            is_long = documents.key_bounds.diff() > shape.long_rope[0]
            is_long = is_long.repeat_interleave(documents.bounds.diff(), output_size=len(batch.tokens))
            frequencies = torch.where(is_long[:, None, None], self.get_buffer("long_rope"), frequencies)
        turns = batch.positions[:, None, None] * frequencies
        return (torch.stack([turns.cos(), turns.sin()], dim=1) * shape.rope.gain).to(self.dtype)

    def forward(self, batch: Batch, logits: bool = False, cache: KeyValueCache | None = None) -> Tensor:
        """At the scored positions: the targets' log-probabilities [S], or on request the logits [S, vocabulary].

        With a task's head, its outputs [S, outputs]; after a column of log-probabilities, unless it is a classifier.
        """
        x = self.embedding(batch.tokens).to(self.dtype)
        if self.shape.embedding_gain != 1:
            x = x * x.new_full((), self.shape.embedding_gain)  # rounded to the precision, as it was in training
        if self.position_embedding is not None:
            x = x + self.position_embedding(batch.positions).to(self.dtype)
        x = self.through_blocks(x, batch, cache)
        x, targets = self.norm(x), None if logits else batch.targets
        output: Any = self.head and self.head(x if batch.temperature == 1 else x / batch.temperature, targets)
        result: Tensor = self.score(x, output) if self.score and not logits else output
        return result

    def through_blocks(self, x: Tensor, batch: Batch, cache: KeyValueCache | None = None) -> Tensor:
        """[T, width] -> [S, width]"""
        windows = self.shape.windows or (0,) * len(self.blocks)
        angles = {window: self.angles(batch, window) for window in set(windows)}
        attention = {window: self.attention(batch.documents, window, x) for window in set(windows)}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if cache is not None:
                return cache.attend(layer, batch, windows[layer], attention[windows[layer]], q, k, v)
            return attend_packed(attention[windows[layer]], batch.documents, q, k, v)

        for layer, block in enumerate(self.blocks):
            # After the last attention, nothing reads a position that is not scored.
            keep = batch.scored if layer == len(self.blocks) - 1 else None
            x = block(x, angles[windows[layer]], functools.partial(attend, layer), keep)
        return x
