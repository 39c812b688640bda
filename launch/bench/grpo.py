"""`loratrain bench grpo`: this trainer and TRL's GRPOTrainer in turn, on the same prompts, adapter and reward."""

import dataclasses
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.config import DEFAULT_MODEL, Optim
from loratrain.launch.bench.measure import HERE, run_loratrain, run_process
from loratrain.launch.bench.speed import KEEP_MEMORY, require_peers
from loratrain.prepare.dataset import prepare

REWARD = HERE / "grpo_reward.py"
PAGE_TOKENS = 256  # of the cache in transformers' continuous batching


@dataclass
class Peer:
    micro_batch: int  # answers in a pass; a step's answers are all sampled at once
    keep_memory: bool = True
    cache: str | None = None  # transformers' cache_implementation
    continuous: bool = False  # transformers' continuous batching, which replaces rows that have finished


PEERS = {
    "1-malloc": Peer(1),
    "2-malloc": Peer(2),
    "4-malloc": Peer(4),
    "8-malloc": Peer(8),
    "16-malloc": Peer(16),
    "4": Peer(4, keep_memory=False),
    "4-static-malloc": Peer(4, cache="static"),
    "4-continuous-malloc": Peer(4, continuous=True),
}


@dataclass
class Bench:
    """Measure GRPO steps/s and sampled tokens/s against the fastest TRL setting found. Use a quiet machine."""

    data: str
    """A file whose rows have prompts."""
    model: str = DEFAULT_MODEL
    """A Hub id or a folder."""
    steps: int = 2
    """Optimizer steps in a run, each on a new rollout, over the file's first rows."""
    batch_size: int = 2
    """Prompts in a step."""
    samples: int = 8
    """Answers to each prompt."""
    max_tokens: int = 64
    """The longest answer. Both trainers end one at the model's stop tokens."""
    kl: float = 0.04
    """The KL penalty. With 0, neither trainer makes a reference pass."""
    repeats: int = 3
    """Alternating runs of each trainer, each with another seed. Medians are reported."""
    peers: tuple[str, ...] = tuple(PEERS)
    """TRL settings; of several, each is tried for one step. The number is the micro-batch, in answers."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of both trainers. auto is what loratrain chooses here."""
    flags: tuple[str, ...] = ()
    """Further settings for loratrain alone, as key=value words: micro_tokens=1024."""
    json: bool = False
    """Print the figures as one JSON object."""


@dataclass
class Figures:
    steps_per_s: float
    sampled_per_s: float  # the answers' tokens, over the time of the whole steps
    length: float  # of an answer, on average
    peak_bytes: float


class Contest:
    """The prompts and the starting adapter that both trainers get, and a way to run each."""

    def __init__(self, bench: Bench, scratch: Path) -> None:
        self.bench = bench
        self.scratch = scratch
        self.answers = bench.batch_size * bench.samples  # in a step
        rows = bench.steps * bench.batch_size
        self.flags = ["--task", "grpo", "--model.name", bench.model, "--precision", bench.precision]
        self.flags += ["--data.path", bench.data, "--data.max-samples", str(rows), "--data.no-shuffle"]
        self.flags += ["--split.val", "0", "--optim.schedule", "constant", "--optim.warmup", "0"]
        self.flags += [f"batch_size={bench.batch_size}", f"grpo.samples={bench.samples}", f"grpo.kl={bench.kl}"]
        self.flags += [f"grpo.max_tokens={bench.max_tokens}", "--grpo.reward", str(REWARD), "--grpo.kl-correction"]
        parse([*self.flags, *bench.flags])  # so that a misspelt one is found before anything runs
        dataset = prepare(parse(self.flags))
        self.prompts = [example.tokens.tolist() for example in dataset.train]
        self.stop_tokens = sorted(dataset.encoder.stop_tokens())
        if len(self.prompts) < rows:
            raise InputError(
                f"{bench.data} has {len(self.prompts)} usable rows of {rows}. Lower --steps or --batch-size."
            )
        # A step at rate 0 writes the adapter that both start from, and brings the model into the disk cache.
        run_loratrain(
            [*self.flags, "max_steps=1", "batch_size=1", "grpo.max_tokens=1", "optim.lr=0"], scratch / "start"
        )
        self.adapter = str(scratch / "start" / "adapter")
        self.precision = json.loads((scratch / "start" / "result.json").read_text())["chosen"]["precision"]

    def ours(self, seed: int) -> Figures:
        folder = self.scratch / f"run-{seed}"
        run = run_loratrain([*self.flags, "--model.adapter", self.adapter, "--seed", seed, *self.bench.flags], folder)
        lengths = [json.loads(line)["length"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
        return self.figures(json.loads((folder / "result.json").read_text())["clock"], lengths, run.peak_bytes)

    def theirs(self, peer: Peer, steps: int, seed: int) -> Figures:
        job = {
            "model": self.bench.model,
            "adapter": self.adapter,
            "rows": [{"prompt": json.dumps(tokens)} for tokens in self.prompts],
            "steps": steps,
            "lr": Optim.lr,
            "batch_size": self.answers,
            "micro_batch": peer.micro_batch,
            "precision": self.precision,
            "checkpointing": False,
            "reward": str(REWARD),
            "stop_tokens": self.stop_tokens,
            "grpo": {
                "num_generations": self.bench.samples,
                "max_completion_length": self.bench.max_tokens,
                "beta": self.bench.kl,
                "loss_type": "dapo",
                "use_bias_correction_kl": True,
                "cache_implementation": peer.cache,
                "use_transformers_continuous_batching": peer.continuous,
                "transformers_continuous_batching_config": {"num_blocks": self.cache_pages()},
                "seed": seed,
            },
        }
        file = self.scratch / "job.json"
        file.write_text(json.dumps(job))
        _, peak = run_process([HERE / "trl_peer.py", file], KEEP_MEMORY if peer.keep_memory else {})
        result = json.loads(file.with_suffix(".result").read_text())
        return self.figures(result["clock"], result["lengths"], result["cuda_peak"] or peak)

    def cache_pages(self) -> int:
        """Twice what a step's answers need. Left alone, continuous batching sets up half of all memory in each step."""
        longest = max(map(len, self.prompts)) + self.bench.max_tokens
        return 2 * self.answers * math.ceil(longest / PAGE_TOKENS)

    def figures(self, clock: list[float], lengths: list[float], peak_bytes: float) -> Figures:
        """`clock` has the start of the first step and the end of each; `lengths`, each step's mean."""
        seconds = clock[-1] - clock[0]
        sampled = sum(lengths) * self.answers
        return Figures(len(lengths) / seconds, sampled / seconds, statistics.mean(lengths), peak_bytes)

    def fastest_peer(self) -> str:
        names = [name for name in self.bench.peers if self.answers % PEERS[name].micro_batch == 0]
        if len(names) == 1:
            return names[0]
        speeds = {}
        for name in names:
            try:
                speeds[name] = shown(f"trying TRL {name}", self.theirs(PEERS[name], 1, 0)).sampled_per_s
            except ChildProcessError as error:  # out of memory, as a rule
                print(f"trying TRL {name}: failed: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
        if not speeds:
            raise InputError("None of --peers runs with this model, --batch-size and --samples. Try --peers 1-malloc.")
        return max(speeds, key=speeds.__getitem__)


def shown(name: str, run: Figures) -> Figures:
    print(f"{name}: {run.steps_per_s:.4f} steps/s, {run.sampled_per_s:,.1f} sampled tokens/s", file=sys.stderr)
    return run


def medians(runs: list[Figures]) -> dict[str, float]:
    return {name: statistics.median(getattr(run, name) for run in runs) for name in dataclasses.asdict(runs[0])}


def compare(bench: Bench) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(bench, Path(scratch))
        peer = contest.fastest_peer()
        ours = []
        theirs = []
        for seed in range(bench.repeats):  # in turn, so that a machine that slows down does so for both
            ours.append(shown("loratrain", contest.ours(seed)))
            theirs.append(shown(f"TRL {peer}", contest.theirs(PEERS[peer], bench.steps, seed)))
    return {
        "loratrain": medians(ours),
        "trl": medians(theirs),
        "fastest_peer": peer,
        "precision": contest.precision,
        "answers": contest.answers,
        "prompt_length": statistics.mean(map(len, contest.prompts)),
    }


def table(figures: dict[str, Any]) -> str:
    ours = figures["loratrain"]
    theirs = figures["trl"]
    lines = [f"{'':24}{'steps/s':>18}{'sampled tokens/s':>18}{'tokens an answer':>18}{'peak GB':>18}"]
    for title, run in (("loratrain", ours), (f"TRL {figures['fastest_peer']}", theirs)):
        speeds = f"{run['steps_per_s']:18.4f}{run['sampled_per_s']:18,.1f}"
        lines.append(f"{title:24}{speeds}{run['length']:18.1f}{run['peak_bytes'] / 1e9:18.2f}")
    lines.append(f"{'  loratrain / this':24}" + "".join(f"{ours[name] / theirs[name]:17.2f}x" for name in ours))
    lines.append(
        f"{figures['answers']} answers a step, to prompts of {figures['prompt_length']:.0f} tokens on average, "
        f"in {figures['precision']}."
    )
    return "\n".join(lines)


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Bench, args=argv, prog=prog)
    require_peers()
    if min(bench.steps, bench.batch_size, bench.repeats) < 1:
        raise InputError("--steps, --batch-size and --repeats must be at least 1.")
    unknown = [name for name in bench.peers if name not in PEERS]
    if unknown:
        raise InputError(f"No TRL setting {unknown[0]}. There are: {' '.join(PEERS)}.")
    figures = compare(bench)
    print(json.dumps(figures) if bench.json else table(figures))
