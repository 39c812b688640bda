"""The templates of today's families, with reasoning and tools: transformers' tokens, and only the model's trained."""

import functools
import io
import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
import trl

from loratrain import InputError
from loratrain.config import Data
from loratrain.launch.preview import highlight
from loratrain.prepare.chat import PINNED_DATE
from loratrain.prepare.examples import OTHER_OPENING, Dropped, Encoder
from loratrain.prepare.hub import Repository
from loratrain.prepare.layouts import Columns, asked
from loratrain.prepare.scratch import byte_tokenizer
from loratrain.prepare.tokenizer import Tokenizer

from helpers import command, texts, tiny_tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
CONTROL = re.compile(r'<\|[a-z_"]+\|>|<\|[a-z_]+>|<[a-z_]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]')
# By the start of a template's name. The first is EOS.
STOPS = {
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "olmo3": ["<|endoftext|>", "<|im_end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "m": ["</s>"],
    "": ["<|im_end|>"],
}
# Written for these tests. Each has the traits of a template that TRL does not ship.
OWN = {
    # Ministral 3: reasoning is a part of the content.
    "mentions_parts": (
        "{% for turn in messages %}[{{ turn.role }}]{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for part in turn.content %}{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' "
        "else part.text }}{% endfor %}{% endif %}</s>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    ),
    # SmolLM3: tools have another name, and reasoning and calls have no field.
    "tags_only": (
        "Reason in <think> tags.{% if xml_tools %} Call in <tool_call> tags: {{ xml_tools | tojson }}{% endif %}"
        "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}<|im_end|>{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    ),
}
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide height", "parameters": PORT}}]
SYSTEM = {"role": "system", "content": "Be brief."}


def user(text):
    return {"role": "user", "content": text}


def reply(text, *ports, **keys):
    calls = [
        {"type": "function", "id": f"id{port:0>7}", "function": {"name": "tide", "arguments": {"port": port}}}
        for port in ports
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {}) | keys


def result(port, content="Metres"):
    return {"role": "tool", "name": "tide", "tool_call_id": f"id{port:0>7}", "content": content}


class Model:
    """Our encoder and transformers' tokenizer, from the same files."""

    def __init__(self, name):
        self.encoder = Encoder(Tokenizer(Repository(name, "--model.name")), Data(max_length=8000))
        self.reference = transformers.PreTrainedTokenizerFast.from_pretrained(name)
        if self.reference.chat_template:
            dated = re.compile(r"strftime_now\(.(.*?).\)")
            pinned = dated.sub(lambda call: repr(PINNED_DATE.strftime(call[1])), self.reference.chat_template)
            self.reference.chat_template = pinned

    def theirs(self, messages, tools=None, **options):
        return self.reference.apply_chat_template(messages, tools, return_dict=False, **options)

    def trained(self, messages, tools=None, same_as=None, **options):
        """The trained texts. The ids must be transformers', for `same_as` where it needs the messages in that form."""
        self.encoder.notes.clear()
        example = self.encoder.encode({"messages": messages, "tools": tools, "chat_template_kwargs": options})
        assert example.tokens.tolist() == self.theirs(same_as or messages, tools, **options)
        return re.findall("⟦(.*?)⟧", highlight(example, self.encoder.tokenizer, colour=False), re.DOTALL)

    @property
    def notes(self):
        return "\n".join(self.encoder.notes)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a tokenizer of bytes, the template's special tokens, and its family's stop tokens."""

    @functools.cache
    def make(name):
        source = OWN.get(name) or (TEMPLATES / f"{name}.jinja").read_text()
        stops = next(stops for start, stops in STOPS.items() if name.startswith(start))
        folder = tmp_path_factory.mktemp(name)
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens(["<s>", *stops, *sorted(set(CONTROL.findall(source)))])
        tokenizer.save(str(folder / "tokenizer.json"))
        files = {
            "config.json": {"max_position_embeddings": 8000},
            "tokenizer_config.json": {"bos_token": "<s>", "eos_token": stops[0]},
            "generation_config.json": {"eos_token_id": list(map(tokenizer.token_to_id, stops))},
        }
        for file, content in files.items():
            (folder / file).write_text(json.dumps(content))
        (folder / "chat_template.jinja").write_text(source)
        return Model(str(folder))

    return make


# --- Reasoning and tools ---

QWEN_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call><|im_end|>'
XML_CALL = "<tool_call>\n<function=tide>\n<parameter=port>\nHull\n</parameter>\n</function>\n</tool_call><|im_end|>"
GEMMA_CALL = '<|tool_call>call:tide{port:<|"|>Hull<|"|>}<tool_call|><|tool_response>'
HARMONY_CALL = ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Hull"}<|call|>'
ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
# What is trained of a call that is reasoned with "Ask.", and of the answer "High." that is reasoned with "So."
CALL_AND_ANSWER = {
    "qwen3": [f"<think>\nAsk.\n</think>\n\n{QWEN_CALL}", "<think>\nSo.\n</think>\n\nHigh.<|im_end|>"],
    "qwen3_thinking_2507": [f"Ask.\n</think>\n\n{QWEN_CALL}", "So.\n</think>\n\nHigh.<|im_end|>"],
    "qwen3_instruct_2507": [QWEN_CALL, "High.<|im_end|>"],
    "qwen3_coder": [XML_CALL, "High.<|im_end|>"],
    "qwen3_5_think": [f"Ask.\n</think>\n\n{XML_CALL}", "So.\n</think>\n\nHigh.<|im_end|>"],
    "gemma4_v10": [f"<|channel>thought\nAsk.\n<channel|>{GEMMA_CALL}", "So.\n<channel|>High.<turn|>"],
    "gptoss": [HARMONY_CALL, ANALYSIS.format("So.") + "<|channel|>final<|message|>High.<|return|>"],
    "lfm2_2_5_v3": [
        "Ask.</think><|tool_call_start|>[tide(port='Hull')]<|tool_call_end|><|im_end|>",
        "So.</think>High.<|im_end|>",
    ],
    "olmo3_instruct": ['<function_calls>tide(port="Hull")</function_calls><|im_end|>', "High.<|endoftext|>"],
}


@pytest.mark.parametrize("name", CALL_AND_ANSWER)
def test_a_reasoned_call_and_its_answer_are_trained_and_what_is_left_out_is_counted(model, name):
    def chat(*keys):
        asking, concluding = (dict.fromkeys(keys, thought) for thought in ("Ask.", "So."))
        return [SYSTEM, user("Tides?"), reply("", "Hull", **asking), result("Hull"), reply("High.", **concluding)]

    in_every_name = chat("reasoning_content", "thinking")
    for key in ("reasoning_content", "thinking"):
        messages = chat(key)
        messages[2]["tool_calls"][0]["function"]["arguments"] = '{"port": "Hull"}'
        trained = model(name).trained(messages, TOOLS, in_every_name, enable_thinking=True)
        assert trained == CALL_AND_ANSWER[name]
        assert ("have reasoning that the template leaves out" in model(name).notes) == ("Ask." not in trained[0])


@pytest.mark.parametrize("name", CALL_AND_ANSWER)
def test_a_pair_trains_its_last_replies_and_a_prompt_is_the_one_for_generating(model, name):
    encoder = model(name).encoder
    prompt = [user("Tides?"), reply("", "Hull"), result("Hull")]
    row = {"prompt": prompt, "chosen": "High.", "rejected": "Low.", "tools": TOOLS}
    for side, answer in zip(encoder.pair(row), ("High.", "Low."), strict=True):
        assert side.tokens.tolist() == model(name).theirs([*prompt, reply(answer)], TOOLS)
        trained = encoder.tokenizer.decode(side.tokens[side.trained].tolist())
        assert re.findall(r"Hull|Metres|High\.|Low\.", trained) == [answer]
        assert side.tokens[side.trained][-1] in encoder.stop_tokens()
    question = asked(Columns(row, encoder.data))
    assert encoder.ask(question) == model(name).theirs(prompt, TOOLS, add_generation_prompt=True)


def test_reasoning_reaches_a_template_that_takes_it_as_a_part(model):
    def parts(*kinds_and_texts):
        return [{"type": kind, kind: text} for kind, text in kinds_and_texts]

    system = {"role": "system", "content": parts(("text", "Write "), ("thinking", "a draft"), ("text", " first."))}
    in_parts = [system, user("Tides?"), reply(parts(("thinking", "So."), ("text", "High.")))]
    for messages in (in_parts, [*in_parts[:2], reply("High.", reasoning_content="So.")]):
        assert model("mentions_parts").trained(messages, same_as=in_parts) == ["[THINK]So.[/THINK]High.</s>"]
        assert "leaves out" not in model("mentions_parts").notes
    model("qwen3").encoder.encode({"messages": in_parts})
    assert "have text in a turn of the system that the template leaves out" in model("qwen3").notes


def test_reasoning_is_written_in_tags_for_a_template_that_has_those_and_no_field(model):
    inline = [user("Tides?"), reply("<think>\nSo.\n</think>\n\nHigh.")]
    messages = [user("Tides?"), reply("High.", thinking="So.")]
    assert model("olmo3_think").trained(messages, same_as=inline) == ["\nSo.\n</think>\n\nHigh.<|endoftext|>"]
    assert "it is written between <think> tags" in model("olmo3_think").notes
    assert "leaves out" not in model("olmo3_think").notes


def test_tools_and_calls_reach_a_template_that_only_describes_them(model):
    tags = model("tags_only")
    example = tags.encoder.encode({"messages": [user("Tides?"), reply("", "Hull"), result("Hull")], "tools": TOOLS})
    written = [user("Tides?"), reply(QWEN_CALL.removesuffix("<|im_end|>")), result("Hull")]
    assert example.tokens.tolist() == tags.theirs(written, xml_tools=TOOLS)
    assert tags.encoder.tokenizer.decode(example.tokens[example.trained].tolist()) == QWEN_CALL
    assert "they are written between <tool_call> tags" in tags.notes


def test_olmos_own_form_of_calls_and_results(model):
    messages = [SYSTEM | {"functions": json.dumps(TOOLS)}, user("Tides?"), reply(None, function_calls="tide()")]
    messages += [{"role": "environment", "content": "Metres"}, reply("High.")]
    for name in ("olmo3_instruct", "olmo3_think"):
        expected = ["<function_calls>tide()</function_calls><|im_end|>", "High.<|endoftext|>"]
        assert model(name).trained(messages) == expected
    with pytest.raises(InputError, match="does not print function_calls"):
        model("qwen3").encoder.encode({"messages": messages})


def test_written_calls_count_only_where_they_are_the_replys_calls(model, load):
    both = [user("Tides?"), reply("", "Hull", function_calls="tide()")]
    assert model("qwen2_5").trained(both) == [QWEN_CALL]
    with pytest.raises(Dropped, match="says nothing"):
        model("olmo3_instruct").encoder.encode({"messages": [user("Tides?"), reply("", function_calls="")]})
    with pytest.raises(InputError, match="needs a chat template"):
        load([{"messages": [user("Tides?"), reply(None, function_calls="tide()")]}], "--data.chat-template", "none")


@pytest.mark.parametrize("name", ["gemma3", "mistral", "lfm2"])
def test_a_template_without_calls_says_so_before_it_objects_to_the_roles(model, name):
    with pytest.raises(InputError, match=r"does not print tool calls\. Write each in its reply's content"):
        model(name).encoder.encode({"messages": [user("Tides?"), reply("", "Hull"), result("Hull"), reply("High.")]})


def test_what_would_train_another_format_than_the_models_is_counted(model):
    reasoned = [user("Tides?"), reply("High.", reasoning="So.")]
    for name, options, is_off in (
        ("gemma4_v5", {}, True),
        ("qwen3", {}, False),
        ("qwen3", {"enable_thinking": False}, True),
    ):
        model(name).trained(reasoned, same_as=[reasoned[0], reasoned[1] | {"reasoning_content": "So."}], **options)
        assert ("while thinking is off" in model(name).notes) == is_off

    for name, is_text in (("gptoss", True), ("gemma4_v5", True), ("qwen3", False), ("qwen3_coder", False)):
        model(name).trained([user("Tides?"), reply("<think>So.</think>High.")])
        assert ("have <think> tags, which are plain text" in model(name).notes) == is_text

    plain = [user("Tides?"), reply("High."), user("Sure?"), reply("Yes.")]
    for name, differs in (("gemma4_v10", True), ("olmo3_think", True), ("gptoss", False), ("qwen3_5_think", False)):
        model(name).trained(plain)
        assert (OTHER_OPENING in model(name).notes) == differs


# --- Gemma 4 ---


@pytest.mark.parametrize("name", ["gemma4_v2", "gemma4", "gemma4_v5", "gemma4_v10"])
@pytest.mark.parametrize("thinks", [False, True])
def test_results_that_a_reply_holds_are_not_trained(model, name, thinks):
    results = [{"name": "tide", "response": {"height": "High."}}]
    messages = [user("Tides?"), reply("High.", "Hull", tool_responses=results), user("Again?")]
    messages += [reply("Same.", "Hull", tool_responses=results)]
    expected = [GEMMA_CALL, "High.<turn|>", GEMMA_CALL, "Same.<turn|>"]
    assert model(name).trained(messages, TOOLS, enable_thinking=thinks) == expected
    assert "leaves out" not in model(name).notes
    messages[1]["weight"] = 0
    assert model(name).trained(messages, TOOLS, enable_thinking=thinks) == expected[2:]


def test_results_in_a_reply_are_refused_where_no_stop_token_comes_before_them(load):
    calls = "{{ turn.tool_calls | tojson if turn.tool_calls }}{{ turn.tool_responses | tojson if turn.tool_responses }}"
    Path("t.jinja").write_text("{% for turn in messages %}" + calls + "{{ turn.content }}</s>{% endfor %}")
    row = {"messages": [user("Tides?"), reply("High.", "Hull", tool_responses=[{"name": "tide", "response": 5}])]}
    with pytest.raises(InputError, match="line 1: no stop token parts message 2 from its tool_responses"):
        load([row], "--data.chat-template", "t.jinja")


def test_text_that_is_printed_after_its_calls_results_is_trained(model):
    messages = [user("Tides?"), reply("Wait.", "Hull", "Hull"), result("Hull", "Wait."), result("Hull"), reply("High.")]
    both = GEMMA_CALL.removesuffix("<|tool_response>") + GEMMA_CALL
    assert model("gemma4_v10").trained(messages, TOOLS) == [both, "Wait.High.<turn|>"]
    assert "which the template prints after the results" in model("gemma4_v10").notes
    assert "leaves out" not in model("gemma4_v10").notes


# --- gpt-oss ---


def test_harmony_trains_the_end_of_an_analysis_and_does_not_stop_there(model):
    harmony = model("gptoss")
    trained = harmony.trained([user("Tides?"), reply("", "Hull", thinking="Ask.")], TOOLS)
    assert trained == [ANALYSIS.format("Ask.") + HARMONY_CALL]
    assert {harmony.encoder.tokenizer.decode([id]) for id in harmony.encoder.stop_tokens()} == {
        "<|return|>",
        "<|call|>",
    }
    with pytest.raises(InputError, match=r"leaves out tool call 2 of 2 \(tide\)"):
        harmony.encoder.encode({"messages": [user("?"), reply("Wait.", "A", "B"), result("A"), reply("High.")]})


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_a_result_that_is_an_object_is_not_quoted_as_text(model, name):
    messages = [user("Tides?"), reply("", "Hull"), result("Hull", {"height": 5}), reply("High.")]
    assert "height" not in "".join(model(name).trained(messages, TOOLS))


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        (ANALYSIS.format("So.") + "<|channel|>final<|message|>High.", "High."),
        ("<|channel|>final<|message|>High.", "High."),
        ("<|channel|>analysis<|message|>Cut sh", ""),
    ],
)
def test_a_chat_goes_on_after_a_reply_in_channels(llama, model, capsys, monkeypatch, written, answer):
    prompts = []

    def generate(network, shape, tokens, *others, **options):
        prompts.extend(map(tiny_tokenizer().decode, tokens))
        return [(0, token) for token in tiny_tokenizer().encode(written, add_special_tokens=False)]

    monkeypatch.setattr("loratrain.launch.generate.generate", generate)
    monkeypatch.setattr("sys.stdin", io.StringIO("Tides?\nSure?\n"))
    command(capsys, "generate", llama, "--data.chat-template", TEMPLATES / "gptoss.jinja")
    history = [user("Tides?"), reply(answer), user("Sure?")]
    assert prompts[1] == model("gptoss").theirs(history, add_generation_prompt=True, tokenize=False)


def test_an_answer_stays_one_where_the_prompt_has_closed_the_reasoning(model):
    assert model("gemma4_v10").encoder.template.reasoning_markup.as_reply("High.") == reply("High.")


# --- Models with a processor, and real ones ---


def test_a_template_that_takes_only_parts_gets_them(model):
    messages = [SYSTEM, user("Tides?"), reply("High."), user("Sure?"), reply("Yes.")]
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    for given in (messages, in_parts):
        assert model("smolvlm").trained(given, same_as=in_parts) == [
            " High.<end_of_utterance>",
            " Yes.<end_of_utterance>",
        ]


def test_a_template_in_the_processors_config_is_found(load, llama):
    folder = Path(shutil.copytree(llama, "other", ignore=shutil.ignore_patterns("*.jinja", "*.safetensors")))
    template = "{% for turn in messages %}:{{ turn.content }}</s>{% endfor %}{{ ':' if add_generation_prompt }}"
    (folder / "processor_config.json").write_text(json.dumps({"chat_template": template}))
    assert texts(load([{"prompt": "a", "response": "b"}], "--data.tokenizer", folder)) == [":a</s>:⟦b</s>⟧"]


@pytest.mark.slow
def test_real_granite_4_with_parallel_calls():
    granite = Model("ibm-granite/granite-4.0-350m")
    messages = [user("Tides?"), reply("", "Hull", "Hull"), result("Hull"), result("Hull"), reply("High.")]
    call = QWEN_CALL.removesuffix("<|im_end|>")
    assert granite.trained(messages, TOOLS) == [f"{call}\n{call}<|end_of_text|>", "High.<|end_of_text|>"]


@pytest.mark.slow
def test_real_granite_3_gets_calls_as_its_system_prompt_asks_for_them():
    granite = Model("ibm-granite/granite-3.1-1b-a400m-instruct")
    call = '<|tool_call|>[{"name": "tide", "arguments": {"port": "Hull"}}]'
    messages, written = (
        [user("Tides?"), turn, result("Hull"), reply("High.")] for turn in (reply("", "Hull"), reply(call))
    )
    assert granite.trained(messages, TOOLS, written) == [f"{call}<|end_of_text|>", "High.<|end_of_text|>"]


@pytest.mark.slow
def test_real_smolvlm():
    messages = [SYSTEM, user("Tides?"), reply("High."), user("Sure?"), reply("Yes.")]
    trained = Model("HuggingFaceTB/SmolVLM-256M-Instruct").trained(messages)
    assert trained == [" High.<end_of_utterance>", " Yes.<end_of_utterance>"]
