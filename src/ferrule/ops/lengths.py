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

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.primitive import Builtin, Operands, Tangents
from ferrule.core.types import Linear, ShapedArray
from ferrule.ops.checks import require_kind
from ferrule.ops.elementwise import FLOAT, Composite
from ferrule.ops.shapes import past_batch

# --- along(at_origin, unit, t; transposed) is `t * unit`: one component's part in the tangent of a
# length. At the origin `unit` is 0, and its tangent says whether the component leaves.

along_p = Composite(
    "along",
    lambda _, unit, t, *, transposed: ops.mul(t, unit),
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
        terms.append(ops.select(at_origin, 0, ops.mul(t, d_unit), local=True))
        # A tangent that is 0 stays at the origin. A cotangent that is 0 proves nothing, but one
        # that is constant belongs to a multiple of the length, which hides no curvature.
        if not transposed or dt is not None:
            leaves = at_origin if transposed else ops.bitwise_and(at_origin, ops.ne(t, 0))
            terms.append(undefined_p(leaves, unit, d_unit, symmetric=transposed))
    return out, ops.broadcast_to(reduce(ops.add_any, terms), out.shape)


along_p.def_jvp(_along_jvp, symbolic_zeros=True)


@along_p.def_transpose(linear=(2,))
def _along_transpose(
    cotangent: Array, at_origin: Array, unit: Array | Linear, t: Linear, *, transposed: bool
) -> list[Array | None]:
    if isinstance(unit, Linear):
        raise ops.not_linear("the derivative of a length")
    return [
        None,
        None,
        _summed_for(t, along_p(at_origin, unit, cotangent, transposed=not transposed)),
    ]


def _summed_for(operand: Linear, cotangent: Array) -> Array:
    return cotangent if operand.shape else ops.reduce_sum(cotangent, range(cotangent.ndim))


# --- undefined(where, unit, t; symmetric) is NaN `where` the tangent `t` is not 0, and else 0. If
# `symmetric`, its cotangent is itself a tangent, so that a zero there can be trusted too.


def _undefined(where: Array, unit: Array, t: Array, *, symmetric: bool) -> Array:
    nan = ops.select(ops.bitwise_and(where, ops.ne(t, 0)), ops.scalar(math.nan, t.dtype), 0)
    return ops.broadcast_to(nan, nan.shape or unit.shape)


undefined_p = Composite("undefined", _undefined, FLOAT, None, None, None, predicates=1)


def _undefined_jvp(
    primals: Operands, tangents: Tangents, *, symmetric: bool
) -> tuple[Array, Array]:
    (where, unit, _), (_, d_unit, dt) = primals, tangents
    out = undefined_p(*primals, symmetric=symmetric)
    terms = [] if dt is None else [undefined_p(where, unit, dt, symmetric=False)]
    if d_unit is not None:
        terms.append(undefined_p(ops.ne(out, out), unit, d_unit, symmetric=False))
    return out, reduce(ops.add_any, terms)


undefined_p.def_jvp(_undefined_jvp, symbolic_zeros=True)


@undefined_p.def_transpose(linear=(2,))
def _undefined_transpose(
    cotangent: Array, where: Array, unit: Array, t: Linear, *, symmetric: bool
) -> list[Array | None]:
    nan = undefined_p(where, unit, cotangent if symmetric else 1, symmetric=symmetric)
    return [None, None, _summed_for(t, ops.broadcast_to(nan, cotangent.shape))]


# --- Lengths and their tangents, with no overflow or underflow on the way


class _SumOfSquares:
    """The plain sum, or where that leaves the range, one of scaled components.

    `total(f)` sums `f` of each component. No sum waits for another, so one pass makes all three.
    """

    def __init__(self, total: Callable[[Callable[[Array], Array]], Array]) -> None:
        plain = total(_square)
        limits = np.finfo(plain.dtype)
        self._shift, self._eps = 2.0 ** (3 * limits.maxexp // 4), float(limits.eps)
        self._huge = ops.eq(plain, math.inf)
        self._extreme = ops.bitwise_or(self._huge, ops.lt(plain, float(limits.tiny) / self._eps**2))
        least = float(limits.tiny) ** 0.5 * self._shift

        def shrunk(x: Array) -> Array:  # squares that underflow are slow, and would not count
            counts = ops.gt(ops.absolute(ops.stop_gradient(x)), least)
            return _square(ops.mul(ops.select(counts, x, 0, local=True), 1 / self._shift))

        def scaled() -> Array:
            grown = total(lambda x: _square(ops.mul(x, self._shift)))
            return ops.select(self._huge, total(shrunk), grown, local=True)

        self._sum = ops.except_where(self._extreme, plain, scaled)

    def _rescaled(self, x: Array, if_tiny: float, if_huge: float) -> Array:
        if ops.surely_none(self._extreme):
            return x
        factor = ops.select(self._huge, if_huge, ops.scalar(if_tiny, x.dtype))
        return ops.mul(x, ops.select(self._extreme, factor, 1))

    def length(self) -> Array:
        return self._rescaled(ops.sqrt(self._sum), 1 / self._shift, self._shift)

    def scaled_length(self) -> tuple[Array, Array, Array]:
        """Whether the length is 0; a scale that keeps it in range; and it, or 1, times that."""
        at_origin = ops.eq(self._sum, 0)
        root = ops.select(at_origin, 1, ops.sqrt(self._sum), local=True)
        scale = self._rescaled(ops.scalar(1, root.dtype), self._shift, self._eps)
        return at_origin, scale, self._rescaled(root, 1, self._shift * self._eps)


# `x / length`, as a product with one reciprocal. The derivative of that alone could overflow.
_over_length: Composite = Composite(
    "over_length",
    lambda x, length: ops.mul(x, ops.div(1, length)),
    FLOAT,
    lambda t, z, x, length: ops.div(t, length),
    lambda t, z, x, length: ops.mul(t, ops.neg(_over_length(z, length))),
)


def _square(x: Array) -> Array:
    return ops.mul(x, x)


def _widened(x: Array) -> Array:
    return ops.convert(x, np.promote_types(x.dtype, np.float32))


def abs_tangent(t: Array, x: Array) -> Array:
    if x.dtype.kind == "c":
        return hypot_tangent([ops.real(x), ops.imag(x)], [ops.real(t), ops.imag(t)])
    at_origin = ops.eq(x, 0)
    return along_p(
        at_origin, ops.select(at_origin, x, ops.sign(x), local=True), t, transposed=False
    )


def hypot_tangent(sides: Operands, tangents: Tangents) -> Array:
    wide = list(map(_widened, sides))
    at_origin, scale, length = _SumOfSquares(lambda f: ops.add(*map(f, wide))).scaled_length()

    def term(x: Array, other: Array, t: Array) -> Array:
        def at_infinity() -> Array:  # beside one infinite side, the other counts for nothing
            return ops.select(ops.is_finite(other), ops.sign(x), math.nan)

        usual = _over_length(ops.mul(x, scale), length)
        unit = ops.except_where(
            ops.eq(ops.absolute(ops.stop_gradient(x)), math.inf), usual, at_infinity
        )
        return along_p(at_origin, ops.convert(unit, t.dtype), t, transposed=False)

    given = zip(wide, wide[::-1], tangents, strict=True)
    return reduce(ops.add_any, (term(x, other, t) for x, other, t in given if t is not None))


# --- norm(x; axes): the root of the sum of squares of float32 or float64 numbers

norm_p = Builtin("norm")


def norm(x: Array, axes: Sequence[int]) -> Array:
    """The length along `axes` of numbers of any floating dtype."""
    if x.dtype.kind == "c":
        parts = [ops.reshape(part(x), (*x.shape, 1)) for part in (ops.real, ops.imag)]
        return norm(ops.concatenate(parts, x.ndim), [*axes, x.ndim])
    if not axes:
        return ops.absolute(x)
    return ops.convert(norm_p(_widened(x), axes=tuple(sorted(axes))), x.dtype)


def _squares_over(x: Array, axes: Sequence[int]) -> _SumOfSquares:
    return _SumOfSquares(lambda f: ops.reduce_sum(f(x), axes))


norm_p.def_lowering(lambda x, *, axes: _squares_over(x, axes).length())


@norm_p.def_abstract_eval
def _norm_type(x: ShapedArray, *, axes: tuple[int, ...]) -> ShapedArray:
    require_kind("norm", x, FLOAT)
    return ops.reduce_sum_p.rules["abstract_eval"](x, axes=axes)


@norm_p.def_jvp
def _norm_jvp(
    primals: Operands, tangents: Operands, *, axes: tuple[int, ...]
) -> tuple[Array, Array]:
    (x,), (t,) = primals, tangents
    at_origin, scale, length = _squares_over(x, axes).scaled_length()

    def spread(reduced: Array) -> Array:
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        return ops.broadcast_in_dim(reduced, x.shape, kept) if reduced.shape else reduced

    unit = _over_length(ops.mul(x, spread(scale)), spread(length))
    terms = along_p(spread(at_origin), unit, t, transposed=False)
    return norm_p(x, axes=axes), ops.reduce_sum(terms, axes)


@norm_p.def_batching
def _norm_batch(
    operands: Operands, batch_axes: Sequence[int], *, axes: tuple[int, ...]
) -> tuple[Array, int]:
    (x,), (batch_axis,) = operands, batch_axes
    reduced = past_batch(axes, batch_axis)
    return norm_p(x, axes=reduced), batch_axis - sum(axis < batch_axis for axis in reduced)
