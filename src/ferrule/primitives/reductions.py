"""Products and extremes over axes. On booleans, the maximum is `any` and the minimum is `all`.

The sum is in `broadcasting`, beside its transpose.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.dims import product
from ferrule.core.primitive import Builtin, Operands
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.arithmetic import div, mul
from ferrule.primitives.broadcasting import (
    broadcast_in_dim,
    def_reduction,
    kept_axes,
    over_axes,
    reduce_sum,
)
from ferrule.primitives.checks import NUMBER, ORDERED, require_axes, require_kind, shape_error
from ferrule.primitives.conversion import convert
from ferrule.primitives.creation import iota
from ferrule.primitives.logic import bitwise_or, eq, ne, select
from ferrule.primitives.sequences import cumprod, shifted
from ferrule.primitives.shapes import moveaxis, reshape, transpose


def identity(operation: str, dtype: np.dtype[Any]) -> float:
    """What reducing nothing by "add", "mul", "max" or "min" gives."""
    if operation in ("add", "mul"):
        return int(operation == "mul")
    if dtype.kind == "b":
        return operation == "min"
    if dtype.kind == "f":
        return np.inf if operation == "min" else -np.inf
    return np.iinfo(dtype).max if operation == "min" else np.iinfo(dtype).min


def _reduction(name: str, operation: str, ufunc: np.ufunc, kinds: str) -> Builtin:
    primitive = Builtin(name)
    def_reduction(primitive, kinds)

    @primitive.def_impl
    def impl(x: np.ndarray, *, axes: tuple[int, ...]) -> np.ndarray:
        return ufunc.reduce(x, axes, x.dtype, initial=identity(operation, x.dtype))

    return primitive


reduce_prod_p = _reduction("reduce_prod", "mul", np.multiply, NUMBER)
reduce_max_p = _reduction("reduce_max", "max", np.maximum, ORDERED)
reduce_min_p = _reduction("reduce_min", "min", np.minimum, ORDERED)

reduce_prod = over_axes(reduce_prod_p)
reduce_max = over_axes(reduce_max_p)
reduce_min = over_axes(reduce_min_p)


@reduce_prod_p.def_jvp
def _prod_jvp(
    primals: Operands, tangents: Operands, *, axes: tuple[int, ...]
) -> tuple[Array, Array]:
    # A derivative is the product of what comes before and after, which holds at zeros too.
    out = reduce_prod(primals[0], axes)
    order = [*kept_axes(primals[0].ndim, axes), *axes]
    shape = (*out.shape, product(primals[0].shape[axis] for axis in axes))
    x, tangent = (reshape(transpose(a, order), shape) for a in (*primals, *tangents))
    last = out.ndim
    before, after = (
        shifted(cumprod(x, last, reverse), last, 1, reverse, fill=1) for reverse in (False, True)
    )
    return out, reduce_sum(mul(tangent, mul(before, after)), [last])


def _def_extreme_jvp(primitive: Builtin) -> None:
    @primitive.def_jvp
    def jvp(primals: Operands, tangents: Operands, *, axes: tuple[int, ...]) -> tuple[Array, Array]:
        (x,), (tangent,) = primals, tangents
        out = primitive(x, axes=axes)
        # A NaN wins too, so that its tangent is passed on and not silently lost.
        extreme = broadcast_in_dim(out, x.shape, kept_axes(x.ndim, axes))
        wins = bitwise_or(eq(x, extreme), ne(x, x))
        ties = reduce_sum(convert(wins, x.dtype), axes)
        return out, div(reduce_sum(select(wins, tangent, 0), axes), ties)


_def_extreme_jvp(reduce_max_p)
_def_extreme_jvp(reduce_min_p)


def _position_of_extreme(name: str, impl: Callable[..., Any], reduction: Builtin) -> Builtin:
    """The first position of the extreme along `axis`; a NaN counts as the extreme."""
    primitive = Builtin(name)
    primitive.def_impl(lambda x, *, axis: impl(x, axis).astype(INDEX))
    primitive.def_jvp(lambda x, t, *, axis: (primitive(*x, axis=axis), None), symbolic_zeros=True)

    @primitive.def_abstract_eval
    def result_type(x: ShapedArray, *, axis: int) -> ShapedArray:
        require_kind(name, x, ORDERED)
        require_axes(name, x, [axis])
        if x.shape[axis] == 0:
            raise shape_error(f"{name} of an empty axis has no answer. Check the size first.")
        return ShapedArray(x.shape[:axis] + x.shape[axis + 1 :], INDEX)

    @primitive.def_batching
    def batch(operands: Operands, axes: Sequence[int], *, axis: int) -> tuple[Array, int]:
        return primitive(moveaxis(operands[0], axes[0], 0), axis=axis + 1), 0

    @primitive.def_lowering
    def lowering(x: Array, *, axis: int) -> Array:
        extreme = broadcast_in_dim(reduction(x, axes=(axis,)), x.shape, kept_axes(x.ndim, [axis]))
        wins = bitwise_or(eq(x, extreme), ne(x, x))
        return reduce_min(select(wins, iota(x.shape, axis), x.shape[axis]), [axis])

    return primitive


argmax_p = _position_of_extreme("argmax", np.argmax, reduce_max_p)
argmin_p = _position_of_extreme("argmin", np.argmin, reduce_min_p)
