"""Runs with tools. The tiny model calls them by chance: one in five of its tokens is a whole call."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from test_grpo_losses import trained_by_trl
from test_plan import planned

from loratrain import InputError, fit
from loratrain.plugins.tasks import _sampling
from loratrain.plugins.tasks._on_policy import OnPolicy
from loratrain.plugins.tasks._tools import workers

from helpers import (
    MISHAP,
    assert_same_run,
    command,
    curve,
    many_runs,
    prepared,
    result,
    save_adapter,
    texts,
    train_here,
    write_rows,
)
from objectives import task_flags

TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }}:{{ tool.function.description }} {% endfor %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
TOOLS = '''
def half(n: int) -> int:
    """Halves.

    Args:
        n: Not one that ends with 5.
    """
    assert n % 10 != 5, "no"
    return n // 2
'''
REWARDS = """
import json

def reward(completion, exchange):
    return len(completion) % 5 + sum(turn["role"] == "tool" for turn in exchange)

def noted(prompts, completions, completion_ids, **others):
    with open("seen.jsonl", "a") as file:
        print(json.dumps([prompts, completions, completion_ids]), file=file)
    return [0] * len(completions)
"""
STOPPER = """
import dataclasses, os, threading, time
from loratrain.plugins import Plugin

@dataclasses.dataclass
class Stopper(Plugin):
    def on_start(self, run):
        def stop_once_busy(mark=os.path.abspath("busy")):
            while not os.path.exists(mark):
                time.sleep(0.05)
            run.request_stop("preempted")
        threading.Thread(target=stop_once_busy, daemon=True).start()
"""
MAX_TOKENS = 90


def call(name, n):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"n": {n}}}}}</tool_call>'


@pytest.fixture(scope="module")
def caller(tmp_path_factory, talker):
    return as_caller(talker, tmp_path_factory.mktemp("caller") / "model")


def as_caller(model, folder):
    shutil.copytree(model, folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    odd_ones = [call("half", "x"), call("other", 1)]
    tokenizer.add_tokens([*odd_ones, *(call("half", n) for n in range(398 - tokenizer.get_vocab_size()))])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    stops = [3, *range(1, 300, 4)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return folder


def flags_in(folder, model, task="grpo"):
    (folder / "tools.py").write_text(TOOLS)
    (folder / "rewards.py").write_text(REWARDS)
    flags = [*task_flags(task, folder), "--model.name", model, f"--{task}.reward", folder / "rewards.py"]
    flags += [f"--{task}.tools", folder / "tools.py", f"--{task}.max-tokens", MAX_TOKENS]
    return [*flags, f"--{task}.tool-turns", 2, f"--{task}.tool-workers", 1, "--max-steps", 4]


@pytest.fixture
def flags(caller, tmp_path):
    return [*flags_in(tmp_path, caller), "--output-dir", "run"]


@pytest.fixture
def rollouts(monkeypatch):
    found, sample = [], OnPolicy.sample

    def recording(self, run, asked, seed):
        found.append((yield from sample(self, run, asked, seed)))
        return found[-1]

    monkeypatch.setattr(OnPolicy, "sample", recording)
    return found


@pytest.fixture
def script(monkeypatch, caller):
    """Has the model say these turns, in each of two answers to one prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(caller)

    def say(*turns):
        remaining = iter(turns)

        def answers(run, prompts, *_, max_tokens):
            yield from ()
            tokens = tokenizer.encode(next(remaining) + "<|im_end|>", add_special_tokens=False)
            return [_sampling.Sampled(tokens[:most]) for most in max_tokens]

        monkeypatch.setattr(_sampling, "answers", answers)
        return ["--batch-size", 1, "--grpo.samples", 2, "--max-steps", 1, "--split.val", 0]

    return say


def seen():
    """What the TRL-style reward got for the first answer."""
    return [values[0] for values in json.loads(Path("seen.jsonl").read_text().splitlines()[0])]


def test_exactly_the_sampled_tokens_are_trained_and_the_loss_is_trls(flags, caller, rollouts, monkeypatch, tmp_path):
    turns, draws, answers = {}, [], _sampling.answers

    def recording(run, prompts, own_draws, *arguments, **options):
        sampled = yield from answers(run, prompts, own_draws, *arguments, **options)
        for prompt, reply, row in zip(prompts, sampled, own_draws, strict=True):
            turns.setdefault(tuple(prompt.tokens), []).append(reply.tokens)
            draws.extend(row[: len(reply.tokens)])
        return sampled

    monkeypatch.setattr(_sampling, "answers", recording)
    adapter = save_adapter(caller, tmp_path / "sft")
    flags += ["--model.adapter", adapter, "--optim.schedule", "constant", "--optim.warmup", 0, "--optim.lr", 1e-3]
    run = train_here(*flags, "--split.val", 0, "--grpo.kl", 0.3, "--micro-tokens", 200)

    tokenizer = transformers.AutoTokenizer.from_pretrained(caller)
    turn_counts, would_differ = set(), 0
    for answer in itertools.chain(*rollouts):
        edges = np.flatnonzero(np.diff(answer.trained, append=False)) + 1
        for start, end in edges.reshape(-1, 2):  # each stretch was sampled, after just the tokens that it follows
            tokens = answer.tokens[start:end].tolist()
            assert tokens in turns[tuple(answer.tokens[:start])]
            would_differ += tokenizer.encode(tokenizer.decode(tokens), add_special_tokens=False) != tokens
        for end, start in edges[1:-1].reshape(-1, 2):
            between = tokenizer.decode(answer.tokens[end:start])
            assert between.startswith("<|im_start|>tool\n") and between.endswith("<|im_end|><|im_start|>assistant\n")
        assert edges[-1] == len(answer.tokens) <= edges[0] + MAX_TOKENS
        turn_counts.add(len(edges) // 2)
    assert turn_counts == {1, 2, 3} and would_differ > 5
    assert len(set(draws)) == len(draws) == sum(answer.trained.sum() for answer in itertools.chain(*rollouts))
    assert curve(run, "length")[0] == pytest.approx(np.mean([answer.trained.sum() for answer in rollouts[0]]))

    settings = {"loss_type": "dapo", "beta": 0.3, "use_bias_correction_kl": False}
    settings |= {"num_iterations": 2, "steps_per_generation": 2, "gradient_accumulation_steps": 2}
    log, _ = trained_by_trl(caller, adapter, rollouts, **settings)
    for name in ("loss", "grad_norm"):
        assert curve(run, name) == pytest.approx([step[name] for step in log], rel=1e-4, abs=1e-6), name


def test_rewards_get_the_last_turn_and_the_whole_exchange(flags, script, rollouts, capsys):
    flags += script("So " + call("half", 8) + call("half", 15), call("other", 1), "the cat")
    run = train_here(*flags, "--grpo.reward", "rewards.py", "rewards.py:noted", "--grpo.max-tokens", 200)
    prompt, turns, ids = seen()
    assert [(turn["role"], turn["content"]) for turn in turns] == [
        ("assistant", "So"),
        ("tool", "4"),
        ("tool", "{'error': 'no'}"),
        ("assistant", ""),
        ("tool", "{'error': 'Tool other not found.'}"),
        ("assistant", "the cat"),
    ]
    assert turns[0]["tool_calls"][1]["function"] == {"name": "half", "arguments": {"n": 15}}
    assert [turn["role"] for turn in prompt] == ["user"]
    assert ids == rollouts[0][0].tokens[rollouts[0][0].trained.argmax() :].tolist()
    expected = {"reward": len("the cat") % 5 + 3, "tools/calls": 3, "tools/failures": 2, "ended": 1}
    assert {name: curve(run, name)[0] for name in expected} == expected
    assert capsys.readouterr().err.count("warning: the tool half failed (AssertionError): 'no'") == 1


def test_secrets_in_an_error_reach_neither_the_model_nor_the_console(flags, script, capsys, monkeypatch):
    monkeypatch.setenv("TIDES_API_KEY", "opensesame")
    error = "'https://host/tides?key=letmein ' + '.' * 160 + __import__('os').environ['TIDES_API_KEY']"  # past the cut
    Path("tools.py").write_text(TOOLS.replace('"no"', error))
    flags += [*script(call("half", 5), "no"), "--grpo.reward", "rewards.py:noted", "--grpo.max-tokens", 400]
    train_here(*flags)
    read, printed = seen()[1][1]["content"], capsys.readouterr().err
    assert read.endswith("${TIDES_API_KEY}'}") and "tides?key=${REDACTED}" in printed
    assert "letmein" not in read + printed and "opens" not in read + printed


@pytest.mark.parametrize(
    ("turns", "more", "roles", "expected"),
    [
        ([call("half", 2)] * 2, ["--grpo.tool-turns", 1], 3, {"tools/calls": 1, "ended": 0}),
        ([call("half", 2)], ["--grpo.max-tokens", 9], 1, {"tools/calls": 1, "ended": 0}),
        ([call("half", 2) + " the" * 9], ["--grpo.max-tokens", 5], 1, {"tools/calls": 0, "ended": 0}),
        ([call("half", "x")], [], 1, {"tools/calls": 0, "tools/malformed": 1, "ended": 1}),
    ],
    ids=["turns", "no room", "cut off", "malformed"],
)
def test_an_answer_ends_at_a_limit(flags, script, capsys, turns, more, roles, expected):
    run = train_here(*flags, *script(*turns), "--grpo.reward", "rewards.py:noted", *more)
    assert len(seen()[1]) == roles
    assert {name: curve(run, name)[0] for name in expected} == expected
    assert ("no room for a reply in --grpo.max-tokens 9" in capsys.readouterr().err) == (9 in more)


def test_a_tool_that_hangs_costs_one_call_and_leaves_no_process(flags, script, monkeypatch):
    started, worker = [], workers.Worker
    monkeypatch.setattr(workers, "Worker", lambda sources: started.append(worker(sources)) or started[-1])
    Path("tools.py").write_text(TOOLS.replace("assert n % 10 != 5", "import time; time.sleep(999)#"))
    flags += [*script(call("half", 2), "no"), "--grpo.reward", "rewards.py:noted", "--grpo.max-tokens", 200]
    run = train_here(*flags, "--grpo.tool-seconds", 0.6)
    assert seen()[1][1]["content"] == "{'error': 'The tool gave no result in 0.6 seconds.'}"
    assert (result(run)["status"], curve(run, "tools/failures")) == ("finished", [1])
    assert len(started) == 2 and all(one.process.returncode is not None for one in started)


def test_a_row_chooses_among_the_tools_and_the_cache_follows_their_schemas(flags, script):
    Path("tools.py").write_text(TOOLS + TOOLS.replace("half", "other"))
    own = {"name": "other", "description": "Mine."}
    rows = [{"prompt": "a"}, {"prompt": "b", "tools": ["other"]}, {"prompt": "c", "tools": [own]}]
    flags += ["--data.path", write_rows("rows.jsonl", rows), "--split.val", 0]

    def openings():
        return [text.partition(" <|")[0] for text in texts(prepared(*flags))]

    assert openings() == ["half:Halves. other:Halves.", "other:Halves.", "other:Mine."]
    Path("tools.py").write_text(Path("tools.py").read_text().replace("Halves", "Divides"))
    assert openings()[0] == "half:Divides. other:Divides."
    with pytest.raises(InputError, match=r"line 2: the row lists the tool other, which --grpo\.tools lacks"):
        prepared(*flags, "--grpo.tools", "tools.py:half")
    without = prepared(*flags, "--grpo.tools", "--data.path", write_rows("own.jsonl", rows[2:]))
    assert "1 list tools, whose calls are not carried out without --grpo.tools" in "".join(without.report)

    flags += ["--data.path", write_rows("one.jsonl", rows[1:2]), "--grpo.reward", "rewards.py:noted"]
    train_here(*flags, *script(call("half", 2), "no"))
    assert "not found" in seen()[1][1]["content"]


@pytest.mark.slow
def test_refusals_and_notices(flags, capsys):
    with pytest.raises(InputError, match=r"--grpo\.tools needs a chat template that handles tool calls. There is none"):
        train_here(*flags, "--data.chat-template", "none")
    Path("tools.py").write_text(f"open('lock', 'x').close()\n{TOOLS}")
    with pytest.raises(InputError, match=r"do not load in a process of their own \(FileExistsError\): .*lock"):
        train_here(*flags)
    train_here(*flags, "--grpo.tools", "--grpo.reward", "reward.py", "--max-steps", 1)
    assert "--grpo.tool-turns has no effect without --grpo.tools" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("task", "step"), [("grpo", 1), ("ppo", 2)])  # within a rollout's steps, and after them
def test_a_run_resumes_and_is_evaluated(caller, tmp_path, capsys, task, step):
    flags = flags_in(tmp_path, caller, task)
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    flags += ["--output-dir", "run", "--plugins", MISHAP]
    assert result(train_here(*flags, "--mishap.step", step))["status"] == "preempted"
    Path("tools.py").write_text(TOOLS.replace("Halves", "Divides"))
    with pytest.raises(InputError, match=f"a schema of --{task}.tools has changed"):
        train_here(*flags)
    Path("tools.py").write_text(TOOLS + "# The body is no part of a run's identity.")
    assert_same_run(train_here(*flags), unbroken)
    scores = json.loads(command(capsys, "eval", "run", "--only", "val"))
    assert scores["tools/calls"] == curve("run", "val_tools/calls")[-1]
    assert scores["reward"] == curve("run", "val_reward")[-1]


@pytest.mark.slow
def test_a_function_from_python_is_a_tool_and_the_data_may_stream(caller, flags):
    exec(TOOLS, scope := {})
    grpo = {"reward": "rewards.py", "max_tokens": MAX_TOKENS, "tool_workers": 1}
    keys = {"model": {"name": caller}, "task": "grpo", "max_steps": 2, "batch_size": 2}
    keys["data"] = {"path": "grpo.jsonl", "stream": True}
    from_file = fit(**keys, grpo=grpo | {"tools": "tools.py"}).folder
    from_object = fit(**keys, grpo=grpo | {"tools": [scope["half"]]}).folder
    assert from_file != from_object
    assert curve(from_object, "grad_norm") == curve(from_file, "grad_norm")
    assert sum(curve(from_object, "tools/calls")) > sum(curve(from_object, "tools/failures"))


@pytest.mark.slow
def test_the_other_commands_and_ways_to_train(flags, capsys):
    flags += ["--max-steps", 1, "--split.val", 0]
    assert "half:Halves." in command(capsys, "preview", *flags)
    assert planned(*flags, "--device", "cpu")["fits"]
    calls = curve(train_here(*flags), "tools/calls")
    for more in (["--lora.r", 0], ["--plugins", "transformers"]):
        assert curve(train_here(*flags, *more, "--fresh"), "tools/calls") == calls


@pytest.mark.slow
def test_a_run_stops_while_a_tool_is_busy(flags, script):
    Path("tools.py").write_text(TOOLS.replace("assert n % 10 != 5", "while open('busy', 'w'): pass #"))
    Path("stopper.py").write_text(STOPPER)
    flags += [*script(call("half", 2)), "--plugins", "stopper.py", "--grpo.tool-seconds", 1e6]
    assert result(train_here(*flags))["status"] == "preempted"


@pytest.mark.slow
def test_two_ranks_equal_one_process(caller, tmp_path):
    """With one prompt a step, the ranks' answers need different numbers of rounds. In validation, one may have none."""
    zero3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    Path("zero3.json").write_text(json.dumps(zero3))
    flags = [*flags_in(tmp_path, caller), "--quant.type", "nf4", "--batch-size", 1, "--grpo.passes", 1]
    flags += ["--split.val", 0.04, "--max-steps", 5]
    backends = {"ddp": [], "fsdp": [], "deepspeed": ["--deepspeed.config", "zero3.json"]}
    plans = [[*flags, "--backend", name, *more, "--output-dir", name] for name, more in backends.items()]
    many_runs(2, tmp_path, [[*plan, "--micro-tokens", 100] for plan in plans])
    alone = train_here(*flags, "--output-dir", "alone", "--grpo.tool-workers", 3)
    assert sum(curve(alone, "tools/calls")) > 0
    for backend, name in itertools.product(backends, ("loss", "grad_norm", "reward", "tools/calls", "val_reward")):
        np.testing.assert_allclose(curve(backend, name), curve(alone, name), rtol=1e-4, atol=1e-5, err_msg=name)
