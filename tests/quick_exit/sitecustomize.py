"""On the PYTHONPATH of the processes that tests start, except in test_end_to_end.py.

At its exit, Python takes torch's object graph apart, which is a quarter of a tiny run's time. This skips that.
"""

import atexit
import gc
import sys

atexit.register(lambda: "torch" in sys.modules and gc.freeze())
