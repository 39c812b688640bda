"""Muon is torch's, and LoRA+ is PEFT's. tests/test_adapters_on_ranks.py has them sharded."""

import peft
import pytest
import torch
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file

from loratrain import InputError
from loratrain.backends import muon
from loratrain.config import Optim

import helpers
from helpers import MISHAP, ROOT, curve, save_adapter, their_model, train_here

STEPS, BATCH, RATE, DECAY = 5, 2, 2e-3, 0.1
SETTINGS = f"--split.val 0 --data.no-shuffle --data.max-length 48 --batch-size {BATCH} --max-steps {STEPS}"
SETTINGS += f" --optim.lr {RATE} --optim.warmup 0.4 --optim.clip 0.6 --without report --export.dtype fp32"


@pytest.fixture
def torchs_muon_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def torchs_muon(groups):
    return torch.optim.Muon(groups, lr=RATE, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw")


def assert_trained_alike(run, model, optimizers, rows):
    """Trains `model` plainly, on the run's rows and with its schedule."""
    shares = [0.5, 1, 1, 0.75, 0.25, 0]  # two steps of warm-up, and a cosine
    schedules = [torch.optim.lr_scheduler.LambdaLR(one, lambda step: shares[step]) for one in optimizers]
    losses, norms = [], []
    for step in range(STEPS):
        batch = rows[step * BATCH : (step + 1) * BATCH]
        total = 0
        for row in batch:
            tokens = torch.tensor(row.tokens).long()
            trained = torch.tensor(row.trained[1:])
            logits = model(tokens[None]).logits[0, :-1][trained]
            total += torch.nn.functional.cross_entropy(logits, tokens[1:][trained], reduction="sum")
        loss = total / sum(row.trained.sum() for row in batch)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.6).item())
        for stepper in (*optimizers, *schedules):
            stepper.step()
        model.zero_grad()
    assert curve(run, "loss") == pytest.approx(losses, rel=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)


def rows_of(model, chats):
    return list(helpers.prepared("--model.name", model, "--data.path", chats, "--data.max-length", 48).train)


def updates_of_both(dtype, monkeypatch):
    """Ours on stacks and in batches, and torch's on each matrix alone. The first gradient of some is 0, as A's is."""
    monkeypatch.setattr(muon, "VALUES_AT_A_TIME", 400)
    torch.manual_seed(0)
    shapes = [(4, 48), (48, 4), (4, 48), (4, 48), (24, 24), (5, 12, 16), (1, 9)]
    ours = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
    theirs = [[torch.nn.Parameter(x.clone()) for x in weight.detach().view(-1, *weight.shape[-2:])] for weight in ours]
    group = {"params": ours, "orthogonalised": True, "weight_decay": DECAY}
    optimizer = muon.Muon([group], Optim(lr=RATE), helpers.CPU, dtype)
    optimizer.layout = muon.Layout({weight: [muon.Part(weight.shape, 0, weight.numel())] for weight in ours})
    reference = torchs_muon([matrix for matrices in theirs for matrix in matrices])
    for step in range(4):
        for number, (weight, matrices) in enumerate(zip(ours, theirs, strict=True)):
            weight.grad = torch.randn_like(weight) if step or number % 2 else torch.zeros_like(weight)
            for matrix, grad in zip(matrices, weight.grad.view(-1, *weight.shape[-2:]), strict=True):
                matrix.grad = grad.clone()
        optimizer.step()
        reference.step()
    expected = [torch.stack(matrices).view_as(weight) for weight, matrices in zip(ours, theirs, strict=True)]
    return dict(enumerate(ours)), dict(enumerate(expected))


def test_the_update_is_torchs_in_fp32(monkeypatch, torchs_muon_in_fp32):
    helpers.assert_close(*updates_of_both(torch.float32, monkeypatch), tolerance=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_update_is_torchs_as_it_is_within_the_rounding_of_bf16(monkeypatch, dtype):
    helpers.assert_close(*updates_of_both(dtype, monkeypatch), tolerance=5e-2)


def test_a_run_on_all_weights_is_torchs_muon_and_adamw(models, chats, torchs_muon_in_fp32):
    base = models("llama3")
    flags = ["--model.name", base, "--data.path", chats, "--lora.r", 0, "--optim.weight-decay", DECAY]
    run = train_here(*flags, *SETTINGS.split(), "--optim.type", "muon")
    model = their_model(base)
    hidden = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if weight not in set(hidden)]
    adamw = torch.optim.AdamW([{"params": [w], "weight_decay": DECAY * (w.ndim > 1)} for w in others], lr=RATE)
    assert_trained_alike(run, model, [torchs_muon(hidden), adamw], rows_of(base, chats))


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_lora_plus_is_pefts(llama, chats, torchs_muon_in_fp32, kind):
    start = save_adapter(llama, "start", use_dora=True, modules_to_save=["model.norm"])
    flags = ["--model.name", llama, "--data.path", chats, "--model.adapter", start, "--optim.type", kind]
    decay = DECAY if kind == "muon" else 0
    run = train_here(*flags, *SETTINGS.split(), "--lora.plus", 8, "--optim.weight-decay", decay)
    assert max(curve(run, "lr")) == RATE, "A's rate is the one that is logged"

    model = peft.PeftModel.from_pretrained(their_model(llama), start, is_trainable=True)
    optimizers = [create_loraplus_optimizer(model, torch.optim.AdamW, lr=RATE, loraplus_lr_ratio=8)]
    if kind == "muon":  # it takes the matrices, at the rates that PEFT gave them
        groups = []
        for group in optimizers[0].param_groups:
            groups += [{"params": [weight], "lr": group["lr"]} for weight in group["params"] if weight.ndim == 2]
            group["params"] = [weight for weight in group["params"] if weight.ndim == 1]
        optimizers.append(torchs_muon(groups))
    assert_trained_alike(run, model, optimizers, rows_of(llama, chats))


@pytest.mark.parametrize(
    "optimizer", [["--optim.type", "adamw8bit"], ["--plugins", ROOT / "examples" / "lion.py"]], ids=["8-bit", "plugin"]
)
def test_lora_plus_holds_under_the_other_optimizers(tiny, llama, optimizer):
    start = save_adapter(llama, "start", target_modules=["q_proj"])
    flags = ["--model.adapter", start, "--lora.plus", 8, "--max-steps", 1, "--optim.lr", RATE, "--without", "report"]
    after = helpers.adapter_weights(train_here(*tiny, *flags, *optimizer))
    for key, before in load_file("start/adapter_model.safetensors").items():  # a first step is the rate times a sign
        expected = 8 * RATE if "lora_B" in key else RATE
        assert (after[key] - before).abs().median() == pytest.approx(expected, rel=1e-2), key


@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_only_hidden_matrices_lack_a_second_moment(models, tiny, name):
    flags = ["--model.name", models(name), "--lora.r", 0, "--optim.type", "muon", "--max-steps", 1]
    run = train_here(*tiny, *flags, "--data.max-length", 48, "--without", "report")
    moments = load_file(run / "checkpoints" / "step-000001" / "optimizer-00000.safetensors")
    keys = [key.removesuffix(".exp_avg") for key in moments if key.endswith(".exp_avg")]
    hidden = {key for key in keys if f"{key}.exp_avg_sq" not in moments}
    endings = ("proj", "proj.weight", "router.weight", "w1.weight", "w2.weight", "w3.weight")
    assert hidden == {key for key in keys if key.endswith(endings)}
    assert any(moments[f"{key}.exp_avg"].ndim > 1 and ".layers." in key for key in set(keys) - hidden)


def test_a_resume_is_exact_and_minds_the_new_settings(tiny, capsys):
    flags = [*tiny, *SETTINGS.split(), "--plugins", MISHAP, "--lora.targets", "q_proj", "--export.what", "adapter"]
    flags += ["--lora.dora", "--lora.plus", 4, "--optim.type", "muon"]
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    assert helpers.saved_steps(train_here(*flags, "--mishap.step", 3))[-1] < STEPS
    with pytest.raises(InputError, match=r'optimizer differs: --optim.type was "muon", and is now "adamw"'):
        train_here(*flags, "--optim.type", "adamw")
    with pytest.raises(InputError, match=r"adapter differs: --lora.dora was true, and is now false"):
        train_here(*flags, "lora.dora=false")
    helpers.assert_same_run(train_here(*flags), unbroken)

    capsys.readouterr()
    train_here(*flags, "--lora.plus", 1, "--max-steps", STEPS + 1)
    assert "--lora.plus was 4.0, and is now 1.0" in capsys.readouterr().out


def test_settings_without_effect_are_noticed(tiny, capsys):
    flags = [*tiny, "--max-steps", 1, "--split.val", 0, "--data.max-length", 48, "--without", "report", "--fresh"]
    train_here(*flags, "--optim.type", "muon", "--optim.beta2", 0.9)
    assert "--optim.beta2 has no effect: it is AdamW's" in capsys.readouterr().out
    train_here(*flags, "--lora.r", 0, "--lora.plus", 4, "--lora.dora", "--optim.momentum", 0.5)
    said = capsys.readouterr().out
    assert all(f"--{key} has no effect" in said for key in ("lora.plus", "lora.dora", "optim.momentum"))
