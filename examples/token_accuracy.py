"""A validation metric of your own, here the share of trained tokens that the model ranks first.

loratrain train --plugins examples/token_accuracy.py export_best --export-best.metric val_token_accuracy
"""

import torch

from loratrain.plugins import Plugin, Run


class TokenAccuracy(Plugin):
    def build_metrics(self, run: Run) -> dict[str, float]:
        right = 0.0
        total = 0.0
        for step in run.loader.evaluation(run.dataset.val):
            for batch in step.passes:  # this rank's; one that only keeps the ranks in step has weight 0
                logits = run.model(batch, logits=True)  # [trained tokens, vocabulary]
                right += batch.weight * (logits.argmax(-1) == batch.targets).sum().item()
                total += batch.weight * len(batch.targets)
        counts = torch.tensor([right, total], dtype=torch.float64)
        torch.distributed.all_reduce(counts)  # sums over the ranks
        return {"token_accuracy": float(counts[0] / counts[1])}
