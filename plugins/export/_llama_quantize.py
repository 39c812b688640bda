"""The types that only llama.cpp's own `llama-quantize` can write."""

import shutil
import subprocess
from pathlib import Path

from loratrain import InputError, RunError

PROGRAM = "llama-quantize"
TYPES = ("q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k")
SMALLEST_BLOCK = 32


def among(types: list[str]) -> list[str]:
    return [file_type for file_type in types if file_type in TYPES]


def check_width(width: int, file_type: str) -> None:
    """Other matrices fall back to f16, but for the head the program has nothing wider than q8_0."""
    if width % SMALLEST_BLOCK:
        raise InputError(
            f"--export.gguf {file_type} needs a model whose width is a multiple of {SMALLEST_BLOCK}, and this one's is "
            f"{width}. Take f16."
        )


def find_program(file_type: str) -> str:
    program = shutil.which(PROGRAM)
    if program is None:
        raise InputError(
            f"--export.gguf {file_type} needs {PROGRAM}, which is not on the PATH. Install llama.cpp "
            "(conda install -c conda-forge llama.cpp, or brew install llama.cpp), or take q8_0, which needs no program."
        )
    return program


def quantize(source: Path, target: Path, file_type: str) -> None:
    command = [find_program(file_type), str(source.absolute()), str(target.absolute()), file_type.upper()]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if done.returncode or not target.is_file():
        last_words = " ".join(done.stdout.strip().splitlines()[-2:])
        raise RunError(
            f"{PROGRAM} failed on {file_type}, with status {done.returncode}: {last_words[-400:]} "
            "Check that the disk has room, and that llama.cpp is recent."
        )
