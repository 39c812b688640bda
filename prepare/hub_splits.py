"""The rules by which the `datasets` library sorts a repository's files into splits. The tests compare the two."""

import fnmatch
import posixpath
import re
from collections import Counter

KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
SEPARATOR = "[-._ 0-9]"
SHARD = re.compile(r"data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")  # as push_to_hub names them
METADATA = {
    "README.md",
    "config.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "dummy_data.zip",
}
PAPERWORK = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?")  # `datasets` would read a LICENSE.txt as rows
# By suffix. Of two that are equally common, the earlier wins. A zip is listed so that the reader can refuse it.
FORMATS = {
    "parquet": "parquet",
    "arrow": "arrow",
    "jsonl": "json",
    "json": "json",
    "csv": "table",
    "zip": "zip",
    "txt": "text",
    "tsv": "table",
    "ndjson": "json",
}
OUR_SUFFIXES = {*FORMATS, "pq", "feather", "tab"}  # those that `datasets` lacks count only where it finds nothing


def matching(names: list[str], patterns: list[str]) -> list[str]:
    """By globs, in which * stays within a folder, and ** stands for any number of folders."""

    def matches(parts: list[str], pattern: list[str]) -> bool:
        if not parts or not pattern:
            return not parts and not pattern
        if pattern[0] == "**":
            return len(pattern) == 1 or matches(parts, pattern[1:]) or matches(parts[1:], pattern)
        return fnmatch.fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])

    return [name for name in names if any(matches(name.split("/"), pattern.split("/")) for pattern in patterns)]


def resolve(names: list[str], pattern: str) -> list[str]:
    """What a glob matches, less the metadata and the hidden files that it does not spell out."""
    pattern = posixpath.normpath(pattern)
    unwanted = METADATA - {posixpath.basename(pattern)}
    found = [name for name in matching(names, [pattern]) if posixpath.basename(name) not in unwanted]
    return [name for name in found if _hidden_parts(name) == _hidden_parts(pattern)]


def _hidden_parts(path: str) -> tuple[int, int]:
    parts = path.split("/")
    dotted = sum(part.startswith(".") for part in parts)
    special_folders = sum(part.startswith("__") for part in parts[:-1])
    return dotted, special_folders


def by_names(names: list[str], any_format: bool) -> dict[str, list[str]]:
    """Each split's data files, for a repository whose card does not list them."""
    visible = resolve(names, "**")
    data = set(data_among(visible, any_format))
    # Any file can settle the layout. Where a train.py leaves `datasets` with no data, the data files settle it.
    for candidates in (visible, sorted(data)):
        splits = {}
        for split, files in _layout(candidates).items():
            splits[split] = [name for name in files if name in data]
        if all(splits.values()):
            return splits
    return {}


def _layout(names: list[str]) -> dict[str, list[str]]:
    """The first that any file fits: numbered shards, folders named for a split, files named so, or all as one split."""
    splits: dict[str, list[str]] = {}
    for name in names:
        if shard := SHARD.fullmatch(name):
            splits.setdefault(shard[1], []).append(name)
    if splits:
        return splits
    rest_of_a_folder = f"({SEPARATOR}[^/]*)?/"
    rest_of_a_file = f"{SEPARATOR}[^/]*$"
    for after_keyword in (rest_of_a_folder, rest_of_a_file):
        for split, keywords in KEYWORDS.items():
            pattern = re.compile(f"(^|/|{SEPARATOR})({keywords}){after_keyword}")
            if files := [name for name in names if pattern.search(name)]:
                splits[split] = files
        if splits:
            return splits
    return {"train": names}


def _suffixes(name: str) -> list[str]:
    """All of them, as in rows.json.gz."""
    return posixpath.basename(name).split(".")[1:]


def data_among(names: list[str], any_format: bool) -> list[str]:
    """Markdown is data only where there is nothing else."""
    names = [name for name in names if not PAPERWORK.fullmatch(posixpath.basename(name))]
    if any_format:
        return names
    readable = [name for name in names if OUR_SUFFIXES.intersection(_suffixes(name.lower()))]
    return readable or [name for name in names if "md" in _suffixes(name.lower())]


def in_one_format(names: list[str]) -> list[str]:
    """The commonest, since a repository often has the same rows in two."""
    counts: Counter[str] = Counter()
    for name in names:
        counts.update(suffix for suffix in _suffixes(name) if suffix in FORMATS)
    if not counts:
        return names
    commonest = max(FORMATS, key=lambda suffix: counts[suffix])
    wanted = {FORMATS[commonest], "zip"}
    return [name for name in names if any(FORMATS.get(suffix) in wanted for suffix in _suffixes(name))]
