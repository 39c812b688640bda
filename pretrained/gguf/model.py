"""The merged model as one GGUF file."""

from collections.abc import Iterator
from pathlib import Path

import gguf
from torch import Tensor

from loratrain.prepare.examples import Encoder
from loratrain.pretrained.gguf.converter import Converter
from loratrain.pretrained.gguf.vocabulary import add_vocabulary
from loratrain.pretrained.gguf.writer import write_file
from loratrain.pretrained.names import their_key
from loratrain.pretrained.network import Network, merged

FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


def write_model(
    path: Path,
    network: Network,
    converter: Converter,
    encoder: Encoder,
    file_type: str,
    title: str,
    system: str | None = None,
) -> None:
    """Merges in fp32, and rounds once, to `file_type`. Of a model with a tower, this is the text model."""
    writer = gguf.GGUFWriter(None, converter.architecture)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(title)
    writer.add_file_type(FILE_TYPES[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in converter.metadata().items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{converter.architecture}.{key}", value, kind)
    add_vocabulary(writer, encoder, network.shape.vocabulary, system)

    has_own_head = network.has_own_head()
    tensors = converter.tensors(_merged_by_our_names(network), has_own_head)
    write_file(path, writer, converter.shapes(has_own_head), tensors, file_type)


def _merged_by_our_names(network: Network) -> Iterator[tuple[str, Tensor]]:
    names = {their_key(network.shape, name): name for name in network.model.state_dict(keep_vars=True)}
    for key, values in merged(network):
        yield names[key], network.swap_layout(names[key], values)
