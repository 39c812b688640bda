"""Which files a folder or a glob stands for."""

import shutil
from pathlib import Path

import pytest

from loratrain import InputError, Preempted

from helpers import command, prepared, texts, train_here, uneven_chats, write_rows


def saved(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_rows(path, [{"text": text}])
    return f"<s>⟦{text}</s>⟧"


def test_brackets_are_part_of_a_name_that_has_them(read):
    own, other, deep = saved("f[a]/1.jsonl", "own"), saved("fa/1.jsonl", "other"), saved("g/h[1]/x[2].jsonl", "deep")
    assert read("f[a]/*.jsonl") == read("f[a]/**") == read(Path("f[a]/[0-9].jsonl").absolute()) == [own]
    assert read("f[ab]/*.jsonl") == [other]
    assert read("*/h[1]/*.jsonl") == read("g/h[1]/x[2]*") == [deep]


@pytest.mark.slow
@pytest.mark.parametrize("output", [[], ["--output-dir", "out"], ["--output-dir", "."], ["--output-dir", "data"]])
def test_what_runs_wrote_is_not_read_as_data(llama, capsys, output):
    Path("data").mkdir()
    write_rows("data/rows.jsonl", uneven_chats(6))
    shutil.copytree(llama, "base")
    Path("store").mkdir()
    flags = ["--model.name", "base", "--data.cache-dir", "cache"]
    expected = texts(prepared(*flags, "--data.path", "data"))
    training = [*flags, *output, "--data.path", ".", "--plugins", "folder_store", "--folder-store.path", "store"]
    train_here(*training, "--max-steps", 1)
    train_here(*training, "--max-steps", 2)
    assert "Resuming from" in capsys.readouterr().out
    for path in (".", "**", "*", "**/*.json*"):
        dataset = prepared(*flags, "--data.path", path)
        assert texts(dataset) == expected
        assert "as part of a run, a model or the cache" in dataset.report[1]
    with pytest.raises(InputError, match="only what runs wrote"):
        prepared(*flags, "--data.path", "**/metrics.jsonl")


def test_data_beside_a_model_is_read(llama, read):
    shutil.copytree(llama, "all/base")
    expected = [saved("all/base/rows.jsonl", "a")]
    assert read("all") == read("all/*/*.jsonl") == expected


def test_the_users_own_files_of_those_names_are_read(read):
    expected = [saved("metrics.jsonl", "a"), saved("model/result.json", "b")]
    Path("config.yaml").write_text("task: sft\n")
    assert read(".") == expected


@pytest.mark.slow
def test_a_sweep_keeps_to_its_own_files_and_its_own_data(llama, read, capsys, monkeypatch):
    monkeypatch.setattr("loratrain.launch.sweep.command.Sweep.run", lambda *_: False)  # as if stopped at once
    Path("sweep.yaml").write_text("method: grid\nparameters: {optim.lr: {values: [1, 2]}}")
    write_rows("rows.jsonl", uneven_chats(20))
    sweep = ["sweep", "sweep.yaml", "--model.name", llama, "--data.path", ".", "--output-dir", "out"]
    Path("out").mkdir()
    Path("out/best.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"would write over its best\.yaml"):
        command(capsys, *sweep)
    Path("out/best.yaml").unlink()
    for _ in range(2):
        with pytest.raises(Preempted):
            command(capsys, *sweep)
    assert read(".") == read("rows.jsonl")
    write_rows("rows.jsonl", uneven_chats(21))
    with pytest.raises(InputError, match="another content of the data"):
        command(capsys, *sweep)
