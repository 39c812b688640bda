"""The run folder and its checkpoints. Whatever is written there appears whole or not at all.

A checkpoint holds each trainable weight and its two moments whole and by name, so it knows nothing of
backends or ranks.
"""

from loratrain.checkpoint.finding import find, named, newest
from loratrain.checkpoint.folder import COMPLETE, RESULTS, RUN_FILES, RunFolder, naming_a_full_disk, result_of
from loratrain.checkpoint.format import (
    FORMAT_VERSION,
    Checkpoint,
    Damaged,
    Progress,
    State,
    Trainable,
    from_rank,
    listed,
    path_of,
    read_state,
)
from loratrain.checkpoint.identity import FINGERPRINTS, checksums, fingerprints
from loratrain.checkpoint.saving import PIECE_BYTES, Saver
from loratrain.prepare.storage import as_json, flush, remove, sha256, whole_file, whole_folder, write_json, write_text

__all__ = [
    "COMPLETE",
    "FINGERPRINTS",
    "FORMAT_VERSION",
    "PIECE_BYTES",
    "RESULTS",
    "RUN_FILES",
    "Checkpoint",
    "Damaged",
    "Progress",
    "RunFolder",
    "Saver",
    "State",
    "Trainable",
    "as_json",
    "checksums",
    "find",
    "fingerprints",
    "flush",
    "from_rank",
    "listed",
    "named",
    "naming_a_full_disk",
    "newest",
    "path_of",
    "read_state",
    "remove",
    "result_of",
    "sha256",
    "whole_file",
    "whole_folder",
    "write_json",
    "write_text",
]
