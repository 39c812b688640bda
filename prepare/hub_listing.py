"""The names of all files in a Hub repository. A commit never changes, so each is listed once."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from loratrain.prepare import remote, retries, storage


def with_retries(call: Callable[[], retries.Result]) -> retries.Result:
    """A call of the Hub's client, with a few more tries. A wrong name should still fail soon."""
    return retries.retried(call, remote.PAUSES[: remote.FIRST_CONTACT_TRIES - 1])


def list_files(repo: str, kind: str, commit: str, root: Path) -> list[str]:
    """From the tree, which comes in pages: the `siblings` in a repository's info can be cut short."""
    from huggingface_hub.hf_api import HfApi, RepoFile

    def ask() -> list[str]:
        tree = HfApi().list_repo_tree(repo, recursive=True, revision=commit, repo_type=kind)
        return sorted(entry.path for entry in tree if isinstance(entry, RepoFile))

    names = known_files(repo, kind, commit, root)
    if names is None:
        names = with_retries(ask)
        storage.write_note(_note(repo, kind, commit, root), json.dumps(names))
    return names


def known_files(repo: str, kind: str, commit: str, root: Path) -> list[str] | None:
    with contextlib.suppress(OSError, ValueError):  # a note that was cut short is no JSON
        return list(json.loads(_note(repo, kind, commit, root).read_text()))
    return None


def _note(repo: str, kind: str, commit: str, root: Path) -> Path:
    from huggingface_hub import constants

    return root / "listings" / storage.key(constants.ENDPOINT, kind, repo, commit)
