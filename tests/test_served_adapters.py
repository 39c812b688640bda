"""Exports as inference servers and converters read them, which is more simply than PEFT and transformers do."""

import json
import math
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers
from test_peft_adapters import TOKENS, assert_same_logits, make, theirs

from loratrain.prepare.hub import Repository
from loratrain.prepare.tokenizer import Tokenizer

from helpers import command, our_logits, our_model, result, train_here

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

PIECES = b"\x0a\x07 stands for a SentencePiece model, which is carried and never read"


def read(*parts):
    return json.loads(Path(*parts).read_text())


@pytest.mark.parametrize(("family", "expert_rank"), [("llama", None), ("qwen3_moe", 3)])
def test_alpha_over_r_is_the_scale_that_rslora_trained_with(models, tiny, capsys, family, expert_rank):
    flags = ["--lora.r", 8, "--lora.alpha", 5, "--lora.rslora", "--model.name", models(family), "--max-steps", 1]
    run = train_here(*tiny, *flags, *(["--lora.expert-r", expert_rank] if expert_rank else []))
    for folder in (run / "adapter", *run.glob("checkpoints/step-*")):
        settings = read(folder, "adapter_config.json")
        assert not settings["use_rslora"]
        assert settings["lora_alpha"] / settings["r"] == pytest.approx(5 / math.sqrt(8))
        assert settings["alpha_pattern"].keys() == settings["rank_pattern"].keys()
        for alpha in settings["alpha_pattern"].values():
            assert alpha / expert_rank == pytest.approx(5 / math.sqrt(8))
    assert "vLLM" not in capsys.readouterr().out + (run / "adapter/README.md").read_text()


def test_ranks_and_alphas_by_pattern_keep_their_scales_and_get_a_notice(models, tiny, capsys):
    base, size, flags = make(models, "patterns rslora")
    run = train_here(*tiny, *flags, "--max-steps", 1, "--optim.lr", 1e-9)
    assert not read(run, "adapter/adapter_config.json")["use_rslora"]
    for model in (theirs(base, size, "start"), theirs(base, size, run / "adapter")):
        assert_same_logits(our_logits(our_model(base, run / "adapter"), TOKENS), model, TOKENS)
    assert "layers differ in scale" in capsys.readouterr().out


def test_a_checkpoint_that_says_use_rslora_resumes_and_is_exported_without(tiny, monkeypatch):
    flags = [*tiny, "--lora.r", 4, "--lora.alpha", 5, "--lora.rslora"]
    with monkeypatch.context() as released:
        released.setattr("loratrain.pretrained.network.with_plain_alphas", lambda adapter: adapter)
        run = train_here(*flags)
    assert read(run, "checkpoints", sorted(run.glob("checkpoints/step-*"))[-1].name, "adapter_config.json")[
        "use_rslora"
    ]
    shutil.rmtree(run / "adapter")
    settings = read(train_here(*flags), "adapter/adapter_config.json")
    assert (settings["use_rslora"], settings["lora_alpha"]) == (False, 10)
    assert result(train_here(*flags, "--max-steps", 4))["step"] == 4


@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        ("--lora.tokens <new>", "has trained token rows:", "which `loratrain merge"),
        ("--lora.full-modules norm --export.what both", "has whole modules:", "run/model.\n"),
    ],
)
def test_what_servers_refuse_is_said_at_export(tiny, capsys, flags, cause, remedy):
    run = train_here(*tiny, "--max-steps", 1, *flags.split())
    (notice,) = [line + "\n" for line in capsys.readouterr().out.splitlines() if "vLLM and llama.cpp refuse" in line]
    assert cause in notice
    assert remedy in notice
    assert cause in (run / "adapter/README.md").read_text()


def test_tokenizer_model_goes_along_with_the_tokens_that_it_lacks(tiny, llama, capsys):
    base = Path(shutil.copytree(llama, "base"))
    (base / "tokenizer.model").write_bytes(PIECES)
    run = train_here(*tiny, "--model.name", base, "--max-steps", 1, "--lora.tokens", "<new>", "--export.what", "both")
    (run / "adapter/tokenizer.model").rename("carried")  # as in an adapter from elsewhere
    command(capsys, "merge", run / "adapter", "--output-dir", "later")
    assert Path("carried").read_bytes() == PIECES
    for folder in (run / "model", Path("later")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        new = tokenizer.convert_tokens_to_ids("<new>")
        assert (folder / "tokenizer.model").read_bytes() == PIECES
        assert read(folder, "added_tokens.json") == {"<new>": new}
        listed = read(folder, "tokenizer_config.json")["added_tokens_decoder"]
        assert {
            int(id): tokenizers.AddedToken(**token) for id, token in listed.items()
        } == tokenizer.added_tokens_decoder


def test_another_tokenizer_does_not_get_the_bases_tokenizer_model(llama):
    base, other = Path(shutil.copytree(llama, "base")), Path(shutil.copytree(llama, "other"))
    (base / "tokenizer.model").write_bytes(PIECES)
    settings = read(other, "tokenizer.json")
    settings["model"]["vocab"]["unheard"] = len(settings["model"]["vocab"])
    (other / "tokenizer.json").write_text(json.dumps(settings))
    assert Tokenizer(Repository("base", ""), Repository("other", "")).sentencepiece_file is None


def test_tokenizer_model_comes_from_the_hub_and_a_cached_model_does_without(llama, hub, pauses, capsys):
    files = {file.name: file.read_bytes() for file in llama.iterdir()}
    with_pieces = read(llama, "tokenizer.json") | {"decoder": {"type": "ByteFallback"}}
    hub.publish("me/model", files | {"tokenizer.json": json.dumps(with_pieces).encode(), "tokenizer.model": PIECES})
    first, second = (Tokenizer(Repository("me/model", "--model.name")) for _ in range(2))
    hub.down = True
    assert first.sentencepiece_file is None
    assert "goes without tokenizer.model" in capsys.readouterr().err
    hub.down = False
    assert second.sentencepiece_file.read_bytes() == PIECES


@pytest.mark.parametrize("templates", [{"default": "{{ 'é' }}"}, {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}])
def test_the_template_is_in_tokenizer_config_too(llama, templates):
    folder = Path("saved")
    folder.mkdir()
    Tokenizer(Repository(str(llama), "")).save(folder, templates)
    expected = templates if len(templates) > 1 else templates["default"]
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == expected
    for file in folder.rglob("*.jinja"):
        file.unlink()
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == expected
