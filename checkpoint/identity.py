"""What makes a run the same run, and the refusal of a checkpoint that is another's."""

from pathlib import Path

from loratrain import InputError
from loratrain.backends.ranks import from_rank
from loratrain.checkpoint.format import State
from loratrain.config import differences, dotted
from loratrain.plugins import Run
from loratrain.prepare.storage import sha256
from loratrain.pretrained import Network, fingerprint
from loratrain.redaction import safe_settings

# What must stay the same for a run to go on, with the settings that can change it.
FINGERPRINTS = {
    "model": ("model.", "scratch."),
    "quantisation": ("quant.",),
    "task": ("task",),
    "data": ("data.", "split.", "seed"),
    "order": ("batch_size", "seed", "data.seed", "data.shuffle", "data.stream"),
    "adapter": ("lora.", "model.adapter"),
}


def fingerprints(run: Run, network: Network) -> dict[str, str]:
    config, uses = run.config, run.task.steps_per_batch
    return {
        "model": fingerprint(run.origin.base, network.from_files),
        "quantisation": config.quant.type + ", single" * (config.quant.type[-1] == "4" and not config.quant.double),
        "task": type(config.objective).__name__ + f", {uses} steps a batch" * (uses > 1),
        "data": run.dataset.fingerprint(),
        "order": f"{config.batch_size} a step, seed {config.data_seed}{', streamed' * config.data.stream}"
        + f", part {run.part[0]} of {run.part[1]}" * (run.part[1] > 1),
        "adapter": network.adapter.fingerprint() if network.adapter else "",
    }


def checksums(run: Run) -> dict[str, str | None]:
    """Of the weights that a run starts from. Checkpoints of earlier versions have none. `with_base` adds the base's."""
    adapter = run.origin.adapter
    return {"adapter": sha256(adapter.require("adapter_model.safetensors"))[:32] if adapter else None}


def with_base(run: Run, seconds: float | None = None) -> dict[str, str | None]:
    """The run's checksums, once its base is read."""
    found: dict[str, str | None] = run.result.setdefault("checksums", {})
    if run.base_checksum and (checksum := run.base_checksum.get(seconds)):
        found["model"] = checksum
    return found


def _result_in(earlier: State) -> State:
    """`earlier` is a result, or a checkpoint's state, which holds the result so far."""
    return earlier["result"] if "format_version" in earlier else earlier


def differing(earlier: State, run: Run, but_for: str | None = None) -> str | None:
    """The first part of FINGERPRINTS in which this run is not the earlier one. All ranks must call it."""
    for part in FINGERPRINTS:
        if part != but_for and earlier["fingerprints"][part] != run.result["fingerprints"][part]:
            return part
    result = _result_in(earlier)
    labels = [one.get("head", {}).get("id2label") for one in (result, run.result)]
    if labels[0] != labels[1]:
        return "task"
    before: dict[str, str | None] = result.get("checksums", {})
    now = from_rank(0, with_base(run) if "model" in before else run.result.get("checksums", {}))
    for part, checksum in before.items():
        if now.get(part) not in (None, checksum):
            return part
    return None


def compare(earlier: State, run: Run, where: Path) -> str:
    """Refuses what can't be continued. Returns the changes that only bend the loss curve."""
    changed = differences(dotted(safe_settings(earlier["settings"])), dotted(run.config.saved()))

    def changes(starts: tuple[str, ...]) -> str:
        return "; ".join(change for key, change in changed.items() if key.startswith(starts))

    task = f"{Path(run.config.task).stem}."
    is_older = "checksums" not in _result_in(earlier)  # its version read some rows wrongly
    part = differing(earlier, run)
    if part == "data" and is_older and not changes(FINGERPRINTS["data"]):
        _allow_other_tokens(run, where)
        part = differing(earlier, run, but_for="data")
    if part == "adapter" and earlier["fingerprints"][part] == run.result["fingerprints"][part]:
        raise another_run(where, "a run that began from another --model.adapter, or from other weights in it")
    if part:
        starts = ("task", task) if part == "task" else FINGERPRINTS[part]
        sources = {"data": "--data.path", "model": "--model.name"}
        cause = changes(starts) or f"the content of {sources.get(part, 'a file or a variable')} has changed"
        raise another_run(where, f"another run, whose {part} differs: {cause}")
    unchecked = ("model.adapter",) if is_older else ()
    return changes(("optim.", "lora.dropout", "seed", task, *unchecked))


def _allow_other_tokens(run: Run, where: Path) -> None:
    """Nothing tells corrected rows from edited ones, so the user has to ask for this."""
    cause = "the content of --data.path has changed, or this version corrects how some of its rows are read"
    if not run.config.resume:
        raise InputError(
            f"{where} was trained on other tokens: {cause}. To go on with today's, add --resume {run.folder}; "
            "to start again, --fresh."
        )
    run.log(f"notice: the run goes on with other tokens: {cause}. It may have seen rows that are now held out.")


def another_run(where: Path, what: str) -> InputError:
    return InputError(f"{where} holds {what}. Change that back, choose another --output-dir, or add --fresh.")
