"""DoRA, LoRA+ and Muon give one curve under every backend, and each backend resumes another's checkpoint."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from loratrain.backends.deepspeed import deepspeed_settings
from loratrain.config import Deepspeed
from loratrain.launch.lighthouse import Lighthouse

from helpers import MISHAP, adapter_weights, curve, many_runs, result, saved_steps, train_here, uneven_chats, write_rows
from objectives import task_flags

ZERO = ["--backend", "deepspeed", "--deepspeed.stage"]
BACKENDS = {
    "ddp": [],
    "fsdp": ["--backend", "fsdp"],
    "zero1": [*ZERO, 1],
    "zero2": [*ZERO, 2],
    "zero3": ["--backend", "deepspeed", "--deepspeed.config", "zero3.json"],
}
RARER = {
    "hybrid": ["--backend", "fsdp", "--fsdp.strategy", "hybrid", "--fsdp.shard-size", 1],
    "fsdp offload": ["--backend", "fsdp", "--fsdp.cpu-offload"],
    "zero2 offload": ["--backend", "deepspeed", "--deepspeed.config", "zero2-offload.json"],
    "zero3 offload": ["--backend", "deepspeed", "--deepspeed.config", "zero3-offload.json"],
    "round robin": ["--backend", "deepspeed", "--deepspeed.config", "round-robin.json"],
    "split rows": ["--context-parallel", 2],
}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ZERO_FILES = {
    "zero3": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "zero2-offload": {"stage": 2, **OFFLOAD},
    "zero3-offload": {"stage": 3, "stage3_param_persistence_threshold": 0, "sub_group_size": 500, **OFFLOAD},
    "round-robin": {"stage": 2, "round_robin_gradients": True},  # which must be set aside
}
# The rank is odd, so that no backend can share a matrix out evenly.
CASES = {
    "adapter": ("llama-biased", "--lora.r 3 --lora.dora --lora.plus 4 --optim.type muon --quant.type nf4"),
    "adamw": ("gemma4-e2b", "--lora.r 3 --lora.dora --lora.plus 4 --lora.targets q_proj per_layer_model_projection"),
    "experts": ("mixtral-sliding", "--lora.r 3 --lora.plus 4 --optim.type muon --lora.full-modules lm_head"),
    "all weights": ("mixtral-sliding", "--lora.r 0 --optim.type muon --export.dtype fp32"),
}


def train_in_relay(folder, models, relays, ranks, steps):
    """Each case once alone, and once on ranks, where it is stopped and handed to the next backend every few steps."""
    rows = write_rows(folder / "rows.jsonl", uneven_chats(20))
    for name, settings in ZERO_FILES.items():
        (folder / f"{name}.json").write_text(json.dumps({"zero_optimization": settings}))
    common = ["--data.path", rows, "--data.max-length", 40, "--micro-tokens", 45, "--batch-size", 4, "--split.val", 0.1]
    common += ["--max-steps", steps, "--optim.lr", 2e-3, "--optim.weight-decay", 0.1, "--precision", "fp32"]
    common += ["--plugins", MISHAP, "--without", "report", "memory"]
    plan = []
    for case, backends in relays.items():
        flags = [*common, "--model.name", models(CASES[case][0]), *CASES[case][1].split()]
        train_here(*flags, "--output-dir", folder / f"{case} alone")
        for leg, backend in enumerate(backends, start=1):
            stop = ["--mishap.step", leg * steps // len(backends) + 1] if leg < len(backends) else []
            plan.append([*flags, *(BACKENDS | RARER)[backend], *stop, "--output-dir", folder / case])
    many_runs(ranks, folder, plan)

    for case, backends in relays.items():
        run, alone = folder / case, folder / f"{case} alone"
        assert len(saved_steps(run)) == len(backends), "each backend must have made some steps"
        for name in ("loss", "grad_norm", "lr"):
            assert curve(run, name) == pytest.approx(curve(alone, name), rel=1e-4), (case, name)
        assert curve(run, "val_loss")[-1] == pytest.approx(curve(alone, "val_loss")[-1], rel=1e-4), case
        torch.testing.assert_close(adapter_weights(run), adapter_weights(alone), atol=2e-4, rtol=0)


def test_round_robin_gradients_are_set_aside_with_a_notice(tmp_path):
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": ZERO_FILES["round-robin"]}))
    settings, (notice,) = deepspeed_settings(Deepspeed(config="zero.json"), clip=1.0)
    assert "round_robin_gradients" not in settings["zero_optimization"]
    assert "round_robin_gradients has no effect" in notice


@pytest.mark.slow
def test_two_ranks(tmp_path, models):
    relays = {
        "adapter": ["zero3", "fsdp", "zero1", "ddp", "zero2"],
        "adamw": ["fsdp", "zero3"],
        "experts": ["zero2", "fsdp", "zero3"],
    }
    train_in_relay(tmp_path, models, relays, ranks=2, steps=10)


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [2, 3])
def test_twenty_steps_of_every_case_under_every_backend(tmp_path, models, ranks):
    backends = list(BACKENDS)
    relays = {case: backends[-number:] + backends[:-number] for number, case in enumerate(CASES, start=1)}
    relays["adamw"] = ["zero3", "zero1", "fsdp", "ddp"]
    train_in_relay(tmp_path, models, relays, ranks, steps=20)


@pytest.mark.soak
def test_the_rarer_layouts(tmp_path, models):
    train_in_relay(tmp_path, models, {"adapter": list(RARER)}, ranks=2, steps=18)


@pytest.mark.soak
def test_diloco_replicas_start_alike_and_end_alike(tmp_path, llama, chats):
    flags = ["--model.name", llama, "--data.path", chats, *CASES["adapter"][1].split(), "--data.max-length", 40]
    flags += ["--batch-size", 2, "--max-steps", 8, "--optim.lr", 2e-3, "--plugins", "diloco", "--diloco.every", 4]
    folders = [tmp_path / "0", tmp_path / "1"]
    with Lighthouse("127.0.0.1:0").serving() as address, ThreadPoolExecutor() as pool:
        launches = []
        for number, folder in enumerate(folders):
            folder.mkdir()
            place = ["--output-dir", "run", "--diloco.replica", number, "--diloco.lighthouse", address]
            launches.append(pool.submit(many_runs, 1, folder, [[*flags, *place, *BACKENDS[["ddp", "fsdp"][number]]]]))
        for launch in launches:
            launch.result()
    first, second = (folder / "run" for folder in folders)
    torch.testing.assert_close(adapter_weights(first), adapter_weights(second), atol=0, rtol=0)
    assert curve(first, "val_loss")[-1] < curve(first, "val_loss")[0]
    assert result(second)["diloco"]["heals"] == 0


@pytest.mark.soak
def test_doras_kept_norms_follow_the_swap_with_the_reference(tmp_path, talker):
    """With no plugin of the tests', since then a step's passes share the norms too."""
    (tmp_path / "zero3.json").write_text(json.dumps({"zero_optimization": ZERO_FILES["zero3"]}))
    common = ["--model.name", talker, "--lora.dora", "--max-steps", 4, "--micro-tokens", 40, "--without", "report"]
    tasks = {"dpo": task_flags("dpo", tmp_path), "grpo": [*task_flags("grpo", tmp_path), "--grpo.kl", 1]}
    backends = ["ddp", "fsdp", "zero2", "zero3"]
    plan = [
        [*flags, *common, *BACKENDS[backend], "--output-dir", f"{task}-{backend}"]
        for task, flags in tasks.items()
        for backend in backends
    ]
    many_runs(2, tmp_path, plan)
    for task, backend in itertools.product(tasks, backends[1:]):
        expected = curve(tmp_path / f"{task}-ddp", "grad_norm")
        assert curve(tmp_path / f"{task}-{backend}", "grad_norm") == pytest.approx(expected, rel=1e-4), (task, backend)
