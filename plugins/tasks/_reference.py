"""The policy that a run started from, and passes without a gradient whose results every rank gets."""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from loratrain import InputError, data, printable, redaction
from loratrain.plugins import Run, _loading
from loratrain.prepare import storage
from loratrain.prepare.examples import Example

Policy = Callable[[], contextlib.AbstractContextManager[Any]]
Passes = Generator[data.Step, None, list[np.ndarray]]


def from_all_ranks(value: Any) -> list[Any]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def outputs(run: Run, step: data.Step, policy: Policy = contextlib.nullcontext) -> Passes:
    """The model's outputs for each sequence of the step, in order."""
    places, own = {id(example): place for place, example in enumerate(step.examples)}, {}
    for batch in step.passes:
        yield data.NOT_YET
        run.passes_done += 1
        with torch.no_grad(), policy():
            run.model.eval()
            parts = iter(run.model(batch).cpu().split(batch.owners.bincount().tolist()))
        for example in batch.examples if batch.weight else ():
            own[places[id(example)]] = [next(parts).numpy() for _ in example.sequences()]
    pooled = {place: found for part in from_all_ranks(own) for place, found in part.items()}
    return [values for place in sorted(pooled) for values in pooled[place]]


def check_start(run: Run) -> None:
    """For on_plan. A resume takes the reference from --model.adapter again, so that must not have changed."""
    base, adapter = run.origin.base, run.origin.adapter
    run.result["start"] = {
        "name": base.location(),
        "revision": base.revision,
        "adapter": adapter and adapter.location(),
    }
    run.result["start"] = redaction.in_each_text(redaction.as_variables, run.result["start"])
    files = [adapter.require(f"adapter_{name}") for name in ("model.safetensors", "config.json")] if adapter else []
    checksum = storage.key(*map(storage.sha256, files))
    if run.state.setdefault("starting adapter", checksum) != checksum:
        raise InputError("This run began from another --model.adapter, which is its reference. Use it, or add --fresh.")


def starting_policy(run: Run) -> Policy:
    """For on_optimizer. Keeps this rank's part of what is trained, as a rule only adapters, to swap it in."""
    kept = [weight.clone() for weight in run.own_weights()]

    def swap() -> None:
        for weight, other in zip(run.own_weights(), kept, strict=True):
            values = weight.clone()
            weight.copy_(other)
            other.copy_(values)

    @contextlib.contextmanager
    def swapped() -> Iterator[None]:
        swap()
        try:
            yield
        finally:
            swap()

    return swapped


def exported_start(run: Run) -> Run:
    """For `loratrain eval`: what the adapter or the model was trained from. Where that is not known, its base."""
    origin = run.origin
    model = origin.about.get("start", {})
    model |= {"name": origin.base.name, "revision": origin.base.revision} if origin.adapter or not model else {}
    flags = [f"model.{key}={value}" for key, value in model.items()]
    flags += [f"quant.{key}={value}" for key, value in vars(run.config.quant).items()]
    used = f"{model['name']}, with {model.get('adapter') or 'no adapter'}"
    try:
        start = _loading.beside(run, [*flags, *(f"--plugins={name}" for name in run.config.plugins)])
    except InputError as error:
        raise InputError(f"The reference is what training started from: {used}. Put it back there. ({error})") from None
    if run.rank == 0:
        print(printable(f"Reference: {used}."), file=sys.stderr)
    _loading.load(start)
    return start


class Remembered:
    """The reference's log-probability of each response of a pair. A file in the run folder keeps them for a resume."""

    LINE = np.dtype([("pair", "<u8"), ("log_probs", "<f8", 2)])

    def __init__(self, run: Run, policy: Policy = contextlib.nullcontext, on_disk: bool = True) -> None:
        self.run, self.policy, self.file = run, policy, None
        self.known: dict[int, list[float]] = {}
        if not on_disk:
            return
        found = [run.result["fingerprints"][name] for name in ("model", "adapter")]
        key = storage.key(found, run.config.quant, run.state["starting adapter"], run.dtype, run.config.seed)
        if run.rank == 0:
            self.file = run.folder / f"reference-{key}.bin"
            with self.file.open("ab") as file:
                file.truncate(file.tell() - file.tell() % self.LINE.itemsize)  # a kill may have cut the last line
        lines = from_all_ranks(np.fromfile(self.file, self.LINE) if self.file else None)[0]
        lines = lines[(lines["log_probs"] < 0).all(1)]  # a power cut may leave zeros
        self.known = dict(zip(lines["pair"].tolist(), lines["log_probs"].tolist(), strict=True))

    @staticmethod
    def key(pair: Example) -> int:
        return int.from_bytes(hashlib.sha256(pair.tokens.tobytes() + pair.trained.tobytes()).digest()[:8], "little")

    def __getitem__(self, pair: Example) -> list[float]:
        return self.known[self.key(pair)]

    def learn(self, pairs: list[Example]) -> Iterator[data.Step]:
        if new := {key: pair for pair in pairs if (key := self.key(pair)) not in self.known}:
            found = yield from outputs(self.run, self.run.loader.step(list(new.values())), self.policy)
            totals = np.array([values.sum(dtype=np.float64) for values in found]).reshape(-1, 2).tolist()
            self.known.update(zip(new, totals, strict=True))
            if self.file:
                with self.file.open("ab") as file:
                    file.write(np.array([(key, self.known[key]) for key in new], self.LINE).tobytes())
