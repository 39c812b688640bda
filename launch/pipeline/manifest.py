"""The manifest: training's settings, a version, and the sections compute, output, tag and notifications."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from loratrain import InputError, limits, user_path
from loratrain.arguments import parse, read_early
from loratrain.config import Config
from loratrain.config_keys import flatten
from loratrain.launch.providers import Provider
from loratrain.launch.providers.aws import Aws
from loratrain.launch.providers.colab import Colab
from loratrain.launch.providers.local import Local
from loratrain.launch.providers.ssh import Ssh
from loratrain.launch.providers.thunder import Thunder
from loratrain.plugins.notify._notifier import Notifier
from loratrain.plugins.stores._store import VERSION, Store
from loratrain.prepare.encoding import read_yaml
from loratrain.prepare.storage import key

PROVIDERS: dict[str, type[Provider]] = {"local": Local, "ssh": Ssh, "colab": Colab, "thunder": Thunder, "aws": Aws}
# The setting of each built-in store that output.path fills in.
PLACES = {"folder_store": "path", "s3": "url", "drive": "path", "hub": "repo", "wandb_store": "project"}
OWN_KEYS = ("version", "check", "dry_run", "compute", "output", "tag", "notifications")  # not training's
TEST_SHARE = 0.05
DEFAULT_FOLDER = "models"
# How the keys of the settings that shape the weights begin.
RECIPE_KEYS = ("model.", "scratch.", "lora.", "quant.", "optim.", "batch_size", "epochs", "max_steps", "seed", "task")


@dataclass
class Compute:
    """Where to train."""

    providers: tuple[Literal["local", "ssh", "colab", "thunder", "aws"], ...] = ()
    """In the order in which they are tried. Default: those that have settings, as they are written; or else local."""
    max_hours: float | None = limits(None, 1e-6)
    """Over all providers."""
    max_dollars: float | None = limits(None, 1e-9)
    """Likewise."""
    retries: int = limits(2, 0)
    """After a crash or a provider's passing fault, and to go back to one whose machine was lost."""
    silence_minutes: float = limits(10.0, 1e-3)
    """A machine that takes this long to boot, or says nothing for this long, is lost."""
    poll_seconds: float = limits(3.0, 0.05)
    """Between two looks at the machine."""
    env: tuple[str, ...] = ()
    """Further variables to send along, by name."""
    files: tuple[str, ...] = ()
    """Further files and folders to send along, by their paths below this folder."""
    packages: tuple[str, ...] = ()
    """Further requirements for pip."""
    install: str | None = None
    """A shell script in place of ours. It runs beside requirements.txt, and must leave venv/bin/python."""
    local: Local = field(default_factory=Local)
    ssh: Ssh = field(default_factory=Ssh)
    colab: Colab = field(default_factory=Colab)
    thunder: Thunder = field(default_factory=Thunder)
    aws: Aws = field(default_factory=Aws)


@dataclass
class Output:
    """Where checkpoints and the model go."""

    store: str = "folder_store"
    """folder_store, s3, drive, hub, wandb_store, or a store of your own. Its own section has its other settings."""
    path: str | None = None
    """The store's folder, s3:// URL, remote, repository or project. Default for a folder: models."""
    what: Literal["adapter", "full", "both"] = "adapter"
    """full is the adapter merged into its base."""
    test: bool = True
    """Score the stored model on the test split."""
    gate: tuple[str, ...] = ()
    """Conditions such as 'exact >= 0.8' or 'val_loss < 1'. A model that misses one is not tagged, and the run fails."""


@dataclass
class Tag:
    """With this section, the model gets the annotated git tag <prefix>-v<version><suffix>."""

    prefix: str = "model"
    """It also names the run folder, and the place in the store."""
    suffix: str = ""
    """Such as -lora."""
    branch: str | None = None
    """Whose head is tagged. Default: the one that is checked out."""
    dvc_file: str | None = None
    """Such as models/orders.dvc: the model is added to DVC, and this pointer is committed first."""
    push: bool = False
    """Push the tag, and any pointer with its commit and its data."""
    remote: str = "origin"
    """To which it is pushed."""


@dataclass
class Notifications:
    """Who hears of the outcome."""

    to: tuple[str, ...] = ()
    """slack, discord, webhook, email, or a notifier of your own. Its own section has its settings and switches."""


@dataclass
class Manifest(Config):
    """From a data set to a stored, tested and tagged model: loratrain pipeline MANIFEST.yaml [FLAGS...]."""

    version: str = ""
    """Of the model, such as 1.0.0."""
    check: bool = False
    """Only check the manifest, and fetch and validate the data."""
    dry_run: bool = False
    """The same, and print the plan with the most that it can cost."""
    compute: Compute = field(default_factory=Compute)
    output: Output = field(default_factory=Output)
    tag: Tag = field(default_factory=Tag)
    notifications: Notifications = field(default_factory=Notifications)

    @property
    def stored_as(self) -> str:
        return f"v{self.version}{self.tag.suffix}"

    @property
    def name(self) -> str:
        return f"{self.tag.prefix}-{self.stored_as}"

    @property
    def shelf(self) -> Store:
        """The one store."""
        store: Store = next(iter(self.sections(Store).values()))
        return store

    @property
    def is_tagged(self) -> bool:
        return any(name.split(".")[0] == "tag" for name in self.given)

    def folder(self) -> Path:
        return user_path(self.output_dir or Path("runs", self.name)).absolute()

    def providers(self) -> dict[str, Provider]:
        return {name: getattr(self.compute, name) for name in self.compute.providers}

    def recipe(self, data: str) -> str:
        """A hash of what makes the weights, as against where and how fast. `data` is the data's fingerprint."""
        changed = {name: value for name, value in self.changed().items() if name.startswith(RECIPE_KEYS)}
        if self.data.weights:  # the data's fingerprint is of the rows, and not of how often each is drawn
            changed["data.weights"] = self.data.weights
        task_defaults = flatten(type(self.objective)())
        task_changed = {name: value for name, value in flatten(self.objective).items() if value != task_defaults[name]}
        return key(data, changed, task_changed)


def read(argv: Sequence[str], prog: str) -> Manifest:
    file, other_words = _find_file(argv, prog)
    flags = ["--config", file, *other_words]
    # The store and the notifiers are plugins, whose own flags are known only once they are loaded.
    early = read_early(flags, Manifest, {"output.store": Output.store, "notifications.to": []})
    manifest = parse(flags, prog, Manifest, [*early["output.store"], *early["notifications.to"]])

    as_written = read_yaml(user_path(file))
    if "tag" in as_written:  # even an empty section
        manifest.given |= {"tag"}
    manifest.compute.providers = _providers_in_order(manifest, as_written.get("compute") or {})
    if manifest.output.test and not manifest.data.test_path and "split.test" not in manifest.given:
        manifest.split.test = TEST_SHARE
    manifest.version = manifest.version.removeprefix("v")

    _check_names(manifest)
    _check_store(manifest)
    _check_notifiers(manifest)
    _refuse_what_cannot_work(manifest)
    _check_dvc_file(manifest.tag)
    for name, provider in manifest.providers().items():
        _check_provider(manifest, name, provider)

    store = manifest.shelf
    if manifest.output.path:
        setattr(store, PLACES[store.plugin], manifest.output.path)
    if store.plugin == "folder_store":
        settings = vars(store)
        settings["path"] = str(user_path(settings["path"] or DEFAULT_FOLDER).absolute())
    return manifest


def _find_file(argv: Sequence[str], prog: str) -> tuple[str, list[str]]:
    """The manifest's name, and the other words. It is the first word, or else the first YAML file."""
    words = list(argv)
    if words and not words[0].startswith("-"):
        return words[0], words[1:]
    if "-h" in words or "--help" in words:
        parse(["--help"], prog, Manifest)
    files = [word for word in words if word.endswith((".yaml", ".yml"))]
    if not files:
        raise InputError(f"Name the manifest: {prog} MANIFEST.yaml. examples/manifest.yaml is one.")
    words.remove(files[0])
    return files[0], words


def _providers_in_order(manifest: Manifest, compute_as_written: dict[str, Any]) -> tuple[Any, ...]:
    in_file = [name for name in compute_as_written if name in PROVIDERS]
    with_settings = [name for name in PROVIDERS if any(key.startswith(f"compute.{name}.") for key in manifest.given)]
    names = manifest.compute.providers or (in_file + with_settings) or ["local"]
    return tuple(dict.fromkeys(names))


def _plugin_name(name_or_file: str) -> str:
    return Path(name_or_file).stem.replace("-", "_")


def _check_names(manifest: Manifest) -> None:
    """They become a git tag, and a name in the store."""
    if not manifest.version or not VERSION.fullmatch(manifest.stored_as) or manifest.stored_as.endswith(".lock"):
        raise InputError(
            "The manifest needs a version like 1.0.0. It and tag.suffix may have letters, digits and . _ -"
        )
    if not re.fullmatch(r"[A-Za-z0-9]+([._-][A-Za-z0-9]+)*", manifest.tag.prefix):
        raise InputError("tag.prefix may have letters and digits, with . _ or - between them.")


def _check_store(manifest: Manifest) -> None:
    if list(manifest.sections(Store)) != [_plugin_name(manifest.output.store)]:
        raise InputError("The pipeline has one store, which output.store must name. Take any out of `plugins`.")
    if manifest.output.path and manifest.shelf.plugin not in PLACES:
        raise InputError("output.path is for the built-in stores. Give yours its settings in its own section.")
    if manifest.output.path and "://" in manifest.output.path and manifest.shelf.plugin == "folder_store":
        raise InputError("output.path is a URL, and the store is a folder. Add `store: s3` to output.")


def _check_notifiers(manifest: Manifest) -> None:
    notifiers = {Path(inspect.getfile(type(notifier))).stem for notifier in manifest.sections(Notifier).values()}
    for name in manifest.notifications.to:
        if _plugin_name(name) not in notifiers:
            raise InputError(f"notifications.to: {name} is no notifier. Take slack, discord, webhook or email.")


def _refuse_what_cannot_work(manifest: Manifest) -> None:
    """Settings that `loratrain train` takes."""
    if manifest.fresh or manifest.resume:
        what = "fresh and resume: it goes on from its version's checkpoints. Raise the version"
    elif not manifest.shelf.keep:
        what = "a store's keep of 0: checkpoints travel through it"
    elif manifest.shelf.version:
        what = "a store's own version: give the manifest's"
    elif "export.what" in manifest.given:
        what = "export.what: give output.what"
    elif "export.gguf" in manifest.given:
        what = "export.gguf: no store takes those files. Fetch the result, and give the flag to `loratrain merge`"
    elif "export" in manifest.without or "signals" in manifest.without:
        what = "--without export or signals"
    elif hasattr(manifest, "diloco"):
        what = "the diloco plugin: it trains on one machine at a time"
    else:
        return
    raise InputError(f"The pipeline can't take {what}.")


def _check_dvc_file(tag: Tag) -> None:
    if not tag.dvc_file:
        return
    path = Path(tag.dvc_file)
    if path.suffix != ".dvc" or path.is_absolute() or ".." in path.parts or str(path).startswith("-"):
        raise InputError("tag.dvc_file must be a path below this folder that ends in .dvc.")


def _check_provider(manifest: Manifest, name: str, provider: Provider) -> None:
    provider.check_settings()
    store = manifest.shelf
    compute = manifest.compute
    if provider.is_rented and store.plugin == "drive" and not compute.install:
        raise InputError(f"A machine at {name} has no rclone for the drive store. Install it in compute.install.")
    if provider.is_rented and store.plugin == "folder_store":
        raise InputError(f"A machine at {name} can't reach a folder here. Set output.store to s3, drive or hub.")
    if provider.is_remote and vars(store).get("path") == "" and not manifest.output.path:
        raise InputError(f"{name} needs a store that it reaches too. Give output.path: a shared folder, or S3.")
    has_cap = provider.max_hours or provider.max_dollars or compute.max_hours or compute.max_dollars
    if provider.is_rented and not has_cap:
        raise InputError(f"compute.{name} has no cap. Give it max_hours or max_dollars.")
