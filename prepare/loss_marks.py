"""The keys with which trainers mark a turn as context only."""

from collections.abc import Iterator
from typing import Any

from loratrain import InputError

# By key, the value that keeps a turn out of the loss.
MARKS = {
    "weight": 0,  # OpenAI, Mistral
    "loss": 0,  # ms-swift
    "loss_scale": 0,
    "loss_weight": 0,  # LLaMA-Factory
    "train": 0,  # Axolotl
    "training": 0,
    "trainable": 0,  # Tinker
    "step_loss_mask": 0,  # slime
    "loss_mask": 0,
    "masked": 1,  # torchtune
}
DETAILS = ("train_detail", "train_details", "training_detail")  # Axolotl's marks on ranges of characters
WORDS = {"false": 0, "no": 0, "true": 1, "yes": 1}


def is_trained(turn: dict[str, Any]) -> bool:
    return not any(_number(turn[key]) == MARKS[key] for key in turn if key in MARKS)


def refuse_partial_marks(turn: dict[str, Any], content: Any, field: str) -> None:
    """A reply is trained whole or not at all, so one that asks for less must not pass."""
    parts = []
    for value in (content, *map(turn.get, DETAILS)):
        if isinstance(value, list):
            parts += [part for part in value if isinstance(part, dict)]
    if is_trained(turn) and not all(map(is_trained, parts)):
        raise InputError(
            f"{field} keeps a part of its text out of the loss, and only whole turns can be. "
            'Mark the turn with "weight": 0, or remove the marks on its parts.'
        )


def unheeded(turn: dict[str, Any]) -> Iterator[str]:
    """Notes on the marks that ask for what is not done."""
    for key in turn:
        if key not in MARKS or not is_trained(turn):
            continue
        if turn["role"] != "assistant":
            yield f"mark a turn of the {turn['role']} for training with {key}; only the assistant's are trained"
        elif _number(turn[key]) not in (0, 1):
            yield f"have a {key} that is neither 0 nor 1; that turn is trained like any other"


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        value = WORDS.get(value.strip().lower(), value)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
