"""Real chat templates: transformers' tokens, and each reply trained with its end."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
import trl

from loratrain import InputError

from helpers import (
    GSM8K,
    SMOL,
    chat,
    prepared,
    texts,
    tiny_tokenizer,
    trained_texts,
)

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
TURN_ENDS = {"llama3": "<|eot_id|>", "llama3_1": "<|eot_id|>", "llama3_2": "<|eot_id|>", "qwen2_5": "<|im_end|>"}
TURN_ENDS |= {"qwen3": "<|im_end|>", "smollm2": "<|im_end|>", "gemma": "<end_of_turn>", "gemma3": "<end_of_turn>"}
TURN_ENDS |= {"phi3": "<|end|>", "phi4": "<|im_end|>", "mistral": "</s>", "mistral_v3": "</s>"}


def their_ids(tokenizer, row, template=None):
    options = {"chat_template": template and template.read_text(), "date_string": "26 Jul 2024"}
    return tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_dict=False, **options)


@pytest.mark.parametrize("name", TURN_ENDS)
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_real_templates_give_transformers_ids_and_train_each_reply_with_its_end(load, name, system):
    row = {"messages": system + chat('Say "yes é".', "yes é", "You said: yes é. Again?", "no\nnever")["messages"]}
    template = TEMPLATES / f"{name}.jinja"
    if system and name in ("gemma", "mistral_v3"):  # these take no system message
        with pytest.raises(InputError, match="line 1: The chat template refuses"):
            load([row], "--data.chat-template", template)
        return
    dataset = load([row], "--data.chat-template", template)
    assert dataset.train[0].tokens.tolist() == their_ids(tiny_tokenizer(), row, template)
    last = "<think>\n\n</think>\n\nno\nnever" if name == "qwen3" else "no\nnever"
    assert [text.lstrip(" ") for text in trained_texts(dataset)] == ["yes é" + TURN_ENDS[name], last + TURN_ENDS[name]]
    stops = tiny_tokenizer().convert_tokens_to_ids(["</s>", TURN_ENDS[name]])
    assert dataset.encoder.stop_tokens() == {*stops, 3}  # the last is from the model's generation_config.json


def test_the_built_in_llama3_template_is_the_real_one(load):
    row = chat("hello ", "yes", "more", "no")
    assert load([row], "--data.chat-template", "llama3").train[0].tokens.tolist() == their_ids(
        tiny_tokenizer(), row, TEMPLATES / "llama3.jinja"
    )


def test_a_template_that_drops_earlier_reasoning_is_reported(load):
    dataset = load(
        [chat("a", "<think>\nhm\n</think>\n\nyes", "b", "no")], "--data.chat-template", TEMPLATES / "qwen3.jinja"
    )
    assert trained_texts(dataset)[0] == "yes<|im_end|>"
    assert "1 have a reply that the template rewrites" in dataset.report[0]


def weather(arguments, results=("rain",)):
    call = {"type": "function", "id": "call00001", "function": {"name": "look", "arguments": arguments}}
    turns = [{"role": "user", "content": "Weather?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": text, "tool_call_id": "call00001"} for text in results]
    tools = [{"type": "function", "function": {"name": "look", "description": "Out & about", "parameters": {}}}]
    return {"messages": turns + chat("", "Wet.", "And now?", "Dry.")["messages"][1:], "tools": tools}


@pytest.mark.parametrize("name", TURN_ENDS)
@pytest.mark.parametrize("results", [["rain"], ["rain", "wind"]])
def test_tool_calls_are_trained_and_their_results_are_not(load, name, results):
    template, arguments = TEMPLATES / f"{name}.jinja", {"city": "<Köln>"}
    row = weather(json.dumps(arguments), results)
    if "tool_calls" not in template.read_text():
        with pytest.raises(InputError, match=r"does not print tool calls|refuses the conversation"):
            load([row], "--data.chat-template", template)
        return
    dataset = load([row], "--data.chat-template", template)
    assert dataset.train[0].tokens.tolist() == their_ids(tiny_tokenizer(), weather(arguments, results), template)
    call, *replies = (text.removeprefix("<think>\n\n</think>").strip() for text in trained_texts(dataset))
    assert replies == ["Wet." + TURN_ENDS[name], "Dry." + TURN_ENDS[name]]
    opening = {"qwen": "<tool_call>", "llam": '{"name"', "mist": "[TOOL_CALLS]"}[name[:4]]
    assert re.fullmatch(
        f'{re.escape(opening)}.*"look".*{{"city": "<Köln>"}}.*{re.escape(TURN_ENDS[name])}', call, re.DOTALL
    )
    assert "rain" not in call
    assert "leaves out" not in dataset.report[0]


def test_tool_calls_in_sharegpt_and_in_the_old_openai_form(load):
    call = json.dumps({"name": "look", "arguments": {"city": "Köln"}})
    said = [("human", "Weather?"), ("function_call", call), ("observation", "rain"), ("gpt", "Wet.")]
    said += [("human", "And now?"), ("gpt", "Dry.")]
    modern, old = weather({"city": "Köln"}), weather('{"city": "Köln"}')
    sharegpt = {
        "conversations": [{"from": who, "value": text} for who, text in said],
        "tools": json.dumps(old["tools"]),
    }
    old["messages"][1] = {"role": "assistant", "function_call": old["messages"][1]["tool_calls"][0]["function"]}
    old["messages"][2]["role"] = "function"
    assert len(set(texts(load([modern, sharegpt, old], "--data.chat-template", TEMPLATES / "qwen2_5.jinja")))) == 1


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "yes", "reasoning_content": "hm"},
        {"content": "yes", "reasoning": "hm"},
        {"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "yes"}]},
    ],
)
def test_reasoning_is_trained_where_the_template_prints_it_and_reported_where_not(load, reply):
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant"} | reply]}]
    dataset = load(rows, "--data.chat-template", TEMPLATES / "qwen3.jinja")
    assert trained_texts(dataset) == ["<think>\nhm\n</think>\n\nyes<|im_end|>"]
    assert "leaves out" not in dataset.report[0]
    assert "1 have reasoning that the template leaves out" in load(rows).report[0]


def test_a_system_message_or_tools_that_the_template_ignores_are_reported(load):
    Path("deaf.jinja").write_text("{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}")
    report = load(
        [chat("a", "b") | {"system": "Be brief.", "tools": [{}]}], "--data.chat-template", "deaf.jinja"
    ).report[0]
    assert "1 have text in a turn of the system that the template leaves out" in report
    assert "1 list tools, which the template leaves out" in report


def test_a_template_cannot_leave_the_sandbox(load):
    Path("evil.jinja").write_text("{{ cycler.__init__.__globals__.os.mkdir('out') }}")
    with pytest.raises(InputError, match="unsafe"):
        load([chat("a", "b")], "--data.chat-template", "evil.jinja")


@pytest.mark.parametrize("place", ["tokenizer_config.json", "named", "chat_template.json", "additional"])
def test_the_template_of_another_tokenizer_from_wherever_it_is_kept(load, llama, place):
    folder = Path(
        shutil.copytree(llama, "other", ignore=shutil.ignore_patterns("*.jinja", "config.json", "*.safetensors"))
    )
    default, for_tools = (
        f"{word}{{% for m in messages %}}{{{{ m.content }}}}</s>{{% endfor %}}" for word in ("x", "y")
    )
    named = [{"name": "tool_use", "template": for_tools}, {"name": "default", "template": default}]
    if place == "additional":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(for_tools)
        (folder / "chat_template.jinja").write_text(default)
    else:
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings["chat_template"] = named if place == "named" else default
        (folder / (place if "." in place else "tokenizer_config.json")).write_text(json.dumps(settings))
    dataset = load([chat("a", "b"), chat("a", "b") | {"tools": [{}]}], "--data.tokenizer", folder)
    assert texts(dataset) == ["xa</s>⟦b</s>⟧", ("x" if "." in place else "y") + "a</s>⟦b</s>⟧"]


def test_chat_tokens_that_the_model_never_learnt_get_a_warning(load):
    assert "warning" not in load([chat("a", "b")], "--data.chat-template", "chatml").report[-1]
    assert (
        "never have been trained on <|eot_id|>" in load([chat("a", "b")], "--data.chat-template", "llama3").report[-1]
    )


def test_smollm2_stops_although_its_pad_token_is_its_end_token(load):
    row = chat("What is 12 + 30?", "It is 42.", "Sure?", "Yes.")
    dataset = load([row], model=SMOL)
    assert dataset.train[0].tokens.tolist() == their_ids(transformers.AutoTokenizer.from_pretrained(SMOL), row)
    assert trained_texts(dataset) == ["It is 42.<|im_end|>", "Yes.<|im_end|>"]


@pytest.mark.skipif(not GSM8K.exists(), reason="needs a copy of GSM8K beside the checkout")
def test_gsm8k_gives_transformers_ids():
    # AutoTokenizer rebuilds this one without the digit splitting of its tokenizer.json, which moves some spaces.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
    dataset, rows = prepared("--data.path", GSM8K), map(json.loads, GSM8K.read_text().splitlines())
    for number, row in enumerate(rows):
        assert dataset.train[number].tokens.tolist() == their_ids(tokenizer, chat(row["question"], row["answer"]))
        assert trained_texts(dataset, number) == [row["answer"] + "<|im_end|>"]
