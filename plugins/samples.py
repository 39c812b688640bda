"""Prints the model's answers to fixed prompts: before training, at each validation, and at the end."""

from dataclasses import dataclass
from pathlib import Path

from loratrain import InputError, limits, printable
from loratrain.plugins import Plugin, Run
from loratrain.redaction import hidden


@dataclass
class Samples(Plugin):
    """Prints greedy answers as training goes, and keeps them in result.json."""

    prompts: tuple[str, ...] = ()
    """User messages to answer."""
    system: str | None = None
    """A system message to put before each. Default: --data.system."""
    max_tokens: int = limits(64, 1)
    """The longest answer."""

    all_ranks = True  # a sharded model runs only when every rank calls it

    def on_setup(self, run: Run) -> None:
        if not self.prompts:
            raise InputError("The samples plugin has nothing to ask. Give it --samples.prompts 'A question'.")

    def on_plan(self, run: Run) -> None:
        head = run.task.head(run)
        if head and head.classifies:
            raise InputError("A classifier writes no text. Leave out the samples plugin.")

    def on_start(self, run: Run) -> None:
        if not run.step:
            self.answer(run, 0, "before training")

    def on_eval(self, run: Run, metrics: dict[str, float]) -> None:
        if 0 < run.step < run.total_steps:
            self.answer(run, run.step, f"at step {run.step}")

    def on_export(self, run: Run, path: Path) -> None:
        self.answer(run, run.result["exported_step"], "after training")

    def answer(self, run: Run, step: int, moment: str) -> None:
        from loratrain.plugins._decoding import model_for
        from loratrain.sampling import generate

        encoder = run.dataset.encoder
        prompts = [encoder.prompt([{"role": "user", "content": text}], self.system) for text in self.prompts]
        answers: list[list[int]] = [[] for _ in prompts]
        stop_tokens = encoder.stop_tokens()
        with model_for(run, len(prompts), max(map(len, prompts)), self.max_tokens) as model:
            new_tokens = generate(
                model,
                run.architecture,
                prompts,
                self.max_tokens,
                stop_tokens,
                run.device,
                share_prefix=run.config.speed.share_prefix,
            )
            for row, token in new_tokens:
                answers[row].append(token)
                run.passes_done += 1
        for prompt, tokens in zip(self.prompts, answers, strict=True):
            answer = encoder.tokenizer.decode(tokens)
            run.log(printable(f"Prompt: {prompt}\nAnswer {moment}: {answer}"))
            run.result.setdefault("samples", []).append({"step": step, "prompt": hidden(prompt), "answer": answer})
