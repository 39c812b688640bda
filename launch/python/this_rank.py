"""A call's run in this process: alone, under torchrun, or as one of the ranks that `fit` has started."""

import signal

import torch.distributed as dist

from loratrain import Preempted, train
from loratrain.backends.ranks import from_rank, max_over_ranks
from loratrain.config import Config
from loratrain.launch.python.outcome import Outcome, interruption
from loratrain.plugins import Run

HOLD_THE_MODEL = ("model", "backend", "own_weights", "get_weights", "set_weights", "end", "loader")  # or a group


def run_to_the_end(config: Config, store: dist.Store, owns_process: bool) -> Outcome:
    """The same on every rank."""
    run = train.join(config, store)
    run.owns_process = owns_process
    run.is_a_call = True
    trainer = train.Trainer(run)
    try:
        status = trainer()
    except Preempted:
        if _signal_heard(run) == signal.SIGINT:  # before training began
            raise interruption(signal.SIGINT, None) from None
        raise
    finally:
        _close(trainer)
    (received,) = max_over_ranks([_signal_heard(run)])
    outcome: Outcome = from_rank(0, Outcome.read(status, run.folder) if run.rank == 0 else None)
    if received:
        raise interruption(received, outcome)
    return outcome


def _signal_heard(run: Run) -> int:
    return int(getattr(getattr(run.config, "signals", None), "received", 0))


def _close(trainer: train.Trainer) -> None:
    """What the end of a command's process would see to. A run that has failed may not have got to all of it."""
    if trainer.run.base_checksum:
        trainer.run.base_checksum.cancel()
    if hasattr(trainer, "saver") and trainer.saver.writer.thread:  # a checkpoint is in flight
        trainer.saver.writer.thread.join()
    if hasattr(trainer, "backend"):
        trainer.backend.close()
    for name in HOLD_THE_MODEL:  # a plugin, or its frame in a traceback, may keep the run
        vars(trainer.run).pop(name, None)
