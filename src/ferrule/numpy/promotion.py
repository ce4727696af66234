"""Bringing operands to one dtype and one shape, by NumPy 2's rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Dim, Shape, Size
from ferrule.core.source import located
from ferrule.core.types import BOOL, as_dtype, is_inexact
from ferrule.numpy.conversion import Operand, as_operand, cast
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import conformed, is_symbolic, reconciled

# What promotion sees of an operand: its dtype or, if it is weak, `int`, `float` or `complex`.
Precision: TypeAlias = np.dtype[Any] | type

FLOAT64, UINT64 = np.dtype(np.float64), np.dtype(np.uint64)
_WEAK: dict[str, Precision] = {"b": BOOL, "i": int, "u": int, "f": float, "c": complex}


def precision_of(x: Operand) -> Precision:
    if isinstance(x, Array):
        return _WEAK[x.type.dtype.kind] if x.weak else x.type.dtype
    if isinstance(x, bool):
        return BOOL
    return int if isinstance(x, (int, Dim)) else float if isinstance(x, float) else complex


def common_dtype(*operands: Operand) -> np.dtype[Any]:
    # NumPy takes a Python number as weak, but its type as strong.
    precisions = [p() if isinstance(p, type) else p for p in map(precision_of, operands)]
    return as_dtype(np.result_type(*precisions))


def promote(*values: ArrayLike) -> list[Array]:
    """`values` as arrays of their common dtype."""
    operands = list(map(as_operand, values))
    dtype = common_dtype(*operands)
    return [cast(x, dtype) for x in operands]


def inexact_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a mean or a quotient of such values."""
    return dtype if is_inexact(dtype) else FLOAT64


def promote_inexact(*values: ArrayLike) -> list[Array]:
    """As `promote`, with integers and booleans becoming float64."""
    operands = list(map(as_operand, values))
    dtype = inexact_dtype(common_dtype(*operands))
    return [cast(x, dtype) for x in operands]


# `typed`, since a dtype compares equal to the Python type that names it.
@functools.lru_cache(maxsize=None, typed=True)
def ufunc_dtypes(ufunc: np.ufunc, *precisions: Precision) -> tuple[np.dtype[Any], ...]:
    """The dtypes to which NumPy's `ufunc` converts its operands."""
    if all(isinstance(p, type) for p in precisions):
        precisions = tuple(map(np.dtype, precisions))
    try:
        dtypes = ufunc.resolve_dtypes((*precisions, *[None] * ufunc.nout))
    except TypeError:
        found = " and ".join(getattr(p, "__name__", str(p)) for p in precisions)
        raise TypeError(
            located(f"{ufunc.__name__} is not defined for {found}. Convert with astype().")
        ) from None
    return tuple(map(as_dtype, dtypes[: ufunc.nin]))


def common_shape(*shapes: Shape) -> Shape:
    """The shape to which all of `shapes` broadcast."""
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise shape_error(
                    f"the shapes {' and '.join(map(str, shapes))} do not broadcast together: "
                    f"{result[axis]} meets {size}. Lined up from the last axis, sizes must be "
                    "equal or 1; add an axis with x[:, None] or reshape one operand."
                )
    return tuple(result)


def align(arrays: Sequence[Array]) -> Sequence[Array]:
    """`arrays` in one shape. Scalars stay, since elementwise primitives take them as they are."""
    shapes = [x.type.shape for x in arrays if x.type.shape]
    if len(shapes) < 2 or shapes.count(shapes[0]) == len(shapes):
        return arrays
    if is_symbolic(*shapes):
        arrays = reconciled(arrays, broadcasting=True)
    shape = common_shape(*(x.shape for x in arrays))
    return [prims.broadcast_to(x, shape) if x.shape else x for x in arrays]


def stretch(x: Array, shape: Shape) -> Array:
    """`x` broadcast to `shape`, with an error in the user's terms."""
    if x.ndim > len(shape):
        raise shape_error(
            f"an array of shape {x.shape} cannot be broadcast to {shape}, which has fewer axes. "
            "Index or reshape it first."
        )
    if is_symbolic(x.shape, shape):
        x = conformed(x, shape, broadcasting=True)
    return prims.broadcast_to(x, shape)
