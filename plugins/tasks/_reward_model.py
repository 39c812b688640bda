"""A model from --task reward or --task regression, as the reward of GRPO or PPO."""

import sys

import numpy as np

from loratrain import InputError
from loratrain.config import Model
from loratrain.plugins import Run, _loading
from loratrain.plugins.tasks._answers import Answer, as_reward
from loratrain.plugins.tasks._labelled import encode_for_head, encoder_for
from loratrain.prepare.examples import Dropped, Example
from loratrain.prepare.layouts import Columns, conversation_of


class RewardModel:
    """Whole on every rank, with its own tokenizer and template."""

    label = "model"

    def __init__(self, run: Run, choice: str, flag: str) -> None:
        self.name = f"{flag} {choice}"
        try:
            self.run = _loading.beside(run, Model(name=choice))
        except InputError as error:
            raise InputError(f"{self.name} is no Python file, and no reward model: {error}") from None
        head = self.run.origin.head
        if not head or len(head.labels) > 1:
            raise InputError(f"{self.name} gives no single score. Train one with --task reward or --task regression.")
        _loading.load(self.run)
        self.run.config.data.max_length = self.run.architecture.max_positions
        self.encoder = encoder_for(self.run)
        self.reads_chats = head.reads != "text"
        self.has_warned_of_cuts = False

    def __call__(self, answers: list[Answer]) -> list[float]:
        examples = [self.example(answer) for answer in answers]
        scores = _loading.scores(self.run, examples)[:, 0].tolist()
        if not self.has_warned_of_cuts and any(note.startswith("cut") for note in self.encoder.notes):
            self.has_warned_of_cuts = True
            limit = self.encoder.max_length
            print(f"warning: {self.name} reads only {limit:,} tokens, and misses some answers' ends.", file=sys.stderr)
        return [as_reward(score, answer, self.name) for score, answer in zip(scores, answers, strict=True)]

    def example(self, answer: Answer) -> Example:
        """As in its training: the conversation, or for one that learnt from plain text, the answer alone."""
        try:
            if not self.reads_chats:
                return encode_for_head(self.encoder, answer.text)
            turns = [turn | {"weight": 0} for turn in answer.messages]
            turns.append({"role": "assistant", "content": answer.text})
            return encode_for_head(self.encoder, conversation_of(Columns(answer.row, self.encoder.data), turns))
        except Dropped:  # an empty text, which needs a score too
            return Example(np.array([self.encoder.tokenizer.eos or 0], np.int32), np.zeros(1, bool))
