"""LoRA: the layers that carry an adapter, putting adapters in, and merging them.

An adapted layer computes x Wᵀ + scale · dropout(x) Aᵀ Bᵀ. Whatever is trained stays fp32, and is cast where it
is used. W may be quantised: see fused/frozen.py. fused.project is the same sum with a hand-written backward.
DoRA then rescales each output: see fused/dora.py.
"""

import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loratrain import InputError, suggestion
from loratrain.fused.dora import RescaledLinear
from loratrain.fused.frozen import frozen as frozen
from loratrain.fused.stacked import FrozenStack


class Adaptable(nn.Module):
    """A layer whose frozen weight [out, in] can take an adapter."""

    weight: nn.Parameter
    lora_A: nn.Parameter | None  # [r, in]
    lora_B: nn.Parameter | None  # [out, r]
    scale = 0.0
    dropout = 0.0
    is_table = False  # it has a row for each token or position: an embedding, or the head
    is_lookup = False  # and is indexed, as an embedding is. The head is multiplied
    casts_weights = True  # so they may be stored in a narrower dtype than the activations'
    is_default_target = True  # of a block's layers: it gets an adapter where --lora.targets names none
    can_quantise = True  # of a block's layers: it follows --quant.type
    peft_parameter: str | None = None  # if PEFT adapts it as a bare parameter: what that adds to the layer's name

    @property
    def weight_shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    def add_adapter(self, r: int, scale: float, dropout: float, generator: torch.Generator) -> None:
        """B starts at 0, so that the model starts as its base."""
        outputs, inputs = self.weight_shape
        bound = inputs**-0.5
        self.lora_A = nn.Parameter(torch.empty(r, inputs).uniform_(-bound, bound, generator=generator))
        self.lora_B = nn.Parameter(torch.zeros(outputs, r))
        self.scale = scale
        self.dropout = dropout

    def dropout_mask(self, x: Tensor) -> Tensor | None:
        if not self.training or not self.dropout:
            return None
        return torch.rand(x.shape, device=x.device) >= self.dropout

    def gain(self, mask: Tensor | None) -> float:
        """The adapter's scale, raised to make up for what the mask drops."""
        return self.scale if mask is None else self.scale / (1 - self.dropout)

    def adapter_weights(self) -> list[nn.Parameter]:
        """What is trained beside the base's own weights, and what `merged` folds into them."""
        return [weight for weight in (self.lora_A, self.lora_B) if weight is not None]

    def hidden_matrices(self) -> list[nn.Parameter]:
        """What Muon is for, if it is trained."""
        matrices = [weight for weight in (self.weight, self.lora_A, self.lora_B) if weight is not None]
        return [] if self.is_table else matrices

    def merged(self) -> Tensor:
        """W + scale · B A in fp32, where W is what the adapter was trained against. Under DoRA, rescaled."""
        raise NotImplementedError


class Linear(RescaledLinear, Adaptable):
    """A linear layer, with or without an adapter."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False, transposed: bool = False) -> None:
        super().__init__(in_features, out_features, bias, transposed)
        self.register_parameter("lora_A", None)
        self.register_parameter("lora_B", None)

    @property
    def weight_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features  # a quantised weight is flat

    def forward(self, x: Tensor) -> Tensor:
        y = self._through_base(x)
        if self.lora_A is None or self.lora_B is None:
            return y
        mask = self.dropout_mask(x)
        dropped = x if mask is None else x * mask
        low_rank = F.linear(dropped, self.lora_A.to(x.dtype))  # [T, r]
        update = F.linear(low_rank, self.lora_B.to(x.dtype)) * self.gain(mask)
        if mask is None or self.lora_magnitude is None:
            return self.rescaled(y + update)
        # As in PEFT, DoRA rescales only what comes of the dropped input, in the base's product too.
        direction = self.without_bias(self._through_base(dropped)) / (1 - self.dropout) + update
        return self.rescaled(y + update, direction)

    def _through_base(self, x: Tensor) -> Tensor:
        if self.weight.dtype == x.dtype or not torch.is_grad_enabled():
            return self.base(x)
        # Or autograd would keep the cast or dequantised W of every layer, whole and unsharded.
        y: Tensor = checkpoint(self.base, x, use_reentrant=False, preserve_rng_state=False)
        return y

    def has_dora_and_dropout(self) -> bool:
        """That takes a second product with W, which fused.project lacks."""
        return self.lora_magnitude is not None and self.dropout > 0

    def can_fuse(self) -> bool:
        """fused.project gives W and the bias no gradient, and would pass over a hook, or what a subclass changes."""
        is_frozen = not self.weight.requires_grad and (self.bias is None or not self.bias.requires_grad)
        has_hooks = bool(self._forward_hooks or self._forward_pre_hooks or self._backward_hooks)
        return is_frozen and not has_hooks and type(self) is Linear and not self.has_dora_and_dropout()

    def adapter_weights(self) -> list[nn.Parameter]:
        return [weight for weight in (self.lora_A, self.lora_B, self.lora_magnitude) if weight is not None]

    def merged(self) -> Tensor:
        weight = self.as_trained()
        if self.lora_A is None or self.lora_B is None:
            return weight
        return self.rescaled_weight(weight + self.scale * self.lora_B @ self.lora_A)


class Stack(FrozenStack, Adaptable):
    """One linear layer of every expert, each with an adapter of its own: A [experts, r, in], B [experts, out, r].

    It has no forward: fused/experts.py computes with it.
    """

    peft_parameter = ""  # in transformers the stack is itself a parameter
    per_token = 1  # how many of the experts a token goes through

    def __init__(
        self, experts: int, in_features: int, out_features: int, bias: bool = False, transposed: bool = False
    ) -> None:
        super().__init__(experts, in_features, out_features, bias, transposed)
        self.register_parameter("lora_A", None)
        self.register_parameter("lora_B", None)

    def default_rank(self, r: int) -> int:
        """With which a token meets as many ranks in all its experts as in a dense layer of rank `r`."""
        return max(1, r // self.per_token)

    def add_adapter(self, r: int, scale: float, dropout: float, generator: torch.Generator) -> None:
        bound = self.in_features**-0.5
        values = torch.empty(self.experts, r, self.in_features)
        self.lora_A = nn.Parameter(values.uniform_(-bound, bound, generator=generator))
        self.lora_B = nn.Parameter(torch.zeros(self.experts, self.out_features, r))
        self.scale = scale
        self.dropout = dropout

    def merged(self) -> Tensor:
        weight = self.as_trained()
        if self.lora_A is None or self.lora_B is None:
            return weight
        return weight.baddbmm_(self.lora_B, self.lora_A, alpha=self.scale)  # `weight` is a copy, and may be gigabytes


class Embedding(Adaptable):
    """A table [tokens, width], of which some rows may be trained while the rest stays frozen.

    Its adapter is laid out as a head's is, so that a tied pair can share one.
    """

    rows: nn.Parameter | None  # [K, width] trained, in place of those at `row_ids`
    row_ids: Tensor
    is_table = True
    is_lookup = True

    def __init__(self, rows: int, width: int, holds_tokens: bool = True) -> None:
        super().__init__()
        self.weight = frozen(torch.empty(rows, width))
        self.register_parameter("rows", None)
        self.register_parameter("lora_A", None)
        self.register_parameter("lora_B", None)
        self.holds_tokens = holds_tokens  # or else positions
        self.padding_id: int | None = None  # a token whose lookup gives no gradient

    def forward(self, numbers: Tensor) -> Tensor:
        x = F.embedding(numbers, self.weight, self.padding_id)
        if self.rows is not None:
            is_row = numbers[:, None] == self.row_ids  # [T, K]
            x = torch.where(is_row.any(1, keepdim=True), is_row.float() @ self.rows, x)
        if self.lora_A is None or self.lora_B is None:
            return x
        return x + self.scale * F.embedding(numbers, self.lora_B, self.padding_id) @ self.lora_A

    def table(self, dtype: torch.dtype) -> Tensor:
        """With the trained rows, and without the adapter."""
        weight = self.weight.to(dtype)
        return weight if self.rows is None else weight.index_copy(0, self.row_ids, self.rows.to(dtype))

    def adapter_weights(self) -> list[nn.Parameter]:
        return [weight for weight in (self.rows, self.lora_A, self.lora_B) if weight is not None]

    def merged(self) -> Tensor:
        table = self.table(torch.float32)
        if self.lora_A is None or self.lora_B is None:
            return table
        return torch.addmm(table, self.lora_B, self.lora_A, alpha=self.scale)

    def is_tied_to(self, other: "Embedding") -> bool:
        """Whether the two stay equal, whatever is learnt."""
        shared = [getattr(self, name) is getattr(other, name) for name in ("weight", "rows", "lora_A", "lora_B")]
        return all(shared) and self.scale == other.scale


@dataclass
class Adapter:
    """What is trained. Names are Hugging Face's, in full."""

    r: int  # 0: all weights, and no adapter
    alpha: float
    dropout: float
    rslora: bool
    layers: list[str]  # that get an A and a B
    modules: list[str] = field(default_factory=list)  # that are trained in full
    tokens: list[int] = field(default_factory=list)  # whose rows of the embedding and the head are trained
    rank_pattern: dict[str, int] = field(default_factory=dict)  # r for the layers whose names end in a match
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    dora: bool = field(default=False, kw_only=True)  # each of `layers` gets a magnitude too
    # Only adapters from PEFT have the rest.
    tokens_by_table: dict[str, list[int]] = field(default_factory=dict)  # where they are not `tokens`
    unties: bool = False  # a tied embedding and head are trained apart
    frozen_tables: str = ""  # a checksum of those that it brings in place of the base's

    @property
    def scale(self) -> float:
        return self._scale(self.alpha, self.r)

    def rank_of(self, layer: str) -> int:
        return int(_by_pattern(self.rank_pattern, layer, self.r))

    def scale_of(self, layer: str) -> float:
        return self._scale(_by_pattern(self.alpha_pattern, layer, self.alpha), self.rank_of(layer))

    def _scale(self, alpha: float, r: int) -> float:
        return alpha / math.sqrt(r) if self.rslora else alpha / r

    def tokens_of(self, table: str) -> list[int]:
        return self.tokens_by_table.get(table, self.tokens)

    def fingerprint(self) -> str:
        """Checkpoints store this, and a run goes on only with the same."""
        if not self.r:
            return "none"
        parts = [*self.layers, *self.modules, *map(str, self.tokens)]
        if self.rank_pattern or self.alpha_pattern:
            parts += [f"{self.rank_of(layer)}:{self.scale_of(layer):.6g}" for layer in self.layers]
        parts += [str(extra) for extra in (self.tokens_by_table, self.unties, self.frozen_tables) if extra]
        checksum = zlib.crc32(" ".join(parts).encode())
        kind = ", DoRA" if self.dora else ""
        return f"rank {self.r}, scale {self.scale:.6g}, layers {checksum:08x}{kind}"


def _by_pattern(patterns: Mapping[str, float], layer: str, default: float) -> float:
    """As in PEFT, the first regular expression that matches the name's last parts decides."""
    for pattern, value in patterns.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return value
    return default


def match_targets(names: Iterable[str], targets: Sequence[str], flag: str = "--lora.targets") -> list[str]:
    """As in PEFT, a target is a module's name or its last parts. With none given, all match."""
    names = list(names)
    targets = [target for target in ",".join(targets).split(",") if target]
    if targets in ([], ["all-linear"]):
        return names
    chosen = set()
    for target in targets:
        found = {name for name in names if name == target or name.endswith(f".{target}")}
        if not found:
            known = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
            hint = suggestion(target, known)
            raise InputError(f"{flag} {target} matches no layer.{hint} There are: {' '.join(known)}.")
        chosen |= found
    return [name for name in names if name in chosen]


def adaptable(modules: Mapping[str, nn.Module]) -> dict[str, Adaptable]:
    return {name: module for name, module in modules.items() if isinstance(module, Adaptable)}


def linears(modules: Mapping[str, nn.Module]) -> dict[str, Linear]:
    return {name: module for name, module in modules.items() if isinstance(module, Linear)}


def stacks(modules: Mapping[str, nn.Module]) -> dict[str, Stack]:
    return {name: module for name, module in modules.items() if isinstance(module, Stack)}


def projections(modules: Mapping[str, nn.Module]) -> dict[str, Linear | Stack]:
    """The linear layers and the stacks."""
    return {name: module for name, module in modules.items() if isinstance(module, Linear | Stack)}


def tables(modules: Mapping[str, nn.Module]) -> dict[str, Embedding]:
    """The embeddings and the head among these."""
    return {name: module for name, module in modules.items() if isinstance(module, Embedding)}


def inject(modules: Mapping[str, nn.Module], adapter: Adapter, seed: int) -> None:
    """Makes trainable all that `adapter` names. `modules` are those with weights, by their Hugging Face names."""
    _add_adapters(adaptable(modules), adapter, seed)
    if adapter.dora:
        by_name = linears(modules)
        for name in adapter.layers:
            by_name[name].add_magnitude()
    trained_in_full = adapter.modules if adapter.r else list(modules)
    if adapter.unties:
        for name, table in tables(modules).items():
            if name in trained_in_full:
                table.weight = frozen(table.weight.data)  # a Parameter of its own
    for name in trained_in_full:
        modules[name].requires_grad_()
    _add_token_rows(tables(modules), adapter)


def _add_adapters(layers: Mapping[str, Adaptable], adapter: Adapter, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)  # on the CPU: the same A on every rank and device
    first_with_weight: dict[Tensor, Adaptable] = {}
    for name in adapter.layers:
        layer = layers[name]
        target = name + (layer.peft_parameter or "")
        layer.add_adapter(adapter.rank_of(target), adapter.scale_of(target), adapter.dropout, generator)
        if layer.is_table and not adapter.unties:  # a tied head shares its embedding's adapter
            first = first_with_weight.setdefault(layer.weight, layer)
            layer.lora_A = first.lora_A
            layer.lora_B = first.lora_B


def _add_token_rows(by_name: Mapping[str, Embedding], adapter: Adapter) -> None:
    shared: dict[tuple[int, ...], nn.Parameter] = {}  # a tied head shares its embedding's rows
    for name, table in by_name.items():
        tokens = adapter.tokens_of(name)
        if tokens and table.holds_tokens and not table.weight.requires_grad:
            table.register_buffer("row_ids", torch.tensor(tokens), persistent=False)
            rows = nn.Parameter(table.weight[tokens].float())
            table.rows = shared.setdefault((id(table.weight), *tokens), rows)
