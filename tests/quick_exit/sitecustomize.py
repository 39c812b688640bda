"""On the PYTHONPATH of the processes that tests start, except in test_end_to_end.py.

At its exit, Python takes torch's object graph apart, which is a quarter of a tiny run's time. This skips that.
"""

import atexit
import gc
import os
import sys


@atexit.register
def leave_quickly():
    if "torch" in sys.modules:
        gc.freeze()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Triton's bindings would now list their objects as leaked
