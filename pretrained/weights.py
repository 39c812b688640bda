"""The base's weights: finding their files, telling them apart, and mapping them into a decoder."""

import hashlib
import math
import re
from collections.abc import Iterable
from multiprocessing.pool import ThreadPool
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from loratrain import InputError
from loratrain.lora import Linear, frozen
from loratrain.model import Decoder
from loratrain.prepare.hub import Repository
from loratrain.prepare.storage import sha256
from loratrain.pretrained.architectures import FAMILIES, their_key

DERIVED = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")  # stored by old versions; not weights
SCORE = "score.weight"  # a task's head


def mapped(paths: Iterable[Path]) -> dict[str, Tensor]:
    """Views of the files: nothing is read until it is used."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            file = safetensors.safe_open(path, "pt")
            tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{path} is damaged or cut short ({error}). Download or save it again.") from None
    return tensors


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
    for path in weight_files(repository) if has_weights else []:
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
        self.is_local, self.cache = repository.folder.is_dir(), cache
        files = weight_files(repository)
        pool = ThreadPool(min(4, len(files)))  # unlike an executor's, its threads don't hold up an exit
        self.digests = pool.map_async(self.of_file, files, chunksize=1)
        pool.close()

    def of_file(self, path: Path) -> str:
        name = path.resolve().name
        if not self.is_local and re.fullmatch("[0-9a-f]{64}", name):  # the Hub's cache names a large file so
            return name
        return sha256(path, self.cache)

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
    return torch.cat([table, mean.expand(rows - len(table), *mean.shape)])


def map_weights(model: Decoder, repository: Repository, stored_vocabulary: int) -> None:
    """Gives a skeleton views of its weights, as they are stored. `lora.materialise` reads them, a part at a time."""
    shape, name = model.shape, repository.name
    prefix = FAMILIES[shape.family][1]["blocks"].split(".")[0] + "."  # absent from a model saved without its head
    stored = {
        key if key.startswith((prefix, "lm_head.")) else prefix + key: values
        for key, values in mapped(weight_files(repository)).items()
        if not DERIVED.search(key)
    }
    # A file may hold a head of its own although its config says tied. transformers then uses that.
    embedding = stored.get(their_key(shape, "embedding.weight"))
    tied = shape.tied and embedding is not None and torch.equal(stored.get("lm_head.weight", embedding), embedding)
    for ours, empty in [item for item in model.named_parameters(remove_duplicate=tied) if item[0] != SCORE]:
        key, (owner, _, attribute) = their_key(shape, ours), ours.rpartition(".")
        if key not in stored:
            raise InputError(
                f"{name} lacks the weight {key}. It must hold the causal language model of its config.json."
            )
        module, values = model.get_submodule(owner), stored.pop(key)
        if f"{key}.absmax" in stored:
            _take_4bit(module, values, {part: stored.pop(part) for part in list(stored) if part.startswith(f"{key}.")})
            continue
        values = values.T if attribute == "weight" and getattr(module, "transposed", False) else values
        if owner in ("embedding", "head") and len(values) == stored_vocabulary:
            values = resized(values, len(empty))
        if values.shape != empty.shape:
            raise InputError(
                f"{name}: {key} has the shape {list(values.shape)}, but config.json gives {list(empty.shape)}."
            )
        setattr(module, attribute, frozen(values))
    if tied and model.head:
        model.head.weight = model.embedding.weight
    for key in sorted(stored.keys() - {"lm_head.weight", prefix + SCORE}):
        raise InputError(f"{name} has an unexpected weight, {key}. It must hold the model of its config.json.")


def _take_4bit(module: nn.Module, codes: Tensor, parts: dict[str, Tensor]) -> None:
    from loratrain.fused.bnb import functional as bnb

    key = next(iter(parts))
    state = bnb.QuantState.from_dict({name: values.clone() for name, values in parts.items()}, torch.device("cpu"))
    if not isinstance(module, Linear):
        module.weight = frozen(bnb.dequantize_4bit(codes, state))
    elif state.blocksize != 64 or tuple(state.shape) != module.weight.shape:
        raise InputError(
            f"{key} has the blocksize {state.blocksize} and the shape {list(state.shape)}. Name the original model."
        )
    else:
        nested = [state.state2.absmax, state.state2.code, state.offset] if state.nested else []
        module.take_codes(codes, [state.absmax, *nested])
        module.quant = state.quant_type


def initialise(model: Decoder, seed: int) -> None:
    """As GPT-2 began: what adds to the residual stream starts smaller, the deeper the model is."""
    generator = torch.Generator().manual_seed(seed)
    for name, empty in [item for item in model.named_parameters() if item[0] != SCORE]:
        spread = 0.02 / math.sqrt(2 * model.shape.layers) if re.search(r"\.(attention_out|down)\.", name) else 0.02
        values = torch.full(empty.shape, float(name.endswith("weight")))
        values = values.normal_(0, spread, generator=generator) if empty.ndim > 1 else values
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, frozen(values))
    if model.head:
        model.head.weight = model.embedding.weight
