"""Further shapes of data, made from a file's own text, so that nothing is tuned for one."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from loratrain.config import EXAMPLE_DATA
from loratrain.prepare.dataset import Dataset
from loratrain.prepare.values import Row


def _texts(source: Dataset, length: int) -> Iterator[str]:
    """The trained text of the rows, joined and cut into pieces of `length` tokens."""
    tokenizer = source.encoder.tokenizer
    special = set(tokenizer.added.values())
    replies = (row.tokens[row.trained].tolist() for row in itertools.cycle(source.train))
    tokens = (token for token in itertools.chain.from_iterable(replies) if token not in special)
    while True:
        yield tokenizer.decode(list(itertools.islice(tokens, length)))


def long_rows(source: Dataset, count: int, length: int = 2048) -> list[Row]:
    """5% over the length, so that --data.max-length cuts each to exactly that."""
    return [{"text": text} for text in itertools.islice(_texts(source, length * 21 // 20), count)]


def rows_under_one_prompt(source: Dataset, count: int) -> list[Row]:
    """The shipped example's short exchanges, under a system prompt of 300 tokens."""
    system = {"role": "system", "content": next(_texts(source, 300))}
    orders = itertools.islice(itertools.cycle(EXAMPLE_DATA.read_text().splitlines()), count)
    return [{"messages": [system, *json.loads(line)["messages"][1:]]} for line in orders]


def short_rows(source: Dataset, count: int) -> list[Row]:
    """Plain text in rows of 8 to 32 tokens, as a classifier's are."""
    texts = [_texts(source, length) for length in (8, 13, 19, 32)]
    return [{"text": next(pieces)} for pieces in itertools.islice(itertools.cycle(texts), count)]


def pairs(source: Dataset, count: int) -> list[Row]:
    """Each row's own text up to its response, with that chosen and the next row's rejected."""
    rows = list(itertools.islice(source.train, count))
    decode = source.encoder.tokenizer.decode
    prompts = [decode(row.tokens[: row.trained.argmax()].tolist()) for row in rows]
    replies = [decode(row.tokens[row.trained].tolist()) for row in rows]
    next_replies = replies[1:] + replies[:1]
    texts = zip(prompts, replies, next_replies, strict=True)
    return [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in texts]


def write_rows(path: Path, rows: list[Row]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
