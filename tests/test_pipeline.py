"""The pipeline on this machine, with real git: each outcome, and kills."""

import hashlib
import json
import shutil
from pathlib import Path

import peft
import pytest

from loratrain import InputError

import helpers
from helpers import MISHAP, ROOT, command, curve, launch
from pipelines import RUN, amend, attempts, ends_with, events, git, run, running, state, tagged, wait_for_step
from services import wait_until

STORE = Path("models/orders-v1.0")
pytestmark = pytest.mark.usefixtures("project")


def test_a_finished_run_is_stored_tested_and_tagged_once(inbox, llama, capsys):
    amend(output={"what": "both"})
    git("checkout", "-b", "elsewhere")
    git("commit", "-am", "Not on main")
    run("tag.branch=main")
    assert git("cat-file", "-t", "orders-v1.0") == "tag"
    assert git("rev-parse", "orders-v1.0^{commit}") == git("rev-parse", "main")
    about = tagged()
    assert about["location"] == str((STORE / "v1.0").absolute())
    for item, files in about["sha256"].items():
        assert files == {name: hashlib.sha256((STORE / item / name).read_bytes()).hexdigest() for name in files}

    rows = helpers.prepare(helpers.parse(["--config", "train.yaml"])).test
    expected = helpers.their_loss(peft.PeftModel.from_pretrained(helpers.their_model(llama), STORE / "v1.0"), rows)
    report = json.loads((STORE / "v1.0-report" / "test.json").read_text())
    assert [scores["loss"] for scores in report.values()] == pytest.approx([expected] * 2, rel=1e-5)
    assert about["metrics"]["test_loss"] == report["v1.0"]["loss"]
    assert events(inbox) == [("success", "finished")]

    with pytest.raises(InputError, match=r"orders-v1\.0 is tagged already"):
        command(capsys, "pipeline", "manifest.yaml")
    with pytest.raises(InputError, match="too late"):
        command(capsys, "reject", RUN)
    # As on a new CI runner, after a kill between the store and the tag.
    git("tag", "--delete", "orders-v1.0")
    shutil.rmtree("runs")
    with pytest.raises(InputError, match="from other data or settings"):
        command(capsys, "pipeline", "manifest.yaml", "optim.lr=0.1")
    command(capsys, "pipeline", "manifest.yaml")
    assert (tagged(), attempts()) == (about, [])


@pytest.mark.slow
def test_a_rejected_run_leaves_nothing_and_an_approved_one_is_published(inbox, capsys):
    (others := STORE / "checkpoint-0001-someone-step-000001").mkdir(parents=True)
    with running() as controller:
        wait_for_step(controller, 3)
        wait_until(lambda: list(STORE.glob("*step-000002/loratrain-manifest.json")))
        with pytest.raises(InputError, match="Another pipeline is running"):
            command(capsys, "pipeline", "manifest.yaml")
        command(capsys, "reject", RUN)
        ends_with(controller, 1)
    assert (list(STORE.iterdir()), git("tag")) == ([others], "")

    with running("compute.local.price=3600") as controller:
        wait_until(lambda: not state()["status"])
        wait_for_step(controller, 1)
        shown = dict(line.split(None, 1) for line in command(capsys, "status", RUN).splitlines()[1:])
        assert (shown["status"], shown["provider"], shown["step"][-5:]) == ("training", "local", "of 12")
        assert float(shown["cost"][1:]) == pytest.approx(int(shown["time"][-2:]), abs=1)
        command(capsys, "approve", RUN)
        ends_with(controller, 0)
    assert "Resuming" not in Path("pipeline.log").read_text()
    assert (tagged()["status"], tagged()["step"] < 12, "test_loss" in tagged()["metrics"]) == ("approved", True, True)
    assert events(inbox) == [("failure", "rejected"), ("success", "approved")]


@pytest.mark.slow
def test_an_early_stop_with_the_test_switched_off_and_no_tag(inbox, capsys):
    Path("manifest.yaml").write_text(Path("manifest.yaml").read_text().replace("tag:\n  prefix: orders\n", ""))
    flags = ["--plugins", "./pace.py", "early_stop", "early_stop.min_gain=9", "eval_every=1", "output.test=false"]
    run(*flags)
    assert [path.name for path in Path("models/model-v1.0").glob("v*")] == ["v1.0"]
    assert "Nothing to do" in command(capsys, "pipeline", "manifest.yaml", *flags)
    assert (events(inbox), git("tag")) == ([("early_stop", "early_stopped")], "")


@pytest.mark.slow
def test_a_crash_is_retried_and_then_fails_and_ctrl_c_saves(inbox):
    killed = ["mishap.what=SIGKILL", "mishap.step=4", "mishap.after_save=2"]
    shown = run("--plugins", "./pace.py", MISHAP, *killed, "compute.retries=1", status=1)
    assert (shown.count("Resuming from"), "with no retry left" in shown, git("tag")) == (1, True, "")
    with running() as controller:
        wait_for_step(controller, 4)
        controller.terminate()
        ends_with(controller, 75)
    assert helpers.result(RUN)["status"] == "preempted"
    assert events(inbox) == [("failure", "failed"), ("preemption", "preempted")]


@pytest.mark.slow
def test_an_approval_holds_for_its_step_and_a_refused_start_releases_the_machine(project, capsys):
    amend(save_every=0, output={"what": "both"})
    with running() as controller:
        wait_for_step(controller, 2)
        controller.kill()
    assert "no such file" in run("data.path=absent.jsonl", status=2)
    assert (list(project.iterdir()), helpers.result(RUN)["status"]) == ([], "preempted")
    for folder in (RUN / "checkpoints", STORE):  # as if no checkpoint had got out
        shutil.rmtree(folder)
    Path("slow").rmdir()
    seen = state()["progress"]["step"]
    command(capsys, "approve", RUN)
    run()
    assert (tagged()["status"], tagged()["step"]) == ("approved", seen)


@pytest.mark.slow
def test_a_merged_model_that_did_not_reach_the_store_is_made_again():
    amend(output={"what": "both"})
    run()
    about = tagged()
    git("tag", "--delete", "orders-v1.0")
    for folder in ("runs", STORE / "v1.0-merged", STORE / "v1.0-report"):
        shutil.rmtree(folder)
    run()
    assert tagged()["sha256"]["v1.0-merged"]["model.safetensors"] == about["sha256"]["v1.0-merged"]["model.safetensors"]


@pytest.mark.services
def test_killed_at_each_step_it_goes_on_and_does_nothing_twice(inbox, tmp_path_factory):
    """With a push and a DVC pointer, in a tree that has the user's own changes."""
    away = tmp_path_factory.mktemp("away")
    git("init", "--bare", str(away / "origin"))
    git("remote", "add", "origin", str(away / "origin"))
    for words in ("init", f"remote add --default store {away}/dvc", "config core.check_update false"):
        assert launch("dvc", *words.split()).returncode == 0
    amend(tag={"prefix": "orders", "push": True, "dvc_file": "out/orders.dvc"})
    Path("out").mkdir()
    Path("out/.gitignore").write_text("committed\n")
    git("add", ".")
    git("commit", "-m", "Add DVC")
    Path("out/.gitignore").write_text("committed\nedited\n")
    Path("staged").touch()
    git("add", "staged")

    with running() as controller:
        wait_for_step(controller, 1)
        controller.kill()
    with running() as controller:
        wait_for_step(controller, 3)
        Path("slow").rmdir()
        wait_until(lambda: state()["phase"] == "publishing")
        controller.kill()
    for hook, when in (
        ("reference-transaction", "refs/heads"),
        ("reference-transaction", "refs/tags"),
        ("pre-push", ""),
    ):
        with running() as controller:
            Path("slow").rmdir()
            guard = f'[ "$1" = committed ] && grep -q {when} || exit 0' if when else ""
            (path := Path(".git/hooks", hook)).write_text(f"#!/bin/sh\n{guard}\nkill -9 {controller.pid}; exit 1\n")
            path.chmod(0o755)
            ends_with(controller, -9)
            path.unlink()
    run()

    assert (len(attempts()), events(inbox)) == (1, [("success", "finished")])
    assert curve(RUN, "step") == [0, *range(1, 13), 12]
    assert git("log", "--format=%s").splitlines() == ["Point DVC at orders-v1.0", "Add DVC", "Start"]
    assert git("show", "--name-only", "--format=").split() == ["out/.gitignore", "out/orders.dvc"]
    assert git("show", "HEAD:out/.gitignore") == "committed\n/orders"
    assert git("status", "--short", "--untracked-files=no").splitlines() == ["M out/.gitignore", "A  staged"]
    done = launch("dvc", "get", away / "origin", "out/orders", "--rev", "orders-v1.0", "--out", away / "got")
    assert done.returncode == 0, done.stdout
    weights = "adapter_model.safetensors"
    assert (away / "got" / weights).read_bytes() == (STORE / "v1.0" / weights).read_bytes()

    git("tag", "--delete", "orders-v1.0")  # as in a shallow clone
    assert "is tagged already" in run(status=2)


def test_check_touches_no_store_and_bad_data_aborts_with_a_notification(inbox, capsys):
    assert "are sound" in command(capsys, "pipeline", "manifest.yaml", "--check")
    assert not any(Path(name).exists() for name in ("runs", "models"))
    Path("my chats.jsonl").write_text('{"messages": [{"role": "nobody", "content": "a"}]}\n')
    for flags in (["--check"], []):
        with pytest.raises(InputError, match="nobody"):
            command(capsys, "pipeline", "manifest.yaml", *flags)
    assert (events(inbox), attempts()) == ([("failure", "failed")], [])


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"version": None}, "needs a version"),
        ({"version": "1 0"}, "needs a version"),
        ({"tag": {"prefix": "--force"}}, "tag.prefix may have"),
        ({"tag": {"branch": "none"}}, "no branch 'none'"),
        ({"tag": {"push": True}}, "no remote origin"),
        ({"tag": {"dvc_file": "../model.dvc"}}, "below this folder"),
        ({"compute": {"providers": ["gcp"]}}, "local or ssh or colab"),
        ({"compute": {"thunder": {"gpu": "A100"}}}, "can't reach a folder here"),
        ({"compute": {"ssh": {"host": "-oProxyCommand=x"}}}, "must be NAME or USER@NAME"),
        ({"compute": {"max_dolars": 1}}, r"Did you mean compute\.max_dollars"),
        ({"output": {"path": "s3://bucket"}}, "Add `store: s3`"),
        ({"output": {"path": "unmounted"}}, "a folder that exists"),
        ({"notifications": {"to": ["samples"]}}, "is no notifier"),
        ({"split": {"test": 0}}, "No rows are held out"),
        ({"fresh": True}, "Raise the version"),
        ({"export": {"gguf": ["q8_0"]}}, "export.gguf: no store takes"),
    ],
)
def test_a_wrong_manifest_is_refused_before_any_machine(capsys, project, sections, message):
    amend(**sections)
    with pytest.raises(InputError, match=message):
        command(capsys, "pipeline", "manifest.yaml")
    assert not project.exists()


def test_an_empty_tag_section_switches_tagging_on(capsys):
    for section in (None, {}):
        amend(tag=section)
        assert "tag model-v1.0" in command(capsys, "pipeline", "manifest.yaml", "--dry-run")


@pytest.mark.services
def test_the_workflow_passes_actionlint():
    done = launch("actionlint", ROOT / "examples" / "github-actions.yaml")
    assert done.returncode == 0, done.stdout
