"""--data.weights: the order of draws, the splits, the reports, and whole runs."""

import itertools
import json
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from test_stream import take

import loratrain
from loratrain import InputError, data, train
from loratrain.arguments import parse
from loratrain.launch.pipeline import manifest as manifests
from loratrain.launch.pipeline.bundle import Bundle
from loratrain.launch.providers.ssh import Ssh
from loratrain.plugins._direction import lower_is_better
from loratrain.prepare import windows
from loratrain.prepare.dataset import prepare
from loratrain.prepare.mixture import Mixture, names_of

import helpers
import objectives
from helpers import CPU, MISHAP, chat, command, curve, result, their_loss, their_model, train_here, write_rows

CHATS = [chat("a", f"cat {number}") for number in range(60)]
PAIRS = [{"prompt": "the", "response": f"dog {number} runs"} for number in range(10)]
WEIGHTS = [(0.7, 0.3), (1, 1, 1), (0.01, 0.99), (5, 3, 2, 1, 1), (90, *[1] * 10), (0.31, 0.17, 0.23, 0.29)]


def two_sources(model, folder=Path()):
    paths = write_rows(folder / "cats.jsonl", CHATS), write_rows(folder / "dogs.jsonl", PAIRS)
    return ["--model.name", model, "--data.path", *paths, "--data.weights", 0.7, 0.3, "--split.val", 0.2]


@pytest.fixture
def mixed(llama):
    return two_sources(llama)


def dataset_of(*flags):
    return prepare(parse(helpers.words(flags)))


def keys(examples):
    return [tuple(example.tokens) for example in examples]


def steps_of(rows, steps, seed=0, rank=0, ranks=1, part=(0, 1), size=10):
    loader = data.Loader(rank, ranks, CPU, 999, False, lambda tokens, scored: tokens)
    return [keys(step.examples) for step in loader.training(rows, size, seed, steps, part)]


# --- The order ---


@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_shares_hold_in_every_window(weights):
    sources = np.array(list(itertools.islice(Mixture(weights).sources(0), 2000)))
    for source, weight in enumerate(weights):
        ahead = np.cumsum(np.append(0, sources == source)) - np.arange(2001) * weight / sum(weights)
        assert np.ptp(ahead) < (1 if len(weights) == 2 else 2.5)  # the worst window's error, in rows


@pytest.mark.parametrize("weights", WEIGHTS)
def test_an_epoch_has_every_row_and_a_source_gives_all_before_any_again(weights):
    mixture = Mixture(weights)
    for sizes in np.random.default_rng(0).integers(1, 20, (8, len(weights))).tolist():
        length = mixture.epoch_length(sizes)
        assert length <= 1 + max((size + 1) * sum(weights) / w for size, w in zip(sizes, weights, strict=True))
        draws = list(itertools.islice(mixture.rows(sizes, 1, 0), length))
        times = Counter(draws)
        for source, size in enumerate(sizes):
            own = [times[source, row] for row in range(size)]
            assert 1 <= min(own) >= max(own) - 1
        assert list(itertools.islice(mixture.rows(sizes, 1, length // 2), length - length // 2)) == draws[length // 2 :]


def test_the_order_depends_on_the_seed_alone(mixed):
    rows = dataset_of(*mixed).train
    steps = steps_of(rows, range(9))
    dogs = set(keys(rows.by_source()["dogs"]))
    assert [sum(row in dogs for row in step) for step in steps] == [3] * 9
    assert steps_of(rows, range(4, 9), rank=2, ranks=3) == steps[4:]
    assert steps_of(rows, range(9), seed=1) != steps
    assert steps_of(dataset_of(*mixed, "--data.weights", 7, 3).train, range(9)) == steps
    drawn = [row for step in steps for row in step if row in dogs]
    assert set(drawn[:8]) == set(drawn[8:16]) == dogs and drawn[:8] != drawn[8:16]


def test_each_job_of_several_gets_every_source(mixed):
    rows = dataset_of(*mixed, "--data.weights", 1, 1).train
    dogs = set(keys(rows.by_source()["dogs"]))
    (first,), (second,) = (steps_of(rows, range(1), part=(job, 2)) for job in (0, 1))
    assert [first, second] == steps_of(rows, range(2))
    assert sum(row in dogs for row in first) == 5


# --- Sources and splits ---


def test_a_source_is_cached_and_split_as_it_is_alone(mixed):
    dataset = dataset_of(*mixed, "--split.test", 0.1)
    for name in ("cats", "dogs"):
        alone = dataset_of(*mixed, "--split.test", 0.1, "--data.path", f"{name}.jsonl", "--data.weights", 1)
        assert alone.train.mixture is None
        assert dataset.train.by_source()[name].source.folder == alone.train.source.folder
        for split in ("train", "val", "test"):
            assert keys(getattr(dataset, split).by_source()[name]) == keys(getattr(alone, split))
    assert not any(line.startswith(("warning", "notice")) for line in dataset.report)


def test_a_folder_or_a_glob_is_one_source_and_a_shared_file_is_in_one_split(llama):
    Path("pets").mkdir()
    for number in range(3):
        write_rows(f"pets/part-{number}.jsonl", CHATS[number::3])
    paths = ["pets", "pets/part-[12].jsonl"]
    dataset = dataset_of(
        "--model.name", llama, "--data.path", *paths, "--data.weights", 1, 3, "split.val=.2", "split.test=.1"
    )
    assert list(dataset.train.spans()) == ["pets", "part_12"]
    splits = [set(keys(rows)) for rows in (dataset.train, dataset.val, dataset.test)]
    assert sum(map(len, splits)) == len(set.union(*splits)) == 60
    assert dataset.shared["train_val"] and "are in more than one source" in str(dataset.report)


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_of_two_sources_is_not_in_both_a_training_and_a_validation_block(llama, stream):
    rows = [{"text": f"the cat #{number:03d}# sleeps"} for number in range(90)]
    paths = write_rows("all.jsonl", rows), write_rows("best.jsonl", rows[::3])
    flags = ["--model.name", llama, "--task", "pretrain", "--data.max-length", 40, "--split.val", 0.3]
    dataset = dataset_of(*flags, "--data.path", *paths, "--data.weights", 1, 1, f"data.stream={stream}")

    def numbers(blocks):
        text = " ".join(dataset.encoder.tokenizer.decode(list(map(int, block))) for block in blocks)
        return {number for number in range(90) if f"#{number:03d}#" in text}

    trained = [row for rows, _ in take(lambda: dataset, 1, 6) for row in rows] if stream else keys(dataset.train)
    assert len(numbers(trained)) > 30
    for rows in dataset.val.by_source().values():
        assert numbers(keys(rows)) and not numbers(keys(rows)) & numbers(trained)


def test_the_limit_is_shared_out_and_each_source_is_stratified(llama, mixed):
    limited = dataset_of(*mixed, "--data.max-samples", 20, "--split.val", 0)
    assert [len(span) for span in limited.train.spans().values()] == [14, 6]
    for name in ("cats", "dogs"):
        write_rows(f"{name}.jsonl", [{"text": f"{name} {n}", "label": "ab"[n % 5 == 0]} for n in range(50)])
    for rows in dataset_of(*mixed, "--split.stratify", "label").val.by_source().values():
        assert Counter(example.label for example in rows) == {"a": 8, "b": 2}


def test_each_validation_path_is_a_source(mixed):
    paths = write_rows("easy.jsonl", CHATS[:3]), write_rows("hard.jsonl", PAIRS[:2])
    dataset = dataset_of(*mixed, "--data.val-path", *paths)
    assert {name: len(span) for name, span in dataset.val.spans().items()} == {"easy": 3, "hard": 2}
    assert {name: len(span) for name, span in dataset.train.spans().items()} == {"cats": 57, "dogs": 8}
    assert "no metrics for each source" in str(dataset_of(*mixed, "--data.val-path", "easy.jsonl").report)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("data/My-Chats.v2.jsonl.gz logs/**/*.csv allenai/c4", "my_chats logs c4"),
        ("a/train.jsonl b/train.jsonl c/", "a_train b_train c"),
        ("a.jsonl a.csv", "a_1 a_2"),
        ("https://host/rows.jsonl?token=abc/def rows:0123456789abcdef .", "rows source_2 source_3"),
    ],
)
def test_sources_are_named_after_their_paths(paths, names):
    assert names_of(paths.split()) == names.split()


def test_a_sources_name_does_not_turn_a_metric_round():
    assert lower_is_better("val_kl:cats") and not lower_is_better("val_accuracy:errors")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.weights 1", r"has 1 value\(s\), and --data.path has 2"),
        ("--data.weights 1 -0.3", "above 0, not -0.3"),
        ("--data.weights 1 0", "above 0, not 0"),
        ("--data.weights nan 1", "above 0, not nan"),
        ("--data.weights inf 1", "above 0, not inf"),
        ("--data.weights 1e-300 1", "as good as 0"),
        ("--data.filter chats.py", "dogs.jsonl leaves nothing to train on: 10 dropped"),
        ("--data.val-path dogs.jsonl", "The source dogs leaves nothing to train on"),
    ],
)
def test_bad_weights_and_empty_sources_get_one_message(mixed, flags, message):
    Path("chats.py").write_text("def keep(row):\n    return 'messages' in row\n")
    with pytest.raises(InputError, match=message):
        dataset_of(*mixed, *flags.split())


# --- Reports ---


def test_prepare_and_preview_say_what_training_draws(mixed, capsys):
    flags = [*mixed, "--batch-size", 10, "--max-steps", 4]
    found = json.loads(command(capsys, "prepare", *flags, "--json"))["mixture"]
    cats, dogs = found["sources"].values()
    assert (found["epoch_rows"], found["held_out"]["val"]) == (69, {"cats": 12, "dogs": 2})
    assert (cats["rows"], cats["repeats_per_epoch"], cats["never_drawn"]) == (48, 1, 48 - 28)
    assert (dogs["share"], dogs["repeats_per_epoch"], dogs["repeats_in_run"]) == (0.3, 21 / 8, 12 / 8)
    assert "an epoch draws 69 rows" in command(capsys, "prepare", *flags)

    lines = list(map(json.loads, command(capsys, "preview", *flags, "--json").splitlines()))
    assert Counter((line["source"], line["repeats"]) for line in lines) == {("cats", 1): 48, ("dogs", 21 / 8): 21}
    (drawn,) = steps_of(dataset_of(*flags).train, range(1), size=69)
    assert [tuple(line["input_ids"]) for line in lines] == drawn
    assert "Example 6, from dogs" in command(capsys, "preview", *flags, "--data.weights", 99, 1)


def test_the_plan_counts_a_small_source_of_long_rows_by_its_share(mixed):
    write_rows("dogs.jsonl", [{"text": f"{number} " + "dog " * 300} for number in range(5)])
    rows = dataset_of(*mixed).train
    drawn = [len(row) for step in steps_of(rows, range(20)) for row in step]
    assert rows.typical().lengths().mean() == pytest.approx(np.mean(drawn), rel=0.02)


def test_a_pipeline_sends_each_source_as_one_path(llama, monkeypatch):
    Path("pets").mkdir()
    write_rows("pets/a.jsonl", CHATS[:30])
    write_rows("pets/b.jsonl", CHATS[30:])
    sources = {"path": ["pets", write_rows("dogs.jsonl", PAIRS)], "weights": [0.7, 0.3]}
    Path("manifest.yaml").write_text(yaml.safe_dump({"version": "1", "model": {"name": str(llama)}, "data": sources}))
    manifest = manifests.read(["manifest.yaml"], "pipeline")
    assert manifest.recipe("") != manifests.read(["manifest.yaml", "data.weights=[1,1]"], "pipeline").recipe("")
    here = prepare(manifest)
    bundle = Bundle(manifest, Ssh(), "")
    bundle.pack(Path("bundle.tgz"))
    with tarfile.open("bundle.tgz") as archive:
        archive.extractall("there", filter="data")
    monkeypatch.chdir("there")
    settings = bundle.settings
    flags = ["--data.path", *settings["data.path"], "--data.weights", *settings["data.weights"]]
    there = dataset_of("--model.name", llama, "--split.test", manifest.split.test, *flags)
    assert (there.fingerprint(), there.train.spans()) == (here.fingerprint(), here.train.spans())


# --- Streams ---


def test_a_stream_keeps_the_shares_repeats_a_short_source_and_resumes(mixed, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_ROWS", 10)
    whole = dataset_of(*mixed, "--split.val", 0).train.by_source()
    dogs = set(keys(whole["dogs"]))

    def make():
        return dataset_of(*mixed, "--data.stream")

    held_out = set(keys(make().val))
    unbroken = take(make, 2, 10, size=10)
    drawn = [row for rows, _ in unbroken for row in rows]
    assert [row in dogs for row in drawn] == list(itertools.islice(Mixture([7, 3]).sources(0), 100))
    assert len(held_out) == 4 and set(drawn) == (dogs | set(keys(whole["cats"]))) - held_out
    assert unbroken[-1][1]["mixture"] == {"cats": {"drawn": 70, "restarts": 1}, "dogs": {"drawn": 30, "restarts": 3}}
    for stop in (3, 8):  # the second is at the very end of the short source
        assert take(make, 2, 10 - stop, unbroken[stop - 1][1], size=10) == unbroken[stop:]
    elsewhere = [row for rows, _ in take(make, 1, 7, unbroken[2][1], size=10) for row in rows]
    assert [row in dogs for row in elsewhere] == [row in dogs for row in drawn[30:]]
    assert set(drawn[:30] + elsewhere) == set(drawn)


def test_a_streamed_source_that_fills_no_block_is_refused_before_the_weights_load(llama, monkeypatch):
    long = write_rows("long.jsonl", [{"text": f"the cat {number} sleeps"} for number in range(90)])
    short = write_rows("short.jsonl", [{"text": "the dog"}])
    flags = ["--model.name", llama, "--task", "pretrain", "--data.max-length", 40, "--data.stream", "--max-steps", 2]
    monkeypatch.setattr(train.Trainer, "load", lambda *_: pytest.fail("the weights load"))
    for paths in ([short], [long, short, "--data.weights", 1, 1]):
        with pytest.raises(InputError, match=r"short\.jsonl is too short to stream"):
            train_here(*flags, "--data.path", *paths)
    dataset_of(*flags, "--data.path", short, long).stream.check_length(world_size=2)  # only its first file is short


# --- Runs ---


def test_each_source_is_validated_as_by_transformers_in_one_pass(mixed, llama, capsys):
    Path("count.py").write_text(
        "from dataclasses import dataclass\nfrom loratrain.plugins import Plugin\n@dataclass\nclass Count(Plugin):\n"
        "    def on_optimizer(self, run, optimizer):\n        run.result['rows'] = 0\n"
        "        def count(model, inputs):\n"
        "            run.result['rows'] += 0 if model.training else len(inputs[0].examples)\n"
        "        run.model.register_forward_pre_hook(count)\n"
    )
    flags = [*mixed, "--batch-size", 10, "--optim.lr", 0.01, "--plugins", "./count.py", "keep_best", "early_stop"]
    run = train_here(*flags, "keep_best.metric=val_loss:dogs", "early_stop.metric=val_loss:cats", "output_dir=run")
    assert (result(run)["step"], result(run)["rows"]) == (7, 2 * 14)
    val, model = dataset_of(*mixed).val, their_model(llama)
    for name, rows in {"val_loss": val, **{f"val_loss:{name}": rows for name, rows in val.by_source().items()}}.items():
        assert curve(run, name)[0] == pytest.approx(their_loss(model, rows), rel=1e-5)

    scored = json.loads(command(capsys, "eval", run, "--only", "val"))
    for name in ("loss", "loss:cats", "perplexity:dogs"):
        assert scored[name] == pytest.approx(curve(run, f"val_{name}")[-1], rel=1e-5)
    everything = json.loads(command(capsys, "eval", run))
    dogs = json.loads(command(capsys, "eval", run, "--data.path", "dogs.jsonl"))
    assert (everything["rows"], everything["loss:dogs"]) == (70, pytest.approx(dogs["loss"], rel=1e-5))
    card = (run / "adapter" / "README.md").read_text()
    assert "val_loss:dogs" in card and "weights:\n  - 0.7\n  - 0.3" in card
    with pytest.raises(InputError, match=r"--data.weights was \[0.7, 0.3\], and is now \[0.5, 0.5\]"):
        train_here(*flags, "--data.weights", 0.5, 0.5, "--output-dir", run)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stopped_run_resumes_onto_the_same_curve(mixed, stream):
    flags = [*mixed, "--batch-size", 10, "--max-steps", 6, "--lora.r", 2, f"data.stream={stream}"]
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    stopped = train_here(*flags, "--output-dir", "run", "--plugins", MISHAP, "--mishap.step", 4)
    assert result(stopped)["status"] == "preempted"
    helpers.assert_same_run(train_here(*flags, "--output-dir", "run"), unbroken)


def test_rows_in_memory_are_sources(llama):
    sources = {"path": [CHATS, PAIRS], "weights": [0.7, 0.3]}
    loratrain.fit(model={"name": llama}, data=sources, split={"val": 0.2}, max_steps=1, output_dir="run")
    assert {"val_loss:source_1", "val_loss:source_2"} <= result("run")["last"].keys()


def test_a_classifier_has_the_labels_of_all_sources_and_scores_each_as_it_would_alone(llama, capsys):
    kinds = {"a": ["cat", "dog"], "b": ["dog", "tree"], "a_val": ["cat", "dog"], "b_val": ["tree", "new"]}
    for name, labels in kinds.items():
        write_rows(f"{name}.jsonl", [{"text": f"{name} {n} {labels[n % 2]}", "label": labels[n % 2]} for n in range(8)])
    flags = ["--task", "classification", "--model.name", llama, "--data.path", "a.jsonl", "b.jsonl", "--max-steps", 8]
    run = train_here(*flags, "data.weights=[2,1]", "data.val_path=[a_val.jsonl,b_val.jsonl]", "optim.lr=0.01")
    assert list(result(run)["head"]["id2label"].values()) == ["cat", "dog", "tree"]
    for name in ("a_val", "b_val"):
        alone = json.loads(command(capsys, "eval", run, "--data.path", f"{name}.jsonl"))
        assert alone["macro_f1"] > 0
        for metric in ("loss", "macro_f1"):
            assert result(run)["last"][f"val_{metric}:{name}"] == pytest.approx(alone[metric], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "more", "metric"),
    [
        ("dpo", "--lora.r 0 --max-steps 14", "margin"),  # its reference is computed ahead, for all that are drawn
        ("grpo", "", "reward"),
        ("ppo", "--data.stream", "reward"),
        ("regression", "", "mae"),
        ("reward", "--quant.type nf4", "accuracy"),
    ],
)
def test_the_other_tasks_train_on_a_mixture(talker, task, more, metric):
    flags = objectives.task_flags(task, count=30)
    lines = Path(f"{task}.jsonl").read_text().splitlines(keepends=True)
    Path("a.jsonl").write_text("".join(lines[:20]))
    Path("b.jsonl").write_text("".join(lines[20:]))
    flags += ["--model.name", talker, "--data.path", "a.jsonl", "b.jsonl", "--data.weights", 1, 2, *more.split()]
    last = result(train_here(*flags))["last"]
    assert last[f"val_{metric}"] == pytest.approx((4 * last[f"val_{metric}:a"] + 2 * last[f"val_{metric}:b"]) / 6)


@pytest.mark.slow
def test_sampled_answers_are_scored_for_each_source(talker, capsys):
    Path("dogs.py").write_text("def score(answer, expected):\n    return float('dog' in expected)\n")
    flags = [*two_sources(talker), "--plugins", "score", "keep_best", "--score.by", "dogs.py", "--max-steps", 1]
    run = train_here(*flags, "--keep-best.metric", "dogs:cats", "--score.max-tokens", 3)
    last = result(run)["last"]
    assert (last["val_dogs:cats"], last["val_dogs:dogs"], last["val_dogs"]) == (0, 1, pytest.approx(2 / 14))
    assert json.loads(command(capsys, "eval", run))["dogs:dogs"] == 1


@pytest.mark.slow
def test_two_ranks_equal_one_process(mixed, tmp_path):
    zero3 = {"stage": 3, "stage3_param_persistence_threshold": 0}
    Path("zero3.json").write_text(json.dumps({"zero_optimization": zero3}))
    flags = [*mixed, "--split.val", 0.1, "--batch-size", 5, "--max-steps", 6, "--save-every", 3, "--quant.type", "nf4"]
    alone = train_here(*flags, "--output-dir", "alone")  # one source has a single validation row, so a rank is idle
    variants = {
        "ddp": "--micro-tokens 30",
        "fsdp": "--backend fsdp",
        "zero3": "--backend deepspeed --deepspeed.config zero3.json",
        "split": "--context-parallel 2",
        "stream": "--data.stream",
        "resumed": "--data.stream --backend fsdp --resume stream/checkpoints/step-000003",
    }
    helpers.many_runs(2, tmp_path, [[*flags, *more.split(), "--output-dir", name] for name, more in variants.items()])
    for run, name in itertools.product(list(variants)[:4], ("loss", "grad_norm", "val_loss:cats", "val_loss:dogs")):
        np.testing.assert_allclose(curve(run, name), curve(alone, name), rtol=1e-4, err_msg=f"{run} {name}")
    np.testing.assert_allclose(curve("resumed", "loss"), curve("stream", "loss")[3:], rtol=1e-4)
