"""The base that a result is compared with: its own weights, under the result's tokenizer, quantisation and context."""

import copy
import gc

from loratrain import InputError
from loratrain.config import Model, Quant
from loratrain.plugins import Plugin, Run, _loading
from loratrain.prepare.arguments import expand


def find_base(run: Run) -> Run:
    """Reads no weight."""
    origin = run.origin
    if origin.adapter:
        name, revision = origin.base.name, origin.base.revision
        quant = copy.copy(run.config.quant)
    else:  # a merged model, or one of which all weights were trained
        record = origin.training_record()
        settings = record.get("settings", {})
        if "model" not in settings:
            raise InputError(
                f"--against-base: {origin.base.name} has no adapter and no record of its training, so it has no base. "
                "Name a run folder or an adapter."
            )
        if settings["model"]["name"] is None:
            raise InputError("--against-base: this model was trained from scratch, so it has no base. Leave that out.")
        name, revision = settings["model"]["name"], settings["model"].get("revision")
        quant = Quant(**record.get("quant", settings["quant"]))

    plugins = {key: copy.copy(plugin) for key, plugin in run.config.sections(Plugin).items()}
    try:
        model = Model(name=expand("model.name", name), revision=revision and expand("model.revision", revision))
        model.rope_factor = origin.rope_factor_since_training
        base = _loading.beside(run, model, quant, plugins)
    except InputError as error:
        raise InputError(f"--against-base needs the base, {name}. Put it back there. ({error})") from None
    # With it the base's tables grow by any added tokens, whose rows start as they did in training.
    base.origin.tokenizer = origin.tokenizer
    return base


def swap_in(base: Run, run: Run) -> None:
    """Loads the base in the model's place, so that the two never take memory together."""
    del run.model
    gc.collect()
    _loading.load(base)
    run.model = base.model
    run.architecture = base.architecture
