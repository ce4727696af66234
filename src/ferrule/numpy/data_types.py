"""Questions about dtypes, which may be asked of arrays and of traced values too."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.core.array import Array, is_python_scalar
from ferrule.core.dims import Dim
from ferrule.core.types import ShapedArray, as_dtype
from ferrule.numpy.conversion import as_operand, to_array
from ferrule.numpy.promotion import common_dtype

_LIMITS = """
    bits eps epsneg iexp machep max maxexp min minexp negep nexp nmant precision resolution
    smallest_normal smallest_subnormal tiny
""".split()  # noqa: SIM905


def _dtype_of(x: Any) -> np.dtype[Any]:
    return as_dtype(x.dtype if isinstance(x, (Array, ShapedArray, np.ndarray, np.generic)) else x)


def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    """The dtype to which these arrays, numbers and dtypes promote."""
    operands = [
        x if isinstance(x, (Array, Dim)) or is_python_scalar(x) else np.zeros((), _dtype_of(x))
        for x in arrays_and_dtypes
    ]
    return common_dtype(*map(as_operand, operands))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether the rule `casting` lets one dtype be converted to the other."""
    return np.can_cast(_dtype_of(from_), to, casting)


class _FloatLimits:
    """NumPy's `finfo`, whose numbers are Python's, as the array API standard asks."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        limits = np.finfo(dtype)
        self.dtype, self._text = limits.dtype, repr(limits)
        for name in _LIMITS:
            setattr(self, name, np.asarray(getattr(limits, name)).item())

    def __repr__(self) -> str:
        return self._text


def finfo(dtype: Any) -> Any:
    """The limits of a floating dtype, or of an array's."""
    return _FloatLimits(_dtype_of(dtype))


def iinfo(int_type: Any) -> Any:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(int_type))


def iscomplexobj(x: Any) -> bool:
    """Whether the dtype of `x` is complex."""
    return to_array(x).dtype.kind == "c"


def isrealobj(x: Any) -> bool:
    """Whether the dtype of `x` is anything but complex."""
    return not iscomplexobj(x)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "real floating", or a tuple of those."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return np.isdtype(
        np.dtype(dtype), tuple(k if isinstance(k, str) else np.dtype(k) for k in kinds)
    )


def isscalar(element: Any) -> bool:
    """Whether `element` is a number, or an `Array` with no axes."""
    if isinstance(element, Array):
        return not element.shape
    return isinstance(element, Dim) or np.isscalar(element)


def iterable(y: Any) -> bool:
    """Whether `y` can be looped over."""
    return bool(y.shape) if isinstance(y, Array) else np.iterable(y)
