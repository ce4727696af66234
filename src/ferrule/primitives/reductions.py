"""Reductions over axes. On booleans, the maximum is `any` and the minimum is `all`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import product
from ferrule.core.primitive import Builtin, Operands
from ferrule.core.types import INDEX, Linear, ShapedArray
from ferrule.primitives.checks import require_axes, require_kind, shape_error
from ferrule.primitives.elementwise import NUMBER, ORDERED
from ferrule.primitives.shapes import def_linear_jvp, past_batch

_BLOCK = 64  # the most terms that are added one after another


def identity(operation: str, dtype: np.dtype[Any]) -> Any:
    """What reducing nothing by "add", "mul", "max" or "min" gives."""
    if operation in ("add", "mul"):
        return int(operation == "mul")
    if dtype.kind == "b":
        return operation == "min"
    if dtype.kind == "f":
        return np.inf if operation == "min" else -np.inf
    return np.iinfo(dtype).max if operation == "min" else np.iinfo(dtype).min


def _kept(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _accurate_sum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """NumPy sums pairwise only along contiguous memory, so other axes are summed in blocks."""
    dtype, wide = x.dtype, np.promote_types(x.dtype, np.float32)
    is_pairwise = x.flags.c_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim))
    if is_pairwise or math.prod(x.shape[axis] for axis in axes) <= _BLOCK:
        return np.add.reduce(x, axes, wide, initial=0).astype(dtype, copy=False)
    for axis in reversed(axes):
        x = np.moveaxis(x, axis, 0)
        while len(x) > _BLOCK:
            count = len(x) // _BLOCK
            blocks, rest = x[: count * _BLOCK], x[count * _BLOCK :]
            x = np.add.reduce(blocks.reshape(_BLOCK, count, *x.shape[1:]), 0, wide)
            x[0] += np.add.reduce(rest, 0, wide)
        x = np.add.reduce(x, 0, wide, initial=0)
    return x.astype(dtype, copy=False)


def _reduction(name: str, operation: str, ufunc: np.ufunc, kinds: str) -> Builtin:
    primitive = Builtin(name, flow="rearranging" if operation == "add" else None)

    @primitive.def_impl
    def impl(x: np.ndarray, *, axes: tuple[int, ...]) -> np.ndarray:
        if operation == "add" and x.dtype.kind in "fc":
            return _accurate_sum(x, axes)
        return ufunc.reduce(x, axes, x.dtype, initial=identity(operation, x.dtype))

    @primitive.def_abstract_eval
    def result_type(x: ShapedArray, *, axes: tuple[int, ...]) -> ShapedArray:
        require_kind(name, x, kinds)
        require_axes(name, x, axes)
        return ShapedArray([x.shape[axis] for axis in _kept(x.ndim, axes)], x.dtype)

    @primitive.def_batching
    def batch(
        operands: Operands, batch_axes: Sequence[int], *, axes: tuple[int, ...]
    ) -> tuple[Array, int]:
        (x,), (batch_axis,) = operands, batch_axes
        reduced = past_batch(axes, batch_axis)
        return primitive(x, axes=reduced), _kept(x.ndim, reduced).index(batch_axis)

    return primitive


def _over_axes(primitive: Builtin) -> Callable[[Array, Iterable[int]], Array]:
    def reduce(x: Array, axes: Iterable[int]) -> Array:
        ordered = tuple(sorted(axes))
        return primitive(x, axes=ordered) if ordered else x

    return reduce


reduce_sum_p = _reduction("reduce_sum", "add", np.add, NUMBER + "O")
reduce_prod_p = _reduction("reduce_prod", "mul", np.multiply, NUMBER)
reduce_max_p = _reduction("reduce_max", "max", np.maximum, ORDERED)
reduce_min_p = _reduction("reduce_min", "min", np.minimum, ORDERED)

reduce_sum = _over_axes(reduce_sum_p)
reduce_prod = _over_axes(reduce_prod_p)
reduce_max = _over_axes(reduce_max_p)
reduce_min = _over_axes(reduce_min_p)

def_linear_jvp(reduce_sum_p)


@reduce_sum_p.def_transpose
def _sum_transpose(cotangent: Array, x: Linear, *, axes: tuple[int, ...]) -> tuple[Array]:
    return (prims.broadcast_in_dim(cotangent, x.shape, _kept(x.ndim, axes)),)


@reduce_prod_p.def_jvp
def _prod_jvp(
    primals: Operands, tangents: Operands, *, axes: tuple[int, ...]
) -> tuple[Array, Array]:
    # Each slope is the product of what comes before and after, which holds at zeros too.
    out = reduce_prod(primals[0], axes)
    order = [*_kept(primals[0].ndim, axes), *axes]
    shape = (*out.shape, product(primals[0].shape[axis] for axis in axes))
    x, tangent = (prims.reshape(prims.transpose(a, order), shape) for a in (*primals, *tangents))
    last = out.ndim
    before, after = (
        prims.shifted(prims.cumprod(x, last, reverse), last, 1, reverse, fill=1)
        for reverse in (False, True)
    )
    return out, reduce_sum(prims.mul(tangent, prims.mul(before, after)), [last])


def _def_extreme_jvp(primitive: Builtin) -> None:
    @primitive.def_jvp
    def jvp(primals: Operands, tangents: Operands, *, axes: tuple[int, ...]) -> tuple[Array, Array]:
        (x,), (tangent,) = primals, tangents
        out = primitive(x, axes=axes)
        # A NaN wins too, so that its slope is passed on and not silently lost.
        extreme = prims.broadcast_in_dim(out, x.shape, _kept(x.ndim, axes))
        wins = prims.bitwise_or(prims.eq(x, extreme), prims.ne(x, x))
        ties = reduce_sum(prims.convert(wins, x.dtype), axes)
        return out, prims.div(reduce_sum(prims.select(wins, tangent, 0), axes), ties)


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
        return primitive(prims.moveaxis(operands[0], axes[0], 0), axis=axis + 1), 0

    @primitive.def_lowering
    def lowering(x: Array, *, axis: int) -> Array:
        extreme = prims.broadcast_in_dim(reduction(x, axes=(axis,)), x.shape, _kept(x.ndim, [axis]))
        wins = prims.bitwise_or(prims.eq(x, extreme), prims.ne(x, x))
        return reduce_min(prims.select(wins, prims.iota(x.shape, axis), x.shape[axis]), [axis])

    return primitive


argmax_p = _position_of_extreme("argmax", np.argmax, reduce_max_p)
argmin_p = _position_of_extreme("argmin", np.argmin, reduce_min_p)
