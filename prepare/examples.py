"""A row as tokens, with a mark on each token that the model learns to produce.

The text is rendered once and tokenised once, and the marks come from character offsets: the
tokens of a prompt alone need not be a prefix of the tokens of the whole.
"""

import bisect
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from loratrain import InputError
from loratrain.config import Data
from loratrain.prepare import chat_options
from loratrain.prepare.chat import ChatTemplate, choose_template
from loratrain.prepare.layouts import Columns, Content, Conversation, Labelled, Preference, interpret
from loratrain.prepare.loss_marks import is_trained
from loratrain.prepare.messages import Message, has_calls
from loratrain.prepare.model_config import has_rope
from loratrain.prepare.row_notes import RowNotes
from loratrain.prepare.text_files import pieces
from loratrain.prepare.tokenizer import Tokenizer
from loratrain.prepare.values import Piece, Row

__all__ = ["Dropped", "Encoder", "Example", "Row"]
DEFAULT_MAX_LENGTH = 2048
PLAIN_TEXT = "are plain text, all of which is trained"
JOINED = "joined as they are, with no chat template"
OTHER_OPENING = "end with a reply that the template opens in another way than it does for generating"


@dataclass
class Example:
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]  # True where the token is a target; never at 0, which nothing predicts
    label: str = ""  # of a labelled text
    starts: tuple[int, ...] = ()  # where further sequences begin, which don't see each other: a pair has one
    row: Row | None = None  # JSON that the task wants back while training

    @classmethod
    def joined(cls, parts: Sequence["Example"]) -> Self:
        """Sequences that are always in the same pass, where what they open with is computed once."""
        starts = tuple(itertools.accumulate(len(part.tokens) for part in parts[:-1]))
        tokens = np.concatenate([part.tokens for part in parts])
        trained = np.concatenate([part.trained for part in parts])
        return cls(tokens, trained, starts=starts)

    def sequences(self) -> list["Example"]:
        if not self.starts:
            return [self]
        return list(map(Example, np.split(self.tokens, self.starts), np.split(self.trained, self.starts)))

    def scored(self) -> NDArray[np.intp]:
        """Of one sequence: the positions that predict a trained token. With none, the last, which a head reads."""
        predicting = np.flatnonzero(self.trained[1:])
        return predicting if len(predicting) else np.array([len(self.tokens) - 1])


class Dropped(Exception):
    """Leaves a row out. It is counted under the reason given."""


def length_limits(data: Data, settings: dict[str, Any]) -> tuple[int, int]:
    """What --data.max-length comes to, and the model's own length."""
    limit = int(settings.get("max_position_embeddings") or settings.get("n_positions") or DEFAULT_MAX_LENGTH)
    max_length = data.max_length or min(DEFAULT_MAX_LENGTH, limit)
    if max_length > limit and not has_rope(settings):
        raise InputError(f"--data.max-length {max_length} is past the model's {limit} positions. Lower it.")
    return max_length, limit


class Encoder:
    """What a task turns a row into an `Example` with."""

    def __init__(self, tokenizer: Tokenizer, data: Data) -> None:
        self.tokenizer = tokenizer
        self.data = data
        self.notes: Counter[str] = Counter()  # rows, by what happened to them
        sources = choose_template(data.chat_template, tokenizer.chat_templates)
        self.options = chat_options.from_flag(data.chat_options)
        self.templates = {
            name: ChatTemplate(text, tokenizer.special, tokenizer.added, name, self.options, tokenizer.stops)
            for name, text in sources.items()
        }
        self.row_notes = RowNotes(tokenizer, self.templates.values())
        self.template = self.templates.get("default")
        self.max_length, self.positions = length_limits(data, tokenizer.model_config)

    def read(self, row: Row, layout: str = "auto", columns: Columns | None = None) -> Content:
        """What the row holds, besides the `columns` that are used already. --data.format overrules `layout`."""
        columns = columns or Columns(row, self.data)
        content = interpret(columns, layout if self.data.format == "auto" else self.data.format)
        note = f"read from {' + '.join(columns.used)}"
        unused = ", ".join([name[:40] for name in row if name not in columns.used][:8])
        if unused:
            note += f" (not from {unused})"
        self.notes[note] += 1
        self.notes.update(sorted(self.row_notes(content)))
        return content

    def encode(self, row: Row) -> Example:
        """For supervised fine-tuning."""
        content = self.read(row)
        if isinstance(content, Labelled):
            self.notes["are labelled text: the label is trained as the reply (--data.format text trains the text)"] += 1
            example = self.cut(self.conversation(content.as_conversation()))
            return Example(example.tokens, example.trained, content.label)
        if isinstance(content, Preference):
            self.notes["are preference pairs: only the chosen response is trained"] += 1
            content = content.chosen
        if isinstance(content, str):
            example = self.cut(self.text(content, self.max_length))
            self.notes[PLAIN_TEXT] += 1
            return example
        return self.cut(self.conversation(content))

    def pair(self, row: Row, add_stop: bool = True) -> list[Example]:
        """The chosen and the rejected response, each after the prompt, and uncut but for a vast one."""
        content = self.read(row, "preference")
        if not isinstance(content, Preference):
            raise InputError(f"this task needs pairs, and --data.format is {self.data.format}. Leave it out.")
        before = self.notes.copy()
        chosen = self.conversation(content.chosen, add_stop=add_stop)
        with_chosen = self.notes.copy()
        self.notes.clear()
        self.notes.update(before)
        rejected = self.conversation(content.rejected, may_be_empty=True, add_stop=add_stop)
        self.notes |= with_chosen  # the larger of each count: rows are counted, not responses
        if np.array_equal(chosen.tokens[: self.max_length], rejected.tokens[: self.max_length]):
            if len(chosen.tokens) > self.max_length:
                raise Dropped(f"chosen and rejected are the same up to --data.max-length {self.max_length}")
            raise Dropped("chosen and rejected are the same")
        return [chosen, rejected]

    def document(self, row: Row) -> Example:
        """For pretraining: all of the row, uncut, with all of it trained."""
        has_text = Columns(row, self.data).find(("text", "content"))
        content = self.read(row, "text" if has_text else "auto")
        if isinstance(content, str):
            return self.text(content)
        if isinstance(content, Labelled):
            return self.text(content.text)
        self.notes["are conversations, of which pretraining trains the prompts too"] += 1
        chat = content.chosen if isinstance(content, Preference) else content
        return self.conversation(chat, cut=False)

    def text(self, text: str, enough: float = math.inf) -> Example:
        """With BOS and EOS. A long text goes in pieces, and no further than is needed: tokenising is memory-hungry."""
        opens = not isinstance(text, Piece) or text.opens
        closes = not isinstance(text, Piece) or text.closes
        if opens and closes and not text.strip():
            raise Dropped("the text is empty")
        parts = [text] if isinstance(text, Piece) else pieces([text])
        tokens: list[int] = []
        for piece in parts:
            would_double_space = self.tokenizer.adds_space and not piece.opens
            tokens += self.tokenizer.encode(piece.removeprefix(" ") if would_double_space else piece).ids
            if len(tokens) > enough:
                break
        return self.example(tokens, np.ones(len(tokens), bool), opens, closes)

    def conversation(
        self, chat: Conversation, cut: bool = True, may_be_empty: bool = False, add_stop: bool = True
    ) -> Example:
        """Without `add_stop`, the text ends where the template ends it, which is where a head reads it."""
        most_messages = self.max_length // 2 + 2  # a message is two tokens at least
        if cut and len(chat.messages) > most_messages:
            chat = replace(chat, messages=chat.messages[:most_messages])
        replies = [turn for turn in chat.messages[1:] if turn["role"] == "assistant"]
        _drop_if_nothing_to_learn(chat.messages, replies, may_be_empty)
        template, tools = self.template_for(chat)
        if template is None or chat.verbatim:
            return self._without_template(chat, tools, cut)

        text, spans, rewritten = template.replies(chat.messages, tools)
        if rewritten:
            self.notes["have a reply that the template rewrites in the whole conversation; it is trained so"] += 1
            if not template.follows_prompt(chat.messages, tools, text, spans):
                self.notes[OTHER_OPENING] += 1
        self.notes.update(sorted(template.check(chat.messages, tools, text, spans)))
        later = template.text_after_results(chat.messages, tools, text)
        if add_stop:
            text, spans = template.with_stops(chat.messages, text, spans)
        wanted = [span for span, turn in zip(spans, replies, strict=True) if is_trained(turn)]
        if add_stop and template.end_token and not all(template.is_stopped(text, span) for span in wanted):
            self.notes["have a reply after which the template prints no stop token, so none is trained there"] += 1
        wanted += [span for index, span in later.items() if is_trained(chat.messages[index])]
        tokens, trained = self.mark(text, wanted, cut)
        return self.example(tokens, trained)

    def _without_template(self, chat: Conversation, tools: Any, cut: bool) -> Example:
        *prompt, reply = chat.messages
        if [turn["role"] for turn in prompt] not in (["user"], ["system", "user"]) or has_calls(reply):
            raise InputError(
                "this conversation needs a chat template, and there is none. Add --data.chat-template chatml."
            )
        self.notes[JOINED] += 1
        if tools or "thinking" in reply:
            self.notes["have tools or reasoning, which only a --data.chat-template can print"] += 1
        opening = "\n\n".join(turn["content"] for turn in prompt)
        text = opening + reply["content"]
        tokens, trained = self.mark(text, [(len(opening), len(text))], cut)
        return self.example(tokens, trained, opens=True, closes=True)

    def template_for(self, chat: Conversation) -> tuple[ChatTemplate | None, Any]:
        """With the row's options, and the tools that it is to print."""
        tools = chat.tools or (self.options | chat.options).get("tools")
        template = self.templates.get("tool_use", self.template) if tools else self.template
        if not chat.options:
            return template, tools
        read = template.variables if template else set()
        if chat.options.keys() - read - {"tools"}:
            self.notes["have chat_template_kwargs that the template does not read"] += 1
        if any(self.options.get(key, value) != value for key, value in chat.options.items()):
            self.notes["have chat_template_kwargs of their own, which overrule --data.chat-options"] += 1
        if template:
            template = template.with_options(chat.options)
        return template, tools

    def mark(self, text: str, spans: list[tuple[int, int]], cut: bool = True) -> tuple[list[int], NDArray[np.bool_]]:
        """The tokens, and which of them overlap a span."""
        encoding = self._encode_past_the_cut(text) if cut else self.tokenizer.encode(text)
        places = range(len(encoding))
        trained = np.zeros(len(encoding), dtype=bool)
        for start, end in spans:
            # From the first token that ends after the span's start, up to the first that starts at its end or later.
            first = bisect.bisect_right(places, start, key=lambda place: encoding.token_to_chars(place)[1])
            stop = bisect.bisect_left(places, end, key=lambda place: encoding.token_to_chars(place)[0])
            trained[first:stop] = True
        return encoding.ids, trained

    def _encode_past_the_cut(self, text: str) -> Any:
        """Of a vast text, only so much that the tokens before --data.max-length are those of the whole."""
        characters = 32 * self.max_length
        while True:
            encoding = self.tokenizer.encode(text[:characters])
            if len(encoding) >= 2 * self.max_length or characters >= len(text):
                return encoding
            characters *= 4

    def example(
        self, tokens: list[int], trained: NDArray[np.bool_], opens: bool = False, closes: bool = False
    ) -> Example:
        """Plain text opens and closes with the BOS and EOS that a template would print."""
        bos = self.tokenizer.opening
        eos = self.tokenizer.eos
        opening = bos if opens and tokens[: len(bos)] != bos else []
        closing = [eos] if closes and eos is not None and tokens[-1:] != [eos] else []
        if opening or closing:
            trained = np.concatenate([np.zeros(len(opening), bool), trained, np.ones(len(closing), bool)])
        ids = np.array(opening + tokens + closing, dtype=np.int32)
        trained[:1] = False
        if ids.max(initial=0) >= self.tokenizer.model_config.get("vocab_size", math.inf):
            raise InputError(
                f"the tokenizer knows {self.tokenizer.decode([int(ids.max())])}, but the model has no row for it. "
                "Remove it from the text, or use a tokenizer that fits the model."
            )
        return Example(ids, trained)

    def cut(self, *parts: Example) -> Example:
        """One sequence, or several as one example. No EOS follows a cut reply: that would teach stopping short."""
        limit = self.max_length
        if any(len(part.tokens) > limit for part in parts):
            if any(part.trained.any() and not part.trained[:limit].any() for part in parts):
                raise Dropped(f"the prompt alone fills --data.max-length {limit}")
            self.notes[f"cut to --data.max-length {limit}"] += 1
            parts = tuple(Example(part.tokens[:limit], part.trained[:limit], parts[0].label) for part in parts)
        return Example.joined(parts) if len(parts) > 1 else parts[0]

    def prompt(self, turns: list[Message], system: str | None = None) -> list[int]:
        """The tokens after which the model's answer begins."""
        system = system or self.data.system
        if system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        return self.ask(Conversation(turns))

    def ask(self, chat: Conversation) -> list[int]:
        """The same for a row's question, with its tools and options. What is lost of it is counted."""
        template, tools = self.template_for(chat)
        self.notes.update(sorted(self.row_notes(chat)))
        if template is None:
            if tools:
                raise InputError("tools need a chat template, and there is none. Add --data.chat-template chatml.")
            text = "\n\n".join(turn["content"] for turn in chat.messages)
            return [*self.tokenizer.opening, *self.tokenizer.encode(text).ids]
        text = template.render(chat.messages, tools, prompt=True)
        self.notes.update(sorted(template.check(chat.messages, tools, text, [])))
        return list(self.tokenizer.encode(text).ids)

    def stop_tokens(self) -> set[int]:
        ids = [self.tokenizer.eos, *self.tokenizer.generation_stops]
        for template in self.templates.values():
            ids += [self.tokenizer.added.get(token) for token in template.ends.tokens()]
        return {id for id in ids if isinstance(id, int)}

    def idle_options(self) -> list[str]:
        """A warning for each of --data.chat-options that no template reads."""
        read = set().union(*(template.variables for template in self.templates.values()))
        return [
            f"{key} in --data.chat-options has no effect: the chat template does not read it."
            for key in self.options
            if key not in read
        ]

    def warnings(self, all_weights_train: bool = False) -> list[str]:
        found = []
        for flag, text in (("--data.template", self.data.template), ("--data.system", self.data.system)):
            if text and re.search(r"\\n(?![a-z])", text):
                found.append(
                    f"{flag} holds a backslash and an n, not a line break. For one, write $'...\\n...' in the shell."
                )
        found += self.idle_options()
        if warning := self._why_it_may_not_stop(all_weights_train):
            found.append(warning)
        return found

    def _why_it_may_not_stop(self, all_weights_train: bool) -> str | None:
        if self.template is None:
            return None
        end = self.template.end_token
        if not end:
            return "no special token ends a reply in this chat template, so generation will not stop by itself."
        if end not in self.tokenizer.added:
            return f"{end} is not a token of this model, so it will not stop there. Add --lora.chat-tokens."
        if end in self.tokenizer.stops or all_weights_train or self.tokenizer.added[end] in self.tokenizer.trained_ids:
            return None
        return f"the model may never have been trained on {end}. So that it learns to stop, add --lora.chat-tokens."


def _drop_if_nothing_to_learn(messages: list[Message], replies: list[Message], may_be_empty: bool) -> None:
    trained = [turn for turn in replies if is_trained(turn)]
    if replies and not trained:
        raise Dropped("every reply is context only")
    if not any(may_be_empty or turn["content"].strip() or has_calls(turn) for turn in trained):
        raise Dropped("the assistant says nothing")
    questions = [turn["content"].strip() for turn in messages if turn["role"] == "user"]
    if questions and not any(questions):
        raise Dropped("the prompt is empty")
