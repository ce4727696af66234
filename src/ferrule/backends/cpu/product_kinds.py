"""Which of three ways a product is computed. Simplifying and lowering both need to know."""

from __future__ import annotations

import enum
from typing import Any, Protocol

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.ir.buffers import nominal
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, product
from ferrule.core.primitive import Builtin
from ferrule.ops.products import DimensionNumbers, free_axes

_LEAST_SIDE = 5
_LEAST_WORK = 2048
# Past these, the operands leave the cache, and the packing that BLAS does pays for itself.
_MOST_BLOCKED_BYTES = 192 * 1024
_MOST_BLOCKED_SUM = 1024
_MOST_SMALL_SIDE = 32
BLAS_INDEX_LIMIT = 2**31


class Kind(enum.Enum):
    REDUCTION = "a plain sum, which fuses with its neighbours"
    BLOCKED = "a nest that keeps a block of the result in registers"
    BLAS = "a call to gemm"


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


def kind_of(left: Shaped, right: Shaped, numbers: DimensionNumbers) -> Kind:
    m, k, n = map(nominal, sides(left, right, numbers))
    if min(m, k, n) < _LEAST_SIDE or m * k * n < _LEAST_WORK or left.dtype.char not in "fd":
        return Kind.REDUCTION
    last_column = right.shape[free_axes(len(right.shape), 1, numbers)[-1]]
    cached = k * n * left.dtype.itemsize <= _MOST_BLOCKED_BYTES and k <= _MOST_BLOCKED_SUM
    # A small result of a long sum is tiled along the sum instead.
    if (cached or max(m, n) <= _MOST_SMALL_SIDE) and nominal(last_column) >= _LEAST_SIDE:
        return Kind.BLOCKED
    return Kind.BLAS if max(m, k, n) < BLAS_INDEX_LIMIT else Kind.REDUCTION


# The identity, except that the result's last axis is contiguous in memory. As an equation of its
# own, the copy that this may take is hoisted out of loops like any other invariant.
packed_p = Builtin("packed")
packed_p.def_impl(lambda x: x)
packed_p.def_abstract_eval(lambda x: x)


def with_packed_columns(left: Array, right: Array, numbers: DimensionNumbers) -> Array:
    """The same product, with the right operand's columns side by side."""
    summed, batch = numbers
    order = (*batch[1], *summed[1], *free_axes(right.ndim, 1, numbers))
    leading = range(len(batch[1]))
    following = range(len(leading), len(leading) + len(summed[1]))
    right = packed_p(ops.transpose(right, order))
    return ops.dot_general(left, right, (summed[0], following), (batch[0], leading))
