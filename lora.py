"""Adapters, the frozen layers that carry them (dense, or quantised to 4 or 8 bits), and AdamW for what is trained.

An adapted layer computes x Wᵀ + scale · dropout(x) Aᵀ Bᵀ. Whatever is trained stays fp32, and is cast
where it is used. fused.project is the same with a hand-written backward.
"""

import math
import re
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loratrain import InputError, suggestion
from loratrain.fused.launching import UsesKernels
from loratrain.fused.products import linear as linear
from loratrain.fused.products import product
from loratrain.fused.quantised import dequantise as dequantise
from loratrain.fused.quantised import quantise as quantise
from loratrain.fused.quantised import quantised_product


def frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


class Linear(nn.Module, UsesKernels):
    """A linear layer, with or without an adapter.

    Quantised, `weight` holds the codes as flat bytes, which FSDP and ZeRO-3 shard like any other parameter,
    and every rank keeps all the scales. It is dequantised for each product, in backward again.
    """

    lora_A: nn.Parameter | None  # [r, in]
    lora_B: nn.Parameter | None  # [out, r]

    def __init__(self, in_features: int, out_features: int, bias: bool, transposed: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.transposed = transposed  # Hugging Face stores this weight as [in, out]
        self.weight = frozen(torch.empty(out_features, in_features))
        self.bias = frozen(torch.empty(out_features)) if bias else None
        self.register_parameter("lora_A", None)
        self.register_parameter("lora_B", None)
        self.scale, self.dropout = 0.0, 0.0
        self.quant, self.double_quant, self.scale_count = "none", True, 0  # `materialise` quantises
        self.compute_dtype: torch.dtype | None = None
        self.triton = False  # our kernel dequantises, and not bitsandbytes

    def forward(self, x: Tensor) -> Tensor:
        # Autograd would keep a cast or dequantised W, whole and unsharded, for every layer.
        converts = self.weight.dtype != x.dtype and torch.is_grad_enabled()
        y: Tensor = (
            checkpoint(self.base, x, use_reentrant=False, preserve_rng_state=False) if converts else self.base(x)
        )
        if self.lora_A is None or self.lora_B is None:
            return y
        mask = self.dropout_mask(x)
        low = F.linear(x if mask is None else x * mask, self.lora_A.to(x.dtype))
        return y + F.linear(low, self.lora_B.to(x.dtype)) * self.gain(mask)

    def base(self, x: Tensor) -> Tensor:
        dtype = self.compute_dtype or x.dtype
        return F.linear(x.to(dtype), self.dense(dtype), None if self.bias is None else self.bias.to(dtype)).to(x.dtype)

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.quant == "none":
            return self.weight.to(dtype)
        return dequantise(self.weight, self.scales(), self.quant, (self.out_features, self.in_features), dtype)

    def merged(self) -> Tensor:
        """W + scale · B A in fp32, where W is what the adapter was trained against."""
        if self.quant == "none" or self.scale_count:
            weight = self.dense(torch.float32)
        else:
            codes, scales = quantise(self.weight, self.quant, self.double_quant, self.weight.device)
            weight = dequantise(codes, scales, self.quant, (self.out_features, self.in_features), torch.float32)
        return weight if self.lora_A is None or self.lora_B is None else weight + self.scale * self.lora_B @ self.lora_A

    def dropout_mask(self, x: Tensor) -> Tensor | None:
        return torch.rand(x.shape, device=x.device) >= self.dropout if self.training and self.dropout else None

    def gain(self, mask: Tensor | None) -> float:
        return self.scale if mask is None else self.scale / (1 - self.dropout)

    def take_codes(self, codes: Tensor, scales: Sequence[Tensor]) -> None:
        self.weight, self.scale_count = frozen(codes.flatten().view(torch.uint8)), len(scales)
        for number, values in enumerate(scales):
            self.register_buffer(f"scales_{number}", values, persistent=False)

    def scales(self) -> list[Tensor]:
        return [getattr(self, f"scales_{number}") for number in range(self.scale_count)]

    def is_doubly_quantised(self) -> bool:
        return self.scale_count > 1 if self.scale_count else self.double_quant

    def kernels_wanted(self) -> set[str]:
        return {"dequantise"} if self.quant in ("nf4", "fp4") else set()

    def use_kernels(self, names: Collection[str]) -> None:
        self.triton = not self.kernels_wanted().isdisjoint(names)

    # The frozen half of fused.project. The weight is handed in: backward must use the one it saved.

    def base_forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._forward_onto(x, weight, None)

    def add_base_forward(self, x: Tensor, weight: Tensor, add_to: Tensor | None) -> Tensor:
        """add_to + base_forward, within the one product unless a subclass has a base_forward of its own."""
        if type(self).base_forward is Linear.base_forward:
            return self._forward_onto(x, weight, add_to)
        y = self.base_forward(x, weight)
        return y if add_to is None else add_to.add_(y)

    def base_backward(self, grad: Tensor, weight: Tensor, add_to: Tensor | None) -> Tensor:
        if self.quant == "none":
            return product(grad, weight, add_to)
        return self._quantised_product(grad, weight, add_to, forward=False)

    def _forward_onto(self, x: Tensor, weight: Tensor, add_to: Tensor | None) -> Tensor:
        is_dense = self.quant == "none"
        y = product(x, weight.T, add_to) if is_dense else self._quantised_product(x, weight, add_to, forward=True)
        return y if self.bias is None else y.add_(self.bias)

    def _quantised_product(self, x: Tensor, codes: Tensor, add_to: Tensor | None, *, forward: bool) -> Tensor:
        width, dtype = self.out_features if forward else self.in_features, self.compute_dtype or x.dtype
        return quantised_product(
            x, codes, self.scales(), self.quant, width, dtype, forward=forward, triton=self.triton, add_to=add_to
        )


class Embedding(nn.Module):
    """A table, of which some rows may be trained while the rest stays frozen. An adapter adds scale · B A to it."""

    rows: nn.Parameter | None  # [K, width], in place of those at `row_ids`
    row_ids: Tensor
    lora_A: nn.Parameter | None  # [r, width], as a head has it, so that a tied pair can share one adapter
    lora_B: nn.Parameter | None  # [tokens, r]
    is_head = False

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = frozen(torch.empty(rows, width))
        for name in ("rows", "lora_A", "lora_B"):
            self.register_parameter(name, None)
        self.scale, self.dropout = 0.0, 0.0  # only a head drops inputs
        self.padding_id: int | None = None  # a token whose lookup gives no gradient

    def forward(self, numbers: Tensor) -> Tensor:
        x = F.embedding(numbers, self.weight, self.padding_id)
        if self.rows is not None:
            chosen = numbers[:, None] == self.row_ids  # [T, K]
            x = torch.where(chosen.any(1, keepdim=True), chosen.float() @ self.rows, x)
        if self.lora_A is None or self.lora_B is None:
            return x
        return x + self.scale * F.embedding(numbers, self.lora_B, self.padding_id) @ self.lora_A

    def table(self, dtype: torch.dtype) -> Tensor:
        """With the trained rows, and without the adapter."""
        weight = self.weight.to(dtype)
        return weight if self.rows is None else weight.index_copy(0, self.row_ids, self.rows.to(dtype))

    def merged(self) -> Tensor:
        table = self.table(torch.float32)
        if self.lora_A is None or self.lora_B is None:
            return table
        return torch.addmm(table, self.lora_B, self.lora_A, alpha=self.scale)

    def is_tied_to(self, other: "Embedding") -> bool:
        """Whether the two stay equal, whatever is learnt."""
        shared = [getattr(self, name) is getattr(other, name) for name in ("weight", "rows", "lora_A", "lora_B")]
        return all(shared) and self.scale == other.scale


# --- Loading ---------------------------------------------------------------------------------------


def stored_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if weight.requires_grad else dtype if weight.is_floating_point() else weight.dtype


def materialise(modules: Iterable[nn.Module], dtype: torch.dtype, device: torch.device, home: torch.device) -> None:
    """Brings these modules' own weights from their mapped files into memory: quantised on `device`, kept on `home`."""
    done: set[Tensor] = set()
    for module in modules:
        if isinstance(module, Linear) and module.quant != "none" and not module.scale_count:
            module.take_codes(*quantise(module.weight, module.quant, module.double_quant, device))
        for weight in set(module.parameters(recurse=False)) - done:
            weight.data = weight.data.to(
                home, stored_dtype(weight, dtype), copy=True, memory_format=torch.contiguous_format
            )
            done.add(weight)
        for name, values in module.named_buffers(recurse=False):
            setattr(module, name, values.to(home, copy=True))


# --- Adapters --------------------------------------------------------------------------------------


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
    # Only adapters from PEFT have the rest.
    rank_pattern: dict[str, int] = field(default_factory=dict)  # r for the layers whose names end in a match
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    tokens_by_table: dict[str, list[int]] = field(default_factory=dict)  # where they are not `tokens`
    unties: bool = False  # a tied embedding and head are trained apart
    frozen_tables: str = ""  # a checksum of those that it brings in place of the base's

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.r) if self.rslora else self.r)

    def rank_of(self, layer: str) -> int:
        return int(_by_pattern(self.rank_pattern, layer, self.r))

    def scale_of(self, layer: str) -> float:
        alpha, r = _by_pattern(self.alpha_pattern, layer, self.alpha), self.rank_of(layer)
        return alpha / (math.sqrt(r) if self.rslora else r)

    def tokens_of(self, table: str) -> list[int]:
        return [] if table.endswith("wpe") else self.tokens_by_table.get(table, self.tokens)

    def fingerprint(self) -> str:
        if not self.r:
            return "none"
        parts = [*self.layers, *self.modules, *map(str, self.tokens)]
        if self.rank_pattern or self.alpha_pattern:
            parts += [f"{self.rank_of(layer)}:{self.scale_of(layer):.6g}" for layer in self.layers]
        parts += [str(extra) for extra in (self.tokens_by_table, self.unties, self.frozen_tables) if extra]
        return f"rank {self.r}, scale {self.scale:.6g}, layers {zlib.crc32(' '.join(parts).encode()):08x}"


def _by_pattern(patterns: Mapping[str, float], layer: str, default: float) -> float:
    """As in PEFT, the first regular expression that matches the name's last parts decides."""
    for pattern, value in patterns.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return value
    return default


def match_targets(names: Iterable[str], targets: Sequence[str], flag: str = "--lora.targets") -> list[str]:
    """As in PEFT, a target is a module's name or its last parts. With none given, all match."""
    names = list(names)
    targets = [part for target in targets for part in target.split(",") if part]
    if targets in ([], ["all-linear"]):
        return names
    chosen = set()
    for target in targets:
        found = {name for name in names if f".{name}".endswith(f".{target}")}
        if not found:
            known = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise InputError(
                f"{flag} {target} matches no layer.{suggestion(target, known)} There are: {' '.join(known)}."
            )
        chosen |= found
    return [name for name in names if name in chosen]


def inject(modules: Mapping[str, nn.Module], adapter: Adapter, seed: int) -> None:
    """Adds the adapters, and thaws what is trained in full. A fresh B is 0, so that the model starts as its base."""
    generator = torch.Generator().manual_seed(seed)  # on the CPU: the same A on every rank and device
    adapted: dict[Tensor, Linear | Embedding] = {}  # by weight
    for name in adapter.layers:
        layer = modules[name]
        assert isinstance(layer, Linear | Embedding)
        outputs, inputs = (layer.out_features, layer.in_features) if isinstance(layer, Linear) else layer.weight.shape
        r, bound = adapter.rank_of(name), inputs**-0.5
        layer.lora_A = nn.Parameter(torch.empty(r, inputs).uniform_(-bound, bound, generator=generator))
        layer.lora_B = nn.Parameter(torch.zeros(outputs, r))
        layer.scale, layer.dropout = adapter.scale_of(name), adapter.dropout
        if isinstance(layer, Embedding) and not adapter.unties:  # a tied head shares its embedding's
            first = adapted.setdefault(layer.weight, layer)
            layer.lora_A, layer.lora_B = first.lora_A, first.lora_B
    for name in adapter.modules if adapter.r else modules:
        module = modules[name]
        if adapter.unties and isinstance(module, Embedding):
            module.weight = frozen(module.weight.data)
        module.requires_grad_()
    rows: dict[tuple[int, ...], nn.Parameter] = {}  # by table and tokens, so that a tied head shares its embedding's
    for name, table in modules.items():
        tokens = adapter.tokens_of(name)
        if tokens and isinstance(table, Embedding) and not table.weight.requires_grad:
            table.register_buffer("row_ids", torch.tensor(tokens), persistent=False)
            table.rows = rows.setdefault((id(table.weight), *tokens), nn.Parameter(table.weight[tokens].float()))
