"""What a family is, and the table of those that there are."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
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


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a model's files differ from its names in memory. `Family` describes the fields."""

    renamed: Mapping[str, str]
    one_per_expert: Mapping[str, Sequence[str]]
    unused: Sequence[str]
    vocabulary_keys: Sequence[str]


class Family:
    """Reads one config.json. Most families subclass `Llama`, and override what differs."""

    model_type: ClassVar[str]
    names: ClassVar[Mapping[str, str]]
    """Hugging Face's name for each of our modules: in full, or from its block on if it lies in one.

    These are transformers' names in memory, which PEFT uses too. A single weight or buffer can be named likewise.
    """
    renamed: ClassVar[Mapping[str, str]] = {}
    """Where files may spell a key otherwise: a regular expression, and what takes its place in memory."""
    one_per_expert: ClassVar[Mapping[str, Sequence[str]]] = {
        "gate_up_proj": ("gate_proj", "up_proj"),
        "down_proj": ("down_proj",),
    }
    """Files may hold `experts.down_proj` as `experts.0.down_proj.weight` and so on. Parts are joined by rows."""
    unused: ClassVar[Sequence[str]] = ()
    """Regular expressions for keys that files may hold beside our weights. A merged model keeps those tensors."""
    vocabulary_keys: ClassVar[Sequence[str]] = ("vocab_size",)
    """The config's keys that grow when tokens are added."""
    has_classifier_class: ClassVar[bool] = True
    """Whether transformers has a ...ForSequenceClassification for it, which a classifier's export then names."""
    defaults: ClassVar[Settings] = {}
    """What transformers takes for a key that the file lacks."""
    is_registered: ClassVar[bool]  # lets a plugin file hold nothing else

    def __init__(self, config: Settings) -> None:
        self.config: Settings = _Config(self.defaults | config)

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def names_in_layer(self, layer: int) -> Mapping[str, str]:
        """Where this layer's block differs from `names`."""
        return {}

    def read(self) -> Architecture:
        """The architecture, with the names that are particular to a layer."""
        shape = self.architecture()
        particular = {
            f"blocks.{layer}.{ours}": theirs
            for layer in range(shape.layers)
            for ours, theirs in self.names_in_layer(layer).items()
        }
        return dataclasses.replace(shape, names={**(shape.names or {}), **particular}) if particular else shape

    def storage(self) -> Storage:
        return Storage(self.renamed, self.one_per_expert, self.unused, self.vocabulary_keys)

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
        shape = family(settings).read()
        shape.largest_block_weights()  # builds the blocks, which read the rest of the config
    except InputError as error:
        other_way = "Add --plugins transformers, or choose another model."
        raise InputError(f"In the config.json of {name}, {error}. {other_way}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(_cause(error, family, name)) from error
    return shape


def check_extended(shape: Architecture, stored: Settings, name: str) -> None:
    """Refuses --model.rope-factor where it has changed no layer of the model that the `stored` settings describe."""

    def ropes(of: Architecture) -> list[Any]:
        return [getattr(mixer, "rope", None) for mixer in of.mixers]

    if ropes(shape) == ropes(read_architecture(stored, name)):
        raise InputError(
            f"--model.rope-factor changes no layer of {name}: none has a RoPE that it scales. Leave it out."
        )


def read_storage(settings: Settings) -> Storage:
    """For a config that `read_architecture` has accepted."""
    return FAMILIES.get(str(settings.get("model_type")), Family)(settings).storage()


def has_classifier_class(settings: Settings) -> bool:
    """In transformers. True also of a model_type that is not built in."""
    return FAMILIES.get(str(settings.get("model_type")), Family).has_classifier_class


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
