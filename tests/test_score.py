"""The score plugin in training and in `loratrain eval`, against transformers' answers and a scorer written by hand."""

import functools
import json
import shutil
from pathlib import Path

import peft
import pytest
import transformers
import yaml
from test_report import HOSTILE, Page
from test_trackers import DIARY, entries

from loratrain import InputError, RunError
from loratrain.launch import evaluate, jobs
from loratrain.plugins import _loading, _setup
from loratrain.plugins.score import _saved

import helpers
import pipelines
from answers import by_hand, greedy, orders, saved
from helpers import MISHAP, chat, command, curve, many_runs, result, saved_steps, train_here, write_rows
from objectives import task_flags
from services import everything_in

ROWS = {"train": orders(200, mistaken="dog"), "val": orders(12, seed=1), "test": orders(10, seed=2)}
SCORED = ["--plugins", "score", "--score.by", "exact", "number", "json"]
FIELDS = ("s", "n")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    train, val, test = (write_rows(folder / f"{split}.jsonl", rows) for split, rows in ROWS.items())
    return ["--data.path", train, "--data.val-path", val, "--data.test-path", test, "--batch-size", 8]


@pytest.fixture(scope="module")
def base_run(tmp_path_factory, llama, data):
    """All weights are trained, to be wrong only about cats."""
    folder = tmp_path_factory.mktemp("base")
    flags = ["--data.path", write_rows(folder / "cats.jsonl", orders(200, mistaken="cat")), "--output-dir", folder]
    flags += ["--lora.r", 0, "--optim.lr", 5e-3, "--max-steps", 60]
    return train_here("--model.name", llama, *data, *flags)


@pytest.fixture(scope="module")
def flags(base_run, data):
    return ["--model.name", base_run / "model", *data, "--lora.r", 4, "--optim.lr", 0.01, "--max-steps", 2]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, flags):
    """An adapter that is wrong about dogs instead, so some rows get better and some worse."""
    folder = tmp_path_factory.mktemp("scored")
    stored = ["--plugins", "folder_store", "--folder-store.path", folder, "--folder-store.run-name", "stored"]
    return train_here(*flags, *SCORED, *stored, "--max-steps", 20, "--output-dir", folder / "run")


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


@pytest.fixture
def no_weights(monkeypatch):
    def fail(*arguments):
        pytest.fail("the weights were loaded")

    monkeypatch.setattr(_setup, "wrap", fail)
    monkeypatch.setattr(_loading.pretrained, "materialise", fail)


@functools.cache
def theirs(folder, split, adapter=None):
    """transformers' answers, and their scores by hand."""
    model = helpers.their_model(folder)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    answers = greedy(model.eval(), tokenizer, [row["messages"][:-1] for row in ROWS[split]], 64)
    return answers, by_hand(answers, [row["messages"][-1]["content"] for row in ROWS[split]], FIELDS)


def evaluated(capsys, *arguments):
    """The JSON on stdout, and stderr."""
    capsys.readouterr()
    with helpers.same_environment():
        evaluate.main(helpers.words(arguments), "loratrain eval")
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def eval_settings(*arguments):
    with helpers.same_environment():
        return evaluate._read_settings(helpers.words(arguments), "loratrain eval")


def answers_in(path, key="answer"):
    return [record[key] for record in saved(path)]


# --- Training ---


def test_training_has_transformers_answers_and_the_scores_by_hand(trained, base_run):
    base = base_run / "model"
    for split, step, adapter in (("val", 0, None), ("val", 20, trained / "adapter"), ("test", 20, trained / "adapter")):
        answers, scores = theirs(base, split, adapter)
        assert 0 < scores["exact"] < 1, "or the test shows little"
        path = trained / "answers" / f"{split}-step-{step:06d}.jsonl"
        assert answers_in(path) == answers
        assert answers_in(path, "expected") == [row["messages"][-1]["content"] for row in ROWS[split]]
        for name, score in scores.items():
            ours = (
                result(trained)["test"][f"test_{name}"]
                if split == "test"
                else curve(trained, f"val_{name}")[step // 20]
            )
            assert ours == pytest.approx(score), name


def test_scoring_leaves_the_loss_alone_and_may_come_and_go_between_resumes(flags):
    flags = [*flags, "--max-steps", 4, "--eval-every", 1, "--lora.dropout", 0.2]
    unbroken = train_here(*flags, "--output-dir", "plain")
    sampled = ["--plugins", "score", "--score.temperature", 1, "--score.max-rows", 3]
    first = train_here(*flags, "--plugins", MISHAP, "--mishap.step", 1)
    assert train_here(*flags, *sampled, "--plugins", MISHAP, "--mishap.step", 3) == first
    assert result(first)["status"] == "preempted"
    helpers.assert_same_run(train_here(*flags), unbroken)
    assert len(curve(first, "val_exact")) == 2


SCRIPTED = """
calls = []

def score(answer, expected):
    calls.append(answer)
    return [0.0, 0.1, 0.2, 0.9, 0.3, 0.4, 0.7][len(calls) - 1]  # a trial, steps 0 to 4, and the test
"""


@pytest.mark.parametrize("metric", ["mine", pytest.param("val_mine", marks=pytest.mark.soak)])
def test_a_score_chooses_the_checkpoints_and_stops_early(flags, metric):
    Path("mine.py").write_text(SCRIPTED)
    flags = [*flags, "--max-steps", 9, "--eval-every", 1, "--save-every", 1, "--early-stop.patience", 2]
    for plugin in ("export_best", "keep_best", "early_stop"):
        flags += ["--plugins", plugin, f"--{plugin}.metric", metric]
    run = train_here(*flags, "--plugins", "score", "--score.by", "mine.py", "--score.max-rows", 1)
    assert (result(run)["status"], result(run)["exported_step"]) == ("early_stopped", 2)
    assert saved_steps(run) == [2, 3, 4]
    assert result(run)["test"]["test_mine"] == 0.7


def test_the_test_rows_are_answered_by_the_exported_weights_and_trackers_get_the_scores(flags, base_run):
    Path("diary.py").write_text(DIARY)
    worst = ["--plugins", "export_best", "--export-best.metric", "val_exact", "--export-best.mode", "min"]
    run = train_here(*flags, *SCORED, *worst, "--plugins", "./diary.py", "--max-steps", 9, "--eval-every", 3)
    scores = curve(run, "val_exact")
    step = 3 * scores.index(min(scores[1:]), 1)
    assert result(run)["exported_step"] == step < 9
    answers, by_their_answers = theirs(base_run / "model", "test", run.absolute() / "adapter")
    assert answers_in(run / "answers" / f"test-step-{step:06d}.jsonl") == answers
    logged = [metrics for _, metrics in entries("log")]
    assert [metrics["val/exact"] for metrics in logged if "val/exact" in metrics] == scores
    assert logged[-1]["final/test_exact"] == pytest.approx(by_their_answers["exact"])


def test_a_function_that_fails_in_training_loses_no_step(flags):
    Path("mine.py").write_text(SCRIPTED.replace("0.2,", "'bad',"))
    flags = [*flags, "--max-steps", 3, "--eval-every", 2, "--output-dir", "run", "--plugins", "score", "export_best"]
    flags += ["--score.by", "mine.py", "--score.max-rows", 1, "--export-best.metric", "mine"]
    with pytest.raises(InputError, match=r"--score\.by mine\.py gave 'bad' for the answer.*same command goes on"):
        train_here(*flags)
    assert saved_steps("run") == [2]
    Path("mine.py").write_text("def score(answer):\n    return len(answer)")
    assert result(train_here(*flags))["status"] == "finished"
    assert len(curve("run", "loss")) == 3


STOPPER = """
from loratrain.plugins import Plugin

class Stopper(Plugin):
    def on_start(self, run):
        def note(module, arguments, keywords, outputs):
            if keywords.get("cache") and run.step == 2:
                run.result.setdefault("beats", []).append(run.passes_done)
                if len(run.result["beats"]) == 3:
                    os.kill(os.getpid(), signal.SIGTERM)

        run.model.register_forward_hook(note, with_kwargs=True)
"""


def test_a_signal_during_sampling_stops_at_that_pass(flags):
    Path("stopper.py").write_text("import os, signal" + STOPPER)
    run = train_here(*flags, *SCORED, "--plugins", "./stopper.py")
    first = result(run)["beats"][0]
    assert result(run)["beats"] == [first, first + 1, first + 2], "each pass is a sign of life"
    assert (result(run)["status"], saved_steps(run)) == ("preempted", [2])
    assert len(curve(train_here(*flags, *SCORED), "val_exact")) == 2


def test_sampled_answers_that_are_cut_off_are_counted(flags, trained, capsys):
    short = [*flags, *SCORED, "--max-steps", 1, "--score.max-tokens", 3]
    run = train_here(*short, "--score.max-rows", 5, "--score.temperature", 3, "--output-dir", "short")
    assert not all(answer.startswith("{") for answer in answers_in(run / "answers/val-step-000000.jsonl")), "sampled"
    assert curve(run, "val_answers_cut_off") == [1, 1]
    assert curve(trained, "val_answers_cut_off") == [0, 0]
    said = capsys.readouterr().out
    for words in (
        "5 of the 12 validation rows",
        "5 of the rows' own answers are longer",
        "5 of 5 answers had not ended",
    ):
        assert words in said


@pytest.mark.soak
def test_sampled_answers_do_not_depend_on_their_batches(flags, trained):
    whole = answers_in(trained / "answers/val-step-000000.jsonl")
    hot = [*flags, *SCORED, "--max-steps", 1, "--score.temperature", 3, "--score.max-tokens", 16, "--score.at-a-time"]
    runs = [train_here(*hot, count, "--output-dir", f"hot-{count}") for count in (5, 12)]
    few, many = (answers_in(run / "answers/val-step-000000.jsonl") for run in runs)
    assert few == many != whole


def test_the_memory_plan_counts_the_cache(flags):
    flags = [*flags, *SCORED, "--score.max-tokens", 2000, "--memory.limit-gb", 0.001]
    with pytest.raises(InputError, match=r"a lower --score\.at-a-time"):
        train_here(*flags)


@pytest.mark.soak
def test_an_answer_ends_at_the_models_last_position(llama, data):
    shutil.copytree(llama, "short")
    settings = json.loads(Path("short/config.json").read_text())
    Path("short/config.json").write_text(json.dumps(settings | {"max_position_embeddings": 40}))
    run = train_here("--model.name", "short", *data, "--max-steps", 1, "--plugins", "score", "--score.max-rows", 3)
    assert curve(run, "val_answers_cut_off")[0] == 1


@pytest.mark.soak
@pytest.mark.parametrize("more", [["--data.stream"], ["--task", "dpo"], ["--task", "grpo"]], ids=str)
def test_other_objectives_and_streams_ask_the_same(flags, trained, more):
    if "--task" in more:
        turns = [row["messages"] for row in ROWS["val"]]
        rows = [{"prompt": asked["content"], "chosen": told["content"], "rejected": "no"} for asked, told in turns]
        more = [
            *more,
            "--data.path",
            write_rows("rows.jsonl", rows),
            "--data.val-path",
            "rows.jsonl",
            "--data.test-path",
        ]
    if "grpo" in more:
        Path("reward.py").write_text("def reward(completion):\n    return len(completion)")
        more += ["--grpo.reward", "reward.py", "--grpo.samples", 2, "--grpo.max-tokens", 2]
    run = train_here(*flags, *SCORED, *more, "--max-steps", 1)
    assert saved(run / "answers/val-step-000000.jsonl") == saved(trained / "answers/val-step-000000.jsonl")


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("--score.by exakt", "no such scorer. Did you mean exact"),
        ("--score.by absent.py", "no such Python file"),
        ("--score.by broken.py", "line 2: NameError"),
        ("--score.by json", "no held-out row's answer holds JSON"),
        ("--score.by number", "no held-out row's answer holds a number"),
        ("--score.by tool_calls", "no held-out row's last reply is a tool call"),
        ("--split.val 0", "needs held-out rows"),
        ("--data.path text.jsonl", "None of the validation rows can be scored: 2 are plain text"),
        ("--task pretrain", "--task pretrain has no answers"),
        ("--plugins early_stop --early-stop.metric test_exact", "Use val_exact"),
        ("--plugins export_best --export-best.metric val_json", "Add --plugins score --score.by json"),
        ("--without score --plugins keep_best --keep-best.metric exact", "Add --plugins score --score.by exact"),
    ],
)
@pytest.mark.usefixtures("no_weights")
def test_what_cannot_work_is_refused_before_the_weights_load(tiny, more, said):
    Path("broken.py").write_text("def score(answer):\n    return missing")
    write_rows("text.jsonl", [{"text": f"a cat {number}"} for number in range(40)])
    with pytest.raises(InputError, match=said):
        train_here(*tiny, "--plugins", "score", *more.split())


@pytest.mark.parametrize("task", ["classification", "regression", "reward"])
@pytest.mark.usefixtures("no_weights")
def test_a_task_with_a_head_is_refused(llama, task):
    with pytest.raises(InputError, match=f"--task {task} has no answers"):
        train_here("--model.name", llama, *task_flags(task), "--plugins", "score")


# --- The saved answers ---


def test_answers_are_never_data_and_replace_nobodys_file(flags, run, llama):
    shutil.copytree(run / "answers", "data/copied")
    write_rows("data/own.jsonl", [chat("a cat", "yes")])
    assert len(helpers.prepared("--model.name", llama, "--data.path", "data").train) == 1

    Path("mine/answers").mkdir(parents=True)
    Path("mine/answers/val-step-000000.jsonl").write_text("my work")
    with pytest.raises(InputError, match="answers is where the answers would be saved"):
        train_here(*flags, *SCORED, "--output-dir", "mine")

    (run / "answers/eval-test.jsonl").write_text("with my notes")
    assert _saved.write(run, "eval-test", [{"row": 0}]).name == "eval-test-2.jsonl"
    train_here(*flags, "--output-dir", run, "--fresh")
    assert (run / "earlier-1/answers/eval-test.jsonl").read_text() == "with my notes"
    assert not (run / "answers").exists()


# --- loratrain eval ---


def test_eval_compares_with_the_base_on_the_held_out_rows(run, trained, base_run, capsys):
    answers, scores = theirs(base_run / "model", "test", trained / "adapter")
    base_answers, base_scores = theirs(base_run / "model", "test")
    assert answers != base_answers
    output, said = evaluated(capsys, run, "--plugins", "score", "--against-base")
    for name in scores:
        assert (output[name], output[f"base_{name}"]) == pytest.approx((scores[name], base_scores[name]))
        assert output["against_base"][name]["difference"] == pytest.approx(scores[name] - base_scores[name])
    assert (output["rows_used"], output["rows_answered"]) == ("test", 10)
    assert (answers_in(output["answers"]), answers_in(output["answers"], "base_answer")) == (answers, base_answers)
    assert "These are the test rows" in said
    assert f"exact: {output['against_base']['exact']['verdict']}." in said
    assert "Test rows, against the base" in Page(run / "report.html").text
    assert output["warnings"] == []


def test_a_verdict_on_trained_rows_has_its_warning_with_it(run, data, capsys):
    few = ["--score.max-rows", 1, "--score.max-tokens", 1, "--data.max-samples", 4]
    output, _ = evaluated(capsys, run, "--against-base", "--data.path", Path(data[1]).parent, *few)
    (warning,) = output["warnings"]
    assert "the model was trained on train.jsonl" in warning
    assert warning in Page(run / "report.html").text


def test_eval_can_leave_the_plugin_out_or_add_another(trained):
    without = eval_settings(trained, "--without", "score")
    assert (hasattr(without, "score"), without.only) == (False, "all")
    assert eval_settings(trained, "--plugins", "samples").score.by == ("exact", "number", "json")


@pytest.mark.slow
def test_a_run_without_the_plugin_gets_it_beside_its_own_and_is_as_released_without(flags, capsys):
    flags = [*flags, "--data.val-path", "--data.test-path", "--data.max-samples", 40, "--split.val", 0.2]
    flags += ["--plugins", "samples", "score", "--without", "score"]
    run = train_here(*flags, "--samples.prompts", "a", "--samples.max-tokens", 1)
    output, _ = evaluated(capsys, run)
    assert (output.keys(), output["rows"]) == ({"loss", "perplexity", "rows", "scored"}, 200)

    for named in ([run], ["--output-dir", run], ["--config", run / "config.yaml"]):
        config = eval_settings(*named, "--plugins", "score")
        assert (set(config.plugins), config.samples.prompts, config.only) == ({"samples", "score"}, ("a",), "val")

    Path("mine.py").write_text("def score(answer):\n    print('chatter')\n    return 1")
    output, _ = evaluated(capsys, run, "--plugins", "score", "--score.by", "mine.py")
    assert (output["rows_used"], output["loss"]) == ("val", pytest.approx(curve(run, "val_loss")[-1], rel=1e-5))
    output, said = evaluated(capsys, run, "--plugins", "score", "--only", "all", "--score.max-rows", 2)
    assert (output["rows"], output["rows_answered"]) == (200, 2)
    assert "the model was trained on train.jsonl" in said
    output, said = evaluated(capsys, run, "--plugins", "score", "--data.path", write_rows("new.jsonl", orders(3, 5)))
    assert (output["rows_used"], output["rows"], "warning" in said) == ("all", 3, False)


@pytest.mark.slow
def test_all_weights_are_compared_with_the_model_that_they_began_as(base_run, llama, capsys):
    output, _ = evaluated(capsys, base_run, "--plugins", "score", "--against-base", "--output-dir", "elsewhere")
    assert answers_in("elsewhere/answers/eval-test.jsonl", "base_answer") == theirs(llama, "test")[0]
    assert output["against_base"]["exact"]["verdict"] == "better than the base, by more than noise"
    cut_off = sum(answers_in(output["answers"], "base_cut_off"))
    assert f"in {cut_off} of 10 rows, only the base's answer was cut off" in output["warnings"][0]


@pytest.mark.parametrize(
    "more",
    [
        "--quant.type nf4 --lora.full-modules norm --lora.tokens {new} --data.system <99>",
        pytest.param("--data.chat-template llama3 --lora.full-modules norm lm_head", marks=pytest.mark.soak),
        pytest.param(
            "--quant.type nf4 --export.what model --lora.tokens {new} --data.system <99>", marks=pytest.mark.soak
        ),
    ],
)
def test_the_base_answers_as_step_0_did(flags, capsys, more):
    more = more.format(new=" ".join(f"<{number}>" for number in range(100)))
    run = train_here(*flags, "--plugins", "score", "--score.max-tokens", 16, *more.split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(next(run.glob("*/tokenizer.json")).parent)
    assert "<99>" not in more or tokenizer.convert_tokens_to_ids("<99>") >= 400, "past the base's own table"
    output, _ = evaluated(capsys, run, "--against-base", "--only", "val")
    assert answers_in(output["answers"], "base_answer") == answers_in(run / "answers/val-step-000000.jsonl")
    assert answers_in(output["answers"]) == answers_in(run / "answers/val-step-000002.jsonl")


def test_eval_refuses_what_it_cannot_compare(flags, llama, data, capsys, request):
    unsplit = train_here(*flags, "--data.val-path", "--data.test-path", "--split.val", 0, "--max-steps", 1)
    request.getfixturevalue("no_weights")
    with pytest.raises(InputError, match="held out no rows"):
        evaluated(capsys, unsplit, "--plugins", "score")
    with pytest.raises(InputError, match="Add --plugins score"):
        evaluated(capsys, unsplit, "--against-base")
    with pytest.raises(InputError, match="so it has no base"):
        evaluated(capsys, llama, *data, "--plugins", "score", "--against-base")


# --- The report ---


def test_the_report_has_the_scores_and_the_rows_that_got_worse_as_text(run, capsys):
    before, after = (saved(run / f"answers/val-step-{step:06d}.jsonl") for step in (0, 20))
    pairs = zip(before, after, strict=True)
    worse = [new for old, new in pairs if any(new["scores"][name] < score for name, score in old["scores"].items())]
    page = Page(run / "report.html")
    assert f"{len(worse)} of 12 rows got worse" in page.text
    assert worse
    assert [record for record in after if record["prompt"] in page.text] == worse
    assert "\nJson field n\n" in page.text, "a chart's title"

    worse[0]["answer"] = HOSTILE
    write_rows(run / "answers/val-step-000020.jsonl", after)
    command(capsys, "report", run)
    assert HOSTILE in Page("report.html").text
    assert not {"script", "img"} & {tag for tag, _ in Page("report.html").tags}
    (run / "answers/val-step-000020.jsonl").write_text('{"row": 0}')
    command(capsys, "report", run)
    assert "got worse" not in Page("report.html").text


def test_a_store_gets_the_scores_and_no_held_out_row(trained):
    stored = trained.parent / "stored" / "v1"
    assert "of 12 rows got worse" in Page(stored / "report.html").text
    prompts = [row["messages"][0]["content"].encode() for row in ROWS["val"]]
    assert not any(prompt in content for _, content in everything_in(stored) for prompt in prompts)


def test_a_report_of_several_runs_fills_the_best_cells_of_a_run_whose_best_is_its_last(run, base_run, capsys):
    assert result(base_run)["best"] == result(base_run)["last"]
    other = result(run)
    (run / "result.json").write_text(json.dumps(other | {"best": other["last"] | {"step": 9, "val_loss": 0.01}}))
    command(capsys, "report", base_run, run)
    cells = Page("report.html").text.partition("best_val_loss\n")[2].split()[:2]
    expected = [result(folder)["best"]["val_loss"] for folder in (base_run, run)]
    assert list(map(float, cells)) == pytest.approx(expected, rel=1e-3)
    assert "best_val_loss" not in Page(base_run / "report.html").text


# --- Ranks, sweeps and the pipeline ---


@pytest.mark.parametrize(
    "backends",
    [
        pytest.param({"ddp": [], "fsdp": []}, marks=pytest.mark.slow, id="ddp-fsdp"),
        pytest.param({"deepspeed": ["--deepspeed.config", "zero3.json"]}, marks=pytest.mark.soak, id="deepspeed"),
    ],
)
def test_the_answers_are_the_same_on_two_ranks_under_each_backend(flags, tmp_path, backends):
    zero3 = {"stage": 3, "stage3_param_persistence_threshold": 0}
    Path("zero3.json").write_text(json.dumps({"zero_optimization": zero3}))
    flags = [*flags, *SCORED, "--data.test-path", "--score.max-tokens", 24]
    alone = train_here(*flags)
    flags += ["--micro-tokens", 100, "--score.at-a-time", 5]  # three batches, so one rank runs out
    many_runs(
        2, tmp_path, [[*flags, "--backend", name, *more, "--output-dir", name] for name, more in backends.items()]
    )
    for name in backends:
        for file in ("answers/val-step-000000.jsonl", "answers/val-step-000002.jsonl"):
            assert saved(Path(name, file)) == saved(alone / file), name
        assert curve(name, "val_exact") == curve(alone, "val_exact")


@pytest.mark.slow
def test_a_sweep_ranks_by_a_score(flags, capsys, monkeypatch):
    start = jobs.Job

    def in_this_process(words, log, share):  # test_sweep.py has trials in processes of their own
        train_here(*words[len(jobs.train_command(1)) :])
        return start(["true"], log, share)

    monkeypatch.setattr(jobs, "Job", in_this_process)
    space = {"method": "grid", "metric": {"name": "exact", "goal": "maximize"}}
    Path("sweep.yaml").write_text(yaml.safe_dump(space | {"parameters": {"optim.lr": {"values": [0.1, 1e-6]}}}))
    with pytest.raises(InputError, match="Add --plugins score"):
        command(capsys, "sweep", "sweep.yaml", *flags)
    command(capsys, "sweep", "sweep.yaml", *flags, *SCORED, "--output-dir", "sweep")
    ranked = [
        (trial["trial"], trial["score"]) for trial in json.loads(Path("sweep/ranking.json").read_text())["trials"]
    ]
    assert ranked == [(number, curve(f"sweep/trial-00{number}", "val_exact")[-1]) for number in (1, 0)]


def manifest_with(*plugins):
    settings = yaml.safe_load(Path("manifest.yaml").read_text()) | {"plugins": list(plugins)}
    del settings["pace"]
    Path("manifest.yaml").write_text(yaml.safe_dump(settings))


@pytest.mark.usefixtures("project")
def test_a_gate_that_no_model_could_pass_is_refused_at_once(capsys):
    manifest_with()
    for gate, said in (("exact is high", "write a metric"), ("exact >= 0.5", "Add --plugins score")):
        with pytest.raises(InputError, match=said):
            command(capsys, "pipeline", "manifest.yaml", "--check", "--output.gate", gate)


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_score_gates_the_pipeline(flags, trained, inbox, capsys):
    manifest_with("score")
    reached = result(trained)["test"]["test_exact"]
    pipeline = ["pipeline", "manifest.yaml", *flags, "--max-steps", 20, "--output.gate", "val_loss < 9"]
    with pytest.raises(RunError, match=f"does not pass output.gate: test_exact is {reached:g}, and must be > "):
        command(capsys, *pipeline, f"exact > {reached}")
    assert pipelines.git("tag") == ""
    command(capsys, *pipeline, f"exact >= {reached}")
    assert pipelines.tagged()["metrics"]["test_exact"] == reached
    assert pipelines.events(inbox) == [("failure", "failed"), ("success", "finished")]
    assert len(pipelines.attempts()) == 1
    assert len(saved(pipelines.RUN / "answers/eval-test.jsonl")) == 10
