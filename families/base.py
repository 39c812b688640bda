"""What a family is, and the table of those that there are."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from loratrain import InputError
from loratrain.model import Architecture
from loratrain.prepare.functions import blame

Settings = dict[str, Any]  # the content of a config.json


class MissingKey(KeyError):
    """The file's fault, as against the family's."""


class WrongType(TypeError):
    """Likewise."""


class _Config(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise MissingKey(key)


class Family:
    """Reads one config.json. Most families subclass `Llama`, and override what differs."""

    model_type: ClassVar[str]
    names: ClassVar[Mapping[str, str]]
    """Hugging Face's name for each of our modules: in full, or from its block on if it lies in one."""
    defaults: ClassVar[Settings] = {}
    """What transformers takes for a key that the file lacks."""
    is_registered: ClassVar[bool]  # lets a plugin file hold nothing else

    def __init__(self, config: Settings) -> None:
        self.config: Settings = _Config(self.defaults | config)

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def size(self, key: str) -> int:
        """A whole number. 576.0 and "576" would fail far from here."""
        value = self.config[key]
        if not isinstance(value, int):
            raise WrongType(f"{key} = {value!r}")
        return value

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
    if kind not in FAMILIES:
        raise InputError(
            f"{name} has the architecture {kind!r}; built in are {', '.join(sorted(FAMILIES))}. "
            "Add --plugins transformers, name a file with its family in --plugins, or choose another model."
        )
    family = FAMILIES[kind]
    try:
        shape = family(settings).architecture()
        shape.largest_block_weights()  # builds the blocks, which read the rest of the config
    except InputError as error:
        other_way = "Add --plugins transformers, or choose another model."
        raise InputError(f"In the config.json of {name}, {error}. {other_way}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(_cause(error, family, name)) from error
    return shape


def _cause(error: Exception, family: type[Family], name: str) -> str:
    is_a_plugins = not family.__module__.startswith("loratrain.")
    if is_a_plugins and not isinstance(error, MissingKey | WrongType):
        file = Path(getattr(sys.modules.get(family.__module__), "__file__", family.__name__))
        return blame(error, file, f"the family fails on the config.json of {name}: ")
    if isinstance(error, KeyError):
        return f"The config.json of {name} lacks {error}. Download or save the model again."
    return (
        f"The config.json of {name} has a value of the wrong type ({error}). "
        "Write sizes as whole numbers without quotes, or download the model again."
    )
