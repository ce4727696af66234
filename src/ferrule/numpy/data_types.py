"""Questions about dtypes, which may be asked of arrays and of traced values too."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ferrule.core.array import Array, ArrayLike, is_python_scalar
from ferrule.core.dims import Dim
from ferrule.core.types import ShapedArray, as_dtype
from ferrule.numpy.conversion import Operand, to_array
from ferrule.numpy.promotion import common_dtype

Typed: TypeAlias = DTypeLike | Array | ShapedArray | np.ndarray | np.generic  # has or is a dtype
Kind: TypeAlias = DTypeLike | tuple[DTypeLike, ...]


def _dtype_of(x: object) -> np.dtype[Any]:
    return as_dtype(x.dtype if isinstance(x, (Array, ShapedArray, np.ndarray, np.generic)) else x)


def _stand_in(x: DTypeLike | ArrayLike | ShapedArray) -> Operand:
    if isinstance(x, (Array, Dim)) or is_python_scalar(x):
        return x
    return to_array(np.zeros((), _dtype_of(x)))


def result_type(*arrays_and_dtypes: DTypeLike | ArrayLike | ShapedArray) -> np.dtype[Any]:
    """The dtype to which these arrays, numbers and dtypes promote."""
    return common_dtype(*map(_stand_in, arrays_and_dtypes))


def can_cast(
    from_: Typed,
    to: DTypeLike,
    casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "safe",
) -> bool:
    """Whether the rule `casting` lets one dtype be converted to the other."""
    return np.can_cast(_dtype_of(from_), to, casting)


class FloatLimits:
    """NumPy's `finfo`, whose numbers are Python's, as the array API standard asks."""

    bits: int
    eps: float
    epsneg: float
    iexp: int
    machep: int
    max: float
    maxexp: int
    min: float
    minexp: int
    negep: int
    nexp: int
    nmant: int
    precision: int
    resolution: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float

    def __init__(self, dtype: np.dtype[Any]) -> None:
        limits = np.finfo(dtype)
        self.dtype, self._text = limits.dtype, repr(limits)
        for name in FloatLimits.__annotations__:
            setattr(self, name, np.asarray(getattr(limits, name)).item())

    def __repr__(self) -> str:
        return self._text


def finfo(dtype: Typed) -> FloatLimits:
    """The limits of a floating dtype, or of an array's."""
    return FloatLimits(_dtype_of(dtype))


def iinfo(int_type: Typed) -> np.iinfo[Any]:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(int_type))


def iscomplexobj(x: ArrayLike) -> bool:
    """Whether the dtype of `x` is complex."""
    return to_array(x).dtype.kind == "c"


def isrealobj(x: ArrayLike) -> bool:
    """Whether the dtype of `x` is anything but complex."""
    return not iscomplexobj(x)


def isdtype(dtype: DTypeLike, kind: Kind) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "real floating", or a tuple of those."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return np.isdtype(
        np.dtype(dtype), tuple(k if isinstance(k, str) else np.dtype(k) for k in kinds)
    )


def isscalar(element: object) -> bool:
    """Whether `element` is a number, or an `Array` with no axes."""
    if isinstance(element, Array):
        return not element.shape
    return isinstance(element, Dim) or np.isscalar(element)


def iterable(y: object) -> bool:
    """Whether `y` can be looped over."""
    return bool(y.shape) if isinstance(y, Array) else np.iterable(y)
