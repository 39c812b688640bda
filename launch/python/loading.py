"""`loratrain.load`: a run's result, an adapter or a model, ready to answer."""

import os
from typing import TYPE_CHECKING, Any

from loratrain import InputError, user_path
from loratrain.launch.python import process
from loratrain.launch.python.call import CallReader

if TYPE_CHECKING:
    from loratrain.launch.python.model import Model


def load(folder: str | os.PathLike[str] | None = None, **keys: Any) -> "Model":
    """A model with `generate` and `predict`, whole on one device.

    `folder` is a run, a checkpoint, an adapter or a merged model. For a base from the Hub, give model={"name": ...}.
    `keys` are as in `fit`, and as for `loratrain generate`: device, precision, quant, batch_size, max_tokens and so on.
    """
    if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
        raise InputError(f"load takes a folder's path, not {folder!r:.60}. For what fit returned, give its .folder.")
    with process.borrowed(), CallReader() as reader:
        from loratrain.launch.python import model, torch_state

        call = reader.read(keys)
        with torch_state.borrowed(), call.present() as beside:
            return model.Model.loaded(None if folder is None else str(user_path(os.fspath(folder))), call.argv, beside)
