"""Keeps two things out of what is saved and shown: the secrets in URLs, and the values that come from ${VAR}."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, unquote

REDACTED = "${REDACTED}"
PASSED_ON = "LORATRAIN_URL_SECRET_"  # and a number: the variables in which the pipeline hands such secrets to its job
# Query parameters that choose a version, a format or a part. Any other may be a credential.
HARMLESS = {
    *("version", "versionid", "v", "rev", "revision", "ref", "generation"),
    *("format", "download", "dl", "raw", "export", "alt", "split", "subset", "page"),
}

VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
# What stands between :// and @. The first form is a password with an unescaped / ? or #,
# in which what follows the colon is no port.
USER_INFO = re.compile(r"(?<=://)(?:[^\s/?#@:\[]*:(?!\d*[/?#]|\$\{)[^\s/?#@]*[/?#][^\s@]*|[^\s/?#]+)(?=@)")
# Groups: the URL's start, its host and path, and its query.
# It may start with a variable, as in ${SERVER}/rows.jsonl?key=...
WITH_QUERY = re.compile(r"""((?:\bhf)?://|\$\{\w+\}(?=/))([^\s"<>?#;]*+)([?#;][^\s"<>]*[^\s"<>.,;:)\]'])?""")
PARAMETER = re.compile(r"([?#;&])([^&#]*)")
# These settings become tokens, so later commands need them whole, and a link in them is meant to be seen.
TRAINED_TEXT = ("data.system", "data.template", "data.response_template", "data.chat_options")
URL = re.compile(r'https?://[^\s"\\]+')
URL_SECRET = re.compile(
    r"(?i)(://(?=[^/]*@)|[?&][\w-]*(?:token|sig|key|credential|password)[\w-]*=)(?!\S{0,40}?\$\{)[^@&]+"
)
SHORT = 8  # characters. A value with fewer is looked for only as a whole word, and not at all if it is an ordinary one

_variables: set[str] = set()  # the names that this process's settings have read
_url_parts: dict[str, str] = {}  # the secret parts of their URLs, and what is shown for each


# --- URLs ------------------------------------------------------------------------------------------


def without_url_secrets(text: str, stand_in: Callable[[str], str] = lambda secret: REDACTED) -> str:
    """Replaces the user info of each URL, and each query value that is not known to be harmless. A ${VAR} stays."""

    def replaced(secret: str) -> str:
        """Kept only if it is made of the user's own variables alone."""
        uses_a_default = any(value and not os.environ.get(name) for name, value in VARIABLE.findall(secret))
        has_plain_text = bool(VARIABLE.sub("", secret))
        if has_plain_text or uses_a_default or PASSED_ON in secret:
            return stand_in(secret)
        return VARIABLE.sub(r"${\1}", secret)  # without its default, which would be a secret too

    def default(variable: re.Match[str]) -> str:
        """A default can't hold a ${REDACTED}, so only the part that applies is kept."""
        name = variable[1]
        value = variable[2] or ""
        if without_url_secrets(value) == value:
            return variable[0]
        return f"${{{name}}}" if os.environ.get(name) else value

    def user_info(found: re.Match[str]) -> str:
        if text.endswith("hf://", 0, found.start()) and ":" not in found[0]:  # hf://name@revision
            return found[0]
        if parts := re.fullmatch(r"(\$\{[^}]*\}|[^:]*):(\$\{[^}]*\})", found[0]):  # user:${PASSWORD}
            return f"{replaced(parts[1])}:{replaced(parts[2])}"
        return replaced(found[0])

    def parameter(found: re.Match[str]) -> str:
        separator, pair = found.groups()
        name, equals, value = pair.partition("=")
        if name.lower() in HARMLESS and re.fullmatch(r"[\w./-]*", value):
            return found[0]
        if equals and value.strip("=") and re.fullmatch(r"[\w.%\[\]-]+", name):
            return f"{separator}{name}={replaced(value)}"
        return separator + replaced(pair)  # a bare token, which may end in base64's padding

    def query(url: re.Match[str]) -> str:
        start, address, parameters = url.groups()
        may_be_a_glob = start != "://"  # in which ? is a wildcard
        if not parameters or (may_be_a_glob and not re.search(r"[?#;&][\w.-]+=", parameters)):
            return url[0]
        return start + address + PARAMETER.sub(parameter, parameters)

    text = VARIABLE.sub(default, text)
    text = USER_INFO.sub(user_info, text)
    return WITH_QUERY.sub(query, text)


def in_each_text(change: Callable[[str], str], tree: Any) -> Any:
    """A copy of nested dicts and lists, with every text changed. Keys stay."""
    if isinstance(tree, dict):
        return {key: in_each_text(change, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [in_each_text(change, item) for item in tree]
    return change(tree) if isinstance(tree, str) else tree


def without_credentials(text: str) -> str:
    """Replaces only a URL's user info, and the query values whose names mark them as secret."""

    def user_info(found: re.Match[str]) -> str:
        return without_url_secrets(f"://{found[0]}@").removeprefix("://").removesuffix("@")

    text = USER_INFO.sub(user_info, text)
    return URL.sub(lambda url: URL_SECRET.sub(rf"\1{REDACTED}", url[0]), text)


def safe_settings(settings: Any, key: str = "") -> Any:
    """As they are saved today. Earlier versions hid less, so what they saved goes through this before any use."""
    if isinstance(settings, dict):
        return {name: safe_settings(value, f"{key}.{name}".lstrip(".")) for name, value in settings.items()}
    return in_each_text(without_credentials if key in TRAINED_TEXT else without_url_secrets, settings)


# --- What the settings read ------------------------------------------------------------------------


def remember(typed: str) -> str:
    """From now on, `hidden` looks for the secrets in this setting's text. Returns the text."""
    _variables.update(name for name, _ in VARIABLE.findall(typed))
    for found in USER_INFO.finditer(typed):
        user_info = f"://{found[0]}@"
        _url_parts[user_info] = without_url_secrets(user_info)
    for found in WITH_QUERY.finditer(typed):
        query = found[3] or ""
        if "=" in query:
            _url_parts[query] = without_url_secrets(f"://{query}").removeprefix("://")
    return typed


@contextlib.contextmanager
def forgotten_afterwards() -> Iterator[None]:
    """For a call from a program: what its settings read is not hidden in the messages of the next."""
    variables = set(_variables)
    url_parts = set(_url_parts)
    try:
        yield
    finally:
        _variables.intersection_update(variables)
        for part in _url_parts.keys() - url_parts:
            del _url_parts[part]


def hidden(text: str) -> str:
    """For people to read: the settings' secrets are replaced, also where only a path's or a URL's end is shown."""
    stand_ins = dict(_url_parts)
    for variable, value in _values().items():
        for form in _other_forms(value):
            stand_ins.setdefault(form, variable)
        stand_ins[value] = variable
    return _replace(text, stand_ins)


def _other_forms(value: str) -> list[str]:
    """As a message may show it: trimmed, escaped, URL-encoded, or as a part of a path."""
    forms = [value.strip(), " ".join(value.split()), repr(value)[1:-1], json.dumps(value)[1:-1]]
    forms.append(quote(value, safe="", errors="replace"))
    if "/" in value:
        without_user = USER_INFO.sub("", value).replace("://@", "://")
        address = re.split("[?#]", without_user)[0]
        file_name = Path(address).name
        forms += [address, _as_path(value), file_name, unquote(file_name)]
    return forms


def as_variables(text: str) -> str:
    """For a setting that will be read again: a ${VAR} takes the place only of what it expands to."""
    text = _replace(text, {value: variable for variable, value in _values().items()})
    for variable, value in _values().items():
        path = _as_path(value)
        if path != value and _is_distinctive(path):  # it is the same only as whole parts of a path
            start = "^" if path.startswith("/") else "(?<![^/])"
            text = re.sub(f"{start}{re.escape(path)}(?![^/])", variable, text)
    return text


def _values() -> dict[str, str]:
    """From each ${VAR} that the settings have read, to its value."""
    return {f"${{{name}}}": os.environ[name] for name in sorted(_variables) if os.environ.get(name)}


def _as_path(value: str) -> str:
    return os.path.expanduser(Path(value))  # noqa: PTH111  which leaves an unknown ~user as it is


def _is_distinctive(value: str) -> bool:
    """Whether a text that has it is likely to have it from the variable."""
    if re.fullmatch(r"-?\d*\.\d+|[\d.]+e-?\d{1,2}", value):  # a rate or a share, which the metrics show anyway
        return False
    return len(value) >= SHORT or (len(value) > 3 and not value.isalpha() and not value.isdigit())


def _replace(text: str, stand_ins: dict[str, str]) -> str:
    patterns = []
    for value in sorted(stand_ins, key=len, reverse=True):
        if value not in text or not _is_distinctive(value):
            continue
        pattern = re.escape(value)
        if value.isalpha():
            pattern = f"(?<!--){pattern}"  # not in a flag's name
        elif len(value) < SHORT and value[0].isalnum():
            pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"  # with no letter or digit beside it
        patterns.append(pattern)
    if not patterns:
        return text
    patterns.append(r"\$\{\w+\}")  # skipped, so that a second pass changes nothing
    return re.sub("|".join(patterns), lambda found: stand_ins.get(found[0], found[0]), text)


# --- The console -----------------------------------------------------------------------------------


class _HidingStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(hidden(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def hidden_on_console(stdout: bool = True) -> Iterator[None]:
    """Covers what libraries and plugins print too. Without `stdout`, for a command whose output is the user's data."""
    names = ("stdout", "stderr") if stdout else ("stderr",)
    streams = {name: _HidingStream(getattr(sys, name)) for name in names if getattr(sys, name)}
    for name, stream in streams.items():
        setattr(sys, name, stream)
    try:
        yield
    except Exception:
        streams.pop("stderr", None)  # it stays, for the traceback
        raise
    finally:
        for name, stream in streams.items():
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.stream)
