"""Threefry-2x32 with 20 rounds (Salmon et al., 2011): random bits from a key and a counter."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.core.source import located
from ferrule.primitives.elementwise import Elementwise

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _words(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (x >> 32).astype(np.uint32), x.astype(np.uint32)


def threefry_rounds(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """The cipher on pairs of 32-bit words, which may be NumPy's arrays or Ferrule's."""
    (first, second), (a, b) = key, counter
    schedule = first, second, first ^ second ^ _PARITY
    a, b = a + first, b + second
    for step in range(20):
        turn = _ROTATIONS[step % 8]
        a = a + b
        b = ((b << turn) | (b >> (32 - turn))) ^ a
        if step % 4 == 3:
            injection = step // 4 + 1
            a = a + schedule[injection % 3]
            b = b + schedule[(injection + 1) % 3] + injection
    return a, b


def _threefry(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    high, low = threefry_rounds(_words(key), _words(counter))
    return (high.astype(np.uint64) << 32) | low


def _only_64_bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype != np.uint64:
        raise TypeError(located(f"threefry takes uint64, not {dtype}. Convert with astype()."))
    return dtype


# Each operand and the result hold the cipher's two words, the first in the high half.
threefry = Elementwise("threefry", _threefry, "u", None, None, result=_only_64_bits)
