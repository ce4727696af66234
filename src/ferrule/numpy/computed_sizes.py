"""A size that was worked out with array functions, as in `ones(prod(array(x.shape)))`.

Under `shapes=` such a value has no number yet. Its operations are run again on symbolic sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Size
from ferrule.core.primitive import Primitive
from ferrule.core.program import Var
from ferrule.core.types import INDEX
from ferrule.transforms.origins import operands_of, origin_of
from ferrule.transforms.stage import StagedTracer

_MOST_DEPTH = 100
_MOST_ELEMENTS = 64


def _elementwise(function: Callable[..., Any], arity: int = 2) -> np.ufunc:
    return np.frompyfunc(function, arity, 1)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    ufunc = np.frompyfunc(function, 2, 1, identity=None)
    return lambda x, *, axes: ufunc.reduce(x, axes)


_ON_SIZES: dict[Primitive, Callable[..., Any]] = {
    prims.dimension_p: lambda *, size: size,
    prims.neg: _elementwise(operator.neg, 1),
    prims.absolute: _elementwise(abs, 1),
    prims.add: _elementwise(operator.add),
    prims.sub: _elementwise(operator.sub),
    prims.mul: _elementwise(operator.mul),
    prims.floor_div: _elementwise(operator.floordiv),
    prims.mod: _elementwise(operator.mod),
    prims.maximum: _elementwise(dims.maximum),
    prims.minimum: _elementwise(dims.minimum),
    prims.integer_pow: lambda x, *, y: _elementwise(lambda n: dims.product([n] * y), 1)(x),
    prims.reduce_sum_p: _reduction(operator.add),
    prims.reduce_prod_p: _reduction(operator.mul),
    prims.reduce_max_p: _reduction(dims.maximum),
    prims.reduce_min_p: _reduction(dims.minimum),
}
_ON_SIZES |= {
    primitive: primitive.rules["impl"]  # these work on arrays of objects as they are
    for primitive in (
        prims.cumprod_p,
        prims.cumsum_p,
        prims.broadcast_in_dim_p,
        prims.concatenate_p,
        prims.reshape_p,
        prims.rev_p,
        prims.slice_p,
        prims.transpose_p,
    )
}


class _NotFromShapes(Exception):
    pass


def computed_size(x: Array) -> Size | None:
    """The integer scalar `x` as a size; None unless it follows from shapes alone."""
    try:
        return None if x.shape else _sizes(x, {}, _MOST_DEPTH).item()
    except (_NotFromShapes, ValueError, ZeroDivisionError):
        return None


def _sizes(x: Array, found: dict[Var, np.ndarray], depth: int) -> np.ndarray:
    x, equation = origin_of(x)
    if x.dtype != INDEX or dims.upper_bound(x.size) > _MOST_ELEMENTS:
        raise _NotFromShapes
    if isinstance(x, HostArray):
        return x.values.astype(object)
    if equation is None or equation.primitive not in _ON_SIZES or depth == 0:
        raise _NotFromShapes
    assert isinstance(x, StagedTracer)
    if x.variable not in found:
        operands = [_sizes(y, found, depth - 1) for y in operands_of(x, equation)]
        with np.errstate(invalid="ignore"):  # Python's sum of an infinite bound sets that flag
            result = _ON_SIZES[equation.primitive](*operands, **equation.params)
        found[x.variable] = np.asarray(result, object)
    return found[x.variable]
