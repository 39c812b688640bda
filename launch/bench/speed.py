"""`loratrain bench speed`: this trainer and TRL + PEFT in turn, on the same tokens, labels and settings."""

import dataclasses
import importlib.util
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from loratrain import InputError, user_path
from loratrain.arguments import parse
from loratrain.config import DEFAULT_MODEL, Optim
from loratrain.launch.bench.measure import HERE, Measurement, measurement, run_loratrain, run_process
from loratrain.launch.bench.workloads import long_rows, pairs, rows_under_one_prompt, short_rows, write_rows
from loratrain.prepare.dataset import prepare
from loratrain.prepare.examples import Example

# loratrain tunes the allocator for itself, so the peer may too: freed memory is kept, in huge pages.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "THP_MEM_ALLOC_ENABLE": "1"}
# Or it may hand freed memory back at once. Left alone, glibc keeps tensors below 32 MB in a heap that fragments.
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**20), "THP_MEM_ALLOC_ENABLE": "1"}

WORKLOADS = {"long-text": long_rows, "short-rows": short_rows, "shared-prompt": rows_under_one_prompt, "dpo": pairs}


@dataclass
class Peer:
    micro_batch: int
    padding_free: bool = False
    checkpointing: bool = False
    keep_memory: bool = False
    precompute: bool = False  # DPO's reference
    loops_over_experts: bool = False  # in place of transformers' grouped products
    return_memory: bool = field(default=False, kw_only=True)
    selective: bool = field(default=False, kw_only=True)  # checkpointing keeps attention's output; in SFT alone
    loss_columns: int | None = field(default=None, kw_only=True)  # of a tile of logits. TRL has no setting for it

    def allocator(self) -> dict[str, str]:
        if self.keep_memory:
            return KEEP_MEMORY
        return RETURN_MEMORY if self.return_memory else {}


PEERS = {
    "single": Peer(1),
    "single-malloc": Peer(1, keep_memory=True),
    "padded-2-malloc": Peer(2, keep_memory=True),
    "flat-2-malloc": Peer(2, padding_free=True, keep_memory=True),
    "flat-4-malloc": Peer(4, padding_free=True, keep_memory=True),
    "flat-8-malloc": Peer(8, padding_free=True, keep_memory=True),
    "flat-16-malloc": Peer(16, padding_free=True, keep_memory=True),
    "checkpointed": Peer(1, checkpointing=True),
    "checkpointed-lean": Peer(1, checkpointing=True, return_memory=True),
    "selective-lean": Peer(1, checkpointing=True, return_memory=True, selective=True),
    "selective-malloc": Peer(1, checkpointing=True, keep_memory=True, selective=True),
    "selective-lean-patched": Peer(1, checkpointing=True, return_memory=True, selective=True, loss_columns=2048),
    "precomputed-malloc": Peer(1, keep_memory=True, precompute=True),
    "flat-8-loop-malloc": Peer(8, padding_free=True, keep_memory=True, loops_over_experts=True),
}


@dataclass
class Speed:
    """Measure tokens/s, peak memory and start-up against the fastest TRL + PEFT setting found. Use a quiet machine."""

    data: str
    """A file to train on."""
    model: str = DEFAULT_MODEL
    """A Hub id or a folder; or a config.json, for random weights in that shape."""
    workload: Literal["file", "long-text", "short-rows", "shared-prompt", "dpo"] = "file"
    """The file's rows; its text in rows of --length tokens, or of 8 to 32; short rows under a 300-token system prompt
    of its text; or DPO on its prompts, each with its own response chosen and the next row's rejected."""
    steps: int = 4
    """Optimizer steps in a run, over the file's first rows."""
    batch_size: int = 8
    """Rows in a step."""
    repeats: int = 3
    """Alternating runs of each trainer. Medians are reported."""
    peers: tuple[str, ...] = tuple(name for name, peer in PEERS.items() if not peer.loss_columns)
    """TRL settings; of several, each is tried for two steps. The number is the micro-batch; flat is padding_free."""
    also: tuple[str, ...] = ("single",)
    """Further contestants in each round: nf4 (loratrain with an NF4 base), or TRL settings. single is the leanest."""
    json: bool = False
    """Print the figures as one JSON object."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of both trainers. auto is what loratrain chooses here."""
    expert_r: int | None = None
    """The rank of the experts' adapters, for both trainers. Default: that of --lora.expert-r."""
    length: int | None = field(default=None, kw_only=True)
    """Tokens in a row of long-text. Default: 2,048."""
    flags: tuple[str, ...] = field(default=(), kw_only=True)
    """Further settings for loratrain alone, as key=value words: checkpoint_layers=all tile_tokens=1024."""


class Contest:
    """The rows and the starting adapter that all contestants get, and a way to run each."""

    def __init__(self, bench: Speed, scratch: Path) -> None:
        self.bench = bench
        self.scratch = scratch
        self.runs = 0
        self.model = bench.model
        if user_path(bench.model).is_file():
            self.model = str(scratch / "model")
            run_process([HERE / "random_model.py", user_path(bench.model), DEFAULT_MODEL, self.model], {})
        rows = bench.steps * bench.batch_size
        self.flags = ["--model.name", self.model, "--data.path", bench.data, "--data.max-samples", str(rows)]
        self.flags += ["--data.no-shuffle", "--split.val", "0", "--optim.schedule", "constant", "--optim.warmup", "0"]
        self.flags += ["--precision", bench.precision]
        parse([*self.flags, *bench.flags])  # so that a misspelt one is found before anything runs
        if bench.workload != "file":
            source = prepare(parse(self.flags))
            if bench.length:
                made_up = long_rows(source, rows, bench.length)
                self.flags += ["--data.max-length", str(bench.length)]
            else:
                made_up = WORKLOADS[bench.workload](source, rows)
            self.flags += ["--data.path", write_rows(scratch / "rows.jsonl", made_up)]
        if bench.workload == "dpo":
            self.flags += ["--task", "dpo", "--data.chat-template", "none"]
        self.examples = list(prepare(parse(self.flags)).train)
        if len(self.examples) < rows:
            raise InputError(
                f"{bench.data} has {len(self.examples)} usable rows of {rows}. Lower --steps or --batch-size."
            )
        # A step at rate 0 writes the adapter that all start from, and brings the model into the disk cache.
        no_training = ["--max-steps", 1, "--batch-size", 1, "--optim.lr", 0]
        if bench.workload == "long-text":
            no_training += ["--data.max-length", 16]
        run_loratrain([*self.flags, *no_training, "--lora.expert-r", bench.expert_r], scratch / "start")
        self.adapter = str(scratch / "start" / "adapter")
        self.has_experts = "target_parameters" in json.loads(Path(self.adapter, "adapter_config.json").read_text())
        self.precision = json.loads((scratch / "start" / "result.json").read_text())["chosen"]["precision"]

    def ours(self, *flags: str) -> Measurement:
        self.runs += 1
        same = ["--model.adapter", self.adapter, "--batch-size", self.bench.batch_size]
        return run_loratrain([*self.flags, *same, *self.bench.flags, *flags], self.scratch / f"run-{self.runs}")

    def theirs(self, peer: Peer, steps: int) -> Measurement:
        examples = self.examples[: steps * self.bench.batch_size]
        job = {
            "model": self.model,
            "adapter": self.adapter,
            "rows": [for_trl(example) for example in examples],
            "steps": steps,
            "lr": Optim.lr,
            "batch_size": self.bench.batch_size,
            "precision": self.precision,
        }
        file = self.scratch / "job.json"
        file.write_text(json.dumps(job | dataclasses.asdict(peer)))
        launched, peak = run_process([HERE / "trl_peer.py", file], peer.allocator())
        result = json.loads(file.with_suffix(".result").read_text())
        return measurement(result, launched, peak, sum(len(row.tokens) for row in examples))

    def named(self, name: str) -> Callable[[], Measurement]:
        if name == "nf4":
            return lambda: self.ours("--quant.type", "nf4")
        return lambda: self.theirs(PEERS[name], self.bench.steps)

    def fastest_peer(self) -> str:
        names = [name for name in self.bench.peers if self.bench.batch_size % PEERS[name].micro_batch == 0]
        if self.bench.workload == "dpo":
            names = [name for name in names if not PEERS[name].selective]
        else:
            names = [name for name in names if not PEERS[name].precompute]
        if not self.has_experts:
            names = [name for name in names if not PEERS[name].loops_over_experts]
        if len(names) == 1:
            return names[0]
        speeds = {}
        for name in names:
            try:
                trial = self.theirs(PEERS[name], min(2, self.bench.steps))
                speeds[name] = shown(f"trying TRL {name}", trial).tokens_per_s
            except ChildProcessError as error:  # out of memory, as a rule
                print(f"trying TRL {name}: failed: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
        if not speeds:
            raise InputError("None of --peers runs with this model and --batch-size. Try --peers checkpointed.")
        return max(speeds, key=speeds.__getitem__)


def for_trl(example: Example) -> dict[str, list[int]]:
    if not example.starts:
        return {
            "input_ids": example.tokens.tolist(),
            "labels": np.where(example.trained, example.tokens, -100).tolist(),
        }
    chosen, rejected = example.sequences()
    return {
        "prompt_ids": chosen.tokens[: chosen.trained.argmax()].tolist(),
        "chosen_ids": chosen.tokens[chosen.trained].tolist(),
        "rejected_ids": rejected.tokens[rejected.trained].tolist(),
    }


def shown(name: str, run: Measurement) -> Measurement:
    print(
        f"{name}: {run.tokens_per_s:,.0f} tokens/s, {run.peak_bytes / 1e9:.2f} GB, {run.start_s:.1f} s to start",
        file=sys.stderr,
    )
    return run


def compare(bench: Speed) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(bench, Path(scratch))
        peer = contest.fastest_peer()
        contestants: dict[str, Callable[[], Measurement]] = {"loratrain": contest.ours}
        for name in (peer, *bench.also):
            contestants[name] = contest.named(name)
        runs: dict[str, list[Measurement]] = {name: [] for name in contestants}
        for _ in range(bench.repeats):  # in turn, so that a machine that slows down does so for all
            for name, contestant in contestants.items():
                runs[name].append(shown(name, contestant()))
    medians = {name: Measurement.median(runs[name]) for name in contestants}
    ours = medians["loratrain"]
    theirs = medians[peer]
    return {
        "medians": {name: dataclasses.asdict(run) for name, run in medians.items()},
        "fastest_peer": peer,
        "precision": contest.precision,
        "tokens": sum(len(row.tokens) for row in contest.examples),
        "pairs": len(contest.examples) if bench.workload == "dpo" else 0,
        "loss_difference": max(abs(a - b) / abs(b) for a, b in zip(ours.losses, theirs.losses, strict=True)),
    }


def _figures_line(title: str, run: dict[str, Any]) -> str:
    return f"{title:34}{run['tokens_per_s']:10,.0f}{run['peak_bytes'] / 1e9:10.2f}{run['start_s']:10.1f}"


def _ratios_line(title: str, above: dict[str, Any], below: dict[str, Any]) -> str:
    ratios = [above[key] / below[key] for key in ("tokens_per_s", "peak_bytes", "start_s")]
    return f"{title:34}" + "".join(f"{ratio:9.2f}x" for ratio in ratios)


def table(figures: dict[str, Any]) -> str:
    medians = figures["medians"]
    fastest = figures["fastest_peer"]
    ours = medians["loratrain"]
    lines = [f"{'':34}{'tokens/s':>10}{'peak GB':>10}{'start s':>10}"]
    for name, run in medians.items():
        if name == "loratrain":
            lines.append(_figures_line(name, run))
        elif name in PEERS:
            lines.append(_figures_line(f"TRL {name} (fastest)" if name == fastest else f"TRL {name}", run))
            lines.append(_ratios_line("  loratrain / this", ours, run))
        else:
            lines.append(_figures_line(name, run))
            lines.append(_ratios_line("  this / loratrain", run, ours))

    if figures["pairs"]:
        our_pairs = ours["tokens_per_s"] * figures["pairs"] / figures["tokens"]
        their_pairs = medians[fastest]["tokens_per_s"] * figures["pairs"] / figures["tokens"]
        remark = f"{our_pairs:.3f} against {their_pairs:.3f} pairs a second"
    else:
        remark = f"loratrain reaches {ours['floor_share']:.0%} of the FLOP floor"
    lines.append(f"{figures['tokens']:,} tokens a run, in {figures['precision']}; {remark}.")
    lines.append(f"Its losses and the fastest peer's differ by at most {figures['loss_difference']:.1e}, relative.")
    return "\n".join(lines)


def require_peers() -> None:
    for package in ("transformers", "peft", "trl"):
        if not importlib.util.find_spec(package):
            raise InputError(f'The benchmark needs {package}. In the checkout, run: pip install -e ".[bench]"')


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Speed, args=argv, prog=prog)
    require_peers()
    if min(bench.steps, bench.batch_size, bench.repeats) < 1:
        raise InputError("--steps, --batch-size and --repeats must be at least 1.")
    if bench.length is not None and (bench.workload != "long-text" or bench.length < 2):
        raise InputError("--length needs --workload long-text, and must be at least 2.")
    wanted = [*bench.peers, *(name for name in bench.also if name != "nf4")]
    unknown = [name for name in wanted if name not in PEERS]
    if unknown:
        raise InputError(f"No TRL setting {unknown[0]}. There are: {' '.join(PEERS)}.")
    figures = compare(bench)
    print(json.dumps(figures) if bench.json else table(figures))
