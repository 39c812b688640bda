"""Real ranks under each backend, against one plain process."""

import json
import math

import numpy as np
import pytest
import torch

from helpers import ROOT, adapter_weights, curve, many_runs, result, train_here, two_nodes, uneven_chats, write_rows

FSDP, ZERO = "--backend fsdp", "--backend deepspeed --deepspeed.stage"
BACKENDS = {
    "ddp": "--backend ddp",
    "fsdp-full": FSDP,
    "fsdp-grad_op": f"{FSDP} --fsdp.strategy grad_op",
    "fsdp-hybrid": f"{FSDP} --fsdp.strategy hybrid",
    "fsdp-replicated": f"{FSDP} --fsdp.strategy hybrid --fsdp.shard-size 1",
    "fsdp-offload": f"{FSDP} --fsdp.cpu-offload",
    "zero1": f"{ZERO} 1",
    "zero2": f"{ZERO} 2",
    "zero3": f"{ZERO} 3",
    # With no weight small enough to stay gathered, which would hide a fault.
    "zero3-json": "--backend deepspeed --deepspeed.config {folder}/zero3.json",
    "zero2-offload": "--backend deepspeed --deepspeed.config {folder}/offload.json",
    "zero3-example": f"--backend deepspeed --deepspeed.config {ROOT}/examples/deepspeed_zero3.json",
}
MAIN = ["ddp", "fsdp-full", "zero2", "zero3-json"]
VARIANTS = {  # name: (flags, backends)
    "plain": ("", BACKENDS),
    "nf4": ("--quant.type nf4", [*MAIN, "fsdp-grad_op", "fsdp-hybrid", "fsdp-offload", "zero1"]),
    "one-pass": ("--micro-tokens 4096", MAIN),
    "row-by-row": ("--micro-tokens 1 --batch-size 3 --checkpoint-layers all", MAIN),
    "idle-rank": ("--batch-size 1", MAIN),
    "gpt2": ("--model.name {gpt2} --lora.targets c_fc --speed.no-fused", MAIN),
    "spoilt": ("--probe.spoil-step 2", [*MAIN, "zero1"]),
    "stopped": ("--probe.stop-in-step 3 --micro-tokens 1", MAIN),
    "samples": ("--plugins samples --samples.prompts cat --samples.max-tokens 4", [*MAIN, "fsdp-grad_op"]),
    "compiled": (
        "--compile.mode on --compile.backend aot_eager --quant.type nf4 --checkpoint-layers 1",
        ["fsdp-full", "zero3-json"],
    ),
    # Among so many weights, some gradient is as small as its rounding, which the default eps would make a whole step.
    "full": ("--lora.r 0 --optim.weight-decay 0.1 --optim.eps 1e-5 --model.name {gemma3}", MAIN),
    "scratch": ("--model.name None --scratch.width 32 --scratch.layers 2 --scratch.length 600 --optim.eps 1e-5", MAIN),
    "thawed": (
        "--model.name {llama-bf16} --quant.type int8 --lora.full-modules norm 0.mlp.up_proj "
        "--lora.tokens <new> <|im_end|>",
        MAIN,
    ),
    "foreign": ("--model.name {neox} --plugins transformers --quant.type fp4 --checkpoint-layers 1", MAIN),
    # The interpreter is slow, so this has a launch of its own among the slow tests.
    "triton": ("--speed.kernels triton --quant.type nf4 --checkpoint-layers 1 --max-steps 2 --batch-size 4", []),
    "bf16": ("--precision bf16", MAIN),
    "fp16": ("--precision fp16 --quant.type nf4", MAIN),
}
# Half precision rounds each pass's gradient, so there the split into passes shows.
TOLERANCES = {"bf16": 5e-2, "fp16": 1e-2}
CASES = [(variant, backend) for variant, (_, backends) in VARIANTS.items() for backend in backends]
QUICK_VARIANTS = ("plain", "nf4", "row-by-row", "idle-rank", "spoilt", "stopped")
QUICK_CASES = [case for case in CASES if case[0] in QUICK_VARIANTS]
SLOW_CASES = [case for case in CASES if case[0] not in QUICK_VARIANTS]


class Runs:
    def __init__(self, folder, models):
        self.folder, self.models = folder, models
        write_rows(folder / "train.jsonl", uneven_chats(13))  # the last step of an epoch has one row
        write_rows(folder / "val.jsonl", uneven_chats(18)[13:])
        zero3 = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"}
        (folder / "zero3.json").write_text(json.dumps({"zero_optimization": zero3, "bf16": {"enabled": True}}))
        offload = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
        (folder / "offload.json").write_text(json.dumps({"zero_optimization": offload, "train_batch_size": 7}))

    def flags(self, variant, backend, output):
        text = "--model.name {llama} --data.path {folder}/train.jsonl --data.val-path {folder}/val.jsonl --lora.r 4"
        text += " --batch-size 6 --max-steps 5 --eval-every 2 --save-every 2 --optim.lr 3e-3 --optim.clip 0.7"
        text += f" --micro-tokens 130 --plugins {{probe}} {VARIANTS[variant][0]} {BACKENDS[backend]}"
        names = {"folder": self.folder, "probe": ROOT / "tests" / "probe.py"}
        names |= {name: self.models(name) for name in ("llama", "gpt2", "gemma3", "neox", "llama-bf16")}
        return [*(word.format(**names) for word in text.split()), "--output-dir", str(self.folder / output)]

    def on_ranks(self, ranks, cases, others=()):
        plan = [self.flags(*case, f"{ranks}-{'-'.join(case)}") for case in cases]
        return many_runs(ranks, self.folder, [*plan, *others])

    def alone(self, variant):
        if not (self.folder / variant).exists():
            whole_steps = (
                []
                if variant == "stopped"
                else ["--micro-tokens", 9999, "--checkpoint-layers", 0, "--compile.mode", "off"]
            )
            train_here(*self.flags(variant, "ddp", variant), *whole_steps, "--speed.kernels", "torch")
        return self.folder / variant

    def assert_same(self, run, variant):
        alone, tolerance = self.alone(variant), TOLERANCES.get(variant, 1e-4)
        for name in ("loss", "grad_norm", "val_loss", "tokens", "lr"):
            expected = [math.nan if value is None else value for value in curve(alone, name)]
            np.testing.assert_allclose(np.array(curve(run, name), float), expected, rtol=tolerance, err_msg=name)
        assert result(run)["status"] == result(alone)["status"]
        assert result(run).get("samples") == result(alone).get("samples")
        if variant not in TOLERANCES:
            torch.testing.assert_close(adapter_weights(run), adapter_weights(alone), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, models):
    return Runs(tmp_path_factory.mktemp("backends"), models)


@pytest.fixture(scope="module")
def two_ranks(runs):
    return runs.on_ranks(2, QUICK_CASES)


@pytest.fixture(scope="module")
def two_ranks_slow(runs):
    return runs.on_ranks(2, SLOW_CASES)


def probes(runs, variant, backend):
    return [json.loads((runs.folder / f"2-{variant}-{backend}" / f"probe-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(("variant", "backend"), QUICK_CASES)
def test_two_ranks_equal_one_process(runs, two_ranks, variant, backend):
    runs.assert_same(runs.folder / f"2-{variant}-{backend}", variant)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "backend"), SLOW_CASES)
def test_two_ranks_equal_one_process_with_other_models_and_settings(runs, two_ranks_slow, variant, backend):
    runs.assert_same(runs.folder / f"2-{variant}-{backend}", variant)


@pytest.mark.slow
def test_the_kernels_under_each_backend_with_and_without_dropout(runs):
    def with_dropout(kernels, backend):
        flags = runs.flags("triton", backend, f"dropout-{kernels}-{backend}")
        return [*flags, "--lora.dropout", 0.2, "--speed.kernels", kernels, "--max-steps", 1]

    backends = ["ddp", "fsdp-full", "zero3-json"]
    dropout = [with_dropout("torch", "ddp"), *(with_dropout("triton", backend) for backend in backends)]
    runs.on_ranks(2, [("triton", backend) for backend in backends], dropout)

    # Each rank and pass has masks of its own, so dropout can be compared only with a run on as many ranks.
    expected = curve(runs.folder / "dropout-torch-ddp", "grad_norm")
    assert expected != pytest.approx(curve(runs.alone("triton"), "grad_norm")[:1], rel=1e-3)
    for backend in backends:
        plain, dropped = runs.folder / f"2-triton-{backend}", runs.folder / f"dropout-triton-{backend}"
        assert result(plain)["chosen"]["kernels"] == result(dropped)["chosen"]["kernels"] == "triton"
        runs.assert_same(plain, "triton")
        assert curve(dropped, "grad_norm") == pytest.approx(expected, rel=1e-4)


def test_the_variants_do_what_they_are_there_for(runs, two_ranks):
    norms = curve(runs.alone("plain"), "grad_norm")
    assert len(norms) == 5
    assert max(norms) > 0.7, "clipping must be at work"
    assert curve(runs.alone("nf4"), "loss") != pytest.approx(curve(runs.alone("plain"), "loss"), rel=1e-4)
    assert [norm is None for norm in curve(runs.alone("spoilt"), "grad_norm")] == [False, True, False, False, False]
    assert (result(runs.alone("stopped"))["status"], result(runs.alone("stopped"))["step"]) == ("early_stopped", 3)
    assert {weight for _, weight in probes(runs, "idle-rank", "fsdp-full")[1]["passes"]} == {0.0}
    first_steps = [
        [weight for step, weight in rank["passes"] if step == 0] for rank in probes(runs, "row-by-row", "zero3-json")
    ]
    assert sorted(map(sorted, first_steps)) == [[0.0, 1.0], [1.0, 1.0]]
    assert "bf16 have no effect" in two_ranks


@pytest.mark.parametrize("variant", ["plain", "nf4"])
@pytest.mark.parametrize(
    ("backend", "share"), [("fsdp-full", 0.5), ("fsdp-grad_op", 0.5), ("zero3-json", 0.5), ("ddp", 1)]
)
def test_the_share_of_the_base_that_a_rank_holds(runs, two_ranks, variant, backend, share):
    for rank in probes(runs, variant, backend):
        assert rank["held"] == pytest.approx([share] * 5, abs=0.03)


def test_each_backend_runs_as_plain_python(runs):
    cases = [("nf4", backend) for backend in ("fsdp-full", "zero2", "zero3-json")]
    runs.on_ranks(1, cases)
    for variant, backend in cases:
        runs.assert_same(runs.folder / f"1-{variant}-{backend}", variant)


@pytest.mark.slow
def test_two_nodes_of_two_ranks_with_disks_of_their_own(runs, tmp_path):
    flags = [[*runs.flags("nf4", "fsdp-hybrid", f"node-{n}"), "--data.cache-dir", tmp_path / f"{n}"] for n in (0, 1)]
    assert two_nodes(2, *flags) == [0, 0]
    runs.assert_same(runs.folder / "node-0", "nf4")
