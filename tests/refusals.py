"""Starts one command line after another in the same ranks, and prints why each is refused before any weight is read."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

train = runpy.run_path(str(Path(__file__).parents[1] / "train.py"))
store = train["meet"]()
InputError = sys.modules["loratrain"].InputError
with mock.patch("loratrain.pretrained.materialise", side_effect=InputError("it was not: the weights were read")):
    for flags in json.loads(Path(sys.argv[1]).read_text()):
        try:
            train["Trainer"](train["join"](train["parse"](flags), store))()
        except InputError as error:
            if train["dist"].get_rank() == 0:
                print(f"Refused: {error}", flush=True)
train["dist"].destroy_process_group()
