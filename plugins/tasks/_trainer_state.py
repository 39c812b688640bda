"""The run as a reward function that was written for TRL expects to see it."""

import contextlib
import functools
import json
import math
import os

from loratrain.data import steps_per_epoch
from loratrain.plugins import Run

TOKENS_SEEN = "rollout tokens"  # in run.state


class TrainerState:
    """With the names of transformers' class. Outside training, it is that of a run that has just ended."""

    def __init__(self, run: Run) -> None:
        config, self._metrics = run.config, run.folder / "metrics.jsonl"
        self.global_step = run.step if run.trains else run.origin.about.get("metrics", {}).get("step", 0)
        self.max_steps = run.total_steps if run.trains else max(1, self.global_step)
        batches = steps_per_epoch(max(1, len(run.dataset.train)), config.batch_size * run.part[1])
        per_epoch = batches * config.objective.steps_per_batch
        self.epoch = self.global_step / per_epoch
        self.num_train_epochs = math.ceil(self.max_steps / per_epoch)
        if run.dataset.stream:  # whose length is not known
            self.epoch = float(run.result.get("stream", {}).get("epoch", 0))
            self.num_train_epochs = int(self.epoch) + 1
        self.logging_steps, self.eval_steps, self.save_steps = config.log_every, config.eval_every, config.save_every
        self.train_batch_size = config.batch_size * config.objective.growth[0]
        self.num_input_tokens_seen = run.state.get(TOKENS_SEEN, 0)
        self.is_world_process_zero = run.rank == 0
        self.is_local_process_zero = os.environ.get("LOCAL_RANK", "0") == "0"
        self.best_metric = self.best_global_step = self.best_model_checkpoint = None  # as where none is chosen
        self.is_hyper_param_search, self.trial_name, self.trial_params = False, None, None

    @functools.cached_property
    def log_history(self) -> list[dict[str, float]]:
        """The lines of metrics.jsonl, where this node has that file."""
        history = []
        with contextlib.suppress(OSError, ValueError), self._metrics.open() as lines:  # the last may be half written
            for line in lines:
                history.append(json.loads(line))
        return history
