"""`loratrain generate`: answers to a prompt, to a file of prompts, or in a chat."""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from loratrain import InputError, limits, printable
from loratrain.config import Config
from loratrain.launch import trained
from loratrain.plugins import Run
from loratrain.plugins._decoding import model_for
from loratrain.plugins._loading import load
from loratrain.prepare.examples import Encoder
from loratrain.prepare.layouts import Columns, Conversation, asked
from loratrain.prepare.messages import Message
from loratrain.prepare.sources import Sources
from loratrain.prepare.values import to_row
from loratrain.prepare.windows import Converter
from loratrain.sampling import generate


@dataclass
class GenerateConfig(Config):
    """Answer prompts: loratrain generate [RUN | ADAPTER | MODEL]. With neither --prompt nor --prompts, it is a chat."""

    prompt: str | None = None
    """One prompt. The answer is printed as it comes."""
    prompts: str | None = None
    """A file with a prompt on each line, or any data file. Prints a line of JSON for each, --batch-size at a time."""
    max_tokens: int = limits(256, 1)
    """The longest answer."""
    temperature: float = limits(0.0, 0)
    """0 always takes the likeliest token. Above that, tokens are drawn, as --seed says."""
    top_p: float = limits(1.0, 1e-9, 1.000001)
    """Draw only from the likeliest tokens that together have this probability."""


class Speaker:
    def __init__(self, config: GenerateConfig, run: Run | None = None) -> None:
        self.config = config
        self.run = run or trained.start(config)
        self.encoder = Encoder(self.run.origin.tokenizer, config.data)

    def encode(self, chat: Conversation | list[Message]) -> list[int]:
        return self.encoder.ask(chat) if isinstance(chat, Conversation) else self.encoder.prompt(chat)

    def warn_of_idle_options(self) -> None:
        for warning in self.encoder.idle_options():
            print(printable(f"warning: {warning}"), file=sys.stderr)

    def report(self) -> None:
        """Says what the prompts so far have lost on their way to the model."""
        for note, count in self.encoder.notes.items():
            print(printable(f"notice: {count:,} of the prompts {note}."), file=sys.stderr)
        self.encoder.notes.clear()

    def tokens(
        self, conversations: Sequence[Conversation | list[Message]], config: GenerateConfig | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yields a conversation's number and its next token. `config` says how to sample, for this once."""
        config = config or self.config
        run = self.run
        prompts = [self.encode(chat) for chat in conversations]
        stop = self.encoder.stop_tokens()
        with model_for(run, len(prompts), max(map(len, prompts), default=0), config.max_tokens) as model:
            yield from generate(
                model,
                run.architecture,
                prompts,
                config.max_tokens,
                stop,
                run.device,
                config.temperature,
                config.top_p,
                share_prefix=run.config.speed.share_prefix,
            )

    def say(self, turns: list[Message]) -> str:
        """Prints the answer as it comes. Ctrl-C ends the answer, not the chat."""
        decode = self.encoder.tokenizer.decode
        answer = []
        shown = ""
        with contextlib.suppress(KeyboardInterrupt):
            for _, token in self.tokens([turns]):
                answer.append(token)
                text = decode(answer).rstrip("\ufffd")  # a character may span tokens
                _show(text[len(shown) :])
                shown = text
        text = decode(answer)
        _show(f"{text}\n"[len(shown) :])
        self.report()
        return text

    def chat(self) -> None:
        if sys.stdin.isatty():
            import readline  # noqa: F401  gives input() its editing keys

            print("/new forgets the conversation, and Ctrl-D ends it.", file=sys.stderr)
        turns: list[Message] = []
        with contextlib.suppress(EOFError):
            while True:
                line = input("> " if sys.stdin.isatty() else "")
                if line.strip() == "/new":
                    turns = []
                elif line.strip():
                    turns.append({"role": "user", "content": line})
                    turns.append(self.as_reply(self.say(turns)))

    def as_reply(self, text: str) -> Message:
        template = self.encoder.template
        if template and template.reasoning_markup:
            return template.reasoning_markup.as_reply(text)
        return {"role": "assistant", "content": text}

    def read_prompts(self, name: str) -> Iterator[Conversation]:
        converter = Converter(self.encoder, self.config.objective, joined=False)
        for file in Sources(self.config.data, "--prompts", self.config.data.test_split).find([name]):
            for place, raw in converter.read(file):
                try:
                    chat = asked(Columns(to_row(raw), self.config.data))
                    self.encode(chat)  # a row that the template refuses is named before the weights load
                except InputError as error:
                    raise InputError(f"{file}, {place}: {error}") from None
                yield chat
        self.report()

    def answers(
        self, conversations: Sequence[Conversation | list[Message]], config: GenerateConfig | None = None
    ) -> Iterator[str]:
        """In order, and --batch-size at a time."""
        remaining = iter(conversations)
        while batch := list(itertools.islice(remaining, self.config.batch_size)):
            answers: list[list[int]] = [[] for _ in batch]
            for row, token in self.tokens(batch, config):
                answers[row].append(token)
            yield from map(self.encoder.tokenizer.decode, answers)

    def answer_all(self, conversations: Sequence[Conversation | list[Message]]) -> None:
        for chat, answer in zip(conversations, self.answers(conversations), strict=True):
            turns = chat.messages if isinstance(chat, Conversation) else chat
            print(json.dumps({"prompt": turns[-1]["content"], "answer": answer}, ensure_ascii=False), flush=True)


def _show(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def main(argv: Sequence[str], prog: str) -> None:
    config = trained.parse_command(argv, prog, GenerateConfig)
    if config.prompt is not None and config.prompts:
        raise InputError("Give --prompt or --prompts, not both.")
    speaker = Speaker(config)
    if speaker.run.origin.head:
        raise InputError("This is a classifier, which writes no text. Use loratrain predict.")
    speaker.warn_of_idle_options()
    conversations = list(speaker.read_prompts(config.prompts)) if config.prompts else []
    load(speaker.run)
    torch.manual_seed(config.seed)
    if config.prompts:
        speaker.answer_all(conversations)
    elif config.prompt is not None:
        speaker.say([{"role": "user", "content": config.prompt}])
    else:
        speaker.chat()
