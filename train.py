"""loratrain's one training loop. Reads in the order of events: set up, wrap, train, evaluate, export.

    python train.py --data.path chats.jsonl
    torchrun --nproc-per-node 2 train.py --backend fsdp --data.path chats.jsonl

The batch is global: each rank sums its rows' losses, and the sum is divided by the count over all
ranks and passes. That is why the backend, the ranks and --micro-tokens don't move the loss curve.
"""

import contextlib
import importlib.util
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

if not __package__:  # run as a file: this folder is the package, whatever its name, installed or not
    _spec = importlib.util.spec_from_file_location("loratrain", Path(__file__).resolve().with_name("__init__.py"))
    assert _spec and _spec.loader
    sys.modules["loratrain"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["loratrain"])

os.environ.update(sys.modules["loratrain"].allocator_defaults())  # before torch is imported

import numpy as np
import torch
import torch.distributed as dist

from loratrain import Interrupted, Preempted, RunError, data, one_message, optim, pretrained
from loratrain.arguments import parse
from loratrain.backends import devices
from loratrain.backends.ranks import max_over_ranks, mean_over_ranks, meet, rank_and_world_size, start_process_group
from loratrain.checkpoint.folder import naming_a_full_disk
from loratrain.checkpoint.format import Checkpoint, Progress
from loratrain.config import Config
from loratrain.fused.projection import adapters_cast_once
from loratrain.plugins import STOP_STATUSES, Hooks, Run, _checkpoints, _loading, _optimizer, _output, _scoring, _setup
from loratrain.prepare.dataset import Rows
from loratrain.prepare.storage import naming_the_path

MAX_SKIPPED_STEPS = 5  # in a row, once fp16's loss scale can fall no further
STREAM_RESULTS = ("epoch", "tally", "mixture")  # what result.json gets of a stream's position


class Trainer:
    """A run is `plan`, `load`, `fit` and `finish`, in turn. The details of the first two are in plugins/_setup.py."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.config = run.config
        self.task = run.task
        self.hook = Hooks(run)  # calls the plugins
        self.folder = _checkpoints.run_folder(run)
        self.progress = Progress(optim.first_loss_scale(run.dtype))
        self.weights_were_set = False  # by a plugin, since the last validation
        self.ending = threading.RLock()  # the watchdog's thread may end the run as well
        run.end = self.end

    def plan(self) -> None:
        """Sets up all that can be checked and decided before a weight is read."""
        _setup.check_settings(self.run, self.hook)
        self.backend = _setup.choose_backend(self.run, self.hook)  # DDP, FSDP or DeepSpeed
        _setup.prepare_data(self.run, self.hook)  # token shards, and from their size the number of steps
        self.network = _setup.assemble_model(self.run, self.hook)  # adapters on a base that is still in its files

    def load(self, resumed: Checkpoint | None) -> None:
        """Reads the base, wraps the model, and restores the checkpoint, if any."""
        run = self.run
        _setup.choose_compute(run, self.hook, self.network, resumed)  # precision, kernels, tokens a pass
        self.progress.loss_scale = optim.first_loss_scale(run.dtype)
        self.folder.begin(resumed, _setup.sources(run))

        torch.manual_seed(self.config.seed)
        _setup.wrap(run, self.hook, self.network, self.backend)  # sets run.model and run.loader
        run.set_weights = self.set_weights
        _optimizer.show_to_plugins(run, self.hook, self.backend)
        self.shares_casts = _loading.has_only_built_ins(self.config)  # another plugin might change a weight mid-step

        self.saver = _checkpoints.Saver(run, self.backend, self.network, self.progress, self.hook)
        self.saver.resume(resumed)
        _setup.announce(run)

    def fit(self) -> str:
        """The loop. Returns the run's status."""
        run, config = self.run, self.config
        self.hook("on_start")
        steps = self.steps()
        while True:
            if run.step == 0 or is_due(run.step, config.eval_every):
                self.evaluate()
            if self.vote():  # saves if any rank asked for that; true if any asked to stop
                break
            with self.saver.before_input_errors():
                step = next(steps, None)
            if step is None:
                break
            if step is data.NOT_YET:  # a stream or a sampling task is still making it
                continue

            metrics = self.train_step(step)
            if metrics is None:
                break
            run.step += 1
            reported_step = run.step
            self.report(step, metrics)
            if run.step != reported_step:  # a plugin has skipped ahead
                steps = self.steps()
            if is_due(run.step, config.save_every):
                run.request_save()
        return self.finish()

    def train_step(self, step: data.Step) -> dict[str, float] | None:
        """One optimizer step. None if the ranks voted to stop, which leaves the weights as they were."""
        run, backend, progress = self.run, self.backend, self.progress
        started = time.perf_counter()
        units = sum(map(self.task.units, step.examples))  # as a rule the trained tokens, of all ranks
        sums: dict[str, torch.Tensor] = {}
        group = run.rank // self.config.context_parallel  # ranks that share a batch must draw alike for it

        run.model.train()
        with adapters_cast_once(self.shares_casts):
            for number, batch in enumerate(step.passes):  # this rank's micro-batches
                if self.vote():
                    return None
                seed_dropout(self.config.seed, run.step, group, number)
                backend.begin_pass(last=number == len(step.passes) - 1)
                outputs = self.task.loss(run.model, batch)  # the forward pass; each output is a sum
                backend.backward(outputs["loss"] * batch.weight / units, progress.loss_scale or 1.0)
                outputs = _scoring.count_pass(run, batch, outputs, sums)
                if "on_pass" in self.hook.implemented:  # a hook that nobody has costs a pass nothing
                    self.hook("on_pass", batch, outputs)

        if "on_gradients" in self.hook.implemented:  # it makes the backend reduce and unscale them first
            _optimizer.show_gradients(run, self.hook, backend)
        rate = optim.set_rates(backend.optimizer, self.config.optim, run.step, run.total_steps)
        grad_norm = backend.step()  # clips and updates, unless the gradient is not finite

        metrics = mean_over_ranks(sums, units) | step.metrics | {"grad_norm": grad_norm, "lr": rate}
        if progress.loss_scale:
            metrics["loss_scale"] = progress.loss_scale
        progress.count(finite=math.isfinite(grad_norm))  # moves fp16's loss scale
        tokens = sum(len(example.tokens) for example in step.examples)
        seconds = step.seconds + time.perf_counter() - started
        return metrics | {"tokens": tokens, "tokens_per_s": tokens / seconds}

    def steps(self) -> Iterator[data.Step]:
        """Those that are still to be made. The next is packed while this one trains."""
        batches = data.prefetched(_loading.remaining_steps(self.run, self.progress.position))
        return self.task.steps(self.run, batches, training=True)

    def vote(self, may_save: bool = True) -> str | None:
        """Makes any rank's request every rank's, and saves if asked. Returns the status to stop with, if any."""
        run = self.run
        own_stop = STOP_STATUSES.index(run.wants_stop) if run.wants_stop else -1
        stop, save, written = max_over_ranks([own_stop, run.wants_save, self.saver.is_written()])
        if written:
            self.saver.finish()
        if stop >= 0:
            run.request_stop(STOP_STATUSES[stop])
            return STOP_STATUSES[stop]
        if save and may_save and not self.progress.skipped:  # checkpoints of bad steps might push out good ones
            run.wants_save = False
            self.saver.save()
        return None

    def report(self, step: data.Step, metrics: dict[str, float]) -> None:
        """Tells the plugins of a step, and gives up if too many in a row were skipped."""
        run, progress = self.run, self.progress
        progress.position = step.position
        progress.metrics = {"step": run.step} | metrics
        if step.position:
            run.result["stream"] = {key: value for key, value in step.position.items() if key in STREAM_RESULTS}
        self.hook("on_step", progress.metrics)
        if progress.last_step_was_skipped:
            run.log(f"warning: step {run.step} changed nothing: its gradient is not finite.")
        if progress.skipped == MAX_SKIPPED_STEPS:
            self.saver.finish()
            raise RunError(f"No finite gradient in {MAX_SKIPPED_STEPS} steps. Lower --optim.lr, or avoid fp16.")

    def set_weights(self, weights: dict[str, torch.Tensor]) -> None:
        """For plugins. This step's checkpoint and validation no longer hold."""
        self.backend.set_weights(weights)
        self.saver.saved_step = -1
        self.weights_were_set = True

    def evaluate(self) -> None:
        run = self.run
        is_done = run.result.get("last", {}).get("step") == run.step and not self.weights_were_set
        if is_done or not run.dataset.val:
            return
        with self.saver.before_input_errors():
            metrics = self.score(run.dataset.val, "val")
        if metrics is None:
            return
        _scoring.add_plugin_metrics(run, self.hook, metrics)
        self.weights_were_set = False
        run.result["last"] = metrics
        if not math.isfinite(metrics["val_loss"]):
            run.log(f"warning: the validation loss is not finite at step {run.step}. A run that ends so fails.")
        if metrics["val_loss"] < run.result.get("best", {}).get("val_loss", math.inf):
            run.result["best"] = metrics
        self.hook("on_eval", metrics)
        self.progress.metrics |= metrics  # saved with the checkpoint, so that they can choose the best one

    def score(self, rows: Rows, prefix: str) -> dict[str, float] | None:
        """The task's metrics on held-out rows. None if the run is pre-empted meanwhile."""
        scored = _scoring.score_held_out(self.run, rows, prefix, is_cancelled=self.is_preempted)
        if scored is None:
            return None
        return {"step": self.run.step} | {f"{prefix}_{name}": value for name, value in scored.metrics.items()}

    def is_preempted(self) -> bool:
        return self.vote(may_save=False) == "preempted"

    def finish(self) -> str:
        """After the last step: a last validation and checkpoint, and the export. Returns the run's status."""
        self.hook("on_stop", self.vote(may_save=False) or "finished")
        self.evaluate()
        if self.vote(may_save=False) not in ("preempted", "rejected"):
            _scoring.refuse_divergence(self.run, self.saver, self.progress.metrics)
        self.saver.save(wait=True)
        if self.hook.misuse:  # a plugin's fault that was held back until the steps were saved
            raise self.hook.misuse
        return self.export()

    def export(self) -> str:
        """Tests and writes the result, unless the run is to go on later. Returns the run's status."""
        run = self.run
        if self.is_preempted():
            return "preempted"
        source = self.saver.go_back(self.hook("choose_export"))  # to the best checkpoint, if a plugin names one
        metrics = self.score(run.dataset.test, "test") if run.dataset.test else None
        if metrics:
            run.result["test"] = metrics | {"step": run.result["exported_step"]}
            if not math.isfinite(metrics["test_loss"]):
                raise RunError(
                    "The loss is not finite on the test rows, so nothing is exported. Check them; avoid fp16."
                )
        status = self.vote(may_save=False) or "finished"
        if status != "preempted":
            _checkpoints.export(run, self.hook, source)
        return status

    def __call__(self) -> str:
        """The whole run. Returns its status."""
        run = self.run
        status = "failed"
        with run.cleanup, contextlib.closing(self.folder), naming_a_full_disk(run.folder):
            try:
                status = self.start()
            except (Preempted, Interrupted):
                status = "preempted"
                raise
            finally:
                self.end(status)
        return status

    def start(self) -> str:
        """From step 0, from a checkpoint, or not at all if the run has ended. Returns its status."""
        run = self.run
        if run.folder.exists():  # a second run is refused at once, and bad input leaves no empty folder
            self.folder.claim()
        self.hook("on_setup")
        self.plan()
        self.folder.claim()
        resumed, ended_as = _checkpoints.find(run, self.folder)
        if ended_as and not resumed:
            run.log(f"Nothing to do: {run.folder} has {ended_as}. Ask for more steps or epochs, or add --fresh.")
            return ended_as
        if ended_as:  # it makes no step, and exports again
            run.request_stop(ended_as)
            run.result["exporting_as"] = ended_as  # or a failure here would let the next start train on
        self.load(resumed)
        return self.fit()

    def end(self, status: str) -> None:
        with self.ending:
            try:
                self.folder.write_result(status)
            finally:
                self.hook("on_end", status)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def seed_dropout(*numbers: int) -> None:
    """Each pass has a seed of its own, so that a checkpoint needs no random state."""
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def join(config: Config, store: dist.Store) -> Run:
    """Takes this rank's device, joins the other ranks, and agrees with them on the precision."""
    rank, world_size = rank_and_world_size()
    device = devices.choose_device(config)
    start_process_group(store, device)
    precision = devices.choose_precision(config.precision, device, world_size)
    run = Run(config, config.folder(), rank, world_size, device, pretrained.DTYPES[precision], store)
    run.result["chosen"] = {"device": device.type, "precision": precision, "threads": torch.get_num_threads()}
    return run


def main(argv: Sequence[str] | None = None, prog: str = "train.py") -> None:
    with _output.relayed():  # a closed or stalled stdout must not end the run
        store = meet()
        with one_message(store), naming_the_path():  # a known fault on any rank is one line, with no traceback
            config: Config = parse(sys.argv[1:] if argv is None else argv, prog)
            trainer = Trainer(join(config, store))
            status = trainer()
    dist.destroy_process_group()
    may_restart = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
    if status == "preempted" and not may_restart:  # torchrun would take this exit status for a crash
        sys.exit(Preempted.exit_status)


if __name__ == "__main__":
    main()
