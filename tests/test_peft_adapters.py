"""Adapters from PEFT that go beyond the blocks' linear layers, or give those ranks of their own."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_lora import SETTINGS, train_plainly

from loratrain import InputError, data

from helpers import (
    MISHAP,
    assert_same_run,
    chat,
    command,
    curve,
    example,
    many_runs,
    our_logits,
    our_model,
    prepared,
    result,
    save_adapter,
    their_model,
    tiny_tokenizer,
    train_here,
    write_rows,
)
from objectives import task_flags

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TIED, UNTIED = "llama", "llama3"
TABLES = ["embed_tokens", "lm_head"]
TOKENS = [2, 1, 5, 6, 7, 389, *range(20, 50), 5, 1]
PATTERNS = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "up_proj", "lm_head"],
    "rank_pattern": {"^model.layers.0.self_attn.q_proj": 2, "[qk]_proj": 7, "proj": 1, "lm_head": 3},
    "alpha_pattern": {r"1\.self_attn\..*": 30, "k_proj": 21, "up_proj": 2.5},
}
# The base, the size that it is given first, and PEFT's options.
CASES = {
    "patterns": (UNTIED, None, PATTERNS),
    "patterns rslora": (TIED, None, PATTERNS | {"use_rslora": True}),
    "head": (TIED, None, {"target_modules": ["lm_head"]}),
    "embedding": (TIED, None, {"target_modules": ["embed_tokens"]}),
    "both": (TIED, 404, {"target_modules": ["q_proj", *TABLES]}),
    "both untied": (UNTIED, 404, {"target_modules": TABLES}),
    "both as one": (TIED, None, {"target_modules": TABLES, "ensure_weight_tying": True}),
    "scaled embedding": ("gemma3", None, {"target_modules": TABLES}),
    "pad token": ("phi3", None, {"target_modules": TABLES}),
    "gpt2": ("gpt2", None, {"target_modules": ["wte", "wpe", "lm_head"]}),
    "grown": (TIED, 404, {}),
    "grown untied": (UNTIED, 404, {}),
    "shrunk": (UNTIED, 390, {}),
    "whole": (TIED, 404, {"modules_to_save": TABLES}),
    "whole as one": (TIED, 404, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "whole head": (TIED, 404, {"modules_to_save": ["lm_head"]}),
    "whole embedding": (TIED, None, {"modules_to_save": ["embed_tokens"]}),
    "whole head, adapted embedding": (TIED, None, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "rows": (TIED, 404, {"trainable_token_indices": [401, 5]}),
    "rows untied": (UNTIED, 404, {"trainable_token_indices": [401, 5]}),
    "rows apart": (TIED, None, {"trainable_token_indices": {"embed_tokens": [5, 2], "lm_head": [3, 6, 7]}}),
    "rows of the head": (TIED, None, {"trainable_token_indices": {"lm_head": [3, 6]}}),
    "rows, adapted head": (TIED, None, {"target_modules": ["lm_head"], "trainable_token_indices": [5, 2]}),
    "foreign": ("neox", 404, {"target_modules": ["dense", "embed_in", "lm_head"], "rank_pattern": {"dense": 2}}),
    "foreign tied": ("gemma2", None, {"target_modules": TABLES}),
    "foreign rows": ("gemma2", 404, {"trainable_token_indices": [401, 5]}),
}
QUICK = ["patterns", "both", "both as one", "shrunk", "whole", "rows untied"]
TRAINED = ["patterns", "both untied", "both as one", "gpt2", "shrunk", "whole", "rows apart", "foreign tied"]


def resized(folder, size):
    model = their_model(folder)
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    return model


def theirs(folder, size, adapter):
    return peft.PeftModel.from_pretrained(resized(folder, size), adapter, is_trainable=True).eval()


def make(models, case, folder="start"):
    """Returns the base's folder, its size, and the flags that load the adapter."""
    name, size, options = copy.deepcopy(CASES[case])  # PEFT changes its lists
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(resized(models(name), size), peft.LoraConfig(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models(TIED))
    if (size or 0) > 400:
        tokenizer.add_tokens([f"<new{number}>" for number in range(size - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    plugins = ["--plugins", "transformers"] if case.startswith("foreign") else []
    return models(name), size, ["--model.name", models(name), "--model.adapter", folder, *plugins]


def assert_same_logits(ours, model, tokens):
    with torch.no_grad():
        torch.testing.assert_close(ours, model(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in CASES])
def test_logits_and_gradients_equal_peft(models, case):
    base, size, flags = make(models, case)
    tokens = [*TOKENS, 401, 403, 9] if (size or 0) > 400 else TOKENS
    model, reference = our_model(base, "start", flags=flags), theirs(base, size, "start")
    assert_same_logits(our_logits(model, tokens), reference, tokens)

    (-model.train()(data.pack([example(tokens)])).mean()).backward()
    reference(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.backward()
    # PEFT ties two adapters as two parameters over one memory, each with a part of the gradient.
    by_memory = {}
    for weight in reference.parameters():
        if weight.requires_grad:
            by_memory[weight.data_ptr()] = weight.grad + (
                by_memory[weight.data_ptr()].T if weight.data_ptr() in by_memory else 0
            )
    ours = sorted(weight.grad.norm().item() for weight in model.parameters() if weight.requires_grad)
    assert ours == pytest.approx(sorted(grad.norm().item() for grad in by_memory.values()), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", TRAINED)
def test_it_trains_as_in_peft_resumes_goes_back_there_and_merges(models, chats, case):
    base, size, flags = make(models, case)
    flags += ["--data.path", chats]
    more = [*SETTINGS.split(), "--export.what", "both", "--plugins", MISHAP]
    assert result(train_here(*flags, *more, "--mishap.step", 4))["status"] == "preempted"
    run = train_here(*flags, *more)
    if case != "both as one":  # where PEFT's optimizer makes two steps on one memory
        losses, norms = train_plainly(theirs(base, size, "start"), list(prepared(*flags).train))
        assert curve(run, "loss") == pytest.approx(losses, rel=1e-4)
        assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)

    tokens = [*TOKENS, 401, 403, 9] if (size or 0) > 400 else TOKENS
    before = our_logits(our_model(base, flags=flags), tokens)
    shutil.rmtree("start")
    ours = our_logits(our_model(base, flags=[*flags, "--model.adapter", run / "adapter"]), tokens)
    assert not torch.allclose(ours, before, atol=1e-2)
    assert_same_logits(ours, theirs(base, size, run / "adapter"), tokens)
    merged = their_model(run / "model")
    assert_same_logits(ours, merged, tokens)
    is_tied = torch.equal(merged.get_input_embeddings().weight, merged.get_output_embeddings().weight)
    assert json.loads((run / "model" / "config.json").read_text())["tie_word_embeddings"] == is_tied


@pytest.mark.slow
def test_added_tokens_are_trained_on_and_merged_from_a_file_in_bf16(models, capsys):
    _, _, flags = make(models, "grown untied")
    file = Path("start/adapter_model.safetensors")
    save_file({key: values.bfloat16() for key, values in load_file(file).items()}, file)
    last = transformers.AutoTokenizer.from_pretrained("start").convert_ids_to_tokens(403)
    flags += ["--data.path", write_rows("rows.jsonl", [chat("a", f"b{last}")]), "--split.val", 0]
    assert 403 in prepared(*flags).train[0].tokens
    run = train_here(*flags)
    command(capsys, "merge", run, "--export.dtype", "fp32")
    reference = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    assert_same_logits(our_logits(our_model(run / "model"), [403, 5]), reference, [403, 5])


def test_added_rows_without_their_tokenizer_get_a_warning(models, capsys):
    base, _, _ = make(models, "grown")
    our_model(base, "start")
    assert "warning: --model.adapter" not in capsys.readouterr().err
    tiny_tokenizer().save_pretrained("start")
    our_model(base, "start")
    assert "made for 404 tokens, and the tokenizer has none beyond the base's 400" in capsys.readouterr().err


def test_added_rows_that_peft_did_not_save_get_a_warning(models, capsys):
    base = models(UNTIED)
    model = peft.get_peft_model(resized(base, 404), peft.LoraConfig(target_modules=["lm_head"]))
    model.save_pretrained("start")
    table = our_model(base, "start").embedding.weight
    assert "lacks the added tokens' rows of model.embed_tokens" in capsys.readouterr().err
    torch.testing.assert_close(table[403], table[:400].mean(0))


def test_an_adapted_head_drops_its_inputs_only_in_training(models):
    base, _, _ = make(models, "head")
    batch = data.pack([example(TOKENS)])
    plain, dropping = our_model(base, "start", fast=False), our_model(base, "start", dropout=0.5)
    torch.testing.assert_close(dropping.eval()(batch), plain.train()(batch))
    assert not torch.allclose(dropping.train()(batch), plain(batch), atol=1e-2)


def test_a_classifier_takes_all_but_the_head(models):
    _, _, flags = make(models, "both")
    run = train_here(*task_flags("classification"), *flags, "--max-steps", 1, "--optim.lr", 1e-9)
    start, exported = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("start", run / "adapter"))
    del exported["base_model.model.score.weight"]
    torch.testing.assert_close(exported, {key: values for key, values in start.items() if "lm_head" not in key})


@pytest.mark.slow
@pytest.mark.parametrize("change", ["table", "alpha_pattern"])
def test_a_resume_from_a_changed_adapter_is_refused(models, tiny, change):
    flags = [*tiny, *make(models, "grown")[2]]
    train_here(*flags, "--max-steps", 1)
    weights = load_file("start/adapter_model.safetensors")
    if change == "table":
        changed = {key: values if "lora_" in key else values * 2 for key, values in weights.items()}
        save_file(changed, "start/adapter_model.safetensors")
    else:
        edit_settings("start", alpha_pattern={"q_proj": 1})
    with pytest.raises(InputError, match="adapter differs"):
        train_here(*flags)


@pytest.mark.slow
def test_a_run_that_began_with_a_tied_pair_goes_on_so(models, tiny, capsys):
    """The first release kept the pair tied whatever the settings said, as it is here with ensure_weight_tying."""
    save_adapter(models(TIED), "start", modules_to_save=list(TABLES), ensure_weight_tying=True)
    flags = [*tiny, "--model.adapter", "start", "--plugins", MISHAP]
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    train_here(*flags, "--mishap.step", 2)
    edit_settings("start", modules_to_save=TABLES, ensure_weight_tying=False)
    assert_same_run(train_here(*flags), unbroken)
    assert "A new run trains them as PEFT does" in capsys.readouterr().out
    assert curve(train_here(*flags, "--fresh"), "grad_norm") != curve(unbroken, "grad_norm")


def edit_settings(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"target_parameters": ["mlp.up_proj.weight"]}, "target_parameters"),
        ({"of_a_later_peft": 0.5}, "of_a_later_peft"),
        ({"init_lora_weights": "mica"}, "mica"),
        ({"r": 0}, "r = 0"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"rank_pattern": {"(q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern"),
        ({"rank_pattern": {"q_proj": 2}}, "q_proj.lora_A.weight is missing or does not fit"),
        ({"trainable_token_indices": [-1]}, "trainable_token_indices"),
        ({"trainable_token_indices": "all"}, "trainable_token_indices"),
        ({"modules_to_save": "lm_head"}, "modules_to_save"),
        ({"ensure_weight_tying": True}, "head that differs from its embedding"),
    ],
)
def test_settings_that_we_lack_or_that_do_not_fit_are_refused_by_name(models, both, changes, message):
    edit_settings(shutil.copytree(both, "start"), **changes)
    with pytest.raises(InputError, match=message):
        our_model(models(TIED), "start")


@pytest.fixture(scope="module")
def both(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    make(models, "both", folder)
    return folder


@pytest.mark.slow
def test_on_two_ranks_under_each_backend(models, chats, tmp_path):
    backends = {"both": "fsdp", "both as one": "fsdp", "whole head, adapted embedding": "fsdp", "patterns": "zero3"}
    runs, plan = {}, []
    for number, (case, backend) in enumerate(backends.items()):
        base, size, flags = make(models, case, tmp_path / f"start-{number}")
        flags += ["--data.path", chats, *SETTINGS.split(), "--max-steps", 4, "--plugins", MISHAP]
        runs[tmp_path / f"run-{number}"] = base, size, train_here(*flags, "--output-dir", f"alone-{number}")
        flags += ["--backend", "deepspeed", "--deepspeed.stage", 3] if backend == "zero3" else ["--backend", backend]
        flags += ["--output-dir", f"run-{number}", "--export.what", "both"]
        plan += [[*flags, "--mishap.step", 2], flags]
    many_runs(2, tmp_path, plan)
    for run, (base, size, alone) in runs.items():
        for name in ("loss", "grad_norm"):
            assert curve(run, name) == pytest.approx(curve(alone, name), rel=1e-4), run
        with torch.no_grad():
            merged = their_model(run / "model")(torch.tensor([TOKENS])).logits[0]
        assert_same_logits(merged, theirs(base, size, run / "adapter"), TOKENS)
