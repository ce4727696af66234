"""Making NumPy's elementwise functions out of strict operations.

NumPy's own function of the same name says which dtypes to compute in, so ours cannot differ.
"""

from __future__ import annotations

import typing
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.core.types import BOOL, as_dtype
from ferrule.numpy.arguments import Axis, Function, numpy_function
from ferrule.numpy.conversion import Operand, as_operand, cast, to_array
from ferrule.numpy.promotion import align, precision_of, ufunc_dtypes
from ferrule.numpy.python_integers import keeping_large_integers


class UnaryUfunc(Protocol):
    """What a type checker knows of `sin` and the other elementwise functions of one array."""

    __name__: str

    def __call__(
        self, x: ArrayLike, /, *, dtype: DTypeLike | None = None, where: ArrayLike | None = True
    ) -> Array: ...


class BinaryUfunc(Protocol):
    """The same for functions of two arrays, which `ufunc_methods` gives their methods."""

    __name__: str

    def __call__(
        self,
        x1: ArrayLike,
        x2: ArrayLike,
        /,
        *,
        dtype: DTypeLike | None = None,
        where: ArrayLike | None = True,
    ) -> Array: ...

    def outer(self, A: ArrayLike, B: ArrayLike, /, *, dtype: DTypeLike | None = None) -> Array: ...

    def accumulate(
        self, array: ArrayLike, axis: int = 0, dtype: DTypeLike | None = None
    ) -> Array: ...

    def reduce(
        self,
        array: ArrayLike,
        axis: Axis = 0,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        initial: ArrayLike | None = None,
        where: ArrayLike = True,
    ) -> Array: ...

    def at(self, a: ArrayLike, indices: object, b: ArrayLike, /, *, inplace: bool) -> Array: ...


binary_ufuncs: list[BinaryUfunc] = []


def prepare(ufunc: np.ufunc, *operands: Operand) -> list[Array]:
    """`operands` in the dtypes that `ufunc` computes in."""
    return list(map(cast, operands, ufunc_dtypes(ufunc, *map(precision_of, operands))))


def as_mask(where: ArrayLike | None) -> Array | None:
    """The argument `where=`; None if it leaves nothing out."""
    if where is None or where is True:
        return None
    mask = to_array(where)
    if mask.dtype != BOOL:
        raise TypeError(located(f"where= takes booleans, not {mask.dtype}. Use astype(bool)."))
    return mask


def _for_result(ufunc: np.ufunc, operands: list[Operand], dtype: np.dtype[Any]) -> list[Operand]:
    """`operands` converted so that `ufunc` gives `dtype`."""
    given = (*map(precision_of, operands), *[None] * ufunc.nout)
    signature = (*[None] * ufunc.nin, *[dtype] * ufunc.nout)
    try:
        dtypes = ufunc.resolve_dtypes(given, signature=signature)
    except TypeError:
        raise TypeError(
            located(
                f"{ufunc.__name__} cannot give dtype={dtype} for these operands. "
                "Convert the operands or the result with astype()."
            )
        ) from None
    if dtype == BOOL:  # comparisons are exact, whatever the dtypes
        return operands
    return [to_array(cast(x, as_dtype(each))) for x, each in zip(operands, dtypes, strict=False)]


def elementwise(function: Function) -> Function:
    """As `numpy_function`, with the `dtype=` and `where=` of NumPy's ufunc of the same name."""
    ufunc = getattr(np, function.__name__)

    def with_keywords(
        *values: ArrayLike, dtype: DTypeLike | None = None, where: ArrayLike = True
    ) -> Any:
        operands = list(map(as_operand, values))
        if dtype is not None and len(operands) == ufunc.nin:
            operands = _for_result(ufunc, operands, as_dtype(dtype))
        result = function(*operands)
        if (mask := as_mask(where)) is None:
            return result
        results = result if ufunc.nout > 1 else [result]
        kept = tuple(prims.select(*align([mask, x]), 0) for x in results)
        return kept if ufunc.nout > 1 else kept[0]

    return numpy_function(function, with_keywords)


def _named(function: Callable[..., Array], name: str) -> Callable[..., Array]:
    """A function made by a factory, published as `ferrule.numpy.<name>`."""
    function.__name__ = function.__qualname__ = name
    function.__module__ = "ferrule.numpy"
    function.__doc__ = f"Element by element, what `numpy.{name}` gives."
    return function


def binary_ufunc(
    function: Callable[[ArrayLike, ArrayLike], Array], name: str | None = None
) -> BinaryUfunc:
    """`function` as the ufunc of its name, or of this `name`."""
    ufunc = typing.cast(BinaryUfunc, elementwise(_named(function, name) if name else function))
    binary_ufuncs.append(ufunc)
    return ufunc


def unary(ufunc: np.ufunc, operation: Callable[[Array], Array]) -> UnaryUfunc:
    def function(x: ArrayLike, /) -> Array:
        return operation(*prepare(ufunc, as_operand(x)))

    return elementwise(_named(function, ufunc.__name__))


def binary(ufunc: np.ufunc, operation: Callable[[Array, Array], Array]) -> BinaryUfunc:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        return operation(*align(prepare(ufunc, as_operand(x1), as_operand(x2))))

    return binary_ufunc(keeping_large_integers(ufunc, function), ufunc.__name__)


def only_for(kinds: str, operation: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`operation` on dtypes of these kinds; other values come through as they are."""
    return lambda x: operation(x) if x.dtype.kind in kinds else x
