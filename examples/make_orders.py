"""Writes the shipped example, orders.jsonl and orders.csv: made-up café messages, each with its order as JSON."""

import csv
import json
import random
from pathlib import Path

SYSTEM = "Turn the message into a JSON order."
NAMES = ["Amara", "Ben", "Chloe", "Dev", "Elena", "Farid", "Grace", "Hugo", "Ines", "Jonas", "Kenji", "Lena", "Marco"]
NAMES += ["Nadia", "Omar", "Paula", "Quinn", "Rosa", "Sam", "Tara", "Uma", "Victor", "Wendy", "Yusuf", "Zoe"]
ITEMS = ["latte", "espresso", "mocha", "lemonade", "smoothie", "tea", "soup", "salad", "milkshake", "coffee", "juice"]
COUNTS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
MESSAGES = [
    "Hi, it's {name}. Could I get {order}?",
    "{order} for {name}, please.",
    "This is {name}, I'd like {order}.",
    "Can you make {order}? The name is {name}.",
    "{name} here. We need {order}, thanks!",
    "Please put {order} down for {name}.",
]


def row(rng: random.Random) -> dict[str, list[dict[str, str]]]:
    name = rng.choice(NAMES)
    item = rng.choice(ITEMS)
    size = rng.choice(["small", "medium", "large"])
    count = rng.randint(1, len(COUNTS))
    word_or_digit = rng.choice([COUNTS[count - 1], count])
    items = f"{item}s" if count > 1 else item
    message = rng.choice(MESSAGES).format(name=name, order=f"{word_or_digit} {size} {items}")
    reply = json.dumps({"name": name, "item": item, "size": size, "count": count})
    return {
        "messages": [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": message[0].upper() + message[1:]},
            {"role": "assistant", "content": reply},
        ]
    }


if __name__ == "__main__":
    rng = random.Random(0)
    rows = [row(rng) for _ in range(400)]
    Path(__file__).with_name("orders.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in rows))
    with Path(__file__).with_name("orders.csv").open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["prompt", "response"])
        table.writerows([turn["content"] for turn in chat["messages"][1:]] for chat in rows)
