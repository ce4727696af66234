"""Passing a large NumPy array that a function closes over at each call, in place of comparing it.

That is right only if the trace did nothing with the array but hand it to operations: `w.sum()`
leaves a number in the program. The `Observer` tells whether it did.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeGuard

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray, lending
from ferrule.core.trace import active_trace
from ferrule.jitting.observer import current_observer
from ferrule.transforms.stage import Borrowed, StagingTrace

# Comparing an array of this size takes about as long as the rest of a call.
_LEAST_LARGE_BYTES = 64 * 1024


def is_large(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.nbytes >= _LEAST_LARGE_BYTES


def leads_to(arrays: Iterable[int], holders: Mapping[int, set[int]]) -> dict[int, set[int]]:
    """For each object, the `arrays` that it gives access to; all by id."""
    found: dict[int, set[int]] = {}
    for key in arrays:
        pending = [key]
        while pending:
            if key not in (known := found.setdefault(holder := pending.pop(), set())):
                known.add(key)
                pending += holders.get(holder, ())
    return found


class Lender:
    """While it is entered, operations get a `Borrowed` in place of each of some large arrays."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self.arrays = {
            id(x): x
            for x in arrays
            if type(x) in (np.ndarray, np.memmap)
            and (x.flags.forc and x.flags.aligned and x.dtype.isnative and x.dtype.kind in "biufc")
        }
        self._lent: dict[int, Borrowed] = {}

    def __enter__(self) -> Lender:
        self._depth = active_trace.get().depth + 1
        self._token = lending.set(self._lend)
        return self

    def __exit__(self, *exception: object) -> None:
        lending.reset(self._token)

    def settle(self, borrowed: Borrowed, read: set[int]) -> tuple[np.ndarray, Array | np.ndarray]:
        """The user's array, and what each call passes: that, or the values it had."""
        (key,) = (key for key, lent in self._lent.items() if lent is borrowed)
        array = _by_rows(self.arrays[key])
        if key in read or borrowed.was_read or not borrowed.matches(array):
            return self.arrays[key], HostArray(borrowed.values)
        return self.arrays[key], array

    def _lend(self, value: np.ndarray) -> Array | None:
        """What stands for `value` in an operation, if it is one of the arrays or its transpose."""
        if not is_large(value):
            return None
        array = value if id(value) in self.arrays else self._transposed_from(value)
        if array is None or (borrowed := self._borrowed(array)) is None:
            return None
        if observer := current_observer():
            observer.lent(array)
        if value.flags.c_contiguous:
            return borrowed
        return prims.transpose(borrowed, range(value.ndim)[::-1])

    def _transposed_from(self, value: np.ndarray) -> np.ndarray | None:
        layout = value.__array_interface__
        return next((x for x in self.arrays.values() if x.T.__array_interface__ == layout), None)

    def _borrowed(self, array: np.ndarray) -> Borrowed | None:
        trace = active_trace.get()
        while trace.depth > self._depth:
            trace = trace.parent
        if id(array) not in self._lent and isinstance(trace, StagingTrace):
            self._lent[id(array)] = Borrowed(_by_rows(array).copy(), trace)
        elif id(array) not in self._lent or not self._lent[id(array)].matches(_by_rows(array)):
            return None
        return self._lent[id(array)]


def _by_rows(array: np.ndarray) -> np.ndarray:
    """Its memory as compiled code reads it."""
    return np.asarray(array if array.flags.c_contiguous else array.T)
