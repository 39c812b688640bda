"""A run's model, set up for decoding: what a pass would gather or dequantise again is kept, where memory is free."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from loratrain import fused
from loratrain.backends.ranks import max_over_ranks
from loratrain.fused.frozen import FrozenLinear
from loratrain.fused.merged import MergedProject
from loratrain.fused.products import HAS_ONEDNN
from loratrain.layers.sublayer import FP32_BYTES, Sublayer
from loratrain.lora import Linear
from loratrain.plugins import Run
from loratrain.plugins.cuda_graphs._tokens import TokenReplayer
from loratrain.plugins.memory import free_bytes

SPARE_SHARE = 0.7  # of the memory that the cache leaves free. The rest is for the passes
TOKENS_TO_MERGE = 12  # a shorter answer does not repay merging the weights
GRAPH_DEVICE = "cuda"
GRAPHS = "sampling_graphs"  # in run.result["chosen"]: False once one has failed


def cache_bytes(run: Run, rows: int, longest: int) -> int:
    """At most: rows with the same prompt take less."""
    shape = run.architecture
    itemsize = run.dtype.itemsize
    state_bytes = sum(mixer.state_bytes(itemsize) for mixer in shape.mixers)
    return rows * (min(longest, shape.max_positions) * shape.cached_values() * itemsize + state_bytes)


@contextlib.contextmanager
def model_for(run: Run, rows: int, longest_prompt: int, max_tokens: int) -> Iterator[nn.Module]:
    """For one `Decoding`, of so many rows at a time. All ranks must call this."""
    if not run.config.speed.fused:
        yield run.model
        return
    spare = int(SPARE_SHARE * (free_bytes(run) - cache_bytes(run, rows, longest_prompt + max_tokens)))
    with contextlib.ExitStack() as undo:
        if run.backend and run.base_shards > 1:
            spare = -max_over_ranks([-spare])[0]  # the ranks must decide alike
            needed = run.backend.gathered_bytes()
            if needed <= spare:
                spare -= needed
                run.backend.keep_gathered(True)
                undo.callback(run.backend.keep_gathered, False)

        model = run.model
        sublayers = _mergeable(run) if max_tokens >= TOKENS_TO_MERGE else []
        merged = {layer for sublayer in sublayers for layer in sublayer.linears()}
        needed = FP32_BYTES * sum(layer.in_features * layer.out_features for layer in merged)
        if 0 < needed <= spare:
            spare -= needed
            model = _Within(model, functools.partial(_projecting_by, MergedProject(rows), sublayers))
        else:
            merged = set()
        _spare_dequantising(run, merged, spare, undo)
        if run.result.get("chosen", {}).get("compile"):  # for training: decoding would compile again, for no gain
            model = _Within(model, functools.partial(torch.compiler.set_stance, "force_eager"))
        if can_replay(run):
            model = TokenReplayer(model, run.dtype, lambda reason: _give_up_graphs(run, reason))
        yield model


def _mergeable(run: Run) -> list[Sublayer]:
    """Those in which no plugin has changed a layer, and that multiply in fp32 on a CPU."""
    if run.device.type != "cpu" or run.dtype != torch.float32 or not HAS_ONEDNN or run.config.deterministic:
        return []
    fusing = [part for part in run.model.modules() if isinstance(part, Sublayer) and part.project is fused.project]
    return [part for part in fusing if all(layer.compute_dtype in (None, run.dtype) for layer in part.linears())]


def _spare_dequantising(run: Run, merged: set[Linear], spare: int, undo: contextlib.ExitStack) -> None:
    """As many layers as fit are dequantised once. On a card, the others are multiplied as their 4-bit codes."""
    may_use_codes = run.device.type == "cuda" and not run.config.deterministic  # that kernel rounds in its own way
    for layer in run.model.modules():
        if not isinstance(layer, FrozenLinear) or layer.quant == "none":
            continue
        needed = layer.in_features * layer.out_features * (layer.compute_dtype or run.dtype).itemsize
        if layer in merged:  # counted already. It makes this copy only if its sublayer calls it directly
            needed = 0
        if needed <= spare:
            spare -= needed
            layer.decode_by("dequantised")
        elif may_use_codes and layer.quant in ("nf4", "fp4"):
            layer.decode_by("codes")
        undo.callback(layer.decode_by, None)


def can_replay(run: Run) -> bool:
    """A replay runs no Python: none of a plugin's hooks, and none of those by which FSDP or ZeRO-3 move weights."""
    if run.device.type != GRAPH_DEVICE or run.config.deterministic or not run.architecture.has_our_layers:
        return False
    if not all(mixer.can_be_replayed() for mixer in run.architecture.mixers):
        return False
    for module in run.model.modules():
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not getattr(hook, "__module__", "").startswith("loratrain.plugins."):  # ours can be skipped
                return False
    return bool(run.result.get("chosen", {}).get(GRAPHS, True))


def _give_up_graphs(run: Run, reason: str) -> None:
    run.result.setdefault("chosen", {})[GRAPHS] = False
    print(f"notice: a CUDA graph failed its check: {reason}. Sampling goes on without them.", file=sys.stderr)


class _Within(nn.Module):
    """A model whose every pass runs within a context. Between passes, all is as it was."""

    def __init__(self, model: nn.Module, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.context = context

    def forward(self, *inputs: Any, **named: Any) -> Any:
        with self.context():
            return self.model(*inputs, **named)


@contextlib.contextmanager
def _projecting_by(project: MergedProject, sublayers: list[Sublayer]) -> Iterator[None]:
    """The sublayers get their own products back, so that nothing else can meet stale weights."""
    for sublayer in sublayers:
        sublayer.project = project
    try:
        yield
    finally:
        for sublayer in sublayers:
            sublayer.project = fused.project
