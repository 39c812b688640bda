"""The reference policy of DPO, KTO, GRPO and PPO: the one that the run started from."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator

import torch

from loratrain import InputError, printable, redaction
from loratrain.config import Model
from loratrain.plugins import Plugin, Run, _loading
from loratrain.plugins.tasks._inference import Policy
from loratrain.prepare import storage
from loratrain.prepare.arguments import expand

STARTING_ADAPTER = "starting adapter"  # its checksum, in run.state


def record_start(run: Run) -> None:
    """For on_plan. A resume takes the reference from --model.adapter again, so that must not have changed."""
    base = run.origin.base
    adapter = run.origin.adapter
    start = {"name": base.location(), "revision": base.revision, "adapter": adapter.location() if adapter else None}
    run.result["start"] = redaction.in_each_text(redaction.as_variables, start)

    files = [adapter.require("adapter_model.safetensors"), adapter.require("adapter_config.json")] if adapter else []
    checksum = storage.key(*map(storage.sha256, files))
    if run.state.setdefault(STARTING_ADAPTER, checksum) != checksum:
        raise InputError("This run began from another --model.adapter, which is its reference. Use it, or add --fresh.")


def starting_policy(own_weights: Callable[[], list[torch.Tensor]]) -> Policy:
    """For on_optimizer. Copies this rank's part of what is trained, as a rule only adapters, to swap it in later."""
    set_aside = [weight.clone() for weight in own_weights()]

    def swap() -> None:
        for weight, other in zip(own_weights(), set_aside, strict=True):
            values = weight.clone()
            weight.copy_(other)
            other.copy_(values)

    @contextlib.contextmanager
    def swapped() -> Iterator[None]:
        swap()
        try:
            yield
        finally:
            swap()

    return swapped


def load_start(run: Run) -> Run:
    """For `loratrain eval`: what the adapter or the model was trained from. Where that is not known, its base."""
    origin = run.origin
    model = origin.about.get("start", {})
    rope_factor = origin.rope_factor_since_training if model else origin.rope_factor
    if origin.adapter or not model:
        model |= {"name": origin.base.name, "revision": origin.base.revision}
    used = f"{model['name']}, with {model.get('adapter') or 'no adapter'}"
    try:
        expanded = {key: value and expand(f"model.{key}", value) for key, value in model.items()}  # of ${VAR}
        plugins = {name: copy.copy(plugin) for name, plugin in run.config.sections(Plugin).items()}
        start = _loading.beside(run, Model(**expanded, rope_factor=rope_factor), copy.copy(run.config.quant), plugins)
    except InputError as error:
        raise InputError(f"The reference is what training started from: {used}. Put it back there. ({error})") from None
    if run.rank == 0:
        print(printable(f"Reference: {used}."), file=sys.stderr)
    _loading.load(start)
    return start
