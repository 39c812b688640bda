"""The README's way from a CSV to llama.cpp, word for word, with the real model."""

import json
import shutil
import subprocess

import pytest
from test_docs import blocks

from helpers import ROOT

pytestmark = [pytest.mark.soak, pytest.mark.services]


def test_three_commands_give_a_scored_model_that_answers_in_llama_cpp():
    (block,) = (block for block in blocks(ROOT / "README.md", "sh") if "llama-cli" in block)
    shutil.copy(ROOT / "examples/orders.csv", ".")
    _, scores, answer = (
        subprocess.check_output(line, shell=True, text=True, stdin=subprocess.DEVNULL) for line in block.splitlines()
    )
    assert json.loads(scores)["against_base"]["exact"]["interval"][0] > 0.5
    assert '"item": "lemonade", "size": "large", "count": 3}' in answer
