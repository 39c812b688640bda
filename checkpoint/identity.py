"""What makes a run the same run, and the refusal of a checkpoint that is another's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain import InputError
from loratrain.backends.ranks import from_rank
from loratrain.checkpoint.format import State
from loratrain.config import Config
from loratrain.config_keys import differences, dotted
from loratrain.prepare.mixture import mixture_of
from loratrain.redaction import safe_settings

# What must stay the same for a run to go on, with the settings that can change it.
FINGERPRINTS = {
    "model": ("model.", "scratch."),
    "quantisation": ("quant.",),
    "task": ("task",),
    "data": ("data.", "split.", "seed", "pretrain.keep_rest"),
    "order": ("batch_size", "seed", "data.seed", "data.shuffle", "data.stream", "data.weights"),
    "adapter": ("lora.", "model.adapter"),
}
BEFORE_THEY_EXISTED = {"data.weights": [], "pretrain.keep_rest": False}  # for settings that an earlier version saved
BEFORE_THEY_EXISTED |= {"lora.dora": False, "lora.plus": 1.0}
BEFORE_THEY_EXISTED |= {"dpo.loss": "sigmoid"}
BEFORE_THEY_EXISTED |= {"grpo.loss": "dapo", "grpo.mask_truncated": False, "grpo.kl_correction": False}
BEFORE_THEY_EXISTED |= {"grpo.clip_high": None, "grpo.minibatches": 1, "ppo.clip_high": None, "ppo.minibatches": 1}


def quantisation_of(config: Config) -> str:
    is_single = config.quant.type in ("nf4", "fp4") and not config.quant.double
    return f"{config.quant.type}, single" if is_single else config.quant.type


def rope_fingerprint(factor: float | None) -> dict[str, str]:
    return {"rope_factor": repr(float(factor))} if factor and factor != 1 else {}


def fingerprints_of(config: Config, model: str, data: str, adapter: str, part: tuple[int, int]) -> dict[str, str]:
    """One text for each of FINGERPRINTS. `model`, `data` and `adapter` are theirs; `part` is that of each step."""
    task = type(config.objective).__name__
    if config.objective.steps_per_batch > 1:
        task += f", {config.objective.steps_per_batch} steps a batch"
    order = f"{config.batch_size} a step, seed {config.data_seed}"
    if config.data.stream:
        order += ", streamed"
    if mixture := mixture_of(config.data):
        order += f", in shares of {' '.join(map(str, mixture.shares))}"
    if part[1] > 1:
        order += f", part {part[0]} of {part[1]}"
    return {
        "model": model,
        "quantisation": quantisation_of(config),
        "task": task,
        "data": data,
        "order": order,
        "adapter": adapter,
        **rope_fingerprint(config.model.rope_factor),
        **({"optim_type": "muon"} if config.optim.type == "muon" else {}),  # both AdamWs keep the same moments
    }


@dataclass(frozen=True)
class Identity:
    """This run, as it is compared with an earlier one. All ranks must call the methods together.

    `earlier` is a result with its settings, or a checkpoint's state.
    """

    config: Config
    folder: Path
    fingerprints: dict[str, str]  # those of FINGERPRINTS; if used, "rope_factor", "optim_type" and "optimizer"
    labels: Any  # a classifier's, by number
    checksums: dict[str, str | None]  # of the weights that the run starts from, as far as they are known
    base_checksum: Callable[[], str | None]  # waits until rank 0 has read the base

    def differing(self, earlier: State, but_for: str | None = None) -> str | None:
        """The first part in which this run is not the earlier one."""
        for part in ("rope_factor", *FINGERPRINTS, "optimizer", "optim_type"):  # the factor can change the data too
            if part != but_for and earlier["fingerprints"].get(part) != self.fingerprints.get(part):
                return part
        result = _result_in(earlier)
        if labels_in(result) != self.labels:
            return "task"
        before: dict[str, str | None] = result.get("checksums", {})
        now = dict(self.checksums)
        if "model" in before:
            now["model"] = self.base_checksum() or now.get("model")
        now = from_rank(0, now)
        for part, checksum in before.items():
            if now.get(part) not in (None, checksum):
                return part
        return None

    def compare(self, earlier: State, where: Path, log: Callable[[str], None]) -> str:
        """Refuses what can't be continued. Returns the changes that only bend the loss curve."""
        is_older = "checksums" not in _result_in(earlier)  # its version read some rows wrongly
        part = self.differing(earlier)
        if part == "data" and is_older and not self._changes(earlier, FINGERPRINTS["data"]):
            self._allow_other_tokens(where, log)
            part = self.differing(earlier, but_for="data")
        if part:
            raise another_run(where, self._describe_difference(earlier, part))

        harmless = ["optim.", "lora.dropout", "lora.plus", "seed", self._task_prefix()]
        harmless += [f"{plugin}." for plugin in self.fingerprints.get("optimizer", "").split()]
        if is_older:  # it has no checksum of the adapter that it began from
            harmless.append("model.adapter")
        return self._changes(earlier, tuple(harmless))

    def _describe_difference(self, earlier: State, part: str) -> str:
        if part == "optimizer":
            before = _optimizer_in(earlier["fingerprints"])
            now = _optimizer_in(self.fingerprints)
            return f"another run, whose optimizer differs: it was {before}, and is now {now}"
        if part == "optim_type":
            return f"another run, whose optimizer differs: {self._changes(earlier, ('optim.type',))}"
        if part == "rope_factor":
            before, now = (fingerprints.get(part, "1") for fingerprints in (earlier["fingerprints"], self.fingerprints))
            return f"another run, whose --model.rope-factor was {before}, and is now {now}"
        if part == "adapter" and earlier["fingerprints"][part] == self.fingerprints[part]:
            return "a run that began from another --model.adapter, or from other weights in it"
        prefixes = ("task", self._task_prefix()) if part == "task" else FINGERPRINTS[part]
        source = {"data": "--data.path", "model": "--model.name"}.get(part, "a file or a variable")
        tools = f"{self._task_prefix()}tools"
        if part == "data" and dotted(self.config.saved()).get(tools):  # their schemas are in the prompts
            source += f" or a schema of --{tools}"
        if part == "data":
            prefixes += (tools,)
        cause = self._changes(earlier, prefixes) or f"the content of {source} has changed"
        if part == "data" and not self._changes(earlier, prefixes):
            cause += ", or another version of loratrain read some of its rows in another way"
        return f"another run, whose {part} differs: {cause}"

    def _changes(self, earlier: State, prefixes: tuple[str, ...]) -> str:
        """In words, for the settings whose keys start so."""
        before = BEFORE_THEY_EXISTED | dotted(safe_settings(earlier["settings"]))
        changed = differences(before, dotted(self.config.saved()))
        return "; ".join(change for key, change in changed.items() if key.startswith(prefixes))

    def _task_prefix(self) -> str:
        return f"{Path(self.config.task).stem}."

    def _allow_other_tokens(self, where: Path, log: Callable[[str], None]) -> None:
        """Nothing tells corrected rows from edited ones, so the user has to ask for this."""
        cause = "the content of --data.path has changed, or this version corrects how some of its rows are read"
        if not self.config.resume:
            raise InputError(
                f"{where} was trained on other tokens: {cause}. To go on with today's, add --resume {self.folder}; "
                "to start again, --fresh."
            )
        log(f"notice: the run goes on with other tokens: {cause}. It may have seen rows that are now held out.")


def labels_in(result: State) -> Any:
    return result.get("head", {}).get("id2label")


def _result_in(earlier: State) -> State:
    """A checkpoint's state holds the result so far."""
    return earlier["result"] if "format_version" in earlier else earlier


def _optimizer_in(fingerprints: dict[str, str]) -> str:
    if "optimizer" in fingerprints:
        return f"that of the plugin {fingerprints['optimizer']}"
    return "the built-in Muon" if fingerprints.get("optim_type") == "muon" else "the built-in AdamW"


def another_run(where: Path, what: str) -> InputError:
    return InputError(f"{where} holds {what}. Change that back, choose another --output-dir, or add --fresh.")
