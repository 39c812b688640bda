"""`loratrain bench generate`: greedy generation against transformers', in turn and in one process."""

import importlib.util
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import tyro

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.config import DEFAULT_MODEL, EXAMPLE_DATA, Config
from loratrain.launch import trained
from loratrain.plugins._loading import load
from loratrain.prepare.dataset import prepare
from loratrain.sampling import generate


@dataclass
class Generate:
    """Measure new tokens/s, with prompts from a file and no stop token. Use a quiet machine."""

    data: str = str(EXAMPLE_DATA)
    """A file of conversations, whose prompts are answered."""
    model: str = DEFAULT_MODEL
    """A Hub id or a folder."""
    batch_sizes: tuple[int, ...] = (1, 8)
    """Prompts at a time."""
    tokens: int = 48
    """New tokens for each prompt."""
    repeats: int = 3
    """Alternating runs of each. Medians are reported."""


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Generate, args=argv, prog=prog)
    if not importlib.util.find_spec("transformers"):
        raise InputError('The benchmark needs transformers. In the checkout, run: pip install ".[bench]"')
    import transformers

    config: Config = parse(["--model.name", bench.model, "--data.path", bench.data])
    run = trained.start(config)
    rows = prepare(config, run.origin).train
    load(run)
    peer = transformers.AutoModelForCausalLM.from_pretrained(bench.model, dtype=run.dtype).to(run.device)
    peer.generation_config = transformers.GenerationConfig(max_new_tokens=bench.tokens, pad_token_id=0)

    def ours(prompts: list[list[int]]) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        for row, token in generate(run.model, run.architecture, prompts, bench.tokens, (), run.device):
            answers[row].append(token)
        return answers

    def theirs(prompts: list[list[int]]) -> list[list[int]]:
        longest = max(map(len, prompts))
        tokens = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=run.device)
        return list(peer.generate(tokens.clamp(min=0), attention_mask=(tokens >= 0).long())[:, longest:].tolist())

    print(f"{'batch':>6}{'loratrain':>12}{'transformers':>14}{'ratio':>8}  same answers")
    for size in bench.batch_sizes:
        prompts = [row.tokens[: row.trained.argmax()].tolist() for row in itertools.islice(rows, size)]
        seconds: list[list[float]] = [[], []]
        answers = []
        for _, (index, contestant) in itertools.product(range(bench.repeats), enumerate((ours, theirs))):
            started = time.perf_counter()
            answers.append(contestant(prompts))
            seconds[index].append(time.perf_counter() - started)
        mine, other = (len(prompts) * bench.tokens / statistics.median(times) for times in seconds)
        same = sum(a == b for a, b in zip(*answers[:2], strict=True))
        print(f"{size:6}{mine:12,.1f}{other:14,.1f}{mine / other:7.2f}x  {same} of {len(prompts)}")
