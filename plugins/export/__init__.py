"""Writes the adapter, the merged model, or both, each with its tokenizer and a model card."""

from __future__ import annotations

import json
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import yaml

from loratrain import RunError, __version__
from loratrain.checkpoint.ownership import EXPORTS
from loratrain.plugins import Hooks, Plugin, Run
from loratrain.plugins.export import _exports
from loratrain.prepare.storage import cache_root, write_json
from loratrain.redaction import safe_settings

if TYPE_CHECKING:
    from loratrain.prepare.examples import Encoder
    from loratrain.prepare.origin import Origin
    from loratrain.pretrained import Network

SHARD_BYTES = 2**29  # of one file, which is all that merging holds in memory
DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass
class Export(Plugin):
    """Writes adapter/ and model/ in the run folder."""

    what: Literal["adapter", "model", "both"] = "adapter"
    """model is the adapter merged into its base. With all weights trained, there is only that."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the model's weights. auto is what the base was stored in."""

    def folders(self, has_adapter: bool) -> list[str]:
        if not has_adapter:
            return ["model"]
        return list(EXPORTS) if self.what == "both" else [self.what]

    def dtype_name(self, origin: Origin) -> str:
        stored = origin.settings.get("dtype") or origin.settings.get("torch_dtype") or "float32"
        return DTYPE_NAMES.get(self.dtype, stored)

    def shortfall(self, run: Run) -> str | None:
        """Of a run that has ended: why its folder does not have what these flags ask for."""
        for name in self.folders(has_adapter=run.result["fingerprints"]["adapter"] != "none"):
            if damage := _exports.damage(run.folder / name, cache_root(run.config.data)):
                return damage
            if name == "model" and self.dtype != "auto":
                settings = json.loads((run.folder / name / "config.json").read_bytes())
                if settings.get("dtype") != self.dtype_name(run.origin):
                    return f"{run.folder / name} is not in {self.dtype}"
        return None

    def build_export(self, run: Run, checkpoint: Path) -> Path:
        from loratrain import pretrained
        from loratrain.checkpoint.format import read_state

        origin, encoder = run.origin, run.dataset.encoder
        record: dict[str, Any] = {"format_version": 1, "loratrain": __version__, "quant": asdict(run.config.quant)}
        record |= {"vocabulary": run.architecture.vocabulary, "fingerprints": run.result["fingerprints"]}
        record |= {"metrics": read_state(checkpoint, False)["metrics"] | run.result.get("test", {})}
        record |= {"settings": run.config.saved(), "start": run.result.get("start", {})}
        record |= {"head": head.settings()} if (head := run.task.head(run)) and head.classifies else {}
        record |= {"checksums": run.result.get("checksums", {})}
        wanted = self.folders(has_adapter=(checkpoint / "adapter_config.json").exists())
        for name in wanted:
            with _exports.replacing(run.folder / name, run.log) as folder:
                if name == "adapter":
                    for file in ("adapter_config.json", "adapter_model.safetensors"):
                        shutil.copy(checkpoint / file, folder)
                    if head and not head.classifies:
                        without_value_head(folder / "adapter_model.safetensors")
                else:
                    network = pretrained.assemble(run, Hooks(run), checkpoint)
                    self.write_model(folder, network, origin, encoder, record.get("head"))
                describe(folder, origin, encoder, record)
        for name in EXPORTS:
            if not is_of_same_step(_exports.record_in(run.folder / name), record):
                _exports.discard(run.folder / name, run.log)  # of a shorter run, which this one has carried on
        return run.folder / wanted[0]

    def write_model(
        self, folder: Path, network: Network, origin: Origin, encoder: Encoder, head: dict[str, Any] | None = None
    ) -> None:
        """Merges in fp32 into the base as training saw it, dequantised if it was quantised, a tensor at a time."""
        import safetensors.torch
        import torch

        from loratrain import pretrained

        dtype_name = self.dtype_name(origin)
        shards: list[list[str]] = []
        waiting: dict[str, torch.Tensor] = {}
        total = 0

        def write_shard() -> None:
            (folder / str(len(shards))).write_bytes(safetensors.torch.save(waiting, {"format": "pt"}))
            shards.append(list(waiting))
            waiting.clear()

        for key, values in pretrained.merged(network):
            values = values.to(getattr(torch, dtype_name)) if values.is_floating_point() else values
            if dtype_name == "float16" and values.isinf().any():
                raise RunError(f"{key} has values that are too large for fp16. Give --export.dtype bf16 or fp32.")
            if waiting and sum(other.nbytes for other in waiting.values()) + values.nbytes > SHARD_BYTES:
                write_shard()
            waiting[key], total = values.contiguous(), total + values.nbytes
        write_shard()
        names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
        for number, name in enumerate(names):
            (folder / str(number)).rename(folder / (name if len(shards) > 1 else "model.safetensors"))
        if len(shards) > 1:
            places = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
            write_json(
                folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places}
            )

        settings = {key: value for key, value in origin.settings.items() if key != "quantization_config"}
        settings |= {"dtype": dtype_name, "torch_dtype": dtype_name, "vocab_size": network.shape.vocabulary}
        if network.shape.family in pretrained.FAMILIES:
            settings.pop("auto_map", None)  # its code was never fetched, and transformers needs none
            settings["tie_word_embeddings"] = not any("lm_head.weight" in keys for keys in shards)
        elif network.has_own_head():
            settings["tie_word_embeddings"] = False
        if origin.is_blank:
            settings |= dict.fromkeys(("bos_token_id", "eos_token_id"), encoder.tokenizer.eos)
        if head:
            family = (settings.get("architectures") or ["GPT2"])[0]
            settings |= head | {"architectures": [re.split("For|LMHead", family)[0] + "ForSequenceClassification"]}
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        for code in origin.base.require("config.json").parent.glob("*.py") if "auto_map" in settings else ():
            shutil.copy(code, folder)


def reason_to_export(run: Run, ended: dict[str, Any]) -> str | None:
    """Why a run that has ended must export again, if it must. `ended` is its result, with its settings."""
    if ended["status"] == "rejected":
        return None
    if "exporting_as" in ended:
        return "its last export was not completed"
    best = run.config.saved().get("export_best")
    if best and best != ended["settings"].get("export_best"):
        return "export_best is new, or has other settings"
    exporter: Export | None = run.config.sections(Export).get("export")
    if exporter:
        return exporter.shortfall(run)
    return None if any((run.folder / name).exists() for name in EXPORTS) else "it has no adapter/ or model/"


def is_of_same_step(one: dict[str, Any], other: dict[str, Any]) -> bool:
    steps = {record.get("metrics", {}).get("step") for record in (one, other)}
    return len(steps) == 1 and one.get("fingerprints") == other.get("fingerprints")


def without_value_head(file: Path) -> None:
    import safetensors.torch

    from loratrain.pretrained import PEFT_PREFIX, SCORE

    weights = safetensors.torch.load(file.read_bytes())
    del weights[PEFT_PREFIX + SCORE]
    file.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))


def describe(folder: Path, origin: Origin, encoder: Encoder, record: dict[str, Any]) -> None:
    """All that goes beside the weights."""
    from loratrain.prepare.origin import RECORD

    if "settings" in record:  # which an earlier version may have saved
        record = record | {"settings": safe_settings(record["settings"])}
    encoder.tokenizer.save(folder, {name: template.source for name, template in encoder.templates.items()})
    is_adapter, classifies = (folder / "adapter_config.json").exists(), "head" in record
    loader = "peft.AutoPeftModelFor" if is_adapter else "transformers.AutoModelFor"
    if classifies:
        usage = (
            f"model = {loader}SequenceClassification.from_pretrained(THIS_FOLDER{', id2label=names' * is_adapter})\n"
        )
        usage = 'names = json.load(open(f"{THIS_FOLDER}/loratrain.json"))["head"]["id2label"]\n' * is_adapter + usage
    else:
        generation = origin.base.json("generation_config.json")
        generation = {key: value for key, value in generation.items() if key != "_from_model_config"}
        generation["eos_token_id"] = sorted(encoder.stop_tokens())
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
        usage = f"model = {loader}CausalLM.from_pretrained(THIS_FOLDER)\n"
        usage += "model.generation_config = transformers.GenerationConfig.from_pretrained(THIS_FOLDER)\n" * is_adapter

    header = {"library_name": "peft" if is_adapter else "transformers"}
    header |= {"pipeline_tag": "text-classification" if classifies else "text-generation"}
    if not origin.base.folder.is_dir() and "model.name" not in origin.config.as_typed:
        header["base_model"] = origin.base.name
    parts = [
        f"---\n{yaml.safe_dump(header | {'tags': ['loratrain']})}---",
        f"# {'A LoRA adapter' if is_adapter else 'A model'} from loratrain",
        f"```python\n{usage}```",
    ]
    if is_adapter and (kind := record["quant"]["type"]) != "none":
        parts.append(f"It was trained on a base in {kind}. `loratrain merge` merges it into that same base.")
    for title in ("metrics", "fingerprints", "settings"):
        if record.get(title):
            text = yaml.safe_dump(record[title], sort_keys=False, allow_unicode=True)
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))  # longer than any in the notes
            parts.append(f"## {title.capitalize()}\n\n{fence}yaml\n{text}{fence}")
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    if "format_version" in record:  # an adapter from elsewhere has none
        write_json(folder / RECORD, record | {"files": _exports.checksums(folder)})
