"""What can be known of the CUDA path with no card: its trace, that its kernels compile, and where a step waits."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from loratrain import InputError
from loratrain.fused.quantised import dequantise, quantise
from loratrain.launch.bench import trace
from loratrain.launch.bench.tracer import Tracer

from helpers import ROOT, launch, shape_file, words
from objectives import task_flags
from tiny_models import FIRST_OF_EACH

DECODED = ["qlora", "dora and muon", "torch on a T4", "gpt_oss", "gemma4-everything"]
KERNELS = {"_rms_norm_forward", "_rms_norm_backward", "_rotate", "_glu", "_loss", "_dequantise"}
OF_EXPERTS = {"_grouped_product", "_grouped_gradient", "_combine"}
OF_HYBRIDS = {"_convolve", "_scan", "_delta_terms_forward", "_delta_terms_backward", "_delta_lengths_backward"}
OF_HYBRIDS |= {"_delta_output_forward", "_delta_output_backward"}


def test_the_tracer_on_work_that_can_be_counted_by_hand():
    x, weight = torch.empty(1000, 100, device="meta"), torch.empty(100, 500, device="meta")
    tracer = Tracer(bytes_per_s=1e9, flops_per_s=1e10)
    tracer.hold([weight], base=True)
    with tracer.recording() as costs:
        y = (x + x[0]) @ weight
        y.view(-1).mul_(2)
    assert vars(costs["base products"]) == {"launches": 1, "bytes": 2_600_000, "ms": pytest.approx(10)}
    assert vars(costs["other"]) == {"launches": 2, "bytes": 4_800_400, "ms": pytest.approx(4.8004)}
    assert (tracer.held, tracer.peak) == (2_600_000, 3_000_000)  # x, the weight and y; at the peak, the sum too


def test_a_pass_at_8b_keeps_to_its_budget():
    figures = trace.trace(trace.Trace())
    for one_pass in (figures, figures["first_pass"]):
        assert one_pass["launches"] <= 2400
        assert one_pass["outside_ms"] <= 45
    shape = trace.architecture(None)
    flops = 4 * 4096 * (shape.layers * shape.largest_block_weights() + shape.vocabulary * shape.width)
    assert figures["work"]["base products"]["ms"] == pytest.approx(flops / 700e9, rel=0.01)
    assert figures["planned_bytes"] == pytest.approx(figures["peak_bytes"], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {"quant": "nf4"}),
        ({}, {"quant": "nf4", "kernels": "torch", "checkpoint_layers": "all"}),
        ({}, {"quant": "nf4", "prefix": 1000, "rows": 64, "tokens": 20}),
        ({"num_hidden_layers": 8}, {"quant": "nf4", "dora": True}),
        ({"num_hidden_layers": 8}, {"dora": True, "dropout": 0.1}),
        ({}, {"quant": "int8", "dropout": 0.1, "checkpoint_layers": 16}),
        ({"model_type": "gemma3_text", "sliding_window": 512}, {"prefix": 1000, "rows": 64, "tokens": 20}),
    ],
)
def test_the_plan_is_near_the_traced_peak(changes, options):
    settings = json.loads((ROOT / "examples/llama-3.1-8b-shape.json").read_text())
    Path("config.json").write_text(json.dumps(settings | changes))
    figures = trace.trace(trace.Trace("config.json", **options))
    assert figures["planned_bytes"] == pytest.approx(figures["peak_bytes"], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "card_gb"), [("qwen3-30b-a3b", 24), ("gpt-oss-20b", 16)])
def test_qlora_of_a_mixture_of_experts_fits_its_card(name, card_gb):
    figures = trace.trace(trace.Trace(shape_file(name), rows=1, tokens=2048, quant="nf4", checkpoint_layers="all"))
    assert figures["peak_bytes"] < card_gb * 1e9
    assert figures["planned_bytes"] == pytest.approx(figures["peak_bytes"], rel=0.05)


WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 32000, "moe_intermediate_size": 512}
WIDE |= {"num_attention_heads": 8, "head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
WIDE["vocab_size_per_layer_input"] = WIDE["vocab_size"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_OF_EACH)
def test_the_plan_is_near_the_traced_peak_in_every_family(models, name):
    settings = json.loads((models(name) / "config.json").read_text())
    settings.get("text_config", settings).update(WIDE)
    Path("config.json").write_text(json.dumps(settings))
    figures = trace.trace(trace.Trace("config.json", rows=8, tokens=2048, quant="nf4"))
    assert figures["planned_bytes"] == pytest.approx(figures["peak_bytes"], rel=0.15)


def test_a_shared_prefix_takes_the_memory_of_its_own_tokens(llama):
    shared = trace.trace(trace.Trace(str(llama), rows=64, tokens=20, prefix=1000))
    plain = trace.trace(trace.Trace(str(llama), rows=1, tokens=1000 + 64 * 20))
    assert shared["tokens"] == plain["tokens"]
    assert shared["peak_bytes"] <= plain["peak_bytes"]


def test_a_trace_leaves_real_weights_quantisable(llama, monkeypatch):
    monkeypatch.setattr("bitsandbytes.functional.name2qmap", {})  # as in a new process
    trace.trace(trace.Trace(str(llama), tokens=8, quant="nf4"))
    weight = torch.randn(16, 64)
    restored = dequantise(*quantise(weight, "nf4", True, weight.device), "nf4", (16, 64), weight.dtype)
    assert (restored - weight).norm() < 0.15 * weight.norm()


def test_the_trace_command(models, capsys):
    trace.main(["--model", str(models("gpt2") / "config.json"), "--tokens", "50", "--quant", "nf4"], "trace")
    assert "Traced, not measured: a pass of 200 tokens" in capsys.readouterr().out
    for flags, message in [
        (["--model", models("neox")], "of no family that can be traced"),
        (["--model", "./nothing.json"], "no such folder"),
        (["--rows", 0], "at least 1"),
        (["--rows", 10**9], "at most 16,777,216 tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            trace.main(words(flags), "trace")


@pytest.mark.slow
def test_every_kernel_compiles_for_each_card_with_no_spills(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path / "cache")
    done = launch(sys.executable, ROOT / "tests/compile_kernels.py", "results.json", env=environment)
    assert done.returncode == 0, done.stdout[-4000:]
    results = json.loads(Path("results.json").read_text())
    assert list(results) == ["75", "80", "89", "90"]
    for card, kernels in results.items():
        expected = KERNELS | OF_HYBRIDS | {"_dequantise_mxfp4"} | (set() if card == "75" else OF_EXPERTS)
        assert {kernel["name"] for kernel in kernels} == expected
        for kernel in kernels:
            assert kernel["spilled"] == 0, kernel
            # What every card gives a program unasked; and every card from Ampere on, when Triton asks.
            assert kernel["shared"] <= (99 if kernel["name"] in OF_EXPERTS else 48) * 1024, kernel
            assert kernel["registers"] * kernel["threads"] <= 65536, kernel
        # Or they could not reach the bandwidth that the trace assumes. The product with a bias has only one column.
        narrow = [kernel["name"] for kernel in kernels if not kernel["wide_stores"]]
        assert narrow == ([] if card == "75" else ["_grouped_product"])


@pytest.fixture(scope="module")
def fake_steps(tmp_path_factory, models, talker, chats):
    folder, torch_folder = tmp_path_factory.mktemp("fake-cuda"), Path(torch.__file__).parent
    library = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
    source = [f"-I{torch_folder}/include", ROOT / "tests/fake_cuda.cpp", "-o", folder / "fake_cuda.so"]
    built = launch("g++", "-std=c++20", "-shared", "-fPIC", *source, *library)
    assert built.returncode == 0, built.stdout

    sft = ["--data.path", chats, "--model.name", models("llama")]
    offloaded = "--batch-size 2 --tile-tokens 32 --checkpoint-layers all --offload-activations"
    cases = {
        "qlora": {"flags": [*sft, "--quant.type", "nf4", "--checkpoint-layers", 1]},
        "windows and dropout": {"flags": [*sft, "--model.name", models("gemma3"), "--lora.dropout", 0.1]},
        "long prefix": {"flags": [*sft, "--data.system", " cat" * 300, "--micro-tokens", 600]},
        "torch on a T4": {"flags": [*sft, "--precision", "fp16"], "attention": "sdpa", "kernels": False},
        "offloaded tiles": {"flags": [*sft, *offloaded.split()]},
        "split rows": {"flags": [*sft, "--batch-size", 2, "--checkpoint-layers", 1], "split": True},
        "dora and muon": {"flags": [*sft, "--batch-size", 2, "--lora.dora", "--optim.type", "muon"]},
        "stray": {"flags": sft, "plant": "planted_buffer"},
        "wait": {"flags": sft, "plant": "planted_item"},
    }
    for name in ("qwen3_5_moe", "gpt_oss", "gemma4-everything", "lfm2"):
        cases[name] = {"flags": [*sft, "--model.name", models(name), "--quant.type", "nf4", "--batch-size", 2]}
    cases["experts and linear attention in torch"] = cases["qwen3_5_moe"] | {"attention": "sdpa", "kernels": False}
    for task in ("dpo", "grpo", "ppo", "distill", "classification", "kto", "regression"):
        cases[task] = {"flags": [*task_flags(task, folder), "--model.name", talker]}
    cases["orpo"] = {"flags": [*cases["dpo"]["flags"], "--dpo.loss", "orpo"]}
    for name in DECODED:
        cases[name]["decodes"] = True
    for name, case in cases.items():
        case["flags"] = words(["--precision", "bf16", "--micro-tokens", 200, *case["flags"], "--output-dir", name])
    (folder / "cases.json").write_text(json.dumps(cases))
    script = [ROOT / "tests/fake_cuda.py", folder / "fake_cuda.so", "cases.json", "results.json"]
    done = launch(sys.executable, *script, cwd=folder)
    assert done.returncode == 0, done.stdout[-6000:]
    return json.loads((folder / "results.json").read_text())


MEANT_WAITS = ["step", "mean_over_ranks"]  # for the gradient's norm, and for the metrics


@pytest.mark.slow
def test_a_step_on_fake_cuda_tensors_stays_on_the_card_and_waits_twice(fake_steps):
    for name in fake_steps.keys() - {"stray", "wait"}:
        assert (fake_steps[name]["waits"], fake_steps[name]["strays"]) == (MEANT_WAITS, []), name
    assert fake_steps["qlora"]["passes"] > 1
    assert fake_steps["offloaded tiles"]["pinned"] > 0
    assert set(fake_steps["qlora"]["kernels"]) == KERNELS
    assert set(fake_steps["qwen3_5_moe"]["kernels"]) == KERNELS | OF_EXPERTS | OF_HYBRIDS


@pytest.mark.slow
def test_a_decoding_pass_on_fake_cuda_tensors_never_waits(fake_steps):
    for name in DECODED:
        assert fake_steps[name]["decoding"] == [[], []], name


@pytest.mark.slow
def test_a_planted_host_tensor_and_a_planted_wait_are_found(fake_steps):
    assert set(fake_steps["stray"]["strays"]) == {"angles: mul"}
    assert fake_steps["wait"]["waits"] == ["planted_hook"] * fake_steps["wait"]["passes"] + MEANT_WAITS
