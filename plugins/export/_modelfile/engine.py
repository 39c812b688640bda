"""Ollama runs most architectures with llama.cpp, and some with code of its own, whose results differ a little."""

from collections.abc import Mapping
from typing import Any

# With the pre-tokenizers whose rule it applies, whatever the file names.
OWN_ENGINE = {
    "gemma3": ("default",),
    "gemma4": ("default",),
    "gpt-oss": ("gpt-4o",),
    "lfm2": ("llama-bpe", "dbrx"),
    "mistral3": ("tekken",),
    "qwen3": ("qwen2",),
    "qwen3moe": ("qwen2",),
    "qwen35": ("qwen35",),
    "qwen35moe": ("qwen35",),
}


def engine_notices(architecture: str, keys: Mapping[str, Any], pre: str) -> list[str]:
    """`keys` are the architecture's in the file, and `pre` is the name of its pre-tokenizer."""
    if architecture not in OWN_ENGINE:
        return []
    differences = []
    if pre not in OWN_ENGINE[architecture]:
        differences.append("splits words by that family's usual rule, and not by this tokenizer's")
    if architecture != "gemma3":
        differences.append("may split a run of one character, such as spaces or zeros, into other tokens")
    if architecture.startswith("qwen35"):
        differences.append("may split words with combining marks in another way")
    if window := keys.get("attention.sliding_window"):
        differences.append(f"looks one token further back than the window of {window:,}")
    if not differences:
        return []
    return [f"Ollama runs {architecture} with code of its own, which {'; '.join(differences)}. llama-server does not."]
