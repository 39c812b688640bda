"""A call's run in this process: alone, under torchrun, or as one of the ranks that `fit` has started."""

import contextlib
import signal

import torch.distributed as dist

from loratrain import Preempted, train
from loratrain.backends.ranks import from_rank, max_over_ranks
from loratrain.config import Config
from loratrain.launch.python.outcome import Outcome, interruption
from loratrain.plugins import Run


def run_to_the_end(config: Config, store: dist.Store, owns_process: bool) -> Outcome:
    """The same on every rank."""
    run = train.join(config, store)
    run.owns_process = owns_process
    trainer = train.Trainer(run)
    try:
        status = trainer()
    except Preempted:
        if _signal_heard(run) == signal.SIGINT:  # before training began
            raise interruption(signal.SIGINT, None) from None
        raise
    finally:
        _end_background_work(trainer)
    (received,) = max_over_ranks([_signal_heard(run)])
    outcome: Outcome = from_rank(0, Outcome.read(status, run.folder) if run.rank == 0 else None)
    if received:
        raise interruption(received, outcome)
    return outcome


def _signal_heard(run: Run) -> int:
    return int(getattr(getattr(run.config, "signals", None), "received", 0))


def _end_background_work(trainer: train.Trainer) -> None:
    if trainer.run.base_checksum:
        trainer.run.base_checksum.cancel()
    with contextlib.suppress(AttributeError):  # it has no saver yet, or that has no checkpoint in flight
        trainer.saver.writer.thread.join()  # type: ignore[union-attr]
