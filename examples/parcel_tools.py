"""The tool for examples/tools.yaml. Its type hints and its docstring tell the model how to call it."""

import random

CITIES = ["Paris", "Rome", "Oslo", "Cairo", "Lima", "Tokyo", "Madrid", "Dublin"]


def locate(parcel: int):  # type: ignore[no-untyped-def]  # a return type would lengthen every prompt
    """Finds a parcel.

    Args:
        parcel: Its number.
    """
    return random.Random(parcel).choice(CITIES)  # nothing in the number gives it away
