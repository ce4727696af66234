"""Euclidean lengths and directions: `abs`, `hypot`, the norm over axes, and `sign`.

A length has a kink at the origin. Its first derivative there is taken as 0, but nothing true
follows from that at higher orders: `cos(length)` would seem flat. So those are NaN.
`transforms.squares` finds the functions that never need them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ferrule.core.array import Array
from ferrule.core.primitive import Builtin, Operands, Tangents
from ferrule.core.types import Linear, real_dtype
from ferrule.primitives.arithmetic import add, div, mul, neg, numpy_ldexp, sqrt
from ferrule.primitives.broadcasting import (
    broadcast_in_dim,
    broadcast_to,
    def_reduction,
    kept_axes,
    reduce_sum,
)
from ferrule.primitives.checks import FLOAT, NUMBER
from ferrule.primitives.conversion import conj, convert, imag
from ferrule.primitives.elementwise import Composite, Elementwise, add_any, not_linear, real, scalar
from ferrule.primitives.logic import (
    bitwise_and,
    bitwise_or,
    eq,
    except_where,
    gt,
    is_finite,
    lt,
    ne,
    select,
    stop_gradient,
    surely_none,
)
from ferrule.primitives.shapes import reshape
from ferrule.primitives.windows import concatenate

# --- along(at_origin, unit, t; transposed) is `t * unit`: one component's part in the tangent of a
# length. At the origin `unit` is 0, and its tangent is not 0 if the component moves off it.

along_p = Composite(
    "along",
    lambda _, unit, t, *, transposed: mul(t, unit),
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
        terms.append(select(at_origin, 0, mul(t, d_unit), local=True))
        # The second derivative at the origin is NaN, with two exceptions: a tangent of 0, which
        # never leaves the origin, and a constant cotangent, which means that the function is
        # linear in the length. A cotangent of 0 is no exception, as `cos(length)` shows.
        if not transposed or dt is not None:
            leaves = at_origin if transposed else bitwise_and(at_origin, ne(t, 0))
            terms.append(undefined_p(leaves, unit, d_unit, symmetric=transposed))
    return out, broadcast_to(reduce(add_any, terms), out.shape)


along_p.def_jvp(_along_jvp, symbolic_zeros=True)


@along_p.def_transpose(linear=(2,))
def _along_transpose(
    cotangent: Array, at_origin: Array, unit: Array | Linear, t: Linear, *, transposed: bool
) -> list[Array | None]:
    if isinstance(unit, Linear):
        raise not_linear("the derivative of a length")
    return [
        None,
        None,
        _summed_for(t, along_p(at_origin, unit, cotangent, transposed=not transposed)),
    ]


def _summed_for(operand: Linear, cotangent: Array) -> Array:
    return cotangent if operand.shape else reduce_sum(cotangent, range(cotangent.ndim))


# --- undefined(where, unit, t; symmetric) is NaN `where` the tangent `t` is not 0, and else 0. If
# `symmetric`, its cotangent is itself a tangent, so that a zero there can be trusted too.


def _undefined(where: Array, unit: Array, t: Array, *, symmetric: bool) -> Array:
    nan = select(bitwise_and(where, ne(t, 0)), scalar(math.nan, t.dtype), 0)
    return broadcast_to(nan, nan.shape or unit.shape)


undefined_p = Composite("undefined", _undefined, FLOAT, None, None, None, predicates=1)


def _undefined_jvp(
    primals: Operands, tangents: Tangents, *, symmetric: bool
) -> tuple[Array, Array]:
    (where, unit, _), (_, d_unit, dt) = primals, tangents
    out = undefined_p(*primals, symmetric=symmetric)
    terms = [] if dt is None else [undefined_p(where, unit, dt, symmetric=False)]
    if d_unit is not None:
        terms.append(undefined_p(ne(out, out), unit, d_unit, symmetric=False))
    return out, reduce(add_any, terms)


undefined_p.def_jvp(_undefined_jvp, symbolic_zeros=True)


@undefined_p.def_transpose(linear=(2,))
def _undefined_transpose(
    cotangent: Array, where: Array, unit: Array, t: Linear, *, symmetric: bool
) -> list[Array | None]:
    nan = undefined_p(where, unit, cotangent if symmetric else 1, symmetric=symmetric)
    return [None, None, _summed_for(t, broadcast_to(nan, cotangent.shape))]


# --- Lengths and their tangents, with no overflow or underflow on the way


class _SumOfSquares:
    """The plain sum, or where that leaves the range, one of scaled components.

    `total(f)` sums `f` of each component. No sum depends on another, so one pass makes all three.
    """

    def __init__(self, total: Callable[[Callable[[Array], Array]], Array]) -> None:
        plain = total(_square)
        limits = np.finfo(plain.dtype)
        self._shift, self._eps = 2.0 ** (3 * limits.maxexp // 4), float(limits.eps)
        self._huge = eq(plain, math.inf)
        self._extreme = bitwise_or(self._huge, lt(plain, float(limits.tiny) / self._eps**2))
        least = float(limits.tiny) ** 0.5 * self._shift

        def shrunk(x: Array) -> Array:  # squares that underflow are slow, and would not count
            counts = gt(absolute(stop_gradient(x)), least)
            return _square(mul(select(counts, x, 0, local=True), 1 / self._shift))

        def scaled() -> Array:
            grown = total(lambda x: _square(mul(x, self._shift)))
            return select(self._huge, total(shrunk), grown, local=True)

        self._sum = except_where(self._extreme, plain, scaled)

    def _rescaled(self, x: Array, if_tiny: float, if_huge: float) -> Array:
        if surely_none(self._extreme):
            return x
        factor = select(self._huge, if_huge, scalar(if_tiny, x.dtype))
        return mul(x, select(self._extreme, factor, 1))

    def length(self) -> Array:
        return self._rescaled(sqrt(self._sum), 1 / self._shift, self._shift)

    def scaled_length(self) -> tuple[Array, Array, Array]:
        """Whether the length is 0; a scale that keeps it in range; and it, or 1, times that."""
        at_origin = eq(self._sum, 0)
        root = select(at_origin, 1, sqrt(self._sum), local=True)
        scale = self._rescaled(scalar(1, root.dtype), self._shift, self._eps)
        return at_origin, scale, self._rescaled(root, 1, self._shift * self._eps)


# `x / length`, as a product with one reciprocal. The derivative of that alone could overflow.
_over_length: Composite = Composite(
    "over_length",
    lambda x, length: mul(x, div(1, length)),
    FLOAT,
    lambda t, z, x, length: div(t, length),
    lambda t, z, x, length: mul(t, neg(_over_length(z, length))),
)


def _square(x: Array) -> Array:
    return mul(x, x)


def _widened(x: Array) -> Array:
    return convert(x, np.promote_types(x.dtype, np.float32))


def _abs_tangent(t: Array, x: Array) -> Array:
    if x.dtype.kind == "c":
        return _hypot_tangent([real(x), imag(x)], [real(t), imag(t)])
    at_origin = eq(x, 0)
    return along_p(at_origin, select(at_origin, x, sign(x), local=True), t, transposed=False)


def _hypot_tangent(sides: Operands, tangents: Tangents) -> Array:
    wide = list(map(_widened, sides))
    at_origin, scale, length = _SumOfSquares(lambda f: add(*map(f, wide))).scaled_length()

    def term(x: Array, other: Array, t: Array) -> Array:
        def at_infinity() -> Array:  # beside one infinite side, the other counts for nothing
            return select(is_finite(other), sign(x), math.nan)

        usual = _over_length(mul(x, scale), length)
        unit = except_where(eq(absolute(stop_gradient(x)), math.inf), usual, at_infinity)
        return along_p(at_origin, convert(unit, t.dtype), t, transposed=False)

    given = zip(wide, wide[::-1], tangents, strict=True)
    return reduce(add_any, (term(x, other, t) for x, other, t in given if t is not None))


absolute = Elementwise("abs", np.abs, NUMBER, lambda t, z, x: _abs_tangent(t, x), result=real_dtype)

hypot: Elementwise = Elementwise("hypot", np.hypot, FLOAT, None, None)
hypot.def_jvp(lambda sides, t: (hypot(*sides), _hypot_tangent(sides, t)), symbolic_zeros=True)


# --- Signs


def _sign(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.sign(x)
    # NumPy divides by the modulus, which may overflow or be subnormal.
    limits, size = np.finfo(x.dtype), np.maximum(abs(x.real), abs(x.imag))
    power = np.select([size > limits.max / 16, size < 4 * limits.tiny], [-4, 2 * limits.nmant])
    return np.sign(numpy_ldexp(x, power))


def _sign_tangent(t: Array, z: Array, x: Array) -> Array | None:
    if x.dtype.kind != "c":
        return None
    turn = div(imag(mul(t, conj(z))), absolute(x))
    return mul(convert(turn, x.dtype), mul(z, 1j))


sign = Elementwise("sign", _sign, NUMBER, _sign_tangent)
copysign: Elementwise = Elementwise(
    "copysign", np.copysign, FLOAT, lambda t, z, x, y: mul(_abs_tangent(t, x), copysign(1, y)), None
)


# --- norm(x; axes): the root of the sum of squares of float32 or float64 numbers

norm_p = Builtin("norm")
def_reduction(norm_p, FLOAT)


def norm(x: Array, axes: Sequence[int]) -> Array:
    """The length along `axes` of numbers of any floating dtype."""
    if x.dtype.kind == "c":
        parts = [reshape(part(x), (*x.shape, 1)) for part in (real, imag)]
        return norm(concatenate(parts, x.ndim), [*axes, x.ndim])
    if not axes:
        return absolute(x)
    return convert(norm_p(_widened(x), axes=tuple(sorted(axes))), x.dtype)


def _squares_over(x: Array, axes: Sequence[int]) -> _SumOfSquares:
    return _SumOfSquares(lambda f: reduce_sum(f(x), axes))


norm_p.def_lowering(lambda x, *, axes: _squares_over(x, axes).length())


@norm_p.def_jvp
def _norm_jvp(
    primals: Operands, tangents: Operands, *, axes: tuple[int, ...]
) -> tuple[Array, Array]:
    (x,), (t,) = primals, tangents
    at_origin, scale, length = _squares_over(x, axes).scaled_length()

    def spread(reduced: Array) -> Array:
        kept = kept_axes(x.ndim, axes)
        return broadcast_in_dim(reduced, x.shape, kept) if reduced.shape else reduced

    unit = _over_length(mul(x, spread(scale)), spread(length))
    terms = along_p(spread(at_origin), unit, t, transposed=False)
    return norm_p(x, axes=axes), reduce_sum(terms, axes)
