import os
import subprocess
import sys

import pytest

from helpers import ROOT


@pytest.mark.soak
@pytest.mark.parametrize("target", ["rows", "tables", "settings", "launch"])
def test_every_input_ends_in_a_result_or_a_clear_error(target, tmp_path):
    command = [sys.executable, ROOT / "tests" / "fuzz.py", target, os.environ.get("FUZZ_SECONDS", "600"), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]
    assert [path.read_text() for path in tmp_path.glob("fault-*")] == []
