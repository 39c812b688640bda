"""What a run sets in torch and registers with loratrain, put back after a call. process.py has the rest."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from loratrain.families import FAMILIES
from loratrain.plugins.export._formats import FORMATS

COMPILER = "torch._inductor.async_compile"


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(as_usual())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_available():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            _keep(undo, torch.cuda.current_device, torch.cuda.set_device)
            _keep(undo, torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp)
        with contextlib.suppress(RuntimeError):  # it refuses to answer a program that has used fp32_precision
            _keep(undo, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
        _keep(undo, _determinism, lambda was: torch.use_deterministic_algorithms(was[0], warn_only=was[1]))
        for registry in (FAMILIES, FORMATS):
            undo.callback(_unregister, registry, dict(registry))
        if COMPILER not in sys.modules:
            undo.callback(_end_compile_workers)
        yield


@contextlib.contextmanager
def as_usual() -> Iterator[None]:
    """torch's defaults, whatever the caller has set for its own work. The number of threads is put back too."""
    with contextlib.ExitStack() as undo:
        _keep(undo, torch.get_num_threads, torch.set_num_threads)
        _keep(undo, torch.get_default_dtype, torch.set_default_dtype)
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        yield


def _keep(undo: contextlib.ExitStack, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
    """Puts it back only if it has changed, since some setters do more than set."""
    before = get()

    def restore() -> None:
        if get() != before:
            put(before)

    undo.callback(restore)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _unregister(registry: dict[str, Any], before: dict[str, Any]) -> None:
    """What plugins' files added. A module that one of them imported is not run again, so its entries stay."""
    for name, entry in list(registry.items()):
        if entry.__module__.startswith(("loratrain_plugin_", "loratrain_task_")):
            del registry[name]
    for name, entry in before.items():
        registry.setdefault(name, entry)


def _end_compile_workers() -> None:
    if COMPILER in sys.modules:
        sys.modules[COMPILER].shutdown_compile_workers()
