"""`dot_general`, of which every matrix, vector and tensor product is a case.

`dimension_numbers` is `((left_summed, right_summed), (left_batch, right_batch))`. The result has
the batch axes, then the left operand's free axes, then the right's. An optional `precision` lets a
device round single-precision operands to fewer bits, in the product and in its derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from ferrule.core.array import Array
from ferrule.core.primitive import Axes, Builtin, Operands, Tangents
from ferrule.core.types import Linear, ShapedArray
from ferrule.primitives.broadcasting import accurate_sum
from ferrule.primitives.checks import require_axes, require_same_dtype, shape_error
from ferrule.primitives.elementwise import add_any, not_linear
from ferrule.primitives.shapes import inverse_permutation, past_batch, transpose

AxisPairs: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
DimensionNumbers: TypeAlias = tuple[AxisPairs, AxisPairs]
# Less than full precision, which is None.
Rounding: TypeAlias = Literal["default", "high"] | None

dot_general_p = Builtin("dot_general")

_BLOCK = 4096  # the terms of a long eager product that are summed at a time
# Along contiguous memory BLAS keeps dozens of partial sums, so a block can be longer.
_CONTIGUOUS_BLOCK = 2**15
# BLAS itself takes a product of two wider matrices in blocks, for the sake of the caches.
_WIDEST_BLOCKED = 8


def dot_general(
    left: Array,
    right: Array,
    summed: Sequence[Sequence[int]],
    batch: Sequence[Sequence[int]] = ((), ()),
    precision: Rounding = None,
) -> Array:
    numbers = tuple(map(tuple, summed)), tuple(map(tuple, batch))
    return dot_general_p(left, right, dimension_numbers=numbers, **rounding(left, precision))


def rounding(x: Array, precision: Rounding) -> dict[str, Rounding]:
    """The parameter of a product of `x`, which is left out where it could change nothing."""
    return {"precision": precision} if precision and x.dtype.char in "fF" else {}


def free_axes(rank: int, side: int, dimension_numbers: DimensionNumbers) -> list[int]:
    """The axes of the left (0) or right (1) operand that are neither summed nor batched."""
    summed, batch = dimension_numbers
    return [axis for axis in range(rank) if axis not in summed[side] + batch[side]]


@dot_general_p.def_impl
def _dot(
    left: np.ndarray,
    right: np.ndarray,
    *,
    dimension_numbers: DimensionNumbers,
    precision: Rounding = None,
) -> np.ndarray:
    def as_matrices(x: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

    summed, batch = dimension_numbers
    rows, columns = (free_axes(x.ndim, i, dimension_numbers) for i, x in enumerate((left, right)))
    a = as_matrices(left, batch[0], rows, summed[0])
    b = as_matrices(right, batch[1], summed[1], columns)
    shape = [left.shape[axis] for axis in (*batch[0], *rows)] + [right.shape[c] for c in columns]
    return _matmul(a, b).reshape(shape)


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NumPy's, but a long product is summed in blocks, so that rounding errors do not pile up."""
    (batch, rows, terms), columns, dtype = a.shape, b.shape[2], a.dtype
    if terms <= 4 * _BLOCK or dtype.kind not in "fc" or min(rows, columns) > _WIDEST_BLOCKED:
        return np.matmul(a, b)
    block = _CONTIGUOUS_BLOCK if a.strides[2] == b.strides[1] == a.itemsize else _BLOCK
    if terms <= 4 * block:
        return np.matmul(a, b)
    if dtype == np.float16:  # the sum of a block may not fit, though the total does
        a, b = a.astype(np.float32), b.astype(np.float32)
    count, rest = divmod(terms, block)
    left = a[:, :, rest:].reshape(batch, rows, count, block).swapaxes(1, 2)
    right = b[:, rest:].reshape(batch, count, block, columns)
    total = accurate_sum(left @ right, (1,)) + a[:, :, :rest] @ b[:, :rest]
    return total.astype(dtype, copy=False)


@dot_general_p.def_abstract_eval
def _dot_type(
    left: ShapedArray,
    right: ShapedArray,
    *,
    dimension_numbers: DimensionNumbers,
    precision: Rounding = None,
) -> ShapedArray:
    summed, batch = dimension_numbers
    require_same_dtype("dot_general", (left, right))
    require_axes("dot_general", left, summed[0] + batch[0])
    require_axes("dot_general", right, summed[1] + batch[1])
    for ours, theirs in dimension_numbers:
        if [left.shape[axis] for axis in ours] != [right.shape[axis] for axis in theirs]:
            raise shape_error(
                f"arrays of shapes {left.shape} and {right.shape} cannot be multiplied: the axes "
                f"{ours} of the first and {theirs} of the second must have equal sizes. "
                "Transpose or reshape one of them."
            )
    rows, columns = (free_axes(x.ndim, i, dimension_numbers) for i, x in enumerate((left, right)))
    shape = [left.shape[axis] for axis in (*batch[0], *rows)] + [right.shape[c] for c in columns]
    return ShapedArray(shape, left.dtype)


def _dot_jvp(
    primals: Operands,
    tangents: Tangents,
    *,
    dimension_numbers: DimensionNumbers,
    precision: Rounding = None,
) -> tuple[Array, Array]:
    left, right = primals
    out = dot_general(left, right, *dimension_numbers, precision)
    terms = [
        dot_general(a, b, *dimension_numbers, precision)
        for a, b in ((tangents[0], right), (left, tangents[1]))
        if a is not None and b is not None
    ]
    return out, reduce(add_any, terms)


dot_general_p.def_jvp(_dot_jvp, symbolic_zeros=True)


@dot_general_p.def_transpose
def _dot_transpose(
    cotangent: Array,
    *operands: Array | Linear,
    dimension_numbers: DimensionNumbers,
    precision: Rounding = None,
) -> tuple[Array | None, Array | None]:
    side = 0 if isinstance(operands[0], Linear) else 1
    known = operands[1 - side]
    if isinstance(known, Linear):
        raise not_linear("a product")
    summed, batch = dimension_numbers
    free = [free_axes(x.ndim, i, dimension_numbers) for i, x in enumerate(operands)]
    # The operand's summed axes come back in the order that the known operand holds them.
    restored = [ours for _, ours in sorted(zip(summed[1 - side], summed[side], strict=True))]
    leading = range(len(batch[0]))
    first_right = len(leading) + len(free[0])
    if side == 0:
        pairs = range(first_right, cotangent.ndim), free[1]
        result = dot_general(cotangent, known, pairs, (leading, batch[1]), precision)
        return transpose(result, inverse_permutation([*batch[0], *free[0], *restored])), None
    rows = free[0], range(len(leading), first_right)
    result = dot_general(known, cotangent, rows, (batch[0], leading), precision)
    return None, transpose(result, inverse_permutation([*batch[1], *restored, *free[1]]))


@dot_general_p.def_batching
def _dot_batch(
    operands: Operands,
    axes: Axes,
    *,
    dimension_numbers: DimensionNumbers,
    precision: Rounding = None,
) -> tuple[Array, int]:
    def moved(pairs: AxisPairs) -> AxisPairs:
        ours, theirs = (
            side if axis is None else past_batch(side, axis)
            for side, axis in zip(pairs, axes, strict=True)
        )
        return ours, theirs

    left, right = operands
    summed, batch = map(moved, dimension_numbers)
    if axes[0] is not None and axes[1] is not None:
        batch = (axes[0], *batch[0]), (axes[1], *batch[1])
        return dot_general(left, right, summed, batch, precision), 0
    # A batch on one side only is one more free axis of that side.
    free = [(i, a) for i, x in enumerate(operands) for a in free_axes(x.ndim, i, (summed, batch))]
    position = next(n for n, (side, axis) in enumerate(free) if axis == axes[side])
    return dot_general(left, right, summed, batch, precision), len(batch[0]) + position
