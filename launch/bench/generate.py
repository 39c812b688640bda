"""`loratrain bench generate`: greedy generation against transformers', in turn and in one process."""

import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import tyro

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.config import DEFAULT_MODEL, EXAMPLE_DATA, Config
from loratrain.launch import trained
from loratrain.plugins._decoding import model_for
from loratrain.plugins._loading import load
from loratrain.prepare.dataset import prepare
from loratrain.sampling import generate

_Texts = list[list[int]]  # as tokens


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
        raise InputError('The benchmark needs transformers. In the checkout, run: pip install -e ".[bench]"')
    import transformers

    config: Config = parse(["--model.name", bench.model, "--data.path", bench.data])
    run = trained.start(config)
    rows = prepare(config, run.origin).train
    load(run)
    peer = transformers.AutoModelForCausalLM.from_pretrained(bench.model, dtype=run.dtype).to(run.device)
    peer.generation_config = transformers.GenerationConfig(max_new_tokens=bench.tokens, pad_token_id=0)

    def ours(prompts: _Texts) -> _Texts:
        answers: _Texts = [[] for _ in prompts]
        with model_for(run, len(prompts), max(map(len, prompts)), bench.tokens) as model:
            for row, token in generate(model, run.architecture, prompts, bench.tokens, (), run.device):
                answers[row].append(token)
        return answers

    def theirs(prompts: _Texts) -> _Texts:
        longest = max(map(len, prompts))
        tokens = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=run.device)
        is_real = tokens >= 0  # -1 is the padding, on the left
        generated = peer.generate(tokens.clamp(min=0), attention_mask=is_real.long())
        return list(generated[:, longest:].tolist())

    print(f"{'batch':>6}{'loratrain':>12}{'transformers':>14}{'ratio':>8}  same answers")
    for size in bench.batch_sizes:
        prompts = [row.tokens[: row.trained.argmax()].tolist() for row in itertools.islice(rows, size)]
        our_seconds = []
        their_seconds = []
        for _ in range(bench.repeats):
            our_answers, seconds = _timed(ours, prompts)
            our_seconds.append(seconds)
            their_answers, seconds = _timed(theirs, prompts)
            their_seconds.append(seconds)
        new_tokens = len(prompts) * bench.tokens
        our_speed = new_tokens / statistics.median(our_seconds)
        their_speed = new_tokens / statistics.median(their_seconds)
        same = sum(a == b for a, b in zip(our_answers, their_answers, strict=True))
        ratio = our_speed / their_speed
        print(f"{size:6}{our_speed:12,.1f}{their_speed:14,.1f}{ratio:7.2f}x  {same} of {len(prompts)}")


def _timed(answer: Callable[[_Texts], _Texts], prompts: _Texts) -> tuple[_Texts, float]:
    started = time.perf_counter()
    answers = answer(prompts)
    return answers, time.perf_counter() - started
