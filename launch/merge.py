"""`loratrain merge`: an adapter and its base as one model that transformers loads, and on request llama.cpp."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain import InputError, pretrained, user_path
from loratrain.checkpoint import ownership
from loratrain.checkpoint.folder import naming_a_full_disk
from loratrain.checkpoint.identity import quantisation_of, rope_fingerprint
from loratrain.config import Config
from loratrain.launch import trained
from loratrain.plugins import Hooks, _loading, export
from loratrain.plugins.export import _exports, _gguf
from loratrain.plugins.export._formats import refuse_unknown
from loratrain.prepare.examples import Encoder
from loratrain.prepare.origin import Origin
from loratrain.prepare.storage import cache_root
from loratrain.pretrained.weights import Checksum


@dataclass
class MergeConfig(Config):
    """Merge an adapter into its base: loratrain merge RUN | ADAPTER [--output-dir FOLDER] [--export.gguf q8_0]."""


def main(argv: Sequence[str], prog: str) -> None:
    config = trained.parse_command(argv, prog, MergeConfig)
    run = trained.start(config)
    origin = run.origin
    exporter = getattr(config, "export", export.Export())  # the run may have been made --without export
    types = exporter.gguf_types
    if types:
        _gguf.check_tools(types, exporter.formats)
    only_converts = bool(types) and origin.adapter is None  # a whole model has nothing to merge
    target = _target(config, origin, only_converts)
    parent = target.parent if trained.is_run(target.parent) and target.name == "model" else target
    network = _loading.assemble(run, Hooks(run), training=False)
    encoder = Encoder(origin.tokenizer, config.data)
    warn_of_an_edited_base(origin)
    refuse_unknown(exporter.formats)
    gguf = _gguf.Gguf(types, origin, network.shape, encoder, network.classifies) if types else None
    if gguf:
        if _gguf.ADAPTER in types:
            gguf.check_adapter(network)
        gguf.tell_of_limits(run.log)

    head = origin.head.settings() if origin.head else None
    record = origin.record | {"head": head} if origin.head else origin.record
    if origin.rope_factor != record.get("rope_factor", 1):  # the flag has overruled the adapter
        record = record | {"rope_factor": origin.rope_factor}
    if not only_converts:
        with naming_a_full_disk(target), _exports.replacing(target.resolve(), run.log) as folder:
            exporter.write_model(folder, network, origin, encoder, head)
            export.describe(folder, origin, encoder, record)
        print(f"Merged model: {target}")
    if exporter.formats:
        adapter = origin.adapter.require("adapter_config.json").parent if origin.adapter else None
        with naming_a_full_disk(parent):
            exporter.write_formats(parent, exporter.result(network, origin, encoder, head, adapter), record, run.log)
        print(f"Also: {', '.join(str(parent / name) for name in exporter.formats)}")
    if gguf:
        with naming_a_full_disk(parent):
            gguf.write(parent, network, _record_as_merged(origin, network), _run_folder(origin), run.log)
        print(_gguf.commands(types, parent / _gguf.FOLDER))


def _target(config: Config, origin: Origin, only_converts: bool) -> Path:
    """model/ beside a run's adapter/, or else --output-dir. Never a place that holds the user's own files."""
    source, name = (origin.base, "model") if only_converts else (origin.adapter, "adapter")
    if source is None:
        raise InputError("There is no adapter to merge. Name a run folder or an adapter: loratrain merge runs/NAME.")
    folder = user_path(config.output_dir) if config.output_dir else source.folder.absolute().parent
    if trained.is_run(folder) and source.folder.resolve() == (folder / name).resolve():
        target = folder / "model"
        if target.exists() and not ownership.is_ours(target):
            raise InputError(f"{target} is there, and loratrain did not write it. Move it, or give --output-dir.")
        return target
    if not config.output_dir:
        raise InputError(f"{source.name} is in no run folder, so the model needs a place. Give --output-dir.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"--output-dir {folder} is not empty. Choose another.")
    return folder


def _run_folder(origin: Origin) -> Path:
    """That of the export or the checkpoint which is merged. One that was moved has only its own."""
    source = (origin.adapter or origin.base).folder.absolute()
    if source.parent.name == "checkpoints":
        return source.parents[1]
    return source.parent if source.name in ownership.EXPORTS else source


def _record_as_merged(origin: Origin, network: pretrained.Network) -> dict[str, Any]:
    """Flags may name another base, quantisation or context than the run's. Its GGUF files are then another model's."""
    record = origin.training_record()
    if origin.rope_factor_since_training != origin.about.get("rope_factor", 1):
        others = {part: text for part, text in record.get("fingerprints", {}).items() if part != "rope_factor"}
        record = record | {"fingerprints": others | rope_fingerprint(origin.rope_factor_since_training)}
    if origin.adapter is None:
        return record
    model = pretrained.fingerprint(origin.base, network.from_files)
    base = {"model": model, "quantisation": quantisation_of(origin.config)}
    return record | {"fingerprints": record.get("fingerprints", {}) | base}


def warn_of_an_edited_base(origin: Origin) -> None:
    """`assemble` has warned of what the fingerprint shows. This finds an edit between its samples."""
    trained_on = origin.record.get("checksums", {}).get("model")
    if not trained_on or origin.record["fingerprints"]["model"] != pretrained.fingerprint(origin.base, True):
        return
    if trained_on != Checksum(origin.base, cache_root(origin.config.data)).get():
        print(f"warning: the weights of {origin.base.name} have changed since the adapter was made.", file=sys.stderr)
