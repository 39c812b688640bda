"""Lets a run go on that began with another reading of its --model.adapter.

The first release trained every embedding and head in an adapter's file, and kept a tied pair as one tensor. PEFT does
each only if its settings say so. The run's checkpoints hold what it trained, so it has to keep its reading.
"""

import contextlib
import dataclasses
import json
from collections.abc import Mapping

from torch import Tensor, nn

from loratrain import user_path
from loratrain.backends.ranks import from_all_ranks
from loratrain.lora import Adapter
from loratrain.plugins import Run
from loratrain.pretrained.names import PEFT_PREFIX


def as_begun(run: Run, adapter: Adapter, modules: Mapping[str, nn.Module], weights: Mapping[str, Tensor]) -> Adapter:
    """All ranks must call this."""
    whole = [name for name in modules if f"{PEFT_PREFIX}{name}.weight" in weights]
    earlier = dataclasses.replace(adapter, modules=whole, unties=False)
    if not whole or earlier == adapter or run.config.fresh or earlier.fingerprint() not in _saved_fingerprints(run):
        return adapter
    run.log(
        "notice: this run began by training every embedding and head in its adapter, tied as in the base, and goes "
        "on so. A new run trains them as PEFT does."
    )
    return earlier


def _saved_fingerprints(run: Run) -> set[str]:
    """Of the adapter, in the checkpoints that the run might go on from, on any node's disk."""
    folders = [run.folder, user_path(run.config.resume)] if run.config.resume else [run.folder]
    found = set()
    for folder in folders:
        for path in [folder / "checkpoint.json", *folder.glob("checkpoints/step-*/checkpoint.json")]:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # the resume itself reports damage
                found.add(json.loads(path.read_text(encoding="utf-8"))["fingerprints"]["adapter"])
    return found.union(*from_all_ranks(found)) if run.world_size > 1 else found
