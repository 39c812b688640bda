"""Every pair of choices meets in some run. Each run trains, and equals one plain process where that is promised."""

import json
import math
import re
import sys

import numpy as np
import pytest
from test_tools import TOOLS, as_caller

from loratrain import InputError

import gguf_models
import helpers
import pairs
from helpers import MISHAP, ROOT, curve, result
from objectives import task_flags
from pairs import CHOICES, REFUSED, TASKS

STEPS = 4
CHEAPEST = {name: values[0] for name, values in CHOICES.items()}
LAYOUT = ["ranks", "backend", "kernels", "checkpointed", "tiled", "split", "compiled", "resume"]
FLAGS = {  # for a choice that is on, or by its value
    "weights": {"dora": "--lora.dora", "plus": "--lora.plus 4", "full": "--lora.r 0"},
    "kernels": {"reference": "--speed.no-fused", "triton": "--speed.kernels triton"},
    "export": {"model": "--export.what both", "gguf": "--export.gguf f16", "gguf-adapter": "--export.gguf adapter"},
    "family": {"neox": "--plugins transformers"},
    "dropout": {True: "--lora.dropout 0.1"},
    "checkpointed": {True: "--checkpoint-layers all"},
    "tiled": {True: "--tile-tokens 32"},
    "split": {True: "--context-parallel 2"},
    "extended": {True: "--model.rope-factor 2"},
    "compiled": {True: "--compile.mode on --compile.backend aot_eager"},
    "stream": {True: "--data.stream"},
}
# In one process, noise of one ulp in Muon's input moves this run's fourth gradient norm by 1e-4 to 3e-4.
ILL_CONDITIONED = {"task": "orpo", "family": "qwen3_5_moe-square", "optimizer": "muon", "weights": "plus"}
EXPORTED = {"model": "model/config.json", "gguf": "gguf/model-f16.gguf", "gguf-adapter": "gguf/adapter.gguf"}


def name_of(case):
    chosen = {name: value for name, value in case.items() if value != CHEAPEST[name] or name in ("task", "family")}
    return "-".join(name if value is True else str(value) for name, value in chosen.items())


class Runs:
    def __init__(self, folder):
        self.folder, self.logs = folder, {}
        zero3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
        (folder / "zero3.json").write_text(json.dumps(zero3))
        (folder / "tools.py").write_text(TOOLS)

    def model(self, name):
        if not (self.folder / name).exists():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(helpers, "MODELS", gguf_models.CONFIGS)
                helpers.save_model(name, self.folder / name)
        return self.folder / name

    def model_flags(self, case):
        model = self.model(case["family"])
        if case["task"] != "tools":
            return ["--model.name", model]
        caller = model.with_name(f"{model.name}-caller")
        if not caller.exists():
            as_caller(model, caller)
        return ["--model.name", caller, "--grpo.tools", self.folder / "tools.py"]

    def data_flags(self, task, is_mixed):
        if task in ("sft", "pretrain"):
            path = helpers.write_rows(self.folder / "chats.jsonl", helpers.uneven_chats(24))
            flags = ["--task", task, "--data.path", path, "--data.max-length", 100, "--split.val", 0.2]
        else:
            flags = [*task_flags(task, self.folder), "--data.max-length", 512]  # the teacher reads fewer than some
        if not is_mixed:
            return flags
        path = flags[flags.index("--data.path") + 1]
        other = self.folder / f"other-{task}.jsonl"
        other.write_text(path.read_text().replace("cat", "big cat").replace("dog", "old dog"))
        return [*flags, "--data.path", path, other, "--data.weights", 2, 1]

    def flags(self, case, output):
        task, more = TASKS[case["task"]]
        flags = [*self.data_flags(task, case["mixed"]), *more.split()]
        flags += [*self.model_flags(case), "--output-dir", self.folder / output]
        flags += f"--max-steps {STEPS} --batch-size 4 --lora.r 4 --micro-tokens 120".split()
        flags += ["--optim.type", case["optimizer"], "--optim.lr", 1e-3, "--optim.eps", 1e-5]
        flags += ["--quant.type", case["quant"], "--precision", case["precision"]]
        for name, by_value in FLAGS.items():
            flags += by_value.get(case[name], "").split()
        if case["backend"] == "zero3":
            return [*flags, "--backend", "deepspeed", "--deepspeed.config", self.folder / "zero3.json"]
        backend, stage = re.fullmatch(r"(\D+)(\d?)", case["backend"]).groups()
        return [*flags, "--backend", backend.replace("zero", "deepspeed"), *["--deepspeed.stage", stage] * bool(stage)]

    def launch(self, ranks, script, plan):
        (self.folder / "plan.json").write_text(json.dumps(list(map(helpers.words, plan))))
        start = [*helpers.TORCHRUN, ranks] if ranks > 1 else [sys.executable]
        return helpers.launch(*start, ROOT / "tests" / script, self.folder / "plan.json").stdout

    def has_finished(self, name):
        return (self.folder / name / "result.json").exists() and result(self.folder / name)["status"] == "finished"

    def train(self, cases):
        """Many in one launch. After a failure, the rest get another."""
        for ranks in CHOICES["ranks"]:
            waiting = [case for case in cases if case["ranks"] == ranks]
            while waiting:
                plan, launched = [], waiting[:40]  # more might pass a launch's time limit
                for case in launched:
                    flags = self.flags(case, name_of(case))
                    plan += [[*flags, "--plugins", MISHAP, "--mishap.step", 3]] * case["resume"] + [flags]
                log = self.launch(ranks, "many_runs.py", plan)
                for case in launched:
                    self.logs[name_of(waiting.pop(0))] = log
                    if not self.has_finished(name_of(case)):
                        break


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("pairwise"))


@pytest.fixture(scope="module")
def trained(runs, request):
    runs.train([item.callspec.params["case"] for item in request.session.items if "trained" in item.fixturenames])


def test_every_pair_meets_or_is_refused():
    met = set().union(*map(pairs.pairs_of, pairs.cases()))
    refused = {frozenset(pair.items()) for pair, _ in REFUSED}
    sizes = list(map(len, CHOICES.values()))
    assert not met & refused
    assert len(met | refused) == (sum(sizes) ** 2 - sum(size**2 for size in sizes)) // 2


@pytest.mark.soak
@pytest.mark.parametrize("case", pairs.cases(), ids=name_of)
def test_it_trains(runs, trained, case, request):
    run, log = runs.folder / name_of(case), runs.logs[name_of(case)]
    assert runs.has_finished(name_of(case)), log[-6000:]
    assert len(curve(run, "loss")) == STEPS
    assert (f"Resuming from {run}/" in log) == case["resume"]
    assert all(math.isfinite(loss) for loss in curve(run, "loss") + curve(run, "val_loss"))
    assert all(weights.isfinite().all() for weights in helpers.adapter_weights(run).values())
    assert case["export"] == "adapter" or (run / EXPORTED[case["export"]]).exists()
    assert case["task"] != "tools" or any(curve(run, "tools/calls"))
    if case["precision"] != "fp16":  # whose first steps may all go to finding the loss scale
        assert None not in curve(run, "grad_norm")
        assert any(curve(run, "grad_norm"))
    plain = case | {name: CHEAPEST[name] for name in LAYOUT}
    if pairs.is_promised(case) and plain != case:
        flags = runs.flags(plain | {"export": "adapter"}, f"plain-{name_of(case)}")
        alone = helpers.train_here(*flags, "--micro-tokens", 9999)
        if ILL_CONDITIONED.items() <= case.items():
            request.applymarker(pytest.mark.xfail(reason="Muon magnifies rounding", raises=AssertionError))
        for name in ("tokens", "loss", "val_loss", "grad_norm"):
            np.testing.assert_allclose(curve(run, name), curve(alone, name), rtol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", CHOICES["ranks"][:2])
def test_what_is_left_out_is_refused_before_the_weights_load(runs, ranks):
    cases = [(CHEAPEST | {"ranks": 2 if "split" in pair else 1} | pair, reason) for pair, reason in REFUSED]
    cases = [(case, reason) for case, reason in cases if case["ranks"] == ranks]
    log = runs.launch(ranks, "refusals.py", [runs.flags(case, "refused") for case, _ in cases])
    said = re.findall(r"^Refused: (.*)", log, re.MULTILINE)
    assert len(said) == len(cases), log[-6000:]
    wrong = [(name_of(case), text) for (case, reason), text in zip(cases, said, strict=True) if reason not in text]
    assert not wrong
    assert not (runs.folder / "refused" / "checkpoints").exists()


@pytest.mark.parametrize("quant", CHOICES["quant"][1:])
def test_quantising_all_trained_weights_is_refused_at_the_start_and_documented(runs, quant):
    reason = "so none can be quantised"
    with pytest.raises(InputError, match=reason):
        helpers.train_here(*runs.flags(CHEAPEST | {"weights": "full", "quant": quant}, "quantised"))
    assert not (runs.folder / "quantised").exists()
    assert reason in (ROOT / "docs" / "limits.md").read_text()
