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
from loratrain.model import Architecture
from loratrain.prepare.hub import Repository
from loratrain.prepare.model_config import stored_format
from loratrain.prepare.origin import Head, Origin
from loratrain.pretrained import tables
from loratrain.pretrained.adapters import expert_notices, fresh_adapter, read_adapter
from loratrain.pretrained.layout import Layout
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
    notice: Callable[[str], None] | None = None  # for a run that trains; `warn` if there is none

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

        layout = self.map_base(model, stored)
        self.choose_quantisation(modules, adapter.modules if adapter else [])
        from_files = model.shape.keeps_own_names or not (self.supplied or origin.is_blank)
        network = Network(model, model.shape, adapter, from_files, self.classifies, layout=layout)
        if self.head:
            network.label_units = self.head.units
        if from_files:
            self.warn_of_another_base()
        if self.training and adapter and not self.checkpoint:
            notices = self.base_notices(model.shape) + expert_notices(origin.config, origin.settings, modules, adapter)
            for text in notices:
                (self.notice or self.warn)(text)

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
            model.score = Score(len(self.head.labels), model.shape.width, self.head.units)
        if self.classifies:
            model.head = None
        return model

    def new_adapter(self, modules: Modules) -> Adapter:
        config = self.origin.config
        adapter = fresh_adapter(config, modules, self.origin.tokenizer.trained_ids)
        if not adapter.r and config.quant.type != "none":
            raise InputError("--lora.r 0 trains all weights, so none can be quantised. Use a dense model as it is.")
        if not adapter.r and stored_format(self.origin.settings) == "mxfp4":
            raise InputError(
                f"--lora.r 0 trains all weights, and the experts of {self.origin.base.name} are in MXFP4. "
                "Train an adapter, or name a dense copy, such as one that --export.what model has written."
            )
        return adapter

    def stored_adapter(self, source: Repository, modules: Modules, tied: bool) -> tuple[Adapter, Tensors]:
        adapter, stored = read_adapter(source, modules, self.origin.config.lora.dropout, self.warn)
        if self.classifies:
            stored = tables.without_head(stored, embedding=next(iter(modules)), tied=tied)
        if self.revise:
            adapter = self.revise(adapter, modules, stored)
        trains_a_whole_table = not lora.tables(modules).keys().isdisjoint(adapter.modules)
        if set(self.origin.tokenizer.trained_ids) - set(adapter.tokens) and not trains_a_whole_table:
            raise InputError(f"{source.name} has no rows for the tokens to be trained. Merge it, and train on that.")
        return adapter, stored

    def map_base(self, model: Any, stored: Tensors) -> Layout | None:
        origin = self.origin
        layout = None
        if origin.is_blank:
            initialise(model, origin.config.seed)
        elif self.supplied is None:
            layout = map_weights(model, origin.base, origin.text_settings.get("vocab_size", model.shape.vocabulary))
        if origin.head and model.score and PEFT_PREFIX + SCORE not in stored:  # a classifier's head is the base's own
            weight = mapped(weight_files(origin.base)).get(SCORE, torch.empty(0))
            model.score.weight.data = weight.float() / origin.head.units.deviation
            if len(model.score.weight) != len(origin.head.labels):
                raise InputError(
                    f"{origin.base.name} lacks a {SCORE} for its labels. Name a whole sequence classifier."
                )
        return layout

    def choose_quantisation(self, modules: Modules, trained_in_full: list[str]) -> None:
        """Each layer is quantised later, as it is read."""
        flags = self.origin.config.quant
        is_from_bitsandbytes = stored_format(self.origin.settings) == "bitsandbytes"
        linears = lora.linears(modules)
        for name, layer in lora.projections(modules).items():
            # What bitsandbytes was told to leave dense stays so. Stacks it leaves only since it doesn't know them.
            stays_dense = not layer.can_quantise or (is_from_bitsandbytes and name in linears)
            is_quantised = layer.scale_count > 0
            if is_quantised and name in trained_in_full:
                raise InputError(
                    f"{name} is stored quantised, so it can't be trained in full. Name the original model."
                )
            if not (is_quantised or stays_dense or name in trained_in_full):
                layer.quant = flags.type
                layer.double_quant = flags.double
            layer.compute_dtype = None if layer.quant == "none" else DTYPES.get(flags.compute_dtype)

    def base_notices(self, shape: Architecture) -> list[str]:
        settings = self.origin.settings
        name = self.origin.base.name
        notices = []
        if self.supplied is None and shape.has_tower:
            notices.append(
                f"Only the text model of {name} is trained. Its tower for images or sound is not loaded, "
                "and a merged model keeps it unchanged."
            )
        if stored_format(settings) == "fp8":
            notices.append(
                f"{name} is stored in FP8. Its weights are dequantised as they are read, and --quant.type applies "
                "after that. Activations are not quantised, and a merged model is dense."
            )
        if stored_format(settings) == "mxfp4":
            notices.append(
                f"The experts of {name} stay in MXFP4, so --quant.type applies only to its other layers. "
                "A merged model is dense."
            )
        return notices

    def warn_of_another_base(self) -> None:
        base = self.origin.base
        trained_on = self.origin.record.get("fingerprints", {}).get("model")
        if trained_on and trained_on != fingerprint(base, has_weights=True):
            self.warn(f"{base.name} is not, or no longer, the base that the adapter had.")
