"""Hugging Face and PEFT folders: what their weights are called, and how they get in and out."""

from loratrain.families import read_architecture
from loratrain.pretrained.adapters import fresh_adapter, read_adapter
from loratrain.pretrained.names import PEFT_PREFIX, SCORE, weighted_modules
from loratrain.pretrained.network import DTYPES, Network, merged
from loratrain.pretrained.weights import (
    fingerprint,
    initialise,
    map_weights,
    mapped,
    materialise,
    skeleton,
    stored_dtype,
    weight_files,
)

__all__ = [
    "DTYPES",
    "PEFT_PREFIX",
    "SCORE",
    "Network",
    "fingerprint",
    "fresh_adapter",
    "initialise",
    "map_weights",
    "mapped",
    "materialise",
    "merged",
    "read_adapter",
    "read_architecture",
    "skeleton",
    "stored_dtype",
    "weight_files",
    "weighted_modules",
]
