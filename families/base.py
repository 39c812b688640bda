"""What a family is, and the table of those that there are."""

import operator
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from loratrain import InputError
from loratrain.model import Architecture

Settings = dict[str, Any]  # the content of a config.json


class Family:
    """Reads one config.json. Most families subclass `Llama`, and override what differs."""

    model_type: ClassVar[str]
    names: ClassVar[Mapping[str, str]]
    """Hugging Face's name for each of our modules: in full, or from its block on if it lies in one."""
    defaults: ClassVar[Settings] = {}
    """What transformers takes for a key that the file lacks."""
    is_registered: ClassVar[bool]  # lets a plugin file hold nothing else

    def __init__(self, config: Settings) -> None:
        self.config = self.defaults | config

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def size(self, key: str) -> int:
        """A whole number. 576.0 and "576" would fail far from here."""
        return operator.index(self.config[key])

    def size_or(self, key: str, default: int) -> int:
        return self.size(key) if self.config.get(key) else default

    def only(self, key: str, *implemented: Any) -> None:
        only(self.config, key, *implemented)


def only(settings: Settings, key: str, *implemented: Any) -> None:
    """Refuses any other value of an option that would change the result."""
    if settings.get(key) is not None and settings[key] not in implemented:
        raise InputError(f"{key} = {settings[key]!r} is not implemented (only {', '.join(map(repr, implemented))})")


FAMILIES: dict[str, type[Family]] = {}  # by model_type
AnyFamily = TypeVar("AnyFamily", bound=type[Family])


def register(family: AnyFamily) -> AnyFamily:
    """A class decorator. A plugin's family takes the place of a built-in one of the same model_type."""
    if "model_type" not in vars(family):
        raise TypeError(f"{family.__name__} needs a model_type of its own, as in its config.json")
    FAMILIES[family.model_type] = family
    family.is_registered = True
    return family


def read_architecture(settings: Settings, name: str) -> Architecture:
    """`name` is the model's, for messages."""
    kind = str(settings.get("model_type"))
    other_way = "Add --plugins transformers, or choose another model."
    if kind not in FAMILIES:
        known = ", ".join(sorted(FAMILIES))
        raise InputError(f"{name} has the architecture {kind!r}; built in are {known}. {other_way}")
    try:
        shape = FAMILIES[kind](settings).architecture()
        shape.block_weights()  # builds the blocks, which read the rest of the config
    except TypeError as error:
        raise InputError(
            f"The config.json of {name} has a value of the wrong type ({error}). "
            "Write sizes as whole numbers without quotes, or download the model again."
        ) from None
    except KeyError as error:
        raise InputError(f"The config.json of {name} lacks {error}. Download or save the model again.") from None
    except InputError as error:
        raise InputError(f"In the config.json of {name}, {error}. {other_way}") from None
    return shape
