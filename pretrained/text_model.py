"""An adapter's names for the text model, which differ between a class with a tower and one without."""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from loratrain import InputError
from loratrain.families import Settings
from loratrain.pretrained.names import PEFT_ENDINGS, PEFT_PREFIX, SCORE
from loratrain.pretrained.parameters import holder
from loratrain.pretrained.tables import HEAD_KEY
from loratrain.pretrained.targets import lineage

# Where transformers has the text model: beside a tower, beside one before version 4.52, and alone.
PLACES = ("model.language_model.", "model.text_model.", "language_model.model.", "model.")
NAME_LISTS = ("modules_to_save", "target_parameters")
BY_NAME = ("rank_pattern", "alpha_pattern", "trainable_token_indices")


def for_this_class(
    settings: Settings,
    weights: dict[str, Tensor],
    modules: Mapping[str, nn.Module],
    source: str,
    warn: Callable[[str], None],
) -> tuple[Settings, dict[str, Tensor]]:
    """adapter_config.json and the adapter's tensors, with the text model where `modules` have it."""
    place = next((place for place in PLACES if f"{place}embed_tokens" in modules), None)
    if place is None:
        return settings, weights
    known = {outer for name in modules for outer in lineage(name)}
    moved = functools.partial(_moved, place, known)

    settings = dict(settings)
    for key in NAME_LISTS:
        settings[key] = [moved(name) for name in settings.get(key) or []]
    for key in BY_NAME:
        if isinstance(settings.get(key), dict):
            settings[key] = {moved(name): value for name, value in settings[key].items()}
    weights = {_moved_key(key, place, known): values for key, values in weights.items()}
    return settings, weights if place == PLACES[-1] else _without_tower(weights, place, known, source, warn)


def _moved(place: str, known: set[str], name: str) -> str:
    for other in PLACES:
        rest = name.removeprefix(other)
        if rest != name and place + rest.partition(".")[0] in known:
            return place + rest
    return name


def _moved_key(key: str, place: str, known: set[str]) -> str:
    if not key.startswith(PEFT_PREFIX):
        return key
    return PEFT_PREFIX + _moved(place, known, key.removeprefix(PEFT_PREFIX))


def _without_tower(
    weights: dict[str, Tensor], place: str, known: set[str], source: str, warn: Callable[[str], None]
) -> dict[str, Tensor]:
    """Short target_modules give a tower adapters too. Text alone leaves their B at 0, so they can be left out."""
    of_heads = {key for key in weights if HEAD_KEY.fullmatch(key) or key == PEFT_PREFIX + SCORE}
    names = {key: key.removeprefix(PEFT_PREFIX) for key in weights if key not in of_heads}
    outside = [key for key, name in names.items() if not name.startswith(place) and holder(name) not in known]
    if len(outside) == len(names):  # it is for another model, as will be found
        return weights
    for key in outside:
        goes_by_its_b = ".lora_A." in key or key.endswith(PEFT_ENDINGS["lora_magnitude"])
        if not goes_by_its_b and (".lora_B." not in key or weights[key].any()):
            raise InputError(
                f"{source} has trained the tower ({names[key]}), and only the text model is built here. "
                "Merge it into its base with PEFT, and use that."
            )
    if outside:
        warn(f"{source} has adapters on the tower ({names[outside[0]]}). Their B is 0, so they are left out.")
    return {key: values for key, values in weights.items() if key not in outside}
