"""The data and split sections of the settings. config.py has the others."""

from dataclasses import dataclass, field
from typing import Literal

from loratrain import limits


@dataclass
class Columns:
    """Column names, where detection doesn't fit."""

    input: str | None = None
    """The prompt, the chat messages, or the text."""
    target: str | None = None
    """The response, which is what the model learns to write."""
    label: str | None = None
    """The class or number of a labelled text."""
    chosen: str | None = None
    """The better response of a preference pair."""
    rejected: str | None = None
    """The worse one."""
    system: str | None = None
    """The row's system prompt."""


@dataclass
class Data:
    """What to train on. `loratrain preview` shows the result, and `loratrain prepare` sums it up."""

    path: tuple[str, ...] = ()
    """Files, folders, globs, URLs, Hub data sets (owner/name) or catalogue ids. Default: the shipped example."""
    val_path: tuple[str, ...] = ()
    """Validation data, in place of the share that --split.val holds out."""
    test_path: tuple[str, ...] = ()
    """Test data, in place of the share that --split.test holds out."""
    format: Literal["auto", "messages", "prompt_response", "preference", "labelled", "text"] = "auto"
    """The layout of a row."""
    columns: Columns = field(default_factory=Columns)
    template: str | None = None
    """Makes the prompt or the text from columns, as in 'Translate to {language}: {sentence}'."""
    response_template: str | None = None
    """Makes the response in the same way."""
    system: str | None = None
    """A system prompt for the conversations that have none."""
    filter: str | None = None
    """FILE.py or FILE.py:NAME, with a function keep(row) that says whether to use a row."""
    skip_bad_rows: bool = False
    """Count a row that can't be used and go on, rather than stop. A damaged file still stops the run."""
    max_length: int | None = limits(None, 2)
    """Longer rows are cut and counted. Default: 2048, or the model's limit if that is lower."""
    max_samples: int | None = limits(None, 1)
    """Use only this many rows, taken after shuffling and before splitting."""
    shuffle: bool = True
    """Shuffle before splitting, and again for every epoch."""
    seed: int | None = limits(None, 0, 2**32)
    """Fixes the split and the order of rows. Default: --seed."""
    chat_template: str | None = None
    """llama3, chatml, none (join prompt and response), or a Jinja file. Default: the model's."""
    tokenizer: str | None = None
    """A Hub id or a folder whose tokenizer and chat template are used in place of the model's."""
    stream: bool = False
    """Fetch and tokenise while training, for a corpus larger than the disk. Needs --max-steps."""
    subset: str | None = None
    """The subset of a Hub data set."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set."""
    split: str = "train"
    """The split that --data.path takes from a Hub data set or a folder with several."""
    val_split: str = "validation"
    """The same for --data.val-path."""
    test_split: str = "test"
    """The same for --data.test-path."""
    catalogue: str | None = None
    """A YAML or JSON file that gives each data set id a location and a sha256."""
    fetch_command: str | None = None
    """A command that fetches a data set by its id, as in 'mytool get {id} --into {folder}'."""
    reader: str | None = None
    """FILE.py or FILE.py:NAME, with a function read(path) that yields the rows of a file as dicts."""
    file_type: Literal["auto", "json", "csv", "unquoted_tsv", "lines", "paragraphs", "document"] = "auto"
    """How to read text files. The last three are plain text, and say what counts as a row."""
    encoding: str | None = None
    """Of text files that are not UTF-8, UTF-16 or Windows-1252, as in shift_jis."""
    decimal: Literal["auto", "comma", "point"] = "auto"
    """The decimal mark in numeric labels. With point, they stay as typed."""
    cache_dir: str | None = None
    """Where token shards and downloads are kept. Default: $LORATRAIN_CACHE, or ~/.cache/loratrain."""
    header: bool = True
    """A table's first row names its columns. With --data.no-header, they are named by number: 1, 2, 3."""
    quote: str = '"'
    """The character around a table's cells that hold the delimiter or a line break."""
    chat_options: tuple[str, ...] = ()
    """KEY=VALUE variables for the chat template, in training and in sampling, as in enable_thinking=false."""


@dataclass
class Split:
    """Shares of the rows that are held out. Identical rows stay together."""

    val: float = limits(0.05, 0, 1)
    """The share for validation."""
    test: float = limits(0.0, 0, 1)
    """The share that is scored once, after training."""
    stratify: str | None = None
    """Give each split the same mix of this column's values, or of those of a function stratum(row) in FILE.py."""
    bins: int | None = limits(None, 2)
    """The values to stratify by are numbers: group them in this many bins of equal count."""
