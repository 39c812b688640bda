"""A plugin that counts the sampling passes in which a sharded model has to gather its first block."""

import contextlib
from dataclasses import dataclass
from unittest import mock

from torch.distributed.tensor import DTensor

from loratrain.plugins import Plugin, _decoding


@dataclass
class Gathers(Plugin):
    tight: bool = False
    """Rank 1 has no memory free."""

    all_ranks = True

    def on_start(self, run):
        model_for = _decoding.model_for
        run.result |= {"rollouts": 0, "gathering_passes": 0, "whole_after_rollout": False}

        def is_whole():
            weight = run.backend.unwrapped.blocks[0].mlp.down.weight
            return weight.numel() > 0 and not isinstance(weight, DTensor)

        @contextlib.contextmanager
        def counting(*arguments):
            run.result["rollouts"] += 1
            with model_for(*arguments) as model:

                def counted(*inputs, **named):
                    run.result["gathering_passes"] += not is_whole()
                    return model(*inputs, **named)

                yield counted
            run.result["whole_after_rollout"] |= is_whole()

        run.cleanup.enter_context(mock.patch.object(_decoding, "model_for", counting))
        if self.tight and run.rank == 1:
            run.cleanup.enter_context(mock.patch.object(_decoding, "free_bytes", lambda run: 0))
