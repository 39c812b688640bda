"""Seeded random inputs, against what must hold for all. Splits and batch plans have theirs in their own files."""

import csv
import gzip
import io
import json
import random
import typing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from loratrain import config
from loratrain.config_keys import flag, flatten, settings_of

from helpers import WORDS, chat, exchange, tiny_tokenizer, trained_texts

AWKWARD = [
    "007",
    "NA",
    "null",
    "1.50",
    "true",
    '"',
    "'",
    ",",
    ";",
    "\t",
    "|",
    "\n",
    "\\n",
    "é",
    "€",
    "=1+1",
    "{a}",
    "#",
]


def text(chance, pieces=(*WORDS, *AWKWARD)):
    """With no space at either end, which a template may trim."""
    middle = "".join(chance.choice(pieces) + chance.choice(["", " "]) for _ in range(chance.choice([0, 1, 3, 30])))
    return chance.choice(["007", "NA", "cat", '"']) + middle + chance.choice(["1", "é", '"', ","])


@pytest.mark.parametrize("seed", range(40))
def test_any_text_reads_back_as_it_was_written(read, seed):
    chance = random.Random(seed)
    rows = [{"prompt": text(chance), "response": text(chance)} for _ in range(chance.choice([1, 2, 20]))]
    kind, content = chance.choice(["csv", "csv", "csv", "jsonl", "json", "parquet"]), io.StringIO()
    if kind == "csv":
        options = {"delimiter": chance.choice(",;\t|"), "lineterminator": chance.choice(["\n", "\r\n"])}
        quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(content, quoting=quoting, **options).writerows([rows[0], *(row.values() for row in rows)])
    else:
        options = {
            "ensure_ascii": chance.random() < 0.5,
            "indent": chance.choice([None, 2]) if kind == "json" else None,
        }
        content.write("\n".join(json.dumps(item, **options) for item in (rows if kind == "jsonl" else [rows])))
    saved = content.getvalue().encode(chance.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    (path := Path(f"rows.{kind}")).write_bytes(gzip.compress(saved) if chance.random() < 0.3 else saved)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)
    # A cell with a tab on each of its lines could also be rows between two stray quotes, so the user must say.
    cells = [cell for row in rows for cell in row.values() if options.get("delimiter") == "\t"]
    say = ["--data.file-type", "csv"] * any(1 < cell.count("\n") == cell.count("\t") for cell in cells)
    assert read(path, *say) == [exchange(*row.values()) for row in rows]


@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_replies_and_their_end_tokens_are_trained(load, seed):
    chance = random.Random(seed)
    template, end = chance.choice([("chatml", "<|im_end|>"), ("llama3", "<|eot_id|>")])
    turns = []
    for _ in range(chance.randint(1, 4)):
        reply = text(chance)
        turns += [chance.choice([text(chance), reply, f"assistant\n{reply}"]), reply]  # a prompt may quote its reply
    row, wanted = chat(*turns), []
    for turn in row["messages"][1::2]:
        turn["weight"] = int(turn is row["messages"][-1] or chance.random() < 0.7)
        wanted += [turn["content"] + end] * turn["weight"]
    whole = load([row], "--data.chat-template", template)
    assert trained_texts(whole) == wanted
    if template == "chatml":
        assert whole.train[0].tokens.tolist() == tiny_tokenizer().apply_chat_template(row["messages"])["input_ids"]

    example = whole.train[0]
    length = chance.randint(int(example.trained.argmax()) + 1, len(example.tokens))
    cut = load([row], "--data.chat-template", template, "--data.max-length", length).train[0]
    assert (cut.tokens.tolist(), cut.trained.tolist()) == (
        example.tokens[:length].tolist(),
        example.trained[:length].tolist(),
    )


def value_for(chance, kind, spec):
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return chance.choice(members)
    if origin is tuple and members[0] is float:
        return tuple(chance.uniform(0.1, 9) for _ in range(chance.randint(1, 3)))
    if origin is tuple:
        return tuple(chance.choices(WORDS, k=chance.randint(1, 3)))
    if members:
        return value_for(chance, chance.choice(members), spec)
    low, below = spec.metadata.get("limits", (0, 9))
    numbers = {int: int(low) + chance.randint(1, 99), float: low + min(below - low, 1) * 10 ** -chance.uniform(0.1, 7)}
    return (numbers | {bool: chance.random() < 0.5, str: text(chance), type(None): None})[kind]


@pytest.mark.parametrize("seed", range(15))
def test_flags_words_yaml_and_the_saved_file_all_give_the_same_settings(seed):
    chance = random.Random(seed)
    known = [item for item in settings_of(config.Config) if item[0] not in ("task", "plugins", "without")]
    known = [item for item in known if item[0] not in ("variables", "model.name")]
    wanted = {key: value_for(chance, kind, spec) for key, kind, spec in chance.sample(known, 25)}
    flags, words = [], []
    for key, value in wanted.items():
        words.append(f"{key}=[{','.join(map(str, value))}]" if isinstance(value, tuple) else f"{key}={value}")
        section, dot, name = key.rpartition(".")
        if isinstance(value, bool):
            flags.append(flag(f"{section}{dot}{'' if value else 'no_'}{name}"))
        else:
            flags += [flag(key), *map(str, value if isinstance(value, tuple) else [value])]
    Path("given.yaml").write_text(yaml.safe_dump(wanted))
    Path("saved.yaml").write_text(yaml.safe_dump(config.parse(flags).saved()))
    for argv in (flags, words, ["--config", "given.yaml"], ["--config", "saved.yaml"]):
        assert flatten(config.Config()) | wanted == {
            key: value for key, value in flatten(config.parse(argv)).items() if key in flatten(config.Config())
        }
