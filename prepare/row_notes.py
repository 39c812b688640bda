"""Notes on what a row holds that does not reach the model as it was meant: control tokens, and unknown keys."""

import json
from collections.abc import Collection

from loratrain.prepare import loss_marks
from loratrain.prepare.chat import ChatTemplate
from loratrain.prepare.layouts import Content, Labelled, Preference
from loratrain.prepare.messages import REASONING
from loratrain.prepare.tokenizer import Tokenizer
from loratrain.prepare.turn_ends import any_of

KNOWN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING}
KNOWN_KEYS |= {*loss_marks.MARKS, *loss_marks.DETAILS}
MAX_NAMED_KEYS = 10


class RowNotes:
    def __init__(self, tokenizer: Tokenizer, templates: Collection[ChatTemplate]) -> None:
        sources = "".join(template.source for template in templates)
        markup = {token for token in tokenizer.added if token.strip() and token in sources}
        control = tokenizer.control - (set(tokenizer.new_tokens) - markup)  # --lora.tokens are there to be typed
        # Tokens such as <think> are not flagged as special. They belong in a reply, and are markup anywhere else.
        self.in_reply = any_of(control)
        self.in_prompt = any_of(control | markup)
        self.known_keys = KNOWN_KEYS.union(*(template.keys for template in templates))
        self.named_keys: set[str] = set()

    def __call__(self, content: Content) -> set[str]:
        if isinstance(content, Preference):
            return self(content.chosen) | self(content.rejected)
        if isinstance(content, Labelled):
            return self(content.as_conversation())
        if isinstance(content, str):
            return _on_tokens(self.in_reply.findall(content))

        notes: set[str] = set()
        tokens = self.in_prompt.findall(_as_text(content.tools)) if content.tools else []
        for turn in content.messages:
            pattern = self.in_reply if turn["role"] == "assistant" else self.in_prompt
            tokens += pattern.findall(turn["content"])
            if len(turn) == 2:  # only a role and a content, as most have
                continue
            tokens += pattern.findall(_as_text([turn.get("thinking"), turn.get("tool_calls"), turn.get("name")]))
            notes.update(loss_marks.unheeded(turn))
            notes.update(self.on_key(key) for key in turn if key not in self.known_keys)
        return notes | _on_tokens(tokens)

    def on_key(self, key: str) -> str:
        if len(self.named_keys) < MAX_NAMED_KEYS:
            self.named_keys.add(key)
        if key not in self.named_keys:
            return "have a message with yet another unknown key, which is ignored"
        return f"have a message with the unknown key {key[:40]}, which is ignored"


def _on_tokens(tokens: list[str]) -> set[str]:
    return {f"hold {token} in their own text, where it becomes the control token" for token in tokens}


def _as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
