"""The settings: dataclasses whose field docstrings are the help, and how they are read.

Precedence is defaults, then --config FILE.yaml, then flags and key=value words. No torch here.
"""

import contextlib
import dataclasses
import enum
import hashlib
import io
import json
import keyword
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import dotenv
import tyro

from loratrain import InputError, limits, suggestion, user_path
from loratrain.plugins import Plugin, Task, load
from loratrain.prepare.arguments import (
    PAIRS,
    VARIABLE,
    convert,
    key_of,
    merged_pairs,
    negated,
    read_settings,
    split_arguments,
)
from loratrain.prepare.encoding import read_json, read_text
from loratrain.prepare.flags import Data, Split
from loratrain.prepare.redaction import REDACTED, as_variables, in_each_text, remember, safe_settings
from loratrain.prepare.redaction import URL as URL
from loratrain.prepare.redaction import URL_SECRET as URL_SECRET
from loratrain.prepare.redaction import without_url_secrets as without_url_secrets
from loratrain.prepare.scratch import Scratch

DEFAULT_PLUGINS = ("signals", "memory", "compile", "progress", "metrics", "clock", "watchdog", "export", "report")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE_DATA = Path(__file__).parent / "examples" / "orders.jsonl"
NOT_FOR_DEEPSPEED = {"train_batch_size", "optimizer", "scheduler", "fp16", "bf16", "bfloat16", "amp", "torch_autocast"}
USUAL_FLAGS = """The flags that most runs need:
  --data.path FILE...      chats, prompts with responses, or text: JSONL, CSV, Parquet, a URL or a Hub data set
  --model.name NAME        a Hub id or a folder
  --output-dir FOLDER      the same command resumes the run that is there
  --task NAME              sft, pretrain, dpo, grpo, ppo, classification, regression or reward
  --epochs N               or --max-steps N
  --batch-size N           rows in a step, over all ranks
  --optim.lr RATE          the peak learning rate
  --lora.r N               the adapters' rank; 0 trains all weights
  --quant.type nf4         QLoRA: the base in 4 bits
  --data.max-length N      longer rows are cut, and counted
  --backend NAME           ddp, fsdp or deepspeed, under torchrun
  --config FILE.yaml       any of the settings, from a file
"""
# The data settings that say where rows are. The others make tokens, so they can't do with a ${REDACTED} in them.
DATA_SOURCES = ("data.path", "data.val_path", "data.test_path", "data.fetch_command")


@dataclass
class Model:
    """The network to start from."""

    name: str | None = DEFAULT_MODEL
    """A Hugging Face Hub id, or a folder with config.json, safetensors and tokenizer.json. None trains from scratch."""
    revision: str | None = None
    """The branch, tag or commit of a Hub model."""
    adapter: str | None = None
    """A PEFT LoRA adapter to start from. Its rank, alpha and targets apply, and by default its base."""


@dataclass
class Lora:
    """The adapters."""

    r: int = limits(16, 0, 2**16)
    """The rank. 0 trains all weights, with no adapters."""
    alpha: float = limits(32.0, 1e-9)
    """An adapter's output is scaled by alpha / r."""
    dropout: float = limits(0.0, 0, 1)
    """Dropout on each adapter's input."""
    targets: tuple[str, ...] = ()
    """Layers to adapt, by their Hugging Face names (q_proj v_proj). Default: all block linears."""
    rslora: bool = False
    """Scale by alpha / sqrt(r) instead, which suits high ranks."""
    full_modules: tuple[str, ...] = ()
    """Modules to train in full beside the adapters (lm_head norm)."""
    tokens: tuple[str, ...] = ()
    """Tokens whose embedding rows are trained. Those that the tokenizer lacks are added."""
    chat_tokens: bool = False
    """The same for the chat template's special tokens: for a base model that has never seen them."""


@dataclass
class Quant:
    """How the frozen base is stored."""

    type: Literal["none", "nf4", "fp4", "int8"] = "none"
    """Keeps the blocks' linear layers in 4 or 8 bits. nf4 is QLoRA."""
    double: bool = True
    """Quantise the scales of nf4 and fp4 too, which saves 0.37 bits a weight."""
    compute_dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """What quantised layers multiply in. auto is --precision."""


@dataclass
class Optim:
    """AdamW and its schedule."""

    type: Literal["adamw", "adamw8bit"] = "adamw"
    """adamw8bit is bitsandbytes', whose moments take a quarter of the memory."""
    lr: float = limits(3e-4, 0)
    """The peak learning rate."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls towards 0 after the warm-up."""
    warmup: float = limits(0.03, 0, 1)
    """The share of the steps over which the rate rises."""
    clip: float = limits(1.0, 0)
    """The largest gradient norm; 0 switches clipping off."""
    weight_decay: float = limits(0.0, 0)
    """Decoupled weight decay, on all but norms and biases."""
    beta1: float = limits(0.9, 0, 1)
    """Decay of the gradient's running mean."""
    beta2: float = limits(0.999, 0, 1)
    """Decay of the squared gradient's running mean."""
    eps: float = limits(1e-8, 0)
    """Added to Adam's denominator."""

    def rate(self, steps_done: int, total_steps: int) -> float:
        """Rises to the peak over the warm-up, then falls. Never 0, so that no step is wasted."""
        warmup = math.ceil(round(self.warmup * total_steps, 6))
        if steps_done < warmup:
            return self.lr * (steps_done + 1) / warmup
        progress = (steps_done - warmup) / (total_steps - warmup)
        shares = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
        return self.lr * shares[self.schedule]


@dataclass
class Fsdp:
    """For --backend fsdp."""

    strategy: Literal["full", "grad_op", "hybrid"] = "full"
    """full gathers a block for forward and again for backward; grad_op keeps it in between;
    hybrid shards within groups of ranks and replicates across them."""
    shard_size: int | None = limits(None, 1)
    """Ranks in a hybrid group. Default: those of one node."""
    cpu_offload: bool = False
    """Keep the shards, their gradients and the optimizer in host memory. Slower; saves the card's."""


@dataclass
class Deepspeed:
    """For --backend deepspeed."""

    stage: Literal[1, 2, 3] = 2
    """ZeRO stage: 1 shards the optimizer, 2 the gradients too, 3 the weights too."""
    config: str | None = None
    """Your own DeepSpeed JSON. Its stage wins; batch, optimizer and precision stay with our flags."""

    def settings(self, clip: float) -> tuple[dict[str, Any], list[str]]:
        """What DeepSpeed is given, and notices of what in the user's file is set aside.

        It sees fp32 training, one sample at a time: the loop does the batching, the schedule and
        the loss scaling, and DeepSpeed's bf16 and fp16 modes would cast the adapters too.
        """
        theirs = _without_auto(read_json(user_path(self.config))) if self.config else {}
        ours = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": clip}
        overruled = [key for key in theirs if key in ours or key in NOT_FOR_DEEPSPEED]
        notices = [f"in {self.config}, {', '.join(overruled)} have no effect: the flags set these."] * bool(overruled)
        settings = {key: value for key, value in theirs.items() if key not in overruled}
        settings.setdefault("timers", {"throughput": {"enabled": False}})  # it waits for the card in every pass
        settings = {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True} | settings
        zero = settings.setdefault("zero_optimization", {})
        if not isinstance(zero, dict) or zero.setdefault("stage", self.stage) not in (1, 2, 3):
            raise InputError(f"{self.config}: zero_optimization.stage must be 1, 2 or 3. For none, use --backend ddp.")
        if self.stage not in (zero["stage"], Deepspeed.stage):
            notices.append(f"--deepspeed.stage has no effect: {self.config} sets stage {zero['stage']}.")
        # By default it allocates 2 GB for the first, and with the second keeps a billion weights gathered.
        zero.setdefault("reduce_bucket_size", 2**24)
        zero.setdefault("stage3_max_reuse_distance", 0)
        return settings | ours, notices


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Files written for transformers leave values to it with "auto". They get DeepSpeed's defaults."""
    kept = {key: value for key, value in settings.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


@dataclass
class Speed:
    """How the same gradients are computed."""

    fused: bool = True
    """Use the hand-written passes of fused/, not their plain autograd references."""
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """auto takes, on a card, each of our Triton kernels that passes its check there. triton insists on all."""
    share_prefix: bool = True
    """Compute the tokens that open every row of a pass only once (at dropout 0)."""
    attention: Literal["auto", "flash", "tiled", "sdpa", "eager"] = "auto"
    """auto is variable-length flash attention on cards that have it, sdpa on the others, and tiled on a CPU."""
    tf32: bool = False
    """With --precision fp32 on CUDA, multiply in TF32: much faster, with about 3 digits."""
    threads: int | None = limits(None, 1, 2**16)
    """CPU threads of each rank. Default: the cores, shared out."""


@dataclass
class Config:
    """Fine-tune a language model with LoRA or QLoRA.

    Settings can also come from --config FILE.yaml, and be written as key=value words (lora.r=8).
    variables.NAME=TEXT saves a value of your own with the run.
    """

    backend: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    """How ranks share the work. The loss curve is the same under each."""
    task: str = "sft"
    """The objective: sft, pretrain, dpo, grpo, ppo, classification, regression, reward, or a Python file."""
    batch_size: int = limits(16, 1)
    """Examples per optimizer step, over all ranks."""
    micro_tokens: int | Literal["auto"] = limits("auto", 1)
    """Tokens per forward pass on one rank. Changes memory and speed, not the gradients."""
    checkpoint_layers: int | Literal["auto", "all"] = limits("auto", 0)
    """Activation checkpointing: how many layers are recomputed in backward to save memory."""
    epochs: float = limits(1.0, 1e-9)
    """Passes over the training rows."""
    max_steps: int | None = limits(None, 1)
    """Train for exactly this many steps, over as many epochs as that takes."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the base and the activations. Adapters and their moments stay fp32. auto is bf16 where the hardware has it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes CUDA where there is a card."""
    seed: int = limits(0, 0, 2**32)
    """Fixes the split, the order of rows, the adapters' first values and dropout."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit. Slower on CUDA."""
    eval_every: int = limits(100, 0)
    """Steps between validations, besides those at the start and the end; 0 for only those."""
    save_every: int = limits(100, 0)
    """Steps between checkpoints, besides the one at the end; 0 for only that."""
    log_every: int = limits(1, 1)
    """Steps between console lines. metrics.jsonl gets every step."""
    output_dir: str | None = None
    """The run folder. Default: under runs/, named from the settings."""
    resume: str | None = None
    """A checkpoint, or another run's folder, to go on from. Default: the newest in the run folder."""
    fresh: bool = False
    """Start from step 0. A run in the folder moves to earlier-N/, unless this same command left it unfinished."""
    plugins: tuple[str, ...] = ()
    """Plugins to add: built-in names, NAME for ./plugins/NAME.py, or paths that end in .py."""
    without: tuple[str, ...] = ()
    """Default plugins to leave out."""
    notes: str = ""
    """Free text, saved with the run."""
    variables: Annotated[dict[str, str], tyro.conf.Suppress] = field(default_factory=dict)
    model: Model = field(default_factory=Model)
    scratch: Scratch = field(default_factory=Scratch)
    data: Data = field(default_factory=Data)
    split: Split = field(default_factory=Split)
    lora: Lora = field(default_factory=Lora)
    quant: Quant = field(default_factory=Quant)
    optim: Optim = field(default_factory=Optim)
    speed: Speed = field(default_factory=Speed)
    fsdp: Fsdp = field(default_factory=Fsdp)
    deepspeed: Deepspeed = field(default_factory=Deepspeed)

    def __post_init__(self) -> None:
        # What the user typed, for the settings that read ${VAR}: only this form is ever saved.
        self.as_typed: dict[str, Any] = {}
        self.given: set[str] = set()  # the keys that the user set
        self.lora.r *= self.model.name is not None

    def sections(self, kind: type) -> dict[str, Any]:
        """The loaded plugins or the task: each is the section of the config that has its flags."""
        return {key: value for key, value in vars(self).items() if isinstance(value, kind)}

    @property
    def objective(self) -> Task:
        return next(section for section in vars(self).values() if isinstance(section, Task))

    @property
    def shares_prefix(self) -> bool:
        return self.speed.share_prefix and not self.lora.dropout  # with dropout, each row needs masks of its own

    @property
    def data_seed(self) -> int | None:
        """None if rows keep their order."""
        return None if not self.data.shuffle else self.seed if self.data.seed is None else self.data.seed

    def changed(self) -> dict[str, Any]:
        """The core settings that differ from their defaults, by dotted key."""
        values = flatten(self)
        return {key: values[key] for key, default in flatten(Config()).items() if values[key] != default}

    def folder(self) -> Path:
        if self.output_dir:
            return user_path(self.output_dir)
        # Left out: whatever may change between two starts of the same run.
        free = {"epochs", "max_steps", "backend", "fsdp", "deepspeed", "precision", "device", "speed"}
        free |= {"micro_tokens", "checkpoint_layers", "eval_every", "save_every", "log_every"}
        free |= {"plugins", "without", "deterministic", "data.cache_dir", "data.skip_bad_rows", "resume", "fresh"}
        named = {key: value for key, value in self.changed().items() if not {key, key.split(".")[0]} & free}
        named |= flatten(self.objective, "task.")
        digest = hashlib.sha256(json.dumps(named, sort_keys=True, default=str).encode()).hexdigest()
        model = "model" if "model.name" in self.as_typed else Path(self.model.name or "scratch").name
        data = (
            "data"
            if "data.path" in self.as_typed
            else Path([*self.saved()["data"]["path"], EXAMPLE_DATA.name][0].partition("?")[0]).stem
        )
        words = f"{model}-{data}"
        return Path("runs") / f"{re.sub(r'[^A-Za-z0-9.]+', '-', words).strip('-.')[:80]}-{digest[:8]}"

    def notices(self) -> list[str]:
        """A line for each given setting that the other settings leave without effect."""
        idle = {
            "fsdp.": self.backend != "fsdp" and f"the backend is {self.backend}",
            "deepspeed.": self.backend != "deepspeed" and f"the backend is {self.backend}",
            "fsdp.shard_size": self.fsdp.strategy != "hybrid" and "the strategy is not hybrid",
            "speed.tf32": self.precision != "fp32" and "--precision is not fp32",
            "speed.kernels": not self.speed.fused and "--speed.no-fused is given",
            "resume": self.fresh and "--fresh is given",
            "scratch.": self.model.name and "--model.name is not None",
            "quant.double": self.quant.type not in ("nf4", "fp4") and "the base is not in 4 bits",
            "quant.compute_dtype": self.quant.type == "none" and "the base is not quantised",
            "lora.dropout": not self.lora.r and "all weights are trained",
            "epochs": self.max_steps and "--max-steps is given",
            "split.val": self.data.val_path and "--data.val-path is given",
            "split.test": self.data.test_path and "--data.test-path is given",
            "split.bins": not self.split.stratify and "--split.stratify is not given",
            "split.stratify": self.objective.joins_rows and "the task joins rows into blocks",
            "data.val_split": not self.data.val_path and "--data.val-path is not given",
            "data.test_split": not self.data.test_path and "--data.test-path is not given",
            "data.max_samples": self.data.stream and "the data is streamed",
        }
        for key in ("r", "alpha", "targets", "rslora", "full_modules"):
            everything = key != "r" and not self.lora.r and "all weights are trained"
            idle[f"lora.{key}"] = "--model.adapter brings its own" if self.model.adapter else everything
        found = {key: why for key in self.changed() for start, why in idle.items() if why and key.startswith(start)}
        notices = [f"{flag(key)} has no effect: {why}." for key, why in found.items()]
        for key, value in flatten(self).items():
            if key not in ("notes", "variables") and REDACTED in str(value):
                notices.append(f"{flag(key)} was saved without a URL's secret. If the run needs that, give it again.")
        return notices

    def saved(self) -> dict[str, Any]:
        """Every setting, nested as in a YAML file, with ${VAR} as typed. Safe to store and to log."""
        tree: dict[str, Any] = {}
        values = flatten(self)
        values["variables"] = {k: v for k, v in self.variables.items() if f"variables.{k}" not in self.as_typed}
        for key in ("model.name", "model.adapter"):  # one of them may have been filled in from the other
            if values[key] and key not in self.given:
                values[key] = as_variables(values[key])
        for key, value in (values | self.as_typed).items():
            *sections, name = key.split(".")
            branch = tree
            for section in sections:
                branch = branch.setdefault(section, {})
            text = json.dumps(value.name if isinstance(value, enum.Enum) else value, default=str)
            branch[name] = safe_settings(json.loads(text), key)
        return tree


Extended = TypeVar("Extended", bound=Config)


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """By dotted key, how each setting has changed. One that `before` lacks is newer than it, and is no change."""
    keys = [key for key in now if before.get(key, now[key]) != now[key]]
    return {key: f"{flag(key)} was {json.dumps(before[key])}, and is now {json.dumps(now[key])}" for key in keys}


def dotted(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    values = {}
    for key, _, _ in _settings(type(section)):
        value = section
        for name in key.split("."):
            value = getattr(value, name)
        values[prefix + key] = value
    return values


def parse(
    argv: Sequence[str],
    prog: str = "train.py",
    base: type[Extended] = Config,  # type: ignore[assignment]
    plugins: Sequence[str] = (),
) -> Extended:
    """The command line, the YAML file that it names and .env, checked. A command may extend Config, and add plugins."""
    # Plugins and the task bring flags of their own, so they are loaded first.
    task, added, removed = read_early(argv, base, {"task": "sft", "plugins": [], "without": []}).values()
    schema = _schema(base, "".join(task[:1]), [*added, *plugins], removed)
    settings = {key: (kind, spec) for key, kind, spec in _settings(schema)}
    flags, given = _read_given(argv, schema)  # again, now that their switches are known

    # YAML values and words reach tyro as its defaults.
    values = {key: _default(spec) for key, (_, spec) in settings.items()}
    as_typed = {key: value for key, value in given.items() if VARIABLE.search(str(value))}
    for key, value in given.items():
        if key.startswith("variables."):
            values["variables"][key.removeprefix("variables.")] = convert(key, value, str)
            as_typed[key] = value
        elif key in settings and (key, value) != ("variables", None):
            values[key] = convert(key, value, settings[key][0])
        elif not (inner := [name for name in [*settings, "variables.NAME"] if name.startswith(f"{key}.")]):
            raise InputError(f"Unknown setting {key}.{_hint(key, settings)}")
        elif value is not None:  # a section may have nothing under it
            raise InputError(f"{key} is a section, not a setting. Give a setting in it, such as {inner[0]}.")
    if "help" in flags and base is Config:
        print(USUAL_FLAGS)
    values = flatten(_run_tyro(schema, flags, settings, values, prog)) | {"variables": values["variables"]}

    for key, (_, spec) in settings.items():
        if key.startswith("data.") and key not in DATA_SOURCES and REDACTED in str(values[key]):
            raise InputError(f"{flag(key)} was saved without a part of a URL that may be a secret. Give it again.")
        low, below = spec.metadata.get("limits", (None, None))
        if low is not None and isinstance(values[key], int | float) and not low <= values[key] < below:
            bounds = f"at least {low:g}" + (f" and below {below}" if below < math.inf else "")
            raise InputError(f"{flag(key)} must be {bounds}, not {as_typed.get(key, values[key])}.")
    config: Extended = _build(schema, values)
    config.as_typed, config.given = as_typed, {key.replace(".no_", ".") for key in (*flags, *given)}
    return config


def read_early(argv: Sequence[str], base: type, defaults: dict[str, Any]) -> dict[str, Sequence[str]]:
    """Loads .env, and reads a few settings as lists of words, before the others are known."""
    if Path(".env").is_file():
        for name, text in dotenv.dotenv_values(stream=io.StringIO(read_text(Path(".env")))).items():
            if text is not None:  # as UTF-8, whatever the locale
                os.environb.setdefault(name.encode(), text.encode())
    os.environ.setdefault("REDACTED", REDACTED)  # it stands for itself, so that a run's config.yaml can be read
    flags, given = _read_given(argv, base)
    return {key: flags.get(key) or convert(key, (defaults | given)[key], tuple[str, ...]) for key in defaults}


def _read_given(argv: Sequence[str], schema: type) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """The flags, and the values from YAML files and words that no flag overrules."""
    flags, words = split_arguments(argv, _switches(schema), [key for key, _, _ in _settings(schema)])
    for key in ("config", "data.path"):  # as after an unset shell variable
        if key in flags and not (flags[key] and all(flags[key])):
            raise InputError(f"{flag(key)} needs a file, and got nothing.")
    layers = [*(read_settings(user_path(path)) for path in flags.pop("config", [])), words]
    given = {key: value for layer in layers for key, value in layer.items() if key not in flags}
    pairs = [layer[PAIRS] for layer in (*layers, flags) if PAIRS in layer]
    if len(pairs) > 1 and pairs[-1]:  # each sets only its own keys; an empty one clears all
        flags.pop(PAIRS, None)
        given[PAIRS] = merged_pairs(*pairs)
    in_each_text(remember, [flags, given])
    return flags, given


def _switches(schema: type) -> set[str]:
    keys = {key for key, kind, _ in _settings(schema) if kind is bool}
    return keys | set(map(negated, keys))


def _run_tyro(schema: type, flags: dict[str, list[str]], settings: dict[str, Any], values: Any, prog: str) -> Any:
    known = ["help", *settings, *sorted(_switches(schema))]
    for key in flags.keys() - known:
        raise InputError(f"Unknown flag {flag(key)}.{_hint(flag(key), map(flag, known))}")
    for key, texts in flags.items():  # for a message like that of a YAML value
        if key in settings and settings[key][0] is not bool and not _is_list(settings[key][0]):
            if len(texts) != 1:
                raise InputError(f"{flag(key)} takes one value, and got {len(texts)}. Quote a value that has spaces.")
            convert(flag(key), texts[0], settings[key][0])
    arguments = [word for key, texts in flags.items() for word in (flag(key), *texts)]
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            default, markers = _build(schema, values, checked=False), [tyro.conf.HelptextFromCommentsOff]  # slow
            return tyro.cli(schema, args=arguments, default=default, prog=prog, config=markers)
    except SystemExit as stop:
        if not stop.code:
            raise
        unboxed = re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]", " ", complaint.getvalue().strip().partition("\n")[2])
        raise InputError(" ".join(unboxed.split())) from None


def _is_list(kind: Any) -> bool:
    return any(get_origin(option) in (tuple, list, set, dict) for option in (kind, *get_args(kind)))


def _hint(name: str, known: Iterable[str]) -> str:
    if name == "version":
        return " A manifest is run by `loratrain pipeline FILE`."
    names = list(known)
    in_section = [other for other in names if other.startswith(f"{name}.")]  # its main setting comes first
    same_ending = sorted(other for other in names if other.endswith("." + name.lstrip("-")))
    if related := in_section or same_ending:
        return f" Did you mean {related[0]}?"
    return suggestion(name, names) or " --help lists them all; a plugin's need it named in --plugins."


def _schema(base: type[Config], task: str, added: Sequence[str], removed: Sequence[str]) -> type:
    """Config, with one more section for the task and for each plugin."""
    names = list(dict.fromkeys([*DEFAULT_PLUGINS, *added]))
    for name in set(removed) - set(names):
        raise InputError(f"--without {name}: no such plugin is in use. In use: {', '.join(names)}.")
    wanted = [(task, Task), *((name, Plugin) for name in names if name not in removed)]
    sections: dict[str, type] = {}
    for name, kind in wanted:
        key = key_of(Path(name).stem)
        if key in sections or key in vars(base()) or hasattr(base, key) or key in ("config", "help"):
            raise InputError(f"{name}: its flags would start with {flag(key)}, which is taken. Rename the file.")
        if not key.isidentifier() or keyword.iskeyword(key):
            raise InputError(f"{name}: a file's name becomes its flags' prefix. Rename it like my_plugin.py.")
        sections[key] = load(name, kind)
    fields = [(key, section, field(default_factory=section)) for key, section in sections.items()]
    return dataclasses.make_dataclass("Config", fields, bases=(base,), namespace={"__doc__": base.__doc__})


def _fields(section: type) -> list[tuple[dataclasses.Field[Any], Any]]:
    kinds = get_type_hints(section)
    return [(spec, kinds[spec.name]) for spec in dataclasses.fields(section) if spec.init]


def _settings(section: type, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    for spec, kind in _fields(section):
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from _settings(kind, f"{prefix}{spec.name}.")
        else:
            yield prefix + spec.name, kind, spec


def _default(spec: dataclasses.Field[Any]) -> Any:
    if spec.default_factory is not dataclasses.MISSING:
        return spec.default_factory()
    return tyro.MISSING if spec.default is dataclasses.MISSING else spec.default


def _build(section: Any, values: dict[str, Any], prefix: str = "", checked: bool = True) -> Any:
    """Dotted values to nested dataclasses. Unchecked, no __post_init__ runs: values may be missing."""
    arguments = {}
    for spec, kind in _fields(section):
        key = prefix + spec.name
        arguments[spec.name] = values[key] if key in values else _build(kind, values, key + ".", checked)
    if checked:
        return section(**arguments)
    instance = object.__new__(section)
    vars(instance).update(arguments)
    return instance
