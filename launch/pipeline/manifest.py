"""The manifest: training's settings, a version, and the sections compute, output, tag and notifications."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from loratrain import InputError, limits, user_path
from loratrain.arguments import parse, read_early
from loratrain.config import Config, flatten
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
PLACES = {"folder_store": "path", "s3": "url", "drive": "path", "hub": "repo", "wandb_store": "project"}
OWN_KEYS = ("version", "check", "dry_run", "compute", "output", "tag", "notifications")
TEST_SHARE = 0.05
DEFAULT_FOLDER = "models"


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
        """Of what makes the weights, as against where and how fast they are made. `data` is its fingerprint."""
        starts = (
            "model.",
            "scratch.",
            "lora.",
            "quant.",
            "optim.",
            "batch_size",
            "epochs",
            "max_steps",
            "seed",
            "task",
        )
        changed = {name: value for name, value in self.changed().items() if name.startswith(starts)}
        task, plain = flatten(self.objective), flatten(type(self.objective)())
        return key(data, changed, {name: value for name, value in task.items() if value != plain[name]})


def read(argv: Sequence[str], prog: str) -> Manifest:
    if not argv or argv[0].startswith("-"):
        if {"-h", "--help"} & set(argv):
            parse(["--help"], prog, Manifest)
        if not (files := [word for word in argv if word.endswith((".yaml", ".yml"))]):
            raise InputError(f"Name the manifest: {prog} MANIFEST.yaml. examples/manifest.yaml is one.")
        argv = [files[0], *(word for word in argv if word is not files[0])]
    flags = ["--config", *argv[:1], *argv[1:]]
    early = read_early(flags, Manifest, {"output.store": Output.store, "notifications.to": []})
    manifest = parse(flags, prog, Manifest, [*early["output.store"], *early["notifications.to"]])
    tree = read_yaml(user_path(argv[0]))
    manifest.given |= {"tag"} & tree.keys()
    written = [name for name in tree.get("compute") or () if name in PROVIDERS]
    written += [name for name in PROVIDERS if any(key.startswith(f"compute.{name}.") for key in manifest.given)]
    manifest.compute.providers = tuple(dict.fromkeys(manifest.compute.providers or written or ["local"]))
    if manifest.output.test and not manifest.data.test_path and "split.test" not in manifest.given:
        manifest.split.test = TEST_SHARE
    manifest.version = manifest.version.removeprefix("v")
    _check(manifest)
    if manifest.output.path:
        setattr(manifest.shelf, PLACES[manifest.shelf.plugin], manifest.output.path)
    if manifest.shelf.plugin == "folder_store":
        place = vars(manifest.shelf)
        place["path"] = str(user_path(place["path"] or DEFAULT_FOLDER).absolute())
    return manifest


def _check(manifest: Manifest) -> None:
    if not manifest.version or not VERSION.fullmatch(manifest.stored_as) or manifest.stored_as.endswith(".lock"):
        raise InputError(
            "The manifest needs a version like 1.0.0. It and tag.suffix may have letters, digits and . _ -"
        )
    if not re.fullmatch(r"[A-Za-z0-9]+([._-][A-Za-z0-9]+)*", manifest.tag.prefix):
        raise InputError("tag.prefix may have letters and digits, with . _ or - between them.")
    stores = manifest.sections(Store)
    if list(stores) != [Path(manifest.output.store).stem.replace("-", "_")]:
        raise InputError("The pipeline has one store, which output.store must name. Take any out of `plugins`.")
    if manifest.output.path and manifest.shelf.plugin not in PLACES:
        raise InputError("output.path is for the built-in stores. Give yours its settings in its own section.")
    if manifest.output.path and "://" in manifest.output.path and manifest.shelf.plugin == "folder_store":
        raise InputError("output.path is a URL, and the store is a folder. Add `store: s3` to output.")
    channels = {Path(inspect.getfile(type(one))).stem for one in manifest.sections(Notifier).values()}
    for name in (name for name in manifest.notifications.to if Path(name).stem.replace("-", "_") not in channels):
        raise InputError(f"notifications.to: {name} is no notifier. Take slack, discord, webhook or email.")
    refused = {
        "fresh and resume: it goes on from its version's checkpoints. Raise the version": manifest.fresh
        or manifest.resume,
        "a store's keep of 0: checkpoints travel through it": not manifest.shelf.keep,
        "a store's own version: give the manifest's": manifest.shelf.version,
        "export.what: give output.what": "export.what" in manifest.given,
        "--without export or signals": {"export", "signals"} & set(manifest.without),
        "the diloco plugin: it trains on one machine at a time": hasattr(manifest, "diloco"),
    }
    for what in (what for what, is_given in refused.items() if is_given):
        raise InputError(f"The pipeline can't take {what}.")
    pointer = Path(manifest.tag.dvc_file or "a.dvc")
    if pointer.suffix != ".dvc" or pointer.is_absolute() or ".." in pointer.parts or str(pointer)[0] == "-":
        raise InputError("tag.dvc_file must be a path below this folder that ends in .dvc.")
    for name, provider in manifest.providers().items():
        provider.check_settings()
        if provider.is_rented and manifest.shelf.plugin == "drive" and not manifest.compute.install:
            raise InputError(f"A machine at {name} has no rclone for the drive store. Install it in compute.install.")
        if provider.is_rented and manifest.shelf.plugin == "folder_store":
            raise InputError(f"A machine at {name} can't reach a folder here. Set output.store to s3, drive or hub.")
        if provider.is_remote and vars(manifest.shelf).get("path") == "" and not manifest.output.path:
            raise InputError(f"{name} needs a store that it reaches too. Give output.path: a shared folder, or S3.")
        caps = provider.max_hours, provider.max_dollars, manifest.compute.max_hours, manifest.compute.max_dollars
        if provider.is_rented and not any(caps):
            raise InputError(f"compute.{name} has no cap. Give it max_hours or max_dollars.")
