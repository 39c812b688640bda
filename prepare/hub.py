"""The files of a model or an adapter, from a folder or from the Hugging Face Hub."""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

from loratrain import InputError, user_path
from loratrain.config import Data
from loratrain.prepare import retries, storage
from loratrain.prepare.encoding import read_json
from loratrain.prepare.hub_listing import known_files, list_files, with_retries

COMMIT = re.compile(r"[0-9a-f]{40}")
_assumed_absent: set[tuple[str, str]] = set()  # offline; each gets one notice


class Repository:
    def __init__(self, name: str, flag: str, revision: str | None = None) -> None:
        self.name = name
        self.flag = flag  # that named it, for messages
        self.pinned = bool(revision)
        self.folder = user_path(name)
        self.revision = revision  # fixed by the first file, so that all come from one commit
        if revision and self.folder.is_dir():
            raise InputError(f"--model.revision {revision}: {name} is a folder, which has no revisions. Leave it out.")
        if not self.folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise InputError(f"{flag} {name}: no such folder, and not a Hub id such as owner/name.")

    def location(self) -> str:
        """Its name, as it holds from any working folder."""
        return str(self.folder.absolute()) if self.folder.is_dir() else self.name

    def find(self, file: str) -> Path | None:
        """A file that may be absent."""
        return self._fetch(file, required=False)

    def require(self, file: str) -> Path:
        path = self._fetch(file, required=True)
        if path is None:
            raise InputError(f"{self.flag} {self.name} has no {file}. Name a folder or a Hub id that has one.")
        return path

    def json(self, file: str) -> dict[str, Any]:
        path = self.find(file)
        return read_json(path) if path else {}

    def _fetch(self, file: str, required: bool) -> Path | None:
        if self.folder.is_dir():
            return self.folder / file if (self.folder / file).is_file() else None
        import huggingface_hub
        from huggingface_hub import errors

        # The cache comes first: a run starts sooner, and its model does not change under it.
        try:
            cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            if isinstance(cached, str):
                path = Path(cached)
            elif cached is not None or self._is_listed(file) is False:
                return None  # known to be absent
            else:
                download = functools.partial(huggingface_hub.hf_hub_download, self.name, file, revision=self.revision)
                path = Path(with_retries(download))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.HTTPError, errors.HFValidationError, OSError) as error:
            if not required and self._counts_as_absent(file, error):
                return None
            raise InputError(f"{self.flag} {self.name}: {self._cause(file, error)}") from error
        self.revision = path.parents[file.count("/")].name  # the cache keeps it as snapshots/COMMIT/FILE
        return path

    def _is_listed(self, file: str) -> bool | None:
        """None if no listing of this commit has been fetched."""
        names = known_files(self.name, "model", self.revision or "", storage.cache_root(Data()))
        return None if names is None else file in names

    def _counts_as_absent(self, file: str, error: Exception) -> bool:
        """For a failure other than the Hub's own word that there is no such file."""
        from huggingface_hub import constants, errors

        if constants.HF_HUB_OFFLINE:
            if self._is_listed(file):
                return False
            if (self.name, file) not in _assumed_absent and os.environ.get("RANK", "0") == "0":
                print(f"notice: offline, {self.name} is taken to have no {file}: the cache has none.", file=sys.stderr)
            _assumed_absent.add((self.name, file))
            return True
        status = retries.status_of(error)
        if status not in (401, 403, 404):
            return False
        # A mirror answers a bare 403 or 404 for what it lacks, and a gated model refuses every file. The listing tells.
        with contextlib.suppress(errors.HTTPError, OSError, ValueError):
            if self.revision and COMMIT.fullmatch(self.revision):
                return file not in list_files(self.name, "model", self.revision, storage.cache_root(Data()))
        return status == 404 and not isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)

    def _cause(self, file: str, error: BaseException) -> str:
        from huggingface_hub import constants, errors

        token = "set HF_TOKEN to a token from huggingface.co/settings/tokens, in the environment or in .env"
        if isinstance(error, errors.GatedRepoError):
            return f"the model is gated. Accept its terms at huggingface.co/{self.name}, and {token}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the Hub has no revision {self.revision} of it. Check --model.revision."
        if constants.HF_HUB_OFFLINE:
            return f"no such folder, its {file} is not in the cache, and HF_HUB_OFFLINE is set. Run once without."
        status = retries.status_of(error)
        if retries.is_transient(error):
            problem = f"it answers {status}" if status else type(retries.causes(error)[-1]).__name__
            return (
                f"no such folder, and the Hub did not say whether it has {file} ({problem}). Check spelling and "
                "connection, and run the same command again. If all of it is in the cache, set HF_HUB_OFFLINE=1."
            )
        if isinstance(error, OSError) and error.strerror:
            return (
                f"its {file} can't be written to {constants.HF_HUB_CACHE}: {error.strerror}. Free it, or set HF_HOME."
            )
        remedy = f"Check spelling and connection; if it is private, {token}."
        return f"no such folder, and the Hub did not give its {file}. {remedy}"
