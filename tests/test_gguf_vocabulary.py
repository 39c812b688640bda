"""The tokenizer in a GGUF file: the real llama.cpp gives our token ids, and what it can't do is refused."""

import json
import re
import subprocess
from pathlib import Path

import gguf
import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from loratrain import InputError
from loratrain.prepare.scratch import byte_tokenizer
from loratrain.pretrained.gguf import vocabulary_kinds
from loratrain.pretrained.gguf.vocabulary import Vocabulary, add_vocabulary

from gguf_tokenizers import (
    KINDS,
    MARKS,
    O200K,
    TEXTS,
    UNSEEN,
    WHOLE_WORDS,
    byte_level,
    encoder_of,
    save_tokenizer,
    sentencepiece,
    split_by,
)
from helpers import SMOL

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
ADDED = ["<order>", "größe 大"]
TEMPLATES = {"llama2": "mistral", "mistral": "mistral_v3", "phi3": "phi3", "gemma": "gemma3"}


def written(encoder, spare_rows=3, name="tuned", pre=None):
    """A file with the vocabulary alone."""
    writer = gguf.GGUFWriter("vocabulary.gguf", "llama")
    writer.add_name(name)
    add_vocabulary(writer, encoder, encoder.tokenizer.backend.get_vocab_size() + spare_rows)
    if pre:
        writer.add_tokenizer_pre(pre)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Path("vocabulary.gguf")


def keys(file):
    return {
        key.removeprefix("tokenizer.ggml."): field.contents() for key, field in gguf.GGUFReader(file).fields.items()
    }


def their_ids(file, text, *flags):
    command = ["llama-tokenize", "-m", file, "--stdin", "--ids", "--no-escape", "--log-disable", *flags]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def chat_text(encoder):
    """Every sample, as a message or beside an added token, but for those of which a notice tells."""
    notices = " ".join(Vocabulary(encoder).notices())
    texts = ["No." if text == MARKS and "combining marks" in notices else text for text in TEXTS]
    space = "" if "whitespace beside" in notices else " "
    texts += ["No.", f"{UNSEEN} unmerged {ADDED[0]}a{ADDED[1]}{space}b {ADDED[0]}{ADDED[0]}."]
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return encoder.template.render(turns, prompt=True)


def of_kind(kind):
    stops = ["<|endoftext|>", "<|end|>"] if kind == "phi3" else ["</s>"]
    folder = save_tokenizer(kind, KINDS[kind](), TEMPLATES.get(kind, "smollm2"), "<s>", stops)
    return encoder_of(folder, ADDED)


@pytest.mark.services
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_our_ids(kind):
    encoder = of_kind(kind)
    text = chat_text(encoder)
    # Such a name would make llama.cpp drop whitespace, or fail.
    file = written(encoder, name="tuned" if kind == "phi3" else "Phi-3-like")
    assert their_ids(file, text, "--no-bos") == encoder.tokenizer.encode(text).ids


@pytest.mark.services
@pytest.mark.parametrize(
    ("kind", "template", "tokens", "settings"),
    [
        ("olmo3", "phi4", ["<|im_start|>", "<|im_sep|>", "<|im_end|>"], {"lstrip": True, "rstrip": True}),
        ("o200k", "phi4_mini", ["<|user|>", "<|assistant|>", "<|end|>"], {"rstrip": True}),
        ("olmo3", "lfm2", ["def", "McDonald"], {"normalized": True}),  # plain words
    ],
)
def test_added_tokens_with_settings_of_their_own(kind, template, tokens, settings):
    tokenizer = KINDS[kind]()
    tokenizer.add_tokens([AddedToken(token, **settings) for token in tokens])
    encoder = encoder_of(save_tokenizer("base", tokenizer, template))
    assert any("whitespace beside" in notice for notice in Vocabulary(encoder).notices()) == ("rstrip" in settings)
    text = encoder.template.render([{"role": "user", "content": f"{TEXTS[-1]} {UNSEEN}"}], prompt=True)
    assert their_ids(written(encoder), text, "--no-bos") == encoder.tokenizer.encode(text).ids


@pytest.mark.soak
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in TEMPLATES])
def test_the_samples_tell_every_other_name_from_the_right_one(kind):
    encoder = of_kind(kind)
    text = chat_text(encoder)
    names = [other.pre for other in vocabulary_kinds.BYTE_LEVEL]
    ours = encoder.tokenizer.encode(text).ids
    fitting = [name for name in names if their_ids(written(encoder, pre=name), text, "--no-bos") == ours]
    assert fitting == [keys(written(encoder))["pre"]]


@pytest.mark.services
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2", pytest.param(SMOLLM3, marks=pytest.mark.soak)])
def test_llama_cpp_gives_the_ids_of_real_tokenizers(name):
    encoder = encoder_of(name, ADDED, chat_template="chatml")
    text = chat_text(encoder) + (Path(__file__).parents[1] / "docs" / "data.md").read_text()
    assert their_ids(written(encoder), text) == encoder.tokenizer.encode(text).ids


@pytest.mark.services
@pytest.mark.parametrize("make", [KINDS["llama2"], KINDS["mistral"], KINDS["llama3"], byte_tokenizer])
def test_without_a_template_plain_text_opens_as_in_training(make):
    encoder = encoder_of(save_tokenizer("base", make(), bos="<s>"))
    assert their_ids(written(encoder), TEXTS[0]) == encoder.prompt([{"role": "user", "content": TEXTS[0]}])


@pytest.mark.services
def test_every_stop_token_ends_generation():
    stops = [f"<stop {number}>" for number in range(6)]
    encoder = encoder_of(save_tokenizer("base", KINDS["gpt2"](), stops=stops))
    command = ["llama-tokenize", "-m", written(encoder), "-p", "a", "--ids"]
    log = subprocess.run(command, capture_output=True, errors="replace", check=True).stderr
    assert sorted(re.findall(r"EOG token += \d+ '(.*)'", log)) == stops


def test_types_padding_and_special_ids():
    folder = save_tokenizer("base", KINDS["gemma"](), "gemma3", "<bos>", ["<eos>", "<end_of_turn>"])
    encoder = encoder_of(folder, ADDED)
    found = keys(written(encoder))
    types = {token: gguf.TokenType(kind).name for token, kind in zip(found["tokens"], found["token_type"], strict=True)}
    assert len(types) == len(found["scores"]) == encoder.tokenizer.backend.get_vocab_size() + 3
    expected = {"<start_of_turn>": "CONTROL", "<eos>": "CONTROL", "<order>": "USER_DEFINED", "<0x0A>": "BYTE"}
    expected |= {"▁▁": "NORMAL", "\n\n": "NORMAL", found["tokens"][-1]: "UNUSED"}
    assert {token: types[token] for token in expected} == expected
    named = [found["tokens"][found[f"{key}_token_id"]] for key in ("bos", "eos", "eot")]
    assert named == ["<bos>", "<eos>", "<end_of_turn>"]
    assert found["add_bos_token"]
    assert not keys(written(encoder_of(folder, chat_template="chatml")))["add_bos_token"]  # it prints none


def unigram():
    return tokenizers.Tokenizer(tokenizers.models.Unigram([("<unk>", 0), ("a", -1)], 0))


def stripping():
    tokenizer = KINDS["qwen2"]()
    tokenizer.add_special_tokens([AddedToken("<|im_end|>", rstrip=True)])
    return tokenizer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (unigram, "type Unigram"),
        (lambda: byte_level(split_by(O200K.replace("{1,3}", "{1,2}"))), "a rule of its own"),
        (lambda: byte_level(split_by(O200K, "merged_with_next")), "pre-tokenizer Split"),
        (lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True)), "add_prefix_space"),
        (lambda: byte_level(WHOLE_WORDS, normalizer=normalizers.Lowercase()), "normalizer Lowercase"),
        (lambda: byte_level(pre_tokenizers.Whitespace()), "no byte fallback"),
        (lambda: sentencepiece(pre_tokenizer=pre_tokenizers.Metaspace()), "pre-tokenizer Metaspace"),
        (stripping, "spaces beside"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(make, reason):
    encoder = encoder_of(save_tokenizer("base", make(), "smollm2"))
    with pytest.raises(InputError, match=f"--export.gguf: the tokenizer .*{reason}.*--export.what model"):
        Vocabulary(encoder)


@pytest.mark.parametrize(
    ("make", "stops", "expected"),
    [
        (KINDS["llama3"], 6, []),
        (KINDS["llama3"], 7, ["may not stop"]),
        (KINDS["qwen2"], 1, ["NFC"]),
        (KINDS["o200k"], 1, ["combining marks"]),
        (lambda: byte_level(WHOLE_WORDS, ignore_merges=True, unmerged=True), 1, ["1 word(s)"]),
        (KINDS["phi3"], 1, ["whitespace beside '</s>'"]),
    ],
)
def test_what_will_differ_gets_a_notice(make, stops, expected):
    encoder = encoder_of(save_tokenizer("base", make(), stops=[f"<stop {number}>" for number in range(stops)]))
    notices = Vocabulary(encoder).notices()
    assert len(notices) == len(expected)
    assert all(words in notice for words, notice in zip(expected, notices, strict=True))
