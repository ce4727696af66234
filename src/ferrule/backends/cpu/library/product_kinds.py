"""Which of four ways a product is computed. Simplifying and lowering both need to know."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.cpu.ir.buffers import nominal
from ferrule.backends.llvm.target import target
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, product
from ferrule.core.primitive import Builtin
from ferrule.primitives.products import DimensionNumbers, free_axes

_LEAST_SIDE = 5
_LEAST_WORK = 2048
PANEL_ROW_BYTES = 256
_MOST_SMALL_SIDE = 32
# From here BLAS blocks better, and its threads have enough work to pay for themselves.
_LEAST_BLAS_WORK = 512**3
BLAS_INDEX_LIMIT = 2**31


class Kind(enum.Enum):
    REDUCTION = "a plain sum, which fuses with its neighbours"
    BLOCKED = "a nest that keeps a block of the result in registers"
    PANELS = "the same, on a copy of a few of the right operand's columns at a time"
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
    row_bytes = n * left.dtype.itemsize
    # A small result of a long sum is tiled along the sum instead.
    cached = k * row_bytes <= 3 * target().second_cache // 8 or max(m, n) <= _MOST_SMALL_SIDE
    if cached and nominal(last_column) >= _LEAST_SIDE:
        return Kind.BLOCKED
    is_plain = len(right.shape) == 2 and row_bytes >= 2 * PANEL_ROW_BYTES
    if is_plain and k * PANEL_ROW_BYTES <= target().second_cache and m * k * n < _LEAST_BLAS_WORK:
        return Kind.PANELS
    return Kind.BLAS if max(m, k, n) < BLAS_INDEX_LIMIT else Kind.REDUCTION


# The identity, except that the result's last axis is contiguous in memory. As an equation of its
# own, the copy that this may take is hoisted out of loops like any other invariant.
packed_p = Builtin("packed")
packed_p.def_impl(lambda x: x)
packed_p.def_abstract_eval(lambda x: x)


def with_packed_operand(
    left: Array, right: Array, numbers: DimensionNumbers, is_packed: Sequence[bool]
) -> Array | None:
    """The same product with the operand that its kind streams through laid out to suit.

    That is the right one, with its columns last; or, by panels, the left, with its sum last.
    """
    summed, batch = map(list, numbers)
    kind = kind_of(left, right, numbers)
    if kind not in (Kind.BLOCKED, Kind.PANELS):
        return None
    side, operands = int(kind is Kind.BLOCKED), [left, right]
    free = free_axes(operands[side].ndim, side, numbers)
    order = [*batch[side], *summed[side], *free] if side else [*batch[side], *free, *summed[side]]
    if is_packed[side] and order == sorted(order):
        return None
    operands[side] = packed_p(prims.transpose(operands[side], order))
    for axes in (summed, batch):
        axes[side] = tuple(map(order.index, axes[side]))
    return prims.dot_general(operands[0], operands[1], summed, batch)
