"""--model.rope-factor: what we compute is what transformers computes from the export, and every command agrees."""

import copy
import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import loratrain
from loratrain import InputError, families
from loratrain.families import read_architecture
from loratrain.launch import evaluate, merge
from loratrain.prepare.model_config import text_settings
from loratrain.prepare.rope_factor import with_rope_factor

import gguf_models
import helpers
from helpers import command, our_logits, our_model, their_model, train_here
from llama_cpp import EXACT, llama_server
from objectives import task_flags
from tiny_models import SIZES

LENGTH = 48  # of the short models
TOKENS = torch.randint(20, 380, (150,), generator=torch.Generator().manual_seed(0)).tolist()
LONG_ROWS = [{"text": " ".join((helpers.WORDS * 20)[start : start + 100])} for start in range(4)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def shortened(model, folder):
    """A copy that was made for LENGTH positions."""
    shutil.copytree(model, folder)
    settings = config_of(folder)
    settings.get("text_config", settings)["max_position_embeddings"] = LENGTH
    Path(folder, "config.json").write_text(json.dumps(settings))
    return Path(folder).absolute()


def config_of(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


@torch.no_grad()
def logits_of(model):
    return model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0]


def as_its_card_says(folder):
    names = {"THIS_FOLDER": str(folder), "json": json, "peft": peft, "transformers": transformers}
    exec(re.search(r"(?s)```python\n(.*?)```", (folder / "README.md").read_text())[1], names)
    return names["model"]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def short(llama, tmp_path_factory):
    return shortened(llama, tmp_path_factory.mktemp("rope") / "short")


@pytest.fixture(scope="module")
def flags(short):
    rows = helpers.write_rows(short.with_name("long.jsonl"), LONG_ROWS)
    return ["--model.name", short, "--data.path", rows, "--split.val", 0.25, "--max-steps", 1, "--optim.lr", 0.01]


@pytest.fixture(scope="module")
def run(flags, short):
    extended = ["--model.rope-factor", 4, "--export.what", "both", "--export.gguf", "f32", "adapter"]
    return train_here(*flags, *extended, "--output-dir", short.with_name("run"))


# --- The config ------------------------------------------------------------------------------------

QUICK = ["llama", "llama3", "llama-biased", "llama-yarn", "gemma3", "mistral3"]
REFUSED = ("phi", "gpt2", "gemma4")
OTHERS = [name for name in helpers.MODELS | helpers.tiny_models.MODELS if not name.startswith((*REFUSED, *QUICK[4:]))]
SLOW = [name for name in helpers.tiny_models.FIRST_OF_EACH if name in OTHERS or name.startswith("gemma3")]


@pytest.mark.parametrize(
    "name",
    [
        *QUICK,
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW if name not in QUICK),
        *(pytest.param(name, marks=pytest.mark.soak) for name in OTHERS if name not in (*QUICK, *SLOW)),
    ],
)
def test_logits_past_the_length_equal_transformers_from_the_extended_config(name, models):
    base = shortened(models(name), "base")
    ours = our_logits(our_model(base, flags=["--model.rope-factor", 4]), TOKENS)
    before = logits_of(their_model(base))
    extended = with_rope_factor(config_of(base), 4)
    assert text_settings(extended)["max_position_embeddings"] == 4 * LENGTH
    (base / "config.json").write_text(json.dumps(extended))
    theirs = logits_of(their_model(base))
    assert_same(ours, theirs)
    assert (theirs - before).abs().max() > 0.02


@pytest.mark.parametrize(
    ("family", "stored", "changed"),
    [
        ("llama", {}, {"rope_scaling": YARN}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": None}, {"rope_scaling": YARN}),
        ("olmo3", {"rope_theta": 5e5}, {"rope_scaling": YARN}),
        (
            "qwen3",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
            {"rope_parameters": YARN | {"rope_theta": 1e6}},
        ),
        (
            "gemma3_text",
            {"rope_parameters": {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 99.0}}},
            {
                "rope_parameters": {
                    "full_attention": YARN | {"rope_theta": 1e6},
                    "sliding_attention": {"rope_theta": 99},
                }
            },
        ),
        (  # the original length would otherwise follow the new one
            "qwen2",
            {"rope_scaling": {"type": "yarn", "factor": 2.0}},
            {"rope_scaling": YARN | {"type": "yarn", "factor": 8.0}},
        ),
        (  # OLMo 3 spells out the usual gain, 1 + ln(factor) / 10
            "olmo3",
            {"rope_scaling": YARN | {"factor": 8.0, "attention_factor": 1.2079441541679836}},
            {"rope_scaling": YARN | {"factor": 32.0, "attention_factor": pytest.approx(1.3465735902799727)}},
        ),
    ],
)
def test_the_config_keeps_its_style_of_keys(family, stored, changed):
    settings = SIZES | {"model_type": family} | stored
    untouched = copy.deepcopy(settings)
    expected = settings | changed | {"max_position_embeddings": 4096}
    assert with_rope_factor(settings, 4) == expected
    assert with_rope_factor({"model_type": "tower", "text_config": settings}, 4)["text_config"] == expected
    assert settings == untouched


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gpt2", "n_positions": 1024}, "learned positions"),
        (SIZES | {"model_type": "opt"}, "learned positions"),
        (SIZES | {"model_type": "phi3", "rope_theta": 1e4}, "no YaRN for phi3"),
        (SIZES | helpers.PHI_OLD_ROPE | {"model_type": "phi3"}, "longrope"),
        (SIZES | {"rope_parameters": {"full_attention": {"rope_type": "proportional"}}}, "proportional"),
        (SIZES | {"model_type": "gpt_oss", "rope_theta": 1e4}, "leaves out how"),
        (SIZES | {"rope_scaling": {"type": "linear", "factor": "2"}}, "factor, '2'"),
    ],
)
def test_what_cannot_be_extended_is_refused_by_name(settings, named):
    with pytest.raises(InputError, match=f"can't extend it: .*{named}.*Leave the flag out"):
        with_rope_factor(settings, 2, "it")


def test_a_factor_that_reaches_no_layer_is_refused():
    stored = SIZES | {"model_type": "olmo3", "rope_theta": 1e4}  # both of its layers slide
    with pytest.raises(InputError, match="changes no layer"):
        families.check_extended(read_architecture(with_rope_factor(stored, 2), "it"), stored, "it")


# --- A run, and what is made of it -----------------------------------------------------------------


def test_the_export_says_so_and_has_the_runs_validation_loss(run):
    assert config_of(run / "model")["rope_parameters"]["rope_type"] == "yarn"
    assert config_of(run / "model", "tokenizer_config.json")["model_max_length"] == 4 * LENGTH
    held_out = list(helpers.prepare(helpers.parse(["--config", str(run / "config.yaml")])).val)
    assert len(held_out[0].tokens) > 2 * LENGTH
    loss = helpers.their_loss(their_model(run / "model"), held_out)
    assert helpers.curve(run, "val_loss")[-1] == pytest.approx(loss, rel=1e-5)


def test_the_adapter_and_the_checkpoint_bring_the_factor_and_the_flag_overrules_it(run, short):
    expected = logits_of(their_model(run / "model"))
    for adapter in (run / "adapter", *run.glob("checkpoints/step-*")):
        assert_same(our_logits(our_model(short, adapter), TOKENS), expected)
    plain = logits_of(peft.PeftModel.from_pretrained(their_model(short), run / "adapter"))
    assert_same(our_logits(our_model(short, run / "adapter", flags=["--model.rope-factor", 1]), TOKENS), plain)
    assert (plain - expected).abs().max() > 0.1


def test_the_adapters_card_loads_the_extended_model(run):
    assert "vLLM and llama.cpp don't read from an adapter" in (run / "adapter" / "README.md").read_text()
    assert_same(logits_of(as_its_card_says(run / "adapter")), logits_of(their_model(run / "model")))


def test_eval_and_merge_apply_the_factor_once(run, capsys):
    command(capsys, "merge", run / "adapter", "--output-dir", "merged")
    assert config_of("merged") == config_of(run / "model")
    shutil.copytree(run, "only-merged", ignore=shutil.ignore_patterns("adapter"))
    for folder in (run, "only-merged"):
        metrics = json.loads(command(capsys, "eval", folder, "--only", "val"))
        assert metrics["loss"] == pytest.approx(helpers.curve(run, "val_loss")[-1], rel=1e-5)


def test_a_merge_without_the_factor_says_so_and_has_the_bases_length(run, capsys):
    merge.main([str(run / "adapter"), "--model.rope-factor", "1", "--output-dir", "plain"], "merge")
    assert "trained under --model.rope-factor 4, and now runs under 1" in capsys.readouterr().err
    assert config_of("plain")["max_position_embeddings"] == LENGTH
    assert config_of("plain", "tokenizer_config.json")["model_max_length"] == LENGTH


def test_a_base_that_was_given_the_adapters_config_is_not_extended_again(run, short):
    base = shutil.copytree(short, Path("served").absolute())
    shutil.copy(run / "adapter" / "base_config.json", base / "config.json")
    assert_same(our_logits(our_model(base, run / "adapter"), TOKENS), logits_of(their_model(run / "model")))


def test_eval_says_once_that_a_models_own_scaling_takes_the_place_of_yarn(models, chats, capsys):
    evaluate.main(helpers.words([models("llama3"), "--data.path", chats, "--model.rope-factor", 2]), "eval")
    said = re.findall(r"Llama 3's scaling in place of YaRN.* from 8 to 16", capsys.readouterr().err)
    assert len(said) == 1


@pytest.mark.parametrize(("given", "now"), [([], "1"), (["--model.rope-factor", 3], "3.0")])
def test_another_factor_is_another_run(run, flags, given, now):
    with pytest.raises(InputError, match=f"rope-factor was 4.0, and is now {now}"):
        train_here(*flags, *given, "--resume", run, "--output-dir", "other")


@pytest.mark.slow
def test_dpos_reference_has_the_factor_in_training_and_in_eval(short, capsys):
    flags = [*task_flags("dpo"), "--model.name", short, "--model.rope-factor", 4, "--max-steps", 1, "--optim.lr", 0]
    run = train_here(*flags, "--export.what", "model", "--output-dir", "run")
    unchanged = pytest.approx(torch.tensor(2.0).log().item(), abs=1e-4)
    assert helpers.curve(run, "loss")[0] == unchanged
    assert json.loads(command(capsys, "eval", run, "--only", "val"))["loss"] == unchanged


@pytest.mark.slow
def test_generate_and_load_answer_past_the_bases_length(run, capsys):
    prompt = " ".join(helpers.WORDS * 4)
    answers = [command(capsys, "generate", run / part, "--prompt", prompt, "--max-tokens", 8) for part in ("", "model")]
    assert answers[0] == answers[1]
    assert loratrain.load(run).generate(prompt, max_tokens=8).strip() == answers[0].strip()
    with pytest.raises(InputError, match=r"takes 1 to 48\. .*rope-factor"):
        command(capsys, "generate", run, "--prompt", prompt, "--model.rope-factor", 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "task"), [("llama", "classification"), ("mistral3", "sft")])
def test_the_card_of_a_classifier_or_under_a_tower_loads_the_merged_models_equal(name, task, models):
    flags = [*task_flags(task), "--model.name", shortened(models(name), "base"), "--model.rope-factor", 4]
    run = train_here(*flags, "--max-steps", 1, "--export.what", "both", "--output-dir", "run")
    assert_same(logits_of(as_its_card_says(run / "adapter")), logits_of(as_its_card_says(run / "model")))


@pytest.mark.slow
def test_a_network_from_transformers_is_extended_too(models, flags):
    base = shortened(models("neox"), "base")
    foreign = ["--model.name", base, "--plugins", "transformers", "--model.rope-factor", 4, "--export.what", "model"]
    run = train_here(*flags, *foreign, "--output-dir", "run")
    assert config_of(run / "model")["rope_parameters"]["factor"] == 4
    held_out = helpers.prepare(helpers.parse(["--config", str(run / "config.yaml")])).val
    loss = helpers.their_loss(their_model(run / "model"), held_out)
    assert helpers.curve(run, "val_loss")[-1] == pytest.approx(loss, rel=1e-5)


@pytest.mark.services
def test_llama_cpp_computes_the_same_from_the_merged_gguf_and_from_the_adapters(run, short, capsys):
    lengths = [1, LENGTH, LENGTH + 1, len(TOKENS)]
    expected = gguf_models.their_log_probs(their_model(run / "model"), TOKENS, lengths)
    as_the_notice_says = ["--model.name", short, "--model.rope-factor", 4, "--export.gguf", "f32"]
    command(capsys, "merge", *as_the_notice_says, "--output-dir", "base")
    over_its_base = [Path("base/gguf/model-f32.gguf"), "--lora", run / "gguf" / "adapter.gguf"]
    for files in ([run / "gguf" / "model-f32.gguf"], over_its_base):
        with llama_server(*files, *EXACT) as server:
            assert (server.log_probs(TOKENS, lengths, 400) - expected).abs().max() < 2e-4


@pytest.mark.services
@pytest.mark.soak
@pytest.mark.parametrize("name", [name for name in gguf_models.FIRST if not name.startswith(REFUSED)])
def test_llama_cpp_follows_each_family(name, capsys, monkeypatch):
    base = gguf_models.save_model(name, Path("base").absolute(), monkeypatch)
    command(
        capsys, "merge", "--model.name", base, "--model.rope-factor", 4, "--export.gguf", "f32", "--output-dir", "to"
    )
    (base / "config.json").write_text(json.dumps(with_rope_factor(config_of(base), 4)))
    lengths = [1, 40, 100]
    expected = gguf_models.their_log_probs(their_model(base), TOKENS, lengths)
    with llama_server("to/gguf/model-f32.gguf", *EXACT) as server:
        error = (server.log_probs(TOKENS, lengths, 400) - expected).abs().max()
    assert error < (1e-2 if name.startswith("gemma") else 2e-4)  # llama.cpp looks GELU up in a table of fp16


# --- Rows past the model's length ------------------------------------------------------------------


def test_rows_past_the_length_are_kept_and_counted(load, short):
    rows = [*LONG_ROWS[:3], {"text": "the cat"}]
    dataset = load(rows, "--data.max-length", 500, model=short)
    assert max(dataset.train.lengths()) > 2 * LENGTH
    assert re.search(r"notice: 3 row\(s\) are longer than the model's 48 .*rope-factor 3\.", dataset.report[-1])
    extended = load(rows, "--data.max-length", 500, "--model.rope-factor", 3, model=short)
    assert extended.report[-1] == "--model.rope-factor 3 takes the model from 48 to 144 positions, by YaRN."
    assert "longer than" not in "".join(load(rows, model=short).report)


def test_a_pair_is_measured_by_each_of_its_sequences(load, short):
    pair = {"prompt": "the cat", "chosen": "yes " * 15, "rejected": "no " * 15}
    dataset = load([pair], "--task", "dpo", "--data.max-length", 500, model=short)
    assert dataset.train.lengths()[0] > LENGTH
    assert "longer than" not in "".join(dataset.report)


def test_learned_positions_and_sampling_cannot_pass_the_length(load, short, models):
    with pytest.raises(InputError, match=r"past the model's 1024 positions. Lower it"):
        load(LONG_ROWS, "--data.max-length", 2000, model=models("gpt2"))
    with pytest.raises(InputError, match="can't extend a model from scratch"):
        load(LONG_ROWS, "--model.rope-factor", 2, model="None")
    with pytest.raises(InputError, match=r"where sampling stops.*rope-factor 3"):
        helpers.prepared(*task_flags("grpo"), "--model.name", short, "--data.max-length", 100)
