"""The model that a student is distilled from: whole on every rank, and never trained."""

import copy
import dataclasses
from typing import Any

import torch

from loratrain import InputError, families
from loratrain.batch import Batch
from loratrain.config import Model, Quant
from loratrain.fused.divergence import COPIES_OF_LOGITS, LazyLogits
from loratrain.fused.loss import positions_at_a_time
from loratrain.layers.sublayer import FP32_BYTES
from loratrain.plugins import Run, _context_parallel, _loading
from loratrain.plugins.memory._footprint import Footprint, Pass
from loratrain.prepare.tokenizer import Tokenizer

TILE_TOKENS = 2048  # with no backward, tiles cost nothing, and they bound what a long pass takes


class Teacher:
    """Making one checks it against the student, and reads no weight."""

    def __init__(self, student: Run, flag: str, model: Model, quant: Quant | None) -> None:
        self.student = student
        self.name = f"{flag} {model.name}"
        try:
            self.run = _loading.beside(student, model, quant)
        except InputError as error:
            cause = str(error).replace("--model.revision", flag.replace(".teacher", ".revision"))
            raise InputError(f"{self.name} can't be read: {cause.replace('--model.name', flag)}") from None
        self.origin = self.run.origin
        for source in filter(None, (self.origin.base, self.origin.adapter)):
            source.flag = flag
        config = self.run.config
        config.speed = copy.copy(student.config.speed)
        config.precision = student.config.precision
        config.deterministic = student.config.deterministic
        config.data.cache_dir = student.config.data.cache_dir

        family = self.origin.settings.get("model_type")
        if family not in families.FAMILIES:
            raise InputError(f"{self.name} is a {family}, which is no built-in family. Choose another teacher.")
        if self.origin.head:
            raise InputError(f"{self.name} is a classifier, and predicts no tokens. Name a language model.")
        self.shape = self.run.architecture = _loading.check_family(self.run)
        if isinstance(student.origin.tokenizer, Tokenizer):  # `loratrain plan` reads none without data
            self.check_vocabulary(student.origin.tokenizer)
        self.check_rows()

    def check_vocabulary(self, tokenizer: Tokenizer) -> None:
        """The tables' sizes say nothing: they are often padded, and differently for each size of a model."""
        ours = tokenizer.backend.get_vocab()
        theirs = self.origin.tokenizer.backend.get_vocab()
        differing = {token for token, _ in ours.items() ^ theirs.items()}
        if differing:
            token = min(differing)
            raise InputError(
                f"{self.name} has another vocabulary: {len(differing):,} token(s) differ. For one, {token!r} is "
                f"{ours.get(token, 'missing')} in the student's, and {theirs.get(token, 'missing')} in the teacher's. "
                "Choose a teacher with the student's tokenizer, and add no tokens that it lacks."
            )

    def check_rows(self) -> None:
        config = self.student.config
        max_length, positions = self.student.dataset.encoder.max_length, self.shape.max_positions
        if max_length > positions:
            raise InputError(f"{self.name} reads only {positions} tokens. Add --data.max-length {positions}.")
        if config.context_parallel > 1 and (reason := _context_parallel.obstacle(config, self.shape)):
            raise InputError(f"For {self.name}, --context-parallel can't split rows {reason}")

    @property
    def can_share_prefix(self) -> bool:
        return self.shape.can_share_prefix(self.student.dataset.encoder.max_length)

    def reserved_bytes(self, longest: int) -> int:
        """Its weights, its forward pass, and a chunk of both models' logits."""
        student = self.student
        self.run.attention = student.attention
        self.run.adapter_weights = 0
        footprint = Footprint(self.run, longest, self.origin.settings)
        tokens = max(longest / student.config.context_parallel, student.micro_tokens)
        in_pass = footprint.in_evaluation(Pass(tokens, tokens), TILE_TOKENS).total

        adapter = self.origin.adapter
        in_adapter = 2 * adapter.require("adapter_model.safetensors").stat().st_size if adapter else 0  # it is widened
        vocabulary = max(self.shape.vocabulary, student.architecture.vocabulary)
        logits = COPIES_OF_LOGITS * positions_at_a_time(student.device, vocabulary) * vocabulary
        is_narrow = student.base_dtype not in (None, student.dtype)
        widened_head = student.architecture.vocabulary * student.architecture.width if is_narrow else 0
        return round(footprint.weights + in_adapter + in_pass + (logits + widened_head) * FP32_BYTES)

    def load(self) -> None:
        _loading.load(self.run)
        model: Any = self.run.model.requires_grad_(False)
        model.configure_long_rows(tile_tokens=TILE_TOKENS)

    @torch.no_grad()
    def logits(self, batch: Batch) -> LazyLogits:
        """At the batch's scored positions."""
        # A student whose table is padded further may, rarely, sample a row that stands for no token.
        tokens = batch.tokens.clamp(max=self.run.architecture.vocabulary - 1)
        logits: LazyLogits = self.run.model(dataclasses.replace(batch, tokens=tokens), read=lambda lazy: lazy)
        return logits
