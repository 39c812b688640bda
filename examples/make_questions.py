"""Writes questions.jsonl: made-up sentences, each with a question that one of its words answers."""

import itertools
import json
import random
from pathlib import Path

NAMES = ["Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gina", "Hugo", "Iris", "Jon", "Kim", "Leo", "Mia", "Nick"]
COLOURS = ["red", "green", "blue", "yellow", "black", "white", "purple", "brown"]
THINGS = ["hat", "bike", "lamp", "kite", "chair", "coat", "clock", "boat", "mug", "pen"]
CITIES = ["Paris", "Rome", "Oslo", "Cairo", "Lima", "Tokyo", "Madrid", "Dublin"]


def row(rng: random.Random, name: str, colour: str, thing: str, city: str) -> dict[str, str]:
    answers = {"Who bought it?": name, "What colour was it?": colour, "What was bought?": thing, "In which city?": city}
    question = rng.choice(list(answers))
    prompt = f"Text: {name} bought a {colour} {thing} in {city}.\nQuestion: {question}\nOne-word answer:"
    return {"prompt": prompt, "answer": answers[question]}


if __name__ == "__main__":
    rng = random.Random(0)
    purchases = rng.sample(list(itertools.product(NAMES, COLOURS, THINGS, CITIES)), 400)
    lines = [json.dumps(row(rng, *purchase)) + "\n" for purchase in purchases]
    Path(__file__).with_name("questions.jsonl").write_text("".join(lines))
