"""DoRA computes, trains and merges as PEFT's does. tests/test_adapters_on_ranks.py has it sharded."""

import json
import math
import sys
import weakref
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from bitsandbytes import functional as bnb
from safetensors.torch import load_file, save_file

from loratrain import InputError, data, lora, pretrained
from loratrain.fused import dora, projection
from loratrain.layers import Setup
from loratrain.pretrained.names import their_name

import helpers
from helpers import curve, our_logits, our_model, random_examples, save_adapter, their_model, train_here
from objectives import task_flags

TOKENS = list(range(20, 70))
MAGNITUDE = "lora_magnitude_vector"
SHORT = ["--data.max-length", 48, "--batch-size", 4, "--optim.lr", 1e-2, "--without", "report"]


def save_dora(base, folder="start", **options):
    """One of PEFT's, with magnitudes that are not the norms."""
    file = Path(save_adapter(base, folder, use_dora=True, **options)) / "adapter_model.safetensors"
    weights = load_file(file)
    for key in weights:
        if key.endswith(MAGNITUDE):
            weights[key] *= torch.empty_like(weights[key]).uniform_(0.8, 1.2)
    save_file(weights, file)
    return folder


def their_base(folder, nf4=False):
    model = their_model(folder)
    for key, weight in model.named_parameters():
        if nf4 and key.endswith("proj.weight"):
            weight.data = bnb.dequantize_4bit(
                *bnb.quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True)
            )
    return model


def their_logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([TOKENS])).logits[0]


def dropped_inputs(x):
    """Stands in for a random mask, on both sides."""
    return (torch.arange(x.shape[-1]) % 4 > 0).expand(x.shape)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("llama-biased", {}),
        ("llama-biased", {"dropout": 0.25}),
        ("gpt2", {"fast": False}),
        ("phi3", {"nf4": True, "checkpoint_layers": 1}),
        slow("llama", {"nf4": True, "dropout": 0.25}),
        slow("qwen3_5-text-linear-last", {}),
        slow("gemma4-everything", {}),
        slow("lfm2-biased", {}),
        slow("neox", {"flags": ["--plugins", "transformers"]}),
        slow("neox", {"flags": ["--plugins", "transformers"], "dropout": 0.25}),
    ],
)
def test_loss_and_gradients_equal_peft(models, monkeypatch, name, ours):
    options = {"fan_in_fan_out": name == "gpt2", "lora_dropout": ours.get("dropout", 0)}
    if name.startswith("gemma4"):  # the last lies outside the blocks
        options["target_modules"] = ["q_proj", "down_proj", "per_layer_input_gate", "per_layer_model_projection"]
        options["exclude_modules"] = r".*experts.*"
    start = save_dora(models(name), **options)
    if ours.get("dropout"):
        monkeypatch.setattr(lora.Linear, "dropout_mask", lambda layer, x: dropped_inputs(x))
        monkeypatch.setattr(F, "dropout", lambda x, p, *_, **__: x * dropped_inputs(x) / (1 - p) if p else x)
    rows = random_examples([40, 9])
    batch = data.pack(rows)
    model = our_model(models(name), start, **ours).train()
    loss = -model(batch).mean()
    loss.backward()

    theirs = peft.PeftModel.from_pretrained(their_base(models(name), ours.get("nf4")), start, is_trainable=True).train()
    logits = torch.cat([theirs(torch.tensor(row.tokens).long()[None]).logits[0, :-1][row.trained[1:]] for row in rows])
    their_loss = F.cross_entropy(logits, batch.targets)
    their_loss.backward()

    expected = {"loss": their_loss.detach()}
    for key, weight in theirs.named_parameters():
        if weight.requires_grad:
            key = key.removeprefix("base_model.model.").removesuffix(".default.weight")
            expected[key.removesuffix("_vector")] = weight.grad
    found = {"loss": loss.detach()}
    for key, weight in model.named_parameters():
        if weight.requires_grad:
            layer, _, attribute = key.rpartition(".")
            found[f"{their_name(model.shape, layer)}.{attribute}"] = weight.grad
    assert any(key.endswith("magnitude") for key in expected)
    helpers.assert_close(found, expected)


@pytest.mark.parametrize(("name", "nf4"), [("llama-biased", True), slow("gpt2", False), slow("phi3", False)])
def test_it_starts_as_the_base_and_its_export_loads_and_merges_as_in_peft(models, chats, capsys, name, nf4):
    flags = ["--model.name", models(name), "--data.path", chats, *SHORT, "--quant.type", "nf4" if nf4 else "none"]
    run = train_here(*flags, "--lora.dora", "--max-steps", 3, "--export.what", "both", "--export.dtype", "fp32")
    assert "This is a DoRA adapter: vLLM refuses it" in capsys.readouterr().out
    plain = train_here(*flags, "--max-steps", 1)
    assert curve(run, "val_loss")[0] == curve(plain, "val_loss")[0]

    theirs = peft.PeftModel.from_pretrained(their_base(models(name), nf4), run / "adapter")
    assert peft.get_peft_model_state_dict(theirs).keys() == helpers.adapter_weights(run).keys()
    expected = their_logits(theirs)
    assert not torch.allclose(expected, their_logits(their_base(models(name), nf4)), atol=0.1)
    ours = our_logits(our_model(models(name), run / "adapter", nf4), TOKENS)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    merged = their_model(run / "model").state_dict()
    torch.testing.assert_close(merged, theirs.merge_and_unload().state_dict(), atol=1e-5, rtol=0)


def test_the_norms_equal_those_of_the_whole_matrix():
    torch.manual_seed(0)
    weight, a, b = torch.randn(40, 64), torch.randn(4, 64), torch.randn(40, 4)
    weight[3] = b[3] = 0
    torch.testing.assert_close(dora.row_norms(weight, a, b, 0.7), dora.row_norms_reference(weight, a, b, 0.7))


def fresh_layer(weight, dtype=torch.float32):
    layer = lora.Linear(weight.shape[1], len(weight))
    layer.weight = lora.frozen(weight)
    lora.inject({"layer": layer}, lora.Adapter(2, 4, 0, False, ["layer"], dora=True), seed=0)
    pretrained.materialise([layer], dtype, helpers.CPU, helpers.CPU)
    return layer


def test_a_row_of_zeros_gives_no_nan():
    layer = fresh_layer(torch.randn(8, 16).index_fill(0, torch.tensor([3]), 0))
    layer(torch.randn(5, 16)).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in layer.adapter_weights())
    torch.testing.assert_close(layer.merged(), layer.weight)


def test_half_precision_keeps_a_change_of_the_magnitude_that_is_below_its_own_step():
    torch.manual_seed(0)
    layer, x = fresh_layer(torch.randn(64, 64), torch.bfloat16), torch.randn(200, 64).bfloat16()
    with torch.no_grad():
        before = layer(x).float()
        layer.lora_magnitude *= 1 + 2**-8.2  # which bf16 rounds to 1
        assert layer(x).float().abs().sum() / before.abs().sum() > 1 + 2**-9


def test_the_norms_are_found_once_and_again_after_each_kind_of_change(llama, monkeypatch):
    model = our_model(llama, save_dora(llama, target_modules=["q_proj"], layers_to_transform=[0])).eval()
    found = []
    monkeypatch.setattr(dora, "row_norms", lambda *inputs: found.append(1) or dora.row_norms_reference(*inputs))
    layer, batch = model.blocks[0].attention.q, data.pack(random_examples([9]))
    changes = [
        lambda: None,
        lambda: layer.lora_B.mul_(2),
        lambda: (layer.lora_B.data.mul_(2), projection.forget_casts()),  # as a backend writes
        lambda: (layer.lora_A.data.mul_(2), model.eval()),
    ]
    for count, change in enumerate(changes, start=1):
        with torch.no_grad():
            change()
            for _ in range(3):
                model(batch)
            x = torch.randn(3, layer.in_features)
            torch.testing.assert_close(layer(x), x @ layer.merged().T, atol=1e-5, rtol=1e-5)
        assert len(found) == count

    for shares, count in ((True, 1), (False, 3)):  # a step's passes, unless a user's plugin may write between them
        found.clear()
        model.train()
        with projection.adapters_cast_once(shares):
            for _ in range(3):
                model(batch).sum().backward()
        assert len(found) == count


def test_a_cuda_graph_finds_its_own_norms_or_holds_those_that_it_reads(monkeypatch):
    layer, x = fresh_layer(torch.randn(8, 16)).eval(), torch.randn(5, 16)

    def while_recording():
        with monkeypatch.context() as patch:
            patch.setattr(dora, "_is_being_recorded", lambda x: True)
            return layer.norms(x)

    with torch.no_grad():
        assert while_recording() is not layer.norms(x), "a recording's values exist only once it is replayed"
        assert while_recording() is layer.norms(x), "in decoding, no token may pay for them"
        read_by_the_graph = weakref.ref(layer.norms(x))
        projection.forget_casts()  # as the cuda_graphs plugin does, whose recordings outlive a step
        assert while_recording() is not read_by_the_graph()
        layer.eval()
        assert read_by_the_graph() is not None


def test_the_memory_plan_counts_what_it_keeps(llama):
    batch = data.pack([helpers.example(range(101))])
    plain, decomposed = our_model(llama, save_adapter(llama, "plain")), our_model(llama, save_dora(llama))
    measured = helpers.kept_bytes(decomposed, batch) - helpers.kept_bytes(plain, batch)

    def planned(has_dora):
        setup = Setup(4, 4, False, True, "sdpa", (), 100, has_dora=has_dora)
        return 100 * sum(layer.memory(setup).kept for block in plain.blocks for layer in block.sublayers())

    assert measured == pytest.approx(planned(True) - planned(False), rel=0.05)


def test_dpo_compares_with_the_starting_policy_also_after_a_resume(llama, tmp_path):
    flags = [*task_flags("dpo", tmp_path), "--model.name", llama, "--model.adapter", save_dora(llama)]
    flags += ["--max-steps", 3, "--without", "report", "--export.what", "adapter"]
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    assert curve(unbroken, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert abs(curve(unbroken, "loss")[1] - math.log(2)) > 1e-3

    # With a user's plugin, no training pass keeps its norms. So a stale one would show.
    flags += ["--output-dir", "broken", "--plugins", helpers.MISHAP]
    assert helpers.saved_steps(train_here(*flags, "--mishap.step", 2))[-1] < 3
    assert curve(train_here(*flags), "loss") == pytest.approx(curve(unbroken, "loss"), rel=1e-5)


@pytest.mark.slow
def test_the_merged_models_gguf_has_the_magnitudes(tiny):
    gguf = pytest.importorskip("gguf")
    flags = ["--lora.dora", "--export.gguf", "f32", "--export.what", "both", "--export.dtype", "fp32"]
    run = train_here(*tiny, *SHORT, *flags)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(run / "gguf" / "model-f32.gguf").tensors}
    magnitudes = helpers.adapter_weights(run)[f"base_model.model.model.layers.1.mlp.up_proj.{MAGNITUDE}"]
    torch.testing.assert_close(torch.tensor(tensors["blk.1.ffn_up.weight"]).norm(dim=1), magnitudes)


def test_what_it_cannot_do_is_refused_before_the_weights_load(models, llama, tiny, monkeypatch):
    monkeypatch.setattr(pretrained, "materialise", lambda *_: sys.exit("the weights were read"))
    experts = ["--model.name", models("mixtral")]
    for flags, message in [
        (experts, r"--lora.dora can't adapt .*experts\.gate_up_proj.*--lora.expert-r 0"),
        ([*experts, "--lora.targets", "gate"], r"--lora.dora can't adapt .*\.gate: .*other --lora.targets"),
        (["--export.gguf", "adapter"], "--export.gguf adapter: the adapter has DoRA's magnitudes"),
        (["--model.adapter", save_dora(llama, target_modules=["embed_tokens"])], "use_dora on model.embed_tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            train_here(*tiny, "--lora.dora", *flags)


def test_a_file_whose_settings_and_weights_disagree_is_refused(llama):
    for save, use_dora, message in ((save_dora, False, "does not fit"), (save_adapter, True, "is missing")):
        file = Path(save(llama, f"start-{use_dora}")) / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": use_dora}))
        with pytest.raises(InputError, match=f"{MAGNITUDE} {message}"):
            our_model(llama, file.parent)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--micro-tokens 50 --tile-tokens 16 --checkpoint-layers all", 1e-4),
        ("--speed.no-fused", 1e-4),
        ("--plugins transformers", 1e-4),
        ("--compile.mode on --compile.backend aot_eager", 1e-4),
        ("--precision bf16", 5e-2),
        ("--precision fp16", 5e-2),
    ],
)
def test_with_muon_other_ways_to_compute_give_the_same_curve(tiny, flags, tolerance):
    common = [*tiny, *SHORT, "--lora.dora", "--optim.type", "muon", "--optim.lr", 2e-3, "--precision", "fp32"]
    expected = train_here(*common, "--output-dir", "plain")
    run = train_here(*common, *flags.split())
    for name in ("loss", "val_loss"):
        assert curve(run, name) == pytest.approx(curve(expected, name), rel=tolerance)


@pytest.mark.slow
def test_sampling_and_the_reference_follow_the_trained_weights(talker, tmp_path, monkeypatch):
    flags = [*task_flags("grpo", tmp_path), "--model.name", talker, "--lora.dora", "--grpo.kl", 1, "--max-steps", 4]
    flags += ["--optim.lr", 3e-2, "--without", "report"]
    run = train_here(*flags, "--output-dir", "kept")
    monkeypatch.setattr(dora.RescaledLinear, "_key_of_norms", lambda layer: None)
    never_kept = train_here(*flags, "--output-dir", "never")
    helpers.assert_same_run(run, never_kept)
    assert curve(run, "kl")[0] == pytest.approx(0, abs=1e-6)
    assert curve(run, "kl")[-1] > 1e-3
