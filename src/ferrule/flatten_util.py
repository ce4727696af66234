"""A tree of arrays as one vector, which is what optimisers and solvers take."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike, as_array, with_weak
from ferrule.core.errors import ShapeError
from ferrule.core.source import located
from ferrule.tree_util import tree_flatten

__all__ = ["ravel_pytree"]


def ravel_pytree(pytree: object) -> tuple[Array, Callable[[ArrayLike], Any]]:
    """The leaves joined into a vector, and a function that turns such a vector back into a tree.

    Leaves of different dtypes are promoted to a common one, and come back in their own.
    """
    leaves, tree = tree_flatten(pytree)
    arrays = [with_weak(as_array(leaf), False) for leaf in leaves]
    types = [array.type for array in arrays]
    dtypes = {array.dtype for array in arrays}
    common = np.result_type(*dtypes or [float])
    starts = list(itertools.accumulate((array.size for array in arrays), initial=0))

    def unravel(flat: ArrayLike) -> Any:
        vector = as_array(flat)
        if vector.shape != (starts[-1],):
            raise ShapeError(
                located(
                    f"this tree has {starts[-1]} elements, so it cannot be filled from an array "
                    f"of shape {vector.shape}. Pass a vector of that length."
                )
            )
        pieces = []
        for start, type in zip(starts, types, strict=False):
            piece = prims.reshape(prims.slice_axis(vector, 0, start, type.size), type.shape)
            pieces.append(prims.convert(piece, type.dtype) if len(dtypes) > 1 else piece)
        return tree.unflatten(pieces)

    vectors = [prims.reshape(prims.convert(array, common), (array.size,)) for array in arrays]
    return prims.concatenate(vectors, 0) if vectors else prims.full((0,), 0, common), unravel
