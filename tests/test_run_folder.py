"""A run folder: whose files are whose, what is another run, and when it exports."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from loratrain import InputError, RunError, checkpoint, pretrained
from loratrain.checkpoint import ownership
from loratrain.launch import merge
from loratrain.plugins.export import _exports
from loratrain.prepare import storage
from loratrain.prepare.hub import Repository
from loratrain.pretrained.weights import Checksum

from helpers import (
    MISHAP,
    ROOT,
    command,
    contents,
    curve,
    result,
    same_environment,
    save_adapter,
    saved_steps,
    train_here,
    write_rows,
)

THEIRS = {
    "config.yaml": "backend: fsdp\nlora: {r: 8}\n",
    "result.json": '{\n  "status": "finished",\n  "step": 3\n}',
    "report.html": '<!doctype html>\n<html lang="en"><head><title>Mine</title>',
    "metrics.jsonl": '{"step": 1, "loss": 2.0, "lr": 0.1}\n',
    "checkpoints/step-100/model.pt": "weights",
    "adapter/adapter_model.safetensors": "weights",
    "model/config.json": "{}",
    "model": "a file",
}


@pytest.fixture
def flags(tiny):
    return [*tiny, "--max-steps", 2, "--batch-size", 2]


@pytest.fixture(scope="session")
def finished_once(llama, chats, tmp_path_factory):
    flags = ["--model.name", llama, "--data.path", chats, "--max-steps", 2, "--batch-size", 2, "--save-every", 1]
    return train_here(*flags, "--export.what", "both", "--output-dir", tmp_path_factory.mktemp("finished"))


@pytest.fixture
def finished(finished_once):
    """Where `flags` look for it."""
    return Path(shutil.copytree(finished_once, "run"))


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def without_list(folder):
    """As the first release exported it."""
    record = json.loads((folder / "loratrain.json").read_text())
    del record["files"], record["checksums"]
    put(folder / "loratrain.json", json.dumps(record))


# --- Whose files ---


@pytest.mark.parametrize("name", THEIRS)
def test_a_users_own_file_is_not_taken_for_ours(name):
    put(f"run/{name}", THEIRS[name])
    with pytest.raises(InputError, match=f"run has {name.partition('/')[0]}, which no run wrote"):
        ownership.refuse_foreign(Path("run"))


def test_a_run_is_refused_before_it_touches_a_users_folder_and_shares_one_with_other_files(flags):
    put("run/profile/me.txt")
    put("run/notes.txt")
    shutil.copy(ROOT / "tests/format-1/run/config.yaml", "run")  # as a start for settings of one's own
    before = contents("run")
    with pytest.raises(InputError, match=r"has profile, config\.yaml, which no run wrote.*--output-dir"):
        train_here(*flags, "--fresh", "--plugins", "profile")
    assert contents("run") == before
    del before[Path("run/config.yaml")]
    Path("run/config.yaml").unlink()
    train_here(*flags)
    assert before.items() <= contents("run").items()


def test_what_is_left_of_a_run_is_still_ours_but_a_users_file_in_it_is_not(finished):
    ownership.refuse_foreign(ROOT / "tests/format-1/run")
    for name in (".lock", "checkpoints", "result.json", "adapter", "model", "config.yaml"):  # the rest, a pipeline's
        (finished / name).rename(name)
        ownership.refuse_foreign(finished)
    Path("checkpoints").rename(finished / "checkpoints")
    put(finished / "report.html")
    with pytest.raises(InputError, match=r"has report\.html, which"):
        ownership.refuse_foreign(finished)


def test_going_on_keeps_all_that_a_user_added_or_changed(flags, finished):
    stays = [put(finished / name) for name in ("adapter/docs/notes.md", "checkpoints/step-000001/why.txt")]
    put(finished / "model/model.gguf")
    put(finished / "adapter/README.md")
    commented = put(finished / "config.yaml", "# mine\n" + (finished / "config.yaml").read_text()).read_text()
    cut(finished / "result.json")
    train_here(*flags, "--max-steps", 4, "--save-every", 1, "--plugins", "keep_best", "--keep-best.k", 0)
    assert [path.read_text() for path in stays] == ["mine", "mine"]
    assert saved_steps(finished) == [1, 3, 4]
    assert (finished / "earlier-1/config.yaml").read_text() == commented
    assert (finished / "earlier-2/adapter/README.md").read_text() == "mine"
    assert (finished / "earlier-3/model/model.gguf").read_text() == "mine"
    assert not (finished / "model").exists()


def test_merge_and_report_replace_only_their_own(finished, capsys):
    added = put(finished / "model/model.gguf")
    command(capsys, "merge", finished)
    assert added.read_text() == "mine"
    assert not list(finished.glob("earlier-*"))
    (finished / "model/loratrain.json").unlink()
    with pytest.raises(InputError, match="loratrain did not write it"):
        command(capsys, "merge", finished)
    for _ in range(2):
        command(capsys, "report", finished)
    put("report.html")
    with pytest.raises(InputError, match="no report of loratrain's"):
        command(capsys, "report", finished)
    assert Path("report.html").read_text() == "mine"


# --- Another run ---


def test_classes_in_another_order_are_another_run(flags):
    rows = write_rows("rows.jsonl", [{"text": f"cat {n}", "label": "ab"[n % 2]} for n in range(8)])
    flags += ["--data.path", rows, "--task", "classification", "--plugins", MISHAP, "--micro-tokens", 1]
    train_here(*flags, "--classification.classes", "a", "b", "--mishap.step", 2)
    message = r'task differs: --classification\.classes was .*, and is now \["b", "a"\]'
    with pytest.raises(InputError, match=message):
        train_here(*flags, "--classification.classes", "b", "a")
    assert result(train_here(*flags))["status"] == "finished", "sorted, they are the same"
    with pytest.raises(InputError, match=message):
        train_here(*flags, "--classification.classes", "b", "a")


@pytest.mark.slow
def test_one_edited_weight_of_the_base_or_the_starting_adapter_is_another_run(flags, llama, capsys):
    base = Path(shutil.copytree(llama, "base"))
    file = base / "model.safetensors"
    weights = load_file(file) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(2**19)}  # to pass 1 MB
    save_file(weights, file)
    flags += ["--model.name", base, "--model.adapter", save_adapter(llama, Path("start")), "--plugins", MISHAP]
    train_here(*flags, "--micro-tokens", 1, "--mishap.step", 2)

    content, sampled = file.read_bytes(), pretrained.fingerprint(Repository("base", ""), True)
    edited = bytearray(content)
    edited[len(content) * 255 // 256 + 4096] ^= 1  # just after the last sample
    file.write_bytes(edited)
    assert pretrained.fingerprint(Repository("base", ""), True) == sampled
    with pytest.raises(InputError, match=r"the content of --model\.name has changed"):
        train_here(*flags)
    shutil.copytree(base, "moved")
    Path("moved/model.safetensors").write_bytes(content)
    other = load_file("start/adapter_model.safetensors")
    save_file(
        {key: -values for key, values in other.items()},
        shutil.copytree("start", "other") + "/adapter_model.safetensors",
    )
    with pytest.raises(InputError, match=r"began from another --model\.adapter"):
        train_here(*flags, "--model.name", "moved", "--model.adapter", "other")
    assert result(train_here(*flags, "--model.name", "moved"))["status"] == "finished"
    shutil.copy(file, "moved")
    with pytest.raises(InputError, match="model differs"):
        train_here(*flags, "--model.name", "moved")
    with same_environment():
        merge.main(["run"], "loratrain merge")
    assert "moved have changed since" in capsys.readouterr().err


def test_a_large_base_is_read_once_until_it_is_touched(monkeypatch):
    file = put("base/model.safetensors")
    os.truncate(file, 2**24 + 1)
    monkeypatch.setattr(storage.time, "time_ns", lambda: 2**63)  # it was written long ago
    first = Checksum(Repository("base", ""), Path("cache")).get()
    with monkeypatch.context() as patch:
        patch.setattr(storage.hashlib, "file_digest", None)
        assert Checksum(Repository("base", ""), Path("cache")).get() == first
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    with file.open("r+b") as opened:
        opened.write(b"M")
    os.utime(file, ns=times)
    assert Checksum(Repository("base", ""), Path("cache")).get() != first


# --- Losses that are not finite ---


@pytest.mark.parametrize(
    "more", [["--max-steps", 3], pytest.param(["--max-steps", 1, "--split.val", 0], marks=pytest.mark.slow)]
)
def test_a_run_that_diverges_fails_and_exports_nothing(flags, more):
    for save_every in (1, 0):  # the second start finds a checkpoint of ruined weights
        with pytest.raises(RunError, match="loss is not finite after step"):
            train_here(*flags, *more, "--optim.lr", 1e30, "--save-every", save_every)
        assert result("run")["status"] == "failed"
        assert not Path("run/adapter").exists()


@pytest.mark.slow
def test_a_last_step_or_a_test_with_no_finite_loss_fails_and_keeps_the_weights(flags):
    put(
        "spoilt.py",
        "import os\nfrom loratrain.plugins.tasks import sft\nclass Spoilt(sft.Sft):\n"
        "    def on_start(self, run):\n        self.run = run\n"
        "    def loss(self, model, batch):\n"
        "        bad = self.run.step == 1 if model.training else 'exported_step' in self.run.result\n"
        "        return {'loss': -model(batch).sum() * (float('nan') if bad else 1)}\n",
    )
    flags += ["--task", "spoilt.py", "--split.test", 0.05]
    for _ in range(2):
        with pytest.raises(RunError, match=r"not finite in step 2, the last.*step-000002"):
            train_here(*flags)
    with pytest.raises(RunError, match="not finite on the test rows"):
        train_here(*flags, "--max-steps", 3)
    assert (saved_steps("run"), Path("run/adapter").exists()) == ([2, 3], False)


def test_sound_weights_are_saved_when_only_the_validation_is_not_finite(flags, capsys):
    put(
        "spoilt.py",
        "from loratrain.plugins.tasks import sft\nclass Spoilt(sft.Sft):\n    def loss(self, model, batch):\n"
        "        return {'loss': -model(batch).sum() * (1 if model.training else float('nan'))}\n",
    )
    with pytest.raises(RunError, match=r"not finite on the validation rows.*step-000002"):
        train_here(*flags, "--task", "spoilt.py")
    assert (saved_steps("run"), Path("run/adapter").exists()) == ([2], False)
    assert "the validation loss is not finite at step 0" in capsys.readouterr().out


# --- Exporting again ---


@pytest.mark.parametrize("name", ["adapter", "model"])
@pytest.mark.parametrize("has_list", [True, False])
def test_each_cut_or_missing_file_of_an_export_is_noticed(finished, name, has_list):
    folder, cache = finished / name, Path("cache")
    if not has_list:
        without_list(folder)
    put(folder / "README.md")
    assert _exports.damage(folder, cache) is None
    optional = {"README.md"} if has_list else {"README.md", "chat_template.jinja", "generation_config.json"}
    for path in [path for path in folder.iterdir() if path.name not in optional]:
        content = path.read_bytes()
        cut(path)
        assert str(path) in _exports.damage(folder, cache)
        path.unlink()
        assert str(path) in _exports.damage(folder, cache)
        if has_list and path.suffix == ".safetensors":
            path.write_bytes(content[:-256] + bytes(256))
            assert str(path) in _exports.damage(folder, cache)
        path.write_bytes(content)


@pytest.mark.slow
def test_a_finished_run_exports_what_is_cut_or_newly_asked_for_and_trains_nothing(flags, finished, capsys):
    files = [finished / "adapter/adapter_model.safetensors", finished / "model/model.safetensors"]
    sound, metrics = [file.read_bytes() for file in files], (finished / "metrics.jsonl").read_text()
    cut(files[0])
    train_here(*flags, "--max-steps", 1)
    assert [file.read_bytes() for file in files] == sound
    shutil.rmtree(finished / "model")
    without_list(finished / "adapter")
    train_here(*flags, "--export.what", "model")
    assert [file.read_bytes() for file in files] == sound
    assert "Nothing to do" not in capsys.readouterr().out
    train_here(*flags, "--export.what", "both")
    assert "Nothing to do" in capsys.readouterr().out
    train_here(*flags, "--export.what", "both", "--export.dtype", "bf16")
    assert {values.dtype for values in load_file(files[1]).values()} == {torch.bfloat16}
    assert (result(finished)["status"], result(finished)["total_steps"]) == ("finished", 2)
    assert (finished / "metrics.jsonl").read_text() == metrics

    train_here(*flags, "--plugins", "export_best", "--export-best.metric", "lr")
    assert files[0].read_bytes() == (finished / "checkpoints/step-000001/adapter_model.safetensors").read_bytes()
    best = files[0].read_bytes()
    train_here(*flags, "--export.what", "both")  # without the plugin that chose it
    assert (files[0].read_bytes(), result(finished)["exported_step"]) == (best, 1)


def test_an_export_with_no_list_is_kept_and_a_missing_card_is_no_damage(finished):
    (finished / "model/README.md").unlink()
    assert _exports.damage(finished / "model", Path("cache")) is None
    without_list(finished / "adapter")
    put(finished / "adapter/README.md")
    with _exports.replacing(finished / "adapter", print):
        pass
    assert (finished / "earlier-1/adapter/README.md").read_text() == "mine"


@pytest.mark.slow
def test_a_run_that_ended_early_exports_that_very_step_or_says_why_not(flags):
    put(
        "enough.py",
        "from loratrain.plugins import Plugin\nclass Enough(Plugin):\n    def on_step(self, run, metrics):\n"
        "        if run.step == 2:\n            run.request_stop('approved')\n",
    )
    flags += ["--plugins", "enough.py", "--max-steps", 9, "--save-every", 1]
    shutil.rmtree(train_here(*flags) / "adapter")
    full = "from loratrain.plugins import Plugin\nclass Full(Plugin):\n    def choose_export(self, run):\n"
    with pytest.raises(RunError, match="disk is full"):
        train_here(*flags, "--plugins", put("full.py", full + "        raise OSError(28, 'No space')\n"))
    run = train_here(*flags)
    assert "exporting_as" not in result(run)
    assert (result(run)["status"], len(curve(run, "loss")), result(run)["exported_step"]) == ("approved", 2, 2)
    cut(run / "adapter/adapter_model.safetensors")
    cut(checkpoint.path_of(run, 2) / "adapter_model.safetensors")
    with pytest.raises(InputError, match="step 2 has no sound checkpoint"):
        train_here(*flags)
    assert result(run)["status"] == "approved"
