"""Stores checkpoints and the final model as Weights & Biases artifacts."""

import base64
import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain.plugins import Run
from loratrain.plugins._services import require, within
from loratrain.plugins.stores._shelf import MARKER
from loratrain.plugins.stores._store import Store


@dataclass
class WandbStore(Store):
    """Needs WANDB_API_KEY or `wandb login`. Each is an artifact RUN.NAME, whose latest version is the whole one."""

    project: str | None = None
    """Default: WANDB_PROJECT, or loratrain."""
    entity: str | None = None
    """The user or team."""

    def connect(self, run_name: str) -> str:
        require("wandb", "wandb")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        with _without_variables("WANDB_RUN_ID", "WANDB_SWEEP_ID"):  # these name the tracker's run, and this is another
            self.api = wandb.Api(timeout=60)
            self.client = wandb.init(
                project=self.project or os.environ.get("WANDB_PROJECT", "loratrain"),
                entity=self.entity,
                name=f"{run_name} uploads",
                job_type="upload",
                dir=self.scratch.name,
                reinit="create_new",
                settings=wandb.Settings(
                    silent=True, console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True
                ),
            )
        self.where = f"{self.client.entity}/{self.client.project}"
        self.prefix = re.sub(r"[^A-Za-z0-9_-]+", "-", run_name)[-80:] + "."
        return f"W&B's {self.where}"

    def names(self) -> list[str]:
        kinds = [kind for kind in self.api.artifact_types(self.where) if kind.name in ("checkpoint", "model")]
        found = [collection.name for kind in kinds for collection in kind.collections()]
        return [name.removeprefix(self.prefix) for name in found if name.startswith(self.prefix)]

    def put(self, name: str, folder: Path, files: list[str]) -> None:
        """A version can't be added to, so the last one has all files again. W&B sends none of them twice."""
        import wandb

        artifact = wandb.Artifact(self.prefix + name, kind_of(name))
        if files == [MARKER]:
            files = [MARKER, *json.loads((folder / MARKER).read_bytes())["files"]]
        for file in files:
            artifact.add_file(str(folder / file), file, skip_cache=True, policy="immutable")
        self.client.log_artifact(artifact).wait()

    def get(self, name: str, file: str, target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            shutil.move(self.entry(name, file).download(scratch, skip_cache=True), target)

    def holds(self, name: str, folder: Path, file: str, checksum: str) -> bool:
        """Its storage refuses a file that does not match the digest in the artifact."""
        with (folder / file).open("rb") as content:
            digest = base64.b64encode(hashlib.file_digest(content, "md5").digest()).decode()
        return self.entry(name, file).digest == digest or super().holds(name, folder, file, checksum)

    def delete(self, name: str, file: str | None = None) -> None:
        if name in self.names():  # all at once, so the marker need not go first
            self.api.artifact_collection(kind_of(name), f"{self.where}/{self.prefix}{name}").delete()

    def entry(self, name: str, file: str) -> Any:
        """The file in the newest version that has it."""
        if name in self.names():
            versions = self.api.artifacts(kind_of(name), f"{self.where}/{self.prefix}{name}")
            for artifact in sorted(
                versions, key=lambda artifact: int(artifact.version.removeprefix("v")), reverse=True
            ):
                if file in artifact.manifest.entries:
                    return artifact.get_entry(file)
        raise FileNotFoundError(file)

    def on_end(self, run: Run, status: str) -> None:
        try:
            super().on_end(run, status)
        finally:
            if hasattr(self, "client"):
                with contextlib.suppress(TimeoutError):  # all that was uploaded has been waited for
                    within(20, self.client.finish, TimeoutError())


@contextlib.contextmanager
def _without_variables(*names: str) -> Iterator[None]:
    """Afterwards the whole environment is as before. W&B sets variables of its own, which trackers would inherit."""
    before = dict(os.environ)
    for name in names:
        os.environ.pop(name, None)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def kind_of(name: str) -> str:
    return "checkpoint" if name.startswith(("checkpoint-", "probe-")) else "model"
