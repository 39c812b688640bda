"""Trains one command line after another in the same ranks, which saves a launch for each."""

import gc
import json
import runpy
import sys
from pathlib import Path

train = runpy.run_path(str(Path(__file__).parents[1] / "train.py"))
store = train["meet"]()
for flags in json.loads(Path(sys.argv[1]).read_text()):
    train["Trainer"](train["join"](train["parse"](flags), store))()
    gc.freeze()  # so that later collections skip all that it imported
    if "--compile.mode" in flags:  # or after a few models it would give up, silently
        train["torch"].compiler.reset()
train["dist"].destroy_process_group()
