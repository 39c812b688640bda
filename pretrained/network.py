"""A model with its adapter in, and its tensors as Hugging Face and PEFT store them."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loratrain import InputError, lora
from loratrain.lora import Adapter
from loratrain.model import Architecture
from loratrain.prepare.hub import Repository
from loratrain.prepare.origin import LabelUnits
from loratrain.pretrained.adapters import with_plain_alphas
from loratrain.pretrained.layout import Layout
from loratrain.pretrained.mapping import release
from loratrain.pretrained.names import (
    PEFT_ENDINGS,
    PEFT_PREFIX,
    SCORE,
    is_stored_transposed,
    peft_ending,
    their_key,
    their_name,
    weighted_modules,
)
from loratrain.pretrained.parameters import adapter_paths, swap_stacked
from loratrain.pretrained.tables import untied_error
from loratrain.pretrained.targets import modules_to_save, peft_targets
from loratrain.pretrained.weights import outside_blocks

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Network:
    """A weight's *name* is ours, as in `named_parameters`. Its *key* is what checkpoints and adapters call it."""

    model: Any  # a Decoder, or what a plugin supplied in its place
    shape: Architecture
    adapter: Adapter | None
    from_files: bool  # as against random, or from a plugin that has no files
    classifies: bool = False
    frozen_tables: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # that the adapter brought, by key
    layout: Layout | None = None  # of the base's files, if we mapped them
    label_units: LabelUnits = dataclasses.field(default_factory=LabelUnits, kw_only=True)  # of a task's head

    @property
    def has_adapter(self) -> bool:
        """Not where all weights are trained, or none."""
        return bool(self.adapter and self.adapter.r)

    def trainable(self, tied_too: bool = False) -> dict[str, nn.Parameter]:
        named = self.model.named_parameters(remove_duplicate=not tied_too)
        return {name: weight for name, weight in named if weight.requires_grad}

    def owner(self, name: str) -> tuple[Any, str]:
        """A weight's module, and its attribute there."""
        path, _, attribute = name.rpartition(".")
        return self.model.get_submodule(path), attribute

    def key(self, name: str) -> str:
        prefix = PEFT_PREFIX if self.has_adapter else ""
        module, attribute = self.owner(name)
        if attribute not in PEFT_ENDINGS:
            return prefix + their_key(self.shape, name)
        layer = their_name(self.shape, name.rpartition(".")[0])
        return f"{prefix}{self._adapter_paths.get(layer, layer)}.{peft_ending(module, attribute)}"

    @functools.cached_property
    def _adapter_paths(self) -> dict[str, str]:
        return adapter_paths(weighted_modules(self.model), self.adapter.layers if self.adapter else [])

    def swap_layout(self, name: str, values: Tensor) -> Tensor:
        """From our layout to the stored one, or back."""
        module, attribute = self.owner(name)
        if isinstance(module, lora.Stack) and attribute in PEFT_ENDINGS:
            return swap_stacked(module, attribute, values)
        return values.mT if is_stored_transposed(module, attribute) else values

    def scale_to_store(self, name: str, weight: Tensor) -> Tensor:
        """A regression's head is stored in the labels' units. In fp64, so that a resume gets the same bits back."""
        is_scaled = name == SCORE and not self.label_units.are_raw
        return weight.double() * self.label_units.deviation if is_scaled else weight

    def scale_to_train(self, name: str, stored: Tensor) -> Tensor:
        is_scaled = name == SCORE and not self.label_units.are_raw
        return (stored.double() / self.label_units.deviation).float() if is_scaled else stored

    def tied_names(self) -> dict[str, str]:
        """The second name of each trained weight that has two, with its first."""
        first = {weight: name for name, weight in self.trainable().items()}
        return {name: first[weight] for name, weight in self.trainable(tied_too=True).items() if name != first[weight]}

    def tied_keys(self) -> dict[str, str]:
        """PEFT wants a tied head under its own key too: that key, and the one whose tensor it repeats."""
        return {self.key(name): self.key(original) for name, original in self.tied_names().items()}

    def rest_of_adapter(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        """What an adapter's file holds beside the trained tensors, which are given by their keys."""
        rest = dict(self.frozen_tables)
        for name, original in self.tied_names().items():
            if self.owner(name)[1] == "rows":  # PEFT ties these unasked, and would warn of a second key
                continue
            ours = self.swap_layout(original, trained[self.key(original)])
            rest[self.key(name)] = self.swap_layout(name, ours).clone(memory_format=torch.contiguous_format)
        return rest

    def has_own_head(self) -> bool:
        """Whether the head is known to differ from the embedding, be the base tied or not."""
        tables = list(lora.tables(weighted_modules(self.model)).values())
        return any(not table.is_lookup and not table.is_tied_to(tables[0]) for table in tables)

    def adapter_weights(self) -> set[Tensor]:
        layers = lora.adaptable(weighted_modules(self.model)).values()
        return {weight for layer in layers for weight in layer.adapter_weights()}

    def table_weights(self) -> int | None:
        """How many of the base's values lie outside the blocks. The config alone can't tell: a file may hold a head
        that it calls tied, and another library's network may have further tables."""
        blocks = getattr(self.model, "blocks", None)
        if not isinstance(blocks, list | nn.ModuleList):  # under DDP, a plugin's network need not list its blocks
            return None
        outside = set(outside_blocks(self.model, blocks)) - self.adapter_weights()
        return sum(weight.numel() for weight in outside)

    def start_from(self, weights: dict[str, Tensor], source: str) -> None:
        """Gives each trained weight its stored values. `source` is for messages."""
        unused = dict(weights)
        trainable = self.trainable()
        of_adapters = self.adapter_weights()
        if SCORE not in trainable:  # a checkpoint's value head, which is of no use here
            unused.pop(PEFT_PREFIX + SCORE if self.has_adapter else SCORE, None)
        for name, weight in trainable.items():
            key = self.key(name)
            if name == SCORE and key not in unused:  # a new head
                continue
            stored = unused.pop(key, None)
            if (
                stored is None
                or stored.ndim < min(2, weight.ndim)
                or self.swap_layout(name, stored).shape != weight.shape
            ):
                raise InputError(f"{source}: its {key} is missing or does not fit this model. Check --model.name.")
            values = self.scale_to_train(name, self.swap_layout(name, stored))
            # A whole module may be large, so it stays mapped until it is read with the base.
            weight.data = values.float().contiguous() if weight in of_adapters else values
        for layer in lora.linears(weighted_modules(self.model)).values():
            layer.awaits_magnitude = False  # it has the stored one
        for name, original in self.tied_names().items():
            twin = unused.pop(self.key(name), None)
            if twin is not None and not torch.equal(self.swap_layout(name, twin), trainable[original]):
                raise untied_error(source)
        if unused:
            raise InputError(f"{source}: its {next(iter(unused))} does not fit this model. Check --model.name.")

    def adapter_config(self, base: Repository) -> str | None:
        """The text of PEFT's adapter_config.json. None if all weights are trained."""
        adapter = self.adapter
        if adapter is None or not adapter.r:
            return None
        adapter = with_plain_alphas(adapter)
        modules = weighted_modules(self.model)
        target_modules, target_parameters = peft_targets(modules, adapter.layers, has_tower=self.shape.has_tower)
        linears = lora.linears(modules).values()
        token_rows: dict[Tensor, str] = {}  # each with its table; a tied head is left to follow its embedding
        for name, table in lora.tables(modules).items():
            if table.rows is not None:
                token_rows.setdefault(table.rows, name)
        trained_in_part = [*adapter.layers, *token_rows.values()]
        whole = [name for name in self._trained_modules() if name not in trained_in_part]
        tied = [self.model.get_parameter(name) for name in self.tied_names()]
        settings = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self.classifies else "CAUSAL_LM",
            "base_model_name_or_path": base.location(),
            "revision": base.revision if base.pinned else None,
            "r": adapter.r,
            "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
            "rank_pattern": adapter.rank_pattern,
            "alpha_pattern": adapter.alpha_pattern,
            "lora_dropout": 0.0 if target_parameters else adapter.dropout,  # with which PEFT would refuse to load
            "use_rslora": adapter.rslora,
            "target_modules": target_modules,
            "modules_to_save": modules_to_save(modules, whole) or None,
            "trainable_token_indices": {name: adapter.tokens_of(name) for name in token_rows.values()} or None,
            "ensure_weight_tying": any(weight not in token_rows for weight in tied),  # PEFT ties rows unasked
            "fan_in_fan_out": any(layer.transposed for layer in linears),
            "bias": "none",
            "inference_mode": True,
        }
        if target_parameters:  # older versions of PEFT don't know the key
            settings["target_parameters"] = target_parameters
        if adapter.dora:
            settings["use_dora"] = True
        return json.dumps(settings, indent=2) + "\n"

    def _trained_modules(self) -> list[str]:
        """By their Hugging Face names. Not a tied head, nor a value head, which is ours alone."""
        names = [name for name in self.trainable() if name != SCORE or self.classifies]
        return list(dict.fromkeys(their_name(self.shape, name.rpartition(".")[0]) for name in names))


@torch.no_grad()
def merged(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of the model with its adapter merged in, by its Hugging Face name. A tied head is left out."""
    left_out = network.adapter_weights()
    for layer in lora.projections(weighted_modules(network.model)).values():
        left_out.update(layer.scales())
    has_own_head = network.has_own_head()
    seen: set[Tensor] = set()
    for name, weight in network.model.state_dict(keep_vars=True).items():
        module, attribute = network.owner(name)
        is_repeated = weight in seen and not (has_own_head and getattr(module, "is_table", False))
        is_value_head = name == SCORE and not network.classifies
        if weight in left_out or is_repeated or is_value_head:
            continue
        seen.add(weight)
        is_as_stored = getattr(module, "is_table", False) and not module.adapter_weights()  # gigabytes in fp32
        values = module.merged() if attribute == "weight" and hasattr(module, "merged") and not is_as_stored else weight
        yield their_key(network.shape, name), network.swap_layout(name, values.detach())
        if network.layout:
            release([weight])
