"""What every store must do, through its service's own client."""

import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.plugins.stores._shelf import MARKER, Damaged
from loratrain.plugins.stores._store import Store
from loratrain.plugins.stores._uploads import stored_checkpoints

from fake_hub_repos import allow_writing
from helpers import MISHAP, assert_same_run, result, train_here, words
from services import wandb_records

SERVICE = pytest.mark.services
STORES = ["folder_store", "hub", *(pytest.param(name, marks=SERVICE) for name in ("s3", "drive", "wandb_store"))]
FILES = {"weights.safetensors": random.Random(0).randbytes(300_000), "sub/a b ü #1 [x].json": b"{}", "empty": b""}


@pytest.fixture
def folder_store(tmp_path):
    (tmp_path / "shelf").mkdir()
    return ["--folder-store.path", tmp_path / "shelf"]


@pytest.fixture
def s3(bucket):
    return ["--s3.url", f"s3://{bucket}/team/"]


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """The real rclone, with a remote that is a local folder."""
    (tmp_path / "drive").mkdir()
    for name, value in {"": os.devnull, "_GD_TYPE": "alias", "_GD_REMOTE": str(tmp_path / "drive")}.items():
        monkeypatch.setenv(f"RCLONE_CONFIG{name}", value)
    return ["--drive.path", "gd:My Drive/models"]


@pytest.fixture
def repos(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", allow_writing(hub).token)
    return hub


@pytest.fixture
def wandb_store(tmp_path, monkeypatch):
    """The real client, offline, makes and logs the artifacts. A stand-in keeps them, and answers for the server."""
    import wandb

    kept = {}

    def keep(artifact, timeout=None):
        entries = {}
        for file, entry in artifact.manifest.entries.items():

            def download(root, skip_cache, file=file, content=Path(entry.local_path).read_bytes()):  # noqa: B008
                Path(root, Path(file).name).write_bytes(content)
                return str(Path(root, Path(file).name))

            entries[file] = SimpleNamespace(digest=entry.digest, download=download)
        versions = kept.setdefault((artifact.type, artifact.name), [])
        manifest = SimpleNamespace(entries=entries)
        versions.append(SimpleNamespace(version=f"v{len(versions)}", manifest=manifest, get_entry=entries.get))

    def types(project):
        names = {kind: [SimpleNamespace(name=name) for other, name in kept if other == kind] for kind, _ in kept}
        return [SimpleNamespace(name=kind, collections=found.copy) for kind, found in names.items()]

    api = mock.create_autospec(wandb.Api, instance=True)
    api.artifact_types.side_effect = types
    api.artifacts.side_effect = lambda kind, path: kept[kind, Path(path).name]
    api.artifact_collection.side_effect = lambda kind, path: SimpleNamespace(
        delete=lambda: kept.pop((kind, Path(path).name))
    )
    monkeypatch.setattr(wandb, "Api", mock.create_autospec(wandb.Api, return_value=api))
    monkeypatch.setattr(wandb.Artifact, "wait", keep)
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    yield []
    wandb.teardown()


@pytest.fixture(params=STORES)
def flags(request, short_pauses):
    if request.param == "hub":
        request.getfixturevalue("repos")
        return ["--plugins", "hub"]
    return ["--plugins", request.param, *request.getfixturevalue(request.param)]


def connected(flags, run_name="run"):
    (store,) = parse(words(flags)).sections(Store).values()
    store.connect(run_name)
    return store


def item(files=FILES):
    shutil.rmtree("item", ignore_errors=True)
    Path("item").mkdir()
    for name, content in files.items():
        Path("item", name).parent.mkdir(exist_ok=True)
        Path("item", name).write_bytes(content)
    return Path("item").resolve()


def fetched(store, name):
    store.download(store.marker(name), folder := item({}))
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_item_comes_back_as_it_went_and_is_never_replaced(flags):
    store = connected(flags)
    store.probe()
    assert (store.names(), store.marker("v1")) == ([], {})
    store.upload("v1", item(), "me", note="x")
    store.upload("v10", item({"other": b"1"}), "me")
    with pytest.raises(FileExistsError):
        store.upload("v1", item(FILES | {"empty": b"now"}), "me")
    assert sorted(store.names()) == ["v1", "v10"]
    assert store.marker("v1")["note"] == "x"
    assert fetched(store, "v1") == FILES
    assert connected(flags, "ru").names() == []
    store.discard("v1")
    store.discard("v1")
    assert (store.names(), store.marker("v1")) == (["v10"], {})


def test_an_item_counts_only_once_it_is_verified(flags):
    store = connected(flags)
    put = store.put

    def put_altered(name, folder, files):
        altered = shutil.copytree(folder, folder.with_name("altered"), dirs_exist_ok=True)
        (altered / "weights.safetensors").write_bytes(FILES["weights.safetensors"][::-1])
        (altered / "stray").write_text("of a broken upload")
        put(name, altered, [*files, "stray"])

    with mock.patch.object(store, "put", put_altered), pytest.raises(Damaged, match="arrived altered"):
        store.upload("v1", item(), "me")
    assert (store.names(), store.marker("v1")) == (["v1"], {})
    with pytest.raises(FileExistsError):
        store.upload("v1", item(), "another run")
    store.upload("v1", item(), "me")
    assert fetched(store, "v1") == FILES
    with pytest.raises(FileNotFoundError):
        store.get("v1", "stray", Path("stray").resolve())
    with pytest.raises(Damaged):
        store.download({"name": "v1", "files": {"empty": "0" * 64}}, item({}))


def test_a_run_whose_folder_is_lost_goes_on_from_the_store(flags, tiny):
    tiny = [*tiny, "--max-steps", 6, "--save-every", 2, "--lora.dropout", 0.1, "--micro-tokens", 200]
    unbroken = train_here(*tiny, "--output-dir", "unbroken")
    run = train_here(*tiny, *flags, "--plugins", MISHAP, "--mishap.step", 4, "--mishap.what", "preempt")
    assert result(run)["status"] == "preempted"
    stopped = (run / "metrics.jsonl").read_text()
    shutil.rmtree(run)
    assert_same_run(train_here(*tiny, *flags), unbroken)
    assert (run / "metrics.jsonl").read_text().splitlines()[:4] == stopped.splitlines()[:4], "with the same timings"

    store = connected(flags)
    assert [stored.step for stored in stored_checkpoints(store)][-1:] == [6]
    assert len(stored_checkpoints(store)) == 2
    version = fetched(store, "v1")
    assert version.keys() > {"report.html", "metrics.jsonl", "result.json", "config.yaml"}
    assert all(version[path.name] == path.read_bytes() for path in (run / "adapter").iterdir())


def test_the_hub_is_private_unless_asked_and_main_is_the_newest_version(repos, tiny, monkeypatch):
    run = train_here(*tiny, "--plugins", "hub", "--hub.keep", 0)
    train_here(*tiny, "--plugins", "hub", "--hub.keep", 0, "--max-steps", 4)
    assert repos.private == {"me/run": True}
    files = {branch: files for branch, (_, files) in repos.branches["me/run"].items()}
    weights = {branch: files[branch]["adapter_model.safetensors"] for branch in files}
    assert weights["v1"] != weights["v2"] == weights["main"] == (run / "adapter/adapter_model.safetensors").read_bytes()
    assert MARKER not in files["main"]

    repos.private["me/run"] = False
    with pytest.raises(InputError, match="me/run is public"):
        train_here(*tiny, "--plugins", "hub")
    monkeypatch.setenv("HF_TOKEN", "hf_expired_token")
    with pytest.raises(InputError, match=r"hub store can't be used.*401"):
        train_here(*tiny, "--plugins", "hub")


@SERVICE
def test_the_real_wandb_client_logs_the_artifact(wandb_store):
    store = connected(["--plugins", "wandb_store"])
    store.upload("v1", item(), "me")
    store.client.finish()
    (log,) = Path(store.scratch.name).rglob("*.wandb")
    last = [record.artifact for record in wandb_records(log) if record.HasField("artifact")][-1]
    assert (last.name, last.type) == ("run.v1", "model")
    assert {entry.path for entry in last.manifest.contents} == {*FILES, MARKER}


@SERVICE
def test_s3_takes_a_large_file_in_parts_without_crc_headers_or_reading_it_back(s3):
    store, sent = connected(["--plugins", "s3", *s3]), []
    store.client.meta.events.register("before-send.s3.*", lambda request, **_: sent.append(request))
    large = {"large": random.Random(0).randbytes(2**24 + 5)}
    store.upload("v1", item(large), "me")
    assert sum("partNumber" in request.url for request in sent) == 2
    assert not [request for request in sent if request.method == "GET" and "v1/large" in request.url]
    assert not [name for request in sent for name in request.headers if "checksum" in name.lower()]
    assert fetched(store, "v1") == large


@SERVICE
@pytest.mark.parametrize("wrong", ["AWS_SECRET_ACCESS_KEY=planted-wrong", "AWS_ACCESS_KEY_ID=reader", "BUCKET=absent"])
def test_s3_credentials_are_checked_before_training(bucket, tiny, monkeypatch, wrong):
    monkeypatch.setenv(*wrong.split("="))
    with pytest.raises(InputError, match="s3 store can't be used") as refusal:
        train_here(*tiny, "--plugins", "s3", "--s3.url", f"s3://${{BUCKET:-{bucket}}}")
    assert "planted" not in str(refusal.value)
    assert not Path("run").exists()


@SERVICE
def test_nothing_is_lost_when_the_s3_server_dies_in_mid_upload(s3, bucket, seaweed, tiny, short_pauses, capsys):
    tiny = [*tiny, "--max-steps", 6, "--save-every", 0, "--micro-tokens", 200, "--plugins", MISHAP]
    unbroken, flags = train_here(*tiny, "--output-dir", "unbroken"), [*tiny, "--plugins", "s3", *s3, "--s3.keep", 1]
    run = train_here(*flags, "--mishap.step", 3)
    store = connected(flags)
    connect = type(store).connect

    def die_at_the_moments(request, **_):
        if "optimizer" in request.url:
            seaweed.kill()

    def connect_and_watch(self, run_name):
        place = connect(self, run_name)
        self.client.meta.events.register("before-send.s3.PutObject", die_at_the_moments)
        return place

    with mock.patch.object(type(store), "connect", connect_and_watch):
        train_here(*flags, "--mishap.step", 5)
    assert "step 4 is not yet in s3://" in capsys.readouterr().err
    seaweed.start()
    assert {stored.step: bool(store.marker(str(stored))) for stored in stored_checkpoints(store)} == {2: True, 4: False}

    run.rename("kept")  # with the folder lost as well, the last whole upload is where it goes on
    assert_same_run(train_here(*flags), unbroken)
    assert "Fetched step 2" in capsys.readouterr().out
    assert [stored.step for stored in stored_checkpoints(store)] == [6]
