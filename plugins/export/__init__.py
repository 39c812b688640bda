"""Writes the adapter, the merged model or both, with tokenizer and model card; and on request GGUF."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from loratrain import RunError, __version__
from loratrain.checkpoint.ownership import EXPORTS, format_folders
from loratrain.plugins import Hooks, Plugin, Run
from loratrain.plugins.export import _exports, _gguf, _processor, _servers
from loratrain.plugins.export._card import describe as describe
from loratrain.plugins.export._exports import is_of_same_step
from loratrain.plugins.export._formats import FORMATS, Result, refuse_unknown
from loratrain.plugins.export._formats import register_format as register_format
from loratrain.prepare.encoding import read_json
from loratrain.prepare.model_config import stored_format
from loratrain.prepare.rope_factor import BASE_CONFIG
from loratrain.prepare.storage import cache_root, write_json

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
    formats: tuple[str, ...] = ()
    """Further formats, which plugin files register. Each gets a folder of its name."""
    gguf: tuple[str, ...] = ()
    """Files for llama.cpp and Ollama, in gguf/: the merged model as f32, f16, bf16, q8_0, or with llama-quantize as
    q4_k_m, q5_k_m, q6_k and so on; or the adapter alone, as adapter."""

    @property
    def gguf_types(self) -> list[str]:
        return _gguf.types_in(self.gguf)

    def on_setup(self, run: Run) -> None:
        refuse_unknown(self.formats)
        if self.gguf_types:
            _gguf.check_tools(self.gguf_types, self.formats)

    def on_plan(self, run: Run) -> None:
        _processor.find(run.origin)  # by the end of the run, the Hub may be out of reach
        if run.rank == 0:
            _ = run.origin.tokenizer.sentencepiece_file  # fetched now, for the same reason
            if self.gguf_types:
                self.check_gguf(run)

    def check_gguf(self, run: Run) -> None:
        from loratrain.pretrained.assembly import Assembly

        files = self.gguf_files(run)
        if _gguf.ADAPTER in self.gguf_types:  # the run's own network has given its warnings
            files.check_adapter(Assembly(run.origin, run.task.head(run), training=True, warn=lambda _: None).build())
        files.tell_of_limits(run.log)

    def gguf_files(self, run: Run) -> _gguf.Gguf:
        head = run.task.head(run)
        classifies = bool(head and head.classifies)
        return _gguf.Gguf(self.gguf_types, run.origin, run.architecture, run.dataset.encoder, classifies)

    def write_gguf(self, run: Run, network: Network, record: dict[str, Any], complete: Path) -> None:
        from loratrain.checkpoint.folder import naming_a_full_disk

        try:
            with naming_a_full_disk(run.folder):
                self.gguf_files(run).write(run.folder, network, record, run.folder, run.log)
        except RunError as error:
            raise RunError(
                f"No GGUF was written: {error} {complete} is complete, and the next start exports again without "
                "training."
            ) from error

    def build_export(self, run: Run, checkpoint: Path) -> Path:
        from loratrain.plugins import _loading
        from loratrain.plugins.export._system_prompt import save_shared

        origin, encoder = run.origin, run.dataset.encoder
        record = _record(run, checkpoint)
        if "head" not in record:
            save_shared(run.folder, run.dataset.train, encoder)
        has_adapter = (checkpoint / "adapter_config.json").exists()
        wanted = self.folders(has_adapter)
        if "adapter" in wanted:
            with _exports.replacing(run.folder / "adapter", run.log) as folder:
                _copy_adapter(run, checkpoint, folder)
                if origin.rope_factor != 1:
                    write_json(folder / BASE_CONFIG, origin.settings)
                describe(folder, origin, encoder, record)
        if "model" in wanted or self.formats or self.gguf_types:
            network = _loading.assemble(run, Hooks(run), checkpoint)
            if "model" in wanted:
                with _exports.replacing(run.folder / "model", run.log) as folder:
                    self.write_model(folder, network, origin, encoder, record.get("head"))
                    describe(folder, origin, encoder, record)
            result = self.result(network, origin, encoder, record.get("head"), checkpoint if has_adapter else None)
            self.write_formats(run.folder, result, record, run.log)
        try:
            if self.gguf_types:  # last, so that its failure costs no other export
                self.write_gguf(run, network, record, complete=run.folder / wanted[0])
        finally:
            _discard_earlier_steps(run, record)
        if "adapter" in wanted:
            _servers.tell_of_obstacles(run.folder / "adapter", run.log)
        return run.folder / wanted[0]

    def on_export(self, run: Run, path: Path) -> None:
        if self.gguf_types and path.parent == run.folder and path.name in EXPORTS:  # and not another plugin's result
            run.log(_gguf.commands(self.gguf_types, run.folder / _gguf.FOLDER))

    def folders(self, has_adapter: bool) -> list[str]:
        if not has_adapter:
            return ["model"]
        return list(EXPORTS) if self.what == "both" else [self.what]

    def dtype_name(self, origin: Origin) -> str:
        levels = (origin.settings, origin.text_settings)  # with a tower, either may say it
        named = (level.get("dtype") or level.get("torch_dtype") for level in levels)
        unnamed = "bfloat16" if stored_format(origin.settings) in ("fp8", "mxfp4") else "float32"
        stored: str = next(filter(None, named), unnamed)
        return DTYPE_NAMES.get(self.dtype, stored)

    def write_model(
        self, folder: Path, network: Network, origin: Origin, encoder: Encoder, head: dict[str, Any] | None = None
    ) -> None:
        """Merges in fp32 into the base as training saw it, dequantised if it was quantised, a tensor at a time."""
        from loratrain.pretrained.saving import write_weights

        result = self.result(network, origin, encoder, head, adapter=None)
        write_weights(folder, result.tensors(), SHARD_BYTES)
        (folder / "config.json").write_text(json.dumps(result.config, indent=2) + "\n")
        if "auto_map" in result.config:  # the model's own code goes along
            for code in origin.base.require("config.json").parent.glob("*.py"):
                shutil.copy(code, folder)

    def result(
        self, network: Network, origin: Origin, encoder: Encoder, head: dict[str, Any] | None, adapter: Path | None
    ) -> Result:
        from loratrain.pretrained.saving import merged_config, merged_tensors

        dtype = self.dtype_name(origin)
        config = merged_config(network, origin, dtype, head)
        return Result(config, lambda: merged_tensors(network, dtype), encoder, adapter)

    def write_formats(self, parent: Path, result: Result, record: dict[str, Any], log: Callable[[str], None]) -> None:
        for name in self.formats:
            with _exports.replacing(parent / name, log) as folder:
                FORMATS[name](folder, result)
                _exports.write_format_record(folder, name, record)

    def shortfall(self, run: Run) -> str | None:
        """Of a run that has ended: why its folder does not have what these flags ask for."""
        folders = self.folders(has_adapter=run.result["fingerprints"]["adapter"] != "none")
        for name in (*folders, *self.formats):
            if damage := _exports.damage(run.folder / name, cache_root(run.config.data)):
                return damage
            if _exports.record_in(run.folder / name).get("is_built_in"):
                return f"{run.folder / name} is of --export.gguf, and not of the plugin's format"
        if "model" in folders and self.dtype != "auto":
            settings = json.loads((run.folder / "model" / "config.json").read_bytes())
            if settings.get("dtype") != self.dtype_name(run.origin):
                return f"{run.folder / 'model'} is not in {self.dtype}"
        if self.gguf_types:
            return _gguf.shortfall(self.gguf_types, run.folder / _gguf.FOLDER, cache_root(run.config.data))
        return None


def _copy_adapter(run: Run, checkpoint: Path, folder: Path) -> None:
    from loratrain.plugins import _loading

    for file in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(checkpoint / file, folder)
    if read_json(folder / "adapter_config.json")["use_rslora"]:  # in a checkpoint of version 0.1.0
        plain = _loading.assemble(run, Hooks(run), checkpoint).adapter_config(run.origin.base)
        (folder / "adapter_config.json").write_text(str(plain))
    head = run.task.head(run)
    if head and not head.classifies:
        without_value_head(folder / "adapter_model.safetensors")
    elif head and not head.units.are_raw:
        _round_head_to_fp32(folder / "adapter_model.safetensors")


def _discard_earlier_steps(run: Run, record: dict[str, Any]) -> None:
    """The exports of a shorter run, which this one has carried on."""
    for name in (*EXPORTS, *format_folders(run.folder)):
        if not is_of_same_step(_exports.record_in(run.folder / name), record):
            _exports.discard(run.folder / name, run.log)


def _record(run: Run, checkpoint: Path) -> dict[str, Any]:
    """How the result was made: the content of its loratrain.json."""
    from loratrain.checkpoint.format import read_state

    record = {
        "format_version": 1,
        "loratrain": __version__,
        "quant": asdict(run.config.quant),
        "vocabulary": run.architecture.vocabulary,
        "fingerprints": run.result["fingerprints"],
        "metrics": read_state(checkpoint, verify_files=False)["metrics"] | run.result.get("test", {}),
        "settings": run.config.saved(),
        "start": run.result.get("start", {}),
    }
    head = run.task.head(run)
    if head and head.classifies:
        record["head"] = head.settings()
    if run.origin.rope_factor != 1:
        record["rope_factor"] = run.origin.rope_factor
    return record | {"checksums": run.result.get("checksums", {})}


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


def _round_head_to_fp32(file: Path) -> None:
    import safetensors.torch

    from loratrain.pretrained import PEFT_PREFIX, SCORE

    weights = safetensors.torch.load(file.read_bytes())
    weights[PEFT_PREFIX + SCORE] = weights[PEFT_PREFIX + SCORE].float()
    file.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))


def without_value_head(file: Path) -> None:
    import safetensors.torch

    from loratrain.pretrained import PEFT_PREFIX, SCORE

    weights = safetensors.torch.load(file.read_bytes())
    del weights[PEFT_PREFIX + SCORE]
    file.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
