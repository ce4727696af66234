"""The products that `linalg` has too, where they act on the last axes, and chains of products."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numpy.typing import DTypeLike

from ferrule.core.array import Array, ArrayLike
from ferrule.numpy import matrices, products
from ferrule.numpy.arguments import PrecisionLike, numpy_function
from ferrule.numpy.conversion import to_array
from ferrule.primitives.checks import shape_error

# What a symbolic size counts as when the cheapest order of a chain is chosen.
_NOMINAL_SIZE = 1000


@numpy_function
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of three components along `axis`."""
    return products.cross(x1, x2, axis=axis)


@numpy_function
def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A diagonal of each matrix of a stack."""
    return matrices.diagonal(x, offset, -2, -1)


@numpy_function
def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """The sum along a diagonal of each matrix of a stack."""
    return matrices.trace(x, offset, -2, -1, dtype)


@numpy_function
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The outer product of two vectors."""
    a, b = to_array(x1), to_array(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise shape_error(
            f"linalg.outer takes two vectors, not shapes {a.shape} and {b.shape}. Use ravel()."
        )
    return products.outer(a, b)


@numpy_function
def multi_dot(
    arrays: Sequence[ArrayLike], *, out: None = None, precision: PrecisionLike = None
) -> Array:
    """The product of a chain of matrices, in the cheapest order. Each end may be a vector."""
    chain = list(map(to_array, arrays))
    ranks = [x.ndim for x in chain]
    if len(chain) < 2 or set(ranks[1:-1]) - {2} or set(ranks) - {1, 2}:
        raise shape_error(
            f"multi_dot was given the shapes {[x.shape for x in chain]}. Give two or more "
            "matrices, of which only the first and the last may be vectors."
        )
    sides = [1 if ranks[0] == 1 else chain[0].shape[0], *(x.shape[0] for x in chain[1:])]
    sides.append(1 if ranks[-1] == 1 else chain[-1].shape[1])
    sizes = [side if isinstance(side, int) else _NOMINAL_SIZE for side in sides]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The cost of `chain[start:stop]`, and where its last multiplication divides it."""

        def cost(k: int) -> int:
            last = sizes[start] * sizes[k] * sizes[stop]
            return cheapest(start, k)[0] + cheapest(k, stop)[0] + last

        return min(((cost(k), k) for k in range(start + 1, stop)), default=(0, start))

    def multiplied(start: int, stop: int) -> Array:
        if stop == start + 1:
            return chain[start]
        split = cheapest(start, stop)[1]
        return products.matmul(
            multiplied(start, split), multiplied(split, stop), precision=precision
        )

    return multiplied(0, len(chain))
