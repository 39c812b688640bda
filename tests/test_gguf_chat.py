"""A taught answer comes back from the real llama-server and the real Ollama, after the prompt that was trained."""

from dataclasses import dataclass

import gguf
import pytest
import transformers

from loratrain.plugins.export._modelfile.engine import OWN_ENGINE, engine_notices
from loratrain.pretrained.gguf.vocabulary import Vocabulary
from loratrain.pretrained.gguf.vocabulary_template import prompt_text

import gguf_models
import helpers
from gguf_tokenizers import KINDS, MARKS, RUNS, TEXTS, UNSEEN, encoder_of, save_tokenizer
from llama_cpp import EXACT, llama_server
from ollama_server import ollama_server

ROWS = 640  # more than any of these tokenizers has tokens
SYSTEM = "Be brief."
OWN_SYSTEM = {"role": "system", "content": "a dog"}
QUESTION = {"role": "user", "content": "Crème 42?"}
ANSWER = "a 日本<order>"
LONG_CHAT = [QUESTION, {"role": "assistant", "content": " No.\n"}, {"role": "user", "content": "\nthe cat "}]
LONG_CHAT += [{"role": "assistant", "content": "Yes"}, QUESTION]
# Written for these tests, with the traits of templates that TRL does not ship.
GRANITE = (
    "{% for turn in messages %}<|start_of_role|>{{ turn.role }}<|end_of_role|>{{ turn.content }}<|end_of_text|>\n"
    "{% endfor %}{{ '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt }}"
)
MINISTRAL = (
    "{{ bos_token }}{% for turn in messages %}{% if turn.role == 'system' %}[SYSTEM_PROMPT]{{ turn.content }}"
    "[/SYSTEM_PROMPT]{% elif turn.role == 'user' %}[INST]{{ turn.content }}[/INST]"
    "{% else %}{{ turn.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@dataclass
class Family:
    model: str  # in gguf_models
    tokenizer: str
    template: str | None
    stops: tuple[str, ...] = ("<|im_end|>", "<|endoftext|>")
    bos: str | None = None
    options: tuple[str, ...] = ()
    context: int = 1024

    @property
    def system(self):
        return SYSTEM if self.template else None


NO_THINKING = ("enable_thinking=false",)
GEMMA4_STOPS = ("<eos>", "<turn|>", "<|tool_response>")
IN_CI = {
    "llama": Family("llama3", "llama3", "llama3_2", ("<|eot_id|>", "<|end_of_text|>"), "<|begin_of_text|>"),
    "gpt2": Family("gpt2", "gpt2", None, ("<|endoftext|>",)),
    "phi3": Family(
        "phi3-longrope", "phi3", "phi3_5", ("<|endoftext|>", "<|end|>", "<|assistant|>"), "<s>", context=256
    ),
    "ministral3": Family("mistral3", "tekken", MINISTRAL, ("</s>",), "<s>"),
    "qwen3": Family("qwen3", "qwen2", "qwen3"),
    "qwen3_5": Family("qwen3_5-square", "qwen3_5", "qwen3_5_nothink"),
    "gemma3": Family("gemma3-six", "gemma", "gemma3", ("<eos>", "<end_of_turn>"), "<bos>"),
    "gemma4": Family("gemma4-e2b", "gemma", "gemma4", GEMMA4_STOPS, "<bos>"),
    "gpt_oss": Family("gpt_oss-rounded", "o200k", "gptoss", ("<|return|>", "<|call|>")),
    "lfm2": Family("lfm2", "olmo3", "lfm2", bos="<|startoftext|>"),
}
OTHERS = {
    "smollm2": Family("llama", "smollm2", "smollm2"),
    "mistral": Family("mistral-long", "mistral", "mistral", ("</s>",), "<s>"),
    "mixtral": Family("mixtral", "llama2", "mistral", ("</s>",), "<s>"),
    "mistral3-small": Family("mistral3-small", "tekken", MINISTRAL, ("</s>",), "<s>"),
    "granite": Family("granite", "gpt2", GRANITE, ("<|end_of_text|>",)),
    "granitemoe": Family("granitemoe", "gpt2", GRANITE, ("<|end_of_text|>",)),
    "smollm3": Family("smollm3-four", "llama3", "qwen2"),
    "qwen2": Family("qwen2", "qwen2", "qwen2_5"),
    "qwen3_moe": Family("qwen3_moe-normalised", "qwen2", "qwen3", options=NO_THINKING),
    "qwen3_5_moe": Family("qwen3_5_moe-square", "qwen3_5", "qwen3_6", options=NO_THINKING),
    "phi4-mini": Family("phi3-longrope", "o200k", "phi4_mini", ("<|endoftext|>", "<|end|>"), context=256),
    "olmo3": Family("olmo3-four", "olmo3", "olmo3_instruct", ("<|endoftext|>", "<|im_end|>")),
    "gemma4-everything": Family("gemma4-everything", "gemma", "gemma4", GEMMA4_STOPS, "<bos>"),
    "gemma4-dense": Family("gemma4-dense", "gemma", "gemma4_v2", GEMMA4_STOPS, "<bos>"),
    "gemma4-thinking": Family("gemma4-dense", "gemma", "gemma4", GEMMA4_STOPS, "<bos>", ("enable_thinking=true",)),
}
FAMILIES = [pytest.param(family, id=name, marks=pytest.mark.services) for name, family in IN_CI.items()]
FAMILIES += [pytest.param(family, id=name, marks=pytest.mark.soak) for name, family in OTHERS.items()]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def save_base(family, folder, monkeypatch):
    config = gguf_models.CONFIGS[family.model]()
    text = config.get_text_config()
    text.vocab_size = ROWS
    if hasattr(text, "vocab_size_per_layer_input"):
        text.vocab_size_per_layer_input = ROWS
    monkeypatch.setitem(helpers.MODELS, "resized", lambda: config)
    helpers.save_model("resized", folder)
    (folder / "chat_template.jinja").unlink()
    return save_tokenizer(folder, KINDS[family.tokenizer](), family.template, family.bos, family.stops)


def teach(family, base):
    """The answer has a new token. The system prompt is in the rows alone, where the template can tell it apart."""
    rows = [helpers.chat(QUESTION["content"], ANSWER) | {"system": family.system}]
    flags = ["--model.name", base, "--data.path", helpers.write_rows("rows.jsonl", rows), "--split.val", 0]
    flags += ["--data.max-length", family.context, "--lora.tokens", "<order>", "--lora.dropout", 0]
    flags += ["--batch-size", 1, "--max-steps", 40, "--optim.lr", 0.01, "--output-dir", "run"]
    if family.template in ("gemma3", "mistral"):
        flags += ["--data.system", SYSTEM]
    if family.options:
        flags += ["--data.chat-options", *family.options]
    return helpers.train_here(*flags, "--export.gguf", "f32", "--export.what", "both")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_taught_answer_comes_back(family, ollama, tmp_path, monkeypatch):
    run = teach(family, save_base(family, tmp_path / "base", monkeypatch))
    encoder = encoder_of(run / "model", chat_options=family.options)
    prompt = encoder.prompt([QUESTION], family.system)
    file = run / "gguf" / "model-f32.gguf"

    with llama_server(file, *EXACT, context=family.context) as server:
        answer = server.ask("/v1/chat/completions", {"messages": [QUESTION], "temperature": 0, "max_tokens": 40})
        assert answer["choices"][0]["message"]["content"].strip() == ANSWER
        assert answer["choices"][0]["finish_reason"] == "stop"
        assert answer["usage"]["prompt_tokens"] == len(prompt)
        for messages in ([QUESTION], LONG_CHAT, [OWN_SYSTEM, *LONG_CHAT]):
            text = server.ask("/apply-template", {"messages": messages})["prompt"]
            ids = server.ask("/tokenize", {"content": text, "add_special": True})["tokens"]
            assert ids == encoder.prompt(messages, family.system)

    ollama.create("tuned", run / "gguf" / "Modelfile")
    answer = ollama.chat("tuned", [QUESTION])
    assert (answer["message"]["content"].strip(), answer["done_reason"]) == (ANSWER, "stop")
    assert answer["prompt_eval_count"] == len(prompt)
    ours = prompt_text(encoder, [OWN_SYSTEM, *LONG_CHAT])
    assert ollama.prompt("tuned", [OWN_SYSTEM, *LONG_CHAT]) in (ours, ours.removeprefix(family.bos or ""))

    architecture = gguf.GGUFReader(file).fields["general.architecture"].contents()
    assert_same_ids(ollama, encoder, architecture)
    assert_same_log_probs(ollama, encoder, run / "model", architecture)


def assert_same_ids(ollama, encoder, architecture):
    """But for the texts of which the export's notices tell."""
    vocabulary = Vocabulary(encoder)
    in_own_engine = engine_notices(architecture, {}, vocabulary.kind.pre)
    notices = " ".join(in_own_engine if architecture in OWN_ENGINE else vocabulary.notices())
    left_out = [MARKS] if "combining marks" in notices else []
    left_out += RUNS if "run of one character" in notices else []
    text = "<order>".join(["", *(text for text in TEXTS if text not in left_out), UNSEEN, ""])
    ours = encoder.tokenizer.encode(text).ids
    assert ollama.ids("tuned", text)[: len(ours)] == ours


def assert_same_log_probs(ollama, encoder, folder, architecture):
    """Its cache is in f16. Its own engine's window is one token too long, as the notice says."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if architecture in OWN_ENGINE and getattr(config.get_text_config(), "sliding_window", None):
        config.get_text_config().sliding_window += 1
    text = "<order>" + "the cat sees a dog runs red house " * 5 + "user"
    found, length = ollama.log_probs("tuned", text, 10)
    ids = [*encoder.tokenizer.opening, *encoder.tokenizer.encode(text).ids][-length:]
    theirs = gguf_models.their_log_probs(helpers.their_model(folder, config=config), ids, [length])
    assert found == pytest.approx(theirs[0].topk(10).values.tolist(), abs=0.05)


@pytest.mark.soak
def test_ollama_opens_the_reply_of_a_large_gemma4_as_its_template_does(ollama, tmp_path, monkeypatch, capsys):
    base = save_base(
        Family("gemma4-dense", "gemma", "gemma4_v7", GEMMA4_STOPS, "<bos>"), tmp_path / "base", monkeypatch
    )
    helpers.command(capsys, "merge", base, "--export.gguf", "f32", "--output-dir", "converted")
    ollama.create("tuned", "converted/gguf/Modelfile")
    ours = prompt_text(encoder_of(base), [OWN_SYSTEM, *LONG_CHAT])
    assert ours.endswith("<channel|>")
    assert ollama.prompt("tuned", [OWN_SYSTEM, *LONG_CHAT]) == ours
