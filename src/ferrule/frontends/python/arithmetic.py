"""Operators on numbers and arrays, with Python's rules for its own numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError, located, require
from ferrule.extend import Dim, staging
from ferrule.frontends.cells import Slot
from ferrule.frontends.python import masks, mixed
from ferrule.frontends.python.arrays import View, fresh
from ferrule.frontends.python.catching import raise_unless
from ferrule.frontends.python.effects import kept_if_tried
from ferrule.frontends.python.lists import is_scalar
from ferrule.frontends.python.products import hoisted
from ferrule.frontends.python.state import this_run
from ferrule.frontends.python.values import is_traced, leaves, on_mixed, plain, views_in

COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}  # reflected
_DIVIDING = ("truediv", "floordiv", "mod")
_BY_ZERO = "a Python number is divided by zero."
_LOGICAL = {"and", "or", "xor", *COMPARISONS}


def function_of(name: str) -> Callable[..., Any]:
    return getattr(operator, f"__{name}__")


def weak(x: object) -> Array:
    """`x`, standing for a Python number."""
    return staging.with_weak(xp.asarray(x), True)  # type: ignore[arg-type]


def is_python_number(x: object) -> bool:
    if isinstance(x, Array):
        return x.weak
    return isinstance(x, (int, float, complex, Dim)) and not isinstance(x, np.generic)


def apply(name: str, *operands: Any) -> Any:
    """The operator `name`. An operand may be a list or a tuple if another is an array."""
    function = function_of(name)
    is_ordered = name == "matmul" or all(view.is_ordered for view in views_in(operands))
    if not is_traced(operands):
        return fresh(function(*plain(operands)), is_ordered)
    if all(isinstance(x, (int, np.integer, Dim)) for x in operands):
        if name not in COMPARISONS:
            return function(*operands)
        try:  # Ferrule's own == compares the forms of sizes
            return _compared_sizes(name, *operands)
        except ConcretizationError:
            operands = tuple(map(weak, operands))
    this_run().count_operation()
    if name == "matmul" and (product := hoisted(operands)) is not None:
        return fresh(product)
    values = [xp.asarray(x) if isinstance(x, np.generic) else x for x in plain(operands, True)]
    if any(map(mixed.is_mixed, leaves(values))):
        values = [_as_operand(x) for x in values]
    if name in _DIVIDING and this_run().checks_domains and all(map(is_scalar, values)):
        raise_unless(lambda: _can_divide(*values), ZeroDivisionError, _BY_ZERO)
    compute, is_alike = functools.partial(_computed, name), functools.partial(_is_alike, name)
    return fresh(mixed.by_types(compute, values, is_alike), is_ordered)


def _can_divide(a: Any, b: Any) -> Any:
    """NumPy's numbers give inf or NaN where Python's raise."""
    is_numpys = [mixed.asked(lambda number: isinstance(number, np.generic), x) for x in (a, b)]
    return (
        True
        if any(x is True for x in is_numpys)
        else xp.any(xp.asarray([*is_numpys, xp.not_equal(b, 0)]))
    )


def _as_operand(x: Any) -> Any:
    return on_mixed(xp.asarray, [x], {}) if isinstance(x, (list, tuple, range)) else x


def _computed(name: str, *values: Any) -> Any:
    function = function_of(name)
    if not is_traced(values):
        return function(*values)
    if all(map(is_python_number, values)):
        return _as_python(name, [weak(x) if isinstance(x, Dim) else x for x in values])
    return function(*values) if name == "matmul" else masks.elementwise(function, *values)


def _is_alike(name: str, type: mixed.Type, usual: mixed.Type) -> bool:
    if name in COMPARISONS and type.dtype.kind in "biu":
        return True
    is_total = name in _LOGICAL or (type.dtype.kind in "fc" and name not in (*_DIVIDING, "pow"))
    return type.dtype == usual.dtype and (is_total or not type.weak)


def _compared_sizes(name: str, a: Any, b: Any) -> bool:
    if name in ("eq", "ne"):
        return (a <= b and a >= b) == (name == "eq")
    return function_of(name)(a, b)


def _as_python(name: str, operands: list[Any]) -> Array:
    """For Python's numbers, which raise where NumPy's give NaN, and count True as 1."""
    if name not in _LOGICAL:
        operands = [
            weak(x.astype(int)) if _kind(x) == "b" and is_traced(x) else x for x in operands
        ]
    result, last = function_of(name)(*operands), operands[-1]
    if result.dtype.kind not in "fc":
        return result
    if name in _DIVIDING:
        return checked(result, last != 0, _BY_ZERO, ZeroDivisionError)
    if name == "pow" and not (isinstance(last, (int, float)) and last >= 0 and last % 1 == 0):
        is_sound = xp.isfinite(result) | ~(xp.isfinite(operands[0]) & xp.isfinite(last))
        message = "this power of Python numbers is no finite real number."
        return kept_if_tried(checked(result, is_sound, message))
    return result


def _kind(x: Any) -> str:
    return Slot.of(x).type.dtype.kind


def checked(x: Array, holds: Any, message: str, error: type[Exception] = ValueError) -> Array:
    """The Python number `x`, unless Python would have raised for it."""
    if holds is True or not this_run().checks_domains:
        return weak(x)
    message += " Guard it with `if`, or use NumPy, which gives inf or NaN."
    if holds is False:
        raise error(located(message))
    return weak(require(x, holds, message, error))


def apply_in_place(name: str, target: View, value: object) -> None:
    result = plain(apply(name, target, value))
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(
            located(
                f"a result of dtype {result.dtype} cannot be written in place to an array of "
                f"{target.dtype}. Make the array with dtype={result.dtype}."
            )
        )
    if result.ndim > target.ndim:
        raise ValueError(
            located(f"a result of shape {result.shape} does not fit in place in {target.shape}.")
        )
    target.write((...,), result)
