"""The reference's log-probabilities for DPO and KTO, computed once for each pair of sequences."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from loratrain.backends.ranks import from_all_ranks
from loratrain.data import Step
from loratrain.plugins import Run
from loratrain.plugins.tasks._inference import Policy, model_outputs
from loratrain.plugins.tasks._reference import STARTING_ADAPTER
from loratrain.prepare import storage
from loratrain.prepare.examples import Example

RECORD = np.dtype([("pair", "<u8"), ("log_probs", "<f8", 2)])  # the file is a row of these


class ReferenceCache:
    """`cache[pair]` is the reference's log-probability of each response: in DPO, the chosen and the rejected one.

    With `on_disk`, a file in the run folder keeps them for a resume.
    """

    def __init__(self, run: Run, policy: Policy = contextlib.nullcontext, on_disk: bool = True) -> None:
        self.run = run
        self.policy = policy
        self.file = cache_file(run) if on_disk and run.rank == 0 else None
        self.log_probs: dict[int, list[float]] = {}
        if on_disk:
            records = from_all_ranks(read_records(self.file) if self.file else None)[0]
            self.log_probs = dict(zip(records["pair"].tolist(), records["log_probs"].tolist(), strict=True))

    def __getitem__(self, pair: Example) -> list[float]:
        return self.log_probs[key_of(pair)]

    def compute(self, pairs: list[Example]) -> Iterator[Step]:
        """Runs the reference on the pairs that are new. Yields NOT_YET before each pass."""
        by_key = {key_of(pair): pair for pair in pairs}
        new = {key: pair for key, pair in by_key.items() if key not in self.log_probs}
        if not new:
            return
        step = self.run.loader.step(list(new.values()))
        token_log_probs = yield from model_outputs(self.run, step, self.policy)
        totals = np.array([response.sum(dtype=np.float64) for response in token_log_probs])  # [2 * pairs]
        records = list(zip(new, totals.reshape(-1, 2).tolist(), strict=True))
        self.log_probs.update(records)
        if self.file:
            with self.file.open("ab") as file:
                file.write(np.array(records, RECORD).tobytes())

    def forget(self, pairs: list[Example]) -> None:
        for pair in pairs:
            self.log_probs.pop(key_of(pair), None)


def key_of(pair: Example) -> int:
    digest = hashlib.sha256(pair.tokens.tobytes() + pair.trained.tobytes()).digest()
    return int.from_bytes(digest[:8], "little")


def cache_file(run: Run) -> Path:
    """Named after all that the reference's outputs depend on."""
    fingerprints = run.result["fingerprints"]
    weights = [fingerprints[name] for name in ("model", "adapter", "rope_factor") if name in fingerprints]
    key = storage.key(weights, run.config.quant, run.state[STARTING_ADAPTER], run.dtype, run.config.seed)
    return run.folder / f"reference-{key}.bin"


def read_records(path: Path) -> np.ndarray:
    with path.open("ab") as file:
        file.truncate(file.tell() - file.tell() % RECORD.itemsize)  # a kill may have cut the last record short
    records = np.fromfile(path, RECORD)
    return records[(records["log_probs"] < 0).all(1)]  # a power cut may have left zeros
