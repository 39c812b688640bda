"""Adapters and NF4 against PEFT and bitsandbytes."""

import bitsandbytes
import bitsandbytes.functional as bnb
import peft
import pytest
import torch
import transformers

from loratrain import InputError, lora, optim

from helpers import (
    CPU,
    adapter_weights,
    curve,
    our_logits,
    our_model,
    prepared,
    save_adapter,
    their_loss,
    their_model,
    tiny_tokenizer,
    train_here,
)

STEPS, BATCH = 10, 4
SETTINGS = f"--split.val 0 --data.no-shuffle --batch-size {BATCH} --micro-tokens 200 --optim.lr 2e-3"
SETTINGS += " --optim.warmup 0 --optim.clip 0.6 --optim.weight-decay 0.1"


def train_plainly(model, examples):
    """The plain recipe: padded batches, transformers' own loss, torch's AdamW and clipping."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW([{"params": [w], "weight_decay": 0.1 * (w.ndim > 1)} for w in weights], lr=2e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 0, STEPS)
    losses, norms = [], []
    for step in range(STEPS):
        rows = examples[step * BATCH : (step + 1) * BATCH]
        tokens = [torch.tensor(row.tokens).long() for row in rows]
        labels = [ids.masked_fill(~torch.tensor(row.trained), -100) for ids, row in zip(tokens, rows, strict=True)]
        pad = torch.nn.utils.rnn.pad_sequence
        mask = pad([torch.ones_like(ids) for ids in tokens], True)
        loss = model(input_ids=pad(tokens, True), attention_mask=mask, labels=pad(labels, True, -100)).loss
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights, 0.6).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return losses, norms


@pytest.mark.parametrize(
    ("name", "nf4", "options"),
    [
        ("llama", False, {}),
        ("llama", True, {}),
        ("llama3", False, {"use_rslora": True}),
        ("qwen2", False, {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
        ("gpt2", False, {"fan_in_fan_out": True}),
        ("qwen3", False, {}),
        ("mistral", False, {}),
        ("gemma3", False, {}),
        ("phi3", True, {}),
        ("llama3", False, {"modules_to_save": ["lm_head"], "target_modules": ["q_proj"]}),
        ("llama", False, {"trainable_token_indices": [2, 3, 290]}),
    ],
)
def test_ten_steps_equal_peft_and_the_export_loads_there(models, chats, tmp_path, name, nf4, options):
    start = save_adapter(models(name), tmp_path / "start", **options)
    flags = ["--model.name", models(name), "--data.path", chats]
    run = train_here(*flags, "--model.adapter", start, *SETTINGS.split(), "--quant.type", "nf4" if nf4 else "none")

    def base():
        model = their_model(models(name))
        for key, weight in model.named_parameters():
            if nf4 and key.endswith("proj.weight"):
                weight.data = bnb.dequantize_4bit(
                    *bnb.quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True)
                )
        return model

    losses, norms = train_plainly(
        peft.PeftModel.from_pretrained(base(), start, is_trainable=True), list(prepared(*flags).train)
    )
    assert max(norms) > 0.6, "clipping must be at work"
    assert curve(run, "loss") == pytest.approx(losses, rel=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)

    tokens = list(range(20, 90))
    ours = our_logits(our_model(models(name), run / "adapter", nf4), tokens)
    theirs = peft.PeftModel.from_pretrained(base(), run / "adapter")(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ours, our_logits(our_model(models(name), start, nf4), tokens), atol=1e-2)


@pytest.mark.parametrize(
    ("name", "targets", "count"), [("llama", ["q_proj", "mlp.down_proj"], 8), ("gpt2", ["attn.c_proj"], 4)]
)
def test_the_export_is_the_model_that_was_trained(models, chats, name, targets, count):
    flags = ["--model.name", models(name), "--data.path", chats]
    shape = ["--lora.r", 3, "--lora.alpha", 5, "--lora.rslora", "--lora.dropout", 0.1, "--lora.targets", *targets]
    run = train_here(*flags, "--data.val-path", chats, "--optim.lr", 1e-2, *shape)
    assert len(adapter_weights(run)) == count
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter").eval()
    before, after = curve(run, "val_loss")
    assert after == pytest.approx(their_loss(model, prepared(*flags).train), rel=1e-5)
    assert after < before - 1e-3


@pytest.mark.parametrize(
    ("kind", "double", "bits"), [("nf4", True, 4.13), ("nf4", False, 4.5), ("fp4", True, 4.13), ("int8", True, 8.02)]
)
def test_quantised_weights_are_bitsandbytes(kind, double, bits):
    weight = torch.randn(700, 1600).half().float()  # more than one slice
    codes, scales = lora.quantise(weight, kind, double, CPU)
    if kind == "int8":
        expected = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight)[:2])
    else:
        expected = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type=kind, compress_statistics=double))
    torch.testing.assert_close(
        lora.dequantise(codes, scales, kind, weight.shape, torch.float32), expected, atol=0, rtol=1e-6
    )
    assert 8 * sum(part.nbytes for part in (codes, *scales)) / weight.numel() == pytest.approx(bits, abs=0.01)


@pytest.mark.parametrize(("name", "kind", "double"), [("llama", "nf4", True), ("gpt2", "fp4", False)])
def test_a_checkpoint_that_bitsandbytes_saved_loads_as_it_is(models, chats, name, kind, double):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double
    )
    options = {"quantization_config": settings, "dtype": torch.float32, "device_map": "cpu"}
    transformers.AutoModelForCausalLM.from_pretrained(models(name), **options).save_pretrained("stored")
    tiny_tokenizer().save_pretrained("stored")
    flags = ["--data.path", chats, "--max-steps", 3, "--optim.lr", 1e-2, "--export.what", "model"]
    stored = train_here(*flags, "--model.name", "stored", "--backend", "fsdp")
    dense = train_here(*flags, "--model.name", models(name), "--quant.type", kind, f"quant.double={double}")
    assert curve(stored, "loss") == pytest.approx(curve(dense, "loss"), rel=1e-6)
    torch.testing.assert_close(adapter_weights(stored), adapter_weights(dense), atol=1e-4, rtol=0)
    assert their_model(stored / "model").dtype == torch.float32


def test_a_compute_dtype_rounds_only_the_quantised_products(llama):
    tokens = list(range(20, 90))
    exact, rounded = (
        our_logits(our_model(llama, nf4=True, flags=["--quant.compute-dtype", d]), tokens) for d in ("auto", "fp16")
    )
    assert 1e-4 < (exact - rounded).abs().max() < 5e-2


def test_the_8_bit_optimizer_is_bitsandbytes():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(size)) for size in (5000, 30)]
    theirs = [torch.nn.Parameter(weight.detach().clone()) for weight in ours]
    optimizers = [
        optim.AdamW8bit([{"params": ours, "weight_decay": 0.1}], 1e-2, (0.9, 0.99), 1e-8),
        bitsandbytes.optim.AdamW8bit(theirs, 1e-2, (0.9, 0.99), 1e-8, 0.1),
    ]
    for _ in range(5):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert optimizers[0].state[ours[0]]["packed"][0][0].dtype == torch.uint8


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3"])
def test_training_all_weights_equals_transformers(models, chats, name):
    flags = ["--model.name", models(name), "--data.path", chats]
    run = train_here(*flags, "--lora.r", 0, *SETTINGS.split())
    reference = their_model(models(name))
    losses, norms = train_plainly(reference, list(prepared(*flags).train))
    assert curve(run, "loss") == pytest.approx(losses, rel=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    rows = list(prepared(*flags).train)[:5]
    assert their_loss(their_model(run / "model"), rows) == pytest.approx(their_loss(reference, rows), rel=1e-4)
    assert not (run / "adapter").exists()


def test_dropout_keeps_the_mean_and_is_off_in_evaluation():
    layer = lora.Linear(8, 8, bias=False)
    lora.inject({"layer": layer}, lora.Adapter(4, 8, 0.25, False, ["layer"]), seed=0)
    layer.weight.data.zero_()
    layer.lora_B.data.fill_(1.0)
    x = torch.ones(100_000, 8)
    torch.manual_seed(0)
    assert layer.dropout_mask(x).float().mean() == pytest.approx(0.75, abs=0.005)
    dropped, exact = layer(x), layer.eval()(x)
    assert torch.allclose(exact[0], 2 * layer.lora_A.sum())
    assert dropped.std() > 0.1
    torch.testing.assert_close(dropped.mean(0), exact[0], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    ],
)
def test_an_adapter_that_we_would_misread_is_refused(llama, tmp_path, options, named):
    with pytest.raises(InputError, match=named):
        our_model(llama, save_adapter(llama, tmp_path, **options))


def test_an_adapter_for_another_model_is_refused(models, tmp_path):
    with pytest.raises(InputError, match="does not fit"):
        our_model(models("llama"), save_adapter(models("llama3"), tmp_path))
