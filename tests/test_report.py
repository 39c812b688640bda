"""report.html, `loratrain report` and `loratrain plugins`."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from loratrain import InputError
from loratrain.plugins.report._chart import ticks

from helpers import MISHAP, ROOT, command, curve, train_here
from services import everything_in

HOSTILE = "<script>alert(1)<img src=x>\"'&amp; ü"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def lines(self):
        found = (attributes["points"] for tag, attributes in self.tags if tag == "polyline")
        return [np.array([point.split(",") for point in points.split()], float) for points in found]


def test_a_run_leaves_one_page_with_its_curves_and_with_users_text_as_text(tiny):
    samples = ["--plugins", "samples", "--samples.prompts", HOSTILE, "--samples.max-tokens", 2]
    run = train_here(*tiny, *samples, "--max-steps", 8, "--notes", HOSTILE, "--output-dir", HOSTILE)
    page = Page(run / "report.html")
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert not {"src", "href"} & {name for _, attributes in page.tags for name in attributes}
    for expected in ("finished", "8 of 8", "Learning rate", "Tokens per second", "for validation", "optim.lr"):
        assert expected in page.text
    assert page.text.splitlines().count(HOSTILE) == 7, "the heading, two samples, and two settings twice"
    loss, validation, rate, *_ = page.lines()
    assert len(validation) == 2
    for line, name in ((loss, "loss"), (rate, "lr")):
        assert np.corrcoef(line[:, 1], curve(run, name))[0, 1] < -0.9999


def test_no_secret_reaches_the_folder_a_store_a_message_or_the_log(tiny, chats, hub, inbox, monkeypatch, capsys):
    hub.files["chats.jsonl"] = chats.read_bytes()
    monkeypatch.setenv("MY_KEY", "planted-key")
    Path("shelf").mkdir()
    flags = [*tiny, "--plugins", "folder_store", "webhook", "--folder-store.path", "shelf", "--notes", "${MY_KEY}"]
    train_here(*flags, "--data.path", f"{hub.url}/files/chats.jsonl?token=planted-token")
    with pytest.raises(InputError) as refusal:
        train_here(*flags, "--data.path", f"{hub.url}/files/absent.jsonl?token=planted-token")
    assert "chats.jsonl" in Page("shelf/run/v1/report.html").text
    assert [path for path, content in everything_in(".") if b"planted" in content] == []
    assert len(inbox.to("loratrain")) == 2
    assert "planted" not in str([inbox.to("loratrain"), capsys.readouterr(), refusal.value])


def test_runs_are_laid_over_each_other_whatever_their_state(tiny, capsys):
    long = train_here(*tiny, "--output-dir", "a/run")
    steps = ({"step": step, "loss": None if step == 7 else 1 / step, "lr": 0} for step in range(1, 50_000))
    (long / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps) + '{"step": 5')
    killed = train_here(*tiny, "--output-dir", "b/run", "--optim.lr", 0.01, "--plugins", MISHAP, "--mishap.step", 3)
    (killed / "result.json").unlink()
    command(capsys, "report", long, killed, "--output", "both.html")
    page = Page("both.html")
    assert [len(line) for line in page.lines()[:2]] == [400, 3]
    assert "finished\nunfinished\n" in page.text
    assert "a/run\n" in page.text
    differing = page.text.partition("Settings that differ")[2].partition("All settings")[0]
    assert "optim.lr\n0.0003\n0.01\n" in differing
    assert "lora.r" not in differing
    assert Path("both.html").stat().st_size < 100_000
    with pytest.raises(InputError, match="a is no run folder"):
        command(capsys, "report", "a")


@pytest.mark.parametrize(("low", "high"), [(0, 0), (3e-4, 3e-4), (-2.5, 7), (1e-9, 3e-4), (5.9, 5.9001), (1, 1e30)])
def test_an_axis_spans_its_values(low, high):
    marks = ticks(low, high)
    assert marks[0] <= low + 1e-12
    assert marks[-1] >= high * (1 - 1e-9)
    assert 2 <= len(set(marks)) <= 8


def test_every_plugin_is_listed_with_a_line_and_is_in_the_docs(capsys):
    Path("plugins").mkdir()
    Path("plugins/mine.py").write_text('raise SystemExit\nclass Mine:\n    """Does my thing."""')
    shown, docs = command(capsys, "plugins"), "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    assert re.search(r"mine +Does my thing", shown)
    folders = [path.parent.name for path in ROOT.glob("plugins/*/__init__.py") if "@dataclass" in path.read_text()]
    files = [path for path in (ROOT / "plugins").rglob("[!_]*.py") if not path.parent.name.startswith("_")]
    for name in [*folders, *(path.stem for path in files)]:
        assert re.search(rf"\n  {name} +\S.{{10,101}}\n", shown), name
        assert f"`{name}`" in docs
