"""The memory plan, and the other plugins for speed."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from stored_formats import variant, weights_of

from loratrain import InputError, pretrained
from loratrain.arguments import parse
from loratrain.launch.bench import trace
from loratrain.plugins import compile, memory
from loratrain.plugins.memory import _choosing, _footprint
from loratrain.plugins.memory._weights import Weights

from helpers import chat, curve, result, shape_file, their_model, train_here, write_rows


@pytest.fixture
def plan(llama, monkeypatch):
    monkeypatch.setattr(memory, "resident_bytes", lambda: 0)
    rows = write_rows("long.jsonl", [chat("a", " cat" * 200)] * 16)

    def plan(*flags):
        run = train_here(
            "--model.name", llama, "--data.path", rows, "--split.val", 0, "--max-steps", 1, "--fresh", *flags
        )
        return result(run)["chosen"] | {"loss": curve(run, "loss")[0]}

    return plan


def test_less_memory_first_shortens_passes_then_checkpoints_then_refuses_before_loading(plan, monkeypatch):
    plans = [plan()]
    while len(plans) < 4:
        plans.append(plan("--memory.limit-gb", (plans[-1]["estimated_peak_bytes"] - 1) / 1e9))
    assert [(one["micro_tokens"], one["checkpoint_layers"]) for one in plans] == [
        (1024, 0),
        (512, 0),
        (256, 0),
        (256, 1),
    ]
    assert [one["loss"] for one in plans] == pytest.approx([plans[0]["loss"]] * 4, rel=1e-5)
    monkeypatch.delattr(pretrained, "materialise")
    with pytest.raises(InputError, match=r"needs about .* --quant\.type nf4.*--backend fsdp") as refusal:
        plan("--memory.limit-gb", 0.1)
    assert "--data.max-length" not in str(refusal.value)  # no length would do


@pytest.mark.parametrize(
    ("shape", "quant", "tokens"),
    [("llama-3.1-8b", "none", 512), ("qwen3-30b-a3b", "none", 2048), ("qwen3-30b-a3b", "nf4", 1024)],
)
def test_a_cpu_takes_longer_passes_through_experts(shape, quant, tokens):
    run = SimpleNamespace(
        config=parse(["--quant.type", quant]),
        architecture=trace.architecture(shape_file(shape)),
        device=torch.device("cpu"),
        dtype=torch.float32,
        base_shards=1,
    )
    assert memory.full_speed_tokens(run) == tokens


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("--task sft", 512),
        ("--task dpo", 1024),
        ("--task reward", 1024),
        ("--task grpo --grpo.reward exact --grpo.samples 8 --grpo.max-tokens 63", 512),
        ("--task grpo --grpo.reward exact --grpo.samples 8 --grpo.max-tokens 64", 1024),
    ],
)
def test_a_cpu_takes_longer_passes_for_pairs_and_large_groups(flags, tokens):
    config = parse(flags.split())
    run = SimpleNamespace(
        config=config,
        task=config.objective,
        architecture=trace.architecture(shape_file("llama-3.1-8b")),
        device=torch.device("cpu"),
        dtype=torch.float32,
        base_shards=1,
    )
    assert _choosing.auto_pass_sizes(run, prefix=0)[0] == tokens


def test_the_plan_counts_a_head_that_the_config_calls_tied(plan, llama):
    """As Mistral Small 3.1 is released."""
    head = weights_of(llama)["model.embed_tokens.weight"] * 0.5
    variant(llama, "own-head", lambda weights: weights | {"lm_head.weight": head})
    more = plan("--model.name", "own-head")["estimated_peak_bytes"] - plan()["estimated_peak_bytes"]
    assert more == head.nbytes


@pytest.mark.parametrize("plugins", [(), ("--plugins", "transformers")])
def test_the_plan_counts_all_of_the_text_model_outside_its_blocks(plan, models, monkeypatch, plugins):
    """Half of a small Gemma 4 is a second table. Its towers are not loaded."""
    counted = []
    monkeypatch.setattr(_footprint, "weight_bytes", lambda run, *_: counted.append(run.table_weights) or Weights(0, 0))
    plan("--model.name", models("gemma4-e2b"), *plugins)
    text_model = their_model(models("gemma4-e2b")).model.language_model
    assert counted == [text_model.num_parameters() - sum(weight.numel() for weight in text_model.layers.parameters())]


def test_the_tables_of_a_network_that_lists_no_blocks_are_not_counted():
    assert pretrained.Network(torch.nn.Linear(2, 2), None, None, from_files=False).table_weights() is None


def test_the_plan_keeps_what_the_user_set(plan):
    chosen = plan("--micro-tokens", 3000, "--checkpoint-layers", 1)
    assert (chosen["micro_tokens"], chosen["checkpoint_layers"]) == (3000, 1)


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("0::/job/step", {"job/step/memory.max": "max"}, 8 * 1024),
        ("0::/job/step", {"job/memory.max": "5000", "job/memory.stat": "anon 1000\nfile 3000"}, 4000),
        ("3:cpu:/\n4:memory:/", {"memory/memory.limit_in_bytes": "3000", "memory/memory.stat": "total_rss 500"}, 2500),
    ],
)
def test_free_memory_honours_control_groups(tmp_path, groups, files, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/meminfo": "MemAvailable: 8 kB", "proc/self/cgroup": groups}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert memory.free_host_bytes(tmp_path) == free


def test_compiling_is_chosen_for_long_runs_with_a_compiler(tiny, monkeypatch):
    compiled, tiny = [], [*tiny, "--fresh"]
    monkeypatch.setattr(compile, "compile_blocks", lambda *arguments: compiled.append(True))
    monkeypatch.setattr("torch._dynamo.config.suppress_errors", False)
    monkeypatch.setenv("CXX", "sh")
    assert not result(train_here(*tiny))["chosen"]["compile"]
    monkeypatch.setitem(compile.WORTHWHILE_FLOPS, "cpu", 1e6)
    assert result(train_here(*tiny))["chosen"]["compile"]
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not result(train_here(*tiny))["chosen"]["compile"]
    assert compiled == [True]
    with pytest.raises(InputError, match=re.escape("needs a C++ compiler")):
        train_here(*tiny, "--compile.mode", "on")


def test_the_profile_plugin_traces_the_chosen_steps(tiny):
    run = train_here(*tiny, "--plugins", "profile", "--profile.steps", 1, 3)
    traces = sorted((run / "profile").glob("*.json"))
    assert [trace.name for trace in traces] == ["step-000001-rank-0.json", "step-000003-rank-0.json"]
    names = [event.get("name", "") for event in json.loads(traces[1].read_text())["traceEvents"]]
    assert "_ProjectBackward" in names
    assert sum(name.startswith("Optimizer.step") for name in names) == 1
    assert "aten::mm" in traces[1].with_suffix(".txt").read_text()
    with pytest.raises(InputError, match="from 1 to 3"):
        train_here(*tiny, "--plugins", "profile", "--profile.steps", 9, "--fresh")
