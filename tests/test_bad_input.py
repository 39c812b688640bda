"""Input that is wrong or vast ends in one message, and in bounded memory."""

import contextlib
import json
import shutil
import sys
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.launch import cli

from helpers import command, prepared, same_environment, save_adapter, words


def aliases(kind):
    """Thirteen levels, each nine times the last."""
    lines = ["a0: &a0 {x: y}"]
    for level in range(1, 14):
        items = ", ".join([f"*a{level - 1}"] * 9)
        keyed = ", ".join(f"k{n}: *a{level - 1}" for n in range(9))
        value = {"list": f"[{items}]", "mapping": f"{{{keyed}}}", "merge": f"{{<<: [{items}]}}"}[kind]
        lines.append(f"a{level}: &a{level} {value}")
    return "\n".join(lines)


@pytest.mark.parametrize("kind", ["list", "mapping", "merge"])
@pytest.mark.parametrize(
    "line", ["prepare --config", "sweep", "pipeline", "prepare model.name=None --data.path id --data.catalogue"]
)
def test_aliases_that_multiply_are_refused(capsys, kind, line):
    Path("a.yaml").write_text(aliases(kind))
    with pytest.raises(InputError, match=r"a\.yaml, line \d: .*aliases"):
        command(capsys, *line.split(), "a.yaml")


def test_ordinary_aliases_and_tags_work():
    Path("a.yaml").write_text("data: {path: &files [a, b], val_path: *files}\nlora: {<<: {r: !!int 2}}")
    config = parse(["--config", "a.yaml"])
    assert (config.data.val_path, config.lora.r) == (("a", "b"), 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "notes: &a [*a]", "refers to what holds it"),
        ("a.yaml", "seed: !!int many", "seed must be a whole number"),
        ("a.yaml", "lora: !!map a", "expected a mapping"),
        ("a.yaml", 'notes: "\\U99999999"', "not valid YAML"),
        ("a.yaml", 'data: {path: "a\\0b"}', "zero byte"),
        ("a.yaml", "lora:\n\tr: 2", "spaces in place of tabs"),
        ("a.yaml", "seed:\xa01\nnotes: a", "no-break space"),
        ("a.yaml", "```yaml\nseed: 1\n```", "Markdown fence"),
        ("a.yaml", 'notes: "C:\\data"', "backslashes in single quotes"),
        ("a.json", '```json\n[\n{"text": "a"}\n]\n```', "line 1: .*a Markdown fence"),
        ("a.json", '// rows\n[\n{"text": "a"}\n]', "line 1: .*a comment"),
        ("a.jsonl", '{"text": "a",}\n', "a comma before a closing bracket"),
        ("a.jsonl", "{'text': 'a'}\n", "single quotes"),
    ],
    ids=range(13),
)
def test_a_slip_in_a_file_is_named(llama, capsys, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        command(capsys, "prepare", "--model.name", llama, "--config" if "yaml" in name else "--data.path", name)


def test_json_as_a_config_keeps_its_emoji():
    Path("a.yaml").write_text(json.dumps({"notes": "🙂"}))
    assert parse(["--config", "a.yaml"]).notes == "🙂"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"prepare --model.name {'n' * 300}", "File name too long"),
        (f"eval {'n' * 300}", "File name too long"),
        ("status loop", "Too many levels of symbolic links"),
        ("merge adapter --output-dir loop", "Too many levels of symbolic links"),
        ("report odd", "its steps are no numbers"),
        ("prepare --model.name base --data.path reader.py --data.reader reader.py", "over 3,000 digits"),
        ("prepare --model.name base --data.filter loop", "no such Python file"),
        ("prepare --model.name base --data.path http://[", "host is not valid"),
        ("prepare --model.name base --data.encoding idna", "no such encoding"),
        ("prepare --model.name base --notes caf\udce9", "not UTF-8"),
        ("prepare --model.name base --data.path far.parquet", "rows 1 to 1: a value can't be read"),
        ("prepare --model.name base --data.path twice.parquet", "two columns are named text"),
        ("prepare --model.name base --data.path saved", "state.json lists no files"),
        ("prepare --model.name edited", "vocab_size must be a whole number"),
        ("prepare --model.name labelled", "id2label must give each output's number a name"),
    ],
    ids=range(15),
)
def test_a_command_ends_in_one_message(llama, capsys, monkeypatch, line, message):
    Path("loop").symlink_to("loop")
    Path("base").symlink_to(llama)
    pq.write_table(pa.table({"text": ["a"], "day": pa.array([2**30], pa.date32())}), "far.parquet")
    pq.write_table(pa.table([["a"], ["b"]], ["text", "text"]), "twice.parquet")
    if "adapter" in line:
        save_adapter(llama, "adapter")
    Path("odd").mkdir()
    Path("odd/config.yaml").write_text("seed: 0")
    Path("odd/result.json").write_text('{"status": "finished", "step": "last"}')
    Path("reader.py").write_text("def read(path): yield {'text': 10**5000}")
    Path("saved").mkdir()
    Path("saved/state.json").write_text('{"_data_files": 3}')
    Path(shutil.copytree(llama, "edited"), "config.json").write_text('{"vocab_size": "400"}')
    Path("labelled").mkdir()
    Path("labelled/config.json").write_text('{"id2label": {"yes": 0}}')
    monkeypatch.setattr(sys, "argv", ["loratrain", *line.split()])
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"), same_environment():
        cli.main()
    (said,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("Model: ")]
    assert message in said


def test_extreme_sampling_settings_are_greedy_and_end_with_the_models_length(talker, capsys):
    flags = ["generate", "--model.name", talker, "--prompt", "cat"]
    assert command(capsys, *flags, "--temperature", 1e-320, "--max-tokens", 10**15) == command(capsys, *flags)


def test_a_full_output_is_one_message(llama, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", words(["loratrain", "preview", "--model.name", llama]))
    with Path("/dev/full").open("w") as full, contextlib.redirect_stdout(full), pytest.raises(SystemExit, match="1"):
        cli.main()
    assert "error: Cannot write the output: No space left on device" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["repeated", "distinct", "arrow"])
def test_rows_of_2_mb_are_decoded_a_few_at_a_time(llama, kind):
    texts = [f"{0 if kind == 'repeated' else number:3} " + "a" * 2**21 for number in range(40)]
    table = pa.table({"text": texts})
    if kind == "arrow":
        with pa.ipc.new_stream("rows", table.schema) as writer:
            writer.write_table(table)
    else:
        pq.write_table(table, "rows", write_batch_size=1)
    reader = prepared("--model.name", llama, "--data.stream").stream.converter.read(Path("rows"))
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        for text, (_, row) in zip(texts, reader, strict=True):
            assert row["text"] == text
            assert pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0] < table.nbytes
    finally:
        tracemalloc.stop()
