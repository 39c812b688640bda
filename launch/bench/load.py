"""`loratrain bench load`: each rank's peak anonymous memory while a large model is read, quantised and sharded."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
import tyro

from loratrain import pretrained
from loratrain.launch.bench.measure import HERE, launcher, run_process
from loratrain.prepare.scratch import END, byte_tokenizer
from loratrain.pretrained.names import their_key

# Qwen2.5-1.5B, whose large vocabulary makes it the harder case: embeddings are not quantised.
SHAPE = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
BACKENDS = {"fsdp": ["--backend", "fsdp"], "zero3": ["--backend", "deepspeed", "--deepspeed.stage", "3"]}


@dataclass
class Load:
    """Load random weights in the shape of Qwen2.5-1.5B with NF4. Needs 3 GB in the temporary folder."""

    backends: tuple[Literal["fsdp", "zero3"], ...] = ("fsdp", "zero3")
    """The backends to try."""
    ranks: int = 2
    """How many processes share the model."""
    layers: int = 28
    """The model's depth."""
    vocabulary: int = 151936
    """The rows of its embedding."""


def write_model(folder: Path, bench: Load) -> int:
    """Returns its size in bytes."""
    settings = SHAPE | {"num_hidden_layers": bench.layers, "vocab_size": bench.vocabulary}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    shape = pretrained.read_architecture(settings, "the random model")
    noise = (torch.randn(2**24 + 1) * 0.02).bfloat16()  # repeated to fill each weight, which is faster than drawing all
    weights = {}
    for name, empty in pretrained.skeleton(shape).named_parameters():
        values = noise.repeat(empty.numel() // len(noise) + 1)[: empty.numel()]
        weights[their_key(shape, name)] = values.clone().view(empty.shape)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return sum(weight.nbytes for weight in weights.values())


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Load, args=argv, prog=prog)
    with tempfile.TemporaryDirectory() as scratch:
        size = write_model(Path(scratch), bench)
        print(f"The model has {size / 2e9:.2f}B weights: {size / 1e9:.2f} GB in bf16. Each rank's peak over idle:")
        for backend in bench.backends:
            folder = Path(scratch, backend)
            flags = ["--model.name", scratch, "--data.chat-template", "chatml"]
            flags += ["--quant.type", "nf4", "--device", "cpu"]
            flags += [*BACKENDS[backend], "--output-dir", str(folder), "--plugins", str(HERE / "loading_peak.py")]
            run_process([*launcher(bench.ranks), *flags], {})
            peaks = [int(path.read_text()) for path in sorted(folder.glob("peak-*"))]
            print(f"{backend:8}" + ", ".join(f"{peak / 1e9:.2f} GB ({peak / size:.0%})" for peak in peaks), flush=True)
