"""loratrain.fit and loratrain.load, in this process. test_python_processes.py has what needs a process of its own."""

import datetime
import decimal
import functools
import io
import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import peft
import pyarrow as pa
import pytest
import torch
import transformers
import yaml

import loratrain
from loratrain import InputError, Preempted, RunError, limits
from loratrain.arguments import parse
from loratrain.launch.python.digest import digest
from loratrain.plugins import Plugin
from loratrain.plugins.ranking.early_stop import EarlyStop
from loratrain.plugins.score import Score
from loratrain.plugins.tasks.grpo import Grpo
from loratrain.plugins.tasks.sft import Sft
from loratrain.prepare import in_memory

import helpers
from helpers import ROOT, assert_same_run, command, curve, saved_steps, train_here

ROWS = helpers.uneven_chats(24)
PAIRS = [{"prompt": f"the {word} sees {n}", "response": word} for n, word in enumerate(helpers.WORDS)]
SAMPLING = {"samples": 2, "max_tokens": 4, "kl": 0}


@pytest.fixture
def fit(llama):
    """A short run of a tiny model, on rows in memory."""

    def fit(rows=ROWS, data=(), **keys):
        keys = {"model": {"name": llama}, "max_steps": 2, "batch_size": 4} | keys
        return loratrain.fit(data={"path": rows, **dict(data)}, **keys)

    return fit


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    """The command's run of four steps on ROWS as a file."""
    folder = tmp_path_factory.mktemp("unbroken")
    file = helpers.write_rows(folder / "rows.jsonl", ROWS)
    flags = ["--model.name", llama, "--data.path", file, "--max-steps", 4, "--batch-size", 4, "--optim.lr", 0.01]
    return train_here(*flags, "--output-dir", folder / "run")


class Seen(Exception):
    pass


class Peek(Plugin):
    """Ends the call as soon as the settings are read."""

    def on_setup(self, run):
        self.config = run.config
        self.saved = run.config.saved()
        self.folder = run.folder
        raise Seen


def peek(fit, *rows, plugins=(), **keys):
    plugin = Peek()
    with pytest.raises(Seen):
        fit(*rows, plugins=[plugin, *plugins], **keys)
    return plugin


@dataclass
class Watch(Plugin):
    stop: int = limits(99, 1)
    token: str = field(default="", repr=False)
    losses: list = field(default_factory=list)

    def on_step(self, run, metrics):
        self.losses.append(metrics["loss"])
        if run.step == self.stop:
            run.request_stop()
        return {"watched": self.stop}


class At(Plugin):
    """Acts once, after step 2."""

    def __init__(self, action):
        self.actions = [action]

    def on_step(self, run, metrics):
        if run.step == 2 and self.actions:
            self.actions.pop()(run)


def send(*numbers):
    def action(run):
        for number in numbers:
            signal.raise_signal(number)

    return At(action)


# --- Keys ------------------------------------------------------------------------------------------


def test_importing_the_package_imports_nothing_heavy():
    code = "import loratrain, sys; print(*sys.modules); loratrain.fit, loratrain.load; print(*sys.modules)"
    Path("loratrain").symlink_to(ROOT)
    at_import, at_first_use = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert not {"torch", "numpy", "pyarrow", "tyro"} & set(at_import.split())
    assert not {"torch", "pandas", "datasets"} & set(at_first_use.split())
    assert {"fit", "load"} <= set(dir(loratrain))


def test_the_call_trains_as_the_command_does(fit, unbroken, capsys):
    keys = {"max_steps": np.int64(4), "optim": {"lr": np.float32(0.01)}}
    outcome = fit(**keys)
    assert_same_run(outcome.folder, unbroken)
    assert outcome.status == "finished"
    assert outcome.result == helpers.result(outcome.folder)
    assert pd.DataFrame(outcome.metrics)["loss"].dropna().tolist() == curve(unbroken, "loss")

    assert fit(pd.DataFrame(ROWS), **keys) == outcome
    assert "Nothing to do" in capsys.readouterr().out
    assert peek(fit, ROWS[1:], **keys).folder.absolute() != outcome.folder


def test_keys_are_read_as_flags_are_and_overrule_a_file(fit, llama):
    Path("train.yaml").write_text("seed: 3\nlora: {r: 2, alpha: 5}")
    keys = {"lora": {"r": 4, "targets": ("q_proj", "v_proj"), "rslora": np.True_}, "optim.lr": 1e-3, "speed": {}}
    seen = peek(fit, Path("a b.csv"), config=Path("train.yaml"), data={"chat_options": {"think": False}}, **keys)
    flags = "--config train.yaml --lora.r 4 --lora.targets q_proj v_proj --lora.rslora --optim.lr 1e-3 --max-steps 2"
    flags += f" --batch-size 4 --model.name {llama} --data.chat-options think=false"
    typed = parse([*flags.split(), "--data.path", "a b.csv"])
    assert seen.folder == typed.folder()
    assert seen.saved["lora"] == typed.saved()["lora"]


@pytest.mark.parametrize("text", ["It costs ${price}.", "${HOME:-${x}}", "[a, b]", "--help", "007"])
def test_a_string_is_taken_as_written_and_saved_so(fit, text):
    seen = peek(fit, text, data={"system": text})
    assert (seen.config.data.system, seen.config.data.path) == (text, (text,))
    Path("saved.yaml").write_text(yaml.safe_dump({"data": seen.saved["data"]}))
    with helpers.same_environment():
        again = parse(["--config", "saved.yaml"])
    assert (again.data.system, again.data.path) == (text, (text,))


class Misspelt(Plugin):
    def on_stpe(self, run, metrics):
        pass


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_step": 3}, "Unknown setting max_step. Did you mean max_steps"),
        ({"help": True}, "Unknown setting help"),
        ({"max_steps": 0}, "--max-steps must be at least 1, not 0"),
        ({"max_steps": 2.5}, "max_steps must be a whole number, not '2.5'"),
        ({"optim": 3}, "optim is a section"),
        ({"optim": {"lr": 1}, "optim.lr": 2}, "optim.lr is given twice"),
        ({"notes": len}, "notes takes text"),
        ({"config": {"seed": 1}}, "config must be a YAML file's path"),
        ({"config": "none.yaml"}, "none.yaml"),
        ({"ranks": 0}, "ranks must be a whole number"),
        ({"ranks": 2, "seed": -1}, "--seed must be at least 0"),
        ({"ranks": 2, "plugins": [At(n for n in "a")]}, "at cannot be sent to the ranks: cannot pickle 'generator'"),
        ({"rows": []}, "data.path has no rows"),
        ({"rows": pd.DataFrame()}, "data.path has no rows"),
        ({"rows": {"train": ROWS}}, "got a dict. Take one split"),
        ({"data.paths": pd.DataFrame(ROWS)}, 'data.paths takes no rows. Give them as data={"path": rows}'),
        ({"task": None}, "task is None"),
        ({"rows": iter(ROWS)}, "got a list_iterator"),
        ({"rows": [ROWS[0], 3]}, "data.path, row 2: it is a int"),
        ({"rows": [{"text": "a", "image": object()}]}, "row 1: image holds a value of type object"),
        ({"rows": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "two columns are named a"),
        ({"rows": [*PAIRS, {"prompt": "a", "response": float("nan")}]}, "rows.jsonl, line 15: .*skip-bad-rows"),
        ({"plugins": [len]}, "plugins takes a name"),
        ({"plugins": [Sft]}, "Give it as the task"),
        ({"plugins": [At]}, "Cannot make a At"),
        ({"plugins": [Misspelt()]}, "on_stpe is not a hook"),
        ({"plugins": [Watch(stop=0)]}, "--watch.stop must be at least 1"),
        (
            {"data": {"filter": lambda row: row["none"]}},
            r"--data.filter failed in .*test_python.py, line \d+: KeyError",
        ),
    ],
)
def test_bad_input_is_one_error_and_leaves_no_folder(fit, keys, message):
    with pytest.raises(InputError, match=message):
        fit(**keys)
    assert not Path("runs").exists()


def test_an_error_hides_a_secret_after_the_call_too(fit, monkeypatch):
    monkeypatch.setenv("PLACE", "planted-secret")
    Path("train.yaml").write_text("data: {val_path: '${PLACE}.csv'}")
    with pytest.raises(InputError) as caught:
        fit(config="train.yaml")
    assert "${PLACE}.csv" in str(caught.value)
    assert str(InputError("planted-secret")) == "planted-secret"


# --- Rows ------------------------------------------------------------------------------------------


def stored(rows):
    file = io.BytesIO()
    in_memory.write(rows, "rows", file)
    return file.getvalue()


def test_each_container_gives_the_rows_of_the_file():
    table = pa.Table.from_pylist(ROWS)
    for rows in (ROWS, pd.DataFrame(ROWS), table, pa.concat_tables([table[:5], table[5:]]), datasets.Dataset(table)):
        assert stored(rows) == helpers.jsonl(ROWS)
    chosen = datasets.Dataset.from_list(PAIRS).shuffle(seed=1).filter(lambda row: row["response"] != "cat")
    chosen = chosen.select([5, 1, 1, 8])
    assert stored(chosen) == stored(chosen.with_format("numpy")) == helpers.jsonl(list(chosen))
    upper = chosen.with_transform(lambda batch: {"text": [text.upper() for text in batch["prompt"]]})
    assert stored(upper) == helpers.jsonl(list(upper))


def test_gaps_and_mixed_types_keep_their_meaning():
    frame = pd.DataFrame({"a": ["x", 7, None], "b": np.array([0.1, np.nan, 2], np.float32)})
    frame["c"] = pd.array([1, None, 3], "Int64")
    frame["d"] = pd.to_datetime(["2020-01-02", None, "2020-01-03"])
    frame["e"] = [np.array([1, 2]), decimal.Decimal("1.50"), {"on": datetime.date(2020, 1, 2), "off": pd.NA}]
    assert stored(frame).decode().splitlines() == [
        '{"a": "x", "b": 0.1, "c": 1, "d": "2020-01-02", "e": [1, 2]}',
        '{"a": 7, "b": null, "c": null, "d": null, "e": 1.50}',
        '{"a": null, "b": 2.0, "c": 3, "d": "2020-01-03", "e": {"on": "2020-01-02", "off": null}}',
    ]
    ragged = [{"a": 1}, {"b": "é", "a": True}, ROWS[0]["messages"]]
    assert stored(ragged) == helpers.jsonl(ragged)
    classes = datasets.Dataset.from_dict({"label": [1, 0]}).cast_column("label", datasets.ClassLabel(names=["no", "y"]))
    assert stored(classes) == helpers.jsonl([{"label": "y"}, {"label": "no"}])


def test_rows_that_the_cache_has_lost_come_back_with_the_call(fit, capsys):
    data = {"val_path": PAIRS[:3], "cache_dir": "cache"}
    rows = [helpers.write_rows("more.jsonl", PAIRS[3:]), pd.DataFrame(ROWS)]
    outcome = fit(rows, data)
    shutil.rmtree("cache")
    assert loratrain.load(outcome.folder).generate("a", max_tokens=1) is not None
    with pytest.raises(InputError, match="in memory, and the cache cache does not have them"):
        command(capsys, "eval", outcome.folder)
    assert fit(rows, data) == outcome
    assert json.loads(command(capsys, "eval", outcome.folder))["rows"] == len(ROWS) + len(PAIRS) - 3


# --- Objects ---------------------------------------------------------------------------------------


def test_the_users_own_instances_get_the_calls(fit, capsys):
    first, second = Watch(token="planted-secret"), Watch(stop=7)
    outcome = fit(plugins=[first, second, EarlyStop(patience=9)], watch={"stop": 2}, max_steps=5)
    assert (outcome.status, outcome.result["step"]) == ("early_stopped", 2)
    assert first.losses == second.losses == curve(outcome.folder, "loss")
    assert first.stop == 99
    saved = yaml.safe_load((outcome.folder / "config.yaml").read_text())
    assert (saved["watch"], saved["watch_2"], saved["early_stop"]["patience"]) == ({"stop": 2}, {"stop": 7}, 9)

    scores = json.loads(command(capsys, "eval", outcome.folder, "--only", "val"))
    assert scores["loss"] == pytest.approx(outcome.result["last"]["val_loss"], rel=1e-5)
    command(capsys, "merge", outcome.folder)
    assert command(capsys, "generate", outcome.folder, "--prompt", "a", "--max-tokens", 2)
    with pytest.raises(InputError, match="--plugins: watch was an object"):
        train_here("--config", outcome.folder / "config.yaml")
    assert peek(fit, plugins=[Watch], watch={"stop": 3}).config.watch == Watch(stop=3)


def test_a_run_that_has_ended_is_not_passed_off_as_one_with_other_settings(fit, llama, capsys):
    watch = Watch()
    outcome = fit(plugins=[watch])
    assert fit(plugins=[watch, "keep_best"], log_every=2) == outcome
    for keys, change in [
        ({"plugins": [watch], "max_steps": 1}, "--max-steps was 2, and is now 1"),
        ({"plugins": [Watch(stop=1)]}, "--watch.stop was 99, and is now 1; the plugin watch has other code or values"),
        ({"plugins": ["score"]}, "the plugin watch is left out; the plugin score is new"),
    ]:
        with pytest.raises(InputError, match=f"has ended, with other settings: {change}"):
            fit(**keys)
    assert helpers.result(outcome.folder) == outcome.result

    rows = helpers.write_rows("rows.jsonl", ROWS)
    flags = ["--model.name", llama, "--data.path", rows, "--max-steps", 2, "--batch-size", 4]
    train_here(*flags, "--output-dir", outcome.folder)
    assert "not trained or validated again: the plugin watch is left out.\nNothing to do" in capsys.readouterr().out


def test_rewards_are_functions_and_eval_goes_without_them(fit, talker, capsys):
    Path("rewards.py").write_text("def long(completion):\n    return len(completion) / 3")
    keys = {"model": {"name": talker}, "split": {"val": 0.2}}
    from_file = fit(PAIRS, task="grpo", grpo={"reward": "rewards.py", **SAMPLING}, **keys)
    calls = []

    def reward(scale):
        def long(completion):
            calls.append(completion)
            return len(completion) / scale

        return long

    outcome = fit(PAIRS, task=Grpo(reward=[reward(3)], **SAMPLING), **keys)
    assert curve(outcome.folder, "rewards/long/mean") == curve(from_file.folder, "rewards/long/mean") != []
    assert_same_run(outcome.folder, from_file.folder)
    assert calls
    for scale in (3, 4):
        seen = peek(fit, PAIRS, task="grpo", grpo={"reward": reward(scale), **SAMPLING}, **keys)
        assert (seen.folder.absolute() == outcome.folder) == (scale == 3)

    last = outcome.result["last"]
    scores = json.loads(command(capsys, "eval", outcome.folder, "--only", "val"))
    assert (scores["length"], "reward" in scores) == (last["val_length"], False)
    scores = json.loads(command(capsys, "eval", outcome.folder, "--only", "val", "--grpo.reward", "rewards.py"))
    assert scores["reward"] == last["val_reward"]

    fit(PAIRS, task=Grpo(reward=[reward(4)], **SAMPLING), output_dir=outcome.folder, max_steps=3, **keys)
    assert "notice: --grpo.reward was" in capsys.readouterr().out


def test_scorers_are_functions(fit, capsys):
    def letters(answer, expected):
        return len(expected)

    by = [letters, lambda answer: 0.25, "exact"]
    outcome = fit(PAIRS[4:], {"val_path": PAIRS[:4]}, plugins=["score", Watch], score={"by": by, "max_tokens": 2})
    last = outcome.result["last"]
    assert (last["val_letters"], last["val_lambda"]) == (len("theacatdog") / 4, 0.25)
    assert json.loads(command(capsys, "eval", outcome.folder, "--plugins", "score"))["exact"] == last["val_exact"]


def test_a_plugin_that_is_used_again_goes_by_its_new_settings(fit):
    class Mine(Score):
        def on_setup(self, run):
            raise Seen([scorer.name for scorer in self.scorers])

    mine = Mine()
    for name in ("exact", "number"):
        with pytest.raises(Seen, match=name):
            fit(plugins=[mine], mine={"by": name})


def test_a_task_is_an_object_and_no_cache_outlives_a_change_to_it(fit, capsys):
    state = torch.tensor([1])  # which its digest does not see, and the cache's key must

    class Scaled(Sft):
        def example(self, row, encoder):
            return super().example(row | {"response": " cat" * int(state[0])}, encoder)

    def keep(row):
        return len(row["prompt"]) > int(state[0]) * 7

    outcome = fit(PAIRS, task=Scaled)
    assert fit(PAIRS, task=Scaled()) == outcome
    with pytest.raises(InputError, match="has ended, with other settings: --task was"):
        fit(PAIRS, task=type("Scaled", (Scaled,), {"edited": True}), output_dir=outcome.folder)
    assert json.loads(command(capsys, "eval", outcome.folder))["rows"] == len(PAIRS)
    fit(PAIRS, {"filter": keep})
    state[0] = 2
    for keys in ({"task": Scaled}, {"data": {"filter": keep}}):
        with pytest.raises(InputError, match="another run, whose data differs"):
            fit(PAIRS, **keys)


def defined(source, **values):
    exec(compile(source, f"<cell {time.time_ns()}>", "exec"), scope := {"__name__": "__main__", **values})
    return scope["f"]


def test_a_digest_follows_the_code_and_what_it_reads():
    source = "def g(x): return x * W['a']\ndef f(x, k=1):\n    out = []\n    out.append(g(x) + T)\n    return out"
    usual = digest(defined(source, W={"a": 1}, T=1))
    assert digest(defined(f"\n\n# moved\n{source}", W={"a": 1}, T=1, other=5)) == usual
    others = [defined(source, W={"a": 2}, T=1), defined(source, W={"a": 1}, T=2)]
    others += [defined(source.replace(*edit), W={"a": 1}, T=1) for edit in (("*", "+"), ("k=1", "k=2"))]
    others += [functools.partial(others[0], k=k) for k in (1, 2)]
    others += [defined(f"import functools\n@functools.cache\ndef f(x): return {n}") for n in (1, 2)]
    others += [defined(f"class F:\n  def __init__(s, n): s.n = n\n  def __call__(s): s.n\nf = F({n})") for n in (1, 2)]
    assert len({usual, *map(digest, others)}) == len(others) + 1


@pytest.mark.parametrize(
    "source",
    [
        "import argparse\nA = argparse.Namespace(n=N, seen=[])\nf = lambda: A.seen.append(A.n)",
        "import numpy\nA = numpy.array([N])\nf = lambda: A",
        "import pandas\nA = pandas.DataFrame({'a': [[N]]})\nf = lambda: A",
        "import decimal\nA = decimal.Decimal(N)\nf = lambda: A",
        "A = (min, max)[N]\nf = lambda: A",
        "import re\nA = re.compile(str(N)).search\nf = lambda: A",
        "import operator\nf = operator.itemgetter(N)",
        "class C:\n  __slots__ = ['n']\nA = C()\nA.n = N\nf = lambda: A.n",
        "import types\nm = types.ModuleType('m')\nm.__file__, m.n = 'm.py', N\nf = lambda: m.n",
        "class F:\n  def __call__(s, x):\n    n = s.n\n    return lambda: n\nf = F()\nf.n = N",
        "words = [N]\ndef g(x):\n  words = []\n  words.append(x)\nf = lambda x: (g(x), words)",
        "import functools\nclass F:\n  n = functools.cached_property(lambda s: N)\nf = F()",
        "text = str(N)\nf = lambda: text.split().pop()",
    ],
)
def test_a_digest_sees_a_value_wherever_it_is_kept(source):
    first, again, other = (digest(defined(source, N=number)) for number in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    "source",
    [
        "import numpy\nn = numpy.zeros(1)\ndef f(x): n[0] += 1",
        "import types\nA = types.SimpleNamespace(n=0, all=[])\ndef f(x): A.n += 1; A.all.append(x)",
        "import functools as t\nclass F:\n  n = t.cached_property(lambda s: 1)\n  def __call__(s, x): s.n\nf = F()",
        "seen = []\nlog = seen.append\nf = lambda x: log(x)",
        "def make(n):\n  def f(x):\n    nonlocal n\n    n += 1\n  return f\nf = make(0)",
        "n = 0\ndef f(x):\n  global n\n  n += 1",
        "seen, by = [], {}\nf = lambda x: (seen.append(x), by.setdefault(x, []).append(1))",
        "memo = {}\ndef f(x):\n  memo[x] = f",
        "def f(x, seen=set()): seen.add(x)",
        "class F:\n  def __init__(s): s.n, s.all = 0, []\n  def __call__(s, x): s.n += 1; s.all.append(x)\nf = F()",
    ],
)
def test_a_digest_leaves_out_what_the_function_changes(source):
    function = defined(source)
    before = digest(function)
    function("a")
    assert digest(function) == before


def test_a_digest_of_code_that_all_calls_all_else_is_quick():
    calls = ", ".join(f"g{n}" for n in range(40))
    source = "".join(f"def g{n}(): return {calls}\n" for n in range(40)) + "f = g0"
    assert digest(defined(source)) == digest(defined(source))


def test_functions_with_one_digest_stay_apart(fit):
    rewards = [functools.partial(torch.dot, torch.tensor([n])) for n in (1, 2)]
    assert len(set(peek(fit, plugins=["score"], score={"by": rewards}).config.score.by)) == 2


# --- Stopping --------------------------------------------------------------------------------------


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Preempted)])
def test_a_signal_saves_and_raises_and_the_same_call_goes_on(fit, unbroken, number, raised):
    keys = {"plugins": [send(number)], "max_steps": 4, "optim": {"lr": 0.01}}
    with pytest.raises(raised, match="has saved step 2"):
        fit(**keys)
    (folder,) = Path("runs").iterdir()
    assert (saved_steps(folder), helpers.result(folder)["status"]) == ([2], "preempted")
    assert fit(**keys).folder == folder.absolute()
    assert_same_run(folder, unbroken)


def test_a_stop_that_a_plugin_asks_for_is_returned(fit):
    assert fit(plugins=[At(lambda run: run.request_stop("preempted"))], max_steps=4).status == "preempted"


@pytest.mark.parametrize(
    ("action", "raised", "message"),
    [
        (lambda run: sys.exit(3), RunError, r"called exit\(3\)"),
        (lambda run: loratrain.fit(), RunError, "Another fit is running"),
        (lambda run: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_failure_raises(fit, action, raised, message):
    with pytest.raises(raised, match=message):
        fit(plugins=[At(action)], output_dir="run")
    assert helpers.result("run")["status"] == "failed"


# --- load ------------------------------------------------------------------------------------------


def their_answer(model, turns, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :].tolist()
    return tokenizer.decode([token for token in tokens if token not in model.generation_config.eos_token_id])


def test_generate_gives_the_answers_of_transformers_and_peft(llama, unbroken, capsys):
    reference = peft.PeftModel.from_pretrained(helpers.their_model(llama), unbroken / "adapter")
    chats = [helpers.chat(*turns)["messages"] for turns in (["the cat"], ["a dog", "yes", "red tree"], ["no"])]
    expected = [their_answer(reference, chat, llama) for chat in chats]
    command(capsys, "merge", unbroken / "adapter", "--output-dir", "lr=1", "--export.dtype", "fp32")
    shutil.copytree(unbroken, "${NOT_SET}")
    base = loratrain.load(model={"name": llama}, max_tokens=12)
    for folder in ("${NOT_SET}", unbroken / "adapter", "lr=1"):
        model = loratrain.load(folder, batch_size=2)
        assert model.generate(["the cat", chats[1], {"prompt": "no"}], max_tokens=12) == expected
    assert base.generate(chats) != expected
    assert model.generate("the cat", max_tokens=12) == model.generate(chats[0], max_tokens=12) == expected[0]
    assert model.generate(pd.DataFrame({"prompt": ["the cat", "no"]}), max_tokens=12) == expected[::2]
    assert model.generate([]) == []
    with_system = their_answer(reference, [{"role": "system", "content": "small"}, *chats[0]], llama)
    assert model.generate("the cat", system="small", max_tokens=12) == with_system != expected[0]


def test_generate_draws_by_its_seed_and_checks_its_input(unbroken):
    model = loratrain.load(unbroken, max_tokens=8, temperature=2)
    state = torch.get_rng_state()
    first, again, other = (model.generate("a", seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert model.generate("a") != model.generate("a")
    assert model.generate("a", top_p=1e-6) == model.generate("a", temperature=0)
    assert torch.equal(torch.get_rng_state(), state)
    for call, message in [
        (lambda: model.generate("a", max_tokens=0), "max_tokens must be at least 1"),
        (lambda: model.generate(["a", None]), "Prompt 2: it is missing"),
        (lambda: model.generate(3), "takes a string"),
        (lambda: model.generate(pd.DataFrame(PAIRS).iloc[0]), "may be a row or a column"),
        (lambda: model.predict("a"), "no head"),
        (lambda: loratrain.load("nowhere/at/all"), "nowhere"),
        (lambda: loratrain.load(unbroken, seed=1), "seed has no effect"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_predict_gives_the_outputs_of_transformers_and_peft(fit, llama, task):
    labels = ["x", "y", "z"] if task == "classification" else [0.5]
    rows = [{"words": row["prompt"], "label": labels[n % len(labels)]} for n, row in enumerate(PAIRS)]
    folder = fit(rows, {"columns": {"input": "words"}}, task=task, optim={"lr": 0.01}).folder
    base = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=len(labels))
    reference = peft.PeftModel.from_pretrained(base, folder / "adapter")
    texts = ["a red house", "no"]
    expected = []
    for text in texts:
        output = reference(**helpers.tiny_tokenizer()(text, return_tensors="pt")).logits[0].detach()
        if task == "regression":
            expected.append({"prediction": pytest.approx(float(output), rel=1e-4)})
        else:
            confidence = pytest.approx(float(output.softmax(0).max()), rel=1e-4)
            expected.append({"prediction": labels[output.argmax()], "confidence": confidence})

    model = loratrain.load(folder)
    assert model.predict(texts) == model.predict(pd.DataFrame({"words": texts})) == expected
    assert model.predict(texts[0]) == model.predict({"words": texts[0]}) == expected[0]
    nothing = dict.fromkeys(model.predict("no"))
    assert model.predict(pd.Series([None, "no", " "])) == [nothing, expected[1], nothing]
    assert model.labels == (labels if len(labels) > 1 else [])
    with pytest.raises(InputError, match="writes no text"):
        model.generate("a")


def test_a_loaded_model_can_answer_within_a_fit(fit, unbroken):
    model = loratrain.load(unbroken, max_tokens=4)
    answers = []

    def ask(run):
        answers.extend(judge.generate("a") for judge in (model, loratrain.load(unbroken, max_tokens=4)))

    outcome = fit(plugins=[At(ask)], max_steps=4, optim={"lr": 0.01})
    assert answers == [model.generate("a")] * 2
    assert_same_run(outcome.folder, unbroken)
