"""What a chat row holds reaches the model, or is counted or refused: marks, tools, options, stop tokens."""

import functools
import json
import re
from pathlib import Path

import pytest
import transformers
import trl

from loratrain import InputError, model
from loratrain.arguments import parse
from loratrain.config import Data
from loratrain.launch.preview import highlight
from loratrain.prepare import chat_options
from loratrain.prepare.chat import BUILT_IN, PINNED_DATE, ChatTemplate
from loratrain.prepare.examples import Encoder
from loratrain.prepare.hub import Repository
from loratrain.prepare.long_chats import reply_places
from loratrain.prepare.reply_spans import ReplyFinder
from loratrain.prepare.scratch import byte_tokenizer
from loratrain.prepare.tokenizer import Tokenizer

import helpers
from helpers import chat, command, texts, tiny_tokenizer, trained_texts, whole_text, write_rows

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
CONTROL = re.compile(
    r"<[|\uff5c][^<>\s]*[|\uff5c]>|<\|[a-z_]+>|<[a-z_]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>"
)
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
TIDE = {"name": "tide", "description": "Tide height", "parameters": PORT}
TOOLS = [{"type": "function", "function": TIDE}]
SYSTEM = {"role": "system", "content": "Be brief."}
MOODY = "{{ mood }}{{ tools | tojson if tools }}" + "{% for turn in messages %}:{{ turn.content }}</s>{% endfor %}"


def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """For a template of TRL's, with a tokenizer of bytes and of that template's special tokens."""

    @functools.cache
    def make(name, *options):
        folder, tokenizer = tmp_path_factory.mktemp(name), byte_tokenizer()
        tokenizer.add_special_tokens(["<s>", "</s>", *sorted(set(CONTROL.findall(source(name))))])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text('{"max_position_embeddings": 1000000}')
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
        (folder / "chat_template.jinja").write_text(source(name))
        return Encoder(Tokenizer(Repository(str(folder), "--model.name")), Data(max_length=10**5, chat_options=options))

    return make


def encoded(encoder, row):
    """The text, its trained parts, and the notes."""
    encoder.notes.clear()
    text = highlight(encoder.encode(row), encoder.tokenizer, colour=False)
    return re.sub("[⟦⟧]", "", text), re.findall("⟦(.*?)⟧", text, re.DOTALL), "\n".join(encoder.notes)


def theirs(template, messages, tools=None, **options):
    template = re.sub(r"strftime_now\(.(.*?).\)", lambda call: repr(PINNED_DATE.strftime(call[1])), template)
    return tiny_tokenizer().apply_chat_template(messages, tools, chat_template=template, tokenize=False, **options)


def calls(*ports, **more):
    """A turn that calls a tool for each port, and the results."""
    ids = [f"call{port:0>5}" for port in ports]
    listed = [
        {"type": "function", "id": id, "function": {"name": "tide", "arguments": {"port": port}}}
        for id, port in zip(ids, ports, strict=True)
    ]
    results = [
        {"role": "tool", "name": "tide", "tool_call_id": id, "content": f"Metres {id[4:].lower()}"} for id in ids
    ]
    return [{"role": "assistant", "content": "", "tool_calls": listed} | more, *results]


def tides(*ports, **more):
    question, *rest = chat("Tides?", "High.", "Thanks.", "Bye.")["messages"]
    return {"messages": [question, *calls(*ports, **more), *rest], "tools": TOOLS}


def with_first_reply(**keys):
    row = chat("2+2?", "5", "Again.", "4")
    row["messages"][1] |= keys
    return row


# --- Marks and keys ---


def test_each_trainers_mark_makes_a_turn_context_only(load):
    keys = [
        "weight",
        "loss",
        "loss_weight",
        "loss_scale",
        "loss_mask",
        "step_loss_mask",
        "train",
        "training",
        "trainable",
    ]
    off = [{key: value} for key in keys for value in (False, 0, 0.0, "false", "0")] + [{"masked": True}]
    on = [{key: value} for key in keys for value in (True, 1, None)] + [{"masked": False}]
    dataset = load([with_first_reply(**marks) for marks in off + on])
    found = [trained_texts(dataset, number) for number in range(len(dataset.train))]
    assert found == [["4<|im_end|>"]] * len(off) + [["5<|im_end|>", "4<|im_end|>"]] * len(on)
    assert len(dataset.report[0].splitlines()) == 2  # the counts, and the columns


def test_keys_and_marks_without_effect_are_counted(load):
    asking = chat("a", "b")
    asking["messages"][0]["train"] = True
    silent = chat("a", "b")
    silent["messages"][1]["loss"] = False
    report = load([with_first_reply(skip=1), with_first_reply(skip=0, weight=0.5), asking, silent]).report[0]
    assert "2 have a message with the unknown key skip" in report
    assert "1 have a weight that is neither 0 nor 1" in report
    assert "1 mark a turn of the user for training with train" in report
    assert "1 dropped: every reply is context only" in report
    assert len(load([with_first_reply(**{f"key{n}": 1}) for n in range(99)]).report[0].splitlines()) < 15


def test_a_key_that_the_template_reads_is_known(load):
    Path("t.jinja").write_text("{% for turn in messages %}{{ turn.tone }}{{ turn.content }}</s>{% endfor %}")
    assert "unknown" not in load([with_first_reply(tone="!")], "--data.chat-template", "t.jinja").report[0]


@pytest.mark.parametrize(
    "marks",
    [
        {"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]},
        {"content": [{"type": "text", "text": "5", "train": False}, {"type": "text", "text": "!"}]},
    ],
)
def test_a_mark_on_part_of_a_turn_is_refused(load, marks):
    with pytest.raises(InputError, match=r"line 1: messages\[1\] keeps a part of its text out of the loss"):
        load([with_first_reply(**marks)])


def test_every_typed_control_token_is_counted_once_a_row(load):
    rows = [chat("<|im_start|> <|im_start|>", "b"), chat("a", "b</s>"), {"text": "a<|im_start|>b"}, tides("<|end|>")]
    rows += [{"prompt": "<|im_end|>", "chosen": "a", "rejected": "<s>"}, {"text": "<|user|>", "label": "<mine>"}]
    report = load(rows, "--lora.tokens", "<mine>").report[0]
    counts = {token: int(count) for count, token in re.findall(r"(\d+) hold (\S+) in their own text", report)}
    assert counts == {"<|im_start|>": 2, "</s>": 1, "<|end|>": 1, "<|im_end|>": 1, "<s>": 1, "<|user|>": 1}


# --- Rows ---


def test_parts_with_a_value_read_as_those_with_a_text(encoder):
    def parts(**kinds):
        return [{"type": kind, "value": value} for kind, value in kinds.items()]

    call = {"name": "tide", "arguments": {"port": "Hull"}}
    plain = chat("Hi", "Wait.")
    plain["messages"][1] |= {"reasoning": "hm", "tool_calls": [{"function": call}]}
    reply = parts(reasoning="hm", text="Wait.", tool_call=json.dumps(call))
    expected = encoded(encoder("qwen3"), plain)[:2]
    assert all(word in expected[1][0] for word in ("hm", "Wait.", "Hull"))
    assert encoded(encoder("qwen3"), chat(parts(text="Hi"), reply))[:2] == expected
    assert encoded(encoder("qwen3"), {"prompt": parts(text="Hi"), "response": reply})[:2] == expected


@pytest.mark.parametrize("name", ["gptoss", "qwen2_5"])
def test_tools_without_their_wrapper_read_as_those_with_it(encoder, name):
    row = tides("Hull")
    anthropic = {"name": "tide", "description": "Tide height", "input_schema": PORT}
    for tools in ([TIDE], json.dumps([TIDE]), TIDE, [json.dumps(TIDE)], [{"type": "function"} | TIDE], [anthropic]):
        assert encoded(encoder(name), row | {"tools": tools})[0] == theirs(source(name), row["messages"], TOOLS)


def test_a_chat_with_a_rejected_response_is_a_pair(load):
    good, bad = (chat("a", "b", "2+2?", reply)["messages"] for reply in "45")
    rows = [{"prompt": good[:-1], "chosen": "4", "rejected": "5"}, {"messages": good, "rejected_response": "5"}]
    rows += [{"messages": good, "rejected_messages": bad}, {"chosen_messages": good, "rejected_messages": bad}]
    rows += [{"messages": good[:-1], "response": "4", "rejected_response": "5"}]
    pairs = texts(load(rows, "--task", "dpo"))
    assert re.findall("⟦(.*?)⟧", pairs[0]) == ["4<|im_end|>", "5<|im_end|>"]
    assert pairs == pairs[:1] * len(rows)
    assert trained_texts(load(rows[1:2])) == ["b<|im_end|>", "4<|im_end|>"]  # for SFT it is still a chat
    for verdict in (True, 0, "No"):
        with pytest.raises(InputError, match="found no chosen response"):
            load([{"prompt": "a", "response": "b", "rejected": verdict}], "--task", "dpo")


def test_both_sides_of_a_pair_have_the_rows_system_prompt_tools_and_options(load):
    Path("t.jinja").write_text(MOODY)
    row = {"prompt": "a", "chosen": "b", "rejected": "c", "system": "Be brief.", "tools": TOOLS}
    dataset = load([row | {"chat_template_kwargs": {"mood": "glad"}}], "--task", "dpo", "data.chat_template=t.jinja")
    sides = [dataset.encoder.tokenizer.decode(side.tokens.tolist()) for side in dataset.train[0].sequences()]
    assert sides == [theirs(MOODY, [SYSTEM, *chat("a", reply)["messages"]], TOOLS, mood="glad") for reply in "bc"]


# --- Calls, reasoning and stop tokens ---


@pytest.mark.parametrize(
    ("ours", "real", "system", "ports"),
    [
        ("chatml", "qwen2_5", [SYSTEM], ["Hull", "<Köln>"]),
        ("chatml", "qwen3_instruct_2507", [], ["Hull"]),
        ("llama3", "llama3_1", [SYSTEM], ["<Köln>"]),
        ("llama3", "llama3_1", [], ["Hull"]),
    ],
)
def test_the_built_in_templates_print_calls_as_the_real_ones_do(load, ours, real, system, ports):
    row = {
        "messages": system + tides(*ports, content="Wait." if ours == "chatml" else "")["messages"],
        "tools": [{"type": "function", "function": {"name": name}} for name in ("tide", "wind")],
    }
    dataset = load([row], "--data.chat-template", ours)
    assert whole_text(dataset) == theirs(source(real), **row) == theirs(BUILT_IN[ours], **row)
    assert texts(dataset) == texts(load([row], "--data.chat-template", TEMPLATES / f"{real}.jinja"))


@pytest.mark.parametrize("ports", [("Hull", "Leith"), ("Hull", "Hull")])
def test_a_call_that_the_template_cannot_print_is_refused_by_name(load, encoder, ports):
    with pytest.raises(InputError, match=r"leaves out tool call 2 of 2 \(tide\) in message 2"):
        encoder("gptoss").encode(tides(*ports))
    with pytest.raises(InputError, match=r"line 1: .* one tool call a turn"):
        load([tides(*ports)], "--data.chat-template", "llama3")


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("glm4moe", ["<|observation|>", "<|user|>", "<|user|>"]),
        ("glm4_7", ["<|observation|>", "<|user|>", "<|user|>"]),
        ("olmo3_instruct", ["<|im_end|>", "<|im_end|>", "</s>"]),
        ("gemma4_v10", ["<|tool_response>", "<turn|>", "<turn|>"]),
        ("inkling", ["<|content_model_end_sampling|>"] * 3),
    ],
)
def test_each_reply_is_trained_with_the_token_that_stops_it(encoder, name, ends):
    text, trained, _ = encoded(encoder(name), tides("Hull", "Leith"))
    assert [part[part.rindex("<") :] for part in trained] == ends
    assert "Metres" not in "".join(trained)
    assert text == theirs(source(name), **tides("Hull", "Leith")) + ("<|user|>" if "glm" in name else "")
    assert encoder(name).stop_tokens() == {encoder(name).tokenizer.added[end] for end in ("</s>", *ends)}


def test_glm_trains_what_trls_training_template_marks(encoder):
    for row in (chat("Fruit?", "Plum.", "More?", "Fig."), {"messages": tides("Hull")["messages"][:2]}):
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(encoder("glm4moe").tokenizer.file))
        options = {"chat_template": source("glm4moe_training"), "return_assistant_tokens_mask": True}
        expected, example = tokenizer.apply_chat_template(row["messages"], **options), encoder("glm4moe").encode(row)
        assert example.tokens.tolist() == expected["input_ids"]
        assert example.trained.tolist() == list(map(bool, expected["assistant_masks"]))


def test_a_head_reads_a_chat_as_transformers_renders_it(load):
    flags = ["--data.chat-template", TEMPLATES / "glm4moe.jinja", "--task"]
    good, bad = (theirs(source("glm4moe"), chat("a", reply)["messages"]) for reply in "bc")
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    assert whole_text(load([pair], *flags, "reward")) == good + bad
    assert whole_text(load([chat("a", "b") | {"label": 1}], *flags, "regression")) == good
    assert whole_text(load([pair], *flags, "dpo")) == f"{good}<|user|>{bad}<|user|>"


def test_gpt_oss_trains_the_channel_after_a_call_and_counts_replies_without_a_stop(encoder):
    _, trained, notes = encoded(encoder("gptoss"), tides("Hull", thinking="hm"))
    assert trained[1:] == ["<|channel|>final<|message|>High.", "<|channel|>final<|message|>Bye.<|return|>"]
    assert "prints no stop token" in notes


def test_inline_reasoning_is_trained_or_counted_with_the_remedy(encoder):
    row = chat("6 x 7?", "<think>\nSix sevens.\n</think>\n\n42")
    assert "to train it, give a --data.chat-template" in encoded(encoder("deepseek_r1_distill"), row)[2]
    _, trained, notes = encoded(encoder("deepseek_r1_distill_training"), row)
    assert "Six sevens." in trained[0]
    assert "reasoning" not in notes
    row["messages"] += chat("Six sevens.", "Yes.")["messages"]  # that the user repeats it does not train it
    assert "or a row that ends with that reply" in encoded(encoder("qwen3"), row)[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "_training" not in path.stem)
)
def test_every_template_trains_replies_and_calls_and_nothing_else(encoder, name):
    stops = tuple(encoder(name).tokenizer.decode([token]) for token in encoder(name).stop_tokens())
    row = with_first_reply(loss=False)
    text, trained, _ = encoded(encoder(name), row)
    if name.startswith(("idefics", "llava")) or name == "smolvlm":  # these take content only as parts
        row = {
            "messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in row["messages"]]
        }
    assert text == theirs(source(name), row["messages"]) + ("<|user|>" if name.startswith("glm") else "")
    assert len(trained) == 1
    assert "4" in trained[0]
    assert trained[0].endswith(stops)
    assert "reasoning" in (found := encoded(encoder(name), chat("a", "<think>Hm.</think>b")))[2] or "Hm." in found[1][0]

    for ports in (["Hull"], ["Hull", "Leith"]):
        row = tides(*ports)
        try:
            printed = theirs(source(name), **row)
        except Exception:  # whatever the template raises
            printed = ""
        if all(port in printed for port in ports):
            _, trained, _ = encoded(encoder(name), row | {"tools": [TIDE]})
            assert all(port in trained[0] for port in ports)
            assert trained[0].endswith(stops)
            assert [word for part in trained for word in re.findall("High|Bye|Metres|Thanks", part)] == ["High", "Bye"]
        elif name.startswith("deepseekv3") and name != "deepseekv3_v3":  # these take arguments as text
            assert all(f'{{"port": "{port}"}}' in encoded(encoder(name), row)[1][0] for port in ports)
        else:
            with pytest.raises(InputError):
                encoder(name).encode(row)


# --- Options ---


def test_options_of_the_row_and_of_the_run_reach_the_template(encoder):
    row, low = chat("Hi", "Hello"), encoder("gptoss", "reasoning_effort=low")
    expected = {x: theirs(source("gptoss"), row["messages"], reasoning_effort=x) for x in ("low", "high")}
    assert expected["low"] != expected["high"]
    for given in ({"reasoning_effort": "high"}, '{"reasoning_effort": "high"}'):
        text, _, notes = encoded(low, row | {"chat_template_kwargs": given})
        assert text == expected["high"]
        assert "overrule --data.chat-options" in notes
    assert encoded(low, row | {"chat_template_kwargs": {"reasoning_effort": None}})[0] == expected["low"]
    assert "does not read" in encoded(low, row | {"chat_template_kwargs": {"effort": 1}})[2]


def test_options_are_typed_and_checked(load):
    Path("t.jinja").write_text("{{ [a, b, c, d, e] | tojson }}" + MOODY)
    flags = ["--data.chat-template", "t.jinja", "--data.chat-options"]
    dataset = load([chat("a", "b")], *flags, "a=false", "b=True", "c=007", "d=x=y", "e=[3]", "f=1")
    assert whole_text(dataset).startswith('[false, true, "007", "x=y", [3]]')
    assert [line for line in dataset.report if "no effect" in line] == [
        "warning: f in --data.chat-options has no effect: the chat template does not read it."
    ]
    for word, problem in (("a", "takes KEY=VALUE"), ("messages=1", "sets messages")):
        with pytest.raises(InputError, match=problem):
            load([chat("a", "b")], *flags, word)


def test_options_end_at_the_next_setting_and_may_be_a_mapping():
    config = parse(["--data.chat-options", "a=1", "b=x y", "max-steps=3", "lora.r=8"])
    assert (config.data.chat_options, config.max_steps, config.lora.r) == (("a=1", "b=x y"), 3, 8)
    Path("c.yaml").write_text("data:\n  chat_options: {a: 1, b: x y}\n")
    assert parse(["--config", "c.yaml"]).data.chat_options == ("a=1", "b=x y")


def test_options_keep_their_types_and_add_up_by_key():
    Path("c.yaml").write_text("data:\n  chat_options: {a: no, b: {most: 3, strict: true, id: '7'}, c: 1}\n")
    flags = ["--config", "c.yaml", "--data.chat-options", "c=FALSE", "--data.chat-options", "d=on", 'e="off"']
    nested = {"most": 3, "strict": True, "id": "7"}
    expected = {"a": False, "b": nested, "c": False, "d": True, "e": "off"}
    assert chat_options.from_flag(parse(flags).data.chat_options) == expected
    assert parse(["--config", "c.yaml", "--data.chat-options"]).data.chat_options == ()


@pytest.mark.parametrize("task", ["grpo", "ppo"])
def test_tools_and_options_reach_a_sampled_prompt(load, task):
    rows = [
        {"prompt": "Tides?", "tools": [TIDE]},
        {"prompt": "Tides?", "chat_template_kwargs": {"enable_thinking": True}},
    ]
    flags = ["--task", task, "--data.chat-options", "enable_thinking=false", "--data.chat-template"]
    asked = functools.partial(theirs, source("qwen3"), chat("Tides?")["messages"], add_generation_prompt=True)
    assert texts(load(rows, *flags, TEMPLATES / "qwen3.jinja")) == [asked(TOOLS, enable_thinking=False), asked()]
    assert "1 list tools, which the template leaves out" in load(rows, *flags, TEMPLATES / "phi3.jinja").report[0]
    with pytest.raises(InputError, match="line 1: tools need a chat template"):
        load(rows, *flags, "none")


def test_a_runs_options_hold_in_its_samples_and_in_generate(tiny, tmp_path, capsys, monkeypatch):
    prompts, real = [], model.generate

    def generate(network, shape, tokens, *others, **options):
        prompts.extend(map(tiny_tokenizer().decode, tokens))
        return real(network, shape, tokens, *others, **options)

    monkeypatch.setattr("loratrain.launch.generate.generate", generate)
    monkeypatch.setattr("loratrain.sampling.generate", generate)
    Path("t.jinja").write_text(MOODY)
    flags = ["--plugins", "samples", "--samples.prompts", "a", "--samples.max-tokens", 1, "--export.what", "both"]
    flags += ["--data.chat-template", "t.jinja", "--data.chat-options", "mood=glad", 'tools=[{"name": "f"}]']
    helpers.train_here(*tiny, "--max-steps", 1, *flags)
    run = tmp_path / "run"
    for folder in (run, run / "adapter", run / "model"):
        command(capsys, "generate", folder, "--prompt", "a", "--max-tokens", 1)
    asked = functools.partial(theirs, MOODY, chat("a")["messages"])
    its_tools = [{"type": "function", "function": {"name": "f"}}]
    assert prompts == [asked(its_tools, mood="glad")] * 5

    prompts.clear()
    file = write_rows("asked.jsonl", [{"prompt": "a", "tools": TOOLS}, {"prompt": "a"}])
    for folder in (run, run / "adapter"):
        command(capsys, "generate", folder, "--prompts", file, "--max-tokens", 1, "--data.chat-options", "mood=sad")
    assert prompts == [asked(TOOLS, mood="sad"), asked(its_tools, mood="sad")] * 2


# --- Long chats ---


def long_chat(turns):
    messages = [SYSTEM]
    for n in range(turns):
        question, reply = chat(f"question {n}", f"reply {n}")["messages"]
        messages += [question, *(calls(str(n)) if n % 3 else []), reply | {"reasoning_content": f"thought {n}"}]
    return messages


@pytest.mark.parametrize("name", ["qwen3", "glm4_7", "numbered"])
def test_a_long_chats_replies_are_those_that_the_whole_text_gives(encoder, name):
    numbered = "{% for turn in messages %}{{ loop.index }}{{ turn.content }}</s>{% endfor %}"
    template = ChatTemplate(numbered, {}, ["</s>"]) if name == "numbered" else encoder(name).template
    messages = long_chat(11)
    text, spans, _ = template.replies(messages)
    finder = ReplyFinder(template.render, template.ends, messages, text)
    assert spans == [finder.find(index)[0] for index in reply_places(messages)]
    assert "reply 10" in text[slice(*spans[-1])]


def test_ten_times_the_turns_render_about_ten_times_the_messages(encoder, monkeypatch):
    rendered, render = [], ChatTemplate.render

    def counting(self, messages, *others, **named):
        rendered[-1] += len(messages)
        return render(self, messages, *others, **named)

    qwen = encoder("qwen2_5")
    monkeypatch.setattr(ChatTemplate, "render", counting)
    for turns in (20, 200):
        rendered.append(0)
        qwen.encode({"messages": long_chat(turns)})
    assert rendered[1] < 13 * rendered[0]


@pytest.mark.parametrize(("name", "turns", "limit"), [("qwen2_5", 5001, "10,000"), ("gptoss", 601, "1,200")])
def test_a_chat_past_the_limit_is_refused(encoder, name, turns, limit):
    with pytest.raises(InputError, match=f"{2 * turns:,} messages, and this template's limit is {limit}"):
        encoder(name).encode(chat(*["a", "b"] * turns))
