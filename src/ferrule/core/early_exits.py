"""Counting the functions that ended before they could finish what they had started.

Native code has no hook for that, so it compares the count with what it was at the start.
"""

import ctypes

count = ctypes.c_int64()


def note() -> None:
    count.value += 1
