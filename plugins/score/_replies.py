"""A reply's tokens as text: the same reading for what a model wrote and for what a row expects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from loratrain.prepare.examples import Encoder

THINK_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
MARKUP_TOKEN = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


@dataclass
class Reply:
    text: str  # without the token that ends it
    final: str  # what is scored: the text after any reasoning, stripped
    has_ended: bool


class ReplyReader:
    def __init__(self, encoder: Encoder) -> None:
        self.decode = encoder.tokenizer.decode
        self.stop_tokens = encoder.stop_tokens()
        template = encoder.template
        self.markup = template.reasoning_markup if template else None
        # Where the template ends a reply with what is no single token, sampling runs past it.
        end = (template.end_token or template.turn_end.strip()) if template else ""
        self.written_end = "" if end in encoder.tokenizer.added else end

    def __call__(self, prompt: Sequence[int], tokens: Sequence[int]) -> Reply:
        has_ended = bool(tokens) and tokens[-1] in self.stop_tokens
        text = self.decode(list(tokens[:-1] if has_ended else tokens))
        if self.written_end and self.written_end in text:
            text = text.partition(self.written_end)[0]
            has_ended = True
        prompt_end = self.decode(list(prompt[-16:])).rstrip()
        return Reply(text, self.after_reasoning(text, prompt_end).strip(), has_ended)

    def after_reasoning(self, text: str, prompt_end: str) -> str:
        """Empty if the reasoning never ends. The prompt may have opened it."""
        for opening, closing in THINK_TAGS.items():
            if closing in text or text.lstrip().startswith(opening) or prompt_end.endswith(opening):
                return text.partition(closing)[2]
        markup = self.markup
        if markup is None:
            return text
        if markup.between in text:
            return text.partition(markup.between)[2]
        closing_token = MARKUP_TOKEN.search(markup.between)
        is_opened = markup.before_reasoning and text.startswith(markup.before_reasoning)
        if closing_token and (is_opened or closing_token[0] in text):  # as before a tool call
            return text.partition(closing_token[0])[2]
        return text.removeprefix(markup.before_answer)
