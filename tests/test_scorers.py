"""The score plugin's parts: which tokens are asked and expected, each scorer, and the paired interval."""

import math
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from test_chat_dialects import SYSTEM, TOOLS, model, reply, result, user  # noqa: F401  `model` is a fixture

from loratrain import InputError
from loratrain.plugins._direction import lower_is_better
from loratrain.plugins.score import Score, _paired, _questions
from loratrain.plugins.score._calls import Call, calls_in
from loratrain.plugins.score._questions import Question
from loratrain.plugins.score._replies import Reply, ReplyReader
from loratrain.plugins.score._scorers import Json, Number, ToolCalls, last_number

from helpers import chat

# --- Questions ---


def asked(dataset, most=None):
    found = _questions.choose(dataset.train, dataset.encoder, most, needs_answers=True)
    return [(question.prompt_text, question.expected.final) for question in found.chosen], dict(found.left_out)


def chatml(*turns):
    roles = ("user", "assistant")
    text = "".join(f"<|im_start|>{roles[number % 2]}\n{turn}<|im_end|>\n" for number, turn in enumerate(turns))
    return text + "<|im_start|>assistant\n"


PAIR = {"prompt": "a cat", "chosen": "yes", "rejected": "no"}
ON_POLICY = ["--task", "grpo", "--grpo.max-tokens", 4]


@pytest.mark.parametrize(
    ("row", "flags", "prompt"),
    [
        (chat("a cat", "yes"), [], chatml("a cat")),
        (chat("a cat", "no", "a dog", "yes"), [], chatml("a cat", "no", "a dog")),
        (chat("a cat", "yes", "and then"), [], chatml("a cat")),
        ({"prompt": "a cat", "completion": "yes"}, [], chatml("a cat")),
        ({"prompt": "a cat:", "completion": " yes"}, ["--data.chat-template", "none"], "<s>a cat:"),
        ({"instruction": "a", "input": "cat", "output": "yes"}, [], chatml("a\n\ncat")),
        ({"text": "a cat", "label": "yes"}, [], chatml("a cat")),
        ({"x": "cat", "y": "es"}, ["--data.template", "a {x}", "--data.response-template", "y{y}"], chatml("a cat")),
        (PAIR, [], chatml("a cat")),
        (PAIR, ["--task", "dpo"], chatml("a cat")),
        (PAIR, ON_POLICY, chatml("a cat")),
        ({"prompt": "a cat", "answer": "yes"}, ON_POLICY, chatml("a cat")),
        ({"prompt": "a cat", "gold": "yes"}, [*ON_POLICY, "--data.columns.target", "gold"], chatml("a cat")),
        (chat("a cat", "no", "a dog", "yes"), ON_POLICY, chatml("a cat", "no", "a dog")),
        (chat("a cat") | {"answer": "yes"}, ON_POLICY, chatml("a cat")),
    ],
)
def test_the_question_is_what_comes_before_the_last_reply(load, row, flags, prompt):
    assert asked(load([row], *flags)) == ([(prompt, "yes")], {})


def test_rows_that_cannot_be_scored_are_counted(load):
    whole = chat("a cat", "yes yes yes")
    length = len(load([whole]).train[0].tokens)
    rows = [whole, chat("a cat", "yes yes yes yes yes"), chat("a cat", "no", "a dog " * 9, "yes"), {"text": "a dog"}]
    questions, left_out = asked(load(rows, "--data.max-length", length))
    assert questions == [(chatml("a cat"), "yes yes yes")]
    cut = f"are cut by --data.max-length {length} before their last reply ends"
    assert left_out == {cut: 2, _questions.PLAIN_TEXT: 1}
    assert asked(load([{"prompt": "a cat"}, chat("a dog")], *ON_POLICY)) == ([], {_questions.NO_ANSWER: 2})


def test_a_sample_of_the_rows_is_spread_over_them_and_always_the_same(load):
    dataset = load([chat("a cat", str(number)) for number in range(60)])
    numbers = [int(expected) for _, expected in asked(dataset, most=10)[0]]
    assert len(numbers) == 10
    assert numbers[0] < 20 < 40 < numbers[-1]
    assert asked(dataset, most=10) == asked(dataset, most=10)


# --- Reasoning and tool calls, in real templates ---

ARGUMENTS = {"port": 'Hull, "UK" {a: 1}', "days": 3, "exact": True, "note": None, "at": [1.5, "é"], "to": {"m": -2}}
WITH_CALLS = "qwen2_5 qwen3 qwen3_5_think qwen3_coder qwen3_6 llama3_1 llama3_2 gemma4 gemma4_v10 gptoss lfm2_2_5_v3"
WITH_CALLS += " olmo3_instruct mistral_medium_3_5 tags_only"


def last_question(model, name, *turns):  # noqa: F811
    encoder = model(name).encoder
    example = encoder.encode({"messages": [SYSTEM, user("Tide?"), *turns], "tools": TOOLS})
    (question,) = _questions.choose([example], encoder, None, needs_answers=True).chosen
    assert question.prompt == example.tokens[: len(question.prompt)].tolist()
    assert "Tide height" in question.prompt_text
    return question


@pytest.mark.parametrize("name", WITH_CALLS.split())
def test_a_call_is_read_back_from_the_templates_markup(model, name):  # noqa: F811
    calls = [Call("tide", ARGUMENTS), Call("get-wind", {})][: 1 if name.startswith(("llama", "gptoss")) else 2]
    listed = [{"id": "id0000001", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    drafted = 'Try <tool_call>{"name": "moon", "arguments": {}}</tool_call>'
    question = last_question(model, name, reply("", reasoning_content=drafted, tool_calls=listed))
    assert calls_in(question.expected.final) == calls


@pytest.mark.parametrize("name", [*WITH_CALLS.split(), "qwen3_thinking_2507"])
def test_an_answer_is_scored_without_its_reasoning(model, name):  # noqa: F811
    after_a_call = [reply("", "Hull"), result("Hull")]
    for earlier in ([], after_a_call):
        question = last_question(model, name, *earlier, reply("It is 5.", reasoning_content="Not 4."))
        assert question.expected.final == "It is 5."
        assert ("Metres" in question.prompt_text) == bool(earlier)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10"])
def test_reasoning_that_never_ends_is_no_answer(model, name):  # noqa: F811
    question = last_question(model, name, reply("It is 5.", reasoning_content="Maybe 5 or 4."))
    encoder = model(name).encoder
    unfinished = encoder.tokenizer.encode(question.expected.text.partition(" or 4")[0]).ids
    read = ReplyReader(encoder)(question.prompt, unfinished)
    assert (read.text[-7:], read.final, read.has_ended) == ("Maybe 5", "", False)


def qwen_calls(*bodies):
    return "".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


F, G = '{"name": "f", "arguments": {"a": 1, "b": "x"}}', '{"name": "g", "arguments": {}}'


@pytest.mark.parametrize(
    ("answer", "expected", "equal", "named"),
    [
        (qwen_calls(G, F), qwen_calls(F, G), 1, 1),
        (qwen_calls('{"arguments":{"b":"x","a":1.0},"name":"f"}'), qwen_calls(F), 1, 1),
        (f"<|tool_call|>[{F}, {G}]", qwen_calls(F, G), 1, 1),
        (f"[TOOL_CALLS] [{F}]", qwen_calls(F), 1, 1),
        (qwen_calls(F.replace('"a": 1', '"a": 2, "a": 1')), qwen_calls(F), 0, 1),
        (qwen_calls(F), qwen_calls(F.replace("1", "NaN")), 0, 1),
        (qwen_calls(F.replace("1", "true")), qwen_calls(F), 0, 1),
        (qwen_calls(F.replace('"f"', '"h"')), qwen_calls(F), 0, 0),
        (qwen_calls(F, F), qwen_calls(F), 0, 0),
        (qwen_calls(F[:-3]), qwen_calls(F), 0, 1),
        ("<function_calls>f(a=__import__('os').abort())</function_calls>", qwen_calls(F), 0, 1),
        ("No idea.", qwen_calls(F), 0, 0),
        ('{"name": "Ann"}', "It rains.", 1, 1),
        ("<tool_call>{", "It rains.", 0, 0),
    ],
)
def test_tool_calls(answer, expected, equal, named):
    assert ToolCalls().compare(answer, expected) == {"tool_calls": equal, "tool_calls_names": named}


# --- Numbers and JSON ---

NUMBERS = {
    "48/2 = <<48/2=24>>24 in May.\n#### 72": "72",
    "It costs $1,234,567.50.": "1234567.5",
    "#### -1,000": "-1000",
    "a loss of -$5": "-5",
    "\N{MINUS SIGN}3.0 degrees": "-3",
    "pages 10-15": "15",
    "1,2,3": "3",
    "12,3456": "3456",
    "about .5": ".5",
    "Done.5 left": "5",
    "+7%": "7",
    "2.5e-3": ".0025",
    "3 eggs": "3",
    "3/4 of it": ".75",
    "5/0": "0",
    r"\boxed{1{,}000}": "1000",
    "It is 72.": "72",
    "1.5e3": "1500",
    "答案是-5": "-5",
    "\N{EN DASH}5": "-5",
    "3\N{EN DASH}4": "4",
    "10%-20%": "20",
    r"-\$5": "-5",
    r"\boxed{-\dfrac{3}{4}}": "-.75",
    "9007199254740993": "9007199254740993",
}


@pytest.mark.parametrize("text", NUMBERS)
def test_the_last_number(text):
    assert last_number(text) == Decimal(NUMBERS[text])


def question_of(expected):
    return Question(0, [], "a prompt", Reply(expected, expected, True), 1)


@pytest.mark.parametrize("value", ["3-4", "2024-01-15", "1/15/2024", "15.1.2024", "10:30", "1,5", "2 1/2"])
def test_a_value_in_parts_gets_a_notice(value):
    expected = [f"It is {value}.", "From 9-5 it is -1,234.5", "3/4"]
    (notice,) = Number().plan(list(map(question_of, expected)))
    assert f"1 row(s) end with a value such as {value}," in notice


def json_scorer(*expected):
    scorer = Json()
    return scorer, scorer.plan(list(map(question_of, expected)))


@pytest.mark.parametrize(
    ("answer", "scores"),
    [
        ('{"to":{"error":[1.0]},"n":1}', [1, 1, 1, 1]),
        ('{"n": true, "to": {"error": [1]}}', [0, 1, 0, 1]),
        ('{"n": 1, "to": {"error": [1]}, "more": 0}', [0, 1, 1, 1]),
        ('{"n": 1, "to": 2}', [0, 1, 1, 0]),
        ("null", [0, 1, 0, 0]),
        ('{"n": NaN}', [0, 0, 0, 0]),
        ('{"n": 2, "n": 1, "to": {"error": [1]}}', [0, 0, 0, 0]),
        ('```json\n{"n": 1}\n```', [0, 0, 0, 0]),
        pytest.param("[" * 100_000, [0, 0, 0, 0], id="deep"),
    ],
)
def test_json(answer, scores):
    expected = '{"n": 1, "to": {"error": [1]}}'
    scorer, _ = json_scorer(expected)
    names = ["json", "json_valid", "json_field_n", "json_field_to_error"]
    assert scorer.compare(answer, expected) == dict(zip(names, scores, strict=True))
    assert not any(lower_is_better(f"val_{name}") for name in names)


def test_json_fields_are_few_and_safely_named():
    odd = '```json\n{"a b": 1, "a/b": 2, "<i>": 3, "": 4}\n```'
    scorer, notices = json_scorer(odd, odd, "Sorry.", *(f'{{"k{number}": 1}}' for number in range(30)))
    assert len(set(scorer.metrics.values())) == 20
    fields = ["json_field_a_b", "json_field_a_b_2", "json_field_i", "json_field_unnamed"]
    assert scorer.compare(odd, odd) == dict.fromkeys(["json", "json_valid", *fields], 1)
    assert scorer.compare("{}", "Sorry.") == {}
    assert "leaves out 1 row" in notices[0]
    assert "34 JSON fields" in notices[1]


# --- A user's function ---


def own(code, choice="mine.py"):
    Path("mine.py").write_text(code)
    (scorer,) = Score(by=(choice,)).scorers
    return scorer("given", question_of("wanted"))


@pytest.mark.parametrize(
    ("code", "scores"),
    [
        ("def score(answer, expected): return (answer, expected) == ('given', 'wanted')", {"mine": 1}),
        ("def score(expected, answer): return (answer, expected) == ('given', 'wanted')", {"mine": 1}),
        ("def near(completion, answer): return (completion, answer) == ('given', 'wanted')", {"near": 1}),
        ("def score(a, /, *, prompt, n=2): return n * len(prompt + a)", {"mine": 26}),
        ("def score(a): return {'mine': 1, 'f 1': 0.5, 'none': None}", {"mine": 1, "mine_f_1": 0.5}),
        ("def score(a): return None", {}),
    ],
)
def test_a_function_gets_what_it_asks_for(code, scores):
    assert own(code) == scores


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("def score(a):\n return 1 / 0", r"mine\.py, line 2: ZeroDivisionError"),
        ("def score(a): return '1'", "gave '1' for the answer 'given'"),
        ("def score(a): return float('nan')", "gave nan"),
        ("def score(a): return {'x': [1]}", r"gave \[1\]"),
        ("def score(a): return dict.fromkeys(range(99), 1)", "more than 20 different keys"),
        ("def score(a, b, c): return 1", "takes c, for which there is no value"),
        ("def score(expected): return 1", "does not take the answer"),
        ("async def score(a): return 1", "is async"),
        ("def loss(a): return 1", "the name loss is taken"),
    ],
)
def test_a_function_at_fault_gets_one_message(code, said):
    with pytest.raises(InputError, match=said):
        own(code)


# --- The paired interval ---


def paired(better, worse, same, metric="exact"):
    return _paired.compare(metric, [1] * better + [0] * (worse + same), [0] * better + [1] * worse + [0] * same)


def test_the_interval_is_bonett_and_prices():
    better, worse, rows = 7, 1, 21
    p, q = (better + 1) / (rows + 2), (worse + 1) / (rows + 2)
    half = 1.959964 * math.sqrt((p + q - (p - q) ** 2) / (rows + 2))
    found = paired(better, worse, rows - better - worse)
    assert found.interval == pytest.approx((p - q - half, p - q + half))
    assert (found.difference, found.better, found.worse) == (pytest.approx(6 / 21), 7, 1)


def test_the_verdict_goes_by_the_interval_and_the_metrics_direction():
    assert paired(9, 0, 7).verdict.startswith("better")
    assert paired(0, 9, 7).verdict.startswith("worse")
    assert paired(9, 0, 7, "wer").verdict.startswith("worse")
    for unclear in (paired(1, 0, 0), paired(3, 0, 0), paired(0, 0, 50), paired(30, 25, 100)):
        assert unclear.verdict.startswith("no clear difference")
        assert unclear.interval[0] < unclear.difference <= unclear.interval[1]


@pytest.mark.parametrize("rows", [2, 5, 10, 20, 40])
def test_the_interval_covers_the_truth_for_scores_of_0_and_1(rows):
    """Exactly: over every outcome, by its probability."""
    outcomes = [(up, down, rows - up - down) for up in range(rows + 1) for down in range(rows + 1 - up)]
    ways = np.array([math.comb(rows, up) * math.comb(rows - up, down) for up, down, _ in outcomes], float)
    low, high = np.array([paired(*outcome).interval for outcome in outcomes]).T
    coverages = []
    for up, down in ((x / 20, y / 20) for x in range(21) for y in range(21 - x)):
        chances = ways * (np.array([up, down, max(0, 1 - up - down)]) ** np.array(outcomes)).prod(axis=1)
        coverages.append(chances[(low <= up - down) & (up - down <= high)].sum())
    assert min(coverages) > 0.89  # at 10 rows, where every row changes and half of them for the better
    assert 0.95 < np.mean(coverages) < 0.99


def test_students_t_is_as_in_the_tables():
    assert list(map(_paired.t_quantile, [2, 4, 10, 120])) == pytest.approx([4.303, 2.776, 2.228, 1.980], rel=0.01)


@pytest.mark.parametrize("rows", [3, 10, 50])
def test_the_interval_covers_the_truth_for_other_scores(rows):
    chance = np.random.default_rng(0)
    covered = 0
    for _ in range(500):
        base = chance.normal(100, 30, rows)
        low, high = _paired.compare("length", (base + chance.normal(1, 2, rows)).tolist(), base.tolist()).interval
        covered += low <= 1 <= high
    assert 0.92 < covered / 500 < 0.99
