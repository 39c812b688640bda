"""The files of a model or an adapter, from a folder or from the Hugging Face Hub."""

import re
import sys
from pathlib import Path
from typing import Any

from loratrain import InputError, user_path
from loratrain.prepare.encoding import read_json


class Repository:
    def __init__(self, name: str, flag: str, revision: str | None = None) -> None:
        self.name, self.flag, self.pinned = name, flag, bool(revision)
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
            if cached is not None and not isinstance(cached, str):
                return None  # known to be absent
            path = Path(cached or huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if not required:
                # Mirrors answer 403 for what they lack. Anything else may hide a file that is there.
                if status not in (403, 404) and not huggingface_hub.constants.HF_HUB_OFFLINE:
                    print(
                        f"warning: the Hub did not say whether {self.name} has {file}; going on without.",
                        file=sys.stderr,
                    )
                return None
            raise InputError(f"{self.flag} {self.name}: {self._cause(file, cause)}") from error
        self.revision = path.parents[file.count("/")].name
        return path

    def _cause(self, file: str, error: BaseException) -> str:
        from huggingface_hub import constants, errors

        token = "set HF_TOKEN to a token from huggingface.co/settings/tokens, in the environment or in .env"
        if isinstance(error, errors.GatedRepoError):
            return f"the model is gated. Accept its terms at huggingface.co/{self.name}, and {token}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the Hub has no revision {self.revision} of it. Check --model.revision."
        if constants.HF_HUB_OFFLINE:
            return f"no such folder, its {file} is not in the cache, and HF_HUB_OFFLINE is set. Run once without."
        remedy = f"Check spelling and connection; if it is private, {token}."
        return f"no such folder, and the Hub did not give its {file}. {remedy}"
