"""Every pair of choices meets in some run. Each run trains, and equals one plain process where that is promised."""

import itertools
import json
import math
import random
import re
import sys

import numpy as np
import pytest

from loratrain import InputError

import helpers
from helpers import MISHAP, ROOT, curve, result
from objectives import task_flags

CHOICES = {
    "backend": ["ddp", "fsdp", "zero1", "zero2", "zero3"],
    "ranks": [1, 2, 3],
    "task": ["sft", "pretrain", "dpo", "grpo", "ppo", "classification", "regression", "reward"],
    "quant": ["none", "nf4", "fp4", "int8"],
    "precision": ["fp32", "bf16", "fp16"],
    "family": ["llama", "qwen2", "qwen3", "mistral", "gemma3", "phi4", "gpt2", "neox"],
    "weights": ["lora", "full"],
    "dropout": [0, 0.1],
    "checkpointed": [0, "all"],
    "tile": [0, 32],
    "compile": ["off", "on"],
    "stream": [False, True],
    "resume": [False, True],
}
PROMISED = {"precision": ["fp32"], "dropout": [0], "stream": [False]}
PROMISED["task"] = [task for task in CHOICES["task"] if task not in ("grpo", "ppo")]
# Each is a row of the table in docs/limits.md.
REFUSED = [({"weights": "full", "quant": kind}, "so none can be quantised") for kind in CHOICES["quant"][1:]]
STEPS = 4


def is_allowed(case):
    return not any(pair.items() <= case.items() for pair, _ in REFUSED)


def pairs_of(case):
    return set(itertools.combinations(case.items(), 2))


def covering(choices, seed):
    """Greedily: each case starts from a pair that has not met, and is the best of a few completions."""
    chance, cases = random.Random(seed), []
    items = [(name, value) for name, values in choices.items() for value in values]
    unmet = {(a, b) for a, b in itertools.combinations(items, 2) if a[0] != b[0] and is_allowed(dict([a, b]))}
    while unmet:
        start = dict(min(unmet, key=repr))
        tries = ({name: start.get(name, chance.choice(x)) for name, x in choices.items()} for _ in range(300))
        cases.append(max(filter(is_allowed, tries), key=lambda case: len(pairs_of(case) & unmet)))
        unmet -= pairs_of(cases[-1])
    return cases


def is_promised(case):
    return all(case[name] in values for name, values in PROMISED.items())


def name_of(case):
    return "-".join(name if value is True else str(value) for name, value in case.items() if value is not False)


class Runs:
    def __init__(self, folder, models, chats):
        self.folder, self.models, self.chats, self.logs = folder, models, chats, {}
        zero3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
        (folder / "zero3.json").write_text(json.dumps(zero3))

    def flags(self, case, output):
        flags = ["--task", case["task"], "--data.path", self.chats, "--data.max-length", 100, "--batch-size", 4]
        flags = flags if case["task"] in ("sft", "pretrain") else task_flags(case["task"], self.folder)
        flags += ["--model.name", self.models(case["family"]), "--output-dir", self.folder / output]
        flags += f"--max-steps {STEPS} --optim.lr 1e-3 --optim.eps 1e-5 --micro-tokens 120".split()
        flags += ["--quant.type", case["quant"], "--precision", case["precision"], "--lora.dropout", case["dropout"]]
        flags += ["--lora.r", 4 * (case["weights"] == "lora"), "--checkpoint-layers", case["checkpointed"]]
        flags += ["--compile.mode", case["compile"], "--compile.backend", "aot_eager", f"data.stream={case['stream']}"]
        flags += ["--tile-tokens", case["tile"]]
        flags += ["--plugins", "transformers"] * (case["family"] == "neox")
        if case["backend"] == "zero3":
            return [*flags, "--backend", "deepspeed", "--deepspeed.config", self.folder / "zero3.json"]
        backend, stage = re.fullmatch(r"(\D+)(\d?)", case["backend"]).groups()
        return [*flags, "--backend", backend.replace("zero", "deepspeed"), *["--deepspeed.stage", stage] * bool(stage)]

    def train(self, cases):
        """Many in one launch. After a failure, the rest get another."""
        for ranks in CHOICES["ranks"]:
            waiting = [case for case in cases if case["ranks"] == ranks]
            while waiting:
                plan = []
                for case in waiting:
                    flags = self.flags(case, name_of(case))
                    plan += [[*flags, "--plugins", MISHAP, "--mishap.step", 3]] * case["resume"] + [flags]
                (self.folder / "plan.json").write_text(json.dumps(list(map(helpers.words, plan))))
                start = [*helpers.TORCHRUN, ranks] if ranks > 1 else [sys.executable]
                log = helpers.launch(*start, ROOT / "tests" / "many_runs.py", self.folder / "plan.json").stdout
                while waiting:
                    self.logs[name := name_of(waiting.pop(0))] = log
                    if not (self.folder / name / "result.json").exists() or result(self.folder / name)["step"] < STEPS:
                        break


CASES = list({name_of(case): case for case in covering(CHOICES, 0) + covering(CHOICES | PROMISED, 1)}.values())


@pytest.fixture(scope="module")
def runs(tmp_path_factory, models, chats):
    return Runs(tmp_path_factory.mktemp("pairwise"), models, chats)


@pytest.fixture(scope="module")
def trained(runs, request):
    runs.train([item.callspec.params["case"] for item in request.session.items if "trained" in item.fixturenames])


@pytest.mark.soak
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_it_trains(runs, trained, case):
    run, log = runs.folder / name_of(case), runs.logs[name_of(case)]
    assert (run / "result.json").exists(), log[-6000:]
    assert (result(run)["status"], len(curve(run, "loss"))) == ("finished", STEPS), log[-6000:]
    assert (f"Resuming from {run}/" in log) == case["resume"]
    assert all(math.isfinite(loss) for loss in curve(run, "loss") + curve(run, "val_loss"))
    assert all(weights.isfinite().all() for weights in helpers.adapter_weights(run).values())
    if case["precision"] != "fp16":  # whose first steps may all go to finding the loss scale
        assert None not in curve(run, "grad_norm")
        assert any(curve(run, "grad_norm"))
    if is_promised(case):
        plain = case | {"backend": "ddp", "checkpointed": 0, "tile": 0, "compile": "off"}
        alone = helpers.train_here(*runs.flags(plain, f"plain-{name_of(case)}"), "--micro-tokens", 9999)
        for name in ("loss", "grad_norm", "val_loss", "tokens"):
            np.testing.assert_allclose(curve(run, name), curve(alone, name), rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(("pair", "reason"), REFUSED)
def test_what_is_left_out_is_refused_at_the_start_and_documented(runs, pair, reason):
    case = {name: values[0] for name, values in CHOICES.items()} | pair
    with pytest.raises(InputError, match=reason):
        helpers.train_here(*runs.flags(case, "refused"))
    assert not (runs.folder / "refused").exists()
    assert reason in (ROOT / "docs" / "limits.md").read_text()
