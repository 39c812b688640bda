"""The base's weights: finding their files, telling them apart, mapping them into a decoder, and reading them."""

import hashlib
import math
import re
from collections.abc import Iterable
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from torch import Tensor, nn

from loratrain import InputError, RunError
from loratrain.fused.frozen import FrozenWeight, frozen
from loratrain.layers import Sublayer
from loratrain.lora import Stack
from loratrain.model import Architecture, Decoder
from loratrain.prepare.hub import Repository
from loratrain.prepare.storage import sha256
from loratrain.pretrained.layout import Layout, Unclaimed, check_shape
from loratrain.pretrained.mapping import Unread, release
from loratrain.pretrained.mapping import mapped as mapped
from loratrain.pretrained.names import IN_BLOCK, SCORE, is_stored_transposed, their_key
from loratrain.pretrained.quantised import Stored, dense


def weight_files(repository: Repository) -> list[Path]:
    if single := repository.find("model.safetensors"):
        return [single]
    if index := repository.json("model.safetensors.index.json").get("weight_map"):
        return [repository.require(file) for file in sorted(set(index.values()))]
    raise InputError(
        f"{repository.name} has no model.safetensors, whole or sharded, or it could not be downloaded. Pickled "
        "weights (.bin, .pt) are not read. If you trust them, convert them with transformers: "
        "AutoModelForCausalLM.from_pretrained(NAME).save_pretrained(FOLDER)."
    )


def fingerprint(repository: Repository, has_weights: bool) -> str:
    """Tells models apart wherever they lie, from config.json and 256 samples of each weight file."""
    digest = hashlib.sha256(repository.require("config.json").read_bytes())
    files = weight_files(repository) if has_weights else []
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(256):
                file.seek(size * sample // 256)
                digest.update(file.read(4096))
    return digest.hexdigest()[:32]


class Checksum:
    """Of every byte of a base's weights, which `fingerprint` only samples. Threads read them while the run goes on.

    A file that is untouched since it was last read is not read again, and one from the Hub never is.
    """

    def __init__(self, repository: Repository, cache: Path) -> None:
        self.is_local = repository.folder.is_dir()
        self.cache = cache
        self.is_cancelled = False
        files = weight_files(repository)
        pool = ThreadPool(min(4, len(files)))  # unlike an executor's, its threads don't hold up an exit
        self.digests = pool.map_async(self.of_file, files, chunksize=1)
        pool.close()

    def of_file(self, path: Path) -> str:
        if self.is_cancelled:
            raise RunError("The run has ended.")
        name = path.resolve().name
        if not self.is_local and re.fullmatch("[0-9a-f]{64}", name):  # the Hub's cache names a large file so
            return name
        return sha256(path, self.cache)

    def cancel(self) -> None:
        """No further file is begun."""
        self.is_cancelled = True

    def get(self, seconds: float | None = None) -> str | None:
        """None if it takes longer than `seconds`."""
        self.digests.wait(seconds)
        if not self.digests.ready():
            return None
        return hashlib.sha256(" ".join(self.digests.get()).encode()).hexdigest()[:32]


def resized(table: Tensor, rows: int) -> Tensor:
    """For added tokens, whose rows are the mean of the others, or for an adapter that has dropped the last ones."""
    if rows <= len(table):
        return table[:rows]
    mean = table.mean(0, dtype=torch.float32).to(table.dtype)
    grown = torch.cat([table, mean.expand(rows - len(table), *mean.shape)])
    release([table])
    return grown


def skeleton(shape: Architecture) -> Decoder:
    """The decoder with no weights in it."""
    with torch.device("meta"):
        return Decoder(shape)


def map_weights(model: Decoder, repository: Repository, stored_vocabulary: int) -> Layout:
    """Gives a skeleton its weights, unread. `materialise` reads them, a part at a time."""
    shape = model.shape
    layout = Layout(weight_files(repository), repository.json("config.json"), repository.name)
    unclaimed = Unclaimed(layout, shape)
    tied = shape.tied and unclaimed.head_repeats(their_key(shape, "embedding.weight"))
    for name, empty in model.state_dict().items():
        if name == SCORE or (tied and name == "head.weight"):
            continue
        owner, _, attribute = name.rpartition(".")
        key = their_key(shape, name)
        stored = unclaimed.take(key, empty.shape)
        if isinstance(stored, Unread) and not IN_BLOCK.fullmatch(name):  # FSDP shards these without `materialise`
            stored = stored.read()
        _map_weight(model.get_submodule(owner), attribute, stored, f"{repository.name}: {key}", stored_vocabulary)
    if tied and model.head:
        model.head.weight = model.embedding.weight
    unclaimed.carry_the_rest()
    return layout


def _map_weight(module: nn.Module, attribute: str, stored: Stored, where: str, stored_vocabulary: int) -> None:
    if isinstance(module, FrozenWeight) and not isinstance(stored, Tensor):
        stored.put_in(module, where)  # and it stays in 4 bits
        return
    values = dense(stored)
    wanted = getattr(module, attribute).shape
    if not isinstance(stored, Tensor):  # in 4 bits, which this module can't keep
        values = values.clone()
    if is_stored_transposed(module, attribute) and values.ndim > 1:
        values = values.transposed() if isinstance(values, Unread) else values.mT
    if getattr(module, "holds_tokens", False) and len(values) == stored_vocabulary:
        values = resized(values, wanted[0])
    check_shape(values, wanted, where)
    _put(module, attribute, values)


def _put(module: nn.Module, attribute: str, values: Tensor) -> None:
    needs_wrapping = isinstance(getattr(module, attribute), nn.Parameter) and not isinstance(values, nn.Parameter)
    setattr(module, attribute, frozen(values) if needs_wrapping else values)


def materialise(
    modules: Iterable[nn.Module], dtype: torch.dtype | None, device: torch.device, home: torch.device
) -> None:
    """Reads these modules' own weights from their mapped files: quantised on `device`, and then kept on `home`."""
    done: set[Tensor] = set()  # a tied weight comes twice
    for module in modules:
        views = [weight.data for weight in module.parameters(recurse=False) if not isinstance(weight, Unread)]
        if quantise_on := getattr(module, "quantise_on", None):
            quantise_on(device)
        for weight in set(module.parameters(recurse=False)) - done:
            stored = stored_dtype(weight, dtype)
            if isinstance(weight, Unread):
                weight.data = weight.read(stored, home)
            else:
                weight.data = weight.data.to(home, stored, copy=True, memory_format=torch.contiguous_format)
            done.add(weight)
        for name, values in module.named_buffers(recurse=False):
            setattr(module, name, values.to(home, copy=True))
        start_magnitudes([module], dtype)
        release(views)


def start_magnitudes(modules: Iterable[nn.Module], dtype: torch.dtype | None) -> None:
    """DoRA's, where no file has given them. That reads each layer's weight, which must still be whole."""
    for module in modules:
        if start_magnitude := getattr(module, "start_magnitude", None):
            start_magnitude(dtype)


def outside_blocks(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Parameter]:
    """The model's weights that no block has, in the model's order."""
    in_blocks = {weight for block in blocks for weight in block.parameters()}
    return [weight for weight in model.parameters() if weight not in in_blocks]


def modules_outside_blocks(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    in_blocks = {module for block in blocks for module in block.modules()}
    return [module for module in model.modules() if module not in in_blocks]


def stored_dtype(weight: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """fp32 for what is trained, and `dtype` for the base, which None leaves as it is. Quantised codes stay bytes."""
    if weight.requires_grad:
        return torch.float32
    return dtype if dtype is not None and weight.is_floating_point() else weight.dtype


def initialise(model: Decoder, seed: int) -> None:
    """Random weights, as GPT-2 began. What writes to the residual stream starts smaller, the deeper the model is."""
    generator = torch.Generator().manual_seed(seed)
    writers = {layer for block in model.blocks for half in (block.attention, block.mlp) for layer in _writers(half)}
    for name, empty in model.state_dict().items():
        if name == SCORE or (model.shape.tied and name == "head.weight"):
            continue
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        if attribute == "bias":
            values = torch.zeros(empty.shape)
        elif empty.ndim > 1:
            spread = 0.02 / math.sqrt(2 * model.shape.layers) if module in writers else 0.02
            values = torch.empty(empty.shape).normal_(0, spread, generator=generator)
        else:  # a norm's gain, or a number for each head
            values = torch.ones(empty.shape)
        _put(module, attribute, values)
    if model.shape.tied and model.head:
        model.head.weight = model.embedding.weight


def _writers(half: Sublayer) -> list[nn.Module]:
    """To the residual stream: the last of the stacks, and the last linear layer if it is no router or gate."""
    stacks = [module for module in half.modules() if isinstance(module, Stack)]
    linears = [layer for layer in half.linears() if layer.is_default_target]
    return [*stacks[-1:], *linears[-1:]]
