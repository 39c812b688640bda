"""The adapter alone as a GGUF file, which llama.cpp applies to a GGUF of the base."""

from collections.abc import Iterator
from pathlib import Path

import gguf
from torch import Tensor

from loratrain import lora
from loratrain.pretrained.gguf.converter import Converter, within_block
from loratrain.pretrained.gguf.keys import Unsupported
from loratrain.pretrained.gguf.writer import write_file
from loratrain.pretrained.names import their_name
from loratrain.pretrained.network import Network


def check_adapter(network: Network, converter: Converter) -> None:
    """Raises Unsupported for an adapter that llama.cpp would refuse, or apply only in part."""
    adapter = network.adapter
    if adapter is None or not adapter.r:
        raise Unsupported("there is no adapter, only a whole model")
    if adapter.dora:
        raise Unsupported("the adapter has DoRA's magnitudes, which llama.cpp can't apply")
    if adapter.tokens or any(adapter.tokens_by_table.values()):
        raise Unsupported("the adapter has trained token rows, which llama.cpp can't apply")
    if adapter.modules:
        raise Unsupported(f"the adapter has whole modules ({adapter.modules[0]}), which llama.cpp can't apply")
    if network.frozen_tables:
        raise Unsupported("the adapter brings an embedding or a head of its own, which llama.cpp can't apply")
    is_tied = network.model.head.weight is network.model.embedding.weight
    for path, layer in _adapted(network).items():
        name = their_name(network.shape, path)
        if within_block(path) in converter.ignores_adapters:
            raise Unsupported(f"llama.cpp would ignore the adapter on {name}")
        if layer.is_table and is_tied:
            raise Unsupported(f"llama.cpp can't apply the adapter on {name}, since the embedding and the head are tied")


def write_adapter(path: Path, network: Network, converter: Converter, title: str) -> None:
    """In fp32, as it was trained."""
    alpha = float(network.adapter.r if network.adapter else 0)
    writer = gguf.GGUFWriter(None, converter.architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_name(title)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    shapes = {name: values.shape for name, values in _tensors(network, converter, alpha)}
    write_file(path, writer, shapes, _tensors(network, converter, alpha), "f32")


def _adapted(network: Network) -> dict[str, lora.Adaptable]:
    layers = lora.adaptable(dict(network.model.named_modules()))
    return {path: layer for path, layer in layers.items() if layer.lora_A is not None}


def _tensors(network: Network, converter: Converter, alpha: float) -> Iterator[tuple[str, Tensor]]:
    for path, layer in _adapted(network).items():
        assert layer.lora_A is not None and layer.lora_B is not None
        a, b = layer.lora_A.detach(), layer.lora_B.detach()
        # llama.cpp scales each layer by the file's one alpha over that layer's rank. B takes the rest of its scale.
        rank = a.shape[-2]
        b = b * (layer.scale * rank / alpha)
        if layer.is_lookup:  # there, A is the half that tokens are looked up in
            a, b = b, a.T
        for part in converter.named_parts(path):
            yield f"{part.name}.weight.lora_a", a[..., part.inputs]
            yield f"{part.name}.weight.lora_b", b[..., part.outputs, :]
