"""A plugin that supplies one of several optimizers, and can look at and change the gradients."""

import json
from dataclasses import dataclass

import torch

from loratrain.plugins import Plugin


class Hoarder(torch.optim.Optimizer):
    """Keeps every kind of state, all of which moves the weights. It treats each element alone."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "gain": 1.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["gain"] *= 0.9
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(count=0, least=float("inf"), recent=(1.0,), mean=torch.zeros_like(weight).bfloat16())
                state["count"] += 1
                state["recent"] = (*state["recent"][-1:], 1 / state["count"])
                state["mean"] = (state["mean"] * 0.5 + weight.grad).bfloat16()  # a new tensor each step
                if state["count"] >= 2:  # it is not there after the first step
                    state["late"] = state.get("late", 0) * 0.5 + weight.grad
                    weight.sub_(state["late"], alpha=group["lr"])
                weight.sub_(state["mean"].float(), alpha=group["lr"] * group["gain"] * sum(state["recent"]))


class Counting(torch.optim.SGD):
    """Keeps a count on itself, and a list of tensors for each weight."""

    def __init__(self, groups, lr):
        super().__init__(groups, lr)
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["last"] = [*state.get("last", [])[-1:], weight.grad.clone()]
                weight.sub_(sum(state["last"]), alpha=group["lr"] / self.count)


class Factored(torch.optim.SGD):
    """Keeps a mean square for each row and each column, as Adafactor does, in operations that DTensors have."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state, squares = self.state[weight], weight.grad * weight.grad
                if not state:
                    state["rows"] = torch.ones_like(squares.sum(1, keepdim=True))
                    state["columns"] = weight.new_ones(1, weight.shape[1])
                state["rows"].mul_(0.5).add_(squares.sum(1, keepdim=True))
                state["columns"].mul_(0.5).add_(squares.sum(0, keepdim=True))
                weight.sub_(weight.grad / (state["rows"] + state["columns"]).sqrt(), alpha=group["lr"])


class Local(torch.optim.SGD):
    """Keeps each rank's own shard in a plain tensor."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                grad = weight.grad.to_local() if hasattr(weight.grad, "to_local") else weight.grad
                self.state[weight]["last"] = grad.clone()


class Opaque(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["projector"] = object()


class Wrapper(torch.optim.SGD):
    def __init__(self, groups, lr):
        super().__init__(groups, lr)
        self.inner = [torch.optim.Adam(self.param_groups)]


OWN = {kind.__name__: kind for kind in (Hoarder, Counting, Factored, Local, Opaque, Wrapper)}
OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"eps": 1e-2}, "NAdam": {"eps": 1e-4}, "Adagrad": {"eps": 1e-4}}


@dataclass
class Optimizers(Plugin):
    kind: str = "SGD"
    options: str = "{}"

    def build_optimizer(self, run, weights):
        assert all(weight.ndim == 2 and weight.numel() for weight in weights.values())
        kind = OWN.get(self.kind) or getattr(torch.optim, self.kind)
        rate = run.config.optim.lr
        if self.kind == "LBFGS":
            return kind(weights.values(), rate)
        tall = [weight for weight in weights.values() if weight.shape[0] > weight.shape[1]]
        wide = [weight for weight in weights.values() if weight.shape[0] <= weight.shape[1]]
        groups = [{"params": wide}, {"params": []}, {"params": tall, "lr": 2 * rate}]
        return kind(groups, lr=rate, **OPTIONS.get(self.kind, {}) | json.loads(self.options))
