"""A plugin that logs the norm of the gradients that it is shown, and then changes them unevenly."""

import torch

from loratrain.plugins import Plugin


class Gradients(Plugin):
    def on_gradients(self, run):
        gradients = run.get_gradients()
        self.seen = torch.cat([values.flatten() for values in gradients.values()]).norm()
        changed = {name: x * torch.linspace(0, 3, x.numel()).view_as(x) for name, x in gradients.items()}
        run.set_gradients(changed)
        self.left = torch.cat([values.flatten() for values in changed.values()]).norm()
        for values in run.get_gradients(list(gradients)[:1]).values():
            values.zero_()  # a copy

    def on_step(self, run, metrics):
        return {"seen": self.seen, "left": self.left}
