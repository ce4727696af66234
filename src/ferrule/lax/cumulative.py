"""Running totals along an axis: of the built-in operations, and of any associative function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.control import loops
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Dim
from ferrule.core.primitive import Builtin, Operands
from ferrule.core.source import located
from ferrule.lax.slicing import slice_in_dim
from ferrule.numpy.arguments import as_axis, replaced
from ferrule.numpy.conversion import to_array
from ferrule.primitives.checks import ORDERED, shape_error
from ferrule.primitives.sequences import along_axis_primitive
from ferrule.tree_util import format_structure, tree_flatten

Combine = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def _running_extreme(operation: prims.Elementwise, ufunc: np.ufunc) -> Builtin:
    primitive = along_axis_primitive(f"cum{operation.name}", ORDERED)
    primitive.def_impl(lambda x, *, axis: ufunc.accumulate(x, axis))

    @primitive.def_lowering
    def lowering(x: Array, *, axis: int) -> Array:
        rows = prims.moveaxis(x, axis, 0)
        start = prims.full(rows.shape[1:], prims.identity(operation.name, x.dtype), x.dtype)
        _, best = loops.scan(lambda best, row: (operation(best, row),) * 2, start, rows)
        return prims.moveaxis(best, 0, axis)

    @primitive.def_jvp
    def jvp(primals: Operands, tangents: Operands, *, axis: int) -> tuple[Array, Array]:
        # Each result takes the tangent of the latest element that equals it.
        (x,), best = primals, primitive(*primals, axis=axis)
        latest = _cummax_p(
            prims.select((x == best) | (x != x), prims.iota(x.shape, axis), 0), axis=axis
        )
        return best, xp.take_along_axis(tangents[0], latest, axis)

    return primitive


_cummax_p: Builtin = _running_extreme(prims.maximum, np.maximum)
_cummin_p = _running_extreme(prims.minimum, np.minimum)


def _run(primitive: Builtin, operand: ArrayLike, axis: int, reverse: bool) -> Array:
    x = to_array(operand)
    axis = as_axis(axis, x.ndim)
    flipped = (axis,) if reverse else ()
    return prims.rev(primitive(prims.rev(x, flipped), axis=axis), flipped)


def cummax(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """The running maximum. Of equal elements, the derivative is the latest's."""
    return _run(_cummax_p, operand, axis, reverse)


def cummin(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """The running minimum. Of equal elements, the derivative is the latest's."""
    return _run(_cummin_p, operand, axis, reverse)


def cumsum(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """The running sum, in the dtype of `operand`."""
    x = to_array(operand)
    return prims.cumsum(x, as_axis(axis, x.ndim), bool(reverse))


def cumprod(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """The running product, in the dtype of `operand`."""
    x = to_array(operand)
    return prims.cumprod(x, as_axis(axis, x.ndim), bool(reverse))


def cumlogsumexp(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """`log(cumsum(exp(operand)))`, without overflow."""
    return associative_scan(prims.logaddexp, to_array(operand), reverse, axis)


def associative_scan(
    fn: Callable[[Any, Any], Any], elems: object, reverse: bool = False, axis: int = 0
) -> Any:
    """`a, fn(a, b), fn(fn(a, b), c), ...` along `axis` of a tree of arrays.

    `fn` must be associative, and is given many pairs at once, stacked along `axis`. With `reverse`
    the totals run from the end, and the first argument of `fn` is the later element.
    """
    leaves, tree = tree_flatten(elems)
    arrays = list(map(to_array, leaves))
    axes = [as_axis(axis, x.ndim) for x in arrays]
    lengths = [x.shape[each] for x, each in zip(arrays, axes, strict=True)]
    if len(set(lengths)) != 1:
        raise shape_error(
            f"associative_scan was given arrays of lengths {lengths} along axis {axis}. "
            "Give at least one array, and all of one length."
        )

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        results, result_tree = tree_flatten(fn(tree.unflatten(left), tree.unflatten(right)))
        results = list(map(to_array, results))
        found, wanted = ([str(x.type) for x in each] for each in (results, left))
        if result_tree != tree or found != wanted:
            raise TypeError(
                located(
                    f"the function of associative_scan took {format_structure(tree)} of {wanted} "
                    f"but gave {format_structure(result_tree)} of {found}. Make them the same."
                )
            )
        return results

    def flipped(xs: Sequence[Array]) -> Sequence[Array]:
        return [xp.flip(x, axis) for x in xs] if reverse else xs

    run = _in_sequence if isinstance(lengths[0], Dim) else _by_halves
    return tree.unflatten(flipped(run(combine, flipped(arrays), axis)))


def _by_halves(combine: Combine, xs: Sequence[Array], axis: int) -> Sequence[Array]:
    """Scan the sums of neighbouring pairs, which gives every other total, then fill in the rest."""
    length = xs[0].shape[axis]
    if length < 2:
        return xs

    def part(arrays: Sequence[Array], start: int, stop: int | None, step: int) -> list[Array]:
        return [slice_in_dim(x, start, stop, step, axis) for x in arrays]

    def written(bases: Sequence[Array], rows: Sequence[Array], start: int) -> list[Array]:
        places = [(slice(None),) * (axis % x.ndim) + (slice(start, None, 2),) for x in bases]
        return [x.at[place].set(row) for x, place, row in zip(bases, places, rows, strict=True)]

    odd = _by_halves(combine, combine(part(xs, 0, -1, 2), part(xs, 1, None, 2)), axis)
    totals = written(xs, odd, 1)
    if length == 2:
        return totals
    return written(totals, combine(part(odd, 0, (length - 1) // 2, 1), part(xs, 2, None, 2)), 2)


def _in_sequence(combine: Combine, xs: Sequence[Array], axis: int) -> Sequence[Array]:
    """A plain loop, for a symbolic length, which cannot be halved a known number of times."""

    def step(
        carry: tuple[ArrayLike, list[Array]], row: Sequence[Array]
    ) -> tuple[tuple[ArrayLike, list[Array]], list[Array]]:
        started, total = carry
        combined = combine(total, [xp.expand_dims(x, axis) for x in row])
        total = [
            xp.where(started, c, xp.expand_dims(x, axis))
            for c, x in zip(combined, row, strict=True)
        ]
        return (True, total), [xp.squeeze(x, axis) for x in total]

    blank = [xp.zeros(replaced(x.shape, axis % x.ndim, 1), x.dtype) for x in xs]
    start: tuple[ArrayLike, list[Array]] = False, blank
    _, totals = loops.scan(step, start, [xp.moveaxis(x, axis, 0) for x in xs])
    return [xp.moveaxis(x, 0, axis) for x in totals]
