"""The type of an array: its shape and dtype, without its values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ferrule.core.dims import Shape, Size, as_size, product, upper_bound
from ferrule.core.errors import ShapeError
from ferrule.core.source import located

_DTYPES: dict[Any, np.dtype[Any]] = {
    np.dtype(code).newbyteorder(order): np.dtype(code)
    for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905
    for order in ("<", ">")
}

BOOL = np.dtype(np.bool_)
INDEX = np.dtype(np.int64)
OPAQUE = np.dtype(object)  # see `primitives/opaque.py`; users' arrays never have it


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """The native form of a supported dtype."""
    dtype = np.dtype(dtype)
    if dtype not in _DTYPES:
        raise TypeError(
            located(
                f"arrays of dtype {dtype} are not supported. Convert the data to booleans, "
                "integers, or real or complex floats of up to 64 bits a part."
            )
        )
    return _DTYPES[dtype]


def is_inexact(dtype: np.dtype[Any]) -> bool:
    """Whether values of this dtype have derivatives. A stack, which is opaque, has."""
    return dtype.kind in "fcO"


def real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of each part of a complex number; any other dtype itself."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def complex_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The narrowest complex dtype that holds values of `dtype`."""
    return np.promote_types(dtype, np.complex64)


class ShapedArray:
    """A shape, whose sizes may be symbolic, and a dtype."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Iterable[Size], dtype: Any) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype: np.dtype[Any] = dtype if dtype is OPAQUE else as_dtype(dtype)
        for size in self.shape:
            if type(size) is not int or size < 0:
                self.shape = _checked_shape(self.shape)
                break

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ShapedArray):
            return NotImplemented
        return self.shape == other.shape and self.dtype == other.dtype

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"


class Linear(ShapedArray):
    """Stands in a transpose rule for an operand in which the operation is linear."""

    __slots__ = ()


def _checked_shape(shape: Shape) -> Shape:
    shape = tuple(map(as_size, shape))
    if any(upper_bound(size) < 0 for size in shape):
        raise ShapeError(located(f"the shape {shape} has a negative size. Sizes start at 0."))
    return shape
