"""A task that a tiny model half learns, and a scorer written by hand over transformers' greedy answers."""

import json
import random
import re
from pathlib import Path

import torch

from helpers import chat

ANIMALS = ["cat", "dog", "tree", "house"]
SIZES = ["red", "small"]
FILLERS = ["the", "a", "sees", "likes", "yes", "no", "runs", "sleeps"]


def orders(count, seed=0, mistaken=None):
    """Each reply is JSON with a word of its prompt and a number for another, which is wrong for `mistaken`."""
    chance = random.Random(seed)
    rows = []
    for _ in range(count):
        animal, size = chance.choice(ANIMALS), chance.choice(SIZES)
        prompt = " ".join([*chance.choices(FILLERS, k=chance.randint(2, 4)), size, animal])
        number = ANIMALS.index("house" if animal == mistaken else animal)
        rows.append(chat(prompt, json.dumps({"s": size, "n": number})))
    return rows


@torch.no_grad()
def greedy(model, tokenizer, conversations, max_tokens):
    """Each answered alone, with no padding."""
    answers = []
    for messages in conversations:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=max_tokens, do_sample=False)[0, prompt.input_ids.shape[1] :]
        stops = model.generation_config.eos_token_id
        has_ended = tokens[-1].item() in (stops if isinstance(stops, list) else [stops])
        answers.append(tokenizer.decode(tokens[:-1] if has_ended else tokens, clean_up_tokenization_spaces=False))
    return answers


def by_hand(answers, expected, fields=()):
    """Shares no code with the plugin."""

    def parsed(text):
        try:
            return json.loads(text)
        except ValueError:
            return None

    def last_number(text):
        found = re.findall(r"(?:(?<![\w)])-)?\d[\d,]*(?:\.\d+)?", text)
        return float(found[-1].replace(",", "")) if found else None

    def field(text, name):
        return parsed(text).get(name) if isinstance(parsed(text), dict) else None

    checks = {
        "exact": lambda answer, wanted: answer.strip() == wanted.strip(),
        "number": lambda answer, wanted: last_number(answer) == last_number(wanted),
        "json": lambda answer, wanted: parsed(answer) == parsed(wanted),
        "json_valid": lambda answer, wanted: parsed(answer) is not None,
    }
    for name in fields:
        checks[f"json_field_{name}"] = lambda answer, wanted, name=name: field(answer, name) == field(wanted, name)
    return {name: sum(map(check, answers, expected)) / len(answers) for name, check in checks.items()}


def saved(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
