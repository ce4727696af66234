"""Making NumPy's elementwise functions out of strict operations.

NumPy's own function of the same name says which dtypes to compute in, so ours cannot differ.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.numpy.arguments import numpy_function
from ferrule.numpy.conversion import Operand, as_operand, cast
from ferrule.numpy.promotion import align, precision_of, ufunc_dtypes


def prepare(ufunc: np.ufunc, *operands: Operand) -> list[Array]:
    """`operands` in the dtypes that `ufunc` computes in."""
    return list(map(cast, operands, ufunc_dtypes(ufunc, *map(precision_of, operands))))


def named(function: Callable[..., Array], name: str) -> Callable[..., Array]:
    """A function made by a factory, published as `ferrule.numpy.<name>`."""
    function.__name__ = function.__qualname__ = name
    function.__module__ = "ferrule.numpy"
    function.__doc__ = f"Element by element, what `numpy.{name}` gives."
    return numpy_function(function)


def unary(ufunc: np.ufunc, operation: Callable[[Array], Array]) -> Callable[..., Array]:
    def function(x: Any, /) -> Array:
        return operation(*prepare(ufunc, as_operand(x)))

    return named(function, ufunc.__name__)


def binary(ufunc: np.ufunc, operation: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def function(x1: Any, x2: Any, /) -> Array:
        return operation(*align(prepare(ufunc, as_operand(x1), as_operand(x2))))

    return named(function, ufunc.__name__)


def only_for(kinds: str, operation: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`operation` on dtypes of these kinds; other values come through as they are."""
    return lambda x: operation(x) if x.dtype.kind in kinds else x
