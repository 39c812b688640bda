"""Tiles and offloading change what is kept and when it is computed, and no gradient.

test_every_family.py has the other families.
"""

import collections
import contextlib
import functools
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from loratrain import data, fused, tuning
from loratrain.layers import Attention, offloading
from loratrain.model import checkpointable
from loratrain.plugins.compile import compile_blocks

from helpers import CPU, assert_close, curve, gradients, our_model, random_examples, result, save_adapter, train_here

TILE = 16
BATCH = data.pack(random_examples([50, 5, 21], prefix=10), share_prefix=True)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, models):
    @functools.cache
    def adapter(name):
        return save_adapter(models(name), tmp_path_factory.mktemp("tiling"))

    def make(name="llama", tile_tokens=0, offloaded_layers=0, **options):
        model = our_model(models(name), adapter(name), **options)
        model.configure_long_rows(tile_tokens=tile_tokens, offloaded_layers=offloaded_layers)
        return model

    return make


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3"])
@pytest.mark.parametrize("checkpointed", [0, 99])
def test_tiles_give_the_plain_gradients(adapted, name, checkpointed):
    expected = gradients(adapted(name, fast=False, attention="eager"), BATCH)
    model = adapted(name, TILE, offloaded_layers=checkpointed, checkpoint_layers=checkpointed)
    assert_close(gradients(model, BATCH), expected)
    with torch.no_grad():
        torch.testing.assert_close(model(BATCH), expected["scores"], atol=1e-4, rtol=1e-4)


def test_the_kernels_and_the_compiler_work_in_tiles(adapted):
    batch = data.pack(random_examples([30, 8]))
    expected = gradients(adapted(nf4=True, fast=False), batch)
    model = adapted(tile_tokens=TILE, nf4=True, checkpoint_layers=1)
    tuning.use_kernels(model, frozenset(tuning.useful_kernels(model)))
    assert_close(gradients(model, batch), expected)
    model = adapted(tile_tokens=TILE, nf4=True, checkpoint_layers=1)
    compile_blocks(model, "eager")
    assert_close(gradients(model, batch), expected)


@pytest.mark.parametrize("checkpointed", [0, 99])
def test_backward_drops_the_values_that_forward_dropped(adapted, checkpointed, monkeypatch):
    found = gradients(adapted(tile_tokens=TILE, dropout=0.3, checkpoint_layers=checkpointed), BATCH)
    monkeypatch.setattr("loratrain.layers.tiling.checkpoint", lambda function, *tile, **options: function(*tile))
    assert_close(found, gradients(adapted(tile_tokens=TILE, dropout=0.3), BATCH))  # with nothing computed again


def test_the_loss_in_tiles_of_positions(monkeypatch):
    monkeypatch.setitem(fused.loss.TILE_POSITIONS, "cpu", 7)
    hidden, weight, targets = torch.randn(30, 8, requires_grad=True), torch.randn(600, 8), torch.randint(600, (30,))
    found = []
    for log_probs in (fused.log_probs, fused.log_probs_reference):
        scores = log_probs(hidden, weight, targets)
        found.append({"scores": scores, "grad": torch.autograd.grad(scores, hidden, torch.arange(30.0))[0]})
    assert_close(*found)


class Products(TorchDispatchMode):
    """The most tokens that any product or norm has seen."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "linalg_vector_norm", "silu"):
            sizes = [size for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor) for size in leaf.shape]
            self.most = max(self.most, *sizes)
        return function(*args, **(kwargs or {}))


def test_only_attention_sees_the_whole_row(adapted, monkeypatch):
    monkeypatch.setitem(fused.loss.TILE_POSITIONS, "cpu", 500)
    batch = data.pack(random_examples([1200]))
    for tile_tokens, most in ((0, len(batch.tokens)), (500, 500)):
        model = adapted(tile_tokens=tile_tokens, checkpoint_layers=1)
        with Products() as products:
            gradients(model, batch)
        assert products.most == most


def test_a_checkpointed_block_in_tiles_computes_its_mlp_only_twice(adapted):
    model = adapted(tile_tokens=TILE, checkpoint_layers=99)
    seen = []
    model.blocks[0].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0].inputs[0])))
    gradients(model, BATCH)
    assert sum(seen) == 2 * len(BATCH.tokens)


def with_another_mixer(block):
    class Doubled(Attention):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    block.attention.__class__ = Doubled


def with_a_hook(block):
    block.attention.register_forward_hook(lambda mixer, inputs, output: 2 * output)


def with_another_forward(block):
    class Squashed(type(block)):
        @checkpointable
        def forward(self, *arguments):
            return super().forward(*arguments).tanh()

    block.__class__ = Squashed


@pytest.mark.parametrize(
    ("name", "change"), [("llama", with_another_mixer), ("llama", with_a_hook), ("gemma4-31b", with_another_forward)]
)
def test_a_block_is_not_tiled_past_a_change(models, name, change):
    found = []
    for tile_tokens in (0, TILE):
        model = our_model(models(name), checkpoint_layers=1)
        model.embedding.requires_grad_()
        change(model.blocks[0])
        model.configure_long_rows(tile_tokens=tile_tokens)
        found.append(gradients(model, BATCH))
    assert [block.tile_tokens for block in model.blocks[:2]] == [0, TILE]
    assert_close(*found)


PATCHES = """
from loratrain.plugins import Plugin

class Patches(Plugin):
    def on_model(self, run, model):
        model.blocks[0].turned = lambda x, angles: x
"""
OWN_NETWORK = """
import helpers
import torch
from loratrain.plugins import Plugin

class Network(torch.nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self._modules.update(decoder._modules)
        self.shape, self.configure, self.forward = decoder.shape, decoder.configure, decoder.forward

class Supplies(Plugin):
    def build_model(self, run):
        return Network(helpers.our_model(run.config.model.name))
"""


@pytest.mark.parametrize(
    ("plugin", "notice"),
    [(PATCHES, "1 layer(s) that a plugin has changed are not tiled"), (OWN_NETWORK, "neither tiled nor offloaded")],
    ids=["patched block", "own network"],
)
def test_a_run_says_what_a_plugin_keeps_from_being_tiled(tiny, tmp_path, capsys, plugin, notice):
    (tmp_path / "changes.py").write_text(plugin)
    train_here(*tiny, "--max-steps", 1, "--tile-tokens", TILE, "--plugins", tmp_path / "changes.py")
    assert notice in capsys.readouterr().out


def test_a_run_in_tiles_has_the_same_curve_and_counts_each_token_for_its_experts_once(models, chats):
    flags = ["--model.name", models("qwen3_moe"), "--data.path", chats, "--max-steps", 2, "--batch-size", 4]
    flags += ["--micro-tokens", 100, "--optim.lr", 1e-2, "--optim.eps", 1e-5]
    plain = train_here(*flags, "--output-dir", "plain")
    tiled = train_here(*flags, "--output-dir", "tiled", "--tile-tokens", TILE, "--checkpoint-layers", 1)
    assert result(tiled)["chosen"]["tile_tokens"] == TILE
    for name in ("loss", "grad_norm", "val_loss", "expert_load", "idle_experts"):
        assert curve(tiled, name) == pytest.approx(curve(plain, name), rel=1e-4), name


# --- Offloading ------------------------------------------------------------------------------------


class LateStreams(TorchDispatchMode):
    """A card's two streams at their worst: a copy is made only once something waits for it, and until then its
    target holds NaN. It keeps no tensor alive, so memory that is freed under a copy shows."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.queue = collections.deque()
        self.asked = 0
        self.is_copying = self.has_caught_up = False
        self.pinned = []
        self.faults = []  # not raised: __del__ would swallow that
        empty = torch.empty

        def pinned_empty(*size, pin_memory=False, **options):
            made = empty(*size, **options)
            if pin_memory:
                self.pinned.append(made)  # torch's cache keeps them until their copies are done
            return made

        monkeypatch.setattr(torch, "empty", pinned_empty)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: self)
        monkeypatch.setattr(torch.cuda, "stream", self.copying)

    @contextlib.contextmanager
    def copying(self, stream):
        assert self.has_caught_up
        with self:
            yield
        self.has_caught_up = False

    def wait_stream(self, other):
        self.has_caught_up = True

    def record_event(self):
        return self.asked

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.copy_.default
        target, source, non_blocking = args
        assert non_blocking
        self.queue.append([(weakref.ref(x.untyped_storage()), x.storage_offset(), x.shape) for x in (target, source)])
        self.asked += 1
        return target.fill_(torch.nan)

    def wait_event(self, event):
        while self.asked - len(self.queue) < event:
            views = self.queue.popleft()
            if any(storage() is None for storage, *_ in views):
                self.faults.append("freed under a copy")
                continue
            target, source = (torch.empty(0).set_(storage(), *place) for storage, *place in views)
            target.copy_(source)


@pytest.fixture
def offloaded(adapted, monkeypatch):
    """A model that offloads as on a card, the streams, and which blocks' inputs are in the device's memory."""
    monkeypatch.setattr(offloading, "PIECE_BYTES", 2**12)
    model = adapted("gemma3", TILE, offloaded_layers=99, checkpoint_layers=99)
    streams = LateStreams(monkeypatch)
    model.blocks[0].offloader.link = offloading._CardLink(CPU)
    inputs = []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage())))
    return model, streams, lambda: [layer for layer, storage in enumerate(inputs) if storage() is not None]


def test_copies_on_their_own_stream_are_waited_for(adapted, offloaded):
    model, streams, _ = offloaded
    assert_close(gradients(model, BATCH), gradients(adapted("gemma3"), BATCH))
    assert streams.faults == [] and not streams.queue
    assert {piece.nbytes for piece in streams.pinned} == {offloading.PIECE_BYTES}
    input_bytes = len(BATCH.tokens) * model.shape.width * 4
    assert sum(piece.nbytes for piece in streams.pinned) == len(model.blocks) * offloading.host_bytes(input_bytes)


def test_inputs_leave_the_device_and_each_is_fetched_while_the_next_block_works(offloaded):
    model, streams, on_device = offloaded
    under_way = []

    def note(layer, *_):
        if model.blocks[layer].is_recomputing and len(under_way) == len(model.blocks) - 1 - layer:
            under_way.append(len(streams.queue))

    for layer, block in enumerate(model.blocks):
        block.attention.q_norm.register_forward_pre_hook(functools.partial(note, layer))
    scores = model.train()(BATCH)
    assert on_device() == [len(model.blocks) - 1]  # which backward needs first
    scores.sum().backward()
    pieces = len(streams.pinned) // len(model.blocks)
    assert under_way == [pieces] * (len(model.blocks) - 1) + [0]


def test_a_pass_with_no_backward_leaves_nothing_behind(offloaded):
    model, streams, on_device = offloaded
    model.train()(BATCH)
    assert (on_device(), streams.faults, len(streams.queue)) == ([], [], 0)
