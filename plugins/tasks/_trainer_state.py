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
        config = run.config
        self._metrics_file = run.folder / "metrics.jsonl"
        if run.trains:
            self.global_step = run.step
            self.max_steps = run.total_steps
        else:
            self.global_step = run.origin.about.get("metrics", {}).get("step", 0)
            self.max_steps = max(1, self.global_step)

        if run.dataset.stream:  # whose length is not known
            self.epoch = float(run.result.get("stream", {}).get("epoch", 0))
            self.num_train_epochs = int(self.epoch) + 1
        else:
            _, replicas = run.part
            batches = steps_per_epoch(max(1, run.dataset.train.epoch_length()), config.batch_size * replicas)
            epoch_steps = batches * run.task.steps_per_batch
            self.epoch = self.global_step / epoch_steps
            self.num_train_epochs = math.ceil(self.max_steps / epoch_steps)

        self.logging_steps = config.log_every
        self.eval_steps = config.eval_every
        self.save_steps = config.save_every
        answers_per_prompt, _ = run.task.growth
        self.train_batch_size = config.batch_size * answers_per_prompt
        self.num_input_tokens_seen = run.state.get(TOKENS_SEEN, 0)
        self.is_world_process_zero = run.rank == 0
        self.is_local_process_zero = os.environ.get("LOCAL_RANK", "0") == "0"

        # As in a transformers run that chooses no best checkpoint, and is no part of a search.
        self.best_metric = None
        self.best_global_step = None
        self.best_model_checkpoint = None
        self.is_hyper_param_search = False
        self.trial_name = None
        self.trial_params = None

    @functools.cached_property
    def log_history(self) -> list[dict[str, float]]:
        """The lines of metrics.jsonl, where this node has that file. The last may be half written."""
        history = []
        with contextlib.suppress(OSError, ValueError), self._metrics_file.open() as lines:
            for line in lines:
                history.append(json.loads(line))
        return history
