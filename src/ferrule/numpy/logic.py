"""Elementwise comparisons, tests, operations on bits, and choosing between values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import overload

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX
from ferrule.numpy import complex_order
from ferrule.numpy.arguments import SizeLike, numpy_function
from ferrule.numpy.arithmetic import absolute, add, imag, multiply, subtract
from ferrule.numpy.conversion import Operand, as_operand, cast, to_array
from ferrule.numpy.occurrences import nonzero
from ferrule.numpy.promotion import align, common_dtype, promote, promote_inexact
from ferrule.numpy.ufuncs import BinaryUfunc, binary, binary_ufunc, unary

_UINT64 = np.dtype(np.uint64)


def _is_integer(x: Operand) -> bool:
    return x.dtype.kind in "biu" if isinstance(x, Array) else not isinstance(x, (float, complex))


def _compare_integers(compare: Callable[..., Array], x: Operand, y: Operand) -> Array:
    """Exact, even where no dtype holds both operands."""
    if isinstance(x, int) and isinstance(y, int):
        return compare(prims.scalar((x > y) - (x < y), INDEX), 0)
    if isinstance(x, int):
        return _compare_integers(lambda a, b: compare(b, a), y, x)
    x = to_array(x)
    if isinstance(y, int):
        limits = np.iinfo(INDEX if x.dtype == BOOL else x.dtype)
        if limits.min <= y <= limits.max:
            return compare(*promote(x, y))
        return prims.broadcast_to(_compare_integers(compare, 0, y), x.shape)
    x, y = align([x, to_array(y)])
    if x.dtype == y.dtype:
        return compare(x, y)
    if common_dtype(x, y).kind != "f":
        return compare(*promote(x, y))
    # uint64 meets a signed dtype, whose negative values lie below all of the other's.
    signed, if_negative = (x, (-1, 0)) if x.dtype.kind == "i" else (y, (0, -1))
    as_unsigned = compare(cast(x, _UINT64), cast(y, _UINT64))
    return prims.select(prims.lt(signed, 0), _compare_integers(compare, *if_negative), as_unsigned)


def _comparison(
    name: str, compare: Callable[..., Array], of_complex: Callable[..., Array] | None = None
) -> BinaryUfunc:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        x, y = as_operand(x1), as_operand(x2)
        if _is_integer(x) and _is_integer(y):
            return _compare_integers(compare, x, y)
        return (of_complex or compare)(*align(promote(x, y)))

    return binary_ufunc(function, name)


equal = _comparison("equal", prims.eq)
not_equal = _comparison("not_equal", prims.ne)
less = _comparison("less", prims.lt, complex_order.lt)
less_equal = _comparison("less_equal", prims.le, complex_order.le)
greater = _comparison("greater", prims.gt, complex_order.gt)
greater_equal = _comparison("greater_equal", prims.ge, complex_order.ge)

bitwise_and = binary(np.bitwise_and, prims.bitwise_and)
bitwise_or = binary(np.bitwise_or, prims.bitwise_or)
bitwise_xor = binary(np.bitwise_xor, prims.bitwise_xor)
invert = unary(np.invert, prims.bitwise_not)
left_shift = binary(np.left_shift, prims.shift_left)
right_shift = binary(np.right_shift, prims.shift_right)


def _logical(name: str, operation: Callable[..., Array]) -> BinaryUfunc:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        return operation(*align([cast(x1, BOOL), cast(x2, BOOL)]))

    return binary_ufunc(function, name)


logical_and = _logical("logical_and", prims.bitwise_and)
logical_or = _logical("logical_or", prims.bitwise_or)
logical_xor = _logical("logical_xor", prims.bitwise_xor)
logical_not = unary(np.logical_not, lambda x: prims.bitwise_not(cast(x, BOOL)))


def _in_either_part(test: Callable[[Array], Array], x: Array) -> Array:
    if x.dtype.kind == "c":
        return prims.bitwise_or(test(prims.real(x)), test(prims.imag(x)))
    return test(x) if x.dtype.kind == "f" else prims.full(x.shape, False, BOOL)


def _isfinite(x: Array) -> Array:
    if x.dtype.kind == "c":
        return prims.bitwise_and(prims.is_finite(prims.real(x)), prims.is_finite(prims.imag(x)))
    return prims.is_finite(x) if x.dtype.kind == "f" else prims.full(x.shape, True, BOOL)


isfinite = unary(np.isfinite, _isfinite)
isnan = unary(np.isnan, lambda x: _in_either_part(lambda p: prims.ne(p, p), x))
isinf = unary(
    np.isinf, lambda x: _in_either_part(lambda p: prims.eq(prims.absolute(p), math.inf), x)
)
signbit = unary(np.signbit, lambda x: prims.lt(prims.copysign(1, x), 0))


@numpy_function
def isposinf(x: ArrayLike, out: None = None) -> Array:
    """Where a real `x` is plus infinity."""
    return logical_and(isinf(x), logical_not(signbit(x)))


@numpy_function
def isneginf(x: ArrayLike, out: None = None) -> Array:
    """Where a real `x` is minus infinity."""
    return logical_and(isinf(x), signbit(x))


@numpy_function
def isclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-5,
    atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
) -> Array:
    """Where `abs(a - b) <= atol + rtol * abs(b)`, or the two are the same infinity."""
    x, y = promote_inexact(a, b)
    near = less_equal(absolute(subtract(x, y)), add(atol, multiply(rtol, absolute(y))))
    close = logical_or(logical_and(near, isfinite(y)), equal(x, y))
    return logical_or(close, logical_and(isnan(x), isnan(y))) if equal_nan else close


@overload
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Array: ...
@overload
def where(
    condition: ArrayLike, /, *, size: SizeLike | None = None, fill_value: ArrayLike | None = None
) -> tuple[Array, ...]: ...
@numpy_function
def where(
    condition: ArrayLike,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    /,
    *,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Array | tuple[Array, ...]:
    """`x` where `condition` holds and `y` elsewhere; the other side cannot poison a gradient.

    With only a condition, it is `nonzero(condition, size=size, fill_value=fill_value)`.
    """
    if x is None and y is None:
        return nonzero(condition, size=size, fill_value=fill_value)
    if size is not None or fill_value is not None:
        raise ValueError(located("where with x and y keeps their shape. Drop size and fill_value."))
    if x is None or y is None:
        raise ValueError(located("where was given only one of x and y. Give both, or neither."))
    return prims.select(*align([cast(condition, BOOL), *promote(x, y)]))


@numpy_function
def select(
    condlist: Sequence[ArrayLike] | Array,
    choicelist: Sequence[ArrayLike] | Array,
    default: ArrayLike = 0,
) -> Array:
    """The choice that goes with the first condition to hold, or else `default`."""
    if len(condlist) != len(choicelist) or len(condlist) == 0:
        raise ValueError(
            located(
                f"select was given {len(condlist)} conditions and {len(choicelist)} choices. "
                "Give one choice for each condition, and at least one."
            )
        )
    result, *choices = promote(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


@numpy_function
def iscomplex(x: ArrayLike) -> Array:
    """Where the imaginary part is not zero."""
    return not_equal(imag(x), 0)


@numpy_function
def isreal(x: ArrayLike) -> Array:
    """Where the imaginary part is zero."""
    return equal(imag(x), 0)
