"""Tools without training: schemas against transformers, calls against real templates, and the processes."""

import enum
import json
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path
from typing import Any, Literal, Optional

import pytest
import test_chat_dialects
import trl
from test_chat_dialects import model as model
from test_chat_dialects import user
from transformers.utils import get_json_schema

from loratrain import InputError
from loratrain.plugins.tasks._tools.formats import FORMATS, Call, Malformed
from loratrain.plugins.tasks._tools.schemas import schema_of
from loratrain.plugins.tasks._tools.template import ToolTemplate, call_id, calling_turn, result_turn
from loratrain.plugins.tasks._tools.toolbox import Toolbox
from loratrain.plugins.tasks._tools.workers import Job, Workers
from loratrain.prepare.layouts import Conversation

# --- Schemas ---


class Unit(enum.Enum):
    METRES = "m"
    FEET = 1


def tide(port: str, code: str, day: int, options: dict[str, list[float | None]], exact: bool = False) -> float:
    """The height of the tide.

    A second paragraph.

    Args:
        port (str): A port, whose description
            goes on. Note: it has a colon.
            hint: and a line that looks like an argument.

        code: Text (choices: [" 007", "12"])
        day:
            On the next line.
        options: Anything.
        exact: Whether to round.

    Returns:
        The height,
        in metres.

    Raises:
        KeyError: For an unknown port.
    """


async def kinds(
    a: Optional[int],  # noqa: UP045
    b: str | int | None,
    c: list[int] | str,
    d: Literal["x", 2],
    e: Unit,
    f: tuple[int, str],
    g: Any,
    h: list | tuple,
    *,
    i: "dict" = None,  # noqa: RUF013
) -> Path:
    """Every type.

    Args:
        a: A.
        b: B.
        c: C.
        d: D.
        e: E.
        f: F.
        g: G.
        h: H.
        i: I.
    """


class Clock:
    def now(self):
        """Takes nothing."""


@pytest.mark.parametrize("function", [tide, kinds, Clock().now])
def test_schemas_are_those_of_transformers_in_the_same_order(function):
    assert json.dumps(schema_of(function)) == json.dumps(get_json_schema(function))


DOCSTRING = '\n    """Does.\n\n    Args:\n        a: A.\n    """\n'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(a: int): pass", "tools.py:f: it is no function with a docstring.*begin its name with _"),
        (f"def f(a):{DOCSTRING}", "a has no type hint"),
        (f"def f(a: int, b: int):{DOCSTRING}", "does not describe b"),
        (f"def f(a: set[int]):{DOCSTRING}", r"set\[int\] has no JSON schema"),
        (f"def f(*a: int):{DOCSTRING}", "can't give a by its name"),
        (f"def f(a: 'Gone'):{DOCSTRING}", "type hints can't be read"),
        (f"def f(a: int):{DOCSTRING}g = f", "two tools called f"),
        ("from os import getcwd", "defines no function"),
        ("1 / 0", "line 1: .*ZeroDivisionError"),
    ],
)
def test_what_is_no_tool_is_refused(source, message):
    Path("tools.py").write_text(source)
    with pytest.raises(InputError, match=message):
        Toolbox(["tools.py"], "--grpo.tools")


def test_a_file_gives_its_own_public_functions():
    decorated = f"from functools import cache\n@cache\ndef f(a: int):{DOCSTRING}"
    Path("tools.py").write_text(f"{decorated}def g(a: int):{DOCSTRING}def _h(): pass\nclass C: pass")
    assert list(Toolbox(["tools.py"], "--grpo.tools").tools) == ["f", "g"]
    assert list(Toolbox(["tools.py:g"], "--grpo.tools").tools) == ["g"]


# --- Templates ---

MAIN = "qwen2_5 qwen3 qwen3_5_think qwen3_coder_v2 llama3_1 mistral_medium_3_5 gptoss gemma4 gemma4_v10 lfm2_2_5 glm4_7"
MAIN += " olmo3_instruct tags_only granite_like"
MORE = "qwen3_5_nothink qwen3_6 qwen3_8 qwen3_coder qwen3_instruct_2507 qwen3_thinking_2507 qwen3_vl nemotron_3_nano"
MORE += " llama3_2 mistral_large_4 gemma4_v2 gemma4_v5 gemma4_v7 lfm2_v2 lfm2_2_5_v3 lfm2_2_5_v4 glm4moe glm5_1"
TEMPLATES = [*MAIN.split(), *(pytest.param(name, marks=pytest.mark.slow) for name in MORE.split())]
ONE_CALL_A_TURN = ("llama3", "gptoss")
# Granite 3's traits: its tools have another name, and calls have no field.
GRANITE_LIKE = (
    "{% if available_tools %}Call after <|tool_call|>: {{ available_tools | tojson }}{% endif %}"
    "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}<|im_end|>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
ARGUMENTS = {"port": "Hull {a: 1}, é", "code": "12", "day": -3, "options": {"a b": [1.5, None]}, "exact": True}


@pytest.fixture(autouse=True)
def granite_like(monkeypatch):
    monkeypatch.setitem(test_chat_dialects.OWN, "granite_like", GRANITE_LIKE)


def is_text(tool, parameter):
    return parameter in ("port", "code")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_calling_turn_is_read_and_continued_as_its_template_has_it(model, name):
    encoder, tools, question = model(name).encoder, [schema_of(tide)], [user("Tide?")]
    template = ToolTemplate(encoder, "--grpo.tools")
    calls = [Call("tide", ARGUMENTS), Call("tide", {"port": "Oban"})][: 1 if name.startswith(ONE_CALL_A_TURN) else 2]
    ids = [call_id(number) for number in range(len(calls))]
    results = [result_turn("tide", id, f"{id} metres") for id in ids]
    messages = [*question, calling_turn("", calls, ids), *results]
    if name in test_chat_dialects.OWN:  # transformers would not print their calls
        whole = encoder.tokenizer.encode(encoder.template.render(messages, tools, prompt=True)).ids
    else:
        whole = model(name).theirs(messages, tools, add_generation_prompt=True)

    between = template.after_calls(Conversation(question, tools), results)
    assert whole[-len(between) :] == between
    *before, stop = whole[: -len(between)]
    assert stop in encoder.stop_tokens()
    turn = encoder.tokenizer.decode(before).partition("Tide?")[2]
    assert "metres" not in turn
    turn = turn.partition("<|end_header_id|>")[2] or turn  # Llama's call is the whole reply
    assert template.format.parse(turn, is_text)[1] == calls
    assert template.format.parse("It is 3 metres.", is_text) == ("It is 3 metres.", [])
    with pytest.raises(Malformed):
        template.format.parse(turn[: turn.index("Hull")], is_text)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "gptoss", "gemma4", "lfm2_2_5"])
def test_what_follows_a_call_is_what_trl_appends(model, name):
    encoder, reference = model(name).encoder, model(name).reference
    trainer = types.SimpleNamespace(processing_class=reference, _tokenizer=reference, _is_vlm=False, chat_template=None)
    vars(trainer).update(chat_template_kwargs={}, eos_token_ids=encoder.stop_tokens())
    theirs = trl.GRPOTrainer._get_tool_suffix_ids(trainer, [{"role": "tool", "name": "tide", "content": "3 m"}])
    chat = Conversation([user("Tide?")], [schema_of(tide)])
    assert ToolTemplate(encoder, "").after_calls(chat, [result_turn("tide", call_id(0), "3 m")]) == theirs


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("smollm2", "does not list the tools"),
        ("deepseekv4_1_flash", "not known here"),
        ("lfm2", "does not print calls"),
        ("muse_spark", "in a way that is not known here: .*atem:invoke"),
        ("laguna_v3", "No token at which this model stops"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(model, name, why):
    with pytest.raises(InputError, match=f"--grpo.tools needs a chat template .*{why}.*--data.chat-template"):
        ToolTemplate(model(name).encoder, "--grpo.tools")


def calls_in(turn):
    """By whichever format finds any."""
    for format in FORMATS:
        try:
            if calls := format.parse(turn, is_text)[1]:
                return calls
        except Malformed:
            continue
    return []


@pytest.mark.parametrize(
    "turn",
    [
        '<think><tool_call>{"name": "g"}</tool_call></think>So: <tool_call>{"name": "f", "arguments": {"a": 1}}',
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.f "
        '<|constrain|>json<|message|>{"a": 1}',
        '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}',
        '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]',
        '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}',
    ],
)
def test_forms_that_models_write_and_templates_do_not_print(turn):
    assert calls_in(turn) == [Call("f", {"a": 1})]


@pytest.mark.parametrize(
    "turn",
    [
        '{"name": "Ada", "age": 3}',
        '<tool_call>{"name": 1}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        "<tool_call>" + "[" * 100_000,
        "<|tool_call_start|>[f(a=open('x'))]<|tool_call_end|>",
        "<|tool_call_start|>[f(1)]<|tool_call_end|>",
        "<|tool_call_start|>[f(a={1, 2})]<|tool_call_end|>",
    ],
    ids=lambda turn: turn[:50],
)
def test_what_is_no_call(turn):
    assert calls_in(turn) == []


# --- Processes ---

TOOLS = """
import asyncio, os, subprocess, sys, time
from pathlib import Path

def note(*pids):
    Path("noting").write_text(" ".join(map(str, pids)))
    Path("noting").rename("pids")

def spin():
    note(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
    sum(range(10**18))  # in which no other thread and no signal handler runs

def meet(me, other):
    Path(me).touch()
    while not Path(other).exists():
        time.sleep(0.01)
    return {"met": other}

async def later():
    await asyncio.sleep(0)
    return [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]

def fail(): raise KeyError("gone")
def leave(): sys.exit()
def crash(): os._exit(3)
"""
NAMES = ["spin", "meet", "later", "fail", "leave", "crash"]


@pytest.fixture
def sources(tmp_path):
    Path("tools.py").write_text(TOOLS)
    return {name: (str(tmp_path / "tools.py"), name) for name in NAMES}


def outcomes(workers, *calls):
    jobs = [Job(Call(name, arguments)) for name, arguments in calls]
    workers.submit(jobs)
    assert workers.work(600)
    return [(job.failure, job.text) for job in jobs]


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


def noted_have_ended():
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    return not any(map(is_running, Path("pids").read_text().split()))


def test_calls_run_side_by_side_and_each_failure_costs_only_its_own(sources, request):
    workers = Workers(sources, count=2, seconds=300)
    request.addfinalizer(workers.close)
    meeting = [("meet", {"me": "a", "other": "b"}), ("meet", {"me": "b", "other": "a"})]
    assert outcomes(workers, *meeting) == [(None, "{'met': 'b'}"), (None, "{'met': 'a'}")]
    assert outcomes(workers, ("fail", {}), ("leave", {}), ("crash", {}), ("later", {"x": 1}), ("later", {})) == [
        ("KeyError", "'gone'"),
        ("SystemExit", "SystemExit"),
        ("crash", "The tool's process ended with status 3."),
        ("TypeError", "later() got an unexpected keyword argument 'x'"),
        (None, "ab"),
    ]


def test_a_busy_loop_is_killed_with_what_it_started(sources, request):
    workers = Workers(sources, count=1, seconds=300)
    request.addfinalizer(workers.close)
    workers.submit([job := Job(Call("spin", {}))])
    wait_until(lambda: not workers.work(0.01) and Path("pids").exists())
    assert not workers.work(0.01) and not noted_have_ended()
    next(iter(workers.busy)).deadline = 0
    assert workers.work(600) and job.failure == "timeout"
    wait_until(noted_have_ended)
    assert outcomes(workers, ("later", {})) == [(None, "ab")]


def test_calls_that_are_dropped_do_not_pass_for_empty_results(sources):
    workers = Workers(sources, count=1, seconds=300)
    workers.submit([job := Job(Call("later", {}))])
    workers.submit([])
    assert workers.work(0) and job.failure == "cancelled"


def test_a_busy_loop_ends_with_a_trainer_that_is_killed(sources):
    imports = "from loratrain.plugins.tasks._tools.workers import Call, Job, Workers"
    program = f"{imports}\nw = Workers({sources}, 1, 600)\nw.submit([Job(Call('spin', {{}}))])\nw.work(600)"
    with subprocess.Popen([sys.executable, "-c", program]) as trainer:
        try:
            wait_until(Path("pids").exists)
        finally:
            trainer.kill()
    try:
        wait_until(noted_have_ended)
    finally:
        if not noted_have_ended():
            os.killpg(int(Path("pids").read_text().split()[0]), signal.SIGKILL)
