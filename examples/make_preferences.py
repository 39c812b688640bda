"""Writes pairs.jsonl, feedback.jsonl and pairs-unseen.jsonl: made-up remarks of guests, and how to answer them.

Each answer is as often right as wrong, so only the remark tells which. The unseen pairs have adjectives of their own.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

THINGS = ["soup", "room", "bed", "coffee", "view", "pool", "bread", "music", "service", "garden"]
GOOD = ["great", "lovely", "perfect", "superb", "nice", "wonderful", "amazing", "fine", "splendid", "pleasant"]
BAD = ["awful", "dirty", "poor", "terrible", "bad", "dreadful", "nasty", "boring", "ugly", "useless"]
UNSEEN_GOOD = ["excellent", "delightful", "fantastic"]
UNSEEN_BAD = ["horrible", "disgusting", "disappointing"]


def pairs(good: list[str], bad: list[str]) -> list[dict[str, Any]]:
    rows = []
    for thing, adjective in itertools.product(THINGS, good + bad):
        chosen, rejected = (" thanks", " sorry") if adjective in good else (" sorry", " thanks")
        rows.append({"prompt": f"The {thing} was {adjective}.\nHost:", "chosen": chosen, "rejected": rejected})
    return rows


def one_side(pair: dict[str, Any], is_good: bool) -> dict[str, Any]:
    return {"prompt": pair["prompt"], "completion": pair["chosen" if is_good else "rejected"], "label": is_good}


def write(name: str, rows: list[dict[str, Any]]) -> None:
    Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    seen = pairs(GOOD, BAD)
    random.Random(0).shuffle(seen)
    write("pairs.jsonl", seen)
    write("feedback.jsonl", [one_side(pair, number % 2 == 0) for number, pair in enumerate(seen)])
    write("pairs-unseen.jsonl", pairs(UNSEEN_GOOD, UNSEEN_BAD))
