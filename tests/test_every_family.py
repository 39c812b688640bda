"""What every family must do, on the shapes in tiny_models/. The reference is transformers + PEFT on each row alone."""

import functools
import json
import shutil
import warnings

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from loratrain import data, sampling, tuning

from helpers import (
    CPU,
    assert_close,
    assert_same_run,
    curve,
    example,
    gradients,
    many_runs,
    our_logits,
    our_model,
    prepared,
    their_loss,
    their_model,
    train_here,
    uneven_chats,
    write_rows,
)
from tiny_models import FIRST_OF_EACH, MODELS

# One shape of each family is quick, and the others are slow.
every_shape = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in FIRST_OF_EACH else [pytest.mark.slow]) for name in MODELS]
)


def tokens(count, seed):
    """Below 380, so that a config can put its image tokens above."""
    return np.random.default_rng(seed).integers(380, size=count).tolist()


def rows(*lengths, prefix=0):
    """Trained from the second token after the prefix, where a state that crossed the boundary would show most."""
    return [example(tokens(prefix, 99) + tokens(length, seed), prefix + 1) for seed, length in enumerate(lengths)]


class Runs:
    def __init__(self, folder, models):
        self.folder, self.models = folder, models
        self.chats = write_rows(folder / "chats.jsonl", uneven_chats(9)[3:])
        self.trained = functools.cache(self.train)

    def source(self, name):
        return ["--model.name", self.models(name), "--data.path", self.chats]

    def flags(self, name, output, *more):
        text = "--split.val 0 --lora.r 4 --lora.alpha 6 --batch-size 3 --max-steps 2 --optim.lr 3e-3 --optim.eps 1e-5"
        text += " --optim.schedule constant --optim.warmup 0"
        return [*self.source(name), *text.split(), "--output-dir", self.folder / f"{name}-{output}", *more]

    def train(self, name, *more):
        return train_here(*self.flags(name, "-".join(more), "--export.what", "both", *more))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, models):
    return Runs(tmp_path_factory.mktemp("families"), models)


def in_peft(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected|did not match|no parameter was matched)")
        return peft.PeftModel.from_pretrained(their_model(base), adapter, is_trainable=True).eval()


def log_probs_alone(model, row):
    ids = torch.tensor(row.tokens).long()
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[row.trained[1:], 0]


@every_shape
def test_packed_rows_have_the_loss_and_gradients_of_each_row_alone_in_peft(runs, name, tmp_path):
    base, adapter = runs.models(name), runs.trained(name) / "adapter"
    examples = rows(150, 2, 65, 4, 71)
    theirs = in_peft(base, adapter)
    expected = torch.cat([log_probs_alone(theirs, row) for row in examples])
    (expected * torch.linspace(0.5, 1.5, len(expected))).sum().backward()

    # Their gradients are saved as if they were an adapter, and so come back under our names.
    for weight in theirs.parameters():
        if weight.requires_grad:
            weight.data = weight.grad
    saved = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    assert saved.keys() == load_file(adapter / "adapter_model.safetensors").keys()
    shutil.copytree(adapter, tmp_path / "gradients")
    save_file({key: x.contiguous() for key, x in saved.items()}, tmp_path / "gradients/adapter_model.safetensors")
    named = our_model(base, tmp_path / "gradients").named_parameters()
    their_gradients = {key: weight.data for key, weight in named if weight.requires_grad}

    found = gradients(our_model(base, adapter, attention="tiled"), data.pack(examples))
    torch.testing.assert_close(found.pop("scores"), expected.detach(), atol=1e-4, rtol=1e-4)
    assert_close(found, their_gradients)


@every_shape
def test_the_adapter_covers_the_text_models_linear_layers_and_experts_and_nothing_else(runs, name):
    plain = their_model(runs.models(name))
    layers = plain.get_decoder().layers
    prefix = next(key for key, module in plain.named_modules() if module is layers)
    linear = {key for key, module in layers.named_modules(prefix=prefix) if isinstance(module, torch.nn.Linear)}
    routing = {key for key in linear if key.endswith(("router.proj", "shared_expert_gate"))}
    stacks = [key for key, weight in layers.named_parameters() if weight.ndim == 3 and "experts" in key]

    keys = load_file(runs.trained(name) / "adapter/adapter_model.safetensors").keys()
    adapted = {key.removeprefix("base_model.model.").removesuffix(".lora_A.weight") for key in keys if "lora_A" in key}
    on_experts = {key for key in adapted if ".experts" in key}
    assert adapted - on_experts - routing == linear - routing
    assert len(on_experts) == len(stacks)


@every_shape
def test_the_merged_model_loads_in_its_own_class_with_our_logits(runs, name):
    base, run = runs.models(name), runs.trained(name)
    merged, report = their_model(run / "model", output_loading_info=True)
    assert not any(report.values()), report
    assert json.loads((run / "model/config.json").read_text())["architectures"] == [type(merged).__name__]
    assert load_file(run / "model/model.safetensors").keys() == load_file(base / "model.safetensors").keys()

    ids = tokens(90, 0)
    ours = our_logits(our_model(base, run / "adapter"), ids)
    with torch.no_grad():
        torch.testing.assert_close(ours, merged(input_ids=torch.tensor([ids])).logits[0], atol=2e-4, rtol=1e-4)
    assert not torch.allclose(ours, our_logits(our_model(base), ids), atol=1e-2)


@every_shape
def test_every_way_of_computing_gives_the_same_gradients(runs, name):
    base, adapter = runs.models(name), runs.trained(name) / "adapter"
    examples = rows(50, 3, 30, prefix=20)
    reference = our_model(base, adapter, fast=False, attention="eager")
    expected = gradients(reference, data.pack(examples))
    batch = data.pack(examples, reference.shape.can_share_prefix(100))
    for options in ({"attention": "sdpa"}, {"attention": "tiled", "checkpoint_layers": 99}):
        assert_close(gradients(our_model(base, adapter, **options), batch), expected)
    in_tiles = our_model(base, adapter, checkpoint_layers=2)
    in_tiles.configure_long_rows(tile_tokens=48, offloaded_layers=2)
    assert all(block.tile_tokens for block in in_tiles.blocks)
    assert_close(gradients(in_tiles, batch), expected)


@every_shape
def test_generation_with_a_cache_equals_transformers_on_each_prompt(runs, name):
    ours, theirs = our_model(runs.models(name)).eval(), their_model(runs.models(name))
    assert all(mixer.keeps_cache for mixer in ours.shape.mixers)
    prompts = [tokens(20, 1), tokens(70, 2), [30], tokens(20, 1)]

    def answers(stops):
        found = [[] for _ in prompts]
        for row, token in sampling.generate(ours, ours.shape, prompts, 10, stops, CPU):
            found[row].append(token)
        return found

    whole = answers(())
    for prompt, answer in zip(prompts, whole, strict=True):
        with torch.no_grad():
            logits = theirs(input_ids=torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0]
        assert answer == logits[len(prompt) - 1 :].argmax(-1).tolist()
    stop = whole[0][3]  # some rows leave the batch early
    assert answers({stop}) == [answer[: [*answer, stop].index(stop)] for answer in whole]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_nf4_trains_the_model_that_it_merges(runs, name):
    run = runs.trained(name, "--quant.type", "nf4")
    examples = list(prepared(*runs.source(name)).train)
    model = our_model(runs.models(name), run / "adapter", nf4=True)
    in_blocks = [weight for weight in model.blocks.parameters() if not weight.requires_grad]
    in_4_bits = 2 * sum(weight.numel() for weight in in_blocks if weight.dtype == torch.uint8)
    assert in_4_bits > 0.9 * sum(model.shape.weights_by_block)
    with torch.no_grad():
        loss = -model.eval()(data.pack(examples)).mean().item()
    assert loss == pytest.approx(their_loss(their_model(run / "model"), examples), rel=1e-4)
    assert curve(run, "loss")[0] != pytest.approx(curve(runs.trained(name), "loss")[0], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_OF_EACH)
def test_the_kernels_give_the_references_gradients(runs, name):
    base, adapter, batch = runs.models(name), runs.trained(name) / "adapter", data.pack(rows(20, 3, 9))
    model = our_model(base, adapter, nf4=True, checkpoint_layers=1)
    tuning.use_kernels(model, frozenset(tuning.useful_kernels(model)))
    assert_close(gradients(model, batch), gradients(our_model(base, adapter, nf4=True, fast=False), batch))


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_OF_EACH)
def test_a_resumed_run_is_the_unbroken_one(runs, name):
    train_here(*runs.flags(name, "resumed", "--max-steps", 1))
    assert_same_run(train_here(*runs.flags(name, "resumed")), runs.trained(name))


QUANTISATIONS = ["none", "nf4"]
BACKENDS_IN_TURN = [
    "--backend fsdp --checkpoint-layers 1 --tile-tokens 40 --max-steps 1",
    "--backend deepspeed --deepspeed.config {folder}/zero3.json --checkpoint-layers 1 --tile-tokens 40 --max-steps 2",
    "--backend ddp --max-steps 3",
]


@pytest.fixture(scope="module")
def on_two_ranks(runs, request):
    """One run of each family goes through the three backends in turn, each resuming the last one's checkpoint."""
    zero3 = {"stage": 3, "stage3_param_persistence_threshold": 0}
    (runs.folder / "zero3.json").write_text(json.dumps({"zero_optimization": zero3}))
    selected = [item.callspec.params for item in request.session.items if "on_two_ranks" in item.fixturenames]
    plan = []
    for case in selected:
        flags = runs.flags(case["name"], f"ranks-{case['quant']}", "--quant.type", case["quant"], "--micro-tokens", 1)
        plan += [[*flags, *backend.format(folder=runs.folder).split()] for backend in BACKENDS_IN_TURN]
    many_runs(2, runs.folder, plan)


@pytest.mark.slow
@pytest.mark.parametrize("quant", QUANTISATIONS)
@pytest.mark.parametrize("name", FIRST_OF_EACH)
def test_two_ranks_under_each_backend_equal_one_process(runs, on_two_ranks, name, quant):
    alone = train_here(*runs.flags(name, f"alone-{quant}", "--quant.type", quant, "--max-steps", 3))
    for metric in ("loss", "grad_norm"):
        found = curve(runs.folder / f"{name}-ranks-{quant}", metric)
        assert found == pytest.approx(curve(alone, metric), rel=1e-4), metric
