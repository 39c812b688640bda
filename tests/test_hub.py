"""The Hub: which files make a split, against `datasets`; and what its failures and its limits may not cost."""

import random
import time
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
import yaml
from datasets.load import LocalDatasetModuleFactory

from loratrain import InputError, RunError
from loratrain.arguments import parse
from loratrain.plugins.stores._uploads import Uploads, stored_checkpoints
from loratrain.prepare import hub_data, retries
from loratrain.prepare.hub import Repository

from fake_hub_repos import allow_writing
from helpers import chat, exchange, jsonl, result, train_here

# --- Which files -----------------------------------------------------------------------------------

SHARD = "-00000-of-00001.parquet"
LISTINGS = [
    f"data/train{SHARD} data/test{SHARD} extra/train.parquet old_train.parquet",
    f"data/train{SHARD} data/train_sft{SHARD} data/test_sft{SHARD} data/dev{SHARD} data/validation{SHARD}",
    "train/a.jsonl train/test_cases.jsonl test/train.jsonl train.jsonl",
    "train.jsonl train.csv train.parquet test.parquet test.csv",
    "train_1.json train_2.jsonl train.csv notes.txt",
    "a.jsonl b.jsonl.gz config.json dataset_infos.json stats.csv .hidden/c.jsonl __cache/d.jsonl __e.jsonl",
    "Train.csv Test.csv",
    "pretrain.jsonl contest.jsonl latest.jsonl",
    "evaluation.jsonl my-training2.jsonl valid_0.jsonl rest.jsonl",
    "train+extra.jsonl test(1).jsonl",
    "data-00000-of-00001.arrow state.json dataset_info.json",
    "en/train/0000.parquet en/partial-test/0000.parquet de/train/0000.parquet",
]
CARDS = [
    [{"config_name": "default", "data_files": "data/*"}],
    [{"config_name": "a", "data_files": ["./b.jsonl", "data/**/x?.jsonl"]}],
    [{"config_name": "a", "data_files": [{"split": "train", "path": "**/[xy]*"}, {"split": "dev", "path": ["b.*"]}]}],
    [{"config_name": "a", "data_files": ["data/.hidden/*", "data/config.json", "data/__raw/*"]}],
    [{"config_name": "a", "data_dir": "train_set"}, {"config_name": "b", "data_dir": "data/more", "default": True}],
    [{"config_name": "a", "data_files": "b.jsonl"}, {"config_name": "b", "data_dir": "data", "data_files": "more/**"}],
]
CARD_LISTING = "b.jsonl data/x1.jsonl data/more/x2.jsonl data/more/y.jsonl data/config.json data/notes.py "
CARD_LISTING += "data/.hidden/x3.jsonl data/__raw/x4.jsonl train_set/a.jsonl train_set/b.jsonl"


def theirs(folder, names, configs=()):
    """By subset and split, from the same code that `load_dataset` runs."""
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text("{}")
    if configs:
        Path(folder, "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    root, found = Path(folder).resolve(), {}
    for config in LocalDatasetModuleFactory(str(root)).get_module().builder_configs_parameters.builder_configs:
        config._resolve_data_files(str(root), datasets.DownloadConfig())
        for split, files in config.data_files.items():
            found[config.name, str(split)] = sorted({str(Path(file).relative_to(root)) for file in files})
    return found


def ours(names, configs, subset, split):
    subsets = {config["config_name"]: config for config in configs}
    return hub_data.select(sorted(names), subsets, subset, split, "--data.path a/b", any_format=False)


def random_listing(seed):
    rng = random.Random(seed)
    words = ["train", "training", "test", "eval", "evaluation", "dev", "val", "Train", "data", "en", "pretrain", "a"]

    def part():
        return rng.choice(["-", "_", ".", " ", "2", "", "+"]).join(rng.sample(words, rng.choice([1, 1, 2])))

    suffixes = rng.sample([".jsonl", ".json", ".json.gz", ".csv", ".parquet", ".txt", ".tsv", ".arrow"], 2)
    depth = rng.choice([0, 0, 1, 2])
    paths = ("/".join(part() for _ in range(1 + rng.randint(0, depth))) for _ in range(rng.randint(1, 6)))
    return {path + rng.choice([suffixes[0]] * 4 + suffixes) for path in paths}


def assert_same_splits(names, expected):
    for (_, split), files in expected.items():
        assert ours(names, [], None, split)[0] == files, (names, split)
    usual = {hub_data.SPLIT_WORDS.get(split) for _, split in expected}
    for split in {"train", "validation", "test"} - usual:
        with pytest.raises(InputError, match=f"has no split {split}"):
            ours(names, [], None, split)


@pytest.mark.parametrize("listing", LISTINGS)
def test_a_split_has_the_files_that_datasets_gives_it(listing):
    assert_same_splits(listing.split(), theirs("repo", listing.split()))


@pytest.mark.slow
def test_so_it_has_in_random_listings():
    compared = 0
    for seed in range(200):
        names = random_listing(seed)
        try:
            expected = theirs(f"repo-{seed}", names)
        except ValueError:  # its splits are in different formats, which `datasets` refuses
            continue
        assert_same_splits(names, expected)
        compared += 1
    assert compared > 130


@pytest.mark.parametrize("configs", CARDS)
def test_so_it_has_where_a_card_lists_them(configs):
    for (subset, split), files in theirs("repo", CARD_LISTING.split(), configs).items():
        assert ours(CARD_LISTING.split(), configs, subset, split)[0] == files


def test_what_is_doubtful_in_that_choice_is_told():
    assert "Test.csv counts as training data" in ours(["Train.csv", "Test.csv"], [], None, "train")[1][0]
    assert "leaves out 1 in another format, such as b.csv" in ours(["a.jsonl", "b.csv"], [], None, "train")[1][0]
    assert ours(["train.py", "LICENSE.txt", "rows.txt"], [], None, "train") == (["rows.txt"], [])
    with pytest.raises(InputError, match=r"its card names b\.jsonl, which it lacks"):
        ours(["a.jsonl"], [{"config_name": "a", "data_files": ["a.jsonl", "b.jsonl"]}], None, "train")


def test_a_long_listing_is_read_whole_and_a_revision_may_hold_slashes(read, hub):
    files = {f"default/train/{number}.jsonl": jsonl([chat("a", str(number))]) for number in range(7)}
    files["other/train/0.jsonl"] = jsonl([chat("a", "other")])
    for branch in ("refs/convert/parquet", "refs/pr/3", "my/branch"):
        hub.publish("me/rows", files, branch)
    rows = [exchange("a", str(number)) for number in range(7)]
    assert read("me/rows", "--data.revision", "refs/convert/parquet", "--data.subset", "default") == rows
    assert read("hf://datasets/me/rows@refs/convert/parquet/default/train/*") == rows
    assert read("hf://datasets/me/rows@refs/pr/3", "--data.subset", "other") == [exchange("a", "other")]
    assert read("hf://datasets/me/rows@my%2Fbranch/default") == rows


# --- Absent, or not answered -----------------------------------------------------------------------

TEMPLATE = "chat_template.jinja"


@pytest.fixture
def repository(hub, pauses):
    hub.publish("me/model", {"config.json": b"{}", TEMPLATE: b"text"})
    repository = Repository("me/model", "--model.name")
    repository.require("config.json")
    return repository


@pytest.mark.parametrize("status", [429, 500, 503, 522, 0])
def test_a_failure_is_tried_again_and_never_taken_for_an_absent_file(hub, repository, status):
    hub.troubles[TEMPLATE] = [(status, {})] * 100
    with pytest.raises(InputError, match=f"did not say whether it has {TEMPLATE}.*run the same command again"):
        repository.find(TEMPLATE)
    hub.troubles[TEMPLATE] = [(status, {})] * 3
    assert repository.find(TEMPLATE).read_text() == "text"
    assert repository.find("absent.json") is None


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirrors_bare_refusal_means_absent_only_if_the_listing_agrees(hub, repository, status, monkeypatch):
    hub.troubles = {TEMPLATE: [(status, {})], "absent.json": [(status, {})]}
    assert repository.find("absent.json") is None
    with pytest.raises(InputError, match=f"did not give its {TEMPLATE}"):
        repository.find(TEMPLATE)
    hub.down = True
    assert repository.find("absent.json") is None, "the listing is remembered"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="not in the cache"):
        repository.find(TEMPLATE)


def test_offline_a_file_that_the_hub_was_never_asked_for_gets_a_notice(repository, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert repository.find("unasked.json") is repository.find("unasked.json") is None
    assert capsys.readouterr().err.count("is taken to have no unasked.json") == 1


def test_data_is_asked_for_again_after_the_pause_that_the_server_wants(read, hub, pauses):
    hub.files["a.jsonl"] = rows = jsonl([chat("a", "b")])
    hub.publish("me/rows", {"train.jsonl": rows})
    hub.troubles = {"/me/rows": [(429, {"RateLimit": '"api";r=0;t=41'})], "a.jsonl": [(429, {"Retry-After": 17})]}
    assert read("me/rows") == read(f"{hub.url}/files/a.jsonl") == [exchange("a", "b")]
    assert pauses == [41, 17]


def test_the_pause_may_be_given_in_words():
    error = OSError("You have exceeded the rate limit for commits. You can retry this action in about 1 hour.")
    error.response = SimpleNamespace(status_code=429, headers={"RateLimit": '"api";r=900;t=41'})
    assert retries.asked_pause(error) == 3600


# --- The store's commits ---------------------------------------------------------------------------


@pytest.fixture
def repos(hub, monkeypatch, short_pauses):
    monkeypatch.setenv("HF_TOKEN", allow_writing(hub).token)
    return hub


def test_checkpoints_in_quick_succession_make_few_commits_and_the_last_and_the_best_arrive(repos):
    store = parse(["--plugins", "hub", "--hub.commits-per-hour", "30"]).hub
    uploads = Uploads(store, store.connect("run"), "me", 1, Path("outbox").resolve())
    for step in range(1, 31):
        (folder := Path(f"run/checkpoints/step-{step:06d}")).mkdir(parents=True)
        (folder / "checkpoint.json").write_text(str(step))
        uploads.add(folder, [folder.with_name("step-000020")] if step >= 20 else [])
        with uploads.change:  # as on a fast link: each is done before the next, unless it is held back
            assert uploads.change.wait_for(lambda: not uploads.busy or uploads.waiting, 30)
            uploads.change.wait_for(lambda: not uploads.busy or store.ready_at > time.monotonic(), 30)
    assert uploads.finish(1, 30)
    assert [stored.step for stored in stored_checkpoints(store)] == [20, 30]
    assert len(repos.commits) <= 21  # of 90


def test_the_store_keeps_the_pauses_that_the_hub_asks_for(repos, tiny):
    def pause_before_the_next_request(path):
        first = next(number for number, (_, asked) in enumerate(repos.asked) if asked.endswith(path))
        return repos.asked[first + 1][0] - repos.asked[first][0]

    store, limited = parse(["--plugins", "hub"]).hub, [(429, {"Retry-After": "0.3"})]
    uploads = Uploads(store, store.connect("run"), "me", 1, Path("outbox").resolve())
    (folder := Path("other/checkpoints/step-000001")).mkdir(parents=True)
    (folder / "checkpoint.json").touch()
    repos.troubles["/commit"] = limited.copy()
    uploads.add(folder, [])
    assert uploads.finish(2, 30)
    assert pause_before_the_next_request("/commit") >= 0.3

    flags = [*tiny, "--plugins", "hub", "--hub.keep", 0]
    repos.asked, repos.troubles = [], {"/commit": limited, "/commit/v1": [(429, {"Retry-After": 7200})]}
    with pytest.raises(RunError, match=r"asks for a pause of 7,200 seconds\. Nothing is lost"):
        train_here(*flags)
    assert pause_before_the_next_request("/commit") >= 0.3
    assert result(train_here(*flags))["stored"]["hub"]["adapter"] == "v1"
