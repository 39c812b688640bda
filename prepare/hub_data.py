"""Which files of a Hugging Face data set make up a subset and a split."""

import contextlib
import functools
import json
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import yaml

from loratrain import InputError, suggestion
from loratrain.config import Data
from loratrain.prepare import hub_splits, retries, storage
from loratrain.prepare.aliases import BoundedLoader
from loratrain.prepare.encoding import read_text
from loratrain.prepare.hub_listing import list_files, with_retries
from loratrain.prepare.hub_splits import matching
from loratrain.prepare.readers import SUFFIXES, suffix
from loratrain.prepare.remote import Remote

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
# Hidden files, Office's lock files, a readme or a licence, and the indexes that `datasets` writes.
NOT_DATA = re.compile(
    r"(?i)(^|/)([.~]|__)|(^|/)((readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json)$"
)
HELD_OUT = re.compile(r"(?i)(?<![a-z])(test|testing|validation|valid|val|dev|eval|evaluation)(?![a-z])")
# A revision ends at the next slash, except for the Hub's own refs. Any other slash in one is written %2F.
ADDRESS = re.compile(
    r"(?:hf://(?:datasets/)?)?(?P<id>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<files>.*))?"
)


def data_files(names: Collection[str], any_suffix: bool) -> list[str]:
    return sorted(name for name in names if not NOT_DATA.search(name) and (any_suffix or suffix(name) in SUFFIXES))


def of_split(names: list[str], split: str, where: str, local: bool = False) -> list[str]:
    """By the words in their paths, as in data/train-00001.parquet.

    Files with no such word count as training data. A folder of nothing else serves any of the three usual splits.
    """
    wanted = _usual_name(split)

    def splits_named_in(name: str) -> set[str]:
        splits = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS}
        if re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", name.lower()):
            splits.add(wanted)
        return splits

    splits_of = {name: splits_named_in(name) for name in names}
    all_splits = sorted(set().union(*splits_of.values()))
    if wanted == "train":
        takes_unmarked = local or not all_splits
    else:
        takes_unmarked = local and not all_splits and wanted in SPLIT_WORDS
    kept = [name for name in names if wanted in splits_of[name] or (takes_unmarked and not splits_of[name])]
    if not kept:
        choose(split, all_splits or ["train"], "split", where)  # raises, and lists them
    return kept


def _usual_name(split: str) -> str:
    return SPLIT_WORDS.get(split, split)


def choose(wanted: str | None, there: Collection[str], what: str, where: str) -> str:
    """The wanted split or subset, by any of its usual names. `where` is a path's flag and value, for the error."""
    alike = [name for name in there if wanted and _usual_name(name) == _usual_name(wanted)]
    if alike:
        return wanted if wanted in alike else alike[0]
    problem = f"has no {what} {wanted}.{suggestion(wanted, there)}" if wanted else f"has several {what}s."
    flag = "--data.subset" if what == "subset" else where.split()[0].replace("path", "split")
    raise InputError(f"{where} {problem} Give {flag} one of: {', '.join(list(there)[:30])}.")


def find(name: str, flag: str, split: str, data: Data) -> tuple[list[Remote], str]:
    """The files of owner/name or hf://datasets/owner/name@revision/glob, and a line that says which they are."""
    import huggingface_hub

    where = f"{flag} {name}"
    address = ADDRESS.fullmatch(name)
    if not address:
        raise InputError(f"{where} is no Hub address. Write owner/name, or hf://datasets/owner/name/FILES.")
    dataset = address["id"]
    revision = unquote(address["revision"]) if address["revision"] else data.revision
    commit, names = _listing(dataset, revision, where, storage.cache_root(data))

    def remote(path: str) -> Remote:
        url = huggingface_hub.hf_hub_url(dataset, path, repo_type="dataset", revision=commit)
        return Remote(url, (dataset, commit, path))

    remarks: list[str] = []
    if glob := address["files"]:
        files = matching(names, [glob])
        if not files:  # it may name a folder
            files = matching(data_files(names, any_suffix=bool(data.reader)), [glob.rstrip("/") + "/**"])
    else:
        subsets: dict[str, dict[str, Any]] = {}
        for card in ("README.md", ".huggingface.yaml"):  # the second overrules
            if card in names:
                subsets = _subsets(download(remote(card))) or subsets
        files, remarks = select(names, subsets, data.subset, split, where, any_format=bool(data.reader))
    if not files:
        raise InputError(f"{where} has no such data files. One that only a loading script makes can't be read.")
    line = " ".join([f"{dataset} gives {len(files):,} file(s) at revision {commit}.", *remarks])
    return [remote(file) for file in files], line


def select(
    names: list[str], subsets: dict[str, dict[str, Any]], subset: str | None, split: str, where: str, any_format: bool
) -> tuple[list[str], list[str]]:
    """The files that `datasets` takes for a split, in the order of their names, and remarks on that choice."""
    if subsets:
        config = subsets[choose(subset or _default_subset(subsets), subsets, "subset", where)]
        folder = config.get("data_dir")
        paths = _below(names, folder if isinstance(folder, str) else "")
        if config.get("data_files"):
            declared = _declared(config["data_files"], list(paths), split, where, any_format)
            return [paths[path] for path in declared], []
    else:
        paths = _in_subset(names, subset, where)

    splits = hub_splits.by_names(list(paths), any_format)
    if not splits:
        return [], []
    if split not in splits and split not in SPLIT_WORDS:  # `datasets` has no such split, but a file may be named so
        with contextlib.suppress(InputError):
            splits[split] = of_split(data_files(paths, any_format), split, where)
    found = splits[choose(split, splits, "split", where)]
    kept = found if any_format else hub_splits.in_one_format(found)
    remarks = []
    if others := sorted(set(found) - set(kept)):
        remarks.append(f"It leaves out {len(others):,} in another format, such as {others[0]}.")
    doubtful = [path for path in kept if HELD_OUT.search(path)]
    if split == "train" and doubtful:
        remarks.append(
            f"As in `datasets`, {doubtful[0]} counts as training data. To choose, write hf://datasets/OWNER/NAME/FILES."
        )
    return sorted(paths[path] for path in kept), remarks


def _default_subset(subsets: dict[str, dict[str, Any]]) -> str | None:
    for name, config in subsets.items():
        if config.get("default") or name == "default" or len(subsets) == 1:
            return name
    return None


def _below(names: list[str], folder: str) -> dict[str, str]:
    """The names in a folder, by their paths from there."""
    prefix = "".join(f"{part}/" for part in PurePosixPath(folder.strip("/")).parts)
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def _in_subset(names: list[str], subset: str | None, where: str) -> dict[str, str]:
    """With no card, a subset is a folder, at any depth. The keys lack its name, which says nothing of the split."""
    folders: set[str] = set()
    for name in data_files(names, any_suffix=True):
        folders.update(name.split("/")[:-1])
    if not subset or (subset == "default" and subset not in folders):
        return {name: name for name in names}
    folder = "/" + choose(subset, sorted(folders) or ["default"], "subset", where) + "/"
    return {f"/{name}".replace(folder, "/", 1)[1:]: name for name in names if folder in f"/{name}"}


def _declared(declared: Any, names: list[str], split: str, where: str, any_format: bool) -> list[str]:
    """By a card's `data_files`: a glob, a list of them, or those for each split."""
    if isinstance(declared, list) and all(isinstance(entry, dict) for entry in declared):
        declared = {entry["split"]: entry.get("path") for entry in declared if isinstance(entry.get("split"), str)}
    splits = {str(key): value for key, value in declared.items()} if isinstance(declared, dict) else {"train": declared}
    patterns = splits[choose(split, splits, "split", where)]
    if not isinstance(patterns, list):
        patterns = [patterns]
    files: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InputError(f"{where}: its card's data_files are no paths. Write hf://datasets/OWNER/NAME/FILES.")
        found = hub_splits.resolve(names, pattern)
        if re.search(r"[*?[]", pattern):
            found = hub_splits.data_among(found, any_format)
        elif not found:
            raise InputError(
                f"{where}: its card names {pattern}, which it lacks. Write hf://datasets/OWNER/NAME/FILES."
            )
        files.update(found)
    return sorted(files)


def _listing(dataset: str, revision: str | None, where: str, root: Path) -> tuple[str, list[str]]:
    """Remembered, so that a data set that was downloaded can be used offline and is known to be whole."""
    import huggingface_hub.constants
    from huggingface_hub.errors import HTTPError

    note = root / "listings" / storage.key(huggingface_hub.constants.ENDPOINT, dataset, revision)
    try:
        info = with_retries(lambda: huggingface_hub.HfApi().dataset_info(dataset, revision=revision, timeout=60))
        commit = str(info.sha)
        names = list_files(dataset, "dataset", commit, root)
    except (HTTPError, OSError, ValueError) as error:
        status = retries.status_of(error)
        with contextlib.suppress(OSError, ValueError):
            if status is None or retries.is_transient_status(status):  # no answer, as against a refusal
                commit, names = json.loads(note.read_text())
                return commit, names
        if status and retries.is_transient_status(status):
            raise InputError(
                f"{where}: no such file, and the Hugging Face Hub answers {status}. Run the same command again later."
            ) from error
        at_revision = f" at revision {revision}" if revision else ""
        raise InputError(
            f"{where}: no such file, and the Hugging Face Hub gave no such data set{at_revision}. "
            "Check spelling and connection; a private or gated one needs its terms accepted, and HF_TOKEN."
        ) from error
    storage.write_note(note, json.dumps([commit, names]))
    return commit, names


def download(file: Remote) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import HTTPError

    assert file.hub
    dataset, commit, path = file.hub
    fetch = functools.partial(huggingface_hub.hf_hub_download, dataset, path, repo_type="dataset", revision=commit)
    try:
        return Path(with_retries(fetch))
    except (HTTPError, OSError) as error:
        problem = getattr(error, "strerror", None) or type(error).__name__
        raise InputError(
            f"Cannot download {file} ({problem}). "
            "Check connection and disk, or use --data.stream; a gated data set needs its terms accepted, and HF_TOKEN."
        ) from error


def _subsets(card: Path) -> dict[str, dict[str, Any]]:
    """The `configs` in a YAML file, or in the YAML that opens a README."""
    text = read_text(card)
    if card.suffix == ".md":
        opening = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
        text = opening[1] if opening else ""
    try:
        return {str(subset["config_name"]): subset for subset in yaml.load(text, BoundedLoader)["configs"]}
    except (yaml.YAMLError, TypeError, KeyError):
        return {}
