"""`loratrain report`: several runs over each other, in one HTML file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from loratrain import InputError
from loratrain.checkpoint.ownership import is_report
from loratrain.plugins.report._page import Shown, page


@dataclass
class Flags:
    """Lays the runs' curves over each other, and shows the settings in which they differ."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders."""
    output: Path = Path("report.html")
    """The file to write."""


def main(argv: Sequence[str], prog: str) -> None:
    flags = tyro.cli(Flags, args=argv, prog=prog)
    folders = [path for path in dict.fromkeys(flags.runs) if not path.is_file()]  # runs/* may match files too
    if not folders:
        raise InputError(f"Name one or more run folders, as in: {prog} runs/*")
    if flags.output.suffix not in (".html", ".htm"):
        raise InputError(f"--output {flags.output} must end in .html.")
    if flags.output.is_file() and flags.output.stat().st_size and not is_report(flags.output):
        raise InputError(f"{flags.output} is there, and is no report of loratrain's. Choose another --output.")
    runs = [Shown.read(folder) for folder in folders]
    if len({run.name for run in runs}) < len(runs):
        for run, folder in zip(runs, folders, strict=True):
            run.name = str(folder)
    try:
        flags.output.write_text(page(runs), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {flags.output}: {error.strerror}. Choose another --output.") from None
    print(f"Wrote {flags.output}")
