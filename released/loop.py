"""The released forms of the backends and the checkpoints."""

from typing import Any

from loratrain import train
from loratrain.config import Deepspeed
from loratrain.plugins import Run


def deepspeed_settings(self: Deepspeed, clip: float) -> tuple[dict[str, Any], list[str]]:
    return train.deepspeed_settings(self, clip)


def result_of(run: Run, status: str) -> dict[str, Any]:
    return run.summary(status)
