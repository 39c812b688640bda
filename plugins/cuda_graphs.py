"""Replays small passes from CUDA graphs, where a card would otherwise wait for Python."""

from dataclasses import dataclass
from typing import Any, Literal

from loratrain import InputError
from loratrain.plugins import Plugin, Run

# With less work than this in one block, an H100 is done with a pass's kernels sooner than Python can launch them.
LAUNCH_BOUND_FLOPS = 1e12
WORTHWHILE_STEPS = 50  # each recording takes as long as several steps


@dataclass
class CudaGraphs(Plugin):
    """Launches all blocks of a small pass at once."""

    mode: Literal["auto", "on", "off"] = "auto"
    """auto does so on a card, unless the run is short, memory is tight, or a task or plugin of your own is in use."""

    def on_model(self, run: Run, model: Any) -> None:
        from loratrain.plugins._replay import Replayer

        reason = obstacle(run, model)
        if self.mode == "on" and reason:
            raise InputError(f"--cuda-graphs.mode on needs {reason}. Change that, or use --cuda-graphs.mode auto.")
        wanted = self.mode == "on" or (self.mode == "auto" and not reason and is_safe_and_worthwhile(run))
        run.result["chosen"]["cuda_graphs"] = wanted
        if wanted:
            most_tokens = int(LAUNCH_BOUND_FLOPS / (4 * run.architecture.block_weights()))
            self.replayer = Replayer(model, most_tokens, insist=self.mode == "on", log=run.log)
            model.through_blocks = self.replayer
            run.cleanup.callback(self.replayer.forget)

    def on_stop(self, run: Run, status: str) -> None:
        if run.result["chosen"]["cuda_graphs"]:
            counts = {"recordings": len(self.replayer.recordings), "replayed_passes": self.replayer.replayed_passes}
            run.result["cuda_graphs"] = counts


def obstacle(run: Run, model: Any) -> str | None:
    """What a recording needs, and this run lacks."""
    from loratrain.model import Decoder

    if not isinstance(model, Decoder):
        return "a built-in model family"
    config = run.config
    needs = {
        "flash attention, which is for bf16 or fp16 on an Ampere or newer card": run.attention == "flash",
        "--backend ddp": config.backend == "ddp",  # the others move the weights between passes
        "a frozen embedding": not any(weight.requires_grad for weight in model.embedding.parameters()),
        # A pass's padding depends on the passes before it, so its masks and its rounding would differ on resume.
        "--lora.dropout 0": not config.lora.dropout,
        "--no-deterministic": not config.deterministic,
        "--checkpoint-layers 0": not run.checkpoint_layers,
        "--compile.mode off": not run.result["chosen"].get("compile"),
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def is_safe_and_worthwhile(run: Run) -> bool:
    from loratrain import tuning

    chosen = run.result["chosen"]
    # Recordings keep their activations' memory to themselves, and other passes still need theirs.
    has_room = "memory_limit_bytes" in chosen and 2 * chosen["estimated_peak_bytes"] <= chosen["memory_limit_bytes"]
    # A replay runs no Python, so it would skip the hooks that other code may have put on a module.
    return has_room and run.total_steps >= WORTHWHILE_STEPS and tuning.has_only_built_ins(run.config)
