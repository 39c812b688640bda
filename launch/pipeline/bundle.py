"""What a machine is given: the checkout as it is, the files that the settings name, the secrets, and the steps."""

import dataclasses
import importlib.metadata
import inspect
import io
import json
import math
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

from loratrain import InputError, user_path
from loratrain.arguments import DEFAULT_PLUGINS
from loratrain.config import Config, flatten
from loratrain.launch.jobs import ROOT
from loratrain.launch.pipeline.manifest import OWN_KEYS, Manifest
from loratrain.launch.providers import Provider, Unavailable
from loratrain.plugins import Plugin, Task
from loratrain.plugins._services import cause, require
from loratrain.plugins.notify._notifier import Notifier
from loratrain.plugins.stores._store import Store
from loratrain.plugins.trackers._tracker import Tracker
from loratrain.prepare.arguments import VARIABLE, convert
from loratrain.prepare.dataset import find_files
from loratrain.redaction import PASSED_ON, as_variables, hidden, in_each_text, without_url_secrets

PATHS = ("model.name", "model.adapter", "data.tokenizer", "data.chat_template", "data.filter", "data.reader")
ALSO_PATHS = ("split.stratify", "deepspeed.config")
EXTRAS = {"s3": "s3", "wandb_store": "wandb"} | {
    x: x for x in ("wandb", "mlflow", "comet", "tensorboard", "transformers")
}
VARIABLES = {
    "wandb": "WANDB_",
    "wandb_store": "WANDB_",
    "comet": "COMET_",
    "mlflow": "MLFLOW_",
    "drive": "RCLONE_CONFIG_",
}
MACHINES_OWN = {"HOME", "PATH", "PWD", "USER"}  # variables that are never sent
INSTEAD = "LORATRAIN_REMOTE_"  # LORATRAIN_REMOTE_X here is X there
# With the system's packages, so that a torch that is there, and new enough, is used.
INSTALL = """set -e
for python in python3 python3.13 python3.12 python3.11 ""; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
done
[ -n "$python" ] || { echo "error: the machine has no Python 3.11 or newer."; exit 1; }
"$python" -m venv --system-site-packages venv || "$python" -m venv --system-site-packages --without-pip venv
venv/bin/python -m pip --version >/dev/null 2>&1 || {
    echo "error: the machine's Python has neither pip nor ensurepip. Install $python-venv, or set compute.install."
    exit 1
}
venv/bin/python -m pip install --quiet --requirement requirements.txt
"""


class Bundle:
    def __init__(self, manifest: Manifest, provider: Provider, recipe: str) -> None:
        self.manifest, self.provider, self.recipe = manifest, provider, recipe
        self.travels = provider.is_remote
        self.files: dict[str, Path] = {}  # by their names there
        self.sections = {name: x for name, x in manifest.sections(Plugin).items() if not isinstance(x, Notifier)}
        self.url_secrets: dict[str, str] = {}  # by the variables that stand for them in the settings
        self.settings = in_each_text(self.without_secrets, self.training_settings())

    def without_secrets(self, text: str) -> str:
        """Settings are written to files, so secrets reach the job as variables."""

        def stand_in(secret: str) -> str:
            name = f"{PASSED_ON}{len(self.url_secrets) + 1}"
            self.url_secrets[name] = convert(name, secret, str)
            return f"${{{name}}}"

        typed = as_variables(text)  # a path that we worked out may hold a variable's value
        if self.travels and any(f"${{{name}}}" in typed for name in MACHINES_OWN):
            typed = text
        return without_url_secrets(typed, stand_in)

    def typed(self, name: str) -> Any:
        """A setting of `compute` with its ${VAR}, which sh or pip then reads on the machine."""
        value = self.manifest.as_typed.get(f"compute.{name}", getattr(self.manifest.compute, name))
        return [value] if name == "packages" and isinstance(value, str) else value

    def place(self, path: Path, may_rename: bool = False) -> str:
        """A local file's name on the machine."""
        if not self.travels:
            return str(path.absolute())
        name = path.absolute().name
        if may_rename and hidden(name) != name:
            name = "data" + "".join(path.suffixes[-2:])
        self.files[name := f"files/{len(self.files)}/{name}"] = path
        return name

    def with_files(self, key: str, value: Any) -> Any:
        """A plugin's setting is taken for a path if it names a file, or a model's folder."""
        if isinstance(value, tuple):
            return tuple(self.with_files(key, item) for item in value)
        is_core = key in flatten(Config())
        is_a_name = isinstance(self.sections.get(key.partition(".")[0]), Store | Tracker)
        if not isinstance(value, str) or not value or is_a_name or (is_core and key not in PATHS + ALSO_PATHS):
            return value
        function = re.search(r"(?<=\.py):\w+$|$", value)
        assert function
        path = os.path.expanduser(value[: function.start()])  # noqa: PTH111  these take any text, however long
        marks = ("config.json", "adapter_config.json", "tokenizer.json", "config.yaml")
        if any(map(os.path.isfile, (path, *(f"{path}/{mark}" for mark in marks)))):
            return self.place(Path(path)) + function[0]
        return value

    def training_settings(self) -> dict[str, Any]:
        """By dotted key. ${VAR} stays as typed, so that its value is saved nowhere."""
        manifest, store = self.manifest, self.manifest.shelf.plugin
        left_out = {*OWN_KEYS, "variables", *manifest.sections(Notifier)}
        values = {key: value for key, value in flatten(manifest).items() if key.split(".")[0] not in left_out}
        defaults = flatten(Config())
        for name, section in self.sections.items():
            defaults |= {f"{name}.{spec.name}": spec.default for spec in dataclasses.fields(section)}
        changed = {key: value for key, value in values.items() if key in manifest.given or value != defaults.get(key)}
        settings = {key: value for key, value in manifest.as_typed.items() if key.startswith("variables.")}
        for key, value in changed.items():
            moved = self.with_files(key, value) if self.travels else value
            settings[key] = manifest.as_typed[key] if key in manifest.as_typed and moved == value else moved

        may_rename = not manifest.data.stream and not manifest.data.reader  # these two go by the files' names
        for part, files in find_files(manifest, []).items():
            key = {"train": "data.path", "val": "data.val_path", "test": "data.test_path"}[part]
            if files and all(isinstance(file, Path) for file in files):  # a stream's URLs stay
                settings[key] = [self.place(Path(str(file)), may_rename) for file in files]
        names = {}
        for name, section in self.sections.items():
            file = Path(inspect.getfile(type(section)))
            if name in DEFAULT_PLUGINS and self.travels:  # it may be the user's own, in the built-in's place
                self.files |= {} if file.is_relative_to(ROOT / "plugins") else {f"plugins/{name}.py": file}
            else:
                names[name] = name if file.is_relative_to(ROOT / "plugins") else self.place(file)
        (task,) = manifest.sections(Task)
        settings |= {"task": names.pop(task), "without": [x for x in manifest.without if x in DEFAULT_PLUGINS]}
        settings["plugins"] = [*(place for name, place in names.items() if name not in DEFAULT_PLUGINS), "pipeline"]
        settings |= {f"{store}.run_name": manifest.name, f"{store}.final": False}
        settings |= {"export.what": manifest.output.what.replace("full", "model")}
        settings["output_dir"] = manifest.name if self.travels else str(manifest.folder())
        if self.travels:
            settings.pop("data.cache_dir", None)
        return settings

    def secrets(self) -> dict[str, str]:
        """Only what the settings and the plugins in use need. This machine's own job has most already."""
        if not self.travels:
            return self.url_secrets
        import huggingface_hub

        texts = json.dumps([self.settings, self.typed("install"), self.typed("packages")], default=str)
        names = {name for name, _ in VARIABLE.findall(texts)} - MACHINES_OWN
        names |= {*self.manifest.compute.env, "HF_ENDPOINT"}
        starts = tuple(start for plugin, start in VARIABLES.items() if plugin in self.sections)
        wanted = {name for name in os.environ if name in names or name.startswith(starts)}
        found = {name: os.environ[name] for name in wanted if not name.endswith("_DIR") or name in names}
        found |= {"HF_TOKEN": token} if (token := huggingface_hub.get_token()) else {}
        if "s3" in self.sections:
            found |= aws_variables(with_keys=not getattr(self.provider, "instance_profile", None))
        if "drive" in self.sections:
            found = rclone_variables(self.sections["drive"].path.partition(":")[0]) | found
        instead = {name.removeprefix(INSTEAD): value for name, value in os.environ.items() if name.startswith(INSTEAD)}
        if "AWS_ACCESS_KEY_ID" in instead:
            found.pop("AWS_SESSION_TOKEN", None)
        return found | instead | self.url_secrets

    def job(self, id: str, provider: str, seconds: float | None) -> dict[str, Any]:
        manifest = self.manifest
        worker = ["venv/bin/python" if self.travels else sys.executable, "-m", "loratrain.launch.pipeline.worker"]
        steps = [("install", ["sh", "-c", self.typed("install") or INSTALL])] * self.travels
        steps += [(name, [*worker, name]) for name in ("check", "train", "publish")]
        base = user_path(manifest.model.name or "")
        return {
            "id": id,
            "steps": steps,
            "seconds": seconds,
            "cwd": "" if self.travels else str(Path.cwd()),
            "environment": {"LORATRAIN_PROVIDER": provider},
            "notice_url": self.provider.notice_url(),
            "settings": self.settings,
            "gpus": self.provider.gpus * (manifest.device != "cpu"),
            "version": manifest.stored_as,
            "recipe": self.recipe,
            "test": manifest.output.test,
            "base": str(base.absolute()) if manifest.model.name and base.is_dir() else None,
        }

    def pack(self, target: Path) -> None:
        manifest = self.manifest
        own = [manifest.folder(), Path(vars(manifest.shelf).get("path") or manifest.folder())]
        members = {f"loratrain/{name}": ROOT / name for name in checkout()}
        members = {name: path for name, path in members.items() if not any(map(path.is_relative_to, own))}
        members |= self.files | {name: Path(name) for name in manifest.compute.files}

        def safe(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
            name = Path(member.name).name
            return None if name in (".git", "__pycache__") or re.fullmatch(r".*\.env|\.env\..*", name) else member

        with tarfile.open(target, "w:gz", compresslevel=1, dereference=True) as archive:
            for name, path in members.items():
                if path.exists():
                    archive.add(path, name, filter=safe)
            text = "\n".join([*self.requirements(), *self.typed("packages"), ""]).encode()
            (member := tarfile.TarInfo("requirements.txt")).size = len(text)
            archive.addfile(member, io.BytesIO(text))

    def requirements(self) -> list[str]:
        extras = sorted({EXTRAS[name] for name in self.sections if name in EXTRAS})
        if (ROOT / "pyproject.toml").exists():
            return ["--editable ./loratrain" + f"[{','.join(extras)}]" * bool(extras)]
        needs = [line.partition("; extra == ") for line in importlib.metadata.requires("loratrain") or []]
        return [need for need, _, extra in needs if not extra or extra.strip("'\"") in extras]  # of a wheel


def checkout() -> list[str]:
    """With its edits and new files, but nothing that git ignores."""
    if (ROOT / ".git").exists():
        listing = ["git", "-C", str(ROOT), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        return list(
            filter(None, os.fsdecode(subprocess.run(listing, capture_output=True, check=True).stdout).split("\0"))
        )
    return [path.name for path in ROOT.iterdir() if not re.fullmatch(r"\..*|runs|build|dist|venv", path.name)]


def check_files(manifest: Manifest) -> None:
    for name in manifest.compute.files:
        parts = Path(name).parts
        if not Path(name).exists() or Path(name).is_absolute() or ".." in parts or not parts:
            raise InputError(f"compute.files: {name} must be a file or a folder below {Path.cwd()}.")


def check_credentials(manifest: Manifest, provider: Provider, seconds: float) -> None:
    """A machine can't renew the AWS keys that it is sent, and would store nothing more once they have expired."""
    if not provider.is_remote or "s3" not in manifest.sections(Store):
        return
    if getattr(provider, "instance_profile", None) or f"{INSTEAD}AWS_ACCESS_KEY_ID" in os.environ:
        return
    require("boto3", "s3")
    import boto3
    from botocore.credentials import RefreshableCredentials
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        credentials = boto3.Session().get_credentials()
        if not credentials or not credentials.get_frozen_credentials().token:
            return
    except (BotoCoreError, ClientError) as error:
        raise Unavailable(cause(error)) from None
    if not isinstance(credentials, RefreshableCredentials):
        problem = "AWS_CREDENTIAL_EXPIRATION does not say when they expire. Set that"
    elif credentials.refresh_needed(seconds):
        within = f"the {seconds / 3600:.3g} h that it may run" if seconds < math.inf else "a run that has no cap"
        problem = f"they expire within {within}. Lower max_hours"
    else:
        return
    remedy = f"give lasting keys in {INSTEAD}AWS_ACCESS_KEY_ID and {INSTEAD}AWS_SECRET_ACCESS_KEY"
    if hasattr(provider, "instance_profile"):
        remedy += ", or a role in compute.aws.instance_profile"
    raise Unavailable(f"the AWS credentials for the store are temporary, and {problem}, or {remedy}")


def aws_variables(with_keys: bool) -> dict[str, str]:
    """From a profile too."""
    import boto3

    session = boto3.Session()
    found = {
        name: os.environ.get(name) for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_EC2_METADATA_DISABLED")
    }
    found["AWS_DEFAULT_REGION"] = session.region_name
    if with_keys and (credentials := session.get_credentials()):
        names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
        found |= dict(zip(names, credentials.get_frozen_credentials(), strict=False))
    return {name: value for name, value in found.items() if value}


def rclone_variables(remote: str) -> dict[str, str]:
    remotes = json.loads(subprocess.run(["rclone", "config", "dump"], capture_output=True, check=True).stdout)
    return {f"RCLONE_CONFIG_{remote}_{name}".upper(): value for name, value in remotes.get(remote, {}).items()}
