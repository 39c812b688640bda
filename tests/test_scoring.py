"""`eval --only` scores the rows that were held out or none, and `predict` answers every row."""

import json
import shutil
from pathlib import Path

import pytest

from loratrain import InputError

from helpers import command, result, train_here, write_rows
from objectives import labelled, task_flags


def scored(capsys, *arguments):
    return json.loads(command(capsys, "eval", *arguments))


def test_eval_refuses_a_split_that_is_not_the_runs(llama, capsys):
    rows = labelled(30)
    data = ["--data.path", write_rows("rows.jsonl", rows), "--split.test", 0.3]
    run = train_here("--model.name", llama, *data, "--max-steps", 1, "--output-dir", "run")
    held_out = pytest.approx(result(run)["test"]["test_loss"], rel=1e-5)
    shutil.copy("rows.jsonl", "moved.jsonl")
    assert scored(capsys, run, "--only", "test", "--data.path", "moved.jsonl")["loss"] == held_out
    with pytest.raises(InputError, match=r"--split\.test was 0\.3, and is now 0\.5"):
        scored(capsys, run, "--only", "test", "--split.test", 0.5)

    write_rows("rows.jsonl", [rows[-1], *rows[:-1]])
    for source in ([run, "--only", "val"], [run / "adapter", *data], [run / "checkpoints/step-000001", *data]):
        with pytest.raises(InputError, match=r"the content of rows\.jsonl has changed"):
            scored(capsys, source[0], "--only", "test", *source[1:])
    new = write_rows("new.jsonl", labelled(34)[30:])
    assert scored(capsys, run, "--only", "test", "--data.test-path", new)["rows"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--data.chat-template", "none"],
        ["--data.chat-template", "llama3", "--lora.tokens", "<new>", "--export.what", "model"],
        ["--task", "pretrain", "--data.max-length", 16, "--data.stream"],
        ["--data.max-samples", 20, "--split.stratify", "label", "--lora.r", 0],
    ],
)
def test_eval_finds_the_held_out_rows_however_they_were_made(llama, capsys, flags):
    data = ["--data.path", write_rows("rows.jsonl", labelled(30)), "--split.test", 0.3]
    run = train_here("--model.name", llama, *data, "--max-steps", 1, "--batch-size", 2, *flags)
    assert scored(capsys, run, "--only", "test")["loss"] == pytest.approx(result(run)["test"]["test_loss"], rel=1e-4)


@pytest.mark.slow
def test_predict_keeps_blank_rows_in_their_places(llama, capsys):
    run = train_here(*task_flags("classification"), "--model.name", llama, "--max-steps", 1)
    files = {
        "one.csv": 'text\ncat\n\n""\ntext\n',
        "two.csv": "id,text\n1,cat\n,\n\n4,text\n",
        "lines.txt": "cat\n\n \ntext\n",
        "rows.jsonl": '{"text": "cat"}\n{"id": 2, "text": null}\n{}\n{"text": "text"}\n',
    }
    found = []
    for name, content in files.items():
        Path(name).write_text(content)
        lines = command(capsys, "predict", run, "--data.path", name).splitlines()
        found.append([json.loads(line)["confidence"] for line in lines])
    assert [confidence is None for confidence in found[0]] == [False, True, True, False]
    assert found == [found[0]] * len(files)

    for name in ("out.csv", "out.jsonl") * 2:  # its own earlier output is replaced, and no other file
        command(capsys, "predict", run, "--data.path", "one.csv", "--output", name)
    with pytest.raises(InputError, match="holds no predictions"):
        command(capsys, "predict", run, "--data.path", "one.csv", "--output", "two.csv")
    assert Path("two.csv").read_text() == files["two.csv"]
