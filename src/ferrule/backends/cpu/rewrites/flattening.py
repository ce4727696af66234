"""Sums over a flattened array, taken in the shape that it had before.

Solvers write inner products and norms on `ravel`. Joining axes needs the array in memory, and gives
the sum a loop of another shape than its neighbours', which then cannot be fused with it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import primitives as prims
from ferrule.backends.simplify import made_by
from ferrule.core.array import Array
from ferrule.core.dims import Shape, nominal

_DEEPEST_FORMULA = 3
# Shorter rows make poor vectors.
_LEAST_ROW = 16


def _earlier_shapes(x: Array, depth: int = 0) -> set[Shape]:
    """The shapes, before any flattening, of the arrays from which an elementwise `x` comes."""
    origin = made_by(x)
    if origin and origin[0] is prims.reshape_p:
        return {origin[1][0].shape}
    if origin and isinstance(origin[0], prims.Elementwise) and depth < _DEEPEST_FORMULA:
        return set().union(*(_earlier_shapes(y, depth + 1) for y in origin[1] if y.shape))
    return {x.shape}


def _rebuilt(x: Array) -> Array:
    if not x.shape or (origin := made_by(x)) is None:
        return x
    primitive, operands, params = origin
    return (
        operands[0]
        if primitive is prims.reshape_p
        else primitive(*map(_rebuilt, operands), **params)
    )


def unflattened(*vectors: Array) -> list[Array] | None:
    """The same elements in the one shape from which they were all flattened, if there is one."""
    if any(x.ndim != 1 for x in vectors):
        return None
    shape, *others = set().union(*map(_earlier_shapes, vectors))
    if others or len(shape) < 2 or nominal(shape[-1]) < _LEAST_ROW:
        return None
    return list(map(_rebuilt, vectors))


def unflattened_sum(x: Array, *, axes: Sequence[int]) -> Array | None:
    found = unflattened(x) if axes else None
    return prims.reduce_sum(found[0], range(found[0].ndim)) if found else None
