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
from loratrain.prepare.messages import Message
from loratrain.prepare.row_notes import RowNotes
from loratrain.prepare.text_files import pieces
from loratrain.prepare.tokenizer import Tokenizer
from loratrain.prepare.values import Piece, Row

__all__ = ["Dropped", "Encoder", "Example", "Row"]
DEFAULT_MAX_LENGTH = 2048
PLAIN_TEXT = "are plain text, all of which is trained"
JOINED = "joined as they are, with no chat template"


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
        tokens, trained = zip(*((part.tokens, part.trained) for part in parts), strict=True)
        return cls(np.concatenate(tokens), np.concatenate(trained), starts=starts)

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


class Encoder:
    def __init__(self, tokenizer: Tokenizer, data: Data) -> None:
        self.tokenizer, self.data = tokenizer, data
        self.notes: Counter[str] = Counter()  # rows, by what happened to them
        sources = choose_template(data.chat_template, tokenizer.chat_templates)
        self.options = chat_options.from_flag(data.chat_options)
        self.templates = {
            name: ChatTemplate(text, tokenizer.special, tokenizer.added, name, self.options, tokenizer.stops)
            for name, text in sources.items()
        }
        self.row_notes = RowNotes(tokenizer, self.templates.values())
        self.template = self.templates.get("default")
        settings = tokenizer.model_config
        limit = settings.get("max_position_embeddings") or settings.get("n_positions") or DEFAULT_MAX_LENGTH
        self.max_length: int = data.max_length or min(DEFAULT_MAX_LENGTH, limit)
        if self.max_length > limit:
            raise InputError(f"--data.max-length {self.max_length} is past the model's {limit} positions. Lower it.")

    def read(self, row: Row, layout: str = "auto", columns: Columns | None = None) -> Content:
        """What the row holds, besides the `columns` that are used already. --data.format overrules `layout`."""
        columns = columns or Columns(row, self.data)
        content = interpret(columns, layout if self.data.format == "auto" else self.data.format)
        unused = ", ".join([name[:40] for name in row if name not in columns.used][:8])
        self.notes[f"read from {' + '.join(columns.used)}" + f" (not from {unused})" * bool(unused)] += 1
        self.notes.update(sorted(self.row_notes(content)))
        return content

    def encode(self, row: Row) -> Example:
        """For supervised fine-tuning."""
        content = self.read(row)
        if isinstance(content, Labelled):
            self.notes["are labelled text: the label is trained as the reply (--data.format text trains the text)"] += 1
            turns = [{"role": "user", "content": content.text}, {"role": "assistant", "content": content.label}]
            example = self.cut(self.conversation(Conversation(content.system + turns)))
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
            cut = len(chosen.tokens) > self.max_length
            raise Dropped("chosen and rejected are the same" + f" up to --data.max-length {self.max_length}" * cut)
        return [chosen, rejected]

    def document(self, row: Row) -> Example:
        """For pretraining: all of the row, uncut, with all of it trained."""
        content = self.read(row, "text" if Columns(row, self.data).find(("text", "content")) else "auto")
        if isinstance(content, Labelled | str):
            return self.text(content if isinstance(content, str) else content.text)
        self.notes["are conversations, of which pretraining trains the prompts too"] += 1
        return self.conversation(content.chosen if isinstance(content, Preference) else content, cut=False)

    def text(self, text: str, enough: float = math.inf) -> Example:
        """With BOS and EOS. A long text goes in pieces, and no further than is needed: tokenising is memory-hungry."""
        whole = not isinstance(text, Piece) or (text.opens and text.closes)
        if whole and not text.strip():
            raise Dropped("the text is empty")
        tokens: list[int] = []
        for piece in [text] if isinstance(text, Piece) else pieces([text]):
            goes_on = self.tokenizer.adds_space and not piece.opens
            tokens += self.tokenizer.encode(piece.removeprefix(" ") if goes_on else piece).ids
            if len(tokens) > enough:
                break
        opens, closes = (text.opens, text.closes) if isinstance(text, Piece) else (True, True)
        return self.example(tokens, np.ones(len(tokens), bool), opens, closes)

    def conversation(
        self, chat: Conversation, cut: bool = True, may_be_empty: bool = False, add_stop: bool = True
    ) -> Example:
        """Without `add_stop`, the text ends where the template ends it, which is where a head reads it."""
        if cut and len(chat.messages) > self.max_length // 2 + 2:  # a message is two tokens at least
            chat = replace(chat, messages=chat.messages[: self.max_length // 2 + 2])
        replies = [turn for turn in chat.messages[1:] if turn["role"] == "assistant"]
        trained = [turn for turn in replies if is_trained(turn)]
        if replies and not trained:
            raise Dropped("every reply is context only")
        if not any(may_be_empty or turn["content"].strip() or "tool_calls" in turn for turn in trained):
            raise Dropped("the assistant says nothing")
        asked = [turn["content"].strip() for turn in chat.messages if turn["role"] == "user"]
        if asked and not any(asked):
            raise Dropped("the prompt is empty")
        template, tools = self.template_for(chat)
        if template is None or chat.verbatim:
            *prompt, reply = chat.messages
            if [turn["role"] for turn in prompt] not in (["user"], ["system", "user"]) or "tool_calls" in reply:
                raise InputError(
                    "this conversation needs a chat template, and there is none. Add --data.chat-template chatml."
                )
            self.notes[JOINED] += 1
            if tools or "thinking" in reply:
                self.notes["have tools or reasoning, which only a --data.chat-template can print"] += 1
            opening = "\n\n".join(turn["content"] for turn in prompt)
            text = opening + reply["content"]
            return self.example(*self.mark(text, [(len(opening), len(text))], cut), opens=True, closes=True)

        text, spans, rewritten = template.replies(chat.messages, tools)
        if rewritten:
            self.notes["have a reply that the template rewrites in the whole conversation; it is trained so"] += 1
        self.notes.update(sorted(template.check(chat.messages, tools, text, spans)))
        if add_stop:
            text, spans = template.with_stops(chat.messages, text, spans)
        wanted = [span for span, turn in zip(spans, replies, strict=True) if is_trained(turn)]
        if add_stop and template.end_token and not all(template.is_stopped(text, span) for span in wanted):
            self.notes["have a reply after which the template prints no stop token, so none is trained there"] += 1
        return self.example(*self.mark(text, wanted, cut))

    def template_for(self, chat: Conversation) -> tuple[ChatTemplate | None, Any]:
        """With the row's options, and the tools that it is to print."""
        tools = chat.tools or (self.options | chat.options).get("tools")
        template = (tools and self.templates.get("tool_use")) or self.template
        if not chat.options:
            return template, tools
        if chat.options.keys() - {"tools"} - (template.variables if template else set()):
            self.notes["have chat_template_kwargs that the template does not read"] += 1
        if any(self.options.get(key, value) != value for key, value in chat.options.items()):
            self.notes["have chat_template_kwargs of their own, which overrule --data.chat-options"] += 1
        return template and template.with_options(chat.options), tools

    def mark(self, text: str, spans: list[tuple[int, int]], cut: bool = True) -> tuple[list[int], NDArray[np.bool_]]:
        """The tokens, and which of them overlap a span."""
        length = 32 * self.max_length if cut else len(text)  # in characters: far past the cut, as a rule
        while len(encoding := self.tokenizer.encode(text[:length])) < 2 * self.max_length and length < len(text):
            length *= 4
        trained, places = np.zeros(len(encoding), dtype=bool), range(len(encoding))
        for start, end in spans:
            first = bisect.bisect_right(places, start, key=lambda place: encoding.token_to_chars(place)[1])
            trained[first : bisect.bisect_left(places, end, key=lambda place: encoding.token_to_chars(place)[0])] = True
        return encoding.ids, trained

    def example(
        self, tokens: list[int], trained: NDArray[np.bool_], opens: bool = False, closes: bool = False
    ) -> Example:
        """Plain text opens and closes with the BOS and EOS that a template would print."""
        opening, eos = self.tokenizer.opening, self.tokenizer.eos
        opening = opening if opens and tokens[: len(opening)] != opening else []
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
        limit, example = self.max_length, parts[0]
        if any(len(part.tokens) > limit for part in parts):
            if any(part.trained.any() and not part.trained[:limit].any() for part in parts):
                raise Dropped(f"the prompt alone fills --data.max-length {limit}")
            self.notes[f"cut to --data.max-length {limit}"] += 1
            parts = tuple(Example(part.tokens[:limit], part.trained[:limit], example.label) for part in parts)
        return Example.joined(parts) if len(parts) > 1 else parts[0]

    def prompt(self, turns: list[Message], system: str | None = None) -> list[int]:
        """The tokens after which the model's answer begins."""
        system = None if turns[0]["role"] == "system" else system or self.data.system
        turns = [{"role": "system", "content": system}, *turns] if system else turns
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
        ends = [self.tokenizer.added.get(end) for template in self.templates.values() for end in template.ends.tokens()]
        return {
            token for token in (self.tokenizer.eos, *ends, *self.tokenizer.generation_stops) if isinstance(token, int)
        }

    def idle_options(self) -> list[str]:
        read = {name for template in self.templates.values() for name in template.variables}
        return [
            f"{key} in --data.chat-options has no effect: the chat template does not read it."
            for key in self.options
            if key not in read
        ]

    def warnings(self, all_weights_train: bool = False) -> list[str]:
        found = [
            f"--data.{flag} holds a backslash and an n, not a line break. For one, write $'...\\n...' in the shell."
            for flag, text in (("template", self.data.template), ("system", self.data.system))
            if text and re.search(r"\\n(?![a-z])", text)
        ]
        found += self.idle_options()
        if self.template is None:
            return found
        end = self.template.end_token
        known = self.tokenizer.added.get(end or "") in (self.tokenizer.eos, *self.tokenizer.generation_stops)
        if not end:
            found.append("no special token ends a reply in this chat template, so generation will not stop by itself.")
        elif end not in self.tokenizer.added:
            found.append(f"{end} is not a token of this model, so it will not stop there. Add --lora.chat-tokens.")
        elif not (known or all_weights_train) and self.tokenizer.added[end] not in self.tokenizer.trained_ids:
            found.append(
                f"the model may never have been trained on {end}. So that it learns to stop, add --lora.chat-tokens."
            )
        return found
