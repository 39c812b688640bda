"""Replays small passes from CUDA graphs, where a card would otherwise wait for Python."""

from dataclasses import dataclass
from typing import Any

from loratrain import InputError
from loratrain.plugins import Plugin, Run

# An estimate: with less work in one block, an H100 is done with a pass's kernels sooner than Python launches them.
LAUNCH_BOUND_FLOPS = 1e12


@dataclass
class CudaGraphs(Plugin):
    """Launches all blocks of a small pass at once."""

    def on_model(self, run: Run, model: Any) -> None:
        from loratrain.plugins.cuda_graphs._replay import Replayer

        need = unmet_need(run, model)
        if need:
            raise InputError(f"The cuda_graphs plugin needs {need}. Change that, or leave the plugin out.")
        weights_per_block = run.architecture.active_weights / run.architecture.layers
        most_tokens = int(LAUNCH_BOUND_FLOPS / (4 * weights_per_block))
        self.replayer = Replayer(model, most_tokens, run.log)
        model.through_blocks = self.replayer
        run.cleanup.callback(self.replayer.forget)

    def on_stop(self, run: Run, status: str) -> None:
        passes = self.replayer.replayed_passes
        run.result["cuda_graphs"] = {"recordings": len(self.replayer.recordings), "replayed_passes": passes}
        if not passes:
            run.log("notice: cuda_graphs had no effect: no pass was replayed.")


def unmet_need(run: Run, model: Any) -> str | None:
    if not hasattr(model, "through_blocks"):
        return "a built-in model family"
    config = run.config
    mixers_suit = all(mixer.can_be_replayed() for mixer in model.shape.mixers)
    needs = {
        "flash attention, which is for bf16 or fp16 on an Ampere or newer card": run.attention == "flash",
        "a model with no linear attention, and no heads too large for flash attention": mixers_suit,
        "a model without per-layer embeddings": model.layer_embeddings is None,  # a recording never gets the tokens
        "--backend ddp": config.backend == "ddp",  # the others move the weights between passes
        "a frozen embedding": not any(weight.requires_grad for weight in model.embedding.parameters()),
        # A pass's padding depends on the passes before it, so its masks and its rounding would differ on resume.
        "--lora.dropout 0": not config.lora.dropout,
        "--no-deterministic": not config.deterministic,
        "--checkpoint-layers 0": not run.checkpoint_layers,
        "--tile-tokens 0": not run.tile_tokens,
        "--compile.mode off": not run.result["chosen"].get("compile"),
    }
    return next((need for need, is_met in needs.items() if not is_met), None)
