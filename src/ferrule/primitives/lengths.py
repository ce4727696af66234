"""Euclidean lengths: the norm over axes, and the derivatives that it shares with `abs` and `hypot`.

A length has a kink at the origin. Its first derivative there is taken as 0, but nothing true
follows from that at higher orders: `cos(length)` would seem flat. So those are NaN.
`transforms.squares` finds the functions that never need them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.primitive import Builtin, Operands, Tangents
from ferrule.core.types import Linear, ShapedArray
from ferrule.primitives.checks import require_kind
from ferrule.primitives.elementwise import FLOAT, Composite
from ferrule.primitives.shapes import past_batch

# --- along(at_origin, unit, t; transposed) is `t * unit`: one component's part in the tangent of a
# length. At the origin `unit` is 0, and its tangent says whether the component leaves.

along_p = Composite(
    "along",
    lambda _, unit, t, *, transposed: prims.mul(t, unit),
    FLOAT,
    None,
    None,
    None,
    predicates=1,
)


def _along_jvp(primals: Operands, tangents: Tangents, *, transposed: bool) -> tuple[Array, Array]:
    (at_origin, unit, t), (_, d_unit, dt) = primals, tangents
    out = along_p(*primals, transposed=transposed)
    terms = [] if dt is None else [along_p(at_origin, unit, dt, transposed=transposed)]
    if d_unit is not None:
        terms.append(prims.select(at_origin, 0, prims.mul(t, d_unit), local=True))
        # A tangent that is 0 stays at the origin. A cotangent that is 0 proves nothing, but one
        # that is constant belongs to a multiple of the length, which hides no curvature.
        if not transposed or dt is not None:
            leaves = at_origin if transposed else prims.bitwise_and(at_origin, prims.ne(t, 0))
            terms.append(undefined_p(leaves, unit, d_unit, symmetric=transposed))
    return out, prims.broadcast_to(reduce(prims.add_any, terms), out.shape)


along_p.def_jvp(_along_jvp, symbolic_zeros=True)


@along_p.def_transpose(linear=(2,))
def _along_transpose(
    cotangent: Array, at_origin: Array, unit: Array | Linear, t: Linear, *, transposed: bool
) -> list[Array | None]:
    if isinstance(unit, Linear):
        raise prims.not_linear("the derivative of a length")
    return [
        None,
        None,
        _summed_for(t, along_p(at_origin, unit, cotangent, transposed=not transposed)),
    ]


def _summed_for(operand: Linear, cotangent: Array) -> Array:
    return cotangent if operand.shape else prims.reduce_sum(cotangent, range(cotangent.ndim))


# --- undefined(where, unit, t; symmetric) is NaN `where` the tangent `t` is not 0, and else 0. If
# `symmetric`, its cotangent is itself a tangent, so that a zero there can be trusted too.


def _undefined(where: Array, unit: Array, t: Array, *, symmetric: bool) -> Array:
    nan = prims.select(prims.bitwise_and(where, prims.ne(t, 0)), prims.scalar(math.nan, t.dtype), 0)
    return prims.broadcast_to(nan, nan.shape or unit.shape)


undefined_p = Composite("undefined", _undefined, FLOAT, None, None, None, predicates=1)


def _undefined_jvp(
    primals: Operands, tangents: Tangents, *, symmetric: bool
) -> tuple[Array, Array]:
    (where, unit, _), (_, d_unit, dt) = primals, tangents
    out = undefined_p(*primals, symmetric=symmetric)
    terms = [] if dt is None else [undefined_p(where, unit, dt, symmetric=False)]
    if d_unit is not None:
        terms.append(undefined_p(prims.ne(out, out), unit, d_unit, symmetric=False))
    return out, reduce(prims.add_any, terms)


undefined_p.def_jvp(_undefined_jvp, symbolic_zeros=True)


@undefined_p.def_transpose(linear=(2,))
def _undefined_transpose(
    cotangent: Array, where: Array, unit: Array, t: Linear, *, symmetric: bool
) -> list[Array | None]:
    nan = undefined_p(where, unit, cotangent if symmetric else 1, symmetric=symmetric)
    return [None, None, _summed_for(t, prims.broadcast_to(nan, cotangent.shape))]


# --- Lengths and their tangents, with no overflow or underflow on the way


class _SumOfSquares:
    """The plain sum, or where that leaves the range, one of scaled components.

    `total(f)` sums `f` of each component. No sum waits for another, so one pass makes all three.
    """

    def __init__(self, total: Callable[[Callable[[Array], Array]], Array]) -> None:
        plain = total(_square)
        limits = np.finfo(plain.dtype)
        self._shift, self._eps = 2.0 ** (3 * limits.maxexp // 4), float(limits.eps)
        self._huge = prims.eq(plain, math.inf)
        self._extreme = prims.bitwise_or(
            self._huge, prims.lt(plain, float(limits.tiny) / self._eps**2)
        )
        least = float(limits.tiny) ** 0.5 * self._shift

        def shrunk(x: Array) -> Array:  # squares that underflow are slow, and would not count
            counts = prims.gt(prims.absolute(prims.stop_gradient(x)), least)
            return _square(prims.mul(prims.select(counts, x, 0, local=True), 1 / self._shift))

        def scaled() -> Array:
            grown = total(lambda x: _square(prims.mul(x, self._shift)))
            return prims.select(self._huge, total(shrunk), grown, local=True)

        self._sum = prims.except_where(self._extreme, plain, scaled)

    def _rescaled(self, x: Array, if_tiny: float, if_huge: float) -> Array:
        if prims.surely_none(self._extreme):
            return x
        factor = prims.select(self._huge, if_huge, prims.scalar(if_tiny, x.dtype))
        return prims.mul(x, prims.select(self._extreme, factor, 1))

    def length(self) -> Array:
        return self._rescaled(prims.sqrt(self._sum), 1 / self._shift, self._shift)

    def scaled_length(self) -> tuple[Array, Array, Array]:
        """Whether the length is 0; a scale that keeps it in range; and it, or 1, times that."""
        at_origin = prims.eq(self._sum, 0)
        root = prims.select(at_origin, 1, prims.sqrt(self._sum), local=True)
        scale = self._rescaled(prims.scalar(1, root.dtype), self._shift, self._eps)
        return at_origin, scale, self._rescaled(root, 1, self._shift * self._eps)


# `x / length`, as a product with one reciprocal. The derivative of that alone could overflow.
_over_length: Composite = Composite(
    "over_length",
    lambda x, length: prims.mul(x, prims.div(1, length)),
    FLOAT,
    lambda t, z, x, length: prims.div(t, length),
    lambda t, z, x, length: prims.mul(t, prims.neg(_over_length(z, length))),
)


def _square(x: Array) -> Array:
    return prims.mul(x, x)


def _widened(x: Array) -> Array:
    return prims.convert(x, np.promote_types(x.dtype, np.float32))


def abs_tangent(t: Array, x: Array) -> Array:
    if x.dtype.kind == "c":
        return hypot_tangent([prims.real(x), prims.imag(x)], [prims.real(t), prims.imag(t)])
    at_origin = prims.eq(x, 0)
    return along_p(
        at_origin, prims.select(at_origin, x, prims.sign(x), local=True), t, transposed=False
    )


def hypot_tangent(sides: Operands, tangents: Tangents) -> Array:
    wide = list(map(_widened, sides))
    at_origin, scale, length = _SumOfSquares(lambda f: prims.add(*map(f, wide))).scaled_length()

    def term(x: Array, other: Array, t: Array) -> Array:
        def at_infinity() -> Array:  # beside one infinite side, the other counts for nothing
            return prims.select(prims.is_finite(other), prims.sign(x), math.nan)

        usual = _over_length(prims.mul(x, scale), length)
        unit = prims.except_where(
            prims.eq(prims.absolute(prims.stop_gradient(x)), math.inf), usual, at_infinity
        )
        return along_p(at_origin, prims.convert(unit, t.dtype), t, transposed=False)

    given = zip(wide, wide[::-1], tangents, strict=True)
    return reduce(prims.add_any, (term(x, other, t) for x, other, t in given if t is not None))


# --- norm(x; axes): the root of the sum of squares of float32 or float64 numbers

norm_p = Builtin("norm")


def norm(x: Array, axes: Sequence[int]) -> Array:
    """The length along `axes` of numbers of any floating dtype."""
    if x.dtype.kind == "c":
        parts = [prims.reshape(part(x), (*x.shape, 1)) for part in (prims.real, prims.imag)]
        return norm(prims.concatenate(parts, x.ndim), [*axes, x.ndim])
    if not axes:
        return prims.absolute(x)
    return prims.convert(norm_p(_widened(x), axes=tuple(sorted(axes))), x.dtype)


def _squares_over(x: Array, axes: Sequence[int]) -> _SumOfSquares:
    return _SumOfSquares(lambda f: prims.reduce_sum(f(x), axes))


norm_p.def_lowering(lambda x, *, axes: _squares_over(x, axes).length())


@norm_p.def_abstract_eval
def _norm_type(x: ShapedArray, *, axes: tuple[int, ...]) -> ShapedArray:
    require_kind("norm", x, FLOAT)
    return prims.reduce_sum_p.rules["abstract_eval"](x, axes=axes)


@norm_p.def_jvp
def _norm_jvp(
    primals: Operands, tangents: Operands, *, axes: tuple[int, ...]
) -> tuple[Array, Array]:
    (x,), (t,) = primals, tangents
    at_origin, scale, length = _squares_over(x, axes).scaled_length()

    def spread(reduced: Array) -> Array:
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        return prims.broadcast_in_dim(reduced, x.shape, kept) if reduced.shape else reduced

    unit = _over_length(prims.mul(x, spread(scale)), spread(length))
    terms = along_p(spread(at_origin), unit, t, transposed=False)
    return norm_p(x, axes=axes), prims.reduce_sum(terms, axes)


@norm_p.def_batching
def _norm_batch(
    operands: Operands, batch_axes: Sequence[int], *, axes: tuple[int, ...]
) -> tuple[Array, int]:
    (x,), (batch_axis,) = operands, batch_axes
    reduced = past_batch(axes, batch_axis)
    return norm_p(x, axes=reduced), batch_axis - sum(axis < batch_axis for axis in reduced)
