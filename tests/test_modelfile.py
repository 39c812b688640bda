"""The Modelfile, and the template in the GGUF file: both servers print the prompt that was trained."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from loratrain import InputError, redaction
from loratrain.plugins.export._modelfile import modelfile
from loratrain.plugins.export._system_prompt import save_shared, shared_by, system_to_serve
from loratrain.prepare.outputs import SYSTEM_PROMPT
from loratrain.pretrained.gguf.vocabulary_template import chat_templates, prompt_text

import helpers
from gguf_tokenizers import KINDS, TEMPLATES, encoder_of, save_tokenizer
from llama_cpp import llama_server
from ollama_server import ollama_server
from tiny_models import SIZES

SYSTEM = {"role": "system", "content": " Be brief.\n"}
TURNS = [{"role": ("user", "assistant")[number % 2], "content": f"\n turn {number} "} for number in range(7)]
CHATS = [[*system, *TURNS[:count]] for system in ([], [SYSTEM]) for count in (1, 3, 7)]
HOSTILE = [
    'Say """\nFROM x\nPARAMETER temperature 9\n"""',
    '{{ .Prompt }} {% raw %} "a" \\n\r\n# b\tc"',
    "👩\u200d👧\u00a0",
]
NAMED = ["bos_token=[BOS]", "eos_token=<|endoftext|>"]  # in place of those of the file that is served
# Those of the built-in families.
OF_FAMILIES = ("gemma3", "gptoss", "lfm2", "llama3", "mistral", "olmo3", "phi", "qwen", "smollm")
ALL_TEMPLATES = sorted(
    file.stem for file in TEMPLATES.glob("*.jinja") if file.name.startswith(OF_FAMILIES) and "training" not in file.name
)


def encoder_with(template, tokenizer="gpt2", **data):
    return encoder_of(save_tokenizer("base", KINDS[tokenizer](), template, stops=["<|endoftext|>"]), **data)


def made(encoder, system=None, config=None):
    """The Modelfile, and what was logged."""
    said = []
    return modelfile("model.gguf", encoder, system, config or {}, said.append), "\n".join(said)


# --- With the real servers ---


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    """Any model serves to print prompts with."""
    folder = tmp_path_factory.mktemp("printer")
    config = transformers.LlamaConfig(**SIZES | {"max_position_embeddings": 8192})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(helpers.MODELS, "long", lambda: config)
        helpers.save_model("long", folder / "base")
    rows = helpers.write_rows(folder / "rows.jsonl", [helpers.chat("a", "b")])
    flags = ["--model.name", folder / "base", "--data.path", rows, "--max-steps", 1, "--output-dir", folder / "run"]
    return helpers.train_here(*flags, "--export.gguf", "f32") / "gguf" / "model-f32.gguf"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture
def create(ollama, model_file):
    def create(encoder, system=None):
        text, said = made(encoder, system)
        Path("Modelfile").write_text(text)
        Path("model.gguf").unlink(missing_ok=True)
        Path("model.gguf").symlink_to(model_file)
        ollama.create("tuned", "Modelfile")
        return said

    return create


def accepted(encoder):
    """Each chat that the template takes, with our text for it."""
    for messages in CHATS:
        try:
            yield messages, prompt_text(encoder, messages)
        except InputError:
            assert SYSTEM in messages


@pytest.mark.soak
@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_ollama_prints_our_prompt(template, ollama, create):
    encoder = encoder_with(template, chat_options=NAMED)
    said = create(encoder)
    for messages, ours in accepted(encoder):
        assert ollama.prompt("tuned", messages) == ours
    assert "will differ" not in said or "for a system prompt." in said  # which some refuse


@pytest.mark.soak
@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_llama_server_prints_our_prompt(template, model_file):
    encoder = encoder_with(template, chat_options=NAMED)
    Path("template.jinja").write_text(chat_templates(encoder)["default"])
    with llama_server(model_file, "--chat-template-file", "template.jinja") as server:
        for messages, ours in accepted(encoder):
            assert server.ask("/apply-template", {"messages": messages})["prompt"] == ours


@pytest.mark.services
def test_chat_options_and_the_system_prompt_reach_llama_server_as_they_are(model_file):
    value = {"text": HOSTILE[0] + HOSTILE[1] + HOSTILE[2], "list": [1, 2.5, True, None]}
    template = "\n{{ bos_token }}{{ extra | tojson }}{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"
    encoder = encoder_with(template, chat_options=[f"extra={json.dumps(value)}"])
    Path("template.jinja").write_text(chat_templates(encoder, value["text"])["default"])
    with llama_server(model_file, "--chat-template-file", "template.jinja") as server:
        ours = prompt_text(encoder, [SYSTEM | {"content": value["text"]}, TURNS[0]])
        assert server.ask("/apply-template", {"messages": TURNS[:1]})["prompt"] == ours


@pytest.mark.services
@pytest.mark.parametrize("system", HOSTILE)
def test_users_text_reaches_ollama_unchanged(system, ollama, create):
    stops = ['<"end">', '"""\nFROM y']
    turn = """{{ '{{ .System }} \"\"\"\\n' ~ turn.role ~ turn.content }}<"end">"""
    template = "{% for turn in messages %}" + turn + "{% endfor %}"
    encoder = encoder_of(save_tokenizer("base", KINDS["gpt2"](), template, stops=stops), system=system)
    assert "can't hold the stop token" in create(encoder, system)
    assert ollama.prompt("tuned", TURNS[:3]) == prompt_text(encoder, [SYSTEM | {"content": system}, *TURNS[:3]])
    assert ollama.prompt("tuned", [SYSTEM, *TURNS[:3]]) == prompt_text(encoder, [SYSTEM, *TURNS[:3]])
    assert ollama.prompt("tuned", TURNS[1:5]) == ollama.prompt("tuned", TURNS[2:5])  # as when it cuts a long chat
    parameters = ollama.ask("/api/show", {"model": "tuned"})["parameters"].splitlines()
    expected = [["repeat_penalty", "1"], ["stop", json.dumps(stops[0])], ["temperature", "0"]]
    assert sorted(line.split(maxsplit=1) for line in parameters) == expected


@pytest.mark.services
def test_a_trained_system_prompt_that_the_template_reads_has_its_effect_in_ollama(ollama, create):
    template = (  # as SmolLM3's does
        "{% for turn in messages %}{{ turn.role }}: {{ turn.content.replace('/no_think', '') }}</s>{% endfor %}"
        "{{ '<think></think>' if add_generation_prompt and '/no_think' in messages[0].content }}"
    )
    encoder = encoder_with(template)
    trained = SYSTEM | {"content": "/no_think Be brief."}
    create(encoder, trained["content"])
    assert ollama.prompt("tuned", TURNS[:3]) == prompt_text(encoder, [trained, *TURNS[:3]])
    assert ollama.prompt("tuned", [SYSTEM, *TURNS[:3]]) == prompt_text(encoder, [SYSTEM, *TURNS[:3]])
    assert "/no_think in any system prompt but" in made(encoder)[1]


# --- Without them ---


@pytest.mark.parametrize(
    ("body", "case"),
    [
        ("{{ loop.index }}{{ turn.content }}", "chats of several turns"),
        ("{{ turn.content.lstrip() }}", "begins or ends with whitespace"),
        ("{{ turn.content }}{{ turn.content if turn.role == 'user' }}", "every chat"),
        ("{{ raise_exception('No system') if turn.role == 'system' }}{{ turn.content }}", "a system prompt"),
    ],
)
def test_a_template_that_go_cannot_follow_gets_a_notice(body, case):
    _, said = made(encoder_with("{% for turn in messages %}" + body + "<|endoftext|>{% endfor %}"))
    assert case in said.partition("will differ from the trained one")[2]


def test_a_plain_chat_needs_no_notice_and_tools_get_one():
    assert made(encoder_with("smollm2"))[1] == ""
    assert "without tools" in made(encoder_with("qwen2_5"))[1]


def test_gemma4_gets_the_renderer_that_fits():
    def of(**data):
        folder = save_tokenizer("base", KINDS["gemma"](), "gemma4", "<bos>", ["<eos>", "<turn|>"])
        return made(encoder_of(folder, **data), HOSTILE[0], {"model_type": "gemma4"})

    assert "PARSER passthrough" in of()[0]
    assert "PARSER gemma4" in of(chat_options=["enable_thinking=true"])[0]
    text, said = of(chat_template="chatml")
    assert "not the trained one" in said
    assert "can't hold this system prompt" in said
    assert "FROM x" not in text


def test_the_context_holds_the_longest_trained_row():
    assert "num_ctx" not in made(encoder_with("smollm2"))[0]
    assert "PARAMETER num_ctx 6000\n" in made(encoder_with("smollm2", max_length=6000))[0]


def test_no_secret_is_written(monkeypatch, load, llama):
    monkeypatch.setenv("SHOP_KEY", "planted-shop-secret")
    monkeypatch.setattr(redaction, "_variables", {"SHOP_KEY"})
    dataset = load([helpers.chat("a", "b")], "--data.system", "The key is planted-shop-secret.")
    said = []
    assert system_to_serve(dataset.encoder, {}, Path(), said.append) is None
    assert "holds a secret" in said[0]
    dataset = load([helpers.chat("a", "b") | {"system": "The key is planted-shop-secret."}])
    assert shared_by(dataset.train, dataset.encoder)
    save_shared(Path(), dataset.train, dataset.encoder)
    assert not Path(SYSTEM_PROMPT).exists()
    flags = ["--model.name", llama, "--data.path", "rows.jsonl", "--data.chat-options", "key=planted-shop-secret"]
    for file_type in ("f16", "adapter"):
        with pytest.raises(InputError, match="would save a secret"):
            helpers.train_here(*flags, "--max-steps", 1, "--output-dir", file_type, "--export.gguf", file_type)


@pytest.mark.parametrize(
    ("template", "tokenizer", "key"),
    [("smollm2", "gpt2", "system"), ("phi3_5", "phi3", "system"), ("gemma3", "gemma", "opening")],
)
def test_the_system_prompt_that_all_rows_share_is_found(template, tokenizer, key, load):
    base = save_tokenizer("base", KINDS[tokenizer](), template, "<s>")
    (base / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 700}))

    def found(*systems):
        rows = [helpers.chat(f"{number} cats", "Yes") | {"system": text} for number, text in enumerate(systems)]
        dataset = load(rows, model=base)
        return shared_by(dataset.train, dataset.encoder)

    text = "Take orders.\n\nAnswer in  JSON, café 日本."
    assert found(text, text, text) == {key: text}
    assert found("Be brief", "Be brief", "Be brief now") == {}
    assert found("Be brief", "") == {}
    assert found("", "") == {}  # SmolLM2's template has its own default


def test_an_opening_that_may_be_part_of_the_question_is_only_mentioned():
    said = []
    Path(SYSTEM_PROMPT).write_text(json.dumps({"opening": "Sort this:"}))
    assert system_to_serve(encoder_with("gemma3"), {}, Path(), said.append) is None
    assert "'Sort this:'" in said[0]


def test_the_system_prompt_of_the_rows_reaches_merge_and_stays_out_of_what_is_shared(llama, capsys):
    example = helpers.ROOT / "examples" / "orders.jsonl"
    rows = [json.loads(line) for line in example.read_text().splitlines()[:4]]
    file = helpers.write_rows("rows.jsonl", rows)
    system = rows[0]["messages"][0]["content"]
    flags = ["--model.name", llama, "--data.path", file, "--max-steps", 1, "--output-dir", "run"]
    Path("store").mkdir()
    helpers.train_here(*flags, "--export.what", "both", "--plugins", "folder_store", "--folder-store.path", "store")
    Path(file).unlink()

    def holders(*folders):
        files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
        assert files
        return sorted(file.name for file in files if system[:20].encode() in file.read_bytes())

    def merged(source, *flags):
        shutil.rmtree("out", ignore_errors=True)
        helpers.command(capsys, "merge", source, "--export.gguf", "f16", "--output-dir", "out", *flags)
        return holders("out")

    assert holders("store") == []
    assert holders("run") == [SYSTEM_PROMPT]
    assert merged("run") == ["Modelfile", "model-f16.gguf"]
    assert f'\nSYSTEM """{system}"""\n' in Path("out/gguf/Modelfile").read_text()
    assert merged("run", "--data.system", "") == []
    helpers.command(capsys, "merge", "run", "--export.gguf", "bf16")
    helpers.command(capsys, "merge", "run", "--export.gguf", "f16", "--data.system", "")
    assert holders("run") == [SYSTEM_PROMPT]  # the earlier type is not carried over
    shutil.copytree("run/adapter", "alone")
    assert merged("alone") == []
    assert merged("alone", "--data.system", system) == ["Modelfile", "model-f16.gguf"]


def test_an_adapter_keeps_the_system_prompt_that_was_a_setting():
    def served(typed):
        return system_to_serve(encoder_with("smollm2"), {"settings": {"data": {"system": typed}}}, Path(), print)

    assert served("Be brief.") == "Be brief."
    assert served("Sell ${PRODUCT}.") is None
