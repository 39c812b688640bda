"""Records the blocks' forward and backward as two CUDA graphs for each size of pass, and replays them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from loratrain import RunError, printable
from loratrain.data import Batch
from loratrain.fused import checks
from loratrain.fused.projection import forget_casts
from loratrain.layers.cache import KeyValueCache
from loratrain.model import Decoder
from loratrain.plugins.cuda_graphs._padding import Capacity, PaddedPass

MOST_RECORDINGS = 32


def record(work: Callable[[], None], pool: Any) -> Callable[[], None]:
    """Returns what launches the kernels of `work` again, on the same addresses."""
    graph = torch.cuda.CUDAGraph()
    restoring = torch.cuda.stream(torch.cuda.current_stream())  # a capture that fails would leave its own stream set
    with restoring, torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # the prefetch thread goes on
        work()
    return graph.replay


def reason_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


class Blocks(nn.Module):
    """The decoder's blocks, with stand-ins for their trainable weights that share those weights' memory.

    The weights themselves have DDP's hooks, and belong to a stream that is not being recorded.
    """

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder
        named = decoder.blocks.named_parameters("decoder.blocks")
        self.trainable = {name: weight for name, weight in named if weight.requires_grad}
        self.sizes = [weight.numel() for weight in self.trainable.values()]
        self.held = [*decoder.blocks.parameters(), *decoder.buffers()]

    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.held]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return Decoder.through_blocks(self.decoder, x, batch)

    def run(self, x: Tensor, batch: Batch) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The output, and a function from its gradient to all the weights' gradients, laid end to end."""
        stand_ins = {name: weight.detach().requires_grad_() for name, weight in self.trainable.items()}
        forget_casts()  # a replay must cast the weights of its own step
        output = torch.func.functional_call(self, stand_ins, (x, batch))
        forget_casts()

        def pullback(grad: Tensor) -> Tensor:
            return torch.cat([found.flatten() for found in torch.autograd.grad(output, [*stand_ins.values()], grad)])

        return output.detach(), pullback


class Recording:
    """Forward reads `inputs` and writes `output`. Backward reads `grad_output` and writes `grads`."""

    def __init__(self, blocks: Blocks, inputs: PaddedPass, grads: Tensor, pool: Any) -> None:
        self.inputs = inputs
        self.grads = grads
        self.output = torch.zeros_like(inputs.x)
        self.grad_output = torch.zeros_like(inputs.x)
        pullbacks = []

        def forward() -> None:
            output, pullback = blocks.run(inputs.x, inputs.batch)
            self.output.copy_(output)
            pullbacks.append(pullback)

        def backward() -> None:
            grads.copy_(pullbacks.pop()(self.grad_output))

        self.forward = record(forward, pool)
        self.backward = record(backward, pool)


class Replayer:
    """Stands in for Decoder.through_blocks. A pass that no recording suits goes the usual way."""

    def __init__(self, decoder: Decoder, most_tokens: int, log: Callable[[str], None]) -> None:
        self.decoder = decoder
        self.most_tokens = most_tokens
        self.log = log
        self.recordings: dict[Capacity, Recording] = {}
        self.replayed_passes = 0
        self.addresses: list[int] = []  # of the weights, as recorded
        # All recordings share their memory, so only one pass at a time can be between forward and backward.
        self.unfinished: weakref.ref[Any] | None = None

    @functools.cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.decoder)  # not before the first pass: loading replaces the weights

    def __call__(self, x: Tensor, batch: Batch, cache: KeyValueCache | None = None) -> Tensor:
        recording = self.recording_for(x, batch) if self.may_replay(x, batch) and cache is None else None
        if recording is None:
            return Decoder.through_blocks(self.decoder, x, batch, cache)
        self.replayed_passes += 1
        recording.inputs.fill(x, batch)
        output: Tensor = _Replay.apply(self, recording, *self.blocks.trainable.values())
        return output.index_select(0, batch.scored)

    def may_replay(self, x: Tensor, batch: Batch) -> bool:
        trains_blocks_alone = torch.is_grad_enabled() and not x.requires_grad and bool(self.blocks.trainable)
        is_free = self.unfinished is None or self.unfinished() is None
        return trains_blocks_alone and is_free and len(x) <= self.most_tokens and not batch.documents.mostly_context()

    def recording_for(self, x: Tensor, batch: Batch) -> Recording | None:
        if self.recordings and self.blocks.addresses() != self.addresses:
            self.give_up("a weight has moved in memory")
            return None
        suitable = [capacity for capacity in self.recordings if capacity.suits(batch.documents)]
        if suitable:
            return self.recordings[min(suitable, key=lambda capacity: capacity.tokens)]
        if len(self.recordings) == MOST_RECORDINGS:
            return None
        try:
            return self.add_recording(x, batch)
        except (RuntimeError, checks.Disagreement) as error:  # running out of memory too
            reason = reason_of(error)
        self.give_up(reason)
        return None

    def add_recording(self, x: Tensor, batch: Batch) -> Recording:
        """Each has to agree with the usual way on its first pass. That pass also compiles and loads the kernels."""
        if not self.recordings:
            self.addresses = self.blocks.addresses()
            self.grads = x.new_empty(sum(self.blocks.sizes), dtype=torch.float32)
            self.pool = torch.cuda.graph_pool_handle() if x.is_cuda else None
        expected, pullback = self.blocks.run(x, batch)
        upstream = expected.roll(1, 1).sign() / 128  # neither too large nor too small for fp16
        expected_grads = pullback(upstream)

        capacity = Capacity.around(batch.documents)
        recording = Recording(self.blocks, PaddedPass(capacity, x), self.grads, self.pool)
        recording.inputs.fill(x, batch)
        recording.forward()
        recording.grad_output.index_add_(0, batch.scored, upstream)
        recording.backward()
        tolerance = checks.TOLERANCES[x.dtype]
        checks.assert_close(recording.output[batch.scored][None], expected[None], tolerance, "output")
        checks.assert_close(recording.grads[None], expected_grads[None], tolerance, "gradient")
        self.recordings[capacity] = recording
        return recording

    def give_up(self, reason: str) -> None:
        self.log(f"notice: a CUDA graph failed its check: {printable(reason)}. The run goes on without them.")
        self.forget()

    def forget(self) -> None:
        self.recordings.clear()
        self.most_tokens = 0


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replayer: Replayer, recording: Recording, *weights: Tensor) -> Tensor:
        ctx.replayer = replayer
        ctx.recording = recording
        replayer.unfinished = weakref.ref(ctx)
        recording.forward()
        return recording.output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        replayer, recording = ctx.replayer, ctx.recording
        if replayer.unfinished is None or replayer.unfinished() is not ctx:
            raise RunError("A replayed pass can go backward only once. Leave the cuda_graphs plugin out.")
        replayer.unfinished = None
        recording.grad_output.copy_(grads[0])
        recording.backward()
        parts = recording.grads.clone().split(replayer.blocks.sizes)
        weights = replayer.blocks.trainable.values()
        return None, None, *(part.view_as(weight) for part, weight in zip(parts, weights, strict=True))
