"""Traced Python integers, which have Python's values or raise.

They are int64, but one of 2**63 or more, such as a seed, is a uint64. An operator checks its result
when the program runs, unless the ranges of its operands show that it fits.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, as_array, is_weak, with_weak
from ferrule.core.dims import Dim, lower_bound, upper_bound
from ferrule.core.types import INDEX
from ferrule.numpy.conversion import Operand, cast
from ferrule.numpy.promotion import FLOAT64, UINT64
from ferrule.primitives.value_checks import checked
from ferrule.transforms.origins import Range, low_bits, range_of, set_low_bits, set_range

# The low 64 bits of their results follow from those of their operands, whatever the signs.
_BITWISE = {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift}
_WRAPPING = {np.add, np.subtract, np.multiply, np.power, *_BITWISE}
_MODULAR = {"add", "sub", "mul", "neg", "pow", "lshift"}
_DIVIDING = {np.floor_divide, np.remainder, np.right_shift}


def keeping_large_integers(ufunc: np.ufunc, function: Callable[..., Array]) -> Callable[..., Array]:
    """`function`, which computes `ufunc`, extended to such integers."""
    if ufunc not in _WRAPPING | _DIVIDING:
        return function

    @functools.wraps(function)
    def extended(x1: Operand, x2: Operand, /) -> Array:
        if not (_is_large(x1) or _is_large(x2)) or not (_is_integer(x1) and _is_integer(x2)):
            return function(x1, x2)
        widen = cast if ufunc in _DIVIDING else _low_bits
        result = function(*(with_weak(widen(x, UINT64), False) for x in (x1, x2)))
        return prims.convert(result, INDEX) if _fits_int64(ufunc, x1, x2) else result

    return extended


def _is_large(x: Operand) -> bool:
    return isinstance(x, Array) and x.weak and x.dtype == UINT64


def _is_integer(x: Operand) -> bool:
    return isinstance(x, int) or (is_weak(x) and isinstance(x, Array) and x.dtype.kind in "iu")


def _is_small(x: Operand) -> bool:
    return x < 2**63 if isinstance(x, int) else not _is_large(x)


def _low_bits(x: Operand, dtype: np.dtype[Any]) -> Array:
    if isinstance(x, int) and not -(2**63) <= x < 2**64:
        return cast(x, dtype)  # which says that it does not fit
    return prims.convert(as_array(dtype.type(x % 2**64) if isinstance(x, int) else x), dtype)


def _fits_int64(ufunc: np.ufunc, a: Operand, b: Operand) -> bool:
    """Whether the result is back among the usual integers, which may be negative."""
    if ufunc is np.subtract:
        return not _is_small(b)
    if ufunc is np.bitwise_and:
        return any(_is_small(x) and not (isinstance(x, int) and x < 0) for x in (a, b))
    if ufunc is np.remainder:
        return _is_small(a) or (b <= 2**63 if isinstance(b, int) else _is_small(b))
    return ufunc in _DIVIDING and isinstance(b, int) and b >= (1 if ufunc is np.right_shift else 2)


def as_python(name: str, function: Callable[..., Array], *operands: Operand) -> Array:
    """`function`, which is the operator `name`, on what stands for Python numbers."""
    if not all(isinstance(x, (int, Dim)) or as_array(x).dtype.kind in "biu" for x in operands):
        return with_weak(function(*operands), True)
    ranges = list(map(_range, operands))
    first, *rest = operands
    if name in ("and", "mod") and _keeps_low_bits(name, rest[0]):
        first = low_bits(first)  # as in a hash, or a seed's arithmetic
    if name in ("floordiv", "mod") and ranges[1][0] <= 0 <= ranges[1][1]:
        message = "a Python integer is divided by zero. Choose another divisor with where()."
        rest = [
            checked(lambda b: prims.ne(b, 0), message, as_array(*rest), error=ZeroDivisionError)
        ]
    if name in ("lshift", "rshift") and ranges[1][0] < 0:
        message = "a Python integer is shifted by a negative count. Shift it the other way."
        rest = [checked(lambda b: prims.ge(b, 0), message, as_array(*rest))]
    result = wrapped = function(first, *rest)
    if wrapped.dtype.kind in "iu":
        result = _unless_overflowing(name, wrapped, [first, *rest], ranges)
    if name in _MODULAR and result is not wrapped:
        rest = rest if name in ("pow", "lshift") else list(map(low_bits, rest))
        set_low_bits(result, function(low_bits(first), *rest))
    return with_weak(result, True)


def _keeps_low_bits(name: str, right: Operand) -> bool:
    if not isinstance(right, int) or right < 0:
        return False
    return name == "and" or right.bit_count() == 1


def _unless_overflowing(
    name: str, result: Array, operands: Sequence[Operand], ranges: Sequence[Range]
) -> Array:
    limits, known = np.iinfo(result.dtype), _result_range(name, *ranges)
    if known is not None and limits.min <= known[0] and known[1] <= limits.max:
        set_range(result, *known)
        return result
    if name not in _ESTIMATES and (result.dtype != UINT64 or name not in ("or", "xor", "invert")):
        return result
    message = (
        "this result of Python integers does not fit in 64 bits. Make one operand a float, or an "
        "np.uint64 if it is meant to wrap around."
    )
    arrays = map(as_array, operands)
    return checked(functools.partial(_fits, name), message, result, *arrays, error=OverflowError)


def _range(x: Operand) -> Range:
    if isinstance(x, Dim):
        return int(max(lower_bound(x), -(2**63))), int(min(upper_bound(x), 2**63 - 1))
    return (x, x) if isinstance(x, int) else range_of(as_array(x))


def _result_range(name: str, a: Range, b: Range = (0, 0)) -> Range | None:
    """What Python may give for operands in these ranges, if that is easily told."""
    largest = max(map(abs, a))
    if name in ("neg", "pos", "invert"):
        low, high = sorted(map(getattr(operator, name), a))
        return low, high
    if name == "abs":
        return 0, largest
    if name == "mod":
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if name == "and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    if name == "pow" and 0 <= b[0] <= b[1] <= 64:
        return 0 if a[0] >= 0 else -(largest ** b[1]), max(largest ** b[1], 1)
    is_monotonic = (
        name in ("add", "sub", "mul")
        or (name == "floordiv" and not b[0] <= 0 <= b[1])
        or (name in ("lshift", "rshift") and 0 <= b[0] <= b[1] <= 64)
    )
    if not is_monotonic:
        return None
    corners = list(itertools.starmap(getattr(operator, name), itertools.product(a, b)))
    return min(corners), max(corners)


# The operators that can overflow, on floats.
_ESTIMATES: dict[str, Callable[..., Array]] = {
    "add": prims.add,
    "sub": prims.sub,
    "mul": prims.mul,
    "pow": prims.power,
    "neg": prims.neg,
    "abs": prims.absolute,
    "floordiv": prims.div,
    "lshift": lambda a, b: prims.mul(a, prims.power(2.0, prims.minimum(b, 128.0))),
}


def _fits(name: str, result: Array, *operands: Array) -> Array:
    floats = [prims.convert(x, FLOAT64) for x in operands]
    if name in ("or", "xor", "invert"):  # beside a uint64, the result cannot be negative
        return prims.ge(prims.minimum(*floats) if floats[1:] else prims.sub(-1.0, *floats), 0.0)
    # A result that has wrapped around is off by at least 2**64, and the estimate by far less.
    error = prims.absolute(prims.sub(_ESTIMATES[name](*floats), prims.convert(result, FLOAT64)))
    wrong = prims.gt(error, 2.0**62)
    if name not in ("pow", "lshift") and all(x.dtype == INDEX for x in (result, *operands)):
        # This lets the compiler drop the check where it knows the operands to be small.
        small = [side for x in operands for side in (prims.lt(x, 2**31), prims.gt(x, -(2**31)))]
        wrong = prims.bitwise_and(
            prims.bitwise_not(functools.reduce(prims.bitwise_and, small)), wrong
        )
    return prims.bitwise_not(wrong)
