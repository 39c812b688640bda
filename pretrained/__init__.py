"""Hugging Face and PEFT folders: what their settings mean, what their weights are called, and how they get in."""

from loratrain.pretrained.adapters import HARMLESS, PEFT_ENDINGS, PEFT_PREFIX, UNDERSTOOD, fresh_adapter, read_adapter
from loratrain.pretrained.architectures import (
    FAMILIES,
    GEMMA_NAMES,
    GPT2_NAMES,
    LLAMA_NAMES,
    PHI_NAMES,
    Settings,
    read_architecture,
    skeleton,
    their_key,
    their_name,
    weighted_modules,
)
from loratrain.pretrained.network import DTYPES, Network, assemble, merged
from loratrain.pretrained.weights import DERIVED, SCORE, fingerprint, initialise, map_weights, mapped, weight_files

__all__ = [
    "DERIVED",
    "DTYPES",
    "FAMILIES",
    "GEMMA_NAMES",
    "GPT2_NAMES",
    "HARMLESS",
    "LLAMA_NAMES",
    "PEFT_ENDINGS",
    "PEFT_PREFIX",
    "PHI_NAMES",
    "SCORE",
    "UNDERSTOOD",
    "Network",
    "Settings",
    "assemble",
    "fingerprint",
    "fresh_adapter",
    "initialise",
    "map_weights",
    "mapped",
    "merged",
    "read_adapter",
    "read_architecture",
    "skeleton",
    "their_key",
    "their_name",
    "weight_files",
    "weighted_modules",
]
