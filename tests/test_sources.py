"""Folders, globs, URLs, Hub data sets and ids."""

import gzip
import hashlib
import shlex
import sys
from pathlib import Path

import pytest

from loratrain import InputError
from loratrain.arguments import parse

from helpers import chat, exchange, jsonl, prepared, texts, uneven_chats, write_rows

CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/c4-train.*.json.gz}
  - {split: validation, path: [en/c4-validation.*.json.gz]}
- config_name: de
  data_dir: german
---
# A data set
"""


def saying(*replies):
    return jsonl([chat("a", reply) for reply in replies])


def said(*replies):
    return [exchange("a", reply) for reply in replies]


def test_a_folder_gives_its_data_files_less_those_of_another_split(llama, read):
    Path("corpus/more").mkdir(parents=True)
    files = {"b.jsonl": saying("b"), "a.csv": b"prompt,response\na,a\n", "more/c.json.gz": gzip.compress(saying("c"))}
    files |= {"test.jsonl": saying("t"), "README.md": b"About", ".a.jsonl": b"x", "~$a.csv": b"x", "a.png": b"x"}
    for name, content in files.items():
        Path("corpus", name).write_bytes(content)
    dataset = prepared("--model.name", llama, "--data.path", "corpus", "corpus/b.jsonl", "--data.test-path", "corpus")
    assert texts(dataset) == said("a", "b", "c")
    assert texts(dataset, "test") == said("t")
    assert "leaves out test.jsonl" in "".join(dataset.report)
    assert "leaves out a.png" in "".join(dataset.report)
    assert read("corpus/[bmR]*") == said("b", "c")
    assert read("corpus/**/*.json*") == said("b", "c", "t")


def test_a_hub_data_set_by_subset_split_and_revision(llama, read, hub):
    files = {"README.md": CARD, "german/train.jsonl": saying("ja"), "german/test.jsonl": saying("nein")}
    files |= {f"en/c4-{name}.json.gz": gzip.compress(saying(name)) for name in ("train.0", "train.1", "validation.0")}
    first = hub.publish("me/c4", files)
    hub.publish("me/c4", files | {"german/train.jsonl": saying("doch")})
    dataset = prepared("--model.name", llama, "--data.path", "me/c4", "--data.val-path", "me/c4", "--data.subset", "en")
    assert (texts(dataset), texts(dataset, "val")) == (said("train.0", "train.1"), said("validation.0"))
    assert not [path for path, _, _ in hub.served if "german" in path]
    assert read("me/c4", "--data.subset", "de") == said("doch")
    assert read("me/c4", "--data.subset", "de", "--data.split", "test") == said("nein")
    assert read("me/c4", "--data.subset", "de", "--data.revision", first) == said("ja")
    assert read(f"hf://datasets/me/c4@{first}/german/*") == said("nein", "ja")
    for flags, message in [
        (["me/c4"], "has several subsets. Give --data.subset one of: en, de"),
        (["me/c4", "--data.subset", "en", "--data.split", "test"], "no split test.*train, validation"),
        (["me/c4", "--data.revision", "v9"], "no such data set at revision v9"),
        (["me/c5"], "no such file, and the Hugging Face Hub gave no such data set"),
    ]:
        with pytest.raises(InputError, match=message):
            read(*flags)
    hub.down = True
    assert read("me/c4", "--data.subset", "de") == said("doch")


def test_a_private_data_set_without_a_card_needs_the_token_which_goes_nowhere_else(read, hub, monkeypatch):
    hub.publish("me/secret", {"data/train-0.jsonl": saying("a"), "data/test-0.jsonl": saying("t")})
    hub.token, hub.files["open.jsonl"] = "hf_abc", saying("b")
    with pytest.raises(InputError, match="HF_TOKEN"):
        read("me/secret")
    monkeypatch.setenv("HF_TOKEN", "hf_abc")
    assert read("me/secret", "--data.stream") == said("a")
    assert read("me/secret", f"{hub.url}/files/open.jsonl") == said("a", "b")
    assert {token for path, _, token in hub.served if "open" in path} == {None}


@pytest.mark.parametrize("ranges", [True, False])
def test_a_url_is_fetched_once_through_dropped_connections_and_again_when_it_changes(read, hub, ranges):
    rows = [row | {"padding": "x" * 9000} for row in uneven_chats(100)]
    hub.files["a.jsonl"], hub.ranges, hub.drop_every = jsonl(rows), ranges, 2
    url = f"{hub.url}/files/a.jsonl"
    assert read(url) == read(write_rows("a.jsonl", rows))
    hub.served.clear()
    read(url)
    assert len(hub.served) == 1
    hub.files["a.jsonl"] = saying("new")
    assert read(url) == said("new")


def test_a_secret_in_a_url_is_neither_shown_nor_saved(read, hub):
    url = hub.url.replace("//", "//me:hunter2@") + "/files/absent.jsonl?version=3&X-Amz-Signature=hunter2"
    for hub.down, message in ((False, "answers 404"), (True, "status 503")):
        with pytest.raises(InputError, match=f"absent.jsonl.*{message}") as caught:
            read(url)
        assert "hunter2" not in str(caught.value)
    config = parse(["--data.path", url])
    assert "hunter2" not in f"{config.saved()} {config.folder()}"
    assert "absent.jsonl?version=3" in config.saved()["data"]["path"][0]


def test_an_id_in_a_catalogue_is_checked_against_its_checksum(read, hub):
    Path("shelf").mkdir()
    Path("shelf/a.jsonl").write_bytes(saying("near"))
    hub.files["b.jsonl"] = saying("far")
    near, far = (hashlib.sha256(saying(word)).hexdigest() for word in ("near", "far"))
    Path("shelf/ids.yaml").write_text(
        f"0042: {{location: a.jsonl, sha256: {near.upper()}}}\n"
        f"both: [{{location: a.jsonl, sha256: {near}}}, {{location: '{hub.url}/files/b.jsonl', sha256: {far}}}]\n"
        f"wrong: {{location: '{hub.url}/files/b.jsonl', sha256: {near}}}\n"
        "unchecked: {location: a.jsonl}\n"
    )
    flags = ["--data.catalogue", "shelf/ids.yaml"]
    assert (read("0042", *flags), read("both", *flags)) == (said("near"), said("near", "far"))
    for name, message in {
        "wrong": f"has the sha256 {far}",
        "unchecked": "needs a location and a sha256",
        "bot": "Did you mean both",
    }.items():
        with pytest.raises(InputError, match=message):
            read(name, *flags)
    Path("shelf/a.jsonl").write_bytes(saying("edited"))
    with pytest.raises(InputError, match="0042 has the sha256"):
        read("0042", *flags)


def test_an_id_through_a_fetch_command_which_runs_once(read):
    Path("fetch.py").write_text(
        "import json, sys\nprint(sys.argv[1], file=open('calls', 'a'))\n"
        "output = open(sys.argv[2] + '/rows.csv', 'w') if sys.argv[2:] else sys.stdout\n"
        "print('prompt,response\\na,' + sys.argv[1], file=output)\nsys.exit(sys.argv[1] == 'gone')\n"
    )
    command = f"{shlex.quote(sys.executable)} fetch.py {{id}}"
    for _ in range(2):
        assert read("7f-3a", "--data.fetch-command", command + " {folder}") == said("7f-3a")
        assert read("9c", "--data.fetch-command", command) == said("9c")
        with pytest.raises(InputError, match="ended with status 1"):
            read("gone", "--data.fetch-command", command)
    with pytest.raises(InputError, match="no such file"):
        read("a; touch hacked", "--data.fetch-command", command)
    assert Path("calls").read_text().split() == ["7f-3a", "9c", "gone", "gone"]
