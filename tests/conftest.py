import ast
import gc
import importlib.util
import json
import os
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="")
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # hides a CPU's bf16, so that --precision auto is fp32 on any machine
os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported, which torch may do at any time
# Each of these clients would otherwise report home, or ask a cloud's metadata address.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", MLFLOW_DISABLE_TELEMETRY="true", DVC_NO_ANALYTICS="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", COMET_ERROR_TRACKING_ENABLE="false")
os.environ.update(COMET_AUTO_LOG_ENV_DETAILS="false", COMET_DISABLE_AUTO_LOGGING="1")
os.environ["PYTHONPATH"] = str(Path(__file__).with_name("quick_exit"))

# This checkout is the package under test, as in train.py, whatever else is installed.
spec = importlib.util.spec_from_file_location("loratrain", Path(__file__).parents[1] / "__init__.py")
sys.modules["loratrain"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["loratrain"])

import torch  # noqa: E402
from huggingface_hub import constants  # noqa: E402

from loratrain import redaction  # noqa: E402
from loratrain.plugins.stores import _uploads  # noqa: E402
from loratrain.prepare import remote  # noqa: E402

import fake_flash  # noqa: E402
import helpers  # noqa: E402
import pipelines  # noqa: E402
import services  # noqa: E402
from fake_hub import Hub  # noqa: E402


def one_at_a_time(parse, lock):
    """Python 3.11's ast.parse fails if two threads are in it, as tyro and a test server's traceback can be."""

    def locked(*arguments, **options):
        with lock:
            return parse(*arguments, **options)

    return locked


ast.parse = one_at_a_time(ast.parse, threading.RLock())


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage walks through all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report all their objects as leaked


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["LORATRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """No test sees the developer's .env, or leaves a run in the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    """Or a variable that one test's settings read, such as ${HOME}, is masked in the messages of all later ones."""
    monkeypatch.setattr(redaction, "_variables", set())
    monkeypatch.setattr(redaction, "_url_parts", {})


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of a tiny random model, by its name in helpers.MODELS."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            helpers.save_model(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="module")
def flash_on_a_cpu():
    """The two CUDA operators get a CPU implementation. All that is ours around them is the real thing."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", fake_flash.flash_forward, "CPU")
        library.impl("_flash_attention_backward", fake_flash.flash_backward, "CPU")
        yield


@pytest.fixture(scope="session")
def llama(models):
    return models("llama")


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A tiny model for which one token in ten ends an answer, so that sampled answers differ in length."""
    folder = tmp_path_factory.mktemp("talker")
    helpers.save_model("llama", folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(1, 400, 10))}))
    return folder


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return helpers.write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", helpers.uneven_chats(40))


@pytest.fixture
def tiny(llama, chats, tmp_path):
    """Flags for a short run of a tiny model."""
    return ["--model.name", llama, "--data.path", chats, "--output-dir", tmp_path / "run", "--max-steps", 3]


@pytest.fixture
def pauses(monkeypatch):
    """Neither we nor the client really wait."""
    asked = []
    clock = SimpleNamespace(sleep=asked.append, monotonic=time.monotonic, time=time.time)
    for module in ("loratrain.prepare.retries", "loratrain.prepare.remote", "huggingface_hub.utils._http"):
        monkeypatch.setattr(f"{module}.time", clock)
    return asked


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real Hub client, here and in subprocesses, pointed at a loopback server."""
    server = Hub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(remote, "PAUSES", (0.01,) * 6)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def read(llama):
    """The texts of the training examples that some files and flags give."""

    def texts(*flags):
        return helpers.texts(helpers.prepared("--model.name", llama, "--data.path", *flags))

    return texts


@pytest.fixture
def load(llama):
    def load(rows, *flags, model=llama):
        return helpers.prepared("--model.name", model, "--data.path", helpers.write_rows("rows.jsonl", rows), *flags)

    return load


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(_uploads, "PAUSES", (0.02,) * 4)


@pytest.fixture
def inbox(monkeypatch):
    """A loopback server that all three kinds of webhook point at."""
    with services.Inbox() as server:
        for name in ("SLACK", "DISCORD", "LORATRAIN"):
            monkeypatch.setenv(f"{name}_WEBHOOK_URL", f"{server.url}/{name.lower()}/planted-hook-secret")
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    server = services.Seaweed(tmp_path_factory.mktemp("seaweed"))
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def bucket(seaweed, monkeypatch):
    """A new bucket's name, on a real S3 server that the environment points at."""
    for name, value in seaweed.environment.items():
        monkeypatch.setenv(name, value)
    return seaweed.new_bucket()


@pytest.fixture
def project(llama, chats, inbox, monkeypatch, tmp_path_factory):
    """The working folder is a repository with a manifest. Returns the folder of the machines' records."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    pipelines.make_project(llama, chats)
    return Path(os.environ["XDG_STATE_HOME"], "loratrain", "machines")
