"""`loratrain merge`: an adapter and its base as one model that transformers loads."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from loratrain import InputError, pretrained, user_path
from loratrain.checkpoint import ownership
from loratrain.checkpoint.folder import naming_a_full_disk
from loratrain.config import Config
from loratrain.launch import trained
from loratrain.plugins import Hooks, _loading, export
from loratrain.plugins.export import _exports
from loratrain.prepare.examples import Encoder
from loratrain.prepare.origin import Origin
from loratrain.prepare.storage import cache_root
from loratrain.pretrained.weights import Checksum


@dataclass
class MergeConfig(Config):
    """Merge an adapter into its base: loratrain merge RUN | ADAPTER [--output-dir FOLDER] [--export.dtype fp32]."""


def main(argv: Sequence[str], prog: str) -> None:
    config = trained.parse_command(argv, prog, MergeConfig)
    run = trained.start(config)
    origin = run.origin
    if origin.adapter is None:
        raise InputError("There is no adapter to merge. Name a run folder or an adapter: loratrain merge runs/NAME.")
    target = user_path(config.output_dir) if config.output_dir else origin.adapter.folder.absolute().parent
    if trained.is_run(target) and origin.adapter.folder.resolve() == (target / "adapter").resolve():
        target /= "model"
        if target.exists() and not ownership.is_ours(target):
            raise InputError(f"{target} is there, and loratrain did not write it. Move it, or give --output-dir.")
    elif not config.output_dir:
        raise InputError(f"{origin.adapter.name} is in no run folder, so the model needs a place. Give --output-dir.")
    elif target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--output-dir {target} is not empty. Choose another.")
    network, encoder = _loading.assemble(run, Hooks(run), training=False), Encoder(origin.tokenizer, config.data)
    warn_of_an_edited_base(origin)
    exporter = getattr(config, "export", export.Export())
    head = {"head": origin.head.settings()} if origin.head else {}
    with naming_a_full_disk(target), _exports.replacing(target.resolve(), run.log) as folder:
        exporter.write_model(folder, network, origin, encoder, head.get("head"))
        export.describe(folder, origin, encoder, origin.record | head)
    print(f"Merged model: {target}")


def warn_of_an_edited_base(origin: Origin) -> None:
    """`assemble` has warned of what the fingerprint shows. This finds an edit between its samples."""
    trained_on = origin.record.get("checksums", {}).get("model")
    if not trained_on or origin.record["fingerprints"]["model"] != pretrained.fingerprint(origin.base, True):
        return
    if trained_on != Checksum(origin.base, cache_root(origin.config.data)).get():
        print(f"warning: the weights of {origin.base.name} have changed since the adapter was made.", file=sys.stderr)
