"""When things go to a store and come back. The same for every store, so shown with the folder."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch

from loratrain import InputError, RunError
from loratrain.plugins.stores._shelf import MARKER
from loratrain.plugins.stores.folder_store import FolderStore

from helpers import (
    MISHAP,
    ROOT,
    adapter_weights,
    assert_same_run,
    contents,
    curve,
    result,
    saved_steps,
    torchrun,
    train_here,
)
from services import wait_until

SHELF = Path("shelf/run")


@pytest.fixture
def flags(tiny, short_pauses):
    Path("shelf").mkdir()
    store = ["--plugins", "folder_store", MISHAP, "--folder-store.path", "shelf"]
    return [*tiny, "--max-steps", 6, "--save-every", 1, "--micro-tokens", 200, *store]


def stored_steps():
    return sorted(int(marker.parent.name[-6:]) for marker in SHELF.glob(f"checkpoint-*/{MARKER}"))


def versions():
    return sorted(path.name for path in SHELF.iterdir() if not path.name.startswith("checkpoint-"))


def test_training_does_not_wait_for_an_upload_and_pruning_does_not_touch_one(flags, monkeypatch):
    put, seen = FolderStore.put, []

    def slow(self, name, folder, files):
        if name.endswith("step-000001"):
            wait_until(lambda: 6 in self.uploads.waiting)
            assert 1 not in saved_steps(Path("run")), "keep_best has removed it meanwhile"
        put(self, name, folder, files)
        if files == [MARKER]:
            seen.append(stored_steps())

    monkeypatch.setattr(FolderStore, "put", slow)
    train_here(*flags, "--folder-store.keep", 1, "--plugins", "keep_best", "--keep-best.k", 0)
    assert seen == [[1], [1, 6], [6]], "it skips to the newest, and the old one goes only once that is whole"
    assert not list(Path("run").glob(".*uploads"))


def test_an_outage_costs_one_warning_and_a_lasting_one_is_an_error_that_the_same_command_mends(
    flags, monkeypatch, capsys
):
    put, failures = FolderStore.put, [3]

    def flaky(self, name, folder, files):
        if failures[0] and not name.startswith("probe"):
            failures[0] -= 1
            raise ConnectionError("down")
        put(self, name, folder, files)

    monkeypatch.setattr(FolderStore, "put", flaky)
    train_here(*flags)
    assert capsys.readouterr().err.count("warning") == 1
    assert (stored_steps()[-1], versions()) == (6, ["v1"])

    failures[0] = 10**6
    with pytest.raises(RunError, match=r"step 8 is not yet in .*down"):
        train_here(*flags, "--max-steps", 8)
    assert (stored_steps()[-1], result("run")["status"]) == (6, "failed")
    failures[0] = 0
    train_here(*flags, "--max-steps", 8)
    assert (stored_steps()[-1], versions()) == (8, ["v1", "v2"])
    assert result("run")["stored"]["folder_store"]["adapter"] == "v2"


def test_a_damaged_or_unfinished_upload_is_passed_over(flags, capsys):
    flags += ["--save-every", 0, "--folder-store.keep", 3]
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    for step in (3, 4, 5):
        run = train_here(*flags, "--mishap.step", step)
    sound, damaged, unfinished = sorted(SHELF.iterdir())
    (damaged / "adapter_model.safetensors").write_bytes(b"rot")
    (unfinished / MARKER).unlink()
    shutil.rmtree(run)
    (sound / "checkpoint.json").rename("away")
    with pytest.raises(InputError, match="no sound one"):
        train_here(*flags)
    Path("away").rename(sound / "checkpoint.json")
    assert_same_run(train_here(*flags), unbroken)
    assert "Fetched step 2" in capsys.readouterr().out


def test_a_folder_that_is_behind_catches_up_but_a_fresh_start_does_not(flags, capsys):
    flags += ["--save-every", 0]
    run = train_here(*flags, "--mishap.step", 3)
    shutil.copytree(run, "behind")
    train_here(*flags, "--mishap.step", 6)
    shutil.rmtree(run)
    Path("behind").rename(run)
    train_here(*flags)
    assert "Fetched step 5" in capsys.readouterr().out

    train_here(*flags, "--fresh", "--seed", 1, "--mishap.step", 2)
    assert stored_steps() == [1, 5, 6], "the earlier run's stay"
    shutil.rmtree(run)
    train_here(*flags, "--seed", 1)
    assert "Fetched step 1" in capsys.readouterr().out
    assert len(curve(run, "loss")) == 6


def test_the_best_checkpoint_is_kept_and_comes_back_with_the_newest(flags):
    flags += ["--plugins", "export_best", "--export-best.mode", "max", "--eval-every", 1, "--folder-store.keep", 1]
    flags += ["--optim.lr", 3e-3, "--optim.warmup", 0]
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    assert result(unbroken)["exported_step"] < 4
    shutil.rmtree(train_here(*flags, "--mishap.step", 6))
    assert stored_steps() == [result(unbroken)["exported_step"], 5]
    torch.testing.assert_close(adapter_weights(train_here(*flags)), adapter_weights(unbroken), atol=0, rtol=0)


def test_a_version_is_published_once_and_never_overwritten(flags, tiny):
    run = train_here(*tiny, "--max-steps", 6, "--micro-tokens", 200, "--export.what", "both")
    flags += ["--export.what", "both", "--folder-store.version", "v1.0.0"]
    train_here(*flags)  # the store comes after the run has ended
    assert versions() == ["v1.0.0", "v1.0.0-merged"]
    assert json.loads((SHELF / "v1.0.0/result.json").read_text())["status"] == "finished"
    published = contents(SHELF)
    train_here(*flags)
    with pytest.raises(InputError, match=r"has another v1\.0\.0, which is never overwritten"):
        train_here(*flags, "--max-steps", 9)
    assert contents(SHELF) == published
    assert len(curve(run, "loss")) == 6, "refused before training"


def test_a_run_that_has_ended_in_the_store_has_ended_here(flags, capsys):
    weights = adapter_weights(run := train_here(*flags))
    shutil.rmtree(run)
    with pytest.raises(InputError, match=r"has ended, with other settings: --optim\.lr"):
        train_here(*flags, "--optim.lr", 0.01)
    shutil.rmtree(run)
    torch.testing.assert_close(adapter_weights(train_here(*flags)), weights, atol=0, rtol=0)
    assert "Nothing to do" in capsys.readouterr().out
    assert versions() == ["v1"]
    shutil.rmtree(run)
    train_here(*flags, "--optim.lr", 0.01, "--fresh")
    assert versions() == ["v1", "v2"]


def test_a_folder_that_another_wrote_is_no_free_version(flags):
    (SHELF / "v1").mkdir(parents=True)
    (SHELF / "v1/theirs").write_text("kept")
    with pytest.raises(InputError, match="has another v1"):
        train_here(*flags, "--folder-store.version", "v1")
    assert result(train_here(*flags))["stored"]["folder_store"]["adapter"] == "v2"
    assert (SHELF / "v1/theirs").read_text() == "kept"


def test_a_damaged_checkpoint_here_is_replaced_from_the_store(flags, capsys):
    run = train_here(*flags, "--save-every", 0, "--mishap.step", 4)
    (run / "checkpoints/step-000003/adapter_model.safetensors").write_bytes(b"rot")
    assert result(train_here(*flags))["status"] == "finished"
    assert "Fetched step 3" in capsys.readouterr().out


def test_a_signal_during_the_export_does_not_keep_the_model_from_the_store(flags):
    late = "from loratrain.plugins import Plugin\nclass Late(Plugin):\n    def build_export(self, run, checkpoint):\n"
    Path("late.py").write_text(late + "        run.request_stop('preempted')\n")
    assert result(train_here(*flags, "--plugins", "./late.py"))["status"] == "finished"
    assert versions() == ["v1"]


def test_when_preempted_no_rank_leaves_before_the_last_upload(tiny):
    """Or torchrun would end rank 0."""
    slow = "import time\nfrom loratrain.plugins import folder_store as base\nclass Slow(base.FolderStore):\n"
    slow += "    def holds(self, *arguments):\n        time.sleep(1)\n        return super().holds(*arguments)\n"
    slow += "import atexit, os\natexit.register(lambda: open('left-' + os.environ['RANK'], 'w'))\n"
    Path("slow.py").write_text(slow)
    Path("shelf").mkdir()
    stop = ["--plugins", "./slow.py", MISHAP, "--slow.path", "shelf", "--save-every", 0, "--mishap.step", 2]
    done = torchrun(2, ROOT / "train.py", *tiny, *stop)
    assert result("run")["status"] == "preempted", done.stdout[-4000:]
    assert stored_steps() == [result("run")["step"]]
    assert Path("left-1").stat().st_mtime >= next(SHELF.glob(f"*/{MARKER}")).stat().st_mtime


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("--folder-store.path unmounted", "must name a folder that exists"),
        ("--folder-store.version ../v1", "no usable name"),
        ("--plugins s3 --s3.url bucket", "s3://BUCKET/PREFIX"),
        ("--plugins drive --drive.path :drive,token=x:a", "REMOTE:FOLDER"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_written(flags, wrong, message):
    with pytest.raises(InputError, match=message):
        train_here(*flags, *wrong.split())
    assert not Path("run").exists()


def test_the_end_waits_only_so_long_for_an_upload(flags, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(FolderStore, "upload", lambda *arguments, **details: released.wait(60))
    with pytest.raises(RunError, match="the upload takes too long"):
        train_here(*flags, "--folder-store.wait-minutes", 0.002)
    released.set()
    assert Path("run/adapter").is_dir()
