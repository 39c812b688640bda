"""Rewards for examples/grpo.yaml and examples/ppo.yaml. A function's parameters name what it is given."""

import re


def reward(completion: str, answer: str) -> float:
    """1 for the right word alone, and less for each further word. Otherwise repeating the sentence would pay."""
    words = re.findall(r"\w+", completion.lower())
    return 1 / len(words) if answer.lower() in words else 0.0
