"""What the real llama.cpp computes from our GGUF files, against transformers and PEFT."""

import functools
import random
import re
from pathlib import Path
from unittest import mock

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from stored_formats import in_fp8, in_mxfp4, variant

from loratrain import families, lora
from loratrain.plugins.export import _llama_quantize
from loratrain.pretrained import weighted_modules
from loratrain.pretrained.gguf.converter import CONVERTERS
from loratrain.pretrained.parameters import parameter_names

import gguf_models
import helpers
from gguf_models import their_log_probs
from helpers import command, their_model, train_here
from llama_cpp import EXACT, llama_server
from ollama_server import ollama_server
from tiny_models import SIZES

pytestmark = pytest.mark.services
TOKENS = random.Random(0).choices(range(20, 380), k=300)
LENGTHS = [1, 2, 3, 7, 12, 13, 24, 25, 26, 40, 65, 100]  # on both sides of the windows
TIGHT = 2e-4
NEW_TOKENS = [f"<new-{number}>" for number in range(90)]  # more than the embedding has room for


def tolerance(name):
    """llama.cpp looks GELU up in a table of fp16."""
    return 1e-2 if name.startswith(("gemma", "gpt2", "starcoder2")) else TIGHT


def error(file, expected, *flags, lengths=LENGTHS, context=256):
    """The largest, over all tokens at all positions."""
    with llama_server(file, *EXACT, *flags, context=context) as server:
        return (server.log_probs(TOKENS, lengths, expected.shape[1]) - expected).abs().max().item()


def save_adapter(base, folder="adapter", **options):
    """On every layer that llama.cpp can adapt, with rsLoRA, and with ranks and scales that differ between layers."""
    modules = weighted_modules(helpers.our_model(base))
    layers = [name for name in lora.projections(modules) if "per_layer_model_projection" not in name]
    parameters = parameter_names(modules, layers)
    targets = {"target_modules": [name for name in layers if name not in parameters]}
    targets["target_parameters"] = list(parameters.values())
    patterns = {"rank_pattern": {"down_proj": 2, "k_proj": 6}, "alpha_pattern": {"q_proj": 3, "gate_up_proj": 5}}
    return helpers.save_adapter(base, Path(folder), use_rslora=True, lora_alpha=8, **targets | patterns | options)


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(their_model(base), adapter)


def converted(capsys, source, folder, *types):
    command(capsys, "merge", source, "--output-dir", folder, "--export.gguf", *types)
    return Path(folder, "gguf")


@pytest.mark.parametrize(
    "name", [*gguf_models.FIRST, *(pytest.param(name, marks=pytest.mark.soak) for name in gguf_models.OTHERS)]
)
def test_the_merged_model_and_the_adapter_over_its_base_give_pefts_log_probabilities(name, capsys, monkeypatch):
    base = gguf_models.save_model(name, Path("base").absolute(), monkeypatch)
    adapter = save_adapter(base)
    reference = with_adapter(base, adapter)
    expected = their_log_probs(reference, TOKENS[:100], LENGTHS)
    with reference.disable_adapter():
        assert (their_log_probs(reference, TOKENS[:100], LENGTHS) - expected).abs().max() > 0.3

    tuned = converted(capsys, adapter, "tuned", "f32", "adapter")
    plain = converted(capsys, base, "plain", "f32")
    merged_error = error(tuned / "model-f32.gguf", expected)
    adapter_error = error(plain / "model-f32.gguf", expected, "--lora", tuned / "adapter.gguf")
    print(f"{name}: merged {merged_error:.1e}, adapter {adapter_error:.1e}")
    assert merged_error < tolerance(name)
    assert adapter_error < tolerance(name)


def assert_q8_0_is_as_llama_quantize_makes_it(folder):
    def content(file):
        return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(file).tensors}

    _llama_quantize.quantize(folder / "model-f32.gguf", Path("theirs.gguf"), "q8_0")
    ours, theirs = content(folder / "model-q8_0.gguf"), content("theirs.gguf")
    assert [name for name in theirs if ours[name] != theirs[name]] == []


def test_each_type_is_within_its_error_of_a_trained_run(chats, monkeypatch):
    def calmer(weights):  # or so wide a model would turn any rounding into noise
        return {key: values / 3 if values.ndim == 2 else values for key, values in weights.items()}

    base = variant(gguf_models.save_model("llama-wide", Path("wide"), monkeypatch), Path("base").absolute(), calmer)
    bounds = {"f32": 1e-5, "f16": 2e-3, "bf16": 16e-3, "q8_0": 0.04, "q4_k_m": 0.3}  # of the mean error
    flags = ["--model.name", base, "--data.path", chats, "--max-steps", 2, "--optim.lr", 0.04, "--batch-size", 2]
    run = train_here(*flags, "--output-dir", "run", "--export.gguf", *bounds)
    expected = their_log_probs(with_adapter(base, run / "adapter"), TOKENS[:100], LENGTHS)
    untrained = (their_log_probs(their_model(base), TOKENS[:100], LENGTHS) - expected).abs().mean()
    assert untrained > 2 * max(bounds.values())
    errors = []
    for file_type, bound in bounds.items():
        file = run / "gguf" / f"model-{file_type}.gguf"
        with llama_server(file, *EXACT) as server:
            errors.append((server.log_probs(TOKENS, LENGTHS, 400) - expected).abs().mean().item())
        assert errors[-1] < bound, file_type
        kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
        assert kinds["blk.0.ffn_up.weight"] == file_type.upper().removesuffix("_M")
        assert kinds["blk.0.ffn_norm.weight"] == "F32"
    assert errors == sorted(errors)
    assert_q8_0_is_as_llama_quantize_makes_it(run / "gguf")


@pytest.mark.parametrize(
    "name",
    [
        "llama-odd-rows",
        *(pytest.param(name, marks=pytest.mark.soak) for name in gguf_models.FIRST),
    ],
)
def test_every_family_can_be_quantised_and_run(name, capsys, monkeypatch):
    """These rows are no multiple of 256, and in the first model some are none of 32."""
    base = gguf_models.save_model(name, Path("base").absolute(), monkeypatch)
    expected = their_log_probs(their_model(base), TOKENS[:100], LENGTHS)
    by_chance = (expected - expected.roll(1, 0)).abs().mean()
    folder = converted(capsys, base, "out", "Q4_K_M", "q8_0", "bf16")
    assert sorted(file.name for file in folder.glob("*.gguf")) == [
        f"model-{x}.gguf" for x in ("bf16", "q4_k_m", "q8_0")
    ]
    for file_type, share in {"bf16": 0.05, "q8_0": 0.1, "q4_k_m": 0.5}.items():
        with llama_server(folder / f"model-{file_type}.gguf") as server:
            found = (server.log_probs(TOKENS, LENGTHS, 400) - expected).abs().mean()
            assert found < share * by_chance


@pytest.mark.soak
def test_every_type_of_llama_quantize_is_one_that_it_writes_unaided(capsys, monkeypatch):
    base = gguf_models.save_model("llama-wide", Path("base").absolute(), monkeypatch)
    folder = converted(capsys, base, "out", *_llama_quantize.TYPES)
    for file_type in _llama_quantize.TYPES:
        written = gguf.GGUFReader(folder / f"model-{file_type}.gguf").fields["general.file_type"].contents()
        assert gguf.LlamaFileType(written).name == f"MOSTLY_{file_type.upper()}"


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", ["--quant.type", "nf4", "--lora.tokens", *NEW_TOKENS, "--lora.full-modules", "norm"]),
        pytest.param("llama", ["--lora.r", 0], marks=pytest.mark.soak),
        pytest.param("llama", ["--lora.full-modules", "lm_head"], marks=pytest.mark.soak),
        pytest.param("granitemoe", ["--quant.type", "nf4"], marks=pytest.mark.soak),
        pytest.param("gpt2", ["--quant.type", "int8"], marks=pytest.mark.soak),
        pytest.param("gemma4-e2b", ["--lora.tokens", *NEW_TOKENS], marks=pytest.mark.soak),
    ],
)
def test_it_is_the_model_that_transformers_loads_from_the_same_run(name, flags, chats, models):
    common = ["--model.name", models(name), "--data.path", chats, "--max-steps", 2, "--optim.lr", 0.02]
    run = train_here(*common, *flags, "--batch-size", 2, "--export.what", "model", "--export.gguf", "f32")
    expected = their_log_probs(their_model(run / "model"), TOKENS[:100], LENGTHS)
    assert (expected.shape[1] > 400) == ("--lora.tokens" in flags)
    assert error(run / "gguf" / "model-f32.gguf", expected) < tolerance(name)


@pytest.mark.parametrize(
    ("name", "store"),
    [
        ("gpt_oss-rounded", in_mxfp4),
        pytest.param("qwen3", functools.partial(in_fp8, block=[32, 32]), marks=pytest.mark.soak),
    ],
)
def test_a_base_that_is_stored_quantised(name, store, chats, monkeypatch):
    base = store(gguf_models.save_model(name, Path("dense"), monkeypatch), Path("base").absolute())
    flags = ["--model.name", base, "--data.path", chats, "--max-steps", 1, "--optim.lr", 0.02, "--batch-size", 2]
    run = train_here(*flags, "--export.what", "model", "--export.dtype", "fp32", "--export.gguf", "f32")
    expected = their_log_probs(their_model(run / "model"), TOKENS[:100], LENGTHS)
    assert error(run / "gguf" / "model-f32.gguf", expected) < TIGHT


def test_an_adapter_on_the_embedding_and_the_head(capsys, models):
    base = models("llama3")
    adapter = helpers.save_adapter(base, Path("adapter"), target_modules=["embed_tokens", "lm_head"])
    weights = load_file(adapter / "adapter_model.safetensors")
    weights = {key: values.normal_(0, 0.1) for key, values in weights.items() if "lora" in key}
    save_file(weights, adapter / "adapter_model.safetensors")
    expected = their_log_probs(with_adapter(base, adapter), TOKENS[:100], LENGTHS)
    tuned = converted(capsys, adapter, "tuned", "adapter")
    plain = converted(capsys, base, "plain", "f32")
    assert error(plain / "model-f32.gguf", expected, "--lora", tuned / "adapter.gguf") < TIGHT


def test_a_model_from_scratch(chats):
    flags = ["--model.name", None, "--scratch.width", 32, "--scratch.heads", 2, "--scratch.layers", 1]
    run = train_here(*flags, "--data.path", chats, "--max-steps", 2, "--optim.lr", 0.05, "--export.gguf", "f32")
    reference = their_model(run / "model")
    tokens = [token % reference.config.vocab_size for token in TOKENS[:100]]
    expected = their_log_probs(reference, tokens, LENGTHS)
    with llama_server(run / "gguf" / "model-f32.gguf", *EXACT) as server:
        assert (server.log_probs(tokens, LENGTHS, expected.shape[1]) - expected).abs().max() < tolerance("gpt2")


@pytest.mark.parametrize("name", ["gemma4-everything", pytest.param("gemma3-like-27b", marks=pytest.mark.soak)])
def test_gemmas_attention_is_exact_where_gelus_table_plays_no_part(name, capsys, monkeypatch):
    """A small fault would hide in Gemma's usual tolerance. By its 62 layers, llama.cpp scales the queries otherwise."""
    mute = -1 if name.startswith("gemma3") else 0  # Gemma 3 adds 1 to a norm's weight
    muted = re.compile(r"layers\.([6-9]|\d\d)\.post_|post_feedforward|post_per_layer_input")

    def attention_of_six_layers(weights):
        return {key: torch.full_like(values, mute) if muted.search(key) else values for key, values in weights.items()}

    whole = gguf_models.save_model(name, Path("whole"), monkeypatch)
    base = variant(whole, Path("base").absolute(), attention_of_six_layers)
    expected = their_log_probs(their_model(base), TOKENS[:100], LENGTHS)
    assert error(converted(capsys, base, "out", "f32") / "model-f32.gguf", expected) < TIGHT


def test_a_large_context_takes_longropes_long_factors(capsys, monkeypatch):
    base = gguf_models.save_model("phi3-longrope", Path("base").absolute(), monkeypatch)
    expected = their_log_probs(their_model(base), TOKENS, [270, 300])
    file = converted(capsys, base, "out", "f32") / "model-f32.gguf"
    assert error(file, expected, lengths=[270, 300], context=512) < TIGHT


@pytest.mark.soak
def test_gpt_oss_differs_only_by_the_rounded_ramp_of_which_the_notice_tells(capsys, monkeypatch):
    base = gguf_models.save_model("gpt_oss-released-rope", Path("base").absolute(), monkeypatch)
    said = command(capsys, "merge", base, "--output-dir", "out", "--export.gguf", "f32")
    assert "notice: llama.cpp rounds the ends of YaRN's ramp" in said
    released = transformers.AutoConfig.from_pretrained(base).rope_parameters
    rounded = their_model(base, rope_parameters=released | {"truncate": True})
    assert error("out/gguf/model-f32.gguf", their_log_probs(rounded, TOKENS[:100], LENGTHS)) < TIGHT


def test_a_plugins_family_brings_the_converter_that_the_docs_show(capsys, monkeypatch):
    monkeypatch.setitem(gguf_models.CONFIGS, "starcoder2", lambda: transformers.Starcoder2Config(**SIZES))
    base = gguf_models.save_model("starcoder2", Path("base").absolute(), monkeypatch)
    family = (helpers.ROOT / "examples" / "starcoder2.py").read_text()
    (converter,) = re.findall(r"(?ms)^```python\n(.*?)^```", (helpers.ROOT / "docs" / "gguf.md").read_text())
    Path("converted.py").write_text(family + converter)
    with mock.patch.dict(families.FAMILIES), mock.patch.dict(CONVERTERS):
        file = converted(capsys, base, "out", "f32", "--plugins", "./converted.py") / "model-f32.gguf"
    assert error(file, their_log_probs(their_model(base), TOKENS[:100], LENGTHS)) < tolerance("starcoder2")


@pytest.mark.soak
@pytest.mark.parametrize("base", [helpers.SMOL, "openai-community/gpt2"])
def test_a_real_model(base, capsys):
    """With -s, prints the figures of docs/gguf.md."""
    bounds = {"f32": 0.01, "f16": 0.02, "bf16": 0.15, "q8_0": 0.3, "q4_k_m": 1.0}  # of the mean error
    flags = ["--model.name", base, "--data.path", helpers.ROOT / "examples" / "orders.jsonl", "--split.val", 0]
    flags += ["--max-steps", 4, "--batch-size", 2, "--optim.lr", 2e-3, "--output-dir", "run"]
    run = train_here(*flags, "--export.gguf", *bounds, "adapter")
    assert_q8_0_is_as_llama_quantize_makes_it(run / "gguf")
    plain = converted(capsys, "--model.name=" + base, "plain", "f32") / "model-f32.gguf"
    text = (helpers.ROOT / "LICENSE").read_text().partition("1. Definitions.")[2]
    tokens = transformers.AutoTokenizer.from_pretrained(base).encode(" ".join(text.split()[:200]))[:128]
    lengths = range(2, 129, 2)
    expected = their_log_probs(with_adapter(base, run / "adapter"), tokens, lengths)

    served = {file_type: [run / "gguf" / f"model-{file_type}.gguf"] for file_type in bounds}
    served |= {"adapter": [plain, "--lora", run / "gguf" / "adapter.gguf"], "no adapter": [plain]}
    means = {}
    for label, (file, *more) in served.items():
        with llama_server(file, *EXACT, *more) as server:
            found = server.log_probs(tokens, lengths, expected.shape[1], n_probs=10, cache_prompt=True)
        means[label] = (found - expected).abs().nanmean().item()  # over the ten likeliest tokens at each position
        agreeing = (found.nan_to_num(-torch.inf).argmax(1) == expected.argmax(1)).sum().item()
        with capsys.disabled():
            print(f"\n{base} {label}: {file.stat().st_size / 1e6:.0f} MB, {means[label]:.5f}, {agreeing} of 64", end="")
    assert all(means[label] < bound for label, bound in (bounds | {"adapter": bounds["f32"]}).items())
    assert means["no adapter"] > 10 * bounds["f32"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def as_ollama_reads(name, config):
    """The two ways in which Ollama 0.24 departs from any GGUF. docs/gguf.md tells of them."""
    text = config.get_text_config()
    if name.startswith(("gemma", "gpt_oss")):
        text.sliding_window += 1
    if name.startswith("qwen3") and name.endswith("yarn"):
        text.rope_parameters["attention_factor"] = 1.0
    return config


WITH_KEYS_FOR_OLLAMA = ("mistral3", "gemma3-six")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in WITH_KEYS_FOR_OLLAMA else pytest.mark.soak)
        for name in gguf_models.FIRST + gguf_models.OTHERS
    ],
)
def test_ollama_computes_the_same(name, ollama, capsys, monkeypatch):
    """It has an engine of its own for many families, which reads some keys by other names. Its cache is in fp16."""
    base = gguf_models.save_model(name, Path("base").absolute(), monkeypatch)
    ollama.create("tiny", converted(capsys, base, "out", "f32") / "Modelfile")
    reference = their_model(base, config=as_ollama_reads(name, transformers.AutoConfig.from_pretrained(base)))
    errors = []
    for length in (2, 8, 30, 100):
        # Added tokens, since its Gemma 4 can't read this tokenizer's others.
        tokens = [0, *random.Random(length).choices(range(1, len(helpers.SPECIAL)), k=length - 1)]
        request = {"model": "tiny", "prompt": "".join(helpers.SPECIAL[id] for id in tokens), "raw": True}
        request |= {"stream": False, "options": {"num_thread": 1, "num_ctx": 256, "num_predict": 1}}
        # As JSON, the answer can't open with half a character, which would be held back.
        answer = ollama.ask("/api/generate", request | {"logprobs": True, "top_logprobs": 20, "format": "json"})
        assert answer["prompt_eval_count"] == length
        found = torch.tensor([entry["logprob"] for entry in answer["logprobs"][0]["top_logprobs"]])
        errors.append((found - their_log_probs(reference, tokens, [length])[0].topk(20).values).abs().max().item())
    assert max(errors) < 0.03
