"""A transformers model behind the interface of our decoder, for the transformers plugin."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from loratrain import InputError, fused, lora
from loratrain.data import Batch
from loratrain.layers import MLP, Attention, NoNorm
from loratrain.layers.heads import Head, Score
from loratrain.model import Architecture, Block
from loratrain.plugins.transformers._layout import Layout
from loratrain.plugins.transformers._towers import largest, text_blocks
from loratrain.pretrained.weights import resized


class Linear(lora.Linear):
    """Ours, for inputs of any shape."""

    fast = True
    has_run = False
    dtype = torch.float32

    def forward(self, x: Tensor) -> Tensor:
        self.has_run = True
        if not self.fast or self.weight.requires_grad or self.has_dora_and_dropout():
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            (y,) = fused.project([self], fused.identity, x.flatten(0, -2).to(self.dtype))
        return y.view(*x.shape[:-1], -1)


class Embedding(lora.Embedding):
    """Ours, for tokens of any shape, and scaled as some families have it."""

    embed_scale = 1.0

    def forward(self, numbers: Tensor) -> Tensor:
        x = super().forward(numbers.flatten()).view(*numbers.shape, -1).to(self.weight.dtype)
        return x * x.new_full((), self.embed_scale)


class BiasedHead(Head):
    """Ours, for inputs of any shape, and with the bias that some families have."""

    bias: nn.Parameter | None

    def forward(  # type: ignore[override]
        self, hidden: Tensor, targets: Tensor | None = None, temperature: float = 1.0
    ) -> Tensor:
        logits: Tensor = super().forward(hidden.flatten(0, -2)).view(*hidden.shape[:-1], -1)
        logits = logits if self.bias is None else logits + self.bias
        return logits if temperature == 1 else logits / temperature


def adopt_tables(network: Any, vocabulary: int) -> None:
    """Puts our embedding and head in, of this size, for an adapter that changes them. A new row is the mean."""
    theirs = network.get_input_embeddings()
    their_head = network.get_output_embeddings()
    is_plain = type(theirs) is nn.Embedding or (isinstance(theirs, nn.Embedding) and hasattr(theirs, "embed_scale"))
    if not is_plain or type(their_head) is not nn.Linear:
        return  # what the adapter holds for them is then refused by name
    with torch.device("meta"):
        embedding = Embedding(*theirs.weight.shape)
        head = BiasedHead(*their_head.weight.shape)
    embedding.weight = _resized(theirs.weight, vocabulary)
    embedding.embed_scale = float(getattr(theirs, "embed_scale", 1.0))
    embedding.padding_id = theirs.padding_idx if theirs.padding_idx in range(vocabulary) else None
    head.weight = embedding.weight if their_head.weight is theirs.weight else _resized(their_head.weight, vocabulary)
    head.bias = None if their_head.bias is None else _resized(their_head.bias, vocabulary)
    network.set_input_embeddings(embedding)
    network.set_output_embeddings(head)


def _resized(weight: Tensor, rows: int) -> nn.Parameter:
    return lora.frozen(resized(weight.data, rows))


class Foreign(nn.Module):
    """Each row gets a line of a padded batch, which keeps rows apart in any architecture."""

    dtype = torch.float32
    score: Score | None

    def __init__(self, network: Any, layout: Layout | None = None, has_tower: bool = False) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        self.layout = layout
        lists = [module for module in network.modules() if isinstance(module, nn.ModuleList)]
        self.blocks = text_blocks(network) if has_tower else largest(lists)
        for block in self.blocks:
            for name, module in list(block.named_modules()):
                if type(module) in (nn.Linear, transformers.Conv1D):
                    block.set_submodule(name, _adopt(module))
        self.wanted: Tensor | None = None
        self.head = True  # None for a classifier, which has no use for the network's own
        self.score = None
        network.get_output_embeddings().register_forward_pre_hook(self.keep_scored)
        self.shape = _approximate_shape(network, self.blocks, has_tower)

    def as_stored(self, merged: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        """The merged model's tensors as the base's files have them, with those that were never loaded."""
        return self.layout.as_stored(merged) if self.layout else merged

    def expert_weights(self) -> Iterator[nn.Parameter]:
        """transformers has all of a layer's experts in one bare parameter, [experts, out, in]."""
        for block in self.blocks:
            for module in block.modules():
                if not isinstance(module, nn.Conv1d):
                    own = module.parameters(recurse=False)
                    yield from (weight for weight in own if weight.ndim == 3 and min(weight.shape) > 1)

    def hidden_matrices(self) -> list[nn.Parameter]:
        """For Muon, beside those of the linear layers."""
        return list(self.expert_weights())

    def configure(self, *, dtype: torch.dtype, fast: bool, attention: str, checkpoint_layers: int) -> None:
        self.dtype = dtype
        self.mixed = dtype != torch.float32
        for module in self.modules():
            if isinstance(module, Linear):
                module.fast = fast
                module.dtype = dtype
        for block in self.blocks[:checkpoint_layers]:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def train(self, mode: bool = True) -> "Foreign":
        """The base's own dropout stays off, as in our decoder."""
        for module in self.modules():
            module.training = mode and (module is self or isinstance(module, Linear | Head))
        return self

    def keep_scored(self, head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """A hook before the head, so that logits are made only where they are wanted."""
        self.hidden = inputs[0].flatten(0, 1)[self.wanted]
        return (self.hidden[None], *inputs[1:])

    def forward(self, batch: Batch, logits: bool = False, cache: None = None) -> Tensor:
        tokens = pad_sequence(list(batch.tokens.split(batch.documents.lengths)), batch_first=True)
        mask = torch.arange(tokens.shape[1], device=tokens.device) < batch.documents.bounds.diff()[:, None]
        self.wanted = mask.flatten().nonzero()[batch.scored, 0]
        with torch.autocast(tokens.device.type, self.dtype, enabled=self.mixed):  # trainable weights are fp32
            outputs = self.network(input_ids=tokens, attention_mask=mask.long(), use_cache=False)
        scores: Tensor = outputs.logits[0].float()  # [S, vocabulary]
        for name, layer in self.network.named_modules():
            if isinstance(layer, Linear) and layer.lora_A is not None and not layer.has_run:
                raise InputError(
                    f"The model never calls {name}, so its adapter can't learn. Give --lora.targets without it."
                )
        if logits:
            return scores
        log_probs = -F.cross_entropy(scores / batch.temperature, batch.targets, reduction="none")
        if self.score is None:
            return log_probs
        output: Tensor = self.score(self.hidden, log_probs if self.head else None)
        return output


def _adopt(theirs: Any) -> Linear:
    transposed = not isinstance(theirs, nn.Linear)
    weight = theirs.weight.data.T if transposed else theirs.weight.data
    with torch.device("meta"):
        layer = Linear(weight.shape[1], weight.shape[0], bias=False, transposed=transposed)
    layer.weight = lora.frozen(weight)
    layer.bias = theirs.bias
    return layer


def _approximate_shape(network: Any, blocks: list[nn.Module], has_tower: bool) -> Architecture:
    """As of a Llama with as many weights. Only the memory plan and the balance between ranks go by its blocks."""
    config = network.config.get_text_config()
    vocabulary, width = network.get_input_embeddings().weight.shape
    heads = getattr(config, "num_attention_heads", None) or 1
    per_block = sum(weight.numel() for block in blocks for weight in block.parameters()) / len(blocks)
    hidden = max(width, int(per_block / width - 4 * width) // 3)
    return Architecture(
        family="transformers",
        vocabulary=vocabulary,
        max_positions=getattr(config, "max_position_embeddings", None) or 2048,
        layers=len(blocks),
        width=width,
        tied=network.get_output_embeddings().weight is network.get_input_embeddings().weight,
        make_block=functools.partial(_stand_in_block, width, heads, hidden),
        make_norm=NoNorm,
        overflows_fp16="gemma" in network.config.model_type,  # transformers has no way to ask
        pads_rows=True,
        has_our_layers=False,
        has_tower=has_tower,
    )


def _stand_in_block(width: int, heads: int, hidden: int, layer: int) -> Block:
    attention = Attention(width=width, heads=heads, kv_heads=heads, head_size=width // heads, rope=None)
    return Block(NoNorm(), attention, NoNorm(), MLP(width=width, hidden=hidden))
