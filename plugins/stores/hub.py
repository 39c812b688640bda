"""Stores checkpoints and the final model on the Hugging Face Hub, in a private repository."""

import hashlib
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from loratrain import InputError, limits
from loratrain.plugins.stores._store import Store

WEIGHTS = re.compile(r"(adapter_|model)[^/]*\.(safetensors|json)")
BURST = 12  # commits that need not wait: a start and its first few checkpoints


@dataclass
class Hub(Store):
    """Needs HF_TOKEN or `hf auth login`. Each checkpoint and version is a branch; main has the newest version."""

    repo: str | None = None
    """OWNER/NAME. Default: the run folder's name, under the token's user."""
    public: bool = False
    """Make a public repository, or allow one that is."""
    commits_per_hour: int = limits(60, 1)
    """The Hub limits them. A checkpoint takes three, and those that come too soon after the last are skipped."""

    def connect(self, run_name: str) -> str:
        import huggingface_hub

        if not huggingface_hub.get_token():
            raise InputError("The hub plugin needs a token that may write. Set HF_TOKEN, or run `hf auth login`.")
        huggingface_hub.utils.disable_progress_bars()
        self.api = huggingface_hub.HfApi()
        name = self.repo or re.sub(r"[^A-Za-z0-9_]+", "-", run_name).strip("-")[-96:]
        self.where = self.api.create_repo(name, private=not self.public, exist_ok=True).repo_id
        if not self.public and not self.api.model_info(self.where).private:  # creating does not change one that exists
            raise InputError(f"{self.where} is public. Make it private, name another, or add {self.flag('public')}.")
        self.empty_commit = self.api.list_repo_commits(self.where)[-1].commit_id
        return f"{self.api.endpoint}/{self.where}"

    def names(self) -> list[str]:
        """A branch whose first commit was refused holds no item, and must not keep its name taken."""
        branches = [branch for branch in self.api.list_repo_refs(self.where).branches if branch.name != "main"]
        return [branch.name for branch in branches if branch.target_commit != self.empty_commit]

    def put(self, name: str, folder: Path, files: list[str]) -> None:
        from huggingface_hub import CommitOperationAdd

        # A branch, since a file that is deleted from main stays in its history.
        self.api.create_branch(self.where, branch=name, revision=self.empty_commit, exist_ok=True)
        added = [CommitOperationAdd(file, folder / file) for file in files]
        self.api.create_commit(self.where, added, revision=name, commit_message=f"Add {name}")
        # A token bucket: each commit moves the time by one interval, and up to BURST of them can be saved up.
        interval = 3600 / self.commits_per_hour
        self.ready_at = max(self.ready_at, time.monotonic() - BURST * interval) + interval

    def get(self, name: str, file: str, target: Path) -> None:
        if name not in self.names() or not self.api.get_paths_info(self.where, [file], revision=name):
            raise FileNotFoundError(file)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            try:
                downloaded = self.api.hf_hub_download(self.where, file, revision=name, local_dir=scratch)
                Path(downloaded).rename(target)
            except FileNotFoundError as error:  # which the client also raises when the Hub is down
                raise ConnectionError(error) from error

    def holds(self, name: str, folder: Path, file: str, checksum: str) -> bool:
        """The Hub knows a large file's SHA-256, and a small one's git hash."""
        infos = self.api.get_paths_info(self.where, [file], revision=name)
        if not infos:
            return False
        if lfs := getattr(infos[0], "lfs", None):
            return bool(lfs.sha256 == checksum)
        return getattr(infos[0], "blob_id", None) == _git_hash((folder / file).read_bytes())

    def delete(self, name: str, file: str | None = None) -> None:
        if name in self.names():  # all at once, so the marker need not go first
            self.api.delete_branch(self.where, branch=name)

    def published(self, name: str, folder: Path) -> None:
        """Puts the version on main too."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        if name.endswith("-merged"):
            return
        files = self.marker(name)["files"]
        # Old weights beside the new would be loaded in their place. Other files on main are the owner's.
        stale = [file for file in self.api.list_repo_files(self.where) if WEIGHTS.fullmatch(file) and file not in files]
        added = [CommitOperationAdd(file, folder / file) for file in files if (folder / file).exists()]
        deleted = [CommitOperationDelete(file) for file in stale]
        self.api.create_commit(self.where, [*deleted, *added], commit_message=f"Publish {name}")


def _git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()
