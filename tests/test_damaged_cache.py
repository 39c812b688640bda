"""Nothing that was damaged in the cache is trained on."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from loratrain import InputError
from loratrain.prepare import storage
from loratrain.prepare.cache import open_prepared
from loratrain.prepare.shards import Shards

from helpers import ROOT, curve, jsonl, prepared, texts, train_here, uneven_chats, write_rows
from objectives import labelled, pairs

CACHE = ["--data.cache-dir", "cache"]


def overwrite(path, start, content):
    """As damage would: the size and the modification time stay."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def examples(dataset):
    return [(row.tokens.tolist(), row.trained.tolist(), row.label, row.starts) for row in dataset.train]


def test_zeros_anywhere_in_a_cached_file_are_noticed_at_the_start(load, capsys):
    flags = [*CACHE, "--task", "pretrain", "--data.max-length", 32]
    folder = load(uneven_chats(4), *flags).train.source.folder
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    assert len(whole) == 3
    for path, content in whole.items():
        for start in range(0, len(content) - 16, 600):
            overwrite(path, start, bytes(min(256, len(content) - start)))
            load(uneven_chats(4), *flags)
            assert path.read_bytes() == content
            assert "is damaged, and is made again" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["tokens", "trained", "label", "more"])
def test_a_row_that_is_damaged_after_the_start_is_made_again(load, column):
    rows, task = (labelled(9), "sft") if column == "label" else (pairs(9), "dpo")
    dataset = load(rows, *CACHE, "--task", task)
    expected = examples(dataset)
    path = dataset.train.source.folder / "shard-00000.arrow"
    whole, values = path.read_bytes(), dataset.train.source.shards.batches[0][column].buffers()[-1].to_pybytes()
    overwrite(path, whole.index(values), bytes(len(values)))
    assert examples(dataset) == expected
    assert path.read_bytes() == whole


@pytest.mark.slow
def test_damage_that_the_start_cannot_see_leaves_the_losses_as_they_were(tiny, monkeypatch):
    expected = curve(train_here(*tiny, *CACHE), "loss")
    (path,) = Path("cache").glob("*/*.arrow")
    whole = path.read_bytes()
    overwrite(path, len(whole) // 2, bytes(256))
    monkeypatch.setattr(storage, "_is_intact", lambda folder: True)  # a failing disk changes no file's times
    assert curve(train_here(*tiny, *CACHE, "--output-dir", "again"), "loss") == expected
    assert path.read_bytes() == whole


def test_damaged_rows_are_not_made_again_from_edited_data(load):
    dataset = load(uneven_chats(9), *CACHE)
    overwrite(dataset.train.source.folder / "shard-00000.arrow", 2000, bytes(256))
    write_rows("rows.jsonl", uneven_chats(8))
    with pytest.raises(InputError, match="changed"):
        examples(dataset)


def test_a_large_file_is_read_again_only_after_a_write(monkeypatch):
    def start():
        storage.make_once(Path("cache/a"), lambda folder: (folder / "large").write_bytes(b"a" * (2**24 + 1)))

    def counted(file, kind, file_digest=hashlib.file_digest):
        reads.append(file.name)
        return file_digest(file, kind)

    reads = []
    monkeypatch.setattr(storage.time, "time_ns", lambda: sys.maxsize)  # all files were written long ago
    monkeypatch.setattr(hashlib, "file_digest", counted)
    start()
    reads.clear()
    start()
    assert reads == []
    overwrite(Path("cache/a/large"), 2**23, bytes(256))
    start()
    assert b"\0" not in Path("cache/a/large").read_bytes()


def test_a_warm_cache_is_opened_once(load, monkeypatch):
    def counted(folder, mapped=Shards.mapped):
        opened.append(folder)
        return mapped(folder)

    opened = []
    load(uneven_chats(4), *CACHE)
    monkeypatch.setattr(Shards, "mapped", counted)
    load(uneven_chats(4), *CACHE)
    assert len(opened) == 1


def test_a_damaged_download_is_fetched_again(llama):
    Path("source").write_bytes(jsonl([{"text": "the cat"}]))
    flags = ["--model.name", llama, "--data.path", "id7", "--data.fetch-command", "cat source", *CACHE]
    expected = texts(prepared(*flags))
    (path,) = Path("cache/downloads").glob("*/data.jsonl")
    overwrite(path, 10, b"a")
    assert texts(prepared(*flags)) == expected


def test_released_shards_have_no_checksums_and_are_checked_by_their_digests():
    folder = Path(shutil.copytree(ROOT / "tests/format-1/shards", "shards"))
    path, batch = folder / "shard-00000.arrow", open_prepared(folder).shards.batches[0]
    whole = path.read_bytes()
    for column in ("tokens", "trained"):
        values = batch[column].buffers()[-1].to_pybytes()
        overwrite(path, whole.index(values), bytes(256))
        assert open_prepared(folder) is None
        overwrite(path, 0, whole)
    assert len(open_prepared(folder).shards) == 12
