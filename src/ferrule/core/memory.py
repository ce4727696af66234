"""Refusing what cannot fit in memory, before the system grants it and later kills the process."""

from __future__ import annotations

import ctypes
import math
from typing import Any, Protocol

import numpy as np

from ferrule.core.dims import Shape
from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.system.memory import memory_limit

# Indices are int64, with room for the sums that loops and strides make of them.
MOST_ELEMENTS = 2**62
# No limit is looked up for less than this, since Python itself takes as much.
NEGLIGIBLE_BYTES = 2**25


class _Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


def array_bytes(type: _Shaped) -> int:
    """Of a type with no symbolic size."""
    return math.prod(type.shape, start=type.dtype.itemsize)  # type: ignore[return-value]


def require_memory(size: int, what: str) -> None:
    """Raise `MemoryError` if `what` needs more bytes than this process could ever have."""
    if size > NEGLIGIBLE_BYTES and size > (limit := memory_limit()):
        raise MemoryError(
            located(
                f"{what} needs {_in_units(size)}, but this process may use only "
                f"{_in_units(limit)}. Work on pieces with lax.map, or use checkpoint for a "
                "gradient; jit stores no array that is only reduced."
            )
        )


def require_room_for(*arrays: _Shaped) -> None:
    """For NumPy arrays that are about to be copied, or types with no symbolic size."""
    for x in arrays:
        if (size := array_bytes(x)) > NEGLIGIBLE_BYTES:
            require_memory(size, f"the array {ShapedArray(x.shape, x.dtype)}")


def require_countable(elements: int, what: str) -> None:
    if elements > MOST_ELEMENTS:
        raise MemoryError(
            located(f"{what} is too large to index with int64. Check its shape, or work on pieces.")
        )


def _in_units(size: float) -> str:
    if size >= 2**70:
        return f"over 2**{int(size).bit_length() - 1} bytes"
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


# NumPy reads only as much of this as the shape says.
_AnyMemory: Any = ctypes.c_char * 2**48


def array_at(address: int | None, type: ShapedArray) -> np.ndarray:
    """A view of native memory, which the caller keeps alive. An empty array needs no address."""
    shape = tuple(map(int, type.shape))
    if not address:
        return np.empty(shape, type.dtype)
    return np.ndarray(shape, type.dtype, _AnyMemory.from_address(address))
