"""The settings, as dataclasses whose field docstrings are the help. arguments.py reads them. No torch here."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from loratrain import limits, user_path
from loratrain.config_keys import as_json, fields_of, flag, flatten, name_of, nested, unused_additions
from loratrain.redaction import REDACTED, as_variables, safe_settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE_DATA = Path(__file__).parent / "examples" / "orders.jsonl"
# The settings and sections that may change between two starts of the same run, and so don't name its folder.
NOT_IN_FOLDER_NAME = {
    *("epochs", "max_steps", "resume", "fresh"),
    *("backend", "fsdp", "deepspeed", "precision", "device", "speed", "micro_tokens", "checkpoint_layers"),
    *("tile_tokens", "offload_activations", "context_parallel"),
    *("eval_every", "save_every", "log_every", "plugins", "without", "deterministic"),
    *("data.cache_dir", "data.skip_bad_rows", "data.ignore_media"),
}


@dataclass
class Model:
    """The network to start from."""

    name: str | None = DEFAULT_MODEL
    """A Hugging Face Hub id, or a folder with config.json, safetensors and tokenizer.json. None trains from scratch."""
    revision: str | None = None
    """The branch, tag or commit of a Hub model."""
    adapter: str | None = None
    """A PEFT LoRA adapter to start from. Its rank, alpha and targets apply, and by default its base."""
    rope_factor: float | None = limits(None, 1, 2**16, kw_only=True)
    """Multiply the model's length by this, with YaRN or the scaling that it has. Default: --model.adapter's, or 1."""


@dataclass
class Scratch:
    """The GPT-style decoder that --model.name None trains from random weights."""

    width: int = limits(256, 1)
    """The size of a token's vector."""
    heads: int = limits(4, 1)
    """Attention heads. They must divide the width."""
    layers: int = limits(4, 1)
    """Blocks."""
    length: int = limits(256, 2)
    """The most tokens that it can read."""
    vocabulary: int | None = limits(None, 1)
    """Rows of the embedding. Default: the size of --data.tokenizer, or of the built-in one for bytes."""


@dataclass
class Columns:
    """Column names, where detection doesn't fit."""

    input: str | None = None
    """The prompt, the chat messages, or the text."""
    target: str | None = None
    """The response, which is what the model learns to write."""
    label: str | None = None
    """The class or number of a labelled text."""
    chosen: str | None = None
    """The better response of a preference pair."""
    rejected: str | None = None
    """The worse one."""
    system: str | None = None
    """The row's system prompt."""


@dataclass
class Data:
    """What to train on. `loratrain preview` shows the result, and `loratrain prepare` sums it up."""

    path: tuple[str, ...] = ()
    """Files, folders, globs, URLs, Hub data sets (owner/name) or catalogue ids. Default: the shipped example."""
    weights: tuple[float, ...] = field(default=(), kw_only=True)
    """Each path's share of the rows that are drawn, as in 0.7 0.3. A source that runs out is repeated."""
    val_path: tuple[str, ...] = ()
    """Validation data, in place of the share that --split.val holds out."""
    test_path: tuple[str, ...] = ()
    """Test data, in place of the share that --split.test holds out."""
    format: Literal["auto", "messages", "prompt_response", "preference", "labelled", "text"] = "auto"
    """The layout of a row."""
    columns: Columns = field(default_factory=Columns)
    template: str | None = None
    """Makes the prompt or the text from columns, as in 'Translate to {language}: {sentence}'."""
    response_template: str | None = None
    """Makes the response in the same way."""
    system: str | None = None
    """A system prompt for the conversations that have none."""
    filter: str | None = None
    """FILE.py or FILE.py:NAME, with a function keep(row) that says whether to use a row."""
    skip_bad_rows: bool = False
    """Count a row that can't be used and go on, rather than stop. A damaged file still stops the run."""
    max_length: int | None = limits(None, 2)
    """Longer rows are cut and counted. Default: 2048, or the model's limit if that is lower."""
    max_samples: int | None = limits(None, 1)
    """Use only this many rows, taken after shuffling and before splitting."""
    shuffle: bool = True
    """Shuffle before splitting, and again for every epoch."""
    seed: int | None = limits(None, 0, 2**32)
    """Fixes the split and the order of rows. Default: --seed."""
    chat_template: str | None = None
    """llama3, chatml, none (join prompt and response), or a Jinja file. Default: the model's."""
    tokenizer: str | None = None
    """A Hub id or a folder whose tokenizer and chat template are used in place of the model's."""
    stream: bool = False
    """Fetch and tokenise while training, for a corpus larger than the disk. Needs --max-steps."""
    subset: str | None = None
    """The subset of a Hub data set."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set."""
    split: str = "train"
    """The split that --data.path takes from a Hub data set or a folder with several."""
    val_split: str = "validation"
    """The same for --data.val-path."""
    test_split: str = "test"
    """The same for --data.test-path."""
    catalogue: str | None = None
    """A YAML or JSON file that gives each data set id a location and a sha256."""
    fetch_command: str | None = None
    """A command that fetches a data set by its id, as in 'mytool get {id} --into {folder}'."""
    reader: str | None = None
    """FILE.py or FILE.py:NAME, with a function read(path) that yields the rows of a file as dicts."""
    file_type: Literal["auto", "json", "csv", "unquoted_tsv", "lines", "paragraphs", "document"] = "auto"
    """How to read text files. The last three are plain text, and say what counts as a row."""
    encoding: str | None = None
    """Of text files that are not UTF-8, UTF-16 or Windows-1252, as in shift_jis."""
    decimal: Literal["auto", "comma", "point"] = "auto"
    """The decimal mark in numeric labels. With point, they stay as typed."""
    cache_dir: str | None = None
    """Where token shards and downloads are kept. Default: $LORATRAIN_CACHE, or ~/.cache/loratrain."""
    header: bool = True
    """A table's first row names its columns. With --data.no-header, they are named by number: 1, 2, 3."""
    quote: str = '"'
    """The character around a table's cells that hold the delimiter or a line break."""
    chat_options: tuple[str, ...] = ()
    """KEY=VALUE variables for the chat template, in training and in sampling, as in enable_thinking=false."""
    ignore_media: bool = False
    """Use the text of a row that has a column of images, audio or video, rather than refuse the row."""


@dataclass
class Split:
    """Shares of the rows that are held out. Identical rows stay together."""

    val: float = limits(0.05, 0, 1)
    """The share for validation."""
    test: float = limits(0.0, 0, 1)
    """The share that is scored once, after training."""
    stratify: str | None = None
    """Give each split the same mix of this column's values, or of those of a function stratum(row) in FILE.py."""
    bins: int | None = limits(None, 2)
    """The values to stratify by are numbers: group them in this many bins of equal count."""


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
    """Layers to adapt, by their Hugging Face names (q_proj v_proj). Default: all block linears and experts."""
    rslora: bool = False
    """Scale by alpha / sqrt(r) instead, which suits high ranks."""
    full_modules: tuple[str, ...] = ()
    """Modules to train in full beside the adapters (lm_head norm)."""
    tokens: tuple[str, ...] = ()
    """Tokens whose embedding rows are trained. Those that the tokenizer lacks are added."""
    chat_tokens: bool = False
    """The same for the chat template's special tokens: for a base model that has never seen them."""
    expert_r: int | None = limits(None, 0, 2**16)
    """The rank of each expert's adapters; 0 leaves the experts out. Default: r / experts per token, at least 1."""
    dora: bool = field(default=False, kw_only=True)
    """DoRA: train the length of each of a weight's rows apart from its direction."""
    plus: float = limits(1.0, 1e-9, kw_only=True)
    """LoRA+: B, and any vector that is trained, learns at this many times --optim.lr."""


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
    """The optimizer and its schedule."""

    type: Literal["adamw", "adamw8bit", "muon"] = "adamw"
    """adamw8bit's moments take a quarter of the memory. muon is for the hidden matrices, with AdamW for the rest."""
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
    momentum: float = limits(0.95, 0, 1, kw_only=True)
    """Decay of Muon's running mean of the gradient."""

    def rate(self, steps_done: int, total_steps: int) -> float:
        """Rises to the peak over the warm-up, then falls. Never 0, so that no step is wasted."""
        warmup = math.ceil(round(self.warmup * total_steps, 6))
        if steps_done < warmup:
            return self.lr * (steps_done + 1) / warmup
        progress = (steps_done - warmup) / (total_steps - warmup)
        if self.schedule == "cosine":
            return self.lr * ((1 + math.cos(math.pi * progress)) / 2)
        if self.schedule == "linear":
            return self.lr * (1 - progress)
        return self.lr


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


@dataclass
class Speed:
    """How the same gradients are computed."""

    fused: bool = True
    """Use the hand-written passes of fused/, not their plain autograd references."""
    kernels: Literal["auto", "triton", "torch"] = field(default="auto", kw_only=True)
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
    """The objective: sft, pretrain, dpo, kto, grpo, ppo, distill, classification, regression, reward, or a .py file."""
    batch_size: int = limits(16, 1)
    """Examples per optimizer step, over all ranks."""
    micro_tokens: int | Literal["auto"] = limits("auto", 1)
    """Tokens per forward pass on one rank. Changes memory and speed, not the gradients."""
    checkpoint_layers: int | Literal["auto", "all"] = limits("auto", 0)
    """Activation checkpointing: how many layers are recomputed in backward to save memory."""
    tile_tokens: int | Literal["auto"] = limits("auto", 0, kw_only=True)
    """All but attention works on this many of a pass's tokens at a time, and again in backward; 0 for all at once."""
    offload_activations: bool = field(default=False, kw_only=True)
    """Keep checkpointed layers' inputs in host memory. Without this, auto does so only if nothing else fits."""
    context_parallel: int = limits(1, 1, kw_only=True)
    """Split each row over this many ranks, under DDP or FSDP."""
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
    """Plugins to leave out: default ones, or those of --config, whose settings there go with them."""
    notes: str = ""
    """Free text, saved with the run."""
    variables: dict[str, str] = field(default_factory=dict)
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
        self.dropped: dict[str, list[str]] = {}  # by key, the Python objects of a trained run that are gone
        if self.model.name is None:  # from scratch, all weights are trained
            self.lora.r = 0

    def sections(self, kind: type) -> dict[str, Any]:
        """The loaded plugins or the task: each is the section of the config that has its flags."""
        return {key: value for key, value in vars(self).items() if isinstance(value, kind)}

    @property
    def objective(self) -> Any:
        """The section that is the task: a plugins.Task."""
        return next(section for section in vars(self).values() if getattr(section, "is_task", False))

    @property
    def shares_prefix(self) -> bool:
        return self.speed.share_prefix and not self.lora.dropout  # with dropout, each row needs masks of its own

    @property
    def trains_all_weights(self) -> bool:
        return not self.lora.r and not self.model.adapter

    @property
    def data_seed(self) -> int | None:
        """None if rows keep their order."""
        if not self.data.shuffle:
            return None
        return self.seed if self.data.seed is None else self.data.seed

    def changed(self) -> dict[str, Any]:
        """The core settings that differ from their defaults, by dotted key."""
        values = flatten(self)
        return {key: values[key] for key, default in flatten(Config()).items() if values[key] != default}

    def folder(self) -> Path:
        """The run folder: --output-dir, or runs/MODEL-DATA-DIGEST."""
        if self.output_dir:
            return user_path(self.output_dir)
        title = re.sub(r"[^A-Za-z0-9.]+", "-", f"{_model_title(self)}-{_data_title(self)}").strip("-.")
        return Path("runs") / f"{title[:80]}-{_digest(self)[:8]}"

    def notices(self) -> list[str]:
        """A line for each given setting that the other settings leave without effect."""
        reasons = _without_effect(self)
        notices = []
        for key in self.changed():
            if reason := reasons.get(key) or reasons.get(key.partition(".")[0]):
                notices.append(f"{flag(key)} has no effect: {reason}.")
        for key, value in flatten(self).items():
            if key not in ("notes", "variables") and REDACTED in str(value):
                notices.append(f"{flag(key)} was saved without a URL's secret. If the run needs that, give it again.")
        return notices

    def saved(self) -> dict[str, Any]:
        """Every setting, nested as in a YAML file, with ${VAR} as typed. Safe to store and to log."""
        values = flatten(self)
        values["variables"] = {
            name: text for name, text in self.variables.items() if f"variables.{name}" not in self.as_typed
        }
        for key in ("model.name", "model.adapter"):  # one of them may have been filled in from the other
            if values[key] and key not in self.given:
                values[key] = as_variables(values[key])
        values |= self.as_typed
        return nested({key: safe_settings(as_json(value), key) for key, value in values.items()})


# --- The run folder's name -------------------------------------------------------------------------


def _model_title(config: Config) -> str:
    if "model.name" in config.as_typed:  # the value of a ${VAR} is never shown
        return "model"
    return Path(config.model.name or "scratch").name


def _data_title(config: Config) -> str:
    if "data.path" in config.as_typed:
        return "data"
    paths = config.saved()["data"]["path"] or [EXAMPLE_DATA.name]
    return Path(paths[0].partition("?")[0]).stem


def _digest(config: Config) -> str:
    """Of the settings that make it another run."""
    task = next(key for key, section in vars(config).items() if section is config.objective)
    own = {key: value for key, value in flatten(config).items() if key.startswith(f"{task}.")}
    settings = {f"task{key.removeprefix(task)}": value for key, value in own.items()}
    for spec, _ in fields_of(type(config.objective)):
        if spec.name in unused_additions(config.objective):
            settings.pop(f"task.{name_of(spec)}", None)
    for key, value in config.changed().items():
        section = key.partition(".")[0]
        if key not in NOT_IN_FOLDER_NAME and section not in NOT_IN_FOLDER_NAME:
            settings[key] = value
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()


# --- Settings without effect -----------------------------------------------------------------------


def _without_effect(config: Config) -> dict[str, str]:
    """By setting or section: why it would change nothing. A setting's own reason goes before its section's."""
    data = config.data
    trains_all_weights = config.lora.r == 0
    rules = [
        ("fsdp", config.backend != "fsdp", f"the backend is {config.backend}"),
        ("deepspeed", config.backend != "deepspeed", f"the backend is {config.backend}"),
        ("fsdp.shard_size", config.fsdp.strategy != "hybrid", "the strategy is not hybrid"),
        ("speed.tf32", config.precision != "fp32", "--precision is not fp32"),
        ("speed.kernels", not config.speed.fused, "--speed.no-fused is given"),
        ("model.rope_factor", config.model.rope_factor == 1 and not config.model.adapter, "it is 1"),
        ("resume", config.fresh, "--fresh is given"),
        ("scratch", config.model.name, "--model.name is not None"),
        ("quant.double", config.quant.type not in ("nf4", "fp4"), "the base is not in 4 bits"),
        ("quant.compute_dtype", config.quant.type == "none", "the base is not quantised"),
        ("lora.dropout", trains_all_weights, "all weights are trained"),
        ("lora.plus", config.trains_all_weights, "all weights are trained"),
        ("optim.momentum", config.optim.type != "muon", "--optim.type is not muon"),
        ("epochs", config.max_steps, "--max-steps is given"),
        ("split.val", data.val_path, "--data.val-path is given"),
        ("split.test", data.test_path, "--data.test-path is given"),
        ("split.bins", not config.split.stratify, "--split.stratify is not given"),
        ("split.stratify", config.objective.joins_rows, "the task joins rows into blocks"),
        ("data.val_split", not data.val_path, "--data.val-path is not given"),
        ("data.test_split", not data.test_path, "--data.test-path is not given"),
        ("data.weights", len(data.weights) == 1, "there is only one source"),
        ("data.max_samples", data.stream, "the data is streamed"),
    ]
    reasons = {key: reason for key, applies, reason in rules if applies}
    adapter_settings = ["lora.alpha", "lora.targets", "lora.rslora", "lora.full_modules", "lora.expert_r", "lora.dora"]
    if config.model.adapter:
        reasons |= dict.fromkeys(["lora.r", *adapter_settings], "--model.adapter brings its own")
    elif trains_all_weights:
        reasons |= dict.fromkeys(adapter_settings, "all weights are trained")
    return reasons
