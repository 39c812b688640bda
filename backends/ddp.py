"""DistributedDataParallel: each rank holds everything. On one rank, the model is left as it is."""

import warnings
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from loratrain.backends.base import Backend


class DDP(Backend):
    def place(self, model: Any) -> Any:
        super().place(model)
        if self.ranks.world_size == 1:
            return None
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 has nothing else
        # Every rank has built the same weights, so none are broadcast.
        return DistributedDataParallel(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)

    def begin_pass(self, last: bool) -> None:
        if isinstance(self.model, DistributedDataParallel):
            self.model.require_backward_grad_sync = last
