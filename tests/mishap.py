"""A plugin that makes something happen to one rank in the middle of a step, or of a validation."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from loratrain import checkpoint
from loratrain.plugins import Plugin


@dataclass
class Mishap(Plugin):
    what: str = "preempt"  # or a signal's name, "hang", or "nan" from that step on
    step: int = 0
    rank: int = -1
    in_validation: bool = False
    once: str = ""  # a file that marks that it has happened
    after_save: int = 0  # it waits for this step's checkpoint, which is written in the background
    slow_pass: float = 0  # seconds that its first training pass takes, spread over the blocks' forward and backward
    all_ranks = True

    def on_model(self, run, model):
        self.pauses = []
        if self.slow_pass and run.rank == self.rank % run.world_size:
            self.pauses = [self.slow_pass / (2 * len(model.blocks))] * 2 * len(model.blocks)
            for block in model.blocks:
                block.register_forward_hook(self.after_block)

    def after_block(self, block, inputs, output):
        if output.requires_grad and self.pauses:
            time.sleep(self.pauses.pop())
            output.register_hook(lambda grad: time.sleep(self.pauses.pop()))

    def on_optimizer(self, run, optimizer):
        run.model.register_forward_hook(lambda module, inputs, scores: self.after_forward(run, scores))

    def after_forward(self, run, scores):
        now = run.step + scores.requires_grad
        if not self.step or run.rank != self.rank % run.world_size or scores.requires_grad == self.in_validation:
            return
        if self.what == "nan" and now >= self.step:
            scores.register_hook(lambda grad: grad * float("nan"))
        elif now == self.step and not (self.once and Path(self.once).exists()):
            while self.after_save and self.after_save not in checkpoint.listed(run.folder):
                time.sleep(0.02)
            if self.once:
                Path(self.once).write_text(str(os.getpid()))
            if self.what == "preempt":
                run.request_stop("preempted")
            elif self.what == "hang":
                for _ in range(6000):
                    time.sleep(0.1)
            else:
                os.kill(os.getpid(), signal.Signals[self.what])
