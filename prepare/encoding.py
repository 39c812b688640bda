"""Bytes to text, however it was saved: UTF-8, UTF-16 or Windows-1252, with any line ending."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from loratrain import InputError
from loratrain.prepare.aliases import BoundedLoader
from loratrain.prepare.json_types import check_types

MAX_SETTINGS_BYTES = 2**25
MAX_ROW_CHARACTERS = 2**25
SCALAR_TAGS = (":int", ":float", ":bool", ":timestamp")
# What Western European text in Windows-1252 doesn't hold: UTF-8's accents and quotes, or a word of another script.
NOT_WESTERN = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]|(?!(.)\1)[\xa1-\xff]{5}")


def wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[:2].count(0) == 1:  # UTF-16 with no mark, opening with an ASCII character
        return "utf-16-le" if head[0] else "utf-16-be"
    return None


def decode(
    blocks: Iterable[bytes], name: object, encoding: str | None = None, remark: Callable[[str], Any] = str
) -> Iterator[str]:
    """Pieces of text in which every line ends in \\n.

    The first bytes beyond ASCII decide the encoding. A bad byte after good UTF-8 is then an error, not a guess.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder, guessed, line = None, False, 1
    for number, (block, following) in enumerate(itertools.pairwise(itertools.chain(blocks, [b""]))):
        encoding = encoding or (None if number else wide_encoding(block))
        if not encoding and not block.isascii():
            first = next(index for index, byte in enumerate(block) if byte > 127)
            opening = (block[first : first + 4] + following[:3]).decode("utf-8", "surrogateescape")
            encoding, guessed = ("cp1252", True) if "\udc80" <= opening[0] <= "\udcff" else ("utf-8", False)
            if guessed:
                remark("is not UTF-8, and was read as Windows-1252")
        try:
            decoder = decoder or (codecs.getincrementaldecoder(encoding)() if encoding else None)
            if guessed and (odd := NOT_WESTERN.search(block)):
                raise UnicodeDecodeError("cp1252", block, odd.start(), odd.end(), "")
            text = newlines.decode(decoder.decode(block, not following) if decoder else block.decode(), not following)
        except UnicodeError as error:
            line += block.count(b"\n", 0, getattr(error, "start", 0))
            raise InputError(
                f"{name}, line {line}: the file is cut short, mixes encodings, or has one other than {encoding}. "
                "Save it again as UTF-8, or name a data file's encoding with --data.encoding."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{name}, line {line}: zero bytes. The file is damaged, or not text. Save it again.")
        line += text.count("\n")
        yield text if number else text.removeprefix("\ufeff")


def lines(texts: Iterable[str], name: object) -> Iterator[str]:
    """Each with its \\n, which the last may lack."""
    waiting: list[str] = []
    count = size = 0
    for text in texts:
        *whole, rest = text.split("\n")
        if size + len(whole[0] if whole else rest) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {count + 1}")
        if whole:
            whole[0], waiting, size = "".join([*waiting, whole[0]]), [], 0
        yield from (line + "\n" for line in whole)
        waiting.append(rest)
        count, size = count + len(whole), size + len(rest)
    if size:
        yield "".join(waiting)


def too_large(where: str) -> InputError:
    return InputError(f"{where}: the row is over 32 MB. Split it, or look for a quote or bracket that is never closed.")


# --- Settings files --------------------------------------------------------------------------------


def read_text(path: Path) -> str:
    """The whole of a YAML, .env, JSON or template file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_SETTINGS_BYTES:
        raise InputError(f"{path} is too large for a settings file (over 32 MB). Check the path.")
    return "".join(decode([content], path))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object.")
    check_types(path, content)
    return content


def read_yaml(path: Path, typed: bool = False) -> Any:
    text = read_text(path)
    try:
        return yaml.load(text, BoundedLoader if typed else _TextLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)  # not str(error), which quotes the line: it may hold a secret
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", "unreadable text")
        remedy = _yaml_remedy(text, mark.line) if mark else ""
        raise InputError(f"{where}: not valid YAML: {problem}.{remedy}") from None


def _yaml_remedy(text: str, line: int) -> str:
    """For the usual slips, which the parser may notice only a line later."""
    near = "\n".join(text.split("\n")[max(0, line - 1) : line + 1])
    if re.search(r"(?m)^ *\t|:\t", near):
        return " Write spaces in place of tabs."
    if re.search(r"(?m)(^ *|:)\xa0", near):
        return " It has a no-break space, as text from a web page does. Type a plain one."
    if re.search(r"(?m)^```", near):
        return " Remove the Markdown fence."
    if re.search(r'"[A-Za-z]:\\', near):
        return " Put a path with backslashes in single quotes."
    return ""


class _TextLoader(BoundedLoader):
    """Leaves scalars as text, for each setting's own type to read: 3e-4, 007 and `no` survive."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    # For the same reason, a tag such as !!int changes nothing. !!binary and !!set are refused: no setting takes one.
    yaml_constructors = {  # noqa: RUF012
        tag: yaml.SafeLoader.construct_yaml_str if str(tag).endswith(SCALAR_TAGS) else constructor
        for tag, constructor in yaml.SafeLoader.yaml_constructors.items()
        if not str(tag).endswith((":binary", ":set", ":omap", ":pairs"))
    }

    def construct_scalar(self, node: Any) -> str:
        """Escapes can spell what no text holds. JSON writes an emoji as two of them, which are joined here."""
        text = str(super().construct_scalar(node))
        if "\0" in text:
            raise yaml.MarkedYAMLError(problem="a value holds a zero byte", problem_mark=node.start_mark)
        return text.encode("utf-16", "surrogatepass").decode("utf-16")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
