"""The git tag and the DVC pointer, in the repository that the pipeline is started in."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from loratrain import InputError, RunError
from loratrain.launch.pipeline.manifest import Tag
from loratrain.plugins._services import redacted
from loratrain.prepare.storage import whole_folder


def call(*command: str, text: str = "", may_fail: bool = False, **variables: str) -> str:
    quiet = {"GIT_TERMINAL_PROMPT": "0", "GIT_LITERAL_PATHSPECS": "1", "DVC_NO_ANALYTICS": "1"}
    done = subprocess.run(
        command, input=text, capture_output=True, encoding="utf-8", env=quiet | os.environ | variables
    )
    if done.returncode and not may_fail:
        said = " ".join(redacted(done.stderr or done.stdout).split())[-500:]
        raise RunError(f"{' '.join(command[:2])} failed: {said} Mend that, and run the same command again.")
    return "" if done.returncode else done.stdout.removesuffix("\n")


def git(*words: str, text: str = "", may_fail: bool = False, **variables: str) -> str:
    return call("git", *words, text=text, may_fail=may_fail, **variables)


class Tagger:
    def __init__(self, settings: Tag) -> None:
        """Refuses now what would fail after the training."""
        self.settings = settings
        if not shutil.which("git") or not git("rev-parse", "--git-dir", may_fail=True):
            raise InputError(f"The manifest has a tag section, and {Path.cwd()} is in no git repository. Start in one.")
        current = git("branch", "--show-current")
        self.branch = settings.branch or current
        if not git("rev-parse", "--verify", "--quiet", f"refs/heads/{self.branch}^{{commit}}", may_fail=True):
            raise InputError(f"There is no branch '{self.branch}' with a commit. Name one in tag.branch.")
        if not git("var", "GIT_COMMITTER_IDENT", may_fail=True):
            raise InputError("git does not know who tags. Set user.name and user.email with `git config`.")
        if settings.push and settings.remote not in git("remote").split():
            raise InputError(f"tag.push is on, and there is no remote {settings.remote}. Name one in tag.remote.")
        if settings.dvc_file:
            pointer = self.pointer = Path(settings.dvc_file)
            if not shutil.which("dvc") or not call("dvc", "root", may_fail=True):
                raise InputError("tag.dvc_file needs the dvc program, and a repository in which `dvc init` was run.")
            if self.branch != current:
                raise InputError(f"tag.dvc_file is written in this working tree, so check out {self.branch} first.")
            if git("check-ignore", str(pointer), may_fail=True, GIT_LITERAL_PATHSPECS="0"):
                raise InputError(f"git ignores {pointer}. Choose another tag.dvc_file.")

    def message(self, name: str) -> str:
        """Of the tag here; empty if there is none."""
        return git("for-each-ref", "--format=%(objectname) %(contents)", f"refs/tags/{name}")

    def refuse_if_taken(self, name: str) -> None:
        remote = self.settings.remote
        if self.message(name) or (self.settings.push and git("ls-remote", remote, f"refs/tags/{name}")):
            raise InputError(f"{name} is tagged already, and a tag is never moved. Raise the manifest's version.")
        if self.settings.dvc_file and (model := self.pointer.with_suffix("")).exists():
            is_saved = self.pointer.exists() and call("dvc", "status", "--json", str(self.pointer)) == "{}"
            if not is_saved:
                raise InputError(f"The model would replace {model}, which DVC has no copy of. Move that away.")

    def tag(self, name: str, message: str, proof: str, download: Callable[[Path], None] | None) -> None:
        """`proof` is a part of the message that no other model's tag has. Without `download` there is no pointer."""
        has_pointer = bool(self.settings.dvc_file and download)
        if not (present := self.message(name)):
            if has_pointer and download:
                self.commit_pointer(name, download)
            git(
                "tag", "--annotate", "--cleanup=whitespace", "--file=-", name, f"refs/heads/{self.branch}", text=message
            )
        elif proof not in present:
            raise InputError(f"{name} was tagged meanwhile, for another model. Ours is stored, and has no tag.")
        if self.settings.push:
            if has_pointer:
                call("dvc", "push", str(self.pointer))
            branch = [f"refs/heads/{self.branch}"] * has_pointer
            git("push", "--atomic", "--no-follow-tags", self.settings.remote, f"refs/tags/{name}", *branch)

    def commit_pointer(self, name: str, download: Callable[[Path], None]) -> None:
        """By an index of its own, so that nothing else that the user has changed or staged gets in."""
        model, head = self.pointer.with_suffix(""), git("rev-parse", f"refs/heads/{self.branch}")
        with whole_folder(model) as folder:
            download(folder)
        call("dvc", "add", str(model))
        prefix, ignore = git("rev-parse", "--show-prefix"), model.with_name(".gitignore")
        contents = {self.pointer: self.pointer.read_text(encoding="utf-8")}
        ignored = git("show", f"{head}:{prefix}{ignore}", may_fail=True).splitlines()
        written = ignore.read_text(encoding="utf-8").splitlines() if ignore.exists() else []
        for line in (line for line in written if re.sub(r"\\", "", line) == f"/{model.name}" and line not in ignored):
            contents[ignore] = "\n".join([*ignored, line, ""])
        with tempfile.TemporaryDirectory() as scratch:
            index = str(Path(scratch, "index"))
            git("read-tree", head, GIT_INDEX_FILE=index)
            entries = "".join(
                f"100644 {git('hash-object', '-w', '--stdin', text=text)}\t{prefix}{path}\n"
                for path, text in contents.items()
            )
            git("update-index", "--index-info", text=entries, GIT_INDEX_FILE=index)
            tree = git("write-tree", GIT_INDEX_FILE=index)
        if tree != git("rev-parse", f"{head}^{{tree}}"):
            if git("branch", "--show-current") == self.branch:
                git("update-index", "--index-info", text=entries)
            commit = git("commit-tree", tree, "-p", head, "-m", f"Point DVC at {name}")
            git("update-ref", "-m", name, f"refs/heads/{self.branch}", commit, head)
