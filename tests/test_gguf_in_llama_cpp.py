"""What the real llama.cpp computes from our GGUF files, against transformers and PEFT."""

import random
from pathlib import Path

import gguf
import peft
import pytest
import torch

from loratrain import lora
from loratrain.pretrained import weighted_modules
from loratrain.pretrained.parameters import parameter_names

import gguf_models
import helpers
from gguf_models import their_log_probs
from helpers import command, their_model, train_here
from llama_cpp import EXACT, llama_server

pytestmark = pytest.mark.services
TOKENS = random.Random(0).choices(range(20, 380), k=300)
LENGTHS = [1, 2, 3, 7, 12, 13, 24, 25, 26, 40, 65, 100]  # on both sides of the windows
TIGHT = 2e-4
WITH_GELU = 1e-2  # llama.cpp looks GELU up in a table of fp16


def error(file, expected, *flags, lengths=LENGTHS, context=256):
    """The largest, over all tokens at all positions."""
    with llama_server(file, *EXACT, *flags, context=context) as server:
        return (server.log_probs(TOKENS, lengths, expected.shape[1]) - expected).abs().max().item()


def save_adapter(base, folder="adapter", **options):
    """On every layer that llama.cpp can adapt, with rsLoRA, and with ranks and scales that differ between layers."""
    modules = weighted_modules(helpers.our_model(base))
    layers = [name for name in lora.projections(modules) if "per_layer_model_projection" not in name]
    parameters = parameter_names(modules, layers)
    targets = {"target_modules": [name for name in layers if name not in parameters]}
    targets["target_parameters"] = list(parameters.values())
    patterns = {"rank_pattern": {"down_proj": 2, "k_proj": 6}, "alpha_pattern": {"q_proj": 3, "gate_up_proj": 5}}
    return helpers.save_adapter(base, Path(folder), use_rslora=True, lora_alpha=8, **targets | patterns | options)


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(their_model(base), adapter)


def converted(capsys, source, folder, *types):
    command(capsys, "merge", source, "--output-dir", folder, "--export.gguf", *types)
    return Path(folder, "gguf")


@pytest.mark.parametrize(
    "name", [*gguf_models.FIRST, *(pytest.param(name, marks=pytest.mark.soak) for name in gguf_models.OTHERS)]
)
def test_the_merged_model_and_the_adapter_over_its_base_give_pefts_log_probabilities(name, capsys, monkeypatch):
    base = gguf_models.save_model(name, Path("base").absolute(), monkeypatch)
    adapter = save_adapter(base)
    reference = with_adapter(base, adapter)
    expected = their_log_probs(reference, TOKENS[:100], LENGTHS)
    with reference.disable_adapter():
        assert (their_log_probs(reference, TOKENS[:100], LENGTHS) - expected).abs().max() > 0.3

    tuned = converted(capsys, adapter, "tuned", "f32", "adapter")
    plain = converted(capsys, base, "plain", "f32")
    merged_error = error(tuned / "model-f32.gguf", expected)
    adapter_error = error(plain / "model-f32.gguf", expected, "--lora", tuned / "adapter.gguf")
    print(f"{name}: merged {merged_error:.1e}, adapter {adapter_error:.1e}")
    tolerance = WITH_GELU if name.startswith(("gemma", "gpt2")) else TIGHT
    assert merged_error < tolerance
    assert adapter_error < tolerance
