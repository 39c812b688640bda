"""Runs the loop's own `train_step` on fake CUDA tensors, and notes each wait for the card and each stray tensor.

    python fake_cuda.py LIBRARY CASES.json RESULTS.json

LIBRARY is fake_cuda.cpp, built. It must be loaded before torch is.
"""

import contextlib
import ctypes
import dataclasses
import functools
import json
import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
ROOT = Path(__file__).parents[1]
runpy.run_path(str(ROOT / "train.py"))  # registers this checkout as loratrain

import torch  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from loratrain import data, sampling, train, tuning  # noqa: E402
from loratrain.arguments import parse  # noqa: E402
from loratrain.fused import launching  # noqa: E402
from loratrain.layers import zigzag  # noqa: E402
from loratrain.layers.cache import KeyValueCache  # noqa: E402
from loratrain.layers.group_cache import GroupCache  # noqa: E402

CARD = torch.device("cuda", 0)
FAKE = FakeTensorMode(allow_non_fake_inputs=True)
torch.autograd.set_multithreading_enabled(False)
torch.cuda._lazy_init = lambda: None
torch.cuda.device = lambda device: contextlib.nullcontext()
torch.cuda.get_device_capability = lambda device=None: (9, 0)
torch.Tensor.pin_memory = lambda tensor: tensor
torch.cuda.Stream = torch.cuda.current_stream = lambda device: mock.Mock()  # test_tiling.py checks their order
torch.cuda.stream = lambda stream: contextlib.nullcontext()


def caller():
    """The innermost function of the project's source, or of a planted fault."""
    frames = [frame for frame in traceback.extract_stack() if "site-packages" not in frame.filename]
    ours = [frame for frame in frames if frame.filename != __file__ or frame.name.startswith("planted")]
    return ours[-1].name if ours else "the test"


class Card(TorchDispatchMode):
    """What touches the card is faked. What stays on the host, such as the ranks' votes, really runs."""

    def __init__(self):
        super().__init__()
        self.waits, self.strays, self.kernels = [], [], set()
        self.pinned = set()

    def launch(self, launch):
        self.kernels.add(launch.kernel.function.__name__)
        self.strays += [f"{caller()}: {name}" for name, tensor in launch.tensors().items() if not tensor.is_cuda]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if function is torch.ops.prim.device.default:
            return args[0].fake_device
        target = kwargs.get("device")
        if kwargs.get("pin_memory"):
            made = function(*args, **kwargs | {"pin_memory": False})
            self.pinned.add(made.untyped_storage().data_ptr())
            return made
        if name == "copy_" and args[0].is_cuda != args[1].is_cuda:
            on_host = args[1] if args[0].is_cuda else args[0]
            if args[2:] != (True,) or on_host.untyped_storage().data_ptr() not in self.pinned:
                self.waits.append(caller())
            return args[0]
        if target != CARD and not any(tensor.is_cuda for tensor in tensors):
            return function(*args, **kwargs)
        if name == "_local_scalar_dense":
            self.waits.append(caller())
            return 1.0
        if name == "_to_copy" and target is not None and target.type == "cpu":
            self.waits.append(caller())
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if name == "_to_copy" and not args[0].is_cuda:
            if not kwargs.get("non_blocking"):
                self.waits.append(caller())
        elif any(not tensor.is_cuda and tensor.ndim for tensor in tensors):
            self.strays.append(f"{caller()}: {name}")
            args = tree_map_only(torch.Tensor, on_card, args)
        with FAKE:  # which refuses an operation whose shape depends on values, such as nonzero
            return function(*args, **kwargs)


def on_card(tensor):
    with FAKE:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CARD)


def planted_buffer(model):
    model.rotary[0].frequencies = torch.ones(model.rotary[0].frequencies.shape)


def planted_item(model):
    def planted_hook(block, inputs, output):
        output.sum().item()

    model.blocks[0].register_forward_hook(planted_hook)


def move_weights(model):
    moved = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            moved.setdefault(weight, torch.nn.Parameter(on_card(weight), weight.requires_grad))
            setattr(module, name, moved[weight])
        for name, values in module.named_buffers(recurse=False):
            setattr(module, name, on_card(values))


def move_to_card(trainer, attention, kernels):
    run, model = trainer.run, trainer.network.model
    move_weights(model)
    if run.task.other_models(run):
        teacher = run.task.teacher_of(run)
        move_weights(teacher.run.model)
        teacher.run.model.configure(dtype=run.dtype, fast=True, attention=attention, checkpoint_layers=0)
        teacher.load = lambda: None
    model.configure(dtype=run.dtype, fast=True, attention=attention, checkpoint_layers=run.checkpoint_layers)
    offloaded = run.checkpoint_layers if run.config.offload_activations else 0
    model.configure_long_rows(tile_tokens=run.tile_tokens, offloaded_layers=offloaded)
    tuning.use_kernels(model, frozenset(tuning.useful_kernels(model) if kernels else ()))
    backend, run.device = trainer.backend, CARD
    with Card():
        trainer.hook("on_model", model)  # again, for a plugin that keeps tensors on the run's device
    backend.trainable = trainer.network.trainable()
    backend.ranks = run.place()
    backend.optimizer = backend.own_optimizer()
    backend.optimizer.layout = backend.muon_layout()


def whole_step(flags, attention="flash", kernels=True, plant=None, split=False, decodes=False):
    trainer = train.Trainer(train.join(parse([*flags, "--device", "cpu"]), train.meet()))
    trainer.hook("on_setup")
    trainer.plan()
    trainer.folder.claim()
    trainer.load(None)
    trainer.hook("on_start")
    to_device = data.Batch.to
    if split:  # as the first of two ranks. Fake tensors have no values to exchange
        torch.distributed.all_to_all_single = lambda incoming, outgoing, *_: incoming[:0].copy_(outgoing[:0])
        to_device = functools.partial(zigzag.split, mock.Mock(rank=lambda: 0, size=lambda: 2))
    step = next(step for step in trainer.steps() if step is not data.NOT_YET)
    move_to_card(trainer, attention, kernels)
    if plant:
        globals()[plant](trainer.network.model)
    for _ in range(2):  # the first may still make what lasts, such as the optimizer's state
        card = Card()
        with card, launching.intercepted(card.launch):
            trainer.train_step(dataclasses.replace(step, passes=[to_device(batch, CARD) for batch in step.passes]))
    decoding = [next_token(trainer.network.model, rows) for rows in (1, 2)] if decodes else []
    trainer.run.cleanup.close()
    found = {"passes": len(step.passes), "waits": card.waits, "strays": card.strays, "kernels": sorted(card.kernels)}
    return found | {"pinned": len(card.pinned), "decoding": decoding}


def next_token(model, rows_for_a_prompt):
    """The waits and strays in a pass that a CUDA graph would record."""
    prompts = [[5, 6, 7]] * rows_for_a_prompt + [[8]] * rows_for_a_prompt
    cache = KeyValueCache(8 if rows_for_a_prompt == 1 else 3)
    card = Card()
    with card, launching.intercepted(card.launch), torch.no_grad():
        model(sampling._batch_of([[5, 6, 7], [8]], [3, 1]).to(CARD), logits=True, cache=cache)
        if rows_for_a_prompt > 1:
            cache = GroupCache(cache, [3, 1], [0, 0, 1, 1], 5, torch.device("cpu"))
            cache.members, cache.places = on_card(cache.members), on_card(cache.places)
        batch = sampling._batch_of([[9]] * len(prompts), [len(prompt) + 1 for prompt in prompts]).to(CARD)
        card.waits.clear()
        model(batch, logits=True, cache=cache)
    return card.waits + card.strays


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[2]).read_text())
    Path(sys.argv[3]).write_text(json.dumps({name: whole_step(**case) for name, case in cases.items()}))
