"""What a machine is given: the checkout as it is, the files that the settings name, the secrets, and the steps."""

import dataclasses
import importlib.metadata
import inspect
import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

from loratrain import InputError, user_path
from loratrain.arguments import DEFAULT_PLUGINS
from loratrain.config import Config
from loratrain.config_keys import flatten, name_of
from loratrain.launch.jobs import ROOT
from loratrain.launch.pipeline.credentials import INSTEAD, aws_variables, has_role, rclone_variables
from loratrain.launch.pipeline.manifest import OWN_KEYS, Manifest
from loratrain.launch.providers import Provider
from loratrain.plugins import Plugin, Task
from loratrain.plugins.notify._notifier import Notifier
from loratrain.plugins.stores._store import Store
from loratrain.plugins.trackers._tracker import Tracker
from loratrain.prepare.arguments import VARIABLE, convert
from loratrain.prepare.dataset import find_sources
from loratrain.prepare.readers import File
from loratrain.redaction import PASSED_ON, as_variables, hidden, in_each_text, without_url_secrets

# The settings of the core that may name a local file or folder.
PATHS = ("model.name", "model.adapter", "data.tokenizer", "data.chat_template", "data.filter", "data.reader")
ALSO_PATHS = ("split.stratify", "deepspeed.config")
DATA_KEYS = {"train": "data.path", "val": "data.val_path", "test": "data.test_path"}
FOLDER_MARKS = ("config.json", "adapter_config.json", "tokenizer.json", "config.yaml")  # of a model's or a run's folder
EXTRAS = {  # of the package, by the plugin that needs each
    "s3": "s3",
    "wandb_store": "wandb",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "comet": "comet",
    "tensorboard": "tensorboard",
    "transformers": "transformers",
}
VARIABLES = {  # how the names of a plugin's variables begin
    "wandb": "WANDB_",
    "wandb_store": "WANDB_",
    "comet": "COMET_",
    "mlflow": "MLFLOW_",
    "drive": "RCLONE_CONFIG_",
}
MACHINES_OWN = {"HOME", "PATH", "PWD", "USER"}  # variables that are never sent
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
        self.manifest = manifest
        self.provider = provider
        self.recipe = recipe
        self.travels = provider.is_remote
        self.files: dict[str, Path] = {}  # by their names on the machine
        plugins = manifest.sections(Plugin)  # the controller notifies, so the machine needs no notifier
        self.sections = {name: plugin for name, plugin in plugins.items() if not isinstance(plugin, Notifier)}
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

    def place(self, path: Path, may_rename: bool = False, folder: str | None = None) -> str:
        """Adds a local file to the bundle, and returns its name on the machine."""
        if not self.travels:
            return str(path.absolute())
        name = path.absolute().name
        if may_rename and hidden(name) != name:  # it has a variable's value in it
            name = "data" + "".join(path.suffixes[-2:])
        folder = folder or f"files/{len(self.files)}"
        name_there = f"{folder}/{name}"
        self.files[name_there] = path
        return name_there

    def with_files(self, key: str, value: Any) -> Any:
        """A setting's value on the machine. It is taken for a path if it names a file, or a model's folder."""
        if isinstance(value, tuple):
            return tuple(self.with_files(key, item) for item in value)
        if not isinstance(value, str) or not value or not self._may_be_a_path(key):
            return value
        names_a_function = re.search(r"\.py(:\w+)$", value)  # as in rewards.py:score
        function = names_a_function[1] if names_a_function else ""
        path = os.path.expanduser(value.removesuffix(function))  # noqa: PTH111  os.path takes any text, however long
        candidates = [path, *(f"{path}/{mark}" for mark in FOLDER_MARKS)]
        if any(map(os.path.isfile, candidates)):
            return self.place(Path(path)) + function
        return value

    def _may_be_a_path(self, key: str) -> bool:
        section = self.sections.get(key.partition(".")[0])
        if isinstance(section, Store | Tracker):  # their settings name things at their service
            return False
        return key in PATHS + ALSO_PATHS or key not in flatten(Config())

    def training_settings(self) -> dict[str, Any]:
        """By dotted key. ${VAR} stays as typed, so that its value is saved nowhere."""
        manifest = self.manifest
        settings = {key: value for key, value in manifest.as_typed.items() if key.startswith("variables.")}
        for key, value in self._changed_settings().items():
            value_there = self.with_files(key, value) if self.travels else value
            settings[key] = manifest.as_typed.get(key, value) if value_there == value else value_there
        settings |= self._data_settings()
        settings |= self._plugin_settings()

        store = manifest.shelf.plugin
        settings[f"{store}.run_name"] = manifest.name
        settings[f"{store}.final"] = False  # the job's publish step stores the model
        settings["export.what"] = "model" if manifest.output.what == "full" else manifest.output.what
        settings["output_dir"] = manifest.name if self.travels else str(manifest.folder())
        if self.travels:
            settings.pop("data.cache_dir", None)
        return settings

    def _changed_settings(self) -> dict[str, Any]:
        """Those for training that are given, or differ from their defaults."""
        manifest = self.manifest
        defaults = flatten(Config())
        for name, section in self.sections.items():
            defaults |= {f"{name}.{name_of(field)}": field.default for field in dataclasses.fields(section)}
        left_out = {*OWN_KEYS, "variables", *manifest.sections(Notifier)}
        values = {key: value for key, value in flatten(manifest).items() if key.split(".")[0] not in left_out}
        return {key: value for key, value in values.items() if key in manifest.given or value != defaults.get(key)}

    def _data_settings(self) -> dict[str, list[str]]:
        """The data goes as it was fetched here."""
        data = self.manifest.data
        may_rename = not data.stream and not data.reader  # these two go by the files' names
        settings = {}
        for split, sources in find_sources(self.manifest, []).items():
            files = [file for own in sources.values() for file in own]
            if not files or not all(isinstance(file, Path) for file in files):  # a stream's URLs stay
                continue
            if "" in sources:
                settings[DATA_KEYS[split]] = [self.place(Path(str(file)), may_rename) for file in files]
            elif self.travels:  # a mixture's paths go with its weights, so each must stay one path
                settings[DATA_KEYS[split]] = [self._place_source(*source, may_rename) for source in sources.items()]
        return settings

    def _place_source(self, name: str, files: list[File], may_rename: bool) -> str:
        """Returns a glob that gives the files in their order, and the source its name."""
        folder = f"files/{len(self.files)}/{name}"
        for number, file in enumerate(files):
            self.place(Path(str(file)), may_rename, f"{folder}/{number:06d}")
        return f"{folder}/*/*"

    def _plugin_settings(self) -> dict[str, Any]:
        """A built-in plugin or task goes by its name, and a user's as a file."""
        names_there = {}
        for name, section in self.sections.items():
            file = Path(inspect.getfile(type(section)))
            if file.is_relative_to(ROOT / "plugins"):
                names_there[name] = name
            elif name in DEFAULT_PLUGINS and self.travels:  # the user's own, in the built-in's place
                self.files[f"plugins/{name}.py"] = file
            else:
                names_there[name] = self.place(file)
        (task,) = self.manifest.sections(Task)
        plugins = [there for name, there in names_there.items() if name != task and name not in DEFAULT_PLUGINS]
        return {
            "task": names_there[task],
            "without": [name for name in self.manifest.without if name in DEFAULT_PLUGINS],
            "plugins": [*plugins, "pipeline"],
        }

    def secrets(self) -> dict[str, str]:
        """Only what the settings and the plugins in use need. This machine's own job has most already."""
        if not self.travels:
            return self.url_secrets
        import huggingface_hub

        secrets = self._variables_in_use()
        if token := huggingface_hub.get_token():
            secrets["HF_TOKEN"] = token
        if "s3" in self.sections:
            secrets |= aws_variables(with_keys=not has_role(self.provider))
        if "drive" in self.sections:
            remote = self.sections["drive"].path.partition(":")[0]
            secrets = rclone_variables(remote) | secrets
        instead = {name.removeprefix(INSTEAD): value for name, value in os.environ.items() if name.startswith(INSTEAD)}
        if "AWS_ACCESS_KEY_ID" in instead:
            secrets.pop("AWS_SESSION_TOKEN", None)  # it belongs to our own key
        return secrets | instead | self.url_secrets

    def _variables_in_use(self) -> dict[str, str]:
        """Those that the manifest names, and the plugins' own, except for folders of this machine."""
        texts = json.dumps([self.settings, self.typed("install"), self.typed("packages")], default=str)
        named = {name for name, _ in VARIABLE.findall(texts)} - MACHINES_OWN
        named |= {*self.manifest.compute.env, "HF_ENDPOINT"}
        prefixes = tuple(prefix for plugin, prefix in VARIABLES.items() if plugin in self.sections)
        of_plugins = {name for name in os.environ if name.startswith(prefixes) and not name.endswith("_DIR")}
        return {name: value for name, value in os.environ.items() if name in named or name in of_plugins}

    def job(self, id: str, provider: str, seconds: float | None) -> dict[str, Any]:
        """job.json, which agent.py and worker.py read."""
        manifest = self.manifest
        python = "venv/bin/python" if self.travels else sys.executable
        worker = [python, "-m", "loratrain.launch.pipeline.worker"]
        steps = [(name, [*worker, name]) for name in ("check", "train", "publish")]
        if self.travels:
            steps.insert(0, ("install", ["sh", "-c", self.typed("install") or INSTALL]))
        base = user_path(manifest.model.name or "")
        return {
            "id": id,
            "steps": steps,
            "seconds": seconds,
            "cwd": "" if self.travels else str(Path.cwd()),
            "environment": {"LORATRAIN_PROVIDER": provider},
            "notice_url": self.provider.notice_url(),
            "settings": self.settings,
            "gpus": 0 if manifest.device == "cpu" else self.provider.gpus,
            "version": manifest.stored_as,
            "recipe": self.recipe,
            "test": manifest.output.test,
            "base": str(base.absolute()) if manifest.model.name and base.is_dir() else None,
        }

    def pack(self, target: Path) -> None:
        """Writes the bundle as a .tar.gz."""
        members = self._package_files() | self.files
        members |= {name: Path(name) for name in self.manifest.compute.files}
        requirements = "\n".join([*self.requirements(), *self.typed("packages"), ""]).encode()
        with tarfile.open(target, "w:gz", compresslevel=1, dereference=True) as archive:
            for name, path in members.items():
                if path.exists():
                    archive.add(path, name, filter=_unless_private)
            member = tarfile.TarInfo("requirements.txt")
            member.size = len(requirements)
            archive.addfile(member, io.BytesIO(requirements))

    def _package_files(self) -> dict[str, Path]:
        """The checkout, without the run folder and a folder store, which may lie in it."""
        left_out = [self.manifest.folder()]
        if store_path := vars(self.manifest.shelf).get("path"):
            left_out.append(Path(store_path))
        files = {f"loratrain/{name}": ROOT / name for name in checkout()}
        return {name: path for name, path in files.items() if not any(map(path.is_relative_to, left_out))}

    def requirements(self) -> list[str]:
        extras = sorted({EXTRAS[name] for name in self.sections if name in EXTRAS})
        if not (ROOT / "pyproject.toml").exists():
            return _requirements_of_wheel(extras)
        brackets = f"[{','.join(extras)}]" if extras else ""
        return [f"--editable ./loratrain{brackets}"]


def _requirements_of_wheel(extras: list[str]) -> list[str]:
    requirements = []
    for line in importlib.metadata.requires("loratrain") or []:
        requirement, _, extra = line.partition("; extra == ")
        if not extra or extra.strip("'\"") in extras:
            requirements.append(requirement)
    return requirements


def _unless_private(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """No history, cache or .env file travels."""
    name = Path(member.name).name
    if name in (".git", "__pycache__") or name.endswith(".env") or name.startswith(".env."):
        return None
    return member


def checkout() -> list[str]:
    """The package's files and folders: with its edits and new files, but nothing that git ignores."""
    if not (ROOT / ".git").exists():
        return [path.name for path in ROOT.iterdir() if not re.fullmatch(r"\..*|runs|build|dist|venv", path.name)]
    command = ["git", "-C", str(ROOT), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listing = subprocess.run(command, capture_output=True, check=True).stdout
    return [name for name in os.fsdecode(listing).split("\0") if name]


def check_files(manifest: Manifest) -> None:
    for name in manifest.compute.files:
        path = Path(name)
        is_below = path.parts and not path.is_absolute() and ".." not in path.parts
        if not path.exists() or not is_below:
            raise InputError(f"compute.files: {name} must be a file or a folder below {Path.cwd()}.")
