"""This is float32 arithmetic, done in doubles."""

import ctypes

FLOAT32_MAX = (2 - 2**-23) * 2**127
SMALLEST_NORMAL = 2.0**-126


def float32(value: float) -> float:
    """Returns the nearest float32, held in a double."""
    return ctypes.c_float(value).value
