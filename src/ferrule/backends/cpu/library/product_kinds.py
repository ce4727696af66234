"""Which products are contractions, and which plain sums. Simplifying and lowering both ask."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.llvm.target import target
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, nominal, product
from ferrule.core.primitive import Builtin
from ferrule.primitives.products import DimensionNumbers, free_axes

_LEAST_SIDE = 5
_LEAST_OPERAND = 200  # elements. Below this, the edges and the calls outweigh the blocking.
JAMMED_ROWS = 4  # that a product in plain loops takes at a time
_MOST_INLINE_OPERAND, _MOST_INLINE_ROWS = 1024, 64


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def sides(left: Shaped, right: Shaped, numbers: DimensionNumbers) -> tuple[Size, Size, Size]:
    """The rows, the length of the sum, and the columns, of each product in the batch."""
    rows, columns = (
        product(x.shape[axis] for axis in free_axes(len(x.shape), side, numbers))
        for side, x in enumerate((left, right))
    )
    return rows, product(left.shape[axis] for axis in numbers[0][0]), columns


def is_contraction(left: Shaped, right: Shaped, numbers: DimensionNumbers) -> bool:
    """Whether it uses each element often enough to repay the call of a kernel."""
    m, k, n = map(nominal, sides(left, right, numbers))
    return min(m, k, n) >= _LEAST_SIDE and k * min(m, n) >= _LEAST_OPERAND


def fits_registers(m: Size, k: Size, n: Size, dtype: np.dtype[Any]) -> bool:
    """Whether it is small, and whole blocks of registers cover its result.

    A kernel would spend a third of its time on its tables, so plain loops do better.
    """
    if not (isinstance(m, int) and isinstance(k, int) and isinstance(n, int) and dtype.kind == "f"):
        return False
    is_whole = m % JAMMED_ROWS == 0 and n * dtype.itemsize % (2 * target().vector_bytes) == 0
    is_small = m <= _MOST_INLINE_ROWS and k * n <= _MOST_INLINE_OPERAND
    return is_whole and is_small and k * min(m, n) >= _LEAST_OPERAND


# The identity, except that the result's last axis is contiguous in memory. As an equation of its
# own, the copy that this may take is hoisted out of loops like any other invariant.
packed_p = Builtin("packed")
packed_p.def_impl(lambda x: x)
packed_p.def_abstract_eval(lambda x: x)


def with_packed_operand(
    left: Array, right: Array, numbers: DimensionNumbers, is_invariant: bool
) -> Array | None:
    """The same product with the right operand's columns last, if that one copy is used often.

    It is, by the steps of a loop in which it `is_invariant`, or by the tiles of a tall product.
    """
    summed, batch = numbers
    if left.dtype.kind == "c" or not is_contraction(left, right, numbers):
        return None
    m, k, n = map(nominal, sides(left, right, numbers))
    is_small = k * n * left.dtype.itemsize <= target().second_cache // 2
    if not is_invariant and (batch[1] or not is_small or m < 4 * max(k, n)):
        return None
    order = [*batch[1], *summed[1], *free_axes(right.ndim, 1, numbers)]
    summed, batch = ((ours, tuple(map(order.index, theirs))) for ours, theirs in numbers)
    return prims.dot_general(left, packed_p(prims.transpose(right, order)), summed, batch)
