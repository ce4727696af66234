"""Sorting by keys, and finding the largest elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import numpy as np
from numpy.typing import DTypeLike

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.numpy.arguments import SizeLike, as_axis, as_length
from ferrule.numpy.conversion import to_array
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import requiring


@overload
def sort(
    operand: Sequence[ArrayLike], dimension: int = ..., is_stable: bool = ..., num_keys: int = ...
) -> tuple[Array, ...]: ...
@overload
def sort(
    operand: Array | np.ndarray, dimension: int = ..., is_stable: bool = ..., num_keys: int = ...
) -> Array: ...
def sort(
    operand: Sequence[ArrayLike] | Array | np.ndarray,
    dimension: int = -1,
    is_stable: bool = True,
    num_keys: int = 1,
) -> Array | tuple[Array, ...]:
    """An array sorted; or a sequence of them, in the order that sorts the first `num_keys`.

    The sort is always stable, and NaN goes last.
    """
    arrays = [to_array(x) for x in (operand if isinstance(operand, Sequence) else [operand])]
    if not 1 <= num_keys <= len(arrays) or any(x.shape != arrays[0].shape for x in arrays):
        raise shape_error(
            f"sort was given arrays of shapes {[x.shape for x in arrays]} and num_keys={num_keys}. "
            "Give arrays of one shape, and from one to all of them as keys."
        )
    order = xp.lexsort(arrays[:num_keys][::-1], dimension)
    results = tuple(xp.take_along_axis(x, order, dimension) for x in arrays)
    return results if isinstance(operand, Sequence) else results[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Array, Array]:
    """`keys` sorted, and `values` in the same order."""
    keys, values = sort((keys, values), dimension, is_stable)
    return keys, values


def top_k(operand: ArrayLike, k: SizeLike, *, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest elements, largest first, and their indices. NaN is the largest.

    Of equal elements, the earlier comes first.
    """
    x, k = to_array(operand), as_length(k, "k")
    axis = as_axis(axis, x.ndim)
    length = x.shape[axis]
    complaint = f"top_k cannot take {k} of {length} elements. Give k from 0 to {length}."
    order = xp.argsort(x, axis, descending=True)
    order = requiring(requiring(order, k, complaint), length - k, complaint)
    indices = prims.slice_axis(order, axis, 0, k)
    return xp.take_along_axis(x, indices, axis), indices


def argmax(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """The index of the first largest element along `axis`."""
    return xp.argmax(operand, axis).astype(index_dtype)


def argmin(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """The index of the first smallest element along `axis`."""
    return xp.argmin(operand, axis).astype(index_dtype)
