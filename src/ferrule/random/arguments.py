"""Checks of what samplers are given: dtypes, shapes and parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule import numpy as xp
from ferrule.core.array import Array, ArrayLike, as_array, is_weak
from ferrule.core.source import located
from ferrule.core.types import as_dtype
from ferrule.numpy.arguments import ShapeLike, as_shape
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import FLOAT64, common_shape, stretch
from ferrule.primitives.checks import require_kind
from ferrule.primitives.value_checks import checked


def dtype_of_kind(
    name: str, dtype: DTypeLike | None, default: DTypeLike, kinds: str
) -> np.dtype[Any]:
    dtype = as_dtype(default if dtype is None else dtype)
    if dtype.kind not in kinds:
        raise TypeError(
            located(f"{name} cannot draw {dtype}. Ask for a dtype like {np.dtype(default)}.")
        )
    return dtype


def require_ordered(name: str, ordered: bool, minval: object, maxval: object) -> None:
    if not ordered:
        raise ValueError(
            located(f"{name} has nothing to draw from [{minval}, {maxval}). Raise maxval.")
        )


def float_dtype(name: str, dtype: DTypeLike | None) -> np.dtype[Any]:
    return dtype_of_kind(name, dtype, FLOAT64, "f")


def as_floats(name: str, values: Array, dtype: DTypeLike | None) -> Array:
    return cast(values, float_dtype(name, dtype))


def parameters(name: str, shape: ShapeLike | None, *values: ArrayLike) -> list[Array]:
    """`values` as float64s of `shape`, or if that is None, of the shape that they share."""
    arrays = list(map(to_array, values))
    for x in arrays:
        require_kind(name, x.type, "biuf")
    shape = common_shape(*(x.shape for x in arrays)) if shape is None else as_shape(shape)
    return [stretch(cast(x, FLOAT64), shape) for x in arrays]


def require(name: str, wanted: str, holds: Callable[..., Array], *values: ArrayLike) -> ArrayLike:
    """The first of `values`. If all are Python numbers, traced or not, they must satisfy `holds`.

    Arrays are not checked: a sampler gives NaN for their invalid elements.
    """
    if all(isinstance(value, (int, float)) for value in values):
        if not holds(*values):
            found = " and ".join(map(str, values))
            raise ValueError(located(f"{name} needs {wanted}, but was given {found}."))
    elif all(map(is_weak, values)):
        return checked(
            holds, f"{name} needs {wanted}. Check its arguments.", *map(as_array, values)
        )
    return values[0]


def positive(name: str, shape: ShapeLike | None, *values: ArrayLike) -> list[Array]:
    """As `parameters`, with NaN in place of each element that is not positive."""
    given = [require(name, "positive parameters", lambda x: x > 0, value) for value in values]
    return [xp.where(x > 0, x, math.nan) for x in parameters(name, shape, *given)]
