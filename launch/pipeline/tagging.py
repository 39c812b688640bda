"""The git tag and the DVC pointer, in the repository that the pipeline is started in."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from loratrain import InputError, RunError
from loratrain.launch.pipeline.manifest import Tag
from loratrain.plugins._services import redacted
from loratrain.prepare.storage import whole_folder

ENVIRONMENT = {"GIT_TERMINAL_PROMPT": "0", "GIT_LITERAL_PATHSPECS": "1", "DVC_NO_ANALYTICS": "1"}  # unless they are set


def call(*command: str, text: str = "", may_fail: bool = False, **variables: str) -> str:
    """Returns what the command prints. `text` is its input. With `may_fail`, a failure gives an empty string."""
    environment = ENVIRONMENT | os.environ | variables
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", env=environment)
    if done.returncode == 0:
        return done.stdout.removesuffix("\n")
    if may_fail:
        return ""
    output = " ".join(redacted(done.stderr or done.stdout).split())[-500:]
    raise RunError(f"{' '.join(command[:2])} failed: {output} Mend that, and run the same command again.")


def git(*words: str, text: str = "", may_fail: bool = False, **variables: str) -> str:
    return call("git", *words, text=text, may_fail=may_fail, **variables)


class Tagger:
    def __init__(self, settings: Tag) -> None:
        """Refuses now what would fail after the training."""
        self.settings = settings
        if not shutil.which("git") or not git("rev-parse", "--git-dir", may_fail=True):
            raise InputError(f"The manifest has a tag section, and {Path.cwd()} is in no git repository. Start in one.")
        checked_out = git("branch", "--show-current")
        self.branch = settings.branch or checked_out
        if not git("rev-parse", "--verify", "--quiet", f"refs/heads/{self.branch}^{{commit}}", may_fail=True):
            raise InputError(f"There is no branch '{self.branch}' with a commit. Name one in tag.branch.")
        if not git("var", "GIT_COMMITTER_IDENT", may_fail=True):
            raise InputError("git does not know who tags. Set user.name and user.email with `git config`.")
        if settings.push and settings.remote not in git("remote").split():
            raise InputError(f"tag.push is on, and there is no remote {settings.remote}. Name one in tag.remote.")
        if settings.dvc_file:
            self.pointer = Path(settings.dvc_file)
            self._check_dvc(checked_out)

    def _check_dvc(self, checked_out: str) -> None:
        if not shutil.which("dvc") or not call("dvc", "root", may_fail=True):
            raise InputError("tag.dvc_file needs the dvc program, and a repository in which `dvc init` was run.")
        if self.branch != checked_out:
            raise InputError(f"tag.dvc_file is written in this working tree, so check out {self.branch} first.")
        if git("check-ignore", str(self.pointer), may_fail=True, GIT_LITERAL_PATHSPECS="0"):
            raise InputError(f"git ignores {self.pointer}. Choose another tag.dvc_file.")

    def message(self, name: str) -> str:
        """Of the tag here; empty if there is none."""
        return git("for-each-ref", "--format=%(objectname) %(contents)", f"refs/tags/{name}")

    def refuse_if_taken(self, name: str) -> None:
        remote = self.settings.remote
        if self.message(name) or (self.settings.push and git("ls-remote", remote, f"refs/tags/{name}")):
            raise InputError(f"{name} is tagged already, and a tag is never moved. Raise the manifest's version.")
        if not self.settings.dvc_file:
            return
        model = self.pointer.with_suffix("")
        if model.exists():
            is_saved = self.pointer.exists() and call("dvc", "status", "--json", str(self.pointer)) == "{}"
            if not is_saved:
                raise InputError(f"The model would replace {model}, which DVC has no copy of. Move that away.")

    def tag(self, name: str, message: str, proof: str, download: Callable[[Path], None] | None) -> None:
        """`proof` is a part of the message that no other model's tag has. Without `download` there is no pointer."""
        if not self.settings.dvc_file:
            download = None
        branch = f"refs/heads/{self.branch}"
        existing = self.message(name)
        if not existing:
            if download:
                self.commit_pointer(name, download)
            git("tag", "--annotate", "--cleanup=whitespace", "--file=-", name, branch, text=message)
        elif proof not in existing:
            raise InputError(f"{name} was tagged meanwhile, for another model. Ours is stored, and has no tag.")

        if self.settings.push:
            refs = [f"refs/tags/{name}"]
            if download:
                call("dvc", "push", str(self.pointer))
                refs.append(branch)
            git("push", "--atomic", "--no-follow-tags", self.settings.remote, *refs)

    def commit_pointer(self, name: str, download: Callable[[Path], None]) -> None:
        """Adds the model to DVC, and commits its pointer. Nothing else that the user has changed or staged gets in."""
        branch = f"refs/heads/{self.branch}"
        head = git("rev-parse", branch)
        model = self.pointer.with_suffix("")
        with whole_folder(model) as folder:
            download(folder)
        call("dvc", "add", str(model))

        prefix = git("rev-parse", "--show-prefix")  # of the working folder in the repository
        contents = {self.pointer: self.pointer.read_text(encoding="utf-8")}
        contents |= _gitignore_with(model, head, prefix)
        entries = "".join(_index_entry(f"{prefix}{path}", text) for path, text in contents.items())
        tree = _tree_with(head, entries)
        if tree == git("rev-parse", f"{head}^{{tree}}"):  # it was committed before a kill
            return
        if git("branch", "--show-current") == self.branch:  # or the user's index would undo the commit
            git("update-index", "--index-info", text=entries)
        commit = git("commit-tree", tree, "-p", head, "-m", f"Point DVC at {name}")
        git("update-ref", "-m", name, branch, commit, head)


def _gitignore_with(model: Path, head: str, prefix: str) -> dict[Path, str]:
    """The committed .gitignore, with the line that DVC wrote for the model. Empty if it needs no change."""
    path = model.with_name(".gitignore")
    committed = git("show", f"{head}:{prefix}{path}", may_fail=True).splitlines()
    on_disk = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    for line in reversed(on_disk):
        if line.replace("\\", "") == f"/{model.name}" and line not in committed:
            return {path: "\n".join([*committed, line, ""])}
    return {}


def _index_entry(path: str, text: str) -> str:
    """Stores a file in git, and returns its line for `git update-index`."""
    blob = git("hash-object", "-w", "--stdin", text=text)
    return f"100644 {blob}\t{path}\n"


def _tree_with(head: str, entries: str) -> str:
    """The commit's tree with these changes, made in an index of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        index = str(Path(scratch, "index"))
        git("read-tree", head, GIT_INDEX_FILE=index)
        git("update-index", "--index-info", text=entries, GIT_INDEX_FILE=index)
        return git("write-tree", GIT_INDEX_FILE=index)
