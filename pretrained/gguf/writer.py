"""Writes a GGUF file a tensor at a time. Its header lists all tensors, so their shapes are given first."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from loratrain import RunError

PIECE_VALUES = 2**22  # that are converted at once
FP16_MAX = torch.finfo(torch.float16).max
LARGEST = {Kind.F16: FP16_MAX, Kind.Q8_0: 127 * FP16_MAX}  # Q8_0's scales are fp16
# llama.cpp computes with these only in fp32, or as with routers would choose other experts.
ALWAYS_FP32 = re.compile(r".*(\.bias|(ffn_gate_inp(_shexp)?|ssm_conv1d|shortconv\.conv|position_embd)\.weight)")


def write_file(
    path: Path,
    writer: gguf.GGUFWriter,
    shapes: Mapping[str, torch.Size],
    tensors: Iterable[tuple[str, Tensor]],
    file_type: str,
) -> None:
    """`writer` has the keys. `tensors` come in the order of `shapes`. `file_type` is f32, f16, bf16 or q8_0."""
    kinds = {name: _kind_for(name, shape, Kind[file_type.upper()]) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kinds[name]))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kinds[name])
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    # The package's own way takes each tensor whole, and reports a full disk without its errno.
    with path.open("ab") as file:
        for planned, (name, values) in zip(shapes.items(), tensors, strict=True):
            if planned != (name, values.shape):
                raise RunError(f"{name} {list(values.shape)} is not as the model's family describes it.")
            writer.write_padding(file, file.tell())
            for piece in _pieces(values):
                file.write(_encoded(name, piece, kinds[name]).data)
        writer.write_padding(file, file.tell())


def _kind_for(name: str, shape: torch.Size, wanted: Kind) -> Kind:
    if len(shape) == 1 or ALWAYS_FP32.fullmatch(name):
        return Kind.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Kind.F16 if shape[-1] % block_size else wanted


def _pieces(values: Tensor) -> Iterator[Tensor]:
    """Views of whole rows, in the order in which they are stored."""
    for matrix in values if values.ndim == 3 else [torch.atleast_2d(values)]:
        yield from matrix.split(max(1, PIECE_VALUES // matrix.shape[1]))


def _encoded(name: str, rows: Tensor, kind: Kind) -> np.ndarray:
    rows = rows.detach().to("cpu", torch.float32).contiguous()
    largest = rows.abs().max().item()
    if not math.isfinite(largest):
        raise RunError(f"{name} has values that are not finite.")
    if largest > LARGEST.get(kind, math.inf):
        raise RunError(f"{name} has values that are too large for {kind.name.lower()}. Give --export.gguf bf16 or f32.")
    if kind == Kind.BF16:
        return rows.bfloat16().view(torch.uint8).numpy()
    if kind == Kind.F16:
        return rows.half().numpy()
    return gguf.quantize(rows.numpy(), kind)
