"""Runs each block through torch.compile, where the run is long enough to repay it.

Attention stays outside. Each layer names its methods that see only the number of tokens, never how rows
are packed, so one compilation of each serves every block and every batch. It fuses what our Triton
kernels fuse, so auto leaves a run that has those alone.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from loratrain import InputError
from loratrain.plugins import Plugin, Run

if TYPE_CHECKING:
    import torch

# The work of one rank from which compiling repays the minute that it takes. A CPU gains some 6%: twenty minutes of two
# cores. A card without our kernels can gain the fifth of a pass that `bench trace` gives them: five minutes of an H100.
WORTHWHILE_FLOPS = {"cpu": 1e14, "cuda": 1e17}
KERNELS_IN_BLOCKS = {"rms_norm", "rope", "swiglu", "geglu"}  # the compiler writes its own in their place


@dataclass
class Compile(Plugin):
    """Fuses the element-wise work between matrix products."""

    mode: Literal["auto", "on", "off"] = "auto"
    """auto compiles a long run that lacks our kernels, if there is a compiler, and falls back if that fails."""
    backend: str = "inductor"
    """The torch.compile backend."""

    def on_plan(self, run: Run) -> None:
        missing = missing_tool(run) if self.backend == "inductor" else None
        if self.mode == "on" and missing:
            raise InputError(f"--compile.mode on needs {missing}. Install it, or use --compile.mode off.")
        rows = run.dataset.train.typical()
        flops = run.architecture.flops(int(rows.lengths().mean()), 0) * min(run.config.batch_size, len(rows))
        long_enough = flops * run.total_steps / run.world_size > WORTHWHILE_FLOPS[run.device.type]
        suits = run.architecture.has_our_layers and not missing and not run.config.deterministic
        worthwhile = long_enough and suits and not run.kernels & KERNELS_IN_BLOCKS
        run.result["chosen"]["compile"] = self.mode == "on" or (self.mode == "auto" and worthwhile)
        if self.mode == "on" and (replaced := run.kernels & KERNELS_IN_BLOCKS):
            run.log(f"notice: --compile.mode on takes the place of these kernels: {', '.join(sorted(replaced))}.")
            run.kernels -= replaced

    def on_model(self, run: Run, model: torch.nn.Module) -> None:
        if run.result["chosen"]["compile"]:
            import torch._dynamo
            import torch._functorch.config

            run.log("Compiling: the first passes take a minute or so longer. --compile.mode off skips it.")
            dynamo = torch._dynamo.config
            for config, name in (
                (dynamo, "suppress_errors"),
                (dynamo, "optimize_ddp"),
                (torch._functorch.config, "cse"),
            ):
                run.cleanup.callback(setattr, config, name, getattr(config, name))
            torch._dynamo.config.suppress_errors = self.mode == "auto"
            torch._dynamo.config.optimize_ddp = False  # it would cut graphs that are already part of a block
            compile_blocks(model, self.backend)


def compile_blocks(model: torch.nn.Module, backend: Any) -> None:
    import torch
    import torch._functorch.config

    # Or the compiler finds that backward recomputes norms and SwiGLU, and keeps their outputs instead.
    torch._functorch.config.cse = False

    @functools.cache
    def compiled(method: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(method, backend=backend, dynamic=False)

    for layer in model.modules():
        for name in getattr(layer, "token_wise", ()):
            setattr(layer, name, functools.partial(_for_any_tokens, compiled(getattr(type(layer), name)), layer))


def _for_any_tokens(method: Callable[..., Any], layer: torch.nn.Module, *arguments: Any) -> Any:
    """Tells the compiler that the number of tokens changes, and nothing else."""
    import torch

    for argument in arguments:
        tensor = argument.inputs[0] if hasattr(argument, "inputs") else argument  # a Deferred norm
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return method(layer, *arguments)


def missing_tool(run: Run) -> str | None:
    if run.device.type == "cpu":
        return None if shutil.which(os.environ.get("CXX", "g++")) else "a C++ compiler (g++, or $CXX)"
    if not importlib.util.find_spec("triton"):
        return "triton"
    return None if shutil.which(os.environ.get("CC", "gcc")) else "a C compiler (gcc, or $CC)"
