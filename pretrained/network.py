"""The base and its adapter put together, and their tensors as Hugging Face and PEFT name them."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from loratrain import InputError, lora, tuning
from loratrain.lora import Adapter, Embedding, Linear, match_targets
from loratrain.model import Architecture, Score
from loratrain.plugins import Hooks, Run
from loratrain.prepare.hub import Repository
from loratrain.pretrained import earlier_runs, tables
from loratrain.pretrained.adapters import (
    EMBEDDING_ENDINGS,
    PEFT_ENDINGS,
    PEFT_PREFIX,
    fresh_adapter,
    is_lookup,
    read_adapter,
)
from loratrain.pretrained.architectures import (
    FAMILIES,
    read_architecture,
    skeleton,
    their_key,
    their_name,
    weighted_modules,
)
from loratrain.pretrained.weights import SCORE, fingerprint, initialise, map_weights, mapped, weight_files

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Network:
    """A model with its adapters in, whose base is still mapped from its files."""

    model: Any  # a Decoder, or what a plugin supplied in its place
    shape: Architecture
    adapter: Adapter | None
    from_files: bool  # as against random, or from a plugin that has no files
    classifies: bool = False
    frozen_tables: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # that the adapter brought, by key

    def trainable(self, tied_too: bool = False) -> dict[str, nn.Parameter]:
        named = self.model.named_parameters(remove_duplicate=not tied_too)
        return {name: weight for name, weight in named if weight.requires_grad}

    def make_ready(self, run: Run, hook: Hooks, attention: str) -> None:
        """Lets the plugins at the model, and then chooses how it is computed."""
        planned = self.trainable().keys()
        hook("on_model", self.model)
        for name in self.trainable().keys() - planned if self.adapter and self.adapter.r else ():
            raise InputError(f"A plugin made {name} trainable, which no adapter would hold. Use --lora.full-modules.")
        fast = run.config.speed.fused
        self.model.configure(dtype=run.dtype, fast=fast, attention=attention, checkpoint_layers=run.checkpoint_layers)
        tuning.use_kernels(self.model, run.kernels)

    def key(self, name: str) -> str:
        """What a trainable weight is called in checkpoints and adapters."""
        owner, _, attribute = name.rpartition(".")
        prefix = PEFT_PREFIX if self.adapter and self.adapter.r else ""
        endings = EMBEDDING_ENDINGS if self.adapts_a_lookup(name) else PEFT_ENDINGS
        return f"{prefix}{their_name(self.shape, owner)}.{endings.get(attribute, attribute)}"

    def adapts_a_lookup(self, name: str) -> bool:
        owner, _, attribute = name.rpartition(".")
        return attribute in EMBEDDING_ENDINGS and is_lookup(self.model.get_submodule(owner))

    def swap_layout(self, name: str, values: Tensor) -> Tensor:
        """From our layout to the stored one, or back."""
        owner, _, attribute = name.rpartition(".")
        transposed = getattr(self.model.get_submodule(owner), "transposed", False)
        return values.T if (attribute == "weight" and transposed) or self.adapts_a_lookup(name) else values

    def tied_keys(self) -> dict[str, str]:
        """PEFT wants a tied head under its own key too: that key, and the one whose tensor it repeats."""
        return {self.key(name): self.key(original) for name, original in self.tied_names().items()}

    def tied_names(self) -> dict[str, str]:
        first = {weight: name for name, weight in self.trainable().items()}
        return {name: first[weight] for name, weight in self.trainable(tied_too=True).items() if name != first[weight]}

    def rest_of_adapter(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        """What an adapter's file holds beside the trained tensors, which are given by their keys."""
        rest = dict(self.frozen_tables)
        for name, original in self.tied_names().items():
            values = self.swap_layout(name, self.swap_layout(original, trained[self.key(original)]))
            rest[self.key(name)] = values.clone(memory_format=torch.contiguous_format)
        return rest

    def has_own_head(self) -> bool:
        """Whether the head is known to differ from the embedding, be the base tied or not."""
        found = list(tables.tables_among(weighted_modules(self.model)).values())
        return any(table.is_head and not table.is_tied_to(found[0]) for table in found)

    def start_from(self, weights: dict[str, Tensor], source: str) -> None:
        weights, trainable = dict(weights), self.trainable()
        if SCORE not in trainable:  # a checkpoint's value head, which is of no use here
            weights.pop(self.key(SCORE), None)
        for name, weight in trainable.items():
            values = weights.pop(self.key(name), weight if name == SCORE else None)
            if values is None or values.ndim != weight.ndim or self.swap_layout(name, values).shape != weight.shape:
                raise InputError(
                    f"{source}: its {self.key(name)} is missing or does not fit this model. Check --model.name."
                )
            values = self.swap_layout(name, values)
            weight.data = values if name.endswith(("weight", "bias")) else values.float().contiguous()
        for name, original in self.tied_names().items():
            twin = weights.pop(self.key(name), None)
            if twin is not None and not torch.equal(self.swap_layout(name, twin), trainable[original]):
                raise tables.untied_error(source)
        if weights:
            raise InputError(f"{source}: its {next(iter(weights))} does not fit this model. Check --model.name.")

    def adapter_config(self, base: Repository) -> str | None:
        """The text of PEFT's adapter_config.json. None if all weights are trained."""
        if not (adapter := self.adapter) or not adapter.r:
            return None
        modules = weighted_modules(self.model)
        short = sorted({layer.rpartition(".")[2] for layer in adapter.layers})
        in_every_block = bool(short) and match_targets(modules, short) == adapter.layers
        names = [name for name in self.trainable() if name != SCORE or self.classifies]
        trained = {name: their_name(self.shape, name.rpartition(".")[0]) for name in names}
        with_rows = [module for name, module in trained.items() if name.endswith(".rows")]
        whole = [module for module in dict.fromkeys(trained.values()) if module not in (*adapter.layers, *with_rows)]
        settings = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self.classifies else "CAUSAL_LM",
            "base_model_name_or_path": base.location(),
            "revision": base.revision if base.pinned else None,
            "r": adapter.r,
            "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
            "rank_pattern": adapter.rank_pattern,
            "alpha_pattern": adapter.alpha_pattern,
            "lora_dropout": adapter.dropout,
            "use_rslora": adapter.rslora,
            "target_modules": short if in_every_block else adapter.layers,
            "modules_to_save": whole or None,
            "trainable_token_indices": {module: adapter.tokens_of(module) for module in with_rows} or None,
            "ensure_weight_tying": any(key.endswith(".weight") for key in self.tied_keys()),
            "fan_in_fan_out": any(getattr(module, "transposed", False) for module in modules.values()),
            "bias": "none",
            "inference_mode": True,
        }
        return json.dumps(settings, indent=2) + "\n"


def assemble(run: Run, hook: Hooks, checkpoint: Path | None = None, training: bool = True) -> Network:
    """The base and what is trained on it: fresh, from --model.adapter, or from a checkpoint. Reads no base weight."""
    config, origin = run.config, run.origin
    tokenizer, supplied = origin.tokenizer, hook("build_model")
    if "gemma" in str(origin.settings.get("model_type")) and (config.precision, run.dtype) == ("auto", torch.float16):
        raise InputError("Gemma's activations overflow in fp16, and this card has no bf16. Use --precision fp32.")
    uses_bitsandbytes = config.quant.type in ("nf4", "fp4") or (training and config.optim.type == "adamw8bit")
    if uses_bitsandbytes and run.device.type == "cuda":
        from loratrain.fused import bnb

        bnb.require_its_library()
    vocabulary = tokenizer.model_config.get("vocab_size", 0)
    if supplied and tokenizer.trained_ids:
        raise InputError("Tokens can be added only to the built-in decoder. Leave out --lora.tokens and .chat-tokens.")
    model = (
        supplied[0]
        if supplied
        else skeleton(dataclasses.replace(read_architecture(origin.settings, origin.base.name), vocabulary=vocabulary))
    )
    head = config.objective.head(run) if training else origin.head
    classifies = bool(head and head.classifies)
    if origin.head and not classifies:
        raise InputError(f"{(origin.adapter or origin.base).name} is a classifier. Give the --task that made it.")
    if head:
        model.score, model.head = Score(len(head.labels), model.shape.width), None if classifies else model.head
    modules, source = weighted_modules(model), origin.adapter
    if checkpoint and (checkpoint / "adapter_config.json").exists():
        source = Repository(str(checkpoint), "the checkpoint")
    adapter, start = None, mapped(checkpoint.glob("weights-*")) if checkpoint else {}
    if source:
        if classifies:  # a network of another make keeps its head, unused
            modules = {name: module for name, module in modules.items() if not getattr(module, "is_head", False)}
        adapter, start = read_adapter(source, modules, config.lora.dropout)
        if classifies:
            start = tables.without_head(start, next(iter(modules)), model.shape.tied)
        if training and not checkpoint:
            adapter = earlier_runs.as_begun(run, adapter, modules, start)
        in_full = any(isinstance(modules[name], Embedding) for name in adapter.modules)
        if set(tokenizer.trained_ids) - set(adapter.tokens) and not in_full:
            raise InputError(f"{source.name} has no rows for the tokens to be trained. Merge it, and train on that.")
    elif training:
        adapter = fresh_adapter(config, modules, tokenizer.trained_ids)
        if not adapter.r and config.quant.type != "none":
            raise InputError("--lora.r 0 trains all weights, so none can be quantised. Use a dense model as it is.")

    if origin.is_blank:
        initialise(model, config.seed)
    elif not supplied:
        map_weights(model, origin.base, origin.settings.get("vocab_size", vocabulary))
    if origin.head and model.score and PEFT_PREFIX + SCORE not in start:  # the base's own
        model.score.weight.data = mapped(weight_files(origin.base)).get(SCORE, torch.empty(0)).float()
        if len(model.score.weight) != len(origin.head.labels):
            raise InputError(f"{origin.base.name} lacks a {SCORE} for its labels. Name a whole sequence classifier.")
    for name, layer in modules.items():
        if not isinstance(layer, Linear):
            continue
        if adapter and name in adapter.modules and layer.scale_count:
            raise InputError(f"{name} is stored quantised, so it can't be trained in full. Name the original model.")
        if not (
            layer.scale_count or origin.settings.get("quantization_config") or (adapter and name in adapter.modules)
        ):
            layer.quant, layer.double_quant = config.quant.type, config.quant.double
        layer.compute_dtype = DTYPES.get(config.quant.compute_dtype) if layer.quant != "none" else None
    from_files = model.shape.family not in FAMILIES or not (supplied or origin.is_blank)
    network = Network(model, model.shape, adapter, from_files, classifies)
    trained_on = origin.record.get("fingerprints", {}).get("model")
    if trained_on and network.from_files and trained_on != fingerprint(origin.base, True) and not run.rank:
        print(f"warning: {origin.base.name} is not, or no longer, the base that the adapter had.", file=sys.stderr)
    if adapter and source:
        network.frozen_tables = tables.put_in(run, modules, adapter, start, f"--model.adapter {source.name}")
        if training and not checkpoint and not run.rank:  # for each checkpoint, whatever becomes of the file
            network.frozen_tables = {key: values.clone() for key, values in network.frozen_tables.items()}
    if adapter:
        lora.inject(modules, adapter, config.seed)
    if start or source:
        network.start_from(start, f"--model.adapter {source.name}" if source else str(checkpoint))
    return network


@torch.no_grad()
def merged(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of the model with its adapter merged in, by its Hugging Face name. A tied head is left out."""
    seen, has_own_head = set(), network.has_own_head()
    for name, weight in network.model.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        module = network.model.get_submodule(owner)
        is_repeated = weight in seen and not (has_own_head and isinstance(module, Embedding))
        if attribute not in PEFT_ENDINGS and not is_repeated and (name != SCORE or network.classifies):
            values = module.merged() if attribute == "weight" and isinstance(module, Linear | Embedding) else weight
            seen.add(weight)
            yield their_key(network.shape, name), network.swap_layout(name, values.detach())
