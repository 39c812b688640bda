"""Puts a base and what is trained on it together: a fresh adapter, one from --model.adapter, or a checkpoint's.

No base weight is read here. They stay mapped from their files until a backend wraps the model.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from loratrain import InputError, lora
from loratrain.families import read_architecture
from loratrain.layers.heads import Score
from loratrain.lora import Adapter
from loratrain.prepare.hub import Repository
from loratrain.prepare.origin import Head, Origin
from loratrain.pretrained import tables
from loratrain.pretrained.adapters import fresh_adapter, read_adapter
from loratrain.pretrained.names import PEFT_PREFIX, SCORE, weighted_modules
from loratrain.pretrained.network import DTYPES, Network
from loratrain.pretrained.weights import fingerprint, initialise, map_weights, mapped, skeleton, weight_files

Modules = dict[str, nn.Module]  # those with weights, by their Hugging Face names
Tensors = dict[str, Tensor]  # by their keys in a file


@dataclass
class Assembly:
    origin: Origin  # the base's files, the adapter's, the tokenizer and the flags
    head: Head | None  # the task's
    training: bool
    warn: Callable[[str], None]
    supplied: nn.Module | None = None  # by a plugin, in place of our decoder
    checkpoint: Path | None = None  # whose weights take the place of the adapter's
    revise: Callable[[Adapter, Modules, Tensors], Adapter] | None = None  # how --model.adapter is read

    @property
    def classifies(self) -> bool:
        return bool(self.head and self.head.classifies)

    def build(self) -> Network:
        origin = self.origin
        model = self.empty_model()
        modules = weighted_modules(model)
        source = origin.adapter
        if self.checkpoint and (self.checkpoint / "adapter_config.json").exists():
            source = Repository(str(self.checkpoint), "the checkpoint")

        adapter = None
        stored = mapped(self.checkpoint.glob("weights-*")) if self.checkpoint else {}
        if source:
            if self.classifies:  # another library's network keeps its head, unused
                heads = [name for name, table in lora.tables(modules).items() if not table.is_lookup]
                modules = {name: module for name, module in modules.items() if name not in heads}
            adapter, stored = self.stored_adapter(source, modules, model.shape.tied)
        elif self.training:
            adapter = self.new_adapter(modules)

        self.map_base(model, stored)
        self.choose_quantisation(modules, adapter.modules if adapter else [])
        from_files = model.shape.keeps_own_names or not (self.supplied or origin.is_blank)
        network = Network(model, model.shape, adapter, from_files, self.classifies)
        if from_files:
            self.warn_of_another_base()

        where = f"--model.adapter {source.name}" if source else str(self.checkpoint)
        if adapter and source:
            network.frozen_tables = tables.put_in(origin, model.shape, modules, adapter, stored, where, self.warn)
        if adapter:
            lora.inject(modules, adapter, origin.config.seed)
        if stored or source:
            network.start_from(stored, where)
        return network

    def empty_model(self) -> Any:
        origin = self.origin
        model: Any = self.supplied
        if model is None:
            shape = read_architecture(origin.settings, origin.base.name)
            vocabulary = origin.tokenizer.model_config.get("vocab_size", shape.vocabulary)  # with any added tokens
            model = skeleton(dataclasses.replace(shape, vocabulary=vocabulary))
        elif origin.tokenizer.trained_ids:
            raise InputError(
                "Tokens can be added only to the built-in decoder. Leave out --lora.tokens and .chat-tokens."
            )
        if origin.head and not self.classifies:
            raise InputError(f"{(origin.adapter or origin.base).name} is a classifier. Give the --task that made it.")
        if self.head:
            model.score = Score(len(self.head.labels), model.shape.width)
        if self.classifies:
            model.head = None
        return model

    def new_adapter(self, modules: Modules) -> Adapter:
        config = self.origin.config
        adapter = fresh_adapter(config, modules, self.origin.tokenizer.trained_ids)
        if not adapter.r and config.quant.type != "none":
            raise InputError("--lora.r 0 trains all weights, so none can be quantised. Use a dense model as it is.")
        return adapter

    def stored_adapter(self, source: Repository, modules: Modules, tied: bool) -> tuple[Adapter, Tensors]:
        adapter, stored = read_adapter(source, modules, self.origin.config.lora.dropout)
        if self.classifies:
            stored = tables.without_head(stored, embedding=next(iter(modules)), tied=tied)
        if self.revise:
            adapter = self.revise(adapter, modules, stored)
        trains_a_whole_table = not lora.tables(modules).keys().isdisjoint(adapter.modules)
        if set(self.origin.tokenizer.trained_ids) - set(adapter.tokens) and not trains_a_whole_table:
            raise InputError(f"{source.name} has no rows for the tokens to be trained. Merge it, and train on that.")
        return adapter, stored

    def map_base(self, model: Any, stored: Tensors) -> None:
        origin = self.origin
        if origin.is_blank:
            initialise(model, origin.config.seed)
        elif self.supplied is None:
            map_weights(model, origin.base, origin.settings.get("vocab_size", model.shape.vocabulary))
        if origin.head and model.score and PEFT_PREFIX + SCORE not in stored:  # a classifier's head is the base's own
            model.score.weight.data = mapped(weight_files(origin.base)).get(SCORE, torch.empty(0)).float()
            if len(model.score.weight) != len(origin.head.labels):
                raise InputError(
                    f"{origin.base.name} lacks a {SCORE} for its labels. Name a whole sequence classifier."
                )

    def choose_quantisation(self, modules: Modules, trained_in_full: list[str]) -> None:
        """Each layer is quantised later, as it is read."""
        flags = self.origin.config.quant
        base_is_quantised = bool(self.origin.settings.get("quantization_config"))
        for name, layer in lora.linears(modules).items():
            is_quantised = layer.scale_count > 0
            if is_quantised and name in trained_in_full:
                raise InputError(
                    f"{name} is stored quantised, so it can't be trained in full. Name the original model."
                )
            if not (is_quantised or base_is_quantised or name in trained_in_full):
                layer.quant = flags.type
                layer.double_quant = flags.double
            layer.compute_dtype = None if layer.quant == "none" else DTYPES.get(flags.compute_dtype)

    def warn_of_another_base(self) -> None:
        base = self.origin.base
        trained_on = self.origin.record.get("fingerprints", {}).get("model")
        if trained_on and trained_on != fingerprint(base, has_weights=True):
            self.warn(f"{base.name} is not, or no longer, the base that the adapter had.")
